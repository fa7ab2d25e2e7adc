"""Make a curve from what a feature does at each point, and say how sure it is.

A curve has a value at each *edge*, which is the limit of a bin or the number of a class. What the
points give are *terms*. Each term falls in a *bin*, and the curve is linear in the bins' means.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

_NO_WEIGHT_LEFT = 1e-9  # as a share


class Form(Enum):
    """What the terms of a curve are."""

    STEPS = "one for each point: the change in its prediction across its own bin"
    AT_EDGES = "one for each point and edge: a prediction, or a change from the baseline"


def bin_numbers(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the bin of each value. A bin holds its upper edge, and the first holds both.

    >>> bin_numbers(np.array([0, 2, 5]), np.array([0, 1, 2, 3, 5]))
    array([0, 0, 0, 1, 1])
    """
    return (np.searchsorted(edges, values) - 1).clip(0, max(len(edges) - 2, 0))


class _Positions(NamedTuple):
    """Where each point lies: a fraction of the way from one edge to the next."""

    below: np.ndarray
    above: np.ndarray
    fraction: np.ndarray

    @classmethod
    def of(cls, edges: np.ndarray, values: np.ndarray) -> "_Positions":
        below = bin_numbers(edges, values)
        above = (below + 1).clip(max=len(edges) - 1)
        widths = edges[above] - edges[below]
        return cls(below, above, (values - edges[below]) / np.where(widths, widths, 1))

    def interpolate(self, at_edges: np.ndarray) -> np.ndarray:
        """Return the (point, output) values of an (edge, output) curve."""
        fraction = self.fraction[:, None]
        return at_edges[self.below] * (1 - fraction) + at_edges[self.above] * fraction

    def share_out(self, amounts: np.ndarray, edge_count: int) -> np.ndarray:
        """Split (point, output) amounts between each point's two edges, and add them up there."""
        for_upper = amounts * self.fraction[:, None]
        at_lower = _sums(self.below, amounts - for_upper, edge_count)
        return at_lower + _sums(self.above, for_upper, edge_count)


class _BinMoves(NamedTuple):
    """How far a cluster moves a bin's mean, for each cluster and bin that have a term in common."""

    clusters: np.ndarray
    bins: np.ndarray
    moves: np.ndarray  # (pair of cluster and bin, output)


class _BinMeans:
    """The weighted mean of the terms in each bin."""

    def __init__(self, terms: np.ndarray, weights: np.ndarray, bins: np.ndarray, size: int) -> None:
        """``terms`` are (term, output), each with a weight and one of ``size`` bins."""
        self._weights, self._bins = weights, bins
        self.totals = np.bincount(bins, weights, size)  # the weight in each bin
        self.means = _sums(bins, weights[:, None] * terms, size)
        self.means /= np.where(self.totals, self.totals, 1)[:, None]
        self._residuals = weights[:, None] * (terms - self.means[bins])

    def moves(self, cluster_of_point: np.ndarray) -> _BinMoves:
        """Leave out each cluster in turn. The terms go through the points once or several times."""
        size = len(self.totals)
        cluster_of_term = np.resize(cluster_of_point, len(self._bins))
        pairs, pair_of_term = np.unique(cluster_of_term * size + self._bins, return_inverse=True)
        clusters, bins = np.divmod(pairs, size)
        weight_left = self.totals[bins] - np.bincount(pair_of_term, self._weights)
        is_alone = weight_left < _NO_WEIGHT_LEFT * self.totals[bins]
        weight_left[is_alone] = np.inf  # a lone cluster says nothing of its noise
        moves = _sums(pair_of_term, self._residuals, len(pairs)) / weight_left[:, None]
        return _BinMoves(clusters, bins, moves)


