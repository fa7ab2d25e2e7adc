"""Choose and draw the figure of a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError, unknown, whole_number
from patchimp._core.strata import Within
from patchimp._report.kinds import kind_of
from patchimp._report.kinds.kind import Kind
from patchimp._report.margins import check_interval
from patchimp._report.plots.bars import draw_bars
from patchimp._report.plots.beeswarm import draw_beeswarm
from patchimp._report.plots.canvas import DisplayOptions
from patchimp._report.plots.curves import draw_curves
from patchimp._report.plots.heat_map import draw_heat_map
from patchimp._report.plots.pair_matrix import draw_pair_matrix, with_pair_labels
from patchimp._report.plots.raster_map import PANELS_BY_DEFAULT, draw_maps
from patchimp._report.plots.rings import draw_rings, split_by_place
from patchimp._report.plots.series import MOST_SERIES, NamedFacets, Series
from patchimp._report.plots.sizes import draw_sizes
from patchimp._report.points import PointLabels
from patchimp._report.selection import named_results

_WHAT_A_FIGURE_NEEDS = {
    "bar": "Bars need a ranking.",
    "beeswarm": "A beeswarm needs a result of Shapley.",
    "curves": "Curves need a result of Effects.",
    "sizes": "Skill against size needs a result of Selection.",
    "matrix": "A matrix needs a result of Interactions.",
    "map": "A page of maps needs a result of map_attribution.",
}
_FIGURES_WITHOUT_INTERVALS = ("beeswarm", "matrix", "map")  # nor have they room for single models
_USUAL_LEVEL = 0.95
_ROWS_BY_DEFAULT = 20
_MOST_BEESWARMS_UNASKED = 4


def plot(
    result_or_mapping: xr.Dataset | Mapping[str, xr.Dataset],
    *,
    kind: Literal["bar", "beeswarm", "curves", "sizes", "matrix", "map"] | None = None,
    metric: str | None = None,
    target: str | None = None,
    by: PointLabels | None = None,
    combine: Literal["mean", "pooled"] = "mean",
    top: int | Literal["auto"] | None = "auto",
    ci: float | Literal["auto"] | None = "auto",
    clusters: Within = "auto",
    each_model: bool = False,
    labels: Mapping[str, str] | None = None,
    caption: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw the ranking of a result, or of several side by side.

    A bar is a feature's importance, and the line on it is its interval. Results, targets, families
    of models and groups of points each get bars of their own, and more than seven of them make a
    heat map. A `Context` result by ring is drawn as the cost of each ring, beside that of the
    whole neighbourhood. Under ``per_feature`` each feature has a bar for each place.

    Shapley values are drawn as a beeswarm: a dot for each point's attribution, coloured by the
    feature's value there, with a panel for each result, target, class, family or group.

    Effects are drawn as a panel for each feature, with a rug and a band. The models of a family
    are pooled into one curve.

    A selection is drawn as the held-out skill against the number of features kept.

    Interactions are drawn as half a matrix of the `top` features. With `ci`, or several results,
    targets, families or groups, the `top` pairs are drawn as bars.

    A map is drawn as one page, as by `plot_map`. Several maps, or the zones of one, get bars.

    Parameters
    ----------
    result_or_mapping : xarray.Dataset or mapping
        A result or a map, or names and results. The first sets the order and the default metric.
    kind : {"bar", "beeswarm", "curves", "sizes", "matrix", "map"}, optional
        By default the result's own figure, and any result can be drawn as bars. Shapley values get
        bars unasked if `ci` is a number, or if a beeswarm would take more than four panels (one,
        with `ax`).
    metric, by, combine, clusters
        As in `summary`.
    target : str, optional
        One of several targets. By default they are drawn side by side, and errors in their own
        units as percentages of each one's baseline.
    top : int or None
        How many features to show: those that rank highest in any result. By default 20, or 8 on a
        page of maps. None shows all.
    ci : float or None
        The level of the intervals or bands. By default 0.95 where the result has intervals, except
        in a heat map. None draws none.
    each_model : bool
        Also mark each single model, such as each fold's. On bars, a mark has a whisker for the
        noise of its draws.
    labels : mapping, optional
        The text to show for a feature, by its name.
    caption : bool
        Whether to write the method, the sample and the meaning of the marks under the figure.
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
    >>> pi.plot(result, labels={"clay": "Clay (%)"}).get_xlabel()
    'Rise in root mean squared error'
    """
    result_kind = _kind_of_first(result_or_mapping)
    figure = _checked_figure(kind, result_kind)
    display = DisplayOptions.of(labels, ax, caption)
    level = _USUAL_LEVEL if ci == "auto" else ci
    check_interval(level, clusters)
    has_usual_clusters = isinstance(clusters, str) and clusters == "auto"
    asks_for_interval = ci not in (None, "auto") or not has_usual_clusters
    if each_model and not result_kind.has_points:
        raise PatchimpError("A map holds only the mean of its models. Leave out `each_model`.")
    if figure in _FIGURES_WITHOUT_INTERVALS and (asks_for_interval or each_model):
        figure = _bars_instead(kind, "shows no interval and no single model")

    if figure == "map":
        if isinstance(result_or_mapping, xr.Dataset) and by is None:
            panel_count = checked_top(top, PANELS_BY_DEFAULT)
            return draw_maps(result_or_mapping, None, target, panel_count, display)
        figure = _bars_instead(kind, "shows one result, with no `by`")
    row_count = checked_top(top, _ROWS_BY_DEFAULT)
    facets = NamedFacets.of(result_or_mapping, metric, target, by)
    if figure == "matrix" and facets.series_count > 1:
        figure = _bars_instead(kind, "shows one result, target and family, with no `by`")
    most_beeswarms = _MOST_BEESWARMS_UNASKED if ax is None else 1
    if figure == "beeswarm" and kind is None and facets.count_with_classes_apart > most_beeswarms:
        figure = "bar"

    if asks_for_interval and figure != "curves":  # whose bands are not the table's intervals
        all_series = facets.series(combine, level, clusters)
    else:
        all_series = _with_any_interval(facets, combine, level if figure == "bar" else None)
    if figure == "curves":
        return draw_curves(all_series, row_count, level, clusters, each_model, display)
    if figure == "beeswarm":
        return draw_beeswarm(all_series, row_count, display)
    if figure == "sizes":
        return draw_sizes(all_series, row_count, each_model, display)
    if figure == "matrix":
        return draw_pair_matrix(all_series[0], row_count, display)
    if "matrix" in result_kind.figures:
        display = replace(display, labels=with_pair_labels(all_series, display.labels))
    level = level if all_series[0].has_interval else None
    return _draw_ranking(all_series, row_count, level, each_model, display)


