"""Intervals for interactions: a jackknife in which a cluster leaves as recipient and as donor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._metrics.jackknife import Jackknife
from patchimp._report.clusters import Clusters
from patchimp._report.contents import by_feature
from patchimp._report.ensembles import Ensemble, ScoredPoints
from patchimp._report.jackknife import Deletions, Design, Spread, check_each_once, jackknife_spread
from patchimp._report.kinds.interactions.table import squared_terms


class _Part(NamedTuple):
    """One ensemble's part in the estimate: ``factor`` times its interaction."""

    run: int  # the number of its result
    ensemble: Ensemble
    factor: float
    roles: np.ndarray  # (recipient and donor, draw * row) positions among the result's points

    def jackknife(self, clusterings: Sequence[np.ndarray]) -> Jackknife:
        """Return its swaps with their deletions, given each clustering's cluster of each point."""
        weights = np.resize(self.ensemble.weights, self.roles.shape[1])
        of_roles = [(clusters.max() + 1, clusters[self.roles]) for clusters in clusterings]
        return Jackknife(np.zeros(len(weights)), weights, of_roles)


class _SwapDesign(Design[np.ndarray]):
    """It reads a pair's (model, draw, point[, label]) departures from each result.

    A swap between two clusters leaves with either, so its own noise is counted twice. That errs on
    the wide side, and little, as a swap's size comes mostly from its two points.
    """

    def __init__(
        self, results: Sequence[xr.Dataset], mask: np.ndarray, clusters: Clusters, combine: str
    ) -> None:
        ensembles = [ScoredPoints(result).ensembles(mask, combine) for result in results]
        self._parts = []
        used = np.zeros(len(mask), bool)
        for run, (result, of_run) in enumerate(zip(results, ensembles, strict=True)):
            sign = -1 if run else 1
            for ensemble in of_run:
                roles = _roles(result, ensemble)
                self._parts.append(_Part(run, ensemble, sign * ensemble.share, roles))
                used[roles] = True
        super().__init__(ensembles, clusters, used)
        clusterings = [clustering.numbers for clustering in self.clusterings]
        self._samples = [part.jackknife(clusterings) for part in self._parts]

    def allows(self, cluster_of_point: np.ndarray) -> bool:
        return all(part.jackknife([cluster_of_point]).keeps_points().all() for part in self._parts)

    def spread(self, feature: Sequence[np.ndarray]) -> list[Spread]:
        ends = np.cumsum([clustering.size for clustering in self.clusterings])
        without_cluster = np.zeros(ends[-1])  # for the clusters of all clusterings in turn
        for part, sample in zip(self._parts, self._samples, strict=True):
            mean_squares = sample.mean(squared_terms(part.ensemble, feature[part.run]))
            without_cluster += part.factor * np.sqrt(np.maximum(mean_squares[: ends[-1]], 0))
        return [jackknife_spread(estimates) for estimates in np.split(without_cluster, ends[:-1])]


def deletions(
    results: Sequence[xr.Dataset], masks: Sequence[np.ndarray], clusters: Within, combine: str
) -> Deletions:
    """Return a design for each set of points, and each pair's departures."""
    check_each_once(results[0])
    known_clusters = Clusters(results[0], clusters)
    designs = [_SwapDesign(results, mask, known_clusters, combine) for mask in masks]
    departures = [by_feature(result, "departure") for result in results]
    return Deletions(designs, zip(*departures, strict=True))


def _roles(result: xr.Dataset, ensemble: Ensemble) -> np.ndarray:
    """Return where the recipient and the donor of each of an ensemble's swaps are in the result."""
    donor_labels = result.variables["donor"].transpose("model", "draw", "point").values
    labels = np.empty((donor_labels.shape[1], len(ensemble.rows)), np.int64)
    for member in ensemble.members:  # who are of one family, and so agree on a point's donors
        labels[:, member.places] = donor_labels[member.model][:, member.rows]
    donors = result.get_index("point").get_indexer(pd.Index(labels.ravel()))
    if (donors < 0).any():
        raise PatchimpError(
            "An interval needs the donors' clusters too, and their points were dropped from this "
            "result. Pass the whole result, and the condition as `by`."
        )
    return np.stack([np.resize(ensemble.rows, len(donors)), donors])
