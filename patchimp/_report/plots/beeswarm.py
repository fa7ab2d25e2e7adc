"""A row for each feature, with a dot for each point's attribution, coloured by its value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgba

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import names, output_of
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.bars import ROWS_WITH_ONE_SCALE, draw_rows
from patchimp._report.plots.canvas import LABEL_STYLE, LINE_HEIGHT, SMALL_FONT, DisplayOptions
from patchimp._report.plots.colours import add_colour_bar, central_range, value_colours
from patchimp._report.plots.series import Series, TopFeatures, qualified
from patchimp._report.point_values import PointValues

_MOST_PANELS, _MOST_ROWS = 12, 1000
_MOST_DOTS_IN_A_ROW, _MOST_DOTS = 4000, 150_000
_WIDTH_ALONE, _WIDTH_AMONG_OTHERS = 4.6, 2.3  # of a panel
_DOT_SPACING = 0.026  # between the dots of a heap
_WITHOUT_SCALE = "#009E73"  # for a group or a feature of classes, which has no low and high


class _PanelSize(NamedTuple):
    """What a panel has for its dots."""

    width: float
    row_height: float
    dots_in_a_row: int


class _Dots(NamedTuple):
    """The dots of a panel. Each array is (row, dot)."""

    x: np.ndarray
    y: np.ndarray
    shades: np.ndarray
    """From 0 for a low value of the feature to 1 for a high one, or NaN for none."""

    @property
    def has_colour_scale(self) -> np.ndarray:
        """Whether each feature's row has any value to colour its dots by."""
        return np.isfinite(self.shades).any(axis=1)


def draw_beeswarm(all_series: Sequence[Series], top: int | None, display: DisplayOptions) -> Axes:
    """Draw a panel of the ``top`` features for each series and class, and return the first."""
    series_of_panels, top_features = _by_class(all_series), TopFeatures.of(all_series, top)
    _check_size(len(series_of_panels), len(top_features.features), display)
    tick_labels = [
        canvas.wrapped(display.name_of(feature), letters=36) for feature in top_features.features
    ]
    panel_size = _panel_size(len(series_of_panels), tick_labels, display)
    output_names = [output_of(panel.result) for panel in series_of_panels]
    if display.ax is None:
        figure_width = panel_size.width * len(series_of_panels) + _width_beside_panels(tick_labels)
        shares_x_axis = len(set(output_names)) == 1 or len(all_series) == 1
        figure = canvas.new_figure(figure_width, 4)
        axes = list(
            figure.subplots(1, len(series_of_panels), sharex=shares_x_axis, squeeze=False)[0]
        )
    else:
        figure, axes = display.ax.figure.figure, [display.ax]

    points_of_panels = [PointValues(panel.result) for panel in series_of_panels]
    dots_of_panels = [
        _dots(points, top_features.features, panel_size) for points in points_of_panels
    ]
    letters_per_line = int(panel_size.width * 15) + 5
    for ax, panel, dots, output_name in zip(
        axes, series_of_panels, dots_of_panels, output_names, strict=True
    ):
        _draw_dots(canvas.styled(ax), dots)
        draw_rows(ax, tick_labels, len(tick_labels) > ROWS_WITH_ONE_SCALE)
        ax.tick_params(labelleft=ax is axes[0])
        ax.locator_params(axis="x", nbins=int(panel_size.width * 1.2) + 2)
        ax.set_xlabel(
            canvas.wrapped(f"Attribution to {output_name}", letters_per_line), **LABEL_STYLE
        )
        ax.set_title(canvas.wrapped(panel.name, letters_per_line), **LABEL_STYLE)
    rows_height = panel_size.row_height * len(tick_labels)
    if any(dots.has_colour_scale.any() for dots in dots_of_panels):
        _add_low_to_high_bar(axes[-1], shrink=min(1, 2.6 / rows_height))

    sentences = captions.description(all_series) + _caption_key(
        all_series, top_features, dots_of_panels
    )
    if max(points.is_kept.sum() for points in points_of_panels) > panel_size.dots_in_a_row:
        sentences.append(
            f"Each row shows {panel_size.dots_in_a_row:,} points, evenly spaced in rank from "
            "the least to the most."
        )
    caption = display.caption_lines(sentences, panel_size.width * len(series_of_panels))
    if len(axes) == 1:
        canvas.add_caption(axes[0], caption)
    else:
        canvas.add_figure_caption(figure, caption)
    if display.ax is None:
        title_lines = canvas.most_lines(ax.get_title() for ax in axes)
        figure.set_figheight(
            max(1.3, rows_height) + LINE_HEIGHT * (len(caption) + 2 * title_lines) + 0.75
        )
    return axes[0]


