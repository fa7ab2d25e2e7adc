"""Open a saved result."""

import json
import os
from typing import Any

import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._folders.folder import FINGERPRINT, LARGE, Folder
from patchimp._folders.location import Location
from patchimp._folders.opened import OpenedFolder
from patchimp._folders.version import check_format

_LARGE_BYTES = 64 << 20  # for a copy, which does not name its large arrays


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
    opened = OpenedFolder(Folder(where, "result"))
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
