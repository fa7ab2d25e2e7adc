"""Find the column names and the records in delimited text or a sheet."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import chardet
import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.csv

from patchimp._core.errors import PatchimpError
from patchimp._points.column_types import MISSING, Table, is_number, typed_table

SAMPLE_ROWS = 100
# A short table has too few letters to tell one legacy code page from another.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_UNCLOSED = re.compile(r'"(?<=[\t\n]")([^"\t\n]|"")*+[\t\n]')  # within one tab-separated cell

Row = tuple[int, Sequence[str]]  # A line's number, and its cells.
Records = tuple[list[pa.ChunkedArray], np.ndarray]  # Each column's text, and each record's line.


def sheet_table(rows: list[Row], path: str) -> Table:
    header = _header(rows, path)
    return typed_table(header[1], *_checked_records(rows, header, path), path, delimiter=None)


def text_table(content: bytes, path: str) -> Table:
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    text = io.TextIOWrapper(io.BytesIO(content), found["encoding"]).read()
    if "\0" in text:
        raise PatchimpError(f"{path} is not text, or is damaged. Save it as CSV in UTF-8.")
    text = unicodedata.normalize("NFC", text)
    delimiter = _delimiter(text)
    quote = None if delimiter == "\t" and _quotes_nothing(text) else '"'
    header = _header(_rows(text, delimiter, quote, path), path)
    records = _regular_records(text, delimiter, quote, header)
    records = records or _checked_records(_rows(text, delimiter, quote, path), header, path)
    return typed_table(header[1], *records, path, delimiter)


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _delimiter(text: str) -> str:
    top = list(islice(filter(str.strip, _lines(text)), SAMPLE_ROWS))
    sample = "".join(top[:5] + top[5:][-20:])  # Each line is slow, and the first may be titles.
    for delimiters in (",;\t|", " "):
        dialect = clevercsv.Detector().detect(sample, delimiters=list(delimiters))
        if dialect and dialect.delimiter:
            return str(dialect.delimiter)
    return ","


def _quotes_nothing(text: str) -> bool:
    """Whether a tab file's quotation marks are inches and dittos, as in GBIF's downloads."""
    if not _UNCLOSED.search(text) or '"' in next(_lines(text)):
        return False
    return len({line.count("\t") for line in text.split("\n") if line}) == 1


def _rows(text: str, delimiter: str, quote: str | None, path: str) -> Iterator[Row]:
    lines = (line.strip(" \n") + "\n" for line in _lines(text))
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    done = 0
    with suppress(csv.Error):  # A cell that never ends outgrows the reader's limit.
        for cells in reader:
            if reader.line_num > done + 1 and _holds_row(cells, delimiter):
                break
            done = reader.line_num
            yield done, list(map(str.strip, cells))
    if done < reader.line_num:
        raise PatchimpError(
            f"A quotation mark on line {done + 1} of {path} is never closed, and swallows the rows "
            "after it. Close it or remove it."
        )


def _holds_row(cells: Sequence[str], delimiter: str) -> bool:
    """A note may span lines, but not so that two of them have a whole row's separators."""
    first, *others = (line.count(delimiter) for line in delimiter.join(cells).split("\n"))
    return min(first, max(others)) >= max(len(cells) - 1, 1)


def _regular_records(text: str, delimiter: str, quote: str | None, header: Row) -> Records | None:
    """Arrow's quick reading, where each line is one whole record and no padding hides a quote."""
    line, names = header
    if '"' in text and re.search(f' "(?<=[{delimiter} \n] ")', text):
        return None
    keys = list(map(str, range(len(names))))
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(skip_rows=line, column_names=keys, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=quote or False, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
        if line + len(table) == text.count("\n") + (not text.endswith("\n")):
            return table.columns, line + 1 + np.arange(len(table))
    return None


def _checked_records(rows: Iterable[Row], header: Row, path: str) -> Records:
    """The rows under the header, which may differ from it only by empty cells at their ends."""
    header_line, names = header
    width, records, lines = _last_filled(names), [], []
    for line, cells in rows:
        if line <= header_line or not any(cells):
            continue
        if len(cells) < width or any(cells[len(names) :]):
            raise PatchimpError(
                f"Line {line} of {path} has {len(cells)} fields, but the column names on line "
                f"{header_line} have {width}. Remove any notes among the rows, and put quotes "
                "about values that hold the separator."
            )
        records.append((*cells[: len(names)], *[""] * (len(names) - len(cells))))
        lines.append(line)
    return [pa.chunked_array([cells]) for cells in zip(*records, strict=True)], np.array(lines)


def _header(rows: Iterable[Row], path: str) -> Row:
    """The first row that names most columns. Titles above it fill fewer cells than the data."""
    top = list(islice((row for row in rows if any(row[1])), SAMPLE_ROWS))
    if len(top) < 2:
        raise PatchimpError(f"{path} has no rows of data under a row of column names.")
    sample = [cells for _, cells in top]
    filled = [sum(map(bool, cells)) for cells in sample]
    numbers = [{at for at, cell in enumerate(cells) if is_number(cell)} for cells in sample]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    data_start = next((position for position, own in enumerate(numbers) if len(own) > 1), 0)
    for position, cells in enumerate(sample[:-1]):
        is_sparse = filled[position] < min(usual, max(2, usual * 2 / 3))
        is_short = len(cells) < _last_filled(sample[-1]) - 1
        has_fuller_names_below = any(
            sum(cell not in MISSING for cell in sample[below]) > filled[position]
            and not numbers[below]
            for below in range(position + 1, data_start)
        )
        if is_sparse or is_short or has_fuller_names_below:
            continue
        if not _names_columns(cells, sample[position + 1 :], *numbers[position:]):
            break
        line, first = top[position + 1]
        if not numbers[position + 1] and _gives_units(
            first, sample[position + 2 :], numbers[position + 2 :]
        ):
            raise PatchimpError(
                f"Line {line} of {path} has text, such as units, where the rows below have "
                "numbers. Remove it, or leave those cells empty."
            )
        return top[position]
    raise PatchimpError(
        f"{path} has no row of column names above its data, or its rows differ in length. Add "
        "such a row, and check the separators."
    )


def _names_columns(
    cells: Sequence[str], below: list[Sequence[str]], numbers: set[int], *numbers_below: set[int]
) -> bool:
    """Whether a row differs from those below, by words above numbers, years or wavelengths."""
    if not numbers or _words_above(cells, numbers_below) - numbers:
        return True

    def has_only(label: str, row: Sequence[str]) -> bool:
        return all(at < len(row) and re.fullmatch(label, row[at]) for at in numbers)

    return len(numbers) > 1 and any(
        has_only(label, cells) and not any(has_only(label, row) for row in below)
        for label in (r"(19|20)\d\d", r"[1-9]\d{2,3}")
    )


def _gives_units(
    cells: Sequence[str], below: list[Sequence[str]], numbers_below: Sequence[set[int]]
) -> bool:
    """Whether a row has words above numbers. ``<0.5``, or an ``n.d.`` that recurs, is a result."""
    units = [
        at
        for at in _words_above(cells, numbers_below)
        if cells[at][:1] not in ("<", ">", "≤", "≥")
        and not any(cells[at] in row[at : at + 1] and row != cells for row in below)
    ]
    return len(units) > 1


def _words_above(cells: Sequence[str], numbers_below: Sequence[set[int]]) -> set[int]:
    return {
        at for at in set().union(*numbers_below) if cells[at : at + 1] and cells[at] not in MISSING
    }


def _last_filled(cells: Sequence[str]) -> int:
    return max(position for position, cell in enumerate(cells, 1) if cell)
