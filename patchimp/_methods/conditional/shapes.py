"""The shape of a channel's residuals, in bins of cells that have a like mean and spread."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MOST_CUTS = 8  # each halves every bin, so there are 256 bins at most
_SPREAD_WEIGHT = 2.0  # a step in the spread changes the shape about as two steps in the mean do
_LEVELS = 17  # of the quantiles that are kept for a bin
_FARTHEST = 100.0  # standardised residuals are clipped to this size
_BIN_OFFSET = 8 * _FARTHEST  # sets the bins' quantiles apart, so that one search serves them all
_TIE_BREAK = 1e-6


class _Cut(NamedTuple):
    """One halving of every bin."""

    axis: int  # 0 for the mean, and 1 for the spread
    medians: np.ndarray  # (bin,)


@dataclass(frozen=True, eq=False)
class Shapes:
    """Maps standardised residuals to normal scores and back, by their quantiles in each bin."""

    cuts: list[_Cut]
    by_patch: bool  # whether a patch has one bin, as a change of bin would tear a smooth layer
    scores: np.ndarray  # (level,) evenly spaced
    quantiles: np.ndarray  # (bin, level) of the residuals, at those scores

    @classmethod
    def fit(
        cls, mean: np.ndarray, spread: np.ndarray, residuals: np.ndarray, by_patch: bool
    ) -> "Shapes":
        """Fit about 2√n bins of equal size to n rows. All three arrays are (row, cell)."""
        from scipy.special import ndtr, ndtri

        is_known = ~np.isnan(residuals)
        places = [
            np.broadcast_to(coordinate, residuals.shape)[is_known]
            for coordinate in _coordinates(mean, spread, by_patch)
        ]
        n_cuts = min(int(np.log2(2 * np.sqrt(len(residuals)))), _MOST_CUTS)
        bins = np.zeros(len(places[0]), np.intp)
        cuts = []
        for depth in range(n_cuts):
            axis = int(np.argmax([_squares_within(place, bins) for place in places]))
            medians = _quantiles_by_bin(places[axis], bins, 2**depth, np.array([0.5]))[:, 0]
            cuts.append(_Cut(axis, medians))
            bins = 2 * bins + (places[axis] > medians[bins])

        n_bins = 2**n_cuts
        largest_score = -ndtri(0.5 / max(len(bins) / n_bins, 2))
        scores = np.linspace(-largest_score, largest_score, _LEVELS)
        known = residuals[is_known].clip(-_FARTHEST, _FARTHEST)
        quantiles = _quantiles_by_bin(known, bins, n_bins, ndtr(scores))
        return cls(cuts, by_patch, scores, quantiles + _TIE_BREAK * scores)

    def bins(self, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Return the number of the bin for each (..., row, cell) mean and spread."""
        places = _coordinates(mean, spread, self.by_patch)
        bins = np.zeros((1, 1), np.intp)
        for cut in self.cuts:
            bins = 2 * bins + (places[cut.axis] > cut.medians.take(bins))
        return bins

    def to_scores(self, residuals: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Return the normal score of each residual within its bin, or NaN where it is missing."""
        # Beyond a bin's outermost quantiles, score and residual rise alike.
        inside = residuals.clip(self.quantiles[:, 0].take(bins), self.quantiles[:, -1].take(bins))
        n_bins = len(self.quantiles)
        all_quantiles = self.quantiles + _BIN_OFFSET * np.arange(n_bins)[:, None]
        all_scores = np.tile(self.scores, n_bins)
        scores = np.interp(inside + _BIN_OFFSET * bins, all_quantiles.ravel(), all_scores)
        return scores + (residuals - inside)

    def from_scores(self, scores: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """Return the residual that has each score in its bin. This undoes `to_scores`."""
        lowest, highest = self.scores[0], self.scores[-1]
        inside = np.fmin(np.fmax(scores, lowest), highest)  # these leave no NaN to index with
        position = (inside - lowest) * ((_LEVELS - 1) / (highest - lowest))
        level_below = position.astype(np.intp)
        entry = level_below + _LEVELS * bins
        rises = np.diff(self.quantiles, append=self.quantiles[:, -1:])
        residuals = self.quantiles.take(entry) + (position - level_below) * rises.take(entry)
        return residuals + (scores - inside)


def _coordinates(mean: np.ndarray, spread: np.ndarray, by_patch: bool) -> list[np.ndarray]:
    """Return the two coordinates along which bins are cut, for each cell or for each patch."""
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
    values: np.ndarray, bins: np.ndarray, n_bins: int, levels: np.ndarray
) -> np.ndarray:
    """Return the (bin, level) quantiles of values. An empty bin gets those of all the values."""
    by_value = values.argsort()
    ordered = values[by_value[bins[by_value].astype(np.uint16).argsort(kind="stable")]]
    counts = np.bincount(bins, minlength=n_bins)[:, None]
    starts = np.cumsum(counts)[:, None] - counts
    ranks = (levels * counts - 0.5).clip(0, counts - 1)
    quantiles = np.interp(starts + ranks, np.arange(len(ordered)), ordered)
    if not counts.all():
        quantiles[counts[:, 0] == 0] = np.quantile(values, levels)
    return quantiles
