"""Make a store from a table or from patches that the user already has."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import as_series, axis_of, crs_wkt
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.lazy import AnyArray
from patchimp._core.names import repeated
from patchimp._points.points import (
    Coordinate,
    Crs,
    Nodata,
    PointTable,
    Target,
    check_kind,
    read_points,
)
from patchimp._store.layout import point_store, with_patches

# The order of the axes in each layout. Patches of four dimensions have no time.
LAYOUTS = {
    "channels_first": ("point", "channel", "time", "row", "col"),
    "channels_last": ("point", "time", "row", "col", "channel"),
}


def from_table(
    table: PointTable,
    *,
    target: Target | None = None,
    x: Coordinate | None = None,
    y: Coordinate | None = None,
    crs: Crs | None = None,
    nodata: Nodata = "auto",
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
    patches: ArrayLike,
    *,
    channels: Sequence[str] | None = None,
    points: PointTable | None = None,
    target: Target | None = None,
    x: Coordinate | None = None,
    y: Coordinate | None = None,
    crs: Crs | None = None,
    layout: str = "channels_first",
    nodata: Nodata = "auto",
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
    array = _as_array(patches)
    axis_positions = _axis_positions(patches, array.ndim, layout)
    array = array.transpose(list(axis_positions.values()))
    point_count, channel_count = array.shape[:2]
    has_index = points is not None  # only a table of the user's has labels that they know

    features = None
    if isinstance(patches, xr.DataArray):
        if channels is None:
            channel_dimension = patches.dims[axis_positions["channel"]]
            channels = channel_labels(patches, channel_dimension)
            features = _coordinates_along(patches, channel_dimension).get("feature")
        if points is None:
            point_dimension = patches.dims[axis_positions["point"]]
            points = _coordinates_along(patches, point_dimension)
            points = points.drop(columns="point", errors="ignore")
            if x is None and y is None and {"x", "y"} <= set(points.columns):
                x, y = "x", "y"
                if crs is None:
                    crs = crs_wkt(patches)
    if points is None:
        points = pd.DataFrame(index=range(point_count))
    channel_names = _checked_channel_names(channels, channel_count, layout)
    feature_names = channel_names if features is None else [str(name) for name in features]

    store = point_store(read_points(points, target, x, y, crs, has_index=has_index, nodata=nodata))
    if store.sizes["point"] != point_count:
        raise PatchimpError(
            f"`points` has {store.sizes['point']:,} rows for {point_count:,} patches. "
            "Give one row for each patch, in the same order."
        )
    return with_patches(store, array, channel_names, feature_names)


def channel_labels(array: xr.DataArray, dimension: Hashable) -> list[str] | None:
    """Return the names that a DataArray gives its channels along ``dimension``, if it gives any.

    Numbers are put after the dimension's name, as in ``band_1``.
    """
    if dimension not in array.coords:
        return None
    labels = array[dimension].values
    prefix = f"{dimension}_" if labels.dtype.kind in "iuf" else ""
    return [f"{prefix}{label}" for label in labels]


def _coordinates_along(array: xr.DataArray, dimension: Hashable) -> pd.DataFrame:
    """Return the coordinates that lie along just this dimension, as the columns of a table."""
    columns = {
        name: as_series(coordinate)
        for name, coordinate in array.coords.variables.items()
        if coordinate.dims == (dimension,)
    }
    return pd.DataFrame(columns, index=range(array.sizes[dimension]))


def _as_array(patches: ArrayLike) -> AnyArray:
    """Return the user's patches as a NumPy or dask array of numbers, without reading them."""
    array: AnyArray = patches.data if isinstance(patches, xr.DataArray) else patches
    check_kind(array)
    is_chunked = hasattr(array, "chunks")
    if is_chunked and not hasattr(array, "dask"):  # zarr or HDF5, which NumPy would read whole
        import dask.array

        array = dask.array.from_array(array, chunks=array.chunks or "auto", name=False)
    elif not is_chunked and not np.ma.isMaskedArray(array):
        array = np.asarray(array)
    if array.ndim not in (4, 5) or array.dtype.kind not in "biuf" or 0 in array.shape:
        raise PatchimpError(
            "`patches` must hold numbers in four dimensions (point, channel, row, col), or five "
            f"with time before row, not {array.dtype} shaped {array.shape}. For a table, use "
            "from_table."
        )
    return array


def _axis_positions(patches: ArrayLike, ndim: int, layout: str) -> dict[str, int]:
    """Map each axis of a store's patches, in the store's order, to where it lies in the user's.

    A dimension of a DataArray is the axis that its name suggests, unless another suggests the same.
    All other dimensions take the axes that are left, in the order of the layout.
    """
    if layout not in LAYOUTS:
        raise unknown("layout", layout, LAYOUTS)
    layout_axes = [axis for axis in LAYOUTS[layout] if axis != "time" or ndim == 5]
    dimensions = patches.dims if isinstance(patches, xr.DataArray) else ()
    suggested_axes = [axis_of(dimension) for dimension in dimensions]
    positions = {
        axis: suggested_axes.index(axis) for axis in layout_axes if suggested_axes.count(axis) == 1
    }
    axes_left = [axis for axis in layout_axes if axis not in positions]
    positions_left = [position for position in range(ndim) if position not in positions.values()]
    positions.update(zip(axes_left, positions_left, strict=True))
    return {axis: positions[axis] for axis in LAYOUTS["channels_first"] if axis in positions}


def _checked_channel_names(
    channels: Sequence[str] | None, channel_count: int, layout: str
) -> list[str]:
    """Return a distinct name for each channel: the user's, or by default numbered ones."""
    if channels is None:
        return [f"channel_{number}" for number in range(channel_count)]
    names = [channels] if isinstance(channels, str) else [str(name) for name in channels]
    if len(names) != channel_count:
        raise PatchimpError(
            f"`channels` has {len(names)} names, but with layout={layout!r} the patches have "
            f"{channel_count} channels. Check the names and `layout`."
        )
    if repeated_names := repeated(names):
        raise PatchimpError(
            f"`channels` repeats {listing(repeated_names)}. Give each its own name."
        )
    return names
