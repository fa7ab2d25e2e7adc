"""How far a model looks: the cost of swapping one cell, against its distance from the point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import INK, LINE, NORMAL, PLAIN
from patchimp._report.plots.series import (
    Series,
    axis_label,
    description,
    in_sample_alert,
    joined,
    with_cells,
)
from patchimp._report.selection import names
from patchimp._report.skill_lost import importance_draws

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 4.8  # of the axes, in inches


def draw_rings(series: Sequence[Series], ci: float | None, ax: Axes | None) -> Axes:
    """One line for each series."""
    lines = {one.name: _places(one) for one in series}
    width = canvas.width_of(ax, _WIDTH)
    caption = canvas.paragraphs([f"{description(series)} {_key(series, ci)}"], width)
    ax = canvas.canvas(ax, _WIDTH + 1, 3.6 + LINE * len(caption))

    entries = {}
    for number, (name, places) in enumerate(lines.items()):
        dodge = min(0.06, 0.4 / len(lines)) * (number - (len(lines) - 1) / 2)
        entries[name] = _draw_line(ax, places, canvas.style(number), dodge)
    entries.pop("", None)
    farthest = max(places["ring_to"].max() for places in lines.values())
    ax.axhline(0, color=INK, linewidth=0.8, zorder=1)
    ax.set_xticks(range(0, farthest + 1, 1 + farthest // 16))
    ax.set_xlim(-0.5, farthest + 0.5)
    ax.set_xlabel("Distance from the point (cells; 0 is its own cell)", fontsize=NORMAL)
    ax.set_ylabel(axis_label(series[0].result, per_cell=True), fontsize=NORMAL, **PLAIN)
    ax.grid(axis="y", color=canvas.FAINT, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, entries, in_sample_alert([one.result for one in series]), width)
    return ax


def split_by_place(one: Series) -> list[Series]:
    """From rows that cross features with places, a series of costs per cell for each place."""
    rows = one.table.loc[names(one.result, "feature")]
    swapped, places = (np.array(names(one.result, name)) for name in ("swapped", "place"))
    order = rows["importance"].groupby(swapped).sum().sort_values(ascending=False).index
    series = []
    for place in dict.fromkeys(places):
        here = places == place
        cells = rows["cells"][here].iloc[0]
        result = one.result.isel(feature=here).assign_coords(feature=swapped[here])
        table = (
            rows[here].set_axis(swapped[here]).filter(["importance", "ci_low", "ci_high"]) / cells
        )
        series.append(
            Series(
                joined(one.name, with_cells(str(place), cells)),
                result.assign(importance=result["importance"] / cells),
                table.reindex(order).assign(ranking=range(len(order))).dropna(),
            )
        )
    return series


def _places(one: Series) -> pd.DataFrame:
    """The rows of the table from the centre outwards, with each model's importance."""
    places = one.table.loc[names(one.result, "feature")].assign(
        ring_from=one.result["ring_from"].values,
        ring_to=one.result["ring_to"].values,
        models=list(importance_draws(one.result).mean(axis=2).T),
    )
    if "ring 1" in places.index:  # the union adds nothing to its rings, drawn one by one
        places = places.drop(index="all but centre", errors="ignore")
    return places.sort_values(["ring_from", "ring_to"])


def _draw_line(ax: Axes, places: pd.DataFrame, look: dict[str, Any], dodge: float) -> Any:
    colour, cells = look["color"], places["cells"].to_numpy()
    near, far = places["ring_from"].to_numpy() + dodge, places["ring_to"].to_numpy() + dodge
    x, cost = (near + far) / 2, places["importance"].to_numpy() / cells
    ax.hlines(cost, near, far, color=colour, linewidth=3, alpha=0.35)
    models = np.stack(places["models"].tolist()) / cells[:, None]
    if models.shape[1] > 1:
        ax.plot(x, models, color=colour, linewidth=0.6, alpha=0.45)
    has_interval = "ci_low" in places
    spread = places["ci_high"] - places["importance"] if has_interval else places["sd_draws"]
    ax.errorbar(
        x, cost, spread.fillna(0) / cells, fmt="none", color=colour, elinewidth=1, capsize=2
    )
    return ax.plot(x, cost, linewidth=1.5, markersize=4.5, zorder=3, **look)[0]


def _key(series: Sequence[Series], ci: float | None) -> str:
    parts = ["Each cost is divided by the number of cells swapped."]
    if any((places["ring_to"] > places["ring_from"]).any() for places in map(_places, series)):
        parts.append("Bands: rings swapped together.")
    if any(one.result.sizes["model"] > 1 for one in series):
        parts.append("Thin lines: each model.")
    if ci is not None:
        parts.append(f"Whiskers: {100 * ci:g}% interval for the sampling of the test points.")
    elif any(one.result.sizes["draw"] > 1 for one in series):
        parts.append("Whiskers: ±1 SD over draws.")
    return " ".join(parts)
