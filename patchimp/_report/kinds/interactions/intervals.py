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
from patchimp._report.kinds.interactions.table import squared_half_departures


class _Part(NamedTuple):
    """One ensemble's part in the estimate: ``signed_weight`` times its interaction."""

    result_number: int
    ensemble: Ensemble
    signed_weight: float
    roles: np.ndarray  # (recipient and donor, draw * row) positions among the result's points

    def jackknife(self, clusterings: Sequence[np.ndarray]) -> Jackknife:
        """Return the ensemble's (recipient, donor) pairs, with the deletions of their clusters.

        Each of the ``clusterings`` is the cluster of each point, and ``self.roles`` holds (role,
        pair) points. Only weighted means are taken, so the observations are zeros.
        """
        weights = np.resize(self.ensemble.weights, self.roles.shape[1])
        of_roles = [(clusters.max() + 1, clusters[self.roles]) for clusters in clusterings]
        return Jackknife(np.zeros(len(weights)), weights, of_roles)


class _SwapDesign(Design[np.ndarray]):
    """It reads a pair's (model, draw, point[, class]) departures from each result.

    A swap between two clusters leaves with either, so its own noise is counted twice. That errs on
    the wide side, and little, as a swap's size comes mostly from its two points.
    """

    def __init__(
        self, results: Sequence[xr.Dataset], mask: np.ndarray, clusters: Clusters, combine: str
    ) -> None:
        """Set up the intervals at the points in a mask, for one result or a difference of two.

        Each ensemble is a part of the estimate, with a jackknife of its (recipient, donor) pairs.
        """
        ensembles = [ScoredPoints(result).ensembles(mask, combine) for result in results]
        self._ensemble_parts = []
        is_used = np.zeros(len(mask), bool)
        for result_number, (result, ensembles_of_result) in enumerate(
            zip(results, ensembles, strict=True)
        ):
            sign = -1 if result_number else 1
            for ensemble in ensembles_of_result:
                recipients_and_donors = _roles(result, ensemble)
                self._ensemble_parts.append(
                    _Part(
                        result_number,
                        ensemble,
                        sign * ensemble.weight_in_mean,
                        recipients_and_donors,
                    )
                )
                is_used[recipients_and_donors] = True
        super().__init__(ensembles, clusters, is_used)
        cluster_numbers = [clustering.cluster_of_point for clustering in self.clusterings]
        self._jackknives = [part.jackknife(cluster_numbers) for part in self._ensemble_parts]

    def can_delete_any(self, cluster_of_point: np.ndarray) -> bool:
        """Return whether every ensemble keeps some of its swaps without any one cluster."""
        return all(
            part.jackknife([cluster_of_point]).keeps_points().all() for part in self._ensemble_parts
        )

    def spread(self, feature: Sequence[np.ndarray]) -> list[Spread]:
        """Return the spread of the interaction of two features, under each clustering.

        ``feature`` holds their (model, draw, point[, class]) departures in each result. The
        estimate is a sum over ensembles of a signed weight times the ensemble's interaction.
        """
        # Where each clustering ends, in an array of the clusters of all of them in turn.
        ends = np.cumsum([clustering.size for clustering in self.clusterings])
        without_cluster = np.zeros(ends[-1])  # for the clusters of all clusterings in turn
        for part, jackknife in zip(self._ensemble_parts, self._jackknives, strict=True):
            mean_squares = jackknife.mean(
                squared_half_departures(part.ensemble, feature[part.result_number])
            )
            without_cluster += part.signed_weight * np.sqrt(np.maximum(mean_squares[: ends[-1]], 0))
        return [jackknife_spread(estimates) for estimates in np.split(without_cluster, ends[:-1])]


def deletions(
    results: Sequence[xr.Dataset],
    masks_of_groups: Sequence[np.ndarray],
    clusters: Within,
    combine: str,
) -> Deletions:
    """Return a design for each mask of points, and the departures of each pair of features."""
    check_each_once(results[0])
    known_clusters = Clusters(results[0], clusters)
    designs = [_SwapDesign(results, mask, known_clusters, combine) for mask in masks_of_groups]
    departures = [by_feature(result, "departure") for result in results]
    return Deletions(designs, zip(*departures, strict=True))


def _roles(result: xr.Dataset, ensemble: Ensemble) -> np.ndarray:
    """Return the positions in the result of each swap's recipient and donor, (2, draw * row)."""
    donor_labels = result.variables["donor"].transpose("model", "draw", "point").values
    labels = np.empty((donor_labels.shape[1], len(ensemble.rows)), np.int64)
    for member in ensemble.members:  # who are of one family, and so agree on a point's donors
        labels[:, member.ensemble_positions] = donor_labels[member.model_number][:, member.rows]
    donors = result.get_index("point").get_indexer(pd.Index(labels.ravel()))
    if (donors < 0).any():
        raise PatchimpError(
            "An interval needs the donors' clusters too, and their points were dropped from this "
            "result. Pass the whole result, and the condition as `by`."
        )
    return np.stack([np.resize(ensemble.rows, len(donors)), donors])
