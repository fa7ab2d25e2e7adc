"""Open a saved result."""

import json
import os
from collections.abc import Hashable

import dask.threaded
import xarray as xr

from patchimp._core.budgets import TASK_BYTES
from patchimp._core.errors import PatchimpError
from patchimp._folders.folder import FINGERPRINT, LARGE, Folder
from patchimp._folders.location import Location
from patchimp._folders.opened import OpenedFolder
from patchimp._folders.version import check_format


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
        lazy_variables = {}
        for name in _large_arrays(result):
            variable = result.variables[name]
            lazy_variables[name] = opened.lazily(variable, variable.encoding["chunks"])
        return _loaded(result.assign(lazy_variables), where, list(lazy_variables))


def _large_arrays(result: xr.Dataset) -> list[Hashable]:
    """Name the variables that are to stay on disk, which a result lists in an attribute."""
    if LARGE in result.attrs:
        return [name for name in json.loads(result.attrs[LARGE]) if name in result]
    # A copy that xarray made does not name them.
    return [
        name
        for name, array in result.data_vars.items()
        if name == "prediction" or (array.ndim > 1 and array.nbytes > TASK_BYTES)
    ]


def _loaded(result: xr.Dataset, where: Location, large: list[Hashable]) -> xr.Dataset:
    """Check that a Dataset from disk is a result, and load all but its ``large`` variables."""
    if "ranked_by" not in result.attrs and FINGERPRINT not in result.attrs:
        is_store = "patchimp_format" in result.attrs
        hint = "Open it with open_store." if is_store else "Check the path."
        raise PatchimpError(f"{where} is not a patchimp result. {hint}")
    check_format(result.attrs.get("patchimp_format"), str(where))
    small = result.drop_vars(large).compute(scheduler=dask.threaded.get)
    small.attrs = {
        name: value for name, value in result.attrs.items() if name not in (FINGERPRINT, LARGE)
    }
    texts = {  # as Python objects, and not as the string dtype that zarr gives
        name: variable.astype(object)
        for name, variable in small.variables.items()
        if variable.dtype.kind == "T"
    }
    whole = small.assign(texts | {name: result.variables[name] for name in large})
    return whole.drop_encoding()  # so that it can be saved again in any format


def holds_result(path: str | os.PathLike[str]) -> bool:
    """Return whether a result or an unfinished run is there, rather than a store."""
    where = Location(path)
    if where.is_file():
        return True
    if record := Folder(where, "result").record():
        return record["kind"] == "result"
    root = where.child("zarr.json").read_json() or {}
    attributes = root.get("attributes") or where.child(".zattrs").read_json() or {}
    return "ranked_by" in attributes
