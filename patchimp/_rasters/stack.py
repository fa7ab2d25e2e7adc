"""Put rasters on one grid, and cut their cells by that grid's rows and columns."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from patchimp._core.errors import PatchimpError, unknown
from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.grid import Grid, Tile
from patchimp._rasters.raster import Codes, Raster
from patchimp._rasters.sources import Rasters, layers_of, open_rasters
from patchimp._rasters.steps import NO_STEP
from patchimp._rasters.warping import AlignedRaster, WarpedRaster
from patchimp._rasters.windows import cut_tile, cut_windows


class StackedRaster(NamedTuple):
    """One raster of a stack. Stores and maps both cut it here, by the stack's rows and columns."""

    raster: AlignedRaster
    top: int
    left: int
    """The stack's row and column of the raster's north-west cell."""
    clipping_grid: Grid | None
    """The stack's grid, if the cells beyond its edges count as missing."""

    def cut_windows(
        self,
        rows: np.ndarray,
        cols: np.ndarray,
        size: int,
        moments: np.ndarray | None = None,
        search: CodeSearch | None = None,
    ) -> np.ndarray:
        """Return the (point, band, row, col) windows about some cells.

        A dated cube needs the points' ``moments``, and gives NaN to those that no step holds.
        ``rows`` and ``cols`` are (point,) on the stack's grid, where the raster begins at ``top``
        and ``left``. ``search`` looks for stray codes.
        """
        raster = self.raster
        raster_rows, raster_cols = rows - self.top, cols - self.left
        if raster.steps is None or moments is None:
            windows = cut_windows(raster, raster_rows, raster_cols, size, search)
        else:
            windows = np.full((len(rows), len(raster.layers), size, size), np.nan, np.float32)
            steps = raster.steps.step_of_each(moments)
            for step in np.unique(steps[steps != NO_STEP]).tolist():
                is_in_step = steps == step
                windows[is_in_step] = cut_windows(
                    raster.at_step(step),
                    raster_rows[is_in_step],
                    raster_cols[is_in_step],
                    size,
                    search,
                )
        if self.clipping_grid is not None:
            from_centre = np.arange(size) - size // 2
            cell_rows = rows.reshape(-1, 1, 1, 1) + from_centre[:, None]  # (point, 1, row, 1)
            cell_cols = cols.reshape(-1, 1, 1, 1) + from_centre  # (point, 1, 1, col)
            np.copyto(windows, np.nan, where=~self.clipping_grid.holds(cell_rows, cell_cols))
        return windows

    def cut_tile(self, tile: Tile, search: CodeSearch | None = None) -> np.ndarray:
        """Return the (band, row, col) values of a tile.

        ``top`` and ``left`` place the raster on the stack's grid. ``search`` looks for stray
        codes.
        """
        cells = cut_tile(self.raster, tile.moved(-self.top, -self.left), search)
        if self.clipping_grid is not None:
            is_unclipped = self.clipping_grid.holds(
                np.array(tile.rows)[:, None], np.array(tile.cols)
            )
            np.copyto(cells, np.nan, where=~is_unclipped)
        return cells


