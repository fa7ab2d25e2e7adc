"""Each feature's share of the squared error that a model explains (Covert and others, 2020)."""

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._methods.shapley.donor_graph import DonorGraph

_VALUES_IN_CACHE = 1 << 13


def sage_terms(
    graph: DonorGraph,
    orders: np.ndarray,
    values: np.ndarray,
    features: slice,
    around: np.ndarray,
    observed: np.ndarray,
    predicted: np.ndarray,
) -> np.ndarray:
    """The (feature, draw, row, output) fall in each row's loss as each of some features joins.

    ``values`` are all features' Shapley values as (feature, row, output), ``orders`` are
    `orders_walked`, and ``around`` is the chosen features' part of `around_steps`.
    """
    chosen, total = values[features], values.sum(axis=0)
    terms = np.zeros((len(chosen), graph.draws, *observed.shape), around.dtype)
    for turn, draw in np.ndindex(orders.shape[:2]):
        before = _sums_before(values, orders[turn, draw], features)
        for some in even_slices(len(chosen), _VALUES_IN_CACHE // observed.size):
            first = np.stack([before[some], before[some] + chosen[some]], axis=1)
            away, back = around[draw, some, turn].swapaxes(0, 1)
            # A row lacks the order's first features as it walks away, and its last on the way back.
            ring = graph.donors[draw], graph.takers[draw], observed, predicted
            losses = _loss(back, away, total - first, *ring) - _loss(away, back, first, *ring)
            terms[some, draw] += (losses[:, 0] - losses[:, 1]) / (2 * len(orders))
    return terms


def _sums_before(values: np.ndarray, order: np.ndarray, features: slice) -> np.ndarray:
    """For each chosen feature, the sum of the values of those that precede it."""
    before, passed = np.empty_like(values[features]), np.zeros_like(values[0])
    for feature in order.tolist():
        if features.start <= feature < features.stop:
            before[feature - features.start] = passed
        passed += values[feature]
    return before


def _loss(
    kept: np.ndarray,
    lent: np.ndarray,
    lacking: np.ndarray,
    donors: np.ndarray,
    takers: np.ndarray,
    observed: np.ndarray,
    predicted: np.ndarray,
) -> np.ndarray:
    """An unbiased squared error of a coalition's mean prediction over all donors.

    One donor would add its own noise to the loss. But a row meets two: the coalition is ``kept``
    beside its donor's other features, and ``lent`` to the row that takes from it. What the
    ``lacking`` features of either add on average is known, and is removed.
    """
    size = len(donors)
    one = kept - lacking.take(donors, axis=-2)
    other = (lent - lacking).take(takers, axis=-2)
    # The row itself is one of the donors in the mean, and the two are distinct among the others.
    mean = (one + other) * ((size - 1) / (2 * size)) + (predicted - lacking) / size
    return (observed - mean) ** 2 - (one - other) ** 2 * ((size - 1) * (size - 3) / (2 * size) ** 2)
