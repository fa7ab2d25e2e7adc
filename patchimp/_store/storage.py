"""Write a store to zarr and open it again."""

import math
import os
from collections.abc import Hashable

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

CHUNK_BYTES = 8 << 20  # of a chunk of patches on disk, before it is compressed
LARGEST_SHARD_BYTES = 256 << 20  # a larger shard is read chunk by chunk
_MANY_CHUNKS = 2000  # a task for each of more would swamp dask's graph
# A chunk is then one file, and not a file inside four folders.
_FLAT_CHUNK_NAMES = {"name": "default", "configuration": {"separator": "."}}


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
    folder = OpenedFolder(Folder(location, "store"))
    with folder.reading():
        # Dates are read in seconds, as nanoseconds reach back only to 1678.
        saved = folder.dataset(decode_times=xr.coders.CFDatetimeCoder(time_unit="s"))
        if not saved.variables:
            raise PatchimpError(
                f"There is no store at {location}. Make one with extract(..., out=...) or "
                "save_store."
            )
        check_format(saved.attrs.get("patchimp_format", FORMAT), str(location))
        check_store(saved, str(location))
        lazy_arrays = {
            key: folder.lazily(variable, _task_chunks(variable))
            for key, variable in saved.variables.items()
            if variable.ndim > 1
        }
        store = decode(saved.assign(lazy_arrays).set_coords(list(saved.coords)))
    channel_counts_by_array = folder.record.get("census", {})  # as extraction saved them
    for name, saved_tallies in channel_counts_by_array.items():
        remember(store, name, saved_tallies)
    if "spatial_ref" in store.variables:
        import rioxarray  # noqa: F401  (it registers the `rio` accessor)
    return store


def check_store(store: object, what: str) -> None:
    """Refuse anything that is not a store. ``what`` names it in the message."""
    if not isinstance(store, xr.Dataset):
        raise PatchimpError(
            f"{what} must be a store, not {type(store).__name__}. Make one with extract, "
            "from_arrays or from_table."
        )
    if "ranked_by" in store.attrs:  # which only a result has
        raise PatchimpError(f"{what} is a result, not a store. Open a result with open_result.")
    if "point" not in store.dims:
        raise PatchimpError(
            f"{what} is not a store, as it has no `point` dimension. If it holds rasters, make a "
            "store of them with extract."
        )


def write_dataset(store: xr.Dataset, location: Location, skip_lazy: bool = False) -> None:
    """Write a store's variables as zarr. With ``skip_lazy``, lazy arrays are left to be filled."""
    from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

    encoded = encode(store).assign_attrs(patchimp_format=FORMAT)
    Folder(location, kind="store").claim(str(key) for key in encoded.variables)
    encodings: dict[Hashable, dict[str, object]] = {}
    for key, variable in list(encoded.variables.items()):
        encodings[key] = {"chunk_key_encoding": _FLAT_CHUNK_NAMES}
        is_like_patches = variable.ndim > 1 and variable.dtype.kind in "biuf" and variable.size > 0
        if not is_like_patches:
            encodings[key]["compressors"] = [ZstdCodec(), Crc32cCodec()]
            continue
        quick_codec = BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
        chunks = chunk_shape(variable.shape, variable.dtype.itemsize)
        encodings[key] |= {"compressors": [quick_codec, Crc32cCodec()], "chunks": chunks}
        if is_lazy(variable.data):  # One task must write each file.
            encoded[key] = variable.chunk(dict(zip(variable.dims, chunks, strict=True)))
    encoded.to_zarr(  # type: ignore[call-overload]
        location.zarr_store,
        mode="a",
        zarr_format=3,
        encoding=encodings,
        consolidated=False,
        compute=not skip_lazy,
        write_empty_chunks=True,  # so that an absent chunk is a lost one
    )


def chunk_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return the shape of an array's chunks on disk: whole points, enough to be worth a read."""
    point_count, *point_shape = shape
    points_that_fit = CHUNK_BYTES // (math.prod(point_shape) * itemsize)
    return (max(1, min(point_count, points_that_fit)), *point_shape)


def _task_chunks(variable: xr.Variable) -> tuple[int, ...]:
    """Return the shape of what one dask task reads of a saved array, whose first axis is points.

    That is one file, but only a part of a very large shard, and several files if they are many.
    """
    itemsize = variable.dtype.itemsize
    chunks = variable.encoding["chunks"]
    shards = variable.encoding.get("shards")
    if shards and math.prod(shards) * itemsize <= LARGEST_SHARD_BYTES:
        chunks = shards
    if variable.size <= _MANY_CHUNKS * math.prod(chunks):
        return chunks
    chunks_per_task = max(1, CHUNK_BYTES // (math.prod(chunks) * itemsize))
    points_per_chunk, *other_sizes = chunks
    return (points_per_chunk * chunks_per_task, *other_sizes)
