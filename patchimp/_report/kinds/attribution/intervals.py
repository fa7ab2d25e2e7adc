"""Intervals for a ranking of Shapley values: a linearised jackknife over clusters of points.

A point counts twice: by its own term, and as part of the background that all values are measured
from. Its *influence* is what it adds to the importance in either way. docs/methods.md gives the
coverage.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.strata import Within
from patchimp._report.clusters import Clusters
from patchimp._report.contents import by_feature
from patchimp._report.ensembles import Ensemble, Member
from patchimp._report.jackknife import (
    Deletions,
    Design,
    Spread,
    check_held_out,
    jackknife_spread,
    sum_of_spreads,
)
from patchimp._report.kinds.attribution.backgrounds import (
    SavedBackground,
    SavedBackgrounds,
    loss_spaces,
)
from patchimp._report.kinds.attribution.table import FeatureTerms, each_feature, points_to_combine
from patchimp._report.kinds.kind import Kind


def deletions(
    kind: Kind,
    results: Sequence[xr.Dataset],
    masks: Sequence[np.ndarray],
    clusters: Within,
    combine: str,
) -> Deletions:
    """Return a design for each set of points, and each feature's terms."""
    runs = [_SavedRun(kind, result, combine) for result in results]
    known_clusters = Clusters(results[0], clusters)
    designs = [_AttributionDesign(runs, mask, known_clusters, combine) for mask in masks]
    return Deletions(designs, zip(*(run.each_feature() for run in runs), strict=True))


class _SavedRun:
    """One result's terms, and how a move of the background changes them."""

    def __init__(self, kind: Kind, result: xr.Dataset, combine: str) -> None:
        self._kind, self._result = kind, result
        self.backgrounds = SavedBackgrounds(result)
        self.points = points_to_combine(kind, result, combine)
        self._loss_spaces = None
        if kind.uses_target(result):
            check_held_out(result)
            self._loss_spaces = loss_spaces(result, self.backgrounds)

    def each_feature(self) -> Iterator[FeatureTerms]:
        """Yield each feature's terms, with values for each model's whole background."""
        result, filled_in = self._result, self.backgrounds.filled_in
        has_effects = "background_effect" in result and self._loss_spaces is None
        all_effects = by_feature(result, "background_effect") if has_effects else repeat(None)
        for terms, effects in zip(each_feature(self._kind, result), all_effects, strict=False):
            if effects is not None:
                effects = filled_in(effects.reshape(terms.values.shape))
            yield FeatureTerms(terms.terms, filled_in(terms.values), effects)

    def added_as_background(
        self, member: Member, row_shares: np.ndarray, values: np.ndarray, signs: np.ndarray
    ) -> np.ndarray:
        """Return what each point of a member's background adds to a weighted sum of its terms.

        ``values`` are the member's at every (point, class). ``signs`` are those of the ensemble's
        mean values, as (member's row, class).

        A point lowers every value by its own, over the number of points: exactly so if the
        features' effects add up. SAGE's term is then the value times (2 target - prediction - mean
        prediction), in which the prediction stands in for the target.
        """
        points = self.backgrounds.of_model[member.model].points
        if self._loss_spaces is None:
            lowered = values[points] @ (row_shares @ signs)
        else:
            centred, slope = self._loss_spaces[member.model]
            values = values * slope
            lowered = values[points] @ (row_shares @ centred[member.rows])
            lowered += centred[points] @ (row_shares @ values[member.rows])
        return -lowered / len(points)


class _Influence(NamedTuple):
    """What some points add to the estimate through one weighted mean over them."""

    mean_over: Ensemble | SavedBackground
    amounts: np.ndarray  # for each of its points


class _ClusteredMean(NamedTuple):
    """How the points of a weighted mean fall into the clusters of one clustering."""

    cluster_of_point: np.ndarray
    share_left: np.ndarray  # of the mean's weight, without each cluster


