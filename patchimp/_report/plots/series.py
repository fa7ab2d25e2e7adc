"""The results and targets that one figure shows, and the words that describe them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._report.parts import split
from patchimp._report.selection import named_results, names, shared_metric
from patchimp._report.skill_lost import rows_in_sample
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
        if metric is None:
            raise PatchimpError("These results share no metric. Plot each on its own.")
    else:
        results = {"": results}
    series = []
    for name, result in results.items():
        for key, narrowed, table in rankings(split(result, metric, target), "mean", ci, clusters):
            of_target = (
                {"target": names(narrowed, "target")[0]} if "target" in narrowed.coords else {}
            )
            series.append(
                Series(joined(name, *map(str, (of_target | key).values())), narrowed, table)
            )
    return series


def joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def with_cells(name: str, cells: int) -> str:
    return f"{name} ({cells:,} cell{'' if cells == 1 else 's'})"


def axis_label(result: xr.Dataset, per_cell: bool = False) -> str:
    """Such as "Drop in concordance (ccc)"."""
    [metric] = names(result, "metric")
    change = "Drop" if result["greater_is_better"] else "Rise"
    if per_cell:
        return f"{change} in {metric} per cell"
    return f"{change} in " + (f"{_IN_WORDS[metric]} ({metric})" if metric in _IN_WORDS else metric)


def description(series: Sequence[Series]) -> str:
    """The method, the sample and the baseline of each series, saying once what they share."""
    [metric] = names(series[0].result, "metric")

    def stated(fact: Callable[[xr.Dataset], str]) -> str:
        facts = [fact(one.result) for one in series]
        if len(set(facts)) == 1:
            return facts[0]
        return "; ".join(f"{own} [{one.name}]" for one, own in zip(series, facts, strict=True))

    method = stated(method_of)
    return (
        f"{method[0].upper()}{method[1:]}. {stated(sample_of)}. "
        f"Baseline {metric} {stated(_baseline)}."
    )


def method_of(result: xr.Dataset) -> str:
    """Such as "permutation, 5 draws"."""
    return str(result.attrs["method"]).partition(", ranked by")[0]


def sample_of(result: xr.Dataset) -> str:
    """Such as "3 models, 72 points"."""
    models = f"{result.sizes['model']} models, " if result.sizes["model"] > 1 else ""
    points = result["observed"].count() if "observed" in result else result["n_points"].max()
    in_sample = " (in-sample)" if rows_in_sample(result) else ""
    return f"{models}{int(points):,} points{in_sample}"


def in_sample_alert(results: Sequence[xr.Dataset]) -> str:
    return "In-sample: scored on training rows" if any(map(rows_in_sample, results)) else ""


def _baseline(result: xr.Dataset) -> str:
    values = result["baseline"].values
    mean, low, high = (_rounded(value) for value in (values.mean(), values.min(), values.max()))
    return f"{mean} ({low} to {high})" if low != high else mean


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 100 <= np.abs(value) < 1e9 else f"{value:#.3g}"
