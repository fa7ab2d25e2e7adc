"""Ranked bars with their intervals, and on request a mark for each model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import names
from patchimp._report.ensembles import sample_sd
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.canvas import (
    LABEL_STYLE,
    LINE_HEIGHT,
    LITERAL_TEXT,
    NEAR_BLACK,
    DisplayOptions,
)
from patchimp._report.plots.colours import style, tint
from patchimp._report.plots.series import Series, TopFeatures

ROWS_WITH_ONE_SCALE = 40  # a taller figure repeats its scale at the top
_MOST_BARS = 1000
_MOST_NAMED_MODELS = 6
_WIDTH = 4.4  # of the axes
# Bars get thinner before their rows grow beyond this, which fits a page.
_MOST_HEIGHT_OF_ROWS = 7.5
_FILLED_FRACTION = 0.78  # the share of a feature's row that its bars take
_GREY_UNDER_NAMED_MODELS = "#D5D9DD"


@dataclass(frozen=True)
class _BarPositions:
    """Where the bars of one series lie, in rows from the top."""

    y_by_feature: pd.Series
    thickness: float

    @property
    def y(self) -> np.ndarray:
        """The y of the middle of each bar, in rows from the top of the figure."""
        return self.y_by_feature.to_numpy()


def draw_bars(
    all_series: Sequence[Series],
    top: int | None,
    ci: float | None,
    each_model: bool,
    display: DisplayOptions,
    order_note: str = "",
) -> Axes:
    """Draw a row for each feature, with a bar for each series.

    It shows the ``top`` features. ``ci`` is the level of the intervals, ``each_model`` adds a mark
    for each model, and ``order_note`` is a sentence for the caption on how the rows are ordered.
    """
    top_features = TopFeatures.of(all_series, top)
    features = top_features.features
    if len(features) * len(all_series) > _MOST_BARS:
        raise PatchimpError(
            f"A figure holds at most {_MOST_BARS:,} bars, and this one would have "
            f"{len(features) * len(all_series):,}. Lower `top`."
        )
    tick_labels = [
        canvas.wrapped(_row_name(all_series, feature, display), letters=36) for feature in features
    ]
    width, is_tall = display.width(_WIDTH), len(features) > ROWS_WITH_ONE_SCALE
    ax = display.axes(_WIDTH + 0.5 + 1.08 * canvas.widest_line(tick_labels), 4)

    legend_entries: dict[str, Artist | tuple[Artist, ...]] = {}
    thickness = _FILLED_FRACTION / len(all_series)
    for series_number, series in enumerate(all_series):
        offset = thickness * (series_number + 0.5) - _FILLED_FRACTION / 2
        y_by_feature = pd.Series(np.arange(len(features)) + offset, features)
        positions = _BarPositions(
            y_by_feature[y_by_feature.index.isin(series.table.index)], thickness
        )
        if each_model:
            legend_entries |= _draw_with_models(
                ax, series, positions, series_number, is_only_series=len(all_series) == 1
            )
        else:
            legend_entries |= _draw_plain(ax, series, positions, series_number)
    draw_rows(ax, tick_labels, is_tall)
    ax.set_xlabel(
        canvas.wrapped(captions.axis_label(all_series), int(15 * width) + 5), **LABEL_STYLE
    )

    sentences = [*captions.description(all_series), *top_features.sentences, order_note]
    caption = display.caption_lines(
        filter(None, sentences + _caption_key(all_series, ci, each_model)), width
    )
    alert = captions.in_sample_alert(all_series)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, legend_entries, alert, width, lift=0.25 if is_tall else 0)
    if display.ax is None:
        legend_rows, _ = canvas.legend_shape(legend_entries, width)
        text_lines = len(caption) + legend_rows + 2 * bool(alert) + 2 * is_tall
        rows_height = len(features) * _row_height(all_series, tick_labels, each_model)
        ax.figure.figure.set_figheight(max(1, rows_height) + LINE_HEIGHT * text_lines + 0.75)
    return ax


def draw_rows(ax: Axes, tick_labels: list[str], is_tall: bool) -> None:
    """Name a row for each feature, and draw their x axis; at the top too, if ``is_tall``."""
    ax.axvline(0, color=NEAR_BLACK, linewidth=0.8, zorder=2)
    ax.set_yticks(range(len(tick_labels)), tick_labels, **LITERAL_TEXT)
    ax.set_ylim(len(tick_labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", top=is_tall, labeltop=is_tall)
    ax.grid(axis="x", color=canvas.FAINT_GREY, linewidth=0.6)
    between_rows = np.arange(len(tick_labels) - 1) + 0.5
    across = ax.get_yaxis_transform()
    ax.hlines(between_rows, 0, 1, transform=across, color="#F0F0F0", linewidth=0.5, zorder=0)
    ax.spines[["left", "right"]].set_visible(False)
    ax.spines["top"].set_visible(is_tall)
    ax.use_sticky_edges = False  # or marks at zero would be cut in half
    ax.margins(x=0.03)
    ax.locator_params(axis="x", nbins=7)
    ax.ticklabel_format(axis="x", scilimits=(-4, 6))


def _row_name(all_series: Sequence[Series], feature: str, display: DisplayOptions) -> str:
    """Name a feature's row, with its number of swapped cells if a lone series has that."""
    table = all_series[0].table
    if feature in display.labels or len(all_series) > 1 or "cells" not in table:
        return display.name_of(feature)
    return f"{feature} ({captions.in_cells(table['cells'][feature])})"


