"""Rank features by the skill lost: from the saved scores, or by scoring the predictions again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.errors import listing, warn
from patchimp._report.contents import by_feature, names
from patchimp._report.ensembles import Ensemble, sample_sd, weighted_mean
from patchimp._report.kinds.kind import Columns, Facet, Importances
from patchimp._report.kinds.skill_lost.saved_models import (
    built_in_metric,
    check_has_predictions,
    has_predictions,
    is_gain,
    metric_to_score,
    saved_models,
)
from patchimp._report.kinds.skill_lost.scoring import EnsembleScorer, models_to_score
from patchimp._report.points import holds_all_points, none_scored

# For each ensemble, the (feature, draw) skill lost and the skill with nothing changed.
_LostAndBaseline = dict[Ensemble, tuple[np.ndarray, float]]


class Scores(NamedTuple):
    """The scores of several models or ensembles. They are NaN for one that cannot be scored."""

    lost: np.ndarray  # (model or ensemble, feature, draw)
    baseline: np.ndarray  # the skill of each with nothing changed
    point_fractions: np.ndarray  # the fraction of the points that each stands for

    @property
    def is_defined(self) -> np.ndarray:
        """Whether each model or ensemble could be scored, so that its baseline skill is not NaN."""
        return ~np.isnan(self.baseline)

    def defined(self) -> "Scores":
        """Keep only the models or ensembles that could be scored, unless none could."""
        is_kept = self.is_defined
        if not is_kept.any():
            return self
        return Scores(self.lost[is_kept], self.baseline[is_kept], self.point_fractions[is_kept])


class ScoresOfSet(NamedTuple):
    """The scores at one set of points."""

    of_models: Scores  # each model alone, for the spread between them
    of_ensembles: Scores  # whose mean is the importance


def importances(facet: Facet, combine: str) -> list[Importances]:
    """Return the skill lost by each feature, for each of the facet's sets of points.

    The predictions are read at most once.
    """
    scores = _scores_of_sets(facet, combine)
    _warn_if_undefined(facet, [of_set.of_ensembles for of_set in scores])
    by_set = []
    for mask, of_set in zip(facet.point_masks, scores, strict=True):
        result = facet.result.assign(
            importance=(("model", "feature", "draw"), of_set.of_models.lost),
            baseline=("model", of_set.of_models.baseline),
        )
        by_set.append(Importances(facet.kind.at_points(result, mask), _columns(of_set)))
    is_all_zero = not any(np.any(measured.columns["importance"]) for measured in by_set)
    if is_all_zero and facet.result.sizes["feature"] > 1:
        warn(f"Every importance is 0, because {_why_all_zero(by_set[0].result)}")
    return by_set


def _scores_of_sets(facet: Facet, combine: str) -> list[ScoresOfSet]:
    """Score each of the facet's sets of points, using the run's own scores where they serve."""
    result = facet.result
    if facet.groups is not None or not _saved_scores_apply(result):
        return _scored_again(facet, combine)
    saved = _saved_scores(facet)
    if not _is_pooled(result, combine) and not _can_join_folds(facet):
        return [ScoresOfSet(of_models=saved, of_ensembles=saved)]
    check_has_predictions(result)
    ensembles = facet.kind.scored_points(result).ensembles(combine=combine)
    scores_by_ensemble = _score(facet, ensembles, combine)
    return [
        ScoresOfSet(
            of_models=saved, of_ensembles=_stacked_scores(result, ensembles, scores_by_ensemble)
        )
    ]


def _scored_again(facet: Facet, combine: str) -> list[ScoresOfSet]:
    """Score each model, and each ensemble, at each of the facet's sets of points."""
    result = facet.result
    check_has_predictions(result)
    points = facet.kind.scored_points(result)
    single_models_of_sets = [points.single_models(mask) for mask in facet.point_masks]
    if not any(single_models_of_sets) and not _was_never_scored(result):
        raise none_scored()

    ensembles_of_sets = []
    to_score: list[Ensemble] = []
    for mask, single_models in zip(facet.point_masks, single_models_of_sets, strict=True):
        ensembles = points.ensembles(mask, combine)
        if _are_single_models(ensembles, single_models):
            ensembles = list(single_models.values())  # so that they are scored only once
        ensembles_of_sets.append(ensembles)
        to_score += dict.fromkeys([*single_models.values(), *ensembles])
    scores_by_ensemble = _score(facet, to_score, combine)

    scores_of_sets = []
    for single_models, ensembles in zip(single_models_of_sets, ensembles_of_sets, strict=True):
        by_model = [single_models.get(model) for model in range(result.sizes["model"])]
        of_models = _stacked_scores(result, by_model, scores_by_ensemble)
        scores_of_sets.append(
            ScoresOfSet(of_models, _stacked_scores(result, ensembles, scores_by_ensemble))
        )
    return scores_of_sets