def swarm(values: np.ndarray, bin_width: float, spacing: float) -> np.ndarray:
    """Return sideways offsets, within ±0.4, that keep dots of like value from overlapping.

    The (dot,) ``values`` in one bin of ``bin_width`` make a heap, whose dots are ``spacing`` apart
    if they fit.
    """
    bins = np.rint(values / (bin_width or 1))
    # The order within a heap is random, so that its shape says nothing of its colours.
    order = np.lexsort((np.random.default_rng(0).random(len(bins)), bins))
    first_of_heap = np.searchsorted(bins[order], bins[order])
    place_in_heap = np.empty(len(bins))
    place_in_heap[order] = np.arange(len(bins)) - first_of_heap
    steps_from_middle = np.ceil(place_in_heap / 2) * (-1) ** place_in_heap  # 0, -1, 1, -2, ...
    return steps_from_middle * min(spacing, 0.4 / np.abs(steps_from_middle).max(initial=1))


def _by_class(all_series: Sequence[Series]) -> list[Series]:
    """Give each class a series of its own, as their attributions cannot be summed."""
    panels = []
    for series in all_series:
        if "label" not in series.result.dims:
            panels.append(series)
            continue
        for number, label in enumerate(names(series.result, "label")):
            of_class = series.result.isel(label=number)
            panels.append(series._replace(name=qualified(series.name, label), result=of_class))
    return panels


def _check_size(panel_count: int, row_count: int, display: DisplayOptions) -> None:
    """Refuse a beeswarm with more panels, or more rows of features, than can be drawn."""
    holder, most_panels = ("a figure", _MOST_PANELS) if display.ax is None else ("`ax`", 1)
    if panel_count > most_panels:
        raise PatchimpError(
            f"This beeswarm would have {panel_count:,} panels, and {holder} holds {most_panels}. "
            "Choose a target or a class with `target`, narrow the result, or pass kind='bar'."
        )
    if row_count > _MOST_ROWS:
        raise PatchimpError(f"A beeswarm holds at most {_MOST_ROWS:,} rows. Lower `top`.")


def _width_beside_panels(tick_labels: list[str]) -> float:
    """Return the width that the features' names and the colour bar take."""
    return 1.08 * canvas.widest_line(tick_labels) + 1


def _panel_size(panel_count: int, tick_labels: list[str], display: DisplayOptions) -> _PanelSize:
    """Return a panel's width and row height in inches, and the most dots in one of its rows."""
    width_if_alone = min(_WIDTH_ALONE, canvas.PAGE_WIDTH - _width_beside_panels(tick_labels))
    width = display.width(width_if_alone if panel_count == 1 else _WIDTH_AMONG_OTHERS)
    if display.ax is None:
        row_height = max(
            np.clip(5.6 / len(tick_labels), 0.19, 0.4), 0.14 * canvas.most_lines(tick_labels)
        )
    else:
        row_height = display.ax.bbox.height / display.ax.figure.dpi / len(tick_labels)
    dots_in_a_row = np.clip(
        _MOST_DOTS // (len(tick_labels) * panel_count), 200, _MOST_DOTS_IN_A_ROW
    )
    return _PanelSize(width, float(row_height), int(dots_in_a_row))


