"""Where the swap of a feature hurts, and where it pushes the prediction up or down."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError, unknown, whole_number
from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import built_in_metrics
from patchimp._metrics.observations import Observations
from patchimp._report.contents import by_feature, names, target_of
from patchimp._report.facets import only_facet
from patchimp._report.kinds import holds_maps, kind_of
from patchimp._report.kinds.skill_lost.saved_models import SavedModel, saved_models
from patchimp._report.plots import canvas
from patchimp._report.plots.captions import (
    in_sample_alert,
    method_of,
    one_output,
    sample_of,
    source_of,
)
from patchimp._report.plots.ground_map import GroundMap
from patchimp._report.plots.raster_map import draw_maps
from patchimp._report.plots.series import qualified
from patchimp._report.point_values import PointValues
from patchimp._report.selection import by_target

_MOST_DOTS = 5000


def plot_map(
    result: xr.Dataset,
    feature: str | None = None,
    *,
    target: str | None = None,
    family: str | None = None,
    hexagons: str | float | None = "auto",
    top: int | None = 20,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Map where swapping a feature hurts, or where it pushes the prediction up or down.

    The harm at a point is the rise in its absolute error, in the target's units, or the drop in the
    probability given to its own class: the mean over draws and the models that scored it. Single
    points are noisy, so where there are enough the map shows their mean in hexagons.

    For a `Shapley` result it shows the feature's attribution at each point. If you name no feature,
    it shows which one has the largest attribution there.

    For the rasters of `map_attribution` it shows the feature's attribution in each cell. If you
    name no feature, it draws the prediction, the dominant feature, and a panel for each feature.

    Parameters
    ----------
    result : xarray.Dataset
        From `importance`, on data with coordinates, from `map_attribution`, or from `open_result`.
    feature : str, optional
        A row of the summary. For rasters, also ``"dominant"`` or ``"prediction"``.
    target, family : str, optional
        Needed if the result has several. For Shapley values of more than two classes, `target`
        names one.
    hexagons : str, float or None
        Their width: a distance such as ``"2 km"``, or a number in the units of ``x``. None draws
        each location. ``"auto"`` draws hexagons from 150 locations on (for Shapley values, above
        5,000 points), and sizes them so that most hold ten locations.
    top : int or None
        How many features of a raster get a panel. None shows all.
    labels : mapping, optional
        The text to show for a feature, by its name.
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
    labels = canvas.checked_labels(labels)
    if top is not None:
        whole_number("top", top)
    if holds_maps(result):
        if family is not None or not (hexagons is None or hexagons == "auto"):
            raise PatchimpError(
                "`family` and `hexagons` are for points. Leave them out of a raster."
            )
        return draw_maps(result, feature, target, top, labels, ax)
    kind = kind_of(result)
    result = kind.checked(result)
    if kind.point_map == "attribution":
        points = PointValues.of(result, target, family, "A map")
        return _draw_attribution(points, feature, hexagons, labels, ax)
    if kind.point_map is None:
        raise PatchimpError(
            f"This result has no value at each point to map. `plot` draws its {kind.figures[0]!r} "
            "figure. For a map, run Shapley."
        )
    part = kind.at_points(only_facet(result, None, target, family, "A map").result)
    if feature is None:
        raise PatchimpError("Name the `feature` to map. Only Shapley values have a dominant one.")
    features, feature = names(part, "feature"), str(feature)
    if feature not in features:
        raise unknown("feature", feature, features)
    _check_custom_transforms(result, target_of(part))
    harm = _harm(part.isel(feature=[features.index(feature)]))
    own_family = names(part, "family")[0] if "family" in part.coords else ""
    how, name = "Left out" if "draw_baseline" in part else "Swapped", labels.get(feature, feature)
    note = f"{how}: {name} ({method_of(part)}). {qualified(own_family, sample_of(part))}."
    ground = GroundMap(part, harm[:, None], hexagons)
    return ground.draw(_label(part), note, in_sample_alert([part]), ax)


def _draw_attribution(
    points: PointValues, feature: Any, hexagons: Any, labels: Mapping[str, str], ax: Axes | None
) -> Axes:
    output, note = one_output(points.result), source_of(points.result)
    located = points.result.isel(point=points.kept)
    if isinstance(hexagons, str) and hexagons == "auto" and located.sizes["point"] <= _MOST_DOTS:
        hexagons = None  # unlike a point's harm, its attribution is steady
    shown = [labels.get(name, name) for name in points.features]
    if feature is None:
        note = f"The feature with the largest absolute attribution to {output}. {note}"
        ground = GroundMap(located, np.abs(points.mean()), hexagons)
        return ground.draw_largest(shown, note, ax)
    ground = GroundMap(located, points.mean(feature=[number := points.number(feature)]), hexagons)
    ax = ground.draw(f"Attribution to {output}", note, "", ax)
    ax.set_title(canvas.wrapped(shown[number], 60), **canvas.LABEL)
    return ax


def _label(result: xr.Dataset) -> str:
    if result.attrs["target_kind"] == "continuous":
        return f"Rise in absolute error of {target_of(result)}"
    if "scores" not in (transforms := set(names(result, "transform"))):
        return "Drop in probability of the observed class"
    if len(transforms) > 1:
        raise PatchimpError(
            "Scores and probabilities cannot share a map. Choose models with result.sel(model=...)."
        )
    return "Shift in score away from the observed class"


def _check_custom_transforms(result: xr.Dataset, target: str) -> None:
    """A result keeps a custom inverse as a table, which holds only if it takes outputs singly."""
    if "knot" in result.dims:
        rmse = next(metric for metric in built_in_metrics("continuous") if metric.name == "rmse")
        for model in saved_models(by_target(result, rmse.name, target)[target]):
            model.check_inverse(rmse)


def _harm(result: xr.Dataset) -> np.ndarray:
    """At each point of a result of one feature; NaN where no model scored it."""
    models, [predicted] = saved_models(result), by_feature(result)
    total, count = np.zeros((2, result.sizes["point"]))
    for model, swapped in zip(models, predicted, strict=True):
        total[model.rows] += (_miss(model, swapped) - _miss(model, model.baselines)).mean(0)
        count[model.rows] += 1
    return total / np.where(count > 0, count, np.nan)


def _miss(model: SavedModel, raw: np.ndarray) -> np.ndarray:
    observed = model.observed[model.rows]
    fit = Fit(Observations(observed, np.ones(len(observed))), model.convert(raw[:, model.rows]))
    if model.target_kind == "binary":
        return fit.errors * (1 - 2 * observed)
    return np.abs(fit.errors) if model.target_kind == "continuous" else 1 - fit.chance_of_truth
