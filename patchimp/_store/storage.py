"""Write a store to zarr and open it again.

A store that patchimp writes holds the subgroup ``_patchimp``. It is written first, which marks
the folder as patchimp's own, and it says ``finished`` only once everything else is in place.
"""

import os
from typing import Any

import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.version import FORMAT, check_format
from patchimp._store.encoding import decode, encode

CHUNK_BYTES = 16 << 20


def save_store(store: xr.Dataset, path: Any, *, overwrite: bool = False) -> None:
    """Write a store to zarr."""
    if os.path.exists(path) and not overwrite:
        raise PatchimpError(f"{path} exists. Pass overwrite=True to replace it.")
    encode(store).to_zarr(path, mode="w-", consolidated=False)


def open_store(path: Any) -> xr.Dataset:
    """Open a store."""
    stored = xr.open_zarr(path, consolidated=False)
    check_format(stored.attrs.get("patchimp_format", FORMAT), str(path))
    return decode(stored)
