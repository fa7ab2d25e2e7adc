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

_LINE_LEVEL = 0.05
_CURVE_LEVEL = 0.01  # stricter, as one false curve takes a channel off the plain linear method
_MOST_LINES = 20
_MOST_CURVES = 10  # splines and products
_MOST_SPREADS = 3
_ROWS_FOR_A_COLUMN = 4
_FEWEST_ROWS = 40
_USUAL_COLUMNS = 32

_FEW_KNOTS = (-1.35, -0.675, 0.0, 0.675, 1.35)  # the middle three are the quartiles of scores
_MANY_KNOTS = (-2.0, -1.35, -0.675, -0.32, 0.0, 0.32, 0.675, 1.35, 2.0)
_ROWS_FOR_MANY_KNOTS = 200
# More rows show smaller effects, and so also what a coarse spline leaves of a driver in its proxy.
_MOST_KNOTS = tuple(np.linspace(-2.56, 2.56, 17).tolist())
_ROWS_FOR_MOST_KNOTS = 1500

_FACTORS = 8  # channels whose products with all the others are ranked in a round
_LEADERS = 3  # terms of each kind that are tested exactly in a round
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

    def __init__(self, response: np.ndarray, is_used: np.ndarray) -> None:
        self.is_used = is_used.astype(float)
        self.n_rows = int(is_used.sum())
        self._room = np.empty((_USUAL_COLUMNS, len(response)))  # so that adding copies nothing
        self._room[0] = self.is_used / np.sqrt(self.n_rows)
        self.basis = self._room[:1]  # orthonormal, as (column, row)
        self.residual = np.where(is_used, response - response[is_used].mean(), 0)

    @property
    def variance(self) -> float:
        """The mean square of the residual."""
        return float(self.residual @ self.residual) / self.n_rows

    def new_directions(self, columns: list[np.ndarray]) -> np.ndarray:
        """Return an orthonormal (direction, row) basis of what some columns would add."""
        added = np.array(columns, float)
        added *= self.is_used
        added -= np.dot(added @ self.basis.T, self.basis)
        sizes, axes = np.linalg.eigh(added @ added.T)
        is_new = sizes > _ROUNDING * self.n_rows
        return np.dot((axes[:, is_new] / np.sqrt(sizes[is_new])).T, added)

    def p_value(self, directions: np.ndarray) -> float:
        """Return the p-value of new directions, or 1 if there are none or too few rows for them.

        It is a score test with a sandwich variance, or an uneven spread would pass for a curve.
        """
        from scipy.special import chdtrc

        n_columns = len(self.basis) + len(directions)
        if not len(directions) or n_columns * _ROWS_FOR_A_COLUMN > self.n_rows:
            return 1.0
        evidence = directions * self.residual  # (direction, row)
        slopes = evidence.sum(axis=1)
        covariance = evidence @ evidence.T + _ROUNDING * np.eye(len(slopes))
        chi_square = slopes @ np.linalg.solve(covariance, slopes)
        share_left = 1 - len(self.basis) / self.n_rows  # of the noise, in the residual
        return float(chdtrc(len(slopes), chi_square * share_left))

    def add(self, directions: np.ndarray) -> None:
        start, stop = len(self.basis), len(self.basis) + len(directions)
        if stop > len(self._room):
            self._room = np.concatenate([self._room, np.empty_like(self._room)])
        self._room[start:stop] = directions
        self.basis = self._room[:stop]
        self.residual = self.residual - np.dot(directions @ self.residual, directions)

    def add_if_significant(self, columns: list[np.ndarray], level: float) -> bool:
        """Add some columns if their p-value is under the level, and say whether it was."""
        directions = self.new_directions(columns)
        is_significant = self.p_value(directions) < level
        if is_significant:
            self.add(directions)
        return is_significant


