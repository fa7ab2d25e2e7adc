"""Distances on the ground, whatever the CRS of the points."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.columns import coordinates, crs_wkt

_EARTH_RADIUS = 6_371_008.8
_METRES_IN = {"m": 1.0, "km": 1000.0, "ft": 0.3048, "mi": 1609.344}
_DISTANCE = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(m|km|ft|mi)\s*", re.I)
# Projections made for one region, where their unit is true to a few percent. Those made for the
# world, such as Web Mercator, stretch or shear it many times over.
_REGIONAL = re.compile(
    "transverse|oblique|conic|albers|azimuthal|stereographic|krovak|cassini|new.zealand", re.I
)


def metres(distance: str) -> float | None:
    """A distance written with its unit, or None for any other text.

    >>> metres("2.5 km"), metres("region")
    (2500.0, None)
    """
    found = _DISTANCE.fullmatch(distance)
    return None if found is None else float(found[1]) * _METRES_IN[found[2].lower()]


def crs_of(dataset: xr.Dataset) -> Any:
    """The ``pyproj.CRS`` of a store or a result, or None."""
    wkt = crs_wkt(dataset)
    return _parsed(wkt) if wkt else None


def unit_name(dataset: xr.Dataset) -> str | None:
    """What ``x`` and ``y`` are measured in, such as "degree", or None without a CRS."""
    crs = crs_of(dataset)
    return None if crs is None else crs.axis_info[0].unit_name


def ground_xy(dataset: xr.Dataset) -> np.ndarray | None:
    """The points in metres, shaped (point, 2); in their own units where there is no CRS.

    Points in degrees or in a projection of the world are laid on a plane about their own centre,
    so only the distances between them have meaning. Data with no locations give None.
    """
    xy, crs = coordinates(dataset), crs_of(dataset)
    if xy is None or crs is None:
        return xy
    if _is_true_to_scale(crs):
        return xy * crs.axis_info[0].unit_conversion_factor
    longitude, latitude = _radians(xy, crs)
    known = np.isfinite(longitude + latitude)
    if not known.any():
        return np.full_like(xy, np.nan)
    # The mean of the points in space, unlike that of their longitudes, ignores the date line.
    around = (np.cos(latitude) * np.exp(1j * longitude))[known].mean()
    centre = np.degrees([np.angle(around), np.arctan2(np.sin(latitude[known]).mean(), abs(around))])

    import pyproj

    plane = pyproj.Proj(proj="aeqd", lon_0=centre[0], lat_0=centre[1], R=_EARTH_RADIUS)
    flat = np.column_stack(plane(longitude, latitude, radians=True))
    return np.where(known[:, None], flat, np.nan)


def ground_squares(xy: np.ndarray, crs: Any, side: float, origin: np.ndarray) -> np.ndarray:
    """The (column, row) of the square that each point is in, on a grid fixed by the CRS alone.

    ``side`` and ``origin`` are in metres. No one square grid fits a globe, so there each band of
    latitude is cut into squares of its own, like a course of bricks.
    """
    if _is_true_to_scale(crs):
        return np.floor((xy * crs.axis_info[0].unit_conversion_factor - origin) / side)
    longitude, latitude = _radians(xy, crs)
    row = np.floor((latitude * _EARTH_RADIUS - origin[1]) / side)
    middle = np.clip(((row + 0.5) * side + origin[1]) / _EARTH_RADIUS, -np.pi / 2, np.pi / 2)
    in_band = np.maximum(1, np.rint(2 * np.pi * _EARTH_RADIUS * np.cos(middle) / side))
    column = np.floor(longitude / (2 * np.pi) * in_band - origin[0] / side) % in_band
    return np.column_stack([column, row])


@lru_cache(maxsize=16)
def _parsed(wkt: str) -> Any:
    import pyproj

    crs = pyproj.CRS(wkt)
    crs = crs.sub_crs_list[0] if crs.is_compound else crs
    return crs.source_crs if crs.is_bound else crs


def _is_true_to_scale(crs: Any) -> bool:
    if crs.is_projected:
        return bool(_REGIONAL.search(crs.coordinate_operation.method_name))
    return not crs.is_geographic  # a local grid


def _radians(xy: np.ndarray, crs: Any) -> np.ndarray:
    """Longitudes and latitudes, shaped (2, point); NaN for a point that is not on the globe."""
    if crs.is_projected:
        import pyproj

        to_globe = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
        xy, crs = np.column_stack(to_globe.transform(*xy.T)), crs.geodetic_crs
    angles = xy.T * crs.axis_info[0].unit_conversion_factor
    return np.where(
        np.isfinite(angles[0]) & (np.abs(angles[1]) <= np.pi / 2 + 1e-9), angles, np.nan
    )
