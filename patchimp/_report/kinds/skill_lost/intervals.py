"""Intervals for the skill lost: a jackknife over pairs of a recipient and its donor.

A cluster leaves with every pair in which it is the recipient or the donor, in whichever fold.
docs/methods.md gives the method and its coverage.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._metrics.jackknife import Jackknife
from patchimp._metrics.kernels import Fit
from patchimp._report.clusters import Clusters
from patchimp._report.contents import by_feature, settings_of
from patchimp._report.ensembles import Ensemble
from patchimp._report.jackknife import (
    Deletions,
    Design,
    Spread,
    check_each_once,
    check_held_out,
    jackknife_spread,
    spread_of_mean,
    sum_of_spreads,
)
from patchimp._report.kinds.kind import Kind
from patchimp._report.kinds.skill_lost.baselines import baseline_spread
from patchimp._report.kinds.skill_lost.saved_models import is_gain, metric_to_score
from patchimp._report.kinds.skill_lost.scoring import EnsembleScorer, models_to_score
from patchimp._report.points import donor_labels, is_whole

_UNSET = -1  # in place of a donor's position


def deletions(
    kind: Kind,
    results: Sequence[xr.Dataset],
    masks: Sequence[np.ndarray],
    clusters: Within,
    combine: str,
) -> Deletions:
    """Return a design for each set of points, and each feature's saved predictions."""
    runs = [_SavedRun(kind, result, combine) for result in results]
    known_clusters = Clusters(results[0], clusters)
    points = _points_and_donors(results[0], runs, known_clusters)
    designs = [_PairDesign(runs, mask, points, known_clusters) for mask in masks]
    predictions = [by_feature(result) for result in results]
    return Deletions(designs, zip(*predictions, strict=True))


class _SavedRun:
    """A result's models, and the labels of their donors."""

    def __init__(self, kind: Kind, result: xr.Dataset, combine: str) -> None:
        self.metric = metric_to_score(result, "An interval")
        self.models = models_to_score(result, self.metric, combine)
        check_held_out(result)
        self._points, self._combine = kind.scored_points(result), combine
        self.has_given_donors = is_whole(result) and bool(settings_of(result).get("donors"))
        self.is_gain = is_gain(result)
        self.draws_are_fits = "draw_baseline_prediction" in result.variables
        donors = donor_labels(result)
        if donors is None:  # as under a mean fill, so a pair is one point
            shape = [result.sizes[name] for name in ("model", "draw", "point")]
            donors = np.broadcast_to(result["point"].values, shape)
        self.donors = donors  # (model, draw, point)

    def scorers(self, mask: np.ndarray) -> list[EnsembleScorer]:
        """Return a scorer for each ensemble that can be scored at the points in a mask."""
        ensembles = self._points.ensembles(mask, self._combine)
        scorers = [EnsembleScorer(ensemble, self.models, self.metric) for ensemble in ensembles]
        return [scorer for scorer in scorers if scorer.can_be_scored]

    def roles(self, ensemble: Ensemble, points: pd.Index) -> np.ndarray:
        """Return where each pair's recipient and donors are in ``points``, as (role, draw, row).

        There is one role of donor, unless pooled models gave one recipient different donors.
        """
        shape = self.donors.shape[1], len(ensemble.rows)
        donor_roles: list[np.ndarray] = []
        for member in ensemble.members:
            labels = self.donors[member.model][:, member.rows]
            donors = points.get_indexer(pd.Index(labels.ravel())).reshape(labels.shape)
            for role in donor_roles:
                taken = role[:, member.places]
                if ((taken == _UNSET) | (taken == donors)).all():
                    break
            else:
                role = np.full(shape, _UNSET)
                donor_roles.append(role)
            role[:, member.places] = donors
        recipients = np.broadcast_to(ensemble.rows, shape)
        filled_roles = [np.where(role == _UNSET, recipients, role) for role in donor_roles]
        return np.stack([recipients, *filled_roles])


class _Term(NamedTuple):
    """One ensemble's part in the estimate: ``factor`` times its change in skill."""

    run: int  # the number of its result
    scorer: EnsembleScorer
    factor: float


