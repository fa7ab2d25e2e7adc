"""Zones on the ground, from a raster of classes or from polygons, seen on any grid.

A cell belongs to the zone in which its centre lies. The centres are taken to the zones' own CRS,
so nothing is resampled, and a cell's zone does not depend on the tile in which it is asked for.
Zones hold nothing open, so they can be sent to a worker.
"""

import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyproj

from patchimp._core.errors import PatchimpError, listing, require
from patchimp._core.names import VECTOR_SUFFIXES
from patchimp._core.nodata import LARGEST_CODE
from patchimp._rasters.grid import EDGE_TOLERANCE, Grid, Pair, in_degrees, reproject
from patchimp._rasters.paths import file_name
from patchimp._rasters.raster import Raster
from patchimp._rasters.sources import open_rasters
from patchimp._rasters.windows import cut_windows

# One raster in any form that `rasters` takes; or polygons, as a vector file, a GeoDataFrame, a
# GeoSeries, a shapely geometry, or a list or mapping of those. geopandas and shapely are optional.
ZoneSource: TypeAlias = Any
GeoFrame: TypeAlias = Any  # a GeoDataFrame

_POLYGON_SUFFIXES = VECTOR_SUFFIXES | {".parquet", ".geoparquet"}


class ZoneCells(NamedTuple):
    """The cells of a grid that lie in one zone."""

    name: Hashable
    cells: np.ndarray
    """Their positions among the grid's cells, counted row after row."""


@dataclass(frozen=True, eq=False)
class RasterZones:
    """A raster of one layer, in which each class is a zone."""

    raster: Raster

    def covers(self, grid: Grid) -> np.ndarray:
        """Tell, as (row, col), where the raster is neither missing nor 0, as a mask means it."""
        values = self._values_at_centres(grid)  # (cell,), row after row
        return (~np.isnan(values) & (values != 0)).reshape(grid.height, grid.width)

    def cells_by_zone(self, grid: Grid) -> Iterator[ZoneCells]:
        """Yield the cells of each class that occurs on the grid. Here 0 is a class like others."""
        values = self._values_at_centres(grid)  # (cell,), row after row
        cells_by_code = pd.Series(values).groupby(values).indices
        for flat_cells in cells_by_code.values():
            yield ZoneCells(self._class_name(float(values[flat_cells[0]])), np.asarray(flat_cells))

    def in_order(self, names_met: set[Hashable]) -> list[Hashable]:
        """Sort the names of the zones that have cells, for a table."""
        return list(pd.Index(list(names_met)).sort_values())

    def _class_name(self, code: float) -> int:
        """Return a raster's value as the whole number that names its zone, or refuse it."""
        if not code.is_integer() or abs(code) > LARGEST_CODE:
            raise PatchimpError(
                f"{self.raster.label} holds {code:.7g}, but the classes of zones are whole numbers "
                f"up to {LARGEST_CODE:,}. Cut its values into classes, or renumber them."
            )
        return int(code)

    def _values_at_centres(self, grid: Grid) -> np.ndarray:
        """Return the raster's value at the centre of each cell, row after row."""
        raster_grid = self.raster.grid
        x, y = _centres(grid, raster_grid.crs)
        rows, cols = raster_grid.locate(x.ravel(), y.ravel())
        # Windows are counted from the north-west, whichever way the file runs.
        if raster_grid.is_south_up:
            rows = raster_grid.height - 1 - rows
        if raster_grid.is_mirrored:
            cols = raster_grid.width - 1 - cols
        return cut_windows(self.raster, rows, cols, size=1, search=None).ravel()


