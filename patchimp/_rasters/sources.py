"""Find the rasters that the user means, and name their layers."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import xarray as xr
from rasterio.io import DatasetReader

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.names import repeated
from patchimp._folders.folder_layout import RECORD
from patchimp._folders.location import Location
from patchimp._rasters.archives import first_bytes
from patchimp._rasters.arrays import array_raster
from patchimp._rasters.datasets import STAND_IN_NAMES, group_rasters, open_groups
from patchimp._rasters.files import can_be_reopened, open_dataset_raster, open_file
from patchimp._rasters.mosaics import NotTilesError, find_mosaics, join_tiles
from patchimp._rasters.paths import (
    HDF5_SUFFIXES,
    NETCDF_SUFFIXES,
    file_name,
    find_paths,
    is_zarr,
    may_be_raster,
    must_be_raster,
)
from patchimp._rasters.raster import Raster

# A file, folder, pattern, archive or URL, or an object of xarray or rasterio.
OneSource: TypeAlias = (
    str | os.PathLike[str] | xr.DataArray | xr.Dataset | xr.DataTree | DatasetReader
)
# What a `rasters` argument takes. A list under a name holds the tiles of one raster.
Rasters: TypeAlias = OneSource | Iterable[OneSource] | Mapping[str, OneSource | Sequence[OneSource]]

_NO_STEM = "band"  # stands in for the name of a file where there is none
# What an array is called when nobody has named it: dask's token, or a library's stand-in.
_NO_NAME = re.compile("|".join([r".*-[0-9a-f]{32}", *STAND_IN_NAMES]))
_HDF5_SIGNATURE = b"\x89HDF"


class _Container(NamedTuple):
    """One file or object, whose layers are still to be named."""

    rasters: Mapping[str, Raster]
    """By the names of their variables. A raster that is no named variable is called ""."""
    stem: str | None
    """The name of the file without its suffix, or of the array."""


def open_rasters(rasters: Rasters, keeps_time_axis: bool = False) -> list[Raster]:
    """Open every raster of a folder, glob, file, list, mapping or xarray object, and name it.

    With ``keeps_time_axis``, the steps in time of a cube are one layer's, not a layer each.
    """
    is_one = isinstance(rasters, str | os.PathLike | xr.DataArray | xr.Dataset | xr.DataTree)
    opened = []
    if is_one or not isinstance(rasters, Iterable):
        opened = _open_unnamed([rasters], keeps_time_axis)
    elif isinstance(rasters, Mapping):
        for name, source in rasters.items():
            opened += _open_named(source, keeps_time_axis, str(name))
    elif isinstance(rasters, set | frozenset):
        opened = _open_unnamed(sorted(rasters, key=str), keeps_time_axis)
    else:
        opened = _open_unnamed(rasters, keeps_time_axis)
    if not opened:
        raise PatchimpError("`rasters` is empty. Give a folder, files or an xarray object.")
    _refuse_repeated_layers(opened, keeps_time_axis)
    return opened


def layers_of(rasters: Iterable[Raster]) -> dict[str, Raster]:
    """Return the raster that holds each layer, in the order of the layers."""
    return {layer: raster for raster in rasters for layer in raster.layers}


def _refuse_repeated_layers(rasters: list[Raster], keeps_time_axis: bool) -> None:
    """Refuse layers that share a name. Cubes were opened as such if ``keeps_time_axis``."""
    repeated_layers = repeated(layer for raster in rasters for layer in raster.layers)
    if not repeated_layers:
        return
    labels = [raster.label for raster in rasters if repeated_layers[0] in raster.layers]
    message = (
        f"Several layers are called {listing(repeated_layers)}: see {listing(labels)}. List each "
        "raster once, or name them with a mapping such as {'spring': 'a.tif', 'autumn': 'b.tif'}."
    )
    if keeps_time_axis:
        message += " Join the files of one dated layer with xarray.open_mfdataset."
    raise PatchimpError(message)


def _open_unnamed(sources: Iterable[OneSource], keeps_time_axis: bool) -> list[Raster]:
    """Open sources whose layers go by their own names, joining files that are tiles of one.

    A container is the rasters of one file or object.
    """
    containers = []
    for source in sources:
        containers += _containers(source, keeps_time_axis)
    rasters = []
    for container in _with_tiles_joined(containers):
        rasters += _named(container, name=None)
    return rasters


def _open_named(
    source: OneSource | Sequence[OneSource], keeps_time_axis: bool, name: str
) -> list[Raster]:
    """Open the source, or the list of tiles, that the user has given a name to.

    A container is the rasters of one file or object, by their variables' names or else "".
    """
    if isinstance(source, list | tuple):
        return _named(_Container({"": _open_tiles(source, name)}, stem=None), name)
    containers = _with_tiles_joined(_containers(source, keeps_time_axis, name))
    if len(containers) == 1:
        return _named(containers[0], name)
    rasters = []
    for container in containers:
        rasters += _named(container, f"{name}_{container.stem}" if name else None)
    return rasters


def _open_tiles(sources: Sequence[OneSource], name: str) -> Raster:
    """Open the files that the user has listed under one name, as one raster."""
    tile_rasters: list[Raster] = []
    for source in sources:
        for container in _containers(source, keeps_time_axis=False):
            tile_rasters += container.rasters.values()
    if not tile_rasters:
        raise PatchimpError(f"The list of tiles under {name!r} is empty.")
    try:
        return join_tiles(tile_rasters)
    except NotTilesError as error:
        raise PatchimpError(
            f"The list under {name!r} must hold tiles of one raster, but {error}. Give separate "
            "layers a name each, or merge the files first, as gdalbuildvrt does."
        ) from error


def _with_tiles_joined(containers: list[_Container]) -> list[_Container]:
    """Replace the files that are tiles of one raster by their mosaic, in the first one's place.

    A container is the rasters of one file, by their variables' names. A plain file's is called "".
    """
    plain_rasters = [container.rasters[""] for container in containers if "" in container.rasters]
    mosaic_of_tile = {}
    for mosaic in find_mosaics(plain_rasters):
        mosaic_of_tile.update(dict.fromkeys(mosaic.tile_rasters, mosaic))
    joined = []
    for container in containers:
        raster = container.rasters.get("")
        if raster not in mosaic_of_tile:
            joined.append(container)
            continue
        mosaic = mosaic_of_tile[raster]
        if raster is mosaic.tile_rasters[0]:
            joined.append(_Container({"": mosaic.raster}, mosaic.stem))
    return joined


def _containers(
    source: OneSource, keeps_time_axis: bool, name: str | None = None
) -> list[_Container]:
    """Open each file or object that a source stands for. ``name`` serves only messages.

    Each gives a container: its rasters by their variables' names, or "" for an unnamed one, and the
    stem of its own name.
    """
    if isinstance(source, xr.DataArray):
        stem = _array_name(source)
        raster = array_raster(
            source, f"the DataArray {name or stem!r}", keeps_time_axis, other_variables={}
        )
        return [_Container({"": raster}, stem)]
    if isinstance(source, xr.Dataset | xr.DataTree):
        groups = {"/": source} if isinstance(source, xr.Dataset) else source.to_dict()
        rasters = group_rasters(groups, f"the {type(source).__name__}", keeps_time_axis)
        file_stem = _stem(source.encoding.get("source", _NO_STEM))
        return [_Container(rasters, file_stem if "" in rasters else None)]
    if isinstance(source, str | os.PathLike):
        return _containers_at(os.fspath(source), keeps_time_axis)
    if not hasattr(source, "read_masks"):  # which rasterio's datasets of all kinds have
        raise PatchimpError(
            "A raster must be a path, a URL, a DataArray or a Dataset, not "
            f"{type(source).__name__}. For patches that are already cut, use from_arrays."
        )
    gdal_name = str(source.name)
    if can_be_reopened(source):
        return _containers_at(gdal_name, keeps_time_axis)
    stem = _NO_STEM if "/vsimem" in gdal_name else _stem(gdal_name)
    return [_Container({"": open_dataset_raster(source)}, stem)]


def _containers_at(text: str, keeps_time_axis: bool) -> list[_Container]:
    """Open each file of rasters that a path, a pattern or a URL stands for.

    Each gives a container: its rasters, and the stem of its name.
    """
    paths, is_search = find_paths(text)
    containers = []
    for path in paths:
        rasters = _open_path(path, is_search, keeps_time_axis)
        if rasters:
            containers.append(_Container(rasters, _stem(path)))
    if not containers:
        raise PatchimpError(f"No raster was found in {text}. Subfolders are not searched.")
    return containers


def _open_path(path: str, is_search: bool, keeps_time_axis: bool) -> Mapping[str, Raster]:
    """Open a file's rasters with GDAL or xarray, by their variables' names.

    ``is_search`` says that the file was found in a folder or by a pattern, so it may have none.
    """
    if is_search and not may_be_raster(path):
        return {}
    suffix = file_name(path).suffix.lower()
    is_hdf5 = suffix in HDF5_SUFFIXES
    if not is_search:
        is_hdf5 = is_hdf5 or first_bytes(path).startswith(_HDF5_SIGNATURE)
    if is_zarr(path) or suffix in NETCDF_SUFFIXES:
        return _open_with_xarray(path, is_search, keeps_time_axis)
    if is_hdf5:
        with suppress(PatchimpError):  # GDAL knows some products' grids, and xarray the rest.
            return open_file(path)
        return _open_with_xarray(path, is_search, keeps_time_axis)
    try:
        return open_file(path)
    except PatchimpError:
        if is_search and not must_be_raster(path):
            return {}
        raise


def _open_with_xarray(path: str, is_search: bool, keeps_time_axis: bool) -> Mapping[str, Raster]:
    """Open the rasters of a netCDF, HDF5 or zarr file, by their variables' names.

    ``is_search`` says that it was found in a folder or by a pattern. A store or a result of
    patchimp is then passed over.
    """
    if is_search and is_zarr(path) and Location(path).child(RECORD).exists():
        return {}
    groups = open_groups(path)
    root = groups["/"]
    if is_search and ("point" in root.dims or "patchimp_format" in root.attrs):
        return {}
    return group_rasters(groups, path, keeps_time_axis)


def _named(container: _Container, name: str | None) -> list[Raster]:
    """Name the layers of one file or object. The user's ``name`` replaces or precedes their own."""
    layer_count = sum(len(raster.layers) for raster in container.rasters.values())
    named = []
    for variable, raster in container.rasters.items():
        if layer_count == 1:
            layers = [name or _lone_layer_name(raster, variable, container.stem)]
        else:
            layers = _band_names(raster.layers, variable, container.stem or _NO_STEM, name)
        named.append(replace(raster, layers=layers))
    return named


