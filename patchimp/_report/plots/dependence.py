"""A feature's attribution against its value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.columns import column, point_arrays
from patchimp._core.errors import PatchimpError, unknown
from patchimp._report.palette import feature_colours
from patchimp._report.plots import canvas
from patchimp._report.plots.beeswarm import swarm
from patchimp._report.plots.canvas import INK, LABEL, LETTER, LINE, PLAIN
from patchimp._report.plots.captions import one_output, source_of
from patchimp._report.plots.colours import (
    add_colour_bar,
    beyond,
    bulk,
    class_colours,
    commonest,
    style,
    value_colours,
)
from patchimp._report.point_values import PointValues

_WIDTH, _HEIGHT = 4.4, 3.0  # of the axes, in inches
_MOST_CLASSES = 40


def plot_dependence(
    result: xr.Dataset,
    feature: str,
    *,
    colour: str | None = None,
    target: str | None = None,
    family: str | None = None,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each point's Shapley value of a feature against the feature's own value.

    The value of a patch is its centre cell. Points with one value differ in attribution where the
    model reads the cells around it, or where the feature acts together with others.

    Parameters
    ----------
    result : xarray.Dataset
        Of `Shapley`. Each point shows the mean over the models that scored it.
    feature : str
        One of numbers or of classes. A group has no single value.
    colour : str, optional
        Another feature, or else a column, to colour the points by.
    target, family : str, optional
        Needed if the result has several. For more than two classes, `target` names one.
    labels : mapping, optional
        The text to show for a feature, by its name.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes. Save the figure with ``ax.figure.savefig``.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).random((99, 2)), columns=["clay", "rain"])
    >>> result = pi.importance(lambda t: t["clay"] * t["rain"], table, pi.Shapley())
    >>> pi.plot_dependence(result, "clay", colour="rain").get_ylabel()
    'Attribution to the prediction'
    """
    points = PointValues.of(result, target, family, "A dependence figure")
    output, labels = one_output(points.result), canvas.checked_labels(labels)
    feature, number = str(feature), points.number(feature)
    values, attribution = _values(points, feature), points.mean(feature=number)
    shades = None if colour is None else _values(points, str(colour))
    width, known = canvas.width_of(ax, _WIDTH), values.notna().to_numpy()
    error = np.median(points.mean("attribution_se", number))
    notes = [source_of(points.result)]
    if error > 1e-4 * np.abs(attribution).max():
        most = " at most" * (points.result.sizes["model"] > 1)
        notes.append(f"The median standard error of a dot is{most} {error:.2g}.")

    is_new, ax = ax is None, canvas.axes(ax, width + 0.8 + 0.8 * (shades is not None), 4)
    below = 0.0
    if isinstance(values.dtype, pd.CategoricalDtype):
        x, below, note = _place_classes(ax, values, attribution, points, width)
        notes.append(note)
    else:
        x = values.to_numpy()
        ax.ticklabel_format(axis="x", useOffset=False, scilimits=(-4, 7))
        if not known.all():
            edge = ax.get_yaxis_transform()
            missing = attribution[~known]
            ax.plot(0 * missing + 0.012, missing, "_", color="#777777", transform=edge)
            notes.append(f"Dashes at the left edge: the {len(missing):,} points with no value.")
    entries = _draw_dots(ax, x, attribution, shades, labels.get(str(colour), str(colour)))
    ax.axhline(0, color=INK, linewidth=0.8, zorder=1)
    ax.grid(axis="y", color=canvas.FAINT, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(canvas.wrapped(labels.get(feature, feature), 70), **LABEL)
    ax.set_ylabel(canvas.wrapped(f"Attribution to {output}"), **LABEL)
    if entries:
        notes.append(f"Colours: {labels.get(str(colour), colour)}.")
    caption = canvas.paragraphs([" ".join(notes)], width)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, entries, "", width)
    if is_new:
        lines = len(caption) + canvas.legend_shape(entries, width)[0]
        ax.figure.figure.set_figheight(_HEIGHT + below + LINE * lines + 0.7)
    return ax


