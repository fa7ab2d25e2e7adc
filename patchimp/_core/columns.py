"""Find the columns and arrays of a store or a result by the names that users know.

A column whose name is taken is kept under another, with the user's name in ``attrs["column"]``.
The name that a variable has in the Dataset is called its key here.
"""

import re
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.names import repeated

OWN_NAME = "column"  # the attribute that holds the user's name for a column
_USUAL_NAMES_OF_AXIS = {
    "point": "point|sample|site|plot|id|chip|patch|batch",
    "channel": "channel|band|variable|feature|layer|covariate",
    "time": "time|date|year|month|season|step",
    "row": "row|y|lat|latitude|northing|height",
    "col": "col|column|x|lon|longitude|easting|width",
}


class ArrowTable(Protocol):
    """A table of Arrow, polars or any other library that can hand its columns to Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def table_columns(dataset: xr.Dataset) -> dict[str, Hashable]:
    """Map the user's name for each column of their table to the key of its variable.

    A key is the variable's name in the Dataset, which differs if the user's name was taken.
    """
    return {
        str(variable.attrs.get(OWN_NAME, key)): key
        for key, variable in dataset.variables.items()
        if variable.dims == ("point",) and key not in ("point", "x", "y")
    }


def as_pandas(argument: Any) -> Any:
    """Convert a table or column of polars, Arrow and the like to pandas.

    Any other argument of the user's is returned as it is.
    """
    familiar_types = pd.DataFrame | pd.Series | np.ndarray | xr.Dataset | xr.DataArray
    if isinstance(argument, familiar_types | str | list | None):
        return argument
    import narwhals

    wrapped = narwhals.from_native(argument, pass_through=True, allow_series=True)
    if isinstance(wrapped, narwhals.LazyFrame):
        wrapped = wrapped.collect()
    elif wrapped is argument and hasattr(argument, "__arrow_c_stream__"):  # such as a RecordBatch
        wrapped = narwhals.from_arrow(argument, backend="pyarrow")
    if isinstance(wrapped, narwhals.DataFrame | narwhals.Series):
        return wrapped.to_pandas()
    return argument


def named_columns(table: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the table's columns by their names as text, and refuse a name that is repeated."""
    if repeated_names := repeated(str(name) for name in table.columns):
        raise PatchimpError(
            f"The table has several columns called {listing(repeated_names)}. "
            "Rename them, so that each name finds one column."
        )
    return {str(name): series for name, series in table.items()}


def point_arrays(dataset: xr.Dataset) -> dict[str, Hashable]:
    """Map each name of a variable whose first dimension is ``point`` to its key in the Dataset.

    A renamed column is found both by its key and by the user's name, and the user's name wins.
    """
    by_key = {
        str(key): key
        for key, variable in dataset.variables.items()
        if variable.dims[:1] == ("point",)
    }
    return by_key | table_columns(dataset)


def as_series(variable: xr.Variable) -> pd.Series:
    """Return a one-dimensional variable as a Series indexed by position, keeping its dtype."""
    if isinstance(variable.data, pd.api.extensions.ExtensionArray):
        return pd.Series(variable.data, copy=False)
    array = np.asarray(variable.data)
    if array.dtype.kind == "T":  # pandas cannot hold NumPy's text of variable width
        array = array.astype(object)
    return pd.Series(array, copy=False)


def column(dataset: xr.Dataset, name: str) -> pd.Series:
    """Return one column's values. The user's column ``y`` or ``point`` wins over the store's."""
    variables = {
        known_name: dataset.variables[key] for known_name, key in point_arrays(dataset).items()
    }
    column_names = [known_name for known_name, variable in variables.items() if variable.ndim == 1]
    if str(name) not in column_names:
        raise unknown("column", name, column_names)
    return as_series(variables[str(name)])


def coordinates(dataset: xr.Dataset) -> np.ndarray | None:
    """Return the points' (x, y), shaped (point, 2), or None for data that have no locations."""
    if "x" not in dataset.variables or "y" not in dataset.variables:
        return None
    x, y = dataset.variables["x"].values, dataset.variables["y"].values
    return np.column_stack([x, y]).astype(float)


def crs_wkt(dataset: xr.Dataset | xr.DataArray) -> str | None:
    """Return the CRS of the points as WKT, or None if they have none."""
    variables = dataset.variables if isinstance(dataset, xr.Dataset) else dataset.coords.variables
    if "spatial_ref" not in variables:
        return None
    return variables["spatial_ref"].attrs.get("crs_wkt")


def axis_of(dimension: Hashable) -> str | None:
    """Return the axis of patches that a dimension's name suggests, if any.

    >>> axis_of("Bands"), axis_of("cover_row"), axis_of("dim_0")
    ('channel', 'row', None)
    """
    for axis, usual_names in _USUAL_NAMES_OF_AXIS.items():
        if re.fullmatch(rf"(.*_)?({usual_names})s?", str(dimension), re.IGNORECASE):
            return axis
    return None


def channel_features(dataset: xr.Dataset, array: Hashable) -> dict[str, str]:
    """Map each channel of the variable with the key ``array`` to its feature, in order.

    The second dimension names the channels. Along ``channel`` their features are in ``feature``,
    and along ``<name>_channel`` in ``<name>_feature``; otherwise each is a feature by itself.
    A raster shaped (point, row, col) has no channels, so its rows make one feature.
    """
    variable = dataset.variables[array]
    if variable.ndim == 1:
        name = str(variable.attrs.get(OWN_NAME, array))
        return {name: name}
    axes = [axis_of(dimension) for dimension in variable.dims[1:]]
    if axes in (["row", "col"], ["col", "row"]):
        return {f"{array}_{number}": str(array) for number in range(variable.shape[1])}
    dimension = str(variable.dims[1])
    channels = _channel_names(dataset, array, dimension)
    feature_variable = dataset.variables.get(dimension.removesuffix("channel") + "feature")
    if feature_variable is None or feature_variable.dims != (dimension,):
        return {channel: channel for channel in channels}
    return dict(zip(channels, map(str, feature_variable.values), strict=True))


def _channel_names(dataset: xr.Dataset, array: Hashable, dimension: str) -> list[str]:
    """Name the channels of the variable called ``array`` by the coordinate of ``dimension``."""
    if dimension in dataset.variables:
        labels = dataset.variables[dimension].values
    else:
        labels = np.arange(dataset.sizes[dimension])
    if labels.dtype.kind in "iuf":
        # Bare numbers would merge the first channels of unrelated arrays into one feature.
        return [f"{array}_{number}" for number in labels]
    return [str(label) for label in labels]


def default_targets(store: xr.Dataset) -> list[str]:
    """Return the names of the target columns that the store was made with."""
    return [str(name) for name in np.atleast_1d(store.attrs.get("default_target", []))]
