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
from patchimp._report.facets import Facet, facets_of
from patchimp._report.layouts import explains_predictions
from patchimp._report.margins import check_interval, margins_of
from patchimp._report.reporters import reporter_of
from patchimp._report.selection import named_results, names, shared_metric
from patchimp._report.tables import rankings, stacked


def compare(
    results: Mapping[str, xr.Dataset] | xr.Dataset,
    *,
    metric: str | None = None,
    target: str | None = None,
    by: Any = None,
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
    of_families = isinstance(results, xr.Dataset) and "family" in results.coords
    named = named_results({"": results} if of_families else results)
    metric = shared_metric(named, metric)
    if ci is not None and (metric is None or len(set(map(reporter_of, named.values()))) > 1):
        raise PatchimpError(
            "These results share no metric, so their difference has no meaning. Leave out `ci`, "
            "and compare their ranks."
        )
    of_each = {name: facets_of(one, metric, target, by) for name, one in named.items()}
    keys, tables = [], []
    for facets in _matched(of_each):
        first = next(iter(facets.values()))
        blocks: dict[Hashable, dict[str, pd.DataFrame]] = {}
        for name, facet in facets.items():
            found = {one.key.get("group"): one.table for one in rankings(facet, combine)}
            if ci is not None and facet is not first:
                _add_margins(found, name, facet, first, ci, clusters, combine)
            for group, table in found.items():
                blocks.setdefault(group, {})[name] = table
        for group, block in blocks.items():
            keys.append(first.key | ({} if by is None else {"group": group}))
            tables.append(_side_by_side(block, list(facets), ci is not None))
    return stacked(keys, tables)


def _matched(results: dict[str, list[Facet]]) -> list[dict[str, Facet]]:
    """The facets to set side by side. Families are columns, unless all results have the same."""

    def labels(level: str) -> set[frozenset[Hashable]]:
        return {frozenset(facet.key.get(level) for facet in facets) for facets in results.values()}

    if len(labels("target")) > 1:
        raise PatchimpError(
            "The results have different targets. Choose one that all have with `target`, or "
            "narrow each with result.sel(target=...)."
        )
    as_columns = len(results) == 1 or len(labels("family")) > 1
    matched: dict[tuple[Hashable, ...], dict[str, Facet]] = {}
    for name, facets in results.items():
        for facet in facets:
            key = dict(facet.key)
            family = key.pop("family", "") if as_columns else ""
            column = ": ".join(filter(None, (name, str(family))))
            matched.setdefault(tuple(key.values()), {})[column] = facet._replace(key=key)
    return list(matched.values())


def _add_margins(
    tables: dict[Hashable, pd.DataFrame],
    name: str,
    facet: Facet,
    first: Facet,
    ci: float,
    clusters: Within,
    combine: str,
) -> None:
    """Give each group's table the ``margin`` of its difference from the first result."""
    own, base = (
        one.result.assign_coords(feature=names(one.result, "feature")) for one in (facet, first)
    )
    shared = base.indexes["feature"].intersection(own.indexes["feature"], sort=False)
    if shared.empty:
        raise PatchimpError(f"{name!r} shares no feature with the first result. Leave out `ci`.")
    first = first._replace(result=base.sel(feature=shared))
    own = _at_same_points(own.sel(feature=shared), first.result, name)
    deletions = reporter_of(own).designs([first.result, own], first.masks, clusters, combine)
    widths, words = margins_of(first, deletions, ci, combine)
    for key, margins in zip(first.keys, widths, strict=True):
        if (table := tables.get(key.get("group"))) is not None:
            table["margin"], table.attrs["clusters"] = pd.Series(margins, shared), words


def _at_same_points(result: xr.Dataset, first: xr.Dataset, name: str) -> xr.Dataset:
    """In the first's order. Labels alone would match the rows of unrelated tables."""
    points, wanted = result.get_index("point"), first.get_index("point")
    if points.is_unique and len(points) == len(wanted) and wanted.isin(points).all():
        result = result if points.equals(wanted) else result.sel(point=wanted)
        marks: list[Any] = [coordinates(result), coordinates(first)]
        if marks[0] is None or marks[1] is None:
            mark = "feature_value" if explains_predictions(first) else "observed"
            marks = [result[mark].values, first[mark].values]
        if np.array_equal(marks[0], marks[1], equal_nan=True):
            return result
    raise PatchimpError(
        f"An interval for a difference needs results on the same points, and those of {name!r} "
        "are not the first's. Run both on the same store and `rows`, or leave out `ci`."
    )


def _side_by_side(tables: dict[str, pd.DataFrame], order: list[str], has_ci: bool) -> pd.DataFrame:
    """A result that lacks this group of points has missing values."""
    first, *others = order
    present, empty = tables, next(iter(tables.values())).iloc[:0]
    tables = {name: present.get(name, empty) for name in order}
    table = pd.concat({name: one["importance"] for name, one in tables.items()}, axis=1, sort=False)
    agreement = table.corr(method="spearman")[first]
    added: dict[str, Any] = {
        f"ranking_{n}": t["ranking"].astype("Int64") for n, t in tables.items()
    }
    added |= {f"rank_agreement_{name}": agreement[name] for name in others}
    for name in others if has_ci else ():
        difference, margin = table[name] - table[first], tables[name].get("margin", np.nan)
        added[f"difference_{name}"] = difference
        added |= {f"ci_low_{name}": difference - margin, f"ci_high_{name}": difference + margin}
    for name, one in present.items():
        if "n_in_sample" in one:
            added[f"n_in_sample_{name}"] = one["n_in_sample"].iloc[0]
    if taken := added.keys() & tables.keys():
        raise PatchimpError(f"The table needs the column {listing(taken)}. Rename that result.")
    table = table.join(pd.DataFrame(added, table.index))
    table.attrs = {"metric": {name: one.attrs["metric"] for name, one in present.items()}}
    if has_ci:
        used = (one.attrs.get("clusters") for one in present.values())
        table.attrs["clusters"] = "; ".join(dict.fromkeys(filter(None, used)))
    return table
