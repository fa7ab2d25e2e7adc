"""Choose and draw the figure of a result."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import xarray as xr

from patchimp._core.errors import PatchimpError, whole_number
from patchimp._core.strata import Within
from patchimp._report.intervals import check_interval
from patchimp._report.plots.bars import draw_bars
from patchimp._report.plots.heat_map import draw_heat_map
from patchimp._report.plots.rings import draw_rings, split_by_place
from patchimp._report.plots.series import MOST_SERIES, all_series

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(
    result_or_mapping: xr.Dataset | Mapping[str, xr.Dataset],
    *,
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

    Parameters
    ----------
    result_or_mapping : xarray.Dataset or mapping
        A result, or names and results. The first sets the order and the default metric.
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

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["clay", "noise"])
    >>> table["carbon"] = 3 * table["clay"]
    >>> result = pi.permutation_importance(lambda t: 3 * t["clay"], table, target="carbon")
    >>> pi.plot(result, ci=0.95, labels={"clay": "Clay (%)"}).get_xlabel()
    'Rise in root mean squared error (rmse)'
    """
    check_interval(ci, clusters)
    if top is not None:
        whole_number("top", top)
    if labels is not None and not isinstance(labels, Mapping):
        raise PatchimpError(
            "`labels` must map features' names to the text to show, such as "
            f"{{'twi': 'Wetness index'}}, not be a {type(labels).__name__}."
        )
    labels = {str(name): str(text) for name, text in (labels or {}).items()}
    series = all_series(result_or_mapping, metric, target, by, combine, ci, clusters)
    if len(series) > MOST_SERIES:
        return draw_heat_map(series, top, ci, labels, ax)
    settings = [json.loads(one.result.attrs["settings"]) for one in series]
    if all(own.get("per_feature") for own in settings):
        places = [place for one in series for place in split_by_place(one)]
        return draw_bars(places, top, ci, labels, ax, by_place=True)
    if all(own.get("by") == "ring" and not own["per_feature"] for own in settings):
        return draw_rings(series, ci, ax)
    return draw_bars(series, top, ci, labels, ax)
