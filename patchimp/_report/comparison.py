"""Several results in one table, and intervals for their differences."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import coordinates
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.strata import Within
from patchimp._report.contents import names
from patchimp._report.facets import facets_of
from patchimp._report.kinds.kind import Column, Facet, Kind
from patchimp._report.margins import SCOPE, baseline_margin, check_interval, uncertainties
from patchimp._report.points import PointLabels
from patchimp._report.selection import are_of_one_kind, named_results, shared_metric
from patchimp._report.tables import rankings, stacked


class _Margins(NamedTuple):
    """Half the intervals of one result's differences from the first, at one set of points."""

    of_features: pd.Series  # for those that both results have
    of_baseline: float
    clusters: str  # those that were used, in words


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
        A mapping from names to results or maps. One result compares its families of models.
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
        `ci` adds ``difference_<name>``, ``ci_low_<name>`` and ``ci_high_<name>``. For a metric
        of skill it also adds the difference in skill with nothing swapped, which is the same in
        every row: ``baseline_difference_<name>``, ``baseline_ci_low_<name>`` and
        ``baseline_ci_high_<name>``.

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
    for facet_of_column in _matched_facets(facets_of_result):
        tables_of_group = _tables_by_group(facet_of_column, combine)
        margins_of_group = (
            {} if ci is None else _margins_by_group(facet_of_column, ci, clusters, combine)
        )
        first = next(iter(facet_of_column.values()))
        for group, table_of_column in tables_of_group.items():
            margins = None if ci is None else margins_of_group.get(group, {})
            keys.append(first.key if by is None else first.key | {"group": group})
            joined_tables.append(_side_by_side(table_of_column, facet_of_column, margins))
    return stacked(keys, joined_tables)


def _matched_facets(facets_of_result: dict[str, list[Facet]]) -> list[dict[str, Facet]]:
    """Return the sets of facets to put side by side, each by the name of its column.

    Families get columns of their own, unless all the results have the same families.
    """

    def results_differ_in(key_name: str) -> bool:
        """Tell whether the results have different targets, or different families."""
        distinct_label_sets = set()
        for facets in facets_of_result.values():
            distinct_label_sets.add(frozenset(facet.key.get(key_name) for facet in facets))
        return len(distinct_label_sets) > 1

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


def _tables_by_group(
    facets: dict[str, Facet], combine: str
) -> dict[Hashable, dict[str, pd.DataFrame]]:
    """Return the ranked tables by group and then by their facet's name.

    Without `by`, the one group is None.
    """
    tables: dict[Hashable, dict[str, pd.DataFrame]] = {}
    for name, facet in facets.items():
        for ranked in rankings(facet, combine):
            tables.setdefault(ranked.key.get("group"), {})[name] = ranked.table
    return tables


def _margins_by_group(
    facets: dict[str, Facet], ci: float, clusters: Within, combine: str
) -> dict[Hashable, dict[str, _Margins]]:
    """Return the margins of each later facet's differences, by group and then by name.

    ``facets`` are by the name of their result, and each is compared with the first. A group is one
    label of `by`, or None without it.
    """
    first_name, *later_names = facets
    first = facets[first_name]
    margins: dict[Hashable, dict[str, _Margins]] = {}
    for name in later_names:
        first_result, later_result = _with_shared_features(first.result, facets[name].result, name)
        if first.kind.has_points:
            later_result = _at_same_points(later_result, first_result, first.kind, name)
        both_results = [first_result, later_result]
        deletions = first.kind.deletions(both_results, first.point_masks, clusters, combine)
        uncertainty_of_set, clusters_used = uncertainties(first, deletions, ci)
        for key, design, uncertainty in zip(
            first.keys, deletions.designs, uncertainty_of_set, strict=True
        ):
            of_features = pd.Series(uncertainty.margins, first_result.indexes["feature"])
            of_group = margins.setdefault(key.get("group"), {})
            of_group[name] = _Margins(of_features, baseline_margin(design, ci), clusters_used)
    return margins


def _with_shared_features(
    first: xr.Dataset, later: xr.Dataset, name: str
) -> tuple[xr.Dataset, xr.Dataset]:
    """Narrow two results to the features that both have. ``name`` is the later one's."""
    first = first.assign_coords(feature=names(first, "feature"))
    later = later.assign_coords(feature=names(later, "feature"))
    shared = first.indexes["feature"].intersection(later.indexes["feature"], sort=False)
    if shared.empty:
        raise PatchimpError(f"{name!r} shares no feature with the first result. Leave out `ci`.")
    return first.sel(feature=shared), later.sel(feature=shared)


