"""The rasters among the variables of netCDF, HDF5, zarr, a Dataset or a DataTree."""

from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import xarray as xr

from patchimp._core.errors import PatchimpError, require
from patchimp._rasters.archives import is_packed, open_bytes
from patchimp._rasters.arrays import ArrayRaster
from patchimp._rasters.dates import decoded
from patchimp._rasters.georeference import is_axis_name, spatial_dims, unplaced
from patchimp._rasters.paths import is_zarr
from patchimp._rasters.raster import Raster, open_each

NO_NAMES = ("band_data", "__xarray_dataarray_variable__")  # what libraries call an unnamed array
_CODING = ("_FillValue", "nodatavals", "scale_factor", "scales", "add_offset", "offsets")

Groups = Mapping[str, xr.Dataset]


def open_groups(path: str) -> Groups:
    """Every group of a file by its path, with the dates of its axes decoded where they can be."""
    source: Any = path
    options: dict[str, Any] = {"engine": "zarr", "consolidated": False}
    if not is_zarr(path):
        require("netCDF4", "netcdf", f"Reading {path}")
        options = {"engine": "netcdf4"}
        source += "#mode=bytes" if path.startswith("http") else ""
        if is_packed(path):
            with open_bytes(path) as file:
                source = file.read()
    elif path.startswith("http"):  # A web server lists nothing, so only a summary can say.
        options["consolidated"] = None
    try:
        groups = xr.open_groups(
            source,
            decode_coords="all",
            decode_times=False,
            decode_timedelta=False,
            cache=False,
            **options,
        )
    except (OSError, ValueError) as error:
        raise PatchimpError(f"{path} could not be read as a raster ({error}).") from error
    return {
        name: group.assign_coords({dim: decoded(group[dim].variable) for dim in group.indexes})
        for name, group in groups.items()
    }


def variables(groups: Groups, label: str, dated: bool) -> dict[str, Raster]:
    """The variables that are rasters, or are large enough to be meant as such, by name."""
    datasets = {path: _with_context(path, groups) for path in groups}
    openers = {}
    for path, dataset in datasets.items():
        # A dataset's CRS is its grid's. Earth Engine gives each variable its product's besides.
        shared = {key: dataset.attrs[key] for key in ("crs", "transform") if key in dataset.attrs}
        for key, array in dataset.data_vars.items():
            if sum(size > 4 for size in array.shape) > 1 or spatial_dims(array):
                place = (*PurePosixPath(path).parts[1:], str(key))
                named = f"{'/'.join(place)!r} of {label}"
                array = _with_coding(array, dataset).assign_attrs(shared)
                openers[place] = partial(ArrayRaster, array, named, dated)
    if not openers:
        raise PatchimpError(unplaced(max(datasets.values(), key=lambda d: len(d.dims)), label))
    rasters = open_each(openers)
    return {
        "" if name in NO_NAMES and len(rasters) == 1 else name: r for name, r in rasters.items()
    }


def _with_coding(array: xr.DataArray, dataset: xr.Dataset) -> xr.DataArray:
    """A band with its file's nodata code and scale, which ``to_dataset("band")`` moves up."""
    if array.attrs or "rasterio_dtype" not in array.encoding:
        return array
    return array.assign_attrs({key: dataset.attrs[key] for key in _CODING if key in dataset.attrs})


def _with_context(path: str, groups: Groups) -> xr.Dataset:
    """A group with the axes, the CRS and the attributes that it or its parents hold."""
    dataset = groups[path]
    family = [dataset, *(groups.get(str(parent)) for parent in PurePosixPath(path).parents)]
    coords: dict[Any, Any] = {}
    attrs: dict[Any, Any] = {}
    for group in reversed([group for group in family if group is not None]):
        attrs |= group.attrs
        for key, variable in group.variables.items():
            is_coordinate = key in group.coords or is_axis_name(key) or not variable.ndim
            if is_coordinate and variable.sizes.items() <= dataset.sizes.items():
                coords[key] = _centred(variable, group) if is_axis_name(key) else variable
    for key, variable in dataset.variables.items():
        if variable.shape == (1,) and not is_axis_name(key) and _is_mapping(key, dataset):
            dataset, coords[key] = dataset.drop_vars([key]), xr.Variable((), 0, variable.attrs)
            dataset = dataset.drop_dims([key], errors="ignore")
    own = {key for key in dataset.data_vars if dataset[key].ndim > 1 and not is_axis_name(key)}
    coords = {key: variable for key, variable in coords.items() if key not in own}
    return dataset.assign_coords(coords).assign_attrs(attrs)


def _is_mapping(key: Any, dataset: xr.Dataset) -> bool:
    return any(
        key == (variable.encoding | variable.attrs).get("grid_mapping")
        for variable in dataset.variables.values()
    )


def _centred(axis: xr.Variable, group: xr.Dataset) -> xr.Variable:
    """An axis at its cells' centres, if it has bounds and lies on them."""
    bounds = group.variables.get((axis.encoding | axis.attrs).get("bounds"))
    if bounds is None or bounds.shape != (axis.size, 2):
        return axis
    is_on_edges = (bounds.values == axis.values[:, None]).all(axis=0).any()
    return xr.Variable(axis.dims, bounds.values.mean(axis=1), axis.attrs) if is_on_edges else axis
