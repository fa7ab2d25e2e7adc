"""Where the cells of an xarray raster lie: its axes, its CRS and its transform."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyproj
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._rasters.grid import GRID_TOLERANCE, Grid, Transform, in_degrees

# An axis is known by its name, its standard name or its units.
_LATITUDE_WORDS = {"lat", "latitude", "degrees_north", "degree_north"}
_LONGITUDE_WORDS = {"lon", "long", "longitude", "degrees_east", "degree_east"}
_AXIS_WORDS = {
    "Y": _LATITUDE_WORDS | {"y", "northing", "projection_y_coordinate", "grid_latitude", "rlat"},
    "X": _LONGITUDE_WORDS | {"x", "easting", "projection_x_coordinate", "grid_longitude", "rlon"},
}
_METRES_PER_UNIT = {
    **dict.fromkeys(["m", "metre", "meter"], 1.0),
    **dict.fromkeys(["km", "kilometre", "kilometer"], 1000.0),
}
# The attributes of a grid mapping that may hold its CRS.
_CRS_TEXTS = ("crs_wkt", "spatial_ref", "esri_pe_string")
_EPSG_OR_PROJ_ATTRIBUTES = ("epsg_code", "proj4", "proj4_params", "proj4text", "proj4_string")
_HALF_THE_EQUATOR = 20_000  # km


class SpatialDims(NamedTuple):
    y: Hashable
    x: Hashable


def spatial_dims(array: xr.DataArray) -> SpatialDims | None:
    """Return the y and x dimensions, known by their coordinates' names or CF attributes."""
    y_dim, x_dim = _dim_along(array, "Y"), _dim_along(array, "X")
    if y_dim is None or x_dim is None or y_dim == x_dim:
        return None
    return SpatialDims(y_dim, x_dim)


def with_grid(array: xr.DataArray, label: str) -> tuple[xr.DataArray, Grid]:
    """Return the array with y and x last and its columns in order, and the grid of its cells."""
    dims = spatial_dims(array)
    if dims is None or _is_curved(array, dims):
        raise PatchimpError(why_no_grid(array, label))
    y_axis, x_axis = _coordinate(array, dims.y), _coordinate(array, dims.x)
    crs = _crs(array, x_axis)
    recorded_transform = _recorded_transform(array)
    array = array.transpose(..., *dims)
    if y_axis.name not in array.coords or x_axis.name not in array.coords:
        if recorded_transform is None:
            raise PatchimpError(
                f"{label} has no coordinates along {dims.x!r} and {dims.y!r}. Assign them."
            )
        return array, Grid(tuple(recorded_transform), y_axis.size, x_axis.size, crs)

    # The coordinates are the truth: a recorded transform goes stale on slicing or flipping.
    eastings, northings = _in_crs_units(array, x_axis, crs), _in_crs_units(array, y_axis, crs)
    if crs is not None and in_degrees(crs):
        eastings, column_order = _without_seam(eastings)
        if column_order is not None:
            array = array.isel({dims.x: column_order})
    recorded_x_step = None if recorded_transform is None else recorded_transform.x_per_col
    recorded_y_step = None if recorded_transform is None else recorded_transform.y_per_row
    first_x_edge, x_step = _edge_and_step(eastings, x_axis, recorded_x_step, label)
    first_y_edge, y_step = _edge_and_step(northings, y_axis, recorded_y_step, label)
    x_shift, y_shift = _corner_shift(
        array, np.array([first_x_edge, first_y_edge]), np.array([x_step, y_step])
    )
    affine = x_step, 0.0, first_x_edge + float(x_shift), 0.0, y_step, first_y_edge + float(y_shift)
    return array, Grid(affine, y_axis.size, x_axis.size, crs)


def why_no_grid(array: xr.DataArray | xr.Dataset, label: str) -> str:
    """Return the message that says why an array has no grid."""
    if _has_2d_longitudes(array):
        return (
            f"{label} gives each cell a longitude and latitude of its own, as a swath or a curved "
            "grid does. Resample it to a regular grid first."
        )
    return (
        f"{label} has the dimensions {listing(array.dims)}, and no two are known as x and y. "
        "Rename them to 'x' and 'y'."
    )


def is_axis_name(name: Hashable) -> bool:
    return any(str(name).lower() in words for words in _AXIS_WORDS.values())


def _dim_along(array: xr.DataArray, cf_axis: str) -> Hashable | None:
    """Return the first dimension that runs along "X" or "Y"."""
    for dim in array.dims:
        coordinate = _coordinate(array, dim)
        if _words(coordinate) & _AXIS_WORDS[cf_axis] or coordinate.attrs.get("axis") == cf_axis:
            return dim
    return None


