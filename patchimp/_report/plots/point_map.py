"""Map a result: where changing a feature hurts, or where it pushes the prediction up or down."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError, unknown
from patchimp._report.contents import names, target_of
from patchimp._report.facets import only_facet
from patchimp._report.kinds import kind_of
from patchimp._report.kinds.skill_lost.harm import check_custom_inverses, harm_at_points, harm_label
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.canvas import LABEL_STYLE, DisplayOptions
from patchimp._report.plots.ground_map import GroundMap
from patchimp._report.plots.ranking import checked_top
from patchimp._report.plots.raster_map import PANELS_BY_DEFAULT, draw_maps
from patchimp._report.point_values import PointValues
from patchimp._report.points import rows_in_sample
from patchimp._report.selection import by_target

_MOST_DOTS = 5000


def plot_map(
    result: xr.Dataset,
    feature: str | None = None,
    *,
    target: str | None = None,
    family: str | None = None,
    hexagons: str | float | None = "auto",
    top: int | Literal["auto"] | None = "auto",
    labels: Mapping[str, str] | None = None,
    caption: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Map where swapping a feature hurts, or where it pushes the prediction up or down.

    The harm at a point is the rise in its absolute error, in the target's units, or the drop in the
    probability given to its own class: the mean over draws and the models that scored it. Single
    points are noisy, so where there are enough the map shows their mean in hexagons.

    For a `Shapley` result it shows the feature's attribution at each point. If you name no feature,
    it shows which one has the largest attribution there.

    For the rasters of `map_attribution` it shows the feature's attribution in each cell. If you
    name no feature, it draws a page: the prediction, the dominant feature, how far they can be
    trusted, and a panel for each leading feature. Cells where the model does not apply are grey.

    Parameters
    ----------
    result : xarray.Dataset
        From `importance`, on data with coordinates, from `map_attribution`, or from `open_result`.
    feature : str, optional
        A row of the summary. For rasters, also a variable such as ``"dominant"``,
        ``"prediction"`` or ``"dissimilarity"``, or ``"change"`` for a map of change.
    target, family : str, optional
        Needed if the result has several. For Shapley values of more than two classes, `target`
        names one.
    hexagons : str, float or None
        Their width: a distance such as ``"2 km"``, or a number in the units of ``x``. None draws
        each location. ``"auto"`` draws hexagons from 150 locations on (for Shapley values, above
        5,000 points), and sizes them so that most hold ten locations.
    top : int or None
        How many features of a raster get a panel: by default 8. None shows all.
    labels : mapping, optional
        The text to show for a feature, by its name.
    caption : bool
        Whether to write the method, the sample and the meaning of the colours under the figure.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure. For rasters with no feature named, it gets the map
        of the dominant feature alone.

    Returns
    -------
    matplotlib.axes.Axes
        The axes, or the first of several. Save the figure with ``ax.figure.savefig``.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((99, 3)), columns=["e", "n", "clay"])
    >>> store = pi.from_table(table.assign(carbon=3 * table["clay"]), target="carbon", x="e", y="n")
    >>> result = pi.permutation_importance(lambda t: 3 * t["clay"], store)
    >>> ax = pi.plot_map(result, "clay")
    """
    display, panel_count = (
        DisplayOptions.of(labels, ax, caption),
        checked_top(top, PANELS_BY_DEFAULT),
    )
    kind = kind_of(result)
    if not kind.has_points:
        if family is not None or hexagons not in (None, "auto"):
            raise PatchimpError(
                "`family` and `hexagons` are for points. Leave them out of a raster."
            )
        return draw_maps(result, feature, target, panel_count, display)
    result = kind.checked(result)
    if kind.point_map == "attribution":
        points = PointValues.of(result, target, family, purpose="A map")
        return _draw_attribution(points, feature, hexagons, display)
    if kind.point_map == "harm":
        return _draw_harm(result, feature, target, family, hexagons, display)
    raise PatchimpError(
        f"This result has no value at each point to map. `plot` draws its {kind.figures[0]!r} "
        "figure. For a map, run Shapley."
    )


def _draw_attribution(
    points: PointValues, feature: str | None, hexagons: str | float | None, display: DisplayOptions
) -> Axes:
    """Draw one feature's attribution at each point, or else which feature's is largest.

    ``hexagons`` is the width to average over, "auto", or None for single points.
    """
    output_name, source_sentence = (
        captions.one_output(points.result),
        captions.source_of(points.result),
    )
    scored_result = points.result.isel(point=points.is_kept)
    if hexagons == "auto" and scored_result.sizes["point"] <= _MOST_DOTS:
        hexagons = None  # Unlike a point's harm, its attribution is steady.
    if feature is None:
        sentences = [
            f"The feature with the largest absolute attribution to {output_name}.",
            source_sentence,
        ]
        ground_map = GroundMap.of(scored_result, np.abs(points.mean()), hexagons)
        return ground_map.draw_largest(
            list(map(display.name_of, points.features)), sentences, display
        )
    ground_map = GroundMap.of(
        scored_result, points.mean(feature=[points.feature_number(feature)]), hexagons
    )
    ax = ground_map.draw(
        f"Attribution to {output_name}", [source_sentence], alert="", display=display
    )
    ax.set_title(canvas.wrapped(display.name_of(str(feature)), 60), **LABEL_STYLE)
    return ax


def _draw_harm(
    result: xr.Dataset,
    feature: str | None,
    target: str | None,
    family: str | None,
    hexagons: str | float | None,
    display: DisplayOptions,
) -> Axes:
    """Draw how much worse each point's prediction gets without one feature.

    ``hexagons`` is the width to average over, "auto", or None for single points.
    """
    facet = only_facet(result, metric=None, target=target, family=family, purpose="A map")
    scored_result = facet.kind.at_points(facet.result)
    if feature is None:
        raise PatchimpError("Name the `feature` to map. Only Shapley values have a dominant one.")
    features, feature = names(scored_result, "feature"), str(feature)
    if feature not in features:
        raise unknown("feature", feature, features)
    if "knot" in result.dims:  # It holds a table of the user's own inverse transform.
        [at_rmse] = by_target(result, "rmse", target_of(scored_result)).values()
        check_custom_inverses(at_rmse)
    harm = harm_at_points(scored_result.isel(feature=[features.index(feature)]))  # (point,)
    ground_map = GroundMap.of(scored_result, harm[:, None], hexagons)
    alert = captions.IN_SAMPLE if rows_in_sample(scored_result) else ""
    ax = ground_map.draw(
        harm_label(scored_result), [captions.source_of(scored_result)], alert, display
    )
    # The alert has the title's usual place.
    name = canvas.wrapped(display.name_of(feature), letters=60)
    ax.set_title(name, loc="right" if alert else "center", **LABEL_STYLE)
    return ax
