"""Values at points, as dots or averaged over hexagons."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import Collection, PolyCollection

from patchimp._core.columns import coordinates
from patchimp._core.errors import PatchimpError
from patchimp._core.ground import crs_of, ground_xy, metres
from patchimp._report.dominant import dominant_feature
from patchimp._report.plots.canvas import MID_GREY, DisplayOptions
from patchimp._report.plots.colours import (
    IN_DOUBT,
    Category,
    add_colour_bar,
    colour_bar_arrows,
    feature_map_colours,
    signed_colours,
    signed_limit,
)
from patchimp._report.plots.map_frame import MapFrame, add_map_legend, distance_in_words

_FEWEST_TO_AVERAGE = 150  # locations
_ENOUGH_IN_A_HEXAGON = 10
_MOST_HEXAGONS_ACROSS = 40
_ROUND_WIDTHS = np.outer([1, 10, 100], [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel()


class _Places(NamedTuple):
    """Points, locations or hexagons, with the sums over the points in each."""

    x: np.ndarray
    y: np.ndarray
    weighted_sums: np.ndarray  # (place, column)
    weights: np.ndarray
    merged_counts: np.ndarray  # of the places that were merged into each

    def merged_at(self, x: np.ndarray, y: np.ndarray) -> "_Places":
        """Move each place to a new x and y, and merge those that meet.

        A place is a point, a location or a hexagon, with the sums of its points' values and
        weights.
        """
        columns = np.column_stack([self.weighted_sums, self.weights, np.ones(len(x))])
        sums = pd.DataFrame(columns).groupby([x, y]).sum()
        merged_x, merged_y = (sums.index.get_level_values(level).to_numpy() for level in (0, 1))
        *weighted_sums, weights, counts = sums.to_numpy().T
        return _Places(merged_x, merged_y, np.column_stack(weighted_sums), weights, counts)

    def in_hexagons(self, width: float, aspect: float) -> "_Places":
        """Merge the places in each hexagon of this width, which is in the units of x.

        ``aspect`` is how much longer a unit of y is on the ground than a unit of x.
        """
        # The hexagons' centres are two rectangular grids, one in the other's gaps.
        period = width * np.array([1, np.sqrt(3) / aspect])
        in_periods = np.column_stack([self.x, self.y]) / period
        on_first, on_second = np.rint(in_periods), np.floor(in_periods) + 0.5
        squared_periods = [1, 3]  # on the ground, in widths
        to_first = np.square(in_periods - on_first) @ squared_periods
        to_second = np.square(in_periods - on_second) @ squared_periods
        centres = np.where((to_first <= to_second)[:, None], on_first, on_second) * period
        return self.merged_at(*centres.T)

    @property
    def means(self) -> np.ndarray:
        """The weighted mean of the points' values at each place, as (place, column)."""
        return self.weighted_sums / self.weights[:, None]

    def largest_last(self) -> "_Places":
        """Return the places in the order to draw them in, so that the largest lie on top."""
        order = np.abs(self.means).max(axis=1).argsort(kind="stable")
        return _Places(*(field[order] for field in self))