class Screen:
    """Chooses terms, given the (channel, row) scores of centre cells, with NaN where missing."""

    def __init__(self, centres: np.ndarray) -> None:
        self.centres = centres
        # Single precision is enough to rank terms, and takes half the time.
        self._lines = zero_filled(centres).astype(np.float32)
        self._squares = np.square(self._lines)
        sizes = np.abs(self._lines)
        sizes -= sizes.mean(axis=1, keepdims=True)
        self._sizes = sizes / np.maximum(np.linalg.norm(sizes, axis=1, keepdims=True), 1e-3)

        # For each channel, an orthonormal basis of its spline: the line first, then the rest.
        n_channels, n_rows = centres.shape
        n_columns = 1 + len(_FEW_KNOTS) + int(np.isnan(centres).any())
        self._splines = np.empty((n_channels, n_columns, n_rows), np.float32)
        for number, scores in enumerate(centres):
            columns = np.array(Spline((number,), _FEW_KNOTS).columns([scores])[:n_columns])
            columns -= columns.mean(axis=1, keepdims=True)
            gram = columns @ columns.T + _ROUNDING * n_rows * np.eye(n_columns)
            self._splines[number] = np.linalg.inv(np.linalg.cholesky(gram)) @ columns

    def select(
        self, number: int, barred: Collection[int], is_used: np.ndarray, with_spread: bool
    ) -> ChosenTerms:
        """Choose terms for one channel in the rows that are used, from channels not ``barred``."""
        is_allowed = np.ones(len(self.centres), bool)
        is_allowed[list(barred)] = False
        if is_used.sum() < _FEWEST_ROWS or not is_allowed.any():
            return ChosenTerms([], [], is_curved=False, is_uneven=False)

        mean_fit = _ForwardFit(self.centres[number], is_used)
        lines = self._add_lines(mean_fit, is_allowed)
        curves = self._add_curves(mean_fit, is_allowed, lines)
        splined = {term.channels for term in curves if isinstance(term, Spline)}
        mean_terms = curves + [line for line in lines if line.channels not in splined]
        if not with_spread or mean_fit.variance < _ROUNDING:
            return ChosenTerms(mean_terms, [], bool(curves), is_uneven=False)

        spread_fit = _ForwardFit(np.abs(mean_fit.residual), is_used)
        follows_mean = False
        if mean_terms:
            fitted = self.centres[number] - mean_fit.residual
            spline = Spline((number,), quantile_knots(fitted[is_used]))
            follows_mean = spread_fit.add_if_significant(spline.columns([fitted]), _CURVE_LEVEL)
        spreads = self._add_spreads(spread_fit, is_allowed)
        return ChosenTerms(mean_terms, spreads, bool(curves), follows_mean or bool(spreads))

    def _add_lines(self, fit: _ForwardFit, is_allowed: np.ndarray) -> list[Term]:
        """Add the channel that explains most, for as long as that one is significant."""
        squares = self._squares @ fit.is_used.astype(np.float32)
        unspanned = squares.copy()  # each channel's sum of squares outside the fit's basis
        level = _LINE_LEVEL / is_allowed.sum()
        lines: list[Term] = []
        while len(lines) < _MOST_LINES:
            unspanned -= np.square(self._lines @ fit.basis[-1].astype(np.float32))
            overlaps = self._lines @ fit.residual.astype(np.float32)
            gains = np.square(overlaps) / np.maximum(unspanned, 1e-4 * squares + _ROUNDING)
            chi_squares = gains * is_allowed / max(fit.variance, _ROUNDING)
            leaders = _leaders(chi_squares, 1, level)
            if not leaders:
                break
            line = Product((leaders[0],))
            if not fit.add_if_significant(self._columns(line), level):
                break
            lines.append(line)
        return lines

    def _add_curves(
        self, fit: _ForwardFit, is_allowed: np.ndarray, lines: list[Term]
    ) -> list[Term]:
        """Add significant splines and products, in rounds, until a round adds none."""
        curves: list[Term] = []
        while len(curves) < _MOST_CURVES and fit.variance > _ROUNDING:
            n_before = len(curves)
            leaders = self._leading_splines(fit, is_allowed, with_line=False)
            leaders |= self._leading_products(fit, is_allowed, lines + curves)
            for term in sorted(leaders, key=leaders.__getitem__, reverse=True):
                level_for = _product_level if isinstance(term, Product) else _spline_level
                level = level_for(is_allowed)
                if fit.add_if_significant(self._columns(term), level):
                    curves.append(term)
            if len(curves) == n_before:
                break
        return curves

    def _add_spreads(self, fit: _ForwardFit, is_allowed: np.ndarray) -> list[Term]:
        """Add the leading spline, for as long as that one is significant."""
        splines: list[Term] = []
        while len(splines) < _MOST_SPREADS and fit.variance > _ROUNDING:
            leader = next(iter(self._leading_splines(fit, is_allowed, with_line=True)), None)
            level = _spline_level(is_allowed)
            if leader is None or not fit.add_if_significant(self._columns(leader), level):
                break
            splines.append(leader)
        return splines

    def _leading_splines(
        self, fit: _ForwardFit, is_allowed: np.ndarray, with_line: bool
    ) -> dict[Term, float]:
        """Return the splines that seem to explain most, best first, with rough chi-squares."""
        n_channels, _, n_rows = self._splines.shape
        overlaps = self._splines.reshape(-1, n_rows) @ fit.residual.astype(np.float32)
        overlaps = overlaps.reshape(n_channels, -1)[:, 0 if with_line else 1 :]
        noise = fit.variance * fit.n_rows / n_rows
        chi_squares = np.square(overlaps).sum(axis=1) / noise * is_allowed
        knots = _knots_for(fit.n_rows)
        leaders = _leaders(chi_squares, overlaps.shape[1], _spline_level(is_allowed))
        return {Spline((number,), knots): chi_squares[number] for number in leaders}

    def _leading_products(
        self, fit: _ForwardFit, is_allowed: np.ndarray, chosen: list[Term]
    ) -> dict[Term, float]:
        """Return the products that seem to explain most, with rough chi-squares.

        A product is large only where both its factors are. So one factor is sought among the
        channels whose size goes with the residual's, or that lead the terms already ``chosen``.
        """
        residual = fit.residual.astype(np.float32)
        promise = self._sizes @ np.abs(residual)
        for term in chosen[: _FACTORS // 4]:
            promise[term.channels[0]] = np.inf
        allowed = np.flatnonzero(is_allowed)
        factors = allowed[np.argsort(-promise[allowed])[:_FACTORS]]

        weighted = self._lines[factors] * residual
        overlaps = self._lines @ weighted.T  # (channel, factor)
        noise = self._squares @ np.square(weighted).T
        chi_squares = np.square(overlaps) / np.maximum(noise, _ROUNDING) * is_allowed[:, None]
        chi_squares[factors, np.arange(len(factors))] = 0  # a square is a spline's work
        products: dict[Term, float] = {}
        for position in _leaders(chi_squares.ravel(), 1, _product_level(is_allowed)):
            number, factor = divmod(position, len(factors))
            pair = sorted([number, int(factors[factor])])
            products[Product(tuple(pair))] = chi_squares[number, factor]
        return products

    def _columns(self, term: Term) -> list[np.ndarray]:
        return term.columns([self.centres[number] for number in term.channels])


def _knots_for(n_rows: int) -> tuple[float, ...]:
    """Return the knots of a spline of normal scores that is fitted to so many rows."""
    if n_rows >= _ROWS_FOR_MOST_KNOTS:
        return _MOST_KNOTS
    return _MANY_KNOTS if n_rows >= _ROWS_FOR_MANY_KNOTS else _FEW_KNOTS


def _spline_level(is_allowed: np.ndarray) -> float:
    """Return the p-value that a spline must beat, as one of the allowed channels."""
    return _CURVE_LEVEL / is_allowed.sum()


def _product_level(is_allowed: np.ndarray) -> float:
    """Return the p-value that a product must beat, as one of all the allowed pairs."""
    return _CURVE_LEVEL / max(comb(is_allowed.sum(), 2), 1)


def _leaders(chi_squares: np.ndarray, freedom: int, level: float) -> list[int]:
    """Return the positions of the few largest that are worth an exact test, largest first."""
    from scipy.special import chdtri

    promising = np.flatnonzero(chi_squares > _WORTH_TESTING * chdtri(freedom, level))
    return promising[np.argsort(-chi_squares[promising])[:_LEADERS]].tolist()


def quantile_knots(values: np.ndarray) -> tuple[float, ...]:
    """Return knots for values that are not normal scores, at the quantiles that those have."""
    from scipy.special import ndtr

    ordered = np.sort(values, axis=None)
    ranks = (ndtr(_FEW_KNOTS) * len(ordered)).astype(int)
    return tuple(np.unique(ordered[ranks]).tolist())
