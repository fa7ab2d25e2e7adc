"""Choose and draw the figure of a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError, unknown, whole_number
from patchimp._core.strata import Within
from patchimp._report.kinds import kind_of
from patchimp._report.margins import check_interval
from patchimp._report.plots import canvas
from patchimp._report.plots.bars import draw_bars
from patchimp._report.plots.beeswarm import by_class, draw_beeswarm
from patchimp._report.plots.curves import draw_curves
from patchimp._report.plots.heat_map import draw_heat_map
from patchimp._report.plots.pair_matrix import draw_pair_matrix, with_pair_labels
from patchimp._report.plots.raster_map import draw_maps
from patchimp._report.plots.rings import draw_rings, split_by_place
from patchimp._report.plots.series import MOST_SERIES, Series, all_series
from patchimp._report.plots.sizes import draw_sizes
from patchimp._report.selection import named_results

_FIGURES = ("bar", "beeswarm", "curves", "sizes", "matrix")
_WHAT_A_FIGURE_NEEDS = {
    "beeswarm": "A beeswarm needs a result of Shapley.",
    "curves": "Curves need a result of Effects.",
    "sizes": "Skill against size needs a result of Selection.",
    "matrix": "A matrix needs a result of Interactions.",
}
_MOST_PANELS_UNASKED = 4


def plot(
    result_or_mapping: xr.Dataset | Mapping[str, xr.Dataset],
    *,
    kind: Literal["bar", "beeswarm", "curves", "sizes", "matrix"] | None = None,
    metric: str | None = None,
    target: str | None = None,
    by: Any = None,
    combine: Literal["mean", "pooled"] = "mean",
    top: int | None = 20,
    ci: float | None = None,
    clusters: Within = "auto",
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the ranking of a result, or of several side by side.

    A bar is a feature's importance. On it, each model has a mark, with a whisker of one standard
    deviation over draws. Results, targets, families of models and groups of points each get bars
    of their own, and more than seven of them make a heat map. A `Context` result by ring is drawn
    as the cost of each ring, beside that of the whole neighbourhood. Under ``per_feature`` each
    feature has a bar for each place.

    Shapley values are drawn as a beeswarm: a dot for each point's attribution, coloured by the
    feature's value there, with a panel for each result, target, class, family or group.

    Effects are drawn as a panel for each feature, with a rug and a band at the level `ci` (by
    default 0.95). The models of a family are pooled into one curve.

    A selection is drawn as the held-out skill against the number of features kept.

    Interactions are drawn as half a matrix of the `top` features. With `ci`, or several results,
    targets, families or groups, the `top` pairs are drawn as bars.

    Parameters
    ----------
    result_or_mapping : xarray.Dataset or mapping
        A result, or names and results. The first sets the order and the default metric.
    kind : {"bar", "beeswarm", "curves", "sizes", "matrix"}, optional
        For Shapley values. By default a beeswarm, unless `ci` is given or it would take more than
        four panels (one, with `ax`). For effects, by default their curves.
    metric, by, combine, ci, clusters
        As in `summary`.
    target : str, optional
        One of several targets. By default they are drawn side by side, and errors in their own
        units as percentages of each one's baseline.
    top : int or None
        How many features to show: those that rank highest in any result. None shows all.
    labels : mapping, optional
        The text to show for a feature, by its name.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure, sized to its contents.

    Returns
    -------
    matplotlib.axes.Axes
        The axes, or the first of several. Save the figure with ``ax.figure.savefig``.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["clay", "noise"])
    >>> table["carbon"] = 3 * table["clay"]
    >>> result = pi.permutation_importance(lambda t: 3 * t["clay"], table, target="carbon")
    >>> pi.plot(result, ci=0.95, labels={"clay": "Clay (%)"}).get_xlabel()
    'Rise in root mean squared error (rmse)'
    """
    first: object = result_or_mapping
    if isinstance(first, Mapping) and not isinstance(first, xr.Dataset):
        first = next(iter(first.values())) if first else named_results(first)
    figures = kind_of(first).figures
    if kind not in (None, *_FIGURES):
        raise unknown("`kind`", kind, _FIGURES)
    figure = kind or figures[0]
    check_interval(0.95 if figure == "curves" and ci is None else ci, clusters)
    if top is not None:
        whole_number("top", top)
    labels = canvas.checked_labels(labels)
    if kind == "beeswarm" and ci is not None:
        raise PatchimpError("A beeswarm shows no interval. Leave out `ci`, or pass kind='bar'.")
    if figure not in figures:
        raise PatchimpError(f"{_WHAT_A_FIGURE_NEEDS[figure]} Leave out `kind`.")

    if figure == "map" and by is None and isinstance(result_or_mapping, xr.Dataset):
        return draw_maps(result_or_mapping, None, target, top, labels, ax)
    if figure == "curves":
        series = all_series(result_or_mapping, metric, target, by, combine, None, "auto")
        return draw_curves(series, top, ci or 0.95, clusters, labels, ax)
    series = all_series(result_or_mapping, metric, target, by, combine, ci, clusters)
    if figure == "sizes":
        return draw_sizes(series, top, labels, ax)
    if figure == "beeswarm" and ci is None:
        most_panels = _MOST_PANELS_UNASKED if ax is None else 1
        if kind == "beeswarm" or len(by_class(series)) <= most_panels:
            return draw_beeswarm(series, top, labels, ax)
    if "matrix" in figures:
        if figure == "matrix" and len(series) == 1 and ci is None:
            return draw_pair_matrix(series[0], top, labels, ax)
        if kind == "matrix":
            raise PatchimpError(
                "A matrix shows one result, target and family, with no `by` or `ci`. Narrow the "
                "result, or pass kind='bar'."
            )
        labels = with_pair_labels(series, labels)
    return _draw_ranking(series, top, ci, labels, ax)


def _draw_ranking(
    series: Sequence[Series],
    top: int | None,
    ci: float | None,
    labels: Mapping[str, str],
    ax: Axes | None,
) -> Axes:
    """Draw the figure "bar", in the form that all the series take."""
    if len(series) > MOST_SERIES:
        return draw_heat_map(series, top, ci, labels, ax)
    forms = {one.kind.ranking_figure(one.result) for one in series}
    if forms == {"places"}:
        places = [place for one in series for place in split_by_place(one)]
        return draw_bars(places, top, ci, labels, ax, by_place=True)
    if forms == {"rings"}:
        return draw_rings(series, ci, ax)
    return draw_bars(series, top, ci, labels, ax)
