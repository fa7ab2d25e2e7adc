"""Bands for the curves of `Effects`, and intervals for their ranking: a jackknife over clusters."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from patchimp._core.strata import Within
from patchimp._methods.effects.curve import Curve
from patchimp._report.clusters import Clustering, Clusters
from patchimp._report.ensembles import ScoredPoints
from patchimp._report.jackknife import (
    Deletions,
    Design,
    Spread,
    check_each_once,
    jackknife_spread,
)
from patchimp._report.kinds.effects.table import LocalEffects, each_feature
from patchimp._report.uncertainty import Uncertainty


class CurveDesign(Design[LocalEffects]):
    """The clusters behind the intervals at some points."""

    def __init__(
        self,
        scored_points: Sequence[ScoredPoints],
        mask: np.ndarray | bool,
        clusters: Clusters,
        combine: str,
    ) -> None:
        """Set up the intervals at the points in a mask, given each result's scored points."""
        is_used = (
            np.any([of_result.is_scored.any(axis=0) for of_result in scored_points], axis=0) & mask
        )
        ensembles = [of_result.ensembles(mask, combine) for of_result in scored_points]
        super().__init__(ensembles, clusters, is_used)

    @classmethod
    def pooled(cls, result: xr.Dataset, clusters: Within) -> "CurveDesign":
        """Make the design for the curves of all a result's models as one, at all its points."""
        return cls(
            [ScoredPoints(result)], mask=True, clusters=Clusters(result, clusters), combine="pooled"
        )

    def band(self, curve: Curve, ci: float) -> tuple[np.ndarray, Sequence[Clustering]]:
        """Return half the width of a curve's band, (edge, output), and the clusterings tried.

        ``freedom`` holds degrees of freedom. It and ``variances`` are (edge * output, clustering).
        """
        variances = np.empty((curve.effect.size, len(self.clusterings)))
        freedom = np.empty_like(variances)
        for number, clustering in enumerate(self.clusterings):
            variances[:, number] = curve.variance(clustering.cluster_of_point).ravel()
            freedom[:, number] = max(min(clustering.size - 1, curve.freedom), 1)
        uncertainty = Uncertainty(np.nan_to_num(variances), freedom, ci)
        margins = np.where(np.isnan(variances[:, 0]), np.nan, uncertainty.margins)
        clusterings_tried = self.clusterings[: uncertainty.n_clusterings_tried]
        return margins.reshape(curve.effect.shape), clusterings_tried

    def spread(self, feature: Sequence[LocalEffects]) -> list[Spread]:
        """Return the spread of one feature's importance, its curve's SD, under each clustering.

        ``feature`` holds its local effects in each result.
        """
        curves = []  # each with the signed weight by which its SD enters the estimate
        # The estimate is the first result's importance, less the second's if there is one.
        for sign, effects, ensembles in zip((1, -1), feature, self.ensembles, strict=False):
            curves += [
                (effects.curve(ensemble), sign * ensemble.weight_in_mean) for ensemble in ensembles
            ]
        spreads = []
        for clustering in self.clusterings:
            pull_of_cluster = np.zeros(clustering.size)  # the estimate, less that without it
            for curve, signed_weight in curves:
                pull_of_cluster += signed_weight * curve.moves_of_spread(
                    clustering.cluster_of_point, clustering.size
                )
            spreads.append(jackknife_spread(pull_of_cluster))
        return spreads


def deletions(
    results: Sequence[xr.Dataset],
    masks_of_groups: Sequence[np.ndarray],
    clusters: Within,
    combine: str,
) -> Deletions:
    """Return a design for each set of points, and each feature's local effects."""
    check_each_once(results[0])
    known_clusters = Clusters(results[0], clusters)
    scored_points = [ScoredPoints(result) for result in results]
    designs = [
        CurveDesign(scored_points, mask, known_clusters, combine) for mask in masks_of_groups
    ]
    return Deletions(designs, zip(*map(each_feature, results), strict=True))
