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
from patchimp._report.ensembles import deviation
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.canvas import INK, LABEL, LINE, PLAIN, Display
from patchimp._report.plots.colours import style, tint
from patchimp._report.plots.series import Leaders, Series

ROWS_WITH_ONE_SCALE = 40  # a taller figure repeats its scale at the top
_MOST_BARS = 1000
_MOST_NAMED_MODELS = 6
_WIDTH = 4.4  # of the axes
_TALLEST_ROWS = 7.5  # Bars get thinner before their rows grow beyond this, which fits a page.
_FILLED = 0.78  # the share of a feature's row that its bars take
_UNDER_NAMED_MODELS = "#D5D9DD"


@dataclass(frozen=True)
class _Lane:
    """Where the bars of one series lie, in rows from the top."""

    centres: pd.Series  # by feature
    thickness: float

    @property
    def y(self) -> np.ndarray:
        return self.centres.to_numpy()


def draw_bars(
    all_series: Sequence[Series],
    top: int | None,
    ci: float | None,
    each_model: bool,
    display: Display,
    order_note: str = "",
) -> Axes:
    """Draw a row for each feature, with a bar for each series."""
    leaders = Leaders.of(all_series, top)
    features = leaders.features
    if len(features) * len(all_series) > _MOST_BARS:
        raise PatchimpError(
            f"A figure holds at most {_MOST_BARS:,} bars, and this one would have "
            f"{len(features) * len(all_series):,}. Lower `top`."
        )
    ticks = [canvas.wrapped(_row_name(all_series, feature, display), 36) for feature in features]
    width, is_tall = display.width(_WIDTH), len(features) > ROWS_WITH_ONE_SCALE
    ax = display.axes(_WIDTH + 0.5 + 1.08 * canvas.widest_line(ticks), 4)

    entries: dict[str, Artist | tuple[Artist, ...]] = {}
    thickness = _FILLED / len(all_series)
    for number, series in enumerate(all_series):
        offset = thickness * (number + 0.5) - _FILLED / 2
        centres = pd.Series(np.arange(len(features)) + offset, features)
        lane = _Lane(centres[centres.index.isin(series.table.index)], thickness)
        if each_model:
            entries |= _draw_with_models(ax, series, lane, number, len(all_series) == 1)
        else:
            entries |= _draw_plain(ax, series, lane, number)
    draw_rows(ax, ticks, is_tall)
    ax.set_xlabel(canvas.wrapped(captions.axis_label(all_series), int(15 * width) + 5), **LABEL)

    sentences = [*captions.description(all_series), *leaders.sentences, order_note]
    caption = display.caption_lines(
        filter(None, sentences + _key(all_series, ci, each_model)), width
    )
    alert = captions.in_sample_alert(all_series)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, entries, alert, width, lift=0.25 if is_tall else 0)
    if display.ax is None:
        legend_rows, _ = canvas.legend_shape(entries, width)
        text_lines = len(caption) + legend_rows + 2 * bool(alert) + 2 * is_tall
        rows_height = len(features) * _row_height(all_series, ticks, each_model)
        ax.figure.figure.set_figheight(max(1, rows_height) + LINE * text_lines + 0.75)
    return ax


