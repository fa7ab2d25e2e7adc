"""Rasters that GDAL reads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.env import get_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.errors import PatchimpError, warn
from patchimp._core.names import repeated
from patchimp._core.scheduler import Scheduler
from patchimp._rasters.archives import first_bytes, is_archive, open_bytes
from patchimp._rasters.coding import Coding, Scaling, finite_codes
from patchimp._rasters.grid import Grid
from patchimp._rasters.paths import file_name
from patchimp._rasters.raster import Raster, ReadBands, StoredBand, open_variables

_GDAL_OPTIONS = {
    # GDAL takes a text grid with no decimal point for whole numbers, and its "nan" for 0.
    "AAIGRID_DATATYPE": "Float64",
    "GRASSASCIIGRID_DATATYPE": "Float64",
    "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO",  # a file that it would leave beside the user's
}
# GDAL goes by a GeoTIFF's own keys anyway, but would first compare them with the EPSG's registry.
# For ETRS89, that takes ten times as long as all the rest of opening a file.
_CRS_OPTION, _CRS_FROM_KEYS = "GTIFF_SRS_SOURCE", "GEOKEYS"
_TEXT_GRID_WORDS = (
    b"ncols nrows xllcorner yllcorner xllcenter yllcenter cellsize dx dy nodata_value "
    b"byteorder lsbfirst msbfirst nan null inf -inf 1.#qnan"
)
_NUMERALS = b"0123456789.,+e\x1a\0"  # with the marks that old programs put at a file's end
_HDF4_SIGNATURE = b"\x0e\x03\x13\x01"
_ALPHA_SAMPLE_SIDE = 512  # cells


class FileBand(NamedTuple):
    """How one band of a file is read."""

    gdal_index: int  # from 1
    dtype: str
    has_mask: bool
    """Whether GDAL's mask says more than the band's nodata code and the alpha band do."""
    is_alpha: bool
    """Whether the band is no layer, but hides the cells of all the others where it is 0."""


@dataclass(frozen=True)
class FileSource:
    """A dataset that GDAL opens by a path, or by the text of a VRT."""

    gdal_name: str
    label: str
    bands: tuple[FileBand, ...]

    def at_step(self, step: int) -> "FileSource":
        return self  # It has no time axis, so it is the same at every date.

    @contextmanager
    def open(self) -> Iterator[ReadBands]:
        """Open the file, and give a function that reads its bands at some rows and columns."""
        with _explaining_errors(self.label), rasterio.open(self.gdal_name) as dataset:
            yield partial(self._read, dataset)

    def _read(self, dataset: DatasetReader, rows: slice, cols: slice) -> list[StoredBand]:
        """Return each band's (row, col) numbers in a rectangle, and the cells that masks hide.

        An alpha band is not returned, but hides cells of all the others.
        """
        window = ((rows.start, rows.stop), (cols.start, cols.stop))
        numbers_by_band: dict[int, np.ndarray] = {}
        for dtype in {band.dtype for band in self.bands}:  # One call reads bands of one type.
            indexes = [band.gdal_index for band in self.bands if band.dtype == dtype]
            numbers_by_band.update(zip(indexes, dataset.read(indexes, window=window), strict=True))

        alpha_masks = [
            numbers_by_band[band.gdal_index] == 0 for band in self.bands if band.is_alpha
        ]
        stored_bands = []
        for band in self.bands:
            if band.is_alpha:
                continue
            hiding_masks = list(alpha_masks)  # each (row, col), true where hidden
            if band.has_mask:
                hiding_masks.append(dataset.read_masks(band.gdal_index, window=window) == 0)
            is_hidden = np.logical_or.reduce(hiding_masks) if hiding_masks else None
            stored_bands.append(StoredBand(numbers_by_band[band.gdal_index], is_hidden))
        return stored_bands


@dataclass(frozen=True)
class OpenDatasetSource(FileSource):
    """A dataset that cannot be opened again by its name, such as a WarpedVRT or an overview."""

    dataset: DatasetReader
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def open(self) -> Iterator[ReadBands]:
        """Give a function that reads the user's open dataset, to one thread at a time."""
        with self.lock, _explaining_errors(self.label):
            yield partial(self._read, self.dataset)


