"""Check a result, and narrow it to one metric and one target."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.layouts import checked, explains_predictions


def by_target(result: Any, metric: str | None, target: Any) -> dict[str, xr.Dataset]:
    """The result for the target asked for, or for each of its targets, at one metric."""
    result = checked(result)
    if explains_predictions(result) and "label" in result.coords and target is not None:
        result, target = _of_class(result, str(target)), None
    result = result.isel(metric=names(result, "metric").index(_chosen_metric(result, metric)))
    if "target" not in result.coords:
        targets = [str(name) for name in json.loads(result.attrs["targets"])]
    else:
        targets = names(result, "target")
    if target is not None and str(target) not in targets:
        raise unknown("target", target, targets)
    return {
        name: _with_scored_models(result.isel(target=number, missing_dims="ignore"))
        for number, name in enumerate(targets)
        if target is None or name == str(target)
    }


def map_of_target(maps: xr.Dataset, target: Any) -> xr.Dataset:
    """Check a Dataset of `map_attribution`, and narrow it to one target or class."""
    if not {"prediction", "attribution", "feature"} <= set(maps.variables) or not (
        maps.sizes.get("y") and maps.sizes.get("x") and maps["feature"].size
    ):
        raise PatchimpError(
            "This map has lost its rows, columns, features or variables. Pass it as "
            "map_attribution returned it, or cut to a box with .sel(x=slice(...), y=slice(...))."
        )
    if "feature" not in maps.dims:
        maps = maps.assign(attribution=maps["attribution"].expand_dims("feature"))
    level = next((name for name in ("target", "label") if name in maps.coords), None)
    choices = json.loads(maps.attrs.get("targets", "[]")) if level is None else names(maps, level)
    kind = "class" if level == "label" else "target"
    if target is None and len(choices) > 1:
        raise PatchimpError(f"A map shows one {kind}. Pass `target` as one of {listing(choices)}.")
    if target is not None and str(target) not in choices:
        raise unknown(kind, target, choices)
    number = 0 if target is None else choices.index(str(target))
    return maps.isel({level: number}) if level in maps.dims else maps


def named_results(results: Any) -> dict[str, xr.Dataset]:
    """Check a mapping from names to results."""
    if isinstance(results, xr.Dataset) or not isinstance(results, Mapping) or not results:
        raise PatchimpError(
            "Name the results in a mapping, such as {'overall': result, 'in blocks': other}; "
            f"got {'an empty one' if type(results) is dict else type(results).__name__}."
        )
    return {str(name): checked(result) for name, result in results.items()}


def shared_metric(results: Mapping[str, xr.Dataset], metric: str | None) -> str | None:
    """The metric asked for, else one that all the results have, if there is any."""
    held = {name: names(result, "metric") for name, result in results.items()}
    first = next(iter(results.values()))
    if metric is not None:
        metric = _chosen_metric(first, metric)
        for name, metrics in held.items():
            if metric not in metrics:
                raise PatchimpError(
                    f"The result {name!r} has no metric {metric!r}, only {listing(metrics)}. Pass "
                    "a `metric` that all the results have, or none."
                )
        return metric
    if len({result.attrs["target_kind"] for result in results.values()}) > 1:
        return None  # the RMSE of a probability is not that of a quantity
    if len(set(map(explains_predictions, results.values()))) > 1:
        return None  # the share of a loss is not the skill lost, even under one name
    own = [_chosen_metric(result, None) for result in results.values()]
    scales = {t for r in results.values() if "transform" in r for t in names(r, "transform")}
    if len(scales) > 1:  # errors on different scales cannot be set side by side
        if explains_predictions(first):
            return None
        own = [name.removesuffix("_transform") for name in own]
    candidates = [*own, *names(first, "metric")]
    return next((c for c in candidates if all(c in has for has in held.values())), None)


def names(result: xr.Dataset, coordinate: str) -> list[str]:
    """A coordinate's labels as plain text, however they were stored."""
    return [str(name) for name in result.variables[coordinate].values.ravel()]


def _chosen_metric(result: xr.Dataset, metric: str | None) -> str:
    metrics = names(result, "metric")
    if metric is None:
        metric = result.attrs["ranked_by"] if result.attrs["ranked_by"] in metrics else metrics[0]
    elif metric == "auto":
        has_rmse = result.attrs["target_kind"] == "continuous" and not explains_predictions(result)
        metric = "rmse" if has_rmse else metrics[0]
    if not isinstance(metric, str) or metric not in metrics:
        raise unknown("metric", metric, metrics)
    return metric


def _of_class(result: xr.Dataset, name: str) -> xr.Dataset:
    """Shapley values and effects are given for each class, so `target` may name one."""
    if name in json.loads(result.attrs["targets"]):
        return result
    if name not in (labels := names(result, "label")):
        raise unknown("class", name, labels)
    return checked(result.isel(label=labels.index(name), missing_dims="ignore"))


def _with_scored_models(result: xr.Dataset) -> xr.Dataset:
    """Without the models none of whose rows has this target."""
    if "baseline" not in result.variables:
        return result
    scored = ~np.isnan(result.variables["baseline"].values)
    if "observed" in result and "baseline_prediction" in result and not scored.all():
        # A fold of one point or one class has no score of its own, but it can be pooled.
        rows = result["baseline_prediction"].notnull() & result["observed"].notnull()
        scored = rows.any([name for name in rows.dims if name != "model"]).values
    return result.isel(model=scored) if scored.any() and not scored.all() else result