class _AttributionDesign(Design[FeatureTerms]):
    """The deletions behind the intervals of the features' mean size, or of their SAGE."""

    def __init__(
        self, runs: Sequence[_SavedRun], mask: np.ndarray, clusters: Clusters, combine: str
    ) -> None:
        self._runs = runs
        self._clustered: dict[Ensemble | SavedBackground, list[_ClusteredMean]] = {}
        used = np.zeros(len(mask), bool)
        for run in runs:
            for background in run.backgrounds.of_model:
                used[background.points] = True
        ensembles = [run.points.ensembles(mask, combine) for run in runs]
        super().__init__(ensembles, clusters, used)

    def spread(self, feature: Sequence[FeatureTerms]) -> list[Spread]:
        influences: list[_Influence] = []
        # By the number of draws, as results that have as many may share them, and so their noise.
        deviations: dict[int, np.ndarray] = {}
        # The estimate is the first result's importance, less the second's if there is one.
        for sign, run, ensembles, terms in zip(
            (1, -1), self._runs, self.ensembles, feature, strict=False
        ):
            _, draws, point_count, _ = terms.terms.shape
            of_draws = deviations.setdefault(draws, np.zeros((draws, point_count)))
            for ensemble in ensembles:
                influences += _influences(run, ensemble, terms, sign * ensemble.share, of_draws)

        noises = [_noise_of_draws(of_draws) for of_draws in deviations.values()]
        noise_of_points = sum(noise.of_points for noise in noises)
        shared_noises = [noise.shared for noise in noises]
        spreads = []
        for moves in self._moves(influences):
            variance, freedom = jackknife_spread(moves)
            # The noise of a point's draws came in again with its donors, and with its takers.
            variance = max(variance - 2 * noise_of_points, variance / 2)
            spreads.append(sum_of_spreads([Spread(variance, freedom), *shared_noises]))
        return spreads

    def _moves(self, influences: Sequence[_Influence]) -> list[np.ndarray]:
        """Return, for each clustering, how far the estimate moves without each cluster."""
        moves = [np.zeros(clustering.size) for clustering in self.clusterings]
        for mean_over, amounts in influences:
            for of_clusters, clustered in zip(moves, self._in_clusters(mean_over), strict=True):
                sums = np.bincount(clustered.cluster_of_point, amounts, len(of_clusters))
                of_clusters += sums / clustered.share_left
        return moves

    def _in_clusters(self, mean_over: Ensemble | SavedBackground) -> list[_ClusteredMean]:
        """Place the points of a mean in each clustering. That is done once for all features."""
        if mean_over not in self._clustered:
            if isinstance(mean_over, Ensemble):
                points, shares = mean_over.rows, mean_over.row_shares
            else:
                points = mean_over.points
                shares = np.full(len(points), 1 / len(points))
            self._clustered[mean_over] = []
            for clustering in self.clusterings:
                cluster_of_point = clustering.numbers[points]
                share_left = 1 - np.bincount(cluster_of_point, shares, clustering.size)
                self._clustered[mean_over].append(_ClusteredMean(cluster_of_point, share_left))
        return self._clustered[mean_over]


def _influences(
    run: _SavedRun, ensemble: Ensemble, terms: FeatureTerms, factor: float, deviations: np.ndarray
) -> list[_Influence]:
    """Return what the points add to an ensemble's importance times ``factor``.

    The weighted terms, less each point's mean over the draws, are added to the (draw, point)
    ``deviations``.
    """
    row_shares = ensemble.row_shares
    by_draw = terms.of(ensemble)  # (draw, row)
    row_means = by_draw.mean(axis=0)
    from_row_means = by_draw - row_means
    signs = np.sign(ensemble.mean(terms.values, axis=0))
    by_own_term = factor * row_shares * (row_means - row_means @ row_shares)

    by_background: defaultdict[SavedBackground, np.ndarray] = defaultdict(lambda: np.zeros(1))
    for member in ensemble.members:
        member_shares = row_shares[member.places] * ensemble.votes(member)
        member_deviations = member_shares * from_row_means.take(member.places, axis=1)
        deviations[:, member.rows] += factor * member_deviations

        background = run.backgrounds.of_model[member.model]
        values, member_signs = terms.values[member.model], signs[member.places]
        added = run.added_as_background(member, member_shares, values, member_signs)
        added = added + background.added_as_partner(member.rows, member_deviations)
        if terms.effects is not None:  # exact values leave no trace of interactions in the draws
            effects = terms.effects[member.model, background.points].sum(axis=1)
            added = added + member_shares.sum() * (effects - effects.mean()) / len(effects)
        by_background[background] = by_background[background] + factor * added
    return [_Influence(ensemble, by_own_term), *map(_Influence._make, by_background.items())]


class _DrawNoise(NamedTuple):
    """The variance of an estimate that more draws would remove."""

    of_points: float  # which differs from point to point, and so shows between clusters
    shared: Spread  # from a draw's order of the features, which is the same at all points


def _noise_of_draws(deviations: np.ndarray) -> _DrawNoise:
    """Split the noise that is in some weighted (draw, point) deviations from the points' means."""
    draws = len(deviations)
    freedom = max(draws - 1, 1)
    of_points = np.square(deviations).sum() / draws / freedom
    in_all = np.square(deviations.sum(axis=1)).sum() / draws / freedom
    return _DrawNoise(of_points, Spread(max(in_all - of_points, 0), freedom))
