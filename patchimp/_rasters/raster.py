"""What every source of cells offers, opening several, and reading beyond their edges."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from patchimp._core.errors import PatchimpError, warn
from patchimp._core.names import repeated
from patchimp._rasters.coding import Coding
from patchimp._rasters.grid import Grid

# Rows and columns inside the grid, as stored, to float32 (band, row, col) with NaN where missing.
ReadCells = Callable[[slice, slice], np.ndarray]


class Raster(Protocol):
    """Bands on one grid. It opens its file only to read, so it can be sent to a worker."""

    label: str
    layers: list[str]
    codings: list[Coding]
    grid: Grid
    block: tuple[int, int]
    cell_bytes: float
    """The memory that reading one cell of every band takes."""
    steps: np.ndarray | None = None
    """The moment of each step in time, if it was opened as dated and has any."""

    def open(self) -> AbstractContextManager[ReadCells]: ...


def open_each(openers: Mapping[tuple[str, ...], Callable[[], Raster]]) -> dict[str, Raster]:
    """The parts of a container, given by their groups and names.

    They go by their names, after their groups' where names recur. One that cannot be read is left
    out with a warning, if others can.
    """
    rasters, faults = {}, []
    recurring = repeated(path[-1] for path in openers)
    for path, opener in openers.items():
        try:
            rasters["_".join(path) if path[-1] in recurring else path[-1]] = opener()
        except PatchimpError as error:
            faults.append(error)
    if not rasters:
        raise faults[0]
    for fault in faults:
        warn(f"{fault} It is left out.")
    return rasters


def read_box(raster: Raster, read: ReadCells, rows: range, cols: range) -> np.ndarray:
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