@dataclass(frozen=True, eq=False)
class PolygonZones:
    """Polygons, of which those with one name are one zone. Zones may overlap."""

    polygons: np.ndarray
    names: list[Hashable]
    crs: str | None
    """Their CRS as WKT. Without one they are taken to be in the grid's."""

    def covers(self, grid: Grid) -> np.ndarray:
        """Tell, as (row, col), which cells lie in any polygon."""
        is_covered = np.zeros(grid.height * grid.width, bool)
        for _, flat_cells in self._cells_by_polygon(grid):
            is_covered[flat_cells] = True
        return is_covered.reshape(grid.height, grid.width)

    def cells_by_zone(self, grid: Grid) -> Iterator[ZoneCells]:
        """Yield the cells of each zone that has any on the grid."""
        pieces_by_name: dict[Hashable, list[np.ndarray]] = {}
        for name, flat_cells in self._cells_by_polygon(grid):
            pieces_by_name.setdefault(name, []).append(flat_cells)
        for name, pieces in pieces_by_name.items():
            flat_cells = pieces[0] if len(pieces) == 1 else np.unique(np.concatenate(pieces))
            yield ZoneCells(name, flat_cells)

    def in_order(self, names_met: set[Hashable]) -> list[Hashable]:
        """List the zones that have cells in the order of their polygons, for a table."""
        return [name for name in dict.fromkeys(self.names) if name in names_met]

    def _cells_by_polygon(self, grid: Grid) -> Iterator[ZoneCells]:
        """Yield each polygon's name, and the flat positions of the cells whose centres it holds."""
        import shapely

        x, y = _centres(grid, self.crs)
        bounds = shapely.bounds(self.polygons)  # (polygon, 4): west, south, east, north
        crs = self.crs or grid.crs
        if crs is not None and in_degrees(crs):
            middle_longitude = (bounds[:, 0].min() + bounds[:, 2].max()) / 2
            with np.errstate(invalid="ignore"):
                x = x + 360 * np.round((middle_longitude - x) / 360)
        extent_of_grid = _Extents.of(x, y, axis=None)
        extent_of_rows, extent_of_cols = _Extents.of(x, y, axis=1), _Extents.of(x, y, axis=0)
        for polygon_number in np.flatnonzero(extent_of_grid.meet(*bounds.T)):
            rows = np.flatnonzero(extent_of_rows.meet(*bounds[polygon_number]))
            cols = np.flatnonzero(extent_of_cols.meet(*bounds[polygon_number]))
            flat_candidates = (rows[:, None] * grid.width + cols).ravel()
            # GEOS indexes a polygon as it is asked, so threads must not share one.
            polygon = shapely.from_wkb(shapely.to_wkb(self.polygons[polygon_number]))
            shapely.prepare(polygon)
            is_inside = shapely.contains_xy(
                polygon, x.flat[flat_candidates], y.flat[flat_candidates]
            )
            flat_cells = flat_candidates[is_inside]
            if flat_cells.size:
                yield ZoneCells(self.names[polygon_number], flat_cells)


Zones: TypeAlias = RasterZones | PolygonZones


class _Extents(NamedTuple):
    """The rectangles about the centres of each row of a grid, of each column, or of all."""

    west: np.ndarray
    south: np.ndarray
    east: np.ndarray
    north: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, axis: int | None) -> "_Extents":
        """Return the rectangles about (row, col) coordinates, reduced along ``axis`` or in all."""
        least, most = np.fmin.reduce, np.fmax.reduce
        return cls(least(x, axis), least(y, axis), most(x, axis), most(y, axis))

    def meet(
        self, west: np.ndarray, south: np.ndarray, east: np.ndarray, north: np.ndarray
    ) -> np.ndarray:
        """Tell which of these rectangles overlap the one, or those, with the given edges."""
        meet_in_x = (self.west <= east) & (self.east >= west)
        return meet_in_x & (self.south <= north) & (self.north >= south)


def open_mask(source: ZoneSource) -> Zones:
    """Open the raster or the polygons of a ``mask`` argument, to ask what it `covers`."""
    frame = _polygon_frame(source, argument="mask")
    if frame is None:
        return _raster_zones(source, argument="mask")
    return _polygon_zones(frame, names=list(range(len(frame))), argument="mask")


def open_zones(source: ZoneSource) -> Zones:
    """Open the raster of classes or the named polygons of a ``by`` argument."""
    frame = _polygon_frame(source, argument="by")
    if frame is None:
        return _raster_zones(source, argument="by")
    return _polygon_zones(frame, _polygon_names(frame), argument="by")


def _centres(grid: Grid, crs: str | None) -> Pair:
    """Return x and y of a grid's cell centres in a CRS, each shaped (row, col)."""
    # The nudge gives a centre on the border of two zones to exactly one of them.
    rows = np.arange(grid.height)[:, None] + 0.5 + EDGE_TOLERANCE
    cols = np.arange(grid.width) + 0.5 + 2 * EDGE_TOLERANCE
    return reproject(*grid.to_world(rows, cols), grid.crs, crs)


