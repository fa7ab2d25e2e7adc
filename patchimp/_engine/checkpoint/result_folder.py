"""The folder that a run writes its result to, from the first check to the last file."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from patchimp._engine.checkpoint.run_files import CHECKPOINTS_PREFIX, RESUME, RunFiles
from patchimp._folders.folder import FINGERPRINT, LARGE, Folder, damaged
from patchimp._folders.folder_layout import MANIFEST, ROOT_FILES, WORK
from patchimp._folders.location import Location, explained_writes
from patchimp._folders.version import FORMAT, check_format

if TYPE_CHECKING:
    from numcodecs import Zstd


class EarlierRun(NamedTuple):
    """What an earlier call left in a folder."""

    fingerprint: dict[str, Any]
    manifest: dict[str, Any]  # empty once the run has finished

    @property
    def is_finished(self) -> bool:
        """Whether the run finished. Only an unfinished one has a manifest, which holds its plan."""
        return not self.manifest


class ResultFolder:
    """The folder ``out``. It is read and written only within `held`."""

    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        """Check, before any work, that ``out`` is empty or a result's folder that may be used."""
        self.location, self.overwrite = Location(out), overwrite
        self._folder = Folder(self.location, "result")
        self._folder.check_ours(to_change=overwrite)
        self._large_array_names: list[str] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder against other runs. Afterwards remove its work files, if it finished."""
        with self._folder.held(RESUME):
            try:
                yield
            finally:
                with suppress(OSError):
                    if self._folder.record().get("finished"):
                        self._folder.remove_work("")

    def earlier_run(self) -> EarlierRun | None:
        """Return what an earlier call left here.

        It is None with ``overwrite``, or if the manifest is damaged: the run then starts afresh.
        The manifest is the file that holds an unfinished run's id, plan and fingerprint. The record
        says what the folder holds.
        """
        record = self._folder.check_ours(to_change=self.overwrite)
        if self.overwrite or not record:
            return None
        if record.get("finished") is False:
            manifest = self.location.child(MANIFEST).read_json()
            if not manifest:
                return None
            check_format(manifest.get("patchimp_format"), str(self.location))
            return EarlierRun(manifest["fingerprint"], manifest)
        self._folder.check_whole()
        attributes = self.location.child(".zattrs").read_json() or {}
        if FINGERPRINT not in attributes:
            raise damaged(self.location, "its attributes cannot be read")
        check_format(attributes.get("patchimp_format"), str(self.location))
        return EarlierRun(json.loads(attributes[FINGERPRINT]), {})

    def scratch(self) -> Location:
        """Make a fresh folder, which lasts while this one is held."""
        scratch = self._folder.scratch()
        with explained_writes(self.location, RESUME):
            scratch.make_folder()
            scratch.child("held").write(b"", durable=False)  # or it would be tidied away as empty
        return scratch

    def run_files(self, run_id: str) -> RunFiles:
        """Return the files of the run with this id. They can be written to after `start`."""
        return RunFiles(self.location, run_id)

    def start(self, manifest: Mapping[str, Any], resumes: bool = False) -> None:
        """Write the manifest, and remove what was here, unless this attempt ``resumes`` it.

        Nothing is removed before this, so a call that is refused loses nothing. The manifest holds
        the run's id, plan and fingerprint.
        """
        self._folder.check_ours()
        content = json.dumps({**manifest, "patchimp_format": FORMAT}).encode()
        with explained_writes(self.location, RESUME):
            if resumes:
                self._remove_half_written_files()
            else:
                self._folder.clear()
            self.location.child(MANIFEST).write(content)
            own_checkpoints = f"{CHECKPOINTS_PREFIX}{manifest['id']}/"
            self._folder.remove_work(CHECKPOINTS_PREFIX, keep=own_checkpoints)
            self.run_files(manifest["id"]).checkpoints.make_folder()

    def _remove_half_written_files(self) -> None:
        """Remove what a killed attempt was writing outside the work folder."""
        for name in list(self.location.files()):
            if name.endswith(".partial") and not name.startswith(f"{WORK}/"):
                self.location.child(name).remove()

    def create_array(
        self, name: str, sizes: Mapping[str, int], chunks: Sequence[int], dtype: np.dtype
    ) -> None:
        """Make a large array of the result, unless an earlier attempt has.

        Tasks must write every one of its chunks.
        """
        import zarr

        self._large_array_names.append(name)
        metadata_files = [self.location.child(f"{name}/{file}") for file in (".zarray", ".zattrs")]
        if all(metadata_file.read_json() for metadata_file in metadata_files):
            return
        with explained_writes(self.location, RESUME):
            self._folder.claim([name])
            for metadata_file in metadata_files:  # a killed attempt may have written only one
                metadata_file.remove()
            zarr.create_array(
                self.location.child(name).zarr_store,
                shape=tuple(sizes.values()),
                chunks=tuple(chunks),
                dtype=dtype,
                compressors=_compressor(),
                # xarray would turn whole numbers with a fill value into floats.
                fill_value=np.nan if dtype.kind == "f" else None,
                zarr_format=2,  # which other tools read too, and xarray opens without a warning
                attributes={"_ARRAY_DIMENSIONS": list(sizes)},
            )

    def finish(self, small_part: xr.Dataset, fingerprint: Mapping[str, Any]) -> None:
        """Write all but the large arrays, and then the root that makes them one result."""
        files = self._zarr_files(small_part, fingerprint)  # their bytes, by name
        root_files = ROOT_FILES["result"]  # names
        large_folders = tuple(f"{array}/" for array in self._large_array_names)
        other_files = [
            name for name in files if name not in root_files and not name.startswith(large_folders)
        ]

        def write(name: str) -> None:
            self.location.child(name.rpartition("/")[0]).make_folder()
            self.location.child(name).write(files[name])

        with explained_writes(self.location, RESUME):
            self._folder.claim(map(str, small_part.variables))
            self.location.each(write, other_files)
            for name in reversed(root_files):
                write(name)
            self._folder.finish()

    def _zarr_files(
        self, small_part: xr.Dataset, fingerprint: Mapping[str, Any]
    ) -> dict[str, bytes]:
        """Make, in memory, every file of the result but the chunks of its large arrays.

        Return their bytes by name. ``small_part`` is the result without those arrays.
        """
        import zarr
        from zarr.core.buffer import default_buffer_prototype

        buffers: dict[str, Any] = {}  # zarr's, by file name
        store = zarr.storage.MemoryStore(buffers)
        run_attributes = {
            FINGERPRINT: json.dumps(fingerprint),
            LARGE: json.dumps(self._large_array_names),
        }
        encoding = {name: {"compressors": [_compressor()]} for name in small_part.variables}
        small_part.assign_attrs(run_attributes).to_zarr(
            store, encoding=encoding, zarr_format=2, consolidated=False, write_empty_chunks=True
        )
        for array in self._large_array_names:  # so that the consolidated metadata lists them too
            for name in (f"{array}/.zarray", f"{array}/.zattrs"):
                content = self.location.child(name).read()
                buffers[name] = default_buffer_prototype().buffer.from_bytes(content)
        zarr.consolidate_metadata(store, zarr_format=2)
        # As a group, the folder of the record is passed over by readers of zarr's format 2.
        buffers["_patchimp/.zgroup"] = buffers[".zgroup"]
        return {name: buffer.to_bytes() for name, buffer in buffers.items()}


def _compressor() -> "Zstd":
    from numcodecs import Zstd

    return Zstd(checksum=True)
