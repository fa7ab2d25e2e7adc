"""A result on disk, and the files of the run that is making it."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.folder import FINGERPRINT, LARGE, Folder, damaged
from patchimp._core.folder_layout import MANIFEST, ROOT_FILES, WORK
from patchimp._core.location import Location, explained_writes, read_ranges
from patchimp._core.opened import Opened
from patchimp._core.version import FORMAT, check_format

_RESUME = "Then make the same call again: finished blocks are kept."
_LARGE_BYTES = 64 << 20  # for a copy, which does not name its large arrays
_CHECKSUM_BYTES = 4


class Earlier(NamedTuple):
    """What an earlier call left: at most one of these."""

    fingerprint: dict[str, Any] | None = None  # of a finished result
    manifest: dict[str, Any] | None = None  # of an unfinished run


class ResultFolder:
    """The folder ``out``. Within ``held``: ``earlier``, ``start``, ``create_array``, ``finish``."""

    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        """Check the place, before any work."""
        self.location, self.overwrite = Location(out), overwrite
        self._folder = Folder(self.location, "result")
        self._folder.check_ours(to_change=overwrite)
        self._large: list[str] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, and afterwards remove what no later call could use."""
        with self._folder.held(_RESUME):
            try:
                yield
            finally:
                with suppress(OSError):
                    if self._folder.record().get("finished"):
                        self._folder.remove_work("")

    def earlier(self) -> Earlier:
        """Nothing with ``overwrite``, or for a run whose manifest is damaged: it starts afresh."""
        record = self._folder.check_ours(to_change=self.overwrite)
        if self.overwrite or not record:
            return Earlier()
        if record.get("finished") is False:
            manifest = self.location.child(MANIFEST).read_json()
            if manifest:
                check_format(manifest.get("patchimp_format"), str(self.location))
            return Earlier(manifest=manifest or None)
        self._folder.check_whole()
        attributes = self.location.child(".zattrs").read_json() or {}
        if FINGERPRINT not in attributes:
            raise damaged(self.location, "its attributes cannot be read")
        check_format(attributes.get("patchimp_format"), str(self.location))
        return Earlier(fingerprint=json.loads(attributes[FINGERPRINT]))

    def scratch(self) -> Location:
        """A fresh folder, which lasts while this one is held."""
        scratch = self._folder.scratch()
        with explained_writes(self.location, _RESUME):
            scratch.make_folder()
            scratch.child("held").write(b"", durable=False)  # or it would be tidied away as empty
        return scratch

    def run_files(self, run: str) -> "RunFiles":
        """For the run whose manifest has this ``id``. It can be written to after ``start``."""
        return RunFiles(self.location, run)

    def start(self, manifest: Mapping[str, Any]) -> None:
        """Only now, with every check passed, does all go but the blocks of ``manifest["id"]``."""
        self._folder.check_ours()
        content = json.dumps({**manifest, "patchimp_format": FORMAT}).encode()
        with explained_writes(self.location, _RESUME):
            self._folder.clear()
            self.location.child(MANIFEST).write(content)
            self._folder.remove_work("blocks-", keep=f"blocks-{manifest['id']}/")
            self.run_files(manifest["id"]).blocks.make_folder()

    def create_array(
        self,
        name: str,
        sizes: Mapping[str, int],
        chunks: Sequence[int],
        dtype: Any,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Make a large array of the result. Tasks must write every one of its chunks."""
        import zarr

        with explained_writes(self.location, _RESUME):
            self._folder.claim([name])
            zarr.create_array(
                self.location.child(name).zarr_store,
                shape=tuple(sizes.values()),
                chunks=tuple(chunks),
                dtype=dtype,
                compressors=_compressor(),
                # xarray would turn whole numbers with a fill value into floats.
                fill_value=np.nan if np.dtype(dtype).kind == "f" else None,
                zarr_format=2,  # which other tools read too, and xarray opens without a warning
                attributes={**(attrs or {}), "_ARRAY_DIMENSIONS": list(sizes)},
            )
        self._large.append(name)

    def finish(self, rest: xr.Dataset, fingerprint: Mapping[str, Any]) -> None:
        """Write all but the large arrays, and then the root that makes them one result."""
        import zarr
        from zarr.core.buffer import default_buffer_prototype

        files: dict[str, Any] = {}
        store = zarr.storage.MemoryStore(files)
        marks = {FINGERPRINT: json.dumps(fingerprint), LARGE: json.dumps(self._large)}
        encoding = {name: {"compressors": [_compressor()]} for name in rest.variables}
        rest.assign_attrs(marks).to_zarr(
            store, encoding=encoding, zarr_format=2, consolidated=False, write_empty_chunks=True
        )
        small = [name for name in files if "/" in name]
        for name in (f"{array}/{file}" for array in self._large for file in (".zarray", ".zattrs")):
            content = self.location.child(name).read()
            files[name] = default_buffer_prototype().buffer.from_bytes(content)
        zarr.consolidate_metadata(store, zarr_format=2)
        files["_patchimp/.zgroup"] = files[".zgroup"]  # so that readers of format 2 pass over it

        def write(name: str) -> None:
            self.location.child(name.rpartition("/")[0]).make_folder()
            self.location.child(name).write(files[name].to_bytes())

        with explained_writes(self.location, _RESUME):
            self._folder.claim(map(str, rest.variables))
            self.location.each(write, [*small, "_patchimp/.zgroup"])
            for name in reversed(ROOT_FILES["result"]):
                write(name)
            self._folder.finish()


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
        with explained_writes(self.location, _RESUME):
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
        with explained_writes(self.location, _RESUME):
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


def _compressor() -> Any:
    from numcodecs import Zstd

    return Zstd(checksum=True)


def open_result(path: str | os.PathLike[str]) -> xr.Dataset:
    """Open a result from ``out=``, ``to_zarr`` or ``to_netcdf``. Its large arrays stay on disk.

    A run that has not finished is refused, and so is a result that is damaged.

    Parameters
    ----------
    path
        A path or URL. It may also hold the map of `map_attribution`.
    """
    where = Location(path)
    if not where.exists():
        raise PatchimpError(f"There is no result at {where}. Check the path.")
    if where.is_file():
        try:
            result = xr.open_dataset(where.url, chunks={}, decode_coords="all")
            return _loaded(result, where, _large_arrays(result))
        except PatchimpError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise PatchimpError(f"{where} is not a zarr or netCDF result: {error}") from error
    opened = Opened(Folder(where, "result"))
    with opened.reading():
        result = opened.dataset()
        large = {name: result.variables[name] for name in _large_arrays(result)}
        lazy = {name: opened.lazily(v, v.encoding["chunks"]) for name, v in large.items()}
        return _loaded(result.assign(lazy), where, list(large))


def _large_arrays(result: xr.Dataset) -> list[Any]:
    if LARGE in result.attrs:
        return [name for name in json.loads(result.attrs[LARGE]) if name in result]
    arrays = result.data_vars.items()
    return [n for n, v in arrays if n == "prediction" or (v.ndim > 1 and v.nbytes > _LARGE_BYTES)]


def _loaded(result: xr.Dataset, where: Location, large: list[Any]) -> xr.Dataset:
    if "ranked_by" not in result.attrs and FINGERPRINT not in result.attrs:
        is_store = "patchimp_format" in result.attrs
        hint = "Open it with open_store." if is_store else "Check the path."
        raise PatchimpError(f"{where} is not a patchimp result. {hint}")
    check_format(result.attrs.get("patchimp_format"), str(where))
    small = result.drop_vars(large).compute(scheduler="threads")
    small.attrs = {k: value for k, value in result.attrs.items() if k not in (FINGERPRINT, LARGE)}
    texts = {name: v.astype(object) for name, v in small.variables.items() if v.dtype.kind == "T"}
    whole = small.assign(texts | {name: result.variables[name] for name in large})
    return whole.drop_encoding()  # so that it can be saved again in any format


def holds_result(path: str | os.PathLike[str]) -> bool:
    """Whether a result or an unfinished run is there, rather than a store."""
    where = Location(path)
    if where.is_file():
        return True
    if record := Folder(where, "result").record():
        return record["kind"] == "result"
    root = where.child("zarr.json").read_json() or {}
    return "ranked_by" in (root.get("attributes") or where.child(".zattrs").read_json() or ())
