"""The rasters among the variables of netCDF, HDF5, zarr, a Dataset or a DataTree."""

from collections import ChainMap
from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, require
from patchimp._rasters.archives import is_packed, open_bytes
from patchimp._rasters.arrays import array_raster
from patchimp._rasters.georeference import is_axis_name, spatial_dims, why_no_grid
from patchimp._rasters.paths import is_zarr
from patchimp._rasters.raster import Raster, open_variables
from patchimp._rasters.steps import decode_dates

STAND_IN_NAMES = ("band_data", "__xarray_dataarray_variable__")  # libraries' for an unnamed array
_CODING_ATTRIBUTES = ("_FillValue", "nodatavals", "scale_factor", "scales", "add_offset", "offsets")
_MOST_VERTICES = 4  # A dimension no longer than this may merely count the corners of cells.

Groups: TypeAlias = Mapping[str, xr.Dataset]  # by their paths, with "/" for the root


def open_groups(path: str) -> Groups:
    """Open every group of a file, with the dates of its axes decoded where they can be."""
    file: Any = path
    options: dict[str, Any]
    if is_zarr(path):
        # A web server lists nothing, so there only consolidated metadata can name the arrays.
        options = {"engine": "zarr", "consolidated": None if path.startswith("http") else False}
    else:
        require("netCDF4", "netcdf", f"Reading {path}")
        options = {"engine": "netcdf4"}
        if is_packed(path):
            with open_bytes(path) as packed:
                file = packed.read()
        elif path.startswith("http"):
            file = f"{path}#mode=bytes"
    try:
        groups = xr.open_groups(
            file,
            decode_coords="all",
            decode_times=False,
            decode_timedelta=False,
            cache=False,
            **options,
        )
    except (OSError, ValueError) as error:
        raise PatchimpError(f"{path} could not be read as a raster ({error}).") from error
    return {group_path: _with_dates(group) for group_path, group in groups.items()}


def group_rasters(groups: Groups, label: str, keeps_time_axis: bool) -> dict[str, Raster]:
    """Open the variables that are rasters, or are large enough to be meant as such, by name.

    A lone variable that nobody has named is called "". ``label`` names the file in messages. With
    ``keeps_time_axis``, a cube's times are steps of one layer, and not a layer each.
    """
    datasets, opener_by_variable = [], {}
    for group_path in groups:
        lineage = _lineage(group_path, groups)
        dataset = _with_context(lineage)
        datasets.append(dataset)
        variables_in_reach = ChainMap(*(dict(group.variables) for group in lineage))
        # A dataset's CRS is its grid's. Earth Engine gives each variable its product's besides.
        grid_attrs = {
            key: dataset.attrs[key] for key in ("crs", "transform") if key in dataset.attrs
        }
        for name, array in dataset.data_vars.items():
            if _is_meant_as_raster(array):
                groups_and_name = (*PurePosixPath(group_path).parts[1:], str(name))
                array_label = f"{'/'.join(groups_and_name)!r} of {label}"
                array = _with_coding(array, dataset).assign_attrs(grid_attrs)
                opener_by_variable[groups_and_name] = partial(
                    array_raster, array, array_label, keeps_time_axis, variables_in_reach
                )
    if not opener_by_variable:
        with_most_dims = max(datasets, key=lambda dataset: len(dataset.dims))
        raise PatchimpError(why_no_grid(with_most_dims, label))

    rasters = open_variables(opener_by_variable)
    first_name = next(iter(rasters))
    if len(rasters) == 1 and first_name in STAND_IN_NAMES:
        return {"": rasters[first_name]}
    return rasters


def _with_dates(group: xr.Dataset) -> xr.Dataset:
    """Return a group with each axis in units such as "days since 1970" decoded as dates."""
    return group.assign_coords({dim: decode_dates(group[dim].variable) for dim in group.indexes})


def _is_meant_as_raster(array: xr.DataArray) -> bool:
    """Tell whether a variable has x and y axes, or two too long to count a cell's corners."""
    long_dim_count = sum(size > _MOST_VERTICES for size in array.shape)
    return long_dim_count >= 2 or spatial_dims(array) is not None


def _with_coding(array: xr.DataArray, dataset: xr.Dataset) -> xr.DataArray:
    """Give a band back its file's nodata code and scale, which ``to_dataset("band")`` moves up."""
    if array.attrs or "rasterio_dtype" not in array.encoding:
        return array
    coding_attrs = {key: dataset.attrs[key] for key in _CODING_ATTRIBUTES if key in dataset.attrs}
    return array.assign_attrs(coding_attrs)


def _lineage(group_path: str, groups: Groups) -> list[xr.Dataset]:
    """Return a group, its parent, and so on up to the root."""
    parent_paths = [str(parent) for parent in PurePosixPath(group_path).parents]
    return [groups[path] for path in (group_path, *parent_paths) if path in groups]


def _with_context(lineage: list[xr.Dataset]) -> xr.Dataset:
    """Return the first group with the axes, CRS and attributes that it or its parents hold.

    ``lineage`` is a group of a file, then its parent, and so on up to the root.
    """
    dataset = lineage[0]
    coords: dict[Hashable, xr.Variable] = {}
    attrs: dict[Hashable, object] = {}
    for group in reversed(lineage):
        attrs |= group.attrs
        for name, variable in group.variables.items():
            is_coordinate = name in group.coords or is_axis_name(name) or variable.ndim == 0
            fits_dataset = variable.sizes.items() <= dataset.sizes.items()
            if is_coordinate and fits_dataset:
                coords[name] = _centred(variable, group) if is_axis_name(name) else variable

    # Some writers give the CRS's variable a dimension of its own, which hides it from the arrays.
    for name, variable in lineage[0].variables.items():
        if variable.shape == (1,) and not is_axis_name(name) and _is_grid_mapping(name, dataset):
            coords[name] = xr.Variable((), 0, variable.attrs)
            dataset = dataset.drop_vars([name]).drop_dims([name], errors="ignore")

    # The group's own rasters are not to be replaced by a parent's coordinates of the same name.
    for name, array in dataset.data_vars.items():
        if array.ndim > 1 and not is_axis_name(name):
            coords.pop(name, None)
    return dataset.assign_coords(coords).assign_attrs(attrs)


def _is_grid_mapping(name: Hashable, dataset: xr.Dataset) -> bool:
    """Tell whether any variable names this one as the description of its CRS."""
    return any(
        name == (variable.encoding | variable.attrs).get("grid_mapping")
        for variable in dataset.variables.values()
    )


def _centred(axis: xr.Variable, group: xr.Dataset) -> xr.Variable:
    """Move an axis to its cells' centres, if its coordinates are one of their CF bounds."""
    bounds = group.variables.get((axis.encoding | axis.attrs).get("bounds"))
    if bounds is None or bounds.shape != (axis.size, 2):
        return axis
    lies_on_an_edge = any(np.array_equal(edges, axis.values) for edges in bounds.values.T)
    if not lies_on_an_edge:
        return axis
    return xr.Variable(axis.dims, bounds.values.mean(axis=1), axis.attrs)
