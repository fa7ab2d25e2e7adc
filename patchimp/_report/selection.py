"""Check a result, and narrow it to one metric and one target."""

import json
from collections.abc import Mapping

import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.contents import names
from patchimp._report.kinds import checked, kind_of


def by_target(result: xr.Dataset, metric: str | None, target: object) -> dict[str, xr.Dataset]:
    """Return the result at one metric, for the target or class asked for, or for each target."""
    kind = kind_of(result)
    result = kind.checked(result)
    of_class = None if target is None else kind.of_class(result, str(target))
    if of_class is not None:
        result, target = of_class, None
    result = result.isel(metric=names(result, "metric").index(_chosen_metric(result, metric)))
    if "target" in result.coords:
        targets = names(result, "target")
    else:
        targets = [str(name) for name in json.loads(result.attrs["targets"])]
    if target is not None and str(target) not in targets:
        raise unknown("target", target, targets)
    return {
        name: kind.of_target(result, number)
        for number, name in enumerate(targets)
        if target is None or name == str(target)
    }


def named_results(results: object) -> dict[str, xr.Dataset]:
    """Check a mapping from names to results."""
    if isinstance(results, xr.Dataset) or not isinstance(results, Mapping) or not results:
        received = "an empty one" if type(results) is dict else type(results).__name__
        raise PatchimpError(
            "Name the results in a mapping, such as {'overall': result, 'in blocks': other}; "
            f"got {received}."
        )
    return {str(name): checked(result) for name, result in results.items()}


def are_of_one_kind(results: Mapping[str, xr.Dataset]) -> bool:
    """Return whether results measure one thing. SAGE and the skill lost share metrics' names."""
    return len({kind_of(result) for result in results.values()}) == 1


def shared_metric(results: Mapping[str, xr.Dataset], metric: str | None) -> str | None:
    """Return the metric asked for; else one by which all the results compare, if there is any.

    Under different transforms, a metric on the models' own scales does not compare.
    """
    metrics_of = {name: names(result, "metric") for name, result in results.items()}
    first = next(iter(results.values()))
    if metric is not None:
        metric = _chosen_metric(first, metric)
        for name, metrics in metrics_of.items():
            if metric not in metrics:
                raise PatchimpError(
                    f"The result {name!r} has no metric {metric!r}, only {listing(metrics)}. Pass "
                    "a `metric` that all the results have, or none."
                )
        return metric
    # The RMSE of a probability is not that of a quantity.
    target_kinds = {result.attrs["target_kind"] for result in results.values()}
    if len(target_kinds) > 1 or not are_of_one_kind(results):
        return None
    candidates = [_chosen_metric(result, None) for result in results.values()]
    candidates += names(first, "metric")
    transforms: set[str] = set()
    for result in results.values():
        transforms.update(names(result, "transform") if "transform" in result else ())
    for candidate in candidates:
        usable: str | None = candidate
        if len(transforms) > 1:
            usable = kind_of(first).metric_across_transforms(candidate)
        if all(usable in metrics for metrics in metrics_of.values()):
            return usable
    return None


def _chosen_metric(result: xr.Dataset, metric: str | None) -> str:
    """Return the name of the metric that a user's `metric` means for this result.

    None means the one that the run was ranked by. "auto" means the RMSE for a quantity, and else
    the first metric.
    """
    metrics = names(result, "metric")
    if metric is None:
        return result.attrs["ranked_by"] if result.attrs["ranked_by"] in metrics else metrics[0]
    if metric == "auto":
        has_rmse = result.attrs["target_kind"] == "continuous" and "rmse" in metrics
        return "rmse" if has_rmse else metrics[0]
    if not isinstance(metric, str) or metric not in metrics:
        raise unknown("metric", metric, metrics)
    return metric
