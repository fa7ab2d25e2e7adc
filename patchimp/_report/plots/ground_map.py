"""Values at places, as dots or averaged over hexagons, on axes that keep shapes true."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from patchimp._core.columns import coordinates
from patchimp._core.errors import PatchimpError
from patchimp._core.ground import crs_of, ground_xy, metres, unit_name
from patchimp._report.dominant import dominant_feature
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import LINE, NORMAL
from patchimp._report.plots.colours import add_signed_bar, dominant_colours

_SIDE = 4.4  # the map's longer side, in inches
_FEWEST_TO_AVERAGE = 150  # locations
_ENOUGH_IN_A_HEXAGON = 10
_MOST_ACROSS = 40
_ROW_STEP = np.sqrt(3) / 2  # between rows of hexagons of width 1


class MapFrame:
    """The axes of a map of these places, whose CRS is the dataset's."""

    def __init__(self, dataset: xr.Dataset, x: np.ndarray, y: np.ndarray) -> None:
        crs = crs_of(dataset)
        self.unit, self._in_degrees = unit_name(dataset), crs is not None and crs.is_geographic
        self._east = x.max()
        middle = np.radians(y.min() + y.max()) / 2
        self.aspect = 1 / max(np.cos(middle), 0.1) if self._in_degrees else 1.0
        self.shape = float(np.clip(np.ptp(y) * self.aspect / (np.ptp(x) or 1), 0.5, 1.3))

    def axes(self, ax: Axes | None, note: str, alert: str = "") -> Axes:
        """The caller's axes, or those of a new figure, labelled and with a caption."""
        width = canvas.width_of(ax, _SIDE / max(self.shape, 1))
        caption = canvas.paragraphs([note], width)
        ax = canvas.axes(ax, width + 1.9, width * self.shape + 0.8 + LINE * len(caption))
        self.label(ax)
        canvas.add_caption(ax, caption)
        canvas.add_heading(ax, {}, alert, width)
        return ax

    def label(self, ax: Axes, ticks: int = 5) -> None:
        ax.ticklabel_format(style="plain", useOffset=False)
        ax.locator_params(nbins=ticks)
        x, y = "x", "y"
        if self._in_degrees:
            x, y = "Longitude (°)", "Latitude (°)"
            if self._east > 180:
                ax.xaxis.set_major_formatter(_longitude)
        elif self.unit is not None:
            unit = self.unit.replace("metre", "m")
            x, y = f"Easting ({unit})", f"Northing ({unit})"
        ax.set_xlabel(x, fontsize=NORMAL)
        ax.set_ylabel(y, fontsize=NORMAL)


