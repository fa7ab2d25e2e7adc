"""Write a map as cloud-optimised GeoTIFFs that open in a GIS with their names and colours.

The files are drafted in a hidden folder, read back, and only then moved into place. GDAL makes a
cloud-optimised file only as a copy, so each is first written plain.
"""

import errno
import filecmp
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TypeAlias
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
import xarray as xr
from rasterio.io import DatasetWriter
from rasterio.windows import Window

from patchimp._core.budgets import TASK_BYTES
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.names import SafeNames
from patchimp._folders.location import Location, explained_writes
from patchimp._folders.lock import Lock
from patchimp._rasters.grid import Grid, Tile
from patchimp._report.contents import names
from patchimp._report.kinds.maps.contents import (
    applicable_cells,
    by_output,
    checked_maps,
    dominant_cells,
    holds_maps,
    output_dimension,
)
from patchimp._report.kinds.maps.gridded import GriddedMap
from patchimp._report.palette import feature_colours

LAYERS = ("prediction", "attribution", "dominant")  # which every map has
# The variables whose values are numbers in a list of names, besides `dominant`.
_ATTRIBUTE_WITH_NAMES = {"most_dissimilar": "applicability_features", "missing_layer": "layers"}
_SIDECARS = (".aux.xml", ".ovr")  # GDAL reads these with a file, and believes them over it
_DRAFTS, _LOCK = ".patchimp-drafts", ".patchimp-drafts.lock"
_BLOCK_SIDE = 256  # in cells
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 2 * TASK_BYTES,  # It would take a twentieth of the machine's memory.
    "GDAL_PAM_ENABLED": "YES",  # A CRS that GeoTIFF cannot hold goes into the .aux.xml.
}
_UNCHANGED = "The files that were there are as they were."

_Checksums: TypeAlias = dict[Tile, int]  # of the cells that were written to a file


@dataclass(frozen=True)
class _GeoTiff:
    """What one file is to hold."""

    name: str
    band_names: Sequence[str]
    values_of: Callable[[xr.Dataset], np.ndarray]
    """Gives ([band,] y, x) values from a loaded tile of the map."""
    classes: Sequence[str] = ()
    """The names that the values are the numbers of, if they are no measurements."""

    @property
    def dtype(self) -> np.dtype:
        """The smallest type that numbers the file's classes and nodata, or else float32."""
        return np.min_scalar_type(len(self.classes)) if self.classes else np.dtype(np.float32)

    @property
    def nodata(self) -> float:
        """The number of a blank cell: the type's largest in a file of classes, or else NaN."""
        return np.iinfo(self.dtype).max if self.classes else np.nan

    def cells(self, maps: xr.Dataset) -> np.ndarray:
        """Return the (band, y, x) numbers to write for a loaded tile of the map."""
        values = self.values_of(maps)
        numbers = np.where(np.isnan(values), self.nodata, values).astype(self.dtype, order="C")
        return numbers.reshape(-1, *numbers.shape[-2:])


def to_geotiff(
    maps: xr.Dataset, folder: str | os.PathLike[str], *, overwrite: bool = False
) -> list[Path]:
    """Write a map as cloud-optimised GeoTIFFs, in bounded memory.

    Each variable with a value in every cell gets a file of its name. ``prediction.tif`` has a band
    for each output, and ``attribution.tif`` one for each feature. ``dominant.tif`` has the
    features' colours, and their names in ``dominant.tif.aux.xml``. With classes or several
    targets, each has its own attribution and dominant file.

    Parameters
    ----------
    maps
        From `map_attribution` or `open_result`, whole or narrowed. Rows and columns that a
        selection left out in the middle are written as blanks.
    folder
        A folder on disk, which is made if need be.
    overwrite
        Replace files of those names, and their ``.aux.xml`` and ``.ovr`` sidecars.

    Returns
    -------
    list of Path
        The GeoTIFFs. None appears until all have been written and read back.

    Examples
    --------
    >>> import tempfile, patchimp as pi
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rasters, points = pi.datasets.landscape(folder, points=50)
    ...     store = pi.extract(rasters / "slope.tif", points, window=1)
    ...     maps = pi.map_attribution(lambda x: x[:, 0, 0, 0], store, rasters, step=10)
    ...     [path.name for path in pi.to_geotiff(maps, f"{folder}/maps")][:3]
    ['prediction.tif', 'attribution.tif', 'dominant.tif']
    """
    geotiffs = _geotiffs_of(_checked_whole_map(maps))
    if not overwrite:
        check_free(
            [path for file in geotiffs for path in _with_sidecars(on_disk(folder) / file.name)]
        )
    return write_geotiffs(maps, folder, overwrite)


