"""Decide what the text in each column of a file means: numbers, truth values or text.

Numbers are never guessed. Where ``1,234`` could be about one or about a thousand and nothing in
the file settles it, the column stays text and the doubt is reported.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from patchimp._core.errors import PatchimpError
from patchimp._points.targets import LINE

MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>"}
_SPACERS = "'\u2019 \xa0\u202f"
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"[-+−]?(([1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][-+]?\d+)?|[-+]?[iI]nf"
    for mark, other in _OTHER.items()
}
_PLAIN = {
    ".": dict.fromkeys("," + _SPACERS, "") | {"−": "-"},
    ",": dict.fromkeys("." + _SPACERS, "") | {"−": "-", ",": "."},
}
# Leading zeros, more digits than a float holds, or 12E3: no one measures those.
_IDENTIFIER = r"0\d+|\d{16,}|\d+E\d+"
_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)

Table = tuple[pd.DataFrame, dict[str, str]]  # With a message for each column that is in doubt.
is_number = re.compile("|".join(_NUMBER.values())).fullmatch


class Column:
    """The entries of a column that are not missing, and the decimal marks that fit them all."""

    def __init__(self, text: pa.ChunkedArray) -> None:
        self.is_known = ~np.asarray(pc.is_in(text, pa.array(MISSING)))
        self.entries = text.filter(self.is_known).combine_chunks()
        # One long text is searched far faster than many short ones.
        as_list = pa.ListArray.from_arrays([0, len(self.entries)], self.entries)
        self.joined = pc.binary_join(as_list, "\0")
        self.letters = self.joined[0].as_py()
        self.seen = {mark for mark in _OTHER if mark in self.letters}
        self.marks = [
            mark for mark in (_OTHER if self.seen else ".") if self.all_are(_NUMBER[mark])
        ]
        # Codes such as 007 stay text, but 07 among decimals is a number that was padded.
        if self.marks and self.all_are(r"\w+") and self.those(_IDENTIFIER):
            self.marks = []

    def those(self, pattern: str, match: bool = True) -> pa.Array:
        fits = pc.match_substring_regex(self.entries, f"^({pattern})$")
        return self.entries.filter(fits if match else pc.invert(fits))

    def all_are(self, pattern: str) -> bool:
        whole = rf"^(({pattern})(\x00|$))*$"
        return pc.match_substring_regex(self.joined, whole)[0].as_py()


def typed_table(
    names: Sequence[str],
    cells: list[pa.ChunkedArray],
    lines: np.ndarray,
    path: str,
    delimiter: str | None,
) -> Table:
    """The table with its dtypes, without blank rows, unnamed blank columns or repeated headers."""
    cells = [pc.utf8_trim_whitespace(text) for text in cells]
    is_filled = np.array([pc.not_equal(text, "") for text in cells])
    is_name = [pc.equal(text, name) for name, text in zip(names, cells, strict=True)]
    is_record = is_filled.any(axis=0) & ~np.all(is_name, axis=0)
    if not is_record.any():
        raise PatchimpError(f"{path} has no rows of data under a row of column names.")
    kept = [at for at, name in enumerate(names) if name or is_filled[at].any()]
    names, lines = [names[at] or f"column_{at + 1}" for at in kept], lines[is_record]
    columns = [_column(cells[at].filter(is_record)) for at in kept]

    proven = {column.marks[0] for column in columns if column.seen and len(column.marks) == 1}
    typed, doubts = {}, {}
    for position, (name, column) in enumerate(zip(names, columns, strict=True)):
        mark, unclear = _decimal_mark(column, proven, delimiter)
        typed[position] = _values(column, mark)
        if unclear is not None:
            line = lines[column.is_known][column.entries.index(unclear).as_py()]
            doubts[name] = (
                f"Column {name!r} holds {unclear.as_py()!r} on line {line} of {path}, and the file "
                "does not settle whether that mark is decimal or separates thousands. Save the "
                "file with one decimal mark and no thousands separators, or pass a DataFrame, as "
                "from pandas.read_csv(path, sep=..., decimal=..., thousands=...)."
            )
    table = pd.DataFrame(typed, pd.Index(lines, name=LINE), copy=False)
    _refuse_summaries(table, path)
    table.columns = pd.Index(names)
    return table, doubts


def _column(text: pa.ChunkedArray) -> Column:
    """Numbers in other digits, such as full-width or Arabic ones, are numbers too."""
    column = Column(text)
    digits = set() if column.letters.isascii() else set(re.findall(r"[^\D0-9]", column.letters))
    for digit in digits:
        text = pc.replace_substring(text, digit, str(int(digit)))
    return plain if digits and (plain := Column(text)).marks else column


def _decimal_mark(column: Column, proven: set[str], delimiter: str | None) -> tuple[Any, Any]:
    """The column's decimal mark, or else an entry that leaves it in doubt. Text has neither."""
    if not column.seen:
        return ("." if column.marks else None), None
    if not column.marks:  # Each entry may be a number, though not all with one mark.
        if not column.all_are("|".join(_NUMBER.values())):
            return None, None
        return None, min((column.those(own, match=False) for own in _NUMBER.values()), key=len)[0]
    if len(column.marks) == 1:
        [mark] = column.marks
        other = _OTHER[mark]
        # Beside 12.5, 1,234 may be a slip; only such as 1,234.5 shows that thousands are marked.
        if other in column.seen and not column.those(f".*[{other}].*[{other}{mark}].*"):
            return None, column.those(f".*[{other}].*")[0]
        is_clear = mark != delimiter or "." not in proven  # Else "1,2" may be a list.
    else:
        # Every mark has just three digits after it. It is decimal if the rest of the file says so.
        mark, settled = min(column.seen), proven or (set() if delimiter == ";" else {"."})
        # Commas prove less: "1,2" may be a list, and 1,250 beside 980 is more likely a thousand.
        if delimiter == "," or (mark == "," and column.those(r"[-+−]?\d{3}")):
            settled = settled - {","}
        is_clear = column.seen == settled == {mark}
    return (mark, None) if is_clear else (None, column.those(".*[.,].*")[0])


