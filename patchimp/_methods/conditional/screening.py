"""Choose the few terms that tell of a channel's mean and spread, on the points' own cells.

There are too many terms to test them all in every round. So matrix products rank them roughly,
and only the leaders are tested exactly. A term must pass a Bonferroni test among all of its kind.
"""

from collections.abc import Collection
from math import comb
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.normal_scores import zero_filled
from patchimp._methods.conditional.terms import Product, Spline, Term

_LINE_ALPHA = 0.05
_CURVE_ALPHA = 0.01  # stricter, as one false curve takes a channel off the plain linear method
_MOST_LINES = 20
_MOST_CURVES = 10  # splines and products
_MOST_SPREADS = 3
_FEWEST_ROWS_FOR_A_COLUMN = 4
_FEWEST_ROWS = 40
_USUAL_COLUMNS = 32

_FEW_KNOTS = (-1.35, -0.675, 0.0, 0.675, 1.35)  # the middle three are the quartiles of scores
_MANY_KNOTS = (-2.0, -1.35, -0.675, -0.32, 0.0, 0.32, 0.675, 1.35, 2.0)
_ROWS_FOR_MANY_KNOTS = 200
# More rows show smaller effects, and so also what a coarse spline leaves of a driver in its proxy.
_MOST_KNOTS = tuple(np.linspace(-2.56, 2.56, 17).tolist())
_ROWS_FOR_MOST_KNOTS = 1500

_FACTORS = 8  # channels whose products with all the others are ranked in a round
_MOST_TESTED = 3  # terms of each kind that are tested exactly in a round
_WORTH_TESTING = 0.7  # a rough chi-square must reach this share of the critical one
_ROUNDING = 1e-8  # a mean square of scores that is only rounding


class ChosenTerms(NamedTuple):
    """The terms that were chosen for one channel."""

    mean_terms: list[Term]
    spread_terms: list[Term]
    is_curved: bool  # whether the mean needs more than straight lines
    is_uneven: bool  # whether the spread varies


class _ForwardFit:
    """Least squares on a growing set of columns. Rows that are not used are held at 0."""

    def __init__(self, response: np.ndarray, is_used_row: np.ndarray) -> None:
        """Fit just an intercept to a (row,) response, by least squares in the used rows."""
        self.is_used_row = is_used_row.astype(float)
        self.n_rows = int(is_used_row.sum())
        # It has room to spare, so that adding a column copies nothing.
        self._basis_buffer = np.empty((_USUAL_COLUMNS, len(response)))
        self._basis_buffer[0] = self.is_used_row / np.sqrt(self.n_rows)
        self.basis = self._basis_buffer[:1]  # orthonormal, as (column, row)
        self.residual = np.where(is_used_row, response - response[is_used_row].mean(), 0)

    @property
    def variance(self) -> float:
        """The mean square of the residual."""
        return float(self.residual @ self.residual) / self.n_rows

    def new_directions(self, columns: list[np.ndarray]) -> np.ndarray:
        """Return an orthonormal (direction, row) basis of what some columns would add.

        Each of the regression's ``columns`` is (row,).
        """
        added = np.array(columns, float)
        added *= self.is_used_row
        added -= np.dot(added @ self.basis.T, self.basis)
        eigenvalues, eigenvectors = np.linalg.eigh(added @ added.T)
        is_new = eigenvalues > _ROUNDING * self.n_rows
        return np.dot((eigenvectors[:, is_new] / np.sqrt(eigenvalues[is_new])).T, added)

    def p_value(self, directions: np.ndarray) -> float:
        """Return the p-value of new directions, or 1 if there are none or too few rows for them.

        It is a score test with a sandwich variance, or an uneven spread would pass for a curve.
        ``directions`` are orthonormal (direction, row) columns that might be added to the fit.
        """
        from scipy.special import chdtrc

        n_columns = len(self.basis) + len(directions)
        if not len(directions) or n_columns * _FEWEST_ROWS_FOR_A_COLUMN > self.n_rows:
            return 1.0
        slope_by_row = directions * self.residual  # (direction, row)
        slopes = slope_by_row.sum(axis=1)
        covariance = slope_by_row @ slope_by_row.T + _ROUNDING * np.eye(len(slopes))
        chi_square = slopes @ np.linalg.solve(covariance, slopes)
        share_left = 1 - len(self.basis) / self.n_rows  # of the noise, in the residual
        return float(chdtrc(len(slopes), chi_square * share_left))

    def add(self, directions: np.ndarray) -> None:
        """Add orthonormal (direction, row) columns to the fit, and update its residual."""
        start, stop = len(self.basis), len(self.basis) + len(directions)
        if stop > len(self._basis_buffer):
            self._basis_buffer = np.concatenate(
                [self._basis_buffer, np.empty_like(self._basis_buffer)]
            )
        self._basis_buffer[start:stop] = directions
        self.basis = self._basis_buffer[:stop]
        self.residual = self.residual - np.dot(directions @ self.residual, directions)

    def add_if_significant(self, columns: list[np.ndarray], alpha: float) -> bool:
        """Add (row,) columns if their joint p-value is under ``alpha``, and say whether it was."""
        directions = self.new_directions(columns)  # one (direction, row) array
        is_significant = self.p_value(directions) < alpha
        if is_significant:
            self.add(directions)
        return is_significant


