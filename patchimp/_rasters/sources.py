"""Find the rasters that the user means, and name their layers."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import xarray as xr

from patchimp._core.errors import PatchimpError, listing, require
from patchimp._core.names import repeated
from patchimp._rasters.arrays import ArrayRaster, spatial_dims
from patchimp._rasters.files import open_file
from patchimp._rasters.raster import Raster


def _suffixes(text: str) -> frozenset[str]:
    return frozenset(f".{suffix}" for suffix in text.split())


_NETCDF = _suffixes("nc nc4 cdf")
# In a folder, these must open, those are never layers, and GDAL is asked about the rest.
_RASTERS = _NETCDF | _suffixes(
    "tif tiff gtiff vrt img asc sdat sg-grd-z grd rst bil bsq bip flt jp2 hgt hdf h5 kea zarr"
)
_NEVER_RASTERS = _suffixes(
    "aux ovr msk rrd xml prj hdr sgrd mgrd gri rdc stx clr tfw tifw wld pgw jgw qml lock "
    "csv tsv txt xyz md pdf json geojson xls xlsx ods parquet shp shx dbf cpg zip gz"
)


def open_rasters(rasters: Any) -> list[Raster]:
    """Every raster of a folder, glob, file, list, mapping or xarray object, its layers named."""
    if isinstance(rasters, Mapping) and not isinstance(rasters, xr.Dataset):
        opened = [one for name, item in rasters.items() for one in _open(item, str(name))]
    elif isinstance(rasters, str | os.PathLike | xr.DataArray | xr.Dataset):
        opened = _open(rasters)
    elif hasattr(rasters, "__iter__"):
        items = sorted(rasters, key=str) if isinstance(rasters, set | frozenset) else rasters
        opened = [one for item in items for one in _open(item)]
    else:
        opened = _open(rasters)
    if not opened:
        raise PatchimpError("`rasters` is empty. Give a folder, files or an xarray object.")
    if twice := repeated(layer for raster in opened for layer in raster.layers):
        owners = [raster.label for raster in opened if twice[0] in raster.layers]
        raise PatchimpError(
            f"Several layers are called {listing(twice)}: see {listing(owners)}. List each raster "
            "once, or name them with a mapping such as {'spring': 'a.tif', 'autumn': 'b.tif'}."
        )
    return opened


def _open(item: Any, name: str | None = None) -> list[Raster]:
    if isinstance(item, xr.DataArray):
        stem = str(item.name or _stem(item.encoding.get("source", "band")))
        return _named({"": ArrayRaster(item, f"the DataArray {name or stem!r}")}, stem, name)
    if isinstance(item, xr.Dataset):
        return _named(_variables(item, "the Dataset"), None, name)
    if hasattr(item, "read_masks"):  # An open rasterio dataset.
        item = item.name
    if not isinstance(item, str | os.PathLike):
        raise PatchimpError(
            "A raster must be a path, a URL, a DataArray or a Dataset, not "
            f"{type(item).__name__}. For patches that are already cut, use from_arrays."
        )
    paths, is_search = _paths(os.fspath(item))
    found = {path: parts for path in paths if (parts := _open_path(path, is_search))}
    if not found:
        raise PatchimpError(
            f"No raster was found in {os.fspath(item)}. Subfolders are not searched."
        )
    if len(found) == 1:
        [(path, parts)] = found.items()
        return _named(parts, _stem(path), name)
    return [
        raster
        for path, parts in found.items()
        for raster in _named(parts, _stem(path), name and f"{name}_{_stem(path)}")
    ]


def _named(parts: Mapping[str, Raster], stem: str | None, name: str | None) -> list[Raster]:
    """Name the layers of one file or object. The caller's name replaces or precedes their own."""
    rasters = list(parts.values())
    if len(rasters) == 1 and len(rasters[0].layers) == 1:
        [(variable, raster)] = parts.items()
        is_anonymous = stem == "band"
        raster.layers = [name or (is_anonymous and raster.layers[0]) or stem or variable]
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


