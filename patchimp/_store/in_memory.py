"""Make a store from a table or from patches that the user already has."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.names import repeated
from patchimp._points.points import read_points
from patchimp._store.layout import point_store, with_patches

LAYOUTS = {"channels_first": (0, 1, 2, 3), "channels_last": (0, 3, 1, 2)}


def from_table(
    table: pd.DataFrame | str | os.PathLike[str],
    *,
    target: Any = None,
    x: Any = None,
    y: Any = None,
    crs: Any = None,
    nodata: Any = "auto",
) -> xr.Dataset:
    """Make a store of a plain table, with no patches.

    Parameters
    ----------
    table : DataFrame (pandas, geopandas or polars), Arrow table or path
        One row for each point. Whatever its index, ``point`` counts the rows from 0.
    target : str, list of str or array, optional
        The column or columns that models predict, or their values.
    x, y : str or array, optional
        The coordinates, as columns or values. Without them only a geometry gives locations.
    crs : str or CRS, optional
        The CRS of the coordinates.
    nodata : number, list, None or mapping, optional
        The codes that mean a missing target, for all targets or by name; None keeps every value.
        By default a usual code such as -9999 is missing if it lies far from the other values.

    Returns
    -------
    Dataset

    Examples
    --------
    >>> store = from_table(pd.DataFrame({"C/N": [9.5, 12.0], "y": [True, False]}), target="y")
    >>> list(store.data_vars), store.attrs["default_target"]
    (['C/N', 'y_'], 'y')
    """
    return point_store(read_points(table, target, x, y, crs, nodata=nodata))


def from_arrays(
    patches: Any,
    *,
    channels: Sequence[str] | None = None,
    points: pd.DataFrame | None = None,
    target: Any = None,
    x: Any = None,
    y: Any = None,
    crs: Any = None,
    layout: str = "channels_first",
    nodata: Any = "auto",
) -> xr.Dataset:
    """Make a store of patches that are already cut, without copying them.

    Parameters
    ----------
    patches : array
        NumPy, memory-mapped, zarr or dask; unscaled, north up, with NaN where missing.
    channels : list of str, optional
        The channels' names; by default ``channel_0``, ``channel_1`` and so on.
    points : DataFrame, optional
        One row for each patch, in the same order.
    target, x, y, crs, nodata : optional
        As in `from_table`: columns of ``points``, or values.
    layout : {"channels_first", "channels_last"}
        Whether ``patches`` is (point, channel, row, col) or (point, row, col, channel).

    Returns
    -------
    Dataset

    Examples
    --------
    >>> store = from_arrays(np.zeros((3, 2, 5, 5)), channels=["slope", "ndvi"], target=[1, 4, 2])
    >>> dict(store["patches"].sizes)
    {'point': 3, 'channel': 2, 'row': 5, 'col': 5}
    """
    values = _channels_first(patches, layout)
    names = _channel_names(channels, values.shape[1], layout)
    table = pd.DataFrame(index=range(len(values))) if points is None else points
    store = point_store(
        read_points(table, target, x, y, crs, has_index=points is not None, nodata=nodata)
    )
    if store.sizes["point"] != len(values):
        raise PatchimpError(
            f"`points` has {store.sizes['point']:,} rows for {len(values):,} patches. "
            "Give one row for each patch, in the same order."
        )
    return with_patches(store, values, names, names)


def _channels_first(patches: Any, layout: str) -> Any:
    if layout not in LAYOUTS:
        raise unknown("layout", layout, LAYOUTS)
    values = patches.data if isinstance(patches, xr.DataArray) else patches
    if not hasattr(values, "chunks"):
        values = values if np.ma.isMaskedArray(values) else np.asarray(values)
    elif not hasattr(values, "dask"):  # A zarr or HDF5 array, which NumPy would read whole.
        import dask.array

        values = dask.array.from_array(values, chunks=values.chunks or "auto", name=False)
    if values.ndim != 4 or values.dtype.kind not in "biuf" or 0 in values.shape:
        raise PatchimpError(
            "`patches` must hold numbers in four dimensions (point, channel, row, col), not "
            f"{values.dtype} shaped {values.shape}. For a table, use from_table."
        )
    return values.transpose(LAYOUTS[layout])


def _channel_names(channels: Sequence[str] | None, count: int, layout: str) -> list[str]:
    if channels is None:
        return [f"channel_{number}" for number in range(count)]
    names = [channels] if isinstance(channels, str) else [str(name) for name in channels]
    if len(names) != count:
        raise PatchimpError(
            f"`channels` has {len(names)} names, but with layout={layout!r} the patches have "
            f"{count} channels. Check the names and `layout`."
        )
    if twice := repeated(names):
        raise PatchimpError(f"`channels` repeats {listing(twice)}. Give each its own name.")
    return names
