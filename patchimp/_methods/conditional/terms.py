"""The terms that a curved tie is made of, and their fit to the cells of patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from patchimp._methods.conditional.normal_scores import PatchesOf, PatchShape, zero_filled

_RIDGE = 1e-3  # as the weight of so many patches: it settles only what the data leave open
_LEAST_WITHIN_PATCH_SHARE = 1e-6  # of the variance, so that flat patches get a finite weight


@dataclass(frozen=True)
class Product:
    """The product of the scores of two channels or, with one channel, a straight line."""

    channels: tuple[int, ...]

    def columns(self, scores: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the term's columns in a regression, given the scores of its channels."""
        product = zero_filled(scores[0])
        for factor in scores[1:]:
            product = product * zero_filled(factor)
        return [product]

    def value(self, scores: Sequence[np.ndarray], slopes: np.ndarray) -> np.ndarray:
        """Return the product of its channels' ``scores``, times the one fitted slope."""
        return slopes[0] * self.columns(scores)[0]


@dataclass(frozen=True)
class Spline:
    """A broken line in one channel's score, with a level of its own where that is missing."""

    channels: tuple[int]
    knots: tuple[float, ...]

    def columns(self, scores: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return a straight line, a hinge at each knot, and a last column that marks the gaps.

        These are regression columns. ``scores`` holds one array: the normal scores of its channel.
        """
        line = zero_filled(scores[0])
        hinges = [np.maximum(line - knot, 0) for knot in self.knots]
        return [line, *hinges, np.isnan(scores[0])]

    def value(self, scores: Sequence[np.ndarray], slopes: np.ndarray) -> np.ndarray:
        """Evaluate the fitted broken line at the one array in ``scores``.

        ``slopes`` are those of its `columns`: the line, a hinge at each knot, and the mark of a
        gap.
        """
        line = zero_filled(scores[0])
        hinge_slopes, offset_if_missing = slopes[1:-1], slopes[-1]
        piece_slopes = np.cumsum(slopes[:-1])
        piece_intercepts = np.cumsum([0, *(-hinge_slopes * self.knots)])
        # For so few knots, counting those below a score takes less time than a search.
        knots_below = np.zeros(line.shape, np.uint8)
        for knot in self.knots:
            knots_below += (line > knot).view(np.uint8)
        pieces = knots_below.astype(np.intp)
        curve = piece_slopes.take(pieces) * line
        curve += piece_intercepts.take(pieces)
        if line is not scores[0]:  # it is a copy only if there were gaps to fill
            curve[np.isnan(scores[0])] += offset_if_missing
        return curve


Term: TypeAlias = Product | Spline


@dataclass(frozen=True)
class TermOnScores:
    """A term that reads either the patch means of its channels, or their cells."""

    formula: Term
    on_means: bool

    def scores(self, patches_of: PatchesOf, patch_shape: PatchShape) -> list[np.ndarray]:
        """Return the scores that a regression term reads to predict patches of this shape.

        ``patches_of`` gives a channel's scores by its number. A channel of another shape gives its
        centre. There is one (..., row, cell or 1) array for each of the term's channels.
        """
        scores = []
        for number in self.formula.channels:
            patches = patches_of(number)
            if self.on_means:
                scores.append(patches.mean)
            elif patches.patch_shape == patch_shape:
                scores.append(patches.cells)
            else:
                scores.append(patches.centre)
        return scores


def on_means_and_cells(terms: Sequence[Term], patches_of: PatchesOf) -> list[TermOnScores]:
    """Apply each regression term to cells and, if it reads any patches, to their means as well.

    A smooth layer can then follow the mean of a rough one without taking on its texture.
    ``patches_of`` gives a channel's scores by its number, and a single cell has an empty shape.
    """
    on_means = []
    for term in terms:
        if any(patches_of(number).patch_shape for number in term.channels):
            on_means.append(TermOnScores(term, on_means=True))
    # Means come first, as adding up one value for each patch is cheaper than one for each cell.
    return on_means + [TermOnScores(term, on_means=False) for term in terms]


@dataclass(frozen=True, eq=False)
class TermSum:
    """A fitted sum of terms, which predicts the cells of patches of one shape."""

    patch_shape: PatchShape
    intercept: float
    terms: list[TermOnScores]
    slopes: list[np.ndarray]  # of each term's columns

    @classmethod
    def fit(
        cls,
        terms: list[TermOnScores],
        patches_of: PatchesOf,
        patch_shape: PatchShape,
        response: np.ndarray,
        within_patch_share: float = 1.0,
    ) -> "TermSum":
        """Fit a (row, cell) response, which may have gaps, by least squares.

        ``within_patch_share`` is the share of its variance that lies within patches. ``patches_of``
        gives the scores that the regression's terms read, by channel number.
        """
        columns: list[np.ndarray] = [np.ones(1)]
        first_column_of_term = []
        for term in terms:
            first_column_of_term.append(len(columns))
            columns += term.formula.columns(term.scores(patches_of, patch_shape))
        columns.append(zero_filled(response))
        products = _cross_products(columns, ~np.isnan(response), within_patch_share)
        gram, with_response = products[:-1, :-1], products[:-1, -1]
        solution = np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), with_response)
        intercept, *slopes = np.split(solution, first_column_of_term)
        return cls(patch_shape, intercept.item(), terms, slopes)

    @property
    def channels(self) -> set[int]:
        """The numbers of the channels that its regression terms read."""
        return set().union(*(term.formula.channels for term in self.terms))

    def predict(self, patches_of: PatchesOf) -> np.ndarray:
        """Return (..., row, cell) predictions. An axis along which none varies has length 1.

        They are the sum of the fitted regression terms, on the scores that ``patches_of`` gives.
        """
        total = np.full((1, 1), self.intercept)
        for term, slopes in zip(self.terms, self.slopes, strict=True):
            total = total + term.formula.value(term.scores(patches_of, self.patch_shape), slopes)
        return total

    def variances(self, patches_of: PatchesOf) -> dict[Term, float]:
        """Return the variance of what each regression term adds, on cells and means together."""
        value_by_formula: dict[Term, np.ndarray] = {}
        for term, slopes in zip(self.terms, self.slopes, strict=True):
            value = term.formula.value(term.scores(patches_of, self.patch_shape), slopes)
            value_by_formula[term.formula] = value_by_formula.get(term.formula, 0) + value
        return {formula: float(value.var()) for formula, value in value_by_formula.items()}


def _cross_products(
    columns: list[np.ndarray], is_known: np.ndarray, within_patch_share: float
) -> np.ndarray:
    """Return the (column, column) products of regression columns, over the known (row, cell) cells.

    The cells of a patch share its mean, so what differs between them is measured more exactly than
    that mean is, and weighs more. This is generalised least squares with a random intercept for
    each patch, where ``within_patch_share`` of the variance lies within patches. A column that is
    constant in each patch has one cell, or broadcasts to that.
    """
    n_rows, n_cells = is_known.shape
    n_known = is_known.sum(axis=1)
    varies_in_patch = np.array([column.shape[-1] > 1 for column in columns])
    cell_columns = np.empty((varies_in_patch.sum(), n_rows, n_cells))
    means = np.empty((len(columns), n_rows))
    for cell_column, position in zip(cell_columns, np.flatnonzero(varies_in_patch), strict=True):
        np.multiply(columns[position], is_known, out=cell_column)
    sums = cell_columns @ np.ones(n_cells)
    means[varies_in_patch] = sums / np.maximum(n_known, 1)
    for position in np.flatnonzero(~varies_in_patch):
        means[position] = columns[position][..., 0]

    weighted_means = means * np.sqrt(n_known)
    products = weighted_means @ weighted_means.T
    among_cell_columns = np.ix_(varies_in_patch, varies_in_patch)
    flat = cell_columns.reshape(len(cell_columns), n_rows * n_cells)
    products_within_patches = flat @ flat.T - products[among_cell_columns]
    within_patch_share = max(within_patch_share, _LEAST_WITHIN_PATCH_SHARE)
    products[among_cell_columns] += (
        1 + n_cells * (1 - within_patch_share) / within_patch_share
    ) * products_within_patches
    return products / n_cells
