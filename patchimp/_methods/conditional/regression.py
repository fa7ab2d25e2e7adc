"""Regress sets of channels on all the other channels, from one inverse of their covariance.

There are two levels. Patch means are regressed on the others' patch means, and deviations from
them on the deviations of the others that have the same patch shape.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.normal_scores import PatchShape, patch_means, zero_filled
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
    """Regress each set of channels on all the other channels.

    Returns each set's fit, and the (channel, channel) covariance of the channels' cells. There are
    two levels: the patches' mean scores, and their cells' deviations from those. A fit's weights
    are (level, member of the set, channel), and turn scores into residuals.
    """
    n_channels = len(stored.channels)
    fits = []
    for members in sets:
        shape = 2, len(members)
        fits.append(Regression(np.zeros((*shape, n_channels)), np.zeros(shape), np.zeros(shape)))

    cell_covariance = np.zeros((n_channels, n_channels))
    for level, channels, scores in _means_then_deviations(stored):
        moments = _Moments(scores.reshape(len(channels), -1))
        cell_covariance[np.ix_(channels, channels)] += moments.covariance()
        position_of = {number: position for position, number in enumerate(channels)}
        # A channel is fitted where it is known, or its gaps would flatten its slopes.
        for gaps, positions_with_these_gaps in moments.by_gaps():
            covariance = moments.covariance(without=gaps)
            inverse_covariance = _inverse(covariance)
            for members, fit in zip(sets, fits, strict=True):
                positions = [position_of.get(number, -1) for number in members]
                members_to_fit = [
                    member
                    for member, position in enumerate(positions)
                    if position in positions_with_these_gaps
                ]
                if not members_to_fit:
                    continue
                positions_of_set = [position for position in positions if position >= 0]
                positions_to_fit = [positions[member] for member in members_to_fit]
                weights = np.linalg.solve(
                    inverse_covariance[np.ix_(positions_of_set, positions_of_set)],
                    inverse_covariance[positions_of_set],
                )
                weights = weights[
                    [positions_of_set.index(position) for position in positions_to_fit]
                ]
                fit.weights[level][np.ix_(members_to_fit, channels)] = weights
                fit.variance[level, members_to_fit] = covariance[positions_to_fit, positions_to_fit]
                fit.unexplained[level, members_to_fit] = (weights @ covariance * weights).sum(
                    axis=1
                )
    return fits, cell_covariance


class ResponseFit(NamedTuple):
    """The fit of something made from a channel, such as its scores given a few others."""

    weights: np.ndarray  # (level, channel): the response plus these times the scores is a residual
    unexplained: np.ndarray  # (level,) the variance of the residuals


class ResponseRegression:
    """Regresses any response that is known in the store's sampled cells on the channels."""

    def __init__(self, stored: StoreScores) -> None:
        """Start an empty cache of moments by patch shape, where None stands for patch means."""
        self.stored = stored
        self._moments_by_shape: dict[PatchShape | None, tuple[list[int], _Moments]] = {}

    def fit(self, number: int, response: np.ndarray, barred: Collection[int]) -> ResponseFit:
        """Regress a (row, sampled cell) response on the channels that are not ``barred``.

        Its patches have the shape of channel ``number``'s. It is fitted at two levels: the patches'
        means, and the cells' deviations from those.
        """
        fit = ResponseFit(np.zeros((2, len(self.stored.channels))), np.zeros(2))
        patch_shape = self.stored.channels[number].patch_shape
        means = patch_means(response)
        by_level: list[tuple[int, PatchShape | None, np.ndarray]] = [(MEANS, None, means)]
        if patch_shape:
            by_level.append((DEVIATIONS, patch_shape, (response - means[:, None]).ravel()))
        for level, level_shape, values in by_level:
            channels, moments = self._moments_of(level_shape)
            barred_positions = np.flatnonzero(np.isin(channels, list(barred)))
            slopes, fit.unexplained[level] = moments.regress(values, barred_positions)
            fit.weights[level, channels] = -slopes
        return fit

    def _moments_of(self, patch_shape: PatchShape | None) -> tuple[list[int], "_Moments"]:
        """Return the channels of one patch shape, with the moments of their cells' deviations.

        For None, return all the channels with the moments of their patch means.
        """
        if patch_shape in self._moments_by_shape:
            return self._moments_by_shape[patch_shape]
        for level, channels, scores in _means_then_deviations(self.stored):
            if level == MEANS and patch_shape is None:
                self._moments_by_shape[patch_shape] = channels, _Moments(scores)
            elif (
                level == DEVIATIONS and self.stored.channels[channels[0]].patch_shape == patch_shape
            ):
                # A response's mean is known only over the sampled cells, so these must match it.
                centred = scores - patch_means(scores)[..., None]
                self._moments_by_shape[patch_shape] = (
                    channels,
                    _Moments(centred.reshape(len(channels), -1)),
                )
        return self._moments_by_shape[patch_shape]


