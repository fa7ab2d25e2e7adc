"""What passes between the engine and a route: a block of rows in, predictions out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import pandas as pd

Argument: TypeAlias = np.ndarray | pd.DataFrame

# A route calls this after each batch with the number of swapped predictions it made. It moves the
# progress bar, and raises once the run has been interrupted.
Tick: TypeAlias = Callable[[int], None]


class Cells(NamedTuple):
    """The part of one argument that a swap replaces."""

    channels: np.ndarray  # sorted positions on the channel axis; a table's columns
    where: np.ndarray | None = None  # a (row, col) mask; None for every cell


Swap: TypeAlias = dict[int, Cells]  # by the position of each argument that it touches


@dataclass(frozen=True)
class Block:
    """Rows to predict, followed by the other rows that donate to them.

    The arguments are exactly what the model takes, scaled and in its layout, and must not be
    edited. A mean fill is one more row, which donates to all. A row that is alone is its own donor.
    """

    arguments: tuple[Argument, ...]
    channel_axes: tuple[int, ...]  # for each argument: 1, or its last axis
    donors: np.ndarray  # (draw, row) positions in the arguments; mostly row + a small step

    @property
    def draws(self) -> int:
        return self.donors.shape[0]

    @property
    def size(self) -> int:
        """How many rows, from the first, are to be predicted."""
        return self.donors.shape[1]

    def subset(self, rows: np.ndarray, draws: slice = slice(None)) -> "Block":
        """The block of these rows and their donors."""
        pool, donors = pool_of(rows, self.donors[draws, rows])
        arguments = tuple(argument.take(pool, axis=0) for argument in self.arguments)
        return Block(arguments, self.channel_axes, donors)


def pool_of(rows: np.ndarray, donors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows followed by their other donors, and each donor's position in that list."""
    positions, pool = pd.factorize(np.concatenate([rows, donors.ravel()]))
    return pool, positions[len(rows) :].reshape(donors.shape)


class Predictions(NamedTuple):
    baseline: np.ndarray  # (row, output)
    swapped: np.ndarray  # (swap, draw, row, output)


class Route(Protocol):
    """A way to predict a fixed list of swaps.

    It can be pickled, and several threads may use it at once, each on one core. A swap that
    changes nothing the model uses gives the baseline to the last bit. A shortcut declines a swap,
    a row or a single prediction by leaving NaN there.
    """

    name: str

    def predict(self, block: Block, tick: Tick) -> Predictions: ...