def _dots(points: PointValues, features: list[str], panel_size: _PanelSize) -> _Dots:
    """Place and shade a dot for each point's Shapley value, in a row for each feature.

    ``features`` are the figure's, of which this result may lack some. If there are too many points,
    dots are taken at evenly spaced ranks. ``x``, ``y`` and ``shades`` are (row, dot), and a shade
    runs from 0 for a low value of the feature to 1 for a high one.
    """
    figure_rows = [row for row, feature in enumerate(features) if feature in points.features]
    feature_numbers = [points.feature_number(features[row]) for row in figure_rows]
    attribution = points.mean(feature=feature_numbers)  # (point, feature)
    feature_values = points.feature_values(feature_numbers)
    dot_count = min(panel_size.dots_in_a_row, len(attribution))
    ranks = np.linspace(0, len(attribution) - 1, dot_count).round().astype(int)
    ranks = np.random.default_rng(0).permutation(ranks)  # so that no colour is always on top
    bin_width = (
        np.ptp(attribution) * _DOT_SPACING * 1.5 / panel_size.width if attribution.size else 0
    )

    x, y, shades = np.full((3, len(figure_rows), dot_count), np.nan)
    for position, row in enumerate(figure_rows):
        shown_points = np.argsort(attribution[:, position], kind="stable")[ranks]  # positions
        x[position] = attribution[shown_points, position]
        y[position] = row + swarm(x[position], bin_width, _DOT_SPACING / panel_size.row_height)
        if features[row] not in points.classes_by_feature:
            low, high = central_range(feature_values[:, position])
            shades[position] = (feature_values[shown_points, position] - low) / (high - low)
    return _Dots(x, y, shades.clip(0, 1))


def _draw_dots(ax: Axes, dots: _Dots) -> None:
    """Draw a beeswarm's dots, coloured by their feature's value, or plainly if it has none."""
    colours = value_colours()(dots.shades)  # (row, dot, 4)
    colours[~dots.has_colour_scale] = to_rgba(_WITHOUT_SCALE, alpha=0.7)
    ax.scatter(
        dots.x.ravel(),
        dots.y.ravel(),
        c=colours.reshape(-1, 4),
        s=np.clip(200 / np.sqrt(dots.x.shape[1]), 4, 13),
        linewidths=0,
        rasterized=dots.x.size > 5000,
        zorder=3,
    )


def _add_low_to_high_bar(ax: Axes, shrink: float) -> None:
    """Add the colour bar of feature values, at the fraction ``shrink`` of the axes' height."""
    bar = add_colour_bar(ax, ScalarMappable(cmap=value_colours()), "Feature value", shrink=shrink)
    bar.set_ticks([0, 1], labels=["Low", "High"])
    bar.ax.tick_params(length=0)
    bar.ax.yaxis.labelpad = -2 * SMALL_FONT
    bar.ax.spines[:].set_visible(False)


def _caption_key(
    all_series: Sequence[Series], top_features: TopFeatures, all_dots: Sequence[_Dots]
) -> list[str]:
    """Return the caption's sentences on how the rows were chosen, and what the dots are."""
    first = all_series[0]
    order = "SAGE" if first.kind.uses_target(first.result) else "mean absolute attribution"
    sentences = [*top_features.sentences, f"Ranked by {order}."]
    if any(captions.has_folds(series.result) for series in all_series):
        sentences.append("A dot is one point, as its own fold explains it.")
    elif any(series.model_count > 1 for series in all_series):
        sentences.append("A dot is the mean of the models at one point.")
    has_colour_scale = np.concatenate([dots.has_colour_scale for dots in all_dots])
    if has_colour_scale.any() and not has_colour_scale.all():
        sentences.append("Green: a group or classes, which have no low and high.")
    if any(np.isnan(dots.shades[dots.has_colour_scale]).any() for dots in all_dots):
        sentences.append("Grey: a missing value.")
    return sentences
