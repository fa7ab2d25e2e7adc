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
from patchimp._report.kinds.attribution.table import (
    FeatureContributions,
    each_feature,
    points_to_combine,
)
from patchimp._report.kinds.kind import Kind


def deletions(
    kind: Kind,
    results: Sequence[xr.Dataset],
    masks_of_groups: Sequence[np.ndarray],
    clusters: Within,
    combine: str,
) -> Deletions:
    """Set up, but do not run, the jackknife of a Shapley result, or of its lead over a second.

    It has a design for each mask of points, and reads the features one at a time.
    """
    runs = [_SavedRun(kind, result, combine) for result in results]
    known_clusters = Clusters(results[0], clusters)
    designs = [_AttributionDesign(runs, mask, known_clusters, combine) for mask in masks_of_groups]
    return Deletions(designs, zip(*(run.each_feature() for run in runs), strict=True))


class _SavedRun:
    """One result's terms, and how a move of the background changes them."""

    def __init__(self, kind: Kind, result: xr.Dataset, combine: str) -> None:
        """Read a Shapley result's backgrounds and scored points, for its intervals.

        If it is ranked by SAGE, also keep each model's predictions on the scale of the loss.
        """
        self._kind, self._result = kind, result
        self.backgrounds = SavedBackgrounds(result)
        self.scored_points = points_to_combine(kind, result, combine)
        self._loss_spaces = None
        if kind.uses_target(result):
            check_held_out(result)
            self._loss_spaces = loss_spaces(result, self.backgrounds)

    def each_feature(self) -> Iterator[FeatureContributions]:
        """Yield each feature's contributions to the importance, and its Shapley values.

        The values are filled in at other folds' points, to cover each model's whole background.
        Exact values also come with each background point's saved effect, except under SAGE.
        """
        result, extend = self._result, self.backgrounds.extended_to_background
        has_effects = "background_effect" in result and self._loss_spaces is None
        all_effects = by_feature(result, "background_effect") if has_effects else repeat(None)
        for saved, effects in zip(each_feature(self._kind, result), all_effects, strict=False):
            if effects is not None:
                effects = extend(effects.reshape(saved.shapley_values.shape))
            yield FeatureContributions(saved.contributions, extend(saved.shapley_values), effects)

    def added_as_background(
        self, member: Member, row_weights: np.ndarray, shapley_values: np.ndarray, signs: np.ndarray
    ) -> np.ndarray:
        """Return what each point of one model's background adds to a feature's importance.

        ``row_weights`` are the weights of the member's rows in that importance. ``shapley_values``
        are the member's at every (point, class). ``signs`` are those of the ensemble's mean values,
        as (member's row, class).

        A point lowers every Shapley value by its own, over the number of points: exactly so if the
        features' effects add up. Under SAGE a row contributes its value times (2 target -
        prediction - mean prediction), in which the prediction stands in for the target. ``centred``
        holds those (point, class) predictions less their mean, and ``slope`` puts values on their
        scale.
        """
        background_rows = self.backgrounds.of_model[member.model_number].rows
        if self._loss_spaces is None:
            lowered = shapley_values[background_rows] @ (row_weights @ signs)
        else:
            centred, slope = self._loss_spaces[member.model_number]
            shapley_values = shapley_values * slope
            lowered = shapley_values[background_rows] @ (row_weights @ centred[member.rows])
            lowered += centred[background_rows] @ (row_weights @ shapley_values[member.rows])
        return -lowered / len(background_rows)


class _Influence(NamedTuple):
    """What some points add to the estimate through one weighted mean over them."""

    point_set: Ensemble | SavedBackground
    amounts: np.ndarray  # for each of its points


class _ClusteredMean(NamedTuple):
    """How the points of a weighted mean fall into the clusters of one clustering."""

    cluster_of_point: np.ndarray
    weight_left: np.ndarray  # of the mean's weight, without each cluster


