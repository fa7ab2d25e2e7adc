"""The shape of a channel's residuals, in bins of cells that have a like mean and spread."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._methods.conditional.normal_scores import patch_means

_MOST_CUTS = 8  # each halves every bin, so there are 256 bins at most
_SPREAD_WEIGHT = 2.0  # a step in the spread changes the shape about as two steps in the mean do
_MOST_RANKS = 64  # quantiles that are kept for a bin
_FARTHEST = 100.0  # standardised residuals are clipped to this size
_BIN_OFFSET = 4 * _FARTHEST  # sets the bins' quantiles apart, so that one search serves them all


class _Cut(NamedTuple):
    """One halving of every bin."""

    axis: int  # 0 for the mean, and 1 for the spread
    medians: np.ndarray  # (bin,)


@dataclass(frozen=True, eq=False)
class Shapes:
    """Maps standardised residuals to normal scores and back, by their ranks in each bin.

    Ranking each cell would tear a smooth layer. So with ``by_patch``, only a patch's mean is
    ranked, and the deviations from it pass through as they are.
    """

    cuts: list[_Cut]
    by_patch: bool
    quantiles: np.ndarray  # (bin, rank) residuals that occur, evenly spaced in rank
    quantile_scores: np.ndarray  # (bin, rank) of those residuals

    @classmethod
    def fit(
        cls, mean: np.ndarray, spread: np.ndarray, residuals: np.ndarray, by_patch: bool
    ) -> "Shapes":
        """Bin cells by their predicted mean and spread, and keep each bin's quantiles of residuals.

        All three arrays are (row, cell). With ``by_patch``, patch means stand in for cells. Each
        cut halves every bin at its median, so n rows give up to 2√n bins of equal size.
        """
        from scipy.special import ndtri

        if by_patch:
            residuals = patch_means(residuals)[:, None]
        is_known = ~np.isnan(residuals)
        coordinates = [coordinate[is_known] for coordinate in _coordinates(mean, spread, by_patch)]
        n_cuts = min(int(np.log2(2 * np.sqrt(len(residuals)))), _MOST_CUTS)
        bins = np.zeros(len(coordinates[0]), np.intp)
        cuts = []
        for depth in range(n_cuts):
            axis = int(np.argmax([_squares_within(coordinate, bins) for coordinate in coordinates]))
            medians = _quantiles_by_bin(coordinates[axis], bins, 2**depth, np.array([0.5]))[:, 0]
            cuts.append(_Cut(axis, medians))
            bins = 2 * bins + (coordinates[axis] > medians[bins])

        n_ranks = min(int(np.bincount(bins).max()), _MOST_RANKS)
        probabilities = (np.arange(n_ranks) + 0.5) / n_ranks
        known_residuals = residuals[is_known].clip(-_FARTHEST, _FARTHEST)
        quantiles = _quantiles_by_bin(known_residuals, bins, 2**n_cuts, probabilities)
        # Equal quantiles share the score of their middle rank.
        n_below = (quantiles[:, None, :] < quantiles[:, :, None]).sum(axis=2)
        n_up_to = (quantiles[:, None, :] <= quantiles[:, :, None]).sum(axis=2)
        return cls(cuts, by_patch, quantiles, ndtri((n_below + n_up_to) / (2 * n_ranks)))

    def bins(self, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Return the number of the bin for each (..., row, cell) mean and spread.

        Each cut halves every bin at its median of the mean or the spread. With ``by_patch``, the
        cells of a patch share one bin.
        """
        coordinates = _coordinates(mean, spread, self.by_patch)
        bins = np.zeros((1, 1), np.intp)
        for cut in self.cuts:
            bins = 2 * bins + (coordinates[cut.axis] > cut.medians.take(bins))
        return bins

    def to_scores(self, residuals: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Return the normal score of each (..., row, cell) residual, or NaN where it is missing.

        It follows from the residual's rank in its bin. With ``by_patch``, only a patch's mean is
        ranked, and the cells' deviations from that pass through.
        """
        if not self.by_patch:
            return self._scores_of(residuals, bins)
        means = patch_means(residuals)[..., None]
        return residuals + (self._scores_of(means, bins) - means)

    def from_scores(self, scores: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Return the residual that has each (..., row, cell) score, or NaN where it is missing.

        It is a quantile of the cell's bin. With ``by_patch``, only a patch's mean is looked up, and
        the cells' deviations from that pass through.
        """
        if not self.by_patch:
            return self._residuals_at(scores, bins)
        means = patch_means(scores)[..., None]
        return scores + (self._residuals_at(means, bins) - means)

    def _scores_of(self, residuals: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Interpolate each residual's normal score among the (bin, rank) quantiles of its bin.

        Offsets set the bins' quantiles apart, so that one search serves them all.
        """
        lowest, highest = self.quantiles[:, 0].take(bins), self.quantiles[:, -1].take(bins)
        offsets = _BIN_OFFSET * np.arange(len(self.quantiles))
        all_quantiles = (self.quantiles + offsets[:, None]).ravel()
        offset_residuals = residuals.clip(lowest, highest) + offsets.take(bins)
        return np.interp(offset_residuals, all_quantiles, self.quantile_scores.ravel())

    def _residuals_at(self, scores: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Look up the residual at each normal score, among the (bin, rank) quantiles of its bin.

        Only residuals that occur are given, as one between two modes would be like no real point.
        """
        from scipy.special import ndtr

        n_ranks = self.quantiles.shape[1]
        ranks = np.fmin(ndtr(scores) * n_ranks, n_ranks - 1).astype(np.intp)  # fmin drops NaN
        residuals = self.quantiles.take(ranks + n_ranks * bins)
        residuals[np.isnan(scores)] = np.nan
        return residuals


def _coordinates(mean: np.ndarray, spread: np.ndarray, by_patch: bool) -> list[np.ndarray]:
    """Return the two coordinates along which bins are cut, for each cell or for each patch.

    ``mean`` and ``spread`` are (..., row, cell) predictions of a channel's score.
    """
    coordinates = [mean, _SPREAD_WEIGHT * spread]
    if by_patch:
        return [coordinate.mean(axis=-1, keepdims=True) for coordinate in coordinates]
    return coordinates


def _squares_within(values: np.ndarray, bins: np.ndarray) -> float:
    """Return the sum of squares of values about the means of their bins."""
    sums = np.bincount(bins, values)
    counts = np.maximum(np.bincount(bins), 1)
    return float(values @ values - sums @ (sums / counts))


def _quantiles_by_bin(
    values: np.ndarray, bins: np.ndarray, n_bins: int, probabilities: np.ndarray
) -> np.ndarray:
    """Return the (bin, probability) quantiles. An empty bin gets those of all the values.

    ``bins`` holds the bin number of each of the flat ``values``.
    """
    by_value = values.argsort()
    ascending = values[by_value]
    ascending_in_bins = ascending[bins[by_value].astype(np.uint16).argsort(kind="stable")]
    counts = np.bincount(bins, minlength=n_bins)[:, None]
    starts = np.cumsum(counts)[:, None] - counts
    of_bins = ascending_in_bins.take(starts + (probabilities * counts).astype(np.intp), mode="clip")
    of_all = ascending[(probabilities * len(values)).astype(np.intp)]
    return np.where(counts > 0, of_bins, of_all)
