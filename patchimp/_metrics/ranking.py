"""The metrics of two classes that need no probabilities, from one sort of each case's scores."""

import numpy as np

from patchimp._metrics.observations import Observations

_BOYCE_WIDTH = 0.1  # of the scores' range, as in Hirzel et al. (2006)
_BOYCE_STARTS = np.linspace(0, 1 - _BOYCE_WIDTH, 101)


class _Class:
    """The scores of one class, (case, member), in rising order."""

    def __init__(self, scores: np.ndarray, weights: np.ndarray | None) -> None:
        self.scores, self.weights = scores, weights
        if weights is not None:
            self._running = np.zeros((len(scores), scores.shape[1] + 1))
            np.cumsum(weights, axis=1, out=self._running[:, 1:])
        self.total = self.weight_of_first(np.full((len(scores), 1), scores.shape[1]))

    def count_below(self, limits: np.ndarray, side: str = "left") -> np.ndarray:
        pairs = zip(self.scores, limits, strict=True)
        return np.array([own.searchsorted(limit, side) for own, limit in pairs])

    def weight_of_first(self, counts: np.ndarray) -> np.ndarray:
        return counts if self.weights is None else np.take_along_axis(self._running, counts, 1)

    def mean(self, terms: np.ndarray) -> np.ndarray:
        weighted = terms if self.weights is None else terms * self.weights
        return weighted.sum(axis=1) / self.total[:, 0]


class Ranking:
    """Scores (case, point) of a sample. The score of each presence is a threshold."""

    def __init__(self, sample: Observations, scores: np.ndarray) -> None:
        self.absent, self.present, self._absences_below = _sorted_classes(sample, scores)
        thresholds = self.present.scores
        self._rejected = self.absent.weight_of_first(self._absences_below)
        presences_below = np.broadcast_to(np.arange(thresholds.shape[1]), thresholds.shape)
        if (tied := thresholds[:, 1:] == thresholds[:, :-1]).any():
            presences_below = presences_below.copy()
            presences_below[:, 1:][tied] = 0
            np.maximum.accumulate(presences_below, axis=1, out=presences_below)
        self._missed = self.present.weight_of_first(presences_below)

    def auc(self) -> np.ndarray:
        absent, thresholds = self.absent, self.present.scores
        starts = absent.scores.shape[1] * np.arange(len(thresholds))[:, None]
        next_absence = absent.scores.take(self._absences_below + starts, mode="clip")
        not_above = self._rejected
        if (next_absence == thresholds).any():
            not_above = absent.weight_of_first(absent.count_below(thresholds, "right"))
        return self.present.mean(self._rejected + not_above) / (2 * absent.total[:, 0])

    def tss(self) -> np.ndarray:
        absent, present = self.absent.total, self.present.total
        return (self._rejected * present - self._missed * absent).max(1) / (absent * present)[:, 0]

    def average_precision(self) -> np.ndarray:
        found = self.present.total - self._missed
        return self.present.mean(found / (found + (self.absent.total - self._rejected)))

    def boyce(self) -> np.ndarray:
        shares = self._shares_of_presences()
        # A run of windows with one share counts once, as in ecospat; empty ones are passed over.
        windows = np.arange(shares.shape[1])
        last_held = np.maximum.accumulate(np.where(np.isnan(shares), 0, windows), axis=1)
        before = np.take_along_axis(shares, last_held[:, :-1], 1)
        shares[:, 1:][shares[:, 1:] == before] = np.nan
        return _rank_trend(shares)

    def _shares_of_presences(self) -> np.ndarray:
        """In each window. They rank as the ratios of predicted to expected do."""
        classes = self.absent, self.present
        low = np.minimum(*(own.scores[:, :1] for own in classes)).astype(float)
        high = np.maximum(*(own.scores[:, -1:] for own in classes)).astype(float)
        # A score on an edge, as a forest's votes often are, is inside however it was rounded.
        edges = np.concatenate([_BOYCE_STARTS - 1e-7, _BOYCE_STARTS + _BOYCE_WIDTH + 1e-7])
        edges = (low + (high - low) * edges).astype(self.present.scores.dtype)
        windows = len(_BOYCE_STARTS)
        edges[:, windows:] = np.nextafter(edges[:, windows:], np.inf)
        below = [own.weight_of_first(own.count_below(edges)) for own in classes]
        absent, present = (own[:, windows:] - own[:, :windows] for own in below)
        with np.errstate(invalid="ignore"):
            return (present / (present + absent)).round(10)


