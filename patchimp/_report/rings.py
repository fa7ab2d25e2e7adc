"""How far a model looks: the cost of swapping one cell, against its distance from the point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from patchimp._report import canvas
from patchimp._report.canvas import INK, LINE, NORMAL, PLAIN
from patchimp._report.selection import names
from patchimp._report.series import Series, axis_label, descriptions, in_sample_alert, joined
from patchimp._report.tables import importance_draws

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_FEATURES = 6
_WIDTH = 4.8  # of the axes, in inches


def draw_rings(
    series: Sequence[Series],
    top: int | None,
    ci: float | None,
    labels: Mapping[str, str],
    ax: Axes | None,
) -> Axes:
    """One line for each series, or for each of its leading features."""
    most = min(top or _MOST_FEATURES, _MOST_FEATURES)
    lines = {
        joined(one.name, labels.get(feature, feature)): places
        for one in series
        for feature, places in list(_places_by_feature(one).items())[:most]
    }
    is_new = ax is None
    width = _WIDTH if ax is None else canvas.width_of(ax)
    caption = canvas.paragraphs([*descriptions(series), _key(series, lines, ci, most)], width)
    ax = canvas.canvas(ax, _WIDTH + 0.9, 3.6 + LINE * len(caption) * is_new)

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
    ax.set_ylabel(axis_label(series[0].result, "per cell"), fontsize=NORMAL, **PLAIN)
    ax.grid(axis="y", color=canvas.FAINT, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, entries, in_sample_alert([one.result for one in series]), width)
    return ax


def _places_by_feature(one: Series) -> dict[str, pd.DataFrame]:
    """The rows of each swapped feature ("" for all at once), the costliest feature first."""
    result = one.result
    places = one.table.loc[names(result, "feature")].assign(
        swapped=names(result, "swapped"),
        ring_from=result["ring_from"].values,
        ring_to=result["ring_to"].values,
        models=list(importance_draws(result).mean(axis=2).T),
    )
    order = places.groupby("swapped")["importance"].max().sort_values(ascending=False).index
    return {name: _without_unions(places[places["swapped"] == name]) for name in order}


def _without_unions(places: pd.DataFrame) -> pd.DataFrame:
    """Drop "all but centre" where its rings stand on their own."""
    is_union = places.index.str.endswith("all but centre") & (len(places) > 2)
    return places[~is_union].sort_values(["ring_from", "ring_to"])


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


def _key(
    series: Sequence[Series], lines: Mapping[str, pd.DataFrame], ci: float | None, most: int
) -> str:
    parts = ["Each cost is divided by the number of cells swapped."]
    if (features := max(len(set(names(one.result, "swapped"))) for one in series)) > most:
        parts.append(f"The top {most} of {features:,} features.")
    if any((places["ring_to"] > places["ring_from"]).any() for places in lines.values()):
        parts.append("Bands: rings swapped together.")
    if any(one.result.sizes["model"] > 1 for one in series):
        parts.append("Thin lines: each model.")
    if ci is not None:
        parts.append(f"Whiskers: {100 * ci:g}% interval for the sampling of the test points.")
    elif any(one.result.sizes["draw"] > 1 for one in series):
        parts.append("Whiskers: ±1 SD over draws.")
    return " ".join(parts)
