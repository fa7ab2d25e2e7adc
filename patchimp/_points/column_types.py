"""Decide what the text in each column of a file means: numbers, truth values or text.

Numbers are never guessed. Where ``1,234`` could be about one or about a thousand and nothing in
the file settles it, the column stays text and the doubt is reported. A "mark" here is a full stop
or a comma in a number.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from patchimp._core.errors import PatchimpError
from patchimp._points.targets import LINE

MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>"}
_MARKS = (".", ",")
_OTHER_MARK = {".": ",", ",": "."}
_THOUSANDS_SPACERS = "'\u2019 \xa0\u202f"  # apostrophes and spaces
_LARGEST_EXACT_WHOLE = 2**53  # in a float


def _number_pattern(decimal_mark: str) -> str:
    """Return a regular expression for a number with this decimal mark and any thousands parted."""
    separators = _OTHER_MARK[decimal_mark] + _THOUSANDS_SPACERS
    whole_part = rf"([1-9]\d{{0,2}}([{separators}]\d{{3}})+|\d+)"
    digits = rf"({whole_part}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    exponent = r"([eE][-+]?\d+)?"
    return rf"[-+−]?{digits}{exponent}|[-+]?[iI]nf"


_NUMBER_WITH_MARK = {mark: _number_pattern(mark) for mark in _MARKS}
_ANY_NUMBER = "|".join(_NUMBER_WITH_MARK.values())
# For each decimal mark, the replacements that make a number one that Arrow reads, in order.
_TO_PLAIN_NUMBER = {
    ".": dict.fromkeys("," + _THOUSANDS_SPACERS, "") | {"−": "-"},
    ",": dict.fromkeys("." + _THOUSANDS_SPACERS, "") | {"−": "-", ",": "."},
}
# Leading zeros, more digits than a float holds, or 12E3: no one measures those.
_IDENTIFIER = r"0\d+|\d{16,}|\d+E\d+"
_SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_MOST_SUMMARY_ROWS = 5

is_number = re.compile(_ANY_NUMBER).fullmatch


class FileTable(NamedTuple):
    """A table as it was read from a file."""

    table: pd.DataFrame
    doubts: dict[str, str]  # a message for each column whose numbers can be read in two ways


class _TextColumn:
    """The entries of a column that are not missing, and what they show of its decimal mark."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        """Keep the entries of a column's text cells that are not missing, and examine them.

        A mark is a full stop or a comma.
        """
        self.is_cell_known = ~np.asarray(pc.is_in(cells, pa.array(MISSING)))  # for each cell
        self.known_entries = cells.filter(self.is_cell_known).combine_chunks()
        # One long text is searched far faster than many short ones.
        as_one_list = pa.ListArray.from_arrays([0, len(self.known_entries)], self.known_entries)
        self._joined_entries = pc.binary_join(as_one_list, "\0")
        self.all_text: str = self._joined_entries[0].as_py()
        self.marks_seen = {mark for mark in _MARKS if mark in self.all_text}
        self.possible_decimal_marks = self._possible_decimal_marks()

    def _possible_decimal_marks(self) -> list[str]:
        """List the decimal marks with which every entry is a number. Text has none."""
        candidates = _MARKS if self.marks_seen else (".",)
        marks = [mark for mark in candidates if self.all_match(_NUMBER_WITH_MARK[mark])]
        # Codes such as 007 stay text, but 07 among decimals is a number that was padded.
        if marks and self.all_match(r"\w+") and self.any_matches(_IDENTIFIER):
            return []
        return marks

    def all_match(self, pattern: str) -> bool:
        """Tell whether the regular expression matches the whole of every entry."""
        every_entry = rf"^(({pattern})(\x00|$))*$"
        return pc.match_substring_regex(self._joined_entries, every_entry)[0].as_py()

    def any_matches(self, pattern: str) -> bool:
        """Tell whether the regular expression matches the whole of some entry."""
        return len(self.matching(pattern)) > 0

    def matching(self, pattern: str) -> pa.Array:
        """Return the entries that the regular expression matches in whole."""
        return self.known_entries.filter(self._is_match(pattern))

    def not_matching(self, pattern: str) -> pa.Array:
        """Return the entries that the regular expression does not match in whole."""
        return self.known_entries.filter(pc.invert(self._is_match(pattern)))

    def _is_match(self, pattern: str) -> pa.BooleanArray:
        """Tell for each entry whether the regular expression matches the whole of it."""
        return pc.match_substring_regex(self.known_entries, f"^({pattern})$")


class _MarkVerdict(NamedTuple):
    """A column's decimal mark, or else an entry that leaves it in doubt. Text has neither."""

    decimal_mark: str | None = None
    doubtful_entry: pa.StringScalar | None = None


