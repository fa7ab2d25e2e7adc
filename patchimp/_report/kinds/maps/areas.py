"""The area on the ground of a grid's cells, which differs from cell to cell in most CRSs."""

import numpy as np
import pyproj
from scipy.interpolate import RegularGridInterpolator

from patchimp._rasters.grid import Grid

_SAMPLES_ALONG_A_SIDE = 17
_SMOOTH_RATIO = 1.05  # Areas that differ by less over a grid are interpolated between samples.


def cell_areas(grid: Grid, crs: pyproj.CRS | None) -> np.ndarray:
    """Return (row, col) areas in square metres on the ellipsoid, and 0 for cells off the globe.

    ``crs`` is the grid's horizontal CRS. Without one, the areas are in the units of x and y.
    """
    shape = grid.height, grid.width
    if crs is None or crs.ellipsoid is None:
        metres_per_unit = 1.0 if crs is None else crs.axis_info[0].unit_conversion_factor
        return np.full(
            shape, grid.transform.cell_width * grid.transform.cell_height * metres_per_unit**2
        )
    if crs.is_geographic and not crs.is_derived:
        return np.broadcast_to(_areas_between_parallels(grid, crs)[:, None], shape)

    rows, cols = np.arange(grid.height), np.arange(grid.width)
    if min(shape) > _SAMPLES_ALONG_A_SIDE:
        sample_rows = np.linspace(0, rows[-1], _SAMPLES_ALONG_A_SIDE)
        sample_cols = np.linspace(0, cols[-1], _SAMPLES_ALONG_A_SIDE)
        sampled_areas = _areas_from_corners(grid, crs, sample_rows, sample_cols)
        if sampled_areas.max() < _SMOOTH_RATIO * sampled_areas.min():
            of_rows = RegularGridInterpolator([sample_rows], sampled_areas)(rows)
            return RegularGridInterpolator([sample_cols], of_rows.T)(cols).T
    return _areas_from_corners(grid, crs, rows, cols)


def _areas_between_parallels(grid: Grid, crs: pyproj.CRS) -> np.ndarray:
    """Return the exact area of a cell in each row of a grid of longitudes and latitudes."""
    radians_per_unit = crs.axis_info[0].unit_conversion_factor
    _, latitudes = grid.to_world(np.arange(grid.height + 1), 0)
    sines = np.sin(np.clip(latitudes * radians_per_unit, -np.pi / 2, np.pi / 2))
    ellipsoid = crs.get_geod()
    assert ellipsoid is not None
    eccentricity = max(np.sqrt(ellipsoid.es), 1e-9)  # `es` is its square, and 0 for a sphere
    # The area between the equator and each parallel, for one radian of longitude.
    first_term = sines / (1 - (eccentricity * sines) ** 2)
    second_term = np.arctanh(eccentricity * sines) / eccentricity
    polar_radius = ellipsoid.b
    from_equator = polar_radius**2 / 2 * (first_term + second_term)
    return np.abs(np.diff(from_equator)) * grid.transform.cell_width * radians_per_unit


def _areas_from_corners(
    grid: Grid, crs: pyproj.CRS, rows: np.ndarray, cols: np.ndarray
) -> np.ndarray:
    """Return the (row, col) areas of the cells at these row numbers and column numbers.

    An area is half the cross product of the cell's diagonals.
    """
    base_crs = crs.source_crs or crs
    to_angles = pyproj.Transformer.from_crs(crs, base_crs, always_xy=True)

    def corner(down: int, right: int) -> np.ndarray:
        """Return one corner of every cell, as (row, col, 3) metres from the Earth's centre."""
        angles = to_angles.transform(*grid.to_world(rows[:, None] + down, cols + right))
        return _in_space(*angles, base_crs)

    with np.errstate(invalid="ignore"):
        normals = np.cross(corner(1, 1) - corner(0, 0), corner(1, 0) - corner(0, 1))
    return np.nan_to_num(np.linalg.norm(normals, axis=-1) / 2)


def _in_space(longitude: np.ndarray, latitude: np.ndarray, crs: pyproj.CRS) -> np.ndarray:
    """Return places on the ellipsoid in metres from its centre, with a last axis of three."""
    radians_per_unit = crs.axis_info[0].unit_conversion_factor
    longitude, latitude = longitude * radians_per_unit, latitude * radians_per_unit
    globe = crs.get_geod()
    assert globe is not None
    equatorial_radius, squared_eccentricity = globe.a, globe.es
    radius_of_curvature = equatorial_radius / np.sqrt(
        1 - squared_eccentricity * np.sin(latitude) ** 2
    )
    from_axis = radius_of_curvature * np.cos(latitude)
    above_equator = radius_of_curvature * (1 - squared_eccentricity) * np.sin(latitude)
    return np.stack(
        [from_axis * np.cos(longitude), from_axis * np.sin(longitude), above_equator], -1
    )