def draw_rows(ax: Axes, ticks: list[str], is_tall: bool) -> None:
    """Name a row for each feature, and draw the scale that they share."""
    ax.axvline(0, color=INK, linewidth=0.8, zorder=2)
    ax.set_yticks(range(len(ticks)), ticks, **PLAIN)
    ax.set_ylim(len(ticks) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", top=is_tall, labeltop=is_tall)
    ax.grid(axis="x", color=canvas.FAINT, linewidth=0.6)
    between_rows = np.arange(len(ticks) - 1) + 0.5
    across = ax.get_yaxis_transform()
    ax.hlines(between_rows, 0, 1, transform=across, color="#F0F0F0", linewidth=0.5, zorder=0)
    ax.spines[["left", "right"]].set_visible(False)
    ax.spines["top"].set_visible(is_tall)
    ax.use_sticky_edges = False  # or marks at zero would be cut in half
    ax.margins(x=0.03)
    ax.locator_params(axis="x", nbins=7)
    ax.ticklabel_format(axis="x", scilimits=(-4, 6))


def _row_name(all_series: Sequence[Series], feature: str, display: Display) -> str:
    """Name a feature, with the number of its cells where a single series counts them."""
    table = all_series[0].table
    if feature in display.labels or len(all_series) > 1 or "cells" not in table:
        return display.name_of(feature)
    return f"{feature} ({captions.in_cells(table['cells'][feature])})"


def _row_height(all_series: Sequence[Series], ticks: list[str], each_model: bool) -> float:
    """Return enough for the bars, if the page has room, and always for the names."""
    bar_height = 0.2 if len(all_series) == 1 else 0.125
    if each_model:
        model_count = max(series.model_count for series in all_series)
        bar_height += 0.045 * min(model_count, _MOST_NAMED_MODELS)
    that_fits = _TALLEST_ROWS / len(ticks)
    bars_height = max(min(bar_height * len(all_series), that_fits), 0.06 * len(all_series))
    return max(bars_height, LINE * canvas.most_lines(ticks)) + 0.03


def _draw_plain(ax: Axes, series: Series, lane: _Lane, number: int) -> dict[str, Artist]:
    """Draw bars with their intervals, and return the legend's entry."""
    importance = series.table["importance"][lane.centres.index]
    fill = tint(style(number)["color"], strength=0.7)
    bars = ax.barh(lane.y, importance, 0.94 * lane.thickness, color=fill)
    _draw_intervals(ax, series, lane, INK)
    if "selected" in series.table:
        for bar, is_selected in zip(bars, series.table["selected"][importance.index], strict=True):
            bar.set(fill=is_selected, edgecolor=fill)
    return {series.name: Patch(color=fill)} if series.name and len(bars) else {}


def _draw_intervals(ax: Axes, series: Series, lane: _Lane, colour: str) -> None:
    if series.has_interval and len(lane.y):
        table = series.table.loc[lane.centres.index]
        margins = table[["ci_low", "ci_high"]].sub(table["importance"], axis=0).abs().T
        ax.errorbar(table["importance"], lane.y, xerr=margins, fmt="none", color=colour, lw=0.9)


def _draw_with_models(
    ax: Axes, series: Series, lane: _Lane, number: int, is_only_series: bool
) -> dict[str, Artist | tuple[Artist, ...]]:
    """Draw pale bars with each model's mark, and the intervals under them."""
    series_style = style(number)
    if series.has_interval:
        lower_lane = _Lane(lane.centres + 0.37 * lane.thickness, lane.thickness)
        _draw_intervals(ax, series, lower_lane, INK if is_only_series else series_style["color"])
        lane = _Lane(lane.centres - 0.14 * lane.thickness, 0.72 * lane.thickness)
    names_models = is_only_series and 1 < series.model_count <= _MOST_NAMED_MODELS
    fill = _UNDER_NAMED_MODELS if names_models else tint(series_style["color"])
    importance = series.table["importance"][lane.centres.index]
    bars = ax.barh(lane.y, importance, 0.94 * lane.thickness, color=fill)

    marks = []
    for model, draws in enumerate(series.draws(lane.centres.index)):  # (feature, draw)
        place_in_lane = (model + 0.5) / series.model_count - 0.5
        dots = ax.errorbar(
            draws.mean(axis=1),
            lane.y + 0.9 * lane.thickness * place_in_lane,
            xerr=_whiskers(series, draws) if _has_whiskers(series) else None,
            linestyle="none",
            elinewidth=0.7,
            markersize=3.2 if series.model_count <= _MOST_NAMED_MODELS else 2.6,
            markeredgewidth=0,
            zorder=3,
            **(style(model) if names_models else series_style),
        )
        marks.append(dots[0])
    if names_models:
        return dict(zip(names(series.result, "model"), marks, strict=True))
    return {series.name: (bars[0], marks[0])} if series.name and len(bars) else {}


def _has_whiskers(series: Series) -> bool:
    """Tell whether they can be drawn. Those of many models would run together."""
    return series.result.sizes["draw"] > 1 and series.model_count <= _MOST_NAMED_MODELS


def _whiskers(series: Series, draws: np.ndarray) -> np.ndarray:
    """Return the noise in one model's (feature, draw) values, in the measure that the table has."""
    spread = deviation(draws, axis=1)
    return spread / np.sqrt(draws.shape[1]) if "se_draws" in series.table else spread


def _key(all_series: Sequence[Series], ci: float | None, each_model: bool) -> list[str]:
    """Say what the marks are."""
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
        is_error = "se_draws" in all_series[0].table
        spread = "standard error from the" if is_error else "SD over"
        sentences.append(f"Thin whiskers: ±1 {spread} draws.")
    return sentences