class GroundMap:
    """The (point, layer) values of a result; points with none, or with no weight, are left out."""

    def __init__(self, result: xr.Dataset, values: np.ndarray, hexagons: Any) -> None:
        xy, weights = coordinates(result), result.variables["weight"].values
        if xy is None or not np.isfinite(xy).all(axis=1).any():
            raise PatchimpError(
                "A map needs coordinates, and the result has none. Name them with "
                "from_table(table, x=..., y=...) or from_arrays(..., x=..., y=...), and run again."
            )
        kept = np.isfinite(xy).all(axis=1) & np.isfinite(values[:, 0]) & (weights > 0)
        if not kept.any():
            raise PatchimpError("No scored point has coordinates. Widen the selection.")
        crs, (x, y) = crs_of(result), xy[kept].T
        is_geographic = crs is not None and crs.is_geographic
        if is_geographic and np.ptp(x % 360) < np.ptp(x) - 180:  # across the date line
            x = x % 360
        self._frame = MapFrame(result, x, y)
        self._aspect, self._layers = self._frame.aspect, list(range(values.shape[1]))
        self._plane = np.column_stack([x, y * self._aspect])
        rows = pd.DataFrame(values[kept] * weights[kept, None]).assign(x=x, y=y)
        self._sites = rows.assign(weight=weights[kept]).groupby(["x", "y"], as_index=False).sum()
        self._scale = None if crs is None else _scale(ground_xy(result)[kept], self._plane)  # type: ignore[index]
        self._width = self._hexagon_width(hexagons)

    def _key(self) -> str:
        """What is averaged, for the caption."""
        if self._width is None:
            return " Rows at one location are averaged." * (len(self._sites) < len(self._plane))
        length = self._width * (self._scale or 1)
        unit = "" if self._scale is None else " km" if length >= 999.5 else " m"
        across = float(f"{length / 1000 if unit == ' km' else length:.3g}")
        return (
            f" Colours: the mean in hexagons {across:,g}{unit} across, drawn smaller where they "
            f"hold under {_ENOUGH_IN_A_HEXAGON} locations."
        )

    def draw(self, label: str, note: str, alert: str, ax: Axes | None) -> Axes:
        """The one layer, on a scale about zero."""
        ax = self._frame.axes(ax, note + self._key(), alert)
        marks, means = self._marks(ax)
        marks.set_array(means[:, 0])
        add_signed_bar(ax, [marks], label)
        return ax

    def draw_largest(self, names: Sequence[str], note: str, ax: Axes | None) -> Axes:
        """Which of the layers is largest at each place."""
        is_new, ax = ax is None, self._frame.axes(ax, note + self._key())
        marks, means = self._marks(ax)
        inks, entries = dominant_colours(
            np.nan_to_num(dominant_feature(means, axis=1)).astype(int), names
        )
        marks.set_facecolor(inks)
        canvas.add_dominant_legend(ax, entries, widen=is_new)
        return ax

    def _marks(self, ax: Axes) -> tuple[Any, np.ndarray]:
        """Dots or hexagons that have no colour yet, and their (mark, layer) means."""
        width = self._width
        places = self._sites if width is None else self._in_hexagons(width)
        means = places[self._layers].to_numpy() / places[["weight"]].to_numpy()
        order = np.abs(means).max(axis=1).argsort(kind="stable")  # the largest lie on top
        places = places.iloc[order]
        marks = _dots(ax, places) if width is None else self._hexagons(ax, places, width)
        ax.set_aspect(self._aspect, adjustable="datalim")
        return marks, means[order]

    def _hexagon_width(self, asked: Any) -> float | None:
        """In the units of x; None for dots."""
        span = np.ptp(self._plane, axis=0).max()
        if asked is None:
            return None
        if isinstance(asked, str) and asked == "auto":
            return self._fitting_width(span) if len(self._sites) >= _FEWEST_TO_AVERAGE else None
        width = metres(asked) if isinstance(asked, str) else asked
        if isinstance(width, bool) or not isinstance(width, Real) or not float(width) > 0:
            raise PatchimpError(
                "`hexagons` must be 'auto', None for single points, or their width, such as "
                f"'2 km', not {asked!r}."
            )
        if isinstance(asked, str):
            if self._scale is None:
                raise PatchimpError(
                    f"hexagons={asked!r} is a distance on the ground, but the result has no CRS. "
                    "Give a number in the units of x and y."
                )
            width = float(width) / self._scale
        if not span / 1000 < width <= span:
            raise PatchimpError(
                f"hexagons={asked!r} does not suit points that span {span:,.6g} (the unit of x "
                f"is {self._frame.unit or 'unknown'}). Give another width, or 'auto'."
            )
        return float(width)

    def _fitting_width(self, span: float) -> float:
        """The smallest round width at which most locations have enough company."""
        scale = self._scale or 1
        least = span * scale / _MOST_ACROSS
        for step in np.outer([1, 10, 100], [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel():
            width = step * 10 ** np.floor(np.log10(least))
            if width >= least:
                counts = self._in_hexagons(width / scale)["count"]
                if counts[counts >= _ENOUGH_IN_A_HEXAGON].sum() >= 0.75 * counts.sum():
                    break
        return width / scale

    def _in_hexagons(self, width: float) -> pd.DataFrame:
        """Their centres x and y, and the sums of their locations."""
        period = width * np.array([1, 2 * _ROW_STEP / self._aspect])
        xy = self._sites[["x", "y"]].to_numpy() / period
        # The centres are two rectangular grids, one in the other's gaps.
        one, other = np.rint(xy), np.floor(xy) + 0.5
        to_one, to_other = (np.square(xy - own) @ [1, 3] for own in (one, other))
        x, y = (np.where((to_one <= to_other)[:, None], one, other) * period).T
        return self._sites.assign(x=x, y=y, count=1).groupby(["x", "y"], as_index=False).sum()

    def _hexagons(self, ax: Axes, cells: pd.DataFrame, width: float) -> Any:
        from matplotlib.collections import PolyCollection

        turns = np.arange(6) * np.pi / 3
        corners = np.column_stack([np.sin(turns), np.cos(turns) / self._aspect])
        corners = corners * width / np.sqrt(3)
        sizes = np.sqrt(np.minimum(cells["count"].to_numpy() / _ENOUGH_IN_A_HEXAGON, 1))
        outlines = cells[["x", "y"]].to_numpy()[:, None] + sizes[:, None, None] * corners
        marks = PolyCollection(outlines, edgecolors="#999999", linewidths=0.3)
        ax.add_collection(marks)
        ax.autoscale_view()
        return marks


def _dots(ax: Axes, sites: pd.DataFrame) -> Any:
    return ax.scatter(
        sites["x"],
        sites["y"],
        s=np.clip(9000 / len(sites), 2, 42),
        edgecolors="#555555",
        linewidths=0.35 if len(sites) <= 1000 else 0.15 if len(sites) <= 5000 else 0,
        rasterized=len(sites) > 5000,
    )


def _longitude(east: float, _: float) -> str:
    return f"{180 - (180 - east) % 360:.8g}".replace("-", "\N{MINUS SIGN}")


def _scale(ground: np.ndarray, plane: np.ndarray) -> float:
    """The metres in a unit of the map, on average."""
    spread = plane.var(axis=0).sum()
    return float(np.sqrt(np.nanvar(ground, axis=0).sum() / spread)) if spread else 1.0
