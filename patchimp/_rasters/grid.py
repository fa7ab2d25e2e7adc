"""Where a raster's cells lie, and which cell a point falls in."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyproj
from numpy.typing import ArrayLike

# In cells. A point this near an edge is on it: 1/24 of a degree has no exact binary form.
EDGE_TOLERANCE = 1e-6
# In cells. Grids this near each other are the same grid, written with fewer digits.
GRID_TOLERANCE = 0.01

Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Grid:
    """A raster's shape, its CRS as WKT, and the six numbers of its affine transform."""

    affine: tuple[float, ...]
    height: int
    width: int
    crs: str | None

    @classmethod
    def from_json(cls, text: str) -> "Grid":
        fields = json.loads(text)
        return cls(**fields | {"affine": tuple(fields["affine"])})

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def is_rotated(self) -> bool:
        a, b, _, d, e, _ = self.affine
        drift = max(abs(b) * self.height / np.hypot(a, d), abs(d) * self.width / np.hypot(b, e))
        return bool(drift > GRID_TOLERANCE)

    @property
    def is_south_up(self) -> bool:
        return self.affine[4] > 0

    @property
    def is_mirrored(self) -> bool:
        return self.affine[0] < 0

    @cached_property
    def in_degrees(self) -> bool:
        return self.crs is not None and in_degrees(self.crs)

    @cached_property
    def period(self) -> int | None:
        """The number of columns once round the globe, if that is whole."""
        if not self.in_degrees or self.is_rotated:
            return None
        columns = 360 / abs(self.affine[0])
        return round(columns) if abs(columns - round(columns)) < 0.05 else None

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """West, south, east and north."""
        x, y = self.to_world(*self._corners())
        return x.min(), y.min(), x.max(), y.max()

    def upright(self) -> "Grid":
        """The same cells, numbered from the north-west corner."""
        west, _, _, north = self.bounds
        a, _, _, _, e, _ = self.affine
        return replace(self, affine=(abs(a), 0.0, float(west), 0.0, -abs(e), float(north)))

    def part(self, top: int, left: int, height: int, width: int) -> "Grid":
        a, b, _, d, e, _ = self.affine
        x, y = self.to_world(top, left)
        return Grid((a, b, float(x), d, e, float(y)), height, width, self.crs)

    def to_world(self, rows: ArrayLike, cols: ArrayLike) -> Pair:
        a, b, c, d, e, f = self.affine
        rows, cols = np.asarray(rows), np.asarray(cols)
        return c + a * cols + b * rows, f + d * cols + e * rows

    def to_cells(self, x: np.ndarray, y: np.ndarray) -> Pair:
        """Fractional rows and columns. A longitude counts as its copy nearest to the grid."""
        a, b, c, d, e, f = self.affine
        with np.errstate(invalid="ignore"):
            if self.in_degrees:
                middle, _ = self.to_world(self.height / 2, self.width / 2)
                x = np.where(abs(x) <= 540, x + 360 * np.round((middle - x) / 360), np.nan)
            east, north, area = x - c, y - f, a * e - b * d
            return (a * north - d * east) / area, (e * east - b * north) / area

    def locate(self, x: np.ndarray, y: np.ndarray) -> Pair:
        """Each point's row and column. Upright, a cell owns its west and north edges."""
        far = 2.0**40
        rows, cols = (np.floor(cells + EDGE_TOLERANCE) for cells in self.to_cells(x, y))
        known = (abs(rows) < far) & (abs(cols) < far)
        return np.where(known, rows, -far).astype(int), np.where(known, cols, -far).astype(int)

    def holds(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        cols = cols % self.period if self.period else cols
        return (rows >= 0) & (rows < self.height) & (cols >= 0) & (cols < self.width)

    def cells_of(self, other: "Grid", rows: ArrayLike, cols: ArrayLike) -> Pair:
        """Where positions on another grid fall on this one, in fractional cells."""
        return self.to_cells(*reproject(*other.to_world(rows, cols), other.crs, self.crs))

    def offset_of(self, other: "Grid") -> tuple[int, int] | None:
        """Our row and column of the other's first cell, or None unless its cells are ours.

        Both are upright. The CRSs are compared by what they do, so that twins such as EPSG:3044
        and EPSG:25832 agree.
        """
        if (other.affine, other.crs) == (self.affine, self.crs):
            return 0, 0
        rows, cols = other._corners()
        shifts = np.array(self.cells_of(other, rows, cols)) - [rows, cols]
        if not np.isfinite(shifts).all():
            return None
        whole = np.round(shifts[:, :1])
        errors = shifts - whole
        if self.period:
            errors[1] -= self.period * np.round(errors[1] / self.period)
        same_size = np.allclose(other.affine[::4], self.affine[::4], rtol=GRID_TOLERANCE, atol=0)
        if not same_size or abs(errors).max() > GRID_TOLERANCE:
            return None
        return int(whole[0, 0]), int(whole[1, 0])

    def _corners(self) -> Pair:
        return np.array([0, 0, self.height, self.height]), np.array([0, self.width] * 2)

    def __str__(self) -> str:
        a, b, c, d, e, f = self.affine
        return (
            f"{'rotated ' if self.is_rotated else ''}cells of {np.hypot(a, d):.8g} x "
            f"{np.hypot(b, e):.8g} from ({c:.10g}, {f:.10g}), {crs_name(self.crs)}"
        )


def reproject(x: np.ndarray, y: np.ndarray, source: str | None, target: str | None) -> Pair:
    """Eastings and northings in another CRS. With either CRS unknown they stay as they are."""
    if source is None or target is None or source == target:
        return x, y
    transformer = _transformer(source, target)
    x, y = (x, y) if transformer is None else transformer.transform(x, y)
    return np.asarray(x), np.asarray(y)


def crs_name(crs: str | None) -> str:
    if crs is None:
        return "no CRS"
    parsed = pyproj.CRS(crs)
    code = parsed.to_authority()
    return ":".join(code) if code else parsed.name


@lru_cache
def _transformer(source: str, target: str) -> Any:
    # A local grid has no place on the Earth, so there is nothing to transform.
    if pyproj.CRS(source).is_engineering or pyproj.CRS(target).is_engineering:
        return None
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@lru_cache
def in_degrees(crs: str) -> bool:
    parsed = pyproj.CRS(crs)
    return parsed.is_geographic and parsed.axis_info[0].unit_name.lower().startswith("degree")
