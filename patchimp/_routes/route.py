"""What a route is built for, and what it promises."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from patchimp._inputs.pool import Feed, Swap, Tick, UnitCells


class Unsupported(Exception):
    """The model does something that a shortcut cannot vouch for."""


@dataclass(frozen=True)
class Workload:
    """What a shortcut is built for."""

    sample: Feed  # a few dozen real rows at most
    units: Sequence[UnitCells]  # none is empty
    # From what the model returns, and its number of rows, to (row, output).
    read_outputs: Callable[[Any, int], np.ndarray]
    batch_size: int | None  # the user's cap on the rows in one call
    prediction_count: float  # in the whole run; infinite where the user insists on a shortcut
    has_linear_outputs: bool = True  # whether `read_outputs` is linear, but for a constant
    # To be held around any call of the model's own parts.
    model_lock: AbstractContextManager[object] = field(default_factory=nullcontext)
    reads_log_odds: bool = False  # whether the outputs are the logits of its probabilities
    wants_exact: bool = False  # if so, a sum of trees is read however small the run is

    @property
    def single_unit_swaps(self) -> list[Swap]:
        """A swap of each unit alone."""
        return [(unit,) for unit in range(len(self.units))]


class Predictions(NamedTuple):
    baseline: np.ndarray  # (row, output)
    swapped: np.ndarray  # (swap, draw, row, output)

    @classmethod
    def joined(cls, parts: Iterable["Predictions"]) -> "Predictions":
        """Join the predictions of successive rows."""
        baselines, swapped = zip(*parts, strict=True)
        return cls(np.concatenate(baselines, axis=-2), np.concatenate(swapped, axis=-2))


class Route(Protocol):
    """A way to predict any swaps of the units that it was built for.

    It can be pickled, and several threads may use it at once, each on one core. A swap that
    changes nothing the model uses gives the baseline to the last bit. A shortcut declines a swap,
    a row or a single prediction by leaving NaN there, and a whole call by raising `Unsupported`.
    """

    @property
    def name(self) -> str:
        """What a result calls the route, such as "forest"."""
        ...

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        """Return the predictions for the feed's rows as they are, and for each swap and draw."""
        ...


@runtime_checkable
class WalkingRoute(Protocol):
    """A route that also walks between a row and its donor, and declines as a `Route` does."""

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return (draw, way, step, row, output) predictions for (draw, unit) orders.

        Way 0 starts at the row, and at step k has the order's first k units from its donor. Way 1
        starts at the donor, and has them from the row. A unit that the model does not use changes
        no bit.
        """
        ...


@runtime_checkable
class SharingRoute(Protocol):
    """A route that knows each unit's exact share without walking."""

    def shares(self, feed: Feed, tick: Tick) -> np.ndarray:
        """Return (draw, unit, row, output) shares of the way from the donor to the row.

        A share is the mean, over all orders, of what the unit adds to the prediction.
        """
        ...
