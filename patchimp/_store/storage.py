"""Write a store to zarr and open it again."""

import math
import os
from typing import Any

import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import is_lazy
from patchimp._folders.folder import Folder
from patchimp._folders.location import Location, check_workers_see
from patchimp._folders.opened import OpenedFolder
from patchimp._folders.version import FORMAT, check_format
from patchimp._store.channel_counts import remember
from patchimp._store.drafts import draft_store
from patchimp._store.plain_arrays import decode, encode

CHUNK_BYTES = 8 << 20
LARGEST_SHARD_BYTES = 256 << 20
_MANY_CHUNKS = 2000
_FLAT = {"name": "default", "configuration": {"separator": "."}}  # A file, not 4 folders, a chunk.


def save_store(store: xr.Dataset, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a store to zarr. It cannot be opened until all of it is written.

    Parameters
    ----------
    store : Dataset
        In memory or lazy, even over the store that it replaces.
    path : path or URL
        A folder on disk, or an fsspec URL such as ``s3://bucket/soil.zarr``.
    overwrite : bool
        Replace a store that patchimp wrote, once the new one is whole. Nothing else is replaced.

    Examples
    --------
    >>> import tempfile, pandas as pd, patchimp as pi
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pi.save_store(pi.from_table(pd.DataFrame({"C/N": [9.5, 12]})), f"{folder}/soil.zarr")
    ...     pi.open_store(f"{folder}/soil.zarr")["C/N"].values.tolist()
    [9.5, 12.0]
    """
    check_store(store, "`store`")
    with draft_store(Location(path), overwrite) as draft:
        if any(variable.chunks for variable in store.variables.values()):
            check_workers_see(draft.location)
        write_dataset(store, draft.location)


def open_store(path: str | os.PathLike[str]) -> xr.Dataset:
    """Open a store: its table in memory, its patches lazily.

    Parameters
    ----------
    path : path or URL
        Zarr of format 2 or 3, with any chunking, on disk or at an fsspec URL.

    Returns
    -------
    Dataset
        The store, as `extract` or `save_store` wrote it.
    """
    location = Location(path)
    opened = OpenedFolder(Folder(location, "store"))
    with opened.reading():
        # Nanoseconds begin in 1678.
        stored = opened.dataset(decode_times=xr.coders.CFDatetimeCoder(time_unit="s"))
        if not stored.variables:
            raise PatchimpError(
                f"There is no store at {location}. Make one with extract(..., out=...) or "
                "save_store."
            )
        check_format(stored.attrs.get("patchimp_format", FORMAT), str(location))
        check_store(stored, str(location))
        lazy = {
            k: opened.lazily(v, _task_chunks(v)) for k, v in stored.variables.items() if v.ndim > 1
        }
        store = decode(stored.assign(lazy).set_coords(list(stored.coords)))
    for name, tallies in opened.record.get("census", {}).items():
        remember(store, name, tallies)
    if "spatial_ref" in store.variables:
        import rioxarray  # noqa: F401  (it registers the `rio` accessor)
    return store


def check_store(store: Any, what: str) -> None:
    """Refuse what is not a store."""
    if not isinstance(store, xr.Dataset):
        raise PatchimpError(
            f"{what} must be a store, not {type(store).__name__}. Make one with extract, "
            "from_arrays or from_table."
        )
    if "ranked_by" in store.attrs:
        raise PatchimpError(f"{what} is a result, not a store. Open a result with open_result.")
    if "point" not in store.dims:
        raise PatchimpError(
            f"{what} is not a store, as it has no `point` dimension. If it holds rasters, make a "
            "store of them with extract."
        )


def write_dataset(store: xr.Dataset, location: Location, skip_lazy: bool = False) -> None:
    """Write every variable; with ``skip_lazy``, lazy arrays are left to be filled."""
    from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

    encoded = encode(store).assign_attrs(patchimp_format=FORMAT)
    Folder(location, "store").claim(map(str, encoded.variables))
    encoding: dict[Any, dict[str, Any]] = {}
    for key, variable in list(encoded.variables.items()):
        encoding[key] = {"compressors": [ZstdCodec(), Crc32cCodec()], "chunk_key_encoding": _FLAT}
        if variable.ndim > 1 and variable.dtype.kind in "biuf" and variable.size:
            chunks = chunk_shape(variable.shape, variable.dtype.itemsize)
            codec = BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
            encoding[key] |= {"chunks": chunks, "compressors": [codec, Crc32cCodec()]}
            if is_lazy(variable.data):
                encoded[key] = variable.chunk(dict(zip(variable.dims, chunks, strict=True)))
    options: dict[str, Any] = {"mode": "a", "zarr_format": 3, "compute": not skip_lazy}
    options["write_empty_chunks"] = True  # So an absent chunk is a lost one.
    encoded.to_zarr(location.zarr_store, encoding=encoding, consolidated=False, **options)


def chunk_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Whole points, as many as make a chunk that is worth a read."""
    points = CHUNK_BYTES // (math.prod(shape[1:]) * itemsize)
    return (max(1, min(shape[0], points)), *shape[1:])


def _task_chunks(variable: xr.Variable) -> tuple[int, ...]:
    """Dask chunks of whole files on disk, unless shards are too large for that."""
    chunks, shards = variable.encoding["chunks"], variable.encoding.get("shards")
    if shards and math.prod(shards) * variable.dtype.itemsize <= LARGEST_SHARD_BYTES:
        chunks = shards
    if variable.size > _MANY_CHUNKS * math.prod(chunks):  # a task for each would swamp the graph
        merged = max(1, CHUNK_BYTES // (math.prod(chunks) * variable.dtype.itemsize))
        chunks = (chunks[0] * merged, *chunks[1:])
    return chunks
