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
        *("knot_output", "knot_units"),
    ),
    "feature": ("importance", "prediction"),
    "draw": ("importance", "prediction", "donor"),
}


def by_target(result: Any, metric: str | None, target: Any) -> dict[str, xr.Dataset]:
    """The result for the target asked for, or for each of its targets, at one metric."""
    result = _checked(result)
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
    return {str(name): _checked(result) for name, result in results.items()}


def shared_metric(results: Mapping[str, xr.Dataset], metric: str | None) -> str:
    """The metric asked for, else the one that ranks the first result. All must have it."""
    first = next(iter(by_target(next(iter(results.values())), metric, None).values()))
    [metric] = names(first, "metric")
    for name, result in results.items():
        if metric not in names(result, "metric"):
            raise PatchimpError(
                f"The result {name!r} has no metric {metric!r}, only "
                f"{listing(names(result, 'metric'))}. Pass a `metric` that all the results have."
            )
    return metric


def names(result: xr.Dataset, coordinate: str) -> list[str]:
    """A coordinate's labels as plain text, however they were stored."""
    return [str(name) for name in result.variables[coordinate].values.ravel()]


def _checked(result: Any) -> xr.Dataset:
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
    if not result.variables["importance"].size:
        raise PatchimpError("This result is empty. Widen the selection that narrowed it.")
    check_format(result.attrs.get("patchimp_format"), "This result")
    for dimension, variables in _ALONG.items():
        if dimension not in result.dims:
            along = [name for name in variables if name in result.variables]
            result = result.assign(result[along].expand_dims(dimension))
    if result.variables["importance"].chunks:  # together, so that a lazy run's models run once
        return result.assign(result[["importance", "baseline"]].reset_coords(drop=True).compute())
    return result


def _with_scored_models(result: xr.Dataset) -> xr.Dataset:
    """Without the models none of whose rows has this target."""
    scored = ~np.isnan(result.variables["baseline"].values)
    return result.isel(model=scored) if scored.any() and not scored.all() else result
