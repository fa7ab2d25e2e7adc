"""Ranked bars, with each model's mark and its spread over draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import names
from patchimp._report.ensembles import deviation
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import INK, LABEL, LINE, PLAIN
from patchimp._report.plots.captions import (
    axis_label,
    description,
    in_cells,
    in_sample_alert,
    interval_words,
    models_words,
)
from patchimp._report.plots.colours import style, tint
from patchimp._report.plots.series import Series, by_series

_MOST_BARS = 1000
_MOST_NAMED_MODELS = 6
ROWS_WITH_ONE_SCALE = 40  # a taller figure repeats its scale at the top
_WIDTH = 4.6  # of the axes, in inches
_FILLED = 0.8  # the share of a feature's row that its bars take


def draw_bars(
    series: Sequence[Series],
    top: int | None,
    ci: float | None,
    labels: Mapping[str, str],
    ax: Axes | None,
    by_place: bool = False,
) -> Axes:
    """One row for each feature, with a bar for each series."""
    features, total = leading_features(series, top)
    ticks = [canvas.wrapped(labels.get(name, _default_label(series, name))) for name in features]
    models = max(one.result.sizes["model"] for one in series)
    name_models = len(series) == 1 and 1 < models <= _MOST_NAMED_MODELS
    note = f"{description(series)} {_key(series, ci, len(features), total, by_place)}"
    is_new, is_tall = ax is None, len(features) > ROWS_WITH_ONE_SCALE
    lines = [line for tick in ticks for line in tick.split("\n")]
    width = canvas.width_of(ax, _WIDTH)
    ax = canvas.axes(ax, _WIDTH + 0.5 + 0.07 * max(map(len, lines)), 4)

    entries: dict[str, Any] = {}
    slot = _FILLED / len(series)
    for number, one in enumerate(series):
        centres = np.arange(len(features)) + slot * (number + 0.5) - _FILLED / 2
        entries |= _draw_series(ax, one, number, pd.Series(centres, features), slot, name_models)
    draw_rows(ax, ticks, is_tall)
    ax.set_xlabel(axis_label(series), **LABEL)

    caption, alert = canvas.paragraphs([note], width), in_sample_alert([s.result for s in series])
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, entries, alert, width, lift=0.25 * is_tall)
    if is_new:
        text = len(caption) + canvas.legend_shape(entries, width)[0] + 2 * (bool(alert) + is_tall)
        rows = len(features) * _row_height(ticks, len(series), models, ci is not None)
        ax.figure.figure.set_figheight(max(1, rows) + LINE * text + 0.75)
    return ax


def _row_height(ticks: list[str], bars: int, models: int, has_interval: bool) -> float:
    """In inches: enough for the marks, if the page has room, and always for the names."""
    marks = 0.055 * min(models, 6 if len(ticks) * bars <= ROWS_WITH_ONE_SCALE else 2)
    marks = marks if models <= _MOST_NAMED_MODELS else 0.15  # with no whiskers, they may overlap
    bar = max(0.17 if bars == 1 else 0.12, marks) + 0.07 * has_interval
    return max(bar * bars, LINE * (1 + max(tick.count("\n") for tick in ticks))) + 0.03


def leading_features(series: Sequence[Series], top: int | None) -> tuple[list[str], int]:
    """Those that rank highest in any series, in the order of the first; and how many there are."""
    rankings = by_series(series, "ranking").astype(float)
    # The features that one series ignores share a rank, and must not crowd out another's leaders.
    chosen = rankings.rank(method="max").min(axis=1).sort_values(kind="stable").index[:top]
    if len(chosen) * len(series) > _MOST_BARS:
        raise PatchimpError(
            f"A figure holds at most {_MOST_BARS:,} bars, and this one would have "
            f"{len(chosen) * len(series):,}. Lower `top`."
        )
    return list(rankings.index[rankings.index.isin(chosen)]), len(rankings)


def _default_label(series: Sequence[Series], feature: str) -> str:
    table = series[0].table
    cells = table["cells"].get(feature) if len(series) == 1 and "cells" in table else None
    return feature if cells is None else f"{feature} ({in_cells(cells)})"


def _draw_series(
    ax: Axes, one: Series, number: int, centres: pd.Series, slot: float, name_models: bool
) -> dict[str, Any]:
    """Draw into a slot about each feature's centre, and return the legend's entries."""
    centres = centres[centres.index.isin(one.table.index)]
    table, y = one.table.loc[centres.index], centres.to_numpy()
    look = style(number)
    if "ci_low" in table:
        margin = table[["ci_low", "ci_high"]].sub(table["importance"], axis=0).abs().T
        thick: dict[str, Any] = {"elinewidth": 1.1, "capsize": 1.8, "capthick": 1.1}
        thick["color"] = INK if slot == _FILLED else look["color"]  # to show whose it is
        ax.errorbar(table["importance"], y + 0.37 * slot, xerr=margin, fmt="none", **thick)
        y, slot = y - 0.14 * slot, 0.72 * slot
    fill = "#D5D9DD" if name_models else tint(look["color"])
    bars = ax.barh(y, table["importance"], 0.94 * slot, color=fill)

    draws = one.draws(table.index)
    root = np.sqrt(draws.shape[2]) if "se_draws" in table else 1
    marks = [
        ax.errorbar(
            of_model.mean(axis=1),
            y + 0.9 * slot * ((model + 0.5) / len(draws) - 0.5),
            xerr=deviation(of_model, axis=1) / root if _has_whiskers(one) else None,
            linestyle="none",
            elinewidth=0.7,
            markersize=3.2 if len(draws) <= _MOST_NAMED_MODELS else 2.6,
            markeredgewidth=0,
            zorder=3,
            **(style(model) if name_models else look),
        )
        for model, of_model in enumerate(draws)
    ]
    if name_models:
        return dict(zip(names(one.result, "model"), marks, strict=True))
    return {one.name: (bars[0], marks[0][0])} if one.name and len(bars) else {}


def _has_whiskers(one: Series) -> bool:
    """Those of many models would run together, and hide the spread between the models."""
    return one.result.sizes["draw"] > 1 and one.result.sizes["model"] <= _MOST_NAMED_MODELS


def draw_rows(ax: Axes, ticks: list[str], is_tall: bool) -> None:
    """Name a row for each feature, and draw the scale that they share."""
    ax.axvline(0, color=INK, linewidth=0.8, zorder=2)
    ax.set_yticks(range(len(ticks)), ticks, **PLAIN)
    ax.set_ylim(len(ticks) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", top=is_tall, labeltop=is_tall)
    ax.grid(axis="x", color=canvas.FAINT, linewidth=0.6)
    ax.hlines(
        np.arange(len(ticks) - 1) + 0.5,
        *(0, 1),
        transform=ax.get_yaxis_transform(),
        color="#F0F0F0",
        linewidth=0.5,
        zorder=0,
    )
    ax.spines[["left", "right"]].set_visible(False)
    ax.spines["top"].set_visible(is_tall)
    ax.use_sticky_edges = False  # or marks at zero would be cut in half
    ax.margins(x=0.03)
    ax.ticklabel_format(axis="x", scilimits=(-4, 6))


def _key(series: Sequence[Series], ci: float | None, shown: int, total: int, by_place: bool) -> str:
    parts = [f"The top {shown} of {total:,} features."] if shown < total else []
    if by_place:
        parts.append("Ranked by the sum of the places' costs.")
    if any(one.result.sizes["model"] > 1 for one in series):
        parts.append(f"Bars: {models_words(series)}. Marks: each model.")
    if any(map(_has_whiskers, series)):
        spread = "standard error from the" if "se_draws" in series[0].table else "SD over"
        parts.append(f"Thin whiskers: ±1 {spread} draws.")
    if ci is not None:
        parts.append(f"Capped lines: {interval_words(series, ci)}.")
    return " ".join(parts)
