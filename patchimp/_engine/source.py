"""Where tasks get the store's rows: from memory, or from the tiles of a shuffle."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy, lives_on_cluster, read_here
from patchimp._engine.shuffle import Shuffle, Tile
from patchimp._folders.location import Location, explained_writes, read_ranges
from patchimp._inputs.pool import row_bytes

# More than this is not held in memory or sent to each worker, but shuffled through a folder.
MOST_BYTES_IN_MEMORY = 256 << 20


def needs_shuffle(arrays: Mapping[str, Any], rows: int, remote: bool) -> list[str]:
    """The arrays that are lazy, or too large to copy to other processes."""
    too_large = remote and rows * row_bytes(arrays) > MOST_BYTES_IN_MEMORY
    return [name for name, a in arrays.items() if a.ndim > 1 and (is_lazy(a) or too_large)]


class Source:
    def __init__(
        self,
        arrays: Mapping[str, Any],
        rows: np.ndarray,
        folder: Location | None,
        remote: bool,
        used: np.ndarray,
    ) -> None:
        """Plan for these of the ``used`` rows. Without a folder, tiles stay in dask's memory."""
        self.folder, shuffled = folder, needs_shuffle(arrays, len(rows), remote)
        self.shuffles = {name: Shuffle(arrays[name], rows) for name in shuffled}
        self.held = {name: array for name, array in arrays.items() if name not in shuffled}
        self.slots: np.ndarray | None = None
        self.known_rows: list[tuple[Any, np.ndarray]] = []
        if remote:
            self.held = {name: array[rows] for name, array in self.held.items()}
            self.slots = np.zeros(rows.max(initial=0) + 1, np.intp)
            self.slots[rows] = np.arange(len(rows))
            on_disk = [a for a in arrays.values() if is_lazy(a) and not lives_on_cluster(a)]
            self.known_rows = [_known_row(array, int(used.min())) for array in on_disk]
        if folder is not None:
            folder.child("visible").write(b"yes", durable=False)

    def check_visible(self) -> None:
        """A worker that cannot see the store might read it as NaN, so it is set a known row."""
        for lazy, values in self.known_rows:
            with suppress(OSError, PatchimpError):
                if np.array_equal(lazy.compute(scheduler="sync"), values, equal_nan=True):
                    continue
            raise PatchimpError(
                "It cannot see the store. Put the store on a file system or in object storage "
                "that every worker can read, at the same path."
            )
        if self.folder is not None and not self.folder.child("visible").exists():
            raise PatchimpError(
                f"It cannot see {self.folder}. Pass an `out` on a file system or in object "
                "storage that every worker can write to, at the same path."
            )

    def keep(self, name: str, tile: Tile, values: np.ndarray) -> bytes | None:
        """Sort a tile's rows, and write them to the folder or return them."""
        content = self.shuffles[name].sorted_bytes(tile, values)
        if self.folder is None:
            return bytes(content)
        if len(content):
            remedy = "A run needs room there for one uncompressed copy of its scored rows."
            with explained_writes(self.folder, remedy):
                self._file(name, tile).write(content, durable=False)
        return None

    def take(self, tiles: Mapping[tuple[str, Tile], bytes], rows: np.ndarray) -> dict[str, Any]:
        slots = rows if self.slots is None else self.slots[rows]
        taken = {name: array[slots] for name, array in self.held.items()}
        for name, shuffle in self.shuffles.items():
            taken[name] = shuffle.gather(rows, partial(self._read, tiles, name))
        return taken

    def _read(self, tiles: Any, name: str, ranges: list[tuple[Tile, int, int]]) -> list[Any]:
        if self.folder is None:
            return [memoryview(tiles[name, tile])[start:end] for tile, start, end in ranges]
        if not self.folder.is_local:
            return read_ranges(
                [(self._file(name, tile), start, end) for tile, start, end in ranges]
            )
        contents = []  # scattered donors are a range each, too many to open a file for
        for tile, own in groupby(ranges, itemgetter(0)):
            with Path(self._file(name, tile).path).open("rb", buffering=0) as file:
                for _, start, end in own:
                    file.seek(start)
                    contents.append(file.read(end - start))
        return contents

    def _file(self, name: str, tile: Tile) -> Location:
        assert self.folder is not None
        return self.folder.child(f"{list(self.shuffles).index(name)}-{tile[0]}-{tile[1]}")


def wanted_order(pools: list[np.ndarray]) -> np.ndarray:
    """Each row of these lists once, where it first appears."""
    return pd.unique(np.concatenate([np.empty(0, np.intp), *pools]))


def _known_row(array: Any, row: int) -> tuple[Any, np.ndarray]:
    (lazy,) = dask.optimize(array[(row, *(slice(sizes[0]) for sizes in array.chunks[1:]))])
    return lazy, read_here(lazy)[0]
