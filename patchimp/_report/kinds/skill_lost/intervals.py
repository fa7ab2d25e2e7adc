"""Intervals for the skill lost: a jackknife over pairs of a recipient and its donor.

A cluster leaves with every pair in which it is the recipient or the donor, in whichever fold.
docs/methods.md gives the method and its coverage.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.strata import Within
from patchimp._metrics.kernels import Fit
from patchimp._report.clusters import Clustering, Clusters
from patchimp._report.contents import by_feature
from patchimp._report.jackknife import (
    Deletions,
    Design,
    Spread,
    jackknife_spread,
    split_by_clustering,
    spread_of_mean,
    sum_of_spreads,
)
from patchimp._report.kinds.kind import Kind
from patchimp._report.kinds.skill_lost.baselines import baseline_spread
from patchimp._report.kinds.skill_lost.pairs import PairSet, SavedRun, pair_sets, points_and_donors
from patchimp._report.kinds.skill_lost.scoring import EnsembleScorer

# For each result, its saved (model, draw, point[, class]) predictions with one feature changed.
_FeaturePredictions: TypeAlias = Sequence[np.ndarray]


def deletions(
    kind: Kind,
    results: Sequence[xr.Dataset],
    masks_of_groups: Sequence[np.ndarray],
    clusters: Within,
    combine: str,
) -> Deletions:
    """Return a design for each set of points, and each feature's saved predictions."""
    runs = [SavedRun(kind, result, combine) for result in results]
    known_clusters = Clusters(results[0], clusters)
    point_and_donor_labels = points_and_donors(results[0], runs, known_clusters)
    designs = [
        _PairDesign(runs, mask, point_and_donor_labels, known_clusters) for mask in masks_of_groups
    ]
    predictions = [by_feature(result) for result in results]
    return Deletions(designs, zip(*predictions, strict=True))


class _DeletedEstimates(NamedTuple):
    """What the deletions from one set of pairs say about its part in a feature's estimate."""

    without_cluster: np.ndarray  # that part without each cluster, one clustering after another
    counted_twice: np.ndarray  # for each clustering, the variance that is in there twice


class _PairJackknife:
    """A set of pairs with its deletions, and the skill that each leaves with nothing changed."""

    def __init__(self, pair_set: PairSet, clusterings: Sequence[Clustering]) -> None:
        """Set up the deletions from some (recipient, donor) pairs, and score their baselines.

        A contribution is one ensemble that is measured on these pairs, with its scorer.
        """
        self._contributions = pair_set.contributions
        self._n_clusters = sum(clustering.size for clustering in clusterings)
        self._jackknife = pair_set.jackknife(
            [clustering.cluster_of_point for clustering in clusterings]
        )
        scorers = [contribution.scorer for contribution in pair_set.contributions]
        self._baseline_skills = [
            self._skill_left(scorer, scorer.baseline_predictions(pair_set.draws))
            for scorer in scorers
        ]

    def estimates(self, feature: _FeaturePredictions) -> _DeletedEstimates:
        """Measure one feature's change in skill without each cluster, summed over the ensembles.

        ``feature`` holds each result's predictions with that feature changed. The variance that
        this counts twice, by clustering, comes with it.
        """
        estimates = np.zeros_like(self._baseline_skills[0])  # (deletion,)
        for (result_number, scorer, signed_weight), baseline in zip(
            self._contributions, self._baseline_skills, strict=True
        ):
            skill = self._skill_left(scorer, scorer.mean_predictions(feature[result_number]))
            estimates += signed_weight * (skill - baseline)
        # The deletions of each cluster come first, and then those of single pairs.
        without_cluster, without_pair = np.split(estimates, [self._n_clusters])
        # A pair across two clusters leaves with either, so its own noise is counted twice.
        counted_twice = [
            _sum_of_squares(without_pair, extra_counts)
            for extra_counts in self._jackknife.extra_cluster_counts
        ]
        return _DeletedEstimates(without_cluster, np.array(counted_twice))

    def _skill_left(self, scorer: EnsembleScorer, predicted: np.ndarray) -> np.ndarray:
        """Return the skill after each deletion, from (draw, row[, class]) predictions."""
        by_pair = predicted.reshape(1, -1, *predicted.shape[2:])
        return scorer.metric.formula(Fit(self._jackknife, by_pair))


