"""Draw the rasters of `map_attribution`: one view alone, or a page of them."""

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
    CAPTION_STYLE,
    LABEL_STYLE,
    LINE_HEIGHT,
    LITERAL_TEXT,
    MID_GREY,
    PAGE_WIDTH,
    SMALL_FONT,
    DisplayOptions,
)
from patchimp._report.plots.colours import add_colour_bar, colour_bar_arrows, percentage
from patchimp._report.plots.map_cells import ClassView, MapCells, ShadedView, view_names
from patchimp._report.plots.map_frame import add_map_legend

PANELS_BY_DEFAULT = 8
_MARGIN, _GAP = 0.1, 0.08
_ROOM_FOR_TICKS = 0.22
_ROOM_FOR_BAR, _BAR_WIDTH = 0.72, 0.09
_TALLEST_OVERVIEW, _TALLEST_PANEL = 2.15, 1.45
_SMALLEST_PANEL = 1.0
_LEGEND_LINE = 0.155


def draw_maps(
    maps: xr.Dataset, name: str | None, target: str | None, top: int | None, display: DisplayOptions
) -> Axes:
    """Draw the feature or view of this name, or else a page of maps. Return the first axes.

    A page has a small map for each of the ``top`` features.
    """
    maps = only_output(maps, target)
    features = names(maps, "feature")
    if name is None and display.ax is None:
        return _draw_page(MapCells.read(maps, features), top, display)
    name = "dominant" if name is None else str(name)
    if name in features:
        cells = MapCells.read(maps, [name])
        [view] = cells.attribution_views([0], display)
        ax = _draw_alone(cells, view._replace(title=cells.attribution_label), display)
        ax.set_title(canvas.wrapped(view.title, letters=60), **LABEL_STYLE)
        return ax
    if name not in view_names(maps):
        raise unknown("feature", name, [*features, *view_names(maps)])
    cells = MapCells.read(maps, features if name == "dominant" else [])
    return _draw_alone(cells, cells.view(name, display), display)


def _draw_alone(cells: MapCells, view: ShadedView | ClassView, display: DisplayOptions) -> Axes:
    """Draw one view of a map on axes of its own, with its legend or colour bar."""
    ax = cells.frame.axes(display, _caption_sentences(cells, [view]))
    if isinstance(view, ClassView):
        cells.draw_classes(ax, view)
        add_map_legend(ax, view.colours.entries, view.title, display)
    else:
        image = cells.draw_shaded(ax, view)
        bar = _add_shared_colour_bar(cells, [view], image, ax.inset_axes((1.03, 0, 0.04, 1)))
        bar.set_label(canvas.wrapped(view.title), **LABEL_STYLE)
    cells.add_scale_bar(ax)
    return ax


def _add_shared_colour_bar(
    cells: MapCells, views: Sequence[ShadedView], image: AxesImage, bar_ax: Axes
) -> Colorbar:
    """Draw the colour bar that some views share, from the image of one of them."""
    first_view = views[0]
    is_in_colour = cells.is_mapped & ~(cells.is_not_applicable & first_view.is_greyed)  # (row, col)
    values = np.concatenate([view.values[is_in_colour] for view in views])
    arrows = colour_bar_arrows(values, first_view.low, first_view.high)
    bar = add_colour_bar(bar_ax, image, label="", cax=bar_ax, extend=arrows)
    bar.ax.spines[:].set_linewidth(0.4)
    bar.ax.tick_params(width=0.4, length=2.5)
    if first_view.is_logarithmic:
        has_many_decades = first_view.high > 100 * first_view.low
        bar.set_ticks(LogLocator(subs=[1] if has_many_decades else [1, 2, 5]))
        bar.formatter = StrMethodFormatter("{x:g}")
        bar.minorticks_off()
    else:
        bar.set_ticks(MaxNLocator(5, steps=[1, 2, 5, 10], integer=first_view.is_count))
    if first_view.threshold is not None:
        bar_ax.axhline(first_view.threshold, color="white", linewidth=3)
        bar_ax.axhline(first_view.threshold, color="black", linewidth=1.2)
    return bar


def _caption_sentences(cells: MapCells, views: Sequence[ShadedView | ClassView]) -> list[str]:
    """Return a caption's sentences on how the map was made, and on these views' colours."""
    sentences = captions.map_source(cells.dataset)
    legends = [view.colours.entries for view in views if isinstance(view, ClassView)]
    legend_names = [name for entries in legends for name in entries]
    shaded_views = [view for view in views if isinstance(view, ShadedView)]
    if any(name.startswith("in doubt") for name in legend_names):
        sentences.append("In doubt: the largest attribution leads by less than its error.")
    has_grey = any(shaded.is_greyed for shaded in shaded_views) or any(
        name.startswith("not applicable") for name in legend_names
    )
    if has_grey and cells.is_not_applicable.any():
        area_text = percentage(cells.share_of_area(cells.is_not_applicable))
        sentences.append(
            f"Grey: not applicable, as the cell is too unlike the training points "
            f"({area_text} of the area)."
        )
    elif has_grey and "applicable" in cells.dataset:
        sentences.append("Every cell shown is in the area of applicability.")
    if has_grey and "n_out_of_range" in cells.dataset:
        area_beyond = cells.share_of_area(cells.dataset["n_out_of_range"].values > 0)
        if area_beyond:
            sentences.append(
                f"In {percentage(area_beyond)} of the area, a layer is beyond the points' range."
            )
    for threshold in (shaded.threshold for shaded in shaded_views if shaded.threshold is not None):
        sentences.append(
            f"The line on the scale of dissimilarity is its threshold, {threshold:.2g}."
        )
    if cells.stride > 1:
        sentences.append(f"One row and column in {cells.stride} is shown.")
    return sentences


