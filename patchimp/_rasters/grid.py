"""Where a raster's cells lie, and which cell a point falls in."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import pyproj
from numpy.typing import ArrayLike

# In cells. A point this near an edge is on it: 1/24 of a degree has no exact binary form.
EDGE_TOLERANCE = 1e-6
# In cells. Grids this near each other are the same grid, written with fewer digits.
GRID_TOLERANCE = 0.01
# The row and column of a point that has no place on a grid, such as one with no coordinates.
NOWHERE = -(2**40)
# No convention goes beyond one and a half turns, so a larger number is not a longitude.
_LARGEST_LONGITUDE = 540

Pair: TypeAlias = tuple[np.ndarray, np.ndarray]  # x and y, or rows and columns


class Transform(NamedTuple):
    """The six numbers that give x and y from a row and a column, in rasterio's order."""

    x_per_col: float
    x_per_row: float
    x_origin: float
    y_per_col: float
    y_per_row: float
    y_origin: float

    @property
    def cell_width(self) -> float:
        return float(np.hypot(self.x_per_col, self.y_per_col))

    @property
    def cell_height(self) -> float:
        return float(np.hypot(self.x_per_row, self.y_per_row))


class Tile(NamedTuple):
    """A rectangle of cells, which may reach beyond its grid."""

    rows: range
    cols: range

    @classmethod
    def at(cls, top: int, left: int, height: int, width: int) -> "Tile":
        return cls(range(top, top + height), range(left, left + width))

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.cols)

    def moved(self, down: int, right: int) -> "Tile":
        top, left = self.rows.start + down, self.cols.start + right
        return Tile.at(top, left, len(self.rows), len(self.cols))

    def joined(self, other: "Tile") -> "Tile":
        """Return the smallest tile that holds both."""
        rows = range(min(self.rows.start, other.rows.start), max(self.rows.stop, other.rows.stop))
        cols = range(min(self.cols.start, other.cols.start), max(self.cols.stop, other.cols.stop))
        return Tile(rows, cols)

    def contains(self, other: "Tile") -> bool:
        return self.joined(other) == self

    def holds(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Tell which of the cells at these rows and columns lie in the tile."""
        in_rows = (rows >= self.rows.start) & (rows < self.rows.stop)
        return in_rows & (cols >= self.cols.start) & (cols < self.cols.stop)


@dataclass(frozen=True)
class Grid:
    """A raster's shape, its CRS as WKT, and the six numbers of its `Transform`."""

    affine: tuple[float, ...]
    height: int
    width: int
    crs: str | None

    @classmethod
    def from_json(cls, text: str) -> "Grid":
        fields = json.loads(text)
        return cls(tuple(fields["affine"]), fields["height"], fields["width"], fields["crs"])

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def transform(self) -> Transform:
        return Transform(*self.affine)

    @property
    def is_rotated(self) -> bool:
        """Whether the columns or rows drift, over the grid, by a noticeable part of a cell."""
        transform = self.transform
        column_drift = abs(transform.x_per_row) * self.height / transform.cell_width
        row_drift = abs(transform.y_per_col) * self.width / transform.cell_height
        return max(column_drift, row_drift) > GRID_TOLERANCE

    @property
    def is_south_up(self) -> bool:
        return self.transform.y_per_row > 0

    @property
    def is_mirrored(self) -> bool:
        return self.transform.x_per_col < 0

    @cached_property
    def in_degrees(self) -> bool:
        return self.crs is not None and in_degrees(self.crs)

    @cached_property
    def cols_round_globe(self) -> int | None:
        """The number of columns once round the globe, if that is whole."""
        if not self.in_degrees or self.is_rotated:
            return None
        col_count = 360 / abs(self.transform.x_per_col)
        return round(col_count) if abs(col_count - round(col_count)) < 0.05 else None

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The western, southern, eastern and northern edge."""
        x, y = self.to_world(*self.corners())
        return x.min(), y.min(), x.max(), y.max()

    def corners(self) -> Pair:
        """Return the rows and the columns of the grid's four corners.

        Each is (corner,). They are outer edges, so they run to the height and the width.
        """
        return np.array([0, 0, self.height, self.height]), np.array([0, self.width, 0, self.width])

    def north_up(self) -> "Grid":
        """Return the grid of the same cells, numbered from the north-west corner."""
        west, _, _, north = self.bounds
        x_per_col, y_per_row = abs(self.transform.x_per_col), -abs(self.transform.y_per_row)
        return replace(self, affine=(x_per_col, 0.0, float(west), 0.0, y_per_row, float(north)))

    def part(self, tile: Tile) -> "Grid":
        """Return the grid of a tile's cells."""
        x, y = self.to_world(tile.rows.start, tile.cols.start)
        moved = self.transform._replace(x_origin=float(x), y_origin=float(y))
        return Grid(tuple(moved), len(tile.rows), len(tile.cols), self.crs)

    def to_world(self, rows: ArrayLike, cols: ArrayLike) -> Pair:
        """Return x and y at fractional rows and columns. A cell's centre is at its number + 0.5."""
        transform = self.transform
        rows, cols = np.asarray(rows), np.asarray(cols)
        x = transform.x_origin + transform.x_per_col * cols + transform.x_per_row * rows
        y = transform.y_origin + transform.y_per_col * cols + transform.y_per_row * rows
        return x, y

    def centres(self, rows: np.ndarray, cols: np.ndarray) -> Pair:
        """Return the y of some rows and the x of some columns of a grid that is not rotated.

        The steps are taken from the first cell's centre, which rounds just as rioxarray does.
        """
        transform = self.transform
        first_y = transform.y_origin + transform.y_per_row / 2
        first_x = transform.x_origin + transform.x_per_col / 2
        return first_y + transform.y_per_row * rows, first_x + transform.x_per_col * cols

    def to_cells(self, x: np.ndarray, y: np.ndarray) -> Pair:
        """Return fractional rows and columns. A longitude counts as its copy nearest the grid."""
        x_per_col, x_per_row, x_origin, y_per_col, y_per_row, y_origin = self.affine
        with np.errstate(invalid="ignore"):
            if self.in_degrees:
                middle_x, _ = self.to_world(self.height / 2, self.width / 2)
                nearest_copy = x + 360 * np.round((middle_x - x) / 360)
                x = np.where(abs(x) <= _LARGEST_LONGITUDE, nearest_copy, np.nan)
            x_from_origin, y_from_origin = x - x_origin, y - y_origin
            determinant = x_per_col * y_per_row - x_per_row * y_per_col
            rows = (x_per_col * y_from_origin - y_per_col * x_from_origin) / determinant
            cols = (y_per_row * x_from_origin - x_per_row * y_from_origin) / determinant
        return rows, cols

    def locate(self, x: np.ndarray, y: np.ndarray) -> Pair:
        """Return each point's row and column, or NOWHERE if its coordinates are unusable.

        On a north-up grid, a cell owns its west and north edges.
        """
        rows, cols = self.to_cells(x, y)
        rows, cols = np.floor(rows + EDGE_TOLERANCE), np.floor(cols + EDGE_TOLERANCE)
        has_place = (abs(rows) < abs(NOWHERE)) & (abs(cols) < abs(NOWHERE))
        rows, cols = np.where(has_place, rows, NOWHERE), np.where(has_place, cols, NOWHERE)
        return rows.astype(int), cols.astype(int)

    def wrapped(self, cols: np.ndarray) -> np.ndarray:
        """Bring columns that lie whole turns of the globe away into the grid's own turn."""
        return cols % self.cols_round_globe if self.cols_round_globe else cols

    def holds(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Tell which cells lie on the grid, counting columns that go on round the globe."""
        return Tile.at(0, 0, self.height, self.width).holds(rows, self.wrapped(cols))

    def cells_of(self, other: "Grid", rows: ArrayLike, cols: ArrayLike) -> Pair:
        """Return the fractional rows and columns on this grid of positions on another."""
        x, y = other.to_world(rows, cols)
        return self.to_cells(*reproject(x, y, other.crs, self.crs))

    def offset_of(self, other: "Grid") -> tuple[int, int] | None:
        """Return our row and column of the other grid's first cell, or None unless they align.

        Both are north-up. The CRSs are compared by what they do, so that twins such as EPSG:3044
        and EPSG:25832 agree.
        """
        if (other.affine, other.crs) == (self.affine, self.crs):
            return 0, 0
        corner_rows, corner_cols = other.corners()
        our_rows, our_cols = self.cells_of(other, corner_rows, corner_cols)
        row_shifts, col_shifts = our_rows - corner_rows, our_cols - corner_cols
        if not np.isfinite([row_shifts, col_shifts]).all():
            return None
        top, left = np.round(row_shifts[0]), np.round(col_shifts[0])
        row_errors, col_errors = row_shifts - top, col_shifts - left
        if self.cols_round_globe:
            col_errors -= self.cols_round_globe * np.round(col_errors / self.cols_round_globe)
        if np.abs([row_errors, col_errors]).max() > GRID_TOLERANCE:
            return None
        our_cell_size = self.transform.x_per_col, self.transform.y_per_row
        other_cell_size = other.transform.x_per_col, other.transform.y_per_row
        if not np.allclose(other_cell_size, our_cell_size, rtol=GRID_TOLERANCE, atol=0):
            return None
        return int(top), int(left)

    def has_same_cells(self, other: "Grid") -> bool:
        """Tell whether another grid has just the cells of this north-up one, flipped or not."""
        if other.is_rotated or (other.height, other.width) != (self.height, self.width):
            return False
        return self.offset_of(other.north_up()) == (0, 0)

    def sample_positions(self) -> Pair:
        """Return the rows and columns of positions spread over the grid, its edges included."""
        rows, cols = np.meshgrid(np.linspace(0, self.height, 17), np.linspace(0, self.width, 17))
        return rows.ravel(), cols.ravel()

    def __str__(self) -> str:
        transform = self.transform
        cells = "rotated cells" if self.is_rotated else "cells"
        return (
            f"{cells} of {transform.cell_width:.8g} x {transform.cell_height:.8g} from "
            f"({transform.x_origin:.10g}, {transform.y_origin:.10g}), {crs_name(self.crs)}"
        )


def reproject(x: np.ndarray, y: np.ndarray, from_crs: str | None, to_crs: str | None) -> Pair:
    """Return x and y in another CRS. With either CRS unknown they stay as they are."""
    if from_crs is None or to_crs is None or from_crs == to_crs:
        return x, y
    transformer = _transformer(from_crs, to_crs)
    if transformer is not None:
        x, y = transformer.transform(x, y)
    return np.asarray(x), np.asarray(y)


def crs_name(crs: str | None) -> str:
    """Name a CRS for a message, by its code if it has one."""
    if crs is None:
        return "no CRS"
    parsed = pyproj.CRS(crs)
    authority_and_code = parsed.to_authority()
    return ":".join(authority_and_code) if authority_and_code else parsed.name


@lru_cache
def _transformer(from_crs: str, to_crs: str) -> pyproj.Transformer | None:
    """Return what converts x and y between two CRSs, or None if either is a local grid."""
    # A local grid has no place on the Earth, so there is nothing to transform.
    if pyproj.CRS(from_crs).is_engineering or pyproj.CRS(to_crs).is_engineering:
        return None
    return pyproj.Transformer.from_crs(from_crs, to_crs, always_xy=True)


@lru_cache
def in_degrees(crs: str) -> bool:
    parsed = pyproj.CRS(crs)
    return parsed.is_geographic and parsed.axis_info[0].unit_name.lower().startswith("degree")