class _PairSet(NamedTuple):
    """Some pairs, and the terms that are measured on them. Seeds share their pairs."""

    roles: np.ndarray  # (role, draw, row), as from `_SavedRun.roles`
    terms: list[_Term]

    @property
    def draws(self) -> int:
        return self.roles.shape[1]

    def is_sample_of(self, scorer: EnsembleScorer, roles: np.ndarray) -> bool:
        """Return whether another ensemble has the same pairs, targets and weights."""
        first = self.terms[0].scorer
        return (
            np.array_equal(self.roles, roles)
            and np.array_equal(first.observed, scorer.observed)
            and np.array_equal(first.ensemble.weights, scorer.ensemble.weights)
        )

    def jackknife(self, clusterings: Sequence[np.ndarray]) -> Jackknife:
        """Return the pairs with their deletions, given each clustering's cluster of each point."""
        first = self.terms[0].scorer
        observed = np.tile(first.observed, self.draws)
        weights = np.tile(first.ensemble.weights, self.draws)
        roles = self.roles.reshape(len(self.roles), -1)
        of_roles = [(clusters.max() + 1, clusters[roles]) for clusters in clusterings]
        return Jackknife(observed, weights, of_roles)

    def survives(self, cluster_of_point: np.ndarray) -> bool:
        """Return whether the pairs can be scored without any one cluster."""
        sample = self.jackknife([cluster_of_point])
        if self.terms[0].scorer.needs_variation:
            return bool(sample.keeps_variation().all())
        return bool(sample.keeps_points().all())


class _PairDesign(Design[np.ndarray]):
    """It reads a feature's saved (model, draw, point[, label]) predictions from each result."""

    def __init__(
        self, runs: Sequence[_SavedRun], mask: np.ndarray, points: pd.Index, clusters: Clusters
    ) -> None:
        """``mask`` chooses the recipients. ``points`` has the labels of all points and donors."""
        scorers = [run.scorers(mask) for run in runs]
        self._runs, self._scorers = runs, scorers
        self._pair_sets = _pair_sets(runs, scorers, points)
        used = np.zeros(len(points), bool)
        for pair_set in self._pair_sets:
            used[pair_set.roles] = True
        ensembles = [[scorer.ensemble for scorer in of_run] for of_run in scorers]
        super().__init__(ensembles, clusters, used)

        self._samples: list[Jackknife] = []  # for each set of pairs
        self._baselines: list[list[np.ndarray]] = []  # each term's skill after each deletion
        if not self.is_possible:
            return
        for pair_set in self._pair_sets:
            sample = pair_set.jackknife([clustering.numbers for clustering in self.clusterings])
            term_scorers = [term.scorer for term in pair_set.terms]
            self._samples.append(sample)
            self._baselines.append(
                [_skill(sample, scorer, scorer.baseline(pair_set.draws)) for scorer in term_scorers]
            )

    def allows(self, cluster_of_point: np.ndarray) -> bool:
        return all(pair_set.survives(cluster_of_point) for pair_set in self._pair_sets)

    def presences(self) -> np.ndarray | None:
        if self._runs[0].metric.name not in ("auc", "tss"):
            return None
        return self._runs[0].models[0].observed == 1

    def spread(self, feature: Sequence[np.ndarray]) -> list[Spread]:
        """Return the variance from the sampling of points, plus any from chance in fitting."""
        ends = np.cumsum([clustering.size for clustering in self.clusterings])
        n_clusters = ends[-1]  # of all clusterings; their deletions come before those of one pair
        without_cluster, counted_again = np.zeros(n_clusters), np.zeros(len(ends))
        for pair_set, sample, baselines in zip(
            self._pair_sets, self._samples, self._baselines, strict=True
        ):
            estimates = np.zeros_like(baselines[0])  # after each deletion
            for (run, scorer, factor), baseline in zip(pair_set.terms, baselines, strict=True):
                skill_left = _skill(sample, scorer, scorer.predicted(feature[run]))
                estimates += factor * (skill_left - baseline)
            without_cluster += estimates[:n_clusters]
            # A pair across two clusters leaves with either, so its own noise is counted twice.
            without_pair = estimates[n_clusters:]
            counted_again += [_sum_of_squares(without_pair, repeats) for repeats in sample.repeats]

        of_fits = self._spreads_of_fits(feature)
        spreads = []
        for estimates, excess in zip(
            np.split(without_cluster, ends[:-1]), counted_again, strict=True
        ):
            variance, freedom = jackknife_spread(estimates)
            of_points = Spread(max(variance - excess, variance / 2), freedom)
            spreads.append(sum_of_spreads([of_points, *of_fits]) if of_fits else of_points)
        return spreads

    def baseline_spread(self) -> list[Spread]:
        return baseline_spread(self._scorers, self.clusterings)

    def _spreads_of_fits(self, feature: Sequence[np.ndarray]) -> list[Spread]:
        """Return the spread that chance in fitting gives the estimate, where draws are fits.

        All points share a fit, so no deletion of points shows its luck. Results with equally many
        draws may share their seeds, so they are taken draw by draw.
        """
        by_draw: dict[int, np.ndarray] = {}  # the estimate in each draw, by the number of draws
        for pair_set in self._pair_sets:
            for run, scorer, factor in pair_set.terms:
                if self._runs[run].draws_are_fits and pair_set.draws > 1:
                    skill_left = scorer.skill(scorer.predicted(feature[run]))
                    estimates = by_draw.setdefault(pair_set.draws, np.zeros(pair_set.draws))
                    estimates += factor * (skill_left - scorer.skill(scorer.baseline()))
        return [spread_of_mean(estimates) for estimates in by_draw.values()]


