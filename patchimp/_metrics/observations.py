"""Observations with their weights: how a metric's terms are summed over points.

Sums are NumPy's own along the last axis, which round each case alike wherever it stands in a
batch. BLAS does not, and equal predictions must get equal skill.
"""

from functools import cached_property

import numpy as np


class Observations:
    """Values or class numbers, and weights, each shaped (point,)."""

    def __init__(self, observed: np.ndarray, weights: np.ndarray) -> None:
        self.observed = observed
        self.weights = weights
        self.total = weights.sum()
        self.unweighted = bool((weights == 1).all())

    def mean(self, terms: np.ndarray) -> np.ndarray:
        """The weighted mean over the last axis."""
        return self._weighted(terms).sum(axis=-1) / self.total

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
    def class_members(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the absences and of the presences."""
        return np.flatnonzero(~self.present), np.flatnonzero(self.present)

    @cached_property
    def class_weights(self) -> np.ndarray:
        """The weights of the absences and of the presences, (2, point), 0 for the other class."""
        return self.weights * np.stack([~self.present, self.present])

    def _weighted(self, terms: np.ndarray) -> np.ndarray:
        return terms if self.unweighted else terms * self.weights
