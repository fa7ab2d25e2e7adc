"""Where tasks get the store's rows: from memory, or from the parcels of a shuffle."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import dask
import numpy as np

from patchimp._core.budgets import PROCESS_BYTES
from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy, lives_on_cluster, read_here
from patchimp._engine.points.shuffle import ByteRange, Parcel, Shuffle
from patchimp._folders.location import Location, explained_writes, read_ranges
from patchimp._inputs.pool import StoreArrays, row_bytes

# The sorted parcels that stay in dask's memory, by their array's name and their place in it.
HeldParcels: TypeAlias = Mapping[tuple[str, Parcel], bytes | None]


class _ProbeRow(NamedTuple):
    """A piece of a store on disk, by which a worker can tell that it sees the same store."""

    lazy: Any
    values: np.ndarray


class RowSupply:
    def __init__(
        self,
        arrays: StoreArrays,
        rows: np.ndarray,
        remote: bool,
        scratch: Callable[[], Location],
        must_use_folder: bool,
    ) -> None:
        """Plan to supply these rows of the store, listed in the order in which they are wanted.

        Arrays that are lazy, or too large to copy to ``remote`` workers, are shuffled. Their
        parcels go to a ``scratch`` folder if they are large, and otherwise stay in dask's memory. A
        probe row lets a worker check that it reads the same store.
        """
        is_large = len(rows) * row_bytes(arrays) > PROCESS_BYTES
        self.shuffle_by_array = {
            name: Shuffle(array, rows)
            for name, array in arrays.items()
            if array.ndim > 1 and (is_lazy(array) or (remote and is_large))
        }
        self.folder = scratch() if must_use_folder or (self.shuffle_by_array and is_large) else None
        if self.folder is not None:
            self.folder.child("visible").write(b"yes", durable=False)

        self._arrays_in_memory = {
            name: array for name, array in arrays.items() if name not in self.shuffle_by_array
        }
        self._position_in_memory: np.ndarray | None = None
        self._probe_rows: list[_ProbeRow] = []
        if remote:  # send workers only the rows that they need
            self._arrays_in_memory = {
                name: array[rows] for name, array in self._arrays_in_memory.items()
            }
            self._position_in_memory = np.zeros(rows.max() + 1, np.intp)
            self._position_in_memory[rows] = np.arange(len(rows))
            for array in arrays.values():
                if is_lazy(array) and not lives_on_cluster(array):
                    self._probe_rows.append(_probe_row(array, int(rows.min())))

    def check_visible(self) -> None:
        """Refuse a worker that cannot see the store or the folder. It might read them as NaN."""
        if not all(map(_reads_alike, self._probe_rows)):
            raise PatchimpError(
                "It cannot see the store. Put the store on a file system or in object storage "
                "that every worker can read, at the same path."
            )
        if self.folder is not None and not self.folder.child("visible").exists():
            raise PatchimpError(
                f"It cannot see {self.folder}. Pass an `out` on a file system or in object "
                "storage that every worker can write to, at the same path."
            )

    def sort_parcel(self, name: str, parcel: Parcel, values: np.ndarray) -> bytes | None:
        """Sort a parcel's rows, and write them to the folder or, if there is none, return them."""
        content = self.shuffle_by_array[name].sorted_bytes(parcel, values)
        if self.folder is None:
            return bytes(content)
        if len(content):
            remedy = "A run needs room there for one uncompressed copy of its scored rows."
            with explained_writes(self.folder, remedy):
                self._file(name, parcel).write(content, durable=False)
        return None

    def take(self, held_parcels: HeldParcels, rows: np.ndarray) -> StoreArrays:
        """Return these rows of every array, from memory or from its sorted parcels.

        ``held_parcels`` holds the bytes of those that are not in a folder.
        """
        positions = rows if self._position_in_memory is None else self._position_in_memory[rows]
        taken = {name: array[positions] for name, array in self._arrays_in_memory.items()}
        for name, shuffle in self.shuffle_by_array.items():
            taken[name] = shuffle.gather(rows, partial(self._read, held_parcels, name))
        return taken

    def _read(
        self, held_parcels: HeldParcels, name: str, ranges: list[ByteRange]
    ) -> Sequence[bytes | memoryview]:
        """Read some ranges of bytes from one array's sorted parcels.

        They come from the scratch folder if there is one, and else from ``held_parcels``.
        """
        if self.folder is None:
            return [
                memoryview(held_parcels[name, parcel] or b"")[start:end]
                for parcel, start, end in ranges
            ]
        if not self.folder.is_local:
            return read_ranges(
                [(self._file(name, parcel), start, end) for parcel, start, end in ranges]
            )
        contents = []  # scattered donors are a range each, too many to open a file for
        for parcel, ranges_in_parcel in groupby(ranges, attrgetter("parcel")):
            with Path(self._file(name, parcel).path).open("rb", buffering=0) as file:
                for _, start, end in ranges_in_parcel:
                    file.seek(start)
                    contents.append(file.read(end - start))
        return contents

    def _file(self, name: str, parcel: Parcel) -> Location:
        """Return the file of a sorted parcel. Arrays go by number, as any name may occur."""
        assert self.folder is not None
        array_number = list(self.shuffle_by_array).index(name)
        return self.folder.child(f"{array_number}-{parcel.stretch}-{parcel.box}")


def _probe_row(array: Any, row: int) -> _ProbeRow:
    """Read the first chunk of one row of a dask array, and keep the way to read it again."""
    first_chunk = [slice(sizes[0]) for sizes in array.chunks[1:]]
    (lazy,) = dask.optimize(array[(row, *first_chunk)])
    (values,) = read_here(lazy)
    return _ProbeRow(lazy, values)


def _reads_alike(probe: _ProbeRow) -> bool:
    """Tell whether this process reads a piece of the store as the client did."""
    with suppress(OSError, PatchimpError):
        return np.array_equal(probe.lazy.compute(scheduler="sync"), probe.values, equal_nan=True)
    return False
