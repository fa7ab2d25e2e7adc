"""One array of a store, cut again from the rasters about any cells."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from patchimp._extraction.classes import layer_channels, place_channels
from patchimp._extraction.layers import Layers
from patchimp._maps.area import Area
from patchimp._rasters.grid import Pair, reproject
from patchimp._rasters.windows import cut_box, cut_windows

ONE_READ_BYTES = 64 << 20  # of the box about a tile's cells


@dataclass(frozen=True)
class Patches:
    layers: Layers
    channels: list[str]  # those that a model receives
    window: int

    def cells(self, area: Area) -> Pair:
        """Where the centres of a map's cells fall on this array's own grid."""
        rows, cols = area.cells()
        if (grid := self.layers.stack.grid) == area.grid:
            return rows, cols
        xy = area.grid.to_world(rows + 0.5, cols + 0.5)
        return grid.locate(*reproject(*xy, area.grid.crs, grid.crs))

    @property
    def cell_bytes(self) -> int:
        return 4 * (len(self.channels) + len(self.layers.stack.layers))

    def cutter(self, rows: np.ndarray, cols: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Gives the patches of some of these cells, from one reading of the box about them all.

        Cells that are spread too widely for that are read as they are asked for.
        """
        top, left, half = rows.min(), cols.min(), self.window // 2
        down = range(top - half, rows.max() - half + self.window)
        across = range(left - half, cols.max() - half + self.window)
        if len(down) * len(across) * self.cell_bytes > ONE_READ_BYTES:
            return lambda chosen: self.cut(rows[chosen], cols[chosen])
        stack = self.layers.stack
        boxes = [
            cut_box(raster, _moved(down, -offset[0]), _moved(across, -offset[1]))[None]
            for raster, offset in zip(stack.rasters, stack.offsets, strict=True)
        ]
        [box] = self._as_channels(boxes, np.array([down]), np.array([across]))
        views = np.moveaxis(sliding_window_view(box, (self.window,) * 2, axis=(1, 2)), 0, 2)
        return lambda chosen: views[rows[chosen] - top, cols[chosen] - left]

    def cut(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """The (cell, channel, row, col) patches about some cells."""
        stack, reach = self.layers.stack, np.arange(self.window) - self.window // 2
        windows = [
            cut_windows(raster, rows - top, cols - left, self.window)
            for raster, (top, left) in zip(stack.rasters, stack.offsets, strict=True)
        ]
        return self._as_channels(windows, rows[:, None] + reach, cols[:, None] + reach)

    def _as_channels(
        self, windows: list[np.ndarray], rows: np.ndarray, cols: np.ndarray
    ) -> np.ndarray:
        """From each raster's windows, and the rows and columns that each window spans."""
        stack, classes = self.layers.stack, self.layers.classes
        names = [channel for channel, _ in layer_channels(stack.layers, classes)]
        cells = np.empty((len(rows), len(names), rows.shape[1], cols.shape[1]), np.float32)
        codes = [classes.get(layer) for layer in stack.layers]
        place_channels(cells, slice(None), np.concatenate(windows, axis=1), codes)
        if stack.is_framed:
            inside = stack.grid.holds(rows[:, :, None], cols[:, None])
            np.copyto(cells, np.nan, where=~inside[:, None])
        return cells if names == self.channels else cells[:, list(map(names.index, self.channels))]


def _moved(cells: range, by: int) -> range:
    return range(cells.start + by, cells.stop + by)
