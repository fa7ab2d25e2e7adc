"""Which cells are mapped, and how they are cut into tiles."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, floor, isqrt
from typing import Any

import numpy as np

from patchimp._core.arrays import even_step
from patchimp._core.errors import PatchimpError, whole_number
from patchimp._rasters.grid import EDGE_TOLERANCE, Grid, Pair, crs_name
from patchimp._rasters.stack import Stack

MOST_CELLS = 2_000_000_000


@dataclass(frozen=True)
class Area:
    """Some rows and columns of a north-up grid, which may run past its edges."""

    grid: Grid
    rows: range
    cols: range

    @classmethod
    def of(cls, stack: Stack, bounds: Any, step: Any) -> "Area":
        """Every ``step``-th of the cells whose centres are on a raster and within the bounds."""
        step, grid = whole_number("step", step), stack.grid
        rows, cols = _extent(stack)
        if bounds is not None:
            west, south, east, north = _checked(bounds)
            width, _, left, _, height, top = grid.affine
            wraps = len(cols) == grid.period
            if grid.in_degrees and not wraps:
                middle = left + width * (cols.start + cols.stop) / 2
                left -= 360 * round((middle - (west + east) / 2) / 360)
            rows = _between(rows, (north - top) / height, (south - top) / height)
            within = range(-2 * len(cols), 2 * len(cols)) if wraps else cols
            cols = _between(within, (west - left) / width, (east - left) / width)[: len(cols)]
        if not rows or not cols:
            whole = ", ".join(f"{edge:.9g}" for edge in stack.bounds)
            raise PatchimpError(
                f"No cell lies within bounds={bounds!r}. Give (west, south, east, north) in the "
                f"rasters' own coordinates ({crs_name(grid.crs)}), in which they span ({whole})."
            )
        area = cls(grid, rows[::step], cols[::step])
        if area.size > MOST_CELLS:
            raise PatchimpError(
                f"The map would have {area.size:,} cells, and the limit is {MOST_CELLS:,}. Map it "
                "in parts with `bounds`, or pass a larger `step`."
            )
        return area

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.cols)

    @property
    def affine(self) -> tuple[float, ...]:
        """Of a raster with one pixel about each of the cells."""
        width, _, _, _, height, _ = self.grid.affine
        step = self.rows.step
        west, north = self.grid.to_world(*(own[0] + (1 - step) / 2 for own in self.axes))
        return width * step, 0.0, float(west), 0.0, height * step, float(north)

    @property
    def axes(self) -> tuple[range, range]:
        return self.rows, self.cols

    def coordinates(self) -> dict[str, np.ndarray]:
        """Of the cells' centres."""
        rows, cols = (np.array(own) + 0.5 for own in self.axes)
        return {"y": self.grid.to_world(rows, 0)[1], "x": self.grid.to_world(0, cols)[0]}

    def cells(self) -> Pair:
        """The grid's row and column of each cell, row after row."""
        return np.repeat(self.rows, len(self.cols)), np.tile(self.cols, len(self.rows))

    def part(self, rows: slice, cols: slice) -> "Area":
        return replace(self, rows=self.rows[rows], cols=self.cols[cols])

    def tile_shape(self, cells: int, in_strips: bool) -> tuple[int, int]:
        """For tiles of at most so many cells: wide where the files hold whole rows together."""
        side = isqrt(cells)
        width = max(side * 8 if in_strips else side, cells // len(self.rows))
        width = even_step(len(self.cols), min(width, cells))
        return even_step(len(self.rows), cells // width), width


def _extent(stack: Stack) -> tuple[range, range]:
    grid = stack.grid
    if stack.is_framed:
        return range(grid.height), range(grid.width)
    starts = np.array(stack.offsets)
    stops = starts + np.array([(own.grid.height, own.grid.width) for own in stack.rasters])
    rows, cols = map(range, starts.min(axis=0), stops.max(axis=0))
    return rows, cols[: grid.period]


def _between(cells: range, first: float, last: float) -> range:
    start, stop = ceil(first - 0.5 - EDGE_TOLERANCE), floor(last + 0.5 + EDGE_TOLERANCE)
    return range(max(start, cells.start), min(stop, cells.stop))


def _checked(bounds: Any) -> tuple[float, float, float, float]:
    with suppress(TypeError, ValueError):
        west, south, east, north = map(float, bounds)
        if west < east and south < north and np.isfinite([west, south, east, north]).all():
            return west, south, east, north
    raise PatchimpError(
        "`bounds` must be four numbers, (west, south, east, north), with west below east and "
        f"south below north, not {bounds!r:.80}."
    )