class Curve:
    """One feature's effect at its edges, from the points that have a weight and their terms."""

    def __init__(
        self,
        edges: np.ndarray,
        form: Form,
        values: np.ndarray,
        weights: np.ndarray,
        terms: np.ndarray,
    ) -> None:
        """``terms`` are (1 or edge, point, output), and NaN for a point that is to be left out.

        ``values`` are the feature's own at the points. A point may have terms and yet no value.
        """
        self.edges, self._form = edges, form
        self.effect = np.full((len(edges), terms.shape[-1]), np.nan)  # (edge, output)
        self.spread = 0.0  # the standard deviation over the points, with outputs' variances added
        has_terms = ~np.isnan(terms[:1]).any(axis=(0, 2)) & (len(edges) > 0)
        self._rows = np.flatnonzero((weights > 0) & has_terms)
        self._rows_with_value = self._rows[np.isfinite(values[self._rows])]
        self.values = values[self._rows_with_value]
        if not self._rows.size:
            return

        self._shares = _as_shares(weights[self._rows_with_value])
        self._positions = _Positions.of(edges, self.values)
        if form is Form.STEPS:
            bins = self._positions.below
        else:
            bins = np.arange(len(edges)).repeat(len(self._rows))
        flat_terms = terms[:, self._rows].reshape(-1, terms.shape[-1]).astype(float)
        term_weights = np.tile(_as_shares(weights[self._rows]), len(terms))
        self._bins = _BinMeans(flat_terms, term_weights, bins, len(edges))
        self._from_means = self._accumulation() if form is Form.STEPS else np.eye(len(edges))

        effect = self._from_means @ self._bins.means
        at_points = self._positions.interpolate(effect)
        self._centred = at_points - self._shares @ at_points  # (point with a value, output)
        self.spread = float(np.sqrt(self._shares @ np.square(self._centred).sum(axis=1)))
        reached = slice(None)
        if form is Form.STEPS:
            reached = slice(self._positions.below.min(), self._positions.above.max() + 1)
        self.effect[reached] = effect[reached]

    def _accumulation(self) -> np.ndarray:
        """Return the (edge, bin) matrix that turns the bins' mean steps into the centred effect."""
        size = len(self.edges)
        step_to_edge = np.zeros((size, size))
        if size == 1:
            return step_to_edge
        # A bin with none of these points takes its slope from those on either side.
        held_bins = np.flatnonzero(self._bins.totals)
        widths, doubled_middles = np.diff(self.edges), self.edges[1:] + self.edges[:-1]
        for held_bin, is_this_bin in zip(held_bins, np.eye(len(held_bins)), strict=True):
            part_in_slope = np.interp(doubled_middles, doubled_middles[held_bins], is_this_bin)
            step_to_edge[1:, held_bin] = part_in_slope * widths / widths[held_bin]
        uncentred = step_to_edge.cumsum(axis=0)

        # Apley's ALEPlot centres on the bins' middles, which is wrong if no point is inside one.
        positions = self._positions
        if not np.isin(positions.fraction, (0, 1)).all():
            positions = positions._replace(fraction=np.full_like(positions.fraction, 0.5))
        edge_shares = positions.share_out(self._shares[:, None], size)[:, 0]
        return uncentred - edge_shares @ uncentred

    @property
    def freedom(self) -> int:
        """The number of points that are left once each bin has its mean."""
        if not self._rows.size:
            return 1
        means = int(np.count_nonzero(self._bins.totals)) if self._form is Form.STEPS else 1
        return max(len(self._rows) - means, 1)

    def variance(self, cluster_of_point: np.ndarray) -> np.ndarray:
        """Return the (edge, output) variance of the effect, by a jackknife over these clusters."""
        from scipy.sparse import csr_array

        cluster_of_row = cluster_of_point[self._rows]
        if not cluster_of_row.size or np.ptp(cluster_of_row) == 0:
            return np.full_like(self.effect, np.nan)
        clusters, bins, moves = self._bins.moves(cluster_of_row)
        shape = clusters.max() + 1, len(self.edges)
        squares = np.empty_like(self.effect)
        for output, of_output in enumerate(moves.T):
            by_cluster_and_bin = csr_array((of_output, (clusters, bins)), shape)
            between_bins = by_cluster_and_bin.T @ by_cluster_and_bin
            squares[:, output] = (self._from_means @ between_bins * self._from_means).sum(axis=1)
        count = np.count_nonzero(np.bincount(clusters))
        return np.where(np.isnan(self.effect), np.nan, squares.clip(0) * (count - 1) / count)

    def moves_of_spread(self, cluster_of_point: np.ndarray, count: int) -> np.ndarray:
        """Return how far each of ``count`` clusters moves `spread`.

        A cluster acts through the curve, and by where on the curve its points lie.
        """
        if not self.spread:
            return np.zeros(count)
        # Half the slope of the squared spread: on the effect at each edge, then on each bin's mean.
        weighted = self._shares[:, None] * self._centred
        on_edges = self._positions.share_out(weighted, len(self.edges))
        on_means = self._from_means.T @ on_edges
        clusters, bins, moves = self._bins.moves(cluster_of_point[self._rows])
        through_curve = np.bincount(clusters, (moves * on_means[bins]).sum(axis=1), count)

        excess = self._shares * (np.square(self._centred).sum(axis=1) - self.spread**2) / 2
        cluster_of_row = cluster_of_point[self._rows_with_value]
        share_left = (1 - np.bincount(cluster_of_row, self._shares, count)).clip(_NO_WEIGHT_LEFT)
        by_position = np.bincount(cluster_of_row, excess, count) / share_left
        return (through_curve + by_position) / self.spread


def without_missing(terms: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (..., point, output) terms that leave out the points which have no value."""
    return np.where(np.isfinite(values)[:, None], terms, np.nan)


def _as_shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def _sums(numbers: np.ndarray, amounts: np.ndarray, size: int) -> np.ndarray:
    """Add up the rows of (row, output) amounts that have the same number, to (size, output)."""
    return np.column_stack([np.bincount(numbers, of_output, size) for of_output in amounts.T])
