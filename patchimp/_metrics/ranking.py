"""The metrics of two classes that need no probabilities, from one sort of each case's scores."""

from typing import Literal, NamedTuple

import numpy as np

from patchimp._metrics.observations import Observations

# The Boyce index slides a window along the scores' range, as in Hirzel et al. (2006). These are
# shares of that range.
_BOYCE_WIDTH = 0.1
_BOYCE_STARTS = np.linspace(0, 1 - _BOYCE_WIDTH, 101)
# A score on an edge, as a forest's votes often are, is inside however it was rounded.
_BOYCE_SLACK = 1e-7
_BOYCE_DECIMALS = 10  # to which two windows' shares must agree to be a tie


class _ClassScores:
    """The scores of one class, (case, member), in rising order, with their weights if they vary."""

    def __init__(self, scores: np.ndarray, weights: np.ndarray | None) -> None:
        self.scores, self.weights = scores, weights
        case_count, member_count = scores.shape
        if weights is not None:
            self._weight_before = np.zeros((case_count, member_count + 1))
            np.cumsum(weights, axis=1, out=self._weight_before[:, 1:])
        self.total_weight = self.weight_of_lowest(np.full((case_count, 1), member_count))

    def count_below(
        self, limits: np.ndarray, side: Literal["left", "right"] = "left"
    ) -> np.ndarray:
        """Count the members below each of the (case, limit) scores; "right" also counts ties."""
        counts = [
            case_scores.searchsorted(case_limits, side)
            for case_scores, case_limits in zip(self.scores, limits, strict=True)
        ]
        return np.array(counts)

    def weight_of_lowest(self, counts: np.ndarray) -> np.ndarray:
        """Return the weight of the lowest-scoring members, for each of (case, ...) counts."""
        if self.weights is None:
            return counts
        return np.take_along_axis(self._weight_before, counts, axis=1)

    def mean(self, terms: np.ndarray) -> np.ndarray:
        """Return the weighted mean of (case, member) terms for each case."""
        weighted_terms = terms if self.weights is None else terms * self.weights
        return weighted_terms.sum(axis=1) / self.total_weight[:, 0]


class _SortedClasses(NamedTuple):
    absences: _ClassScores
    presences: _ClassScores
    absences_below: np.ndarray  # (case, presence): how many absences score lower