# The page. Maps keep their shape, which matplotlib's layouts would leave ragged, so all its parts
# are placed here, in inches from the top left corner.


@dataclass(frozen=True)
class _Page:
    """A figure that is filled from the top."""

    figure: Figure

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        """Add axes at a place that is given in inches from the page's top left corner."""
        page_width, page_height = self.figure.get_size_inches()
        bottom = page_height - top - height
        place = left / page_width, bottom / page_height, width / page_width, height / page_height
        ax = self.figure.add_axes(place)
        ax.spines[:].set(linewidth=0.4, color=MID_GREY)
        return ax

    def write(self, left: float, top: float, text: str, style: canvas.Style) -> None:
        """Write text at a place that is given in inches from the page's top left corner."""
        page_width, page_height = self.figure.get_size_inches()
        self.figure.text(left / page_width, 1 - top / page_height, text, va="top", **style)


@dataclass(frozen=True)
class _Overview:
    """The upper part of a page: two maps in each row, each with its key on the right."""

    cells: MapCells
    views: Sequence[ShadedView | ClassView]
    page_width: float

    @property
    def _legend_names(self) -> list[list[str]]:
        """The names in the legend of each view that is coloured by feature."""
        return [list(view.colours.entries) for view in self.views if isinstance(view, ClassView)]

    @property
    def _map_width_and_height(self) -> tuple[float, float]:
        """The inches of each map, such that two fit across the page with their keys."""
        legend_width = 0.3 + max(canvas.widest_line(legend) for legend in self._legend_names)
        free_width = self.page_width - 2 * _MARGIN - _ROOM_FOR_TICKS - _ROOM_FOR_BAR - legend_width
        height_per_width = self.cells.frame.height_per_width
        width = min(free_width / 2, _TALLEST_OVERVIEW / height_per_width)
        return width, width * height_per_width

    @property
    def _titles(self) -> list[str]:
        """Each map's title, lettered from "(a)" and wrapped to its width."""
        letters = int(14 * (self._map_width_and_height[0] + _ROOM_FOR_BAR))
        return [
            canvas.wrapped(f"({letter}) {view.title}", letters)
            for letter, view in zip(ascii_lowercase, self.views, strict=False)
        ]

    @property
    def _title_height(self) -> float:
        """The inches that the tallest of the maps' titles takes."""
        return LINE_HEIGHT * canvas.most_lines(self._titles) + 0.07

    @property
    def _row_height(self) -> float:
        """The inches for one row of two maps, with their titles, ticks and legends."""
        legend_height = _LEGEND_LINE * max(map(len, self._legend_names))
        return self._title_height + max(
            self._map_width_and_height[1] + _ROOM_FOR_TICKS, legend_height, 1.2
        )

    @property
    def height(self) -> float:
        """The inches that all the rows of maps take, at two views to a row."""
        return self._row_height * len(self.views) / 2

    def draw(self, page: _Page, top: float) -> Axes:
        """Draw the views two to a row, from ``top`` inches down the page.

        Return the first map's axes, which have the coordinates and the scale bar.
        """
        width, height = self._map_width_and_height
        axes = []
        for number, (view, title) in enumerate(zip(self.views, self._titles, strict=True)):
            row, column = divmod(number, 2)
            left = _MARGIN + _ROOM_FOR_TICKS + column * (max(width, 1.6) + _ROOM_FOR_BAR)
            map_top = top + row * self._row_height + self._title_height
            ax = page.axes(left, map_top, width, height)
            if isinstance(view, ClassView):
                self.cells.draw_classes(ax, view)
                canvas.add_side_legend(ax, view.colours.entries)
            else:
                bar_ax = page.axes(left + width + _GAP, map_top, _BAR_WIDTH, max(height, 1))
                _add_shared_colour_bar(self.cells, [view], self.cells.draw_shaded(ax, view), bar_ax)
            ax.set_title(title, loc="left", pad=4, **LABEL_STYLE)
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
    views: Sequence[ShadedView]
    heading: str

    @property
    def _column_count(self) -> int:
        """The number of small maps in a row: about four, or enough to keep their grid square."""
        height_per_width = min(self.cells.frame.height_per_width, 1.5)
        columns_of_a_square = math.sqrt(len(self.views) * height_per_width)
        return canvas.column_count(len(self.views), max(4, math.ceil(columns_of_a_square)))

    @property
    def page_width(self) -> float:
        """The page's width in inches: a journal's, or more if the small maps need it."""
        return max(PAGE_WIDTH, self._column_count * _SMALLEST_PANEL + 1.1)

    @property
    def _column_width(self) -> float:
        """The inches across one small map and the gap beside it."""
        free_width = self.page_width - 2 * _MARGIN - _ROOM_FOR_TICKS - _ROOM_FOR_BAR
        widest_panel = _TALLEST_PANEL / self.cells.frame.height_per_width
        return min(free_width / self._column_count, max(widest_panel + _GAP, 1.2))

    @property
    def _panel_width_and_height(self) -> tuple[float, float]:
        """The inches of each small map, in its true shape."""
        height_per_width = self.cells.frame.height_per_width
        width = min(self._column_width - _GAP, _TALLEST_PANEL / height_per_width)
        return width, width * height_per_width

    @property
    def _titles(self) -> list[str]:
        """Each feature's name, wrapped to the width of its small map."""
        return [canvas.wrapped(view.title, int(self._column_width * 16)) for view in self.views]

    @property
    def _title_height(self) -> float:
        """The inches that the tallest of the small maps' titles takes."""
        return 0.13 * canvas.most_lines(self._titles) + 0.1

    @property
    def height(self) -> float:
        """The inches that the heading and all the rows of small maps take."""
        row_count = math.ceil(len(self.views) / self._column_count)
        rows_height = row_count * (self._title_height + self._panel_width_and_height[1])
        return LINE_HEIGHT + max(rows_height, self._title_height + 1)

    def draw(self, page: _Page, top: float) -> None:
        """Draw each feature's small map and one colour bar, from ``top`` inches down the page."""
        left, (width, height) = _MARGIN + _ROOM_FOR_TICKS, self._panel_width_and_height
        page.write(left, top, self.heading, LABEL_STYLE)
        first_row_top = top + LINE_HEIGHT + self._title_height
        for number, (view, title) in enumerate(zip(self.views, self._titles, strict=True)):
            row, column = divmod(number, self._column_count)
            panel_top = first_row_top + row * (self._title_height + height)
            ax = page.axes(left + column * self._column_width, panel_top, width, height)
            image = self.cells.draw_shaded(ax, view)
            ax.set(xticks=[], yticks=[])
            ax.set_title(title, fontsize=SMALL_FONT, pad=2.5, **LITERAL_TEXT)

        bar_height = min(self.height - LINE_HEIGHT - self._title_height, 3)
        bar_left = left + self._column_count * self._column_width
        bar_ax = page.axes(bar_left, first_row_top, _BAR_WIDTH, bar_height)
        _add_shared_colour_bar(self.cells, self.views, image, bar_ax)


