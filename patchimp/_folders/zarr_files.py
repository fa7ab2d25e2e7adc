"""A folder's files as zarr sees them. Left alone, it would read a lost chunk as NaN or zeros."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from patchimp._folders.folder_layout import ARRAY_DESCRIPTION, CHUNK, LITTER, WORK

# A chunk that Blosc compressed begins with its version, and its header ends with its whole size.
_BLOSC_VERSION = b"\x02"
_BLOSC_HEADER_SIZE = 16
_BLOSC_SIZE_FIELD = slice(12, 16)


class ZarrFiles(WrapperStore[Store]):
    """A zarr store that checks what is read against the folder's record, if it is given one."""

    def __init__(self, store: Store, record: Mapping[str, Any] | None = None) -> None:
        """Wrap a zarr store. ``record`` is what patchimp noted of its files as it wrote them."""
        super().__init__(store)
        self.record = record or {}

    @classmethod
    def from_url(cls, url: str, is_local: bool) -> Self:
        """Return the files at a local path or an fsspec URL, with no record to check them by."""
        if is_local:
            return cls(LocalStore(url))
        # With a cache of listings, a replaced store would keep its old variables.
        return cls(FsspecStore.from_url(url, {"use_listings_cache": False}))

    def for_reading(self, record: Mapping[str, Any]) -> Self:
        """Return the same files, read-only and checked against the ``record`` of their writing."""
        return type(self)(self._store.with_read_only(True), record)

    def _with_store(self, store: Store) -> Self:
        """Keep the record when zarr wraps another store in our place, as for a change of mode."""
        return type(self)(store, self.record)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        """Read the file at the path ``key``, and refuse a recorded chunk that is lost or cut.

        The record's "files" has the arrays that patchimp wrote. Its "sparse" ones may lack a chunk.
        """
        content = await self._store.get(key, prototype, byte_range)
        array, _, name_in_array = key.partition("/")
        if array in self.record.get("files", ()) and CHUNK.fullmatch(name_in_array):
            if content is None and array not in self.record.get("sparse", ()):
                raise FileNotFoundError(f"{key} is lost")
            if content is not None and _is_cut_short(content):
                raise ValueError(f"{key} is cut short")
        return content

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Yield the names in the folder ``prefix``, without those that zarr would warn of.

        The record's "files" has the arrays that patchimp wrote. Any other name must be an array
        too.
        """
        async for name in self._store.list_dir(prefix):
            if self.record and name not in self.record.get("files", ()):
                is_array = await self.exists(f"{name}/{ARRAY_DESCRIPTION[self.record['kind']]}")
                if is_array:
                    yield name
            elif name != WORK and not LITTER.fullmatch(name):
                yield name


def _is_cut_short(chunk: Buffer) -> bool:
    """Tell whether a chunk that Blosc compressed is shorter than its header says.

    Blosc would read on past its end, and not every folder has checksums to show that.
    """
    header = chunk[:_BLOSC_HEADER_SIZE].to_bytes()
    if not header.startswith(_BLOSC_VERSION):
        return False
    stated_size = int.from_bytes(header[_BLOSC_SIZE_FIELD], "little")
    return len(chunk) < max(_BLOSC_HEADER_SIZE, stated_size)
