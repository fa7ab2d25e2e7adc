"""Decide what the text in each column of a file means: numbers, truth values or text.

Numbers are never guessed. Where ``1,234`` could be about one or about a thousand and nothing in
the file settles it, the column stays text and the doubt is reported.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

NUMBER_LIKE = re.compile(r"[-+−]?[.,]?\d(?:[\d.,'\u2019 \xa0\u202f]*[\d.])?(?:[eE][-+]?\d+)?")
MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>"}
_TRUTH = {"true": True, "false": False}
# Leading zeros, more digits than a float holds, or 12E3: no one measures those.
_IDENTIFIER = re.compile(r"0\d+|\d{16,}|\d+E\d+")


def _numbers_with(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}'\u2019 \xa0\u202f]\d{{3}})+"
    return re.compile(
        rf"[-+−]?(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?|[-+]?[iI]nf"
    )


_NUMBERS = {".": _numbers_with(".", ","), ",": _numbers_with(",", ".")}
_PLAIN = {
    mark: str.maketrans({mark: ".", "−": "-"} | dict.fromkeys(f"{other}'\u2019 \xa0\u202f"))
    for mark, other in (".,", ",.")
}


class Column(NamedTuple):
    """A column's distinct entries, each row's place among them (-1: missing), and their kind."""

    entries: list[str]
    codes: np.ndarray
    marks: list[str]
    """The decimal marks with which every entry is a number."""


def typed_table(
    cells: pd.DataFrame, path: str, delimiter: str | None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table with its dtypes, and a message for each column whose numbers are in doubt."""
    columns = [_column(values) for _, values in cells.items()]
    proven = {column.marks[0] for column in columns if len(column.marks) == 1}
    typed, doubts = {}, {}
    for position, (name, column) in enumerate(zip(cells.columns, columns, strict=True)):
        mark, unclear = _decimal_mark(column, proven, delimiter)
        typed[position] = _values(column, mark)
        if unclear is not None:
            line = cells.index[column.codes == column.entries.index(unclear)][0]
            doubts[name] = (
                f"Column {name!r} holds {unclear!r} on line {line} of {path}, and the file does "
                "not settle whether that mark is decimal or separates thousands. Save the file "
                "with one decimal mark and no thousands separators, or pass a DataFrame, as from "
                "pandas.read_csv(path, sep=..., decimal=..., thousands=...)."
            )
    return pd.DataFrame(typed, cells.index).set_axis(cells.columns, axis=1), doubts


def _column(values: pd.Series) -> Column:
    codes, distinct = pd.factorize(values.where(~values.isin(MISSING)))
    entries = distinct.tolist()
    marks = [mark for mark, number in _NUMBERS.items() if all(map(number.fullmatch, entries))]
    # Codes such as 007 stay text, but 07 among decimals is a number that was padded.
    if marks and any(map(_IDENTIFIER.fullmatch, entries)) and all(map(str.isalnum, entries)):
        marks = []
    return Column(entries, codes, marks)


def _decimal_mark(
    column: Column, proven: set[str], delimiter: str | None
) -> tuple[str | None, str | None]:
    """The column's decimal mark, or else an entry that leaves it in doubt. Text has neither."""
    marked = [entry for entry in column.entries if "," in entry or "." in entry]
    if not marked:
        return ("." if column.marks else None), None
    if not column.marks:
        return None, _odd_one_out(column.entries, marked)
    if len(column.marks) == 1:
        [mark] = column.marks
        other = "," if mark == "." else "."
        grouped = [entry for entry in marked if other in entry]
        # Beside 12.5, 1,234 may be a slip; only such as 1,234.5 shows that thousands are marked.
        is_slip = bool(grouped) and all(map(_NUMBERS[other].fullmatch, grouped))
        is_list = mark == delimiter and "." in proven  # "1,2" in a file of decimal points.
        return (None, (grouped or marked)[0]) if is_slip or is_list else (mark, None)
    # Every mark has just three digits after it. It is decimal if the rest of the file says so.
    seen = {mark for mark in ".," if any(mark in entry for entry in marked)}
    settled = proven or (set() if delimiter == ";" else {"."})
    # Commas prove less: "1,2" may be a list, and 1,250 beside 980 is more likely a thousand.
    has_hundreds = any(re.fullmatch(r"[-+−]?\d{3}", entry) for entry in column.entries)
    if delimiter == "," or (seen == {","} and has_hundreds):
        settled = settled - {","}
    return (seen.pop(), None) if len(seen) == 1 and seen == settled else (None, marked[0])


def _odd_one_out(entries: list[str], marked: list[str]) -> str | None:
    """If all entries are numbers, but not with one decimal mark, the first of the rarer kind."""
    if not all(any(number.fullmatch(entry) for number in _NUMBERS.values()) for entry in entries):
        return None
    unfit = ([e for e in marked if not number.fullmatch(e)] for number in _NUMBERS.values())
    return min(unfit, key=len)[0]


def _values(column: Column, mark: str | None) -> "np.ndarray | pd.api.extensions.ExtensionArray":
    entries, codes = column.entries, column.codes
    is_complete = bool((codes >= 0).all())
    if mark is not None:
        plain = [entry.translate(_PLAIN[mark]) for entry in entries]
        numbers = np.array([*map(float, plain), np.nan])[codes]
        is_whole = is_complete and all(entry.lstrip("+-").isdigit() for entry in plain)
        return numbers.astype(np.int64) if is_whole and abs(numbers).max() < 2**53 else numbers
    if all(entry.lower() in _TRUTH for entry in entries):
        truths = np.array([*(_TRUTH[entry.lower()] for entry in entries), None], object)[codes]
        return truths.astype(bool) if is_complete else pd.array(truths, dtype="boolean")
    return np.array([*entries, np.nan], object)[codes]
