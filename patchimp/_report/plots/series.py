"""The results, targets, families and groups that one figure shows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._report.facets import facets_of
from patchimp._report.layouts import explains_predictions
from patchimp._report.points import is_whole
from patchimp._report.selection import named_results, names, shared_metric
from patchimp._report.skill_lost import importance_draws
from patchimp._report.tables import rankings

_IN_UNITS = ("rmse", "mae", "rmse_transform")
_OF_IMPORTANCE = ["importance", "sd_draws", "se_draws", "ci_low", "ci_high"]
MOST_SERIES = 7  # as many as there are colours


class Series(NamedTuple):
    name: str  # "" for a figure's only series
    result: xr.Dataset  # of one metric and one target
    table: pd.DataFrame
    has_other_donors: bool  # its points are only some of those that the donors came from
    is_relative: bool = False  # importances are percentages of the baseline

    @property
    def is_pooled(self) -> bool:
        return self.table.attrs["combine"] == "pooled" and self.result.sizes["model"] > 1

    @property
    def baseline(self) -> float:
        """The skill with nothing swapped, or what Shapley values add up to."""
        if explains_predictions(self.result):
            return self.table["importance"].sum()
        return self.table["baseline"].iloc[0]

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
        # SAGE and the skill lost may share a metric's name, but not an axis.
        if metric is None or len(set(map(explains_predictions, results.values()))) > 1:
            raise PatchimpError("These results share no metric. Plot each on its own.")
    else:
        results = {"": results}
    series = []
    for name, result in results.items():
        for facet in facets_of(result, metric, target, by):
            others = "donor" in facet.result and (by is not None or not is_whole(facet.result))
            for key, narrowed, table in rankings(facet, combine, ci, clusters):
                words = {level: str(label) for level, label in key.items()}
                if "target" in narrowed.coords:
                    words = {"target": target_of(narrowed)} | words
                if by is not None:
                    is_bare = isinstance(by, str) and not isinstance(key["group"], str)
                    group = f"{by} {key['group']}" if is_bare else key["group"]
                    words["group"] = f"{group} (n = {table['n_points'].iloc[0]:,})"
                series.append(Series(qualified(name, *words.values()), narrowed, table, others))
    return list(map(_relative, series)) if _differ_in_units(series) else series


def target_of(result: xr.Dataset) -> str:
    if "target" in result.coords:
        return names(result, "target")[0]
    return str(json.loads(result.attrs["targets"])[0])


def differ_in_output(series: Sequence[Series]) -> bool:
    """Whether they explain the predictions of several targets, or on several scales."""
    return len({(target_of(one.result), names(one.result, "transform")[0]) for one in series}) > 1


def _differ_in_units(series: Sequence[Series]) -> bool:
    """Errors of clay in percent and of pH cannot share an axis as they are."""
    first = series[0].result
    if explains_predictions(first):
        return differ_in_output(series) and all(one.baseline > 0 for one in series)
    has_units = first.attrs["target_kind"] == "continuous" and metric_of(series) in _IN_UNITS
    several = len({target_of(one.result) for one in series}) > 1
    return has_units and several and not any(one.baseline == 0 for one in series)


def _relative(one: Series) -> Series:
    factor = 100 / one.baseline
    table = one.table.assign(**(one.table.filter(_OF_IMPORTANCE) * factor))
    result = one.result.assign(importance=one.result["importance"] * factor)
    return one._replace(result=result, table=table, is_relative=True)


def by_series(series: Sequence[Series], column: str) -> pd.DataFrame:
    """One column of each table, side by side, in the order of the first's features."""
    return pd.concat([one.table[column] for one in series], axis=1, sort=False, ignore_index=True)


def qualified(*parts: str) -> str:
    """Such as "cnn: clay"."""
    return ": ".join(filter(None, parts))


def metric_of(series: Sequence[Series]) -> str:
    return names(series[0].result, "metric")[0]