class Ranking:
    """The (case, point) scores of a sample, sorted. Each metric has one value for each case.

    The score of each presence serves as a threshold, from which on a point is called a presence.
    """

    def __init__(self, sample: Observations, scores: np.ndarray) -> None:
        if sample.is_unweighted and not scores.min() < 0:
            sorted_classes = _sort_together(scores, sample.is_presence)
        else:
            sorted_classes = _sort_apart(scores, sample)
        self.absences, self.presences, self._absences_below = sorted_classes
        # Both are weights at each threshold, shaped (case, presence).
        self._true_negatives = self.absences.weight_of_lowest(self._absences_below)
        self._false_negatives = self.presences.weight_of_lowest(_count_lower(self.presences.scores))

    def auc(self) -> np.ndarray:
        """Return the chance that a presence outscores an absence, a tie counting half."""
        absences, thresholds = self.absences, self.presences.scores
        weight_below = weight_not_above = self._true_negatives
        # Ties are costly to count, so look first at the next absence up from each presence.
        flat_positions = self._absences_below + _row_starts(absences.scores)
        next_absence_scores = absences.scores.take(flat_positions, mode="clip")
        if (next_absence_scores == thresholds).any():
            weight_not_above = absences.weight_of_lowest(absences.count_below(thresholds, "right"))
        twice_beaten = self.presences.mean(weight_below + weight_not_above)
        return twice_beaten / (2 * absences.total_weight[:, 0])

    def tss(self) -> np.ndarray:
        """Return sensitivity + specificity - 1, at the threshold that makes it largest."""
        absence_weight, presence_weight = self.absences.total_weight, self.presences.total_weight
        numerators = self._true_negatives * presence_weight - self._false_negatives * absence_weight
        return numerators.max(axis=1) / (absence_weight * presence_weight)[:, 0]

    def average_precision(self) -> np.ndarray:
        """Return the mean, over the presences, of the precision at that presence's score."""
        true_positives = self.presences.total_weight - self._false_negatives
        false_positives = self.absences.total_weight - self._true_negatives
        return self.presences.mean(true_positives / (true_positives + false_positives))

    def boyce(self) -> np.ndarray:
        """Return the rank correlation between a window's place and its share of presences."""
        shares = self._shares_of_presences()
        # A run of windows with one share counts once, as in ecospat; empty ones are passed over.
        window_numbers = np.arange(shares.shape[1])
        latest_filled = np.maximum.accumulate(np.where(np.isnan(shares), 0, window_numbers), axis=1)
        previous_shares = np.take_along_axis(shares, latest_filled[:, :-1], axis=1)
        later_shares = shares[:, 1:]
        later_shares[later_shares == previous_shares] = np.nan
        return _rank_trend(shares)

    def _shares_of_presences(self) -> np.ndarray:
        """Return the presences' share of each Boyce window, (case, window); NaN if it is empty.

        These shares rank as the index's ratios of predicted to expected frequency do.
        """
        absences, presences = self.absences, self.presences
        lowest = np.minimum(absences.scores[:, :1], presences.scores[:, :1]).astype(float)
        highest = np.maximum(absences.scores[:, -1:], presences.scores[:, -1:]).astype(float)

        def score_at(shares_of_range: np.ndarray) -> np.ndarray:
            return (lowest + (highest - lowest) * shares_of_range).astype(presences.scores.dtype)

        starts = score_at(_BOYCE_STARTS - _BOYCE_SLACK)
        stops = np.nextafter(score_at(_BOYCE_STARTS + _BOYCE_WIDTH + _BOYCE_SLACK), np.inf)
        edges = np.hstack([starts, stops])  # so that one search finds both

        def weight_in_windows(members: _ClassScores) -> np.ndarray:
            below_edges = members.weight_of_lowest(members.count_below(edges))
            window_count = len(_BOYCE_STARTS)
            return below_edges[:, window_count:] - below_edges[:, :window_count]

        absence_weight, presence_weight = weight_in_windows(absences), weight_in_windows(presences)
        with np.errstate(invalid="ignore"):
            return (presence_weight / (presence_weight + absence_weight)).round(_BOYCE_DECIMALS)


def _sort_apart(scores: np.ndarray, sample: Observations) -> _SortedClasses:
    """Sort the (case, point) scores of each class by themselves, with their weights."""

    def sort_class(members: np.ndarray) -> _ClassScores:
        member_scores = scores.take(members, axis=1)
        if sample.is_unweighted:
            return _ClassScores(np.sort(member_scores), None)
        order = np.argsort(member_scores)
        sorted_scores = np.take_along_axis(member_scores, order, axis=1)
        return _ClassScores(sorted_scores, sample.weights[members][order])

    absences, presences = map(sort_class, sample.class_members)
    return _SortedClasses(absences, presences, absences.count_below(presences.scores))


def _sort_together(scores: np.ndarray, is_presence: np.ndarray) -> _SortedClasses:
    """Sort both classes at once, which is faster, if no score is negative and all weigh the same.

    Non-negative floats sort as their bits do. Trading the sign bit for a last bit that holds the
    class lets one plain sort order both classes and place the presences among the absences.
    """
    keys = scores.view(f"u{scores.itemsize}") << 1
    keys |= ~is_presence
    keys.sort()
    is_absence = (keys.astype(np.uint8) & 1).view(bool)
    keys >>= 1
    sorted_scores = keys.view(scores.dtype)

    # These are positions in the flattened scores, shaped (case, member).
    absence_positions = np.flatnonzero(is_absence).reshape(len(scores), -1)
    presence_positions = np.flatnonzero(~is_absence).reshape(len(scores), -1)
    points_below = presence_positions - _row_starts(sorted_scores)
    presences_below = np.arange(presence_positions.shape[1])
    return _SortedClasses(
        absences=_ClassScores(sorted_scores.take(absence_positions), None),
        presences=_ClassScores(sorted_scores.take(presence_positions), None),
        absences_below=points_below - presences_below,
    )


