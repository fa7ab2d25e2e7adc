"""The words of a figure: what its axes measure, and the method and sample behind it."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._report.layouts import explains_predictions
from patchimp._report.plots.series import MOST_SERIES, Series, metric_of, qualified, target_of
from patchimp._report.points import counted_points, rows_in_sample, uses_target
from patchimp._report.selection import names

_IN_WORDS = {
    "ccc": "concordance",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "variance explained",
    "rmse_transform": "RMSE on the model's scale",
    "ccc_transform": "concordance on the model's scale",
    "auc": "area under the ROC curve",
    "log_loss": "cross-entropy",
    "brier": "squared error of the probabilities",
    "tss": "true skill statistic",
    "boyce": "Boyce index",
}


def in_cells(cells: int) -> str:
    return f"{cells:,} cell{'' if cells == 1 else 's'}"


def axis_label(series: Sequence[Series]) -> str:
    """Such as "Drop in concordance (ccc)"."""
    metric = metric_of(series)
    if explains_predictions(series[0].result):
        return _attribution_label(series)
    change = "Drop" if series[0].result["greater_is_better"] else "Rise"
    if series[0].is_relative:
        return f"{change} in {metric} (% of each target's baseline)"
    return f"{change} in " + (f"{_IN_WORDS[metric]} ({metric})" if metric in _IN_WORDS else metric)


def _attribution_label(series: Sequence[Series]) -> str:
    metric, outputs = metric_of(series), {output_of(one.result) for one in series}
    output = outputs.pop() if len(outputs) == 1 else ""
    if metric == "effect":
        label = "SD of the effect" + f" on {output}" * bool(output)
    elif metric == "attribution":
        label = "Mean absolute attribution" + f" to {output}" * bool(output)
    else:
        label = f"{'Squared error' if metric == 'mse' else 'Brier score'} explained (SAGE)"
    return label + ", % of each total" * series[0].is_relative


def output_of(result: xr.Dataset, in_units: bool = False) -> str:
    """What the attributions of a result or a map are shares of, such as "predicted log(clay)"."""
    if "targets" not in result.attrs:
        return "the prediction"
    target, transform = target_of(result), result.attrs.get("model_space")
    transform = transform or names(result, "transform")[0]
    if in_units and transform != "scores":
        transform = "none"
    if result.attrs["target_kind"] == "continuous":
        if transform == "none":
            return "the prediction" if target == "prediction" else f"predicted {target}"
        on_scale = f"{target} (transformed)" if transform == "custom" else f"{transform}({target})"
        return f"predicted {on_scale}"
    measure = {"logits": "logit", "scores": "score"}.get(transform, "probability")
    if "label" not in result.coords:
        at = json.loads(result.attrs["targets"]).index(target)
        return f"the {measure} of {target} = {json.loads(result.attrs['classes'])[at][-1]}"
    first, *others = names(result, "label")
    if others:
        return f"the {measure}, summed over {1 + len(others)} classes"
    return f"the {measure} of {f'{target} = ' * first[:1].isdigit()}{first}"


def one_output(result: xr.Dataset) -> str:
    """For a figure that has no room for several classes."""
    if result.sizes.get("label", 1) > 1:
        raise PatchimpError(
            "Each class has attributions of its own. Pass `target` as one of "
            f"{listing(names(result, 'label'))}."
        )
    return output_of(result)


def source_of(result: xr.Dataset) -> str:
    """Such as "Shapley, 8 draws. cnn: 3 models, 72 points."."""
    family = names(result, "family")[0] if "family" in result.coords else ""
    return f"{method_of(result).capitalize()}. {qualified(family, sample_of(result))}."


def description(series: Sequence[Series]) -> str:
    """The method, the sample and the baseline of each series, saying once what they share."""
    method = _stated(series, lambda one: method_of(one.result))
    with_family = (one.result for one in series if "family" in one.result.coords)
    each = " for each family" * (len({names(own, "family")[0] for own in with_family}) > 1)
    has_other_donors = any(one.has_other_donors for one in series)
    donors = " Donors come from all points of the run." * has_other_donors
    text = f"{method[0].upper()}{method[1:]}. {sample_of(*(one.result for one in series))}{each}."
    if explains_predictions(series[0].result):
        return text + donors
    few = len(series) <= MOST_SERIES
    baselines = _stated(series, _baseline) if few else _span([one.baseline for one in series])
    return f"{text}{donors} Baseline {metric_of(series)} {baselines}."


def interval_words(series: Sequence[Series], ci: float) -> str:
    """What the intervals cover, and the clusters that they took to be independent."""
    kinds = dict.fromkeys(filter(None, (one.table.attrs["clusters"] for one in series)))
    return f"{100 * ci:g}% interval for the sampling of the test points, from {'; or '.join(kinds)}"


def _stated(series: Sequence[Series], fact: Callable[[Series], str]) -> str:
    facts = list(map(fact, series))
    if len(distinct := list(dict.fromkeys(facts))) == 1:
        return facts[0]
    if len(series) > MOST_SERIES:
        return "; ".join(distinct[:3]) + "; and others" * (len(distinct) > 3)
    if max(len(one.name) for one in series) > 16:
        return "; ".join(facts) + " (in the legend's order)"
    return "; ".join(f"{own} [{one.name}]" for one, own in zip(series, facts, strict=True))


def method_of(result: xr.Dataset) -> str:
    """Such as "permutation, 5 draws"."""
    method = str(result.attrs["method"]).partition(", ranked by")[0]
    draws = result.sizes["draw"]  # of which it may hold only some
    return re.sub(r"\d+ draws?$", f"{draws} draw{'s' * (draws > 1)}", method)


def sample_of(*results: xr.Dataset) -> str:
    """Such as "3 models, 72 points"."""
    models = [result.sizes["model"] for result in results]
    points = [
        int(counted_points(own).sum() if "observed" in own else own["n_points"].max())
        for own in results
    ]
    of_models = f"{_span(models, '{:,}'.format)} models, " if max(models) > 1 else ""
    in_sample = " (in-sample)" if any(map(rows_in_sample, results)) else ""
    return f"{of_models}{_span(points, '{:,}'.format)} points{in_sample}"


def in_sample_alert(results: Sequence[xr.Dataset]) -> str:
    """Of skill only: what pushes a prediction is the same wherever the model was fitted."""
    scored = any(rows_in_sample(own) and uses_target(own) for own in results)
    return "In-sample: scored on training rows" if scored else ""


def _baseline(one: Series) -> str:
    if np.isnan(one.baseline):
        return "undefined"
    mean, of_models = _rounded(one.baseline), _span(one.result["baseline"].values)
    if one.is_pooled:
        return f"{mean} pooled"
    return mean if of_models == mean else f"{mean} ({of_models})"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 100 <= np.abs(value) < 1e9 else f"{value:#.3g}"


def _span(values: Any, written: Callable[[Any], str] = _rounded) -> str:
    known = pd.Series(values).dropna()
    return " to ".join(dict.fromkeys(map(written, (known.min(), known.max()))))