def _means_then_deviations(stored: StoreScores) -> Iterator[tuple[int, list[int], np.ndarray]]:
    """Yield (`MEANS` or `DEVIATIONS`, channels' numbers, their scores) for each regression.

    First come the (channel, row) patch means, and then for each patch shape the (channel, row,
    sampled cell) deviations from those.
    """
    yield MEANS, list(range(len(stored.channels))), stored.means
    for channels, deviations in stored.deviations:
        yield DEVIATIONS, channels, deviations


class _Moments:
    """The sums and products of (channel, observation) scores, where what is missing counts as 0."""

    def __init__(self, scores: np.ndarray) -> None:
        """Sum (channel, observation) scores and their cross-products, counting the missing as 0."""
        self.is_missing = np.isnan(scores)
        self.scores = zero_filled(scores)
        self.sums = self.scores.sum(axis=1)
        self.products = self.scores @ self.scores.T
        # The missing observations of the last response, and the inverse covariance without them.
        self._last_gaps: np.ndarray | None = None
        self._last_inverse = np.empty((0, 0))

    def by_gaps(self) -> list[tuple[np.ndarray, set[int]]]:
        """Return each mask of missing observations, with the channels that have just those gaps."""
        channels_by_gaps: dict[bytes, set[int]] = {}
        for channel, gaps in enumerate(self.is_missing):
            channels_by_gaps.setdefault(np.packbits(gaps).tobytes(), set()).add(channel)
        return [
            (self.is_missing[min(channels)], channels) for channels in channels_by_gaps.values()
        ]

    def covariance(self, without: np.ndarray | slice = slice(0)) -> np.ndarray:
        """Return the channels' covariance without some observations, with 0 for a constant."""
        dropped = self.scores[:, without]
        count = max(self.scores.shape[1] - dropped.shape[1], 1)
        means = (self.sums - dropped.sum(axis=1)) / count
        covariance = (self.products - dropped @ dropped.T) / count - np.outer(means, means)
        varies = covariance.diagonal() > _CONSTANT
        return covariance * np.outer(varies, varies)

    def regress(self, response: np.ndarray, barred: np.ndarray) -> tuple[np.ndarray, float]:
        """Return a response's slope on each channel, 0 on the barred, and the variance left.

        ``response`` has a value or NaN for each observation, and ``barred`` are channels'
        positions.
        """
        gaps = np.isnan(response)
        if self._last_gaps is None or not np.array_equal(gaps, self._last_gaps):
            self._last_gaps = gaps
            self._last_inverse = _inverse(self.covariance(without=gaps))
        inverse_covariance = self._last_inverse

        count = np.count_nonzero(~gaps)
        centred = zero_filled(response - np.nanmean(response))
        covariances = self.scores @ centred / count
        covariances[barred] = 0
        slopes = inverse_covariance @ covariances
        # The inverse holds the barred channels too. This step takes them out of the solution.
        correction = np.linalg.solve(inverse_covariance[np.ix_(barred, barred)], slopes[barred])
        slopes -= inverse_covariance[:, barred] @ correction
        slopes[barred] = 0
        return slopes, max(float(centred @ centred / count - slopes @ covariances), 0.0)


def _inverse(covariance: np.ndarray) -> np.ndarray:
    """Invert a covariance that may hold copies and constants."""
    variances = covariance.diagonal()
    jitter = np.where(variances, _JITTER * variances, 1)
    return np.linalg.inv(covariance + np.diag(jitter))