class _AttributionDesign(Design[FeatureContributions]):
    """The deletions behind the intervals of the features' mean size, or of their SAGE."""

    def __init__(
        self, runs: Sequence[_SavedRun], mask: np.ndarray, clusters: Clusters, combine: str
    ) -> None:
        """Set up the intervals at the points in a mask, for one Shapley result or two.

        Every point of a background needs a cluster, whether or not it is in the mask.
        """
        self._runs = runs
        self._clustered_cache: dict[Ensemble | SavedBackground, list[_ClusteredMean]] = {}
        is_used = np.zeros(len(mask), bool)
        for run in runs:
            for background in run.backgrounds.of_model:
                is_used[background.rows] = True
        ensembles = [run.scored_points.ensembles(mask, combine) for run in runs]  # by result
        super().__init__(ensembles, clusters, is_used)

    def spread(self, feature: Sequence[FeatureContributions]) -> list[Spread]:
        """Return the spread of one feature's importance under each clustering.

        ``feature`` holds each result's part. The jackknife is linearised: an influence is what some
        points add to the estimate, and deleting a cluster takes its points' influences away. The
        noise of the draws has one part for each point, and one that all points share.
        """
        influences: list[_Influence] = []
        # By the number of draws, as results that have as many may share them, and so their noise.
        deviations_by_draw_count: dict[int, np.ndarray] = {}
        # The estimate is the first result's importance, less the second's if there is one.
        for sign, run, ensembles, of_feature in zip(
            (1, -1), self._runs, self.ensembles, feature, strict=False
        ):
            _, draw_count, point_count, _ = of_feature.contributions.shape
            draw_deviations = deviations_by_draw_count.setdefault(
                draw_count, np.zeros((draw_count, point_count))
            )
            for ensemble in ensembles:
                influences += _influences(
                    run, ensemble, of_feature, sign * ensemble.weight_in_mean, draw_deviations
                )

        noises = [
            _noise_of_draws(draw_deviations)
            for draw_deviations in deviations_by_draw_count.values()
        ]
        noise_of_points = sum(noise.of_points for noise in noises)
        shared_noises = [noise.shared for noise in noises]
        spreads = []
        for shifts in self._shifts_without_clusters(influences):
            variance, freedom = jackknife_spread(shifts)
            # The noise of a point's draws came in again with its donors, and with its recipients.
            variance = max(variance - 2 * noise_of_points, variance / 2)
            spreads.append(sum_of_spreads([Spread(variance, freedom), *shared_noises]))
        return spreads

    def _shifts_without_clusters(self, influences: Sequence[_Influence]) -> list[np.ndarray]:
        """Return, for each clustering, how far the estimate shifts without each cluster.

        An influence is what each point of one weighted mean adds to the estimate. A cluster's sum
        of these is divided by the fraction of that mean's weight that is left without it.
        """
        shifts = [np.zeros(clustering.size) for clustering in self.clusterings]
        for point_set, amounts in influences:
            for of_clusters, clustered in zip(shifts, self._in_clusters(point_set), strict=True):
                sums = np.bincount(clustered.cluster_of_point, amounts, len(of_clusters))
                of_clusters += sums / clustered.weight_left
        return shifts

    def _in_clusters(self, point_set: Ensemble | SavedBackground) -> list[_ClusteredMean]:
        """For each clustering, give the clusters of an ensemble's or a background's points.

        Each comes with the fraction of the points' weight that is left without each cluster. The
        answer is cached, as all features need it.
        """
        if point_set not in self._clustered_cache:
            if isinstance(point_set, Ensemble):
                rows, weights = point_set.rows, point_set.row_fractions
            else:
                rows = point_set.rows
                weights = np.full(len(rows), 1 / len(rows))
            self._clustered_cache[point_set] = []
            for clustering in self.clusterings:
                cluster_of_point = clustering.cluster_of_point[rows]
                weight_left = 1 - np.bincount(cluster_of_point, weights, clustering.size)
                self._clustered_cache[point_set].append(
                    _ClusteredMean(cluster_of_point, weight_left)
                )
        return self._clustered_cache[point_set]


def _influences(
    run: _SavedRun,
    ensemble: Ensemble,
    of_feature: FeatureContributions,
    factor: float,
    deviations: np.ndarray,
) -> list[_Influence]:
    """Return what each point adds to one feature's importance in an ensemble, times ``factor``.

    A point adds to it as a scored row, and as part of each background that Shapley values are
    measured against. There is one influence for the rows, and one for each background.

    The rows' weighted contributions, less their means over the draws, are also added to the (draw,
    point) ``deviations``, in place.
    """
    row_weights = ensemble.row_fractions
    by_draw = of_feature.at_rows(ensemble)  # (draw, row)
    row_means = by_draw.mean(axis=0)
    from_row_means = by_draw - row_means
    signs = np.sign(ensemble.mean(of_feature.shapley_values, axis=0))  # (row, class)
    as_scored_row = factor * row_weights * (row_means - row_means @ row_weights)

    by_background: defaultdict[SavedBackground, np.ndarray] = defaultdict(lambda: np.zeros(1))
    for member in ensemble.members:
        member_weights = row_weights[member.ensemble_positions] * ensemble.member_fractions(member)
        member_deviations = member_weights * from_row_means.take(member.ensemble_positions, axis=1)
        deviations[:, member.rows] += factor * member_deviations

        background = run.backgrounds.of_model[member.model_number]
        values, member_signs = (
            of_feature.shapley_values[member.model_number],
            signs[member.ensemble_positions],
        )
        # (background point,)
        added = run.added_as_background(member, member_weights, values, member_signs)
        added = added + background.added_as_partner(member.rows, member_deviations)
        # Exact values leave no trace of interactions in the draws.
        if of_feature.background_effects is not None:
            effects = of_feature.background_effects[member.model_number, background.rows].sum(
                axis=1
            )
            added = added + member_weights.sum() * (effects - effects.mean()) / len(effects)
        by_background[background] = by_background[background] + factor * added
    return [_Influence(ensemble, as_scored_row), *map(_Influence._make, by_background.items())]


class _DrawNoise(NamedTuple):
    """The variance of an estimate that more draws would remove."""

    of_points: float  # which differs from point to point, and so shows between clusters
    shared: Spread  # from a draw's order of the features, which is the same at all points


def _noise_of_draws(deviations: np.ndarray) -> _DrawNoise:
    """Split the variance that draws add to an estimate into the points' own and a shared part.

    ``deviations`` are the weighted (draw, point) contributions to it, less each point's mean. The
    shared part comes from a draw's order of the features, which is the same at all points.
    """
    draw_count = len(deviations)
    freedom = max(draw_count - 1, 1)
    variance_of_points = np.square(deviations).sum() / draw_count / freedom
    total_variance = np.square(deviations.sum(axis=1)).sum() / draw_count / freedom
    return _DrawNoise(
        variance_of_points, Spread(max(total_variance - variance_of_points, 0), freedom)
    )
