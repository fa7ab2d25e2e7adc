"""Bring the rows of a large array into ring order, reading it once in bounded memory.

The array is cut into tiles of whole chunks. Each tile's rows are sorted into the order in which
spans will want them, and kept as raw bytes. A span then takes one stretch from each tile.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from math import prod
from typing import Any, TypeAlias

import numpy as np

from patchimp._core.lazy import is_lazy

_TILE_BYTES = 48 << 20

Tile: TypeAlias = tuple[int, int]  # its stretch of points, and its box of the other dimensions


class Shuffle:
    def __init__(self, array: Any, rows: np.ndarray) -> None:
        """Plan for these distinct rows, listed in the order in which they will be wanted."""
        self.shape, self.dtype = array.shape, array.dtype
        self.chunks = _tile_chunks(array)
        self.edges, *others = (np.cumsum([0, *sizes]) for sizes in self.chunks)
        self.boxes: list[Any] = list(
            product(*([slice(*ends) for ends in pairwise(own)] for own in others))
        )
        stretch = self.stretch_of(rows)
        order = np.argsort(stretch, kind="stable")
        self.rows = rows[order]
        self.starts = np.searchsorted(stretch[order], np.arange(len(self.edges)))
        self.offset = np.full(self.shape[0], -1)
        self.offset[self.rows] = np.arange(len(rows)) - self.starts[stretch[order]]

    def stretch_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, rows, side="right") - 1

    def rows_of(self, tile: Tile) -> slice:
        return slice(self.edges[tile[0]], self.edges[tile[0] + 1])

    def tiles(self, rows: np.ndarray) -> Iterator[Tile]:
        """The tiles that hold these rows."""
        return product(np.unique(self.stretch_of(rows)).tolist(), range(len(self.boxes)))

    def sorted_bytes(self, tile: Tile, values: np.ndarray) -> memoryview:
        wanted = self.rows[self.starts[tile[0]] : self.starts[tile[0] + 1]]
        kept = np.ascontiguousarray(values[wanted - self.edges[tile[0]]], self.dtype)
        return kept.reshape(-1).view(np.uint8).data

    def gather(self, rows: np.ndarray, read: Callable[[list[tuple[Tile, int, int]]], Any]) -> Any:
        """These rows of the array. ``read`` gives the bytes of each (tile, start, end)."""
        stretch, offset = self.stretch_of(rows), self.offset[rows]
        order = np.lexsort((offset, stretch))
        breaks = (np.diff(stretch[order]) != 0) | (np.diff(offset[order]) != 1)
        runs = np.split(order, np.flatnonzero(breaks) + 1)
        gathered: Any = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for number, box in enumerate(self.boxes):
            shape = [cut.stop - cut.start for cut in box]
            size = prod(shape) * self.dtype.itemsize
            ranges = [
                (
                    (int(stretch[run[0]]), number),
                    int(offset[run[0]] * size),
                    int((offset[run[-1]] + 1) * size),
                )
                for run in runs
            ]
            for run, content in zip(runs, read(ranges), strict=True):
                gathered[(run, *box)] = np.frombuffer(content, self.dtype).reshape(-1, *shape)
        return gathered

    def checksum(self, tile: Tile, row_keys: np.ndarray) -> Callable[[np.ndarray], int]:
        """Gives a tile's term of a weighted sum of the array's bits, the same for any chunking."""
        return partial(_checksum, self.shape[1:], self.boxes[tile[1]], row_keys[self.rows_of(tile)])


def _checksum(shape: tuple[int, ...], box: Any, row_keys: np.ndarray, values: np.ndarray) -> int:
    cell_keys = np.random.PCG64(0).random_raw(shape)[box] | np.uint64(1)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32).reshape(len(values), -1)
    return int((np.einsum("rc,c->r", bits, cell_keys.ravel()) * row_keys).sum())


def _tile_chunks(array: Any) -> tuple[tuple[int, ...], ...]:
    """Merge chunks up to the size of a tile, first within a point and then across points."""
    unchunked = [(1,) * array.shape[0], *((size,) for size in array.shape[1:])]
    chunks = list(array.chunks if is_lazy(array) else unchunked)
    for axis in reversed(range(len(chunks))):
        size = prod(map(max, chunks)) * array.dtype.itemsize
        starts = np.arange(0, len(chunks[axis]), max(1, _TILE_BYTES // size))
        chunks[axis] = tuple(np.add.reduceat(chunks[axis], starts).tolist())
    return tuple(chunks)
