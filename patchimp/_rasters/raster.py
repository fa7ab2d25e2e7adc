"""What every source of cells offers, and reading beyond its edges."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from patchimp._rasters.coding import Coding
from patchimp._rasters.grid import Grid

# Rows and columns inside the grid, as stored, to float32 (band, row, col) with NaN where missing.
Read = Callable[[slice, slice], np.ndarray]


class Raster(Protocol):
    """Bands on one grid. It opens its file only to read, so it can be sent to a worker."""

    label: str
    layers: list[str]
    codings: list[Coding]
    grid: Grid
    block: tuple[int, int]
    cell_bytes: float
    """The memory that reading one cell of every band takes."""

    def open(self) -> AbstractContextManager[Read]: ...


def read_box(raster: Raster, read: Read, rows: range, cols: range) -> np.ndarray:
    """Any box of cells: NaN beyond the edges, and wrapped where the grid goes round the globe."""
    grid = raster.grid
    top, bottom = max(rows.start, 0), min(rows.stop, grid.height)
    width = min(grid.width, grid.period or grid.width)
    if (top, bottom) == (rows.start, rows.stop) and cols.start >= 0 and cols.stop <= width:
        return read(slice(top, bottom), slice(cols.start, cols.stop))
    box = np.full((len(raster.layers), len(rows), len(cols)), np.nan, np.float32)
    period = grid.period
    for origin in range(cols.start // period * period, cols.stop, period) if period else [0]:
        left, right = max(cols.start, origin), min(cols.stop, origin + width)
        if top < bottom and left < right:
            inside = box[:, top - rows.start : bottom - rows.start]
            inside[..., left - cols.start : right - cols.start] = read(
                slice(top, bottom), slice(left - origin, right - origin)
            )
    return box
