"""Regress sets of channels on all the other channels, from one inverse of their covariance.

There are two levels. Patch means are regressed on the others' patch means, and deviations from
them on the deviations of the others that have the same grid.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.normal_scores import Grid, patch_means, zero_filled
from patchimp._methods.conditional.store_scores import StoreScores

MEANS, DEVIATIONS = 0, 1  # positions on an axis of levels

_JITTER = 1e-6  # lets copies be inverted; any real shrinkage would leave a driver in its proxy
_CONSTANT = 1e-12  # a variance of scores that is only rounding


class Regression(NamedTuple):
    """The fit of one set of channels, which are its members."""

    weights: np.ndarray  # (level, member, channel) that turn scores into residuals
    variance: np.ndarray  # (level, member)
    unexplained: np.ndarray  # (level, member): the variance of the residuals


def regress(stored: StoreScores, sets: Sequence[list[int]]) -> tuple[list[Regression], np.ndarray]:
    """Return each set's fit, and the (channel, channel) covariance of the channels' cells."""
    n_channels = len(stored.channels)
    fits = []
    for members in sets:
        shape = 2, len(members)
        fits.append(Regression(np.zeros((*shape, n_channels)), np.zeros(shape), np.zeros(shape)))

    cell_covariance = np.zeros((n_channels, n_channels))
    for level, channels, scores in _levels(stored):
        moments = _Moments(scores.reshape(len(channels), -1))
        cell_covariance[np.ix_(channels, channels)] += moments.covariance()
        position_of = {number: position for position, number in enumerate(channels)}
        # A channel is fitted where it is known, or its gaps would flatten its slopes.
        for gaps, with_these_gaps in moments.by_gaps():
            covariance = moments.covariance(without=gaps)
            precision = _inverse(covariance)
            for members, fit in zip(sets, fits, strict=True):
                positions = [position_of.get(number, -1) for number in members]
                due = [m for m, position in enumerate(positions) if position in with_these_gaps]
                if not due:
                    continue
                inside = [position for position in positions if position >= 0]
                responses = [positions[member] for member in due]
                weights = np.linalg.solve(precision[np.ix_(inside, inside)], precision[inside])
                weights = weights[[inside.index(position) for position in responses]]
                fit.weights[level][np.ix_(due, channels)] = weights
                fit.variance[level, due] = covariance[responses, responses]
                fit.unexplained[level, due] = (weights @ covariance * weights).sum(axis=1)
    return fits, cell_covariance


class ResponseFit(NamedTuple):
    """The fit of something made from a channel, such as its scores given a few others."""

    weights: np.ndarray  # (level, channel): the response plus these times the scores is a residual
    unexplained: np.ndarray  # (level,) the variance of the residuals


class ResponseRegression:
    """Regresses any response that is known in the store's sampled cells on the channels."""

    def __init__(self, stored: StoreScores) -> None:
        self.stored = stored
        self._levels: dict[Grid | None, tuple[list[int], _Moments]] = {}

    def fit(self, number: int, response: np.ndarray, barred: Collection[int]) -> ResponseFit:
        """Fit a (row, sampled cell) response on one channel's grid, by those not ``barred``."""
        fit = ResponseFit(np.zeros((2, len(self.stored.channels))), np.zeros(2))
        grid = self.stored.channels[number].grid
        means = patch_means(response)
        by_level: list[tuple[int, Grid | None, np.ndarray]] = [(MEANS, None, means)]
        if grid:
            by_level.append((DEVIATIONS, grid, (response - means[:, None]).ravel()))
        for level, level_grid, values in by_level:
            channels, moments = self._level(level_grid)
            inside = np.flatnonzero(np.isin(channels, list(barred)))
            slopes, fit.unexplained[level] = moments.regress(values, inside)
            fit.weights[level, channels] = -slopes
        return fit

    def _level(self, grid: Grid | None) -> tuple[list[int], "_Moments"]:
        """Return the channels and moments of one grid's deviations or, for None, of the means."""
        if grid in self._levels:
            return self._levels[grid]
        for level, channels, scores in _levels(self.stored):
            if level == MEANS and grid is None:
                self._levels[grid] = channels, _Moments(scores)
            elif level == DEVIATIONS and self.stored.channels[channels[0]].grid == grid:
                # A response's mean is known only over the sampled cells, so these must match it.
                centred = scores - patch_means(scores)[..., None]
                self._levels[grid] = channels, _Moments(centred.reshape(len(channels), -1))
        return self._levels[grid]


def _levels(stored: StoreScores) -> Iterator[tuple[int, list[int], np.ndarray]]:
    """Yield the means, then each grid's deviations, as (level, channels' numbers, scores)."""
    yield MEANS, list(range(len(stored.channels))), stored.means
    for channels, deviations in stored.deviations:
        yield DEVIATIONS, channels, deviations


class _Moments:
    """The sums and products of (channel, observation) scores, where what is missing counts as 0."""

    def __init__(self, scores: np.ndarray) -> None:
        self.is_missing = np.isnan(scores)
        self.scores = zero_filled(scores)
        self.sums = self.scores.sum(axis=1)
        self.products = self.scores @ self.scores.T
        self._last_gaps: np.ndarray | None = None
        self._last_precision = np.empty((0, 0))

    def by_gaps(self) -> list[tuple[np.ndarray, set[int]]]:
        """Return each mask of missing observations, with the channels that have just those gaps."""
        alike: dict[bytes, set[int]] = {}
        for channel, gaps in enumerate(self.is_missing):
            alike.setdefault(np.packbits(gaps).tobytes(), set()).add(channel)
        return [(self.is_missing[min(channels)], channels) for channels in alike.values()]

    def covariance(self, without: np.ndarray | slice = slice(0)) -> np.ndarray:
        """Return the channels' covariance without some observations, with 0 for a constant."""
        dropped = self.scores[:, without]
        count = max(self.scores.shape[1] - dropped.shape[1], 1)
        means = (self.sums - dropped.sum(axis=1)) / count
        covariance = (self.products - dropped @ dropped.T) / count - np.outer(means, means)
        varies = covariance.diagonal() > _CONSTANT
        return covariance * np.outer(varies, varies)

    def regress(self, response: np.ndarray, barred: np.ndarray) -> tuple[np.ndarray, float]:
        """Return a response's slope on each channel, 0 on the barred, and the variance left."""
        gaps = np.isnan(response)
        if self._last_gaps is None or not np.array_equal(gaps, self._last_gaps):
            self._last_gaps = gaps
            self._last_precision = _inverse(self.covariance(without=gaps))
        precision = self._last_precision

        count = np.count_nonzero(~gaps)
        centred = zero_filled(response - np.nanmean(response))
        covariances = self.scores @ centred / count
        covariances[barred] = 0
        slopes = precision @ covariances
        # The inverse holds the barred channels too. This step takes them out of the solution.
        correction = np.linalg.solve(precision[np.ix_(barred, barred)], slopes[barred])
        slopes -= precision[:, barred] @ correction
        slopes[barred] = 0
        return slopes, max(float(centred @ centred / count - slopes @ covariances), 0.0)


def _inverse(covariance: np.ndarray) -> np.ndarray:
    """Invert a covariance that may hold copies and constants."""
    variances = covariance.diagonal()
    jitter = np.where(variances, _JITTER * variances, 1)
    return np.linalg.inv(covariance + np.diag(jitter))
