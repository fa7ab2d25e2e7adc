"""Score the points of a result whose importance is the skill lost by changed predictions."""

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._report.parts import Part, Scores, at_points, deviation, is_whole
from patchimp._report.predictions import (
    Pool,
    built_in_metric,
    by_feature,
    has_predictions,
    metric_to_score,
    pools,
    saved_models,
)
from patchimp._report.selection import names


def scores(part: Part, combine: str) -> list[Scores]:
    """For each of the part's sets of points, from one reading of the predictions."""
    found = _of_each_set(part, combine)
    _warn_if_undefined(part, found, combine)
    if part.result.sizes["feature"] > 1 and not any(s.columns["importance"].any() for s in found):
        warn(f"Every importance is 0, because {_why_all_zero(found[0].result)}")
    return found


def _of_each_set(part: Part, combine: str) -> list[Scores]:
    result = part.result
    is_saved = part.groups is None and _holds_its_scores(result)
    pooled = combine == "pooled" and result.sizes["model"] > 1
    if is_saved and not pooled:
        return [_scores(at_points(result), None)]

    purpose = "`by`" if part.groups else "Pooling" if pooled else "A part of a result"
    metric, models = metric_to_score(result, purpose), saved_models(result)
    for model in models:
        model.check_inverse(metric)
    alone = [[] if is_saved else pools(models, metric, mask, "mean") for mask in part.masks]
    together = [pools(models, metric, mask, combine) if pooled else [] for mask in part.masks]
    is_blank = np.isnan(result.variables["baseline"].values).all()  # a target that nobody recorded
    if not is_blank and not any(pool.rows.size for own in (*alone, *together) for pool in own):
        raise PatchimpError("None of these points was scored. Widen the selection.")
    lost = _skill_lost(result, [pool for own in (*alone, *together) for pool in own])

    found = []
    for mask, singles, pool in zip(part.masks, alone, together, strict=True):
        own = result
        if singles:
            importance, baseline = zip(*(lost[single] for single in singles), strict=True)
            own = own.assign(
                importance=(("model", "feature", "draw"), np.stack(importance)),
                baseline=("model", np.array(baseline)),
            )
        found.append(_scores(at_points(own, mask), lost[pool[0]] if pool else None))
    return found


def _warn_if_undefined(part: Part, found: list[Scores], combine: str) -> None:
    """Say where a metric that needs the target to vary, such as `auc`, had to do without."""
    [metric] = names(part.result, "metric")
    target = f"Target {part.keys[0]['target']!r}" if "target" in part.keys[0] else "The target"
    cause = f"{target} has only one value or class, so {metric!r} is undefined,"
    labels = [key.get("group") for key in part.keys]
    blank = [np.isnan(one.columns["baseline"]) for one in found]
    partly = [np.isnan(one.result.variables["baseline"].values).any() for one in found]
    if np.isnan(part.result.variables["baseline"].values).all() and all(blank):
        warn(f"{target} has only one value or class at the scored points, so it has no ranking.")
    elif any(blank):
        where = listing(label for label, own in zip(labels, blank, strict=True) if own)
        where = f"in the groups {where}" if part.groups else "at the points of each model"
        remedy = ", or combine='pooled'" if combine == "mean" and len(part.result.model) > 1 else ""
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


def _skill_lost(result: xr.Dataset, scored: list[Pool]) -> dict[Pool, tuple[np.ndarray, float]]:
    """Each pool's importance (feature, draw) and baseline; NaN if it cannot be scored."""
    shape = result.sizes["feature"], result.sizes["draw"]
    baseline = {pool: pool.skill(pool.baseline()) for pool in scored if pool.can_be_scored}
    lost = {pool: np.full(shape, np.nan) for pool in scored}
    for feature, raw in enumerate(by_feature(result)):
        for pool, skill in baseline.items():
            lost[pool][feature] = pool.metric.lost(skill, pool.skill(pool.predicted(raw)))
    return {pool: (lost[pool], float(np.mean(baseline.get(pool, np.nan)))) for pool in scored}


def _scores(result: xr.Dataset, pooled: tuple[np.ndarray, float] | None) -> Scores:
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
    return Scores(result, columns)
