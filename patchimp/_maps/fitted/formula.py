"""Turn one output's clues into values, by weights that are fitted to labels.

The *terms* are the clues and a few of their products, which let a unit's weight vary with the
prediction. Each has a mean of 0 over the background, as true values have.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from patchimp._maps.fitted.clues import HALFWAY, LINEAR, Clues

_DEPARTURE = 0.05  # how far a unit's weights are expected to lie from those that all units share
_LARGEST_SCORE = 3  # in standard deviations, so that no product runs away
_LEAST_NOISE = 0.05  # of a unit's labels, so that an exact unit does not dictate the shared weights
_IDLE = 1e-5  # of the largest unit's labels; anything smaller is rounding
_COLLINEAR = 1e-8
_FOLDS = 4


@dataclass(frozen=True, eq=False)
class FormulaTerms:
    """Makes the terms of one output."""

    output: int
    prediction_spread: np.ndarray
    clue_spreads: np.ndarray  # (clue, unit, 1)
    means: np.ndarray | float = 0.0  # (term, unit, 1)

    @classmethod
    def of(cls, points: Clues, output: int) -> "FormulaTerms":
        """Find the scales and means of a formula's regressors, from the background's clues."""
        clue_spreads = _root_mean_square(points.by_unit[..., output])
        uncentred = cls(
            output, _root_mean_square(points.centred_prediction[:, output]), clue_spreads
        )
        return replace(uncentred, means=uncentred(points).mean(axis=2, keepdims=True))

    def __call__(self, clues: Clues) -> np.ndarray:
        """Return a formula's (term, unit, row) regressors, centred on the background's means.

        They are the clues, and some products that let a weight vary with the prediction. ``linear``
        is the clue from the mean gradient, and ``halfway`` that from halfway to the mean patch.
        """
        by_unit = clues.by_unit[..., self.output]  # (clue, unit, row)
        linear, halfway = by_unit[LINEAR], by_unit[HALFWAY]
        prediction = _bounded_score(
            clues.centred_prediction[:, self.output], self.prediction_spread
        )
        products = [
            linear * prediction,
            linear * prediction**2,
            halfway * prediction,
            halfway * prediction**2,
            linear * _bounded_score(linear, self.clue_spreads[LINEAR]),
            linear * _bounded_score(halfway, self.clue_spreads[HALFWAY]),
        ]
        return np.concatenate([by_unit, products]) - self.means


class Valued(NamedTuple):
    """What a formula makes of some rows."""

    values: np.ndarray  # (unit, row), which add up to each row's distance from the mean
    left_over: np.ndarray  # (row,): the part of that distance which the terms did not explain


@dataclass(frozen=True, eq=False)
class Formula:
    """Gives the values of one output."""

    terms: FormulaTerms
    weights: np.ndarray  # (unit, term)
    noise: np.ndarray  # (unit,): the mean square by which the labels miss the weighted terms

    @classmethod
    def fitted(cls, terms: FormulaTerms, regressors: np.ndarray, labels: np.ndarray) -> "Formula":
        """Fit (unit, label) labels by weighted least squares on (term, unit, label) regressors.

        ``terms`` is kept, to make such regressors for other cells. A unit whose labels are only
        rounding is idle, and gets no weight in the fit.
        """
        mean_squares = np.mean(np.square(labels, dtype=float), axis=1)
        is_idle = mean_squares <= _IDLE**2 * mean_squares.max()
        noise = mean_squares  # (unit,), as are the variances
        for _ in range(2):  # as the first fit tells the noise, by which the second is weighted
            variances = np.where(is_idle, np.inf, np.maximum(noise, _LEAST_NOISE**2 * mean_squares))
            weights = _pooled_weights(regressors, labels, variances)
            noise = np.mean((labels - _weighted(weights, regressors)) ** 2, axis=1)
        return cls(terms, weights, np.where(is_idle, 0, variances))

    def __call__(self, clues: Clues) -> Valued:
        """Return (unit, row) values that add up, and what the regression alone left over.

        ``terms`` makes the regressors from the clues, and ``noise`` is each unit's residual
        variance.
        """
        values = _weighted(self.weights, self.terms(clues))
        left_over = clues.centred_prediction[:, self.terms.output] - values.sum(axis=0)
        # The units that are least sure take the most of it.
        values += np.outer(self.noise / (self.noise.sum() or 1), left_over)
        return Valued(values, left_over)


@dataclass(frozen=True, eq=False)
class LabelledPairs:
    """Cells and their donors, with the shares that lead from each donor to its cell."""

    cells: Clues
    points: Clues  # of the whole background
    shares: np.ndarray  # (draw, unit, cell, output)
    donors: np.ndarray  # (draw, cell) positions among the points

    def of_cells(self, chosen: np.ndarray) -> "LabelledPairs":
        """Keep only the cells that the mask ``chosen`` marks, with their shares and donors."""
        cells, shares = self.cells.of_rows(chosen), self.shares[:, :, chosen]
        return LabelledPairs(cells, self.points, shares, self.donors[:, chosen])

    def estimates(self, point_values: np.ndarray) -> np.ndarray:
        """Return (draw, unit, cell, output) estimates of the cells' true values.

        Shares lead from a donor to the cell, so the donor's own value is added. The (unit, point,
        output) ``point_values`` have a mean of 0, so they add no bias however wrong they are.
        """
        return self.shares + point_values[:, self.donors].swapaxes(0, 1)

    def held_out(self, may_fit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cross-validate the formulas, fitting only to the cells that the mask ``may_fit`` marks.

        Return each cell's (unit, cell, output) values by formulas that never saw it, and noisy but
        unbiased (draw, unit, cell, output) estimates of its true values.
        """
        values, estimates = np.empty(self.shares.shape[1:]), np.empty_like(self.shares)
        fold_of_cell = np.arange(len(may_fit)) % _FOLDS  # as the cells are in a random order
        for fold in range(_FOLDS):
            is_held_out = fold_of_cell == fold
            formulas, point_values = self.of_cells(may_fit & ~is_held_out).fit()
            held_out = self.of_cells(is_held_out)
            for output, formula in enumerate(formulas):
                values[:, is_held_out, output] = formula(held_out.cells).values
            estimates[:, :, is_held_out] = held_out.estimates(point_values)
        return values, estimates

    def fit(self) -> tuple[list[Formula], np.ndarray]:
        """Return each output's formula, and rough (unit, point, output) values of the points."""
        by_output = [self._fit_output(output) for output in range(self.shares.shape[3])]
        formulas, point_values = zip(*by_output, strict=True)
        return list(formulas), np.stack(point_values, axis=2)

    def _fit_output(self, output: int) -> tuple[Formula, np.ndarray]:
        """Fit twice: to the pairs' differences, and then to the cells alone.

        The first fit gives the donors' own values, which takes most of the noise out of the labels.
        It would be biased for a map that is unlike the background, and the second is not. Return
        the formula, and those (unit, point) values. ``terms`` makes the regressors from clues.
        """
        terms = FormulaTerms.of(self.points, output)
        cell_regressors = np.tile(terms(self.cells), len(self.donors))  # (term, unit, label)
        shares, donors = np.hstack(list(self.shares[..., output])), self.donors.ravel()
        pair_regressors = cell_regressors - terms(self.points).take(donors, axis=2)
        point_values = Formula.fitted(terms, pair_regressors, shares)(self.points).values
        return Formula.fitted(
            terms, cell_regressors, shares + point_values[:, donors]
        ), point_values