def _raster_zones(source: ZoneSource, argument: str) -> RasterZones:
    """Open a raster of one layer as zones. ``argument`` names the user's argument in messages."""
    if isinstance(source, np.ndarray):
        raise PatchimpError(
            f"`{argument}` is a plain array, which does not say where its cells lie. Give a raster "
            "file, a DataArray with coordinates, or polygons."
        )
    rasters = open_rasters(source)
    layers = [layer for raster in rasters for layer in raster.layers]
    if len(layers) > 1:
        raise PatchimpError(
            f"`{argument}` must be a raster of one layer, but it has {listing(layers)}. Give one."
        )
    return RasterZones(rasters[0])


def _polygon_frame(source: ZoneSource, argument: str) -> GeoFrame | None:
    """Return the source as a GeoDataFrame, or None if it is not made of shapes."""
    if isinstance(source, str | os.PathLike):
        return _read_vector_file(os.fspath(source), argument)
    if hasattr(source, "set_crs") and isinstance(source, pd.DataFrame | pd.Series):
        return source.to_frame("geometry") if isinstance(source, pd.Series) else source
    if isinstance(source, list | tuple):
        source = dict(enumerate(source))
    shapes = source if isinstance(source, Mapping) else {0: source}
    if not shapes or not all(hasattr(type(shape), "geom_type") for shape in shapes.values()):
        return None
    geopandas = require("geopandas", "vector", f"Polygons in `{argument}`")
    names = pd.Index(list(shapes), name="zone", tupleize_cols=False)
    return geopandas.GeoDataFrame(geometry=list(shapes.values()), index=names)


def _read_vector_file(path: str, argument: str) -> GeoFrame | None:
    """Read the one layer of polygons in a file, or return None if its name is a raster's."""
    suffix = file_name(path).suffix.lower()
    if suffix not in _POLYGON_SUFFIXES and not path.lower().endswith(".shp.zip"):
        return None
    geopandas = require("geopandas", "vector", f"Reading {path}")
    try:
        if suffix.endswith("parquet"):
            return geopandas.read_parquet(path)
        layers = geopandas.list_layers(path).dropna()
        has_polygons = layers["geometry_type"].str.contains("Polygon")
        likely_names = list(layers["name"][has_polygons]) or list(layers["name"])
        if len(likely_names) == 1:
            return geopandas.read_file(path, layer=likely_names[0])
    except Exception as error:  # Each format's library has errors of its own.
        raise PatchimpError(
            f"{path} could not be read as polygons ({error}). Check that it is there and whole."
        ) from error
    raise PatchimpError(
        f"{path} must have one layer of polygons for `{argument}`, but it has "
        f"{listing(likely_names) or 'none'}. To choose, pass geopandas.read_file(path, layer=...)."
    )


def _polygon_names(frame: GeoFrame) -> list[Hashable]:
    """Name each polygon by the index if that was chosen, or else by the column of names."""
    index_is_chosen = frame.index.name is not None or frame.index.dtype.kind not in "iu"
    columns = [name for name in frame if frame[name].dtype.name != "geometry"]
    if index_is_chosen or not columns:
        return list(frame.index)
    columns_called_name = [name for name in columns if str(name).casefold() == "name"]
    text_columns = [name for name in columns if not pd.api.types.is_numeric_dtype(frame[name])]
    likely_columns = columns_called_name or text_columns or columns
    if len(likely_columns) > 1:
        raise PatchimpError(
            f"Any of {listing(likely_columns)} could name the zones. Choose one, as in "
            f"by=geopandas.read_file(path).set_index({likely_columns[0]!r})."
        )
    return list(frame[likely_columns[0]])


def _polygon_zones(frame: GeoFrame, names: list[Hashable], argument: str) -> PolygonZones:
    """Make zones of a GeoDataFrame's polygons, given each row's name. Drop the empty ones.

    ``argument`` names the user's argument in messages.
    """
    import shapely

    shapes = np.asarray(frame.geometry.array)
    kept_rows = np.flatnonzero(shapely.get_num_coordinates(shapes) > 0)
    if not kept_rows.size:
        raise PatchimpError(f"`{argument}` holds no polygon.")
    arealess_rows = kept_rows[shapely.get_dimensions(shapes[kept_rows]) < 2]
    if arealess_rows.size:
        raise PatchimpError(
            f"`{argument}` must hold polygons, but row {arealess_rows[0]} (from 0) is a "
            f"{shapes[arealess_rows[0]].geom_type}. Give points and lines an area with .buffer()."
        )
    kept_names = ["(no name)" if pd.isna([names[row]]).all() else names[row] for row in kept_rows]
    crs = None if frame.crs is None else pyproj.CRS(frame.crs).to_wkt()
    return PolygonZones(shapes[kept_rows], kept_names, crs)
