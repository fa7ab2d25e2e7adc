"""Lazy arrays that notice when the files under them are replaced.

Zarr reads whatever is at a path now, and an absent chunk as missing values. A table opened before
a replacement would so be paired with the new patches, without an error.
"""

import uuid
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.location import Location


class Mark:
    """A small file of a folder, whose content differs with each writing of that folder."""

    def __init__(self, folder: Location, name: str) -> None:
        self.folder, self.file = folder, folder.child(name)
        self.content = self._read()

    def _read(self) -> bytes | None:
        try:
            return self.file.read()
        except FileNotFoundError:
            return None

    def check(self) -> None:
        if self.content is not None and self._read() != self.content:
            raise PatchimpError(
                f"{self.folder} has been replaced, moved or deleted since it was opened. Open it "
                "again."
            )


class _Checked:
    def __init__(self, variable: xr.Variable, mark: Mark) -> None:
        self.variable, self.mark = variable, mark
        self.shape, self.dtype, self.ndim = variable.shape, variable.dtype, variable.ndim

    def __getitem__(self, cells: Any) -> np.ndarray:
        try:
            return self.variable[cells].values
        finally:
            self.mark.check()


def chunked(variable: xr.Variable, chunks: tuple[int, ...], mark: Mark) -> xr.Variable:
    """A variable on disk as a dask array, each read of which checks the mark."""
    import dask.array

    # A name of its own, since a cluster must not serve chunks of the array that this replaced.
    name = f"stored-{uuid.uuid4().hex}"
    meta = np.empty((0,) * variable.ndim, variable.dtype)
    lazy = dask.array.from_array(_Checked(variable, mark), chunks, name, fancy=False, meta=meta)
    return variable.copy(deep=False, data=lazy)
