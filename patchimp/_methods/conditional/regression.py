"""Regress sets of channels on all the other channels, from one inverse of their covariance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.store_scores import StoreScores

_JITTER = 1e-6  # lets copies be inverted; any real shrinkage would leave a driver in its proxy
_CONSTANT = 1e-12  # a variance of scores that is only rounding


class Regression(NamedTuple):
    """Of one set of channels. The first axis has the patch means, and then the deviations."""

    weights: np.ndarray  # (2, own channel, channel) that turn scores into residuals
    variance: np.ndarray  # (2, own channel)
    unexplained: np.ndarray  # the residuals' variance

    @property
    def explained(self) -> float:
        total = self.variance.sum()
        return float(np.clip(1 - self.unexplained.sum() / total, 0, 1)) if total else np.nan


def regress(stored: StoreScores, sets: Sequence[list[int]]) -> tuple[list[Regression], np.ndarray]:
    """Each set's fit, and the covariance of the channels' cells."""
    width = len(stored.channels)
    fits = [Regression(np.zeros((2, len(own), width)), *np.zeros((2, 2, len(own)))) for own in sets]
    total = np.zeros((width, width))
    for level, (members, scores) in [
        (0, (list(range(width)), stored.means)),
        *((1, grid) for grid in stored.deviations),
    ]:
        place = {channel: number for number, channel in enumerate(members)}
        moments = _Moments(scores)
        total[np.ix_(members, members)] += moments.covariance()
        # A channel is fitted where it is known, or its gaps would flatten its slopes.
        for gaps, alike in moments.by_gaps():
            covariance = moments.covariance(gaps)
            precision = _inverse(covariance)
            for own, fit in zip(sets, fits, strict=True):
                if not (chosen := [n for n, c in enumerate(own) if place.get(c) in alike]):
                    continue
                inside = [place[channel] for channel in own if channel in place]
                wanted = [place[own[number]] for number in chosen]
                weights = np.linalg.solve(precision[np.ix_(inside, inside)], precision[inside])
                weights = weights[[inside.index(channel) for channel in wanted]]
                fit.weights[level][np.ix_(chosen, members)] = weights
                fit.variance[level, chosen] = covariance[wanted, wanted]
                fit.unexplained[level, chosen] = (weights @ covariance * weights).sum(axis=1)
    return fits, total


class _Moments:
    """Of (channel, observation) scores, in which what is missing counts as 0."""

    def __init__(self, scores: np.ndarray) -> None:
        self.missing = np.isnan(scores)
        self.scores = np.where(self.missing, 0, scores) if self.missing.any() else scores
        self.sums, self.products = self.scores.sum(axis=1), self.scores @ self.scores.T

    def by_gaps(self) -> list[tuple[np.ndarray, set[int]]]:
        """Each pattern of missing observations, with the channels that have it."""
        alike: dict[bytes, set[int]] = {}
        for channel, gaps in enumerate(self.missing):
            alike.setdefault(np.packbits(gaps).tobytes(), set()).add(channel)
        return [(self.missing[min(channels)], channels) for channels in alike.values()]

    def covariance(self, without: np.ndarray | slice = slice(0)) -> np.ndarray:
        dropped = self.scores[:, without]
        count = max(self.scores.shape[1] - dropped.shape[1], 1)
        means = (self.sums - dropped.sum(axis=1)) / count
        covariance = (self.products - dropped @ dropped.T) / count - np.outer(means, means)
        varies = covariance.diagonal() > _CONSTANT
        return covariance * np.outer(varies, varies)


def _inverse(covariance: np.ndarray) -> np.ndarray:
    variances = covariance.diagonal()
    return np.linalg.inv(covariance + np.diag(np.where(variances, _JITTER * variances, 1)))
