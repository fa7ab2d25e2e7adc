"""The results, targets, families and groups that one figure shows, and the words for them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._report.layouts import in_model_space
from patchimp._report.parts import is_whole, marker, rows_in_sample, split
from patchimp._report.selection import named_results, names, shared_metric
from patchimp._report.skill_lost import importance_draws
from patchimp._report.tables import rankings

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
_IN_UNITS = ("rmse", "mae", "rmse_transform")
_OF_IMPORTANCE = ["importance", "sd_draws", "se_draws", "ci_low", "ci_high"]
MOST_SERIES = 7  # as many as there are colours


class Series(NamedTuple):
    name: str  # "" for a figure's only series
    result: xr.Dataset  # of one metric and one target
    table: pd.DataFrame
    is_part: bool  # its points are only some of those that the donors came from
    is_relative: bool = False  # importances are percentages of the baseline

    @property
    def is_pooled(self) -> bool:
        return self.table.attrs["combine"] == "pooled" and self.result.sizes["model"] > 1

    @property
    def baseline(self) -> float:
        """The skill with nothing swapped, or what Shapley values add up to."""
        table = self.table
        return (
            table["importance"].sum() if in_model_space(self.result) else table["baseline"].iloc[0]
        )

    def draws(self, features: pd.Index) -> np.ndarray:
        """Each model's importances, (model, feature, draw)."""
        columns = pd.Index(names(self.result, "feature")).get_indexer(features)
        return importance_draws(self.result)[:, columns]


def all_series(
    results: Any, metric: Any, target: Any, by: Any, combine: str, ci: Any, clusters: Any
) -> list[Series]:
    """One series for each result, and for each of its targets, families and groups of points."""
    if isinstance(results, Mapping) and not isinstance(results, xr.Dataset):
        results = named_results(results)
        metric = shared_metric(results, metric)
        if metric is None:
            raise PatchimpError("These results share no metric. Plot each on its own.")
    else:
        results = {"": results}
    series = []
    for name, result in results.items():
        for part in split(result, metric, target, by):
            is_part = by is not None or not is_whole(part.result)
            for key, narrowed, table in rankings([part], combine, ci, clusters):
                words = {level: str(label) for level, label in key.items()}
                if "target" in narrowed.coords:
                    words = {"target": target_of(narrowed)} | words
                if by is not None:
                    is_bare = isinstance(by, str) and not isinstance(key["group"], str)
                    count = table["n_points"].iloc[0]
                    words["group"] = (
                        f"{by} " if is_bare else ""
                    ) + f"{key['group']} (n = {count:,})"
                series.append(Series(joined(name, *words.values()), narrowed, table, is_part))
    return list(map(_relative, series)) if _differ_in_units(series) else series


def target_of(result: xr.Dataset) -> str:
    if "target" in result.coords:
        return names(result, "target")[0]
    return str(json.loads(result.attrs["targets"])[0])


def _differ_in_units(series: Sequence[Series]) -> bool:
    """Errors of clay in percent and of pH cannot share an axis as they are."""
    first = series[0].result
    has_units = first.attrs["target_kind"] == "continuous" and metric_of(series) in _IN_UNITS
    several = len({target_of(one.result) for one in series}) > 1
    if in_model_space(first):
        several |= len({names(one.result, "transform")[0] for one in series}) > 1
        return several and all(one.baseline > 0 for one in series)
    return has_units and several and not any(one.baseline == 0 for one in series)


def _relative(one: Series) -> Series:
    factor = 100 / one.baseline
    table = one.table.assign(**(one.table.filter(_OF_IMPORTANCE) * factor))
    result = one.result.assign(importance=one.result["importance"] * factor)
    return one._replace(result=result, table=table, is_relative=True)


def by_series(series: Sequence[Series], column: str) -> pd.DataFrame:
    """One column of each table, side by side, in the order of the first's features."""
    return pd.concat([one.table[column] for one in series], axis=1, sort=False, ignore_index=True)


def joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def in_cells(cells: int) -> str:
    return f"{cells:,} cell{'' if cells == 1 else 's'}"


def metric_of(series: Sequence[Series]) -> str:
    return names(series[0].result, "metric")[0]


def axis_label(series: Sequence[Series]) -> str:
    """Such as "Drop in concordance (ccc)"."""
    metric = metric_of(series)
    if in_model_space(series[0].result):
        return _attribution_label(series)
    change = "Drop" if series[0].result["greater_is_better"] else "Rise"
    if series[0].is_relative:
        return f"{change} in {metric} (% of each target's baseline)"
    return f"{change} in " + (f"{_IN_WORDS[metric]} ({metric})" if metric in _IN_WORDS else metric)


def _attribution_label(series: Sequence[Series]) -> str:
    metric = metric_of(series)
    if metric == "effect":
        outputs = {output_of(one.result) for one in series}
        label = "SD of the effect" + (f" on {outputs.pop()}" if len(outputs) == 1 else "")
    elif metric != "attribution":
        label = f"{'Squared error' if metric == 'mse' else 'Brier score'} explained (SAGE)"
    elif len(outputs := {output_of(one.result) for one in series}) == 1:
        label = f"Mean absolute attribution to {outputs.pop()}"
    else:
        label = "Mean absolute attribution"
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
    return f"{method_of(result).capitalize()}. {joined(family, sample_of(result))}."


def description(series: Sequence[Series]) -> str:
    """The method, the sample and the baseline of each series, saying once what they share."""
    method = _stated(series, lambda one: method_of(one.result))
    with_family = (one.result for one in series if "family" in one.result.coords)
    each = " for each family" * (len({names(own, "family")[0] for own in with_family}) > 1)
    donors = " Donors come from all points of the run." * any(map(_has_other_donors, series))
    text = f"{method[0].upper()}{method[1:]}. {sample_of(*(one.result for one in series))}{each}."
    if in_model_space(series[0].result):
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


def _has_other_donors(one: Series) -> bool:
    return one.is_part and "donor" in one.result


def method_of(result: xr.Dataset) -> str:
    """Such as "permutation, 5 draws"."""
    method = str(result.attrs["method"]).partition(", ranked by")[0]
    draws = result.sizes["draw"]  # of which it may hold only some
    return re.sub(r"\d+ draws?$", f"{draws} draw{'s' * (draws > 1)}", method)


def sample_of(*results: xr.Dataset) -> str:
    """Such as "3 models, 72 points"."""
    models = [result.sizes["model"] for result in results]
    points = [
        int(own[marker(own)].count() if "observed" in own else own["n_points"].max())
        for own in results
    ]
    of_models = f"{_span(models, '{:,}'.format)} models, " if max(models) > 1 else ""
    in_sample = " (in-sample)" if any(map(rows_in_sample, results)) else ""
    return f"{of_models}{_span(points, '{:,}'.format)} points{in_sample}"


def in_sample_alert(results: Sequence[xr.Dataset]) -> str:
    """Of skill only: what pushes a prediction is the same wherever the model was fitted."""
    scored = any(rows_in_sample(own) and marker(own) == "observed" for own in results)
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
