"""A raster seen on another grid."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.io import MemoryFile
from rasterio.vrt import WarpedVRT

from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.coding import Coding
from patchimp._rasters.grid import Grid, Tile, reproject
from patchimp._rasters.raster import Codes, Raster, ReadCells, read_tile
from patchimp._rasters.steps import Steps

# GDAL will not warp without a CRS. Where either is unknown, this stands for both.
_ANY_CRS = "EPSG:3857"
_CHUNK_SIDE = 256  # in the original's cells
_SMALLEST_CHUNK_SIDE = 8  # in warped cells


@dataclass(frozen=True, eq=False)
class WarpedRaster:
    """Warps only the tiles that are read: nearest for categorical layers, else bilinear.

    A cell's value does not depend on the tile it is read in, because the transformation is exact
    and the kernel's width is fixed. GDAL's defaults would approximate both anew for each tile.
    """

    original: Raster
    grid: Grid
    is_categorical: np.ndarray  # of each band
    rows_per_cell: float
    """How many of the original's rows a warped cell spans, and at least 1."""
    cols_per_cell: float

    @classmethod
    def of(cls, original: Raster, grid: Grid, categorical: Collection[str]) -> "WarpedRaster":
        """Prepare to warp a raster onto a grid. ``categorical`` names the layers of classes."""
        is_categorical = np.array([layer in categorical for layer in original.layers])
        return cls(original, grid, is_categorical, *_cells_spanned(original.grid, grid))

    @property
    def label(self) -> str:
        return self.original.label

    @property
    def layers(self) -> list[str]:
        return self.original.layers

    @property
    def codings(self) -> list[Coding]:
        return self.original.codings

    @property
    def steps(self) -> Steps | None:
        return self.original.steps

    @property
    def chunk_shape(self) -> tuple[int, int]:
        """The rows and columns to read at once: fewer if each spans many of the original's."""
        side = int(_CHUNK_SIDE / max(self.rows_per_cell, self.cols_per_cell))
        return max(side, _SMALLEST_CHUNK_SIDE), max(side, _SMALLEST_CHUNK_SIDE)

    @property
    def cell_bytes(self) -> float:
        """The memory that reading one warped cell takes, with all the original's under it."""
        # The original's cells are held as read, in a file in memory, and in GDAL's own buffer.
        return 3 * self.original.cell_bytes * (self.rows_per_cell * self.cols_per_cell)

    def at_step(self, step: int) -> "WarpedRaster":
        """Return the warped raster of one of a cube's steps."""
        return replace(self, original=self.original.at_step(step))

    def with_codes(self, codes: Codes) -> "WarpedRaster":
        """Return the raster with these nodata codes by layer, masked before warping."""
        return replace(self, original=self.original.with_codes(codes))

    def holds(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Tell whether the original lies under these cells' centres."""
        return self.original.holds(*self.original.grid.cells_of(self.grid, rows + 0.5, cols + 0.5))

    @contextmanager
    def open(self, search: CodeSearch | None = None) -> Iterator[ReadCells]:
        """Give a function that reads warped (band, row, col) values at some rows and columns.

        A ``search`` for stray nodata codes sees the original's cells, before any blending.
        """
        with self.original.open(search) as read_original:
            yield partial(self._read, read_original)

    def _read(self, read_original: ReadCells, rows: slice, cols: slice) -> np.ndarray:
        """Read the original's cells under a rectangle, and warp them to (band, row, col)."""
        target = self.grid.part(Tile(range(rows.start, rows.stop), range(cols.start, cols.stop)))
        warped = np.full((len(self.layers), target.height, target.width), np.nan, np.float32)
        tile_under = self._tile_under(target)
        if not tile_under.size:
            return warped
        original_cells = read_tile(read_original, self.original.grid, len(self.layers), tile_under)
        for cells_grid in _turns_of_the_globe(self.original.grid.part(tile_under), target):
            for resampling, is_band_chosen in (
                (Resampling.nearest, self.is_categorical),
                (Resampling.bilinear, ~self.is_categorical),
            ):
                if is_band_chosen.any():
                    warped_from_turn = self._warp(
                        original_cells[is_band_chosen], cells_grid, target, resampling
                    )
                    warped[is_band_chosen] = np.fmax(warped[is_band_chosen], warped_from_turn)
        return warped

    def _tile_under(self, target: Grid) -> Tile:
        """Return the original's cells that warping onto ``target`` needs, which may be none.

        ``rows_per_cell`` and ``cols_per_cell`` are how many of the original's a warped cell spans.
        """
        grid = self.original.grid
        rows, cols = grid.cells_of(target, *target.sample_positions())
        has_place = np.isfinite(rows) & np.isfinite(cols)
        if not has_place.any():
            return Tile(range(0), range(0))
        rows, cols = rows[has_place], cols[has_place]
        margin = int(max(self.rows_per_cell, self.cols_per_cell)) + 3  # for the kernel
        needed_rows = _range_about(rows, margin, grid.height)
        if grid.cols_round_globe is None or grid.width < grid.cols_round_globe:
            return Tile(needed_rows, _range_about(cols, margin, grid.width))

        cols = np.unwrap(cols, period=grid.cols_round_globe)
        if np.ptp(cols) + 2 * margin >= grid.cols_round_globe:
            return Tile(needed_rows, range(-margin, grid.cols_round_globe + margin))
        return Tile(needed_rows, range(int(cols.min()) - margin, int(cols.max()) + margin))

    def _warp(
        self, cells: np.ndarray, cells_grid: Grid, target: Grid, resampling: Resampling
    ) -> np.ndarray:
        """Warp (band, row, col) values from their grid onto another."""
        has_crs = cells_grid.crs is not None and target.crs is not None

        def profile(grid: Grid) -> dict[str, object]:
            """Describe a grid in the keywords that rasterio takes."""
            return {
                "crs": grid.crs if has_crs else _ANY_CRS,
                "transform": Affine(*grid.affine),
                "nodata": np.nan,
                "height": grid.height,
                "width": grid.width,
            }

        options = {
            "resampling": resampling,
            "tolerance": 1e-9,
            "YSCALE": 1 / self.rows_per_cell,
            "XSCALE": 1 / self.cols_per_cell,
            "UNIFIED_SRC_NODATA": "NO",
        }
        with MemoryFile() as memory:
            with memory.open(
                "GTiff", count=len(cells), dtype="float32", **profile(cells_grid)
            ) as file:
                file.write(cells)
            with memory.open() as file, WarpedVRT(file, **profile(target), **options) as warped:
                return np.asarray(warped.read())


# A raster on the grid of a stack, as it is or warped.
AlignedRaster: TypeAlias = Raster | WarpedRaster


def _turns_of_the_globe(grid: Grid, target: Grid) -> list[Grid]:
    """Return the copies of a grid, moved by -360, 0 or 360 degrees, that the target overlaps."""
    if not grid.in_degrees:
        return [grid]
    longitudes, _ = reproject(*target.to_world(*target.sample_positions()), target.crs, grid.crs)
    longitudes = longitudes[np.isfinite(longitudes)]
    west, _, east, _ = grid.bounds
    turned_grids = []
    for turn in (-360, 0, 360):
        if west + turn <= longitudes.max() and east + turn >= longitudes.min():
            turned = grid.transform._replace(x_origin=grid.transform.x_origin + turn)
            turned_grids.append(replace(grid, affine=tuple(turned)))
    return turned_grids


def _range_about(positions: np.ndarray, margin: int, size: int) -> range:
    """Return the rows or columns, of ``size`` in all, within a margin of some positions."""
    return range(max(int(positions.min()) - margin, 0), min(int(positions.max()) + margin, size))


def _cells_spanned(original: Grid, target: Grid) -> tuple[float, float]:
    """Return how many of the original's rows and columns a target cell spans, and at least 1."""
    # It is measured at the target's centre, or at the original's if that one is off the original.
    row, col = np.array([target.height / 2]), np.array([target.width / 2])
    if not original.holds(*original.cells_of(target, row, col)).all():
        row, col = target.cells_of(original, [original.height / 2], [original.width / 2])
    # That place, then one cell down, then one cell to the right.
    rows, cols = original.cells_of(target, row + np.array([0, 1, 0]), col + np.array([0, 0, 1]))
    with np.errstate(invalid="ignore"):
        row_steps, col_steps = rows[1:] - rows[0], cols[1:] - cols[0]
        if original.in_degrees and not original.is_rotated:
            cols_per_turn = 360 / abs(original.transform.x_per_col)
            col_steps -= cols_per_turn * np.round(col_steps / cols_per_turn)
    cells_spanned = np.nan_to_num([np.hypot(*row_steps), np.hypot(*col_steps)], posinf=1)
    return max(float(cells_spanned[0]), 1.0), max(float(cells_spanned[1]), 1.0)
