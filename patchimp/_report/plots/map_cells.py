"""The cells of a map that a figure shows, and the views that can be drawn of them."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LogNorm, Normalize, to_rgba
from matplotlib.image import AxesImage

from patchimp._core.budgets import PROCESS_BYTES
from patchimp._core.errors import PatchimpError
from patchimp._core.ground import crs_of
from patchimp._rasters.grid import Grid
from patchimp._report.contents import names, output_of
from patchimp._report.kinds.maps.areas import cell_areas
from patchimp._report.kinds.maps.contents import applicable_cells, dominant_cells, shows_change
from patchimp._report.kinds.maps.gridded import GriddedMap
from patchimp._report.plots.canvas import DisplayOptions, capitalised
from patchimp._report.plots.colours import (
    IN_DOUBT,
    NOT_APPLICABLE,
    Category,
    ClassColours,
    central_range,
    feature_map_colours,
    signed_colours,
    signed_limit,
)
from patchimp._report.plots.map_frame import MapFrame

_PREDICTIONS = ("prediction", "prediction_before")
# The variables that can be drawn by name, besides "dominant" and "change".
_VARIABLES = (*_PREDICTIONS, "prediction_sd", "dissimilarity", "most_dissimilar", "n_out_of_range")
_LOGARITHMS = ("log", "log10", "log1p")
_MOST_CELLS_ACROSS = 1200  # what 300 dpi can show of one map
_LONGEST_OUTLINE = 25  # times the frame's own, beyond which it would hide the cells


class ShadedView(NamedTuple):
    """One drawn map of numbers, with its colours."""

    title: str
    values: np.ndarray  # (row, col)
    colours: Colormap
    low: float
    high: float
    is_greyed: bool = True  # whether cells that are not applicable are hidden
    threshold: float | None = None  # a value to mark on the colour bar
    is_logarithmic: bool = False
    is_count: bool = False


class ClassView(NamedTuple):
    """One drawn map that names a feature in each cell."""

    title: str
    colours: ClassColours  # of the mapped cells


def view_names(maps: xr.Dataset) -> list[str]:
    """Name what can be drawn of a map, besides each feature's attribution."""
    of_change = ["change"] if shows_change(maps) else []
    return ["dominant", *of_change, *(name for name in _VARIABLES if name in maps)]