def _words(coordinate: xr.DataArray) -> set[str]:
    """Return the words by which a coordinate may say what it measures."""
    attrs = coordinate.attrs
    return {str(coordinate.name).lower(), str(attrs.get("standard_name")), str(attrs.get("units"))}


def _is_longitude(coordinate: xr.DataArray) -> bool:
    return bool(_words(coordinate) & _LONGITUDE_WORDS)


def _coordinate(array: xr.DataArray, dim: Hashable) -> xr.DataArray:
    """Return a dimension's coordinate, which may go by another name, as in ``lat(row)``."""
    if dim not in array.coords:
        for name, coordinate in array.coords.items():
            if coordinate.dims == (dim,) and is_axis_name(name):
                return coordinate
    return array[dim]


def _has_2d_longitudes(array: xr.DataArray | xr.Dataset) -> bool:
    variables = {**array.coords, **getattr(array, "data_vars", {})}
    return any(variable.ndim > 1 and _is_longitude(variable) for variable in variables.values())


def _is_curved(array: xr.DataArray, dims: SpatialDims) -> bool:
    """Tell whether x merely counts the columns, while each cell has its own longitude."""
    rises_by_one = bool((np.diff(_coordinate(array, dims.x)) == 1).all())
    return rises_by_one and _recorded_transform(array) is None and _has_2d_longitudes(array)


def _grid_mapping(array: xr.DataArray) -> dict[str, Any]:
    """Return the attributes of the variable that gives the CRS: the one named, or the only one."""
    name = str(array.encoding.get("grid_mapping", array.attrs.get("grid_mapping", "spatial_ref")))
    if name in array.coords:
        return dict(array[name].attrs)
    crs_attributes = {"grid_mapping_name", *_CRS_TEXTS, *_EPSG_OR_PROJ_ATTRIBUTES}
    scalars = [coordinate for coordinate in array.coords.values() if coordinate.ndim == 0]
    mappings = [scalar.attrs for scalar in scalars if crs_attributes & scalar.attrs.keys()]
    return dict(mappings[0]) if len(mappings) == 1 else {}


def _is_from_stackstac(array: xr.DataArray) -> bool:
    """Tell whether the array has the scalar ``epsg`` that the library stackstac adds."""
    return "epsg" in array.coords and array["epsg"].ndim == 0


def _stated_crss(array: xr.DataArray, x_axis: xr.DataArray) -> Iterator[pyproj.CRS]:
    """Yield each CRS that the array states in a readable way, the most trustworthy first."""
    grid_mapping = _grid_mapping(array)
    if _metres_per_unit(x_axis) == 1000:
        # CF has these in the axes' unit, yet many files give metres. Their size tells which.
        for key in ("false_easting", "false_northing"):
            if 0 < abs(grid_mapping.get(key, 0)) < _HALF_THE_EQUATOR:
                grid_mapping[key] = 1000 * grid_mapping[key]
    statements = [
        *(grid_mapping.get(key) for key in _CRS_TEXTS),
        grid_mapping if "grid_mapping_name" in grid_mapping else None,
        *(grid_mapping.get(key) for key in _EPSG_OR_PROJ_ATTRIBUTES),
        x_axis.attrs.get("crs"),
        array.attrs.get("crs"),
        array["epsg"].item() if _is_from_stackstac(array) else None,
    ]
    for statement in statements:
        with suppress(pyproj.exceptions.CRSError, KeyError):
            if statement is grid_mapping:
                yield pyproj.CRS.from_cf(grid_mapping)
            elif statement is not None:
                yield pyproj.CRS(statement)


def _crs(array: xr.DataArray, x_axis: xr.DataArray) -> str | None:
    """Return the array's CRS as WKT. Longitudes and latitudes without one are WGS 84."""
    is_in_degrees = _is_longitude(x_axis) and bool(abs(x_axis).max() <= 720)
    for crs in _stated_crss(array, x_axis):
        # Beside axes in degrees, a projected CRS is that of the product before it was resampled.
        if crs.is_geographic or not is_in_degrees:
            return crs.to_wkt()
    return pyproj.CRS(4326).to_wkt() if is_in_degrees else None


def _metres_per_unit(axis: xr.DataArray) -> float | None:
    """Return the metres in the unit that an axis states, or None unless that is m or km."""
    return _METRES_PER_UNIT.get(str(axis.attrs.get("units")).strip().lower().removesuffix("s"))


