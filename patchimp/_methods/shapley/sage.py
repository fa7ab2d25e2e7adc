"""Each feature's share of the squared error that a model explains (Covert and others, 2020).

SAGE needs the loss of a coalition's mean prediction over all donors. One donor would add its own
noise to that loss, but in each draw a row meets two: its donor and its taker.
"""

from dataclasses import dataclass

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._methods.shapley.donor_graph import DonorGraph
from patchimp._methods.shapley.pairs import AFTER, AWAY, BACK, BEFORE, WalkSteps

_VALUES_IN_CACHE = 1 << 13


@dataclass(frozen=True)
class Sage:
    """What SAGE needs of one model. All of it is in the space of the loss."""

    graph: DonorGraph
    scored_index: slice | np.ndarray  # the index of the model's scored rows, among the graph's
    orders: np.ndarray  # (turn, draw, unit), from `orders_walked`
    shapley_values: np.ndarray  # (unit, row, output) of every unit
    observed: np.ndarray  # (scored row, output)
    predicted: np.ndarray  # (scored row, output)

    def loss_falls(self, features: slice, steps: WalkSteps) -> np.ndarray:
        """Return the (feature, draw, scored row, output) fall in the loss as a feature joins.

        ``steps`` holds the predictions before and after these features' swaps, which are the two
        sides. A turn is one order that a draw walks. ``self.shapley_values`` are the Shapley values
        of every unit.
        """
        chosen_values, of_all_units = self.shapley_values[features], self.shapley_values.sum(axis=0)
        turns, draws, _ = self.orders.shape
        falls = np.zeros((len(chosen_values), draws, *self.observed.shape), steps.predictions.dtype)
        for turn, draw in np.ndindex(turns, draws):
            of_earlier_units = self._sums_before(self.orders[turn, draw], features)
            for batch in even_slices(len(chosen_values), _VALUES_IN_CACHE // of_all_units.size):
                # These four are (feature, side, row, output).
                away = steps.of_way(AWAY)[batch, draw, turn]
                back = steps.of_way(BACK)[batch, draw, turn]
                before = of_earlier_units[batch]
                of_units_passed = np.stack([before, before + chosen_values[batch]], axis=1)
                of_units_to_come = of_all_units - of_units_passed

                # A row gains its units on the way back, and loses them on the way away.
                loss_when_gaining = self._loss(draw, kept=back, lent=away, lacking=of_units_to_come)
                loss_when_losing = self._loss(draw, kept=away, lent=back, lacking=of_units_passed)
                losses = loss_when_gaining - loss_when_losing
                falls[batch, draw] += (losses[:, BEFORE] - losses[:, AFTER]) / (2 * turns)
        return falls

    def _sums_before(self, order: np.ndarray, features: slice) -> np.ndarray:
        """Sum, for each of these features, the (row, output) Shapley values of earlier units.

        ``order`` lists all the units' numbers as one walk takes them. The result is (feature, row,
        output).
        """
        sums = np.empty_like(self.shapley_values[features])
        running_sum = np.zeros_like(self.shapley_values[0])
        for unit in order.tolist():
            if features.start <= unit < features.stop:
                sums[unit - features.start] = running_sum
            running_sum += self.shapley_values[unit]
        return sums

    def _loss(
        self, draw: int, kept: np.ndarray, lent: np.ndarray, lacking: np.ndarray
    ) -> np.ndarray:
        """Return the scored rows' unbiased squared error, for the mean prediction of a coalition.

        The arrays are (..., row, output). ``kept`` has the coalition from the row and the rest from
        its donor, and ``lent`` is the reverse. ``lacking`` is the sum of a row's values outside the
        coalition. That is what the row adds on average as a partner, and so it is removed. A row's
        taker is the row that it donates to.
        """
        scored, row_count = self.scored_index, self.graph.row_count
        donors, takers = self.graph.donors[draw, scored], self.graph.takers[draw, scored]
        with_donor = kept[..., scored, :] - lacking.take(donors, axis=-2)
        with_taker = (lent - lacking).take(takers, axis=-2)
        with_itself = self.predicted - lacking[..., scored, :]
        # The row is one of the donors in the mean, and the other two are distinct among the rest.
        mean = (with_donor + with_taker) * (
            (row_count - 1) / (2 * row_count)
        ) + with_itself / row_count
        noise = (with_donor - with_taker) ** 2 * (
            (row_count - 1) * (row_count - 3) / (2 * row_count) ** 2
        )
        return (self.observed - mean) ** 2 - noise
