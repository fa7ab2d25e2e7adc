"""A sample of (recipient, donor) pairs, with each cluster and then each pair left out in turn."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from patchimp._metrics.observations import Observations

_ROUNDING = 1e-10


class Jackknife(Observations):
    """A metric of this sample has one value for each deletion, on its last axis.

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
        from scipy.sparse import csr_array, vstack

        super().__init__(observed, weights)
        members = []
        self.repeats = []  # for each clustering, how many clusters beyond one a pair leaves with
        for count, roles in clusterings:
            roles = np.sort(roles, axis=0)
            distinct = np.diff(roles, axis=0, prepend=-1) > 0
            places = roles[distinct], np.nonzero(distinct)[1]
            members.append(csr_array((np.ones(distinct.sum()), places), (count, len(observed))))
            self.repeats.append(distinct.sum(axis=0) - 1.0)
        self._members = vstack(members, format="csr")
        self._weight_left = self._sums_left(weights)

    def keeps_points(self) -> np.ndarray:
        """Whether each deletion leaves any pair."""
        return self._weight_left > _ROUNDING * self.total

    def keeps_variation(self) -> np.ndarray:
        """Whether each deletion leaves at least two values or classes of the target."""
        with np.errstate(all="ignore"):
            varies = self.variance > _ROUNDING * np.square(self.deviations).mean()
        return self.keeps_points() & varies

    def mean(self, terms: np.ndarray) -> np.ndarray:
        """Of one case, shaped (pair,) or (1, pair)."""
        sums = self._sums_left(self._weighted(terms.ravel()))
        return np.divide(sums, self._weight_left, out=sums)

    def area_under_curve(self, scores: np.ndarray) -> np.ndarray:
        order = np.argsort(scores.ravel())
        ascending, ranks = scores.ravel()[order], np.empty(len(order), np.intp)
        ranks[order] = ties = np.cumsum(np.diff(ascending, prepend=ascending[0]) != 0)
        absent, present = self.class_weights
        won = present * _weight_below(absent, ranks)
        lost = absent * (present.sum() - _weight_below(present, ranks))
        # A deletion takes its members' contests with it; those among them were taken twice.
        wins = self._sums_left(won + lost) - won.sum()
        wins[: self._members.shape[0]] += self._wins_inside_clusters(order, ties)
        return wins / self._contests_left

    @cached_property
    def _contests_left(self) -> np.ndarray:
        absent, present = self.class_weights
        return self._sums_left(absent) * self._sums_left(present)

    def _sums_left(self, terms: np.ndarray) -> np.ndarray:
        deleted = np.concatenate([self._members @ terms, terms])
        return np.subtract(terms.sum(), deleted, out=deleted)

    @cached_property
    def _clusters_of_pairs(self) -> Any:
        return self._members.T.astype(bool).tocsr()

    def _wins_inside_clusters(self, order: np.ndarray, ties: np.ndarray) -> np.ndarray:
        """From the pairs in order of score, and the numbers of their runs of equal scores."""
        # Transposing is a counting sort: it lists each cluster's pairs, still in order of score.
        listed = self._clusters_of_pairs[order].tocsc()
        place, starts = listed.indices.astype(np.intp), listed.indptr
        # Running weights of each class, of which a cluster's own are a stretch.
        absent, present = running = np.zeros((2, len(place) + 1))
        for weights, total in zip(self.class_weights, running, strict=True):
            np.cumsum(weights[order][place], out=total[1:])
        ties = ties[place]
        is_edge = np.ones(len(place) + 1, bool)
        np.not_equal(ties[1:], ties[:-1], out=is_edge[1:-1])
        is_edge[starts] = True
        edges = np.flatnonzero(is_edge)
        below = absent[edges]
        of_runs = np.append(np.diff(present[edges]) * (below[:-1] + below[1:]), 0)
        wins = np.add.reduceat(of_runs, np.searchsorted(edges, starts[:-1])) / 2
        return np.where(np.diff(starts), wins - absent[starts[:-1]] * np.diff(present[starts]), 0)


def _weight_below(weights: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """For each item, the weight of those in earlier runs and half of that in its own."""
    of_run = np.bincount(ties, weights)
    return (np.cumsum(of_run) - of_run / 2)[ties]
