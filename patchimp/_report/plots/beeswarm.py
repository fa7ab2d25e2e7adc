"""A row for each feature, with a dot for each point's attribution, coloured by its value."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import names, output_of
from patchimp._report.plots import canvas
from patchimp._report.plots.bars import ROWS_WITH_ONE_SCALE, draw_rows, leading_features
from patchimp._report.plots.canvas import LABEL, LINE, SMALL
from patchimp._report.plots.captions import description
from patchimp._report.plots.colours import add_colour_bar, bulk, value_colours
from patchimp._report.plots.series import Series, metric_of, qualified
from patchimp._report.point_values import PointValues

_MOST_PANELS = 12
_MOST_DOTS_IN_A_ROW, _MOST_DOTS = 4000, 150_000
_WIDTH, _PANEL = 4.8, 2.3  # of the axes, in inches: alone, and among others
_DOT_STEP = 0.026  # between the dots of a heap, in inches


def by_class(series: Sequence[Series]) -> list[Series]:
    """A panel for each class, as their attributions cannot be summed."""
    panels = []
    for one in series:
        if "label" not in one.result.dims:
            panels.append(one)
            continue
        for number, label in enumerate(names(one.result, "label")):
            of_class = one.result.isel(label=number)
            panels.append(one._replace(name=qualified(one.name, label), result=of_class))
    return panels


def draw_beeswarm(
    series: Sequence[Series], top: int | None, labels: Mapping[str, str], ax: Axes | None
) -> Axes:
    """A panel for each series and class. Returns the first."""
    panels = by_class(series)
    if len(panels) > (most := _MOST_PANELS if ax is None else 1):
        raise PatchimpError(
            f"This beeswarm would have {len(panels):,} panels, and "
            f"{'a figure' if ax is None else '`ax`'} holds {most}. Choose a target or a class "
            "with `target`, narrow the result, or pass kind='bar'."
        )
    features, total = leading_features(series, top)
    ticks = [canvas.wrapped(labels.get(name, name)) for name in features]
    lines = [tick.split("\n") for tick in ticks]
    row = max(np.clip(5.6 / len(ticks), 0.19, 0.4), 0.14 * max(map(len, lines)))
    width = canvas.width_of(ax, _WIDTH if len(panels) == 1 else _PANEL)
    outputs = [output_of(one.result) for one in panels]
    dots = min(_MOST_DOTS_IN_A_ROW, max(200, _MOST_DOTS // (len(features) * len(panels))))
    points = [PointValues(one.result) for one in panels]

    is_new, height = ax is None, max(1.3, row * len(ticks))
    if ax is None:
        left = 0.07 * max(len(line) for own in lines for line in own)
        figure = canvas.new_figure(width * len(panels) + left + 1, 4)
        same_units = len(set(outputs)) == 1 or (len(series) == 1 and len(panels) > 1)
        axes = list(figure.subplots(1, len(panels), sharex=same_units, squeeze=False)[0])
    else:
        axes, row = [ax], ax.bbox.height / ax.figure.dpi / len(ticks)
    has_grey, letters = False, int(width * 15) + 5
    for own, one, values, output in zip(axes, panels, points, outputs, strict=True):
        marks = _draw_panel(canvas.styled(own), values, features, dots, width, row)
        has_grey |= bool(np.ma.is_masked(marks.get_array()))
        draw_rows(own, ticks, len(ticks) > ROWS_WITH_ONE_SCALE)
        own.tick_params(labelleft=own is axes[0])
        own.locator_params(axis="x", nbins=int(width * 1.2) + 3)
        own.set_xlabel(canvas.wrapped(f"Attribution to {output}", letters), **LABEL)
        own.set_title(canvas.wrapped(one.name, letters), **LABEL)
    if any(np.ma.count(own.collections[0].get_array()) for own in axes):
        shrink = min(1, 2.6 / (row * len(ticks)))
        bar = add_colour_bar(axes[-1], marks, "Feature value", shrink=shrink)
        bar.set_ticks([0, 1], labels=["Low", "High"])
        bar.ax.tick_params(length=0)
        bar.ax.yaxis.labelpad = -2 * SMALL
        bar.outline.set_visible(False)

    key = _key(series, len(features), total, has_grey)
    if max(values.kept.sum() for values in points) > dots:
        key += f" Each row shows {dots:,} points, evenly spaced in rank from the least to the most."
    caption = canvas.paragraphs([f"{description(series)} {key}"], width * len(panels))
    if len(axes) == 1:
        canvas.add_caption(axes[0], caption)
    else:
        canvas.add_figure_caption(figure, caption)
    if is_new:
        titles = max(own.get_title().count("\n") + bool(own.get_title()) for own in axes)
        figure.set_figheight(height + LINE * (len(caption) + 2 * titles) + 0.75)
    return axes[0]


def swarm(values: np.ndarray, bin_width: float, step: float) -> np.ndarray:
    """Offsets, within ±0.4, that heap up dots of like value: ``step`` apart if there is room."""
    # In a random order, so that a heap's shape says nothing of its colours.
    bins = np.rint(values / (bin_width or 1))
    order = np.lexsort((np.random.default_rng(0).random(len(bins)), bins))
    rank = np.empty(len(bins))
    rank[order] = np.arange(len(bins)) - np.searchsorted(bins[order], bins[order])
    layers = np.ceil(rank / 2) * (-1) ** rank
    return layers * min(step, 0.4 / np.abs(layers).max(initial=1))


def _draw_panel(
    ax: Axes, points: PointValues, features: list[str], dots: int, width: float, row: float
) -> Any:
    rows = [number for number, name in enumerate(features) if name in points.features]
    chosen = [points.number(features[number]) for number in rows]
    attribution, values = points.mean(feature=chosen), points.feature_values(chosen)
    count = min(dots, len(attribution))
    ranks = np.linspace(0, len(attribution) - 1, count).round().astype(int)
    ranks = np.random.default_rng(0).permutation(ranks)  # no colour is always on top
    bin_width = np.ptp(attribution) * _DOT_STEP * 1.5 / width if attribution.size else 0
    x, y, shade = np.empty((3, len(rows), count))
    for at, number in enumerate(rows):
        shown = np.argsort(attribution[:, at], kind="stable")[ranks]
        x[at] = attribution[shown, at]
        y[at] = number + swarm(x[at], bin_width, _DOT_STEP / row)
        shade[at] = np.nan if features[number] in points.classes else _shades(values[:, at])[shown]
    return ax.scatter(
        x.ravel(),
        y.ravel(),
        c=shade.ravel(),
        s=np.clip(200 / np.sqrt(count), 4, 13),
        cmap=value_colours(),
        vmin=0,
        vmax=1,
        linewidths=0,
        plotnonfinite=True,
        rasterized=x.size > 5000,
        zorder=3,
    )


def _shades(values: np.ndarray) -> np.ndarray:
    """From 0 to 1 over the bulk of the values."""
    low, high = bulk(values)
    return np.clip((values - low) / (high - low), 0, 1)


def _key(series: Sequence[Series], shown: int, total: int, has_grey: bool) -> str:
    by = "mean absolute attribution" if metric_of(series) == "attribution" else "SAGE"
    parts = [
        f"The top {shown} of {total:,} features by {by}." if shown < total else f"Ranked by {by}."
    ]
    if any(one.result.sizes["model"] > 1 for one in series):
        parts.append("A dot is the mean of the models at one point.")
    if has_grey:
        parts.append("Grey: a group, a class or a missing value.")
    return " ".join(parts)
