"""Cut many windows from one raster, reading only the chunks that they touch."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from patchimp._core.budgets import BATCH_BYTES
from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.grid import Grid, Tile
from patchimp._rasters.raster import read_tile
from patchimp._rasters.warping import AlignedRaster

READ_BYTES = 2 * BATCH_BYTES  # of one call, which holds its numbers and their values together
_READS_PER_OPENING = 4  # of that size


class _Read(NamedTuple):
    """A tile to read in one call."""

    tile: Tile
    points: np.ndarray
    """The positions of the points whose windows lie in it."""
    chunk_bytes: float
    """The memory of all the chunks that it touches, which GDAL keeps in its cache."""


def cut_windows(
    raster: AlignedRaster, rows: np.ndarray, cols: np.ndarray, size: int, search: CodeSearch | None
) -> np.ndarray:
    """Return north-up (point, band, row, col) windows about cells counted from the north-west.

    ``rows`` and ``cols`` are (point,). ``search`` looks for stray nodata codes in what is read.
    """
    grid, band_count = raster.grid, len(raster.layers)
    tops, lefts = rows - size // 2, cols - size // 2
    if grid.is_south_up:
        tops = grid.height - size - tops
    if grid.is_mirrored:
        lefts = grid.width - size - lefts
    if grid.cols_round_globe:
        # Each window moves to the turn of the globe in which its last column lies.
        lefts = (lefts + size - 1) % grid.cols_round_globe - size + 1
    touches_grid = (tops > -size) & (tops < grid.height) & (lefts > -size) & (lefts < grid.width)

    windows = np.empty((len(rows), band_count, size, size), np.float32)
    windows[~touches_grid] = np.nan
    reads = _plan_reads(raster, np.array([tops, lefts]), np.flatnonzero(touches_grid), size)
    for reads_of_one_opening in _per_opening(reads):
        with raster.open(search) as read_cells:
            for tile, points, _ in reads_of_one_opening:  # `points` are positions in `rows`
                cells = read_tile(read_cells, grid, band_count, tile)  # (band, row, col)
                if cells.shape[1:] == (size, size):
                    windows[points] = cells
                else:
                    tops_in_tile = tops[points] - tile.rows.start
                    lefts_in_tile = lefts[points] - tile.cols.start
                    windows[points] = every_window(cells, size)[tops_in_tile, lefts_in_tile]
    return _north_up(windows, grid)


def cut_tile(raster: AlignedRaster, tile: Tile, search: CodeSearch | None) -> np.ndarray:
    """Return the north-up (band, row, col) values of a tile counted from the north-west.

    ``search`` looks for stray nodata codes in what is read.
    """
    grid, (rows, cols) = raster.grid, tile
    if grid.is_south_up:
        rows = range(grid.height - rows.stop, grid.height - rows.start)
    if grid.is_mirrored:
        cols = range(grid.width - cols.stop, grid.width - cols.start)
    with raster.open(search) as read_cells:
        cells = read_tile(read_cells, grid, len(raster.layers), Tile(rows, cols))
    return _north_up(cells, grid)


def every_window(cells: np.ndarray, size: int) -> np.ndarray:
    """View (band, row, col) cells as all their windows: (top, left, band, row, col)."""
    return np.moveaxis(sliding_window_view(cells, (size, size), axis=(1, 2)), 0, 2)


def _north_up(cells: np.ndarray, grid: Grid) -> np.ndarray:
    """View (..., row, col) cells, read in a grid's own order, from the north-west."""
    if grid.is_south_up:
        cells = cells[..., ::-1, :]
    if grid.is_mirrored:
        cells = cells[..., ::-1]
    return cells


def _plan_reads(
    raster: AlignedRaster, corners: np.ndarray, points: np.ndarray, size: int
) -> Iterator[_Read]:
    """Yield the tiles to read for some points' windows, each with its points and its memory.

    The points are halved until a group's tile is small, and has no chunk of the file that no window
    needs. ``corners`` is (2, point): the top row and the left column of every point's window, and
    ``points`` has the positions of those to read.
    """
    if not points.size:
        return
    top_lefts = corners[:, points]  # (2, point)
    chunk_height, chunk_width = raster.chunk_shape
    bytes_per_chunk = chunk_height * chunk_width * raster.cell_bytes
    if points.size == 1:  # as most are where points are sparse, so this is kept short
        top, left = top_lefts[:, 0].tolist()
        chunks_down = (top % chunk_height + size - 1) // chunk_height + 1
        chunks_across = (left % chunk_width + size - 1) // chunk_width + 1
        chunk_bytes = chunks_down * chunks_across * bytes_per_chunk
        yield _Read(Tile.at(top, left, size, size), points, chunk_bytes)
        return

    top, left = top_lefts.min(axis=1).tolist()
    height, width = (np.ptp(top_lefts, axis=1) + size).tolist()
    chunk_sides = np.array([[chunk_height], [chunk_width]])
    first_chunks, last_chunks = top_lefts // chunk_sides, (top_lefts + size - 1) // chunk_sides
    is_one_window = height == width == size
    is_small = height * width * raster.cell_bytes <= READ_BYTES
    if is_one_window or (is_small and _touch_every_chunk(first_chunks, last_chunks)):
        chunk_counts = last_chunks.max(axis=1) - first_chunks.min(axis=1) + 1
        chunk_bytes = float(chunk_counts.prod()) * bytes_per_chunk
        yield _Read(Tile.at(top, left, height, width), points, chunk_bytes)
        return

    # Part them along a chunk's edge if there is one, so that few chunks serve both halves.
    places = first_chunks if np.ptp(first_chunks, axis=1).any() else top_lefts  # (2, point)
    along_longer_side = places[np.ptp(places, axis=1).argmax()]  # (point,)
    is_first_half = along_longer_side <= (along_longer_side.min() + along_longer_side.max()) // 2
    yield from _plan_reads(raster, corners, points[is_first_half], size)
    yield from _plan_reads(raster, corners, points[~is_first_half], size)


def _touch_every_chunk(first_chunks: np.ndarray, last_chunks: np.ndarray) -> bool:
    """Tell whether some windows leave no chunk untouched in the rectangle that they span.

    Both arguments are (2, window): the row and column of the first and last chunk under each.
    """
    origin = first_chunks.min(axis=1, keepdims=True)
    tops, lefts = first_chunks - origin
    bottoms, rights = last_chunks - origin + 1
    # Each window adds one from its first chunk on, and takes it away after its last.
    count_changes = np.zeros((bottoms.max() + 1, rights.max() + 1), int)  # (row, col) of chunks
    np.add.at(count_changes, (tops, lefts), 1)
    np.add.at(count_changes, (tops, rights), -1)
    np.add.at(count_changes, (bottoms, lefts), -1)
    np.add.at(count_changes, (bottoms, rights), 1)
    windows_per_chunk = count_changes.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
    return bool(windows_per_chunk.all())


def _per_opening(reads: Iterable[_Read]) -> Iterator[list[_Read]]:
    """Group reads between which the file stays open. Closing it is what frees GDAL's cache."""
    group: list[_Read] = []
    cached_bytes = 0.0
    for read in reads:
        group.append(read)
        cached_bytes += read.chunk_bytes
        if cached_bytes > _READS_PER_OPENING * READ_BYTES:
            yield group
            group, cached_bytes = [], 0.0
    if group:
        yield group
