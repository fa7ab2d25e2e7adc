"""Skill against the number of features kept, with the number that was selected."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import target_of
from patchimp._report.metric_words import metric_in_words
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import DisplayOptions
from patchimp._report.plots.captions import method_of, sample_of
from patchimp._report.plots.colours import style, tint
from patchimp._report.plots.series import MOST_SERIES, Series

_WIDTH, _HEIGHT = 5.2, 3.0  # of the axes, in inches
_MOST_TICKS = 16


def draw_sizes(
    all_series: Sequence[Series], top: int | None, each_model: bool, display: DisplayOptions
) -> Axes:
    """Draw each selection's skill against the number of features kept, as a line.

    The caption names up to ``top`` of its selected features. ``each_model`` adds the folds' lines.
    """
    if len(all_series) > MOST_SERIES:
        raise PatchimpError(
            f"This figure holds at most {MOST_SERIES} lines, and would have {len(all_series)}. "
            "Choose a `target`, or pass fewer results."
        )
    width, ax = display.width(_WIDTH), display.axes(_WIDTH + 0.8, _HEIGHT)
    metric_text = metric_in_words([series.result for series in all_series])
    greater_is_better = bool(all_series[0].result["greater_is_better"])
    # The errors of several targets are in different units.
    in_percent = (
        not greater_is_better and len({target_of(series.result) for series in all_series}) > 1
    )

    legend_entries = {}
    for number, series in enumerate(all_series):
        divisor = series.result["skill"].values[0] / 100 if in_percent else 1
        line = _draw_line(ax, series, number, divisor)
        if series.name:
            legend_entries[series.name] = line
    shows_folds = each_model and len(all_series) == 1 and all_series[0].model_count > 1
    if shows_folds:
        _draw_folds(ax, all_series[0])

    _scale_sizes(ax, np.unique(np.concatenate([series.result["size"] for series in all_series])))
    ax.set_xlabel("Features kept", **canvas.LABEL_STYLE)
    measure = canvas.wrapped(f"Held-out {metric_text}")
    if in_percent:
        measure += "\n(% of that with all features)"
    ax.set_ylabel(measure, **canvas.LABEL_STYLE)
    ax.grid(axis="y", color=canvas.FAINT_GREY, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)

    selection_sentences = [
        _choice_in_words(series, metric_text, top, display) for series in all_series
    ]
    caption = display.caption_lines(
        [_caption_key(all_series, shows_folds), *selection_sentences], width
    )
    canvas.add_caption(ax, caption)
    canvas.add_heading(ax, legend_entries, alert="", width=width)
    if display.ax is None:
        text_lines = len(caption) + canvas.legend_shape(legend_entries, width)[0]
        ax.figure.figure.set_figheight(_HEIGHT + canvas.LINE_HEIGHT * text_lines + 0.6)
    return ax


def _draw_line(ax: Axes, series: Series, number: int, divisor: float) -> Line2D:
    """Draw the skill, over ``divisor``, at each number of features, and star the selected one.

    ``number`` is the series' place in the figure, which picks its colour.
    """
    result, mark_style = series.result, style(number)
    size = result["selected_size"].item()
    [line] = ax.plot(
        result["size"], result["skill"] / divisor, markersize=3.5, zorder=3, **mark_style
    )
    ax.axvline(size, color=mark_style["color"], linestyle=":", linewidth=1)
    skill_to_report = result["selected_skill"].item() / divisor
    star: canvas.Style = {
        "marker": "*",
        "markersize": 11,
        "markerfacecolor": "white",
        "linestyle": "none",
    }
    ax.plot(size, skill_to_report, color=mark_style["color"], zorder=4, **star)
    return line


def _draw_folds(ax: Axes, series: Series) -> None:
    """Draw each fold's own skill, without letting a wild one flatten what is drawn already."""
    low, high = ax.get_ylim()
    room = (high - low) / 2
    fold_skill = series.result["fold_skill"].transpose("size", "model").values
    ax.plot(series.result["size"], fold_skill, color=tint(style(0)["color"]), linewidth=0.7)
    lowest, highest = ax.get_ylim()
    ax.set_ylim(max(lowest, low - room), min(highest, high + room))


def _scale_sizes(ax: Axes, sizes: np.ndarray) -> None:
    """Make a log axis of the ascending numbers of features kept, and label those with room.

    Each round drops a fraction of the features, so the rounds are then evenly spaced.
    """
    ax.set_xscale("log")
    least_ratio = (sizes[-1] / sizes[0]) ** (0.7 / _MOST_TICKS)
    ticks = [sizes[-1]]
    for size in sizes[-2::-1]:
        if ticks[-1] / size >= least_ratio:
            ticks.append(size)
    ax.set_xticks(ticks, [f"{size:,}" for size in ticks])
    ax.xaxis.set_minor_locator(NullLocator())


def _caption_key(all_series: Sequence[Series], shows_folds: bool) -> str:
    """Give the method and the sample, and say what the marks mean."""
    methods = "; ".join(dict.fromkeys(method_of(series.result) for series in all_series))
    sentences = [
        f"{methods.capitalize()}.",
        f"{sample_of(*(series.result for series in all_series))}.",
    ]
    deciding_metrics = dict.fromkeys(_deciding_metric(series.result) for series in all_series)
    sentences.append(f"Dotted line: the best size by {' or '.join(deciding_metrics)}.")
    if shows_folds:
        sentences.append("Thin lines: each fold.")
    sentences.append("Star: the skill to report, which allows for that choice.")
    return " ".join(sentences)


def _deciding_metric(result: xr.Dataset) -> str:
    """Name the metric that chose the number of features, which need not be the one drawn."""
    return metric_in_words([result.assign_coords(metric=result.attrs["ranked_by"])])


def _choice_in_words(series: Series, metric: str, top: int | None, display: DisplayOptions) -> str:
    """Name the features that a series selected, and give their skill."""
    selected = [display.name_of(name) for name in series.table.index[series.table["selected"]]]
    subject = f"Selected for {series.name}:" if series.name else "Selected:"
    skill = f"{metric} {series.result['selected_skill'].item():.3g}"
    feature_count = series.result["size"].values[0]
    if len(selected) == feature_count:
        return f"{subject} all {feature_count:,} features, with {skill}."
    shown = selected[:top]
    listed = "; ".join(shown)  # as names may hold commas
    if len(shown) < len(selected):
        listed += f"; and {len(selected) - len(shown):,} more"
    return f"{subject} {len(selected):,} of {feature_count:,} features ({listed}), with {skill}."
