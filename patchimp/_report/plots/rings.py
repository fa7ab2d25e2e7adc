"""How far a model looks: the cost of swapping each ring, and of the whole neighbourhood."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from patchimp._report.contents import names
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import INK, LABEL, LINE, NORMAL
from patchimp._report.plots.captions import (
    axis_label,
    description,
    in_cells,
    in_sample_alert,
    interval_words,
    models_words,
)
from patchimp._report.plots.colours import style, tint
from patchimp._report.plots.series import Series, qualified

_WIDTH = 4.8  # of the axes, in inches
_NEIGHBOURHOOD = "all but centre"


def draw_rings(series: Sequence[Series], ci: float | None, ax: Axes | None) -> Axes:
    """A line for each series, and a bar beside it for all the rings together."""
    tables = list(map(_places, series))
    width = canvas.width_of(ax, _WIDTH)
    caption = canvas.paragraphs([f"{description(series)} {_key(series, tables, ci)}"], width)
    ax = canvas.axes(ax, _WIDTH + 1, 3.6 + LINE * len(caption))
    ax.use_sticky_edges = False  # or marks at zero would be cut in half

    farthest = max(places["ring_to"].max() for places in tables)
    room = max(1, farthest / 4)  # for the bars, in rings
    middle, end = farthest + 0.5 + 0.6 * room, farthest + 0.5 + 1.2 * room
    entries = {}
    for number, (one, places) in enumerate(zip(series, tables, strict=True)):
        look, side = style(number), (number - (len(series) - 1) / 2) / len(series)
        rings, whole = places[~places["is_whole"]], places[places["is_whole"]]
        entries[one.name] = _draw_line(ax, one, rings, look, min(0.4, 0.06 * len(series)) * side)
        slot = 0.8 * room / max(len(series), 1.5)
        _draw_bar(ax, one, whole, look, middle + slot * len(series) * side, slot)
    entries.pop("", None)

    ticks = {float(ring): str(ring) for ring in range(0, farthest + 1, 1 + farthest // 12)}
    ticks[0] = "0\n(centre)"
    if has_whole := any(places["is_whole"].any() for places in tables):
        ticks[middle] = "All but\nthe centre"
        ax.axvline(farthest + 0.5, color="#999999", linewidth=0.6)
    ax.axhline(0, color=INK, linewidth=0.8, zorder=1)
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_xlim(-0.5, end if has_whole else farthest + 0.5)
    ax.set_xlabel("Distance of the swapped ring from the point (cells)", fontsize=NORMAL)
    ax.set_ylabel(textwrap.fill(axis_label(series), 40), **LABEL)
    ax.grid(axis="y", color=canvas.FAINT, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, entries, in_sample_alert([one.result for one in series]), width)
    return ax


def split_by_place(one: Series) -> list[Series]:
    """From rows that cross features with places, a series for each place."""
    rows = one.table.loc[names(one.result, "feature")]
    swapped, places = (np.array(names(one.result, name)) for name in ("swapped", "place"))
    order = rows["importance"].groupby(swapped).sum().sort_values(ascending=False).index
    series = []
    for place in dict.fromkeys(places):
        here = places == place
        table = rows[here].set_axis(swapped[here]).reindex(order).assign(ranking=range(len(order)))
        series.append(
            one._replace(
                name=qualified(one.name, f"{place} ({in_cells(rows['cells'][here].iloc[0])})"),
                result=one.result.isel(feature=here).assign_coords(feature=swapped[here]),
                table=table[order.isin(swapped[here])].drop(columns="cells"),
            )
        )
    return series


def _places(one: Series) -> pd.DataFrame:
    """The rows of the table from the centre outwards."""
    places = one.table.loc[names(one.result, "feature")].assign(
        ring_from=one.result["ring_from"].values, ring_to=one.result["ring_to"].values
    )
    places["is_whole"] = places.index == _NEIGHBOURHOOD
    has_interval = "ci_low" in places
    spread = places["ci_high"] - places["importance"] if has_interval else places["sd_draws"]
    return places.assign(spread=spread.fillna(0)).sort_values(["ring_from", "ring_to"])


def _draw_line(
    ax: Axes, one: Series, rings: pd.DataFrame, look: dict[str, Any], dodge: float
) -> Any:
    colour, cost = look["color"], rings["importance"].to_numpy()
    near, far = rings["ring_from"].to_numpy() + dodge, rings["ring_to"].to_numpy() + dodge
    x = (near + far) / 2
    ax.hlines(cost, near, far, color=colour, linewidth=3, alpha=0.35)
    if one.result.sizes["model"] > 1 and len(x):
        ax.plot(x, one.draws(rings.index).mean(axis=2).T, color=colour, linewidth=0.5, alpha=0.35)
    ax.errorbar(x, cost, rings["spread"], fmt="none", color=colour, elinewidth=1, capsize=2)
    return ax.plot(x, cost, linewidth=1.5, markersize=4.5, zorder=3, **look)[0]


def _draw_bar(
    ax: Axes, one: Series, whole: pd.DataFrame, look: dict[str, Any], x: float, width: float
) -> None:
    if whole.empty:
        return
    cost, models = whole["importance"], one.draws(whole.index).mean(axis=2).ravel()
    ax.bar(x, cost, 0.92 * width, color=tint(look["color"]))
    if len(models) > 1:
        across = x + 0.7 * width * np.linspace(-0.5, 0.5, len(models))
        ax.plot(across, models, ".", color=look["color"], markersize=4.5, markeredgewidth=0)
    ax.errorbar(x, cost, whole["spread"], elinewidth=1, capsize=2, markersize=4.5, **look)


def _key(series: Sequence[Series], tables: Sequence[pd.DataFrame], ci: float | None) -> str:
    places = pd.concat(tables)
    rings, whole = places[~places["is_whole"]], places[places["is_whole"]]
    parts = ["Each cost is that of a whole ring, and a farther ring has more cells."]
    if len(whole):
        cells = " or ".join(f"{count:,}" for count in whole["cells"].unique())
        parts.append(f"Bars: the {cells} cells around the centre, swapped at once.")
    if (rings["ring_to"] > rings["ring_from"]).any():
        parts.append("Bands: rings swapped together.")
    if any(one.result.sizes["model"] > 1 for one in series):
        bold = models_words(series)
        parts.append(f"Thin lines{' and dots' * bool(len(whole))}: each model; bold: {bold}.")
    if ci is not None:
        parts.append(f"Whiskers: {interval_words(series, ci)}.")
    elif any(one.result.sizes["draw"] > 1 for one in series):
        parts.append("Whiskers: ±1 SD over draws.")
    return " ".join(parts)
