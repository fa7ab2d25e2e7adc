"""Many rankings at once, such as those of fifty species: a row for each, a column per feature."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.canvas import LINE_HEIGHT, LITERAL_TEXT, NEAR_BLACK, DisplayOptions
from patchimp._report.plots.colours import add_colour_bar, signed_colours
from patchimp._report.plots.series import Series, side_by_side

_MOST_ALONG_A_SIDE = 1000
_CELL_WIDTH, _CELL_HEIGHT = 0.19, 0.14


def draw_heat_map(
    all_series: Sequence[Series], top: int | None, ci: float | None, display: DisplayOptions
) -> Axes:
    """Draw importances as coloured cells: a row for each series, a column for each feature.

    The ``top`` features on average come first. With ``ci``, a dot marks an interval above 0.
    """
    importance = side_by_side(all_series, "importance").T  # (series, feature)
    features = importance.mean().sort_values(ascending=False, kind="stable").index[:top]
    if max(len(all_series), len(features)) > _MOST_ALONG_A_SIDE:
        raise PatchimpError(
            f"A heat map holds at most {_MOST_ALONG_A_SIDE:,} rows or columns, and this one would "
            f"have {len(all_series):,} by {len(features):,}. Lower `top`, or narrow the result."
        )
    row_names = [canvas.shortened(series.name) for series in all_series]
    column_names = [canvas.shortened(display.name_of(feature)) for feature in features]
    width = display.width(max(3.2, _CELL_WIDTH * len(features)))
    height = max(2, _CELL_HEIGHT * len(all_series))
    key_sentences = _caption_key(all_series, ci, importance[features], importance.shape[1])
    caption = display.caption_lines(captions.description(all_series) + key_sentences, width)
    room_left, room_above = canvas.widest_line(row_names), canvas.widest_line(column_names)
    ax = display.axes(
        width + room_left + 1.2, height + room_above + LINE_HEIGHT * len(caption) + 0.4
    )

    values = importance[features].to_numpy(float)  # (series, feature)
    limit = np.nanmax(np.abs(values), initial=0) or 1
    colours = signed_colours()
    image = ax.imshow(values, colours, vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
    label = canvas.wrapped(captions.axis_label(all_series), int(13 * min(height, 3)) + 4)
    bar = add_colour_bar(ax, image, label="", shrink=min(1, 3 / height))
    bar.set_label(label, **canvas.LABEL_STYLE)
    bar.ax.set_ylim(np.nanmin(values, initial=0), np.nanmax(values, initial=0) or limit)
    if ci is not None:
        lower_ends = side_by_side(all_series, "ci_low").T[features].to_numpy()
        rows, columns = np.nonzero(lower_ends > 0)
        dot_colours = np.where(values[rows, columns] > 0.6 * limit, "white", NEAR_BLACK)
        ax.scatter(columns, rows, s=5, c=dot_colours.tolist() or None, linewidths=0)
    _draw_frame(ax, row_names, column_names)
    canvas.add_caption(ax, caption, has_x_label=False)
    canvas.add_heading(ax, {}, captions.in_sample_alert(all_series), width, lift=room_above)
    return ax


def _draw_frame(ax: Axes, row_names: list[str], column_names: list[str]) -> None:
    """Name the rows and columns, and part the cells by white lines."""
    ax.xaxis.tick_top()
    ax.set_xticks(range(len(column_names)), column_names, rotation=90, **LITERAL_TEXT)
    ax.set_yticks(range(len(row_names)), row_names, **LITERAL_TEXT)
    ax.tick_params(length=0)
    right, bottom = len(column_names) - 0.5, len(row_names) - 0.5
    ax.vlines(np.arange(-0.5, right + 1), -0.5, bottom, color="white", linewidth=0.6)
    ax.hlines(np.arange(-0.5, bottom + 1), -0.5, right, color="white", linewidth=0.6)
    ax.set(xlim=(-0.5, right), ylim=(bottom, -0.5))
    ax.spines[:].set_visible(False)


def _caption_key(
    all_series: Sequence[Series], ci: float | None, shown: pd.DataFrame, feature_count: int
) -> list[str]:
    """Say what the colours and the dots are. ``shown`` holds (series, feature) importances."""
    sentences = []
    if shown.shape[1] < feature_count:
        noun = all_series[0].kind.ranked_noun
        sentences.append(
            f"The top {shown.shape[1]} of {feature_count:,} {noun}, by their mean over the rows."
        )
    if any(series.model_count > 1 for series in all_series):
        sentences.append(f"Colours: {captions.models_words(all_series)}.")
    if shown.isna().any(axis=None):
        sentences.append("Grey: no value.")
    if ci is not None:
        sentences.append(f"Dots: above 0 over the whole {captions.interval_words(all_series, ci)}.")
    return sentences