def _bars_instead(asked: str | None, limit: str) -> str:
    """Return "bar" in place of a figure that cannot show this, unless the user asked for it.

    ``asked`` is the figure that they named, if any. ``limit`` says what it shows, for the error.
    """
    if asked is not None:
        raise PatchimpError(f"A {asked} {limit}. Ask for less, or pass kind='bar'.")
    return "bar"


def _kind_of_first(results: xr.Dataset | Mapping[str, xr.Dataset]) -> Kind:
    """Return the kind of a result, or of the first of several. An empty mapping is refused."""
    if isinstance(results, xr.Dataset) or not isinstance(results, Mapping):
        return kind_of(results)
    if not results:
        named_results(results)  # which refuses it
    return kind_of(next(iter(results.values())))


def _checked_figure(figure: str | None, result_kind: Kind) -> str:
    """Return the figure that was asked for if the result has it, and by default its own."""
    if figure is None:
        return result_kind.figures[0]
    if figure not in tuple(_WHAT_A_FIGURE_NEEDS):
        raise unknown("`kind`", figure, _WHAT_A_FIGURE_NEEDS)
    if figure not in result_kind.figures:
        raise PatchimpError(f"{_WHAT_A_FIGURE_NEEDS[figure]} Leave out `kind`.")
    return figure


def checked_top(top: int | str | None, default: int) -> int | None:
    """Return how many features the argument `top` asks for, or None for all."""
    if top is None:
        return None
    return default if top == "auto" else whole_number("top", top)


def _with_any_interval(facets: NamedFacets, combine: str, ci: float | None) -> list[Series]:
    """Return the series to draw, with intervals at ``ci`` if they are few and allow any."""
    if ci is not None and facets.series_count <= MOST_SERIES:
        # Nobody asked for them, so their lack is no error. Any other fault recurs below.
        with suppress(PatchimpError):
            return facets.series(combine, ci, clusters="auto")
    return facets.series(combine, ci=None, clusters="auto")


def _draw_ranking(
    all_series: Sequence[Series],
    top: int | None,
    ci: float | None,
    each_model: bool,
    display: DisplayOptions,
) -> Axes:
    """Draw rankings as bars, or as a heat map if there are many.

    Results of `Context` have forms of their own: "rings", and "places" for a bar for each part of
    the patch in which a feature was swapped.
    """
    if len(all_series) > MOST_SERIES:
        return draw_heat_map(all_series, top, ci, display)
    forms = {series.kind.ranking_figure(series.result) for series in all_series}
    if forms == {"places"}:
        of_places = [place for series in all_series for place in split_by_place(series)]
        order_note = "Ranked by the sum of the places' costs."
        return draw_bars(of_places, top, ci, each_model, display, order_note)
    if forms == {"rings"}:
        return draw_rings(all_series, ci, each_model, display)
    return draw_bars(all_series, top, ci, each_model, display)
