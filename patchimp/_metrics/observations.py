"""Observations with their weights: how a metric's terms are summed over points.

Sums are NumPy's own along the last axis, which round each case alike wherever it stands in a
batch. BLAS does not, and equal predictions must get equal skill.
"""

from functools import cached_property

import numpy as np


class Observations:
    """The observed values or class numbers of one target, and their weights, each shaped (point,).

    Of two classes, the first is called the absences and the second the presences.
    """

    def __init__(self, observed: np.ndarray, weights: np.ndarray) -> None:
        """Keep one target's (point,) values or class numbers, and the points' weights."""
        self.observed = observed
        self.weights = weights
        self.total_weight = weights.sum()
        self.is_unweighted = bool((weights == 1).all())

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted mean of (..., point) values over the points."""
        return self._weighted(values).sum(axis=-1) / self.total_weight

    @cached_property
    def deviations(self) -> np.ndarray:
        """The observed values less their mean, so that a large offset costs no precision."""
        return self.observed - np.average(self.observed, weights=self.weights)

    @cached_property
    def mean_deviation(self) -> np.ndarray:
        """The weighted mean of `deviations`: 0, or for a jackknife one for each deletion."""
        return self.mean(self.deviations)

    @cached_property
    def variance(self) -> np.ndarray:
        """The weighted variance of the observed values; for a jackknife, after each deletion."""
        return self.mean(np.square(self.deviations)) - np.square(self.mean_deviation)

    @cached_property
    def is_presence(self) -> np.ndarray:
        """Whether each point is of the second of two classes."""
        return self.observed == 1

    @cached_property
    def class_members(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the absences, and those of the presences."""
        return np.flatnonzero(~self.is_presence), np.flatnonzero(self.is_presence)

    @cached_property
    def class_weights(self) -> np.ndarray:
        """The weights of the absences and of the presences, (2, point); 0 in the other class."""
        return self.weights * np.stack([~self.is_presence, self.is_presence])

    def _weighted(self, values: np.ndarray) -> np.ndarray:
        """Multiply (..., point) values by the points' weights."""
        return values if self.is_unweighted else values * self.weights
