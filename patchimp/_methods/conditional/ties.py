"""Score a channel given the few others that it is tied to in more than a straight line.

A cell's score is standardised by the mean and spread that those others predict. Its rank among
cells with a like mean and spread then gives a new normal score, which says nothing of them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.normal_scores import Grid, Patches, PatchesOf, patch_means
from patchimp._methods.conditional.screening import ChosenTerms, Screen, quantile_knots
from patchimp._methods.conditional.shapes import Shapes
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.conditional.terms import PlacedTerm, Spline, Term, TermSum, at_both_levels

_MOST_SCREENED = 1 << 21  # points times channels
_ROW_LIMITS = (2048, 16_384)  # on the rows that this allows
_MOST_FITTED_CELLS = 16_384  # though each patch gives at least two
_LEAST_SPREAD = 0.1  # as a share of the average spread
_ROUNDING = 1e-7  # a spread of scores that is only rounding
_SMOOTH = 0.1  # a layer with less than this share of its variance within patches
_FITTED_MEAN = -1  # stands for the number of a channel, in a term that reads the fitted mean


@dataclass(frozen=True, eq=False)
class Trend:
    """A channel's mean score given the others: a sum of terms, bent by one more spline."""

    terms: TermSum
    bend: TermSum

    def predict(self, patches_of: PatchesOf) -> np.ndarray:
        """Return the (..., row, cell) means. An axis along which none varies has length 1."""
        unbent = self.terms.predict(patches_of)
        return self.bend.predict(_with_fitted_mean(patches_of, self.terms.grid, unbent))


class Forecast(NamedTuple):
    """What the others say of a channel's cells. Each field broadcasts to (..., row, cell)."""

    mean: np.ndarray
    spread: np.ndarray
    bins: np.ndarray  # the numbers of the bins that give the shape

    def of_first(self, n_rows: int) -> "Forecast":
        return Forecast(self.mean[:n_rows], self.spread[:n_rows], self.bins[:n_rows])


@dataclass(frozen=True, eq=False)
class Tie:
    """The distribution of a channel's scores given a few others: its mean, spread and shape."""

    trend: Trend
    spread: TermSum
    least_spread: float
    shapes: Shapes

    @property
    def channels(self) -> set[int]:
        """The numbers of the channels that it reads."""
        return self.trend.terms.channels | self.spread.channels - {_FITTED_MEAN}

    def forecast(self, patches_of: PatchesOf) -> Forecast:
        """Return what the other channels' patches say of this channel's cells."""
        mean = self.trend.predict(patches_of)
        spread = self.spread.predict(_with_fitted_mean(patches_of, self.spread.grid, mean))
        spread = np.maximum(spread, self.least_spread)
        return Forecast(mean, spread, self.shapes.bins(mean, spread))

    def untied(self, scores: np.ndarray, forecast: Forecast) -> np.ndarray:
        """Turn a channel's plain normal scores into its scores given the others."""
        standardised = (scores - forecast.mean) / forecast.spread
        return self.shapes.to_scores(standardised, forecast.bins)

    def tied(self, untied: np.ndarray, forecast: Forecast) -> np.ndarray:
        """Turn scores given the others back into plain normal scores."""
        scores = self.shapes.from_scores(untied, forecast.bins)
        scores *= forecast.spread
        scores += forecast.mean
        return scores


def _with_fitted_mean(patches_of: PatchesOf, grid: Grid, mean: np.ndarray) -> PatchesOf:
    """Let terms read a fitted mean on this grid as if it were one more channel."""
    level = mean.mean(axis=-1, keepdims=True)
    fitted = Patches(grid, cells=mean, centre=level, mean=level)
    return lambda number: fitted if number == _FITTED_MEAN else patches_of(number)


class _Training(NamedTuple):
    """The cells that one channel's tie is fitted on."""

    patches_of: PatchesOf
    grid: Grid
    scores: np.ndarray  # (row, cell)
    texture_share: float  # of their variance, that lies within a typical patch

    def fit(self, terms: list[Term], patches_of: PatchesOf, response: np.ndarray) -> TermSum:
        """Fit a (row, cell) response by these terms, on cells and on patch means."""
        placed = at_both_levels(terms, patches_of)
        return TermSum.fit(placed, patches_of, self.grid, response, self.texture_share)


