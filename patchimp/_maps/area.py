"""Which cells are mapped, and how they are cut into tiles."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, floor, isqrt
from typing import NamedTuple

import numpy as np

from patchimp._core.arrays import even_step
from patchimp._core.errors import PatchimpError, whole_number
from patchimp._maps.mask import CellMask, tiles_of
from patchimp._rasters.grid import EDGE_TOLERANCE, GRID_TOLERANCE, Grid, Pair, Tile, crs_name
from patchimp._rasters.raster import Raster
from patchimp._rasters.stack import Stack
from patchimp._rasters.zones import ZoneSource, open_mask

MOST_CELLS = 2_000_000_000


class _Bounds(NamedTuple):
    west: float
    south: float
    east: float
    north: float


@dataclass(frozen=True, eq=False)
class Area:
    """Some rows and columns of a north-up grid, which may run past its edges.

    Its cells are numbered row after row. Those outside the mask are part of it, but stay blank.
    """

    grid: Grid
    rows: range
    cols: range
    y: np.ndarray  # of the centres of its rows
    x: np.ndarray  # of the centres of its columns
    mask: CellMask | None
    map_rows: range
    map_cols: range
    """Its rows and columns among those of the whole map, if it is a part of that."""

    @classmethod
    def of(
        cls,
        stack: Stack,
        bounds: Sequence[float] | None,
        step: int,
        mask: ZoneSource | None = None,
    ) -> "Area":
        """Take every ``step``-th row and column of the rasters that lies within the bounds."""
        step = whole_number("step", step)
        tile = stack.extent if bounds is None else _tile_within(stack, bounds)
        rows, cols = tile.rows[::step], tile.cols[::step]
        if len(rows) * len(cols) > MOST_CELLS:
            raise PatchimpError(
                f"The map would have {len(rows) * len(cols):,} cells, and the limit is "
                f"{MOST_CELLS:,}. Map it in parts with `bounds`, or pass a larger `step`."
            )
        y, x = _centres(stack, np.array(rows), np.array(cols))
        area = cls(
            stack.grid,
            rows,
            cols,
            y,
            x,
            mask=None,
            map_rows=range(len(rows)),
            map_cols=range(len(cols)),
        )
        if mask is None:
            return area
        cell_mask = CellMask.of(open_mask(mask), area.map_grid)
        if cell_mask is None:
            raise PatchimpError(
                f"`mask` holds the centre of no cell of the map, which spans "
                f"({_edges_text(area.map_grid.bounds)}) in {crs_name(area.grid.crs)}. Check the "
                "mask's CRS. In a raster, the cells to map must be neither 0 nor missing."
            )
        return replace(area, mask=cell_mask)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.cols)

    @property
    def affine(self) -> tuple[float, ...]:
        """The transform of a raster that has one pixel about each of the cells."""
        transform, step = self.grid.transform, self.rows.step
        to_corner = (1 - step) / 2
        west, north = self.grid.to_world(self.rows[0] + to_corner, self.cols[0] + to_corner)
        width, height = transform.x_per_col * step, transform.y_per_row * step
        return width, 0.0, float(west), 0.0, height, float(north)

    @property
    def map_grid(self) -> Grid:
        """The grid of the map itself, with one cell for each cell that is mapped."""
        return Grid(self.affine, len(self.rows), len(self.cols), self.grid.crs)

    def coordinates(self) -> dict[str, np.ndarray]:
        return {"y": self.y, "x": self.x}

    def rows_and_cols(self, flat_cells: np.ndarray) -> Pair:
        """Return the grid's row and column of some cells, numbered row after row in the area."""
        down, across = np.divmod(flat_cells, len(self.cols))
        return self.rows.start + self.rows.step * down, self.cols.start + self.cols.step * across

    def part(self, rows: slice, cols: slice) -> "Area":
        """Return a rectangle of the area. ``map_rows`` and ``map_cols`` place it in the map."""
        return replace(
            self,
            rows=self.rows[rows],
            cols=self.cols[cols],
            y=self.y[rows],
            x=self.x[cols],
            map_rows=self.map_rows[rows],
            map_cols=self.map_cols[cols],
        )

    def flat_cells_in_mask(self) -> np.ndarray:
        """Return the numbers of the cells that are to be mapped. The area should be a tile."""
        if self.mask is None:
            return np.arange(self.size)
        return np.flatnonzero(self.mask.holds(np.array(self.map_rows), np.array(self.map_cols)))

    def tiles_in_mask(self) -> Iterator["Area"]:
        """Yield rectangles that together hold the cells to map, and few others."""
        if self.mask is None:
            yield self
            return
        for down, across in self._positions_in_mask():
            rows = slice(int(down.min()), int(down.max()) + 1)
            yield self.part(rows, slice(int(across.min()), int(across.max()) + 1))

    def count_in_mask(self) -> int:
        """Count the cells that are to be mapped."""
        if self.mask is None:
            return self.size
        return sum(len(down) for down, _ in self._positions_in_mask())

    def random_flat_cells(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Return the numbers of up to ``count`` cells in the mask, in a random order."""
        available = self.count_in_mask()
        places_in_mask = generator.choice(available, min(count, available), replace=False)
        if self.mask is None:
            return places_in_mask
        flat_cells, first_place = np.empty_like(places_in_mask), 0
        for down, across in self._positions_in_mask():
            is_here = (places_in_mask >= first_place) & (places_in_mask < first_place + len(down))
            chosen = places_in_mask[is_here] - first_place
            flat_cells[is_here] = down[chosen] * len(self.cols) + across[chosen]
            first_place += len(down)
        return flat_cells

    def tile_shape(self, most_cells: int, in_strips: bool) -> tuple[int, int]:
        """Return the height and width of even tiles of at most so many cells.

        They are wide if the files are stored ``in_strips`` of whole rows.
        """
        side = isqrt(most_cells)
        width = max(side * 8 if in_strips else side, most_cells // len(self.rows))
        width = even_step(len(self.cols), min(width, most_cells))
        return even_step(len(self.rows), most_cells // width), width

    def _positions_in_mask(self) -> Iterator[Pair]:
        """Yield how far down and across the area the cells in the mask lie, a tile at a time."""
        for rows, cols in tiles_of(len(self.rows), len(self.cols)):
            tile = self.part(slice(rows.start, rows.stop), slice(cols.start, cols.stop))
            down, across = np.divmod(tile.flat_cells_in_mask(), len(cols))
            if down.size:
                yield rows.start + down, cols.start + across


def _tile_within(stack: Stack, bounds: Sequence[float]) -> Tile:
    """Return the tile of the stack's cells whose centres lie within the user's bounds."""
    west, south, east, north = _checked_bounds(bounds)
    grid, extent = stack.grid, stack.extent
    width, _, left, _, height, top = grid.affine
    col_count = len(extent.cols)
    available_cols = extent.cols
    if col_count == grid.cols_round_globe:  # A world map goes on past its seam.
        available_cols = range(-2 * col_count, 2 * col_count)
    elif grid.in_degrees:  # The bounds may count longitudes from another meridian.
        middle = left + width * (extent.cols.start + extent.cols.stop) / 2
        left -= 360 * round((middle - (west + east) / 2) / 360)
    rows = _cells_between(extent.rows, (north - top) / height, (south - top) / height)
    cols = _cells_between(available_cols, (west - left) / width, (east - left) / width)
    if not rows or not cols:
        raise PatchimpError(
            f"No cell lies within bounds={bounds!r}. Give (west, south, east, north) in the "
            f"rasters' own coordinates ({crs_name(grid.crs)}), in which they span "
            f"({_edges_text(stack.bounds)})."
        )
    return Tile(rows, cols[:col_count])


def _cells_between(available: range, first: float, last: float) -> range:
    """Return the rows or columns whose centres lie between two fractional positions."""
    start, stop = ceil(first - 0.5 - EDGE_TOLERANCE), floor(last + 0.5 + EDGE_TOLERANCE)
    return range(max(start, available.start), min(stop, available.stop))


def _checked_bounds(bounds: Sequence[float]) -> _Bounds:
    with suppress(TypeError, ValueError):
        edges = _Bounds(*map(float, bounds))
        if edges.west < edges.east and edges.south < edges.north and np.isfinite(edges).all():
            return edges
    raise PatchimpError(
        "`bounds` must be four numbers, (west, south, east, north), with west below east and "
        f"south below north, not {bounds!r:.80}."
    )


def _edges_text(bounds: Sequence[float]) -> str:
    return ", ".join(f"{edge:.9g}" for edge in bounds)


def _centres(stack: Stack, rows: np.ndarray, cols: np.ndarray) -> Pair:
    """Return the y of some rows and the x of some columns, just as the rasters have them.

    xarray joins arrays on equal coordinates, so a difference in the last bit would drop a cell.
    """
    transform = stack.grid.transform
    y, x = stack.grid.centres(rows, cols)
    # Where rasters differ among themselves, the first is written last.
    for raster, top, left, _ in reversed(stack.stacked_rasters):
        if isinstance(raster, Raster):
            raster_y, raster_x = raster.centres()
            y = _snapped_to_raster(y, raster_y, rows - top, transform.cell_height)
            x = _snapped_to_raster(x, raster_x, cols - left, transform.cell_width)
    return y, x


def _snapped_to_raster(
    centres: np.ndarray, raster_centres: np.ndarray, positions: np.ndarray, cell_size: float
) -> np.ndarray:
    """Replace centres by a raster's at these positions, where they differ only by rounding."""
    nearest = raster_centres[positions.clip(0, len(raster_centres) - 1)]
    return np.where(abs(nearest - centres) <= GRID_TOLERANCE * cell_size, nearest, centres)