def _is_pooled(result: xr.Dataset, combine: str) -> bool:
    """Return whether several models' predictions are to be averaged before they are scored."""
    return combine == "pooled" and result.sizes["model"] > 1


def _was_never_scored(result: xr.Dataset) -> bool:
    """Return whether the run gave no model a score, as for one of many targets that is constant."""
    return bool(np.isnan(result.variables["baseline"].values).all())


def _are_single_models(ensembles: Sequence[Ensemble], singles: dict[int, Ensemble]) -> bool:
    """Return whether each ensemble is one model with its points' full weights, as seeds are.

    ``singles`` has each model as an ensemble by itself, by the model's number.
    """
    if len(ensembles) != len(singles):
        return False
    return all(
        len(ensemble.members) == 1 and np.array_equal(ensemble.weights, single.weights)
        for ensemble, single in zip(ensembles, singles.values(), strict=True)
    )


def _can_join_folds(facet: Facet) -> bool:
    """Return whether the models scored different points, and can be scored again over them all.

    If they cannot, their saved scores are averaged, each by its part of the points.
    """
    result = facet.result
    if result.sizes["model"] == 1 or not has_predictions(result):
        return False
    is_scored = facet.kind.scored_points(result).is_scored  # (model, point)
    if (is_scored == is_scored[0]).all():
        return False
    metric = built_in_metric(result)
    return metric is not None and all(model.can_invert(metric) for model in saved_models(result))


def _saved_scores_apply(result: xr.Dataset) -> bool:
    """Return whether the saved scores are those of the points, targets and weights it holds."""
    if not holds_all_points(result):
        return False
    metric = built_in_metric(result)
    if metric is None or not has_predictions(result):
        return True
    # A tabulated inverse need not give back the baseline: see `SavedModel.can_invert`.
    models = (model for model in saved_models(result) if model.transform != "custom")
    return all(model.gives_baseline(metric) for model in models)


def _saved_scores(facet: Facet) -> Scores:
    """Return each model's scores as the run saved them."""
    result = facet.result
    point_fractions = result.variables["n_points"].values.astype(float)  # unless it has weights
    if len(point_fractions) > 1 and {"baseline_prediction", "observed", "weight"} <= set(
        result.variables
    ):
        singles = facet.kind.scored_points(result).single_models()
        point_fractions = np.zeros(len(point_fractions))
        point_fractions[list(singles)] = [single.weight_in_mean for single in singles.values()]
    lost = result.variables["importance"].transpose("model", "feature", "draw").values
    return Scores(lost, result.variables["baseline"].values, point_fractions)


def _score(facet: Facet, ensembles: Sequence[Ensemble], combine: str) -> _LostAndBaseline:
    """Score the saved predictions of all the ensembles that can be scored.

    Each maps to its (feature, draw) skill lost, and its skill with nothing changed.
    """
    result = facet.result
    purpose = "Pooling" if _is_pooled(result, combine) else "A part of a result"
    metric = metric_to_score(result, "`by`" if facet.groups else purpose)
    models = models_to_score(result, metric, combine)
    scorers = [EnsembleScorer(ensemble, models, metric) for ensemble in ensembles]
    scorers = [scorer for scorer in scorers if scorer.can_be_scored]
    # For each scorer, its skill in each draw, or one for all draws.
    baselines = [scorer.skill(scorer.baseline_predictions()) for scorer in scorers]
    lost = np.empty((len(scorers), result.sizes["feature"], result.sizes["draw"]))
    for feature, saved_outputs in enumerate(by_feature(result)):
        for number, scorer in enumerate(scorers):
            skill_left = scorer.skill(scorer.mean_predictions(saved_outputs))
            lost[number, feature] = scorer.metric.lost(baselines[number], skill_left)
    if is_gain(result):
        lost = 0.0 - lost  # so that no 0 prints as -0
    return {
        scorer.ensemble: (lost[number], float(baselines[number].mean()))
        for number, scorer in enumerate(scorers)
    }


