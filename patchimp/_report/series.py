"""The results and targets that one figure shows, and the words that describe them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._report.selection import by_target, named_results, names, shared_metric
from patchimp._report.tables import ranked, rows_in_sample

_IN_WORDS = {
    "ccc": "concordance",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "variance explained",
    "rmse_transform": "error on the model's scale",
    "ccc_transform": "concordance on the model's scale",
    "auc": "area under the ROC curve",
    "log_loss": "cross-entropy",
    "brier": "squared error of the probabilities",
}


class Series(NamedTuple):
    name: str  # "" for a figure's only series
    result: xr.Dataset  # of one metric and one target
    table: pd.DataFrame


def all_series(results: Any, metric: Any, target: Any, ci: Any, clusters: Any) -> list[Series]:
    """One series for each result and each of its targets."""
    if isinstance(results, Mapping) and not isinstance(results, xr.Dataset):
        results = named_results(results)
        metric = shared_metric(results, metric)
    else:
        results = {"": results}
    series = []
    for name, result in results.items():
        for target_name, narrowed in by_target(result, metric, target).items():
            label = joined(name, target_name if "target" in narrowed.coords else "")
            series.append(Series(label, narrowed, ranked(narrowed, ci, clusters)))
    return series


def joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def axis_label(result: xr.Dataset, unit: str = "") -> str:
    """Such as "Drop in concordance (ccc)"."""
    [metric] = names(result, "metric")
    change = "Drop" if result["greater_is_better"] else "Rise"
    if unit:
        return f"{change} in {metric} {unit}"
    return f"{change} in " + (f"{_IN_WORDS[metric]} ({metric})" if metric in _IN_WORDS else metric)


def method_of(result: xr.Dataset) -> str:
    """Such as "Permutation, 5 draws; 3 models, 72 points"."""
    method = str(result.attrs["method"]).partition(", ranked by")[0]
    models = f"{result.sizes['model']} models, " if result.sizes["model"] > 1 else ""
    points = result["observed"].count() if "observed" in result else result["n_points"].max()
    return f"{method[0].upper()}{method[1:]}; {models}{int(points):,} points"


def descriptions(series: Sequence[Series]) -> list[str]:
    """The method and the baseline of each series, saying once what they share."""
    methods = [method_of(one.result) for one in series]
    [metric] = names(series[0].result, "metric")
    if len(set(methods)) > 1:
        return [
            joined(one.name, f"{method}. Baseline {metric} {_baseline(one.result)}.")
            for one, method in zip(series, methods, strict=True)
        ]
    baselines = "; ".join(f"{one.name} {_baseline(one.result)}".strip() for one in series)
    return [f"{methods[0]}. Baseline {metric}{':' * (len(series) > 1)} {baselines}."]


def in_sample_alert(results: Sequence[xr.Dataset]) -> str:
    return "In-sample: scored on training rows" if any(map(rows_in_sample, results)) else ""


def _baseline(result: xr.Dataset) -> str:
    values = result["baseline"].values
    mean, low, high = (_rounded(value) for value in (values.mean(), values.min(), values.max()))
    spread = f" ({low} to {high})" if len(values) > 1 else ""
    in_sample = f", with {rows:,} training rows" if (rows := rows_in_sample(result)) else ""
    return mean + spread + in_sample


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 100 <= np.abs(value) < 1e9 else f"{value:#.3g}"
