"""Where the swap of a feature hurts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._metrics import Fit, Sample, built_in_metrics
from patchimp._report.parts import at_points, split
from patchimp._report.plots.ground_map import GroundMap
from patchimp._report.plots.series import in_sample_alert, method_of, sample_of, target_of
from patchimp._report.predictions import SavedModel, by_feature, saved_models
from patchimp._report.selection import by_target, names

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_map(
    result: xr.Dataset,
    feature: str,
    *,
    target: str | None = None,
    family: str | None = None,
    hexagons: str | float | None = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Map where swapping a feature hurts the predictions.

    The harm at a point is the rise in its absolute error, in the target's units, or the drop in the
    probability given to its own class: the mean over draws and the models that scored it. Single
    points are noisy, so where there are enough the map shows their mean in hexagons.

    Parameters
    ----------
    result : xarray.Dataset
        From `importance` or `open_result`, on data with coordinates.
    feature : str
        A row of the summary.
    target, family : str, optional
        Needed if the result has several.
    hexagons : str, float or None
        Their width: a distance such as ``"2 km"``, or a number in the units of ``x``. ``"auto"``
        gives most of them ten locations, if there are 150 in all. None draws each location.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((99, 3)), columns=["e", "n", "clay"])
    >>> store = pi.from_table(table.assign(carbon=3 * table["clay"]), target="carbon", x="e", y="n")
    >>> result = pi.permutation_importance(lambda t: 3 * t["clay"], store)
    >>> len(pi.plot_map(result, "clay").collections[0].get_offsets())
    99
    """
    parts = split(result, None, target)
    if family is not None:
        families = list(dict.fromkeys(p.key["family"] for p in parts if "family" in p.key))
        if family not in families:
            raise unknown("family", family, families)
        parts = [part for part in parts if part.key["family"] == family]
    for level in ("target", "family"):
        if len(choices := dict.fromkeys(part.key.get(level) for part in parts)) > 1:
            raise PatchimpError(
                f"A map shows one {level}. Pass `{level}` as one of {listing(choices)}."
            )
    part = at_points(parts[0].result)
    features, feature = names(part, "feature"), str(feature)
    if feature not in features:
        raise unknown("feature", feature, features)
    _check_custom_transforms(result, target_of(part))
    harm = _harm(part.isel(feature=[features.index(feature)]))
    of_family = f"{parts[0].key['family']}: " if "family" in parts[0].key else ""
    how = "Left out" if "draw_baseline" in part else "Swapped"
    note = f"{how}: {feature} ({method_of(part)}). {of_family}{sample_of(part)}."
    return GroundMap(part, harm, hexagons).draw(_label(part), note, in_sample_alert([part]), ax)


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
    fit = Fit(Sample(observed, np.ones(len(observed))), model.convert(raw[:, model.rows]))
    if model.kind == "binary":
        return fit.errors * (1 - 2 * observed)
    return np.abs(fit.errors) if model.kind == "continuous" else 1 - fit.chance_of_truth
