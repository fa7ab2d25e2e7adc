"""Read a table of points from a file: delimited text, a spreadsheet, Parquet or a vector file.

Throughout, ``path`` is the user's file, which may be an archive around the one being read.
"""

import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath

import fsspec
import pandas as pd
import pyarrow.parquet
from fsspec.compression import compr
from fsspec.utils import infer_compression

from patchimp._core.errors import PatchimpError, listing, require, warn
from patchimp._core.names import VECTOR_SUFFIXES
from patchimp._folders.location import Location
from patchimp._points.column_types import FileTable
from patchimp._points.header import SAMPLE_ROWS, TextRow
from patchimp._points.records import sheet_table, text_table

_SPREADSHEETS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_PARQUET = {".parquet", ".pq", ".geoparquet"}
_TABLES = _SPREADSHEETS | _PARQUET | VECTOR_SUFFIXES | {".csv", ".tsv", ".tab", ".txt", ".dat"}
# Files that come with a table in an archive.
_PACKAGING = re.compile(r"(.*/)?(\._|read_?me|licen[cs]e|citation)[^/]*", re.IGNORECASE)
# It may describe another table, but in ecology it is often the table of samples itself.
_METADATA = re.compile(r"(.*/)?metadata[^/]*", re.IGNORECASE)


def read_table(path: str) -> FileTable:
    """Read the table in the file at a path or URL, in the format that its name ends in."""
    location = Location(path)
    without_query = path.partition("?")[0] if "://" in path else path
    name = PurePosixPath(without_query)
    if name.suffix == ".tgz":
        name = name.with_suffix(".tar.gz")
    if location.is_local and not location.exists():
        raise PatchimpError(f"There is no file of points at {location}.")
    try:
        if name.suffix.lower() in VECTOR_SUFFIXES:
            return _read_vector(location.url, path)
        return _read_content(location.read(), name, location.url)
    except PatchimpError:
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise PatchimpError(
            f"{path} could not be read as a table of points ({error}). Check that it is whole and "
            "that its name ends as its format's do, or save it as CSV."
        ) from error


def _read_content(content: bytes, name: PurePosixPath, path: str) -> FileTable:
    """Read the table in the bytes of a file called ``name``, which is or lies within ``path``."""
    suffix = name.suffix.lower()
    if suffix in (".zip", ".tar"):
        return _read_archive(content, suffix.removeprefix("."), path)
    if compression := infer_compression(name.name):
        open_compressed = compr[compression]
        unpacked = open_compressed(io.BytesIO(content), mode="rb").read()
        return _read_content(unpacked, name.with_suffix(""), path)
    if suffix in VECTOR_SUFFIXES:
        return _read_vector(content, path)
    if suffix in _PARQUET:
        return _read_parquet(content)
    if suffix in _SPREADSHEETS:
        return _read_workbook(content, path)
    return text_table(content, path)


def _read_archive(content: bytes, archive_format: str, path: str) -> FileTable:
    """Read the one table in a "zip" or "tar" archive. A vector file goes before any other.

    ``path`` is the user's file, which is or holds the archive.
    """
    archive = fsspec.filesystem(archive_format, fo=io.BytesIO(content))
    # A geodatabase is a folder, whose files count as one.
    names = sorted({re.sub(r"(?<=\.gdb)/.*", "", name) for name in archive.find("")})
    table_names = [
        name for name in names if _suffix(name) in _TABLES and not _PACKAGING.fullmatch(name)
    ]
    vector_file_names = [
        name for name in table_names if _suffix(name) in VECTOR_SUFFIXES - {".json"}
    ]
    not_metadata = [name for name in table_names if not _METADATA.fullmatch(name)]
    chosen = _choose_part(
        likely_names=vector_file_names or not_metadata or table_names,
        all_names=table_names or names,
        kind="file",
        path=path,
        remedy="Unpack it, and pass the file that you mean.",
    )
    if vector_file_names and archive_format == "zip":  # GDAL needs a shapefile's companions too.
        return _read_vector(f"{path}!{chosen}", path)
    return _read_content(archive.cat_file(chosen), PurePosixPath(chosen), path)


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _choose_part(
    likely_names: list[str], all_names: list[str], kind: str, path: str, remedy: str
) -> str:
    """Return the one part of a file that is likely to hold the points, and warn of the others.

    The parts are of one ``kind``: files, layers or sheets. None or several likely are an error.
    """
    if len(likely_names) != 1:
        how_many = f"several {kind}s" if likely_names else f"no {kind}"
        raise PatchimpError(
            f"{path} has {how_many} that could hold the points: "
            f"{listing(likely_names or all_names)}. {remedy}"
        )
    [chosen] = likely_names
    if left_out := [name for name in all_names if name != chosen]:
        warn(f"Of {path}, the {kind} {chosen!r} is read, and not {listing(left_out)}. {remedy}")
    return chosen


