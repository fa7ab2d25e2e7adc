"""The files that a folder, a pattern, a URL or an archive stands for."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._rasters.archives import (
    first_bytes,
    is_archive,
    is_member,
    members,
)


def _suffixes(text: str) -> frozenset[str]:
    return frozenset(f".{suffix}" for suffix in text.split())


NETCDF = _suffixes("nc nc4 cdf netcdf")
HDF5 = _suffixes("h5 he5 hdf5")
# In a folder, these must open, those are never layers, and GDAL is asked about the rest.
_RASTERS = (NETCDF | HDF5) | _suffixes(
    "tif tiff gtiff vrt img asc sdat sg-grd-z grd rst bil bsq bip flt jp2 hgt hdf kea zarr "
    "grb grb2 grib grib2 ecw sid"
)
_NEVER_RASTERS = _suffixes(
    "aux ovr msk rrd xml prj hdr sgrd mgrd gri rdc stx clr tfw tifw wld pgw jgw qml lock "
    "csv tsv txt xyz md pdf json geojson xls xlsx ods parquet shp shx dbf cpg"
)
# GDAL opens these formats by another of their two files than users may take for the raster.
_PARTNERS = {".sgrd": ".sdat", ".gri": ".grd", ".rdc": ".rst"}
_MOST_ENTRIES = 2000  # looked at in each subfolder


def find_paths(text: str) -> tuple[list[str], bool]:
    """The paths that the text stands for, and whether they are a search's, so not all rasters."""
    if "://" in text or text.startswith("/vsi") or re.match(r"[A-Za-z0-9_]{2,}:", text):
        return _remote_paths(text)
    path = Path(text).expanduser().absolute()  # A worker's own folder may be another.
    if _is_plain_folder(path):
        files = sorted(path.iterdir(), key=str)
        _warn_of_unread(path, files)
    elif path.exists():
        files = [path]
    else:
        files = _matches(path)
        if not files:
            raise PatchimpError(f"There is no raster, folder or match at {path}.")
    files = list(dict.fromkeys(map(_data_file, files)))
    by_name = {file.name: file for file in files}
    paths = [found for file in files for found in _contents(file, by_name)]
    _warn_of_archives(filter(is_member, paths))
    return paths, files != [path] or any(map(is_member, paths))


def may_be_raster(path: str) -> bool:
    """Whether a file that a search found is worth opening."""
    name = file_name(path)
    suffix = name.suffix.lower()
    is_other = suffix in _NEVER_RASTERS and not (suffix == ".txt" and _is_ascii_grid(path))
    return not is_other and not is_archive(path) and not name.name.startswith(".")


def must_be_raster(path: str) -> bool:
    """Whether it is an error if a file that a search found does not open."""
    file, suffix = Path(path), file_name(path).suffix.lower()
    has_header = suffix in _suffixes("dat bin raw envi") | {""} and any(
        header.exists() for header in (file.with_suffix(".hdr"), Path(f"{path}.hdr"))
    )
    return suffix in _RASTERS or has_header


def is_zarr(path: str) -> bool:
    marks = (Path(path, "zarr.json"), Path(path, ".zgroup"))
    return file_name(path).suffix.lower() == ".zarr" or any(map(os.path.exists, marks))


def file_name(path: str) -> PurePosixPath:
    """A file's name, without a URL's query and as it would be once unpacked."""
    text = unquote(urlsplit(path).path) if "://" in path else path.replace("\\", "/")
    name = PurePosixPath(text).name
    return PurePosixPath(name[:-3] if name.lower().endswith(".gz") else name)


def _matches(pattern: Path) -> list[Path]:
    """What a pattern finds. A folder that exists, such as "Soil [2020]", is taken as spelt."""
    folder = next((parent for parent in pattern.parents if parent.is_dir()), Path(pattern.anchor))
    found = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    return [folder / match for match in sorted(found)]


def _contents(file: Path, beside: Mapping[str, Path]) -> list[str]:
    """A file, or GDAL's paths into an archive, but for what lies unpacked beside it."""
    if file.is_dir() or file.name.startswith(".") or not is_archive(file.name):
        return [str(file)]
    sizes = members(file)
    if any(path.endswith(("/zarr.json", "/.zgroup")) for path in sizes):
        warn(f"{file} holds zarr, which is read only as a folder. Unpack it if it is a covariate.")
        return []
    # An ESRI grid is a folder, each of whose files GDAL would open as the whole.
    grids = [path.removesuffix("/hdr.adf") for path in sizes if path.endswith("/hdr.adf")]
    paths = sorted([*grids, *(path for path in sizes if not path.endswith(".adf"))])
    namesakes = {p: beside[name] for p in paths if (name := file_name(p).name) in beside}
    if differing := [
        namesake.name
        for path, namesake in namesakes.items()
        if may_be_raster(path) and sizes.get(path) not in (None, namesake.stat().st_size)
    ]:
        warn(
            f"{file} holds other versions of {listing(differing)} than those beside it, and only "
            "those beside it are read. If they are covariates too, unpack them under other names."
        )
    return [path for path in paths if path not in namesakes]


def _data_file(file: Path) -> Path:
    partner = _PARTNERS.get(file.suffix.lower())
    return file.with_suffix(partner) if partner and file.with_suffix(partner).exists() else file


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(str(path)) and not (path / "hdr.adf").exists()


def _warn_of_unread(folder: Path, files: list[Path]) -> None:
    def holds_rasters(subfolder: Path) -> bool:
        entries = itertools.islice(subfolder.rglob("[!.]*"), _MOST_ENTRIES)
        return any(file_name(entry.name).suffix.lower() in _RASTERS | {".adf"} for entry in entries)

    visible = [file for file in files if not file.name.startswith(".")]
    if nested := [f.name for f in visible if _is_plain_folder(f) and holds_rasters(f)]:
        warn(
            f"The rasters in the subfolders {listing(nested)} of {folder} are not read. A pattern "
            f"chooses: {str(folder / '**' / '*.tif')!r} takes them, and one without ** does not."
        )
    if tables := [file.name for file in visible if file.suffix.lower() == ".xyz"]:
        warn(f"{listing(tables)} in {folder} may be points, and so are read only if named.")


def _warn_of_archives(paths: Iterable[str]) -> None:
    if packed := [PurePosixPath(path).name for path in paths if is_archive(path)]:
        warn(f"{listing(packed)} are remote or within an archive, and are not read. Unpack them.")


def _remote_paths(url: str) -> tuple[list[str], bool]:
    is_search = "*" in url or url.endswith("/")
    if "://" not in url or url.startswith("/vsi") or not is_search or is_zarr(url):
        return [url], False
    import fsspec

    files, pattern = fsspec.url_to_fs(url + "*" if url.endswith("/") else url)
    paths = sorted(files.unstrip_protocol(path) for path in files.glob(pattern))
    _warn_of_archives(paths)
    return paths, True


def _is_ascii_grid(path: str) -> bool:
    """ArcGIS saves these as .txt. GDAL is not asked, as it takes some tables for rasters."""
    return first_bytes(path).lstrip().lower().startswith((b"ncols", b"nrows"))