def _sorted_classes(sample: Observations, scores: np.ndarray) -> tuple[_Class, _Class, np.ndarray]:
    """The absences, the presences, and how many absences score below each presence."""
    if not sample.unweighted or scores.min() < 0:
        absent, present = (_sorted(sample, scores, own) for own in sample.class_members)
        return absent, present, absent.count_below(present.scores)
    # Non-negative floats sort as their bits do. Trading the sign bit for a last bit that holds
    # the class lets one plain sort order both classes and place the presences.
    keys = scores.view(f"u{scores.itemsize}") << 1
    keys |= ~sample.present
    keys.sort()
    is_absent = (keys.astype(np.uint8) & 1).view(bool)
    keys >>= 1
    places = [np.flatnonzero(own).reshape(len(keys), -1) for own in (is_absent, ~is_absent)]
    absent, present = (_Class(keys.view(scores.dtype).take(own), None) for own in places)
    starts = keys.shape[1] * np.arange(len(keys))[:, None]
    return absent, present, places[1] - starts - np.arange(places[1].shape[1])


def _sorted(sample: Observations, scores: np.ndarray, members: np.ndarray) -> _Class:
    scores = scores.take(members, axis=1)
    if sample.unweighted:
        return _Class(np.sort(scores), None)
    order = np.argsort(scores)
    return _Class(np.take_along_axis(scores, order, 1), sample.weights[members][order])


def tss_terms(sample: Observations, scores: np.ndarray) -> np.ndarray:
    """Each point's term in the TSS at its best threshold, which is their weighted mean.

    The mean of those that a deletion leaves is the TSS of what is left, to first order.
    """
    level = np.unique(scores.ravel(), return_inverse=True)[1]
    absent, present = sample.class_weights
    shares = (np.bincount(level, own) / own.sum() for own in (absent, present))
    alarms, hits = (np.cumsum(own[::-1])[::-1] for own in shares)
    best = (hits - alarms).argmax()
    called = level >= best
    change = np.where(
        sample.present,
        (called - hits[best]) / present.sum(),
        (alarms[best] - called) / absent.sum(),
    )
    return hits[best] - alarms[best] + change * sample.total


def _rank_trend(values: np.ndarray) -> np.ndarray:
    """Spearman's correlation of each row with its own order, without NaN; 0 if it has none."""
    order = np.argsort(values)
    ascending, places = np.take_along_axis(values, order, 1), np.arange(values.shape[1])
    known = ~np.isnan(values)
    count = known.sum(axis=1, keepdims=True)
    steps = np.ones((len(values), len(places) + 1), bool)
    steps[:, 1:-1] = ascending[:, 1:] != ascending[:, :-1]
    first = np.maximum.accumulate(places * steps[:, :-1], axis=1)
    from_end = np.maximum.accumulate(places * steps[:, :0:-1], axis=1)[:, ::-1]
    ranks = ((first + places[-1] - from_end - count + 1) / 2) * (places < count)
    turns = np.take_along_axis(np.cumsum(known, axis=1), order, 1)
    spread = np.sqrt(np.square(ranks).sum(axis=1) * (count**3 - count)[:, 0] / 12)
    return (ranks * turns).sum(axis=1) / np.where(spread > 0, spread, 1)
