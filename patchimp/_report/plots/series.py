"""The results, targets, families and groups that one figure shows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._report.contents import names, target_of
from patchimp._report.facets import facets_of
from patchimp._report.kinds.kind import Facet, Kind
from patchimp._report.points import PointLabels
from patchimp._report.selection import are_of_one_kind, named_results, shared_metric
from patchimp._report.tables import RankedTable, rankings

MOST_SERIES = 7  # as many as there are colours
_COLUMNS_OF_IMPORTANCE = ["importance", "sd_draws", "se_draws", "ci_low", "ci_high"]


class Series(NamedTuple):
    """One ranking in a figure."""

    name: str  # "" for a figure's only series
    result: xr.Dataset  # of one metric and one target
    table: pd.DataFrame
    kind: Kind
    is_relative: bool = False  # whether the importances are percentages of the baseline

    @property
    def model_count(self) -> int:
        """The number of models in the result, or 1 for a map, which holds their mean."""
        return self.result.sizes.get("model", 1)

    @property
    def is_pooled(self) -> bool:
        """Whether several models' predictions were averaged before they were scored."""
        return self.table.attrs["combine"] == "pooled" and self.model_count > 1

    @property
    def has_interval(self) -> bool:
        return "ci_low" in self.table

    @property
    def percentage_base(self) -> float:
        """The skill with nothing swapped, or what the importances add up to."""
        return self.kind.percentage_base(self.table)

    def importances_by_draw(self, features: pd.Index) -> np.ndarray:
        """Return each model's own importances of some features, as (model, feature, draw)."""
        feature_numbers = pd.Index(names(self.result, "feature")).get_indexer(features)
        importance = self.result.variables["importance"].transpose("model", "feature", "draw")
        return importance.values[:, feature_numbers]

    def in_percent(self) -> "Series":
        """Return the series with its importances as percentages of its baseline, or their sum."""
        factor = 100 / self.percentage_base
        table = self.table.assign(**(self.table.filter(_COLUMNS_OF_IMPORTANCE) * factor))
        result = self.result.assign(importance=self.result["importance"] * factor)
        return self._replace(result=result, table=table, is_relative=True)


class NamedFacets(NamedTuple):
    """What a figure is to show, before any of it is scored."""

    facets: list[tuple[str, Facet]]  # each with the name of its result
    by: PointLabels | None

    @classmethod
    def of(
        cls,
        results: xr.Dataset | Mapping[str, xr.Dataset],
        metric: str | None,
        target: str | None,
        by: PointLabels | None,
    ) -> "NamedFacets":
        """Split one result, or several that share a metric, by target and family."""
        if isinstance(results, xr.Dataset):
            by_name = {"": results}
        else:
            by_name = named_results(results)
            metric = shared_metric(by_name, metric)
            if metric is None or not are_of_one_kind(by_name):
                raise PatchimpError("These results share no metric. Plot each on its own.")
        facets = []
        for name, result in by_name.items():
            facets += [(name, facet) for facet in facets_of(result, metric, target, by)]
        return cls(facets, by)

    @property
    def series_count(self) -> int:
        """The number of rankings: one for each facet, or for each of its groups of points."""
        return sum(len(facet.keys) for _, facet in self.facets)

    @property
    def count_with_classes_apart(self) -> int:
        """The number of rankings if each class has its own, as in a beeswarm."""
        return sum(len(facet.keys) * facet.result.sizes.get("label", 1) for _, facet in self.facets)

    def series(self, combine: str, ci: float | None, clusters: Within) -> list[Series]:
        """Rank each facet, or each of its groups. Those in different units become percentages."""
        all_series = []
        for result_name, facet in self.facets:
            for ranked in rankings(facet, combine, ci, clusters):
                name = qualified(result_name, *self._words_for(ranked))
                all_series.append(Series(name, ranked.result, ranked.table, facet.kind))
        if differ_in_units(all_series) and not any(
            series.percentage_base <= 0 for series in all_series
        ):
            return [series.in_percent() for series in all_series]
        return all_series

    def _words_for(self, ranked: RankedTable) -> list[str]:
        """Name a ranking by its target, its family and its group, as far as it has them."""
        word_by_key_name = {key_name: str(label) for key_name, label in ranked.key.items()}
        if "target" in ranked.result.coords:
            word_by_key_name = {"target": target_of(ranked.result)} | word_by_key_name
        if "group" in word_by_key_name and "n_points" in ranked.table:
            # A bare number would not say what it is a value of.
            if isinstance(self.by, str) and not isinstance(ranked.key["group"], str):
                word_by_key_name["group"] = f"{self.by} {word_by_key_name['group']}"
            word_by_key_name["group"] += f" (n = {ranked.table['n_points'].iloc[0]:,})"
        return list(word_by_key_name.values())


def differ_in_units(all_series: Sequence[Series]) -> bool:
    """Tell whether the importances cannot share an axis, as errors of clay and of pH cannot."""
    return len({series.kind.measurement_unit(series.result) for series in all_series}) > 1


def side_by_side(all_series: Sequence[Series], column: str) -> pd.DataFrame:
    """Return one column of each table as (feature, series), in the order of the first table."""
    columns = [series.table[column] for series in all_series]
    return pd.concat(columns, axis=1, sort=False, ignore_index=True)


class TopFeatures(NamedTuple):
    """The features that a figure has room for."""

    features: list[str]
    total_count: int  # how many there are, shown or not
    noun: str  # what they are, in the plural

    @classmethod
    def of(cls, all_series: Sequence[Series], top: int | None) -> "TopFeatures":
        """Choose the ``top`` features by their best rank in any series, in the first's order."""
        ranks = side_by_side(all_series, "ranking").astype(float)  # (feature, series)
        # The features that one series ignores share a rank, and must not crowd out another's best.
        best_ranks = ranks.rank(method="max").min(axis=1)
        chosen = best_ranks.sort_values(kind="stable").index[:top]
        return cls(
            list(ranks.index[ranks.index.isin(chosen)]), len(ranks), all_series[0].kind.ranked_noun
        )

    @property
    def sentences(self) -> list[str]:
        """The caption's sentence on how many features are shown, if some were left out."""
        if len(self.features) == self.total_count:
            return []
        return [f"The top {len(self.features)} of {self.total_count:,} {self.noun}."]


def qualified(*parts: str) -> str:
    """Join the parts of a name that are not empty, as in "cnn: clay"."""
    return ": ".join(filter(None, parts))
