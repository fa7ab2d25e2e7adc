"""A folder's files as zarr sees them. Left alone, it would read a lost chunk as NaN or zeros."""

from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, Self

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from patchimp._core.folder_layout import CHUNK, LITTER, WORK

_BLOSC = b"\x02\x01"


class ZarrFiles(WrapperStore[Store]):
    def __init__(self, store: Store, complete: Collection[str] = (), ours: bool = False) -> None:
        """``complete`` names the arrays that were written with a file for every chunk."""
        super().__init__(store)
        self.complete, self.ours = complete, ours

    @classmethod
    def at(cls, url: str, is_local: bool) -> Self:
        fresh = {"use_listings_cache": False}  # or a replaced store would keep its old variables
        return cls(LocalStore(url) if is_local else FsspecStore.from_url(url, fresh))

    def for_reading(self, record: Mapping[str, Any]) -> Self:
        complete = set(record.get("files", ())) - set(record.get("sparse", ()))
        return type(self)(self._store.with_read_only(True), complete, bool(record))

    def _with_store(self, store: Store) -> Self:
        return type(self)(store, self.complete, self.ours)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await self._store.get(key, prototype, byte_range)
        array, _, name = key.partition("/")
        if content is None and array in self.complete and CHUNK.fullmatch(name):
            raise FileNotFoundError(f"{key} is lost")
        if content is not None and self.ours and CHUNK.fullmatch(name):
            # Blosc believes its header's length, and not every chunk of format 1 has a checksum.
            head = content[:16].to_bytes()
            length = int.from_bytes(head[12:], "little") if head.startswith(_BLOSC) else 1
            if len(content) < max(length, 16 * head.startswith(_BLOSC[:1])):
                raise ValueError(f"{key} is cut short")
        return content

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        async for name in self._store.list_dir(prefix):
            if name != WORK and not LITTER.fullmatch(name):
                yield name
