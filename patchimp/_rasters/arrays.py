"""Rasters held by xarray: in memory, lazy, or from netCDF and zarr."""

import itertools
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import pyproj
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import xarray as xr
from rioxarray.exceptions import RioXarrayError

from patchimp._core.errors import PatchimpError, listing
from patchimp._rasters.grid import GRID_TOLERANCE, Grid
from patchimp._rasters.nodata import band_codings, per_band
from patchimp._rasters.raster import Read

_AXIS_NAMES = (
    {"y", "lat", "latitude", "northing", "projection_y_coordinate", "grid_latitude"},
    {"x", "lon", "long", "longitude", "easting", "projection_x_coordinate", "grid_longitude"},
)


class ArrayRaster:
    """One DataArray. Each combination of its other dimensions is a band."""

    def __init__(self, array: xr.DataArray, label: str) -> None:
        dims = spatial_dims(array)
        if dims is None:
            raise PatchimpError(
                f"{label} has the dimensions {listing(array.dims)}, and no two are known as x and "
                "y. Rename them to 'x' and 'y'."
            )
        if array.dtype.kind not in "biuf":
            raise PatchimpError(f"{label} holds {array.dtype}, but a raster must hold numbers.")
        self.label = label
        self.grid = _grid(array, dims, label)
        array = array.transpose(..., *dims)
        self.layers = _band_labels(array)
        self._codings = band_codings(array, len(self.layers), label)
        self._variable = array.variable
        stored = array.encoding.get("preferred_chunks", {})
        chunks = {dim: sizes[0] for dim, sizes in array.variable.chunksizes.items()} or stored
        self.block = (int(np.max(chunks.get(dims[0], 256))), int(np.max(chunks.get(dims[1], 256))))
        self.cell_bytes = float(len(self.layers) * (array.dtype.itemsize + 4))

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        # This already runs in a task, which must not wait for other workers.
        raw = self._variable[..., rows, cols].compute(scheduler="synchronous").values
        planes = raw.reshape(-1, *raw.shape[-2:])
        return np.stack(
            [coding.values(plane) for plane, coding in zip(planes, self._codings, strict=True)]
        )


def spatial_dims(array: xr.DataArray) -> tuple[Hashable, Hashable] | None:
    """The y and x dimensions, known by their names or CF attributes."""
    found = []
    for axis, names in zip("YX", _AXIS_NAMES, strict=True):
        for dim in array.dims:
            attrs = array[dim].attrs
            if attrs.get("axis") == axis or {str(dim).lower(), attrs.get("standard_name")} & names:
                found.append(dim)
                break
    return (found[0], found[1]) if len(found) == 2 else None


def _grid(array: xr.DataArray, dims: tuple[Hashable, Hashable], label: str) -> Grid:
    y, x = dims
    crs = _crs(array, dims)
    if min(array.sizes[y], array.sizes[x]) > 1 and x in array.coords and y in array.coords:
        # The coordinates are the truth: a recorded transform goes stale on slicing or flipping.
        (top, step_y), (left, step_x) = (_edge_and_step(array[dim], label) for dim in dims)
        return Grid((step_x, 0.0, left, 0.0, step_y, top), array.sizes[y], array.sizes[x], crs)
    transform = array.rio.set_spatial_dims(x, y, inplace=False).rio.transform()
    if transform.is_identity:
        raise PatchimpError(f"{label} has no coordinates along {x!r} and {y!r}. Assign them.")
    return Grid(tuple(transform)[:6], array.sizes[y], array.sizes[x], crs)


def _edge_and_step(coordinate: xr.DataArray, label: str) -> tuple[float, float]:
    centres = coordinate.values.astype(float)
    step = (centres[-1] - centres[0]) / (len(centres) - 1)
    rounding = np.finfo(np.float32).eps * abs(centres).max() if coordinate.dtype == "f4" else 0
    error = abs(centres - np.linspace(centres[0], centres[-1], len(centres))).max()
    if step == 0 or not error <= GRID_TOLERANCE * abs(step) + rounding:
        raise PatchimpError(
            f"The {coordinate.name!r} coordinates of {label} are not evenly spaced, so its cells "
            "have no one size. Sort them, or interpolate it to a regular grid."
        )
    return float(centres[0] - step / 2), float(step)


def _crs(array: xr.DataArray, dims: tuple[Hashable, Hashable]) -> str | None:
    try:
        crs = array.rio.crs
    except RioXarrayError:
        crs = None
    if crs:
        return str(crs.to_wkt())
    x = array[dims[1]]
    is_longitude = str(x.name).lower().startswith("lon") or x.attrs.get("units") == "degrees_east"
    return pyproj.CRS(4326).to_wkt() if is_longitude else None


def _band_labels(array: xr.DataArray) -> list[str]:
    """What tells the bands apart; empty where nothing but their position does."""
    others = [dim for dim in array.dims[:-2] if array.sizes[dim] > 1]
    if others in ([], ["band"]) and (
        "band" not in array.coords or array["band"].dtype.kind in "iu"
    ):
        count = array.sizes.get("band", 1)
        described = per_band(array, "long_name", count)
        if described:
            return [str(text or "").strip() for text in described]
        return [""] * count
    if not others:
        return [str(array["band"].values.item())]
    labels = [_as_text(array[dim]) for dim in others]
    return ["_".join(combination) for combination in itertools.product(*labels)]


def _as_text(coordinate: xr.DataArray) -> list[str]:
    return [str(label) for label in coordinate.to_index().astype(str)]
