"""Make a store from a table or from patches that the user already has."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series, axis_of, crs_wkt
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.names import repeated
from patchimp._points.points import check_kind, read_points
from patchimp._store.layout import point_store, with_patches

LAYOUTS = {
    "channels_first": ("point", "channel", "time", "row", "col"),
    "channels_last": ("point", "time", "row", "col", "channel"),
}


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
        The store.

    Examples
    --------
    >>> import pandas as pd, patchimp as pi
    >>> store = pi.from_table(pd.DataFrame({"clay": [9, 31], "carbon": [1, 2.5]}), target="carbon")
    >>> list(store.data_vars), store.attrs["default_target"]
    (['clay', 'carbon'], 'carbon')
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
        NumPy, memory-mapped, zarr or dask; unscaled, north up, with NaN where missing. A DataArray
        goes by its dimensions' names, and its coordinates give ``channels`` and ``points``.
    channels : list of str, optional
        The channels' names; by default ``channel_0``, ``channel_1`` and so on.
    points : DataFrame, optional
        One row for each patch, in the same order.
    target, x, y, crs, nodata
        As in `from_table`: columns of ``points``, or values.
    layout : {"channels_first", "channels_last"}
        Whether ``patches`` is (point, channel, row, col) or (point, row, col, channel). A fifth
        dimension, of time, comes before ``row``.

    Returns
    -------
    Dataset
        The store.

    Examples
    --------
    >>> import numpy as np, patchimp as pi
    >>> store = pi.from_arrays(np.zeros((3, 2, 5, 5)), channels=["slope", "ndvi"], target=[1, 4, 2])
    >>> dict(store["patches"].sizes)
    {'point': 3, 'channel': 2, 'row': 5, 'col': 5}
    """
    values = _as_array(patches)
    axes = _axes(patches, values.ndim, layout)
    values = values.transpose(list(axes.values()))
    features, has_index = None, points is not None
    if isinstance(patches, xr.DataArray):
        along_points, along_channels = (patches.dims[axes[axis]] for axis in ("point", "channel"))
        if channels is None:
            channels = channel_labels(patches, along_channels)
            features = _coordinates(patches, along_channels).get("feature")
        if points is None:
            points = _coordinates(patches, along_points).drop(columns="point", errors="ignore")
            if x is None and y is None and {"x", "y"} <= set(points):
                x, y = "x", "y"
                crs = crs_wkt(patches) if crs is None else crs
    names = _channel_names(channels, values.shape[1], layout)
    table = pd.DataFrame(index=range(len(values))) if points is None else points
    store = point_store(read_points(table, target, x, y, crs, has_index=has_index, nodata=nodata))
    if store.sizes["point"] != len(values):
        raise PatchimpError(
            f"`points` has {store.sizes['point']:,} rows for {len(values):,} patches. "
            "Give one row for each patch, in the same order."
        )
    return with_patches(store, values, names, names if features is None else [*map(str, features)])


def channel_labels(array: xr.DataArray, dimension: Hashable) -> list[str] | None:
    """The names that a DataArray gives its channels. Numbers become such as ``band_1``."""
    if dimension not in array.coords:
        return None
    labels = array[dimension].values
    prefix = f"{dimension}_" if labels.dtype.kind in "iuf" else ""
    return [f"{prefix}{label}" for label in labels]


def _coordinates(array: xr.DataArray, dimension: Hashable) -> pd.DataFrame:
    along = {name: own for name, own in array.coords.variables.items() if own.dims == (dimension,)}
    columns = {name: as_series(own) for name, own in along.items()}
    return pd.DataFrame(columns, range(array.sizes[dimension]))


def _as_array(patches: Any) -> Any:
    values = patches.data if isinstance(patches, xr.DataArray) else patches
    check_kind(values)
    if not hasattr(values, "chunks"):
        values = values if np.ma.isMaskedArray(values) else np.asarray(values)
    elif not hasattr(values, "dask"):  # A zarr or HDF5 array, which NumPy would read whole.
        import dask.array

        values = dask.array.from_array(values, chunks=values.chunks or "auto", name=False)
    if values.ndim not in (4, 5) or values.dtype.kind not in "biuf" or 0 in values.shape:
        raise PatchimpError(
            "`patches` must hold numbers in four dimensions (point, channel, row, col), or five "
            f"with time before row, not {values.dtype} shaped {values.shape}. For a table, use "
            "from_table."
        )
    return values


def _axes(patches: Any, ndim: int, layout: str) -> dict[str, int]:
    """Where each of the store's axes lies: by a DataArray's names, and otherwise by the layout."""
    if layout not in LAYOUTS:
        raise unknown("layout", layout, LAYOUTS)
    wanted = [axis for axis in LAYOUTS[layout] if axis != "time" or ndim == 5]
    named = [*map(axis_of, patches.dims if isinstance(patches, xr.DataArray) else range(ndim))]
    named = [axis if axis in wanted and named.count(axis) == 1 else None for axis in named]
    others = (axis for axis in wanted if axis not in named)
    axes = [axis or next(others) for axis in named]
    return {axis: axes.index(axis) for axis in LAYOUTS["channels_first"] if axis in axes}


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