def typed_table(
    names: Sequence[str],
    cells_by_column: list[pa.ChunkedArray],
    line_numbers: np.ndarray,
    path: str,
    delimiter: str | None,
) -> FileTable:
    """Give each column of a file's records its dtype, and index the records by their lines.

    Blank rows, blank columns with no name and repeated headers are left out. ``delimiter`` is the
    one between the file's fields, and None for a sheet.
    """
    trimmed_columns = [pc.utf8_trim_whitespace(cells) for cells in cells_by_column]
    is_filled = np.array([pc.not_equal(cells, "") for cells in trimmed_columns])  # (column, row)
    equals_column_name = np.array(
        [pc.equal(cells, name) for name, cells in zip(names, trimmed_columns, strict=True)]
    )
    is_record = is_filled.any(axis=0) & ~equals_column_name.all(axis=0)  # (row,)
    if not is_record.any():
        raise no_rows_error(path)
    record_lines = line_numbers[is_record]
    kept_names, columns = [], []
    for position, name in enumerate(names):
        if name or is_filled[position].any():
            kept_names.append(name or f"column_{position + 1}")
            columns.append(_text_column(trimmed_columns[position].filter(is_record)))

    proven_marks = _proven_marks(columns)
    typed_columns, doubt_by_column = [], {}
    for name, column in zip(kept_names, columns, strict=True):
        verdict = _judge_decimal_mark(column, proven_marks, delimiter)
        typed_columns.append(_typed_values(column, verdict.decimal_mark))
        if verdict.doubtful_entry is not None:
            entry_number = column.known_entries.index(verdict.doubtful_entry).as_py()
            line = record_lines[column.is_cell_known][entry_number]
            doubt_by_column[name] = _doubt_message(name, verdict.doubtful_entry.as_py(), line, path)
    # The columns are numbered at first, because their names may repeat.
    index = pd.Index(record_lines, name=LINE)
    table = pd.DataFrame(dict(enumerate(typed_columns)), index, copy=False)
    _refuse_summary_rows(table, path)
    table.columns = pd.Index(kept_names)
    return FileTable(table, doubt_by_column)


def no_rows_error(path: str) -> PatchimpError:
    return PatchimpError(f"{path} has no rows of data under a row of column names.")


def _doubt_message(column_name: str, entry: str, line: int, path: str) -> str:
    """Tell the user of an entry whose mark can be read in two ways, and what to do about it."""
    return (
        f"Column {column_name!r} holds {entry!r} on line {line} of {path}, and the file "
        "does not settle whether that mark is decimal or separates thousands. Save the "
        "file with one decimal mark and no thousands separators, or pass a DataFrame, as "
        "from pandas.read_csv(path, sep=..., decimal=..., thousands=...)."
    )


def _text_column(cells: pa.ChunkedArray) -> _TextColumn:
    """Examine a column, with full-width or Arabic digits made plain if that makes it numbers."""
    as_written = _TextColumn(cells)
    if as_written.all_text.isascii():
        return as_written
    other_digits = set(re.findall(r"[^\D0-9]", as_written.all_text))
    if not other_digits:
        return as_written
    for digit in other_digits:
        cells = pc.replace_substring(cells, digit, str(int(digit)))
    with_plain_digits = _TextColumn(cells)
    return with_plain_digits if with_plain_digits.possible_decimal_marks else as_written


def _proven_marks(columns: list[_TextColumn]) -> set[str]:
    """Return the marks that some column shows to be decimal, as the only one that fits it."""
    return {
        column.possible_decimal_marks[0]
        for column in columns
        if column.marks_seen and len(column.possible_decimal_marks) == 1
    }


def _judge_decimal_mark(
    column: _TextColumn, proven_marks: set[str], delimiter: str | None
) -> _MarkVerdict:
    """Decide a column's decimal mark, given those that the file's columns prove to be decimal.

    A mark is a full stop or a comma. ``delimiter`` parts the file's fields; a sheet has None.
    """
    if not column.marks_seen:
        return _MarkVerdict(decimal_mark="." if column.possible_decimal_marks else None)
    if not column.possible_decimal_marks:
        return _judge_where_no_mark_fits(column)
    if len(column.possible_decimal_marks) == 1:
        return _judge_where_one_mark_fits(column, proven_marks, delimiter)
    return _judge_where_both_marks_fit(column, proven_marks, delimiter)


def _judge_where_no_mark_fits(column: _TextColumn) -> _MarkVerdict:
    """Judge a column that neither decimal mark, full stop or comma, makes wholly numbers.

    It is text, unless each entry is a number with one mark or the other. Then it is in doubt.
    """
    if not column.all_match(_ANY_NUMBER):
        return _MarkVerdict()
    misfits_by_mark = [column.not_matching(pattern) for pattern in _NUMBER_WITH_MARK.values()]
    fewest_misfits = min(misfits_by_mark, key=len)
    return _MarkVerdict(doubtful_entry=fewest_misfits[0])


