"""The interactions of one result as half a matrix, with a square for each pair of features."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from patchimp._report.contents import settings_of
from patchimp._report.kinds.interactions.kind import pair_name
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import (
    LINE_HEIGHT,
    LITERAL_TEXT,
    NEAR_BLACK,
    SMALL_FONT,
    DisplayOptions,
)
from patchimp._report.plots.captions import axis_label, description, models_words
from patchimp._report.plots.colours import add_colour_bar
from patchimp._report.plots.series import Series

_SMALLEST_SQUARE, _LARGEST_SQUARE = 0.2, 0.7  # in inches
_USUAL_SIDE = 3.6  # of the matrix, in inches
_ROOMY_SQUARE = 0.39  # the least that has room for a number, and for a name on two lines
_LONGEST_LINE = 36  # of a name, in letters
_MOST_DECIMALS = 3


def draw_pair_matrix(series: Series, top: int | None, display: DisplayOptions) -> Axes:
    """Draw the interactions among the ``top`` features as the lower half of a matrix.

    The features of the strongest pairs come first. Sizes are in inches.
    """
    table = series.table
    all_features = pd.unique(table[["first", "second"]].to_numpy().ravel())
    features = all_features[: top and max(top, 2)]
    first_by_second = table.pivot(index="first", columns="second", values="importance")
    first_by_second = first_by_second.reindex(index=features, columns=features)
    # The first feature has no partner before it, and the last has none after.
    # (feature, feature)
    values = first_by_second.fillna(first_by_second.T).to_numpy(float)[1:, :-1]
    values = np.where(np.tri(len(values), dtype=bool), values, np.nan)

    square_side = np.clip(_USUAL_SIDE / len(values), _SMALLEST_SQUARE, _LARGEST_SQUARE)
    matrix_side = display.width(square_side * len(values))
    has_roomy_squares = matrix_side / len(values) >= _ROOMY_SQUARE
    tick_labels = [_tick_label(display.name_of(feature), has_roomy_squares) for feature in features]
    sentences = description([series]) + _caption_key(series, len(features))
    caption = display.caption_lines(sentences, max(matrix_side, 2.4))
    room_for_names = canvas.widest_line(tick_labels) + 0.3
    height = max(matrix_side, 2.1) + 0.72 * room_for_names + LINE_HEIGHT * len(caption) + 0.2
    ax = display.axes(max(matrix_side, 2.4) + room_for_names + 1, height)

    strongest = np.nanmax(values, initial=0) or 1
    square_bounds = np.arange(len(values) + 1) - 0.5
    squares = ax.pcolormesh(
        square_bounds,
        square_bounds,
        values,
        vmin=0,
        vmax=strongest,
        cmap=_colours(),
        edgecolors="white",
        linewidth=0.8,
    )
    add_colour_bar(ax, squares, axis_label([series]), shrink=min(1, 2.8 / matrix_side))
    if has_roomy_squares:
        _write_numbers(ax, values, strongest)
    _draw_frame(ax, tick_labels)
    canvas.add_caption(ax, caption)
    return ax


def with_pair_labels(all_series: Sequence[Series], labels: Mapping[str, str]) -> dict[str, str]:
    """Add to the features' labels one for each pair, which is made of those of its two."""
    of_pairs = {}
    for table in (ranked.table for ranked in all_series):
        for pair, first, second in table[["first", "second"]].itertuples():
            first_label, second_label = labels.get(first, first), labels.get(second, second)
            if len(pair_name(first_label, second_label)) > _LONGEST_LINE:
                first_label += "\n"  # so that each name starts a line, and neither is cut off
            of_pairs[pair] = pair_name(first_label, second_label)
    return of_pairs | dict(labels)


def _tick_label(name: str, has_two_lines: bool) -> str:
    """Fit a feature's name beside its row of squares."""
    if has_two_lines:
        return canvas.wrapped(canvas.shortened(name, 2 * _LONGEST_LINE - 6), _LONGEST_LINE)
    return canvas.shortened(name, _LONGEST_LINE + 12)


def _colours() -> ListedColormap:
    """Return a scale that darkens evenly, and whose palest colour still shows on white paper."""
    return ListedColormap(colormaps["Blues"](np.linspace(0.06, 1, 256)))


def _write_numbers(ax: Axes, values: np.ndarray, strongest: float) -> None:
    """Write each square's value, to the second digit of the strongest, if that is short enough."""
    decimals = max(1 - int(np.floor(np.log10(strongest))), 0)
    if decimals > _MOST_DECIMALS or strongest >= 1e4:
        return
    for row, column in np.argwhere(~np.isnan(values)):
        value = values[row, column]
        text_colour = "white" if value > 0.55 * strongest else NEAR_BLACK
        number = f"{value:.{decimals}f}"
        ax.text(
            column, row, number, color=text_colour, size=SMALL_FONT - 1, ha="center", va="center"
        )


def _draw_frame(ax: Axes, tick_labels: list[str]) -> None:
    """Name the rows and the columns, from the names of all the features."""
    places = range(len(tick_labels) - 1)
    ax.set_xticks(
        places, tick_labels[:-1], rotation=45, ha="right", rotation_mode="anchor", **LITERAL_TEXT
    )
    ax.set_yticks(places, tick_labels[1:], **LITERAL_TEXT)
    ax.tick_params(length=0)
    ax.set(aspect="equal", anchor="NE", ylim=(len(places) - 0.5, -0.5))
    ax.spines[:].set_visible(False)


def _caption_key(series: Series, shown_count: int) -> list[str]:
    """Say which features are shown, and how any models were put together."""
    sentences = []
    screened_count = len(settings_of(series.result).get("channels", ()))
    if shown_count < screened_count:
        sentences.append(f"The pairs of {shown_count} of {screened_count:,} features.")
    if series.result.sizes["model"] > 1:
        sentences.append(f"Colours: {models_words([series])}.")
    return sentences
