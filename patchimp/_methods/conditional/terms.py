"""The terms that a curved tie is made of, and their fit to the cells of patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from patchimp._methods.conditional.normal_scores import Grid, PatchesOf, zero_filled

_RIDGE = 1e-3  # as the weight of so many patches: it settles only what the data leave open
_LEAST_TEXTURE = 1e-6  # as a share of the variance, so that flat patches get a finite weight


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
        """Return the sum of the columns, each times its slope."""
        return slopes[0] * self.columns(scores)[0]


@dataclass(frozen=True)
class Spline:
    """A broken line in one channel's score, with a level of its own where that is missing."""

    channels: tuple[int]
    knots: tuple[float, ...]

    def columns(self, scores: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return a straight line, a hinge at each knot, and a last column that marks the gaps."""
        line = zero_filled(scores[0])
        hinges = [np.maximum(line - knot, 0) for knot in self.knots]
        return [line, *hinges, np.isnan(scores[0])]

    def value(self, scores: Sequence[np.ndarray], slopes: np.ndarray) -> np.ndarray:
        """Return the sum of the columns, each times its slope, without building them."""
        line = zero_filled(scores[0])
        hinge_slopes, gap_level = slopes[1:-1], slopes[-1]
        piece_slopes = np.cumsum(slopes[:-1])
        piece_intercepts = np.cumsum([0, *(-hinge_slopes * self.knots)])
        # For so few knots, counting those below a score takes less time than a search.
        knots_below = np.zeros(line.shape, np.uint8)
        for knot in self.knots:
            knots_below += (line > knot).view(np.uint8)
        pieces = knots_below.astype(np.intp)
        curve = piece_slopes.take(pieces) * line
        curve += piece_intercepts.take(pieces)
        if line is not scores[0]:
            curve[np.isnan(scores[0])] += gap_level
        return curve


Term: TypeAlias = Product | Spline


@dataclass(frozen=True)
class PlacedTerm:
    """A term that reads either the patch means of its channels, or their cells."""

    term: Term
    on_means: bool

    def scores(self, patches_of: PatchesOf, grid: Grid) -> list[np.ndarray]:
        """Return what it reads of each channel, in order to predict the cells of this grid."""
        scores = []
        for number in self.term.channels:
            patches = patches_of(number)
            if self.on_means:
                scores.append(patches.mean)
            elif patches.grid == grid:
                scores.append(patches.cells)
            else:
                scores.append(patches.centre)
        return scores


def at_both_levels(terms: Sequence[Term], patches_of: PatchesOf) -> list[PlacedTerm]:
    """Place each term on cells and, if it reads any patches, on their means as well.

    A smooth layer can then follow the level of a rough one without taking on its texture.
    """
    on_means = []
    for term in terms:
        if any(patches_of(number).grid for number in term.channels):
            on_means.append(PlacedTerm(term, on_means=True))
    # Means come first, so that a sum stays small for as long as it can.
    return on_means + [PlacedTerm(term, on_means=False) for term in terms]


@dataclass(frozen=True, eq=False)
class TermSum:
    """A fitted sum of terms, which predicts the cells of patches on one grid."""

    grid: Grid
    intercept: float
    terms: list[PlacedTerm]
    slopes: list[np.ndarray]  # of each term's columns

    @classmethod
    def fit(
        cls,
        terms: list[PlacedTerm],
        patches_of: PatchesOf,
        grid: Grid,
        response: np.ndarray,
        texture_share: float = 1.0,
    ) -> "TermSum":
        """Fit a (row, cell) response, which may have gaps, by least squares.

        ``texture_share`` is the share of its variance that lies within patches.
        """
        columns: list[np.ndarray] = [np.ones(1)]
        starts = []
        for placed in terms:
            starts.append(len(columns))
            columns += placed.term.columns(placed.scores(patches_of, grid))
        columns.append(zero_filled(response))
        products = _cross_products(columns, ~np.isnan(response), texture_share)
        gram, with_response = products[:-1, :-1], products[:-1, -1]
        solution = np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), with_response)
        intercept, *slopes = np.split(solution, starts)
        return cls(grid, intercept.item(), terms, slopes)

    @property
    def channels(self) -> set[int]:
        """The numbers of the channels that it reads."""
        return set().union(*(placed.term.channels for placed in self.terms))

    def predict(self, patches_of: PatchesOf) -> np.ndarray:
        """Return (..., row, cell) predictions. An axis along which none varies has length 1."""
        total = np.full((1, 1), self.intercept)
        for placed, slopes in zip(self.terms, self.slopes, strict=True):
            total = total + placed.term.value(placed.scores(patches_of, self.grid), slopes)
        return total

    def variances(self, patches_of: PatchesOf) -> dict[Term, float]:
        """Return the variance of what each term adds, on cells and patch means together."""
        added: dict[Term, np.ndarray] = {}
        for placed, slopes in zip(self.terms, self.slopes, strict=True):
            value = placed.term.value(placed.scores(patches_of, self.grid), slopes)
            added[placed.term] = added.get(placed.term, 0) + value
        return {term: float(value.var()) for term, value in added.items()}


def _cross_products(
    columns: list[np.ndarray], is_known: np.ndarray, texture_share: float
) -> np.ndarray:
    """Return the products of columns with each other, over the (row, cell) cells that are known.

    The cells of a patch share their level, so what differs between them is measured more exactly
    than that level is, and weighs more. This is generalised least squares, with a random level for
    each patch. A column that is constant in each patch has one cell, or broadcasts to that.
    """
    n_rows, n_cells = is_known.shape
    n_known = is_known.sum(axis=1)
    is_textured = np.array([column.shape[-1] > 1 for column in columns])
    textures = np.empty((is_textured.sum(), n_rows, n_cells))
    means = np.empty((len(columns), n_rows))
    for texture, position in zip(textures, np.flatnonzero(is_textured), strict=True):
        np.multiply(columns[position], is_known, out=texture)
    sums = textures @ np.ones(n_cells)
    means[is_textured] = sums / np.maximum(n_known, 1)
    for position in np.flatnonzero(~is_textured):
        means[position] = columns[position][..., 0]

    weighted_means = means * np.sqrt(n_known)
    products = weighted_means @ weighted_means.T
    textured = np.ix_(is_textured, is_textured)
    flat = textures.reshape(len(textures), n_rows * n_cells)
    within = flat @ flat.T - products[textured]
    texture_share = max(texture_share, _LEAST_TEXTURE)
    products[textured] += (1 + n_cells * (1 - texture_share) / texture_share) * within
    return products / n_cells