def on_disk(folder: str | os.PathLike[str]) -> Path:
    """Return the whole path of a folder for GeoTIFFs, or refuse a URL or a file."""
    location = Location(folder)
    if not location.is_local or location.is_file():
        raise PatchimpError(f"GeoTIFFs are written to a folder on disk, and {folder} is not one.")
    return Path(location.path)


def check_free(paths: list[Path]) -> None:
    """Refuse to go on if any of these files, which lie in one folder, is there."""
    taken = [path for path in paths if os.path.lexists(path)]
    if taken:
        raise PatchimpError(
            f"{taken[0].parent} already holds {listing(path.name for path in taken)}. Choose "
            "another folder, or pass overwrite=True (--overwrite) to replace them."
        )


def write_geotiffs(maps: xr.Dataset, folder: str | os.PathLike[str], overwrite: bool) -> list[Path]:
    """Write a map's GeoTIFFs by way of hidden drafts, and return their paths.

    Without ``overwrite``, a file may be there already only if it is just the same.
    """
    folder, gridded = on_disk(folder), GriddedMap.of(_checked_whole_map(maps))
    geotiffs = _geotiffs_of(gridded.maps)
    with explained_writes(Location(folder), _UNCHANGED), _folder_for_drafts(folder) as drafts:
        _write_drafts(gridded, geotiffs, drafts)
        new_names = [file.name for file in geotiffs]
        if not overwrite:
            new_names = [name for name in new_names if not _is_same(drafts / name, folder / name)]
            check_free([path for name in new_names for path in _with_sidecars(folder / name)])
        for name in new_names:
            _move_into_place(drafts / name, folder / name)
    return [folder / file.name for file in geotiffs]


# Which files a map makes.


def _checked_whole_map(maps: xr.Dataset) -> xr.Dataset:
    """Refuse anything but a whole result of `map_attribution`, and return it checked."""
    if not holds_maps(maps):
        raise PatchimpError(
            "to_geotiff takes a whole result of map_attribution. Write a part of one with "
            "rioxarray, as in maps['prediction'].rio.to_raster('prediction.tif')."
        )
    return checked_maps(maps)


def _cell_variables(maps: xr.Dataset) -> list[str]:
    """Name the variables with a number in every cell, but for ``dominant``, which is found anew."""
    return [
        str(name)
        for name, values in maps.items()
        if {"y", "x"} <= set(values.dims) and values.dtype.kind in "biuf" and name != "dominant"
    ]


def _geotiffs_of(maps: xr.Dataset) -> list[_GeoTiff]:
    """List the files of a checked map, those that every map has first."""
    file_names = SafeNames()
    geotiffs = [_geotiff_of_variable(maps, "prediction", file_names)]
    has_outputs = output_dimension(maps) in maps.dims
    outputs = list(by_output(maps)) if has_outputs else [None]
    for variable in ("attribution", "dominant"):
        geotiffs += [_geotiff_of_output(maps, variable, output, file_names) for output in outputs]
    for variable in _cell_variables(maps):
        if variable not in LAYERS:
            geotiffs.append(_geotiff_of_variable(maps, variable, file_names))
    return geotiffs


def _geotiff_of_output(
    maps: xr.Dataset, variable: str, output: str | None, file_names: SafeNames
) -> _GeoTiff:
    """Describe the file of ``attribution`` or ``dominant`` for one target or class, if any."""

    def values_of(tile: xr.Dataset) -> np.ndarray:
        """Return a tile's (y, x) dominant features, or its (feature, y, x) attributions."""
        [of_output] = by_output(tile, output).values()
        if variable == "dominant":
            return dominant_cells(of_output)
        return of_output.variables[variable].transpose("feature", "y", "x").values

    name = file_names.new(variable if output is None else f"{variable}_{output}") + ".tif"
    features = names(maps, "feature")
    if variable == "dominant":
        return _GeoTiff(name, [variable], values_of, classes=features)
    return _GeoTiff(name, features, values_of)


