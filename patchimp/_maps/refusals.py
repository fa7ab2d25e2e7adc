"""Find the cells that a model refuses by raising an error, and do the work for all the others.

An error does not say which rows of a batch caused it, so the batch is halved until they stand
alone. That would take two calls for each refused row. So the value that caused a refusal is looked
for, and the rows that have the same value in the same place are passed over without a call.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchimp._engine.monitor import Stopped
from patchimp._inputs.pool import Pool

logger = logging.getLogger("patchimp")

_MOST_VAIN_SEARCHES = 4  # in a row, after which refused rows are taken to have nothing in common


class Accepted(NamedTuple):
    """Some rows of a pool that were not refused."""

    rows: np.ndarray  # their positions in the pool
    values: np.ndarray  # what the work gave for them, as (..., row, output)


class _ValuePlace(NamedTuple):
    """Where one value of a row is."""

    array_name: str  # the name of an array or a column
    position: int  # in an array's flattened (channel, row, col); 0 in a column


@dataclass(frozen=True)
class Sieve:
    """Does some work on the rows of a pool that the models accept."""

    work: Callable[[Pool], np.ndarray]
    witness: Pool  # one row, which the work is known to accept

    def fill(self, values: np.ndarray, pool: Pool) -> np.ndarray:
        """Put the work's results into (..., row, output) values, except at refused rows.

        The work is a function of a pool, which raises if a model refuses any of its rows.
        """
        for accepted in self._accepted(pool):
            values[..., accepted.rows, :] = accepted.values
        return values

    def _accepted(self, pool: Pool) -> Iterator[Accepted]:
        """Yield the results of ``self.work`` for all of a pool, or else for the rows accepted.

        If a model raises, the rows are halved until the refused ones stand alone. For each of
        those, the rows with the same offending value are sought, until several searches find none.
        """
        all_rows = np.arange(len(pool.rows))  # positions in the pool
        values = self._try(pool)
        if values is not None:
            yield Accepted(all_rows, values)
            return
        self._check_still_working(len(pool.donors))
        is_refused = np.zeros(len(all_rows), bool)
        vain_searches = 0
        has_gap = _has_gap(pool)  # which is the likeliest cause
        waiting = [all_rows[has_gap], all_rows[~has_gap]]  # sets of rows still to try
        while waiting:
            rows = waiting.pop()
            rows = rows[~is_refused[rows]]
            if not len(rows):
                continue
            values = self._try(pool.subset(rows))
            if values is not None:
                yield Accepted(rows, values)
            elif len(rows) > 1:
                waiting += np.array_split(rows, 2)
            elif vain_searches < _MOST_VAIN_SEARCHES and not len(pool.donors):
                # A pair may be refused for its donor's values, so only lone rows are searched.
                is_refused[rows] = True
                alike = self._refused_alike(pool, int(rows[0]), ~is_refused)
                is_refused[alike] = True
                vain_searches = 0 if len(alike) else vain_searches + 1
        self._check_still_working(len(pool.donors))

    def _try(self, pool: Pool) -> np.ndarray | None:
        """Return ``self.work(pool)``, or None if a model refuses the pool by raising."""
        try:
            return self.work(pool)
        except (Stopped, MemoryError):
            raise
        except Exception as error:
            logger.debug("A model refused %d cell(s) of a map: %r", len(pool.rows), error)
            return None

    def _check_still_working(self, draws: int) -> None:
        """Run ``self.work`` on the witness, so that a model that has broken down raises."""
        its_own_donor = np.zeros((draws, 1), np.intp)
        self.work(replace(self.witness, donors=its_own_donor))

    def _refused_alike(self, pool: Pool, row: int, may_be_accepted: np.ndarray) -> np.ndarray:
        """Return the other rows that have the value for which one row is refused.

        ``may_be_accepted`` marks the rows that are not yet known to be refused.
        """
        no_rows = np.empty(0, np.intp)
        culprit = self._culprit(pool, row)
        if culprit is None:
            return no_rows
        codes, _ = pd.factorize(_values_at(pool, culprit))  # which gives missing values one code
        alike = np.flatnonzero((codes == codes[row]) & may_be_accepted)  # positions in the pool
        # The value may have been refused only for being out of place in the witness.
        if len(alike) and self._try(pool.subset(alike[-1:])) is not None:
            return no_rows
        return alike

    def _culprit(self, pool: Pool, row: int) -> _ValuePlace | None:
        """Find the place of a value in a refused row that gets the witness refused too.

        A place is an array or column, and a position in one row of it. Missing values are tried
        first.
        """

        def is_refused_with(places: Sequence[_ValuePlace]) -> bool:
            """Tell whether the witness is refused once it has the row's values in these places."""
            return self._try(_witness_with_values(self.witness, pool, row, places)) is None

        suspects = _places_with_missing_first(pool, row)
        if is_refused_with(suspects[:1]):
            return suspects[0]
        # With all of them the witness is the row itself, so the last needs no trial.
        numbers = range(len(suspects) - 1)
        first = bisect_left(numbers, True, key=lambda last: is_refused_with(suspects[: last + 1]))
        return suspects[first] if is_refused_with([suspects[first]]) else None


def _has_gap(pool: Pool) -> np.ndarray:
    """Tell which of a pool's rows lack any value."""
    row_count = len(pool.rows)
    is_missing = (np.asarray(pd.isna(array[:row_count])) for array in pool.values.values())
    return np.any([missing.reshape(row_count, -1).any(axis=1) for missing in is_missing], axis=0)


def _places_with_missing_first(pool: Pool, row: int) -> list[_ValuePlace]:
    """List the places of all of a row's values, starting with those that are missing.

    A place is the name of an array or column, and a flat position in one row of it.
    """
    missing: list[_ValuePlace] = []
    present: list[_ValuePlace] = []
    for array_name, array in pool.values.items():
        is_missing = np.ravel(pd.isna(array[row : row + 1]))
        missing += [
            _ValuePlace(array_name, position) for position in np.flatnonzero(is_missing).tolist()
        ]
        present += [
            _ValuePlace(array_name, position) for position in np.flatnonzero(~is_missing).tolist()
        ]
    return missing + present


def _values_at(pool: Pool, place: _ValuePlace) -> pd.Series:
    """Return every row's value in one place."""
    array = pool.values[place.array_name]
    if array.ndim == 1:
        return pd.Series(array)
    index = np.unravel_index(place.position, array.shape[1:])
    return pd.Series(array[:, *index])


def _witness_with_values(
    witness: Pool, pool: Pool, row: int, places: Sequence[_ValuePlace]
) -> Pool:
    """Return the witness with the values that one row of a pool has in some places."""
    values = dict(witness.values)
    for array_name in {place.array_name for place in places}:
        of_row = pool.values[array_name][row : row + 1]
        if of_row.ndim == 1:
            values[array_name] = of_row
            continue
        is_taken = np.zeros(of_row.size, bool)
        is_taken[[place.position for place in places if place.array_name == array_name]] = True
        values[array_name] = np.where(is_taken.reshape(of_row.shape), of_row, values[array_name])
    return replace(witness, values=values)
