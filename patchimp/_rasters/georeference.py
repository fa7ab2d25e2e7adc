"""Where the cells of an xarray raster lie: its axes, its CRS and its transform."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyproj
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._rasters.grid import GRID_TOLERANCE, Grid, in_degrees

Dims = tuple[Hashable, Hashable]

_LATITUDES = {"lat", "latitude", "degrees_north", "degree_north"}
_LONGITUDES = {"lon", "long", "longitude", "degrees_east", "degree_east"}
_AXIS_NAMES = (
    _LATITUDES | {"y", "northing", "projection_y_coordinate", "grid_latitude", "rlat"},
    _LONGITUDES | {"x", "easting", "projection_x_coordinate", "grid_longitude", "rlon"},
)
_METRES = {
    **dict.fromkeys(["m", "metre", "meter"], 1.0),
    **dict.fromkeys(["km", "kilometre", "kilometer"], 1000.0),
}
_CRS_TEXTS = ("crs_wkt", "spatial_ref", "esri_pe_string")
_CRS_CODES = ("epsg_code", "proj4", "proj4_params", "proj4text", "proj4_string")


def spatial_dims(array: xr.DataArray) -> Dims | None:
    """The y and x dimensions, known by their own or their coordinates' names or CF attributes."""
    found = [
        next((dim for dim in array.dims if _is_axis(_axis(array, dim), names, axis)), None)
        for axis, names in zip("YX", _AXIS_NAMES, strict=True)
    ]
    return None if None in found or found[0] == found[1] else (found[0], found[1])


def with_grid(array: xr.DataArray, label: str) -> tuple[xr.DataArray, Grid]:
    """The array with y and x last and its columns in order, and their grid."""
    dims = spatial_dims(array)
    if dims is None or _is_curved(array, dims):
        raise PatchimpError(unplaced(array, label))
    y, x = (_axis(array, dim) for dim in dims)
    crs = _crs(array, x)
    recorded = _recorded_transform(array)
    array = array.transpose(..., *dims)
    if y.name not in array.coords or x.name not in array.coords:
        if recorded is None:
            raise PatchimpError(
                f"{label} has no coordinates along {dims[1]!r} and {dims[0]!r}. Assign them."
            )
        return array, Grid(recorded, y.size, x.size, crs)
    # The coordinates are the truth: a recorded transform goes stale on slicing or flipping.
    eastings, northings = (_in_crs_units(array, axis, crs) for axis in (x, y))
    if crs is not None and in_degrees(crs):
        eastings, order = _unbroken(eastings)
        array = array if order is None else array.isel({dims[1]: order})
    width, height = (None, None) if recorded is None else recorded[::4]
    left, step_x = _edge_and_step(eastings, x, width, label)
    top, step_y = _edge_and_step(northings, y, height, label)
    east, north = _corner_shift(array, np.array([left, top]), np.array([step_x, step_y]))
    affine = step_x, 0.0, left + float(east), 0.0, step_y, top + float(north)
    return array, Grid(affine, y.size, x.size, crs)


def unplaced(array: xr.DataArray | xr.Dataset, label: str) -> str:
    """Why an array has no grid."""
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
    return any(str(name).lower() in names for names in _AXIS_NAMES)


def _is_axis(coordinate: xr.DataArray, names: set[str], axis: str = "X") -> bool:
    attrs = coordinate.attrs
    words = {str(coordinate.name).lower(), str(attrs.get("standard_name")), str(attrs.get("units"))}
    return bool(words & names) or (names in _AXIS_NAMES and attrs.get("axis") == axis)


def _axis(array: xr.DataArray, dim: Hashable) -> xr.DataArray:
    """A dimension's coordinate, which may go by another name, as in ``lat(row)``."""
    others = (c for name, c in array.coords.items() if c.dims == (dim,) and is_axis_name(name))
    return array[dim] if dim in array.coords else next(others, array[dim])


def _has_2d_longitudes(array: xr.DataArray | xr.Dataset) -> bool:
    variables = {**array.coords, **getattr(array, "data_vars", {})}
    return any(c.ndim > 1 and _is_axis(c, _LONGITUDES) for c in variables.values())


def _is_curved(array: xr.DataArray, dims: Dims) -> bool:
    """Whether x merely counts the columns, while each cell has its own longitude."""
    is_count = (np.diff(_axis(array, dims[1])) == 1).all() and _recorded_transform(array) is None
    return bool(is_count) and _has_2d_longitudes(array)


def _grid_mapping(array: xr.DataArray) -> dict[str, Any]:
    """The attributes of the variable that describes the CRS: the one named, or the only one."""
    named = str(array.encoding.get("grid_mapping", array.attrs.get("grid_mapping", "spatial_ref")))
    if named in array.coords:
        return dict(array[named].attrs)
    marks = {"grid_mapping_name", *_CRS_TEXTS, *_CRS_CODES}
    found = [c.attrs for c in array.coords.values() if not c.ndim and marks & c.attrs.keys()]
    return dict(found[0]) if len(found) == 1 else {}


