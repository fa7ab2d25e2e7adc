"""Take the points' locations from a geometry, or from text that describes one."""

from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing, require
from patchimp._points.targets import Columns, row_name

_WKT = r"(?i)\s*(SRID=\d+;)?\s*(MULTI)?(POINT|LINESTRING|POLYGON)\s*[ZM]*\s*(\(|EMPTY)"
_GEOJSON = r'(?s)\s*\{.*"coordinates"'
_NAMED_CRS = r'SRID=([1-9]\d*);|"crs".*?"name"\s*:\s*"([^"]+)"'


def pop_geometry(table: pd.DataFrame, columns: Columns) -> Any:
    """The points' geometry. No geometry stays a column, as a store holds plain values."""
    names = [
        name for name, values in columns.items() if type(values.dtype).__name__ == "GeometryDtype"
    ]
    geometries = {name: columns.pop(name).array for name in names}
    if not geometries:
        return None
    return geometries.get(str(getattr(table, "active_geometry_name", "")), geometries[names[0]])


def written_geometry(columns: Columns) -> Any:
    """The geometry that one column holds as WKT or GeoJSON, or None."""
    first = {name: values.dropna()[:1].astype(str) for name, values in columns.items()}
    found = [(n, f) for n in first for f in (_WKT, _GEOJSON) if first[n].str.match(f).any()]
    if not found:
        return None
    if len(found) > 1:
        raise PatchimpError(f"{listing(dict(found))} each hold geometries. Keep only one of them.")
    [(name, form)] = found
    geopandas = require("geopandas", "vector", f"Reading the geometries in {name!r}")
    import shapely

    text: Any = columns[name].astype("string").replace("", None)
    parse = shapely.from_wkt if form == _WKT else shapely.from_geojson
    plain = text.str.replace(r"SRID=\d+;", "", regex=True).to_numpy(object, na_value=None)
    shapes = parse(plain, on_invalid="ignore")
    if (unread := np.flatnonzero(pd.isna(shapes) & text.notna())).size:
        raise PatchimpError(
            f"Column {name!r} holds {text.iloc[unread[0]]!r:.80} in {row_name(text, unread[0])}, "
            "which is not a geometry. Correct it or leave it empty."
        )
    named = text.str.extract(_NAMED_CRS).stack().dropna().unique().tolist()
    if len(named) > 1:
        raise PatchimpError(f"Column {name!r} mixes the CRSs {listing(named)}. Convert it to one.")
    usual = None if form == _WKT else "EPSG:4326"  # as GeoJSON's standard has it
    return geopandas.GeoSeries(shapes, crs=named[0] if named else usual).array


def not_points(geometry: Any) -> np.ndarray:
    import shapely

    shapes = np.asarray(geometry)
    is_point = (shapely.get_dimensions(shapes) == 0) & (shapely.get_num_coordinates(shapes) == 1)
    return np.flatnonzero(~is_point & (shapely.get_num_coordinates(shapes) > 0))


def geometry_coordinates(geometry: Any) -> np.ndarray:
    import shapely

    if (others := not_points(geometry)).size:
        raise PatchimpError(
            f"Row {others[0]} (from 0) is a {geometry[others[0]].geom_type}, not one point. "
            "Convert the geometries first, for instance to their centroids."
        )
    located, rows = shapely.get_coordinates(np.asarray(geometry), return_index=True)
    xy = np.full((len(geometry), 2), np.nan)
    xy[rows] = located
    return xy
