"""A result on disk: a zarr group whose root is written last, so that it is whole or absent."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.location import DESKTOP_LITTER, Location
from patchimp._core.opened import Mark, chunked
from patchimp._core.version import check_format

WORK = "_run"  # the folder of an unfinished run
_FINGERPRINT = "patchimp_fingerprint"
_ROOT_FILES = (".zattrs", ".zmetadata", ".zgroup", "zarr.json")  # in the order of writing


def open_result(path: str | os.PathLike[str]) -> xr.Dataset:
    """Open a result from ``out=``, ``to_zarr`` or ``to_netcdf``. Its predictions stay on disk.

    A run that has not finished is refused.
    """
    where = Location(path)
    if not where.exists():
        raise PatchimpError(f"There is no result at {where}. Check the path.")
    if where.fs.isfile(where.path):
        try:
            result = xr.open_dataset(where.url, chunks={}, decode_coords="all")
        except (OSError, ValueError) as error:
            raise PatchimpError(f"{where} is not a zarr or netCDF result: {error}") from error
    elif root_attributes(where) is not None:
        result = _open_zarr(where)
    elif where.child(WORK).exists():
        raise PatchimpError(
            f"The run in {where} has not finished. Make the same call again to resume it."
        )
    else:
        result = xr.Dataset()
    if "ranked_by" not in result.attrs:
        hint = (
            "Open it with open_store." if "patchimp_format" in result.attrs else "Check the path."
        )
        raise PatchimpError(f"{where} is not a patchimp result. {hint}")
    check_format(result.attrs.get("patchimp_format"), str(where))
    result.attrs.pop(_FINGERPRINT, None)
    small = result.drop_vars("prediction", errors="ignore").compute(scheduler="threads")
    texts = {name: v.astype(object) for name, v in small.variables.items() if v.dtype.kind == "T"}
    small = small.assign(texts)
    if "prediction" in result:
        small["prediction"] = result.variables["prediction"]
    return small.drop_encoding()  # so that it can be saved again in any format


def _open_zarr(where: Location) -> xr.Dataset:
    mark = Mark(where, "zarr.json" if where.child("zarr.json").exists() else ".zattrs")
    result = xr.open_zarr(where.zarr_store, consolidated=False, chunks=None, decode_coords="all")
    if "prediction" not in result:
        return result
    cube = result.variables["prediction"]
    return result.assign(prediction=chunked(cube, cube.encoding["chunks"], mark))


def holds_result(path: str | os.PathLike[str]) -> bool:
    """Whether a result or an unfinished run is there, rather than a store."""
    where = Location(path)
    if where.exists() and where.fs.isfile(where.path):
        return True
    return where.child(WORK).exists() or "ranked_by" in (root_attributes(where) or ())


def root_attributes(where: Location) -> dict[str, Any] | None:
    """The attributes of the zarr group there, if there is one."""
    if where.child("zarr.json").exists():
        return json.loads(where.child("zarr.json").read()).get("attributes", {})
    if not where.child(".zgroup").exists():
        return None
    return json.loads(where.child(".zattrs").read()) if where.child(".zattrs").exists() else {}


def finished_fingerprint(where: Location) -> dict[str, Any] | None:
    """None if no finished result is there; empty for one that was saved by other means."""
    attributes = root_attributes(where)
    if attributes is None:
        return None
    check_format(attributes.get("patchimp_format"), str(where))
    return json.loads(attributes.get(_FINGERPRINT, "{}"))


def check_is_ours(where: Location) -> None:
    """Refuse a place that holds anything but a result or an unfinished run."""
    is_file = where.exists() and where.fs.isfile(where.path)
    names = set() if is_file else set(where.sizes()) - {*DESKTOP_LITTER, ""}
    attributes = None if is_file else root_attributes(where)
    is_run = attributes is None and (not names or names == {WORK} or _has_manifest(where))
    if is_file or not (is_run or "ranked_by" in (attributes or ())):
        raise PatchimpError(
            f"{where} exists and is not a patchimp result, so it is left alone, whatever "
            "`overwrite` says. Choose another `out`."
        )


def _has_manifest(where: Location) -> bool:
    return where.child(f"{WORK}/manifest.json").exists()


def _contents(where: Location) -> set[str]:
    return set(where.sizes()) - {WORK, *_ROOT_FILES, *DESKTOP_LITTER, ""}


def check_no_strays(where: Location) -> None:
    names = _contents(where)
    is_finished = root_attributes(where) is not None
    if strays := [name for name in names if not _is_ours(where.child(name), is_finished)]:
        raise PatchimpError(
            f"{where} also holds {listing(sorted(strays))}, which patchimp did not write. Move "
            "that away, or choose another `out`."
        )


def clear(where: Location) -> None:
    """Remove a result, whole or partial. Its root goes first, so that no part of it opens."""
    for name in (*reversed(_ROOT_FILES), *_contents(where)):
        where.child(name).remove()


def _is_ours(entry: Location, is_finished: bool) -> bool:
    if entry.fs.isfile(entry.path):
        return entry.path.endswith(".partial")
    names = set(entry.sizes())
    cut_short = not is_finished and all(name.endswith(".partial") for name in names)
    return cut_short or bool(names & {".zarray", "zarr.json"})


def create_predictions(where: Location, sizes: dict[str, int], features: int, dtype: Any) -> None:
    """Make the empty cube, with one chunk for each slab of this many features."""
    import zarr

    zarr.create_array(
        where.child("prediction").zarr_store,
        shape=tuple(sizes.values()),
        chunks=(1, features, *list(sizes.values())[2:]),
        dtype=dtype,
        fill_value=np.nan,
        zarr_format=2,  # which other tools read too, and which xarray opens without a warning
        attributes={"_ARRAY_DIMENSIONS": list(sizes)},
    )


def write_predictions(where: Location, model: int, features: slice, values: np.ndarray) -> None:
    import zarr

    cube = zarr.open_array(where.child("prediction").zarr_store, mode="r+", zarr_format=2)
    cube[model, features] = values.reshape(len(values), *cube.shape[2:])


def write_rest(where: Location, result: xr.Dataset, fingerprint: dict[str, Any]) -> None:
    """Write all but the predictions, and then the root that makes them one result."""
    import zarr
    from zarr.core.buffer import default_buffer_prototype

    files: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(files)
    marked = result.assign_attrs({_FINGERPRINT: json.dumps(fingerprint)})
    marked.to_zarr(store, zarr_format=2, consolidated=False)
    own = set(files)
    for name in ("prediction/.zarray", "prediction/.zattrs"):
        files[name] = default_buffer_prototype().buffer.from_bytes(where.child(name).read())
    zarr.consolidate_metadata(store, zarr_format=2)
    # An array's description comes before its chunks, which marks its folder as ours.
    arrays: Sequence[str] = sorted(name for name in own if "/" in name)
    for name in (*arrays, *_ROOT_FILES[:3]):
        where.child(name.rpartition("/")[0]).make_folder()
        where.child(name).write(files[name].to_bytes())
