"""The files that a folder, a pattern, a URL or an archive stands for."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._rasters.archives import first_bytes, is_archive, is_member, member_sizes


def _suffixes(words: str) -> frozenset[str]:
    """Turn words parted by spaces, such as "tif img", into file suffixes with their dots."""
    return frozenset(f".{word}" for word in words.split())


NETCDF_SUFFIXES = _suffixes("nc nc4 cdf netcdf")
HDF5_SUFFIXES = _suffixes("h5 he5 hdf5")
# In a folder, the first must open, the second are never layers, and GDAL is asked about the rest.
_RASTER_SUFFIXES = (NETCDF_SUFFIXES | HDF5_SUFFIXES) | _suffixes(
    "tif tiff gtiff vrt img asc sdat sg-grd-z grd rst bil bsq bip flt jp2 hgt hdf kea zarr "
    "grb grb2 grib grib2 ecw sid"
)
_OTHER_SUFFIXES = _suffixes(
    "aux ovr msk rrd xml prj hdr sgrd mgrd gri rdc stx clr tfw tifw wld pgw jgw qml lock "
    "csv tsv txt xyz md pdf json geojson xls xlsx ods parquet shp shx dbf cpg"
)
_ENVI_SUFFIXES = _suffixes("dat bin raw envi") | {""}  # rasters if a header lies beside them
# GDAL opens these formats by another of their two files than users may take for the raster.
_OPENED_BY = {".sgrd": ".sdat", ".gri": ".grd", ".rdc": ".rst"}
_ZARR_MARKS = ("zarr.json", ".zgroup")
_ESRI_HEADER = "hdr.adf"  # An ESRI grid is a folder, each of whose files GDAL opens as the whole.
_DRIVER_PREFIX = re.compile(r"[A-Za-z0-9_]{2,}:")  # as in NETCDF:a.nc:rain, but not in C:\
_MOST_ENTRIES = 2000  # looked at in each subfolder


class PathListing(NamedTuple):
    paths: list[str]
    is_search: bool
    """Whether the user did not name each path, so that some may be no rasters."""


def find_paths(text: str) -> PathListing:
    """List the paths that a file, folder, pattern, archive or URL stands for.

    It counts as a search if the user did not name each path, so that some may be no rasters.
    """
    if "://" in text or text.startswith("/vsi") or _DRIVER_PREFIX.match(text):
        return _remote_paths(text)
    path = Path(text).expanduser().absolute()  # A worker's own folder may be another.
    if _is_plain_folder(path):
        files = sorted(path.iterdir(), key=str)
        _warn_of_passed_over(path, files)
    elif path.exists():
        files = [path]
    else:
        files = _matches(path)
        if not files:
            raise PatchimpError(f"There is no raster, folder or match at {path}.")

    files = list(dict.fromkeys(_file_that_gdal_opens(file) for file in files))
    files_by_name = {file.name: file for file in files}
    paths = []
    for file in files:
        is_packed = is_archive(file.name) and not file.is_dir() and not file.name.startswith(".")
        paths += _archive_contents(file, files_by_name) if is_packed else [str(file)]
    members = [member for member in paths if is_member(member)]
    _warn_of_unopened_archives(members)
    return PathListing(paths, is_search=files != [path] or bool(members))


def may_be_raster(path: str) -> bool:
    """Tell whether a file that a search found is worth opening."""
    name = file_name(path)
    if is_archive(path) or name.name.startswith("."):
        return False
    suffix = name.suffix.lower()
    return _is_text_grid(path) if suffix == ".txt" else suffix not in _OTHER_SUFFIXES


def must_be_raster(path: str) -> bool:
    """Tell whether it is an error if a file that a search found does not open."""
    suffix = file_name(path).suffix.lower()
    if suffix in _ENVI_SUFFIXES:
        return Path(path).with_suffix(".hdr").exists() or Path(f"{path}.hdr").exists()
    return suffix in _RASTER_SUFFIXES


def is_zarr(path: str) -> bool:
    if file_name(path).suffix.lower() == ".zarr":
        return True
    # Unlike pathlib, this does not raise on a URL that is too long for a file's name.
    return any(os.path.exists(Path(path, mark)) for mark in _ZARR_MARKS)  # noqa: PTH110


def file_name(path: str) -> PurePosixPath:
    """Return a file's name, without a URL's query and as it would be once unpacked."""
    plain_path = unquote(urlsplit(path).path) if "://" in path else path.replace("\\", "/")
    name = PurePosixPath(plain_path).name
    if name.lower().endswith(".gz"):
        name = name[: -len(".gz")]
    return PurePosixPath(name)


def _matches(pattern: Path) -> list[Path]:
    """List what a pattern finds. A folder that exists, such as "Soil [2020]", is taken as spelt."""
    folder = next((parent for parent in pattern.parents if parent.is_dir()), Path(pattern.anchor))
    inner_pattern = str(pattern.relative_to(folder))
    matches = glob.glob(inner_pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    return [folder / match for match in sorted(matches)]


def _archive_contents(archive: Path, files_beside: Mapping[str, Path]) -> list[str]:
    """List GDAL's paths into an archive, but for the files that lie unpacked beside it.

    ``files_beside`` maps the names of the files that were found with it to their paths.
    """
    size_by_member = member_sizes(archive)
    zarr_folders = tuple(f"{folder}/" for folder in _folders_holding(size_by_member, _ZARR_MARKS))
    if zarr_folders:
        warn(
            f"{archive} holds zarr, which is read only as a folder. Unpack it if it is a covariate."
        )
    members = _folders_holding(size_by_member, [_ESRI_HEADER])
    members += [path for path in size_by_member if not path.endswith(".adf")]

    paths, differing_names = [], []
    for member in sorted(members):
        if member.startswith(zarr_folders):
            continue
        namesake = files_beside.get(file_name(member).name)
        if namesake is None:
            paths.append(member)
        elif may_be_raster(member) and size_by_member.get(member) not in (
            None,
            namesake.stat().st_size,
        ):
            differing_names.append(namesake.name)
    if differing_names:
        warn(
            f"{archive} holds other versions of {listing(differing_names)} than those beside it, "
            "and only those beside it are read. If they are covariates too, unpack them under "
            "other names."
        )
    return paths


def _folders_holding(paths: Iterable[str], file_names: Iterable[str]) -> list[str]:
    """List the folder of each path whose last part is one of ``file_names``."""
    endings = tuple(f"/{name}" for name in file_names)
    return [path.rpartition("/")[0] for path in paths if path.endswith(endings)]


def _file_that_gdal_opens(file: Path) -> Path:
    """Return the file itself, or its companion if GDAL opens the format by that, as .sdat."""
    suffix = _OPENED_BY.get(file.suffix.lower())
    if suffix and file.with_suffix(suffix).exists():
        return file.with_suffix(suffix)
    return file


def _is_plain_folder(path: Path) -> bool:
    """Tell a folder of files from one that is a single raster."""
    return path.is_dir() and not is_zarr(str(path)) and not (path / _ESRI_HEADER).exists()


def _holds_rasters(folder: Path) -> bool:
    """Tell whether any of the first files below a folder has a raster's suffix."""
    entries = itertools.islice(folder.rglob("[!.]*"), _MOST_ENTRIES)
    suffixes = _RASTER_SUFFIXES | {".adf"}
    return any(file_name(entry.name).suffix.lower() in suffixes for entry in entries)


