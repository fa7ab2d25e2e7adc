"""Read a table of points from a file: delimited text, a spreadsheet, Parquet or a vector file."""

import io
import re
import unicodedata
from pathlib import PurePosixPath
from typing import Any

import fsspec
import pandas as pd
import pyarrow.parquet
from fsspec.compression import compr
from fsspec.utils import infer_compression

from patchimp._core.errors import PatchimpError, listing, require, warn
from patchimp._folders.location import Location
from patchimp._points.column_types import Table
from patchimp._points.records import SAMPLE_ROWS, sheet_table, text_table

_SPREADSHEETS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_PARQUET = {".parquet", ".pq", ".geoparquet"}
_VECTORS = {".gpkg", ".shp", ".geojson", ".json", ".fgb", ".kml", ".gml", ".gdb", ".sqlite"}
_TABLES = _SPREADSHEETS | _PARQUET | _VECTORS | {".csv", ".tsv", ".tab", ".txt", ".dat"}
_PACKAGING = re.compile(r"(.*/)?(\._|read_?me|licen[cs]e|citation)[^/]*", re.IGNORECASE)
# It may describe another table, but in ecology it is often the table of samples itself.
_METADATA = re.compile(r"(.*/)?metadata[^/]*", re.IGNORECASE)


def read_table(path: str) -> Table:
    """The table, and for each column whose numbers can be read two ways, a message saying so."""
    location = Location(path)
    name = PurePosixPath(path.partition("?")[0] if "://" in path else path)
    name = name.with_suffix(".tar.gz") if name.suffix == ".tgz" else name
    if location.is_local and not location.exists():
        raise PatchimpError(f"There is no file of points at {location}.")
    try:
        if name.suffix.lower() in _VECTORS:
            return _read_vector(location.url, path)
        return _read_content(location.read(), name, location.url)
    except PatchimpError:
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise PatchimpError(
            f"{path} could not be read as a table of points ({error}). Check that it is whole and "
            "that its name ends as its format's do, or save it as CSV."
        ) from error


def _read_content(content: bytes, name: PurePosixPath, path: str) -> Table:
    suffix = name.suffix.lower()
    if suffix in (".zip", ".tar"):
        return _read_archive(content, suffix[1:], path)
    if compression := infer_compression(name.name):
        unpacked = compr[compression](io.BytesIO(content), mode="rb").read()
        return _read_content(unpacked, name.with_suffix(""), path)
    if suffix in _VECTORS:
        return _read_vector(content, path)
    if suffix in _PARQUET:
        return _read_parquet(content)
    return _read_workbook(content, path) if suffix in _SPREADSHEETS else text_table(content, path)


def _read_archive(content: bytes, kind: str, path: str) -> Table:
    archive = fsspec.filesystem(kind, fo=io.BytesIO(content))
    # A geodatabase is a folder.
    files = {re.sub(r"(?<=\.gdb)/.*", "", name) for name in archive.find("")}
    suffixes = {name: PurePosixPath(name).suffix.lower() for name in sorted(files)}
    tables = [n for n in suffixes if suffixes[n] in _TABLES and not _PACKAGING.fullmatch(n)]
    vectors = [name for name in tables if suffixes[name] in _VECTORS - {".json"}]
    remedy = "Unpack it, and pass the file that you mean."
    plain = [name for name in tables if not _METADATA.fullmatch(name)]
    name = _the_one(vectors or plain or tables, tables or list(suffixes), "file", path, remedy)
    if vectors and kind == "zip":  # GDAL needs a shapefile's companions too.
        return _read_vector(f"{path}!{name}", path)
    return _read_content(archive.cat_file(name), PurePosixPath(name), path)


def _the_one(likely: list[str], names: list[str], kind: str, path: str, remedy: str) -> str:
    """The only likely table among a file's parts. The user hears of all the others."""
    if len(likely) != 1:
        found = f"several {kind}s that" if likely else f"no {kind} that"
        raise PatchimpError(
            f"{path} has {found} could hold the points: {listing(likely or names)}. {remedy}"
        )
    if others := [name for name in names if name != likely[0]]:
        warn(f"Of {path}, the {kind} {likely[0]!r} is read, and not {listing(others)}. {remedy}")
    return likely[0]


def _read_vector(source: str | bytes, path: str) -> Table:
    require("geopandas", "vector", f"Reading {path}")
    pyogrio = require("pyogrio", "vector", f"Reading {path}")
    layers = dict(pyogrio.list_layers(source))
    names = [name for name in layers if name != "layer_styles"]  # QGIS's own
    of_points = [name for name in names if "Point" in str(layers[name])]
    remedy = "To choose, pass geopandas.read_file(path, layer=...)."
    layer = _the_one(of_points or names, names, "layer", path, remedy)
    return pyogrio.read_dataframe(source, layer=list(layers).index(layer)), {}


def _read_parquet(content: bytes) -> Table:
    has_geometry = b"geo" in (pyarrow.parquet.read_schema(io.BytesIO(content)).metadata or {})
    library = require("geopandas", "vector", "Reading GeoParquet") if has_geometry else pd
    table = library.read_parquet(io.BytesIO(content))
    # A named index is a column of the file, such as the samples' identifiers.
    names = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(names) if names else table, {}


def _read_workbook(content: bytes, path: str) -> Table:
    """The first sheet that holds a table. Hidden ones come last."""
    calamine = require("python_calamine", "excel", "Reading a spreadsheet")
    book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    shown = calamine.SheetVisibleEnum.Visible
    ordered = [own.name for own in sorted(book.sheets_metadata, key=lambda s: s.visible != shown)]
    sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in ordered}
    names = [name for name in sheets if _is_table(sheets[name].to_python(nrows=SAMPLE_ROWS))]
    remedy = "To choose, pass pandas.read_excel(path, sheet_name=...)."
    sheet = sheets[_the_one(names[:1] or ordered, names or ordered, "sheet", path, remedy)]
    rows = enumerate(sheet.to_python(skip_empty_area=False), 1)
    return sheet_table([(line, [_cell_text(cell) for cell in row]) for line, row in rows], path)


def _is_table(sheet: list[list[Any]]) -> bool:
    return sum(len(row) - row.count("") > 1 for row in sheet) > 1


def _cell_text(cell: Any) -> str:
    if not isinstance(cell, float):
        return unicodedata.normalize("NFC", str(cell).strip())
    # A fourth decimal keeps a true number such as 1.234 from being doubted as a thousand.
    return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell).removesuffix(".0"))
