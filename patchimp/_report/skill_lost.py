"""Score the points of a result whose importance is the skill lost by changed predictions."""

import numpy as np
import xarray as xr

from patchimp._core.errors import listing, warn
from patchimp._report.ensembles import Ensemble, ensembles
from patchimp._report.facets import Facet, Importances, deviation
from patchimp._report.points import at_points, is_whole, none_scored
from patchimp._report.predictions import (
    built_in_metric,
    by_feature,
    has_predictions,
    metric_to_score,
    saved_models,
)
from patchimp._report.selection import names

_Lost = tuple[np.ndarray, float]  # an ensemble's (feature, draw) importance, and its baseline


def importances(facet: Facet, combine: str) -> list[Importances]:
    """For each of the facet's sets of points, from one reading of the predictions."""
    found = _of_each_set(facet, combine)
    _warn_if_undefined(facet, found, combine)
    if facet.result.sizes["feature"] > 1 and not any(s.columns["importance"].any() for s in found):
        warn(f"Every importance is 0, because {_why_all_zero(found[0].result)}")
    return found


def _of_each_set(facet: Facet, combine: str) -> list[Importances]:
    result = facet.result
    is_saved = facet.groups is None and _holds_its_scores(result)
    pooled = combine == "pooled" and result.sizes["model"] > 1
    if is_saved and not pooled:
        return [_summarised(at_points(result), None)]

    purpose = "`by`" if facet.groups else "Pooling" if pooled else "A part of a result"
    metric, models = metric_to_score(result, purpose), saved_models(result)
    for model in models:
        model.check_inverse(metric)
    alone = [[] if is_saved else ensembles(models, metric, mask, "mean") for mask in facet.masks]
    together = [ensembles(models, metric, mask, combine) if pooled else [] for mask in facet.masks]
    every = [one for own in (*alone, *together) for one in own]
    is_blank = np.isnan(result.variables["baseline"].values).all()  # a target that nobody recorded
    if not is_blank and not any(one.rows.size for one in every):
        raise none_scored()
    lost = _skill_lost(result, every)

    found = []
    for mask, singles, joint in zip(facet.masks, alone, together, strict=True):
        own = result
        if singles:
            importance, baseline = zip(*(lost[single] for single in singles), strict=True)
            own = own.assign(
                importance=(("model", "feature", "draw"), np.stack(importance)),
                baseline=("model", np.array(baseline)),
            )
        found.append(_summarised(at_points(own, mask), lost[joint[0]] if joint else None))
    return found


def _warn_if_undefined(facet: Facet, found: list[Importances], combine: str) -> None:
    """Say where a metric that needs the target to vary, such as `auc`, had to do without."""
    [metric] = names(facet.result, "metric")
    target = f"Target {facet.keys[0]['target']!r}" if "target" in facet.keys[0] else "The target"
    cause = f"{target} has only one value or class, so {metric!r} is undefined,"
    labels = [key.get("group") for key in facet.keys]
    blank = [np.isnan(one.columns["baseline"]) for one in found]
    partly = [np.isnan(one.result.variables["baseline"].values).any() for one in found]
    if np.isnan(facet.result.variables["baseline"].values).all() and all(blank):
        warn(f"{target} has only one value or class at the scored points, so it has no ranking.")
    elif any(blank):
        where = listing(label for label, own in zip(labels, blank, strict=True) if own)
        where = f"in the groups {where}" if facet.groups else "at the points of each model"
        can_pool = combine == "mean" and facet.result.sizes["model"] > 1
        remedy = ", or combine='pooled'" if can_pool else ""
        warn(f"{cause} {where}. Choose a `metric` that is an error, such as 'rmse'{remedy}.")
    elif any(partly) and combine == "mean":
        warn(
            f"{cause} at the points of some models, which are left out of the mean. "
            "combine='pooled' uses every point."
        )


def _why_all_zero(result: xr.Dataset) -> str:
    """The cause, for a result in which no feature has any importance."""
    if "n_alone" in result and (result["n_alone"].values == result["n_points"].values).all():
        return "no point had a donor. Use larger blocks or classes in `within`."
    if has_predictions(result):
        before = result.variables["baseline_prediction"].transpose("model", "point", ...).values
        points = ~np.isnan(result.variables["observed"].values)
        if any(
            (np.abs(own - before[:, None]) > 0)[:, :, points].any() for own in by_feature(result)
        ):
            return (
                f"the predictions changed, but not in a way that {names(result, 'metric')[0]!r} "
                "can see. Try another `metric`, and check the model's `clip`."
            )
    return (
        "no prediction changed. Either the models do not use these features, or each point's "
        "donor has the same values, as when `within` is finer than the rasters' cells."
    )


def importance_draws(result: xr.Dataset) -> np.ndarray:
    """Shaped (model, feature, draw)."""
    return result.variables["importance"].transpose("model", "feature", "draw").values


def _holds_its_scores(result: xr.Dataset) -> bool:
    """Whether the saved importances are those of the points, targets and weights that it holds."""
    if not is_whole(result):
        return False
    metric = built_in_metric(result)
    if metric is None or not has_predictions(result):
        return True
    # A tabulated inverse need not give back the baseline: see `check_inverse`.
    return all(m.transform == "custom" or m.gives_baseline(metric) for m in saved_models(result))


def _skill_lost(result: xr.Dataset, scored: list[Ensemble]) -> dict[Ensemble, _Lost]:
    """NaN for those that cannot be scored."""
    shape = result.sizes["feature"], result.sizes["draw"]
    baseline = {one: one.skill(one.baseline()) for one in scored if one.can_be_scored}
    lost = {one: np.full(shape, np.nan) for one in scored}
    for feature, raw in enumerate(by_feature(result)):
        for one, skill in baseline.items():
            lost[one][feature] = one.metric.lost(skill, one.skill(one.predicted(raw)))
    return {one: (lost[one], float(np.mean(baseline.get(one, np.nan)))) for one in scored}


def _summarised(result: xr.Dataset, pooled: _Lost | None) -> Importances:
    draws, baseline = importance_draws(result), result.variables["baseline"].values
    if (defined := ~np.isnan(baseline)).any():
        draws, baseline = draws[defined], baseline[defined]
    of_models = draws.mean(axis=2)
    if pooled is not None:
        draws, baseline = pooled[0][None], np.array(pooled[1])
    columns = {
        "importance": draws.mean(axis=2).mean(axis=0),
        "sd_draws": np.sqrt(np.square(deviation(draws, axis=2)).mean(axis=0)),
        "sd_models": deviation(of_models, axis=0),
        "n_models_positive": (of_models > 0).sum(axis=0),
        "baseline": baseline.mean(),
    }
    return Importances(result, columns)
