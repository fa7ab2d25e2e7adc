"""Score a channel given the few others that it is tied to in more than a straight line.

A cell's score is standardised by the mean and spread that those others predict. Its rank among
cells with a like mean and spread then gives a new normal score, which says nothing of them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.normal_scores import Patches, PatchesOf, PatchShape, patch_means
from patchimp._methods.conditional.screening import ChosenTerms, Screen, quantile_knots
from patchimp._methods.conditional.shapes import Shapes
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.conditional.terms import (
    Spline,
    Term,
    TermOnScores,
    TermSum,
    on_means_and_cells,
)

_MOST_SCREENED = 1 << 21  # points times channels
_ROW_LIMITS = (2048, 16_384)  # on the rows that this allows
_MOST_FITTED_CELLS = 16_384  # though each patch gives at least two
_LEAST_SPREAD = 0.1  # as a share of the average spread
_ROUNDING = 1e-7  # a spread of scores that is only rounding
_SMOOTH_BELOW_SHARE = 0.1  # a layer with less than this share of its variance within patches
_FITTED_MEAN = -1  # stands for the number of a channel, in a term that reads the fitted mean


@dataclass(frozen=True, eq=False)
class Trend:
    """A channel's mean score given the others: a sum of terms, bent by one more spline."""

    regression: TermSum
    final_spline: TermSum

    def predict(self, patches_of: PatchesOf) -> np.ndarray:
        """Predict a channel's mean score from the others: regression terms, and then a spline.

        The result is (..., row, cell). An axis along which none varies has length 1.
        """
        sum_of_terms = self.regression.predict(patches_of)
        return self.final_spline.predict(
            _with_fitted_mean(patches_of, self.regression.patch_shape, sum_of_terms)
        )


class Forecast(NamedTuple):
    """What the others say of a channel's cells. Each field broadcasts to (..., row, cell)."""

    mean: np.ndarray
    spread: np.ndarray
    bins: np.ndarray  # the numbers of the bins that give the shape

    def of_first(self, n_rows: int) -> "Forecast":
        """Return the predicted mean, spread and bin of residuals for just the first rows."""
        return Forecast(self.mean[:n_rows], self.spread[:n_rows], self.bins[:n_rows])


@dataclass(frozen=True, eq=False)
class Tie:
    """The distribution of a channel's scores given a few others: its mean, spread and shape."""

    trend: Trend
    spread: TermSum
    least_spread: float
    residual_shapes: Shapes

    @property
    def channels(self) -> set[int]:
        """The numbers of the channels that predict its mean (the trend) or its spread."""
        return self.trend.regression.channels | self.spread.channels - {_FITTED_MEAN}

    def forecast(self, patches_of: PatchesOf) -> Forecast:
        """Return what the other channels' patches say of this channel's cells.

        That is their mean score, their spread, and the bin that gives their residuals'
        distribution. ``patches_of`` gives a channel's scores by its number.
        """
        mean = self.trend.predict(patches_of)
        spread = self.spread.predict(_with_fitted_mean(patches_of, self.spread.patch_shape, mean))
        spread = np.maximum(spread, self.least_spread)
        return Forecast(mean, spread, self.residual_shapes.bins(mean, spread))

    def untied(self, scores: np.ndarray, forecast: Forecast) -> np.ndarray:
        """Turn a channel's plain normal scores into its scores given the others.

        The forecast's mean and spread standardise them, and their rank in its bins gives the new
        score.
        """
        standardised = (scores - forecast.mean) / forecast.spread
        return self.residual_shapes.to_scores(standardised, forecast.bins)

    def tied(self, untied: np.ndarray, forecast: Forecast) -> np.ndarray:
        """Turn scores given the others back into plain normal scores.

        Each becomes a standardised residual of its bin, and then gets the forecast's spread and
        mean.
        """
        scores = self.residual_shapes.from_scores(untied, forecast.bins)
        scores *= forecast.spread
        scores += forecast.mean
        return scores


def _with_fitted_mean(
    patches_of: PatchesOf, patch_shape: PatchShape, mean: np.ndarray
) -> PatchesOf:
    """Extend a look-up of channels' scores, so that a fitted (..., row, cell) mean is one more."""
    patch_mean = mean.mean(axis=-1, keepdims=True)
    fitted = Patches(patch_shape, cells=mean, centre=patch_mean, mean=patch_mean)
    return lambda number: fitted if number == _FITTED_MEAN else patches_of(number)


class _Training(NamedTuple):
    """The cells that one channel's tie is fitted on."""

    patches_of: PatchesOf
    patch_shape: PatchShape
    scores: np.ndarray  # (row, cell)
    within_patch_share: float  # of their variance, that lies within a typical patch

    def fit(self, terms: list[Term], patches_of: PatchesOf, response: np.ndarray) -> TermSum:
        """Fit a (row, cell) response by these regression terms, on cells and on patch means."""
        terms_on_scores = on_means_and_cells(terms, patches_of)
        return TermSum.fit(
            terms_on_scores, patches_of, self.patch_shape, response, self.within_patch_share
        )


