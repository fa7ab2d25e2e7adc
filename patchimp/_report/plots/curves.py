"""A panel for each feature's effect, with a band and a rug."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.strata import Within
from patchimp._methods.effects.curve import Curve
from patchimp._report.clusters import in_words
from patchimp._report.contents import names, output_of
from patchimp._report.ensembles import ScoredPoints
from patchimp._report.kinds.effects.intervals import CurveDesign
from patchimp._report.kinds.effects.table import each_feature, is_partial
from patchimp._report.margins import SCOPE
from patchimp._report.palette import feature_colours
from patchimp._report.plots import canvas
from patchimp._report.plots.bars import leading_features
from patchimp._report.plots.canvas import INK, LABEL, LINE, PLAIN, SMALL
from patchimp._report.plots.captions import description
from patchimp._report.plots.colours import style
from patchimp._report.plots.series import Series, differ_in_units, qualified

_MOST_PANELS = 200
_MOST_CURVES = 12  # in a panel
_MOST_RUG_MARKS = 400
_MOST_NAMED_CLASSES = 12
_PANEL = 2.1, 1.75  # in inches
_LINE_STYLES = ("-", "--", "-.", ":")
_LONG_TAIL = 3  # times the span of the other bins


def draw_curves(
    series: Sequence[Series],
    top: int | None,
    ci: float,
    clusters: Within,
    labels: Mapping[str, str],
    ax: Axes | None,
) -> Axes:
    """The panels share their scale of effects. Returns the first."""
    legend = [qualified(one.name, label) for one in series for label in _classes(one)]
    if len(legend) > _MOST_CURVES:
        raise PatchimpError(
            f"A panel holds at most {_MOST_CURVES} curves, not {listing(legend, 3)}. "
            "Choose one `target` or class, fewer groups, or kind='bar'."
        )
    are_partial = {is_partial(one.result) for one in series}
    if len(are_partial) > 1:
        raise PatchimpError(
            "Accumulated effects are centred and partial dependence is not, so they share no axis. "
            "Draw them apart, or use kind='bar'."
        )
    is_centred = are_partial == {False}
    features, total = leading_features(series, top)
    width = canvas.width_of(ax, 0)
    axes = dict(zip(features, _panels(len(features), ax), strict=True))
    first, colours = axes[features[0]], feature_colours(len(legend))
    is_scaled = differ_in_units(series)

    panels = {name: _Panel(own, colours, is_centred) for name, own in axes.items()}
    used, start = [], 0
    for one in series:
        shown = [n for n, name in enumerate(names(one.result, "feature")) if name in panels]
        result, design = one.result.isel(feature=shown), CurveDesign.pooled(one.result, clusters)
        singles = ScoredPoints(result).single_models().values()
        scale = float(np.nanstd(result["baseline_prediction"].values) or 1) if is_scaled else 1
        for name, own in zip(names(result, "feature"), each_feature(result), strict=True):
            for curve in map(own.curve, design.ensembles[0]):
                margins, clusterings = design.band(curve, ci)
                members = list(map(own.curve, singles)) if len(legend) == 1 < len(own.local) else []
                panels[name].add(curve, own.labels, margins, members, scale, start)
                used.append(clusterings)
        start += len(_classes(one))
    for name, panel in panels.items():
        panel.finish(labels.get(name, name))

    if is_scaled:
        effect = f"{'Effect' if is_centred else 'Mean'} (SDs of each prediction)"
    else:
        effect = f"{'Effect on' if is_centred else 'Mean of'} {output_of(series[0].result)}"
        effect = re.sub(r", summed over \d+ classes", " of each class", effect)
    # A line says more in a legend than a dot does.
    lines_last = sorted(panels.values(), key=lambda panel: not panel.places)
    handles = {n: h for panel in lines_last for n, h in panel.handles.items()}
    entries = {legend[number]: handles[number] for number in sorted(handles) if legend[number]}
    notes = _notes(series, len(features), total, has_members=len(legend) == 1)
    notes.append(
        f"Bands: {100 * ci:g}% interval for {SCOPE}, from {in_words(used)}. "
        "Rugs: the points' values."
    )
    if any(panel.is_cut for panel in panels.values()):
        notes.append("An arrow marks an outer bin that runs on beyond its panel.")
    if ax is None:
        _label_figure(first.figure, effect, " ".join(notes), entries)
    else:
        ax.set_ylabel(canvas.wrapped(effect), **LABEL)
        canvas.add_caption(ax, canvas.paragraphs([" ".join(notes)], width))
        canvas.add_heading(ax, entries, "", width)
    return first


def _notes(series: Sequence[Series], shown: int, total: int, has_members: bool) -> list[str]:
    notes = [description(series)]
    if shown < total:
        notes.append(f"The top {shown} of {total:,} features.")
    if any(one.result.sizes["model"] > 1 for one in series):
        notes.append(f"Curves: the models pooled.{' Thin lines: each model.' * has_members}")
    return notes


def _label_figure(figure: Any, effect: str, note: str, entries: Mapping[str, Any]) -> None:
    """Add the label, caption and legend that all panels share, and the height that they need."""
    width, height = figure.get_figwidth() - 0.6, figure.get_figheight()
    figure.supylabel(canvas.wrapped(effect, int(13 * height) + 8), **LABEL)
    canvas.add_figure_caption(figure, caption := canvas.paragraphs([note], width))
    rows, columns = canvas.legend_shape(entries, width)
    if entries:
        canvas.add_legend(
            figure, entries, loc="outside upper center", ncols=columns, borderaxespad=0.5
        )
    figure.set_figheight(height + LINE * (len(caption) + rows + 1))


def _classes(one: Series) -> list[str]:
    return names(one.result, "label") if one.result.sizes.get("label", 1) > 1 else [""]


def _panels(count: int, ax: Axes | None) -> list[Axes]:
    if ax is not None and count > 1:
        raise PatchimpError(
            "`ax` holds one feature's curve. Choose it with result.sel(feature=...) or top=1."
        )
    if count > _MOST_PANELS:
        raise PatchimpError(f"A figure holds at most {_MOST_PANELS} panels. Lower `top`.")
    if ax is not None:
        return [ax]
    rows = -(-count // (4 if count <= 24 else 8))
    columns = -(-count // rows)
    figure = canvas.new_figure(max(columns, 2) * _PANEL[0] + 0.6, max(rows, 1.4) * _PANEL[1])
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for spare in grid[count:]:
        spare.remove()
    return list(grid[:count])


class _Panel:
    def __init__(self, ax: Axes, colours: Sequence[str], is_centred: bool) -> None:
        self.is_centred = is_centred  # if so, zero means something and is marked
        self.ax, self.colours = canvas.styled(ax), colours
        self.handles: dict[int, Any] = {}
        self.places: dict[str, int] = {}  # of its classes, which results may order differently
        self.curves: list[Curve] = []
        self.lines: list[tuple[np.ndarray, np.ndarray]] = []  # and the edges of their bands
        self.is_cut = False

    def add(
        self,
        curve: Curve,
        classes: Sequence[str],
        margins: np.ndarray,
        members: Sequence[Curve],
        scale: float,
        start: int,
    ) -> None:
        """A line for each of a curve's outputs, numbered from ``start``."""
        ax, count, x = self.ax, len(self.colours), curve.edges
        if classes:
            x = np.array([self.places.setdefault(name, len(self.places)) for name in classes])
        are_dots = bool(classes) or len(x) == 1
        for number, (y, margin) in enumerate(zip(curve.effect.T, margins.T, strict=True), start):
            y, margin, colour = y / scale, margin / scale, self.colours[number]
            look: dict[str, Any] = style(number) | {"color": colour, "markersize": 3.5}
            if are_dots:
                dodge = 0.6 * ((number + 0.5) / count - 0.5) * bool(classes)
                dots = ax.errorbar(x + dodge, y, margin, ls="none", elinewidth=1, **look)
                self.handles[number] = dots[0]
            else:
                ax.fill_between(x, y - margin, y + margin, color=colour, alpha=0.2, linewidth=0)
                self.lines += [(x, y), (x, y - margin), (x, y + margin)]
                line: dict[str, Any] = {"linewidth": 1.5, "markevery": [len(x) // 2] * (count > 1)}
                [self.handles[number]] = ax.plot(x, y, ls=_LINE_STYLES[number % 4], **line, **look)
        for member in members:
            thin: dict[str, Any] = {"ls": "none", "marker": "_"} if are_dots else {"lw": 0.5}
            ax.plot(x, member.effect[:, 0] / scale, color=INK, alpha=0.5, zorder=1.5, **thin)
            self.lines.append((x, member.effect[:, 0] / scale))
        self._add_rug(curve, x if classes else None, self.colours[start])
        self.curves.append(curve)

    def _add_rug(self, curve: Curve, places: np.ndarray | None, colour: str) -> None:
        """Each series has a row of its own. A class's marks are as wide as its share."""
        values = np.sort(curve.values)
        values = values[
            np.linspace(0, len(values) - 1, min(len(values), _MOST_RUG_MARKS), dtype=int)
        ]
        if places is not None:
            classes = values.astype(int)
            counts = np.bincount(classes, minlength=1)
            along = np.arange(len(values)) - np.searchsorted(values, values) - counts[classes] / 2
            values = places[classes] + 0.8 * along / max(counts.max(), 1)
        low = 0.025 * len(self.curves)
        colour = colour if curve.effect.shape[1] == 1 < len(self.colours) else INK
        look: dict[str, Any] = {"color": colour, "alpha": 0.45, "linewidth": 0.5}
        self.ax.vlines(values, low, low + 0.025, transform=self.ax.get_xaxis_transform(), **look)

    def finish(self, name: str) -> None:
        ax = self.ax
        if self.is_centred:
            ax.axhline(0, color="#999999", linewidth=0.6, zorder=1)
        ax.grid(axis="y", color=canvas.FAINT, linewidth=0.5)
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_xlabel(canvas.wrapped(name, 28), **LABEL)
        ax.margins(y=0.1)
        if not self.places:
            ax.locator_params(axis="x", nbins=4)
            ax.ticklabel_format(axis="x", scilimits=(-3, 5), useOffset=False)
            ax.xaxis.get_offset_text().set_fontsize(SMALL)
            self._cut_long_tails()
            return
        step = -(-len(self.places) // _MOST_NAMED_CLASSES)
        ticks = [canvas.shortened(label, 16) for label in self.places][::step]
        is_crowded = len(ticks) * (1 + max(map(len, ticks))) > 30
        ax.set_xticks(range(0, len(self.places), step), ticks, rotation=90 * is_crowded, **PLAIN)
        ax.set_xlim(-0.6, len(self.places) - 0.4)

    def _cut_long_tails(self) -> None:
        """A few wild values would squeeze all the other bins into a corner."""
        edges = [curve.edges for curve in self.curves if len(curve.edges) > 10]
        if not edges or len(edges) < len(self.curves):
            return
        low, high = min(own[1] for own in edges), max(own[-2] for own in edges)
        limits, span = list(self.ax.get_xlim()), high - low
        ends = min(own[0] for own in edges), max(own[-1] for own in edges)
        for side, (inner, outer, sign) in enumerate(zip((low, high), ends, (-1, 1), strict=True)):
            is_cut = abs(outer - inner) > _LONG_TAIL * span
            limits[side] = inner + sign * span / 2 if is_cut else outer + sign * span / 20
            if is_cut:
                self.is_cut = True
                arrow: dict[str, Any] = {"marker": "<>"[side], "ms": 4, "clip_on": False}
                self.ax.plot(side, 0, color=INK, transform=self.ax.transAxes, **arrow)
        self.ax.set_xlim(*limits)
        if self.is_cut:
            self._scale_to_what_shows(*limits)

    def _scale_to_what_shows(self, left: float, right: float) -> None:
        """The hidden end of a curve would flatten every panel, as they share their scale."""
        shown = [np.interp(x.clip(left, right), x, y) for x, y in self.lines]
        heights = np.concatenate([[0], *shown] if self.is_centred else shown)
        self.ax.dataLim.intervaly = np.nanmin(heights), np.nanmax(heights)
        self.ax.autoscale_view(scalex=False)
