"""Read a table of points from a file: delimited text, a spreadsheet, Parquet or a vector file."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from patchimp._core.errors import PatchimpError, listing, require, warn
from patchimp._core.location import Location
from patchimp._points.column_types import NUMBER_LIKE, typed_table
from patchimp._points.targets import LINE

_SPREADSHEETS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_VECTORS = {".gpkg", ".shp", ".geojson", ".json", ".fgb", ".kml", ".gml", ".gdb", ".zip", ".sqlite"}
# A short table has too few letters to tell one legacy code page from another.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_ROWS = 100
_TOTALS = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)

Row = tuple[int, Sequence[str]]  # A line's number, and its cells.


def read_table(path: str) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table, and for each column whose numbers can be read two ways, a message saying so."""
    location = Location(path)
    suffix = PurePosixPath(path.partition("?")[0] if "://" in path else path).suffix.lower()
    if location.is_local and not location.exists():
        raise PatchimpError(f"There is no file of points at {location}.")
    try:
        if suffix in _VECTORS:
            return _read_vector(location.url), {}
        content = location.read()
        if suffix in (".parquet", ".pq", ".geoparquet"):
            return _read_parquet(content), {}
        if suffix in _SPREADSHEETS:
            return typed_table(_below_header(_sheet_rows(content), path), path, delimiter=None)
        rows, delimiter = _text_rows(_decoded(content, path), path)
        return typed_table(_below_header(rows, path), path, delimiter)
    except PatchimpError:
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise PatchimpError(f"{path} could not be read as a table of points: {error}") from error


def _read_vector(path: str) -> pd.DataFrame:
    require("geopandas", "vector", f"Reading {path}")
    pyogrio = require("pyogrio", "vector", f"Reading {path}")
    layers = pyogrio.list_layers(path)
    names = [name for name, kind in layers if "Point" in str(kind)] or list(layers[:, 0])
    if len(names) > 1:
        raise PatchimpError(
            f"{path} has several layers: {listing(names)}. Pass the one you mean, as in "
            f"geopandas.read_file(path, layer={names[0]!r})."
        )
    return pyogrio.read_dataframe(path, layer=names[0])


def _read_parquet(content: bytes) -> pd.DataFrame:
    parquet = require("pyarrow.parquet", "parquet", "Reading Parquet")
    has_geometry = b"geo" in (parquet.read_schema(io.BytesIO(content)).metadata or {})
    library = require("geopandas", "vector", "Reading GeoParquet") if has_geometry else pd
    table = library.read_parquet(io.BytesIO(content))
    # A named index is a column of the file, such as the samples' identifiers.
    names = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(names) if names else table


def _sheet_rows(content: bytes) -> list[Row]:
    """The cells of the first sheet that holds a table, as text."""
    calamine = require("python_calamine", "excel", "Reading a spreadsheet")
    book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    opened = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
    sheets = (sheet.to_python(skip_empty_area=False) for sheet in opened)
    cells: list[list[Any]] = next((sheet for sheet in sheets if _is_table(sheet)), [])
    return [(line, [_cell_text(cell) for cell in row]) for line, row in enumerate(cells, 1)]


def _is_table(sheet: list[list[Any]]) -> bool:
    return sum(len(row) - row.count("") > 1 for row in sheet[:_SAMPLE_ROWS]) > 1


def _cell_text(cell: Any) -> str:
    if not isinstance(cell, float):
        return unicodedata.normalize("NFC", str(cell).strip())
    # A fourth decimal keeps a true number such as 1.234 from being doubted as a thousand.
    return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell).removesuffix(".0"))


def _decoded(content: bytes, path: str) -> str:
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False
    )
    # Valid UTF-8 is no accident, however much better the same bytes read in Windows-1252.
    valid = (match for match in matches if match.encoding == "utf_8" and b"\0" not in content)
    match = next(valid, matches.best())
    text = unicodedata.normalize("NFC", str(match or "").lstrip("\ufeff"))
    if content and (match is None or "\0" in text):
        raise PatchimpError(
            f"{path} is not text in a known encoding, or is compressed. Save it as CSV in UTF-8."
        )
    if match and match.encoding == "cp1252" and (word := re.search(r"\w*[^\0-\x7f]\w*", text)):
        warn(
            f"{path} is not Unicode, and was read as Windows-1252 (Western European). If "
            f"{word[0]!r} is misspelt, save the file as UTF-8."
        )
    return text