def _at_same_points(later: xr.Dataset, first: xr.Dataset, kind: Kind, name: str) -> xr.Dataset:
    """Put a result's points in the order of the first's, or refuse one that has other points.

    ``name`` is the later result's. Points are the same if their labels agree, and also their
    coordinates or, without those, a variable such as the observed target.
    """
    later_labels, first_labels = later.get_index("point"), first.get_index("point")
    if (
        later_labels.is_unique
        and len(later_labels) == len(first_labels)
        and first_labels.isin(later_labels).all()
    ):
        reordered = later if later_labels.equals(first_labels) else later.sel(point=first_labels)
        # Labels alone would match the rows of unrelated tables.
        identifiers, first_identifiers = coordinates(reordered), coordinates(first)
        if identifiers is None or first_identifiers is None:
            identifiers, first_identifiers = (
                reordered[kind.identifying_variable].values,
                first[kind.identifying_variable].values,
            )
        if np.array_equal(identifiers, first_identifiers, equal_nan=True):
            return reordered
    raise PatchimpError(
        f"An interval for a difference needs results on the same points, and those of {name!r} "
        "are not the first's. Run both on the same store and `rows`, or leave out `ci`."
    )


def _side_by_side(
    existing_tables: dict[str, pd.DataFrame],
    facets: dict[str, Facet],
    margins: dict[str, _Margins] | None,
) -> pd.DataFrame:
    """Join several results' ranked tables into one, with their ranks and differences.

    All arguments are by the name of a result. A result in ``facets`` that has no table gets missing
    values. ``margins`` are those of the differences from the first, or None without `ci`.
    """
    result_names = list(facets)
    first_name, *later_names = result_names
    empty_table = next(iter(existing_tables.values())).iloc[:0]
    tables = {name: existing_tables.get(name, empty_table) for name in result_names}
    importance = pd.concat(
        {name: tables[name]["importance"] for name in result_names}, axis=1, sort=False
    )
    agreement = importance.corr(method="spearman")[first_name]

    added_columns: dict[str, Column | pd.Series] = {}
    for name in result_names:
        added_columns[f"ranking_{name}"] = tables[name]["ranking"].astype("Int64")
    for name in later_names:
        added_columns[f"rank_agreement_{name}"] = agreement[name]
    if margins is not None:
        for name in later_names:
            differences = _differences(tables[name], tables[first_name], margins.get(name))
            added_columns |= {f"{column}_{name}": values for column, values in differences.items()}
    for name, table in existing_tables.items():
        for column in facets[name].kind.compared_columns:
            added_columns[f"{column}_{name}"] = table[column]
        if "n_in_sample" in table:
            added_columns[f"n_in_sample_{name}"] = table["n_in_sample"].iloc[0]
    clashing_names = added_columns.keys() & tables.keys()
    if clashing_names:
        raise PatchimpError(
            f"The table needs the column {listing(clashing_names)}. Rename that result."
        )

    joined = importance.join(pd.DataFrame(added_columns, importance.index))
    joined.attrs = {
        "metric": {name: table.attrs["metric"] for name, table in existing_tables.items()}
    }
    if margins is not None:
        described = dict.fromkeys(of_result.clusters for of_result in margins.values())
        joined.attrs |= {"clusters": "; ".join(filter(None, described)), "interval": SCOPE}
    return joined


def _differences(
    later: pd.DataFrame, first: pd.DataFrame, margins: _Margins | None
) -> dict[str, float | pd.Series]:
    """Return the columns of one table less the first, with the ends of their intervals."""
    difference = later["importance"] - first["importance"]
    margin = np.nan if margins is None else margins.of_features
    columns: dict[str, float | pd.Series] = {
        "difference": difference,
        "ci_low": difference - margin,
        "ci_high": difference + margin,
    }
    if "baseline" not in first:
        return columns
    # A table has one baseline, but may have no rows.
    skill_difference = later["baseline"].max() - first["baseline"].max()
    skill_margin = np.nan if margins is None else margins.of_baseline
    return columns | {
        "baseline_difference": skill_difference,
        "baseline_ci_low": skill_difference - skill_margin,
        "baseline_ci_high": skill_difference + skill_margin,
    }
