"""Several results in one table, and intervals for their differences."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import coordinates
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.strata import Within
from patchimp._report.contents import names
from patchimp._report.facets import facets_of
from patchimp._report.kinds.kind import Facet
from patchimp._report.margins import SCOPE, check_interval, uncertainties
from patchimp._report.points import PointLabels
from patchimp._report.selection import are_of_one_kind, named_results, shared_metric
from patchimp._report.tables import clusters_of, rankings, stacked

_TableOfGroup = dict[Hashable, pd.DataFrame]  # without `by`, the one key is None


def compare(
    results: Mapping[str, xr.Dataset] | xr.Dataset,
    *,
    metric: str | None = None,
    target: str | None = None,
    by: PointLabels | None = None,
    combine: Literal["mean", "pooled"] = "mean",
    ci: float | None = None,
    clusters: Within = "auto",
) -> pd.DataFrame:
    """Set the rankings of several results side by side.

    Parameters
    ----------
    results : mapping or xarray.Dataset
        A mapping from names to results. Or pass one result, to compare its families of models.
    metric : str, optional
        By default the one that the first result was ranked by, or else another that all have.
        Results that share none are each read in their own, so only their ranks compare.
    target, by, combine, clusters
        As in `summary`.
    ci : float, optional
        The level of an interval for each later result's difference from the first, such as 0.95.
        The results must be of the same points.

    Returns
    -------
    pandas.DataFrame
        Indexed by feature, in the first result's order. Each result has its importance under its
        own name, and ``ranking_<name>``; both are missing for a feature that it lacks. Each later
        result has ``rank_agreement_<name>``: Spearman's correlation with the first, over the
        features that they share. One scored on training rows has ``n_in_sample_<name>``.
        `ci` adds ``difference_<name>``, ``ci_low_<name>`` and ``ci_high_<name>``.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((200, 3)), columns=["a", "b", "c"])
    >>> table["y"] = 3 * table["a"] + table["b"]
    >>> model = lambda rows: 3 * rows["a"] + rows["b"]
    >>> runs = {
    ...     "first": pi.permutation_importance(model, table, target="y", seed=1),
    ...     "second": pi.permutation_importance(model, table, target="y", seed=2),
    ... }
    >>> pi.compare(runs).reset_index().drop(columns=["first", "second"])
      feature  ranking_first  ranking_second  rank_agreement_second
    0       a              1               1                    1.0
    1       b              2               2                    1.0
    2       c              3               3                    1.0
    """
    check_interval(ci, clusters)
    is_one_with_families = isinstance(results, xr.Dataset) and "family" in results.coords
    named = named_results({"": results} if is_one_with_families else results)
    metric = shared_metric(named, metric)
    if ci is not None and (metric is None or not are_of_one_kind(named)):
        raise PatchimpError(
            "These results share no metric, so their difference has no meaning. Leave out `ci`, "
            "and compare their ranks."
        )
    facets_of_result = {name: facets_of(named[name], metric, target, by) for name in named}
    keys, joined_tables = [], []
    for facets in _matched(facets_of_result):
        first = next(iter(facets.values()))
        by_group_and_name: dict[Hashable, dict[str, pd.DataFrame]] = {}
        for name, facet in facets.items():
            tables = {part.key.get("group"): part.table for part in rankings(facet, combine)}
            if ci is not None and facet is not first:
                _add_margins(tables, name, facet, first, ci, clusters, combine)
            for group, table in tables.items():
                by_group_and_name.setdefault(group, {})[name] = table
        for group, by_name in by_group_and_name.items():
            keys.append(first.key if by is None else first.key | {"group": group})
            joined_tables.append(_side_by_side(by_name, list(facets), has_ci=ci is not None))
    return stacked(keys, joined_tables)


def _matched(facets_of_result: dict[str, list[Facet]]) -> list[dict[str, Facet]]:
    """Return the sets of facets to put side by side, each by the name of its column.

    Families get columns of their own, unless all the results have the same families.
    """

    def results_differ_in(level: str) -> bool:
        labels_of_results = set()
        for facets in facets_of_result.values():
            labels_of_results.add(frozenset(facet.key.get(level) for facet in facets))
        return len(labels_of_results) > 1

    if results_differ_in("target"):
        raise PatchimpError(
            "The results have different targets. Choose one that all have with `target`, or "
            "narrow each with result.sel(target=...)."
        )
    families_are_columns = len(facets_of_result) == 1 or results_differ_in("family")
    by_key: dict[tuple[Hashable, ...], dict[str, Facet]] = {}
    for name, facets in facets_of_result.items():
        for facet in facets:
            key, column = dict(facet.key), name
            if families_are_columns and "family" in key:
                family = str(key.pop("family"))
                column = f"{name}: {family}" if name else family
            by_key.setdefault(tuple(key.values()), {})[column] = facet._replace(key=key)
    return list(by_key.values())


def _add_margins(
    tables: _TableOfGroup,
    name: str,
    facet: Facet,
    first: Facet,
    ci: float,
    clusters: Within,
    combine: str,
) -> None:
    """Give each of a facet's tables the ``margin`` of its difference from the first result."""
    later_result = facet.result.assign_coords(feature=names(facet.result, "feature"))
    first_result = first.result.assign_coords(feature=names(first.result, "feature"))
    shared = first_result.indexes["feature"].intersection(later_result.indexes["feature"], False)
    if shared.empty:
        raise PatchimpError(f"{name!r} shares no feature with the first result. Leave out `ci`.")
    first = first._replace(result=first_result.sel(feature=shared))
    later_result = later_result.sel(feature=shared)
    if first.kind.has_points:
        later_result = _at_same_points(later_result, first, name)
    deletions = first.kind.deletions([first.result, later_result], first.masks, clusters, combine)
    uncertainty_of_set, clusters_used = uncertainties(first, deletions, ci)
    for key, uncertainty in zip(first.keys, uncertainty_of_set, strict=True):
        table = tables.get(key.get("group"))
        if table is not None:
            table["margin"] = pd.Series(uncertainty.margins, shared)
            table.attrs["clusters"] = clusters_used


