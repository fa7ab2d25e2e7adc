"""Observations with their weights: how a metric's terms are summed over points.

Sums are NumPy's own along the last axis, which round each case alike wherever it stands in a
batch. BLAS does not, and equal predictions must get equal skill.
"""

from functools import cached_property

import numpy as np


class Sample:
    """Values or class numbers, and weights, each shaped (point,)."""

    def __init__(self, observed: np.ndarray, weights: np.ndarray) -> None:
        self.observed = observed
        self.weights = weights
        self.total = weights.sum()
        self.unweighted = bool((weights == 1).all())

    def mean(self, terms: np.ndarray) -> np.ndarray:
        """The weighted mean over the last axis."""
        return self._weighted(terms).sum(axis=-1) / self.total

    def area_under_curve(self, scores: np.ndarray) -> np.ndarray:
        """For each row of scores, the chance that a presence outscores an absence."""
        if self.unweighted and scores.min() >= 0:
            wins = [self._count_wins(case) for case in scores]
        else:
            wins = [self._weigh_wins(case) for case in scores]
        return np.array(wins) / self.class_weights.sum(axis=1).prod()

    @cached_property
    def deviations(self) -> np.ndarray:
        """Centred, so that a large offset costs no precision."""
        return self.observed - np.average(self.observed, weights=self.weights)

    @cached_property
    def mean_deviation(self) -> np.ndarray:
        return self.mean(self.deviations)

    @cached_property
    def variance(self) -> np.ndarray:
        return self.mean(np.square(self.deviations)) - np.square(self.mean_deviation)

    @cached_property
    def present(self) -> np.ndarray:
        return self.observed == 1

    @cached_property
    def class_weights(self) -> np.ndarray:
        """The weights of the absences and of the presences, (2, point), 0 for the other class."""
        return self.weights * np.stack([~self.present, self.present])

    def _weighted(self, terms: np.ndarray) -> np.ndarray:
        return terms if self.unweighted else terms * self.weights

    def _count_wins(self, scores: np.ndarray) -> float:
        # Non-negative floats sort as their bits do. Trading the sign bit for a last bit that
        # holds the class lets one plain sort, far quicker than an argsort, rank the presences.
        keys = scores.view(f"u{scores.itemsize}") << 1
        keys |= self.present
        keys.sort()
        ranks = np.flatnonzero((keys & 1).astype(bool))
        wins = ranks.sum() - len(ranks) * (len(ranks) - 1) // 2
        # A tie of both classes has its absences first, and was counted as won instead of drawn.
        ties = np.flatnonzero((keys[1:] ^ keys[:-1]) == 1) + 1
        absences = ties - np.searchsorted(keys, keys[ties - 1])
        presences = np.searchsorted(keys, keys[ties], side="right") - ties
        return wins - (absences * presences).sum() / 2

    def _weigh_wins(self, scores: np.ndarray) -> float:
        order = np.argsort(scores)
        absent, present = self.class_weights.take(order, axis=1)
        return (present * weight_below(absent, tie_numbers(scores[order]))).sum()


def tie_numbers(ascending: np.ndarray) -> np.ndarray:
    """Number the runs of equal values from 0."""
    return np.concatenate([[0], np.cumsum(ascending[1:] != ascending[:-1])])


def weight_below(weights: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """For each item, the weight of those in earlier runs and half of that in its own."""
    of_run = np.bincount(ties, weights)
    return (np.cumsum(of_run) - of_run / 2)[ties]
