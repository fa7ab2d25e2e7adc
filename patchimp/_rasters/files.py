"""Rasters that GDAL reads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from patchimp._core.errors import PatchimpError, warn
from patchimp._core.names import repeated
from patchimp._core.scheduler import Scheduler
from patchimp._rasters.archives import first_bytes, is_archive, open_bytes
from patchimp._rasters.coding import Coding
from patchimp._rasters.grid import Grid
from patchimp._rasters.paths import file_name
from patchimp._rasters.raster import Raster, ReadCells, open_each

_GDAL_OPTIONS = {
    # GDAL takes a text grid with no decimal point for whole numbers, and its "nan" for 0.
    "AAIGRID_DATATYPE": "Float64",
    "GRASSASCIIGRID_DATATYPE": "Float64",
    "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO",  # a file that it would leave beside the user's
}
_TEXT_GRID_WORDS = (
    b"ncols nrows xllcorner yllcorner xllcenter yllcenter cellsize dx dy nodata_value "
    b"byteorder lsbfirst msbfirst nan null inf -inf 1.#qnan"
)
_HDF4 = b"\x0e\x03\x13\x01"


class FileRaster(Raster):
    """The bands of one file. An alpha band is a mask, not a layer."""

    def __init__(self, path: str, dataset: Any) -> None:
        if dataset.transform.is_identity or dataset.transform.is_degenerate:
            raise PatchimpError(
                f"{path} does not say where its cells lie. Georeference it (gdalwarp does so from "
                "control points), or put its world file beside it."
            )
        if any("complex" in dtype for dtype in dataset.dtypes):
            raise PatchimpError(f"{path} holds complex numbers. Save their amplitude instead.")
        if dataset.driver == "AAIGrid":
            _check_words(path)
        self.label = path
        alphas = [
            band for band, kind in enumerate(dataset.colorinterp) if kind == ColorInterp.alpha
        ]
        self._alphas = [band for band in alphas if _is_mask(dataset, band)]
        self._bands = [band for band in range(dataset.count) if band not in self._alphas]
        self._masked = [_has_mask_band(flags) for flags in dataset.mask_flag_enums]
        self._dtypes = dataset.dtypes
        nodata, scales, offsets = dataset.nodatavals, dataset.scales, dataset.offsets
        self.codings = [Coding((nodata[b],), scales[b], offsets[b]) for b in self._bands]
        self.layers = [(dataset.descriptions[band] or "").strip() for band in self._bands]
        crs = dataset.crs.to_wkt() if dataset.crs else None
        self.grid = Grid(tuple(dataset.transform)[:6], dataset.height, dataset.width, crs)
        self.block = dataset.block_shapes[0]
        self.cell_bytes = float(sum(np.dtype(dtype).itemsize + 4 for dtype in self._dtypes))

    @contextmanager
    def open(self) -> Iterator[ReadCells]:
        with _explained(self.label), rasterio.open(self.label) as dataset:
            yield partial(self._read, dataset)

    def _read(self, dataset: Any, rows: slice, cols: slice) -> np.ndarray:
        window = ((rows.start, rows.stop), (cols.start, cols.stop))
        planes, codings = {}, dict(zip(self._bands, self.codings, strict=True))
        for dtype in {self._dtypes[band] for band in self._bands}:
            bands = [band for band in self._bands if self._dtypes[band] == dtype]
            raw = dataset.read([band + 1 for band in bands], window=window)
            for band, plane in zip(bands, raw, strict=True):
                planes[band] = codings[band].values(plane)
                if self._masked[band]:
                    planes[band][dataset.read_masks(band + 1, window=window) == 0] = np.nan
        ordered = [planes[band] for band in self._bands]
        cells = ordered[0][None] if len(ordered) == 1 else np.stack(ordered)
        for band in self._alphas:
            cells[:, dataset.read(band + 1, window=window) == 0] = np.nan
        return cells


class OpenRaster(FileRaster):
    """A dataset that cannot be opened again by its name, such as a WarpedVRT or an overview."""

    def __init__(self, dataset: Any) -> None:
        if Scheduler.current().client is not None:
            raise PatchimpError(
                f"A cluster's workers cannot open {dataset.name} as it is open here. Save it as a "
                "file with rasterio.shutil.copy, and pass that."
            )
        super().__init__(dataset.name, dataset)
        self._dataset, self._lock = dataset, threading.Lock()

    @contextmanager
    def open(self) -> Iterator[ReadCells]:
        with self._lock, _explained(self.label):
            yield partial(self._read, self._dataset)


def is_plainly_open(dataset: Any) -> bool:
    """Whether opening a rasterio dataset's name gives the same cells."""
    if dataset.closed:
        return True
    is_reader = type(dataset) is rasterio.DatasetReader
    return is_reader and not dataset.options and not dataset.name.startswith("/vsimem")


