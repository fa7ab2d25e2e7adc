"""What a route is built for, and what it promises."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from patchimp._inputs.pool import Feed, Swap, Tick, UnitCells


class Unsupported(Exception):
    """The model does something that a shortcut cannot vouch for."""


@dataclass(frozen=True)
class Workload:
    """What a shortcut is built for."""

    sample: Feed  # a few dozen real rows at most
    units: Sequence[UnitCells]  # none is empty
    read: Callable[[Any, int], np.ndarray]  # (what the model returns, rows) -> (row, output)
    batch_size: int | None  # the user's cap on the rows in one call
    predictions: float  # in the whole run; infinite where the user insists on a shortcut
    keeps_sums: bool = True  # whether `read` of a sum is the sum of `read`, but for a constant

    @property
    def each_unit(self) -> list[Swap]:
        return [(number,) for number in range(len(self.units))]


class Predictions(NamedTuple):
    baseline: np.ndarray  # (row, output)
    swapped: np.ndarray  # (swap, draw, row, output)

    @classmethod
    def joined(cls, parts: Iterable["Predictions"]) -> "Predictions":
        """From those of successive rows."""
        return cls(*(np.concatenate(arrays, axis=-2) for arrays in zip(*parts, strict=True)))


class Route(Protocol):
    """A way to predict any swaps of the units that it was built for.

    It can be pickled, and several threads may use it at once, each on one core. A swap that
    changes nothing the model uses gives the baseline to the last bit. A shortcut declines a swap,
    a row or a single prediction by leaving NaN there, and a whole call by raising `Unsupported`.

    For Shapley values it may also have these, which decline in the same ways:

    ``walk(feed, orders, tick)`` gives (draw, 2, step, row, output) for (draw, unit) orders. Way 0
    starts at the row, and at step k has the order's first k units from its donor; way 1 starts at
    the donor, and has them from the row. A unit that the model does not use changes no bit.

    ``shares(feed, tick)`` gives (draw, unit, row, output): the mean over all orders of what each
    unit adds on the way from the donor to the row.
    """

    @property
    def name(self) -> str: ...

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions: ...