def _stacked_scores(
    result: xr.Dataset, ensembles: Sequence[Ensemble | None], scores_by_ensemble: _LostAndBaseline
) -> Scores:
    """Stack the scores of some ensembles. None stands for a model that has no points here.

    ``scores_by_ensemble`` has each one's (feature, draw) skill lost and its baseline skill.
    """
    ensembles = ensembles or [None]  # so that a table of no points has its missing values
    lost = np.full((len(ensembles), result.sizes["feature"], result.sizes["draw"]), np.nan)
    baseline, point_fractions = np.full(len(ensembles), np.nan), np.zeros(len(ensembles))
    for number, ensemble in enumerate(ensembles):
        if ensemble is not None and ensemble in scores_by_ensemble:
            lost[number], baseline[number] = scores_by_ensemble[ensemble]
            point_fractions[number] = ensemble.weight_in_mean
    return Scores(lost, baseline, point_fractions)


def _columns(scores: ScoresOfSet) -> Columns:
    """Return the table's columns, from each model's and ensemble's (feature, draw) skill lost."""
    of_models = scores.of_models.defined().lost.mean(axis=2)  # (model, feature)
    lost, baseline, point_fractions = scores.of_ensembles.defined()  # by ensemble
    return {
        "importance": weighted_mean(lost.mean(axis=2), point_fractions),
        "sd_draws": np.sqrt(weighted_mean(np.square(sample_sd(lost, axis=2)), point_fractions)),
        "sd_models": sample_sd(of_models, axis=0),
        "n_models_positive": (of_models > 0).sum(axis=0),
        "baseline": weighted_mean(baseline, point_fractions),
    }


def _warn_if_undefined(facet: Facet, scores: Sequence[Scores]) -> None:
    """Say where a metric that needs the target to vary, such as `auc`, had to do without.

    ``scores`` are those of the ensembles, at each of the facet's sets of points.
    """
    [metric] = names(facet.result, "metric")
    target = f"Target {facet.key['target']!r}" if "target" in facet.key else "The target"
    cause = f"{target} has only one value or class, so {metric!r} is undefined,"
    remedy = "Choose a `metric` that is an error, such as 'rmse'."
    blank_groups = [
        key.get("group")
        for key, of_set in zip(facet.keys, scores, strict=True)
        if not of_set.is_defined.any()
    ]
    if _was_never_scored(facet.result) and len(blank_groups) == len(scores):
        warn(f"{target} has only one value or class at the scored points, so it has no ranking.")
    elif blank_groups and facet.groups:
        warn(f"{cause} in the groups {listing(blank_groups)}. {remedy}")
    elif blank_groups:
        warn(f"{cause} at these points. {remedy}")
    elif not all(of_set.is_defined.all() for of_set in scores):
        warn(f"{cause} at the points of some models, which are left out of the mean. {remedy}")


def _why_all_zero(result: xr.Dataset) -> str:
    """Give the cause, for a result in which no feature has any importance."""
    if "n_alone" in result and (result["n_alone"].values == result["n_points"].values).all():
        return "no point had a donor. Use larger blocks or classes in `within`."
    if has_predictions(result) and _any_prediction_changed(result):
        return (
            f"the predictions changed, but not in a way that {names(result, 'metric')[0]!r} "
            "can see. Try another `metric`, and check the model's `clip`."
        )
    return (
        "no prediction changed. Either the models do not use these features, or each point's "
        "donor has the same values, as when `within` is finer than the rasters' cells."
    )


def _any_prediction_changed(result: xr.Dataset) -> bool:
    """Return whether any swap moved any prediction, at the points that have a target."""
    # (model, point[, class])
    before = result.variables["baseline_prediction"].transpose("model", "point", ...).values
    has_target = ~np.isnan(result.variables["observed"].values)
    for after in by_feature(result):
        has_changed = np.abs(after - before[:, None]) > 0  # (model, draw, point[, class])
        if has_changed[:, :, has_target].any():
            return True
    return False
