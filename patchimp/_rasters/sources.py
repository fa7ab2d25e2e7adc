"""Find the rasters that the user means, and name their layers."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.names import repeated
from patchimp._folders.folder_layout import RECORD
from patchimp._folders.location import Location
from patchimp._rasters.archives import first_bytes
from patchimp._rasters.arrays import ArrayRaster
from patchimp._rasters.cubes import NO_NAMES, open_groups, variables
from patchimp._rasters.files import OpenRaster, is_plainly_open, open_file
from patchimp._rasters.paths import (
    HDF5,
    NETCDF,
    file_name,
    find_paths,
    is_zarr,
    may_be_raster,
    must_be_raster,
)
from patchimp._rasters.raster import Raster

# What an array is called when nobody has named it: dask's token, or a library's stand-in.
_NO_NAME = re.compile("|".join([r".*-[0-9a-f]{32}", *NO_NAMES]))


def open_rasters(rasters: Any, dated: bool = False) -> list[Raster]:
    """Every raster of a folder, glob, file, list, mapping or xarray object, its layers named.

    With ``dated``, the steps in time of a cube are one layer's, not a layer each.
    """
    is_one = isinstance(rasters, str | os.PathLike | xr.DataArray | xr.Dataset | xr.DataTree)
    if is_one or not hasattr(rasters, "__iter__"):
        opened = _open(rasters, dated)
    elif isinstance(rasters, Mapping):
        opened = [one for name, item in rasters.items() for one in _open(item, dated, str(name))]
    else:
        items = sorted(rasters, key=str) if isinstance(rasters, set | frozenset) else rasters
        opened = [one for item in items for one in _open(item, dated)]
    if not opened:
        raise PatchimpError("`rasters` is empty. Give a folder, files or an xarray object.")
    if twice := repeated(layer for raster in opened for layer in raster.layers):
        owners = [raster.label for raster in opened if twice[0] in raster.layers]
        raise PatchimpError(
            f"Several layers are called {listing(twice)}: see {listing(owners)}. List each raster "
            "once, or name them with a mapping such as {'spring': 'a.tif', 'autumn': 'b.tif'}."
            + " Join the files of one dated layer with xarray.open_mfdataset."
            * dated
        )
    return opened


def _open(item: Any, dated: bool, name: str | None = None) -> list[Raster]:
    if isinstance(item, xr.DataArray):
        stem = _array_name(item)
        raster = ArrayRaster(item, f"the DataArray {name or stem!r}", dated)
        return _named({"": raster}, stem, name)
    if isinstance(item, xr.Dataset | xr.DataTree):
        groups = {"/": item} if isinstance(item, xr.Dataset) else item.to_dict()
        parts = variables(groups, f"the {type(item).__name__}", dated)
        return _named(
            parts, _stem(item.encoding.get("source", "band")) if "" in parts else None, name
        )
    if hasattr(item, "read_masks"):  # An open rasterio dataset.
        if not is_plainly_open(item):
            stem = "band" if "/vsimem" in item.name else _stem(item.name)
            return _named({"": OpenRaster(item)}, stem, name)
        item = item.name
    if not isinstance(item, str | os.PathLike):
        raise PatchimpError(
            "A raster must be a path, a URL, a DataArray or a Dataset, not "
            f"{type(item).__name__}. For patches that are already cut, use from_arrays."
        )
    paths, is_search = find_paths(os.fspath(item))
    found = {path: held for path in paths if (held := _open_path(path, is_search, dated))}
    if not found:
        raise PatchimpError(
            f"No raster was found in {os.fspath(item)}. Subfolders are not searched."
        )
    if len(found) == 1:
        [(path, own)] = found.items()
        return _named(own, _stem(path), name)
    return [
        raster
        for path, own in found.items()
        for raster in _named(own, _stem(path), name and f"{name}_{_stem(path)}")
    ]


def _named(parts: Mapping[str, Raster], stem: str | None, name: str | None) -> list[Raster]:
    """Name the layers of one file or object. The caller's name replaces or precedes their own."""
    rasters = list(parts.values())
    if len(rasters) == 1 and len(rasters[0].layers) == 1:
        [(variable, raster)] = parts.items()
        is_anonymous = stem == "band"
        if variable and raster.steps is not None:  # as its steps would be called
            stem = variable
        raster.layers = [name or (is_anonymous and raster.layers[0]) or stem or variable or "band"]
        return rasters
    for variable, raster in parts.items():
        raster.layers = _band_names(raster.layers, variable, stem or "band", name)
    return rasters


def _band_names(labels: Sequence[str], variable: str, stem: str, name: str | None) -> list[str]:
    if len(labels) == 1:
        return ["_".join(filter(None, [name, variable]))]
    if repeated(filter(None, labels)):
        labels = [""] * len(labels)
    names = []
    for number, label in enumerate(labels, 1):
        # A position or a date means nothing alone; a description does.
        is_description = label and not label[0].isdigit()
        prefix = [name, variable] if name or variable or is_description else [stem]
        names.append("_".join(filter(None, [*prefix, label or str(number)])))
    return names


def _array_name(array: xr.DataArray) -> str:
    if array.name is not None and not _NO_NAME.fullmatch(str(array.name)):
        return str(array.name)
    band = array.coords.get("band")
    if band is not None and band.size == 1 and isinstance(band.item(), str):
        return str(band.item())
    return _stem(array.encoding.get("source", "band"))


def _open_path(path: str, is_search: bool, dated: bool) -> Mapping[str, Raster]:
    if is_search and not may_be_raster(path):
        return {}
    suffix = file_name(path).suffix.lower()
    is_hdf5 = suffix in HDF5 or (not is_search and first_bytes(path).startswith(b"\x89HDF"))
    if is_hdf5 and suffix not in NETCDF:  # GDAL knows some products' grids, and xarray the rest.
        with suppress(PatchimpError):
            return open_file(path)
    if is_zarr(path) or suffix in NETCDF or is_hdf5:
        if is_search and is_zarr(path) and Location(path).child(RECORD).exists():
            return {}
        groups = open_groups(path)
        root = groups["/"]
        is_own_output = is_search and ("point" in root.dims or "patchimp_format" in root.attrs)
        return {} if is_own_output else variables(groups, path, dated)
    try:
        return open_file(path)
    except PatchimpError:
        if is_search and not must_be_raster(path):
            return {}
        raise


def _stem(path: str) -> str:
    return file_name(path).stem
