"""Learn, for each feature, what the model's other inputs say of it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.class_donors import ClassOdds
from patchimp._methods.conditional.regression import Regression, ResponseRegression, regress
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.conditional.ties import Tie, TieFinder, Trend

_CHANNELS_KEPT = 32  # whose patches are at hand, as each tie reads its few several times


class FeatureFit(NamedTuple):
    """How one feature's channels follow the others. Its quantities are those that are no class."""

    quantities: list[int]  # their numbers
    ties: list[Tie | None]  # for each quantity whose tie is not straight and even
    weights: np.ndarray  # (level, quantity, channel) for residuals, its own classes among them
    odds: ClassOdds | None  # of its classes, if it has any
    r_squared: float  # its R² on the other features
    curved_trends: list[Trend]


def fit_features(
    store_scores: StoreScores, features: Sequence[list[int]]
) -> tuple[list[FeatureFit], np.ndarray]:
    """Regress each feature, a list of channels' numbers, on all the other channels.

    Also return the (channel, channel) covariance. A quantity is a channel that is no class.
    """
    # A group with classes and quantities draws its classes first, and its quantities given those.
    quantities_by_feature = [_quantities(store_scores, members) for members in features]
    channel_sets = list(
        dict.fromkeys(tuple(members) for members in [*features, *quantities_by_feature])
    )
    regressions, covariance = regress(store_scores, [list(members) for members in channel_sets])
    fitter = _Fitter(store_scores, dict(zip(channel_sets, regressions, strict=True)))
    return [fitter.fit(members) for members in features], covariance


def _quantities(store_scores: StoreScores, members: list[int]) -> list[int]:
    """Return those of these channels' numbers that are of quantities, and not of classes."""
    return [number for number in members if not store_scores.channels[number].is_class]


class _Fitter:
    """Amends the linear regressions of sets of channels, wherever a tie is curved or uneven."""

    def __init__(
        self, store_scores: StoreScores, linear: dict[tuple[int, ...], Regression]
    ) -> None:
        """Prepare to refine the ``linear`` regressions, keyed by their channels' numbers."""
        self.store_scores = store_scores
        self.linear_fits = linear
        self.tie_finder = TieFinder(store_scores)
        self.response_regression = ResponseRegression(store_scores)
        self.patches_of = lru_cache(_CHANNELS_KEPT)(store_scores.patches)

    def fit(self, members: list[int]) -> FeatureFit:
        """Fit how one feature's channels, the ``members``, follow all the other channels.

        Quantities get ties, and weights that turn scores into residuals. Classes get odds, which
        predict them. A trend is the non-linear part of a channel's regression.
        """
        quantities = _quantities(self.store_scores, members)
        ties, weights = self._fit_quantities(quantities)
        trends, regression = self._fit_means(members)

        odds = None
        class_positions = [
            position for position, number in enumerate(members) if number not in quantities
        ]
        if class_positions:
            class_channels = [members[position] for position in class_positions]
            slopes = -regression.weights[:, class_positions]
            slopes[:, :, class_channels] = 0
            odds = ClassOdds(
                class_channels, slopes, [trends[position] for position in class_positions]
            )

        variance = regression.variance.sum()
        explained = np.nan
        if variance:
            explained = float(np.clip(1 - regression.unexplained.sum() / variance, 0, 1))
        return FeatureFit(quantities, ties, weights, odds, explained, list(filter(None, trends)))

    def _fit_means(self, members: list[int]) -> tuple[list[Trend | None], Regression]:
        """Return the non-linear trend, if any, of each of these channels, and a fit of the rest.

        The weights are (patch mean or deviation, member, channel), and turn scores into residuals.
        """
        linear = self.linear_fits[tuple(members)]
        weights, unexplained = linear.weights.copy(), linear.unexplained.copy()
        trends = [self.tie_finder.curved_trend(number, barred=members) for number in members]
        for position, (number, trend) in enumerate(zip(members, trends, strict=True)):
            if trend is not None:
                detrended = self.patches_of(number).cells - trend.predict(self.patches_of)
                fit = self.response_regression.fit(number, detrended, barred=members)
                weights[:, position] = fit.weights
                unexplained[:, position] = fit.unexplained
        return trends, Regression(weights, linear.variance, unexplained)

    def _fit_quantities(self, quantities: list[int]) -> tuple[list[Tie | None], np.ndarray]:
        """Return these channels' ties, and the weights that turn scores into their residuals.

        The weights are (patch mean or deviation, quantity, channel). A group's quantities are drawn
        one after another, so each may be tied to those before it. ``untied`` scores are given the
        tie. A channel's tie is None if a straight line with an even spread will do.
        """
        weights = self.linear_fits[tuple(quantities)].weights.copy()
        ties: list[Tie | None] = []
        for position, number in enumerate(quantities):
            # Once a quantity moves along a curve, those that follow it in a line must do so too.
            tie = self.tie_finder.tie(number, quantities[position:], even_if_straight=any(ties))
            ties.append(tie)
            if tie is not None:
                scores = self.patches_of(number).cells
                untied = tie.untied(scores, tie.forecast(self.patches_of))
                weights[:, position] = self.response_regression.fit(
                    number, untied, quantities
                ).weights
        return ties, weights
