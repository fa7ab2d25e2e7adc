"""Draw the rasters of `map_attribution`: one layer alone, or a page of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import xarray as xr
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator, MaxNLocator, StrMethodFormatter

from patchimp._core.errors import unknown
from patchimp._rasters.grid import crs_name
from patchimp._report.contents import names
from patchimp._report.kinds.maps.contents import only_output, shows_change
from patchimp._report.plots import canvas, captions
from patchimp._report.plots.canvas import (
    CAPTION,
    LABEL,
    LINE,
    PAGE_WIDTH,
    PLAIN,
    RULE,
    SMALL,
    Display,
)
from patchimp._report.plots.colours import add_colour_bar, arrows_for, percentage
from patchimp._report.plots.map_cells import Classes, MapCells, ShadedLayer, layer_names
from patchimp._report.plots.map_frame import add_map_legend

PANELS_BY_DEFAULT = 8
_MARGIN, _GAP = 0.1, 0.08
_ROOM_FOR_TICKS = 0.22
_ROOM_FOR_BAR, _BAR_WIDTH = 0.72, 0.09
_TALLEST_OVERVIEW, _TALLEST_PANEL = 2.15, 1.45
_SMALLEST_PANEL = 1.0
_LEGEND_LINE = 0.155


def draw_maps(
    maps: xr.Dataset, name: str | None, target: str | None, top: int | None, display: Display
) -> Axes:
    """Draw the feature or layer of this name, or else a page of maps. Return the first axes."""
    maps = only_output(maps, target)
    features = names(maps, "feature")
    if name is None and display.ax is None:
        return _draw_page(MapCells.read(maps, features), top, display)
    name = "dominant" if name is None else str(name)
    if name in features:
        cells = MapCells.read(maps, [name])
        [scale] = cells.attribution_scales([0], display)
        ax = _draw_alone(cells, scale._replace(title=cells.attribution_label), display)
        ax.set_title(canvas.wrapped(scale.title, 60), **LABEL)
        return ax
    if name not in layer_names(maps):
        raise unknown("feature", name, [*features, *layer_names(maps)])
    cells = MapCells.read(maps, features if name == "dominant" else [])
    return _draw_alone(cells, cells.layer(name, display), display)


def _draw_alone(cells: MapCells, layer: ShadedLayer | Classes, display: Display) -> Axes:
    ax = cells.frame.axes(display, _sentences(cells, [layer]))
    if isinstance(layer, Classes):
        cells.draw_classes(ax, layer)
        add_map_legend(ax, layer.colours.entries, layer.title, display)
    else:
        image = cells.draw_scale(ax, layer)
        bar = _add_bar(cells, [layer], image, ax.inset_axes((1.03, 0, 0.04, 1)))
        bar.set_label(canvas.wrapped(layer.title), **LABEL)
    cells.add_scale_bar(ax)
    return ax


def _add_bar(
    cells: MapCells, scales: Sequence[ShadedLayer], image: AxesImage, bar_ax: Axes
) -> Colorbar:
    """Draw the colour bar that some layers share, from the image of one of them."""
    scale = scales[0]
    is_in_colour = cells.is_mapped & ~(cells.is_not_applicable & scale.is_greyed)
    values = np.concatenate([layer.values[is_in_colour] for layer in scales])
    arrows = arrows_for(values, scale.low, scale.high)
    bar = add_colour_bar(bar_ax, image, "", cax=bar_ax, extend=arrows)
    bar.ax.spines[:].set_linewidth(0.4)
    bar.ax.tick_params(width=0.4, length=2.5)
    if scale.is_logarithmic:
        has_many_decades = scale.high > 100 * scale.low
        bar.set_ticks(LogLocator(subs=[1] if has_many_decades else [1, 2, 5]))
        bar.formatter = StrMethodFormatter("{x:g}")
        bar.minorticks_off()
    else:
        bar.set_ticks(MaxNLocator(5, steps=[1, 2, 5, 10], integer=scale.is_count))
    if scale.threshold is not None:
        bar_ax.axhline(scale.threshold, color="white", linewidth=3)
        bar_ax.axhline(scale.threshold, color="black", linewidth=1.2)
    return bar


def _sentences(cells: MapCells, layers: Sequence[ShadedLayer | Classes]) -> list[str]:
    """Say how the map was made, and what the colours of these layers leave unsaid."""
    sentences = captions.map_source(cells.maps)
    legends = [layer.colours.entries for layer in layers if isinstance(layer, Classes)]
    legend_names = [name for entries in legends for name in entries]
    scales = [layer for layer in layers if isinstance(layer, ShadedLayer)]
    if any(name.startswith("in doubt") for name in legend_names):
        sentences.append("In doubt: the largest attribution leads by less than its error.")
    has_grey = any(scale.is_greyed for scale in scales) or any(
        name.startswith("not applicable") for name in legend_names
    )
    if has_grey and cells.is_not_applicable.any():
        share = percentage(cells.share_of_area(cells.is_not_applicable))
        sentences.append(
            f"Grey: not applicable, as the cell is too unlike the training points "
            f"({share} of the area)."
        )
    elif has_grey and "applicable" in cells.maps:
        sentences.append("Every cell shown is in the area of applicability.")
    if has_grey and "n_out_of_range" in cells.maps:
        share_beyond = cells.share_of_area(cells.maps["n_out_of_range"].values > 0)
        if share_beyond:
            sentences.append(
                f"In {percentage(share_beyond)} of the area, a layer is beyond the points' range."
            )
    for threshold in (scale.threshold for scale in scales if scale.threshold is not None):
        sentences.append(
            f"The line on the scale of dissimilarity is its threshold, {threshold:.2g}."
        )
    if cells.step > 1:
        sentences.append(f"One row and column in {cells.step} is shown.")
    return sentences


# The page. Maps keep their shape, which matplotlib's layouts would leave ragged, so all its parts
# are placed here, in inches from the top left corner.


@dataclass(frozen=True)
class _Page:
    """A figure that is filled from the top."""

    figure: Figure

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        page_width, page_height = self.figure.get_size_inches()
        bottom = page_height - top - height
        place = left / page_width, bottom / page_height, width / page_width, height / page_height
        ax = self.figure.add_axes(place)
        ax.spines[:].set(linewidth=0.4, color=RULE)
        return ax

    def write(self, left: float, top: float, text: str, style: canvas.Style) -> None:
        page_width, page_height = self.figure.get_size_inches()
        self.figure.text(left / page_width, 1 - top / page_height, text, va="top", **style)


@dataclass(frozen=True)
class _Overview:
    """The upper part of a page: two maps in each row, each with its key on the right."""

    cells: MapCells
    layers: Sequence[ShadedLayer | Classes]
    page_width: float

    @property
    def _legends(self) -> list[list[str]]:
        return [list(layer.colours.entries) for layer in self.layers if isinstance(layer, Classes)]

    @property
    def _map_size(self) -> tuple[float, float]:
        legend_width = 0.3 + max(canvas.widest_line(legend) for legend in self._legends)
        room = self.page_width - 2 * _MARGIN - _ROOM_FOR_TICKS - _ROOM_FOR_BAR - legend_width
        shape = self.cells.frame.height_per_width
        width = min(room / 2, _TALLEST_OVERVIEW / shape)
        return width, width * shape

    @property
    def _titles(self) -> list[str]:
        letters = int(14 * (self._map_size[0] + _ROOM_FOR_BAR))
        return [
            canvas.wrapped(f"({letter}) {layer.title}", letters)
            for letter, layer in zip(ascii_lowercase, self.layers, strict=False)
        ]

    @property
    def _title_height(self) -> float:
        return LINE * canvas.most_lines(self._titles) + 0.07

    @property
    def _row_height(self) -> float:
        legend_height = _LEGEND_LINE * max(map(len, self._legends))
        return self._title_height + max(self._map_size[1] + _ROOM_FOR_TICKS, legend_height, 1.2)

    @property
    def height(self) -> float:
        return self._row_height * len(self.layers) / 2

    def draw(self, page: _Page, top: float) -> Axes:
        """Draw the maps, and return the first, which has the coordinates and the scale bar."""
        width, height = self._map_size
        axes = []
        for number, (layer, title) in enumerate(zip(self.layers, self._titles, strict=True)):
            row, column = divmod(number, 2)
            left = _MARGIN + _ROOM_FOR_TICKS + column * (max(width, 1.6) + _ROOM_FOR_BAR)
            map_top = top + row * self._row_height + self._title_height
            ax = page.axes(left, map_top, width, height)
            if isinstance(layer, Classes):
                self.cells.draw_classes(ax, layer)
                canvas.add_side_legend(ax, layer.colours.entries)
            else:
                bar_ax = page.axes(left + width + _GAP, map_top, _BAR_WIDTH, max(height, 1))
                _add_bar(self.cells, [layer], self.cells.draw_scale(ax, layer), bar_ax)
            ax.set_title(title, loc="left", pad=4, **LABEL)
            axes.append(ax)
        first, *others = axes
        for ax in others:
            ax.set(xticks=[], yticks=[])
        self.cells.frame.add_small_ticks(first)
        self.cells.add_scale_bar(first)
        return first


@dataclass(frozen=True)
class _Panels:
    """The lower part of a page: a small map for each feature, on one scale."""

    cells: MapCells
    scales: Sequence[ShadedLayer]
    heading: str

    @property
    def _column_count(self) -> int:
        shape = min(self.cells.frame.height_per_width, 1.5)
        square_page = math.sqrt(len(self.scales) * shape)
        return canvas.column_count(len(self.scales), max(4, math.ceil(square_page)))

    @property
    def page_width(self) -> float:
        return max(PAGE_WIDTH, self._column_count * _SMALLEST_PANEL + 1.1)

    @property
    def _column_width(self) -> float:
        room = self.page_width - 2 * _MARGIN - _ROOM_FOR_TICKS - _ROOM_FOR_BAR
        widest_panel = _TALLEST_PANEL / self.cells.frame.height_per_width
        return min(room / self._column_count, max(widest_panel + _GAP, 1.2))

    @property
    def _panel_size(self) -> tuple[float, float]:
        shape = self.cells.frame.height_per_width
        width = min(self._column_width - _GAP, _TALLEST_PANEL / shape)
        return width, width * shape

    @property
    def _titles(self) -> list[str]:
        return [canvas.wrapped(scale.title, int(self._column_width * 16)) for scale in self.scales]

    @property
    def _title_height(self) -> float:
        return 0.13 * canvas.most_lines(self._titles) + 0.1

    @property
    def height(self) -> float:
        row_count = math.ceil(len(self.scales) / self._column_count)
        rows_height = row_count * (self._title_height + self._panel_size[1])
        return LINE + max(rows_height, self._title_height + 1)

    def draw(self, page: _Page, top: float) -> None:
        left, (width, height) = _MARGIN + _ROOM_FOR_TICKS, self._panel_size
        page.write(left, top, self.heading, LABEL)
        first_row_top = top + LINE + self._title_height
        for number, (scale, title) in enumerate(zip(self.scales, self._titles, strict=True)):
            row, column = divmod(number, self._column_count)
            panel_top = first_row_top + row * (self._title_height + height)
            ax = page.axes(left + column * self._column_width, panel_top, width, height)
            image = self.cells.draw_scale(ax, scale)
            ax.set(xticks=[], yticks=[])
            ax.set_title(title, fontsize=SMALL, pad=2.5, **PLAIN)

        bar_height = min(self.height - LINE - self._title_height, 3)
        bar_left = left + self._column_count * self._column_width
        bar_ax = page.axes(bar_left, first_row_top, _BAR_WIDTH, bar_height)
        _add_bar(self.cells, self.scales, image, bar_ax)


def _draw_page(cells: MapCells, top: int | None, display: Display) -> Axes:
    """Draw the prediction, the dominant feature and their reliability, over each leader's share."""
    layers = [cells.layer(name, display) for name in _overview_layers(cells.maps)]
    sizes = cells.mean_absolute_attribution()
    candidates = np.argsort(-sizes, kind="stable")
    if shows_change(cells.maps):  # A layer that did not change has no share of the change.
        candidates = candidates[: max(np.count_nonzero(sizes), 1)]
    shown = candidates[:top].tolist()
    canvas.check_panel_count(len(shown))

    heading = f"({ascii_lowercase[len(layers)]}) {cells.attribution_label}"
    panels = _Panels(cells, cells.attribution_scales(shown, display), heading)
    overview = _Overview(cells, layers, panels.page_width)
    sentences = _sentences(cells, layers) + _sentences_of_page(cells, len(shown), len(candidates))
    caption = display.caption_lines(sentences, panels.page_width - 2 * _MARGIN - _ROOM_FOR_TICKS)

    panels_top = _MARGIN + overview.height + 0.05
    caption_top = panels_top + panels.height + _MARGIN
    page_height = caption_top + LINE * len(caption) + _MARGIN
    page = _Page(pyplot.figure(figsize=(panels.page_width, page_height), layout="none"))
    first = overview.draw(page, _MARGIN)
    panels.draw(page, panels_top)
    if caption:
        page.write(_MARGIN + _ROOM_FOR_TICKS, caption_top, "\n".join(caption), CAPTION)
    return first


def _overview_layers(maps: xr.Dataset) -> list[str]:
    """Name the two or four layers at the head of a page. A legend needs the right-hand column."""
    first_row = ["change" if shows_change(maps) else "prediction", "dominant"]
    if "dissimilarity" not in maps:
        return first_row
    return [
        *first_row,
        "dissimilarity",
        "prediction_sd" if "prediction_sd" in maps else "most_dissimilar",
    ]


def _sentences_of_page(cells: MapCells, shown_count: int, candidate_count: int) -> list[str]:
    feature_count = cells.maps.sizes["feature"]
    shown = (
        "Features"
        if shown_count == feature_count
        else f"The top {shown_count} of {feature_count:,} features"
    )
    sentences = [f"{shown} by mean absolute attribution, on one scale."]
    if candidate_count < feature_count:
        sentences.append(f"The change comes from {candidate_count:,} of the {feature_count:,}.")
    if crs_name(cells.grid.crs) not in ("no CRS", "unknown"):
        sentences.append(f"Coordinates: {crs_name(cells.grid.crs).replace('_', ' ')}.")
    return sentences
