"""Accumulate the points' local effects into a curve, and say how sure it is."""

from functools import cached_property

import numpy as np


def bin_numbers(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A bin holds its upper edge, and the first holds both.

    >>> bin_numbers(np.array([0, 2, 5]), np.array([0, 1, 2, 3, 5]))
    array([0, 0, 0, 1, 1])
    """
    return (np.searchsorted(edges, values) - 1).clip(0, max(len(edges) - 2, 0))


class Curve:
    """One feature's effect at its edges or classes, from the points with a value and a weight.

    ``local`` is (term, point, output): one term for the step across the point's own bin, or one
    for each class. Either way the effect is linear in the terms' means over their bins.
    """

    def __init__(
        self,
        edges: np.ndarray,
        are_classes: bool,
        values: np.ndarray,
        weights: np.ndarray,
        local: np.ndarray,
    ) -> None:
        self.edges, self.are_classes = edges, are_classes
        self.rows = np.flatnonzero((weights > 0) & np.isfinite(values) & bool(len(edges)))
        self.values, self.shares = values[self.rows], weights[self.rows] / weights[self.rows].sum()
        self.effect = np.full((len(edges), local.shape[-1]), np.nan)
        self.spread = 0.0  # the standard deviation over the points, with outputs' variances added
        if not self.rows.size:
            return
        # Each point lies a fraction of the way from one edge to the next.
        self._below = self.values.astype(int) if are_classes else bin_numbers(edges, self.values)
        self._above = (self._below + 1).clip(max=len(edges) - 1)
        widths = edges[self._above] - edges[self._below]
        self._fraction = (self.values - edges[self._below]) / np.where(widths, widths, 1)

        terms = local[:, self.rows].reshape(-1, local.shape[-1]).astype(float)
        self._weights = np.tile(self.shares, len(local))
        self._bins = np.arange(len(local)).repeat(len(self.rows)) if are_classes else self._below
        self._totals = np.bincount(self._bins, self._weights, len(edges))
        means = _sums(self._bins, self._weights[:, None] * terms, len(edges))
        means /= np.where(self._totals, self._totals, 1)[:, None]
        self._residuals = self._weights[:, None] * (terms - means[self._bins])

        self._from_means = np.eye(len(edges)) if are_classes else self._accumulation()
        effect = self._from_means @ means
        fraction = self._fraction[:, None]
        at_points = effect[self._below] * (1 - fraction) + effect[self._above] * fraction
        self._centred = at_points - self.shares @ at_points
        self.spread = float(np.sqrt(self.shares @ np.square(self._centred).sum(axis=1)))
        reached = slice(None) if are_classes else slice(self._below.min(), self._above.max() + 1)
        self.effect[reached] = effect[reached]

    def _accumulation(self) -> np.ndarray:
        """From the bins' mean steps to the centred effect, as an (edge, bin) matrix."""
        edges, size = self.edges, len(self.edges)
        steps = np.zeros((size, size))
        if size == 1:
            return steps
        # A bin with none of these points takes its slope from those on either side.
        held, widths, middles = np.flatnonzero(self._totals), np.diff(edges), edges[1:] + edges[:-1]
        for number, unit in zip(held, np.eye(len(held)), strict=True):
            steps[1:, number] = np.interp(middles, middles[held], unit) * widths / widths[number]
        effect = steps.cumsum(axis=0)
        # Apley's ALEPlot centres on the bins' middles, which is wrong if no point is inside one.
        fraction = self._fraction if np.isin(self._fraction, (0, 1)).all() else 0.5
        return effect - self._on_edges(self.shares[:, None], fraction)[:, 0] @ effect

    def _on_edges(self, amounts: np.ndarray, fraction: np.ndarray | float) -> np.ndarray:
        """Share out (point, output) amounts between each point's two edges."""
        upper, size = amounts * np.reshape(fraction, (-1, 1)), len(self.edges)
        return _sums(self._below, amounts - upper, size) + _sums(self._above, upper, size)

    @cached_property
    def freedom(self) -> int:
        """The points that are left once each bin has its mean."""
        means = 1 if self.are_classes else int(np.count_nonzero(self._totals))
        return max(len(self.rows) - means, 1)

    def _without(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cluster and bin that meet, and how far that cluster moves that bin's mean."""
        own = np.resize(numbers[self.rows], len(self._bins))
        pairs, pair = np.unique(own * len(self.edges) + self._bins, return_inverse=True)
        cluster, bins = np.divmod(pairs, len(self.edges))
        left = self._totals[bins] - np.bincount(pair, self._weights)
        left[left < 1e-9 * self._totals[bins]] = np.inf  # a lone cluster says nothing of its noise
        return cluster, bins, _sums(pair, self._residuals, len(pairs)) / left[:, None]

    def variance(self, numbers: np.ndarray) -> np.ndarray:
        """Of the (edge, output) effect, by a jackknife over these clusters of all the points."""
        from scipy.sparse import csr_array

        if not self.rows.size or np.ptp(numbers[self.rows]) == 0:
            return np.full_like(self.effect, np.nan)
        cluster, bins, moves = self._without(numbers)
        count, variances = np.count_nonzero(np.bincount(cluster)), []
        for own in moves.T:
            by_bin = csr_array((own, (cluster, bins)), (cluster.max() + 1, len(self.edges)))
            variances.append((self._from_means @ (by_bin.T @ by_bin) * self._from_means).sum(1))
        found = np.transpose(variances).clip(0) * (count - 1) / count
        return np.where(np.isnan(self.effect), np.nan, found)

    def moves_of_spread(self, numbers: np.ndarray, count: int) -> np.ndarray:
        """How far each cluster moves `spread`: through the curve, and by where its points lie."""
        if not self.spread:
            return np.zeros(count)
        slopes = self._on_edges(self.shares[:, None] * self._centred, self._fraction)
        cluster, bins, moves = self._without(numbers)
        by_curve = np.bincount(cluster, (moves * (self._from_means.T @ slopes)[bins]).sum(1), count)
        excess = self.shares * (np.square(self._centred).sum(axis=1) - self.spread**2) / 2
        own = numbers[self.rows]
        left = (1 - np.bincount(own, self.shares, count)).clip(1e-9)
        return (by_curve + np.bincount(own, excess, count) / left) / self.spread


def _sums(numbers: np.ndarray, amounts: np.ndarray, size: int) -> np.ndarray:
    return np.column_stack([np.bincount(numbers, own, size) for own in amounts.T])
