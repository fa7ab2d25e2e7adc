"""A sample of (recipient, donor) pairs, with each cluster and then each pair left out in turn."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from patchimp._metrics.contests import ContestsInClusters, standings_of, wins_of_pairs
from patchimp._metrics.observations import Observations

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ROUNDING = 1e-10  # a smaller share of a sum is what subtracting all of its terms leaves behind


class Jackknife(Observations):
    """A sample whose metrics have one value for each deletion, on their last axis.

    First, for each cluster of each of the ``clusterings``, go the pairs whose recipient or donor
    is in it. Then each pair goes alone. A clustering is its number of clusters, and the cluster of
    each pair's recipient and donors, shaped (role, pair).
    """

    def __init__(
        self,
        observed: np.ndarray,
        weights: np.ndarray,
        clusterings: Sequence[tuple[int, np.ndarray]],
    ) -> None:
        """Prepare the deletions from (pair,) observations: of each cluster, then of each pair.

        Each of the ``clusterings`` is a count of clusters, and the (role, pair) cluster of each
        pair's recipient and donors. A pair is deleted with the cluster of any of its roles.
        """
        from scipy.sparse import vstack

        super().__init__(observed, weights)
        memberships = [_membership(*clustering) for clustering in clusterings]
        # For each clustering, (pair,): the number of clusters that a pair is in, less one.
        self.extra_cluster_counts = [membership.sum(axis=0) - 1.0 for membership in memberships]
        self._membership = vstack(memberships, format="csr")  # (cluster, pair)
        self._weight_after_deletion = self._sums_left(weights)

    def keeps_points(self) -> np.ndarray:
        """Tell, for each deletion, whether it leaves any pair."""
        return self._weight_after_deletion > _ROUNDING * self.total_weight

    def keeps_variation(self) -> np.ndarray:
        """Tell, for each deletion, whether it leaves two values or classes of the target."""
        with np.errstate(all="ignore"):
            varies = self.variance > _ROUNDING * np.square(self.deviations).mean()
        return self.keeps_points() & varies

    def mean(self, pair_values: np.ndarray) -> np.ndarray:
        """Return the weighted mean of (pair,) values that each deletion leaves, as (deletion,)."""
        sums_left = self._sums_left(self._weighted(pair_values.ravel()))
        return np.divide(sums_left, self._weight_after_deletion, out=sums_left)

    def area_under_curve(self, scores: np.ndarray) -> np.ndarray:
        """Return the AUC that each deletion leaves of one case's (pair,) scores.

        A contest compares a presence with an absence, and is a win if the presence scores higher.
        The AUC is the weight of the wins over that of all contests. The standings are integers that
        sort as the scores do, and ``self._membership`` is (cluster, pair).
        """
        standings = standings_of(scores.ravel(), self)  # (pair,)
        wins = wins_of_pairs(standings, self)  # (pair,)
        # Each win is listed twice, under its presence and its absence, and goes with either.
        wins_left = self._sums_left(wins) - wins.sum() / 2  # (deletion,)
        # So one between two members of a cluster has been taken off twice.
        n_clusters = self._membership.shape[0]
        wins_left[:n_clusters] += self._contests_in_clusters.wins(standings)
        return wins_left / self._contest_weight_left

    @cached_property
    def _contests_in_clusters(self) -> ContestsInClusters:
        """What counts how often a presence outscores an absence of its own cluster.

        ``self._membership`` is a sparse (cluster, pair) matrix, whose rows list the members.
        """
        return ContestsInClusters(self, self._membership.indices, self._membership.indptr)

    @cached_property
    def _contest_weight_left(self) -> np.ndarray:
        """The AUC's denominator after each deletion: the absences' weight times the presences'."""
        absence_weights, presence_weights = self.class_weights
        return self._sums_left(absence_weights) * self._sums_left(presence_weights)

    def _sums_left(self, pair_values: np.ndarray) -> np.ndarray:
        """Return the sum of (pair,) values without each cluster, and then without each pair.

        ``self._membership`` is (cluster, pair), with 1 where a pair is deleted with a cluster.
        """
        deleted_sums = np.concatenate([self._membership @ pair_values, pair_values])
        return np.subtract(pair_values.sum(), deleted_sums, out=deleted_sums)


def _membership(cluster_count: int, clusters: np.ndarray) -> csr_array:
    """Turn (role, pair) clusters into a (cluster, pair) matrix: 1 where a pair has any role."""
    from scipy.sparse import csr_array

    sorted_clusters = np.sort(clusters, axis=0)
    is_first_role_there = np.diff(sorted_clusters, axis=0, prepend=-1) > 0
    cluster_numbers = sorted_clusters[is_first_role_there]
    _, pair_numbers = np.nonzero(is_first_role_there)
    ones = np.ones(len(pair_numbers))
    return csr_array((ones, (cluster_numbers, pair_numbers)), (cluster_count, clusters.shape[1]))
