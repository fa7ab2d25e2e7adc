"""Check a result, and narrow it to one metric and one target."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.version import check_format

# `result.sel(model="cnn")` drops a dimension, which these variables need back.
_ALONG = {
    "metric": ("importance", "baseline"),
    "model": (
        *("importance", "baseline", "prediction", "baseline_prediction", "donor", "n_points"),
        *("n_in_sample", "transform", "clip_low", "clip_high", "observed_transform"),
        *("knot_output", "knot_units", "n_alone", "route", "donor_distance"),
        "draw_baseline_prediction",
    ),
    "feature": ("importance", "prediction"),
    "draw": ("importance", "prediction", "donor", "draw_baseline_prediction"),
}
_BY_POINT = (
    "prediction",
    "baseline_prediction",
    "donor",
    "observed_transform",
    "draw_baseline_prediction",
)


def by_target(result: Any, metric: str | None, target: Any) -> dict[str, xr.Dataset]:
    """The result for the target asked for, or for each of its targets, at one metric."""
    result = checked(result)
    metrics = names(result, "metric")
    if metric is None:
        metric = result.attrs["ranked_by"] if result.attrs["ranked_by"] in metrics else metrics[0]
    elif metric == "auto":
        metric = "rmse" if result.attrs["target_kind"] == "continuous" else metrics[0]
    if not isinstance(metric, str) or metric not in metrics:
        raise unknown("metric", metric, metrics)
    result = result.isel(metric=metrics.index(metric))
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
    own = [
        names(next(iter(by_target(result, metric, None).values())), "metric")[0]
        for result in list(results.values())[: None if metric is None else 1]
    ]
    held = {name: names(result, "metric") for name, result in results.items()}
    if metric is None:
        if len({result.attrs["target_kind"] for result in results.values()}) > 1:
            return None  # the RMSE of a probability is not that of a quantity
        scales = {t for r in results.values() if "transform" in r for t in names(r, "transform")}
        if len(scales) > 1:  # errors on different scales cannot be set side by side
            own = [name.removesuffix("_transform") for name in own]
        candidates = [*own, *next(iter(held.values()))]
        return next((c for c in candidates if all(c in has for has in held.values())), None)
    for name, metrics in held.items():
        if own[0] not in metrics:
            raise PatchimpError(
                f"The result {name!r} has no metric {own[0]!r}, only {listing(metrics)}. Pass a "
                "`metric` that all the results have, or none."
            )
    return own[0]


def names(result: xr.Dataset, coordinate: str) -> list[str]:
    """A coordinate's labels as plain text, however they were stored."""
    return [str(name) for name in result.variables[coordinate].values.ravel()]


def checked(result: Any) -> xr.Dataset:
    """The result with its usual dimensions, however it was narrowed."""
    if not isinstance(result, xr.Dataset) or "importance" not in result.data_vars:
        raise PatchimpError(
            f"Expected a result of patchimp.importance, not a {type(result).__name__} without "
            "its `importance`. Open a saved one with patchimp.open_result."
        )
    needed = {*_ALONG, "baseline", "greater_is_better", "n_points", "n_in_sample"}
    if "ranked_by" not in result.attrs or not needed <= set(result.variables):
        raise PatchimpError(
            "This result has lost attributes or variables, as happens in arithmetic or a mean. "
            "Pass it as patchimp.importance returned it, or narrowed with .sel()."
        )
    if not result.variables["importance"].size or not result.sizes.get("point", 1):
        raise PatchimpError("This result is empty. Widen the selection that narrowed it.")
    check_format(result.attrs.get("patchimp_format"), "This result")
    result = _unbroadcast(result)
    for dimension, variables in _ALONG.items():
        if dimension not in result.dims:
            along = [name for name in variables if name in result.variables]
            result = result.assign(result[along].expand_dims(dimension))
    if result.variables["importance"].chunks:  # together, so that a lazy run's models run once
        return result.assign(result[["importance", "baseline"]].reset_coords(drop=True).compute())
    return result


def _unbroadcast(result: xr.Dataset) -> xr.Dataset:
    """Undo what `where` does to the variables that have no points. Masked points stay masked."""
    dimensions = set(result.variables["importance"].dims)
    of_points = result.variables["weight"].dims if "weight" in result.variables else ("point",)
    if of_points != ("point",) or not dimensions <= {*_ALONG, "target", "point"}:
        raise PatchimpError(
            "This result is down to one point, or was averaged over points, or masked by more than "
            "its points. Choose several points with .isel(point=...), .where(...) on a column, or "
            "`by`; and models, features or targets with .sel()."
        )
    if "point" not in dimensions:
        return result
    kept = (result.variables["n_points"] > 0).isel(model=0, missing_dims="ignore").values
    if not kept.any():
        raise PatchimpError("This result is empty. Widen the selection that narrowed it.")
    spread = [name for name in _ALONG["model"] if name in result and name not in _BY_POINT]
    return result.assign({n: result.variables[n].isel(point=kept.argmax()) for n in spread})


def _with_scored_models(result: xr.Dataset) -> xr.Dataset:
    """Without the models none of whose rows has this target."""
    scored = ~np.isnan(result.variables["baseline"].values)
    if "observed" in result and "baseline_prediction" in result and not scored.all():
        # A fold of one point or one class has no score of its own, but it can be pooled.
        rows = result["baseline_prediction"].notnull() & result["observed"].notnull()
        scored = rows.any([name for name in rows.dims if name != "model"]).values
    return result.isel(model=scored) if scored.any() and not scored.all() else result
