"""How far a model looks: the cost of swapping each ring, and of the whole neighbourhood."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from patchimp._report.contents import names
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.canvas import (
    LABEL_STYLE,
    LINE_HEIGHT,
    MID_GREY,
    NEAR_BLACK,
    DisplayOptions,
    Style,
)
from patchimp._report.plots.colours import style, tint
from patchimp._report.plots.series import Series, qualified

_WIDTH, _HEIGHT = 4.8, 2.9  # of the axes
_NEIGHBOURHOOD = "all but centre"


class _RingLosses(NamedTuple):
    """The rows of one series' table, with ``ring_from`` and ``ring_to``."""

    series: Series
    rings: pd.DataFrame  # from the centre outwards
    all_rings_at_once: pd.DataFrame  # one row, or none

    @classmethod
    def of(cls, series: Series) -> "_RingLosses":
        """Split a `Context` table into its rings, nearest first, and the row for all of them."""
        table = series.table.loc[names(series.result, "feature")]
        table = table.assign(**{end: series.result[end].values for end in ("ring_from", "ring_to")})
        table = table.sort_values(["ring_from", "ring_to"])
        is_neighbourhood = table.index == _NEIGHBOURHOOD
        return cls(series, table[~is_neighbourhood], table[is_neighbourhood])

    @property
    def farthest_ring(self) -> int:
        """The distance of the outermost swapped ring from the centre, in cells."""
        return int(self.series.result["ring_to"].max())


