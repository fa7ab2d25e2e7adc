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
        """Keep one class's sorted (case, member) scores and weights; None weighs each as 1.

        A member is a point of that class. ``total_weight`` is shaped (case, 1).
        """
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

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return each case's weighted mean of (case, member) values over the class's points."""
        weighted_values = values if self.weights is None else values * self.weights
        return weighted_values.sum(axis=1) / self.total_weight[:, 0]


class _SortedClasses(NamedTuple):
    absences: _ClassScores
    presences: _ClassScores
    absences_below: np.ndarray  # (case, presence): how many absences score lower


class Ranking:
    """The (case, point) scores of a sample, sorted. Each metric has one value for each case.

    The score of each presence serves as a threshold, from which on a point is called a presence.
    """

    def __init__(self, sample: Observations, scores: np.ndarray) -> None:
        """Sort (case, point) scores by class, and take each presence's score as a threshold."""
        if sample.is_unweighted and not scores.min() < 0:
            sorted_classes = _sort_together(scores, sample.is_presence)
        else:
            sorted_classes = _sort_apart(scores, sample)
        self.absences, self.presences, self._n_absences_below = sorted_classes
        # Both are weights at each threshold, shaped (case, presence).
        self._true_negatives = self.absences.weight_of_lowest(self._n_absences_below)
        self._false_negatives = self.presences.weight_of_lowest(_count_lower(self.presences.scores))

    def auc(self) -> np.ndarray:
        """Return the chance that a presence outscores an absence, a tie counting half."""
        absences, thresholds = self.absences, self.presences.scores
        # The absences' weight under each presence, (case, presence), without ties and with them.
        weight_below = weight_not_above = self._true_negatives
        # Ties are costly to count, so look first at the next absence up from each presence.
        flat_positions = self._n_absences_below + _row_starts(absences.scores)
        next_absence_scores = absences.scores.take(flat_positions, mode="clip")
        if (next_absence_scores == thresholds).any():
            weight_not_above = absences.weight_of_lowest(
                absences.count_below(thresholds, side="right")
            )
        twice_weight_outscored = self.presences.mean(weight_below + weight_not_above)
        return twice_weight_outscored / (2 * absences.total_weight[:, 0])

    def tss(self) -> np.ndarray:
        """Return sensitivity + specificity - 1, at the threshold that makes it largest.

        The true and false negatives are weights at each threshold, shaped (case, threshold).
        """
        absence_weight, presence_weight = self.absences.total_weight, self.presences.total_weight
        numerators = self._true_negatives * presence_weight - self._false_negatives * absence_weight
        return numerators.max(axis=1) / (absence_weight * presence_weight)[:, 0]

    def average_precision(self) -> np.ndarray:
        """Return the mean, over the presences, of the precision at that presence's score."""
        true_positives = self.presences.total_weight - self._false_negatives  # (case, presence)
        false_positives = self.absences.total_weight - self._true_negatives
        return self.presences.mean(true_positives / (true_positives + false_positives))

    def boyce(self) -> np.ndarray:
        """Return each case's Boyce index, from intervals that slide along the range of its scores.

        It is the rank correlation between an interval's place and its fraction of presences.
        """
        fractions = self._fractions_of_presences()  # (case, interval)
        # A run of intervals with one fraction counts once, as in ecospat. Empty ones are skipped.
        interval_numbers = np.arange(fractions.shape[1])
        latest_nonempty_interval = np.maximum.accumulate(
            np.where(np.isnan(fractions), 0, interval_numbers), axis=1
        )
        previous_fractions = np.take_along_axis(fractions, latest_nonempty_interval[:, :-1], axis=1)
        later_fractions = fractions[:, 1:]
        later_fractions[later_fractions == previous_fractions] = np.nan
        return _rank_trend(fractions)

    def _fractions_of_presences(self) -> np.ndarray:
        """Return the presences' fraction of the weight in each sliding interval of the scores.

        The fractions are (case, interval), and NaN for an empty one. They rank as the Boyce index's
        ratios of predicted to expected frequency do.
        """
        absences, presences = self.absences, self.presences
        lowest = np.minimum(absences.scores[:, :1], presences.scores[:, :1]).astype(float)
        highest = np.maximum(absences.scores[:, -1:], presences.scores[:, -1:]).astype(float)

        def score_at(fractions_of_range: np.ndarray) -> np.ndarray:
            return (lowest + (highest - lowest) * fractions_of_range).astype(presences.scores.dtype)

        starts = score_at(_BOYCE_STARTS - _BOYCE_SLACK)  # (case, interval)
        stops = np.nextafter(score_at(_BOYCE_STARTS + _BOYCE_WIDTH + _BOYCE_SLACK), np.inf)
        limits = np.hstack([starts, stops])  # so that one search finds both

        def weight_in_intervals(class_scores: _ClassScores) -> np.ndarray:
            weight_below_limits = class_scores.weight_of_lowest(class_scores.count_below(limits))
            interval_count = len(_BOYCE_STARTS)
            return weight_below_limits[:, interval_count:] - weight_below_limits[:, :interval_count]

        absence_weight, presence_weight = (
            weight_in_intervals(absences),
            weight_in_intervals(presences),
        )
        with np.errstate(invalid="ignore"):
            return (presence_weight / (presence_weight + absence_weight)).round(_BOYCE_DECIMALS)