def open_file(path: str) -> dict[str, Raster]:
    """Return a file's rasters by name. Only containers such as HDF hold several.

    The raster of any other file is called "".
    """
    with _explaining_errors(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with rasterio.open(path) as dataset:
            subdatasets = dataset.subdatasets
            if dataset.count:
                if len(subdatasets) > 1:
                    warn(
                        f"The path {path} stands only for the first image in that file. Name "
                        f"others, as {subdatasets[1]!r}."
                    )
                return {"": _file_raster(path, dataset)}
    if not subdatasets:
        raise PatchimpError(f"{path} holds no raster bands.")

    # GDAL's name for one ends in its groups and variable, as in HDF5:a.h5://day/ozone.
    inner_paths = [tuple(name.rsplit(":", 1)[-1].strip("/").split("/")) for name in subdatasets]
    if repeated(inner_paths):
        inner_paths = [(*inner, str(number)) for number, inner in enumerate(inner_paths, 1)]
    openers = [partial(_open_subdataset, name) for name in subdatasets]
    return open_variables(dict(zip(inner_paths, openers, strict=True)))


def can_be_reopened(dataset: DatasetReader) -> bool:
    """Tell whether opening a rasterio dataset's name gives the same cells."""
    if dataset.closed:
        return True
    is_plain_reader = type(dataset) is DatasetReader
    return is_plain_reader and not dataset.options and not dataset.name.startswith("/vsimem")


def open_dataset_raster(dataset: DatasetReader) -> Raster:
    """Make a raster that reads from a rasterio dataset which the user holds open."""
    if Scheduler.current().client is not None:
        raise PatchimpError(
            f"A cluster's workers cannot open {dataset.name} as it is open here. Save it as a "
            "file with rasterio.shutil.copy, and pass that."
        )
    raster = _file_raster(dataset.name, dataset)
    source = OpenDatasetSource(
        gdal_name=dataset.name, label=dataset.name, bands=_file_bands(dataset), dataset=dataset
    )
    return replace(raster, source=source)


def _open_subdataset(gdal_name: str) -> Raster:
    """Open one variable of a container such as HDF. `open_file` calls its only raster ""."""
    return open_file(gdal_name)[""]


def _file_raster(path: str, dataset: DatasetReader) -> Raster:
    """Describe an open dataset as a raster that will open ``path`` again to read."""
    if dataset.transform.is_identity or dataset.transform.is_degenerate:
        raise PatchimpError(
            f"{path} does not say where its cells lie. Georeference it (gdalwarp does so from "
            "control points), or put its world file beside it."
        )
    if any("complex" in dtype for dtype in dataset.dtypes):
        raise PatchimpError(f"{path} holds complex numbers. Save their amplitude instead.")
    if dataset.driver == "AAIGrid":
        _refuse_words_among_numbers(path)

    bands = _file_bands(dataset)
    descriptions, codings = [], []
    for band, description, code, scale, offset in zip(
        bands,
        dataset.descriptions,
        dataset.nodatavals,
        dataset.scales,
        dataset.offsets,
        strict=True,
    ):
        if not band.is_alpha:
            descriptions.append((description or "").strip())
            codings.append(Coding(finite_codes([code]), Scaling(scale, offset)))
    crs = dataset.crs.to_wkt() if dataset.crs else None
    # Reading a cell takes its stored number, and its value as float32.
    cell_bytes = sum(np.dtype(band.dtype).itemsize + 4 for band in bands)
    return Raster(
        label=path,
        source=FileSource(gdal_name=path, label=path, bands=bands),
        layers=descriptions,
        codings=codings,
        grid=Grid(tuple(dataset.transform)[:6], dataset.height, dataset.width, crs),
        chunk_shape=dataset.block_shapes[0],
        cell_bytes=float(cell_bytes),
    )


def _file_bands(dataset: DatasetReader) -> tuple[FileBand, ...]:
    """Say of each band whether it is alpha, and whether its mask must be read.

    A mask need not be read if it hides nothing, or only repeats the nodata code or the alpha band.
    """
    bands = []
    for gdal_index, dtype, mask_flags, colour in zip(
        dataset.indexes, dataset.dtypes, dataset.mask_flag_enums, dataset.colorinterp, strict=True
    ):
        is_mask_of_code = mask_flags == [MaskFlags.nodata]
        is_mask_empty_or_alpha = MaskFlags.all_valid in mask_flags or MaskFlags.alpha in mask_flags
        has_mask = not is_mask_of_code and not is_mask_empty_or_alpha
        is_alpha = colour == ColorInterp.alpha and _is_true_alpha(dataset, gdal_index)
        bands.append(FileBand(gdal_index, dtype, has_mask, is_alpha))
    return tuple(bands)


def _is_true_alpha(dataset: DatasetReader, gdal_index: int) -> bool:
    """Tell from a sample of its cells whether a band that is tagged as alpha is a mask.

    GDAL gives that tag to the last of any four bands of bytes, which may be a covariate.
    """
    description = dataset.descriptions[gdal_index - 1] or "alpha"
    if dataset.count == 1 or description.lower() != "alpha":
        return False
    side = _ALPHA_SAMPLE_SIDE
    top, left = max(dataset.height // 2 - side // 2, 0), max(dataset.width // 2 - side // 2, 0)
    sample = dataset.read(gdal_index, window=((top, top + side), (left, left + side)))
    if not sample.any():
        sample = dataset.read(gdal_index, out_shape=(side, side))
    is_opaque, is_transparent = np.isin(sample, [255, 65535]), sample == 0
    # Resampling leaves a few half-transparent cells along a mask's edge.
    is_mostly_opaque = is_opaque.sum() > 0.5 * np.count_nonzero(sample)
    return bool(is_mostly_opaque and (is_opaque | is_transparent).mean() > 0.9)


def _refuse_words_among_numbers(path: str) -> None:
    """Refuse a text grid with a word for missing cells, such as NA, that GDAL would read as 0."""
    known_words = _words(_TEXT_GRID_WORDS)
    with open_bytes(path) as file:
        while lines := file.readlines(BATCH_BYTES):
            strange_words = _words(b" ".join(lines)) - known_words
            if strange_words:
                example = min(strange_words).decode("latin-1")
                raise PatchimpError(
                    f"{path} has words among its numbers, such as {example!r}, which GDAL would "
                    "read as 0. Replace them with nan or its NODATA_value."
                )


def _words(text: bytes) -> set[bytes]:
    """Return what is left of a text, in lower case, once all parts of numbers are taken out."""
    non_numerals = set(text.lower().translate(None, _NUMERALS).split())
    return {word for word in non_numerals if word.strip(b"-")}


@contextmanager
def _explaining_errors(path: str) -> Iterator[None]:
    """Set GDAL's options, and turn its failure to read a file into an error with a remedy."""
    crs_source = get_gdal_config(_CRS_OPTION) or _CRS_FROM_KEYS  # A user's own choice stands.
    try:
        with rasterio.Env(**_GDAL_OPTIONS, **{_CRS_OPTION: crs_source}):
            yield
    except RasterioError as error:
        gdal_message = str(error.__cause__ or error)
        raise PatchimpError(
            f"{path} could not be read as a raster ({gdal_message}). {_remedy(path, gdal_message)}"
        ) from error


def _remedy(path: str, gdal_message: str) -> str:
    """Return advice for the user on a file that GDAL could not read."""
    if first_bytes(path).startswith(_HDF4_SIGNATURE):
        return (
            "It is HDF4, which this build of GDAL does not read. Convert it to GeoTIFF, for "
            "instance with QGIS, or install rasterio and libgdal-hdf4 from conda-forge."
        )
    if is_archive(path):
        return "A compressed file is unpacked only if it is on disk and in no other. Unpack it."
    if "not recognized" in gdal_message and file_name(path).suffix.lower() not in (".tif", ".tiff"):
        return (
            "Either this build of GDAL lacks its format, or a header that belongs beside it is "
            "absent. If QGIS opens it, save it as GeoTIFF; if it is no covariate, leave it out."
        )
    return "If it is damaged or cut short, fetch it again; if it is no covariate, leave it out."
