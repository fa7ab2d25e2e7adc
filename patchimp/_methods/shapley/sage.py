"""Each feature's share of the squared error that a model explains (Covert and others, 2020)."""

import numpy as np

from patchimp._methods.shapley.rings import Rings


def sage_terms(
    rings: Rings,
    orders: np.ndarray,
    values: np.ndarray,
    features: np.ndarray,
    around: np.ndarray,
    observed: np.ndarray,
) -> np.ndarray:
    """The (feature, draw, row, output) fall in each row's loss as each of some features joins.

    ``values`` are all features' Shapley values as (feature, row, output), and ``around`` is the
    chosen features' part of `around_steps`. A coalition's prediction is a mean over donors. A row
    meets two for each coalition, so the product of the two errors is an unbiased squared error.
    """
    terms = np.empty((len(features), rings.draws, *observed.shape), around.dtype)
    total = values.sum(axis=0)
    for draw, order in enumerate(orders):
        donors, takers = rings.donors[draw], rings.takers[draw]
        slots = {feature: slot for slot, feature in enumerate(features.tolist())}
        passed = np.zeros_like(total)  # the values of the features so far
        for feature in order.tolist():
            before, passed = passed, passed + values[feature]
            if (slot := slots.get(feature)) is None:
                continue
            # What a donor's features add on average is known, and is only noise here.
            first = np.stack([before, passed])
            last = total - first
            away, back = around[draw, slot]
            lacking_last = (observed - back + last.take(donors, 1)) * (
                observed - (away - last).take(takers, 1)
            )
            lacking_first = (observed - away + first.take(donors, 1)) * (
                observed - (back - first).take(takers, 1)
            )
            losses = lacking_last - lacking_first
            terms[slot, draw] = (losses[0] - losses[1]) / 2
    return terms