def _sort_apart(scores: np.ndarray, sample: Observations) -> _SortedClasses:
    """Sort the (case, point) scores of each class by themselves, with their weights."""

    def sort_class(point_positions: np.ndarray) -> _ClassScores:
        member_scores = scores.take(point_positions, axis=1)
        if sample.is_unweighted:
            return _ClassScores(np.sort(member_scores), weights=None)
        order = np.argsort(member_scores)
        sorted_scores = np.take_along_axis(member_scores, order, axis=1)
        return _ClassScores(sorted_scores, sample.weights[point_positions][order])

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
    points_sorted_before = presence_positions - _row_starts(sorted_scores)
    presences_sorted_before = np.arange(presence_positions.shape[1])
    return _SortedClasses(
        absences=_ClassScores(sorted_scores.take(absence_positions), weights=None),
        presences=_ClassScores(sorted_scores.take(presence_positions), weights=None),
        absences_below=points_sorted_before - presences_sorted_before,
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
    """Return each point's contribution to the TSS of one case's scores, which is their mean.

    The threshold is the best one for the whole sample. The weighted mean of the contributions that
    a deletion leaves is the TSS of what is left, to first order.
    """
    _, score_ranks = np.unique(scores.ravel(), return_inverse=True)
    absence_weights, presence_weights = sample.class_weights

    def fraction_from_each_rank_up(weights: np.ndarray) -> np.ndarray:
        fraction_at_rank = np.bincount(score_ranks, weights) / weights.sum()
        return np.cumsum(fraction_at_rank[::-1])[::-1]

    false_alarm_rates = fraction_from_each_rank_up(absence_weights)  # (distinct score,)
    hit_rates = fraction_from_each_rank_up(presence_weights)
    best_rank = (hit_rates - false_alarm_rates).argmax()
    hit_rate, false_alarm_rate = hit_rates[best_rank], false_alarm_rates[best_rank]

    is_called_present = score_ranks >= best_rank
    influence = np.where(
        sample.is_presence,
        (is_called_present - hit_rate) / presence_weights.sum(),
        (false_alarm_rate - is_called_present) / absence_weights.sum(),
    )
    return hit_rate - false_alarm_rate + influence * sample.total_weight


def _rank_trend(values: np.ndarray) -> np.ndarray:
    """Return Spearman's correlation of each case's (case, interval) values with their order.

    NaN values are left out. A case whose values do not vary gets 0.
    """
    order = np.argsort(values)  # NaN sorts last
    sorted_values = np.take_along_axis(values, order, axis=1)
    is_known = ~np.isnan(values)
    known_count = is_known.sum(axis=1, keepdims=True)

    # Tied values get the mean of the first and the last of their sorted positions.
    positions = np.arange(values.shape[1])
    is_boundary = np.ones((len(values), len(positions) + 1), bool)
    is_boundary[:, 1:-1] = sorted_values[:, 1:] != sorted_values[:, :-1]
    starts_tie, ends_tie = is_boundary[:, :-1], is_boundary[:, 1:]
    first_of_tie = np.maximum.accumulate(positions * starts_tie, axis=1)
    last_from_end = np.maximum.accumulate(positions * ends_tie[:, ::-1], axis=1)[:, ::-1]
    last_of_tie = positions[-1] - last_from_end
    centred_ranks = (first_of_tie + last_of_tie - known_count + 1) / 2
    centred_ranks *= positions < known_count

    interval_ranks = np.take_along_axis(np.cumsum(is_known, axis=1), order, axis=1)
    # The ranks 1 to n have a sum of squared deviations of (n³ - n) / 12.
    n_cubed_less_n = (known_count**3 - known_count)[:, 0]
    denominator = np.sqrt(np.square(centred_ranks).sum(axis=1) * n_cubed_less_n / 12)
    return (centred_ranks * interval_ranks).sum(axis=1) / np.where(denominator > 0, denominator, 1)
