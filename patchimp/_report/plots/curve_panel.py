"""One feature's effects: lines with bands, or for classes dots with whiskers, over a rug."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from patchimp._report.palette import feature_colours
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import (
    LABEL_STYLE,
    LINE_HEIGHT,
    LITERAL_TEXT,
    MID_GREY,
    NEAR_BLACK,
    SMALL_FONT,
    Style,
)
from patchimp._report.plots.colours import style

CLASS_WIDTH = 0.125  # the least in which a class can be named
_MOST_RUG_MARKS = 400
_RUG_HEIGHT = 0.025  # as a share of the panel's
_LINE_STYLES = ("-", "--", "-.", ":")
_LONG_TAIL = 3  # An outer bin is cut if it is this many times as wide as all the inner ones.
_FEWEST_EDGES_TO_CUT = 11
_LETTERS_ACROSS = 22  # of a panel's upright ticks


@dataclass(frozen=True, eq=False)
class Effect:
    """What one series shows of a feature: a curve for each of its outputs."""

    first_curve_number: int
    """The number of its first curve among the figure's, which picks colour and marker."""
    edges: np.ndarray
    classes: Sequence[str]
    """The name at each edge, if the feature has classes."""
    heights: np.ndarray  # (edge, output)
    margins: np.ndarray | None  # (edge, output)
    heights_by_model: Sequence[np.ndarray]  # of each single model, if they are to be drawn
    feature_values: np.ndarray  # (point,)