def _stated_crss(array: xr.DataArray, x: xr.DataArray) -> Iterator[pyproj.CRS]:
    """What the array says of its CRS, the most trustworthy first."""
    mapping = _grid_mapping(array)
    if _metres_per_unit(x) == 1000:
        # CF has these in the axes' unit, yet many files give metres. Their size tells which.
        origin = {key: mapping.get(key, 0) for key in ("false_easting", "false_northing")}
        mapping |= {key: 1000 * value for key, value in origin.items() if 0 < abs(value) < 20_000}
    statements = [
        *(mapping.get(key) for key in _CRS_TEXTS),
        mapping if "grid_mapping_name" in mapping else None,
        *(mapping.get(key) for key in _CRS_CODES),
        x.attrs.get("crs"),
        array.attrs.get("crs"),
        array["epsg"].item() if "epsg" in array.coords and not array["epsg"].ndim else None,
    ]
    for stated in statements:
        with suppress(pyproj.exceptions.CRSError, KeyError):
            if stated is not None:
                yield pyproj.CRS.from_cf(mapping) if stated is mapping else pyproj.CRS(stated)


def _crs(array: xr.DataArray, x: xr.DataArray) -> str | None:
    # Beside axes in degrees, a projected CRS is that of the product before it was resampled.
    is_longitude = _is_axis(x, _LONGITUDES) and bool(abs(x).max() <= 720)
    fitting = (crs for crs in _stated_crss(array, x) if crs.is_geographic or not is_longitude)
    crs = next(fitting, pyproj.CRS(4326) if is_longitude else None)
    return None if crs is None else crs.to_wkt()


def _metres_per_unit(axis: xr.DataArray) -> float | None:
    return _METRES.get(str(axis.attrs.get("units")).strip().lower().removesuffix("s"))


def _in_crs_units(array: xr.DataArray, axis: xr.DataArray, crs: str | None) -> np.ndarray:
    metres = _metres_per_unit(axis)
    if str(axis.attrs.get("units")).startswith("rad"):  # a geostationary satellite's scan angle
        metres = _grid_mapping(array).get("perspective_point_height")
    if metres is None or crs is None or not pyproj.CRS(crs).is_projected:
        return axis.values.astype(float)
    return axis.values.astype(float) * metres / pyproj.CRS(crs).axis_info[0].unit_conversion_factor


def _unbroken(longitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Longitudes that do not jump at the seam, and their columns if those had to move."""
    steps = abs(np.diff(longitudes))
    if len(steps) < 2 or steps.max() < 1.5 * np.median(steps):
        return longitudes, None
    unwrapped = np.unwrap(longitudes, period=360)
    if abs(np.diff(unwrapped)).max() < 1.5 * np.median(steps):
        return unwrapped, None
    order = np.roll(np.arange(len(longitudes)), -1 - steps.argmax())  # sorted, with a gap within
    return np.unwrap(longitudes[order], period=360), order


def _edge_and_step(
    centres: np.ndarray, axis: xr.DataArray, recorded_step: float | None, label: str
) -> tuple[float, float]:
    step = (centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else recorded_step
    if step is None:
        raise PatchimpError(
            f"{label} has one cell along {axis.name!r}, so its size is unknown. Pass a larger part."
        )
    rounding = np.finfo(np.float32).eps * abs(centres).max() if axis.dtype == "f4" else 0
    error = abs(centres - np.linspace(centres[0], centres[-1], len(centres))).max()
    if step == 0 or not error <= GRID_TOLERANCE * abs(step) + rounding:
        raise PatchimpError(
            f"The {axis.name!r} coordinates of {label} are not evenly spaced, so its cells "
            "have no one size. Sort them, or interpolate it to a regular grid."
        )
    return float(centres[0] - step / 2), float(step)


def _six(numbers: Any) -> tuple[float, ...] | None:
    is_affine = np.ndim(numbers) == 1 or hasattr(numbers, "to_gdal")
    return tuple(map(float, tuple(numbers)[:6])) if is_affine and len(tuple(numbers)) > 5 else None


def _recorded_transform(array: xr.DataArray) -> tuple[float, ...] | None:
    if gdals := str(_grid_mapping(array).get("GeoTransform", "")).split():
        return tuple(float(gdals[place]) for place in (1, 2, 0, 4, 5, 3))
    return _six(array.attrs.get("transform"))


def _corner_shift(array: xr.DataArray, edges: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Half a cell if the coordinates are those of corners, as stackstac gives them; else none.

    Taken for centres, they put the cells' edges halfway between those of the recorded transform.
    """
    is_stackstacs = "epsg" in array.coords and not array["epsg"].ndim
    affine = _six(array.attrs.get("transform"))
    if affine is None and is_stackstacs:  # Its edges are multiples of the cell size by default.
        affine = abs(steps[0]), 0, 0, 0, -abs(steps[1]), 0
    if affine is None or not all(affine[::4]):
        return np.zeros(2)
    sizes, origin = np.array(affine[::4]), np.array(affine[2::3])
    merged = abs(steps / sizes)  # above 1 after `coarsen`
    is_same_lattice = np.allclose(merged, np.round(merged) if is_stackstacs else 1, rtol=1e-6)
    is_halfway = np.allclose((edges - origin) / sizes % 1, 0.5, atol=GRID_TOLERANCE)
    return sizes / 2 * (is_same_lattice and is_halfway)
