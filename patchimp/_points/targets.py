"""Find the targets and the coordinates among a table's columns, and check their values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_pandas, named_columns
from patchimp._core.errors import PatchimpError, listing, unknown, warn
from patchimp._core.names import SafeNames
from patchimp._core.nodata import listed_codes, stray_codes

LINE = "line of the file"  # The name of the index of a table that was read from one.
# An attribute of a store: the targets whose nodata codes the user gave, so that none is sought.
DECLARED = "nodata_declared"
_NUMBER = r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?"

Columns = dict[str, pd.Series]


def resolve_targets(columns: Columns, size: int, target: Any) -> list[str]:
    """The names of the target columns. Targets given as values are added to ``columns``."""
    if target is None:
        return []
    target = as_pandas(target)
    names = _as_names(target, columns, size)
    if names is None:
        names = [_add(columns, *column) for column in _as_columns(target, size).items()]
    for name in names:
        if name not in columns:
            raise unknown("target column", name, columns)
    return names


def declared_codes(nodata: Any, targets: list[str]) -> dict[str, list[float]]:
    """The nodata codes of each target for which the user's ``nodata`` gives them, or gives none."""
    if isinstance(nodata, str) and nodata == "auto":
        return {}
    if not targets:
        raise PatchimpError("`nodata` gives the codes of a target. Name one with `target`.")
    given = nodata if isinstance(nodata, Mapping) else dict.fromkeys(targets, nodata)
    for name in given:
        if name not in targets:
            raise unknown("target in `nodata`:", name, targets)
    return {name: [] if codes is None else listed_codes(codes) for name, codes in given.items()}


def stored_target(store: xr.Dataset, name: str, values: pd.Series) -> pd.Series:
    """A target as a run scores it, whether or not the store was made with it."""
    codes: list[float] | None = [] if name in store.attrs.get(DECLARED, ()) else None
    return checked_target(name, values.reset_index(drop=True), codes)


def checked_target(name: str, values: pd.Series, codes: list[float] | None) -> pd.Series:
    """A target with its nodata codes made missing: these, or else the usual ones that it holds.

    Measurements that a stray ``<0.5`` or ``n.d.`` has turned into classes are refused.
    """
    values = values.infer_objects() if values.dtype == object else values
    if pd.api.types.infer_dtype(values) == "decimal":  # as databases and Parquet files hold them
        values = values.astype(float)
    row = stray_row(values)
    if row is not None:
        raise PatchimpError(
            f"The target {name!r} looks like numbers, but holds the text {values.iloc[row]!r} in "
            f"{row_name(values, row)}. Make such entries numbers or leave them empty. If the "
            "values are classes, pass a DataFrame in which the column's dtype is 'category'."
        )
    if values.dtype.kind not in "iuf":
        return values
    numbers = values.to_numpy(float, na_value=np.nan)
    if codes is None:
        is_missing = np.isin(numbers, stray := stray_codes(numbers))
        if stray:
            warn(
                f"The target {name!r} holds {listing(float(f'{code:.7g}') for code in stray)} in "
                f"{is_missing.sum():,} row(s). That is a usual nodata code, far from its other "
                "values, so those rows have no target. If the values are real, make the store "
                f"with target={name!r} and nodata={{{name!r}: None}}."
            )
    else:
        is_missing = np.isin(numbers, [*codes, *np.array(codes, np.float32)])
    return values.mask(is_missing) if is_missing.any() else values


def stray_row(values: pd.Series) -> int | None:
    """In a text column that is mostly numbers, the first row that keeps it from being numeric."""
    if values.dtype != object and not isinstance(values.dtype, pd.StringDtype):
        return None
    counts = values.value_counts()
    labels = pd.Index([str(label).strip() for label in counts.index], dtype=str)
    is_number = labels.str.fullmatch(_NUMBER)
    is_limit = labels.str.fullmatch(rf"[<>≤≥]=? *{_NUMBER}")
    if not is_number.any() or 2 * counts[is_number | is_limit].sum() < counts.sum():
        return None
    # Whole numbers written as text are codes, but no one numbers classes with decimals.
    is_stray = labels.str.contains("[.,]") if is_number.all() else ~is_number
    rows = np.flatnonzero(values.isin(counts.index[is_stray]))
    return int(rows[0]) if rows.size else None


def row_name(values: pd.Series, row: int) -> str:
    """A row as the user can find it: by its line too, if it came from a file."""
    line = f"line {values.index[row]} of the file" if values.index.name == LINE else "from 0"
    return f"row {row} ({line})"


def coordinate_values(columns: Columns, size: int, given: Any, axis: str) -> np.ndarray:
    """One coordinate of every point, from a column's name or the caller's own values."""
    if np.ndim(given) == 0:
        if str(given) not in columns:
            raise unknown(f"{axis} column", given, columns)
        values, what = columns[str(given)], f"The {axis} column {given!r}"
    else:
        _check_length(given, size, axis, dimensions=(1,))
        values, what = pd.Series(np.asarray(given)), f"`{axis}`"
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)
    unread = np.flatnonzero(np.isnan(numbers) & values.notna().to_numpy())
    if unread.size:
        raise PatchimpError(
            f"{what} holds {values.iloc[unread[0]]!r} in {row_name(values, unread[0])}, which "
            "is not a number. Write coordinates as plain decimal numbers."
        )
    return numbers


def _as_names(target: Any, columns: Columns, size: int) -> list[str] | None:
    if not pd.api.types.is_list_like(target):
        return [str(target)]
    if not isinstance(target, list | tuple | pd.Index):
        return None
    if len(target) == size:  # One label for each row, unless they are distinct columns.
        is_names = len(set(map(str, target)) & columns.keys()) == size
    else:
        is_names = all(isinstance(name, str) or str(name) in columns for name in target)
    return [str(name) for name in target] if is_names else None


def _as_columns(target: Any, size: int) -> Columns:
    _check_length(target, size, "target", dimensions=(1, 2))
    if isinstance(target, pd.DataFrame):
        return named_columns(target)
    if np.ndim(target) == 1:
        name = getattr(target, "name", None)
        values = target.data if isinstance(target, xr.DataArray) else target
        return {"target" if name is None else str(name): pd.Series(values)}
    table = pd.DataFrame(np.asarray(target))
    if table.shape[1] == 1:
        return {"target": table[0]}
    return named_columns(table.add_prefix("target_"))


def _add(columns: Columns, name: str, values: pd.Series) -> str:
    """Add a column without replacing another of its name, and say what it is called."""
    if name in columns and not columns[name].set_axis(values.index).equals(values):
        name = SafeNames(columns).free(name)
    columns[name] = values
    return name


def _check_length(values: Any, size: int, argument: str, dimensions: tuple[int, ...]) -> None:
    shape = np.shape(values)
    if len(shape) not in dimensions or shape[0] != size:
        raise PatchimpError(
            f"`{argument}` needs a column's name or a value for each of the {size:,} points, "
            f"but its shape is {shape}."
        )
