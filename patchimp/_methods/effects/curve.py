"""Make a curve from what a feature does at each point, and say how sure it is.

A curve has a value at each *edge*, which is the limit of a bin or the number of a class. What the
points give are *contributions*. Each falls in a *bin*, and the curve is linear in the bins' means.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

_NO_WEIGHT_LEFT = 1e-9  # as a share


class Form(Enum):
    """What the contributions of a curve are."""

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
        """Place each value between two edges, as their numbers and the fraction of the way up."""
        below = bin_numbers(edges, values)
        above = (below + 1).clip(max=len(edges) - 1)
        widths = edges[above] - edges[below]
        return cls(below, above, (values - edges[below]) / np.where(widths, widths, 1))

    def interpolate(self, at_edges: np.ndarray) -> np.ndarray:
        """Interpolate an (edge, output) curve between each point's edges, as (point, output)."""
        fraction = self.fraction[:, None]
        return at_edges[self.below] * (1 - fraction) + at_edges[self.above] * fraction

    def split_between_edges(self, amounts: np.ndarray, edge_count: int) -> np.ndarray:
        """Split (point, output) amounts between each point's two edges, and add them up there.

        The result is (edge, output).
        """
        for_upper = amounts * self.fraction[:, None]
        at_lower = _sums_by_number(self.below, amounts - for_upper, edge_count)
        return at_lower + _sums_by_number(self.above, for_upper, edge_count)


class _BinMoves(NamedTuple):
    """How far a cluster moves a bin's mean, for each cluster and bin that share a point."""

    clusters: np.ndarray
    bins: np.ndarray
    moves: np.ndarray  # (pair of cluster and bin, output)


class _BinMeans:
    """The weighted mean of the contributions in each bin."""

    def __init__(
        self, contributions: np.ndarray, weights: np.ndarray, bins: np.ndarray, bin_count: int
    ) -> None:
        """Average weighted (contribution, output) values in each of ``bin_count`` bins.

        A contribution is one point's prediction, or change in prediction, for an effect's curve.
        ``weights`` and ``bins`` give each contribution's weight and bin number.
        """
        self._weights, self._bin_of_contribution = weights, bins
        self.weight_of_bin = np.bincount(bins, weights, bin_count)  # the weight in each bin
        self.means = _sums_by_number(bins, weights[:, None] * contributions, bin_count)
        self.means /= np.where(self.weight_of_bin, self.weight_of_bin, 1)[:, None]
        self._weighted_residuals = weights[:, None] * (contributions - self.means[bins])

    def moves(self, cluster_of_point: np.ndarray) -> _BinMoves:
        """Return each bin's mean, less its mean without a cluster, for each cluster in it.

        A contribution is one value in a bin. They run through the points once, or once for each
        edge. The result has an entry for each cluster and bin that share a point.
        """
        bin_count = len(self.weight_of_bin)
        cluster_of_contribution = np.resize(cluster_of_point, len(self._bin_of_contribution))
        pairs, pair_of_contribution = np.unique(
            cluster_of_contribution * bin_count + self._bin_of_contribution, return_inverse=True
        )
        clusters, bins = np.divmod(pairs, bin_count)
        weight_left = self.weight_of_bin[bins] - np.bincount(pair_of_contribution, self._weights)
        is_alone = weight_left < _NO_WEIGHT_LEFT * self.weight_of_bin[bins]
        weight_left[is_alone] = np.inf  # a lone cluster says nothing of its noise
        moves = (
            _sums_by_number(pair_of_contribution, self._weighted_residuals, len(pairs))
            / weight_left[:, None]
        )
        return _BinMoves(clusters, bins, moves)


