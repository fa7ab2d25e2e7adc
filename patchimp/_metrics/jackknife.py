"""A sample of (recipient, donor) pairs, with each cluster and then each pair left out in turn."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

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
        from scipy.sparse import vstack

        super().__init__(observed, weights)
        memberships = [_membership(*clustering) for clustering in clusterings]
        # For each clustering, with how many clusters beyond the first each pair is deleted.
        self.repeats = [membership.sum(axis=0) - 1.0 for membership in memberships]
        self._membership = vstack(memberships, format="csr")  # (cluster, pair)
        self._weight_left = self._sums_left(weights)

    def keeps_points(self) -> np.ndarray:
        """Tell, for each deletion, whether it leaves any pair."""
        return self._weight_left > _ROUNDING * self.total_weight

    def keeps_variation(self) -> np.ndarray:
        """Tell, for each deletion, whether it leaves two values or classes of the target."""
        with np.errstate(all="ignore"):
            varies = self.variance > _ROUNDING * np.square(self.deviations).mean()
        return self.keeps_points() & varies

    def mean(self, terms: np.ndarray) -> np.ndarray:
        """Return the weighted mean that each deletion leaves of one case's (pair,) terms."""
        sums_left = self._sums_left(self._weighted(terms.ravel()))
        return np.divide(sums_left, self._weight_left, out=sums_left)

    def area_under_curve(self, scores: np.ndarray) -> np.ndarray:
        """Return the AUC that each deletion leaves of one case's (pair,) scores.

        Each presence meets each absence in a *contest*, which weighs as the product of their
        weights. The presence *wins* if its score is higher, and wins half if the two tie. The AUC
        is the share of the contests that are won.
        """
        order = np.argsort(scores.ravel())
        sorted_scores = scores.ravel()[order]
        # A level is the position of a score among the distinct scores.
        sorted_levels = np.cumsum(np.diff(sorted_scores, prepend=sorted_scores[0]) != 0)
        levels = np.empty(len(order), np.intp)
        levels[order] = sorted_levels

        absence_weights, presence_weights = self.class_weights
        wins_by_presence = presence_weights * _weight_below(absence_weights, levels)
        presence_weight_above = presence_weights.sum() - _weight_below(presence_weights, levels)
        wins_over_absence = absence_weights * presence_weight_above

        # Each win is listed twice, under its presence and its absence, and goes with either.
        wins_left = self._sums_left(wins_by_presence + wins_over_absence) - wins_by_presence.sum()
        # So one between two members of a cluster has been taken off twice.
        cluster_count = self._membership.shape[0]
        wins_left[:cluster_count] += self._wins_inside_clusters(order, sorted_levels)
        return wins_left / self._contests_left

    @cached_property
    def _contests_left(self) -> np.ndarray:
        absence_weights, presence_weights = self.class_weights
        return self._sums_left(absence_weights) * self._sums_left(presence_weights)

    def _sums_left(self, terms: np.ndarray) -> np.ndarray:
        """Return the sum of (pair,) terms that each deletion leaves."""
        deleted_sums = np.concatenate([self._membership @ terms, terms])
        return np.subtract(terms.sum(), deleted_sums, out=deleted_sums)

    @cached_property
    def _clusters_of_pairs(self) -> csr_array:
        """The membership as a (pair, cluster) mask."""
        return self._membership.T.astype(bool).tocsr()

    def _wins_inside_clusters(self, order: np.ndarray, sorted_levels: np.ndarray) -> np.ndarray:
        """Return, for each cluster, the weight of the contests won among its own pairs.

        ``order`` sorts the pairs by score, and ``sorted_levels`` numbers their distinct scores in
        that order.
        """
        # Transposing is a counting sort. It makes one list of members, cluster after cluster, each
        # in order of score.
        by_cluster = self._clusters_of_pairs[order].tocsc()
        member_ranks = by_cluster.indices.astype(np.intp)  # positions in `order`
        cluster_edges = by_cluster.indptr
        cluster_starts = cluster_edges[:-1]

        absence_weights, presence_weights = self.class_weights
        absences_before = _running_total(absence_weights[order][member_ranks])
        presences_before = _running_total(presence_weights[order][member_ranks])

        # A run is a stretch of the list whose members share their cluster and their score.
        member_levels = sorted_levels[member_ranks]
        is_run_edge = np.ones(len(member_ranks) + 1, bool)
        np.not_equal(member_levels[1:], member_levels[:-1], out=is_run_edge[1:-1])
        is_run_edge[cluster_edges] = True
        run_edges = np.flatnonzero(is_run_edge)

        # A run's presences beat all the absences listed before it, and half of those within it.
        absences_at_edges = absences_before[run_edges]
        twice_beaten = absences_at_edges[:-1] + absences_at_edges[1:]
        twice_run_wins = np.diff(presences_before[run_edges]) * twice_beaten
        twice_run_wins = np.append(twice_run_wins, 0)  # where empty clusters at the end start
        first_runs = np.searchsorted(run_edges, cluster_starts)
        wins = np.add.reduceat(twice_run_wins, first_runs) / 2

        # That also counted the absences of the clusters that are listed earlier.
        cluster_presences = np.diff(presences_before[cluster_edges])
        wins -= absences_before[cluster_starts] * cluster_presences
        has_members = np.diff(cluster_edges) > 0
        return np.where(has_members, wins, 0)


def _membership(cluster_count: int, clusters: np.ndarray) -> csr_array:
    """Turn (role, pair) clusters into a (cluster, pair) matrix: 1 where a pair has any role."""
    from scipy.sparse import csr_array

    sorted_clusters = np.sort(clusters, axis=0)
    is_first_role_there = np.diff(sorted_clusters, axis=0, prepend=-1) > 0
    cluster_numbers = sorted_clusters[is_first_role_there]
    _, pair_numbers = np.nonzero(is_first_role_there)
    ones = np.ones(len(pair_numbers))
    return csr_array((ones, (cluster_numbers, pair_numbers)), (cluster_count, clusters.shape[1]))


def _running_total(weights: np.ndarray) -> np.ndarray:
    """Return the sum of the weights before each position, and last the sum of them all."""
    totals = np.zeros(len(weights) + 1)
    np.cumsum(weights, out=totals[1:])
    return totals


def _weight_below(weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return, for each pair, the weight at lower levels of score and half of that at its own."""
    level_weights = np.bincount(levels, weights)
    below_level = np.cumsum(level_weights) - level_weights / 2
    return below_level[levels]