def _variables(dataset: xr.Dataset, label: str) -> dict[str, Raster]:
    arrays = {str(key): array for key, array in dataset.data_vars.items() if spatial_dims(array)}
    if not arrays:
        raise PatchimpError(
            f"No variable of {label} has dimensions known as x and y; its dimensions are "
            f"{listing(dataset.dims)}. Rename them to 'x' and 'y'."
        )
    # Unless told to decode it, xarray leaves the CRS as a variable that the others only name.
    mappings = {key: v for key, v in dataset.variables.items() if key not in arrays and not v.ndim}
    return {
        "" if key == "band_data" and array.ndim > 2 and array.shape[0] > 1 else key: ArrayRaster(
            array.assign_coords(mappings), f"{key!r} of {label}"
        )
        for key, array in arrays.items()
    }


def _paths(text: str) -> tuple[list[str], bool]:
    """The paths that the text stands for, and whether it was a folder or a pattern to search."""
    if "://" in text or text.startswith("/vsi") or re.match(r"[A-Za-z0-9_]{2,}:", text):
        return _remote_paths(text)
    path = Path(text).expanduser().absolute()  # A worker's own folder may be another.
    if path.is_dir() and not _is_zarr(str(path)) and not (path / "hdr.adf").exists():
        return sorted(map(str, path.iterdir())), True
    if path.exists():
        return [str(path)], False
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return matches, True
    raise PatchimpError(f"There is no raster, folder or match at {path}.")


def _remote_paths(url: str) -> tuple[list[str], bool]:
    is_search = "*" in url or url.endswith("/")
    if "://" not in url or url.startswith("/vsi") or not is_search or _is_zarr(url):
        return [url], False
    import fsspec

    files, pattern = fsspec.url_to_fs(url + "*" if url.endswith("/") else url)
    return sorted(files.unstrip_protocol(path) for path in files.glob(pattern)), True


def _open_path(path: str, is_search: bool) -> Mapping[str, Raster]:
    name = file_name(path)
    suffix = name.suffix.lower()
    is_other_file = suffix in _NEVER_RASTERS and not (suffix == ".txt" and _is_ascii_grid(path))
    if is_search and (is_other_file or name.name.startswith(".")):
        return {}
    if _is_zarr(path) or suffix in _NETCDF:
        dataset = _open_with_xarray(path)
        is_own_output = is_search and "point" in dataset.dims
        return {} if is_own_output else _variables(dataset, path)
    try:
        return open_file(path)
    except PatchimpError:
        if is_search and suffix not in _RASTERS and not _has_header(path):
            return {}
        raise


def _open_with_xarray(path: str) -> xr.Dataset:
    options: dict[str, Any] = {"engine": "zarr", "consolidated": False}
    if not _is_zarr(path):
        require("netCDF4", "netcdf", f"Reading {path}")
        options = {"engine": "netcdf4"}
        path += "#mode=bytes" if path.startswith("http") else ""
    elif path.startswith("http"):  # A web server lists nothing, so only a summary can say.
        options["consolidated"] = None
    try:
        return xr.open_dataset(
            path, decode_coords="all", decode_timedelta=False, cache=False, **options
        )
    except (OSError, ValueError) as error:
        raise PatchimpError(f"{path} could not be read as a raster ({error}).") from error


def _is_ascii_grid(path: str) -> bool:
    """ArcGIS saves these as .txt. GDAL is not asked, as it takes some tables for rasters."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(64).lstrip().lower().startswith((b"ncols", b"nrows"))


def _has_header(path: str) -> bool:
    """Whether a file of unknown kind is the data of a two-file format."""
    file = Path(path)
    return file.suffix.lower() in _suffixes("dat bin raw envi") | {""} and any(
        header.exists() for header in (file.with_suffix(".hdr"), Path(f"{path}.hdr"))
    )


def _is_zarr(path: str) -> bool:
    marks = (Path(path, "zarr.json"), Path(path, ".zgroup"))
    return file_name(path).suffix.lower() == ".zarr" or any(map(os.path.exists, marks))


def file_name(path: str) -> PurePosixPath:
    text = unquote(urlsplit(path).path) if "://" in path else path.replace("\\", "/")
    return PurePosixPath(PurePosixPath(text).name)


def _stem(path: str) -> str:
    return file_name(path).stem
