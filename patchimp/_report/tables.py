"""The ranked table of a result, and several results in one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.strata import Within
from patchimp._report.intervals import check_interval, margins
from patchimp._report.selection import by_target, named_results, names, shared_metric


def summary(
    result: xr.Dataset,
    *,
    metric: str | None = None,
    target: str | None = None,
    ci: float | None = None,
    clusters: Within = None,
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
        by target and feature.
    ci : float, optional
        The level of an interval for the sampling of the test points, such as 0.95.
    clusters : float, str or array, optional
        The points that are not independent of each other: the size of square blocks, a column's
        name, or one label per point of the store or of the result. By default, those that share
        a location.

    Returns
    -------
    pandas.DataFrame
        Indexed by feature, the most relied on first. ``importance`` is the skill lost, averaged
        over draws and then models. ``sd_draws`` is the shuffle noise and ``sd_models`` the spread
        between models; neither is an uncertainty. ``n_models_positive`` counts the models that
        lost skill, and ``baseline`` is their mean skill with nothing swapped. `ci` adds
        ``ci_low`` and ``ci_high``; `Context` adds ``cells``; and ``n_in_sample`` appears if any
        model was scored on its training rows, counting them over all models.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["clay", "noise"])
    >>> table["carbon"] = 3 * table["clay"]
    >>> result = pi.permutation_importance(lambda t: 3 * t["clay"], table, target="carbon")
    >>> pi.summary(result, ci=0.95)[["importance", "ci_low", "ci_high"]].round(1).reset_index()
      feature  importance  ci_low  ci_high
    0    clay         1.0     0.9      1.1
    1   noise         0.0     0.0      0.0
    """
    check_interval(ci, clusters)
    narrowed = by_target(result, metric, target)
    return _stacked({name: ranked(one, ci, clusters) for name, one in narrowed.items()})


def compare(
    results: Mapping[str, xr.Dataset], *, metric: str | None = None, target: str | None = None
) -> pd.DataFrame:
    """Set the rankings of several results side by side.

    Parameters
    ----------
    results : mapping
        From a name to a result.
    metric : str, optional
        By default the one that the first result was ranked by.
    target : str, optional
        As in `summary`.

    Returns
    -------
    pandas.DataFrame
        Indexed by feature, in the first result's order. Each result has its importance under its
        own name, and ``ranking_<name>``; both are missing for a feature that it lacks. Each later
        result has ``rank_agreement_<name>``: Spearman's correlation with the first, over the
        features that they share. One scored on training rows has ``n_in_sample_<name>``.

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
    results = named_results(results)
    metric = shared_metric(results, metric)
    narrowed = {name: by_target(result, metric, target) for name, result in results.items()}
    if all(len(targets) == 1 for targets in narrowed.values()):
        return _side_by_side({name: ranked(*one.values()) for name, one in narrowed.items()})
    first, *others = narrowed.values()
    if any(other.keys() != first.keys() for other in others):
        raise PatchimpError(
            "The results have different targets. Choose one that all have with `target`, or "
            "narrow each with result.sel(target=...)."
        )
    return _stacked(
        {
            key: _side_by_side({name: ranked(targets[key]) for name, targets in narrowed.items()})
            for key in first
        }
    )


def ranked(result: xr.Dataset, ci: Any = None, clusters: Any = None) -> pd.DataFrame:
    """The summary of a result of one metric and one target."""
    draws = importance_draws(result)
    of_models = draws.mean(axis=2)
    importance = of_models.mean(axis=0)
    columns = {
        "importance": importance,
        "sd_draws": np.sqrt(np.square(deviation(draws, axis=2)).mean(axis=0)),
        "sd_models": deviation(of_models, axis=0),
        "n_models_positive": (of_models > 0).sum(axis=0),
        "baseline": result.variables["baseline"].values.mean(),
    }
    if ci is not None:
        margin = margins(result, ci, clusters)
        columns |= {"ci_low": importance - margin, "ci_high": importance + margin}
    if "cells" in result.coords:
        columns["cells"] = result.variables["cells"].values
    if in_sample := rows_in_sample(result):
        columns["n_in_sample"] = in_sample
    table = pd.DataFrame(columns, pd.Index(names(result, "feature"), name="feature"))
    table = table.sort_values("importance", ascending=False, kind="stable")
    table.insert(0, "ranking", np.arange(1, len(table) + 1))
    return table


def importance_draws(result: xr.Dataset) -> np.ndarray:
    """Shaped (model, feature, draw)."""
    return result.variables["importance"].transpose("model", "feature", "draw").values


def deviation(values: np.ndarray, axis: int) -> np.ndarray:
    """The standard deviation with n - 1; NaN, with no warning, for a single value."""
    if values.shape[axis] == 1:
        return np.full_like(values.squeeze(axis), np.nan)
    return values.std(axis=axis, ddof=1)


def rows_in_sample(result: xr.Dataset) -> int:
    """How many scored rows the models are known to have been fitted on."""
    return int(result.variables["n_in_sample"].values.clip(0).sum())


def _stacked(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["target"]) if len(tables) > 1 else next(iter(tables.values()))


def _side_by_side(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    first, *others = tables
    table = pd.concat({name: one["importance"] for name, one in tables.items()}, axis=1, sort=False)
    agreement = table.corr(method="spearman")[first]
    added: dict[str, Any] = {
        f"ranking_{n}": t["ranking"].astype("Int64") for n, t in tables.items()
    }
    added |= {f"rank_agreement_{name}": agreement[name] for name in others}
    for name, one in tables.items():
        if "n_in_sample" in one:
            added[f"n_in_sample_{name}"] = one["n_in_sample"].iloc[0]
    if taken := added.keys() & tables.keys():
        raise PatchimpError(f"The table needs the column {listing(taken)}. Rename that result.")
    return table.join(pd.DataFrame(added, table.index))
