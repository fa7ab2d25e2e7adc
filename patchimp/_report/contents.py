"""Read what any result holds: its labels, its settings, and its large variables."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.budgets import PROCESS_BYTES


def names(result: xr.Dataset, coordinate: str) -> list[str]:
    """Return a coordinate's labels as plain text, however they were stored."""
    return [str(name) for name in result.variables[coordinate].values.ravel()]


def settings_of(result: xr.Dataset) -> dict[str, Any]:
    """Return the method's arguments, as the run saved them."""
    return json.loads(result.attrs.get("settings", "{}"))


def method_words(result: xr.Dataset) -> str:
    """Return the method in one line, such as "permutation, 5 draws"."""
    # Releases 0.1 and 0.2 ended it with the run's metric, which need not be the report's.
    early_ending = f", ranked by {result.attrs['ranked_by']}"
    return str(result.attrs["method"]).removesuffix(early_ending)


def target_of(result: xr.Dataset) -> str:
    """Return the name of the target, for a result that has been narrowed to one."""
    if "target" in result.coords:
        return names(result, "target")[0]
    return str(json.loads(result.attrs["targets"])[0])


def ensemble_weights(result: xr.Dataset) -> np.ndarray:
    """Return the weight that each model has in a mean of the models' predictions."""
    return np.broadcast_to(result.coords.get("ensemble_weight", 1.0), result.sizes["model"])


def by_feature(result: xr.Dataset, variable: str = "prediction") -> Iterator[np.ndarray]:
    """Yield a variable's (model[, draw], point[, class]) values for each feature in turn.

    Only a few features are read at a time, as the whole variable may not fit in memory.
    """
    stored = result.variables[variable]
    n_features = stored.sizes["feature"]
    features_at_once = max(
        1, PROCESS_BYTES * n_features // max(stored.size * stored.dtype.itemsize, 1)
    )
    for start in range(0, n_features, features_at_once):
        slab = stored.isel(feature=slice(start, start + features_at_once)).compute()
        slab = slab.transpose("feature", "model", "draw", "point", ..., missing_dims="ignore")
        yield from slab.values


def output_of(result: xr.Dataset, in_units: bool = False) -> str:
    """Name the output that a result or a map explains, such as "predicted log(clay)".

    ``in_units`` names it after the model's transform has been undone. The transform
    "scores" marks suitability on any scale, which has no inverse.
    """
    if "targets" not in result.attrs:
        return "the prediction"
    target = target_of(result)
    transform = result.attrs.get("model_space") or names(result, "transform")[0]
    if in_units and transform != "scores":
        transform = "none"
    if result.attrs["target_kind"] != "continuous":
        return _output_of_classifier(result, target, transform)
    if transform == "none":
        return "the prediction" if target == "prediction" else f"predicted {target}"
    if transform == "logits":  # of a probability whose classes were not named
        return "the logit of the prediction" if target == "prediction" else f"logit({target})"
    if transform == "custom":
        return f"predicted {target} (transformed)"
    return f"predicted {transform}({target})"


def _output_of_classifier(result: xr.Dataset, target: str, transform: str) -> str:
    """Name a classifier's output, such as "the probability of peat"."""
    measure = {"logits": "logit", "scores": "score"}.get(transform, "probability")
    if "label" not in result.coords:
        target_number = json.loads(result.attrs["targets"]).index(target)
        positive_class = json.loads(result.attrs["classes"])[target_number][-1]
        if str(positive_class) == "True":
            return f"the {measure} of {target}"
        return f"the {measure} of {target} = {positive_class}"
    classes = names(result, "label")
    if len(classes) > 1:
        return f"the {measure}, summed over {len(classes)} classes"
    if classes[0][:1].isdigit():  # a bare code would not say what it is a class of
        return f"the {measure} of {target} = {classes[0]}"
    return f"the {measure} of {classes[0]}"