class _PairDesign(Design[np.ndarray]):
    """The deletions of pairs behind the intervals at one set of recipients."""

    def __init__(
        self,
        runs: Sequence[SavedRun],
        mask: np.ndarray,
        point_and_donor_labels: pd.Index,
        clusters: Clusters,
    ) -> None:
        """Set up the intervals of the skill lost, for one result or the difference of two.

        ``mask`` chooses the recipients among the result's points. A pair set is the (recipient,
        donor) pairs on which some of the ensembles are measured.
        """
        self._runs = runs
        self._scorers = [run.scorers(mask) for run in runs]  # by result, then by ensemble
        self._pair_sets = pair_sets(runs, self._scorers, point_and_donor_labels)
        has_a_role = np.zeros(len(point_and_donor_labels), bool)
        for pair_set in self._pair_sets:
            has_a_role[pair_set.roles] = True
        ensembles = [[scorer.ensemble for scorer in of_run] for of_run in self._scorers]
        super().__init__(ensembles, clusters, has_a_role)

    def can_delete_any(self, cluster_of_point: np.ndarray) -> bool:
        """Return whether every set of pairs can still be scored without any one cluster."""
        return all(pair_set.can_delete_any(cluster_of_point) for pair_set in self._pair_sets)

    def presence_mask(self) -> np.ndarray | None:
        """Return a mask of the presences, if the metric needs enough clusters of both classes."""
        first_run = self._runs[0]
        if first_run.metric.name not in ("auc", "tss"):
            return None
        return first_run.models[0].observed == 1

    def spread(self, feature: _FeaturePredictions) -> list[Spread]:
        """Return the spread of one feature's skill lost, under each clustering.

        It comes from the sampling of points, plus any chance in fitting. ``feature`` holds each
        result's predictions with that feature changed. A pair across two clusters is deleted with
        both, so the variance that is counted twice is taken off, but never more than half.
        """
        parts = [jackknife.estimates(feature) for jackknife in self._jackknives]
        without_cluster = np.sum([part.without_cluster for part in parts], axis=0)  # (cluster,)
        counted_twice = np.sum([part.counted_twice for part in parts], axis=0)  # (clustering,)
        from_fitting = self._spreads_from_fitting(feature)

        spreads = []
        by_clustering = split_by_clustering(without_cluster, self.clusterings)
        for estimates, excess in zip(by_clustering, counted_twice, strict=True):
            variance, freedom = jackknife_spread(estimates)
            from_points = Spread(max(variance - excess, variance / 2), freedom)
            spreads.append(sum_of_spreads([from_points, *from_fitting]))
        return spreads

    def baseline_spread(self) -> list[Spread]:
        """Return the spread of the skill with nothing swapped, under each clustering."""
        return baseline_spread(self._scorers, self.clusterings)

    @cached_property
    def _jackknives(self) -> list[_PairJackknife]:
        """The jackknife of each set of pairs. They are made only if an interval is possible."""
        return [_PairJackknife(pair_set, self.clusterings) for pair_set in self._pair_sets]

    def _spreads_from_fitting(self, feature: _FeaturePredictions) -> list[Spread]:
        """Return the spread that chance in fitting gives the estimate, where draws are fits.

        All points share a fit, so no deletion of points shows its luck. Results with equally many
        fits may share their seeds, so they are taken fit by fit.

        ``feature`` holds each result's changed predictions.
        """
        estimates_by_fit_count: dict[int, np.ndarray] = {}
        for pair_set in self._pair_sets:
            n_fits = pair_set.draws
            for result_number, scorer, signed_weight in pair_set.contributions:
                if self._runs[result_number].draws_are_fits and n_fits > 1:
                    skill = scorer.skill(scorer.mean_predictions(feature[result_number]))
                    estimate_of_each_fit = estimates_by_fit_count.setdefault(
                        n_fits, np.zeros(n_fits)
                    )
                    estimate_of_each_fit += signed_weight * (
                        skill - scorer.skill(scorer.baseline_predictions())
                    )
        return [
            spread_of_mean(estimate_of_each_fit)
            for estimate_of_each_fit in estimates_by_fit_count.values()
        ]


def _sum_of_squares(estimates: np.ndarray, counts: np.ndarray) -> float:
    """Return the sum of squares about the mean, with each estimate taken ``counts`` times."""
    total = counts.sum()
    if not total:
        return 0.0
    mean = estimates @ counts / total
    return np.square(estimates - mean) @ counts
