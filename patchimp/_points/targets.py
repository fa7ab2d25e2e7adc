"""Find the targets and the coordinates among a table's columns, and check their values."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import as_pandas, named_columns
from patchimp._core.errors import PatchimpError, listing, unknown, warn
from patchimp._core.names import SafeNames
from patchimp._core.nodata import listed_codes, stray_codes

LINE = "line of the file"  # The name of the index of a table that was read from one.
# An attribute of a store: the targets whose nodata codes the user gave, so that none is sought.
DECLARED = "nodata_declared"
_NUMBER = r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?"

Columns: TypeAlias = dict[str, pd.Series]  # a table's columns, by their names


def resolve_targets(columns: Columns, point_count: int, target: object) -> list[str]:
    """Return the names of the columns that the user's ``target`` means.

    A target that is given as values is added to ``columns`` first.
    """
    if target is None:
        return []
    target = as_pandas(target)
    names = _target_as_names(target, columns, point_count)
    if names is None:
        new_columns = _target_as_columns(target, point_count)
        return [_add_column(columns, name, column) for name, column in new_columns.items()]
    for name in names:
        if name not in columns:
            raise unknown("target column", name, columns)
    return names


def declared_codes(nodata: object, targets: list[str]) -> dict[str, list[float]]:
    """Return the nodata codes that the user gave, by target. An empty list means no codes.

    With "auto" no target is listed, which leaves the usual codes to be looked for.
    """
    if isinstance(nodata, str) and nodata == "auto":
        return {}
    if not targets:
        raise PatchimpError("`nodata` gives the codes of a target. Name one with `target`.")
    codes_by_name = nodata if isinstance(nodata, Mapping) else dict.fromkeys(targets, nodata)
    for name in codes_by_name:
        if name not in targets:
            raise unknown("target in `nodata`:", name, targets)
    return {
        name: [] if codes is None else listed_codes(codes) for name, codes in codes_by_name.items()
    }


def stored_target(store: xr.Dataset, name: str, target: pd.Series) -> pd.Series:
    """Return a target's values as a run scores them, whether or not the store was made with it."""
    target_indexed_by_row = target.reset_index(drop=True)
    targets_with_given_codes = store.attrs.get(DECLARED, ())
    if name in targets_with_given_codes:  # Those codes were made missing with the store.
        return checked_target(name, target_indexed_by_row, codes=[])
    return checked_target(name, target_indexed_by_row, codes=None)


def checked_target(name: str, target: pd.Series, codes: list[float] | None) -> pd.Series:
    """Return a target with these nodata codes made missing or, given None, the usual ones.

    Measurements that a stray ``<0.5`` or ``n.d.`` has turned into classes are refused.
    """
    if target.dtype == object:
        target = target.infer_objects()
    if pd.api.types.infer_dtype(target) == "decimal":  # as databases and Parquet files hold them
        target = target.astype(float)
    row = stray_row(target)
    if row is not None:
        raise PatchimpError(
            f"The target {name!r} looks like numbers, but holds the text {target.iloc[row]!r} in "
            f"{row_name(target, row)}. Make such entries numbers or leave them empty. If the "
            "values are classes, pass a DataFrame in which the column's dtype is 'category'."
        )
    if target.dtype.kind not in "iuf":
        return target
    numbers = target.to_numpy(float, na_value=np.nan)
    if codes is None:
        is_code = _find_usual_codes(name, numbers)
    else:
        rounded_codes = np.array(codes, np.float32)  # as a column of float32 holds them
        is_code = np.isin(numbers, [*codes, *rounded_codes])
    return target.mask(is_code) if is_code.any() else target


def stray_row(column: pd.Series) -> int | None:
    """In a text column that is mostly numbers, find the first row that keeps it from being numeric.

    Limits such as ``<0.5`` count towards "mostly". Any other column gives None.
    """
    if column.dtype != object and not isinstance(column.dtype, pd.StringDtype):
        return None
    row_counts = column.value_counts()  # for each distinct entry
    distinct_entries = pd.Index([str(entry).strip() for entry in row_counts.index], dtype=str)
    is_number = distinct_entries.str.fullmatch(_NUMBER)
    is_limit = distinct_entries.str.fullmatch(rf"[<>≤≥]=? *{_NUMBER}")
    is_mostly_measured = 2 * row_counts[is_number | is_limit].sum() >= row_counts.sum()
    if not is_number.any() or not is_mostly_measured:
        return None
    # Whole numbers written as text are codes, but no one numbers classes with decimals.
    is_stray = distinct_entries.str.contains("[.,]") if is_number.all() else ~is_number
    stray_rows = np.flatnonzero(column.isin(row_counts.index[is_stray]))
    return int(stray_rows[0]) if stray_rows.size else None


