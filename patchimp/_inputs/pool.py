"""Rows on their way to a model: a pool of the store's values, and then a feed of its arguments."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from patchimp._inputs.parts import StoredValues

Layout: TypeAlias = Literal["channels_first", "channels_last", "table"]
Argument: TypeAlias = np.ndarray | pd.DataFrame
# Some rows of each array and column that the models read, by its name in the store. A column may
# be one of pandas' own arrays, and a whole array may be dask's.
StoreArrays: TypeAlias = Mapping[str, StoredValues]

# A route calls this after each batch with the number of swapped predictions it made. It moves the
# progress bar, and raises once the run has been interrupted.
Tick: TypeAlias = Callable[[int], None]


class Cells(NamedTuple):
    """The part of one argument that a unit covers."""

    channels: np.ndarray  # sorted positions on the channel axis; a table's columns
    where: np.ndarray | None = None  # a (row, col) mask; None for every cell


UnitCells: TypeAlias = dict[int, Cells]  # by the position of each argument that a unit touches
Swap: TypeAlias = tuple[int, ...]  # the numbers of the units that a row takes from its donor


def no_tick(count: int) -> None:
    """Stand in for a `Tick`, for predictions that no bar counts."""


@dataclass(frozen=True)
class Pool:
    """What a task is handed: some rows of the store, followed by the rows that donate to them."""

    values: StoreArrays  # unscaled
    donors: np.ndarray  # (draw, row) positions in the values
    rows: np.ndarray  # positions in the store, of the rows to predict
    labels: np.ndarray  # their `point` labels
    cases: slice = field(default_factory=lambda: slice(None))  # that the task is to predict
    tick: Tick = no_tick
    totals: Counter[str] = field(default_factory=Counter)  # summed over a model's tasks

    @classmethod
    def among(
        cls, values: StoreArrays, rows: np.ndarray, labels: np.ndarray, draws: int = 1
    ) -> "Pool":
        """Make a pool for a trial, whose rows donate to each other.

        ``values`` begin with these rows. ``rows`` are their positions in the store, and ``labels``
        their `point` labels.
        """
        steps_to_donor = len(rows) // 2 + np.arange(draws)[:, None]
        donors = (np.arange(len(rows)) + steps_to_donor) % len(rows)
        return cls(values, donors, rows, labels)

    @classmethod
    def alone(cls, values: StoreArrays, rows: np.ndarray, labels: np.ndarray) -> "Pool":
        """Make a pool with no donors, from rows' values, store positions and `point` labels."""
        return cls(values, np.empty((0, len(rows)), np.intp), rows, labels)

    def metered(self, tick: Tick) -> "Pool":
        """Return the same rows, with this tick and with their counts of predictions at zero."""
        return replace(self, tick=tick, totals=Counter())

    def subset(self, positions: np.ndarray) -> "Pool":
        """Return the pool of the rows at these positions in this pool, with just their donors."""
        needed_positions, donors = pool_of(positions, self.donors[:, positions])
        values = {name: array[needed_positions] for name, array in self.values.items()}
        rows, labels = self.rows[positions], self.labels[positions]
        return replace(self, values=values, donors=donors, rows=rows, labels=labels)

    def donated_by(self, values: StoreArrays, donors: np.ndarray) -> "Pool":
        """Return the same rows with made-up donors, such as means.

        ``donors`` are (draw, row) positions among the made-up ``values``.
        """
        row_count = len(self.rows)
        joined = {
            name: _joined(array[:row_count], values[name]) for name, array in self.values.items()
        }
        return replace(self, values=joined, donors=donors + row_count)

    def count_predictions(self, asked: int = 0, by_shortcut: int = 0) -> None:
        """Count the predictions ``asked`` for, and those of them that a shortcut made.

        The totals tell which route made most of a model's predictions.
        """
        self.totals.update(asked=asked, by_shortcut=by_shortcut)


def row_bytes(arrays: StoreArrays) -> int:
    """Return the bytes in one row of all these arrays and columns of the store together."""
    total = 0
    for array in arrays.values():
        value_bytes = getattr(array.dtype, "itemsize", 8)  # some of pandas' dtypes have no size
        total += prod(array.shape[1:]) * value_bytes
    return total


def _joined(first_rows: StoredValues, last_rows: StoredValues) -> StoredValues:
    """Join two NumPy or pandas arrays along their rows."""
    if isinstance(first_rows, np.ndarray) and isinstance(last_rows, np.ndarray):
        return np.concatenate([first_rows, last_rows])
    return pd.concat([pd.Series(first_rows), pd.Series(last_rows)]).values


@dataclass(frozen=True)
class Feed:
    """A pool as the model's own arguments: rows to predict, and then the rows that donate to them.

    The arguments are exactly what the model takes, scaled and in its layout, and must not be
    edited. A row that is alone is its own donor.
    """

    arguments: tuple[Argument, ...]
    channel_axes: tuple[int, ...]  # for each argument; rows stand in if a raster has no channels
    donors: np.ndarray  # (draw, row) positions in the arguments

    @property
    def draws(self) -> int:
        """How many draws of donors there are."""
        return self.donors.shape[0]

    @property
    def size(self) -> int:
        """How many rows, from the first, are to be predicted."""
        return self.donors.shape[1]

    def subset(self, rows: np.ndarray, draws: slice = slice(None)) -> "Feed":
        """Return the feed of the rows at these positions, with their donors in these draws."""
        needed_positions, donors = pool_of(rows, self.donors[draws, rows])
        arguments = tuple(argument.take(needed_positions, axis=0) for argument in self.arguments)
        return Feed(arguments, self.channel_axes, donors)


def pool_of(rows: np.ndarray, donors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List some rows followed by their other donors, and find each donor's position in that list.

    ``donors`` is (draw, row), and so are the positions.
    """
    positions, listed_rows = pd.factorize(np.concatenate([rows, donors.ravel()]))
    return listed_rows, positions[len(rows) :].reshape(donors.shape)
