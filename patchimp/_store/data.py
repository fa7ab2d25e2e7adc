"""Accept data in any of the forms that users hold it in."""

import os
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import ArrowTable, as_pandas
from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import AnyArray, is_lazy, read_here
from patchimp._points.points import check_kind, read_points
from patchimp._store.in_memory import channel_labels, from_arrays, from_table
from patchimp._store.layout import MAIN_ARRAY, PatchNames, point_store
from patchimp._store.storage import check_store, open_store

# A store, the path or URL of one, a table, or an array of rows (2-D) or of patches (4-D).
Data: TypeAlias = xr.Dataset | str | os.PathLike[str] | pd.DataFrame | ArrowTable | ArrayLike


def as_store(data: Data, layout: str = "channels_first") -> xr.Dataset:
    """Return the user's data as a checked store. ``layout`` is that of a bare array of patches."""
    data = as_pandas(data)
    if isinstance(data, xr.Dataset):
        return _checked_store(data)
    if isinstance(data, str | os.PathLike):
        return _checked_store(open_store(data))
    if isinstance(data, pd.DataFrame):
        return from_table(data)
    return _store_of_array(data, layout)


def _store_of_array(array: AnyArray, layout: str) -> xr.Dataset:
    """Make a store of a bare array: a table shaped (point, column), or patches in ``layout``."""
    check_kind(array)
    if np.ndim(array) == 2:
        table = pd.DataFrame(np.asarray(array), copy=False).add_prefix("x")
        points = read_points(table, target=None, x=None, y=None, crs=None, has_index=False)
        return point_store(points)
    if np.ndim(array) != 4:
        raise PatchimpError(
            "The data must be a store or its path, a DataFrame, or a 2-D or 4-D array, not "
            f"{type(array).__name__} shaped {np.shape(array)}. For patches over time, use "
            "from_arrays."
        )
    if not isinstance(array, xr.DataArray):
        return from_arrays(array, layout=layout)
    # Whatever its dimensions are called, a bare array reaches the models as it is laid out.
    channel_dimension = array.dims[1] if layout == "channels_first" else array.dims[-1]
    return from_arrays(array.data, channels=channel_labels(array, channel_dimension), layout=layout)


def _checked_store(store: xr.Dataset) -> xr.Dataset:
    """Check a store that the user may have edited, and put it in the form that a run relies on."""
    check_store(store, "The Dataset")
    if not store.sizes["point"]:
        raise PatchimpError("The store has no points. Check the selection that made it.")
    store = _with_axes_in_order(store)
    store = _with_columns_in_memory(store)
    return _with_point_labels(store)


def _with_axes_in_order(store: xr.Dataset) -> xr.Dataset:
    """Transpose the store so that its patches lie as (point, channel, row, col), if it has any."""
    if MAIN_ARRAY not in store.variables:
        return store
    patches = store.variables[MAIN_ARRAY]
    expected_dims = PatchNames.of(MAIN_ARRAY).dims(patches.ndim)
    if patches.dims == expected_dims:
        return store
    if set(patches.dims) != set(expected_dims):
        raise PatchimpError(
            f"`patches` has the dimensions {patches.dims}, not {expected_dims}. Select with lists, "
            "as in store.sel(channel=['slope']), to keep them all, or rename them."
        )
    return store.transpose(*expected_dims, ...)


def _with_columns_in_memory(store: xr.Dataset) -> xr.Dataset:
    """Read the store's lazy columns and scalars, as they are small and consulted many times."""
    lazy_columns = {
        name: variable
        for name, variable in store.variables.items()
        if variable.ndim < 2 and is_lazy(variable.data)
    }
    if not lazy_columns:
        return store
    arrays = read_here(*(variable.data for variable in lazy_columns.values()))
    loaded_columns = {
        name: lazy_columns[name].copy(data=array)
        for name, array in zip(lazy_columns, arrays, strict=True)
    }
    return store.assign(loaded_columns)


def _with_point_labels(store: xr.Dataset) -> xr.Dataset:
    """Number the points of a store that has no labels, and refuse labels that cannot name them."""
    if "point" not in store.variables:
        return store.assign_coords(point=np.arange(store.sizes["point"]))
    labels = store.indexes["point"]
    if labels.dtype.kind not in "iu" or not labels.is_unique or labels.min() < 0:
        raise PatchimpError(
            "The store's `point` labels must be distinct whole numbers from 0, as donors are "
            "named by them. Renumber: store.assign_coords(point=range(store.sizes['point'])). "
            "Any rows or donors that you saved by label must then be made again."
        )
    return store
