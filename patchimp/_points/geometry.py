"""Take the points' locations from a geometry, or from text that describes one."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing, require
from patchimp._points.targets import Columns, row_name

# These match the beginning of a geometry that is written as text.
_WKT = r"(?i)\s*(SRID=\d+;)?\s*(MULTI)?(POINT|LINESTRING|POLYGON)\s*[ZM]*\s*(\(|EMPTY)"
_GEOJSON = r'(?s)\s*\{.*"coordinates"'
_NAMED_CRS = r'SRID=([1-9]\d*);|"crs".*?"name"\s*:\s*"([^"]+)"'
_GEOJSON_CRS = "EPSG:4326"  # as its standard has it

# An array of geopandas, which is optional: one shape for each row, and their CRS.
GeometryArray: TypeAlias = Any


def pop_geometry(table: pd.DataFrame, columns: Columns) -> GeometryArray | None:
    """Remove every geometry from the table's ``columns``, and return the active one, if any.

    A store holds only plain values, so no geometry can stay a column.
    """
    names = [name for name, column in columns.items() if _holds_geometry(column)]
    if not names:
        return None
    geometry_by_column = {name: columns.pop(name).array for name in names}
    active_name = str(getattr(table, "active_geometry_name", ""))
    return geometry_by_column[active_name if active_name in geometry_by_column else names[0]]


def written_geometry(columns: Columns) -> GeometryArray | None:
    """Parse the geometry that one of the columns holds as WKT or GeoJSON, if one does."""
    pattern_by_column = {}
    for name, column in columns.items():
        first_entry = column.dropna()[:1].astype(str)
        for pattern in (_WKT, _GEOJSON):
            if first_entry.str.match(pattern).any():
                pattern_by_column[name] = pattern
    if not pattern_by_column:
        return None
    if len(pattern_by_column) > 1:
        raise PatchimpError(
            f"{listing(pattern_by_column)} each hold geometries. Keep only one of them."
        )
    [(name, pattern)] = pattern_by_column.items()
    return _parse_geometry(name, columns[name], is_wkt=pattern == _WKT)


def rows_of_other_shapes(geometry: GeometryArray) -> np.ndarray:
    """Return the rows whose shape is neither a single point nor empty."""
    import shapely

    shapes = np.asarray(geometry)
    vertex_counts = shapely.get_num_coordinates(shapes)
    is_point = (shapely.get_dimensions(shapes) == 0) & (vertex_counts == 1)
    return np.flatnonzero(~is_point & (vertex_counts > 0))


def geometry_coordinates(geometry: GeometryArray) -> np.ndarray:
    """Return the points' (x, y), shaped (point, 2) with NaN where empty. Refuse other shapes."""
    import shapely

    non_point_rows = rows_of_other_shapes(geometry)
    if non_point_rows.size:
        row = non_point_rows[0]
        raise PatchimpError(
            f"Row {row} (from 0) is a {geometry[row].geom_type}, not one "
            "point. Convert the geometries first, for instance to their centroids."
        )
    located_xy, located_rows = shapely.get_coordinates(np.asarray(geometry), return_index=True)
    xy = np.full((len(geometry), 2), np.nan)
    xy[located_rows] = located_xy
    return xy


def _holds_geometry(column: pd.Series) -> bool:
    """Tell whether a column is one of geopandas' geometries, without importing geopandas."""
    return type(column.dtype).__name__ == "GeometryDtype"


def _parse_geometry(name: str, column: pd.Series, *, is_wkt: bool) -> GeometryArray:
    """Parse a column of WKT or else GeoJSON, in the one CRS that its text names, if any."""
    geopandas = require("geopandas", "vector", f"Reading the geometries in {name!r}")
    import shapely

    texts: Any = column.astype("string").replace("", None)
    without_srid = texts.str.replace(r"SRID=\d+;", "", regex=True)
    parse = shapely.from_wkt if is_wkt else shapely.from_geojson
    shapes = parse(without_srid.to_numpy(object, na_value=None), on_invalid="ignore")
    unread_rows = np.flatnonzero(pd.isna(shapes) & texts.notna())
    if unread_rows.size:
        row = unread_rows[0]
        raise PatchimpError(
            f"Column {name!r} holds {texts.iloc[row]!r:.80} in {row_name(texts, row)}, "
            "which is not a geometry. Correct it or leave it empty."
        )
    crs_names = texts.str.extract(_NAMED_CRS).stack().dropna().unique().tolist()
    if len(crs_names) > 1:
        raise PatchimpError(
            f"Column {name!r} mixes the CRSs {listing(crs_names)}. Convert it to one."
        )
    default_crs = None if is_wkt else _GEOJSON_CRS
    return geopandas.GeoSeries(shapes, crs=crs_names[0] if crs_names else default_crs).array
