"""The ranked table of a result."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import unknown
from patchimp._core.strata import Within
from patchimp._report.facets import Facet, facets_of
from patchimp._report.margins import check_interval, margins_of
from patchimp._report.points import counted_points, rows_in_sample, uses_target
from patchimp._report.reporters import reporter_of
from patchimp._report.selection import names

_WAYS_TO_COMBINE = ("mean", "pooled")


class RankedTable(NamedTuple):
    """One block of a summary, and one series of a figure."""

    key: dict[str, Hashable]  # its "target", "family" and "group", of those that the report has
    result: xr.Dataset  # at one metric, with each model's scores and counts at these points
    table: pd.DataFrame  # by feature, best first; attrs: metric, combine and, with `ci`, clusters


def summary(
    result: xr.Dataset,
    *,
    metric: str | None = None,
    target: str | None = None,
    by: Any = None,
    combine: Literal["mean", "pooled"] = "mean",
    ci: float | None = None,
    clusters: Within = "auto",
) -> pd.DataFrame:
    """Rank the features of a result.

    Parameters
    ----------
    result : xarray.Dataset
        From `importance` or `open_result`. No model or store is needed.
    metric : str, optional
        By default the one that the run was ranked by.
    target : str, optional
        One of several targets. By default each gets its own ranking, and the table is indexed
        by target and feature. For Shapley values it may name one of more than two classes, which
        are otherwise summed.
    by : str or array, optional
        Rank within groups of points: a column's name, or a label for each point of the store or
        of the result, such as ``pd.cut`` gives. The table is indexed by group and feature.
    combine : {"mean", "pooled"}
        Average the models' importances, or average their predictions at each point and score
        those once: an ensemble of seeds, or the pooled cross-validation score of folds.
    ci : float, optional
        The level of an interval for the sampling of the test points, such as 0.95.
    clusters : str, float or array
        The points that are not independent of each other. ``"auto"`` allows for spatial
        clusters, and ``"locations"`` only for rows that share a location. Otherwise the size of
        square blocks, such as ``"20 km"``, a column's name, or labels as for `by`.

    Returns
    -------
    pandas.DataFrame
        A row for each feature, the most relied on first. Families of models are ranked apart, under
        a level ``family``. ``attrs`` has the ``metric``, and with `ci` the ``clusters`` that were
        used. The columns are:

        - ``importance``: the skill lost, averaged over draws and then models.
        - ``sd_draws`` and ``sd_models``: the shuffle noise, and the spread between models. Neither
          is an uncertainty.
        - ``n_models_positive``: how many models lost skill.
        - ``baseline``: the models' mean skill with nothing swapped.
        - ``ci_low`` and ``ci_high``, with `ci`; and ``n_points``, with `by`.
        - ``cells``, for `Context`: how many cells were swapped.
        - ``explained``, for `Conditional`: a feature's R² on the others, over all the data.
        - ``n_in_sample``, if any model was scored on its training rows: their count over all
          models.

        For `Shapley`, ``importance`` is the mean absolute attribution (``metric="attribution"``)
        or SAGE (``"mse"`` or ``"brier"``). It comes with ``sd_models`` and with ``se_draws``, the
        standard error that more draws would remove. For `Effects` it is the standard deviation of
        the curve over the points.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["clay", "noise"])
    >>> table["carbon"] = 3 * table["clay"]
    >>> result = pi.permutation_importance(lambda t: 3 * t["clay"], table, target="carbon")
    >>> pi.summary(result, ci=0.95)[["importance", "ci_low", "ci_high"]].round(1).reset_index()
      feature  importance  ci_low  ci_high
    0    clay         1.2     1.1      1.3
    1   noise         0.0     0.0      0.0
    """
    check_interval(ci, clusters)
    facets = facets_of(result, metric, target, by)
    found = [one for facet in facets for one in rankings(facet, combine, ci, clusters)]
    return stacked([one.key for one in found], [one.table for one in found])


def rankings(
    facet: Facet, combine: str, ci: float | None = None, clusters: Within = "auto"
) -> list[RankedTable]:
    """One for the facet, or for each of its groups of points."""
    if not isinstance(combine, str) or combine not in _WAYS_TO_COMBINE:
        raise unknown("`combine`", combine, _WAYS_TO_COMBINE)
    reporter = reporter_of(facet.result)
    measured = reporter.importances(facet, combine)
    attrs = {"metric": names(facet.result, "metric")[0], "combine": combine}
    if ci is not None:
        deletions = reporter.designs([facet.result], facet.masks, clusters, combine)
        widths, attrs["clusters"] = margins_of(facet, deletions, ci, combine)
    found = []
    for number, (key, (result, columns)) in enumerate(zip(facet.keys, measured, strict=True)):
        if ci is not None:
            importance, margin = columns["importance"], widths[number]
            columns |= {"ci_low": importance - margin, "ci_high": importance + margin}
            if not uses_target(result):  # a mean size cannot be below 0
                columns["ci_low"] = np.maximum(columns["ci_low"], np.minimum(importance, 0))
        if facet.groups:
            columns["n_points"] = int(counted_points(result).sum())
        if "cells" in result.coords:
            columns["cells"] = result.variables["cells"].values
        columns |= _marked_columns(result)
        if in_sample := rows_in_sample(result):
            columns["n_in_sample"] = in_sample
        found.append(RankedTable(key, result, _ranked(names(result, "feature"), columns, attrs)))
    return found


def stacked(keys: Sequence[dict[str, Hashable]], tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table, with a level of the index for each name in the keys."""
    if not keys[0]:
        return tables[0]
    table = pd.concat(tables, keys=[tuple(key.values()) for key in keys], names=list(keys[0]))
    if "n_in_sample" in table:
        table["n_in_sample"] = table["n_in_sample"].fillna(0).astype(int)
    table.attrs = dict(tables[0].attrs)
    if "clusters" in table.attrs:
        used = (one.attrs["clusters"] for one in tables)
        table.attrs["clusters"] = "; ".join(dict.fromkeys(filter(None, used)))
    return table


def _marked_columns(result: xr.Dataset) -> dict[str, Any]:
    """The variables that a method marked ``in_summary``, averaged to one value for each feature."""
    return {
        str(name): variable.mean([dim for dim in variable.dims if dim != "feature"]).values
        for name, variable in result.variables.items()
        if variable.attrs.get("in_summary")
    }


def _ranked(features: list[str], columns: dict[str, Any], attrs: dict[str, Any]) -> pd.DataFrame:
    """Sorted by ``importance``. Equal ones share the best rank among them."""
    importance = columns["importance"]
    ranks = np.searchsorted(np.sort(-importance), -importance) + 1
    if np.isnan(importance).any():
        ranks = pd.arrays.IntegerArray(ranks, np.isnan(importance))
    table = pd.DataFrame({"ranking": ranks, **columns}, pd.Index(features, name="feature"))
    table = table.take(np.argsort(-importance, kind="stable"))
    table.attrs.update(attrs)
    return table