def _row_starts(matrix: np.ndarray) -> np.ndarray:
    """Return where each row of a matrix starts once it is flattened, as a column."""
    return matrix.shape[1] * np.arange(len(matrix))[:, None]


def _count_lower(sorted_scores: np.ndarray) -> np.ndarray:
    """Count, for each of the rising (case, member) scores, those of its case that are lower."""
    counts = np.broadcast_to(np.arange(sorted_scores.shape[1]), sorted_scores.shape)
    ties_previous = sorted_scores[:, 1:] == sorted_scores[:, :-1]
    if not ties_previous.any():
        return counts
    # Tied scores all take the count of the first of them.
    counts = counts.copy()
    counts[:, 1:][ties_previous] = 0
    return np.maximum.accumulate(counts, axis=1, out=counts)


def tss_terms(sample: Observations, scores: np.ndarray) -> np.ndarray:
    """Return each point's term in one case's TSS, which is the weighted mean of these terms.

    The threshold is the best one for the whole sample. The mean of the terms that a deletion
    leaves is the TSS of what is left, to first order.
    """
    _, levels = np.unique(scores.ravel(), return_inverse=True)
    absence_weights, presence_weights = sample.class_weights

    def share_from_each_level_up(weights: np.ndarray) -> np.ndarray:
        level_shares = np.bincount(levels, weights) / weights.sum()
        return np.cumsum(level_shares[::-1])[::-1]

    false_alarm_rates = share_from_each_level_up(absence_weights)
    hit_rates = share_from_each_level_up(presence_weights)
    best_level = (hit_rates - false_alarm_rates).argmax()
    hit_rate, false_alarm_rate = hit_rates[best_level], false_alarm_rates[best_level]

    is_called_present = levels >= best_level
    influence = np.where(
        sample.is_presence,
        (is_called_present - hit_rate) / presence_weights.sum(),
        (false_alarm_rate - is_called_present) / absence_weights.sum(),
    )
    return hit_rate - false_alarm_rate + influence * sample.total_weight


def _rank_trend(shares: np.ndarray) -> np.ndarray:
    """Return Spearman's correlation of each case's (case, window) shares with the windows' order.

    NaN shares are left out. A case whose shares do not vary gets 0.
    """
    order = np.argsort(shares)  # NaN sorts last
    sorted_shares = np.take_along_axis(shares, order, axis=1)
    is_known = ~np.isnan(shares)
    known_count = is_known.sum(axis=1, keepdims=True)

    # Tied shares get the mean of the first and the last of their sorted positions.
    positions = np.arange(shares.shape[1])
    is_edge = np.ones((len(shares), len(positions) + 1), bool)
    is_edge[:, 1:-1] = sorted_shares[:, 1:] != sorted_shares[:, :-1]
    starts_tie, ends_tie = is_edge[:, :-1], is_edge[:, 1:]
    first_of_tie = np.maximum.accumulate(positions * starts_tie, axis=1)
    last_from_end = np.maximum.accumulate(positions * ends_tie[:, ::-1], axis=1)[:, ::-1]
    last_of_tie = positions[-1] - last_from_end
    centred_ranks = (first_of_tie + last_of_tie - known_count + 1) / 2
    centred_ranks *= positions < known_count

    window_ranks = np.take_along_axis(np.cumsum(is_known, axis=1), order, axis=1)
    # The ranks 1 to n have a sum of squared deviations of (n³ - n) / 12.
    cubic = (known_count**3 - known_count)[:, 0]
    denominator = np.sqrt(np.square(centred_ranks).sum(axis=1) * cubic / 12)
    return (centred_ranks * window_ranks).sum(axis=1) / np.where(denominator > 0, denominator, 1)