def draw_rings(
    all_series: Sequence[Series], ci: float | None, each_model: bool, display: DisplayOptions
) -> Axes:
    """Draw each series' skill lost against the distance of the swapped ring, as a line.

    A bar beside it shows the loss when all the rings are swapped together.
    """
    all_losses = [_RingLosses.of(series) for series in all_series]
    width = display.width(_WIDTH)
    sentences = captions.description(all_series) + _caption_key(all_losses, ci, each_model)
    caption = display.caption_lines(sentences, width)
    ax = display.axes(_WIDTH + 1, _HEIGHT + 0.7 + LINE_HEIGHT * len(caption))
    ax.use_sticky_edges = False  # or marks at zero would be cut in half

    # Along x, all is measured in rings.
    farthest_ring = max(losses.farthest_ring for losses in all_losses)
    rings_end, room_for_bars = farthest_ring + 0.5, 1.2 * max(1, farthest_ring / 4)
    bars_middle = rings_end + room_for_bars / 2
    bar_width = room_for_bars / 1.5 / max(len(all_series), 1.5)
    line_spacing = min(0.06, 0.4 / len(all_series))
    legend_entries = {}
    for number, losses in enumerate(all_losses):
        from_middle = number - (len(all_series) - 1) / 2
        line = _draw_line(ax, losses, style(number), line_spacing * from_middle, each_model)
        _draw_bar(
            ax, losses, style(number), bars_middle + bar_width * from_middle, bar_width, each_model
        )
        if losses.series.name:
            legend_entries[losses.series.name] = line

    tick_label_by_x = {
        float(ring): str(ring) for ring in range(0, farthest_ring + 1, 1 + farthest_ring // 12)
    }
    tick_label_by_x[0] = "0\n(centre)"
    has_bars = any(len(losses.all_rings_at_once) for losses in all_losses)
    if has_bars:
        tick_label_by_x[bars_middle] = "All but\nthe centre"
        ax.axvline(rings_end, color=MID_GREY, linewidth=0.6)
    ax.axhline(0, color=NEAR_BLACK, linewidth=0.8, zorder=1)
    ax.set_xticks(list(tick_label_by_x), list(tick_label_by_x.values()))
    ax.set_xlim(-0.5, rings_end + room_for_bars if has_bars else rings_end)
    ax.set_xlabel("Distance of the swapped ring from the point (cells)", **LABEL_STYLE)
    ax.set_ylabel(canvas.wrapped(captions.axis_label(all_series), letters=40), **LABEL_STYLE)
    ax.grid(axis="y", color=canvas.FAINT_GREY, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, legend_entries, captions.in_sample_alert(all_series), width)
    return ax


def split_by_place(series: Series) -> list[Series]:
    """Make a series for each place, which is a part of the patch such as its centre.

    Each row of the given table is one feature swapped in one place. The new ones have a row for
    each feature, in the order of the importance summed over the places.
    """
    rows = series.table.loc[names(series.result, "feature")]
    feature_of_row = np.array(names(series.result, "swapped"))
    place_of_row = np.array(names(series.result, "place"))
    total_costs = rows["importance"].groupby(feature_of_row).sum()
    features = total_costs.sort_values(ascending=False).index
    of_places = []
    for place in dict.fromkeys(place_of_row):
        is_here = place_of_row == place
        features_here = feature_of_row[is_here]
        table = rows[is_here].set_axis(features_here).reindex(features)
        table = table.assign(ranking=range(len(features)))[features.isin(features_here)]
        cell_count_text = captions.in_cells(rows["cells"][is_here].iloc[0])
        of_places.append(
            series._replace(
                name=qualified(series.name, f"{place} ({cell_count_text})"),
                result=series.result.isel(feature=is_here).assign_coords(feature=features_here),
                table=table.drop(columns="cells"),
            )
        )
    return of_places


def _draw_line(
    ax: Axes, losses: _RingLosses, mark_style: Style, shift: float, each_model: bool
) -> Artist:
    """Draw one series' skill lost at each ring, and return the line for a legend.

    It lies ``shift`` rings to the right, so that the intervals of several series stay apart.
    """
    rings, colour = losses.rings, mark_style["color"]
    nearest, farthest = rings["ring_from"].to_numpy() + shift, rings["ring_to"].to_numpy() + shift
    middles = (nearest + farthest) / 2
    ax.hlines(rings["importance"], nearest, farthest, color=colour, linewidth=3, alpha=0.35)
    if each_model and len(rings):
        # (model, ring)
        model_importances = losses.series.importances_by_draw(rings.index).mean(axis=2)
        ax.plot(middles, model_importances.T, color=colour, linewidth=0.5, alpha=0.35)
    _draw_intervals(ax, middles, rings, colour)
    [line] = ax.plot(
        middles, rings["importance"], linewidth=1.5, markersize=4.5, zorder=3, **mark_style
    )
    return line


def _draw_bar(
    ax: Axes, losses: _RingLosses, mark_style: Style, middle: float, width: float, each_model: bool
) -> None:
    """Draw a bar at x = ``middle`` for the skill lost by swapping all the rings, if measured."""
    row, colour = losses.all_rings_at_once, mark_style["color"]
    if row.empty:
        return
    ax.bar(middle, row["importance"], 0.92 * width, color=tint(colour))
    if each_model:
        model_importances = losses.series.importances_by_draw(row.index).mean(axis=2).ravel()
        dot_x = middle + 0.7 * width * (
            (np.arange(len(model_importances)) + 0.5) / len(model_importances) - 0.5
        )
        ax.plot(dot_x, model_importances, ".", color=colour, markersize=4.5, markeredgewidth=0)
    _draw_intervals(ax, np.array([middle]), row, colour)


def _draw_intervals(ax: Axes, x: np.ndarray, rows: pd.DataFrame, colour: str) -> None:
    """Draw an upright line at each x for the interval of a table's row, if it has intervals."""
    if "ci_low" in rows and len(rows):
        margins = rows[["ci_low", "ci_high"]].sub(rows["importance"], axis=0).abs().T
        ax.errorbar(x, rows["importance"], margins, fmt="none", color=colour, lw=1, capsize=2)


def _caption_key(
    all_losses: Sequence[_RingLosses], ci: float | None, each_model: bool
) -> list[str]:
    """Return the caption's sentences on what the lines, bars and bands of the rings show."""
    all_series = [losses.series for losses in all_losses]
    rings = pd.concat([losses.rings for losses in all_losses])
    neighbourhoods = pd.concat([losses.all_rings_at_once for losses in all_losses])
    sentences = ["Each cost is that of a whole ring, and a farther ring has more cells."]
    if len(neighbourhoods):
        cells = " or ".join(f"{count:,}" for count in neighbourhoods["cells"].unique())
        sentences.append(f"Bars: the {cells} cells around the centre, swapped at once.")
    if (rings["ring_to"] > rings["ring_from"]).any():
        sentences.append("Bands: rings swapped together.")
    if any(series.model_count > 1 for series in all_series):
        sentences.append(f"Costs: {captions.models_words(all_series)}.")
    if each_model:
        sentences.append("Thin lines and dots: each model.")
    if ci is not None:
        sentences.append(f"Whiskers: {captions.interval_words(all_series, ci)}.")
    return sentences
