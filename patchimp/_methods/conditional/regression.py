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

    @classmethod
    def zeros(cls, n_members: int, n_channels: int) -> "Regression":
        """Make room for the fit of a set of channels, on patch means and on deviations."""
        shape = 2, n_members
        return cls(np.zeros((*shape, n_channels)), np.zeros(shape), np.zeros(shape))


def regress(
    store_scores: StoreScores, sets: Sequence[list[int]]
) -> tuple[list[Regression], np.ndarray]:
    """Regress each set of channels on all the other channels.

    Returns each set's fit, and the (channel, channel) covariance of the channels' cells. There are
    two levels: the patches' mean scores, and their cells' deviations from those. A fit's weights
    are (level, member of the set, channel), and turn scores into residuals.
    """
    n_channels = len(store_scores.channels)
    fits = [Regression.zeros(len(members), n_channels) for members in sets]
    cell_covariance = np.zeros((n_channels, n_channels))
    for level, channels, scores in _means_then_deviations(store_scores):
        by_observation = scores.reshape(len(channels), -1)  # (channel, row or sampled cell)
        moments = _Moments(by_observation)
        cell_covariance[np.ix_(channels, channels)] += moments.covariance()
        # A channel is fitted where it is known, or its gaps would flatten its slopes.
        for is_missing, positions_missing_there in moments.by_gaps():
            covariance = moments.covariance(without=is_missing)
            regressor = _SetRegressor(level, channels, covariance)
            for members, fit in zip(sets, fits, strict=True):
                regressor.fill(fit, members, positions_missing_there)
    return fits, cell_covariance


class _SetRegressor:
    """Regresses any set of channels on the others, from one inverse of their covariance."""

    def __init__(self, level: int, channels: list[int], covariance: np.ndarray) -> None:
        """Invert the (channel, channel) covariance of the channels that have these numbers.

        ``level`` says whether it is that of the patches' `MEANS`, or of `DEVIATIONS` from those.
        """
        self._level = level
        self._channel_numbers = channels
        self._position_of_channel = {number: position for position, number in enumerate(channels)}
        self._covariance = covariance
        self._inverse_covariance = _inverse(covariance)

    def fill(self, fit: Regression, members: list[int], wanted_positions: set[int]) -> None:
        """Write into a set's ``fit`` the regressions of some of its members on the other channels.

        ``members`` are the numbers of the set's channels. Only those at ``wanted_positions`` in the
        covariance are fitted. The level is that of patch means, or of deviations from those.
        """
        positions = [self._position_of_channel.get(number, -1) for number in members]
        wanted_members = [
            member for member, position in enumerate(positions) if position in wanted_positions
        ]
        if not wanted_members:
            return
        responses = [positions[member] for member in wanted_members]
        barred = [position for position in positions if position >= 0]
        weights = self._residual_weights(responses, barred)  # (wanted member, channel)
        residual_variances = (weights @ self._covariance * weights).sum(axis=1)
        fit.weights[self._level][np.ix_(wanted_members, self._channel_numbers)] = weights
        fit.variance[self._level, wanted_members] = self._covariance[responses, responses]
        fit.unexplained[self._level, wanted_members] = residual_variances

    def _residual_weights(self, responses: list[int], barred: list[int]) -> np.ndarray:
        """Return the (response, channel) weights that turn scores into the responses' residuals.

        Both lists are positions in the covariance. Each response is one of the ``barred`` channels,
        and is regressed on all that are not barred.
        """
        inverse = self._inverse_covariance
        weights_of_barred = np.linalg.solve(inverse[np.ix_(barred, barred)], inverse[barred])
        return weights_of_barred[[barred.index(position) for position in responses]]


class ResponseFit(NamedTuple):
    """The fit of something made from a channel, such as its scores given a few others."""

    weights: np.ndarray  # (level, channel): the response plus these times the scores is a residual
    unexplained: np.ndarray  # (level,) the variance of the residuals