def _judge_where_one_mark_fits(
    column: _TextColumn, proven_marks: set[str], delimiter: str | None
) -> _MarkVerdict:
    """Take the only decimal mark that fits a column, unless an entry may be a slip or a list.

    ``proven_marks`` are those that the file's columns show to be decimal.
    """
    [mark] = column.possible_decimal_marks
    other_mark = _OTHER_MARK[mark]
    # Beside 12.5, 1,234 may be a slip; only such as 1,234.5 shows that thousands are marked.
    with_thousands_and_another_mark = f".*[{other_mark}].*[.,].*"
    if other_mark in column.marks_seen and not column.any_matches(with_thousands_and_another_mark):
        return _MarkVerdict(doubtful_entry=column.matching(f".*[{other_mark}].*")[0])
    # Where commas part the fields and other columns have decimal points, "1,2" may be a list.
    if mark == delimiter and "." in proven_marks:
        return _doubting_first_mark(column)
    return _MarkVerdict(mark)


def _judge_where_both_marks_fit(
    column: _TextColumn, proven_marks: set[str], delimiter: str | None
) -> _MarkVerdict:
    """Judge a column in which every mark has just three digits after it, as in 1,250.

    The mark is decimal if the rest of the file says so. ``proven_marks`` are those that other
    columns show to be decimal.
    """
    mark = min(column.marks_seen)
    if proven_marks:
        marks_of_file = proven_marks
    elif delimiter == ";":  # such files come from where either mark is usual
        marks_of_file = set()
    else:
        marks_of_file = {"."}
    # Commas prove less: "1,2" may be a list, and 1,250 beside 980 is more likely a thousand.
    if delimiter == "," or (mark == "," and column.any_matches(r"[-+−]?\d{3}")):
        marks_of_file = marks_of_file - {","}
    if column.marks_seen == {mark} and marks_of_file == {mark}:
        return _MarkVerdict(mark)
    return _doubting_first_mark(column)


def _doubting_first_mark(column: _TextColumn) -> _MarkVerdict:
    """Put a column's decimal mark in doubt, citing its first entry with a full stop or comma."""
    return _MarkVerdict(doubtful_entry=column.matching(".*[.,].*")[0])


def _typed_values(
    column: _TextColumn, decimal_mark: str | None
) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """Return a value for every cell: numbers if there is a decimal mark, else booleans or text."""
    if decimal_mark is not None:
        return _as_numbers(column, decimal_mark)
    cells = np.full(len(column.is_cell_known), np.nan, object)
    if not column.all_match("(?i:true|false)"):
        cells[column.is_cell_known] = column.known_entries.to_pandas()
        return cells
    cells[column.is_cell_known] = column.known_entries.cast(pa.bool_())
    return cells.astype(bool) if column.is_cell_known.all() else pd.array(cells, dtype="boolean")


def _as_numbers(column: _TextColumn, decimal_mark: str) -> np.ndarray:
    """Return a number for every cell: integers if all are written so, else floats with NaN."""
    entries = column.known_entries
    for character, replacement in _TO_PLAIN_NUMBER[decimal_mark].items():
        if character in column.all_text:
            entries = pc.replace_substring(entries, character, replacement)
    numbers = np.full(len(column.is_cell_known), np.nan)
    numbers[column.is_cell_known] = entries.cast(pa.float64())
    is_written_whole = not any(character in column.all_text for character in decimal_mark + "eE")
    if (
        is_written_whole
        and column.is_cell_known.all()
        and abs(numbers).max() < _LARGEST_EXACT_WHOLE
    ):
        return numbers.astype(np.int64)
    return numbers


def _refuse_summary_rows(table: pd.DataFrame, path: str) -> None:
    """Refuse a closing row called "Total" or "Average", unless it is like any other row.

    The table is indexed by the lines of its file.
    """
    for line, row in table.tail(_MOST_SUMMARY_ROWS).iterrows():
        label_column = row.first_valid_index()
        if label_column is None:
            continue
        label = row[label_column]
        if not _SUMMARY_LABEL.fullmatch(str(label)):
            continue
        is_class_name = (table[label_column] == label).sum() > 1
        if is_class_name:
            continue
        if row.isna().any() or _sums_up(row, table[table.index < line]):
            raise PatchimpError(
                f"Line {line} of {path} is a {label!r} row, not a point. Remove it."
            )


def _sums_up(row: pd.Series, rows_above: pd.DataFrame) -> bool:
    """Tell whether any number in the row is about the mean or the sum of its column above."""
    numbers_above = rows_above.select_dtypes("number")
    numbers = row[numbers_above.columns]
    tolerance = numbers_above.std() / 20  # for rounding
    is_mean = abs(numbers - numbers_above.mean()) <= tolerance
    is_sum = abs(numbers - numbers_above.sum()) <= tolerance
    return bool((is_mean | is_sum).any())