def open_file(path: str) -> dict[str, Raster]:
    """A file's rasters by name. Only containers such as HDF hold several; a lone one has none."""
    with _explained(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with rasterio.open(path) as dataset:
            parts = dataset.subdatasets
            if dataset.count:
                if len(parts) > 1:
                    warn(f"Only the first image of {path} is read. Name others, as {parts[1]!r}.")
                return {"": FileRaster(path, dataset)}
    if not parts:
        raise PatchimpError(f"{path} holds no raster bands.")
    places = [tuple(part.rsplit(":", 1)[-1].strip("/").split("/")) for part in parts]
    if repeated(places):
        places = [(*place, str(number)) for number, place in enumerate(places, 1)]
    return open_each({p: partial(_open_part, part) for p, part in zip(places, parts, strict=True)})


def _open_part(part: str) -> Raster:
    return open_file(part)[""]


def _check_words(path: str) -> None:
    """Refuse a text grid with a word for missing cells, such as NA, that GDAL would read as 0."""
    numerals = b"0123456789.,+e\x1a\0"
    known = set(_TEXT_GRID_WORDS.translate(None, numerals).split())
    with open_bytes(path) as file:
        while lines := file.readlines(1 << 24):
            words = set(b" ".join(lines).lower().translate(None, numerals).split())
            if odd := sorted(word for word in words - known if word.strip(b"-")):
                raise PatchimpError(
                    f"{path} has words among its numbers, such as {odd[0].decode('latin-1')!r}, "
                    "which GDAL would read as 0. Replace them with nan or its NODATA_value."
                )


def _has_mask_band(flags: list[MaskFlags]) -> bool:
    """Whether GDAL's mask says more than the band's own nodata code and the alpha band do."""
    return flags != [MaskFlags.nodata] and not {MaskFlags.all_valid, MaskFlags.alpha} & set(flags)


def _is_mask(dataset: Any, band: int) -> bool:
    """Whether an alpha band is one. GDAL gives that tag to the last of any four bands of bytes."""
    if dataset.count == 1 or (dataset.descriptions[band] or "alpha").lower() != "alpha":
        return False
    top, left = max(dataset.height // 2 - 256, 0), max(dataset.width // 2 - 256, 0)
    cells = dataset.read(band + 1, window=((top, top + 512), (left, left + 512)))
    if not cells.any():
        cells = dataset.read(band + 1, out_shape=(512, 512))
    opaque = np.isin(cells, [255, 65535])
    # Resampling leaves a few half-transparent cells along a mask's edge.
    return bool(
        opaque.sum() > 0.5 * np.count_nonzero(cells) and (opaque | (cells == 0)).mean() > 0.9
    )


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        with rasterio.Env(**_GDAL_OPTIONS):
            yield
    except RasterioError as error:
        said = str(error.__cause__ or error)
        raise PatchimpError(
            f"{path} could not be read as a raster ({said}). {_remedy(path, said)}"
        ) from error


def _remedy(path: str, said: str) -> str:
    if first_bytes(path).startswith(_HDF4):
        return (
            "It is HDF4, which this build of GDAL does not read. Convert it to GeoTIFF, for "
            "instance with QGIS, or install rasterio and libgdal-hdf4 from conda-forge."
        )
    if is_archive(path):
        return "A compressed file is unpacked only if it is on disk and in no other. Unpack it."
    if "not recognized" in said and file_name(path).suffix.lower() not in (".tif", ".tiff"):
        return (
            "Either this build of GDAL lacks its format, or a header that belongs beside it is "
            "absent. If QGIS opens it, save it as GeoTIFF; if it is no covariate, leave it out."
        )
    return "If it is damaged or cut short, fetch it again; if it is no covariate, leave it out."