def _in_crs_units(array: xr.DataArray, axis: xr.DataArray, crs: str | None) -> np.ndarray:
    """Return an axis's coordinates in the unit of the CRS, where it states another."""
    centres = axis.values.astype(float)
    metres_per_unit = _metres_per_unit(axis)
    if str(axis.attrs.get("units")).startswith("rad"):  # a geostationary satellite's scan angle
        metres_per_unit = _grid_mapping(array).get("perspective_point_height")
    if metres_per_unit is None or crs is None or not pyproj.CRS(crs).is_projected:
        return centres
    return centres * metres_per_unit / pyproj.CRS(crs).axis_info[0].unit_conversion_factor


def _without_seam(longitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return longitudes that do not jump, and the new order of the columns if they had to move."""
    spacings = abs(np.diff(longitudes))
    if len(spacings) < 2:
        return longitudes, None
    smallest_jump = 1.5 * np.median(spacings)
    if spacings.max() < smallest_jump:
        return longitudes, None
    unwrapped = np.unwrap(longitudes, period=360)
    if abs(np.diff(unwrapped)).max() < smallest_jump:
        return unwrapped, None
    # They were sorted, which left a gap within. The columns after the gap go first.
    first_after_gap = spacings.argmax() + 1
    column_order = np.roll(np.arange(len(longitudes)), -first_after_gap)
    return np.unwrap(longitudes[column_order], period=360), column_order


def _edge_and_step(
    centres: np.ndarray, axis: xr.DataArray, recorded_step: float | None, label: str
) -> tuple[float, float]:
    """Return the outer edge of an axis's first cell, and the step from one cell to the next.

    ``centres`` are the coordinates of ``axis`` in the CRS's unit. ``recorded_step`` is the cell
    size in the array's transform, which serves if there is one cell only.
    """
    step = (centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else recorded_step
    if step is None:
        raise PatchimpError(
            f"{label} has one cell along {axis.name!r}, so its size is unknown. Pass a larger part."
        )
    rounding = np.finfo(np.float32).eps * abs(centres).max() if axis.dtype == "f4" else 0
    error = abs(centres - np.linspace(centres[0], centres[-1], len(centres))).max()
    is_even = error <= GRID_TOLERANCE * abs(step) + rounding
    if step == 0 or not is_even:
        raise PatchimpError(
            f"The {axis.name!r} coordinates of {label} are not evenly spaced, so its cells "
            "have no one size. Sort them, or interpolate it to a regular grid."
        )
    return float(centres[0] - step / 2), float(step)


def _transform_attribute(array: xr.DataArray) -> Transform | None:
    """Return the array's ``transform``, which may be an Affine or its first six numbers."""
    stated: Any = array.attrs.get("transform")
    if np.ndim(stated) != 1 and not hasattr(stated, "to_gdal"):
        return None
    numbers = tuple(stated)[:6]
    return Transform(*map(float, numbers)) if len(numbers) == 6 else None


def _recorded_transform(array: xr.DataArray) -> Transform | None:
    """Return the transform in the array's grid mapping, or else in its attributes."""
    number_texts = str(_grid_mapping(array).get("GeoTransform", "")).split()
    if not number_texts:
        return _transform_attribute(array)
    x_origin, x_per_col, x_per_row, y_origin, y_per_col, y_per_row = map(float, number_texts[:6])
    return Transform(x_per_col, x_per_row, x_origin, y_per_col, y_per_row, y_origin)


def _corner_shift(array: xr.DataArray, edges: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return half a cell if the coordinates are those of corners, as stackstac's are; else 0.

    Taken for centres, they put the cells' edges halfway between those of the array's transform.
    ``edges``, ``steps`` and the shift are each (x, y).
    """
    transform = _transform_attribute(array)
    if transform is not None:
        transform_cell_sizes = np.array([transform.x_per_col, transform.y_per_row])
        origin = np.array([transform.x_origin, transform.y_origin])
    elif _is_from_stackstac(array):  # Its edges are multiples of the cell size by default.
        transform_cell_sizes, origin = abs(steps) * [1, -1], np.zeros(2)
    else:
        return np.zeros(2)
    if not transform_cell_sizes.all():
        return np.zeros(2)

    cells_per_step = abs(steps / transform_cell_sizes)  # above 1 after `coarsen`
    expected_cells = np.round(cells_per_step) if _is_from_stackstac(array) else 1
    is_same_lattice = np.allclose(cells_per_step, expected_cells, rtol=1e-6)
    is_halfway = np.allclose((edges - origin) / transform_cell_sizes % 1, 0.5, atol=GRID_TOLERANCE)
    return transform_cell_sizes / 2 if is_same_lattice and is_halfway else np.zeros(2)