def _warn_of_passed_over(folder: Path, entries: list[Path]) -> None:
    """Name what a folder holds that may be covariates, but that naming the folder leaves out."""
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    subfolders = [entry for entry in visible if _is_plain_folder(entry) and _holds_rasters(entry)]
    if subfolders:
        warn(
            f"Naming {folder} does not bring in the rasters in its subfolders "
            f"{listing(subfolder.name for subfolder in subfolders)}. A pattern chooses: "
            f"{str(folder / '**' / '*.tif')!r} takes them, and one without ** does not."
        )
    xyz_names = [entry.name for entry in visible if entry.suffix.lower() == ".xyz"]
    if xyz_names:
        warn(f"{listing(xyz_names)} in {folder} may be points, and so are read only if named.")


def _warn_of_unopened_archives(paths: Iterable[str]) -> None:
    """Warn of the archives among paths that are remote or themselves within an archive."""
    names = [PurePosixPath(path).name for path in paths if is_archive(path)]
    if names:
        warn(f"{listing(names)} are remote or within an archive, and are not read. Unpack them.")


def _remote_paths(url: str) -> PathListing:
    """List the files in a remote folder or pattern. Any other name is left to GDAL or xarray."""
    is_search = "*" in url or url.endswith("/")
    if "://" not in url or url.startswith("/vsi") or not is_search or is_zarr(url):
        return PathListing([url], is_search=False)
    import fsspec

    filesystem, pattern = fsspec.url_to_fs(f"{url}*" if url.endswith("/") else url)
    paths = sorted(filesystem.unstrip_protocol(path) for path in filesystem.glob(pattern))
    _warn_of_unopened_archives(paths)
    return PathListing(paths, is_search=True)


def _is_text_grid(path: str) -> bool:
    """Tell ArcGIS's grids from other .txt files. GDAL would take some tables for rasters."""
    return first_bytes(path).lstrip().lower().startswith((b"ncols", b"nrows"))