class ResponseRegression:
    """Regresses any response that is known in the store's sampled cells on the channels."""

    def __init__(self, store_scores: StoreScores) -> None:
        """Start an empty cache of moments by patch shape, where None stands for patch means."""
        self.store_scores = store_scores
        self._moments_by_shape: dict[PatchShape | None, tuple[list[int], _Moments]] = {}

    def fit(self, number: int, response: np.ndarray, barred: Collection[int]) -> ResponseFit:
        """Regress a (row, sampled cell) response on the channels that are not ``barred``.

        Its patches have the shape of channel ``number``'s. It is fitted at two levels: the patches'
        means, and the cells' deviations from those. The fit's weights are (level, channel), and are
        the slopes negated.
        """
        fit = ResponseFit(np.zeros((2, len(self.store_scores.channels))), np.zeros(2))
        patch_shape = self.store_scores.channels[number].patch_shape
        means = patch_means(response)
        by_level: list[tuple[int, PatchShape | None, np.ndarray]] = [(MEANS, None, means)]
        if patch_shape:
            by_level.append((DEVIATIONS, patch_shape, (response - means[:, None]).ravel()))
        for level, level_shape, values in by_level:
            channel_numbers, moments = self._moments_of(level_shape)
            barred_positions = np.flatnonzero(np.isin(channel_numbers, list(barred)))
            slopes, fit.unexplained[level] = moments.regress(values, barred_positions)
            fit.weights[level, channel_numbers] = -slopes
        return fit

    def _moments_of(self, patch_shape: PatchShape | None) -> tuple[list[int], "_Moments"]:
        """Return the channels of one patch shape, with the moments of their cells' deviations.

        For None, return all the channels with the moments of their patch means. Channels are given
        by their numbers.
        """
        if patch_shape in self._moments_by_shape:
            return self._moments_by_shape[patch_shape]
        for level, channels, scores in _means_then_deviations(self.store_scores):
            if level == MEANS and patch_shape is None:
                self._moments_by_shape[patch_shape] = channels, _Moments(scores)
            elif (
                level == DEVIATIONS
                and self.store_scores.channels[channels[0]].patch_shape == patch_shape
            ):
                # A response's mean is known only over the sampled cells, so these must match it.
                centred = scores - patch_means(scores)[..., None]
                self._moments_by_shape[patch_shape] = (
                    channels,
                    _Moments(centred.reshape(len(channels), -1)),
                )
        return self._moments_by_shape[patch_shape]


def _means_then_deviations(
    store_scores: StoreScores,
) -> Iterator[tuple[int, list[int], np.ndarray]]:
    """Yield (`MEANS` or `DEVIATIONS`, channels' numbers, their scores) for each regression.

    First come the (channel, row) patch means, and then for each patch shape the (channel, row,
    sampled cell) deviations from those.
    """
    yield MEANS, list(range(len(store_scores.channels))), store_scores.means
    for channel_numbers, deviations in store_scores.deviations:
        yield DEVIATIONS, channel_numbers, deviations


class _Moments:
    """The sums and products of (channel, observation) scores, where what is missing counts as 0."""

    def __init__(self, scores: np.ndarray) -> None:
        """Sum (channel, observation) scores and their cross-products, counting the missing as 0."""
        self.is_missing = np.isnan(scores)
        self.scores = zero_filled(scores)
        self.sums = self.scores.sum(axis=1)
        self.products = self.scores @ self.scores.T
        # The missing observations of the last response, and the inverse covariance without them.
        self._last_is_gap: np.ndarray | None = None
        self._last_inverse = np.empty((0, 0))

    def by_gaps(self) -> list[tuple[np.ndarray, set[int]]]:
        """Return each mask of missing observations, with the channels that have just those gaps.

        The channels are positions among its own scores.
        """
        channels_by_gaps: dict[bytes, set[int]] = {}
        for channel, is_gap in enumerate(self.is_missing):
            channels_by_gaps.setdefault(np.packbits(is_gap).tobytes(), set()).add(channel)
        return [
            (self.is_missing[min(channels)], channels) for channels in channels_by_gaps.values()
        ]

    def covariance(self, without: np.ndarray | slice = slice(0)) -> np.ndarray:
        """Return the channels' covariance without the masked observations; 0 for a constant."""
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
        is_gap = np.isnan(response)
        if self._last_is_gap is None or not np.array_equal(is_gap, self._last_is_gap):
            self._last_is_gap = is_gap
            self._last_inverse = _inverse(self.covariance(without=is_gap))
        inverse_covariance = self._last_inverse

        count = np.count_nonzero(~is_gap)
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
