"""Choose the grid that a map lies on, and the grid that its patches are cut from.

A map lies on the rasters that it is given, wherever they are. Its patches are cut from the same
grid, unless the models have learned from cells of another size.
"""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np
import pyproj

from patchimp._extraction.layers import Record
from patchimp._rasters.grid import GRID_TOLERANCE, Grid, Pair, reproject
from patchimp._rasters.raster import Raster
from patchimp._rasters.stack import Stack, on_grid

# Projections stretch the ground by some percent, which does not make cells of another size.
_STRETCH_TOLERANCE = 0.1
_METRES_PER_DEGREE = 111_000


class _Ratios(NamedTuple):
    """How many times as wide and as high the cells of one grid are as those of another."""

    width: float
    height: float


def map_stack(
    record: Record, given_rasters: list[Raster], needed: list[Raster], point_xy: Pair | None
) -> Stack:
    """Return the grid and the extent of a map, as a stack.

    ``record`` says how the store was cut, and ``is_clipped_to_grid`` if `like=` chose its
    grid. ``needed`` are those of the ``given_rasters`` that the models read, and ``point_xy``
    are the x and y of the store's points in the record's CRS.
    """
    # The grid of `like=` may be that of a raster which the models do not read.
    candidates = given_rasters if record.is_clipped_to_grid else needed
    if record.is_clipped_to_grid:
        for raster in candidates:
            if record.grid.has_same_cells(raster.grid):
                return _stack_on(raster, needed, record)
    never_warped = set(record.file_names).difference(record.warped_layers)
    unwarped_rasters = [raster for raster in candidates if never_warped.intersection(raster.layers)]
    if (
        not unwarped_rasters
        and point_xy is not None
        and _hold_most(needed, point_xy, record.grid.crs)
    ):
        # These are the store's own rasters, all of which the user had warped onto a template.
        return on_grid(needed, record.grid, record.classes, is_clipped_to_grid=True)
    grid_giver = min(
        unwarped_rasters or needed, key=lambda raster: _misfit(record.grid, raster.grid)
    )
    return _stack_on(grid_giver, needed, record)


def patch_grid(store_grid: Grid, stack: Stack, window: int) -> Grid:
    """Return a grid over the ground of a map's stack, with cells of the size of ``store_grid``.

    That is the grid from which the store's patches were cut, whose cells the models know.
    """
    ratios = _size_ratios(store_grid, stack.grid)
    if window == 1 or ratios == (1, 1):
        return stack.grid
    grid = stack.grid.part(stack.extent)
    transform = grid.transform._replace(
        x_per_col=grid.transform.x_per_col * ratios.width,
        y_per_row=grid.transform.y_per_row * ratios.height,
    )
    height = ceil(grid.height / ratios.height - GRID_TOLERANCE)
    width = ceil(grid.width / ratios.width - GRID_TOLERANCE)
    return Grid(tuple(transform), max(height, 1), max(width, 1), grid.crs)


def rough_cell_area(grid: Grid) -> float:
    """Return the area of a cell, well enough to tell a finer grid from a coarser."""
    metres_per_unit = _METRES_PER_DEGREE if grid.in_degrees else 1
    return grid.transform.cell_width * grid.transform.cell_height * metres_per_unit**2


def lie_apart(first: Grid, second: Grid) -> bool:
    """Tell whether two grids surely share no ground."""
    return first != second and not _may_reach(first, second) and not _may_reach(second, first)


def _may_reach(grid: Grid, other: Grid) -> bool:
    """Tell whether the bounding box of ``other``, in the cells of ``grid``, overlaps ``grid``."""
    rows, cols = grid.cells_of(other, *other.sample_positions())
    has_place = np.isfinite(rows) & np.isfinite(cols)
    if not has_place.any():
        return False
    rows, cols = rows[has_place], cols[has_place]
    meets_rows = rows.min() < grid.height and rows.max() > 0
    return bool(meets_rows and cols.min() < grid.width and cols.max() > 0)


def _stack_on(grid_giver: Raster, needed: list[Raster], record: Record) -> Stack:
    """Stack the rasters on the north-up grid of one, which comes first.

    ``record`` says how the store was cut: its classes, and whether the grid's edges bound all
    layers.
    """
    rasters = list(dict.fromkeys([grid_giver, *needed]))
    known_crss = [raster.grid.crs for raster in rasters if raster.grid.crs]
    crs = known_crss[0] if known_crss else record.grid.crs
    grid = replace(_north_up(grid_giver.grid), crs=crs)
    return on_grid(rasters, grid, record.classes, record.is_clipped_to_grid)


def _north_up(grid: Grid) -> Grid:
    """Return the grid upright or, if it is rotated, the north-up grid that holds it."""
    if not grid.is_rotated:
        return grid.north_up()
    west, south, east, north = map(float, grid.bounds)
    width, height = grid.transform.cell_width, grid.transform.cell_height
    affine = width, 0.0, west, 0.0, -height, north
    return Grid(affine, ceil((north - south) / height), ceil((east - west) / width), grid.crs)


def _hold_most(rasters: list[Raster], point_xy: Pair, crs: str | None) -> bool:
    """Tell whether most of the points, whose x and y are in ``crs``, lie on any of the rasters."""
    is_held = np.zeros(len(point_xy[0]), bool)
    for grid in {raster.grid for raster in rasters}:
        is_held |= grid.holds(*grid.locate(*reproject(*point_xy, crs, grid.crs)))
    return bool(is_held.mean() > 0.5)


def _misfit(store_grid: Grid, grid: Grid) -> float:
    """Measure how far a grid's cell size is from that of the store's grid."""
    return float(np.abs(np.log(_size_ratios(store_grid, grid))).sum())


def _size_ratios(store_grid: Grid, grid: Grid) -> _Ratios:
    """Return how many times as wide and high the store's cells are as those of a grid.

    Cells that count as equal give exactly 1.
    """
    in_one_unit = store_grid.crs == grid.crs or (store_grid.in_degrees and grid.in_degrees)
    if in_one_unit or not (_is_on_earth(store_grid) and _is_on_earth(grid)):
        ratios, tolerance = _size_in_units(store_grid) / _size_in_units(grid), GRID_TOLERANCE
    else:
        ratios, tolerance = _size_in_metres(store_grid) / _size_in_metres(grid), _STRETCH_TOLERANCE
    if not np.isfinite(ratios).all() or (abs(ratios - 1) <= tolerance).all():
        return _Ratios(1, 1)
    return _Ratios(*ratios.tolist())


def _is_on_earth(grid: Grid) -> bool:
    return grid.crs is not None and pyproj.CRS(grid.crs).geodetic_crs is not None


def _size_in_units(grid: Grid) -> np.ndarray:
    return np.array([grid.transform.cell_width, grid.transform.cell_height])


def _size_in_metres(grid: Grid) -> np.ndarray:
    """Return the width and the height on the ground of the cell in the middle of a grid."""
    # The middle, then one cell to the right, then one cell down.
    rows, cols = grid.height / 2 + np.array([0, 0, 1]), grid.width / 2 + np.array([0, 1, 0])
    longitudes, latitudes = reproject(*grid.to_world(rows, cols), grid.crs, "EPSG:4326")
    _, _, lengths = pyproj.Geod(ellps="WGS84").inv(
        longitudes[[0, 0]], latitudes[[0, 0]], longitudes[1:], latitudes[1:]
    )
    return np.asarray(lengths)
