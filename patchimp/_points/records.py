"""Split delimited text or a sheet into its column names and its records."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import chardet
import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.csv

from patchimp._core.errors import PatchimpError
from patchimp._points.column_types import FileTable, typed_table
from patchimp._points.header import SAMPLE_ROWS, TextRow, find_header

# A short table has too few letters to tell one legacy code page from another.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# A quotation mark that opens a tab-separated cell, and is not closed within it.
_UNCLOSED_QUOTE = re.compile(r'"(?<=[\t\n]")([^"\t\n]|"")*+[\t\n]')
# Finding the delimiter is slow for each line. It is shown the first few, which may be titles, and
# some from further down.
_FIRST_LINES = 5
_LATER_LINES = 20


class _Records(NamedTuple):
    """The rows under the header, still as text."""

    cells_by_column: list[pa.ChunkedArray]
    line_numbers: np.ndarray  # of each record


def sheet_table(rows: list[TextRow], path: str) -> FileTable:
    """Read the table among the rows of a sheet. ``path`` names its file in messages."""
    header = find_header(rows, path)
    records = _checked_records(rows, header, path)
    return typed_table(
        header.cells, records.cells_by_column, records.line_numbers, path, delimiter=None
    )


def text_table(content: bytes, path: str) -> FileTable:
    """Read the table in the bytes of delimited text. ``path`` names its file in messages."""
    text = _decoded(content, path)
    delimiter = _find_delimiter(text)
    quote = None if delimiter == "\t" and _quotes_are_plain_text(text) else '"'
    header = find_header(_split_rows(text, delimiter, quote, path), path)
    records = _records_by_arrow(text, delimiter, quote, header)
    if records is None:
        records = _checked_records(_split_rows(text, delimiter, quote, path), header, path)
    return typed_table(header.cells, records.cells_by_column, records.line_numbers, path, delimiter)


def _decoded(content: bytes, path: str) -> str:
    """Return a file's text, with plain line ends and each accented letter as one character."""
    detected = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    text = io.TextIOWrapper(io.BytesIO(content), detected["encoding"]).read()
    if "\0" in text:
        raise PatchimpError(f"{path} is not text, or is damaged. Save it as CSV in UTF-8.")
    return unicodedata.normalize("NFC", text)


def _lines(text: str) -> Iterator[str]:
    """Yield the lines with their ends, without splitting the whole text first."""
    return (match.group() for match in re.finditer(r".*\n|.+", text))


def _find_delimiter(text: str) -> str:
    """Return what parts the fields: a space only if nothing else does, and by default a comma."""
    filled_lines = (line for line in _lines(text) if line.strip())
    top_lines = list(islice(filled_lines, SAMPLE_ROWS))
    first_lines, other_lines = top_lines[:_FIRST_LINES], top_lines[_FIRST_LINES:]
    sample = "".join(first_lines + other_lines[-_LATER_LINES:])
    for candidates in ([",", ";", "\t", "|"], [" "]):
        dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
        if dialect and dialect.delimiter:
            return str(dialect.delimiter)
    return ","


def _quotes_are_plain_text(text: str) -> bool:
    """Tell whether a tab file's quotation marks are inches and dittos, as in GBIF's downloads.

    They are if one is left open, the first line has none, and all lines have as many tabs.
    """
    if not _UNCLOSED_QUOTE.search(text) or '"' in next(_lines(text)):
        return False
    tab_counts = {line.count("\t") for line in text.split("\n") if line}
    return len(tab_counts) == 1


def _split_rows(text: str, delimiter: str, quote: str | None, path: str) -> Iterator[TextRow]:
    """Yield each row with its cells trimmed, and refuse a quotation mark that is never closed."""
    trimmed_lines = (line.strip(" \n") + "\n" for line in _lines(text))
    reader = csv.reader(trimmed_lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    last_good_line = 0
    with suppress(csv.Error):  # A cell that never ends outgrows the reader's limit.
        for cells in reader:
            takes_several_lines = reader.line_num > last_good_line + 1
            if takes_several_lines and _has_swallowed_a_row(cells, delimiter):
                break
            last_good_line = reader.line_num
            yield TextRow(last_good_line, list(map(str.strip, cells)))
    if last_good_line < reader.line_num:
        raise PatchimpError(
            f"A quotation mark on line {last_good_line + 1} of {path} is never closed, and "
            "swallows the rows after it. Close it or remove it."
        )


def _has_swallowed_a_row(cells: Sequence[str], delimiter: str) -> bool:
    """Tell whether a row that takes several lines is really several rows, joined by a stray quote.

    A note may run over lines, but not so that two of them have a whole row's delimiters.
    """
    first_line, *later_lines = delimiter.join(cells).split("\n")
    delimiters_per_row = max(len(cells) - 1, 1)
    if first_line.count(delimiter) < delimiters_per_row:
        return False
    return any(line.count(delimiter) >= delimiters_per_row for line in later_lines)


def _records_by_arrow(
    text: str, delimiter: str, quote: str | None, header: TextRow
) -> _Records | None:
    """Read the records quickly with Arrow, or return None unless each line is one whole record."""
    # Arrow does not see a quotation mark that opens a cell after padding.
    quote_after_padding = f' "(?<=[{delimiter} \n] ")'
    if '"' in text and re.search(quote_after_padding, text):
        return None
    column_keys = [str(position) for position in range(len(header.cells))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(
                skip_rows=header.line, column_names=column_keys, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=quote or False, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_keys, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    line_count = text.count("\n")
    if not text.endswith("\n"):
        line_count += 1
    if header.line + len(table) != line_count:
        return None
    return _Records(table.columns, np.arange(header.line + 1, line_count + 1))


def _checked_records(rows: Iterable[TextRow], header: TextRow, path: str) -> _Records:
    """Return the rows under the header, which may differ from it only by empty cells at the end."""
    column_count = len(header.cells)
    named_width = header.width()
    records, line_numbers = [], []
    for line, cells in rows:
        if line <= header.line or not any(cells):
            continue
        if len(cells) < named_width or any(cells[column_count:]):
            raise PatchimpError(
                f"Line {line} of {path} has {len(cells)} fields, but the column names on line "
                f"{header.line} have {named_width}. Remove any notes among the rows, and put "
                "quotes about values that hold the separator."
            )
        if len(cells) == column_count:
            records.append(tuple(cells))
        else:
            padding = [""] * (column_count - len(cells))
            records.append((*cells[:column_count], *padding))
        line_numbers.append(line)
    cells_by_column = [pa.chunked_array([column]) for column in zip(*records, strict=True)]
    return _Records(cells_by_column, np.array(line_numbers))
