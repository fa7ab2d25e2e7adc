"""The files that a run's tasks read and write: checkpoints, and chunks of the large arrays."""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._folders.folder_layout import MANIFEST, WORK
from patchimp._folders.location import Location, explained_writes, read_ranges

RESUME = "Then make the same call again: finished work is kept."
CHECKPOINTS_PREFIX = "blocks-"  # of each run's folder of checkpoints, as every release names it
_CHECKSUM_SIZE = 4


@dataclass(frozen=True)
class RunFiles:
    """Checkpoints lie under the run's id, which the tasks of no other run have.

    A checkpoint is one file that appears whole or not at all. So it is its own proof that a task
    has finished, and a task can safely run twice.
    """

    location: Location  # of the result
    run_id: str

    @property
    def checkpoints(self) -> Location:
        """The folder of this run's checkpoints."""
        return self.location.child(f"{WORK}/{CHECKPOINTS_PREFIX}{self.run_id}")

    def check_visible(self) -> None:
        """Refuse a worker that would write to a disk of its own."""
        if not self.location.child(WORK).exists():
            raise PatchimpError(
                f"It cannot see {self.location}. Pass an `out` on a file system or in object "
                "storage that every worker can write to, at the same path."
            )

    def write_checkpoint(self, name: str, content: bytes) -> None:
        """Write some bytes, and a checksum after them."""
        with explained_writes(self.location, RESUME):
            self.checkpoints.child(name).write(content + _checksum(name, content))

    def whole_checkpoints(self, names: Iterable[str] | None = None) -> set[str]:
        """Return those of these checkpoints, or of all, that exist and match their checksums."""
        names = list(self.checkpoints.files() if names is None else names)
        verdicts = self.checkpoints.each(self._is_whole, names)
        return {name for name, is_whole in zip(names, verdicts, strict=True) if is_whole}

    def read_checkpoints(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Read the bytes of each (name, start, end)."""
        located = [(self.checkpoints.child(name), start, end) for name, start, end in ranges]
        with suppress(FileNotFoundError):
            contents = read_ranges(located)
            if [len(content) for content in contents] == [end - start for _, start, end in ranges]:
                return contents
        raise PatchimpError(f"{self.location} lost files during the run. Make the same call again.")

    def write_chunk(self, name: str, index: tuple[slice, ...], values: np.ndarray) -> None:
        """Fill whole chunks of the named large array, unless another run has taken the folder."""
        import zarr

        manifest = self.location.child(MANIFEST).read_json() or {}
        if manifest.get("id") != self.run_id:
            raise PatchimpError(f"Another run has taken over {self.location}.")
        with explained_writes(self.location, RESUME):
            array = zarr.open_array(self.location.child(name).zarr_store, mode="r+", zarr_format=2)
            array.with_config({"write_empty_chunks": True})[index] = values

    def read_chunk(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """Read back a part of a large array."""
        import zarr

        array = zarr.open_array(self.location.child(name).zarr_store, mode="r", zarr_format=2)
        return np.asarray(array[index])

    def _is_whole(self, name: str) -> bool:
        """Tell whether the named checkpoint exists, and matches the checksum at its end."""
        try:
            content = memoryview(self.checkpoints.child(name).read())
        except FileNotFoundError:
            return False
        return content[-_CHECKSUM_SIZE:] == _checksum(name, content[:-_CHECKSUM_SIZE])


def _checksum(name: str, content: bytes | memoryview) -> bytes:
    """Return a checksum of a file's content that also fails if the file is renamed."""
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_SIZE)