class Screen:
    """Chooses terms, given the (channel, row) scores of centre cells, with NaN where missing."""

    def __init__(self, centres: np.ndarray) -> None:
        """Prepare to rank regression terms, given the (channel, row) scores of centre cells."""
        self.centre_scores = centres
        # Single precision is enough to rank terms, and takes half the time.
        self._scores = zero_filled(centres).astype(np.float32)
        self._squares = np.square(self._scores)
        magnitudes = np.abs(self._scores)
        magnitudes -= magnitudes.mean(axis=1, keepdims=True)
        self._standardised_magnitudes = magnitudes / np.maximum(
            np.linalg.norm(magnitudes, axis=1, keepdims=True), 1e-3
        )

        # For each channel, an orthonormal basis of its spline: the line first, then the rest.
        n_channels, n_rows = centres.shape
        n_columns = 1 + len(_FEW_KNOTS) + int(np.isnan(centres).any())
        self._spline_bases = np.empty((n_channels, n_columns, n_rows), np.float32)
        for number, scores in enumerate(centres):
            columns = np.array(Spline((number,), _FEW_KNOTS).columns([scores])[:n_columns])
            columns -= columns.mean(axis=1, keepdims=True)
            gram = columns @ columns.T + _ROUNDING * n_rows * np.eye(n_columns)
            self._spline_bases[number] = np.linalg.inv(np.linalg.cholesky(gram)) @ columns

    def select(
        self, number: int, barred: Collection[int], is_used_row: np.ndarray, with_spread: bool
    ) -> ChosenTerms:
        """Choose the regression terms that predict one channel, from the channels not ``barred``.

        The terms of its mean are lines, splines and products. ``with_spread`` also chooses splines
        that predict the size of its residuals. ``is_used_row`` marks the rows to fit.
        """
        is_allowed_channel = np.ones(len(self.centre_scores), bool)
        is_allowed_channel[list(barred)] = False
        if is_used_row.sum() < _FEWEST_ROWS or not is_allowed_channel.any():
            return ChosenTerms([], [], is_curved=False, is_uneven=False)

        mean_fit = _ForwardFit(self.centre_scores[number], is_used_row)
        lines = self._add_lines(mean_fit, is_allowed_channel)
        curves = self._add_curves(mean_fit, is_allowed_channel, lines)
        channels_with_splines = {term.channels for term in curves if isinstance(term, Spline)}
        mean_terms = curves + [line for line in lines if line.channels not in channels_with_splines]
        if not with_spread or mean_fit.variance < _ROUNDING:
            return ChosenTerms(mean_terms, [], bool(curves), is_uneven=False)

        spread_fit = _ForwardFit(np.abs(mean_fit.residual), is_used_row)
        spread_follows_mean = False
        if mean_terms:
            fitted = self.centre_scores[number] - mean_fit.residual
            spline = Spline((number,), quantile_knots(fitted[is_used_row]))
            spread_follows_mean = spread_fit.add_if_significant(
                spline.columns([fitted]), _CURVE_ALPHA
            )
        spread_terms = self._add_spreads(spread_fit, is_allowed_channel)
        return ChosenTerms(
            mean_terms, spread_terms, bool(curves), spread_follows_mean or bool(spread_terms)
        )

    def _add_lines(self, fit: _ForwardFit, is_allowed_channel: np.ndarray) -> list[Term]:
        """Add the allowed channel that explains most to the fit, for as long as it is significant.

        Returns the straight-line terms that were added. A `Product` of one channel is a line.
        """
        squares = self._squares @ fit.is_used_row.astype(np.float32)
        squares_left = squares.copy()  # each channel's sum of squares outside the fit's basis
        alpha = _LINE_ALPHA / is_allowed_channel.sum()
        lines: list[Term] = []
        while len(lines) < _MOST_LINES:
            squares_left -= np.square(self._scores @ fit.basis[-1].astype(np.float32))
            products_with_residual = self._scores @ fit.residual.astype(np.float32)
            squares_explained = np.square(products_with_residual) / np.maximum(
                squares_left, 1e-4 * squares + _ROUNDING
            )
            chi_squares = squares_explained * is_allowed_channel / max(fit.variance, _ROUNDING)
            promising_channels = _most_promising(chi_squares, 1, alpha)
            if not promising_channels:
                break
            line = Product((promising_channels[0],))
            if not fit.add_if_significant(self._columns(line), alpha):
                break
            lines.append(line)
        return lines

    def _add_curves(
        self, fit: _ForwardFit, is_allowed_channel: np.ndarray, lines: list[Term]
    ) -> list[Term]:
        """Add significant splines and products, a few at a time, until none is left.

        ``is_allowed_channel`` marks the channels that they may read, and ``lines`` are the terms in
        the fit.
        """
        curves: list[Term] = []
        while len(curves) < _MOST_CURVES and fit.variance > _ROUNDING:
            n_before = len(curves)
            chi_square_by_term = self._leading_splines(fit, is_allowed_channel, with_line=False)
            chi_square_by_term |= self._leading_products(fit, is_allowed_channel, lines + curves)
            for term in sorted(
                chi_square_by_term, key=chi_square_by_term.__getitem__, reverse=True
            ):
                alpha_for = _product_alpha if isinstance(term, Product) else _spline_alpha
                alpha = alpha_for(is_allowed_channel)
                if fit.add_if_significant(self._columns(term), alpha):
                    curves.append(term)
            if len(curves) == n_before:
                break
        return curves

    def _add_spreads(self, fit: _ForwardFit, is_allowed_channel: np.ndarray) -> list[Term]:
        """Add the best spline to a fit of residuals' sizes, for as long as it is significant."""
        splines: list[Term] = []
        while len(splines) < _MOST_SPREADS and fit.variance > _ROUNDING:
            best_spline = next(
                iter(self._leading_splines(fit, is_allowed_channel, with_line=True)), None
            )
            alpha = _spline_alpha(is_allowed_channel)
            if best_spline is None or not fit.add_if_significant(self._columns(best_spline), alpha):
                break
            splines.append(best_spline)
        return splines

    def _leading_splines(
        self, fit: _ForwardFit, is_allowed_channel: np.ndarray, with_line: bool
    ) -> dict[Term, float]:
        """Return the splines that seem to explain most, best first, with rough chi-squares.

        ``is_allowed_channel`` marks channels. Unless ``with_line``, a spline's straight part does
        not count.
        """
        n_channels, _, n_rows = self._spline_bases.shape
        products_with_residual = self._spline_bases.reshape(-1, n_rows) @ fit.residual.astype(
            np.float32
        )
        products_with_residual = products_with_residual.reshape(n_channels, -1)[
            :, 0 if with_line else 1 :
        ]
        noise = fit.variance * fit.n_rows / n_rows
        chi_squares = np.square(products_with_residual).sum(axis=1) / noise * is_allowed_channel
        knots = _knots_for(fit.n_rows)
        promising_channels = _most_promising(
            chi_squares, products_with_residual.shape[1], _spline_alpha(is_allowed_channel)
        )
        return {Spline((number,), knots): chi_squares[number] for number in promising_channels}

    def _leading_products(
        self, fit: _ForwardFit, is_allowed_channel: np.ndarray, chosen: list[Term]
    ) -> dict[Term, float]:
        """Return the products that seem to explain most, with rough chi-squares.

        A product is large only where both its factors are. So one factor is sought among the
        channels whose size goes with the residual's, or that lead the terms already ``chosen``.
        """
        residual = fit.residual.astype(np.float32)
        promise_as_factor = self._standardised_magnitudes @ np.abs(residual)
        for term in chosen[: _FACTORS // 4]:
            promise_as_factor[term.channels[0]] = np.inf
        allowed = np.flatnonzero(is_allowed_channel)
        factor_channels = allowed[np.argsort(-promise_as_factor[allowed])[:_FACTORS]]

        weighted = self._scores[factor_channels] * residual
        products_with_residual = self._scores @ weighted.T  # (channel, factor)
        noise = self._squares @ np.square(weighted).T
        chi_squares = (
            np.square(products_with_residual)
            / np.maximum(noise, _ROUNDING)
            * is_allowed_channel[:, None]
        )
        # A square is a spline's work.
        chi_squares[factor_channels, np.arange(len(factor_channels))] = 0
        products: dict[Term, float] = {}
        for position in _most_promising(chi_squares.ravel(), 1, _product_alpha(is_allowed_channel)):
            number, factor = divmod(position, len(factor_channels))
            pair = sorted([number, int(factor_channels[factor])])
            products[Product(tuple(pair))] = chi_squares[number, factor]
        return products

    def _columns(self, term: Term) -> list[np.ndarray]:
        """Return the (row,) regression columns of a spline or product, on the centre cells."""
        return term.columns([self.centre_scores[number] for number in term.channels])


def _knots_for(n_rows: int) -> tuple[float, ...]:
    """Return the knots of a spline of normal scores that is fitted to so many rows."""
    if n_rows >= _ROWS_FOR_MOST_KNOTS:
        return _MOST_KNOTS
    return _MANY_KNOTS if n_rows >= _ROWS_FOR_MANY_KNOTS else _FEW_KNOTS


def _spline_alpha(is_allowed_channel: np.ndarray) -> float:
    """Return the p-value that a spline must beat, as one of the allowed channels."""
    return _CURVE_ALPHA / is_allowed_channel.sum()


def _product_alpha(is_allowed_channel: np.ndarray) -> float:
    """Return the p-value that a product must beat, as one of all the allowed pairs."""
    return _CURVE_ALPHA / max(comb(is_allowed_channel.sum(), 2), 1)


def _most_promising(chi_squares: np.ndarray, degrees_of_freedom: int, alpha: float) -> list[int]:
    """Return the positions of the largest rough chi-squares that may pass a test at ``alpha``.

    They are only a few, with the largest first.
    """
    from scipy.special import chdtri

    promising = np.flatnonzero(chi_squares > _WORTH_TESTING * chdtri(degrees_of_freedom, alpha))
    return promising[np.argsort(-chi_squares[promising])[:_MOST_TESTED]].tolist()


def quantile_knots(values: np.ndarray) -> tuple[float, ...]:
    """Return a spline's knots for any values, at the quantiles where normal scores have theirs."""
    from scipy.special import ndtr

    ordered = np.sort(values, axis=None)
    ranks = (ndtr(_FEW_KNOTS) * len(ordered)).astype(int)
    return tuple(np.unique(ordered[ranks]).tolist())
