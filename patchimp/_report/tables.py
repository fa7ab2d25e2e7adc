"""The ranked table of a result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import unknown
from patchimp._core.strata import Within
from patchimp._report.contents import names
from patchimp._report.facets import facets_of
from patchimp._report.kinds.kind import Columns, Facet, Importances, Key
from patchimp._report.margins import SCOPE, check_interval, uncertainties
from patchimp._report.points import PointLabels, rows_in_sample
from patchimp._report.uncertainty import Uncertainty

_WAYS_TO_COMBINE = ("mean", "pooled")


class RankedTable(NamedTuple):
    """One part of a summary, and one series of a figure."""

    key: Key
    result: xr.Dataset  # at one metric, with each model's scores and counts at these points
    table: pd.DataFrame  # by feature, best first, with the attributes that `summary` describes


def summary(
    result: xr.Dataset,
    *,
    metric: str | None = None,
    target: str | None = None,
    by: PointLabels | None = None,
    combine: Literal["mean", "pooled"] = "mean",
    ci: float | None = None,
    clusters: Within = "auto",
) -> pd.DataFrame:
    """Rank the features of a result.

    Parameters
    ----------
    result : xarray.Dataset
        From `importance`, `map_attribution` or `open_result`. No model or store is needed.
    metric : str, optional
        By default the one that the run was ranked by.
    target : str, optional
        One of several targets. By default each gets its own ranking, and the table is indexed
        by target and feature. For Shapley values it may name one of more than two classes, which
        are otherwise summed.
    by : str or array, optional
        Rank within groups of points: a column's name, or a label for each point of the store or
        of the result, such as ``pd.cut`` gives. The table is indexed by group and feature.
        For a map, its zones: a raster of classes or named polygons, as a path or an object.
    combine : {"mean", "pooled"}
        What to do where several models scored a point, as seeds do: average their importances, or
        average their predictions and score those. Either way folds are scored together, so that
        each point counts once.
    ci : float, optional
        The level of an interval, such as 0.95. It is about the sampled area: the importance that
        these models would show at all its points.
    clusters : str, float or array
        The points that are not independent of each other. ``"auto"`` allows for spatial
        clusters, and ``"locations"`` only for rows that share a location. Otherwise the size of
        square blocks, such as ``"20 km"``, a column's name, or labels as for `by`.

    Returns
    -------
    pandas.DataFrame
        A row for each feature, the most relied on first. Families of models are ranked apart, under
        a level ``family``. ``attrs`` has the ``metric``, and with `ci` the ``clusters`` that were
        used and what the ``interval`` is about. The columns are:

        - ``importance``: the skill lost, averaged over draws and then over any seeds.
        - ``sd_draws`` and ``sd_models``: the shuffle noise, and the spread between models. Neither
          is an uncertainty.
        - ``n_models_positive``: how many models lost skill.
        - ``baseline``: the skill with nothing swapped.
        - ``ci_low``, ``ci_high`` and ``q_value``, with `ci`. Of the features whose q-value is under
          0.05, about 5% at most are expected to have no importance.
        - ``n_points``, with `by`.
        - ``cells``, for `Context`: how many cells were swapped.
        - ``explained``, for `Conditional`: a feature's R² on the others, over all the data.
        - ``n_in_sample``, if any model was scored on its training rows: their count over all
          models.

        For `Shapley`, ``importance`` is the mean absolute attribution (``metric="attribution"``)
        or SAGE (``"mse"`` or ``"brier"``). It comes with ``sd_models`` and with ``se_draws``, the
        standard error that more draws would remove. ``relative_error`` is the single values'
        standard error as a share of their size. For `Effects` the importance is the standard
        deviation of the curve over the points. For `Interactions` each row is a pair, named in
        ``first`` and ``second``. For `Selection` the importance is the number of rounds survived,
        and ``selected`` and ``selected_skill`` say what to keep and what to report.

        For a map, ``importance`` is the mean absolute attribution over its area on the ground. It
        comes with ``mean_attribution``, ``dominant_share``, ``in_doubt_share``,
        ``mean_prediction``, ``applicable_share``, ``area_km2`` and ``n_cells``.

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
    ranked: list[RankedTable] = []
    for facet in facets_of(result, metric, target, by):
        ranked += rankings(facet, combine, ci, clusters)
    return stacked([part.key for part in ranked], [part.table for part in ranked])


