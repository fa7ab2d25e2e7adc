"""The shortcut for a weighted mean of models that each have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from patchimp._inputs.pool import Feed, Swap, Tick
from patchimp._routes.forest.route import ForestRoute
from patchimp._routes.linear import LinearRoute
from patchimp._routes.route import Predictions


@dataclass(frozen=True)
class EnsembleRoute:
    """Averages the predictions of its members' routes. It declines what any member declines."""

    members: Sequence["TableRoute"]
    weights: Sequence[float] | None  # of the members; None if they weigh the same
    undo_transform: Callable[[np.ndarray], np.ndarray] | None = None  # of the (row, output) mean

    @property
    def name(self) -> str:
        """Return "forest" if any member takes that route, and otherwise "linear"."""
        return min(member.name for member in self.members)

    def predict(self, feed: Feed, swaps: Sequence[Swap], tick: Tick) -> Predictions:
        """Return the mean of the members' baselines, and of their predictions for each swap."""
        member_tick = self._tick_for_one_member(tick)
        by_member = [member.predict(feed, swaps, member_tick) for member in self.members]
        baseline = self._combine([predictions.baseline for predictions in by_member])
        swapped = self._combine([predictions.swapped for predictions in by_member])
        return Predictions(baseline, swapped)

    def walk(self, feed: Feed, orders: np.ndarray, tick: Tick) -> np.ndarray:
        """Return the mean of the members' (draw, way, step, row, output) walks."""
        member_tick = self._tick_for_one_member(tick)
        return self._combine([member.walk(feed, orders, member_tick) for member in self.members])

    def _tick_for_one_member(self, tick: Tick) -> Tick:
        """Return a progress callback under which the members together count a prediction once."""
        return lambda n_predictions: tick(n_predictions // len(self.members))

    def _combine(self, by_member: Sequence[np.ndarray]) -> np.ndarray:
        """Average the members' (..., output) predictions, and undo any transform of the target.

        A prediction that a member declined stays NaN.
        """
        mean = np.average(by_member, axis=0, weights=self.weights)
        if self.undo_transform is None:
            return mean
        # A transformer may refuse NaN, so it does not see the declined predictions.
        is_predicted = ~np.isnan(mean).any(axis=-1)
        if is_predicted.any():
            untransformed = self.undo_transform(mean[is_predicted])
        else:
            # A made-up row shows how many outputs there are.
            untransformed = self.undo_transform(np.ones((1, mean.shape[-1])))
        n_outputs = untransformed.shape[1]
        predictions = np.full((*is_predicted.shape, n_outputs), np.nan)
        predictions[is_predicted] = untransformed
        return predictions


TableRoute: TypeAlias = LinearRoute | ForestRoute | EnsembleRoute