def _draw_page(cells: MapCells, top: int | None, display: DisplayOptions) -> Axes:
    """Draw a page: the prediction, the dominant feature and their reliability, then features.

    Each of the ``top`` features by mean absolute attribution gets a small map. Return the first
    axes.
    """
    views = [cells.view(name, display) for name in _overview_names(cells.dataset)]
    importances = cells.mean_absolute_attribution()  # (feature,)
    ranked_features = np.argsort(-importances, kind="stable")  # numbers, the largest first
    if shows_change(cells.dataset):  # A feature that did not change has no share of the change.
        ranked_features = ranked_features[: max(np.count_nonzero(importances), 1)]
    shown_features = ranked_features[:top].tolist()
    canvas.check_panel_count(len(shown_features))

    heading = f"({ascii_lowercase[len(views)]}) {cells.attribution_label}"
    panels = _Panels(cells, cells.attribution_views(shown_features, display), heading)
    overview = _Overview(cells, views, panels.page_width)
    sentences = _caption_sentences(cells, views) + _sentences_of_page(
        cells, len(shown_features), len(ranked_features)
    )
    caption = display.caption_lines(sentences, panels.page_width - 2 * _MARGIN - _ROOM_FOR_TICKS)

    panels_top = _MARGIN + overview.height + 0.05
    caption_top = panels_top + panels.height + _MARGIN
    page_height = caption_top + LINE_HEIGHT * len(caption) + _MARGIN
    page = _Page(pyplot.figure(figsize=(panels.page_width, page_height), layout="none"))
    first_ax = overview.draw(page, _MARGIN)
    panels.draw(page, panels_top)
    if caption:
        page.write(_MARGIN + _ROOM_FOR_TICKS, caption_top, "\n".join(caption), CAPTION_STYLE)
    return first_ax


def _overview_names(maps: xr.Dataset) -> list[str]:
    """Name the two or four views at the top of a page, row by row.

    Those that have a legend are in the right-hand column, which has room for one.
    """
    first_row = ["change" if shows_change(maps) else "prediction", "dominant"]
    if "dissimilarity" not in maps:
        return first_row
    return [
        *first_row,
        "dissimilarity",
        "prediction_sd" if "prediction_sd" in maps else "most_dissimilar",
    ]


def _sentences_of_page(cells: MapCells, shown_count: int, candidate_count: int) -> list[str]:
    """Return the caption's sentences on which features have a small map, and on the CRS.

    ``candidate_count`` is how many could have one: in a map of change, only those that changed.
    """
    feature_count = cells.dataset.sizes["feature"]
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
