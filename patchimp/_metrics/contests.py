"""The parts of an AUC that a jackknife has to take off, for all its deletions at once.

Each presence meets each absence in a *contest*, which weighs as the product of their weights. The
presence *wins* if its score is higher, and wins half if the two tie. The AUC is the share of the
contests that are won.

A pair's *standing* is twice the number of distinct scores below its own, plus 1 for a presence. So
the standings sort as the scores do, with the absences first among equal scores.
"""

import numpy as np

from patchimp._metrics.observations import Observations


def standings_of(scores: np.ndarray, sample: Observations) -> np.ndarray:
    """Return the standing of each of a sample's (pair,) scores."""
    order = np.argsort(scores)
    sorted_scores = scores.take(order)
    is_higher = sorted_scores[1:] != sorted_scores[:-1]
    distinct_below = np.zeros(len(scores), np.intp)
    distinct_below[order[1:]] = np.cumsum(is_higher.astype(np.intp))
    return 2 * distinct_below + sample.is_presence


def wins_of_pairs(standings: np.ndarray, sample: Observations) -> np.ndarray:
    """Return the weight of the won contests that each pair takes part in, on either side."""
    n_standings = 2 * (standings.max() // 2 + 1)
    weights = None if sample.is_unweighted else sample.weights  # whole numbers add up faster
    at_standing = np.bincount(standings, weights, n_standings)
    absences, presences = at_standing[0::2], at_standing[1::2]  # at each distinct score
    twice_opponents = np.empty_like(at_standing)
    twice_opponents[0::2] = 2 * (presences.sum() - np.cumsum(presences)) + presences
    twice_opponents[1::2] = 2 * np.cumsum(absences) - absences
    return twice_opponents.take(standings) * (sample.weights / 2)


class ContestsInClusters:
    """The contests between two members of one cluster. A pair can be a member of several.

    All the clusters' members stand in one list. A member's *key* is its cluster's offset plus its
    standing, so a single sort puts every cluster in order of score.
    """

    def __init__(self, sample: Observations, members: np.ndarray, edges: np.ndarray) -> None:
        """``members`` lists each cluster's pairs in turn, and ``edges`` where each cluster begins.

        The last edge is the end of the list.
        """
        self._sample, self._members = sample, members.astype(np.intp)
        self._n_clusters, self._keys_in_cluster = len(edges) - 1, 2 * len(sample.weights)
        n_keys = self._n_clusters * self._keys_in_cluster
        self._key_type = np.uint32 if n_keys < 2**32 else np.uint64
        cluster_offsets = self._keys_in_cluster * np.arange(self._n_clusters, dtype=self._key_type)
        self._offsets = cluster_offsets.repeat(np.diff(edges))

        # Sorting moves no member out of its cluster, so these counts hold for any scores.
        presences_before = _running_total(sample.is_presence[members].astype(np.intp))
        self._presence_edges = presences_before[edges]  # in a list of the presences alone
        self._absence_edges = edges - self._presence_edges
        self._presence_numbers = np.arange(self._presence_edges[-1])
        self._has_presences = np.diff(self._presence_edges) > 0

    def wins(self, standings: np.ndarray) -> np.ndarray:
        """Return the weight of each cluster's won contests, given each pair's standing."""
        keys, weights = self._sorted_members(standings.astype(self._key_type))
        is_presence = (keys.astype(np.uint8) & 1).view(bool)
        presence_places = np.flatnonzero(is_presence)
        absences = _ClassWeights(weights, ~is_presence)
        presences = _ClassWeights(weights, is_presence)

        # First let each presence beat every absence that is listed before it.
        absences_before = presence_places - self._presence_numbers
        beaten = presences.times(absences.of_first(absences_before))
        wins = np.zeros(self._n_clusters)
        first_presences = self._presence_edges[:-1][self._has_presences]
        wins[self._has_presences] = np.add.reduceat(beaten, first_presences)

        # That included the absences of earlier clusters.
        presences_in_cluster = np.diff(presences.of_first(self._presence_edges))
        wins -= presences_in_cluster * absences.of_first(self._absence_edges[:-1])

        # It also counted ties in full. At a tie, an even key is followed by the next odd one.
        turns = 1 + np.flatnonzero((keys[1:] ^ keys[:-1]) == 1)  # each tie's first presence
        tie_keys = keys[turns]
        n_tied_absences = turns - keys.searchsorted(tie_keys - 1)
        n_tied_presences = keys.searchsorted(tie_keys, "right") - turns
        presences_so_far = presence_places.searchsorted(turns)
        absences_so_far = turns - presences_so_far
        tied_absences = absences.between(absences_so_far - n_tied_absences, absences_so_far)
        tied_presences = presences.between(presences_so_far, presences_so_far + n_tied_presences)
        cluster_of_tie = (tie_keys // self._keys_in_cluster).astype(np.intp)
        ties = np.bincount(cluster_of_tie, tied_absences * tied_presences, self._n_clusters)
        return wins - ties / 2

    def _sorted_members(self, standings: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the members' keys in rising order, and their weights unless all are 1."""
        if self._sample.is_unweighted:
            return self._sorted_in_clusters(standings), None
        # Sorting plain numbers is several times as fast as `argsort`, and a rank names its pair.
        pair_of_rank = np.argsort(standings)
        rank_of_pair = np.empty_like(standings)
        rank_of_pair[pair_of_rank] = np.arange(len(standings))
        ranks = (self._sorted_in_clusters(rank_of_pair) - self._offsets).astype(np.intp)
        keys = self._offsets + standings[pair_of_rank].take(ranks)
        return keys, self._sample.weights[pair_of_rank].take(ranks)

    def _sorted_in_clusters(self, of_pairs: np.ndarray) -> np.ndarray:
        """Give each member its pair's number plus its cluster's offset, and sort those."""
        keys = of_pairs.take(self._members)
        keys += self._offsets
        keys.sort()
        return keys


class _ClassWeights:
    """The weights of one class's members, in the order of the sorted list."""

    def __init__(self, weights: np.ndarray | None, is_of_class: np.ndarray) -> None:
        """``weights`` are those of all the members, or None if each is 1."""
        self._weights = None if weights is None else weights.take(np.flatnonzero(is_of_class))
        self._before = None if self._weights is None else _running_total(self._weights)

    def times(self, terms: np.ndarray) -> np.ndarray:
        """Multiply one term for each member by its weight."""
        return terms if self._weights is None else terms * self._weights

    def of_first(self, counts: np.ndarray) -> np.ndarray:
        """Return the weight of the first so many members, for each of some counts."""
        return counts if self._before is None else self._before.take(counts)

    def between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the weight of the members from each start up to its stop."""
        return self.of_first(stops) - self.of_first(starts)


def _running_total(numbers: np.ndarray) -> np.ndarray:
    """Return the sum of the numbers before each position, and last the sum of them all."""
    totals = np.zeros(len(numbers) + 1, numbers.dtype)
    np.cumsum(numbers, out=totals[1:])
    return totals
