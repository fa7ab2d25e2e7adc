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
        """Standardise by the clues of the background's points."""
        clue_spreads = _spread(points.by_unit[..., output])
        uncentred = cls(output, _spread(points.from_mean[:, output]), clue_spreads)
        return replace(uncentred, means=uncentred(points).mean(axis=2, keepdims=True))

    def __call__(self, clues: Clues) -> np.ndarray:
        """Return the (term, unit, row) terms."""
        by_unit = clues.by_unit[..., self.output]
        linear, halfway = by_unit[LINEAR], by_unit[HALFWAY]
        prediction = _score(clues.from_mean[:, self.output], self.prediction_spread)
        products = [
            linear * prediction,
            linear * prediction**2,
            halfway * prediction,
            halfway * prediction**2,
            linear * _score(linear, self.clue_spreads[LINEAR]),
            linear * _score(halfway, self.clue_spreads[HALFWAY]),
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
    def fitted(cls, terms: FormulaTerms, of_labels: np.ndarray, labels: np.ndarray) -> "Formula":
        """Fit (unit, label) labels by their (term, unit, label) terms."""
        squares = np.mean(np.square(labels, dtype=float), axis=1)
        is_idle = squares <= _IDLE**2 * squares.max()
        noise = squares
        for _ in range(2):  # as the first fit tells the noise, by which the second is weighted
            variances = np.where(is_idle, np.inf, np.maximum(noise, _LEAST_NOISE**2 * squares))
            weights = _pooled_weights(of_labels, labels, variances)
            noise = np.mean((labels - _weighted(weights, of_labels)) ** 2, axis=1)
        return cls(terms, weights, np.where(is_idle, 0, variances))

    def __call__(self, clues: Clues) -> Valued:
        values = _weighted(self.weights, self.terms(clues))
        left_over = clues.from_mean[:, self.terms.output] - values.sum(axis=0)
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
        cells, shares = self.cells.of_rows(chosen), self.shares[:, :, chosen]
        return LabelledPairs(cells, self.points, shares, self.donors[:, chosen])

    def estimates(self, point_values: np.ndarray) -> np.ndarray:
        """Return (draw, unit, cell, output) estimates of the cells' true values.

        Shares lead from a donor to the cell, so the donor's own value is added. The (unit, point,
        output) ``point_values`` have a mean of 0, so they add no bias however wrong they are.
        """
        return self.shares + point_values[:, self.donors].swapaxes(0, 1)

    def held_out(self, may_fit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's values and `estimates`, by formulas fitted to other cells alone.

        Only the cells that the mask ``may_fit`` marks are fitted to.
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
        It would be biased for a map that is unlike the background, and the second is not.
        """
        terms = FormulaTerms.of(self.points, output)
        of_cells = np.tile(terms(self.cells), len(self.donors))  # (term, unit, label)
        shares, donors = np.hstack(list(self.shares[..., output])), self.donors.ravel()
        of_pairs = of_cells - terms(self.points).take(donors, axis=2)
        point_values = Formula.fitted(terms, of_pairs, shares)(self.points).values
        return Formula.fitted(terms, of_cells, shares + point_values[:, donors]), point_values


def _pooled_weights(terms: np.ndarray, labels: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return (unit, term) weights: one set for all units, plus each unit's departure by ridge."""
    by_unit = np.asarray(terms, float).swapaxes(0, 1)  # (unit, term, label)
    precisions = 1 / variances[:, None, None]
    products = precisions * (by_unit @ by_unit.swapaxes(1, 2))  # (unit, term, term)
    moments = precisions * (by_unit @ labels[..., None])  # (unit, term, 1)
    shared = np.linalg.lstsq(products.sum(axis=0), moments.sum(axis=0), rcond=_COLLINEAR)[0]
    penalty = np.eye(len(terms)) / _DEPARTURE**2
    departures = np.linalg.solve(products + penalty, moments - products @ shared)
    return (shared + departures)[..., 0]


def _weighted(weights: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Sum (term, unit, row) terms by (unit, term) weights."""
    return np.einsum("ut,tur->ur", weights, terms)


def _spread(values: np.ndarray) -> np.ndarray:
    """Return the root mean square along the last axis, or 1 in place of 0."""
    spread = np.sqrt(np.mean(np.square(values, dtype=float), axis=-1, keepdims=True))
    return np.where(spread > 0, spread, 1)


def _score(values: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standardise some values, and bend the largest smoothly towards a limit."""
    return _LARGEST_SCORE * np.tanh(values / (_LARGEST_SCORE * spread))
