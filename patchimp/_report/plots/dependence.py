"""A feature's attribution against its value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.columns import column, point_arrays
from patchimp._core.errors import PatchimpError, unknown
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.beeswarm import swarm
from patchimp._report.plots.canvas import (
    LABEL_STYLE,
    LETTER_WIDTH,
    LINE_HEIGHT,
    LITERAL_TEXT,
    NEAR_BLACK,
    DisplayOptions,
    LegendEntries,
    Style,
)
from patchimp._report.plots.colours import (
    add_colour_bar,
    central_range,
    class_colours,
    colour_bar_arrows,
    commonest,
    style,
    value_colours,
)
from patchimp._report.point_values import PointValues

_WIDTH, _HEIGHT = 4.4, 3.0  # of the axes, in inches
_MOST_CLASSES = 40


class _DotPlaces(NamedTuple):
    """Where the dots lie along x, once that axis has been drawn."""

    x: np.ndarray  # (point,); NaN for one that has no dot
    extra_label_height: float  # beyond the usual line
    sentences: list[str]  # for the caption


def plot_dependence(
    result: xr.Dataset,
    feature: str,
    *,
    colour: str | None = None,
    target: str | None = None,
    family: str | None = None,
    labels: Mapping[str, str] | None = None,
    caption: bool = True,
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
    caption : bool
        Whether to write the method, the sample and the meaning of the marks under the figure.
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
    display = DisplayOptions.of(labels, ax, caption)
    points = PointValues.of(result, target, family, "A dependence figure")
    output_name, feature = captions.one_output(points.result), str(feature)
    attribution = points.mean(feature=points.feature_number(feature))  # (point,)
    values = _values(points, feature)
    colour_values = None if colour is None else _values(points, str(colour))

    width = display.width(_WIDTH)
    ax = display.axes(width + (0.8 if colour is None else 1.6), 4)
    if _are_classes(values):
        weights = points.result["weight"].values[points.is_kept]
        dot_places = _place_classes(ax, values, attribution, weights, width)
    else:
        dot_places = _place_numbers(ax, values.to_numpy(), attribution)
    colour_name = display.name_of(str(colour))
    legend_entries = _draw_dots(ax, dot_places.x, attribution, colour_values, colour_name)
    ax.axhline(0, color=NEAR_BLACK, linewidth=0.8, zorder=1)
    ax.grid(axis="y", color=canvas.FAINT_GREY, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(canvas.wrapped(display.name_of(feature), letters=70), **LABEL_STYLE)
    ax.set_ylabel(canvas.wrapped(f"Attribution to {output_name}"), **LABEL_STYLE)

    sentences = [captions.source_of(points.result), *_error_sentences(points, feature, attribution)]
    sentences += dot_places.sentences
    if legend_entries:
        sentences.append(f"Colours: {colour_name}.")
    lines = display.caption_lines(sentences, width)
    canvas.add_caption(ax, lines)
    canvas.add_heading(ax, legend_entries, alert="", width=width)
    if display.ax is None:
        legend_rows, _ = canvas.legend_shape(legend_entries, width)
        text_height = dot_places.extra_label_height + LINE_HEIGHT * (len(lines) + legend_rows)
        ax.figure.figure.set_figheight(_HEIGHT + text_height + 0.7)
    return ax


def _are_classes(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def _values(points: PointValues, name: str) -> pd.Series:
    """Return the floats or categories of a feature at the points, or else those of a column."""
    if name not in points.features:
        columns = point_arrays(points.result)
        if name not in columns:
            raise unknown("feature or column", name, [*points.features, *columns])
        values = column(points.result, name)[points.is_kept].reset_index(drop=True)
        are_numbers = values.dtype.kind in "iuf"
        return values.astype(float) if are_numbers else values.mask(values == "").astype("category")
    values = pd.Series(points.feature_values(points.feature_number(name)))
    if values.isna().all():
        raise PatchimpError(
            f"{name!r} has no single value at these points, as happens for a group of features. "
            "Choose a feature that is in no group, or see the group with plot or plot_map."
        )
    if name not in points.classes_by_feature:
        return values
    classes = points.classes_by_feature[name]
    return values.map(dict(enumerate(classes))).astype(
        pd.CategoricalDtype(list(dict.fromkeys(classes)))
    )


def _error_sentences(points: PointValues, feature: str, attribution: np.ndarray) -> list[str]:
    """Give a sentence on the standard error of one feature's Shapley values, unless it is nil.

    ``attribution`` holds those values at each point.
    """
    error = np.median(points.mean("attribution_se", points.feature_number(feature)))
    if not error > 1e-4 * np.abs(attribution).max():
        return []
    at_most = " at most" if points.result.sizes["model"] > 1 else ""
    return [f"The median standard error of a dot is{at_most} {error:.2g}."]


def _place_numbers(ax: Axes, values: np.ndarray, attribution: np.ndarray) -> _DotPlaces:
    """Return the dots' x, which are the feature's (point,) values, and any words for the caption.

    The attributions of points that have no value are drawn here, as dashes at the left edge.
    """
    ax.ticklabel_format(axis="x", useOffset=False, scilimits=(-4, 7))
    without_value = attribution[np.isnan(values)]
    if not without_value.size:
        return _DotPlaces(x=values, extra_label_height=0, sentences=[])
    near_edge = np.full(len(without_value), 0.012)
    ax.plot(near_edge, without_value, "_", color="#777777", transform=ax.get_yaxis_transform())
    sentence = f"Dashes at the left edge: the {len(without_value):,} points with no value."
    return _DotPlaces(x=values, extra_label_height=0, sentences=[sentence])


def _place_classes(
    ax: Axes, values: pd.Series, attribution: np.ndarray, weights: np.ndarray, width: float
) -> _DotPlaces:
    """Heap the dots of each class about its tick, and draw the class's mean.

    ``values`` holds each point's class, and ``width`` is the axes' in inches. Return the dots' x,
    the inches that the classes' names add, and sentences for the caption.
    """
    class_names = [*map(str, values.cat.categories), "(missing)"]
    codes = values.cat.codes.to_numpy()
    codes = np.where(codes < 0, len(class_names) - 1, codes)
    shown_codes = commonest(codes, _MOST_CLASSES)
    x = np.full(len(codes), np.nan)
    bin_width, dot_step = np.ptp(attribution) / 70, 0.04 * len(shown_codes) / width
    for place, code in enumerate(shown_codes):
        is_member = codes == code
        x[is_member] = place + swarm(attribution[is_member], bin_width, dot_step)
        mean = np.average(attribution[is_member], weights=weights[is_member])
        ax.plot([place - 0.3, place + 0.3], [mean, mean], color=NEAR_BLACK, linewidth=1.2, zorder=4)
    extra_label_height = _name_classes(ax, [class_names[code] for code in shown_codes], width)

    sentences, class_count = ["Lines: the mean of each class."], len(np.unique(codes))
    if len(shown_codes) < class_count:
        sentences.insert(0, f"The {len(shown_codes)} commonest of {class_count:,} classes.")
    return _DotPlaces(x, extra_label_height, sentences)


def _name_classes(ax: Axes, class_names: list[str], width: float) -> float:
    """Name each class on an x axis of ``width`` inches, and return the height that this adds.

    The names are turned if their words do not fit side by side.
    """
    letters = int(0.9 * width / len(class_names) / LETTER_WIDTH)
    tick_labels = [canvas.wrapped(name, max(letters, 2)) for name in class_names]
    has_long_word = any(len(word) >= letters for name in class_names for word in name.split())
    ax.set_xlim(-0.6, len(tick_labels) - 0.4)
    if not has_long_word and not any("…" in tick for tick in tick_labels):
        ax.set_xticks(range(len(tick_labels)), tick_labels, **LITERAL_TEXT)
        return LINE_HEIGHT * (canvas.most_lines(tick_labels) - 1)
    tick_labels = [canvas.shortened(name, letters=28) for name in class_names]
    turned: Style = {"ha": "right", "va": "center", "rotation_mode": "anchor"}
    ax.set_xticks(
        range(len(tick_labels)),
        tick_labels,
        rotation=45 if len(tick_labels) <= 20 else 90,
        **turned,
        **LITERAL_TEXT,
    )
    return 0.8 * canvas.widest_line(tick_labels)


def _draw_dots(
    ax: Axes, x: np.ndarray, y: np.ndarray, colour_values: pd.Series | None, colour_name: str
) -> LegendEntries:
    """Draw the dots in a random order, with any colour bar, and return any legend's entries."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(x)))
    size = np.clip(220 / np.sqrt(len(x)), 2, 18)
    mark_style: Style = {"s": size, "linewidths": 0, "zorder": 3, "rasterized": len(x) > 5000}
    x, y = x[order], y[order]
    if colour_values is None:
        opacity = np.clip(40 / np.sqrt(len(x)), 0.15, 0.85)
        ax.scatter(x, y, color=style(0)["color"], alpha=opacity, **mark_style)
        return {}
    if _are_classes(colour_values):
        class_names = list(map(str, colour_values.cat.categories))
        colours = class_colours(colour_values.cat.codes.to_numpy()[order], class_names)
        ax.scatter(x, y, c=colours.rgba, **mark_style)
        return colours.entries
    values_to_colour = colour_values.to_numpy()[order]
    low, high = central_range(values_to_colour)
    dots = ax.scatter(
        x,
        y,
        c=values_to_colour,
        cmap=value_colours(),
        vmin=low,
        vmax=high,
        plotnonfinite=True,
        **mark_style,
    )
    add_colour_bar(ax, dots, colour_name, extend=colour_bar_arrows(values_to_colour, low, high))
    return {}