def _values(column: Column, mark: str | None) -> Any:
    entries, is_complete = column.entries, column.is_known.all()
    if mark is not None:
        for old, new in _PLAIN[mark].items():
            entries = pc.replace_substring(entries, old, new) if old in column.letters else entries
        numbers = np.full(len(column.is_known), np.nan)
        numbers[column.is_known] = entries.cast(pa.float64())
        is_whole = is_complete and not any(sign in column.letters for sign in mark + "eE")
        return numbers.astype(np.int64) if is_whole and abs(numbers).max() < 2**53 else numbers
    values = np.full(len(column.is_known), np.nan, object)
    if column.all_are("(?i:true|false)"):
        values[column.is_known] = entries.cast(pa.bool_())
        return values.astype(bool) if is_complete else pd.array(values, dtype="boolean")
    values[column.is_known] = entries.to_pandas()
    return values


def _refuse_summaries(table: pd.DataFrame, path: str) -> None:
    """A last row called "Total" or "Average" is no point, unless it is like any other row."""
    for line, row in table.tail(5).iterrows():
        at = row.first_valid_index()
        if at is None or not _SUMMARY.fullmatch(str(row[at])) or (table[at] == row[at]).sum() > 1:
            continue
        above = table[table.index < line].select_dtypes("number")
        own, spread = row[above.columns], above.std() / 20
        sums_up = (abs(own - above.mean()) <= spread) | (abs(own - above.sum()) <= spread)
        if row.isna().any() or sums_up.any():
            raise PatchimpError(
                f"Line {line} of {path} is a {row[at]!r} row, not a point. Remove it."
            )
