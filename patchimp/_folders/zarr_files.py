"""A folder's files as zarr sees them. Left alone, it would read a lost chunk as NaN or zeros."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from patchimp._folders.folder_layout import ARRAY_DESCRIPTION, CHUNK, LITTER, WORK


class ZarrFiles(WrapperStore[Store]):
    def __init__(self, store: Store, record: Mapping[str, Any] | None = None) -> None:
        super().__init__(store)
        self.record = record or {}

    @classmethod
    def at(cls, url: str, is_local: bool) -> Self:
        fresh = {"use_listings_cache": False}  # or a replaced store would keep its old variables
        return cls(LocalStore(url) if is_local else FsspecStore.from_url(url, fresh))

    def for_reading(self, record: Mapping[str, Any]) -> Self:
        return type(self)(self._store.with_read_only(True), record)

    def _with_store(self, store: Store) -> Self:
        return type(self)(store, self.record)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await self._store.get(key, prototype, byte_range)
        array, _, name = key.partition("/")
        if array in self.record.get("files", ()) and CHUNK.fullmatch(name):
            if content is None and array not in self.record.get("sparse", ()):
                raise FileNotFoundError(f"{key} is lost")
            if content is not None and _is_cut(content[:16].to_bytes(), len(content)):
                raise ValueError(f"{key} is cut short")
        return content

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Without the entries that zarr would warn of."""
        async for name in self._store.list_dir(prefix):
            if self.record and name not in self.record.get("files", ()):
                if await self.exists(f"{name}/{ARRAY_DESCRIPTION[self.record['kind']]}"):
                    yield name
            elif name != WORK and not LITTER.fullmatch(name):
                yield name


def _is_cut(header: bytes, size: int) -> bool:
    """Blosc would read as far as its header says, and not every folder has checksums."""
    is_blosc = header.startswith(b"\x02")
    return is_blosc and size < max(16, int.from_bytes(header[12:], "little"))