def _geotiff_of_variable(maps: xr.Dataset, variable: str, file_names: SafeNames) -> _GeoTiff:
    """Describe the file of a variable, with a band for each label of its other dimensions."""
    name = file_names.new(variable) + ".tif"
    if variable == "applicable":
        return _GeoTiff(
            name, [variable], applicable_cells, classes=["not applicable", "applicable"]
        )
    band_dimensions = [dim for dim in maps[variable].dims if dim not in ("y", "x")]
    labels_along = [map(str, maps[dimension].values) for dimension in band_dimensions]
    band_names = [" ".join(labels) or variable for labels in product(*labels_along)]
    classes = []
    if variable in _ATTRIBUTE_WITH_NAMES:
        classes = json.loads(maps.attrs.get(_ATTRIBUTE_WITH_NAMES[variable], "[]"))
    elif maps[variable].dtype == bool:
        classes = ["no", "yes"]

    def values_of(tile: xr.Dataset) -> np.ndarray:
        """Return the variable's (..., y, x) values in a loaded tile of the map."""
        return tile.variables[variable].transpose(*band_dimensions, "y", "x").values

    return _GeoTiff(name, band_names, values_of, classes if len(band_names) == 1 else ())


# The drafts.


@contextmanager
def _folder_for_drafts(folder: Path) -> Iterator[Path]:
    """Give an empty hidden folder. It has one name, so that what a killed run left is cleared."""
    folder.mkdir(parents=True, exist_ok=True)
    lock, drafts = Lock(Location(folder / _LOCK)), folder / _DRAFTS
    lock.acquire(Location(folder))
    try:
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir()
        yield drafts
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
        lock.release()


def _write_drafts(gridded: GriddedMap, geotiffs: list[_GeoTiff], drafts: Path) -> None:
    """Write each GeoTIFF of a map into ``drafts`` and check it, or raise an OSError.

    ``gridded`` is the map with the grid that it lies on.
    """
    with rasterio.Env(**_GDAL_OPTIONS):
        checksums_by_name = _write_plain_files(gridded, geotiffs, drafts)
        for geotiff in geotiffs:
            path = drafts / geotiff.name
            with _gdal_failure_as_os_error(drafts):
                _copy_optimised(geotiff, path)
                if geotiff.classes:
                    _add_class_names(geotiff.classes, Path(f"{path}.aux.xml"))
                _read_back(path, gridded.grid, checksums_by_name[geotiff.name])


@contextmanager
def _gdal_failure_as_os_error(drafts: Path) -> Iterator[None]:
    """Turn a failure of GDAL to write in the folder ``drafts`` into an OSError.

    GDAL's errors have no public class in common, and do not tell a full disk from the rest.
    """
    try:
        yield
    except Exception as error:
        is_gdals = type(error).__module__.startswith("rasterio")
        if not is_gdals and not isinstance(error, OSError | ElementTree.ParseError):
            raise
        is_full = shutil.disk_usage(drafts).free < TASK_BYTES
        raise OSError(errno.ENOSPC if is_full else errno.EIO, str(error)) from error


def _write_plain_files(
    gridded: GriddedMap, geotiffs: list[_GeoTiff], drafts: Path
) -> dict[str, _Checksums]:
    """Write each GeoTIFF uncompressed, and return the checksums of its tiles by its name.

    ``gridded`` is the map with its grid. It is read in one pass, so a lazy map's models run once.
    """
    checksums_by_name: dict[str, _Checksums] = {geotiff.name: {} for geotiff in geotiffs}
    with ExitStack() as open_files:
        with _gdal_failure_as_os_error(drafts):
            files = [
                open_files.enter_context(_open_plain(geotiff, gridded.grid, drafts))
                for geotiff in geotiffs
            ]
        for tile, maps in gridded.tiles(_cell_variables(gridded.maps)):
            for geotiff, file in zip(geotiffs, files, strict=True):
                cells = geotiff.cells(maps)
                checksums_by_name[geotiff.name][tile] = zlib.crc32(cells.data)
                with _gdal_failure_as_os_error(drafts):
                    file.write(cells, window=_window(tile))
    return checksums_by_name