def _points_and_donors(
    result: xr.Dataset, runs: Sequence[_SavedRun], clusters: Clusters
) -> pd.Index:
    """Return the labels of the result's points, and then of any donors that it does not hold."""
    check_each_once(result)
    points = result.indexes["point"]
    donors = []
    for run in runs:
        for labels, model in zip(run.donors, run.models, strict=True):
            donors.append(pd.unique(labels[:, model.rows].ravel()))
    outside = pd.Index(np.concatenate(donors).astype(np.int64)).difference(points)
    if not outside.size:
        return points
    if any(run.has_given_donors for run in runs):
        raise PatchimpError(
            "No valid interval is known where `donors` names points that were not scored. Take "
            "donors from the scored rows, or leave out `ci`."
        )
    if not clusters.are_single_points:
        raise PatchimpError(
            "An interval needs the donors' clusters too, and their points were dropped from this "
            "result. Mask them instead, as in result.where(result['x'] < 500), or pass the whole "
            "result and that condition as `by`."
        )
    return points.append(outside)


def _pair_sets(
    runs: Sequence[_SavedRun], scorers: Sequence[Sequence[EnsembleScorer]], points: pd.Index
) -> list[_PairSet]:
    """Sort each run's ensembles by their pairs. A second run's terms count against the first's."""
    pair_sets: list[_PairSet] = []
    for number, (run, of_run) in enumerate(zip(runs, scorers, strict=True)):
        sign = -1 if number else 1
        if run.is_gain:
            sign = -sign
        total_share = sum(scorer.ensemble.share for scorer in of_run)
        for scorer in of_run:
            term = _Term(number, scorer, sign * scorer.ensemble.share / total_share)
            roles = run.roles(scorer.ensemble, points)
            for pair_set in pair_sets:
                if pair_set.is_sample_of(scorer, roles):
                    pair_set.terms.append(term)
                    break
            else:
                pair_sets.append(_PairSet(roles, [term]))
    return pair_sets


def _skill(sample: Jackknife, scorer: EnsembleScorer, predicted: np.ndarray) -> np.ndarray:
    """Return the skill after each deletion, from (draw, row[, label]) predictions."""
    by_pair = predicted.reshape(1, -1, *predicted.shape[2:])
    return scorer.metric.formula(Fit(sample, by_pair))


def _sum_of_squares(estimates: np.ndarray, counts: np.ndarray) -> float:
    """Return the sum of squares about the mean, with each estimate taken ``counts`` times."""
    total = counts.sum()
    if not total:
        return 0.0
    return np.square(estimates - estimates @ counts / total) @ counts
