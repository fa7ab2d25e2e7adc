"""Many rankings at once, such as those of fifty species: a row for each, a column per feature."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import INK, LETTER, LINE, PLAIN
from patchimp._report.plots.captions import (
    axis_label,
    description,
    in_sample_alert,
    interval_words,
    models_words,
)
from patchimp._report.plots.colours import add_colour_bar, signed_colours
from patchimp._report.plots.series import Series, by_series

_MOST_ALONG_A_SIDE = 1000


def draw_heat_map(
    series: Sequence[Series],
    top: int | None,
    ci: float | None,
    labels: Mapping[str, str],
    ax: Axes | None,
) -> Axes:
    """The features that matter most on average come first; the rows keep their order."""
    importance = by_series(series, "importance").T
    features = importance.mean().sort_values(ascending=False, kind="stable").index[:top]
    if max(len(series), len(features)) > _MOST_ALONG_A_SIDE:
        raise PatchimpError(
            f"A heat map holds at most {_MOST_ALONG_A_SIDE:,} rows or columns, and this one would "
            f"have {len(series):,} by {len(features):,}. Lower `top`, or narrow the result."
        )
    rows = [canvas.shortened(one.name) for one in series]
    columns = [canvas.shortened(labels.get(name, name)) for name in features]
    width = canvas.width_of(ax, max(3.2, 0.19 * len(columns)))
    note = f"{description(series)} {_key(series, ci, importance[features], importance.shape[1])}"
    caption = canvas.paragraphs([note], width)
    height = max(2, 0.14 * len(rows))
    left, above = (LETTER * max(map(len, names)) for names in (rows, columns))
    ax = canvas.axes(ax, width + left + 1.2, height + above + LINE * len(caption) + 0.4)

    values = importance[features].to_numpy(float)
    limit = np.nanmax(np.abs(values), initial=0) or 1
    colours = signed_colours()
    image = ax.imshow(values, colours, vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
    bar = add_colour_bar(ax, image, axis_label(series), shrink=min(1, 3 / height))
    bar.ax.set_ylim(np.nanmin(values, initial=0), np.nanmax(values, initial=0) or limit)
    if ci is not None:
        row, column = np.nonzero(by_series(series, "ci_low").T[features].to_numpy() > 0)
        inks = np.where(values[row, column] > 0.6 * limit, "white", INK)
        ax.scatter(column, row, s=5, c=inks.tolist() or None, linewidths=0)
    _draw_frame(ax, rows, columns)
    canvas.add_caption(ax, caption, under="axes fraction")
    canvas.add_heading(ax, {}, in_sample_alert([one.result for one in series]), width, lift=above)
    return ax


def _draw_frame(ax: Axes, rows: list[str], columns: list[str]) -> None:
    ax.xaxis.tick_top()
    ax.set_xticks(range(len(columns)), columns, rotation=90, **PLAIN)
    ax.set_yticks(range(len(rows)), rows, **PLAIN)
    ax.tick_params(length=0)
    edges = [np.arange(len(names) + 1) - 0.5 for names in (columns, rows)]
    ax.vlines(edges[0], *edges[1][[0, -1]], color="white", linewidth=0.6)
    ax.hlines(edges[1], *edges[0][[0, -1]], color="white", linewidth=0.6)
    ax.set(xlim=edges[0][[0, -1]], ylim=edges[1][[-1, 0]])
    ax.spines[:].set_visible(False)


def _key(series: Sequence[Series], ci: float | None, shown: pd.DataFrame, total: int) -> str:
    parts = []
    if shown.shape[1] < total:
        parts.append(
            f"The top {shown.shape[1]} of {total:,} features, by their mean over the rows."
        )
    if any(one.result.sizes["model"] > 1 for one in series):
        parts.append(f"Colours: {models_words(series)}.")
    if shown.isna().any(axis=None):
        parts.append("Grey: no value.")
    if ci is not None:
        parts.append(f"Dots: above 0 over the whole {interval_words(series, ci)}.")
    return " ".join(parts)