def _text_rows(text: str, path: str) -> tuple[list[Row], str]:
    lines = io.StringIO(text, newline=None).readlines()
    delimiter = _delimiter(lines)
    if delimiter == " ":
        lines = [line.strip() + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=False)
    rows: list[Row] = [(reader.line_num, list(map(str.strip, cells))) for cells in reader]
    for (before, _), (line, cells) in itertools.pairwise([(0, []), *rows]):
        # A note may span lines, but one with a whole row's separators has swallowed that row.
        if line - before > 1 and _holds_row(cells, lines[before].count(delimiter), delimiter):
            raise PatchimpError(
                f"A quotation mark on line {before + 1} of {path} is never closed, and swallows "
                "the rows after it. Close it or remove it."
            )
    return rows, delimiter


def _holds_row(cells: Sequence[str], separators: int, delimiter: str) -> bool:
    return any("\n" in cell and cell.count(delimiter) >= max(separators, 2) for cell in cells)


def _delimiter(lines: list[str]) -> str:
    import clevercsv

    sample = "".join(itertools.islice(filter(str.strip, lines), _SAMPLE_ROWS))
    for delimiters in (",;\t|", " "):
        dialect = clevercsv.Detector().detect(sample, delimiters=list(delimiters))
        if dialect and dialect.delimiter:
            return str(dialect.delimiter)
    return ","


def _below_header(rows: Iterable[Row], path: str) -> pd.DataFrame:
    """The cells under the column names, without titles, blank rows or blank columns."""
    filled = [row for row in rows if any(row[1])]
    if len(filled) < 2:
        raise PatchimpError(f"{path} has no rows of data under a row of column names.")
    start = _header_position(filled, path)
    (header_line, names), body = filled[start], filled[start + 1 :]
    width = _last_filled(names)
    for line, cells in body:
        if len(cells) != len(names) and (len(cells) < width or any(cells[len(names) :])):
            raise PatchimpError(
                f"Line {line} of {path} has {len(cells)} fields, but the column names on line "
                f"{header_line} have {width}. Remove any notes among the rows, and put quotes "
                "about values that hold the separator."
            )
    _refuse_totals(body, path)
    # Joined files repeat their column names.
    body = [(line, cells) for line, cells in body if cells != names]
    index = pd.Index([line for line, _ in body], name=LINE)
    table = pd.DataFrame([cells[: len(names)] for _, cells in body], index, dtype=object).fillna("")
    kept = [position for position, name in enumerate(names) if name or table[position].any()]
    return table[kept].set_axis([names[at] or f"column_{at + 1}" for at in kept], axis=1)


def _refuse_totals(rows: list[Row], path: str) -> None:
    line, cells = rows[-1]
    position, label = next(found for found in enumerate(cells) if found[1])
    if _TOTALS.fullmatch(label) and sum(cells[position] == label for _, cells in rows) == 1:
        raise PatchimpError(f"Line {line} of {path} is a {label!r} row, not a point. Remove it.")


def _header_position(rows: list[Row], path: str) -> int:
    """The first row that names most columns. Titles above it fill fewer cells than the data."""
    sample = [cells for _, cells in rows[:_SAMPLE_ROWS]]
    filled = [sum(map(bool, cells)) for cells in sample]
    numbers = [sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in cells) for cells in sample]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    data_start = next((position for position, count in enumerate(numbers) if count > 1), 0)
    for position, cells in enumerate(sample[:-1]):
        is_sparse = filled[position] < min(usual, max(2, usual * 2 / 3))
        is_short = len(cells) < _last_filled(sample[-1]) - 1
        has_fuller_names_below = any(
            filled[below] > filled[position] and not numbers[below]
            for below in range(position + 1, data_start)
        )
        if is_sparse or is_short or has_fuller_names_below:
            continue
        if numbers[position] < max(1, *numbers[position + 1 :]):
            return position
        break
    raise PatchimpError(
        f"{path} has no row of column names above its data, or its rows differ in length. Add "
        "such a row, and check the separators."
    )


def _last_filled(cells: Sequence[str]) -> int:
    return max(position for position, cell in enumerate(cells, 1) if cell)
