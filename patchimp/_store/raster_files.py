"""Rasters that GDAL reads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from patchimp._core.errors import PatchimpError
from patchimp._store.grid import Grid
from patchimp._store.raster import Read, to_values


class FileRaster:
    """The bands of one file. An alpha band is a mask, not a layer."""

    def __init__(self, path: str, dataset: Any) -> None:
        if dataset.transform.is_identity or dataset.transform.is_degenerate:
            raise PatchimpError(
                f"{path} does not say where its cells lie. Georeference it (gdalwarp does so from "
                "control points), or put its world file beside it."
            )
        if any("complex" in dtype for dtype in dataset.dtypes):
            raise PatchimpError(f"{path} holds complex numbers. Save their amplitude instead.")
        self.label = path
        self._masked = [MaskFlags.per_dataset in flags for flags in dataset.mask_flag_enums]
        # GDAL tags the last of any four bytes as alpha unless told otherwise, so a band that has
        # a name is data, and then no mask.
        self._bands = [
            band
            for band, colour in enumerate(dataset.colorinterp)
            if colour != ColorInterp.alpha or dataset.descriptions[band] or dataset.count == 1
        ]
        if len(self._bands) == dataset.count and ColorInterp.alpha in dataset.colorinterp:
            self._masked = [
                masked and MaskFlags.alpha not in flags
                for masked, flags in zip(self._masked, dataset.mask_flag_enums, strict=True)
            ]
        self._dtypes = dataset.dtypes
        self._coding = list(zip(dataset.nodatavals, dataset.scales, dataset.offsets, strict=True))
        self.layers = [(dataset.descriptions[band] or "").strip() for band in self._bands]
        crs = dataset.crs.to_wkt() if dataset.crs else None
        self.grid = Grid(tuple(dataset.transform)[:6], dataset.height, dataset.width, crs)
        self.block = dataset.block_shapes[0]
        self.cell_bytes = float(sum(np.dtype(dtype).itemsize + 4 for dtype in self._dtypes))

    @contextmanager
    def open(self) -> Iterator[Read]:
        with _explained(self.label), rasterio.open(self.label) as dataset:
            yield partial(self._read, dataset)

    def _read(self, dataset: Any, rows: slice, cols: slice) -> np.ndarray:
        window = ((rows.start, rows.stop), (cols.start, cols.stop))
        planes = {}
        for dtype in {self._dtypes[band] for band in self._bands}:
            bands = [band for band in self._bands if self._dtypes[band] == dtype]
            raw = dataset.read([band + 1 for band in bands], window=window)
            for band, plane in zip(bands, raw, strict=True):
                nodata, scale, offset = self._coding[band]
                planes[band] = to_values(plane, [nodata], scale, offset)
                if self._masked[band]:
                    planes[band][dataset.read_masks(band + 1, window=window) == 0] = np.nan
        ordered = [planes[band] for band in self._bands]
        return ordered[0][None] if len(ordered) == 1 else np.stack(ordered)


def open_file(path: str) -> dict[str, FileRaster]:
    """A file's rasters by name. Only containers such as HDF hold several; a lone one has none."""
    with _explained(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        with rasterio.open(path) as dataset:
            if dataset.count:
                return {"": FileRaster(path, dataset)}
            parts = dataset.subdatasets
    if not parts:
        raise PatchimpError(f"{path} holds no raster bands.")
    return {part.rsplit(":", 1)[-1].rsplit("/", 1)[-1]: open_file(part)[""] for part in parts}


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except RasterioError as error:
        raise PatchimpError(
            f"{path} could not be read as a raster ({error.__cause__ or error}). If it is damaged "
            "or cut short, fetch it again; if it is no covariate, leave it out."
        ) from error
