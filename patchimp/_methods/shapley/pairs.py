"""Each unit's share of the difference between a row's prediction and its donor's.

A row *walks* to its donor by taking the donor's units one after another. That is the way *away*.
On the way *back*, the donor takes the row's in the same order. A *turn* is one order walked both
ways. A draw has one turn, unless the units are so few that it can have every order.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool
from patchimp._routes.rounding import keep_idle_units_idle
from patchimp._routes.runner import Runner

_MOST_ENUMERATED = 3  # units, whose coalitions take no more predictions than a walk both ways
AWAY, BACK = 0, 1  # along the axis of ways
BEFORE, AFTER = 0, 1  # along the axis of sides


@dataclass(frozen=True)
class WalkSteps:
    """The predictions on either side of each unit's step."""

    predictions: np.ndarray  # (unit, draw, turn, way, side, row, output)

    def of_way(self, way: int) -> np.ndarray:
        """Return one way's predictions, as (unit, draw, order, before or after, row, output)."""
        return self.predictions[:, :, :, way]

    def shares(self) -> np.ndarray:
        """Return each unit's (unit, draw, row, output) share: the mean change made by its swap.

        The change is taken towards the row's own prediction, and averaged over orders and both
        ways.
        """
        change_away, change_back = (
            self.of_way(way)[:, :, :, AFTER] - self.of_way(way)[:, :, :, BEFORE]
            for way in (AWAY, BACK)
        )
        return (change_back - change_away).mean(axis=2) / 2

    def baseline(self, orders: np.ndarray) -> np.ndarray:
        """Return the (row, output) start of the first walk, given the (draw, unit) orders."""
        first_order = orders_walked(orders)[0, 0]
        around_first_swap = self.of_way(AWAY)[first_order[0]]  # (draw, order, side, row, output)
        return around_first_swap[0, 0, BEFORE]


def feature_orders(unit_count: int, draws: int, seed: int) -> np.ndarray:
    """Return the (draw, unit) order in which each draw's walks take the units."""
    generators = [generator(seed, Stream.FEATURE_ORDERS, draw) for draw in range(draws)]
    return np.array([random.permutation(unit_count) for random in generators])


def orders_walked(orders: np.ndarray) -> np.ndarray:
    """Return the (turn, draw, unit) orders that are walked for these (draw, unit) orders.

    A turn is one order, walked both ways. A draw has just its own, unless the units are so few that
    it can have them all.
    """
    draws, unit_count = orders.shape
    if unit_count > _MOST_ENUMERATED:
        return orders[None]
    # The way back stands for the reverse of each order.
    up_to_reversal = [order for order in permutations(range(unit_count)) if order <= order[::-1]]
    return np.array(up_to_reversal)[:, None].repeat(draws, axis=1)


def predictions_for_a_pair(unit_count: int) -> int:
    """Count the predictions for one row and one donor: a walk both ways, or every coalition."""
    if unit_count > _MOST_ENUMERATED:
        return 2 * (unit_count + 1)
    return 2**unit_count - 1


def pair_shares(runner: Runner, pool: Pool, orders: np.ndarray) -> np.ndarray:
    """Return the (draw, unit, row, output) shares of any rows and donors, by the fastest route.

    ``orders`` is (draw, unit): the order in which each draw's walks take the units.
    """
    exact = runner.exact_shares(pool)
    if exact is not None:
        return exact
    return steps_of(runner, pool, orders).shares().swapaxes(0, 1)


def steps_of(runner: Runner, pool: Pool, orders: np.ndarray) -> WalkSteps:
    """Predict before and after each unit's swap, in the walks for these (draw, unit) orders.

    A turn is one order that a draw walks, and a side is before or after the swap.
    """
    # (unit, draw, turn): how many units go before this one.
    positions = np.argsort(orders_walked(orders), axis=2).transpose(2, 1, 0)
    # This index, like the others below, broadcasts to (unit, draw, turn, way, side).
    draw_numbers = np.arange(len(orders)).reshape(-1, 1, 1, 1)
    if orders.shape[1] <= _MOST_ENUMERATED:
        return WalkSteps(every_coalition(runner, pool)[_coalition_numbers(positions), draw_numbers])
    ways = np.array([[AWAY], [BACK]])
    count_of_units_taken = positions[..., None, None] + np.array([BEFORE, AFTER])
    return WalkSteps(runner.walk(pool, orders)[draw_numbers, ways, count_of_units_taken])


def _coalition_numbers(positions: np.ndarray) -> np.ndarray:
    """Return the units that are the donor's before and after each unit's swap, as bit sets.

    ``positions`` are (unit, draw, order), and say where each unit is in each order. The result is
    (unit, draw, order, way, before or after).
    """
    bits = 1 << np.arange(len(positions))
    is_earlier = positions[None] < positions[:, None]  # (unit, other unit, draw, turn)
    taken_before = np.einsum("uodt,o->udt", is_earlier, bits)
    taken_after = taken_before + bits[:, None, None]
    away = np.stack([taken_before, taken_after], axis=-1)
    back = bits.sum() - away
    return np.stack([away, back], axis=-2)


def every_coalition(runner: Runner, pool: Pool) -> np.ndarray:
    """Return (coalition, draw, row, output) predictions. Bit j says that unit j is the donor's."""
    units = range(len(runner.units))
    coalition_count = 2 ** len(units)
    swaps = [
        tuple(unit for unit in units if coalition >> unit & 1)
        for coalition in range(1, coalition_count)
    ]
    cases = runner.predict(pool, swaps)
    baseline_in_each_draw = cases[:1].repeat(len(pool.donors), axis=0)
    predictions = np.concatenate([baseline_in_each_draw, cases[1:]])
    by_coalition = predictions.reshape(coalition_count, -1, *cases.shape[1:])
    return keep_idle_units_idle(by_coalition, runner.sample_predictions)
