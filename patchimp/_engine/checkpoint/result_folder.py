"""The folder that a run writes its result to, from the first check to the last file."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import xarray as xr

from patchimp._engine.checkpoint.run_files import RESUME, RunFiles
from patchimp._folders.folder import FINGERPRINT, LARGE, Folder, damaged
from patchimp._folders.folder_layout import MANIFEST, ROOT_FILES
from patchimp._folders.location import Location, explained_writes
from patchimp._folders.version import FORMAT, check_format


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
        with self._folder.held(RESUME):
            try:
                yield
            finally:
                with suppress(OSError):
                    if self._folder.record().get("finished"):
                        self._folder.remove_work("")

    def earlier(self) -> dict[str, Any]:
        """The manifest of an unfinished run, or a result's fingerprint with ``finished``.

        It is empty with ``overwrite``, or if the manifest is damaged: the run starts afresh.
        """
        record = self._folder.check_ours(to_change=self.overwrite)
        if self.overwrite or not record:
            return {}
        if record.get("finished") is False:
            manifest = self.location.child(MANIFEST).read_json() or {}
            if manifest:
                check_format(manifest.get("patchimp_format"), str(self.location))
            return manifest
        self._folder.check_whole()
        attributes = self.location.child(".zattrs").read_json() or {}
        if FINGERPRINT not in attributes:
            raise damaged(self.location, "its attributes cannot be read")
        check_format(attributes.get("patchimp_format"), str(self.location))
        return {"finished": True, "fingerprint": json.loads(attributes[FINGERPRINT])}

    def scratch(self) -> Location:
        """A fresh folder, which lasts while this one is held."""
        scratch = self._folder.scratch()
        with explained_writes(self.location, RESUME):
            scratch.make_folder()
            scratch.child("held").write(b"", durable=False)  # or it would be tidied away as empty
        return scratch

    def run_files(self, run: str) -> RunFiles:
        """For the run whose manifest has this ``id``. It can be written to after ``start``."""
        return RunFiles(self.location, run)

    def start(self, manifest: Mapping[str, Any]) -> None:
        """Only now, with every check passed, does all go but the blocks of ``manifest["id"]``."""
        self._folder.check_ours()
        content = json.dumps({**manifest, "patchimp_format": FORMAT}).encode()
        with explained_writes(self.location, RESUME):
            self._folder.clear()
            self.location.child(MANIFEST).write(content)
            self._folder.remove_work("blocks-", keep=f"blocks-{manifest['id']}/")
            self.run_files(manifest["id"]).blocks.make_folder()

    def create_array(
        self, name: str, sizes: Mapping[str, int], chunks: Sequence[int], dtype: Any
    ) -> None:
        """Make a large array of the result. Tasks must write every one of its chunks."""
        import zarr

        with explained_writes(self.location, RESUME):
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
                attributes={"_ARRAY_DIMENSIONS": list(sizes)},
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

        with explained_writes(self.location, RESUME):
            self._folder.claim(map(str, rest.variables))
            self.location.each(write, [*small, "_patchimp/.zgroup"])
            for name in reversed(ROOT_FILES["result"]):
                write(name)
            self._folder.finish()


def _compressor() -> Any:
    from numcodecs import Zstd

    return Zstd(checksum=True)
