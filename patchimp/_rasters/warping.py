"""A raster seen on another grid."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.io import MemoryFile
from rasterio.vrt import WarpedVRT

from patchimp._rasters.grid import Grid, reproject
from patchimp._rasters.raster import Raster, ReadCells, read_box

# GDAL will not warp without a CRS. Where either is unknown, this stands for both.
_ANY_CRS = "EPSG:3857"


class WarpedRaster(Raster):
    """Warps only the boxes that are read: nearest for categorical layers, else bilinear.

    A cell's value does not depend on the box it is read in, because the transformation is exact
    and the kernel's width is fixed. GDAL's defaults would approximate both anew for each box.
    """

    def __init__(self, source: Raster, grid: Grid, categorical: Collection[str]) -> None:
        self.label, self.layers, self.grid = source.label, source.layers, grid
        self.source, self.steps = source, source.steps
        self.codings = source.codings  # the same list, so that codes added here apply there
        self._is_categorical = np.array([layer in categorical for layer in source.layers])
        self._shrink = _source_cells_per_cell(source.grid, grid)
        side = int(np.clip(256 / self._shrink.max(), 8, 256))
        self.block = (side, side)
        self.cell_bytes = 3 * source.cell_bytes * float(self._shrink.prod())

    def holds(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Whether the source lies under these cells' centres."""
        source = self.source.grid
        return source.holds(*source.cells_of(self.grid, rows + 0.5, cols + 0.5))

    @contextmanager
    def open(self) -> Iterator[ReadCells]:
        with self.source.open() as read:
            yield partial(self._read, read)

    def _read(self, read: ReadCells, rows: slice, cols: slice) -> np.ndarray:
        part = self.grid.part(
            rows.start, cols.start, rows.stop - rows.start, cols.stop - cols.start
        )
        warped = np.full((len(self.layers), part.height, part.width), np.nan, np.float32)
        under_rows, under_cols = self._box_under(part)
        if not under_rows or not under_cols:
            return warped
        cells = read_box(self.source, read, under_rows, under_cols)
        under = self.source.grid.part(under_rows.start, under_cols.start, *cells.shape[1:])
        for method, bands in (
            (Resampling.nearest, self._is_categorical),
            (Resampling.bilinear, ~self._is_categorical),
        ):
            for turn in _copies(under, part) if bands.any() else []:
                warped[bands] = np.fmax(warped[bands], self._warp(cells[bands], turn, part, method))
        return warped

    def _box_under(self, part: Grid) -> tuple[range, range]:
        source = self.source.grid
        rows, cols = source.cells_of(part, *_lattice(part))
        known = np.isfinite(rows) & np.isfinite(cols)
        if not known.any():
            return range(0), range(0)
        margin = int(self._shrink.max()) + 3
        rows, cols = rows[known], cols[known]
        down = _span(rows, margin, source.height)
        if source.period is None or source.width < source.period:
            return down, _span(cols, margin, source.width)
        cols = np.unwrap(cols, period=source.period)
        if np.ptp(cols) + 2 * margin >= source.period:
            return down, range(-margin, source.period + margin)
        return down, range(int(cols.min()) - margin, int(cols.max()) + margin)

    def _warp(self, cells: np.ndarray, source: Grid, target: Grid, method: Any) -> np.ndarray:
        has_crs = source.crs is not None and target.crs is not None

        def profile(grid: Grid) -> dict[str, Any]:
            crs, transform = grid.crs if has_crs else _ANY_CRS, Affine(*grid.affine)
            shape = {"height": grid.height, "width": grid.width}
            return {"crs": crs, "transform": transform, "nodata": np.nan, **shape}

        options = {
            "YSCALE": 1 / self._shrink[0],
            "XSCALE": 1 / self._shrink[1],
            "UNIFIED_SRC_NODATA": "NO",
        }
        with MemoryFile() as memory:
            with memory.open("GTiff", count=len(cells), dtype="float32", **profile(source)) as file:
                file.write(cells)
            with (
                memory.open() as file,
                WarpedVRT(
                    file, resampling=method, tolerance=1e-9, **profile(target), **options
                ) as warped,
            ):
                return np.asarray(warped.read())


def with_source(raster: Raster, change: Callable[[Any], Raster]) -> Raster:
    """The raster with a change made to its own cells, before any warping."""
    if not isinstance(raster, WarpedRaster):
        return change(raster)
    changed = copy(raster)
    changed.source = change(raster.source)
    return changed


def _lattice(grid: Grid) -> list[np.ndarray]:
    """Rows and columns spread over a grid, its edges included."""
    axes = np.linspace(0, grid.height, 17), np.linspace(0, grid.width, 17)
    return [axis.ravel() for axis in np.meshgrid(*axes)]


def _copies(source: Grid, target: Grid) -> list[Grid]:
    """The source at each turn of the globe where the target's cells will look for it."""
    if not source.in_degrees:
        return [source]
    x, _ = reproject(*target.to_world(*_lattice(target)), target.crs, source.crs)
    x = x[np.isfinite(x)]
    west, _, east, _ = source.bounds
    a, b, c, *rest = source.affine
    return [
        replace(source, affine=(a, b, c + turn, *rest))
        for turn in (-360, 0, 360)
        if west + turn <= x.max() and east + turn >= x.min()
    ]


def _span(cells: np.ndarray, margin: int, size: int) -> range:
    return range(max(int(cells.min()) - margin, 0), min(int(cells.max()) + margin, size))


def _source_cells_per_cell(source: Grid, target: Grid) -> np.ndarray:
    """How many source rows and columns a target cell spans, at least 1, where the two overlap."""
    row, col = np.array([target.height / 2]), np.array([target.width / 2])
    if not source.holds(*source.cells_of(target, row, col)).all():
        row, col = target.cells_of(source, [source.height / 2], [source.width / 2])
    cells = np.array(source.cells_of(target, row + np.array([0, 1, 0]), col + np.array([0, 0, 1])))
    with np.errstate(invalid="ignore"):
        steps = cells[:, 1:] - cells[:, :1]
        if source.in_degrees and not source.is_rotated:
            turn = 360 / abs(source.affine[0])
            steps[1] -= turn * np.round(steps[1] / turn)
    return np.fmax(np.nan_to_num(np.hypot(*steps.T), posinf=1), 1)
