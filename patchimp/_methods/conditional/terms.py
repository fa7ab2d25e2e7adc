"""The terms that a curved tie is made of, and their fit to the cells of patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from patchimp._methods.conditional.normal_scores import Grid, PatchesOf, zero_filled

_BEYOND_ALL_SCORES = 100.0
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
        corners = np.array([-_BEYOND_ALL_SCORES, *self.knots, _BEYOND_ALL_SCORES, np.nan])
        heights = slopes @ np.array(self.columns([corners]))
        curve = np.interp(scores[0], corners[:-1], heights[:-1])
        curve[np.isnan(curve)] = heights[-1]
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
    placed = []
    for term in terms:
        placed.append(PlacedTerm(term, on_means=False))
        if any(patches_of(number).grid for number in term.channels):
            placed.append(PlacedTerm(term, on_means=True))
    return placed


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
        table = np.stack(np.broadcast_arrays(*columns, zero_filled(response)))
        products = _cross_products(table, ~np.isnan(response), texture_share)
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


def _cross_products(table: np.ndarray, is_known: np.ndarray, texture_share: float) -> np.ndarray:
    """Return the (column, column) products of a (column, row, cell) table, which is overwritten.

    The cells of a patch share their level, so what differs between them is measured more exactly
    than that level is, and weighs more. This is generalised least squares, with a random level for
    each patch.
    """
    n_columns, _, n_cells = table.shape
    if not is_known.all():
        table *= is_known
    if n_cells == 1:
        return table[..., 0] @ table[..., 0].T
    n_known = is_known.sum(axis=1)
    sums = table @ np.ones(n_cells)
    between = (sums / np.maximum(n_known, 1)) @ sums.T
    flat = table.reshape(n_columns, -1)
    within = flat @ flat.T - between
    texture_share = max(texture_share, _LEAST_TEXTURE)
    within_weight = 1 + n_cells * (1 - texture_share) / texture_share
    return (between + within_weight * within) / n_cells
