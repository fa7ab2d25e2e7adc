"""Read a saved folder, noticing when its files are damaged or replaced.

Zarr reads whatever is at a path now. A table opened before a replacement would so be paired with
the new patches, without an error.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._folders.folder import Folder, damaged
from patchimp._folders.folder_layout import RECORD, ROOT_FILES


class OpenedFolder:
    """A whole store or result, as it was when it was opened."""

    def __init__(self, folder: Folder) -> None:
        """Check that a folder is whole, and note a file's content to show if it is replaced.

        ``record`` is what patchimp noted as it wrote the folder, such as its counts of files.
        """
        self.location = folder.location
        self._root_files = ROOT_FILES[folder.kind]
        # The first of these that is there differs with each writing, so it shows a replacement.
        files_to_watch = (self.location.child(path) for path in (RECORD, "zarr.json", ".zattrs"))
        with self._explained_errors():
            self._record_or_root_file = next(
                (file for file in files_to_watch if file.exists()), None
            )
            self._content_when_opened = self._read_watched_file()
            self.record = folder.check_whole()

    def dataset(self, **decoding: Any) -> xr.Dataset:
        """Return the folder's variables unread, with xarray's options for ``decoding`` them.

        Load them within `reading`, or through `lazily`. There are none if the folder is no zarr.
        """
        has_zarr_metadata = (
            self._record_or_root_file is not None or self.location.child(".zgroup").exists()
        )
        if not has_zarr_metadata:
            return xr.Dataset()
        zarr_files = self.location.zarr_store.for_reading(self.record)
        dataset = xr.open_zarr(
            zarr_files, consolidated=False, chunks=None, decode_coords="all", **decoding
        )
        recorded_arrays = set(self.record.get("files", ())) - set(self._root_files)
        if lost_arrays := sorted(recorded_arrays - set(dataset.variables)):
            raise damaged(self.location, f"it has lost files of {listing(lost_arrays)}")
        return dataset

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Explain a read that fails, and refuse any read of a folder that has been replaced."""
        try:
            with self._explained_errors():
                yield
        finally:
            if self._read_watched_file() != self._content_when_opened:
                raise PatchimpError(
                    f"{self.location} has been replaced, moved or deleted since it was opened. "
                    "Open it again."
                )

    def lazily(self, variable: xr.Variable, chunks: tuple[int, ...]) -> xr.Variable:
        """Return one of the folder's variables over a dask array, each read of which is checked."""
        import dask.array

        # The name is new, since a cluster must not serve chunks of the array that this replaced.
        name = f"stored-{uuid.uuid4().hex}"
        empty_example = np.empty((0,) * variable.ndim, variable.dtype)
        lazy_array = dask.array.from_array(
            _CheckedArray(variable, self), chunks, name, fancy=False, meta=empty_example
        )
        return variable.copy(deep=False, data=lazy_array)

    def _read_watched_file(self) -> bytes | None:
        """Return the content of the file that shows a replacement, or None if there is none."""
        if self._record_or_root_file is None:
            return None
        try:
            return self._record_or_root_file.read()
        except FileNotFoundError:
            return None

    @contextmanager
    def _explained_errors(self) -> Iterator[None]:
        """Turn a failed read into an error that says the folder is unreadable or damaged."""
        try:
            yield
        except (PatchimpError, MemoryError):
            raise
        except Exception as error:  # each codec and parser has errors of its own
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise PatchimpError(f"Cannot read {self.location} ({error}).") from error
            raise damaged(self.location, f"a file cannot be read ({error})") from error


class _CheckedArray:
    """A saved variable as dask takes an array, which is read under its folder's checks."""

    def __init__(self, variable: xr.Variable, folder: OpenedFolder) -> None:
        """Wrap an unread variable of ``folder`` in the attributes that dask asks of an array."""
        self.variable = variable
        self.folder = folder
        self.shape = variable.shape
        self.dtype = variable.dtype
        self.ndim = variable.ndim

    def __getitem__(self, slices: tuple[slice | int, ...]) -> np.ndarray:
        """Read a part of the variable, and raise if its folder is damaged or has been replaced."""
        with self.folder.reading():
            return self.variable[slices].values