@dataclass(frozen=True, eq=False)
class CurvePanel:
    """The effects of one feature, in a figure that has ``curve_count`` kinds of curve."""

    name: str
    effects: Sequence[Effect]
    curve_count: int
    is_centred: bool
    """Whether the curves are about zero, which is then marked."""

    @cached_property
    def classes(self) -> list[str]:
        """The classes of all the effects, which results may order differently."""
        return list(dict.fromkeys(name for effect in self.effects for name in effect.classes))

    @property
    def extra_height(self) -> float:
        """The inches that the x label adds when it is wrapped, and class names when turned."""
        label_lines = canvas.most_lines([self._x_label]) - 1
        turned_names = canvas.widest_line(self._class_tick_labels) if self._are_labels_turned else 0
        return LINE_HEIGHT * label_lines + turned_names

    @property
    def cut_sides(self) -> list[int]:
        """The sides, 0 for left and 1 for right, where an outer bin runs on beyond the panel."""
        if self._x_limits is None:
            return []
        left, right = self._x_limits
        edges = np.concatenate([effect.edges for effect in self.effects])
        is_cut = edges.min() < left, edges.max() > right
        return [side for side in (0, 1) if is_cut[side]]

    def visible_heights(self, with_bands: bool) -> np.ndarray:
        """Return every y that the curves, and perhaps their bands, reach within the panel.

        An effect is one series' curves, with (edge, output) ``heights``. Where the x axis is cut
        short, they are read at its limits. 0 is included if the curves are centred.
        """
        reached = [np.zeros(1 if self.is_centred else 0)]
        for effect in self.effects:
            height_arrays = [effect.heights, *effect.heights_by_model]
            if with_bands and effect.margins is not None:
                height_arrays += [effect.heights - effect.margins, effect.heights + effect.margins]
            for heights in np.hstack(height_arrays).T:
                if self.cut_sides and self._x_limits is not None:
                    heights = np.interp(effect.edges.clip(*self._x_limits), effect.edges, heights)
                reached.append(heights[np.isfinite(heights)])
        return np.concatenate(reached)

    def draw(self, ax: Axes) -> dict[int, Artist]:
        """Draw one feature's curves, rugs and x axis, but leave the y limits to the caller.

        Return each curve's mark for a legend, by the curve's number in the figure.
        """
        marks = {}
        for row, effect in enumerate(self.effects):
            for output in range(effect.heights.shape[1]):
                marks[effect.first_curve_number + output] = self._draw_curve(ax, effect, output)
            self._draw_rug(ax, effect, row)
        if self.is_centred:
            ax.axhline(0, color=MID_GREY, linewidth=0.6, zorder=1)
        ax.grid(axis="y", color=canvas.FAINT_GREY, linewidth=0.5)
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_xlabel(self._x_label, **LABEL_STYLE)
        if self.classes:
            rotation = 90 if self._are_labels_turned else 0
            ax.set_xticks(
                range(len(self.classes)), self._class_tick_labels, rotation=rotation, **LITERAL_TEXT
            )
            ax.set_xlim(-0.6, len(self.classes) - 0.4)
        else:
            self._draw_numeric_x_axis(ax)
        return marks

    @property
    def _x_label(self) -> str:
        """The feature's name, wrapped to fit under the panel."""
        return canvas.wrapped(self.name, letters=24)

    @property
    def _class_tick_labels(self) -> list[str]:
        """The names of the feature's classes, shortened for the x axis."""
        return [canvas.shortened(name, letters=20) for name in self.classes]

    @property
    def _are_labels_turned(self) -> bool:
        """Whether the names of the classes are too long to stand side by side."""
        longest = max(map(len, self._class_tick_labels), default=0)
        return len(self._class_tick_labels) * (longest + 1) > _LETTERS_ACROSS

    def _x_of(self, effect: Effect) -> np.ndarray:
        """Return the x of each of an effect's edges: its value, or its class's place along x."""
        if not effect.classes:
            return effect.edges
        place_of_class = {name: place for place, name in enumerate(self.classes)}
        return np.array([place_of_class[name] for name in effect.classes])

    def _colour(self, number: int) -> str:
        """Return the colour of the curve with this number in the figure."""
        return feature_colours(self.curve_count)[number]

    def _draw_curve(self, ax: Axes, effect: Effect, output: int) -> Artist:
        """Draw one output of one series' effect, and return its mark for a legend.

        It is a line with a band, or dots with whiskers for classes. Any single models are thin
        lines.
        """
        number = effect.first_curve_number + output
        x, heights = self._x_of(effect), effect.heights[:, output]  # (edge,)
        margins = None if effect.margins is None else effect.margins[:, output]
        mark_style: Style = style(number) | {"color": self._colour(number), "markersize": 3.5}
        are_dots = bool(effect.classes) or len(x) == 1
        if effect.classes:  # Each curve has its own place beside the class's tick.
            x = x + 0.6 * ((number + 0.5) / self.curve_count - 0.5)

        mark: Artist
        if are_dots:
            mark = ax.errorbar(x, heights, margins, linestyle="none", elinewidth=1, **mark_style)[0]
        else:
            if margins is not None:
                low, high = heights - margins, heights + margins
                ax.fill_between(x, low, high, color=mark_style["color"], alpha=0.2, linewidth=0)
            mark_style["markevery"] = [len(x) // 2] if self.curve_count > 1 else []
            line_style = _LINE_STYLES[number % len(_LINE_STYLES)]
            [mark] = ax.plot(x, heights, linestyle=line_style, linewidth=1.5, **mark_style)
        single_model_style: Style = (
            {"linestyle": "none", "marker": "_"} if are_dots else {"linewidth": 0.5}
        )
        single_model_style["color"] = NEAR_BLACK if self.curve_count == 1 else mark_style["color"]
        for model_heights in effect.heights_by_model:
            ax.plot(x, model_heights[:, output], alpha=0.5, zorder=1.5, **single_model_style)
        return mark

    def _draw_rug(self, ax: Axes, effect: Effect, row: int) -> None:
        """Mark the points' values of the feature along the x axis, in the rug's row ``row``.

        The marks of a class lie side by side, so that their width shows how common it is.
        """
        values = np.sort(effect.feature_values)  # (point,)
        mark_count = min(len(values), _MOST_RUG_MARKS)
        x = values[np.linspace(0, len(values) - 1, mark_count, dtype=int)]
        if effect.classes:
            codes = x.astype(int)
            class_sizes = np.bincount(codes, minlength=1)
            place_in_class = np.arange(len(codes)) - np.searchsorted(codes, codes)
            from_middle = place_in_class - class_sizes[codes] / 2
            x = self._x_of(effect)[codes] + 0.8 * from_middle / max(class_sizes.max(), 1)
        is_one_of_several = effect.heights.shape[1] == 1 and self.curve_count > 1
        ax.vlines(
            x,
            _RUG_HEIGHT * row,
            _RUG_HEIGHT * (row + 1),
            transform=ax.get_xaxis_transform(),
            color=self._colour(effect.first_curve_number) if is_one_of_several else NEAR_BLACK,
            alpha=0.45,
            linewidth=0.5,
        )

    def _draw_numeric_x_axis(self, ax: Axes) -> None:
        """Set the x ticks and limits, with an arrow at each side where the curves run on."""
        ax.locator_params(axis="x", nbins=3)
        ax.ticklabel_format(axis="x", scilimits=(-4, 6), useOffset=False)
        ax.xaxis.get_offset_text().set_fontsize(SMALL_FONT)
        if self._x_limits is not None:
            ax.set_xlim(self._x_limits)
        for side in self.cut_sides:
            arrow = "<>"[side]
            ax.plot(
                side,
                0,
                arrow,
                color=NEAR_BLACK,
                markersize=4,
                clip_on=False,
                transform=ax.transAxes,
            )

    @cached_property
    def _x_limits(self) -> tuple[float, float] | None:
        """The x limits, which cut off an outer bin if it is far wider than all the inner ones.

        They are None for classes or few bins, which need no cutting.
        """
        all_edges = [effect.edges for effect in self.effects]  # each (edge,), ascending
        if self.classes or min(map(len, all_edges), default=0) < _FEWEST_EDGES_TO_CUT:
            return None
        lowest, highest = (
            min(edges[0] for edges in all_edges),
            max(edges[-1] for edges in all_edges),
        )
        inner_low, inner_high = (
            min(edges[1] for edges in all_edges),
            max(edges[-2] for edges in all_edges),
        )
        inner_range = inner_high - inner_low
        left = (
            inner_low - inner_range / 2
            if inner_low - lowest > _LONG_TAIL * inner_range
            else lowest - inner_range / 20
        )
        right = (
            inner_high + inner_range / 2
            if highest - inner_high > _LONG_TAIL * inner_range
            else highest + inner_range / 20
        )
        return left, right
