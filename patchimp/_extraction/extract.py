"""Make a store from rasters and points."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import coordinates, crs_wkt
from patchimp._core.errors import PatchimpError, listing, whole_number
from patchimp._core.names import repeated
from patchimp._core.progress import progress_bar
from patchimp._extraction.classes import layer_channels
from patchimp._extraction.cutting import Cutter, cut_into_memory
from patchimp._extraction.filling import fill_array
from patchimp._extraction.layers import Layers, open_layers
from patchimp._extraction.placing import dates_on, place, points_on, warn_of_points_off
from patchimp._folders.location import Location, check_workers_see
from patchimp._points.coordinate_names import is_longitude
from patchimp._points.points import read_points
from patchimp._store.channel_counts import as_json
from patchimp._store.data import as_store
from patchimp._store.drafts import check_writable, draft_store
from patchimp._store.layout import MAIN_ARRAY, PatchNames, with_patches
from patchimp._store.storage import chunk_shape, open_store, write_dataset

LARGEST_WINDOW = 1024

Categorical = str | Iterable[str] | Mapping[str, Iterable[int]]
Nodata = Literal["auto"] | float | Sequence[float] | Mapping[str, Any] | None


def extract(
    rasters: Any,
    points: pd.DataFrame | str | os.PathLike[str],
    *,
    window: int | Sequence[int],
    target: Any = None,
    x: Any = None,
    y: Any = None,
    crs: Any = None,
    categorical: Categorical = (),
    like: Any = None,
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
        multi-band file's layers by their descriptions.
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
        A column of dates or years. Each point takes the latest step of each dated layer at or
        before its date. Without it, every step is a layer of its own.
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
    size = _largest(window)
    location = None if out is None else Location(out)
    if location is not None:
        check_writable(location, overwrite)
    table = read_points(points, target, x, y, crs, needs_locations=True, nodata=nodata)
    if isinstance(nodata, Mapping):
        nodata = {name: codes for name, codes in nodata.items() if name not in table.declared}
    layers = open_layers(rasters, categorical, like, nodata, time)
    if shared := [name for name in table.declared if name in layers.stack.layers]:
        raise PatchimpError(
            f"`nodata` names {listing(shared)}, which is both a target and a layer. Rename the "
            "column, or the layer by passing `rasters` as a mapping."
        )
    store = points_on(layers.stack, table)
    cutter = Cutter(layers, coordinates(store), dates_on(layers, store), size)
    if location is None:
        return _labelled(store, layers, cut_into_memory(cutter, progress), MAIN_ARRAY)
    _write(store, cutter, location, overwrite, progress)
    return open_store(location.url)


def add_patches(
    store: xr.Dataset | str | os.PathLike[str],
    rasters: Any,
    *,
    name: str,
    window: int | Sequence[int],
    categorical: Categorical = (),
    like: Any = None,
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
    size, store = _largest(window), as_store(store)
    _check_name(store, name)
    xy = coordinates(store)
    if xy is None:
        raise PatchimpError(
            "The store's points have no locations. Give `x` and `y` to from_table or from_arrays."
        )
    layers = open_layers(rasters, categorical, like, nodata, time)
    xy = place(xy, crs_wkt(store), layers.stack, is_longitude(store.attrs.get("x_column")))
    warn_of_points_off(layers.stack, xy)
    cutter = Cutter(layers, xy, dates_on(layers, store), size)
    return _labelled(store, layers, cut_into_memory(cutter, progress), name)


def _largest(window: Any) -> int:
    sizes = list(window) if pd.api.types.is_list_like(window) and len(window) else [window]
    return max(whole_number("window", size, most=LARGEST_WINDOW) for size in sizes)


def _check_name(store: xr.Dataset, name: str) -> None:
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise PatchimpError(f"`name` must be a plain word such as 'coarse', not {name!r}.")
    if taken := [key for key in PatchNames.of(name) if key in store.variables or key in store.dims]:
        raise PatchimpError(f"The store already has {listing(taken)}. Choose another `name`.")


def _write(
    store: xr.Dataset, cutter: Cutter, location: Location, overwrite: bool, progress: bool | None
) -> None:
    import dask.array

    with draft_store(location, overwrite) as draft:
        draft.scratch.make_folder()
        check_workers_see(draft.location)
        with progress_bar(cutter.window_count, "windows", progress, "Extracting") as bar:
            cutter.cut(bar, categorical=True, scratch=draft.scratch)
            cutter.cut(bar, categorical=False, scratch=draft.scratch)
        chunks = chunk_shape(cutter.shape, 4)
        blank = dask.array.empty(cutter.shape, chunks=chunks, dtype=np.float32)
        store = _labelled(store, cutter.layers, blank, MAIN_ARRAY)
        write_dataset(store, draft.location, skip_lazy=True)
        with progress_bar(cutter.window_count, "windows", progress, "Writing") as bar:
            array = draft.location.child(MAIN_ARRAY)
            tallies = fill_array(cutter, draft.scratch, array, chunks[0], bar)
        draft.notes["census"] = {MAIN_ARRAY: as_json(tallies)}


def _labelled(store: xr.Dataset, layers: Layers, values: Any, name: str) -> xr.Dataset:
    channels, features = zip(*layer_channels(layers.stack.layers, layers.classes), strict=True)
    if twice := repeated(channels):
        raise PatchimpError(
            f"{listing(twice)} would name both a layer and a class of a categorical layer. "
            "Rename one of them by passing `rasters` as a mapping."
        )
    return with_patches(store, values, channels, features, name, layers.record())
