"""Put a map's cells on a regular north-up grid, whatever selection it went through.

A selection such as ``where(..., drop=True)`` leaves out rows and columns in the middle, which
xarray does not mind. A file or a picture has evenly spaced cells, so they are put back as blanks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, isqrt
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.budgets import TASK_BYTES
from patchimp._core.columns import crs_wkt
from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import read_here
from patchimp._rasters.grid import GRID_TOLERANCE, Grid, Tile, Transform

_WORKING_BYTES = 64  # of a cell, besides its values: its coordinates, its area and its zone
_LONGEST_SIDE = 2**31 - 1  # in cells, as GDAL counts them


class MapTile(NamedTuple):
    """A tile of the grid, and the map's values in it. Cells that the map lacks are NaN."""

    tile: Tile
    maps: xr.Dataset


@dataclass(frozen=True, eq=False)
class GriddedMap:
    """A map that runs from the north-west, and the place of its cells on a grid."""

    maps: xr.Dataset
    grid: Grid
    rows: np.ndarray
    """The grid's row for each of the map's ``y``."""
    cols: np.ndarray
    """The grid's column for each of the map's ``x``."""

    @classmethod
    def of(cls, maps: xr.Dataset) -> "GriddedMap":
        """Put a map's cells on a north-up grid, or refuse one whose cells are not regular."""
        maps = _in_order(_in_order(maps, "y", ascending=False), "x", ascending=True)
        # Along y, distances are counted southwards, so that both axes are treated alike.
        southings, eastings = -maps["y"].values.astype(float), maps["x"].values.astype(float)
        transform = _transform_when_mapped(maps) or _transform_from_spacing(southings, eastings)
        down = _Axis.of(southings, -transform.y_origin, abs(transform.y_per_row), "y")
        across = _Axis.of(eastings, transform.x_origin, abs(transform.x_per_col), "x")
        # Rows and columns that were thinned alike are larger cells, as under `step`. Two of them
        # alone are no sign of that.
        if max(len(down.cell_numbers), len(across.cell_numbers)) > 2:
            stride = gcd(*down.cell_numbers.tolist(), *across.cell_numbers.tolist())
            down, across = down.coarser(stride), across.coarser(stride)
        affine = (across.cell_size, 0.0, across.start, 0.0, -down.cell_size, -down.start)
        grid = Grid(
            affine, int(down.cell_numbers[-1]) + 1, int(across.cell_numbers[-1]) + 1, crs_wkt(maps)
        )
        return cls(maps, grid, down.cell_numbers, across.cell_numbers)

    def tiles(self, variables: list[str]) -> Iterator[MapTile]:
        """Read some variables tile by tile, each chunk of a lazy map once if memory allows.

        ``self.rows`` and ``self.cols`` are the grid's row and column at each of the map's y and x.
        """
        maps = self._with_variables(variables)
        value_bytes = (
            sum(maps[name].nbytes for name in variables) // self.rows.size // self.cols.size
        )
        most_cells = max(TASK_BYTES // (value_bytes + _WORKING_BYTES), 1)
        chunk_sizes = maps.variables[variables[0]].chunksizes
        widest_chunk = max(chunk_sizes.get("x", [0]))
        width = min(max(isqrt(most_cells), widest_chunk), self.grid.width, most_cells)
        for y_slice in _stretches(self.rows, chunk_sizes.get("y", ()), most_cells // width):
            for x_slice in _stretches(self.cols, chunk_sizes.get("x", ()), width):
                yield _with_blanks(
                    _loaded(maps.isel(y=y_slice, x=x_slice)), self.rows[y_slice], self.cols[x_slice]
                )

    def thinned(self, variables: list[str], step: int) -> tuple[Grid, xr.Dataset]:
        """Read one cell in each square of ``step`` by ``step``, and give the squares' grid too.

        ``self.rows`` and ``self.cols`` are the grid's row and column at each of the map's y and x.
        """
        coarse_rows, first_of_row = np.unique(self.rows // step, return_index=True)
        coarse_cols, first_of_col = np.unique(self.cols // step, return_index=True)
        maps = self._with_variables(variables)
        if step > 1:
            maps = maps.isel(y=first_of_row, x=first_of_col)
        tile, thinned_maps = _with_blanks(_loaded(maps), coarse_rows, coarse_cols)
        fine = self.grid.transform
        coarse = fine._replace(x_per_col=fine.x_per_col * step, y_per_row=fine.y_per_row * step)
        return Grid(tuple(coarse), len(tile.rows), len(tile.cols), self.grid.crs), thinned_maps

    def _with_variables(self, variables: list[str]) -> xr.Dataset:
        """Return these variables of the map, with each feature's attribution error if known."""
        maps = self.maps[variables]
        if "attribution_error" not in self.maps.variables:
            return maps
        return maps.assign_coords(
            attribution_error=self.maps.variables["attribution_error"].compute()
        )


def _loaded(maps: xr.Dataset) -> xr.Dataset:
    """Read all of a map's variables in one pass, so that a lazy map's models run once."""
    variables = list(maps.data_vars)
    arrays = read_here(*(maps.variables[name].data for name in variables))
    return maps.copy(data=dict(zip(variables, arrays, strict=True)))


class _Axis(NamedTuple):
    """Evenly spaced cells along x or y, of which a map has some."""

    start: float
    """Where the first cell begins."""
    cell_size: float
    cell_numbers: np.ndarray
    """The number of the cell, from 0, at each of the map's coordinates."""

    @classmethod
    def of(cls, centres: np.ndarray, origin: float, cell_size: float, name: str) -> "_Axis":
        """Find evenly spaced cells that have these ascending ``centres`` along the axis ``name``.

        ``origin`` and ``cell_size`` are those of the grid as it was mapped. If that size does not
        fit, as after resampling, the mean spacing of the centres is tried.
        """
        sizes = [cell_size]
        if len(centres) > 1:
            sizes.append(float(np.ptp(centres)) / (len(centres) - 1))
        for size in sizes:
            offsets = (centres - centres[0]) / size
            cell_numbers = np.round(offsets)
            is_regular = np.abs(offsets - cell_numbers).max() < GRID_TOLERANCE
            if is_regular and np.diff(cell_numbers).all() and cell_numbers[-1] < _LONGEST_SIDE:
                return cls(_edge_before(centres[0], origin, size), size, cell_numbers.astype(int))
        raise PatchimpError(
            f"The `{name}` of this map lie on no regular grid, so its cells have no place in a "
            "raster. Select cells with .sel() or .where(), or resample it with rio.reproject."
        )

    def coarser(self, stride: int) -> "_Axis":
        """Return cells of ``stride`` times the size, about the same centres."""
        start = self.start - (stride - 1) * self.cell_size / 2
        return _Axis(start, self.cell_size * stride, self.cell_numbers // stride)


def _edge_before(centre: float, origin: float, cell_size: float) -> float:
    """Return where the cell with this centre begins along an axis.

    If that is a whole number of cells from the grid's ``origin``, it is counted from there, which
    avoids rounding.
    """
    cells_from_origin = (centre - origin) / cell_size - 0.5
    if abs(cells_from_origin - round(cells_from_origin)) < GRID_TOLERANCE:
        return float(origin + round(cells_from_origin) * cell_size)
    return float(centre - cell_size / 2)


def _in_order(maps: xr.Dataset, axis: str, ascending: bool) -> xr.Dataset:
    """Return the map sorted along "x" or "y", or refuse coordinates that are not distinct."""
    index = maps.get_index(axis)
    if index.dtype.kind not in "iuf" or not index.is_unique or index.hasnans:
        raise PatchimpError(
            f"The `{axis}` of this map must be distinct numbers. Select each cell once, or drop "
            f"those that recur with .drop_duplicates({axis!r})."
        )
    is_in_order = index.is_monotonic_increasing if ascending else index.is_monotonic_decreasing
    return maps if is_in_order else maps.sortby(axis, ascending=ascending)


def _transform_when_mapped(maps: xr.Dataset) -> Transform | None:
    """Return the geotransform that the map was saved with, if any. A selection leaves it stale."""
    reference = maps.variables.get("spatial_ref")
    if reference is None or "GeoTransform" not in reference.attrs:
        return None
    west, width, _, north, _, height = map(float, reference.attrs["GeoTransform"].split())
    return Transform(width, 0.0, west, 0.0, height, north)


def _transform_from_spacing(southings: np.ndarray, eastings: np.ndarray) -> Transform:
    """Infer a geotransform from ascending cell centres, where ``southings`` are -y.

    The smallest gap along an axis is its cell size. An axis of one cell takes the other's.
    """
    row_gaps, col_gaps = np.diff(southings), np.diff(eastings)
    height = min(row_gaps, default=min(col_gaps, default=1.0))
    width = min(col_gaps, default=height)
    return Transform(width, 0.0, eastings[0] - width / 2, 0.0, -height, height / 2 - southings[0])


def _stretches(
    cell_numbers: np.ndarray, chunk_sizes: tuple[int, ...], longest: int
) -> Iterator[slice]:
    """Cut a map's axis into slices that span at most ``longest`` cells of the grid.

    ``cell_numbers`` has the grid's cell at each coordinate. A slice ends with a chunk if it can.
    """
    chunk_ends = np.cumsum(chunk_sizes)
    start = 0
    while start < len(cell_numbers):
        stop = int(np.searchsorted(cell_numbers, cell_numbers[start] + longest))
        ends_within = chunk_ends[(chunk_ends > start) & (chunk_ends <= stop)]
        if ends_within.size:
            stop = int(ends_within[-1])
        yield slice(start, stop)
        start = stop


def _with_blanks(maps: xr.Dataset, rows: np.ndarray, cols: np.ndarray) -> MapTile:
    """Spread a loaded map over the tile that spans it, with NaN in the cells that it lacks.

    ``rows`` and ``cols`` are the grid's row and column at each of the map's y and x.
    """
    tile = Tile(range(rows[0], rows[-1] + 1), range(cols[0], cols[-1] + 1))
    maps = maps.assign_coords(y=rows, x=cols)
    if tile.size > rows.size * cols.size:
        booleans_as_floats = {
            name: values.astype("f4") for name, values in maps.items() if values.dtype == bool
        }
        maps = maps.assign(booleans_as_floats).reindex(y=np.array(tile.rows), x=np.array(tile.cols))
    return MapTile(tile, maps)