def row_name(column: pd.Series, row: int) -> str:
    """Name a column's row so that the user can find it: by its line too, if it came from a file."""
    if column.index.name == LINE:
        return f"row {row} (line {column.index[row]} of the file)"
    return f"row {row} (from 0)"


def coordinate_values(
    columns: Columns, point_count: int, name_or_values: str | ArrayLike, axis: str
) -> np.ndarray:
    """Return every point's coordinate on the ``axis`` "x" or "y", from that argument's value."""
    if np.ndim(name_or_values) == 0:
        if str(name_or_values) not in columns:
            raise unknown(f"{axis} column", name_or_values, columns)
        column = columns[str(name_or_values)]
        subject = f"The {axis} column {name_or_values!r}"
    else:
        _check_shape(name_or_values, point_count, axis, allowed_ndims=(1,))
        column = pd.Series(np.asarray(name_or_values))
        subject = f"`{axis}`"
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    unread_rows = np.flatnonzero(np.isnan(numbers) & column.notna().to_numpy())
    if unread_rows.size:
        row = unread_rows[0]
        raise PatchimpError(
            f"{subject} holds {column.iloc[row]!r} in {row_name(column, row)}, which "
            "is not a number. Write coordinates as plain decimal numbers."
        )
    return numbers


def _find_usual_codes(name: str, numbers: np.ndarray) -> np.ndarray:
    """Mark the usual nodata codes that lie far from a target's other numbers, and warn of them."""
    codes = stray_codes(numbers)
    is_code = np.isin(numbers, codes)
    if codes:
        as_written = [float(f"{code:.7g}") for code in codes]  # without the noise of float32
        warn(
            f"The target {name!r} holds {listing(as_written)} in {is_code.sum():,} row(s). That is "
            "a usual nodata code, far from its other values, so those rows have no target. If the "
            f"values are real, make the store with target={name!r} and nodata={{{name!r}: None}}."
        )
    return is_code


def _target_as_names(target: object, columns: Columns, point_count: int) -> list[str] | None:
    """Return the names of columns that the user's ``target`` gives, or None if it gives values."""
    if not pd.api.types.is_list_like(target):
        return [str(target)]
    if not isinstance(target, list | tuple | pd.Index):
        return None
    names = [str(entry) for entry in target]
    if len(names) == point_count:  # That is a label for each row, unless all are distinct columns.
        are_names = len(set(names) & columns.keys()) == point_count
    else:
        are_names = all(isinstance(entry, str) or str(entry) in columns for entry in target)
    return names if are_names else None


def _target_as_columns(target: Any, point_count: int) -> Columns:
    """Turn the user's target values, shaped (point,) or (point, target), into named columns."""
    _check_shape(target, point_count, "target", allowed_ndims=(1, 2))
    if isinstance(target, pd.DataFrame):
        return named_columns(target)
    if np.ndim(target) == 1:
        name = getattr(target, "name", None)
        column = pd.Series(target.data if isinstance(target, xr.DataArray) else target)
        return {"target" if name is None else str(name): column}
    table = pd.DataFrame(np.asarray(target))
    if table.shape[1] == 1:
        return {"target": table[0]}
    return named_columns(table.add_prefix("target_"))


def _add_column(columns: Columns, name: str, column: pd.Series) -> str:
    """Add a column without replacing a different one of its name, and return what it is called."""
    if name in columns and not columns[name].set_axis(column.index).equals(column):
        name = SafeNames(taken=columns).free(name)
    columns[name] = column
    return name


def _check_shape(
    values: ArrayLike, point_count: int, argument: str, allowed_ndims: tuple[int, ...]
) -> None:
    """Refuse the values of the user's ``argument`` unless they have one row for each point."""
    shape = np.shape(values)
    if len(shape) not in allowed_ndims or shape[0] != point_count:
        raise PatchimpError(
            f"`{argument}` needs a column's name or a value for each of the {point_count:,} "
            f"points, but its shape is {shape}."
        )
