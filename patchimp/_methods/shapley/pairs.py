"""Each feature's share of the difference between a row's prediction and its donor's."""

import numpy as np

from patchimp._inputs.block import Pool
from patchimp._routes.runner import Runner


def feature_orders(features: int, draws: int, seed: int) -> np.ndarray:
    """The (draw, feature) order in which each draw's walks take the features."""
    return np.array(
        [np.random.default_rng([seed, 3, n]).permutation(features) for n in range(draws)]
    )


def pair_shares(
    runner: Runner, pool: Pool, orders: np.ndarray, estimator: str = "swaps"
) -> np.ndarray:
    """The (draw, feature, row, output) shares of any rows and donors, by the fastest route."""
    exact = runner.exact_shares(pool)
    return shares_of(around_steps(runner.walk(pool, orders), orders)) if exact is None else exact


def around_steps(walks: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """The predictions before and after each feature's step.

    Returns (draw, feature, way, 2, row, output).
    """
    steps = np.argsort(orders, axis=1)[:, :, None, None] + np.arange(2)
    return walks[np.arange(len(orders))[:, None, None, None], np.arange(2)[:, None], steps]


def shares_of(around: np.ndarray) -> np.ndarray:
    """The mean of the two ways, of which the first leads away from the row."""
    steps = around[:, :, :, 1] - around[:, :, :, 0]
    return (steps[:, :, 1] - steps[:, :, 0]) / 2
