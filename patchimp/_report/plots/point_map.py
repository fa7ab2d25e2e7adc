"""Where the swap of a feature hurts, point by point."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import coordinates
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._metrics import Fit, Sample, built_in_metrics
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import LINE, NORMAL, PLAIN, SMALL
from patchimp._report.plots.series import in_sample_alert, method_of, sample_of
from patchimp._report.predictions import SavedModel, by_feature, saved_models
from patchimp._report.selection import by_target, names
from patchimp._report.skill_lost import at_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIDE = 4.4  # the map's longer side, in inches


def plot_map(
    result: xr.Dataset, feature: str, *, target: str | None = None, ax: Axes | None = None
) -> Axes:
    """Map where swapping a feature hurts the predictions.

    A point's colour is the rise in its absolute error, in the target's units, or the drop in the
    probability given to its own class. It is the mean over draws, over the models that scored the
    point, and over the rows that share its location.

    Parameters
    ----------
    result : xarray.Dataset
        From `importance` or `open_result`, on data with coordinates.
    feature : str
        A row of the summary.
    target : str, optional
        Needed if the result has several.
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
    whole, narrowed = result, by_target(result, None, target)
    if len(narrowed) > 1:
        raise PatchimpError(f"A map shows one target. Pass `target` as one of {listing(narrowed)}.")
    [(target, result)] = narrowed.items()
    result = at_points(result)
    features, feature = names(result, "feature"), str(feature)
    if feature not in features:
        raise unknown("feature", feature, features)
    _check_custom_transforms(whole, target)
    harm = _harm_by_location(result.isel(feature=[features.index(feature)]))

    x_label, y_label, aspect = _axes_of_crs(result, harm["y"].mean())
    shape = np.clip(aspect * np.ptp(harm["y"]) / (np.ptp(harm["x"]) or 1), 0.5, 1.3)
    width = canvas.width_of(ax, _SIDE / max(shape, 1))
    shared = " Rows at one location are averaged." if len(harm) < result["observed"].count() else ""
    note = f"Swapped: {feature} ({method_of(result)}). {sample_of(result)}.{shared}"
    caption = canvas.paragraphs([note], width)
    ax = canvas.canvas(ax, width + 1.9, width * shape + 0.8 + LINE * len(caption))
    if result.attrs["target_kind"] == "continuous":
        _draw_points(ax, harm, f"Rise in absolute error of {target}")
    else:
        _draw_points(ax, harm, "Drop in probability of the observed class")
    ax.set_aspect(aspect, adjustable="datalim")
    ax.ticklabel_format(style="plain", useOffset=False)
    ax.locator_params(nbins=5)
    ax.set_xlabel(x_label, fontsize=NORMAL)
    ax.set_ylabel(y_label, fontsize=NORMAL)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, {}, in_sample_alert([result]), width)
    return ax


def _check_custom_transforms(result: xr.Dataset, target: str) -> None:
    """A result keeps a custom inverse as a table, which holds only if it takes outputs singly."""
    if "knot" in result.dims:
        rmse = next(metric for metric in built_in_metrics("continuous") if metric.name == "rmse")
        for model in saved_models(by_target(result, rmse.name, target)[target]):
            model.check_inverse(rmse)


def _harm_by_location(result: xr.Dataset) -> pd.DataFrame:
    """The columns x, y and harm, for a result of one feature; the largest last, to lie on top."""
    xy = coordinates(result)
    if xy is None or not np.isfinite(xy).all(axis=1).any():
        raise PatchimpError(
            "A map needs coordinates, and the result has none. Name them with "
            "from_table(table, x=..., y=...) or from_arrays(..., x=..., y=...), and run again."
        )
    models, [predicted] = saved_models(result), by_feature(result)
    total, count = np.zeros((2, len(xy)))
    for model, swapped in zip(models, predicted, strict=True):
        total[model.rows] += (_miss(model, swapped) - _miss(model, model.baseline[None])).mean(0)
        count[model.rows] += 1
    scored = count > 0
    rows = pd.DataFrame(xy[scored], columns=["x", "y"]).assign(harm=total[scored] / count[scored])
    return rows.groupby(["x", "y"], as_index=False).mean().sort_values("harm", key=np.abs)


def _miss(model: SavedModel, raw: np.ndarray) -> np.ndarray:
    observed = model.observed[model.rows]
    fit = Fit(Sample(observed, np.ones(len(observed))), model.convert(raw[:, model.rows]))
    return np.abs(fit.errors) if model.kind == "continuous" else 1 - fit.chance_of_truth


def _axes_of_crs(result: xr.Dataset, latitude: float) -> tuple[str, str, float]:
    """The axes' labels, and the length of a unit of y in units of x."""
    wkt = result["spatial_ref"].attrs.get("crs_wkt") if "spatial_ref" in result else None
    if wkt is None:
        return "x", "y", 1.0
    import pyproj

    crs = pyproj.CRS(wkt)
    if crs.is_geographic:
        return "Longitude (°)", "Latitude (°)", 1 / max(np.cos(np.radians(latitude)), 0.1)
    unit = crs.axis_info[0].unit_name.replace("metre", "m")
    return f"Easting ({unit})", f"Northing ({unit})", 1.0


def _draw_points(ax: Axes, points: pd.DataFrame, label: str) -> None:
    harm = points["harm"]
    # A few extreme points would otherwise bleach all the rest.
    limit = float(harm.abs().quantile(0.95) or harm.abs().max() or 1)
    dots = ax.scatter(
        points["x"],
        points["y"],
        c=harm,
        s=np.clip(9000 / len(harm), 2, 42),
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
        edgecolors="#555555",
        linewidths=0.35 if len(harm) <= 1000 else 0.15 if len(harm) <= 5000 else 0,
        rasterized=len(harm) > 5000,
    )
    below, above = harm.min() < -limit, harm.max() > limit
    extend = "both" if below and above else "min" if below else "max" if above else "neither"
    bar = ax.figure.colorbar(dots, ax=ax, extend=extend, aspect=28, pad=0.03)
    bar.set_label(canvas.wrapped(label, 45), fontsize=NORMAL, **PLAIN)
    bar.ax.tick_params(labelsize=SMALL)
