"""The shortcut for a weighted mean of models that each have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchimp._inputs.pool import Feed, Swap, Tick
from patchimp._routes.route import Predictions, Route


@dataclass(frozen=True)
class EnsembleRoute:
    members: Sequence[Route]
    weights: Sequence[float] | None
    finish: Callable[[np.ndarray], np.ndarray] | None = None  # of the mean, as (row, output)

    @property
    def name(self) -> str:
        return min(member.name for member in self.members)

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        found = [member.predict(feed, swaps, self._share(tick)) for member in self.members]
        return Predictions(*map(self._combined, zip(*found, strict=True)))

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        members: Any = self.members
        return self._combined([own.walk(feed, orders, self._share(tick)) for own in members])

    def _share(self, tick: Tick) -> Tick:
        return lambda count: tick(count // len(self.members))

    def _combined(self, predictions: Sequence[np.ndarray]) -> np.ndarray:
        mean = np.average(predictions, axis=0, weights=self.weights)
        if self.finish is None:
            return mean
        taken = ~np.isnan(mean).any(axis=-1)
        values = self.finish(mean[taken] if taken.any() else np.ones((1, mean.shape[-1])))
        finished = np.full((*taken.shape, values.shape[1]), np.nan)
        finished[taken] = values
        return finished
