"""Accept data in any of the forms that users hold it in."""

import os
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import ArrowTable, as_pandas
from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy, read_here
from patchimp._points.points import check_kind, read_points
from patchimp._store.in_memory import channel_labels, from_arrays, from_table
from patchimp._store.layout import MAIN_ARRAY, PatchNames, point_store
from patchimp._store.storage import check_store, open_store

# A store, the path or URL of one, a table, or an array of rows (2-D) or of patches (4-D).
Data: TypeAlias = xr.Dataset | str | os.PathLike[str] | pd.DataFrame | ArrowTable | ArrayLike


def as_store(data: Any, layout: str = "channels_first") -> xr.Dataset:
    """A store from a store, its path, a DataFrame, or a 2-D or 4-D array."""
    data = as_pandas(data)
    if isinstance(data, xr.Dataset):
        return _checked(data)
    if isinstance(data, str | os.PathLike):
        return _checked(open_store(data))
    if isinstance(data, pd.DataFrame):
        return from_table(data)
    check_kind(data)
    if np.ndim(data) == 2:
        table = pd.DataFrame(np.asarray(data), copy=False).add_prefix("x")
        return point_store(read_points(table, None, None, None, None, has_index=False))
    if np.ndim(data) == 4:
        if not isinstance(data, xr.DataArray):
            return from_arrays(data, layout=layout)
        # Whatever its dimensions are called, a bare array reaches the models as it is laid out.
        names = channel_labels(data, data.dims[1 if layout == "channels_first" else 3])
        return from_arrays(data.data, channels=names, layout=layout)
    raise PatchimpError(
        "The data must be a store or its path, a DataFrame, or a 2-D or 4-D array, not "
        f"{type(data).__name__} shaped {np.shape(data)}. For patches over time, use from_arrays."
    )


def _checked(store: xr.Dataset) -> xr.Dataset:
    check_store(store, "The Dataset")
    if not store.sizes["point"]:
        raise PatchimpError("The store has no points. Check the selection that made it.")
    if (patches := store.variables.get(MAIN_ARRAY)) is not None:
        dims = PatchNames.of(MAIN_ARRAY).dims(patches.ndim)
        if set(patches.dims) != set(dims):
            raise PatchimpError(
                f"`patches` has the dimensions {patches.dims}, not {dims}. Select with lists, as "
                "in store.sel(channel=['slope']), to keep them all, or rename them."
            )
        store = store if patches.dims == dims else store.transpose(*dims, ...)
    # Columns are consulted many times, and are small.
    lazy = {name: v for name, v in store.variables.items() if v.ndim < 2 and is_lazy(v.data)}
    if lazy:
        values = read_here(*(variable.data for variable in lazy.values()))
        store = store.assign(
            {k: v.copy(data=own) for (k, v), own in zip(lazy.items(), values, strict=True)}
        )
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
