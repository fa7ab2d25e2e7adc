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
    """Return an integer for each of a sample's (pair,) scores that sorts as they do.

    This standing is twice the number of distinct lower scores, plus 1 for a presence.
    """
    order = np.argsort(scores)
    sorted_scores = scores.take(order)
    is_higher = sorted_scores[1:] != sorted_scores[:-1]
    distinct_below = np.zeros(len(scores), np.intp)
    distinct_below[order[1:]] = np.cumsum(is_higher.astype(np.intp))
    return 2 * distinct_below + sample.is_presence


def wins_of_pairs(standings: np.ndarray, sample: Observations) -> np.ndarray:
    """Return each pair's part in the AUC's numerator: the weight of its rightly ordered contests.

    A contest compares a presence with an absence, and weighs as the product of their weights. It is
    won if the presence scores higher, and half won at a tie. The (pair,) ``standings`` are twice
    the rank of the distinct score, plus 1 for a presence.
    """
    n_standings = 2 * (standings.max() // 2 + 1)
    weights = None if sample.is_unweighted else sample.weights  # whole numbers add up faster
    weight_at_standing = np.bincount(standings, weights, n_standings)
    absence_weights = weight_at_standing[0::2]  # (distinct score,)
    presence_weights = weight_at_standing[1::2]
    # An absence's opponents are the presences above it, and a presence's the absences below it.
    twice_opponent_weight = np.empty_like(weight_at_standing)
    twice_opponent_weight[0::2] = (
        2 * (presence_weights.sum() - np.cumsum(presence_weights)) + presence_weights
    )
    twice_opponent_weight[1::2] = 2 * np.cumsum(absence_weights) - absence_weights
    return twice_opponent_weight.take(standings) * (sample.weights / 2)


class ContestsInClusters:
    """The contests between two members of one cluster. A pair can be a member of several.

    All the clusters' members stand in one list. A member's *key* is its cluster's offset plus its
    standing, so a single sort puts every cluster in order of score.
    """

    def __init__(self, sample: Observations, members: np.ndarray, bounds: np.ndarray) -> None:
        """Prepare to sort the pairs of every cluster by score, in one sort of integer keys.

        ``members`` lists each cluster's pairs in turn. ``bounds`` has where each cluster begins in
        that list, and last its end. Each cluster gets its own range of keys, from its offset on.
        """
        self._sample, self._pair_of_member = sample, members.astype(np.intp)
        self._n_clusters, self._keys_per_cluster = len(bounds) - 1, 2 * len(sample.weights)
        n_keys = self._n_clusters * self._keys_per_cluster
        self._key_type = np.uint32 if n_keys < 2**32 else np.uint64
        cluster_offsets = self._keys_per_cluster * np.arange(self._n_clusters, dtype=self._key_type)
        self._key_offsets = cluster_offsets.repeat(np.diff(bounds))  # (member,)

        # Sorting moves no member out of its cluster, so these counts hold for any scores.
        presences_before = _running_total(sample.is_presence[members].astype(np.intp))
        self._presence_bounds = presences_before[bounds]  # in a list of the presences alone
        self._absence_bounds = bounds - self._presence_bounds
        self._presence_ranks = np.arange(self._presence_bounds[-1])  # 0, 1, 2, ...
        self._has_presences = np.diff(self._presence_bounds) > 0  # (cluster,)

    def wins(self, standings: np.ndarray) -> np.ndarray:
        """Return the AUC's numerator among the members of each cluster, as (cluster,).

        That is the summed product of the weights of a presence and an absence that it outscores, a
        tie counting half. The (pair,) ``standings`` are twice the rank of the distinct score, plus
        1 for a presence. A member's key is its standing plus its cluster's offset.
        """
        keys, weights = self._sorted_members(standings.astype(self._key_type))
        is_presence = (keys.astype(np.uint8) & 1).view(bool)
        presence_positions = np.flatnonzero(is_presence)
        absences = _ClassWeights(weights, ~is_presence)
        presences = _ClassWeights(weights, is_presence)

        # First let each presence beat every absence that is listed before it.
        absences_before = presence_positions - self._presence_ranks
        weight_beaten = presences.weighted(absences.weight_of_first(absences_before))
        wins = np.zeros(self._n_clusters)
        first_presences = self._presence_bounds[:-1][self._has_presences]
        wins[self._has_presences] = np.add.reduceat(weight_beaten, first_presences)

        # That included the absences of earlier clusters.
        presence_weight_in_cluster = np.diff(presences.weight_of_first(self._presence_bounds))
        wins -= presence_weight_in_cluster * absences.weight_of_first(self._absence_bounds[:-1])

        # It also counted ties in full. At a tie, an even key is followed by the next odd one.
        tie_positions = 1 + np.flatnonzero((keys[1:] ^ keys[:-1]) == 1)  # each tie's first presence
        tie_keys = keys[tie_positions]
        n_tied_absences = tie_positions - keys.searchsorted(tie_keys - 1)
        n_tied_presences = keys.searchsorted(tie_keys, "right") - tie_positions
        presences_so_far = presence_positions.searchsorted(tie_positions)
        absences_so_far = tie_positions - presences_so_far
        tied_absence_weight = absences.weight_between(
            absences_so_far - n_tied_absences, absences_so_far
        )
        tied_presence_weight = presences.weight_between(
            presences_so_far, presences_so_far + n_tied_presences
        )
        cluster_of_tie = (tie_keys // self._keys_per_cluster).astype(np.intp)
        tied_weight_by_cluster = np.bincount(
            cluster_of_tie, tied_absence_weight * tied_presence_weight, self._n_clusters
        )
        return wins - tied_weight_by_cluster / 2

    def _sorted_members(self, standings: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the clusters' members as sorted keys, and their weights unless all are 1.

        The (pair,) ``standings`` are integers that sort as the scores do. A member's key is its
        pair's standing plus its cluster's offset, which keeps the clusters apart.
        """
        if self._sample.is_unweighted:
            return self._sorted_in_clusters(standings), None
        # Sorting plain numbers is several times as fast as `argsort`, and a rank names its pair.
        pair_of_rank = np.argsort(standings)
        rank_of_pair = np.empty_like(standings)
        rank_of_pair[pair_of_rank] = np.arange(len(standings))
        ranks = (self._sorted_in_clusters(rank_of_pair) - self._key_offsets).astype(np.intp)
        keys = self._key_offsets + standings[pair_of_rank].take(ranks)
        return keys, self._sample.weights[pair_of_rank].take(ranks)

    def _sorted_in_clusters(self, integer_of_pair: np.ndarray) -> np.ndarray:
        """Sort (pair,) integers within each cluster, and return them as (member,) keys.

        A member is a pair in one cluster. Its key is the pair's integer plus the cluster's offset,
        which keeps the clusters apart.
        """
        keys = integer_of_pair.take(self._pair_of_member)
        keys += self._key_offsets
        keys.sort()
        return keys


class _ClassWeights:
    """The weights of one class's members, in the order of the sorted list."""

    def __init__(self, weights: np.ndarray | None, is_of_class: np.ndarray) -> None:
        """Keep the weights of the presences or of the absences, and their running total.

        ``weights`` are those of both classes in order of score, or None if each is 1.
        """
        self._weights = None if weights is None else weights.take(np.flatnonzero(is_of_class))
        self._weight_before = None if self._weights is None else _running_total(self._weights)

    def weighted(self, numbers: np.ndarray) -> np.ndarray:
        """Multiply one number for each member of the class by that member's weight."""
        return numbers if self._weights is None else numbers * self._weights

    def weight_of_first(self, counts: np.ndarray) -> np.ndarray:
        """Return the weight of the first so many members, for each of some counts."""
        return counts if self._weight_before is None else self._weight_before.take(counts)

    def weight_between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the weight of the members from each start up to its stop.

        A member is one of the class's pairs in one cluster. They are sorted by cluster, then score.
        """
        return self.weight_of_first(stops) - self.weight_of_first(starts)


def _running_total(numbers: np.ndarray) -> np.ndarray:
    """Return the sum of the numbers before each position, and last the sum of them all."""
    totals = np.zeros(len(numbers) + 1, numbers.dtype)
    np.cumsum(numbers, out=totals[1:])
    return totals