@dataclass(frozen=True)
class GroundMap:
    """The marks of a map of points, before they have colours."""

    frame: MapFrame
    places: _Places
    hexagon_width: float | None  # in the units of x; None for dots
    averaging_sentences: list[str]  # for the caption

    @classmethod
    def of(
        cls, result: xr.Dataset, values: np.ndarray, hexagons: str | float | None
    ) -> "GroundMap":
        """Average the points' (point, column) values at each location, or in hexagons.

        ``hexagons`` is the user's: "auto", a width, or None for dots. Points with no value or no
        weight are left out.
        """
        xy, point_weights = coordinates(result), result.variables["weight"].values
        if xy is None or not np.isfinite(xy).all(axis=1).any():
            raise PatchimpError(
                "A map needs coordinates, and the result has none. Name them with "
                "from_table(table, x=..., y=...) or from_arrays(..., x=..., y=...), and run again."
            )
        # (point,)
        is_shown = np.isfinite(xy).all(axis=1) & np.isfinite(values[:, 0]) & (point_weights > 0)
        if not is_shown.any():
            raise PatchimpError("No scored point has coordinates. Widen the selection.")
        crs, (x, y), point_weights = crs_of(result), xy[is_shown].T, point_weights[is_shown]
        if crs is not None and crs.is_geographic and np.ptp(x % 360) < np.ptp(x) - 180:
            x = x % 360  # They lie across the date line.
        frame = MapFrame.about(result, x, y)
        points = _Places(
            x, y, values[is_shown] * point_weights[:, None], point_weights, np.ones(len(x))
        )
        locations = points.merged_at(x, y)

        metres_per_unit, xy_in_metres = None, ground_xy(result)
        if crs is not None and xy_in_metres is not None:
            variance_on_map = x.var() + (y * frame.aspect).var()
            variance_on_ground = np.nanvar(xy_in_metres[is_shown], axis=0).sum()
            metres_per_unit = (
                np.sqrt(variance_on_ground / variance_on_map) if variance_on_map else 1.0
            )
        width = _hexagon_width(hexagons, locations, frame, metres_per_unit)
        if width is None:
            has_repeats = len(locations.x) < len(x)
            sentences = ["Rows at one location are averaged."] if has_repeats else []
            return cls(
                frame, locations.largest_last(), hexagon_width=None, averaging_sentences=sentences
            )
        width_text = (
            f"{width:.3g}"
            if metres_per_unit is None
            else distance_in_words(width * metres_per_unit)
        )
        sentences = [
            f"Colours: the mean in hexagons {width_text} across, drawn smaller where they hold "
            f"under {_ENOUGH_IN_A_HEXAGON} locations."
        ]
        return cls(
            frame, locations.in_hexagons(width, frame.aspect).largest_last(), width, sentences
        )

    def draw(self, label: str, sentences: list[str], alert: str, display: DisplayOptions) -> Axes:
        """Draw the mean value at each place, on a colour scale about zero.

        ``label`` is the colour bar's, ``sentences`` the caption, and ``alert`` a warning or "".
        """
        ax = self.frame.axes(display, sentences + self.averaging_sentences, alert)
        marks, means = self._draw_marks(ax), self.places.means[:, 0]
        limit = signed_limit([means])
        marks.set(array=means, cmap=signed_colours(), clim=(-limit, limit))
        add_colour_bar(ax, marks, label, extend=colour_bar_arrows(means, -limit, limit))
        return ax

    def draw_largest(
        self, features: Sequence[str], sentences: list[str], display: DisplayOptions
    ) -> Axes:
        """Colour each place by the feature whose mean absolute attribution is largest there.

        The places' means are (place, feature). ``sentences`` begin the caption.
        """
        ax = self.frame.axes(display, sentences + self.averaging_sentences)
        dominant = dominant_feature(self.places.means, axis=1)  # (place,) feature numbers
        without_leader = Category("none", IN_DOUBT, np.isnan(dominant))
        colours = feature_map_colours(dominant, features, np.ones(len(dominant)), [without_leader])
        self._draw_marks(ax).set(facecolor=colours.rgba)
        add_map_legend(ax, colours.entries, "Largest attribution", display)
        return ax

    def _draw_marks(self, ax: Axes) -> Collection:
        """Draw a dot or a hexagon at each place, and a scale bar. The caller colours the marks."""
        if self.hexagon_width is None:
            marks = self._draw_dots(ax)
        else:
            marks = self._draw_hexagons(ax, self.hexagon_width)
        ax.set_aspect(self.frame.aspect, adjustable="datalim")
        self.frame.add_scale_bar(ax, self.places.x, self.places.y)
        return marks

    def _draw_dots(self, ax: Axes) -> Collection:
        """Draw a dot at each location, smaller the more there are. The caller colours them."""
        count = len(self.places.x)
        edge_width = 0.35 if count <= 1000 else 0.15
        return ax.scatter(
            self.places.x,
            self.places.y,
            s=np.clip(9000 / count, 2, 42),
            edgecolors="#555555",
            linewidths=edge_width if count <= 5000 else 0,
            rasterized=count > 5000,
        )

    def _draw_hexagons(self, ax: Axes, width: float) -> Collection:
        """Draw hexagons of this width in units of x, smaller where they hold few locations."""
        angles = np.arange(6) * np.pi / 3
        corners = np.column_stack([np.sin(angles), np.cos(angles) / self.frame.aspect])
        radii = (
            width
            / np.sqrt(3)
            * np.sqrt(np.minimum(self.places.merged_counts / _ENOUGH_IN_A_HEXAGON, 1))
        )
        centres = np.column_stack([self.places.x, self.places.y])
        outlines = centres[:, None] + radii[:, None, None] * corners  # (hexagon, corner, x and y)
        marks = PolyCollection(list(outlines), edgecolors=MID_GREY, linewidths=0.3)
        ax.add_collection(marks)
        ax.autoscale_view()
        return marks


def _hexagon_width(
    asked: str | float | None, locations: _Places, frame: MapFrame, metres_per_unit: float | None
) -> float | None:
    """Return the width that the argument `hexagons` means, in the units of x; None for dots."""
    longer_side = max(frame.east - frame.west, (frame.north - frame.south) * frame.aspect)
    if asked is None:
        return None
    if isinstance(asked, str) and asked == "auto":
        if len(locations.x) < _FEWEST_TO_AVERAGE:
            return None
        return _fitting_width(locations, longer_side, frame.aspect, metres_per_unit or 1)
    number = metres(asked) if isinstance(asked, str) else asked
    if isinstance(number, bool) or not isinstance(number, Real) or not float(number) > 0:
        raise PatchimpError(
            "`hexagons` must be 'auto', None for single points, or their width, such as "
            f"'2 km', not {asked!r}."
        )
    width = float(number)
    if isinstance(asked, str):
        if metres_per_unit is None:
            raise PatchimpError(
                f"hexagons={asked!r} is a distance on the ground, but the result has no CRS. "
                "Give a number in the units of x and y."
            )
        width /= metres_per_unit
    if not longer_side / 1000 < width <= longer_side:
        raise PatchimpError(
            f"hexagons={asked!r} does not suit points that span {longer_side:,.6g} (the unit of x "
            f"is {frame.unit or 'unknown'}). Give another width, or 'auto'."
        )
    return width


def _fitting_width(
    locations: _Places, longer_side: float, aspect: float, metres_per_unit: float
) -> float:
    """Return the smallest hexagon width at which most locations are in well-filled hexagons.

    It is round in metres, but is given in units of x, as is the map's ``longer_side``. ``aspect``
    is how much longer a unit of y is than one of x.
    """
    least_metres = longer_side * metres_per_unit / _MOST_HEXAGONS_ACROSS
    round_metres = _ROUND_WIDTHS * 10 ** np.floor(np.log10(least_metres))
    widths = round_metres[round_metres >= least_metres] / metres_per_unit
    for width in widths:
        locations_per_hexagon = locations.in_hexagons(width, aspect).merged_counts
        if (
            locations_per_hexagon[locations_per_hexagon >= _ENOUGH_IN_A_HEXAGON].sum()
            >= 0.75 * locations_per_hexagon.sum()
        ):
            return width
    return widths[-1]