class TieFinder:
    """Finds and fits the ties of a store's channels, on a bounded sample of its points."""

    def __init__(self, store_scores: StoreScores) -> None:
        """Take a random sample of the store's points, and start empty caches of what is fitted.

        The caches of regression terms and of trends (fitted means) are keyed by a channel's number
        and the channels barred from predicting it. The screen chooses those terms, on centre cells.
        """
        self.store_scores = store_scores
        n_rows = np.clip(_MOST_SCREENED // len(store_scores.channels), *_ROW_LIMITS)
        self.sample_positions = np.argsort(store_scores.random_keys)[:n_rows]
        self.term_screen = Screen(
            store_scores.means[:, self.sample_positions]
            + store_scores.centres[:, self.sample_positions]
        )
        locations = store_scores.location_of_store_row[store_scores.rows[self.sample_positions]]
        _, first_rows, location_numbers = np.unique(
            locations, return_index=True, return_inverse=True
        )
        self._first_row_at_location = first_rows[location_numbers]
        most_cells = max(_MOST_FITTED_CELLS // len(self.sample_positions), 2)
        self._patches = cache(
            partial(store_scores.patches, rows=self.sample_positions, most_cells=most_cells)
        )
        self._chosen_terms: dict[tuple[int, frozenset[int]], ChosenTerms] = {}
        self._trends: dict[tuple[int, frozenset[int]], Trend] = {}

    def curved_trend(self, number: int, barred: Collection[int]) -> Trend | None:
        """Return a channel's mean given those that are not barred, unless it is straight.

        ``number`` and ``barred`` are channels' numbers.
        """
        if not self._choose_terms(number, barred).is_curved:
            return None
        return self._trend(number, barred)

    def tie(self, number: int, barred: Collection[int], even_if_straight: bool) -> Tie | None:
        """Return a channel's tie to those that are not barred, unless it is straight and even.

        It predicts the channel's mean (the trend), its spread, and the distribution of its
        standardised residuals (the shapes). ``even_if_straight`` returns a tie whenever any channel
        predicts the mean.
        """
        chosen = self._choose_terms(number, barred)
        is_wanted = even_if_straight and bool(chosen.mean_terms)
        if not (chosen.is_curved or chosen.is_uneven or is_wanted):
            return None

        training = self._training(number)
        trend = self._trend(number, barred)
        mean = np.broadcast_to(trend.predict(training.patches_of), training.scores.shape)
        residuals = training.scores - mean

        absolute_residuals = np.abs(residuals)
        patches_of = _with_fitted_mean(training.patches_of, training.patch_shape, mean)
        spread_terms = [Spline((_FITTED_MEAN,), quantile_knots(mean)), *chosen.spread_terms]
        spread_fit = training.fit(spread_terms, patches_of, absolute_residuals)
        least_spread = max(_LEAST_SPREAD * float(np.nanmean(absolute_residuals)), _ROUNDING)
        spread = np.maximum(spread_fit.predict(patches_of), least_spread)

        by_patch = training.within_patch_share < _SMOOTH_BELOW_SHARE
        shapes = Shapes.fit(mean, spread, residuals / spread, by_patch)
        return Tie(trend, spread_fit, least_spread, shapes)

    def _choose_terms(self, number: int, barred: Collection[int]) -> ChosenTerms:
        """Choose, once, the regression terms that predict a channel from those not ``barred``."""
        key = number, frozenset(barred)
        if key not in self._chosen_terms:
            has_spread = not self.store_scores.channels[number].is_class
            is_used = self._independent_rows(number)
            self._chosen_terms[key] = self.term_screen.select(number, barred, is_used, has_spread)
        return self._chosen_terms[key]

    def _trend(self, number: int, barred: Collection[int]) -> Trend:
        """Fit a channel's mean on those not ``barred``: regression terms, and then a spline."""
        key = number, frozenset(barred)
        if key not in self._trends:
            training = self._training(number)
            terms = self._choose_terms(number, barred).mean_terms
            term_sum = training.fit(terms, training.patches_of, training.scores)
            # Ranking bends a channel's scale, so what adds up in its units need not in its scores.
            sum_of_terms = term_sum.predict(training.patches_of)
            spline = TermOnScores(
                Spline((_FITTED_MEAN,), quantile_knots(sum_of_terms)), on_means=False
            )
            patches_of = _with_fitted_mean(training.patches_of, training.patch_shape, sum_of_terms)
            final_spline = TermSum.fit([spline], patches_of, training.patch_shape, training.scores)
            self._trends[key] = Trend(term_sum, final_spline)
        return self._trends[key]

    def _independent_rows(self, number: int) -> np.ndarray:
        """Mark the rows that hold a channel; one at each location, if they repeat each other.

        The mask is over the finder's sample of rows, and ``number`` is the channel's.
        """
        centres = self.term_screen.centre_scores[number]
        is_known = ~np.isnan(centres)
        if np.array_equal(centres, centres[self._first_row_at_location], equal_nan=True):
            return is_known & (self._first_row_at_location == np.arange(len(centres)))
        return is_known

    def _training(self, number: int) -> _Training:
        """Gather a channel's (row, cell) scores to fit its tie on, and a look-up of others'."""
        is_used = self._independent_rows(number)
        rows = slice(None) if is_used.all() else is_used

        @cache
        def patches_of(number: int) -> Patches:
            return self._patches(number).of_rows(rows)

        patches = patches_of(number)
        # The median, as a layer that jumps in a few patches is still smooth in the rest.
        variance_within = np.nanmedian(patch_means(np.square(patches.cells - patches.mean)))
        total_variance = variance_within + np.nanvar(patches.mean)
        return _Training(
            patches_of, patches.patch_shape, patches.cells, float(variance_within / total_variance)
        )
