"""Turn each way of naming rows into positions in the store.

Throughout, ``argument`` is the name of the user's argument, for the messages.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import as_series, column
from patchimp._core.errors import PatchimpError, listing, unknown, warn
from patchimp._core.reticulate import is_called_from_r

# A mapping from columns to the values wanted in them, a mask, positions or a pandas index.
Rows: TypeAlias = Mapping[str, Any] | ArrayLike
# The index of the user's DataFrame is kept under this key in the encoding of `point`, which
# subsetting keeps and saving drops.
TABLE_INDEX = "table_index"


def select_rows(store: xr.Dataset, rows: Rows | None, argument: str = "rows") -> np.ndarray:
    """Return a mask over the store's points that is true at the rows named. None names all.

    ``argument`` names the user's argument in errors.
    """
    is_selected = np.zeros(store.sizes["point"], bool)
    is_selected[row_positions(store, rows, argument)] = True
    return is_selected


def row_positions(store: xr.Dataset, rows: Rows | None, argument: str = "rows") -> np.ndarray:
    """Return the positions of the rows named. Integers keep their order and their repeats.

    ``argument`` names the user's argument in errors.
    """
    point_count = store.sizes["point"]
    if rows is None:
        positions = np.arange(point_count)
    elif isinstance(rows, Mapping):
        matches_all = np.ones(point_count, bool)
        for name, wanted in rows.items():
            matches_all &= _rows_matching(store, name, wanted, argument)
        positions = np.flatnonzero(matches_all)
    elif np.asarray(rows).dtype == bool:
        positions = np.flatnonzero(per_point(store, rows, argument).to_numpy(bool))
    else:
        index = table_index(store)
        if isinstance(rows, pd.Index) and index is not None:
            positions = _positions_of_labels(index, rows, argument)
        else:
            positions = _checked_positions(store, rows, argument)
    if not positions.size:
        raise PatchimpError(f"`{argument}` selects none of the {point_count:,} points. Widen it.")
    return positions


def table_index(store: xr.Dataset) -> pd.Index | None:
    """Return each point's label in the DataFrame that the store was made from, if that is known."""
    if "point" not in store.variables:
        return None
    whole_index = store.variables["point"].encoding.get(TABLE_INDEX)
    if whole_index is None:
        return None
    table_rows = store.indexes["point"]
    if table_rows.max() >= len(whole_index):  # the store was joined to one of another table
        return None
    return whole_index[table_rows]


def check_same_order(index: pd.Index | None, values: object, argument: str) -> None:
    """Refuse a Series or DataFrame that has the labels of the table's ``index`` in another order.

    Values are matched to points by position, so they would go to the wrong points. ``argument``
    names the user's argument in the error.
    """
    if index is None or not isinstance(values, pd.Series | pd.DataFrame):
        return
    labels = values.index
    if len(labels) == len(index) and not labels.equals(index) and labels.isin(index).all():
        raise PatchimpError(
            f"`{argument}` has the table's index in another order. Match them by label with "
            ".reindex(table.index)."
        )


def per_point(store: xr.Dataset, values: str | ArrayLike, argument: str) -> pd.Series:
    """Return one value for each point, in order, from a column's name or the user's values.

    ``argument`` names the user's argument in errors.
    """
    if isinstance(values, str):
        return column(store, values)
    point_count = store.sizes["point"]
    if np.shape(values) != (point_count,):
        raise PatchimpError(
            f"`{argument}` needs a column's name or one value for each of the data's "
            f"{point_count:,} points (scored or not), but its shape is {np.shape(values)}."
        )
    if isinstance(values, xr.DataArray):
        points = store["point"].values
        if "point" in values.indexes and values.indexes["point"].isin(points).all():
            values = values.sel(point=points)
        return as_series(values.variable)
    check_same_order(table_index(store), values, argument)
    return pd.Series(values).reset_index(drop=True)


def _rows_matching(store: xr.Dataset, name: str, wanted: object, argument: str) -> np.ndarray:
    """Return a mask of the points whose column ``name`` holds the wanted value, or one of them.

    ``argument`` names the user's argument in messages.
    """
    column_values = column(store, name)
    wanted_values = _as_list(wanted)
    is_match = column_values.isin(wanted_values).to_numpy()
    if wanted_values and not is_match.any():
        problem = unknown(f"value of {name!r}:", wanted_values[0], column_values.dropna().unique())
        raise PatchimpError(f"`{argument}` matches no row. {problem}")
    wanted_texts = [value for value in wanted_values if isinstance(value, str)]
    if wanted_texts and column_values.dtype.kind == "O":
        matched_texts = set(column_values[is_match].unique())
        if absent := [text for text in wanted_texts if text not in matched_texts]:
            warn(f"No row has {listing(absent)} in {name!r}. Check the spelling in `{argument}`.")
    return is_match


def _as_list(one_or_many: Any) -> list[object]:
    if isinstance(one_or_many, xr.DataArray):
        return list(np.atleast_1d(one_or_many.values))
    return list(one_or_many) if pd.api.types.is_list_like(one_or_many) else [one_or_many]


def _positions_of_labels(index: pd.Index, labels: pd.Index, argument: str) -> np.ndarray:
    """Return where each of the labels is in the table's index, and refuse any that is not there.

    ``argument`` names the user's argument in errors.
    """
    if not index.is_unique:
        raise PatchimpError(
            f"`{argument}` is a pandas index, but the table's own repeats labels. Pass a mask."
        )
    positions = index.get_indexer(labels)
    is_absent = positions < 0
    if is_absent.any():
        raise PatchimpError(
            f"`{argument}` names {listing(labels[is_absent])}, which are not in the index of "
            "the data's rows. Leave them out, as with table.index.isin(...)."
        )
    return positions


def _checked_positions(store: xr.Dataset, rows: ArrayLike, argument: str) -> np.ndarray:
    """Return the user's integers as positions, unless they could mean something else.

    ``argument`` names the user's argument in errors.
    """
    if is_called_from_r():
        raise PatchimpError(
            f"From R, `{argument}` must be a logical vector with no NA, or a list such as "
            "list(fold = c(1, 2)). Row numbers would be off by one, as R counts from 1 and Python "
            "from 0. Convert them with seq_len(n) %in% numbers."
        )
    point_count = store.sizes["point"]
    positions = np.asarray(rows)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise PatchimpError(
            f"`{argument}` must be a boolean mask, a mapping such as {{'fold': [1, 2]}} or "
            f"integers, not {type(rows).__name__} of {positions.dtype} shaped {positions.shape}."
        )
    if not np.array_equal(store["point"].values, np.arange(point_count)):
        raise PatchimpError(
            f"`{argument}` holds integers, but points were dropped or reordered, so positions and "
            "`point` labels differ. Pass a boolean mask, or {'point': labels}."
        )
    # Of two points, [0, 1] may well be both positions.
    if point_count > 2 and positions.size == point_count and np.isin(positions, (0, 1)).all():
        raise PatchimpError(f"`{argument}` looks like a mask of 0 and 1. Convert it to booleans.")
    outside = positions[(positions < 0) | (positions >= point_count)]
    if outside.size:
        raise PatchimpError(
            f"`{argument}` names rows {listing(outside)}, but the rows run from 0 to "
            f"{point_count - 1}."
        )
    return positions.astype(np.intp)
