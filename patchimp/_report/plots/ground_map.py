"""Signed values at places, as dots or averaged over hexagons, on axes that keep shapes true."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import coordinates
from patchimp._core.errors import PatchimpError
from patchimp._core.ground import crs_of, ground_xy, metres, unit_name
from patchimp._report.plots import canvas
from patchimp._report.plots.canvas import LINE, NORMAL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIDE = 4.4  # the map's longer side, in inches
_FEWEST_TO_AVERAGE = 150  # locations
_ENOUGH_IN_A_HEXAGON = 10
_MOST_ACROSS = 40
_ROW_STEP = np.sqrt(3) / 2  # between rows of hexagons of width 1


class GroundMap:
    """A value for each point of a result; those with none, or with no weight, are left out."""

    def __init__(self, result: xr.Dataset, values: np.ndarray, hexagons: Any) -> None:
        xy, weights = coordinates(result), result.variables["weight"].values
        if xy is None or not np.isfinite(xy).all(axis=1).any():
            raise PatchimpError(
                "A map needs coordinates, and the result has none. Name them with "
                "from_table(table, x=..., y=...) or from_arrays(..., x=..., y=...), and run again."
            )
        kept = np.isfinite(xy).all(axis=1) & np.isfinite(values) & (weights > 0)
        if not kept.any():
            raise PatchimpError("No scored point has coordinates. Widen the selection.")
        crs, (x, y) = crs_of(result), xy[kept].T
        self._unit, self._in_degrees = unit_name(result), crs is not None and crs.is_geographic
        if self._in_degrees and np.ptp(x % 360) < np.ptp(x) - 180:  # across the date line
            x = x % 360
        middle = np.radians(y.min() + y.max()) / 2
        self._aspect = 1 / max(np.cos(middle), 0.1) if self._in_degrees else 1.0
        self._plane = np.column_stack([x, y * self._aspect])
        rows = pd.DataFrame({"x": x, "y": y, "total": values[kept] * weights[kept]})
        self._sites = rows.assign(weight=weights[kept]).groupby(["x", "y"], as_index=False).sum()
        self._scale = None if crs is None else _scale(ground_xy(result)[kept], self._plane)  # type: ignore[index]
        self._width = self._hexagon_width(hexagons)

    def key(self) -> str:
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
        across, up = np.ptp(self._plane, axis=0)
        shape = np.clip(up / (across or 1), 0.5, 1.3)
        width = canvas.width_of(ax, _SIDE / max(shape, 1))
        caption = canvas.paragraphs([note + self.key()], width)
        ax = canvas.canvas(ax, width + 1.9, width * shape + 0.8 + LINE * len(caption))
        marks = self._draw_dots(ax) if self._width is None else self._draw_hexagons(ax, self._width)
        values = marks.get_array()
        # A few extreme places would otherwise bleach all the rest.
        limit = float(np.quantile(np.abs(values.data), 0.95) or np.abs(values).max() or 1)
        marks.set(cmap=canvas.signed_colours(), clim=(-limit, limit))
        beyond = (values.min() < -limit) + 2 * (values.max() > limit)
        canvas.add_colour_bar(ax, marks, label, extend=("neither", "min", "max", "both")[beyond])
        self._draw_frame(ax)
        canvas.add_caption(ax, caption)
        canvas.add_heading(ax, {}, alert, width)
        return ax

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
                f"is {self._unit or 'unknown'}). Give another width, or 'auto'."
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

    def _draw_hexagons(self, ax: Axes, width: float) -> Any:
        from matplotlib.collections import PolyCollection

        cells, turns = self._in_hexagons(width), np.arange(6) * np.pi / 3
        corners = (
            np.column_stack([np.sin(turns), np.cos(turns) / self._aspect]) * width / np.sqrt(3)
        )
        sizes = np.sqrt(np.minimum(cells["count"].to_numpy() / _ENOUGH_IN_A_HEXAGON, 1))
        outlines = cells[["x", "y"]].to_numpy()[:, None] + sizes[:, None, None] * corners
        values = (cells["total"] / cells["weight"]).to_numpy()
        marks = PolyCollection(outlines, array=values, edgecolors="#999999", linewidths=0.3)
        ax.add_collection(marks)
        ax.autoscale_view()
        return marks

    def _draw_dots(self, ax: Axes) -> Any:
        sites = self._sites.assign(value=self._sites["total"] / self._sites["weight"])
        sites = sites.sort_values("value", key=np.abs)  # the largest lie on top
        return ax.scatter(
            sites["x"],
            sites["y"],
            c=sites["value"],
            s=np.clip(9000 / len(sites), 2, 42),
            edgecolors="#555555",
            linewidths=0.35 if len(sites) <= 1000 else 0.15 if len(sites) <= 5000 else 0,
            rasterized=len(sites) > 5000,
        )

    def _draw_frame(self, ax: Axes) -> None:
        ax.set_aspect(self._aspect, adjustable="datalim")
        ax.ticklabel_format(style="plain", useOffset=False)
        ax.locator_params(nbins=5)
        x, y = "x", "y"
        if self._in_degrees:
            x, y = "Longitude (°)", "Latitude (°)"
            if self._sites["x"].max() > 180:
                ax.xaxis.set_major_formatter(_longitude)
        elif self._unit is not None:
            x, y = (
                f"{name} ({self._unit.replace('metre', 'm')})" for name in ("Easting", "Northing")
            )
        ax.set_xlabel(x, fontsize=NORMAL)
        ax.set_ylabel(y, fontsize=NORMAL)


def _longitude(east: float, _: float) -> str:
    return f"{180 - (180 - east) % 360:.8g}".replace("-", "\N{MINUS SIGN}")


def _scale(ground: np.ndarray, plane: np.ndarray) -> float:
    """The metres in a unit of the map, on average."""
    spread = plane.var(axis=0).sum()
    return float(np.sqrt(np.nanvar(ground, axis=0).sum() / spread)) if spread else 1.0
