"""One array of a store, cut again from the rasters about any cells."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from patchimp._extraction.layers import Layers
from patchimp._maps.area import Area
from patchimp._rasters.grid import Pair, Tile, reproject
from patchimp._rasters.windows import every_window

ONE_READ_BYTES = 64 << 20  # of a tile with its halo


@dataclass(frozen=True)
class Patches:
    layers: Layers
    channels: list[str]  # those that a model receives
    window: int

    def cells(self, area: Area) -> Pair:
        """Return the rows and columns of this array's grid in which a map's cells are centred."""
        rows, cols = area.cells()
        grid = self.layers.stack.grid
        if grid == area.grid:
            return rows, cols
        x, y = area.grid.to_world(rows + 0.5, cols + 0.5)
        return grid.locate(*reproject(x, y, area.grid.crs, grid.crs))

    @property
    def cell_bytes(self) -> int:
        return 4 * (len(self.channels) + len(self.layers.stack.layers))

    def cutter(self, rows: np.ndarray, cols: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from positions among these cells to their patches.

        The tile about all the cells is read once, unless they are spread too widely for that.
        """
        tile = self.tile_about(rows, cols)
        if tile.size * self.cell_bytes > ONE_READ_BYTES:
            return lambda chosen: self.cut(rows[chosen], cols[chosen])
        patches = every_window(self._model_channels(self.layers.cut_tile(tile)), self.window)
        tops, lefts = rows - rows.min(), cols - cols.min()
        return lambda chosen: patches[tops[chosen], lefts[chosen]]

    def cut(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the (cell, channel, row, col) patches about some cells."""
        return self._model_channels(self.layers.cut_patches(rows, cols, self.window))

    def tile_about(self, rows: np.ndarray, cols: np.ndarray) -> Tile:
        """Return the smallest tile that holds the patches about some cells."""
        top, left = int(rows.min()) - self.window // 2, int(cols.min()) - self.window // 2
        return Tile.at(top, left, int(np.ptp(rows)) + self.window, int(np.ptp(cols)) + self.window)

    def _model_channels(self, cells: np.ndarray) -> np.ndarray:
        """Choose the channels that a model receives from (..., channel, row, col) of all layers."""
        all_channels = self.layers.channels
        if all_channels == self.channels:
            return cells
        positions = [all_channels.index(channel) for channel in self.channels]
        return cells[..., positions, :, :]