def _read_vector(url_or_content: str | bytes, path: str) -> FileTable:
    """Read the one layer of points in a vector file, or else its only layer.

    ``path`` names the user's file in messages.
    """
    require("geopandas", "vector", f"Reading {path}")
    pyogrio = require("pyogrio", "vector", f"Reading {path}")
    geometry_types = dict(pyogrio.list_layers(url_or_content))
    names = [name for name in geometry_types if name != "layer_styles"]  # which QGIS adds
    names_with_points = [name for name in names if "Point" in str(geometry_types[name])]
    remedy = "To choose, pass geopandas.read_file(path, layer=...)."
    chosen = _choose_part(
        likely_names=names_with_points or names,
        all_names=names,
        kind="layer",
        path=path,
        remedy=remedy,
    )
    layer_number = list(geometry_types).index(chosen)
    return FileTable(pyogrio.read_dataframe(url_or_content, layer=layer_number), doubts={})


def _read_parquet(content: bytes) -> FileTable:
    """Read the bytes of a Parquet or GeoParquet file. Being typed, no column is in doubt."""
    metadata = pyarrow.parquet.read_schema(io.BytesIO(content)).metadata or {}
    if b"geo" in metadata:
        geopandas = require("geopandas", "vector", "Reading GeoParquet")
        table = geopandas.read_parquet(io.BytesIO(content))
    else:
        table = pd.read_parquet(io.BytesIO(content))
    # A named index is a column of the file, such as the samples' identifiers.
    index_names = [name for name in table.index.names if name is not None and name not in table]
    if index_names:
        table = table.reset_index(index_names)
    return FileTable(table, doubts={})


def _read_workbook(content: bytes, path: str) -> FileTable:
    """Read the first sheet of a workbook that holds a table. Hidden sheets come last."""
    calamine = require("python_calamine", "excel", "Reading a spreadsheet")
    book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    visible = calamine.SheetVisibleEnum.Visible
    visible_first = sorted(book.sheets_metadata, key=lambda metadata: metadata.visible != visible)
    names = [metadata.name for metadata in visible_first]
    sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    names_with_tables = [
        name for name in names if _holds_table(sheets[name].to_python(nrows=SAMPLE_ROWS))
    ]
    remedy = "To choose, pass pandas.read_excel(path, sheet_name=...)."
    chosen = _choose_part(
        likely_names=names_with_tables[:1] or names,
        all_names=names_with_tables or names,
        kind="sheet",
        path=path,
        remedy=remedy,
    )
    rows = []
    for line, cells in enumerate(sheets[chosen].to_python(skip_empty_area=False), start=1):
        rows.append(TextRow(line, [_cell_text(cell) for cell in cells]))
    return sheet_table(rows, path)


def _holds_table(sheet_rows: Sequence[Sequence[object]]) -> bool:
    """Tell whether at least two of a sheet's rows fill at least two cells."""
    filled_counts = [len(cells) - cells.count("") for cells in sheet_rows]
    return sum(count >= 2 for count in filled_counts) >= 2


def _cell_text(cell: object) -> str:
    """Write a sheet's cell as text, so that sheets and text files are read by the same rules."""
    if not isinstance(cell, float):
        return unicodedata.normalize("NFC", str(cell).strip())
    number_text = repr(cell).removesuffix(".0")
    # A fourth decimal keeps a true number such as 1.234 from being doubted as a thousand.
    return re.sub(r"(\.\d{3})$", r"\g<1>0", number_text)
