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
class PlacedMap:
    """A map that runs from the north-west, and the place of its cells on a grid."""

    maps: xr.Dataset
    grid: Grid
    rows: np.ndarray
    """The grid's row for each of the map's ``y``."""
    cols: np.ndarray
    """The grid's column for each of the map's ``x``."""

    @classmethod
    def of(cls, maps: xr.Dataset) -> "PlacedMap":
        """Place a checked map, or refuse one whose cells lie on no regular grid."""
        maps = _in_order(_in_order(maps, "y", ascending=False), "x", ascending=True)
        # Along y, distances are counted southwards, so that both axes are treated alike.
        southings, eastings = -maps["y"].values.astype(float), maps["x"].values.astype(float)
        mapped = _transform_when_mapped(maps) or _transform_from_spacing(southings, eastings)
        down = _Axis.of(southings, -mapped.y_origin, abs(mapped.y_per_row), "y")
        across = _Axis.of(eastings, mapped.x_origin, abs(mapped.x_per_col), "x")
        # Rows and columns that were thinned alike are larger cells, as under `step`. Two of them
        # alone are no sign of that.
        if max(len(down.places), len(across.places)) > 2:
            stride = gcd(*down.places.tolist(), *across.places.tolist())
            down, across = down.coarser(stride), across.coarser(stride)
        affine = (across.cell_size, 0.0, across.edge, 0.0, -down.cell_size, -down.edge)
        grid = Grid(affine, int(down.places[-1]) + 1, int(across.places[-1]) + 1, crs_wkt(maps))
        return cls(maps, grid, down.places, across.places)

    def tiles(self, variables: list[str]) -> Iterator[MapTile]:
        """Read some variables tile by tile, each chunk of a lazy map once if memory allows."""
        maps = self._only(variables)
        value_bytes = (
            sum(maps[name].nbytes for name in variables) // self.rows.size // self.cols.size
        )
        most_cells = max(TASK_BYTES // (value_bytes + _WORKING_BYTES), 1)
        chunks = maps.variables[variables[0]].chunksizes
        widest_chunk = max(chunks.get("x", [0]))
        width = min(max(isqrt(most_cells), widest_chunk), self.grid.width, most_cells)
        for rows in _runs(self.rows, chunks.get("y", ()), most_cells // width):
            for cols in _runs(self.cols, chunks.get("x", ()), width):
                yield _with_blanks(
                    _loaded(maps.isel(y=rows, x=cols)), self.rows[rows], self.cols[cols]
                )

    def thinned(self, variables: list[str], step: int) -> tuple[Grid, xr.Dataset]:
        """Read one cell in each square of ``step`` by ``step``, and give the squares' grid too."""
        rows, first_of_row = np.unique(self.rows // step, return_index=True)
        cols, first_of_col = np.unique(self.cols // step, return_index=True)
        maps = self._only(variables)
        if step > 1:
            maps = maps.isel(y=first_of_row, x=first_of_col)
        tile, cells = _with_blanks(_loaded(maps), rows, cols)
        fine = self.grid.transform
        coarse = fine._replace(x_per_col=fine.x_per_col * step, y_per_row=fine.y_per_row * step)
        return Grid(tuple(coarse), len(tile.rows), len(tile.cols), self.grid.crs), cells

    def _only(self, variables: list[str]) -> xr.Dataset:
        """Return some variables of the cells, with the error that the dominant feature needs."""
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

    edge: float
    """Where the first cell begins."""
    cell_size: float
    places: np.ndarray
    """The number of the cell, from 0, at each of the map's coordinates."""

    @classmethod
    def of(cls, centres: np.ndarray, origin: float, cell_size: float, name: str) -> "_Axis":
        """Lay cells under ascending centres: those that were mapped, or else resampled ones."""
        sizes = [cell_size]
        if len(centres) > 1:
            sizes.append(float(np.ptp(centres)) / (len(centres) - 1))
        for size in sizes:
            offsets = (centres - centres[0]) / size
            places = np.round(offsets)
            is_regular = np.abs(offsets - places).max() < GRID_TOLERANCE
            if is_regular and np.diff(places).all() and places[-1] < _LONGEST_SIDE:
                return cls(_edge_before(centres[0], origin, size), size, places.astype(int))
        raise PatchimpError(
            f"The `{name}` of this map lie on no regular grid, so its cells have no place in a "
            "raster. Select cells with .sel() or .where(), or resample it with rio.reproject."
        )

    def coarser(self, stride: int) -> "_Axis":
        """Return cells of ``stride`` times the size, about the same centres."""
        edge = self.edge - (stride - 1) * self.cell_size / 2
        return _Axis(edge, self.cell_size * stride, self.places // stride)


def _edge_before(centre: float, origin: float, cell_size: float) -> float:
    """Return where a cell begins: to the last bit, if it lies whole cells from the origin."""
    cells = (centre - origin) / cell_size - 0.5
    if abs(cells - round(cells)) < GRID_TOLERANCE:
        return float(origin + round(cells) * cell_size)
    return float(centre - cell_size / 2)


def _in_order(maps: xr.Dataset, axis: str, ascending: bool) -> xr.Dataset:
    index = maps.get_index(axis)
    if index.dtype.kind not in "iuf" or not index.is_unique or index.hasnans:
        raise PatchimpError(
            f"The `{axis}` of this map must be distinct numbers. Select each cell once, or drop "
            f"those that recur with .drop_duplicates({axis!r})."
        )
    is_in_order = index.is_monotonic_increasing if ascending else index.is_monotonic_decreasing
    return maps if is_in_order else maps.sortby(axis, ascending=ascending)


def _transform_when_mapped(maps: xr.Dataset) -> Transform | None:
    """Return the transform that the map carries, which no selection brings up to date."""
    reference = maps.variables.get("spatial_ref")
    if reference is None or "GeoTransform" not in reference.attrs:
        return None
    west, width, _, north, _, height = map(float, reference.attrs["GeoTransform"].split())
    return Transform(width, 0.0, west, 0.0, height, north)


def _transform_from_spacing(southings: np.ndarray, eastings: np.ndarray) -> Transform:
    """Take the closest rows and columns for neighbours. A single one has the other axis's size."""
    row_gaps, col_gaps = np.diff(southings), np.diff(eastings)
    height = min(row_gaps, default=min(col_gaps, default=1.0))
    width = min(col_gaps, default=height)
    return Transform(width, 0.0, eastings[0] - width / 2, 0.0, -height, height / 2 - southings[0])


def _runs(places: np.ndarray, chunk_sizes: tuple[int, ...], longest: int) -> Iterator[slice]:
    """Cut an axis into runs that span at most so many places, and end with a chunk if they can."""
    chunk_ends = np.cumsum(chunk_sizes)
    start = 0
    while start < len(places):
        stop = int(np.searchsorted(places, places[start] + longest))
        ends_within = chunk_ends[(chunk_ends > start) & (chunk_ends <= stop)]
        if ends_within.size:
            stop = int(ends_within[-1])
        yield slice(start, stop)
        start = stop


def _with_blanks(maps: xr.Dataset, rows: np.ndarray, cols: np.ndarray) -> MapTile:
    """Spread loaded cells over the tile that their rows and columns on the grid span."""
    tile = Tile(range(rows[0], rows[-1] + 1), range(cols[0], cols[-1] + 1))
    maps = maps.assign_coords(y=rows, x=cols)
    if tile.size > rows.size * cols.size:
        flags = {name: values.astype("f4") for name, values in maps.items() if values.dtype == bool}
        maps = maps.assign(flags).reindex(y=np.array(tile.rows), x=np.array(tile.cols))
    return MapTile(tile, maps)
