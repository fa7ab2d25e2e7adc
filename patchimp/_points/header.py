"""Find the row of column names at the top of delimited text or a sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from patchimp._core.errors import PatchimpError
from patchimp._points.column_types import MISSING, is_number, no_rows_error

SAMPLE_ROWS = 100  # how many rows at the top of a file show its form
# Columns may be named by such numbers.
_YEAR = r"(19|20)\d\d"
_WAVELENGTH = r"[1-9]\d{2,3}"
_LIMIT_SIGNS = ("<", ">", "≤", "≥")


class TextRow(NamedTuple):
    """The cells of one row of a file, and the number of its line, counted from 1."""

    line: int
    cells: Sequence[str]

    def width(self) -> int:
        """Count the cells up to the last one that is filled."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell)


class _SampledRow(NamedTuple):
    """A row from the top of a file, with what tells titles, names and data apart."""

    row: TextRow
    filled_count: int  # how many of its cells are not empty
    number_columns: set[int]  # the positions of its cells that hold numbers

    @classmethod
    def of(cls, row: TextRow) -> "_SampledRow":
        """Count a row's filled cells, and note which of them hold numbers."""
        filled_count = sum(cell != "" for cell in row.cells)
        number_columns = {column for column, cell in enumerate(row.cells) if is_number(cell)}
        return cls(row, filled_count, number_columns)

    @property
    def cells(self) -> Sequence[str]:
        return self.row.cells


def find_header(rows: Iterable[TextRow], path: str) -> TextRow:
    """Return the first row that is no title, and refuse the file unless that names the columns."""
    filled_rows = (row for row in rows if any(row.cells))
    sample = [_SampledRow.of(row) for row in islice(filled_rows, SAMPLE_ROWS)]
    if len(sample) < 2:
        raise no_rows_error(path)
    position = _first_after_titles(sample)
    if position is None or not _names_columns(sample[position], sample[position + 1 :]):
        raise PatchimpError(
            f"{path} has no row of column names above its data, or its rows differ in length. Add "
            "such a row, and check the separators."
        )
    header, first_record, *later_records = sample[position:]
    if _gives_units(first_record, later_records):
        raise PatchimpError(
            f"Line {first_record.row.line} of {path} has text, such as units, where the rows below "
            "have numbers. Remove it, or leave those cells empty."
        )
    return header.row


def _first_after_titles(sample: list[_SampledRow]) -> int | None:
    """Return the position of the first row that is no title and has a row below it, if any.

    A title fills fewer cells than the data do, or than a row of words between it and the data.
    ``sample`` is the rows at the top of the file that are not blank.
    """
    # Of counts that are equally common, the lowest row's wins, as titles are at the top.
    rows_per_filled_count = Counter(row.filled_count for row in reversed(sample))
    [(usual_filled_count, _)] = rows_per_filled_count.most_common(1)
    fewest_filled_in_data = min(usual_filled_count, max(2, usual_filled_count * 2 / 3))
    data_width = sample[-1].row.width()
    positions_with_several_numbers = [
        position for position, row in enumerate(sample) if _has_several_numbers(row)
    ]
    data_start = positions_with_several_numbers[0] if positions_with_several_numbers else 0

    for position, row in enumerate(sample[:-1]):
        is_sparse = row.filled_count < fewest_filled_in_data
        is_short = len(row.cells) < data_width - 1
        has_fuller_names_below = any(
            _name_count(below) > row.filled_count for below in sample[position + 1 : data_start]
        )
        if not (is_sparse or is_short or has_fuller_names_below):
            return position
    return None


def _has_several_numbers(row: _SampledRow) -> bool:
    return len(row.number_columns) > 1


def _name_count(row: _SampledRow) -> int:
    """Count the cells that could name a column. A row that holds a number has none."""
    if row.number_columns:
        return 0
    return sum(cell not in MISSING for cell in row.cells)


def _names_columns(row: _SampledRow, rows_below: list[_SampledRow]) -> bool:
    """Tell whether a row is a header, and not already data like the rows below it.

    A header holds no numbers, or words above numbers, or years or wavelengths as no other row does.
    """
    if not row.number_columns:
        return True
    if _filled_above_numbers(row, rows_below) - row.number_columns:
        return True
    if not _has_several_numbers(row):
        return False
    for pattern in (_YEAR, _WAVELENGTH):
        recurs_below = any(_all_match(pattern, below, row.number_columns) for below in rows_below)
        if _all_match(pattern, row, row.number_columns) and not recurs_below:
            return True
    return False


def _all_match(pattern: str, row: _SampledRow, columns: set[int]) -> bool:
    """Tell whether the row has a cell in each of these columns that the pattern wholly matches."""
    return all(
        column < len(row.cells) and re.fullmatch(pattern, row.cells[column]) for column in columns
    )


def _gives_units(row: _SampledRow, rows_below: list[_SampledRow]) -> bool:
    """Tell whether a row has no numbers, but several words such as units above numbers.

    A limit such as ``<0.5`` is no unit but a measurement, and so is an ``n.d.`` that recurs.
    """
    if row.number_columns:
        return False
    rows_unlike_this = [below.cells for below in rows_below if below.cells != row.cells]
    unit_count = 0
    for column in _filled_above_numbers(row, rows_below):
        word = row.cells[column]
        recurs = any(column < len(cells) and cells[column] == word for cells in rows_unlike_this)
        if not word.startswith(_LIMIT_SIGNS) and not recurs:
            unit_count += 1
    return unit_count > 1


def _filled_above_numbers(row: _SampledRow, rows_below: list[_SampledRow]) -> set[int]:
    """Return the positions of the row's cells that are not missing and have a number below them."""
    columns_with_numbers = set()
    for below in rows_below:
        columns_with_numbers |= below.number_columns
    return {
        column
        for column, cell in enumerate(row.cells)
        if column in columns_with_numbers and cell not in MISSING
    }
