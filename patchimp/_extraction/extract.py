"""Make a store from rasters and points."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import coordinates, crs_wkt
from patchimp._core.errors import PatchimpError, listing, whole_number
from patchimp._core.names import repeated
from patchimp._extraction.classes import Categorical, channel_names
from patchimp._extraction.cutting import CuttingPlan, cut_into_files, cut_into_memory
from patchimp._extraction.filling import fill_array
from patchimp._extraction.layers import Layers, open_layers
from patchimp._extraction.placing import (
    in_rasters_crs,
    point_moments,
    store_of_points_on,
    warn_of_points_off,
)
from patchimp._folders.location import Location, check_workers_see
from patchimp._points.coordinate_names import is_longitude
from patchimp._points.points import read_points
from patchimp._rasters.nodata import Nodata
from patchimp._rasters.sources import Rasters
from patchimp._store.channel_counts import as_json
from patchimp._store.data import as_store
from patchimp._store.drafts import check_writable, draft_store
from patchimp._store.layout import MAIN_ARRAY, PatchNames, with_patches
from patchimp._store.storage import chunk_shape, open_store, write_dataset

if TYPE_CHECKING:
    import dask.array

LARGEST_WINDOW = 1024


def extract(
    rasters: Rasters,
    points: pd.DataFrame | str | os.PathLike[str],
    *,
    window: int | Sequence[int],
    target: Any = None,
    x: Any = None,
    y: Any = None,
    crs: Any = None,
    categorical: Categorical = (),
    like: Rasters | None = None,
    nodata: Nodata = "auto",
    time: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> xr.Dataset:
    """Cut a patch of every raster around every point, and keep them in a store.

    Parameters
    ----------
    rasters : path, list, mapping, DataArray or Dataset
        A folder or glob (in sorted order), a file or URL, a list of them, or a mapping from a
        layer's name to its file. A single-band file's layer is called by its stem, and a
        multi-band file's layers by their descriptions. Files that are tiles of one export are read
        as one raster, as is a list of files under one name in a mapping.
    points : DataFrame, GeoDataFrame or path
        CSV, TSV, Excel, Parquet, GeoPackage, shapefile or GeoJSON. Points off the rasters are
        dropped, counted in a warning and listed in ``dropped_point``.
    window : int or list of int
        The side of a patch in cells, up to 1,024. Of several, the largest is stored, as the others
        are crops of it. The point's cell is at index ``window // 2``.
    target : str or list of str, optional
        The column or columns that models predict.
    x, y : str, optional
        The columns of easting (or longitude) and northing. By default the geometry, or else the
        one pair of columns with usual names.
    crs : str or CRS, optional
        The points' CRS. By default the file's, or else the rasters'.
    categorical : list of str or mapping, optional
        Layers of class codes, each of which becomes a 0/1 channel for every class met in the
        patches; or a mapping from each such layer to its classes.
    like : str or raster, optional
        The layer or raster whose grid the others are warped onto: bilinear for continuous layers,
        nearest for categorical ones. Without it, all grids must agree.
    nodata : number, list, None or mapping
        Codes that are missing besides those that the files declare, for all layers or by name. By
        default a usual code, such as -9999, is missing if it lies far from all other values.
        ``None`` stops that search; for a named layer it keeps even the declared code as a value.
        A target's codes are given by its name.
    time : str, optional
        A column of dates or years. Each point takes the step of each dated layer whose time
        bounds hold its date or, where there are none, the latest step at or before it. A bare year
        takes that year's first step. Without ``time``, every step is a layer of its own.
    out : path or URL, optional
        Write the store to zarr there, in bounded memory, and return it opened lazily.
    overwrite : bool
        Replace a store at ``out``. Nothing that patchimp did not write is ever replaced.
    progress : bool, optional
        Show a progress bar; by default, in terminals and notebooks.

    Returns
    -------
    Dataset
        The store. ``patches`` is float32 (point, channel, row, col): north up, NaN where missing.

    Examples
    --------
    >>> import tempfile, patchimp as pi
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rasters, points = pi.datasets.landscape(folder, points=50)
    ...     store = pi.extract(rasters, points, window=5, target="carbon", categorical="geology")
    >>> store["patches"].shape, store["channel"].values[:3].tolist()
    ((50, 8, 5, 5), ['elevation', 'geology_10', 'geology_20'])
    """
    side = _largest_window(window)
    location = None if out is None else Location(out)
    if location is not None:
        check_writable(location, overwrite)
    table = read_points(points, target, x, y, crs, needs_locations=True, nodata=nodata)
    if isinstance(nodata, Mapping):
        nodata = {
            name: codes
            for name, codes in nodata.items()
            if name not in table.targets_with_given_codes
        }
    layers = open_layers(rasters, categorical, like, nodata, time)
    if ambiguous := [
        name for name in table.targets_with_given_codes if name in layers.stack.layer_names
    ]:
        raise PatchimpError(
            f"`nodata` names {listing(ambiguous)}, which is both a target and a layer. Rename the "
            "column, or the layer by passing `rasters` as a mapping."
        )
    store = store_of_points_on(layers.stack, table)
    xy = coordinates(store)
    assert xy is not None
    plan = CuttingPlan.of(layers, xy, point_moments(layers, store), side)
    if location is None:
        layers, patches = cut_into_memory(layers, plan, progress)
        return _with_named_patches(store, layers, patches, MAIN_ARRAY)
    _write_store(store, layers, plan, location, overwrite, progress)
    return open_store(location.url)


def add_patches(
    store: xr.Dataset | str | os.PathLike[str],
    rasters: Rasters,
    *,
    name: str,
    window: int | Sequence[int],
    categorical: Categorical = (),
    like: Rasters | None = None,
    nodata: Nodata = "auto",
    time: str | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Add patches from a second grid, around the same points.

    Parameters
    ----------
    store : Dataset or path
        A store whose points have locations. It is not changed.
    rasters, window, categorical, like, nodata, time, progress
        As in `extract`. The rasters may have another CRS and cell size than the store's.
    name : str
        What `Inputs` will call the new array. Its dimensions are ``point``, ``<name>_channel``,
        ``<name>_row`` and ``<name>_col``.

    Returns
    -------
    Dataset
        The store with the new array in memory. Every point stays; where one is off the new
        rasters its cells are NaN, and a warning counts them.

    Examples
    --------
    >>> import tempfile, patchimp as pi
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rasters, points = pi.datasets.landscape(folder, points=50)
    ...     store = pi.extract(rasters / "ndvi.tif", points, window=3)
    ...     store = pi.add_patches(store, rasters / "slope.tif", name="wide", window=9)
    >>> dict(store["wide"].sizes)
    {'point': 50, 'wide_channel': 1, 'wide_row': 9, 'wide_col': 9}
    """
    side = _largest_window(window)
    store = as_store(store)
    _check_array_name(store, name)
    xy = coordinates(store)
    if xy is None:
        raise PatchimpError(
            "The store's points have no locations. Give `x` and `y` to from_table or from_arrays."
        )
    layers = open_layers(rasters, categorical, like, nodata, time)
    named_as_degrees = is_longitude(store.attrs.get("x_column"))
    xy = in_rasters_crs(xy, crs_wkt(store), layers.stack, named_as_degrees)
    warn_of_points_off(layers.stack, xy)
    plan = CuttingPlan.of(layers, xy, point_moments(layers, store), side)
    layers, patches = cut_into_memory(layers, plan, progress)
    return _with_named_patches(store, layers, patches, name)