def _open_plain(geotiff: _GeoTiff, grid: Grid, drafts: Path) -> DatasetWriter:
    """Start the uncompressed file, with its bands' names and its classes' colours."""
    file = rasterio.open(
        drafts / f"{geotiff.name}.plain",
        "w",
        driver="GTiff",
        width=grid.width,
        height=grid.height,
        count=len(geotiff.band_names),
        crs=grid.crs,
        transform=rasterio.Affine(*grid.affine),
        dtype=geotiff.dtype,
        nodata=geotiff.nodata,
        tiled=True,
        interleave="band",
        sparse_ok=True,
        bigtiff="if_safer",
    )
    file.descriptions = geotiff.band_names
    if geotiff.classes:
        colours = feature_colours(len(geotiff.classes))
        rgb = [tuple(bytes.fromhex(colour.removeprefix("#"))) for colour in colours]
        file.write_colormap(1, dict(enumerate(rgb)))
        file.update_tags(1, **{f"class_{code}": name for code, name in enumerate(geotiff.classes)})
    return file


def _copy_optimised(geotiff: _GeoTiff, path: Path) -> None:
    """Make the cloud-optimised file from the plain one, and delete that."""
    plain = Path(f"{path}.plain")
    rasterio.shutil.copy(
        plain,
        path,
        driver="COG",
        blocksize=_BLOCK_SIDE,
        compress="deflate",
        predictor="no" if geotiff.classes else "yes",
        resampling="mode" if geotiff.classes else "average",
        bigtiff="if_safer",
        num_threads="all_cpus",
    )
    plain.unlink()


def _add_class_names(classes: Sequence[str], sidecar: Path) -> None:
    """Put the names where GDAL and QGIS look for them, keeping any CRS that is already there."""
    root = ElementTree.Element("PAMDataset")
    if sidecar.exists():
        root = ElementTree.parse(sidecar).getroot()
    band = root.find("PAMRasterBand")
    if band is None:
        band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in classes:
        ElementTree.SubElement(categories, "Category").text = name
    sidecar.write_bytes(ElementTree.tostring(root, encoding="utf-8"))


def _read_back(path: Path, grid: Grid, checksums: _Checksums) -> None:
    """Check that a file holds what was written. GDAL's copy raises nothing when a disk fills."""
    with rasterio.open(path) as file:
        is_whole = bool(file.crs) == (grid.crs is not None)
        for tile, checksum in checksums.items():
            is_whole &= zlib.crc32(file.read(window=_window(tile)).data) == checksum
        overview_count = len(file.overviews(1))
    for level in range(overview_count):
        with rasterio.open(path, overview_level=level) as overview:
            for _, block in overview.block_windows():
                overview.read(window=block)
    if not is_whole:
        raise OSError(f"{path.name} did not read back as it was written")
    for written in filter(Path.exists, _with_sidecars(path)):
        with written.open("r+b") as file:
            os.fsync(file.fileno())


def _window(tile: Tile) -> Window:
    return Window(tile.cols.start, tile.rows.start, len(tile.cols), len(tile.rows))


# Moving them into place.


def _with_sidecars(path: Path) -> list[Path]:
    """List a GeoTIFF's path, and those of the files that GDAL would read with it."""
    return [path, *(Path(f"{path}{suffix}") for suffix in _SIDECARS)]


def _is_same(draft: Path, path: Path) -> bool:
    """Tell whether a draft is there already. A GIS may add to a sidecar, so that is left alone."""
    return path.is_file() and filecmp.cmp(draft, path, shallow=False)


def _move_into_place(draft: Path, path: Path) -> None:
    """Replace a file and its sidecars, or GDAL would go on reading old statistics and overviews."""
    for suffix in _SIDECARS:
        new_sidecar, sidecar = Path(f"{draft}{suffix}"), Path(f"{path}{suffix}")
        if new_sidecar.exists():
            new_sidecar.replace(sidecar)
        else:
            sidecar.unlink(missing_ok=True)
    draft.replace(path)
