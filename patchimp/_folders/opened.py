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
        self.location, self._root_files = folder.location, ROOT_FILES[folder.kind]
        # The first of these that is there differs with each writing of the folder.
        marks = (self.location.child(name) for name in (RECORD, "zarr.json", ".zattrs"))
        with self._explained():
            self._mark = next((mark for mark in marks if mark.exists()), None)
            self._content = self._read_mark()
            self.record = folder.check_whole()

    def dataset(self, **decoding: Any) -> xr.Dataset:
        """Its variables, unread. Load them within ``reading``, or through ``lazily``."""
        if self._mark is None and not self.location.child(".zgroup").exists():
            return xr.Dataset()
        files = self.location.zarr_store.for_reading(self.record)
        found = xr.open_zarr(
            files, consolidated=False, chunks=None, decode_coords="all", **decoding
        )
        if lost := set(self.record.get("files", ())) - {*found.variables, *self._root_files}:
            raise damaged(self.location, f"it has lost files of {listing(sorted(lost))}")
        return found

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with self._explained():
                yield
        finally:
            if self._read_mark() != self._content:
                raise PatchimpError(
                    f"{self.location} has been replaced, moved or deleted since it was opened. "
                    "Open it again."
                )

    def lazily(self, variable: xr.Variable, chunks: tuple[int, ...]) -> xr.Variable:
        """One of its variables as a dask array, each read of which is checked."""
        import dask.array

        # A name of its own, since a cluster must not serve chunks of the array that this replaced.
        name = f"stored-{uuid.uuid4().hex}"
        meta = np.empty((0,) * variable.ndim, variable.dtype)
        lazy = dask.array.from_array(_Checked(variable, self), chunks, name, fancy=False, meta=meta)
        return variable.copy(deep=False, data=lazy)

    def _read_mark(self) -> bytes | None:
        try:
            return self._mark.read() if self._mark else None
        except FileNotFoundError:
            return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (PatchimpError, MemoryError):
            raise
        except Exception as error:  # each codec and parser has errors of its own
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise PatchimpError(f"Cannot read {self.location} ({error}).") from error
            raise damaged(self.location, f"a file cannot be read ({error})") from error


class _Checked:
    def __init__(self, variable: xr.Variable, opened: OpenedFolder) -> None:
        self.variable, self.opened = variable, opened
        self.shape, self.dtype, self.ndim = variable.shape, variable.dtype, variable.ndim

    def __getitem__(self, cells: Any) -> np.ndarray:
        with self.opened.reading():
            return self.variable[cells].values
