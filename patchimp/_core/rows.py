"""Turn each way of naming rows into positions in the store."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import as_series, column
from patchimp._core.errors import PatchimpError, listing, unknown, warn

Rows: TypeAlias = Mapping[str, Any] | ArrayLike
# In the encoding of `point`, which subsetting keeps and saving drops: the user's DataFrame's index.
TABLE_INDEX = "table_index"


def select_rows(store: xr.Dataset, rows: Rows | None, argument: str = "rows") -> np.ndarray:
    """A mask over the store's points, from a mask, a column-to-values mapping or integers."""
    mask = np.zeros(store.sizes["point"], bool)
    mask[row_positions(store, rows, argument)] = True
    return mask


def row_positions(store: xr.Dataset, rows: Rows | None, argument: str = "rows") -> np.ndarray:
    """The rows as indexing would give them: integers keep their order and their repeats."""
    size = store.sizes["point"]
    if rows is None:
        positions = np.arange(size)
    elif isinstance(rows, Mapping):
        masks = [_matching(store, name, wanted, argument) for name, wanted in rows.items()]
        positions = np.flatnonzero(np.all([np.ones(size, bool), *masks], axis=0))
    elif np.asarray(rows).dtype == bool:
        positions = np.flatnonzero(per_point(store, rows, argument).to_numpy(bool))
    elif isinstance(rows, pd.Index) and (index := table_index(store)) is not None:
        positions = _labelled(index, rows, argument)
    else:
        positions = _numbered(store, rows, argument)
    if not positions.size:
        raise PatchimpError(f"`{argument}` selects none of the {size:,} points. Widen it.")
    return positions


def table_index(store: xr.Dataset) -> pd.Index | None:
    """Each point's label in the DataFrame that the store was made from, while that is known."""
    points = store.variables.get("point")
    index = None if points is None else points.encoding.get(TABLE_INDEX)
    if index is None or store.indexes["point"].max() >= len(index):  # stores were joined
        return None
    return index[store.indexes["point"]]


def check_same_order(index: pd.Index | None, values: Any, argument: str) -> None:
    """Values go by position, which is wrong for pandas objects that list the rows otherwise."""
    if index is None or not isinstance(values, pd.Series | pd.DataFrame):
        return
    own = values.index
    if len(own) == len(index) and not own.equals(index) and own.isin(index).all():
        raise PatchimpError(
            f"`{argument}` has the table's index in another order. Match them by label with "
            ".reindex(table.index)."
        )


def per_point(store: xr.Dataset, values: Any, argument: str) -> pd.Series:
    """A column by name, or the caller's own values, checked to be one for each point."""
    if isinstance(values, str):
        return column(store, values)
    size = store.sizes["point"]
    if np.shape(values) != (size,):
        raise PatchimpError(
            f"`{argument}` needs a column's name or one value for each of the data's {size:,} "
            f"points (scored or not), but its shape is {np.shape(values)}."
        )
    if isinstance(values, xr.DataArray):
        if "point" in values.indexes and values.indexes["point"].isin(store["point"].values).all():
            values = values.sel(point=store["point"].values)
        return as_series(values.variable)
    check_same_order(table_index(store), values, argument)
    return pd.Series(values).reset_index(drop=True)


def _matching(store: xr.Dataset, name: str, wanted: Any, argument: str) -> np.ndarray:
    values = column(store, name)
    wanted = list(np.asarray(wanted) if isinstance(wanted, xr.DataArray) else _listed(wanted))
    mask = values.isin(wanted).to_numpy()
    if wanted and not mask.any():
        problem = unknown(f"value of {name!r}:", wanted[0], values.dropna().unique())
        raise PatchimpError(f"`{argument}` matches no row. {problem}")
    if texts := [value for value in wanted if isinstance(value, str)]:
        found = set(values[mask].unique())
        if absent := [text for text in texts if text not in found and values.dtype.kind == "O"]:
            warn(f"No row has {listing(absent)} in {name!r}. Check the spelling in `{argument}`.")
    return mask


def _listed(wanted: Any) -> Any:
    return wanted if pd.api.types.is_list_like(wanted) else [wanted]


def _labelled(index: pd.Index, labels: pd.Index, argument: str) -> np.ndarray:
    if not index.is_unique:
        raise PatchimpError(
            f"`{argument}` is a pandas index, but the table's own repeats labels. Pass a mask."
        )
    positions = index.get_indexer(labels)
    if (positions < 0).any():
        raise PatchimpError(
            f"`{argument}` names {listing(labels[positions < 0])}, which are not in the index of "
            "the data's rows. Leave them out, as with table.index.isin(...)."
        )
    return positions


def _numbered(store: xr.Dataset, rows: Any, argument: str) -> np.ndarray:
    size, array = store.sizes["point"], np.asarray(rows)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise PatchimpError(
            f"`{argument}` must be a boolean mask, a mapping such as {{'fold': [1, 2]}} or "
            f"integers, not {type(rows).__name__} of {array.dtype} shaped {array.shape}."
        )
    if not np.array_equal(store["point"].values, np.arange(size)):
        raise PatchimpError(
            f"`{argument}` holds integers, but points were dropped or reordered, so positions and "
            "`point` labels differ. Pass a boolean mask, or {'point': labels}."
        )
    if size > 2 and array.size == size and array.min() >= 0 and array.max() <= 1:
        raise PatchimpError(f"`{argument}` looks like a mask of 0 and 1. Convert it to booleans.")
    outside = array[(array < 0) | (array >= size)]
    if outside.size:
        raise PatchimpError(
            f"`{argument}` names rows {listing(outside)}, but the rows run from 0 to {size - 1}."
        )
    return array.astype(np.intp)