def _pooled_weights(terms: np.ndarray, labels: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return (unit, term) weights: one set for all units, plus each unit's offset by ridge.

    ``terms`` is the (term, unit, label) regressors, and ``labels`` is (unit, label). Each unit
    counts by the inverse of its (unit,) ``variances``.
    """
    by_unit = np.asarray(terms, float).swapaxes(0, 1)  # (unit, term, label)
    precisions = 1 / variances[:, None, None]
    products = precisions * (by_unit @ by_unit.swapaxes(1, 2))  # (unit, term, term)
    moments = precisions * (by_unit @ labels[..., None])  # (unit, term, 1)
    shared_weights = np.linalg.lstsq(products.sum(axis=0), moments.sum(axis=0), rcond=_COLLINEAR)[0]
    penalty = np.eye(len(terms)) / _DEPARTURE**2
    unit_offsets = np.linalg.solve(products + penalty, moments - products @ shared_weights)
    return (shared_weights + unit_offsets)[..., 0]


def _weighted(weights: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Sum a formula's (term, unit, row) regressors by (unit, term) weights."""
    return np.einsum("ut,tur->ur", weights, terms)


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    """Return the root mean square along the last axis, or 1 in place of 0."""
    spread = np.sqrt(np.mean(np.square(values, dtype=float), axis=-1, keepdims=True))
    return np.where(spread > 0, spread, 1)


def _bounded_score(values: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standardise some values, and bend the largest smoothly towards a limit."""
    return _LARGEST_SCORE * np.tanh(values / (_LARGEST_SCORE * spread))