def rankings(
    facet: Facet, combine: str, ci: float | None = None, clusters: Within = "auto"
) -> list[RankedTable]:
    """Return one table for the facet, or one for each of its groups of points."""
    if not isinstance(combine, str) or combine not in _WAYS_TO_COMBINE:
        raise unknown("`combine`", combine, _WAYS_TO_COMBINE)
    importances_of_sets = facet.kind.importances(facet, combine)
    attrs = {"metric": names(facet.result, "metric")[0], "combine": combine}
    if ci is not None:
        deletions = facet.kind.deletions([facet.result], facet.point_masks, clusters, combine)
        uncertainty_of_set, clusters_used = uncertainties(facet, deletions, ci)
        attrs |= {"clusters": clusters_used, "interval": SCOPE}
        importances_of_sets = [
            _with_intervals(facet, importances, uncertainty)
            for importances, uncertainty in zip(
                importances_of_sets, uncertainty_of_set, strict=True
            )
        ]
    ranked = []
    for key, (result, columns) in zip(facet.keys, importances_of_sets, strict=True):
        table = _ranked(names(result, "feature"), columns | _other_columns(facet, result))
        table.attrs.update(attrs)
        ranked.append(RankedTable(key, result, table))
    return ranked


def stacked(keys: Sequence[Key], tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join tables into one. Each one's key, such as its target and group, goes in the index."""
    if not keys[0]:
        return tables[0]
    joined = pd.concat(tables, keys=[tuple(key.values()) for key in keys], names=list(keys[0]))
    if "n_in_sample" in joined:
        joined["n_in_sample"] = joined["n_in_sample"].fillna(0).astype(int)
    joined.attrs = dict(tables[0].attrs)
    if "clusters" in joined.attrs:
        joined.attrs["clusters"] = "; ".join(clusters_of(tables))
    return joined


def clusters_of(tables: Iterable[pd.DataFrame]) -> list[str]:
    """Return the distinct descriptions of the clusters behind some tables' intervals."""
    descriptions = (table.attrs.get("clusters") for table in tables)
    return list(dict.fromkeys(words for words in descriptions if words))


def _with_intervals(facet: Facet, measured: Importances, uncertainty: Uncertainty) -> Importances:
    """Add the ends of each feature's interval, and its q-value, to the columns."""
    importance, margins = np.asarray(measured.columns["importance"]), uncertainty.margins
    low = importance - margins
    if not facet.kind.can_be_negative(facet.result):
        low = np.maximum(low, np.minimum(importance, 0))  # noise can put an estimate just below 0
    added = {
        "ci_low": low,
        "ci_high": importance + margins,
        "q_value": uncertainty.q_values(importance),
    }
    return measured._replace(columns=measured.columns | added)


def _other_columns(facet: Facet, result: xr.Dataset) -> Columns:
    """Return a table's extra columns: counts, and the variables marked ``in_summary``.

    The counts are of a group's points, of each feature's swapped cells, and of training rows.
    """
    columns: Columns = {}
    if not facet.kind.has_points:
        return columns
    if facet.groups:
        columns["n_points"] = int(facet.kind.counted_points(result).sum())
    if "cells" in result.coords:
        columns["cells"] = result.variables["cells"].values
    for name, variable in result.variables.items():
        if variable.attrs.get("in_summary"):
            other_dimensions = [dim for dim in variable.dims if dim != "feature"]
            columns[str(name)] = variable.mean(other_dimensions).values
    n_in_sample = rows_in_sample(result)
    if n_in_sample:
        columns["n_in_sample"] = n_in_sample
    return columns


def _ranked(features: list[str], columns: Columns) -> pd.DataFrame:
    """Sort the features by ``importance``. Equal ones share the best rank among them."""
    importance = columns["importance"]
    ranks: np.ndarray | pd.arrays.IntegerArray
    ranks = np.searchsorted(np.sort(-importance), -importance) + 1
    if np.isnan(importance).any():
        ranks = pd.arrays.IntegerArray(ranks, np.isnan(importance))
    table = pd.DataFrame({"ranking": ranks, **columns}, pd.Index(features, name="feature"))
    return table.take(np.argsort(-importance, kind="stable"))