@dataclass(frozen=True, eq=False)
class MapCells:
    """Every ``stride``-th row and column of a map of one output, loaded, from the north-west."""

    dataset: xr.Dataset
    grid: Grid
    stride: int
    frame: MapFrame

    @classmethod
    def read(cls, maps: xr.Dataset, features: list[str]) -> "MapCells":
        """Read some features' attributions and all other variables of a map, in one pass.

        Only every ``stride``-th row and column is read, so that it fits in a figure and in memory.
        """
        feature_numbers = [names(maps, "feature").index(name) for name in features]
        gridded = GriddedMap.of(maps.isel(feature=np.array(feature_numbers, int)))
        variables = [name for name in ("attribution", "applicable", *_VARIABLES) if name in maps]
        height, width = gridded.grid.height, gridded.grid.width
        whole_bytes = 4 * height * width * (len(features) + len(variables))
        stride_for_memory = math.sqrt(whole_bytes / (PROCESS_BYTES // 2))
        stride = math.ceil(
            max(height / _MOST_CELLS_ACROSS, width / _MOST_CELLS_ACROSS, stride_for_memory)
        )
        grid, thinned = gridded.thinned(variables, stride)
        if thinned["prediction"].isnull().all():
            raise PatchimpError("No cell of this map has a value. Widen the selection.")
        frame = MapFrame(crs_of(maps), *gridded.grid.bounds)
        return cls(thinned.transpose(..., "y", "x"), grid, stride, frame)

    @cached_property
    def is_mapped(self) -> np.ndarray:
        """Whether each (row, col) cell has a prediction."""
        return np.isfinite(self.dataset["prediction"].values)

    @cached_property
    def is_not_applicable(self) -> np.ndarray:
        """Whether each (row, col) cell is mapped, but outside the area of applicability."""
        if "applicable" not in self.dataset:
            return np.zeros_like(self.is_mapped)
        return self.is_mapped & (applicable_cells(self.dataset) == 0)

    @cached_property
    def mapped_cell_areas(self) -> np.ndarray:
        """The area on the ground of each mapped cell, row after row."""
        return cell_areas(self.grid, self.frame.crs)[self.is_mapped]

    def share_of_area(self, is_counted: np.ndarray) -> float:
        """Return the share of the mapped area that some (row, col) cells take."""
        return float(np.average(is_counted[self.is_mapped], weights=self.mapped_cell_areas))

    @property
    def attribution_label(self) -> str:
        """The words for a colour bar, such as "Attribution to predicted clay"."""
        change = "the change in " if shows_change(self.dataset) else ""
        return f"Attribution to {change}{output_of(self.dataset)}"

    def mean_absolute_attribution(self) -> np.ndarray:
        """Return the (feature,) means over the mapped area, for the features that were read."""
        return np.array(
            [
                np.average(np.abs(attribution[self.is_mapped]), weights=self.mapped_cell_areas)
                for attribution in self.dataset["attribution"].values
            ]
        )

    # The views.

    def attribution_views(
        self, feature_numbers: list[int], display: DisplayOptions
    ) -> list[ShadedView]:
        """Return a view of attributions for each of these features, with one colour scale."""
        features, attribution = names(self.dataset, "feature"), self.dataset["attribution"].values
        limit = signed_limit(
            [self._of_coloured_cells(attribution[number]) for number in feature_numbers]
        )
        return [
            ShadedView(
                display.name_of(features[number]),
                attribution[number],
                signed_colours(),
                -limit,
                limit,
            )
            for number in feature_numbers
        ]

    def view(self, name: str, display: DisplayOptions) -> ShadedView | ClassView:
        """Return the map's view of this name, ready to draw with its title and colours.

        The last of the names is "n_out_of_range": how many covariates are beyond the points' range.
        """
        if name == "dominant":
            return self._dominant(display)
        if name == "most_dissimilar":
            return self._most_dissimilar(display)
        if name == "change":
            return self._change()
        if name == "dissimilarity":
            return self._dissimilarity()
        if name in _PREDICTIONS:
            return self._prediction(name)
        values = self.dataset[name].values  # (row, col)
        if name == "prediction_sd":
            _, highest = central_range(self._of_coloured_cells(values), tail=0.01)
            return ShadedView("SD between the models", values, colormaps["YlGnBu"], 0, highest)
        largest_count = max(int(np.nanmax(values)), 1)
        colours, title = (
            colormaps["YlOrBr"].resampled(largest_count + 1),
            "Layers beyond the points' range",
        )
        return ShadedView(
            title, values, colours, -0.5, largest_count + 0.5, is_greyed=False, is_count=True
        )

    @property
    def _output_name(self) -> str:
        """The name of what the map predicts, in the target's units, such as "predicted clay"."""
        return output_of(self.dataset, in_units=True).removeprefix("the ")

    def _prediction(self, name: str) -> ShadedView:
        """Return the view "prediction", or "prediction_before" of a map of change, to draw."""
        # Before and after share a scale, so that their maps can be set side by side.
        predictions_by_time = [
            self._of_coloured_cells(self.dataset[time].values)
            for time in _PREDICTIONS
            if time in self.dataset
        ]
        low, high = central_range(np.concatenate(predictions_by_time), tail=0.01)
        title = capitalised(self._output_name)
        if shows_change(self.dataset):
            title += ", before" if name == "prediction_before" else ", after"
        # A target that was modelled in logarithms is skewed, and would be dark but for its peaks.
        is_skewed = self.dataset.attrs.get("model_space") in _LOGARITHMS and 0 < 4 * low < high
        values = self.dataset[name].values
        return ShadedView(title, values, colormaps["viridis"], low, high, is_logarithmic=is_skewed)

    def _change(self) -> ShadedView:
        """Return the view of the prediction less the earlier one, on a scale about zero."""
        change = (self.dataset["prediction"] - self.dataset["prediction_before"]).values
        limit = signed_limit([self._of_coloured_cells(change)])
        return ShadedView(f"Change in {self._output_name}", change, signed_colours(), -limit, limit)

    def _dissimilarity(self) -> ShadedView:
        """Return the view of each cell's dissimilarity to the points, with its threshold."""
        values, threshold = (
            self.dataset["dissimilarity"].values,
            self.dataset.attrs.get("threshold"),
        )
        _, highest = central_range(values, tail=0.01)
        # The threshold must show, and a few very strange cells must not hide what lies under it.
        highest = np.clip(highest, 1.2 * threshold, 3 * threshold) if threshold else highest
        title, colours = "Dissimilarity to the points", colormaps["BuPu"]
        return ShadedView(title, values, colours, 0, highest, is_greyed=False, threshold=threshold)

    def _of_coloured_cells(self, values: np.ndarray) -> np.ndarray:
        """Pick from (row, col) values a flat array of the mapped cells that are applicable.

        If none is, it holds all the mapped cells.
        """
        is_in_colour = self.is_mapped & ~self.is_not_applicable
        return values[is_in_colour if is_in_colour.any() else self.is_mapped]

    def _dominant(self, display: DisplayOptions) -> ClassView:
        """Return the view that colours each cell by the feature with the largest attribution."""
        dominant = dominant_cells(self.dataset)[self.is_mapped]  # (mapped cell,) feature numbers
        has_no_share = ~self.dataset["attribution"].any("feature").values[self.is_mapped]
        categories = [
            Category("in doubt", IN_DOUBT, np.isnan(dominant)),
            Category(
                "no change" if shows_change(self.dataset) else "none", "#FFFFFF", has_no_share
            ),
            Category("not applicable", NOT_APPLICABLE, self.is_not_applicable[self.is_mapped]),
        ]
        features = [display.name_of(name) for name in names(self.dataset, "feature")]
        colours = feature_map_colours(dominant, features, self.mapped_cell_areas, categories)
        return ClassView("Largest attribution", colours)

    def _most_dissimilar(self, display: DisplayOptions) -> ClassView:
        """Return the view that colours each cell by its feature that is least like the points."""
        feature_numbers = self.dataset["most_dissimilar"].values[self.is_mapped]  # (mapped cell,)
        features = map(display.name_of, json.loads(self.dataset.attrs["applicability_features"]))
        like_a_point = Category("none", IN_DOUBT, np.isnan(feature_numbers))
        colours = feature_map_colours(
            feature_numbers, list(features), self.mapped_cell_areas, [like_a_point]
        )
        return ClassView("Most dissimilar feature", colours)

    # Drawing.

    def draw_shaded(self, ax: Axes, view: ShadedView) -> AxesImage:
        """Draw a view of numbers, and return the image that its colour bar explains."""
        colours = view.colours.with_extremes(bad="none")
        values = np.where(self.is_mapped, view.values, np.nan)
        if view.is_logarithmic:  # or a 0 would be taken for a blank
            values = values.clip(view.low / 2)
        image = self._draw_image(ax, values)
        norm = LogNorm() if view.is_logarithmic else Normalize()
        image.set(cmap=colours, norm=norm)
        image.set_clim(view.low, view.high)
        if view.is_greyed and self.is_not_applicable.any():
            grey = np.zeros((*values.shape, 4), np.uint8)
            grey[self.is_not_applicable] = np.multiply(to_rgba(NOT_APPLICABLE), 255).round()
            self._draw_image(ax, grey)
        self._draw_outline(ax)
        return image

    def draw_classes(self, ax: Axes, view: ClassView) -> None:
        """Draw a view that has a colour for each mapped cell, and outline the mapped area."""
        rgba = np.zeros((*self.is_mapped.shape, 4), np.uint8)
        rgba[self.is_mapped] = (view.colours.rgba * 255).round()
        self._draw_image(ax, rgba)
        self._draw_outline(ax)

    def add_scale_bar(self, ax: Axes) -> None:
        """Put a scale bar in the corner that has the fewest mapped cells."""
        self.frame.add_scale_bar(ax, *self.grid.to_world(*np.nonzero(self.is_mapped)))

    def _draw_image(self, ax: Axes, values: np.ndarray) -> AxesImage:
        """Draw (row, col) numbers or (row, col, 4) colours at their place on the ground."""
        west, south, east, north = self.grid.bounds
        # Unresampled, a PDF or an SVG holds each cell once, and stays sharp at any zoom.
        image = ax.imshow(
            values, origin="upper", extent=(west, east, south, north), interpolation="none"
        )
        frame = self.frame
        ax.set(xlim=(frame.west, frame.east), ylim=(frame.south, frame.north), aspect=frame.aspect)
        return image

    def _draw_outline(self, ax: Axes) -> None:
        """Outline the mapped area, as a cell with no value would look like one near zero."""
        x, y = self._outline
        if x.size:
            ax.plot(x, y, color="#555555", linewidth=0.3, solid_capstyle="projecting")

    @cached_property
    def _outline(self) -> tuple[np.ndarray, np.ndarray]:
        """The x and y of the edges between mapped cells and others, parted by NaN."""
        rows_of_horizontal, cols_of_horizontal = np.nonzero(np.diff(self.is_mapped, axis=0))
        rows_of_vertical, cols_of_vertical = np.nonzero(np.diff(self.is_mapped, axis=1))
        edge_count = len(rows_of_horizontal) + len(rows_of_vertical)
        if edge_count > _LONGEST_OUTLINE * 2 * sum(self.is_mapped.shape):
            return np.zeros(0), np.zeros(0)
        # Each edge is a start, an end and a break, counted from its cell's north-west corner.
        along, at_far_side = np.array([0, 1, np.nan]), np.array([1, 1, np.nan])
        rows = np.vstack(
            [rows_of_horizontal[:, None] + at_far_side, rows_of_vertical[:, None] + along]
        )
        cols = np.vstack(
            [cols_of_horizontal[:, None] + along, cols_of_vertical[:, None] + at_far_side]
        )
        return self.grid.to_world(rows.ravel(), cols.ravel())