def _at_same_points(result: xr.Dataset, first: Facet, name: str) -> xr.Dataset:
    """Put a result's points in the order of the first's, or refuse one that has other points."""
    points, wanted = result.get_index("point"), first.result.get_index("point")
    if points.is_unique and len(points) == len(wanted) and wanted.isin(points).all():
        reordered = result if points.equals(wanted) else result.sel(point=wanted)
        # Labels alone would match the rows of unrelated tables.
        marks, first_marks = coordinates(reordered), coordinates(first.result)
        if marks is None or first_marks is None:
            variable = first.kind.point_marks
            marks, first_marks = reordered[variable].values, first.result[variable].values
        if np.array_equal(marks, first_marks, equal_nan=True):
            return reordered
    raise PatchimpError(
        f"An interval for a difference needs results on the same points, and those of {name!r} "
        "are not the first's. Run both on the same store and `rows`, or leave out `ci`."
    )


def _side_by_side(present: dict[str, pd.DataFrame], order: list[str], has_ci: bool) -> pd.DataFrame:
    """Join the tables of one group. A name in ``order`` that has none gets missing values."""
    first, *later = order
    empty = next(iter(present.values())).iloc[:0]
    tables = {name: present.get(name, empty) for name in order}
    importance = pd.concat({name: tables[name]["importance"] for name in order}, axis=1, sort=False)
    agreement = importance.corr(method="spearman")[first]

    added: dict[str, Any] = {}
    for name in order:
        added[f"ranking_{name}"] = tables[name]["ranking"].astype("Int64")
    for name in later:
        added[f"rank_agreement_{name}"] = agreement[name]
    if has_ci:
        for name in later:
            difference = importance[name] - importance[first]
            margin = tables[name].get("margin", np.nan)
            added[f"difference_{name}"] = difference
            added[f"ci_low_{name}"] = difference - margin
            added[f"ci_high_{name}"] = difference + margin
    for name, table in present.items():
        if "n_in_sample" in table:
            added[f"n_in_sample_{name}"] = table["n_in_sample"].iloc[0]
    if taken := added.keys() & tables.keys():
        raise PatchimpError(f"The table needs the column {listing(taken)}. Rename that result.")

    joined = importance.join(pd.DataFrame(added, importance.index))
    joined.attrs = {"metric": {name: table.attrs["metric"] for name, table in present.items()}}
    if has_ci:
        joined.attrs |= {"clusters": "; ".join(clusters_of(present.values())), "interval": SCOPE}
    return joined
