"""Cut many windows from one raster, reading only the blocks that they touch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from patchimp._rasters.raster import Raster, read_box

BOX_BYTES = 32 << 20


class Box(NamedTuple):
    """Cells to read in one call, the windows that lie in them, and the memory of their blocks."""

    rows: range
    cols: range
    windows: np.ndarray
    nbytes: float


def cut_windows(raster: Raster, rows: np.ndarray, cols: np.ndarray, size: int) -> np.ndarray:
    """North-up windows about cells counted from the north-west, as (point, band, row, col)."""
    grid = raster.grid
    tops, lefts = rows - size // 2, cols - size // 2
    tops = grid.height - size - tops if grid.is_south_up else tops
    lefts = grid.width - size - lefts if grid.is_mirrored else lefts
    if grid.period:
        lefts = (lefts + size - 1) % grid.period - size + 1
    touches = (tops > -size) & (tops < grid.height) & (lefts > -size) & (lefts < grid.width)
    windows = np.empty((len(rows), len(raster.layers), size, size), np.float32)
    windows[~touches] = np.nan
    boxes = _boxes(raster, np.array([tops, lefts]), np.flatnonzero(touches), size)
    for batch in _batches(boxes):
        with raster.open() as read:
            for box in batch:
                cells = read_box(raster, read, box.rows, box.cols)
                if cells.shape[1:] == (size, size):
                    windows[box.windows] = cells
                    continue
                views = np.moveaxis(sliding_window_view(cells, (size, size), axis=(1, 2)), 0, 2)
                chosen = box.windows
                windows[chosen] = views[tops[chosen] - box.rows[0], lefts[chosen] - box.cols[0]]
    return windows[..., :: -1 if grid.is_south_up else 1, :: -1 if grid.is_mirrored else 1]


def cut_box(raster: Raster, rows: range, cols: range) -> np.ndarray:
    """One north-up (band, row, col) box of cells counted from the north-west."""
    grid = raster.grid
    rows = range(grid.height - rows.stop, grid.height - rows.start) if grid.is_south_up else rows
    cols = range(grid.width - cols.stop, grid.width - cols.start) if grid.is_mirrored else cols
    with raster.open() as read:
        cells = read_box(raster, read, rows, cols)
    return cells[:, :: -1 if grid.is_south_up else 1, :: -1 if grid.is_mirrored else 1]


def _boxes(raster: Raster, corners: np.ndarray, chosen: np.ndarray, size: int) -> Iterator[Box]:
    """Halve the windows until each group's bounding box is small and has no idle block."""
    if not chosen.size:
        return
    starts = corners[:, chosen]
    if chosen.size == 1:  # as most are where points are sparse, so this is kept short
        (top, left), (height, width) = starts[:, 0].tolist(), raster.block
        blocks = ((top % height + size - 1) // height + 1) * (
            (left % width + size - 1) // width + 1
        )
        nbytes = blocks * height * width * raster.cell_bytes
        yield Box(range(top, top + size), range(left, left + size), chosen, nbytes)
        return
    low, high = starts.min(axis=1), starts.max(axis=1) + size
    block = np.array(raster.block)[:, None]
    first, last = starts // block, (starts + size - 1) // block
    spans = last.max(axis=1) - first.min(axis=1) + 1
    is_small = np.prod(high - low, dtype=float) * raster.cell_bytes <= BOX_BYTES
    if (high - low == size).all() or (is_small and _all_touched(first, last, spans)):
        nbytes = np.prod(spans * block[:, 0], dtype=float) * raster.cell_bytes
        yield Box(range(low[0], high[0]), range(low[1], high[1]), chosen, nbytes)
        return
    # Part them along a block's edge if there is one, so that few blocks serve both halves.
    keys = first if np.ptp(first, axis=1).any() else starts
    key = keys[np.ptp(keys, axis=1).argmax()]
    is_before = key <= (key.min() + key.max()) // 2
    yield from _boxes(raster, corners, chosen[is_before], size)
    yield from _boxes(raster, corners, chosen[~is_before], size)


def _all_touched(first: np.ndarray, last: np.ndarray, spans: np.ndarray) -> bool:
    """Whether every block of the bounding box lies under a window."""
    origin = first.min(axis=1, keepdims=True)
    (top, left), (bottom, right) = first - origin, last - origin + 1
    # Each window adds one from its first block on, and takes it away after its last.
    steps = np.zeros(spans + 1, int)
    for rows, cols, sign in (
        (top, left, 1),
        (top, right, -1),
        (bottom, left, -1),
        (bottom, right, 1),
    ):
        np.add.at(steps, (rows, cols), sign)
    return bool(steps.cumsum(axis=0).cumsum(axis=1)[:-1, :-1].all())


def _batches(boxes: Iterator[Box]) -> Iterator[list[Box]]:
    """Boxes to read before closing the file, which is what frees GDAL's cache of its blocks."""
    batch: list[Box] = []
    nbytes = 0.0
    for box in boxes:
        batch.append(box)
        nbytes += box.nbytes
        if nbytes > 4 * BOX_BYTES:
            yield batch
            batch, nbytes = [], 0.0
    if batch:
        yield batch
