"""Bands for the curves of `Effects`, and intervals for their ranking: a jackknife over clusters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.strata import Within
from patchimp._methods.effects.curve import Curve
from patchimp._report.clusters import Clustering, Clusters, too_few
from patchimp._report.effects import each_feature, point_weights
from patchimp._report.margins import Deletions, check_each_once, degrees_of_freedom, widest


class CurveDesign:
    """The clusters behind the intervals at some points."""

    def __init__(
        self, known: Clusters, weights: Sequence[np.ndarray], mask: np.ndarray | bool, pooled: bool
    ) -> None:
        """``weights`` are each result's (model, point)."""
        self._mask, self._pooled = mask, pooled
        weights = [own * mask for own in weights]
        # A row for each set of points that must outlast any one cluster.
        rows = np.vstack([own.max(axis=0) if pooled else own for own in weights])
        self.weights = rows[rows.any(axis=1)]
        finest = known.finest(used := self.weights.sum(axis=0) > 0)
        self.is_possible = all(own.any() for own in weights) and self._allows(finest.numbers)
        self.clusterings: list[Clustering] = [finest]
        self.clusterings += known.spatial(used, self._allows) if self.is_possible else []

    @classmethod
    def pooled(cls, result: xr.Dataset, clusters: Within) -> "CurveDesign":
        return cls(Clusters(result, clusters), [point_weights(result)], mask=True, pooled=True)

    def _allows(self, numbers: np.ndarray) -> bool:
        return all(np.ptp(numbers[own > 0]) > 0 for own in self.weights)

    def doubt(self) -> str | None:
        numbers = self.clusterings[0].numbers
        return too_few(numbers[numbers >= 0], self.weights.max(axis=0)[numbers >= 0], None)

    def band(self, curve: Curve, ci: float) -> tuple[np.ndarray, Sequence[Clustering]]:
        """A curve's (edge, output) margins, and the clusterings that came into them."""
        variances = np.stack([curve.variance(one.numbers) for one in self.clusterings], axis=-1)
        freedom = [max(min(one.size - 1, curve.freedom), 1) for one in self.clusterings]
        spreads = np.stack(np.broadcast_arrays(variances, freedom), axis=-1)
        widths, tried = widest(np.nan_to_num(spreads).reshape(-1, len(freedom), 2), ci)
        widths = np.where(np.isnan(variances[..., 0]), np.nan, widths.reshape(curve.effect.shape))
        return widths, self.clusterings[:tried]

    def spread(self, feature: Sequence[Any]) -> list[tuple[float, float]]:
        """Of the first curves' mean spread, less any second's: variance and degrees of freedom."""
        curves, found = [own.curves(self._mask, self._pooled) for own in feature], []
        for one in self.clusterings:
            moves: Any = sum(
                sign * curve.moves_of_spread(one.numbers, one.size) / len(own)
                for sign, own in zip((1, -1), curves, strict=False)
                for curve in own
            )
            found.append(((one.size - 1) * moves.var(), degrees_of_freedom(moves)))
        return found


def designs(
    results: Sequence[xr.Dataset], masks: Sequence[np.ndarray], clusters: Within, combine: str
) -> Deletions:
    """For each set of points, with each feature's local effects."""
    check_each_once(results[0])
    known, weights = Clusters(results[0], clusters), list(map(point_weights, results))
    found = [CurveDesign(known, weights, mask, combine == "pooled") for mask in masks]
    features = zip(*map(each_feature, results), strict=True)
    return [own if own.is_possible else None for own in found], features