@dataclass(frozen=True)
class Stack:
    """Rasters whose cells coincide, though their extents may differ."""

    grid: Grid
    rasters: list[AlignedRaster]
    top_lefts: list[tuple[int, int]]
    """The grid's row and column of each raster's north-west cell."""
    is_clipped_to_grid: bool
    """Whether the grid's own extent bounds every layer, as it does when the user chose it."""

    @property
    def layer_names(self) -> list[str]:
        return [layer for raster in self.rasters for layer in raster.layers]

    @property
    def warped_layers(self) -> list[str]:
        warped = [raster for raster in self.rasters if isinstance(raster, WarpedRaster)]
        return [layer for raster in warped for layer in raster.layers]

    @property
    def stacked_rasters(self) -> list[StackedRaster]:
        """Each raster with its place on the grid, and the grid itself if its edges bound them."""
        clipping_grid = self.grid if self.is_clipped_to_grid else None
        return [
            StackedRaster(raster, top, left, clipping_grid)
            for raster, (top, left) in zip(self.rasters, self.top_lefts, strict=True)
        ]

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The western, southern, eastern and northern edge of all the layers together."""
        if self.is_clipped_to_grid:
            return self.grid.bounds
        wests, souths, easts, norths = np.array([raster.grid.bounds for raster in self.rasters]).T
        return wests.min(), souths.min(), easts.max(), norths.max()

    @property
    def extent(self) -> Tile:
        """The smallest tile of the grid that holds the cells of all the layers."""
        if self.is_clipped_to_grid:
            return Tile.at(0, 0, self.grid.height, self.grid.width)
        tiles = [
            Tile.at(top, left, raster.grid.height, raster.grid.width)
            for raster, top, left, _ in self.stacked_rasters
        ]
        rows, cols = reduce(Tile.joined, tiles)
        return Tile(rows, cols[: self.grid.cols_round_globe])  # at most once round the globe

    def with_codes(self, codes: Codes) -> "Stack":
        """Return the stack with these nodata codes for the layers that they name."""
        return replace(self, rasters=[raster.with_codes(codes) for raster in self.rasters])

    def coverage(self, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        """Return a (point,) mask for each raster, true for the coordinates that lie on it."""
        rows, cols = self.grid.locate(x, y)
        is_unclipped = self.grid.holds(rows, cols) if self.is_clipped_to_grid else True
        mask_of_each_raster = []
        mask_of_extent: dict[Hashable, np.ndarray] = {}  # Most rasters have the same extent.
        for raster, top, left, _ in self.stacked_rasters:
            original = raster.original if isinstance(raster, WarpedRaster) else raster
            extent = original.grid, original.covered_tiles
            if extent not in mask_of_extent:
                mask_of_extent[extent] = is_unclipped & raster.holds(rows - top, cols - left)
            mask_of_each_raster.append(mask_of_extent[extent])
        return mask_of_each_raster

    def holds(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Tell which of the (point,) coordinates lie on any raster."""
        return reduce(np.logical_or, self.coverage(x, y))


def align(rasters: list[Raster], like: Rasters | None, categorical: Collection[str]) -> Stack:
    """Stack rasters on the first one's grid, or warped where need be onto that of ``like``."""
    grid_raster = rasters[0] if like is None else _raster_meant_by(like, rasters)
    if grid_raster.grid.is_rotated:
        raise PatchimpError(
            f"{grid_raster.label} is rotated, so its rows do not run from north to south. Name a "
            "north-up raster with `like=`, and the layers are warped onto its grid."
        )
    grid = grid_raster.grid.north_up()
    if grid.crs is None:
        known_crss = [raster.grid.crs for raster in rasters if raster.grid.crs]
        grid = replace(grid, crs=known_crss[0] if known_crss else None)
    stack = on_grid(rasters, grid, categorical, is_clipped_to_grid=like is not None)
    if like is None and stack.warped_layers:
        layer, grid_layer = stack.warped_layers[0], grid_raster.layers[0]
        raise PatchimpError(
            f"Layer {layer!r} ({layers_of(rasters)[layer].grid}) is not on the grid of "
            f"{grid_layer!r} ({grid_raster.grid}). Name the grid to warp onto, as in "
            f"like={grid_layer!r}, or keep it on its own grid with add_patches."
        )
    return stack


def on_grid(
    rasters: list[Raster], grid: Grid, categorical: Collection[str], is_clipped_to_grid: bool
) -> Stack:
    """Stack rasters on a north-up grid, warped where their cells are not its own.

    With ``is_clipped_to_grid``, cells beyond the grid's edges count as missing.
    """
    aligned: list[AlignedRaster] = []
    top_lefts = []
    for raster in rasters:
        # The offset is the grid's row and column of the raster's north-west cell.
        offset = None if raster.grid.is_rotated else grid.offset_of(raster.grid.north_up())
        if offset is None:
            aligned.append(WarpedRaster.of(raster, grid, categorical))
            top_lefts.append((0, 0))
        else:
            aligned.append(raster)
            top_lefts.append(offset)
    return Stack(grid, aligned, top_lefts, is_clipped_to_grid)


def _raster_meant_by(like: Rasters, rasters: list[Raster]) -> Raster:
    """Return the raster of the layer that ``like`` names, or else open ``like`` itself."""
    raster_of_layer = layers_of(rasters)
    if isinstance(like, str) and like in raster_of_layer:
        return raster_of_layer[like]
    try:
        return open_rasters(like)[0]
    except PatchimpError as error:
        looks_like_a_name = isinstance(like, str) and not set(like) & set("./\\")
        if looks_like_a_name:
            raise unknown("layer for `like`", like, raster_of_layer) from error
        raise
