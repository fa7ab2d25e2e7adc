"""Each feature's share of the difference between a row's prediction and its donor's."""

from itertools import permutations

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._routes.rounding import agree, rounding
from patchimp._routes.runner import Runner

MOST_ENUMERATED = 3  # features, whose coalitions take no more predictions than a walk both ways


def feature_orders(features: int, draws: int, seed: int) -> np.ndarray:
    """The (draw, feature) order in which each draw's walks take the features."""
    return np.array(
        [np.random.default_rng([seed, 3, n]).permutation(features) for n in range(draws)]
    )


def pair_shares(runner: Runner, pool: Pool, orders: np.ndarray) -> np.ndarray:
    """The (draw, feature, row, output) shares of any rows and donors, by the fastest route."""
    exact = runner.exact_shares(pool)
    return shares_of(around_steps(runner, pool, orders)) if exact is None else exact


def orders_walked(orders: np.ndarray) -> np.ndarray:
    """The (turn, draw, feature) orders of each draw: its own, or all if the features are few."""
    if orders.shape[1] > MOST_ENUMERATED:
        return orders[None]
    every = [own for own in permutations(range(orders.shape[1])) if own <= own[::-1]]
    return np.array(every)[:, None].repeat(len(orders), axis=1)


def around_steps(runner: Runner, pool: Pool, orders: np.ndarray) -> np.ndarray:
    """The predictions before and after each feature's step, for each of `orders_walked`.

    Returns (draw, feature, turn, way, 2, row, output).
    """
    draws = np.arange(len(orders)).reshape(-1, 1, 1, 1, 1)
    places = np.argsort(orders_walked(orders), axis=2).transpose(1, 2, 0)
    if orders.shape[1] > MOST_ENUMERATED:
        steps = places[..., None, None] + np.arange(2)
        return runner.walk(pool, orders)[draws, np.arange(2)[:, None], steps]
    bits = 1 << np.arange(orders.shape[1])
    before = np.einsum("dfgt,g->dft", places[:, None] < places[:, :, None], bits)
    taken = np.stack([before, before + bits[:, None]], axis=-1)
    return _coalitions(runner, pool)[np.stack([taken, bits.sum() - taken], axis=-2), draws]


def _coalitions(runner: Runner, pool: Pool) -> np.ndarray:
    """(coalition, draw, row, output), where bit j says that unit j is the donor's."""
    units, numbers = range(len(runner.units)), np.arange(2 ** len(runner.units))
    cases = runner.predict(pool, [tuple(j for j in units if n >> j & 1) for n in numbers[1:]])
    table = np.concatenate([cases[:1].repeat(len(pool.donors), axis=0), cases[1:]])
    table = table.reshape(len(numbers), -1, *cases.shape[1:])
    for unit in units:
        # Rounding can depend on a row's place in a batch, and no change must stay no change.
        without = table[numbers & ~(1 << unit)]
        is_idle = (table[1 << unit] == table[0]).all()
        if is_idle and agree(table, without, rounding(runner.reference, share=1e-5)):
            table = without
    return table


def shares_of(around: np.ndarray) -> np.ndarray:
    """The mean over the turns and the two ways, of which the first leads away from the row."""
    steps = around[..., 1, :, :] - around[..., 0, :, :]
    return (steps[:, :, :, 1] - steps[:, :, :, 0]).mean(axis=2) / 2
