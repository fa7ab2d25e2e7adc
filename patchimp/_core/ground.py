"""Distances on the ground, whatever the CRS of the points."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchimp._core.columns import coordinates, crs_wkt

if TYPE_CHECKING:
    import pyproj

_EARTH_RADIUS = 6_371_008.8  # the mean, in metres
_POLE = np.pi / 2  # its latitude, in radians
_METRES_IN = {"m": 1.0, "km": 1000.0, "ft": 0.3048, "mi": 1609.344}
_DISTANCE = re.compile(
    r"\s*(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(?P<unit>m|km|ft|mi)\s*", re.I
)
# Projections made for one region, where their unit is true to a few percent. Those made for the
# world, such as Web Mercator, stretch or shear it many times over.
_REGIONAL_PROJECTION = re.compile(
    "transverse|oblique|conic|albers|azimuthal|stereographic|krovak|cassini|new.zealand", re.I
)


def metres(distance: str) -> float | None:
    """Return a distance that is written with its unit in metres, or None for any other text.

    >>> metres("2.5 km"), metres("region")
    (2500.0, None)
    """
    match = _DISTANCE.fullmatch(distance)
    if match is None:
        return None
    return float(match["number"]) * _METRES_IN[match["unit"].lower()]


def crs_of(dataset: xr.Dataset) -> "pyproj.CRS | None":
    """Return the horizontal CRS of a store or a result, or None if it has none."""
    wkt = crs_wkt(dataset)
    return _horizontal_crs(wkt) if wkt else None


def unit_name(dataset: xr.Dataset) -> str | None:
    """Return what ``x`` and ``y`` are measured in, such as "degree", or None without a CRS."""
    crs = crs_of(dataset)
    return None if crs is None else crs.axis_info[0].unit_name


def ground_xy(dataset: xr.Dataset) -> np.ndarray | None:
    """Return the points in metres, shaped (point, 2), or as they are where there is no CRS.

    Points in degrees or in a projection of the world are laid on a plane about their centre,
    so only the distances between them have meaning. Data with no locations give None.
    """
    xy, crs = coordinates(dataset), crs_of(dataset)
    if xy is None or crs is None:
        return xy
    if _is_true_to_scale(crs):
        return _in_base_units(xy, crs)
    longitude, latitude = _on_globe(xy, crs)
    is_on_globe = np.isfinite(longitude + latitude)
    if not is_on_globe.any():
        return np.full_like(xy, np.nan)
    centre_longitude, centre_latitude = _centre(longitude[is_on_globe], latitude[is_on_globe])

    import pyproj

    to_plane = pyproj.Proj(
        proj="aeqd", lon_0=centre_longitude, lat_0=centre_latitude, R=_EARTH_RADIUS
    )
    plane_xy = np.column_stack(to_plane(longitude, latitude, radians=True))
    return np.where(is_on_globe[:, None], plane_xy, np.nan)


def ground_squares(
    xy: np.ndarray, crs: "pyproj.CRS", side: float, origin: np.ndarray
) -> np.ndarray:
    """Return the (column, row) of each point's square, on a grid that the CRS alone fixes.

    ``xy`` and the result are shaped (point, 2). ``side`` and the (east, north) of ``origin`` are in
    metres. No one square grid fits a globe, so there each band of latitude is cut into squares
    separately, like a course of bricks.
    """
    if _is_true_to_scale(crs):
        return np.floor((_in_base_units(xy, crs) - origin) / side)
    longitude, latitude = _on_globe(xy, crs)
    origin_east, origin_north = origin
    latitude_band = np.floor((latitude * _EARTH_RADIUS - origin_north) / side)
    band_latitude = np.clip(
        ((latitude_band + 0.5) * side + origin_north) / _EARTH_RADIUS, -_POLE, _POLE
    )
    band_length = 2 * np.pi * _EARTH_RADIUS * np.cos(band_latitude)
    squares_in_band = np.maximum(1, np.rint(band_length / side))
    squares_eastwards = longitude / (2 * np.pi) * squares_in_band - origin_east / side
    column_in_band = np.floor(squares_eastwards) % squares_in_band
    return np.column_stack([column_in_band, latitude_band])


def _centre(longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Return the centre's longitude and latitude in degrees, for points given in radians.

    It is their mean in space, which the date line does not upset as it would a mean of longitudes.

    Both arguments are shaped (point,).
    """
    mean_in_equator_plane = (np.cos(latitude) * np.exp(1j * longitude)).mean()
    mean_above_equator = np.sin(latitude).mean()
    centre_longitude = np.angle(mean_in_equator_plane)
    centre_latitude = np.arctan2(mean_above_equator, abs(mean_in_equator_plane))
    return np.degrees([centre_longitude, centre_latitude])


@lru_cache(maxsize=16)
def _horizontal_crs(wkt: str) -> "pyproj.CRS":
    """Parse a CRS, and leave out its heights and any shift of datum that is bound to it."""
    import pyproj

    crs = pyproj.CRS(wkt)
    if crs.is_compound:
        crs = crs.sub_crs_list[0]
    if crs.is_bound and crs.source_crs is not None:
        return crs.source_crs
    return crs


def _is_true_to_scale(crs: "pyproj.CRS") -> bool:
    """Tell whether a step in x or y is the same distance on the ground wherever it is taken."""
    if crs.is_projected:
        projection = crs.coordinate_operation
        return projection is not None and bool(_REGIONAL_PROJECTION.search(projection.method_name))
    return not crs.is_geographic  # a local grid


def _in_base_units(xy: np.ndarray, crs: "pyproj.CRS") -> np.ndarray:
    """Convert coordinates to metres if the CRS is projected, and to radians if it is geographic."""
    return xy * crs.axis_info[0].unit_conversion_factor


def _on_globe(xy: np.ndarray, crs: "pyproj.CRS") -> np.ndarray:
    """Return longitudes and latitudes in radians, shaped (2, point), with NaN off the globe."""
    if crs.is_projected and crs.geodetic_crs is not None:
        import pyproj

        to_geographic = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
        geographic_xy = np.column_stack(to_geographic.transform(*xy.T))
        angles = _in_base_units(geographic_xy.T, crs.geodetic_crs)
    else:
        angles = _in_base_units(xy.T, crs)
    longitude, latitude = angles
    rounding = 1e-9  # which may carry a point at a pole just past it
    is_on_globe = np.isfinite(longitude) & (np.abs(latitude) <= _POLE + rounding)
    return np.where(is_on_globe, angles, np.nan)
