"""What every source of cells offers, and reading beyond its edges."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from patchimp._rasters.grid import Grid

# Rows and columns inside the grid, as stored, to float32 (band, row, col) with NaN where missing.
Read = Callable[[slice, slice], np.ndarray]
# No measurement is this large. GIS programs write such values for nodata, and not all say so.
LARGEST_VALUE = 3e38


class Raster(Protocol):
    """Bands on one grid. It holds no open file, so it can be sent to a worker."""

    label: str
    layers: list[str]
    grid: Grid
    block: tuple[int, int]
    cell_bytes: float
    """The memory that reading one cell of every band takes."""

    def open(self) -> AbstractContextManager[Read]: ...


class Coding(NamedTuple):
    """How a band's stored numbers stand for values."""

    nodata: tuple[float | None, ...] = ()
    scale: float = 1
    offset: float = 0
    valid: tuple[float, float] | None = None

    def values(self, raw: np.ndarray) -> np.ndarray:
        """As float32: masked first, then scaled. ``raw`` is left as it is."""
        with np.errstate(over="ignore", invalid="ignore"):
            is_plain = (self.scale, self.offset) == (1, 0)
            scaled = raw if is_plain else raw.astype(float) * self.scale + self.offset
            values = scaled.astype(np.float32)
            for code in self.nodata:
                if code is not None and not np.isnan(code):
                    values[raw == float(code)] = np.nan
            if raw.dtype.kind == "f":
                values[(raw > LARGEST_VALUE) | (raw < -LARGEST_VALUE)] = np.nan
            if self.valid is not None:
                values[(raw < self.valid[0]) | (raw > self.valid[1])] = np.nan
        return values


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
