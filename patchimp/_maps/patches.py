"""One array of a store, cut again from the rasters about any cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from patchimp._core.budgets import TASK_BYTES
from patchimp._extraction.classes import channel_names
from patchimp._extraction.layers import Layers
from patchimp._inputs.parts import as_index
from patchimp._maps.area import Area
from patchimp._rasters.grid import Pair, Tile, reproject
from patchimp._rasters.windows import every_window

ONE_READ_BYTES = TASK_BYTES  # of a tile with its halo


class TileValues(NamedTuple):
    tile: Tile
    values: np.ndarray  # (channel, row, col), of the channels that the models receive


@dataclass(frozen=True, eq=False)
class PatchCutter:
    """Cuts the (cell, channel, row, col) patches that the models receive."""

    layers: Layers
    channels: list[str]
    window: int
    in_memory: TileValues | None = None
    """All that a small map reads, so that its files need not be opened again for each tile."""

    @cached_property
    def layer_of_channel(self) -> dict[str, str]:
        layer_of = dict(channel_names(self.layers.stack.layer_names, self.layers.classes))
        return {channel: layer_of[channel] for channel in self.channels}

    @property
    def cell_bytes(self) -> int:
        """The memory that reading one cell takes."""
        return 4 * (len(self.channels) + len(self.layers.stack.layer_names))

    def locate(self, area: Area, flat_cells: np.ndarray) -> Pair:
        """Return the rows and columns of this array's grid in which an area's cells are centred."""
        rows, cols = area.rows_and_cols(flat_cells)
        grid = self.layers.stack.grid
        if grid == area.grid:
            return rows, cols
        x, y = area.grid.to_world(rows + 0.5, cols + 0.5)
        return grid.locate(*reproject(x, y, area.grid.crs, grid.crs))

    def slice_reader(self, rows: np.ndarray, cols: np.ndarray) -> Callable[[slice], np.ndarray]:
        """Return a function that gives (cell, channel, row, col) patches for a slice of cells.

        The tile about all the cells is read once, unless they are spread too widely for that, or it
        lies within the tile whose values are already ``in_memory``.
        """
        tile = self.tile_about(rows, cols)
        if self.in_memory is not None and self.in_memory.tile.contains(tile):
            tile, values = self.in_memory
        elif tile.size * self.cell_bytes <= ONE_READ_BYTES:
            values = self._model_channels(self.layers.cut_tile(tile))
        else:
            return lambda cell_slice: self.cut(rows[cell_slice], cols[cell_slice])
        patches = every_window(values, self.window)
        tops = rows - self.window // 2 - tile.rows.start
        lefts = cols - self.window // 2 - tile.cols.start
        return lambda cell_slice: patches[tops[cell_slice], lefts[cell_slice]]

    def cut(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Read the patches about some cells, as `extract` does."""
        return self._model_channels(self.layers.cut_patches(rows, cols, self.window))

    def tile_about(self, rows: np.ndarray, cols: np.ndarray) -> Tile:
        """Return the smallest tile that holds the patches about some cells."""
        top, left = int(rows.min()) - self.window // 2, int(cols.min()) - self.window // 2
        return Tile.at(top, left, int(np.ptp(rows)) + self.window, int(np.ptp(cols)) + self.window)

    def with_tile_in_memory(self, tile: Tile, bands_by_raster: list[np.ndarray]) -> "PatchCutter":
        """Return a cutter that keeps a tile in memory, given each raster's (band, row, col)."""
        values = self._model_channels(self.layers.as_channels(tile, bands_by_raster))
        return replace(self, in_memory=TileValues(tile, values))

    def _model_channels(self, cells: np.ndarray) -> np.ndarray:
        """Choose the channels that a model receives from (..., channel, row, col) of all layers."""
        position_of = {channel: position for position, channel in enumerate(self.layers.channels)}
        positions = np.array([position_of[channel] for channel in self.channels])
        return cells[..., as_index(positions), :, :]
