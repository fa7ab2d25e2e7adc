"""The files that a run's tasks read and write: its blocks, and chunks of its large arrays."""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._folders.folder_layout import MANIFEST, WORK
from patchimp._folders.location import Location, explained_writes, read_ranges

RESUME = "Then make the same call again: finished blocks are kept."
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class RunFiles:
    """What tasks read and write. Blocks lie under the run's id, which no other run's tasks have."""

    location: Location
    run: str

    @property
    def blocks(self) -> Location:
        return self.location.child(f"{WORK}/blocks-{self.run}")

    def write_block(self, name: str, content: Any) -> None:
        """Write bytes, or a C-ordered array, and a checksum after them."""
        with explained_writes(self.location, RESUME):
            self.blocks.child(name).write(b"".join((content, _checksum(name, content))))

    def whole_blocks(self, names: Iterable[str] | None = None) -> set[str]:
        """Those of these blocks, or of all, that are there and match their checksums."""
        names = list(self.blocks.files() if names is None else names)
        verdicts = self.blocks.each(self._is_whole, names)
        return {name for name, is_whole in zip(names, verdicts, strict=True) if is_whole}

    def read_blocks(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """The bytes of each (name, start, end)."""
        with suppress(FileNotFoundError):
            contents = read_ranges([(self.blocks.child(name), *ends) for name, *ends in ranges])  # type: ignore[misc]
            if list(map(len, contents)) == [end - start for _, start, end in ranges]:
                return contents
        raise PatchimpError(f"{self.location} lost files during the run. Make the same call again.")

    def write_chunk(self, name: str, region: tuple[int | slice, ...], values: np.ndarray) -> None:
        """Fill whole chunks of a large array. The values are reshaped to the region."""
        import zarr

        if (self.location.child(MANIFEST).read_json() or {}).get("id") != self.run:
            raise PatchimpError(f"Another run has taken over {self.location}.")
        with explained_writes(self.location, RESUME):
            array = zarr.open_array(self.location.child(name).zarr_store, mode="r+", zarr_format=2)
            shape = np.broadcast_to(0, array.shape)[region].shape
            array.with_config({"write_empty_chunks": True})[region] = values.reshape(shape)

    def _is_whole(self, name: str) -> bool:
        try:
            content = memoryview(self.blocks.child(name).read())
        except FileNotFoundError:
            return False
        return content[-_CHECKSUM_BYTES:] == _checksum(name, content[:-_CHECKSUM_BYTES])


def _checksum(name: str, content: Any) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)
