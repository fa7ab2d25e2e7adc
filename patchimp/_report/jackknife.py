"""What every kind of interval shares: a jackknife over clusters, under several clusterings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._report.clusters import Clustering, Clusters, few_clusters_warning
from patchimp._report.ensembles import Ensemble

OfFeature = TypeVar("OfFeature")  # what a kind reads from one result for one feature


class Spread(NamedTuple):
    """The variance of an estimate, and the degrees of freedom with which it is known."""

    variance: float
    freedom: float


class Design(ABC, Generic[OfFeature]):
    """The deletions behind the intervals at one set of points.

    The estimate is one result's importance, or the first result's less a second's. A subclass says
    how it spreads under each clustering. It calls this constructor last, for `can_delete_any`.
    """

    def __init__(
        self, ensembles: Sequence[Sequence[Ensemble]], clusters: Clusters, is_used: np.ndarray
    ) -> None:
        """Choose the clusterings for an interval, and find whether one is possible at all.

        ``ensembles`` has a list for each result. ``is_used`` marks the points that the estimate
        needs, and may go on past the result's points, to donors that it does not hold.
        """
        self.ensembles = ensembles
        self.clusterings: list[Clustering] = [clusters.finest(is_used)]  # finer ones first
        self.is_possible = all(ensembles) and self.can_delete_any(
            self.clusterings[0].cluster_of_point
        )
        if self.is_possible:
            self.clusterings += clusters.spatial(is_used, self.can_delete_any)

    @abstractmethod
    def spread(self, feature: Sequence[OfFeature]) -> list[Spread]:
        """Return one feature's spread under each clustering, from what each result holds of it."""

    def baseline_spread(self) -> list[Spread] | None:
        """Return the baseline skill's spread under each clustering; None if there is no skill.

        With two results, it is that of the difference between their baselines.
        """
        return None

    def can_delete_any(self, cluster_of_point: np.ndarray) -> bool:
        """Return whether every ensemble can still be measured without any one cluster."""
        for of_result in self.ensembles:
            if any(np.ptp(cluster_of_point[ensemble.rows]) == 0 for ensemble in of_result):
                return False
        return True

    def presence_mask(self) -> np.ndarray | None:
        """Return a mask of the presences, if they and the absences each need enough clusters."""
        return None

    def few_clusters_warning(self) -> str | None:
        """Return a warning if the measured points lie in few of the finest clusters."""
        cluster_of_point = self.clusterings[0].cluster_of_point  # (point,), in the finest
        weight_in_estimate = np.zeros(len(cluster_of_point))
        for ensemble in self.ensembles[0]:
            weight_in_estimate[ensemble.rows] += ensemble.weight_in_mean * ensemble.row_fractions
        rows = np.flatnonzero(weight_in_estimate)
        is_presence_at_point = self.presence_mask()
        is_present = None if is_presence_at_point is None else is_presence_at_point[rows]
        return few_clusters_warning(cluster_of_point[rows], weight_in_estimate[rows], is_present)


class Deletions(NamedTuple):
    """All that the intervals of one facet need, so that the features are read only once."""

    designs: Sequence[Design[Any]]  # for each set of points
    features: Iterable[Sequence[Any]]  # for each feature, the argument of `Design.spread`


def split_by_clustering(
    of_clusters: np.ndarray, clusterings: Sequence[Clustering]
) -> list[np.ndarray]:
    """Split one value for each cluster, of several clusterings in turn, by clustering."""
    ends = np.cumsum([clustering.size for clustering in clusterings])
    return np.split(of_clusters, ends[:-1])


def jackknife_spread(estimates_without_cluster: np.ndarray) -> Spread:
    """Return the spread of an estimate, from its value without each cluster in turn.

    The degrees of freedom are Satterthwaite's: fewer than usual where a few clusters carry the
    variance.
    """
    count, variance = len(estimates_without_cluster), estimates_without_cluster.var()
    if variance == 0:
        return Spread(0.0, count - 1)
    squared_deviations = np.square(estimates_without_cluster - estimates_without_cluster.mean())
    kurtosis = np.square(squared_deviations / variance).mean()
    freedom = 2 * count / (kurtosis - (count - 3) / (count - 1))
    return Spread((count - 1) * variance, min(count - 1, freedom))


def spread_of_mean(estimates: np.ndarray) -> Spread:
    """Return the spread of the mean of some independent estimates."""
    return Spread(estimates.var(ddof=1) / len(estimates), len(estimates) - 1)


def sum_of_spreads(parts: Sequence[Spread]) -> Spread:
    """Add independent variances, with Satterthwaite's degrees of freedom."""
    if len(parts) == 1:
        return parts[0]
    variances, freedom = np.transpose(parts)
    total = variances.sum()
    if not total:
        return Spread(total, freedom[0])
    return Spread(total, 1 / (np.square(variances / total) / freedom).sum())


def check_each_once(result: xr.Dataset) -> None:
    """Refuse an interval for a result that holds some point more than once."""
    if not result.get_index("point").is_unique:
        raise PatchimpError(
            "No valid interval is known for a result that repeats points. Select each once."
        )


def check_held_out(result: xr.Dataset) -> None:
    """Refuse an interval for scores on training rows."""
    in_sample = result["model"].values[result["n_in_sample"].values > 0]
    if in_sample.size:
        raise PatchimpError(
            f"No valid interval is known for in-sample scores (of {listing(in_sample)}), as "
            "training rows are not a fresh sample. Score held-out rows or fold "
            "models, or leave out `ci`."
        )
