"""Turn each way of naming rows into a mask."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import as_series, column
from patchimp._core.errors import PatchimpError, listing, unknown

Rows: TypeAlias = Mapping[str, Any] | ArrayLike


def select_rows(store: xr.Dataset, rows: Rows | None, argument: str = "rows") -> np.ndarray:
    """A mask over the store's points, from a mask, a column-to-values mapping or integers."""
    size = store.sizes["point"]
    if rows is None:
        mask = np.ones(size, bool)
    elif isinstance(rows, Mapping):
        mask = np.ones(size, bool)
        for name, wanted in rows.items():
            mask &= _matching(store, name, wanted, argument)
    else:
        mask = _mask_of_array(store, rows, argument)
    if not mask.any():
        raise PatchimpError(f"`{argument}` selects none of the {size:,} points. Widen it.")
    return mask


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
    return pd.Series(values).reset_index(drop=True)


def _matching(store: xr.Dataset, name: str, wanted: Any, argument: str) -> np.ndarray:
    values = column(store, name)
    wanted = list(np.asarray(wanted) if isinstance(wanted, xr.DataArray) else _listed(wanted))
    mask = values.isin(wanted).to_numpy()
    if wanted and not mask.any():
        problem = unknown(f"value of {name!r}:", wanted[0], values.dropna().unique())
        raise PatchimpError(f"`{argument}` matches no row. {problem}")
    return mask


def _listed(wanted: Any) -> Any:
    return wanted if pd.api.types.is_list_like(wanted) else [wanted]


def _mask_of_array(store: xr.Dataset, rows: Any, argument: str) -> np.ndarray:
    size = store.sizes["point"]
    array = np.asarray(rows)
    if array.dtype == bool:
        return per_point(store, rows, argument).to_numpy(bool, copy=True)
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
    mask = np.zeros(size, bool)
    mask[array.astype(np.intp)] = True
    return mask
