"""The axes of a map: true shapes, named coordinates and a scale bar."""

from dataclasses import dataclass

import numpy as np
import pyproj
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from patchimp._core.ground import crs_of
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import (
    LABEL_STYLE,
    LINE_HEIGHT,
    NEAR_BLACK,
    SMALL_FONT,
    DisplayOptions,
)

_LONGER_SIDE = 4.4  # of a map that is alone in its figure
_ROOM_FOR_KEY = 1.0  # a colour bar with its label
_SCALE_BAR_SHARE = 0.3  # of a map's width, at most
_EVEN_SCALE, _TOO_UNEVEN_SCALE = 1.1, 2.0  # the ratio of a map's largest scale to its smallest
_CORNERS = ("lower left", "lower right", "upper left", "upper right")


@dataclass(frozen=True)
class MapFrame:
    """A rectangle on the ground, in the coordinates of a CRS."""

    crs: pyproj.CRS | None
    west: float
    south: float
    east: float
    north: float

    @classmethod
    def about(cls, dataset: xr.Dataset, x: np.ndarray, y: np.ndarray) -> "MapFrame":
        """Return the frame about some places that are in a dataset's CRS."""
        return cls(crs_of(dataset), x.min(), y.min(), x.max(), y.max())

    @property
    def is_geographic(self) -> bool:
        return self.crs is not None and self.crs.is_geographic

    @property
    def unit(self) -> str | None:
        """The name of the unit of x and y, such as "metre", or None without a CRS."""
        return None if self.crs is None else self.crs.axis_info[0].unit_name

    @property
    def aspect(self) -> float:
        """How much longer a unit of y is drawn than a unit of x, so that shapes are true."""
        if not self.is_geographic:
            return 1.0
        return 1 / max(np.cos(np.radians((self.south + self.north) / 2)), 0.1)

    @property
    def height_per_width(self) -> float:
        """The shape of the map on the page."""
        return (self.north - self.south) * self.aspect / ((self.east - self.west) or 1)

    def axes(self, display: DisplayOptions, sentences: list[str], alert: str = "") -> Axes:
        """Return the user's axes, or those of a new figure, labelled as a map.

        ``sentences`` are the caption, and ``alert`` is a warning to put above the map, or "".
        """
        height_per_width = float(np.clip(self.height_per_width, 0.5, 1.3))
        width = display.width(_LONGER_SIDE / max(height_per_width, 1))
        caption = display.caption_lines(sentences, width)
        ax = display.axes(
            width + 0.9 + _ROOM_FOR_KEY, width * height_per_width + 0.8 + LINE_HEIGHT * len(caption)
        )
        self._format_ticks(ax, most=5)
        x_label, y_label = self._axis_labels()
        ax.set_xlabel(x_label, **LABEL_STYLE)
        ax.set_ylabel(y_label, **LABEL_STYLE)
        canvas.add_caption(ax, caption)
        canvas.add_heading(ax, {}, alert, width)
        return ax

    def add_small_ticks(self, ax: Axes) -> None:
        """Give a small map a few coordinates, written along its edges and clear of its corners."""
        self._format_ticks(ax, most=4 if self.is_geographic else 3)
        for axis in (ax.xaxis, ax.yaxis):
            (low, high), ticks = axis.get_view_interval(), axis.get_majorticklocs()
            is_clear = np.abs(ticks - (low + high) / 2) < 0.45 * (high - low)
            axis.set_ticks(ticks[is_clear])
        ax.tick_params(labelsize=SMALL_FONT - 1, length=2, pad=2, color=canvas.MID_GREY)
        for label in ax.get_yticklabels():
            label.set(rotation=90, verticalalignment="center")

    def _format_ticks(self, ax: Axes, most: int) -> None:
        """Write coordinates in full, at about ``most`` ticks along each axis."""
        ax.ticklabel_format(style="plain", useOffset=False)
        ax.locator_params(nbins=most)
        if self.is_geographic and self.east > 180:
            ax.xaxis.set_major_formatter(_longitude)

    def add_scale_bar(self, ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
        """Put a scale bar in the corner that has the fewest of the places x and y.

        A map without a CRS gets none, and nor does one so large that no scale is true of it.
        """
        scales = self._metres_per_unit()  # in the south, the middle and the north
        if not np.isfinite(scales).all() or scales.max() > _TOO_UNEVEN_SCALE * scales.min():
            return
        _, middle_scale, _ = scales
        most_metres = _SCALE_BAR_SHARE * (self.east - self.west) * middle_scale
        if not most_metres > 0:
            return
        round_metres = np.array([1, 2, 5]) * 10.0 ** np.floor(np.log10(most_metres))
        metres = round_metres[round_metres <= most_metres].max()
        label = distance_in_words(metres)
        if scales.max() > _EVEN_SCALE * scales.min():
            label += " at the centre"
        bar = AnchoredSizeBar(
            ax.transData,
            metres / middle_scale,
            label,
            loc=self._emptiest_corner(x, y),
            pad=0.25,
            borderpad=0.3,
            sep=2,
            color=NEAR_BLACK,
            label_top=True,
            fontproperties=FontProperties(size=SMALL_FONT - 1),
        )
        bar.size_bar.get_children()[0].set_linewidth(1.5)
        bar.patch.set(linewidth=0)
        ax.add_artist(bar)

    def _axis_labels(self) -> tuple[str, str]:
        """Return the labels of x and y, with their units if the CRS is known."""
        if self.is_geographic:
            return "Longitude (°)", "Latitude (°)"
        if self.unit is None:
            return "x", "y"
        unit = self.unit.replace("metre", "m")
        return f"Easting ({unit})", f"Northing ({unit})"

    def _metres_per_unit(self) -> np.ndarray:
        """Return the metres in a unit of x, in the south, the middle and the north."""
        if self.crs is None:
            return np.full(3, np.nan)
        globe = self.crs.get_geod()
        if globe is None:  # a local grid
            return np.full(3, self.crs.axis_info[0].unit_conversion_factor)
        base_crs = self.crs.source_crs or self.crs
        to_angles = pyproj.Transformer.from_crs(self.crs, base_crs, always_xy=True)
        degrees_per_angle = np.degrees(base_crs.axis_info[0].unit_conversion_factor)
        x, y = np.full(3, (self.west + self.east) / 2), np.linspace(self.south, self.north, 3)
        x_offset = (self.east - self.west) / 100 or 1e-6
        # (4, 3): the angles of both ends of three lines
        ends = np.array([*to_angles.transform(x, y), *to_angles.transform(x + x_offset, y)])
        _, _, metres = globe.inv(*(ends * degrees_per_angle))
        return np.asarray(metres) / x_offset

    def _emptiest_corner(self, x: np.ndarray, y: np.ndarray) -> str:
        """Name the corner of the map, such as "lower left", that has the fewest of these places."""
        across = (x - self.west) / ((self.east - self.west) or 1)
        up = (y - self.south) / ((self.north - self.south) or 1)
        is_near = {
            "left": across < 0.35,
            "right": across > 0.65,
            "lower": up < 0.13,
            "upper": up > 0.87,
        }

        def places_in(corner: str) -> int:
            vertical, horizontal = corner.split()
            return int(np.count_nonzero(is_near[vertical] & is_near[horizontal]))

        counts = np.array([places_in(corner) for corner in _CORNERS])
        # Of corners that are about as full, the first is the usual one.
        return _CORNERS[np.argmax(counts <= 1.2 * counts.min())]


def distance_in_words(metres: float) -> str:
    """Write a distance to three digits, such as "250 m" or "1.5 km"."""
    number, unit = (metres / 1000, "km") if metres >= 999.5 else (metres, "m")
    return f"{float(f'{number:.3g}'):,g} {unit}"


def add_map_legend(
    ax: Axes, entries: canvas.LegendEntries, title: str, display: DisplayOptions
) -> None:
    """Put a legend beside axes from `MapFrame.axes`, and widen a new figure to hold it."""
    if display.ax is None:
        figure = ax.figure.figure
        legend_width = canvas.widest_line([title, *entries]) + 0.3
        figure.set_figwidth(figure.get_figwidth() + legend_width - _ROOM_FOR_KEY)
    canvas.add_side_legend(ax, entries, title)


def _longitude(east: float, _position: float) -> str:
    """Write a longitude that was counted on past 180° as one in the west."""
    return f"{180 - (180 - east) % 360:.8g}".replace("-", "\N{MINUS SIGN}")