class TieFinder:
    """Finds and fits the ties of a store's channels, on a bounded sample of its points."""

    def __init__(self, stored: StoreScores) -> None:
        self.stored = stored
        n_rows = np.clip(_MOST_SCREENED // len(stored.channels), *_ROW_LIMITS)
        self.rows = np.argsort(stored.lots)[:n_rows]
        self.screen = Screen(stored.means[:, self.rows] + stored.centres[:, self.rows])
        locations = stored.store_locations[stored.rows[self.rows]]
        _, first_rows, location_numbers = np.unique(
            locations, return_index=True, return_inverse=True
        )
        self._first_at_location = first_rows[location_numbers]
        most_cells = max(_MOST_FITTED_CELLS // len(self.rows), 2)
        self._patches = cache(partial(stored.patches, rows=self.rows, most_cells=most_cells))
        self._chosen_terms: dict[tuple[int, frozenset[int]], ChosenTerms] = {}
        self._trends: dict[tuple[int, frozenset[int]], Trend] = {}

    def curved_trend(self, number: int, barred: Collection[int]) -> Trend | None:
        """Return a channel's mean given those that are not barred, unless it is straight."""
        if not self._choose_terms(number, barred).is_curved:
            return None
        return self._trend(number, barred)

    def tie(self, number: int, barred: Collection[int], even_if_straight: bool) -> Tie | None:
        """Return a channel's tie to those that are not barred, unless it is straight and even."""
        chosen = self._choose_terms(number, barred)
        is_wanted = even_if_straight and bool(chosen.mean_terms)
        if not (chosen.is_curved or chosen.is_uneven or is_wanted):
            return None

        training = self._training(number)
        trend = self._trend(number, barred)
        mean = np.broadcast_to(trend.predict(training.patches_of), training.scores.shape)
        residuals = training.scores - mean

        sizes = np.abs(residuals)
        patches_of = _with_fitted_mean(training.patches_of, training.grid, mean)
        terms = [Spline((_FITTED_MEAN,), quantile_knots(mean)), *chosen.spread_terms]
        spread_sum = training.fit(terms, patches_of, sizes)
        least_spread = max(_LEAST_SPREAD * float(np.nanmean(sizes)), _ROUNDING)
        spread = np.maximum(spread_sum.predict(patches_of), least_spread)

        by_patch = training.texture_share < _SMOOTH
        shapes = Shapes.fit(mean, spread, residuals / spread, by_patch)
        return Tie(trend, spread_sum, least_spread, shapes)

    def _choose_terms(self, number: int, barred: Collection[int]) -> ChosenTerms:
        key = number, frozenset(barred)
        if key not in self._chosen_terms:
            has_spread = not self.stored.channels[number].is_class
            is_used = self._independent_rows(number)
            self._chosen_terms[key] = self.screen.select(number, barred, is_used, has_spread)
        return self._chosen_terms[key]

    def _trend(self, number: int, barred: Collection[int]) -> Trend:
        key = number, frozenset(barred)
        if key not in self._trends:
            training = self._training(number)
            terms = self._choose_terms(number, barred).mean_terms
            term_sum = training.fit(terms, training.patches_of, training.scores)
            # Ranking bends a channel's scale, so what adds up in its units need not in its scores.
            unbent = term_sum.predict(training.patches_of)
            spline = PlacedTerm(Spline((_FITTED_MEAN,), quantile_knots(unbent)), on_means=False)
            patches_of = _with_fitted_mean(training.patches_of, training.grid, unbent)
            bend = TermSum.fit([spline], patches_of, training.grid, training.scores)
            self._trends[key] = Trend(term_sum, bend)
        return self._trends[key]

    def _independent_rows(self, number: int) -> np.ndarray:
        """Mark the rows that hold a channel; one at each location, if they repeat each other."""
        centres = self.screen.centres[number]
        is_known = ~np.isnan(centres)
        if np.array_equal(centres, centres[self._first_at_location], equal_nan=True):
            return is_known & (self._first_at_location == np.arange(len(centres)))
        return is_known

    def _training(self, number: int) -> _Training:
        is_used = self._independent_rows(number)
        rows = slice(None) if is_used.all() else is_used

        @cache
        def patches_of(number: int) -> Patches:
            return self._patches(number).of_rows(rows)

        patches = patches_of(number)
        # The median, as a layer that jumps in a few patches is still smooth in the rest.
        texture = np.nanmedian(patch_means(np.square(patches.cells - patches.mean)))
        total = texture + np.nanvar(patches.mean)
        return _Training(patches_of, patches.grid, patches.cells, float(texture / total))