def _row_height(all_series: Sequence[Series], tick_labels: list[str], each_model: bool) -> float:
    """Return the inches for one feature's row: enough for its name, and its bars if they fit."""
    bar_height = 0.2 if len(all_series) == 1 else 0.125
    if each_model:
        model_count = max(series.model_count for series in all_series)
        bar_height += 0.045 * min(model_count, _MOST_NAMED_MODELS)
    height_that_fits_a_page = _MOST_HEIGHT_OF_ROWS / len(tick_labels)
    bars_height = max(
        min(bar_height * len(all_series), height_that_fits_a_page), 0.06 * len(all_series)
    )
    return max(bars_height, LINE_HEIGHT * canvas.most_lines(tick_labels)) + 0.03


def _draw_plain(
    ax: Axes, series: Series, positions: _BarPositions, series_number: int
) -> dict[str, Artist]:
    """Draw one series' bars with their intervals, and return its entry for the legend.

    ``series_number`` is its place among the series, which picks its colour.
    """
    importance = series.table["importance"][positions.y_by_feature.index]
    fill = tint(style(series_number)["color"], strength=0.7)
    bars = ax.barh(positions.y, importance, 0.94 * positions.thickness, color=fill)
    _draw_intervals(ax, series, positions, NEAR_BLACK)
    if "selected" in series.table:
        for bar, is_selected in zip(bars, series.table["selected"][importance.index], strict=True):
            bar.set(fill=is_selected, edgecolor=fill)
    return {series.name: Patch(color=fill)} if series.name and len(bars) else {}


def _draw_intervals(ax: Axes, series: Series, positions: _BarPositions, colour: str) -> None:
    """Draw a line for each feature's interval at the bars' positions, if the series has any."""
    if series.has_interval and len(positions.y):
        table = series.table.loc[positions.y_by_feature.index]
        margins = table[["ci_low", "ci_high"]].sub(table["importance"], axis=0).abs().T
        ax.errorbar(
            table["importance"], positions.y, xerr=margins, fmt="none", color=colour, lw=0.9
        )


def _draw_with_models(
    ax: Axes, series: Series, positions: _BarPositions, series_number: int, is_only_series: bool
) -> dict[str, Artist | tuple[Artist, ...]]:
    """Draw one series as pale bars with a mark for each model, and intervals under them.

    ``series_number`` picks its colour. Return the legend's entries: one for each model if a lone
    series has few, and else one for the series.
    """
    series_style = style(series_number)
    if series.has_interval:
        interval_positions = _BarPositions(
            positions.y_by_feature + 0.37 * positions.thickness, positions.thickness
        )
        _draw_intervals(
            ax, series, interval_positions, NEAR_BLACK if is_only_series else series_style["color"]
        )
        positions = _BarPositions(
            positions.y_by_feature - 0.14 * positions.thickness, 0.72 * positions.thickness
        )
    shows_model_names = is_only_series and 1 < series.model_count <= _MOST_NAMED_MODELS
    fill = _GREY_UNDER_NAMED_MODELS if shows_model_names else tint(series_style["color"])
    importance = series.table["importance"][positions.y_by_feature.index]
    bars = ax.barh(positions.y, importance, 0.94 * positions.thickness, color=fill)

    marks = []
    of_models = series.importances_by_draw(positions.y_by_feature.index)  # (model, feature, draw)
    for model, importance_by_draw in enumerate(of_models):
        place_in_bar = (model + 0.5) / series.model_count - 0.5
        dots = ax.errorbar(
            importance_by_draw.mean(axis=1),
            positions.y + 0.9 * positions.thickness * place_in_bar,
            xerr=_whiskers(series, importance_by_draw) if _has_whiskers(series) else None,
            linestyle="none",
            elinewidth=0.7,
            markersize=3.2 if series.model_count <= _MOST_NAMED_MODELS else 2.6,
            markeredgewidth=0,
            zorder=3,
            **(style(model) if shows_model_names else series_style),
        )
        marks.append(dots[0])
    if shows_model_names:
        return dict(zip(names(series.result, "model"), marks, strict=True))
    return {series.name: (bars[0], marks[0])} if series.name and len(bars) else {}


def _has_whiskers(series: Series) -> bool:
    """Tell whether each model's mark gets a whisker for the noise of its draws.

    It takes several draws, and few models, as the whiskers of many would run together.
    """
    return series.result.sizes["draw"] > 1 and series.model_count <= _MOST_NAMED_MODELS


def _whiskers(series: Series, importance_by_draw: np.ndarray) -> np.ndarray:
    """Return the length of each whisker, from one model's (feature, draw) importances.

    It is the standard error if the table reports that, and else the SD over the draws.
    """
    sd = sample_sd(importance_by_draw, axis=1)
    return sd / np.sqrt(importance_by_draw.shape[1]) if "se_draws" in series.table else sd


def _caption_key(all_series: Sequence[Series], ci: float | None, each_model: bool) -> list[str]:
    """Return the caption's sentences on what the bars, lines and marks show."""
    sentences = []
    if "selected" in all_series[0].table:
        fill_words = "" if each_model else ", filled if selected"
        sentences.append(f"Bars: the last elimination, on all the rows{fill_words}.")
    elif any(series.model_count > 1 for series in all_series):
        sentences.append(f"Bars: {captions.models_words(all_series)}.")
    if ci is not None:
        sentences.append(f"Lines: {captions.interval_words(all_series, ci)}.")
    if each_model:
        sentences.append("Marks: each model.")
    if each_model and any(map(_has_whiskers, all_series)):
        is_standard_error = "se_draws" in all_series[0].table
        measure = "standard error from the" if is_standard_error else "SD over"
        sentences.append(f"Thin whiskers: ±1 {measure} draws.")
    return sentences
