"""Rows on their way to a model: a pool of the store's values, then a feed of its arguments."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

Layout: TypeAlias = Literal["channels_first", "channels_last", "table"]
Argument: TypeAlias = np.ndarray | pd.DataFrame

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
    """For predictions that no bar counts."""


@dataclass(frozen=True)
class Pool:
    """What a task is handed: some rows of the store, followed by the rows that donate to them."""

    values: Mapping[str, Any]  # of each array and column that the models read, unscaled
    donors: np.ndarray  # (draw, row) positions in the values
    rows: np.ndarray  # positions in the store, of the rows to predict
    labels: np.ndarray  # their `point` labels
    cases: slice = field(default_factory=lambda: slice(None))  # that the task is to predict
    tick: Tick = no_tick
    totals: Counter[str] = field(default_factory=Counter)  # summed over a model's tasks

    @classmethod
    def among(cls, values: Mapping[str, Any], rows: Any, labels: Any, draws: int = 1) -> "Pool":
        """A trial pool, whose rows donate to each other."""
        steps = len(rows) // 2 + np.arange(draws)[:, None]
        return cls(values, (np.arange(len(rows)) + steps) % len(rows), rows, labels)

    @classmethod
    def alone(cls, values: Mapping[str, Any], rows: Any, labels: Any) -> "Pool":
        """A pool that has no donors."""
        return cls(values, np.empty((0, len(rows)), np.intp), rows, labels)

    def metered(self, tick: Tick) -> "Pool":
        """The same rows for one model, with its own count of the work."""
        return replace(self, tick=tick, totals=Counter())

    def donated_by(self, values: Mapping[str, Any], donors: np.ndarray) -> "Pool":
        """The same rows with made-up donors, such as means: positions among these values."""
        size = len(self.rows)
        joined = {name: _joined(own[:size], values[name]) for name, own in self.values.items()}
        return replace(self, values=joined, donors=donors + size)


def row_bytes(arrays: Mapping[str, Any]) -> int:
    """Of one row of some arrays and columns of the store."""
    return sum(prod(a.shape[1:]) * getattr(a.dtype, "itemsize", 8) for a in arrays.values())


def _joined(own: Any, more: Any) -> Any:
    if isinstance(own, np.ndarray) and isinstance(more, np.ndarray):
        return np.concatenate([own, more])
    return pd.concat([pd.Series(own), pd.Series(more)]).values


@dataclass(frozen=True)
class Feed:
    """Rows to predict, followed by the other rows that donate to them.

    The arguments are exactly what the model takes, scaled and in its layout, and must not be
    edited. A row that is alone is its own donor.
    """

    arguments: tuple[Argument, ...]
    channel_axes: tuple[int, ...]  # for each argument; rows stand in if a raster has no channels
    donors: np.ndarray  # (draw, row) positions in the arguments; mostly row + a small step

    @property
    def draws(self) -> int:
        return self.donors.shape[0]

    @property
    def size(self) -> int:
        """How many rows, from the first, are to be predicted."""
        return self.donors.shape[1]

    def subset(self, rows: np.ndarray, draws: slice = slice(None)) -> "Feed":
        """The feed of these rows and their donors."""
        pool, donors = pool_of(rows, self.donors[draws, rows])
        arguments = tuple(argument.take(pool, axis=0) for argument in self.arguments)
        return Feed(arguments, self.channel_axes, donors)


def pool_of(rows: np.ndarray, donors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows followed by their other donors, and each donor's position in that list."""
    positions, pool = pd.factorize(np.concatenate([rows, donors.ravel()]))
    return pool, positions[len(rows) :].reshape(donors.shape)