def _lone_layer_name(raster: Raster, variable: str, stem: str | None) -> str:
    """Name the only layer of a file or object, if possible by the ``stem`` of its name.

    ``variable`` is the raster's name within the file, or "".
    """
    if variable and raster.steps is not None:  # as its steps would be called
        return variable
    [band_label] = raster.layers
    if stem == _NO_STEM and band_label:
        return band_label
    return stem or variable or _NO_STEM


def _band_names(labels: Sequence[str], variable: str, stem: str, name: str | None) -> list[str]:
    """Name the layers of one variable, from its bands' own labels.

    ``variable`` is its name in its file, or "". ``stem`` is the file's, and ``name`` is the user's.
    """
    prefix = [word for word in (name, variable) if word]
    if len(labels) == 1:
        return ["_".join(prefix)]
    if repeated(label for label in labels if label):
        labels = [""] * len(labels)
    layers = []
    for number, label in enumerate(labels, 1):
        # A position or a date means nothing alone; a description does.
        is_description = label != "" and not label[0].isdigit()
        words = prefix if prefix or is_description else [stem]
        layers.append("_".join([*words, label or str(number)]))
    return layers


def _array_name(array: xr.DataArray) -> str:
    """Return an array's own name, or else that of its only band or of its file."""
    if array.name is not None and not _NO_NAME.fullmatch(str(array.name)):
        return str(array.name)
    band = array.coords.get("band")
    if band is not None and band.size == 1 and isinstance(band.item(), str):
        return str(band.item())
    return _stem(array.encoding.get("source", _NO_STEM))


def _stem(path: str) -> str:
    return file_name(path).stem