def _values(points: PointValues, name: str) -> pd.Series:
    """Of a feature, or else of a column: floats or categories."""
    if name not in points.features:
        if name not in (columns := point_arrays(points.result)):
            raise unknown("feature or column", name, [*points.features, *columns])
        values = column(points.result, name)[points.kept].reset_index(drop=True)
        is_number = values.dtype.kind in "iuf"
        return values.astype(float) if is_number else values.mask(values == "").astype("category")
    values = pd.Series(points.feature_values(points.number(name)))
    if values.isna().all():
        raise PatchimpError(
            f"{name!r} has no single value at these points, as happens for a group of features. "
            "Choose a feature that is in no group, or see the group with plot or plot_map."
        )
    if name not in points.classes:
        return values
    names = dict(enumerate(points.classes[name]))
    return values.map(names).astype(pd.CategoricalDtype(list(dict.fromkeys(names.values()))))


def _place_classes(
    ax: Axes, values: pd.Series, attribution: np.ndarray, points: PointValues, width: float
) -> tuple[np.ndarray, float, str]:
    """Each point's x in its class's heap, the inches that the names take, and a note."""
    codes, names = values.cat.codes.to_numpy(), [*values.cat.categories, "(missing)"]
    codes = np.where(codes < 0, len(names) - 1, codes)
    shown, weights = commonest(codes, _MOST_CLASSES), points.result["weight"].values[points.kept]
    x, bin_width = np.full(len(codes), np.nan), np.ptp(attribution) / 70
    for place, code in enumerate(shown):
        own = codes == code
        x[own] = place + swarm(attribution[own], bin_width, 0.04 * len(shown) / width)
        mean = np.average(attribution[own], weights=weights[own])
        ax.plot([place - 0.3, place + 0.3], [mean, mean], color=INK, linewidth=1.2, zorder=4)
    room = int(0.9 * width / len(shown) / LETTER)
    ticks = [canvas.wrapped(names[code], max(room, 2)) for code in shown]
    turned: dict[str, Any] = {}
    longest = LINE * max(tick.count("\n") for tick in ticks)
    if any("…" in tick for tick in ticks) or any(
        len(word) >= room for code in shown for word in names[code].split()
    ):
        ticks = [canvas.shortened(names[code], 28) for code in shown]
        longest = 0.8 * LETTER * max(map(len, ticks))
        angle = 45 if len(ticks) <= 20 else 90
        turned = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(ticks)), ticks, **turned, **PLAIN)
    ax.set_xlim(-0.6, len(ticks) - 0.4)
    total = len(np.unique(codes))
    some = f"The {len(shown)} commonest of {total:,} classes. " * (len(shown) < total)
    return x, longest, f"{some}Lines: the mean of each class."


def _draw_dots(
    ax: Axes, x: np.ndarray, y: np.ndarray, shades: pd.Series | None, name: str
) -> dict[str, Any]:
    """Returns the legend's entries."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(x)))
    look: dict[str, Any] = {
        "s": np.clip(220 / np.sqrt(len(x)), 2, 18),
        "linewidths": 0,
        "zorder": 3,
    }
    look["rasterized"] = len(x) > 5000
    x, y = x[order], y[order]
    if shades is None:
        opacity = np.clip(40 / np.sqrt(len(x)), 0.15, 0.85)
        ax.scatter(x, y, color=style(0)["color"], alpha=opacity, **look)
        return {}
    if not isinstance(shades.dtype, pd.CategoricalDtype):
        values = shades.to_numpy()[order]
        low, high = bulk(values)
        look |= {"cmap": value_colours(), "vmin": low, "vmax": high, "plotnonfinite": True}
        add_colour_bar(
            ax, ax.scatter(x, y, c=values, **look), name, extend=beyond(values, low, high)
        )
        return {}
    codes = shades.cat.codes.to_numpy()[order]
    shown = commonest(codes, 10)
    colours = dict(zip(shown, feature_colours(len(shown)), strict=True))
    inks, entries = class_colours(codes, colours, list(map(str, shades.cat.categories)))
    ax.scatter(x, y, c=inks, **look)
    return entries