def _largest_window(window: Any) -> int:
    """Check the ``window`` argument, and return the largest side that it gives."""
    is_several = pd.api.types.is_list_like(window) and len(window) > 0
    sides = list(window) if is_several else [window]
    return max(whole_number("window", side, most=LARGEST_WINDOW) for side in sides)


def _check_array_name(store: xr.Dataset, name: str) -> None:
    """Refuse a name for new patches that is no plain word, or whose variables the store has."""
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise PatchimpError(f"`name` must be a plain word such as 'coarse', not {name!r}.")
    if taken := [key for key in PatchNames.of(name) if key in store.variables or key in store.dims]:
        raise PatchimpError(f"The store already has {listing(taken)}. Choose another `name`.")


def _write_store(
    store: xr.Dataset,
    layers: Layers,
    plan: CuttingPlan,
    location: Location,
    overwrite: bool,
    progress: bool | None,
) -> None:
    """Write a store of points to disk with its patches, which are never all in memory.

    ``plan`` has the window and the bundles of points. The windows go to scratch files first, and
    each channel's counts of missing cells and values are saved as the store's "census".
    """
    import dask.array

    with draft_store(location, overwrite) as draft:
        draft.scratch.make_folder()
        check_workers_see(draft.location)
        layers = cut_into_files(layers, plan, draft.scratch, progress)

        # All but the patches is written first, which leaves an empty array to be filled.
        shape = plan.patches_shape(layers)
        chunks = chunk_shape(shape, np.dtype(np.float32).itemsize)
        empty_patches = dask.array.empty(shape, chunks=chunks, dtype=np.float32)
        store = _with_named_patches(store, layers, empty_patches, MAIN_ARRAY)
        write_dataset(store, draft.location, skip_lazy=True)
        array = draft.location.child(MAIN_ARRAY)
        tallies = fill_array(layers, plan, draft.scratch, array, chunks[0], progress)
        draft.notes["census"] = {MAIN_ARRAY: as_json(tallies)}


def _with_named_patches(
    store: xr.Dataset, layers: Layers, patches: "np.ndarray | dask.array.Array", name: str
) -> xr.Dataset:
    """Add (point, channel, row, col) patches to a store, as the array ``name``.

    Their channels are named, and their attributes record how they were cut.
    """
    channels, features = zip(*channel_names(layers.stack.layer_names, layers.classes), strict=True)
    if repeated_channels := repeated(channels):
        raise PatchimpError(
            f"{listing(repeated_channels)} would name both a layer and a class of a categorical "
            "layer. Rename one of them by passing `rasters` as a mapping."
        )
    return with_patches(store, patches, channels, features, name, layers.record().to_attrs())
