"""Bring the rows of a large array into the donors' order, reading it once in bounded memory.

The array is cut into parcels of whole chunks. Each parcel's rows are sorted into the order in which
spans will want them, and kept as raw bytes. A span then takes one run of bytes from each parcel.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from patchimp._core.budgets import TASK_BYTES
from patchimp._core.lazy import is_lazy


class Parcel(NamedTuple):
    stretch: int  # the number of its stretch of rows
    box: int  # the number of its box of the other dimensions


class ByteRange(NamedTuple):
    """A part of a sorted parcel."""

    parcel: Parcel
    start: int
    end: int


class Parcels:
    """How a NumPy or dask array is cut into parcels."""

    def __init__(self, array: Any) -> None:
        """Cut an array into parcels, each a stretch of rows by a box of the other dimensions."""
        self.shape, self.dtype = array.shape, array.dtype
        self.chunks = _parcel_chunks(array)
        self.row_bounds, *other_bounds = [np.cumsum([0, *sizes]) for sizes in self.chunks]
        cuts_by_axis = [[slice(*ends) for ends in pairwise(bounds)] for bounds in other_bounds]
        self.boxes: list[tuple[slice, ...]] = list(product(*cuts_by_axis))

    def stretch_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of the stretch that each of these rows lies in."""
        return np.searchsorted(self.row_bounds, rows, side="right") - 1

    def rows_of(self, parcel: Parcel) -> slice:
        """Return the stretch of the array's rows that a parcel holds."""
        return slice(self.row_bounds[parcel.stretch], self.row_bounds[parcel.stretch + 1])

    def holding(self, rows: np.ndarray) -> list[Parcel]:
        """List the parcels that hold any of these rows: each box of their stretches of rows."""
        stretches = np.unique(self.stretch_of(rows)).tolist()
        return [Parcel(*numbers) for numbers in product(stretches, range(len(self.boxes)))]


class Shuffle:
    def __init__(self, array: Any, rows: np.ndarray) -> None:
        """Plan for these distinct rows of an array, in the order in which they are wanted.

        Parcels that hold the same rows of the array make one stretch.
        """
        self.parcels = Parcels(array)
        stretches = self.parcels.stretch_of(rows)
        by_stretch = np.argsort(stretches, kind="stable")
        sorted_stretches = stretches[by_stretch]
        self._rows_by_stretch = rows[by_stretch]
        # Where each stretch's rows start among those, and each row's place in its sorted parcel.
        self._start_of_stretch = np.searchsorted(
            sorted_stretches, np.arange(len(self.parcels.row_bounds))
        )
        self._position_in_parcel = np.full(array.shape[0], -1)
        self._position_in_parcel[self._rows_by_stretch] = (
            np.arange(len(rows)) - self._start_of_stretch[sorted_stretches]
        )

    def sorted_bytes(self, parcel: Parcel, values: np.ndarray) -> memoryview:
        """Return the wanted rows among a parcel's values, in order, as bytes."""
        wanted_rows = self._rows_by_stretch[
            self._start_of_stretch[parcel.stretch] : self._start_of_stretch[parcel.stretch + 1]
        ]
        first_row = self.parcels.row_bounds[parcel.stretch]
        in_order = np.ascontiguousarray(values[wanted_rows - first_row], self.parcels.dtype)
        return in_order.reshape(-1).view(np.uint8).data

    def gather(
        self, rows: np.ndarray, read: Callable[[list[ByteRange]], Sequence[bytes | memoryview]]
    ) -> np.ndarray:
        """Return these rows of the array, given a way to read parts of its sorted parcels.

        Each parcel is a stretch of rows by a box of the other dimensions.
        """
        stretches, positions = self.parcels.stretch_of(rows), self._position_in_parcel[rows]
        # A run is some of the rows that lie one after another in a parcel, and take one read.
        stored_order = np.lexsort((positions, stretches))
        ends_run = (np.diff(stretches[stored_order]) != 0) | (np.diff(positions[stored_order]) != 1)
        runs = np.split(stored_order, np.flatnonzero(ends_run) + 1)

        dtype = self.parcels.dtype
        gathered: np.ndarray = np.empty((len(rows), *self.parcels.shape[1:]), dtype)
        for box_number, box in enumerate(self.parcels.boxes):
            box_shape = [cut.stop - cut.start for cut in box]
            row_bytes = prod(box_shape) * dtype.itemsize
            ranges = []
            for run in runs:
                parcel = Parcel(int(stretches[run[0]]), box_number)
                start = int(positions[run[0]] * row_bytes)
                ranges.append(ByteRange(parcel, start, start + len(run) * row_bytes))
            for run, content in zip(runs, read(ranges), strict=True):
                index: tuple[Any, ...] = (run, *box)
                gathered[index] = np.frombuffer(content, dtype).reshape(-1, *box_shape)
        return gathered


class Checksum(NamedTuple):
    """One parcel's term of a weighted sum of an array's bits, which any chunking gives alike."""

    patch_shape: tuple[int, ...]  # of one whole row of the array
    box: tuple[slice, ...]
    row_weights: np.ndarray  # for each of the parcel's rows; 0 for those that the run does not use

    def of(self, values: np.ndarray) -> int:
        """Return the sum of a parcel's float32 bits, each times a weight of its row and its cell.

        The cells' weights are fixed random odd numbers, and ``box`` is the parcel's part of a whole
        row.
        """
        cell_weights = np.random.PCG64(0).random_raw(self.patch_shape)[self.box] | np.uint64(1)
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32).reshape(len(values), -1)
        row_sums = np.einsum("rc,c->r", bits, cell_weights.ravel())
        return int((row_sums * self.row_weights).sum())


def _parcel_chunks(array: Any) -> tuple[tuple[int, ...], ...]:
    """Merge an array's chunks up to the size of a parcel: first within a row, then across rows."""
    if is_lazy(array):
        chunks = list(array.chunks)
    else:
        single_rows = (1,) * array.shape[0]
        chunks = [single_rows, *((size,) for size in array.shape[1:])]
    for axis in reversed(range(len(chunks))):
        largest_chunk_bytes = prod(map(max, chunks)) * array.dtype.itemsize
        merged_at_once = max(1, TASK_BYTES // largest_chunk_bytes)
        starts = np.arange(0, len(chunks[axis]), merged_at_once)
        chunks[axis] = tuple(np.add.reduceat(chunks[axis], starts).tolist())
    return tuple(chunks)
