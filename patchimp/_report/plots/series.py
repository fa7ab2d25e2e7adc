"""The results, targets, families and groups that one figure shows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import names, target_of
from patchimp._report.facets import facets_of
from patchimp._report.kinds.kind import Kind
from patchimp._report.selection import are_of_one_kind, named_results, shared_metric
from patchimp._report.tables import rankings

_OF_IMPORTANCE = ["importance", "sd_draws", "se_draws", "ci_low", "ci_high"]
MOST_SERIES = 7  # as many as there are colours


class Series(NamedTuple):
    name: str  # "" for a figure's only series
    result: xr.Dataset  # of one metric and one target
    table: pd.DataFrame
    kind: Kind
    is_relative: bool = False  # importances are percentages of the baseline

    @property
    def is_pooled(self) -> bool:
        return self.table.attrs["combine"] == "pooled" and self.result.sizes["model"] > 1

    @property
    def baseline(self) -> float:
        """The skill with nothing swapped, or what Shapley values add up to."""
        return self.kind.whole(self.table)

    def draws(self, features: pd.Index) -> np.ndarray:
        """Each model's importances, (model, feature, draw)."""
        columns = pd.Index(names(self.result, "feature")).get_indexer(features)
        importance = self.result.variables["importance"].transpose("model", "feature", "draw")
        return importance.values[:, columns]


def all_series(
    results: Any, metric: Any, target: Any, by: Any, combine: str, ci: Any, clusters: Any
) -> list[Series]:
    """One series for each result, and for each of its targets, families and groups of points."""
    if isinstance(results, Mapping) and not isinstance(results, xr.Dataset):
        results = named_results(results)
        metric = shared_metric(results, metric)
        if metric is None or not are_of_one_kind(results):
            raise PatchimpError("These results share no metric. Plot each on its own.")
    else:
        results = {"": results}
    series = []
    for name, result in results.items():
        for facet in facets_of(result, metric, target, by):
            for key, narrowed, table in rankings(facet, combine, ci, clusters):
                words = {level: str(label) for level, label in key.items()}
                if "target" in narrowed.coords:
                    words = {"target": target_of(narrowed)} | words
                if by is not None:
                    is_bare = isinstance(by, str) and not isinstance(key["group"], str)
                    group = f"{by} {key['group']}" if is_bare else key["group"]
                    words["group"] = f"{group} (n = {table['n_points'].iloc[0]:,})"
                series.append(Series(qualified(name, *words.values()), narrowed, table, facet.kind))
    if differ_in_units(series) and not any(one.baseline <= 0 for one in series):
        return list(map(_relative, series))
    return series


def differ_in_units(series: Sequence[Series]) -> bool:
    """Errors of clay in percent and of pH cannot share an axis as they are."""
    return len({one.kind.unit(one.result) for one in series}) > 1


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
