"""The uncertainty of the skill with nothing swapped: an ordinary jackknife, as no row donates."""

from collections.abc import Sequence

import numpy as np

from patchimp._metrics.jackknife import Jackknife
from patchimp._metrics.kernels import Fit
from patchimp._report.clusters import Clustering
from patchimp._report.jackknife import (
    Spread,
    jackknife_spread,
    split_by_clustering,
    spread_of_mean,
    sum_of_spreads,
)
from patchimp._report.kinds.skill_lost.scoring import EnsembleScorer


def baseline_spread(
    scorers_of_results: Sequence[Sequence[EnsembleScorer]], clusterings: Sequence[Clustering]
) -> list[Spread]:
    """Return the spread of one result's baseline, or of two results' difference, by clustering.

    Where each draw is a fit with a baseline of its own, the chance in fitting is added.

    There is a scorer for each ensemble of each result.
    """
    skill_without_cluster = np.zeros(sum(clustering.size for clustering in clusterings))
    # Results with equally many fits may share their seeds, so they are taken fit by fit.
    estimates_by_fit_count: dict[int, np.ndarray] = {}
    for number, scorers in enumerate(scorers_of_results):
        sign = -1 if number else 1
        total_weight = sum(scorer.ensemble.weight_in_mean for scorer in scorers)
        for scorer in scorers:
            signed_weight = sign * scorer.ensemble.weight_in_mean / total_weight
            baselines = scorer.baseline_predictions()  # (fit, row[, class])
            skill_without_cluster += signed_weight * _skill_without_clusters(
                scorer, baselines, clusterings
            )
            if len(baselines) > 1:
                estimate_of_each_fit = estimates_by_fit_count.setdefault(
                    len(baselines), np.zeros(len(baselines))
                )
                estimate_of_each_fit += signed_weight * scorer.skill(baselines)

    from_fitting = [
        spread_of_mean(estimate_of_each_fit)
        for estimate_of_each_fit in estimates_by_fit_count.values()
    ]
    return [
        sum_of_spreads([jackknife_spread(estimates), *from_fitting])
        for estimates in split_by_clustering(skill_without_cluster, clusterings)
    ]


def _skill_without_clusters(
    scorer: EnsembleScorer, baselines: np.ndarray, clusterings: Sequence[Clustering]
) -> np.ndarray:
    """Return the mean skill of (fit, row[, class]) predictions, without each cluster in turn.

    The clusters are those of one clustering after another.
    """
    rows = scorer.ensemble.rows
    clusterings_of_rows = [
        (clustering.size, clustering.cluster_of_point[None, rows]) for clustering in clusterings
    ]
    sample = Jackknife(scorer.observed, scorer.ensemble.weights, clusterings_of_rows)
    skills = [scorer.metric.formula(Fit(sample, baseline[None])) for baseline in baselines]
    n_clusters = sum(clustering.size for clustering in clusterings)
    return np.mean(skills, axis=0)[:n_clusters]