class Curve:
    """One feature's effect at its edges, from the contributions of points that have a weight."""

    def __init__(
        self,
        edges: np.ndarray,
        form: Form,
        values: np.ndarray,
        weights: np.ndarray,
        contributions: np.ndarray,
    ) -> None:
        """Make a feature's (edge, output) effect, and its standard deviation over the points.

        ``contributions`` are (1, point, output) changes in prediction across each point's bin if
        the ``form`` is `STEPS`, and else (edge, point, output) predictions. NaN leaves a point out.
        ``values`` are the feature's own at the points. A point may contribute and yet have no
        value.
        """
        self.edges, self._form = edges, form
        self.effect = np.full((len(edges), contributions.shape[-1]), np.nan)  # (edge, output)
        self.spread = 0.0  # the standard deviation over the points, with outputs' variances added
        has_contributions = ~np.isnan(contributions[:1]).any(axis=(0, 2)) & (len(edges) > 0)
        self._contributing_rows = np.flatnonzero((weights > 0) & has_contributions)
        self._rows_with_value = self._contributing_rows[
            np.isfinite(values[self._contributing_rows])
        ]
        self.values = values[self._rows_with_value]
        if not self._contributing_rows.size:
            return

        self._point_weights = _summing_to_one(weights[self._rows_with_value])
        self._between_edges = _Positions.of(edges, self.values)
        if form is Form.STEPS:
            bins = self._between_edges.below
        else:
            bins = np.arange(len(edges)).repeat(len(self._contributing_rows))
        flat_contributions = (
            contributions[:, self._contributing_rows]
            .reshape(-1, contributions.shape[-1])
            .astype(float)
        )
        contribution_weights = np.tile(
            _summing_to_one(weights[self._contributing_rows]), len(contributions)
        )
        self._bin_means = _BinMeans(flat_contributions, contribution_weights, bins, len(edges))
        self._means_to_effect = self._accumulation() if form is Form.STEPS else np.eye(len(edges))

        effect = self._means_to_effect @ self._bin_means.means  # (edge, output)
        at_points = self._between_edges.interpolate(effect)  # (point, output)
        self._centred_effect = at_points - self._point_weights @ at_points  # (point, output)
        self.spread = float(
            np.sqrt(self._point_weights @ np.square(self._centred_effect).sum(axis=1))
        )
        edges_with_points = slice(None)
        if form is Form.STEPS:
            edges_with_points = slice(
                self._between_edges.below.min(), self._between_edges.above.max() + 1
            )
        self.effect[edges_with_points] = effect[edges_with_points]

    def _accumulation(self) -> np.ndarray:
        """Return the (edge, bin) matrix that turns bins' mean changes into the centred effect."""
        edge_count = len(self.edges)
        change_from_last_edge = np.zeros((edge_count, edge_count))
        if edge_count == 1:
            return change_from_last_edge
        # A bin with none of these points takes its slope from those on either side.
        filled_bins = np.flatnonzero(self._bin_means.weight_of_bin)
        widths, doubled_middles = np.diff(self.edges), self.edges[1:] + self.edges[:-1]
        for filled_bin, is_this_bin in zip(filled_bins, np.eye(len(filled_bins)), strict=True):
            weight_in_slope = np.interp(doubled_middles, doubled_middles[filled_bins], is_this_bin)
            change_from_last_edge[1:, filled_bin] = weight_in_slope * widths / widths[filled_bin]
        uncentred = change_from_last_edge.cumsum(axis=0)

        # Apley's ALEPlot centres on the bins' middles, which is wrong if no point is inside one.
        positions = self._between_edges
        if not np.isin(positions.fraction, (0, 1)).all():
            positions = positions._replace(fraction=np.full_like(positions.fraction, 0.5))
        edge_weights = positions.split_between_edges(self._point_weights[:, None], edge_count)[:, 0]
        return uncentred - edge_weights @ uncentred

    @property
    def freedom(self) -> int:
        """The degrees of freedom: the number of points, less the means that were fitted."""
        if not self._contributing_rows.size:
            return 1
        mean_count = (
            int(np.count_nonzero(self._bin_means.weight_of_bin)) if self._form is Form.STEPS else 1
        )
        return max(len(self._contributing_rows) - mean_count, 1)

    def variance(self, cluster_of_point: np.ndarray) -> np.ndarray:
        """Return the (edge, output) variance of the effect, by a jackknife over these clusters.

        ``moves`` holds how far leaving out a cluster shifts a bin's mean, for each such pair.
        """
        from scipy.sparse import csr_array

        cluster_of_row = cluster_of_point[self._contributing_rows]
        if not cluster_of_row.size or np.ptp(cluster_of_row) == 0:
            return np.full_like(self.effect, np.nan)
        clusters, bins, moves = self._bin_means.moves(cluster_of_row)
        shape = clusters.max() + 1, len(self.edges)
        sums_of_squares = np.empty_like(self.effect)
        for output, of_output in enumerate(moves.T):
            by_cluster_and_bin = csr_array((of_output, (clusters, bins)), shape)
            between_bins = by_cluster_and_bin.T @ by_cluster_and_bin
            sums_of_squares[:, output] = (
                self._means_to_effect @ between_bins * self._means_to_effect
            ).sum(axis=1)
        cluster_count = np.count_nonzero(np.bincount(clusters))
        return np.where(
            np.isnan(self.effect),
            np.nan,
            sums_of_squares.clip(0) * (cluster_count - 1) / cluster_count,
        )

    def moves_of_spread(self, cluster_of_point: np.ndarray, cluster_count: int) -> np.ndarray:
        """Return how far each cluster of points shifts `spread`, the effect's SD over the points.

        A cluster acts through the bins' means, and by where on the curve its points lie. The result
        is (cluster,).
        """
        if not self.spread:
            return np.zeros(cluster_count)
        # Half the slope of the squared spread: on the effect at each edge, then on each bin's mean.
        weighted = self._point_weights[:, None] * self._centred_effect  # (point, output)
        slope_by_edge = self._between_edges.split_between_edges(weighted, len(self.edges))
        slope_by_bin_mean = self._means_to_effect.T @ slope_by_edge  # (bin, output)
        clusters, bins, shifts_of_bin_means = self._bin_means.moves(
            cluster_of_point[self._contributing_rows]
        )
        through_curve = np.bincount(
            clusters, (shifts_of_bin_means * slope_by_bin_mean[bins]).sum(axis=1), cluster_count
        )

        excess_variance = (
            self._point_weights * (np.square(self._centred_effect).sum(axis=1) - self.spread**2) / 2
        )
        cluster_of_row = cluster_of_point[self._rows_with_value]
        weight_left = (1 - np.bincount(cluster_of_row, self._point_weights, cluster_count)).clip(
            _NO_WEIGHT_LEFT
        )
        by_position = np.bincount(cluster_of_row, excess_variance, cluster_count) / weight_left
        return (through_curve + by_position) / self.spread


def without_missing(contributions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Set (..., point, output) contributions to NaN at the points whose feature has no value."""
    return np.where(np.isfinite(values)[:, None], contributions, np.nan)


def _summing_to_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def _sums_by_number(numbers: np.ndarray, amounts: np.ndarray, bin_count: int) -> np.ndarray:
    """Add up the rows of (row, output) amounts that share a number, to (number, output)."""
    return np.column_stack([np.bincount(numbers, of_output, bin_count) for of_output in amounts.T])
