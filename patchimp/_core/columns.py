"""Find the columns and arrays of a store or a result by the names that users know.

A column whose own name is taken is kept under another, with its own in ``attrs["column"]``.
"""

import re
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.names import repeated

OWN_NAME = "column"
_AXIS_NAMES = {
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
    """The variable that holds each column of the user's table, by the column's own name."""
    return {
        str(variable.attrs.get(OWN_NAME, name)): name
        for name, variable in dataset.variables.items()
        if variable.dims == ("point",) and name not in ("point", "x", "y")
    }


def as_pandas(values: Any) -> Any:
    """A table or column of polars, Arrow and the like as pandas' own; anything else as it is."""
    own = pd.DataFrame | pd.Series | np.ndarray | xr.Dataset | xr.DataArray
    if isinstance(values, own | str | list | None):
        return values
    import narwhals

    found = narwhals.from_native(values, pass_through=True, allow_series=True)
    if isinstance(found, narwhals.LazyFrame):
        found = found.collect()
    elif found is values and hasattr(values, "__arrow_c_stream__"):  # such as a RecordBatch
        found = narwhals.from_arrow(values, backend="pyarrow")
    return found.to_pandas() if isinstance(found, narwhals.DataFrame | narwhals.Series) else values


def named_columns(table: pd.DataFrame) -> dict[str, pd.Series]:
    """The table's columns by their names as text, which must differ."""
    columns = {str(name): values for name, values in table.items()}
    if len(columns) < table.shape[1]:
        raise PatchimpError(
            f"The table has several columns called {listing(repeated(map(str, table.columns)))}. "
            "Rename them, so that each name finds one column."
        )
    return columns


def point_arrays(dataset: xr.Dataset) -> dict[str, Hashable]:
    """Every variable with a leading ``point`` dimension, by each name that finds it."""
    stored = {
        str(name): name
        for name, variable in dataset.variables.items()
        if variable.dims[:1] == ("point",)
    }
    return stored | table_columns(dataset)


def as_series(variable: xr.Variable) -> pd.Series:
    """A one-dimensional variable's values by position, categories and text included."""
    values = variable.data
    if not isinstance(values, pd.api.extensions.ExtensionArray):
        values = np.asarray(values)
        values = values.astype(object) if values.dtype.kind == "T" else values
    return pd.Series(values, copy=False)


def column(dataset: xr.Dataset, name: str) -> pd.Series:
    """One column's values. The user's own ``y`` or ``point`` wins over the store's."""
    arrays = point_arrays(dataset)
    names = [known for known, key in arrays.items() if dataset.variables[key].ndim == 1]
    if str(name) not in names:
        raise unknown("column", name, names)
    return as_series(dataset.variables[arrays[str(name)]])


def coordinates(dataset: xr.Dataset) -> np.ndarray | None:
    """The points' (x, y), shaped (point, 2), or None for data that have no locations."""
    if "x" not in dataset.variables or "y" not in dataset.variables:
        return None
    return np.column_stack([dataset.variables[axis].values for axis in "xy"]).astype(float)


def crs_wkt(dataset: xr.Dataset | xr.DataArray) -> str | None:
    """The CRS of the points as WKT, or None."""
    variables = dataset.variables if isinstance(dataset, xr.Dataset) else dataset.coords.variables
    return variables["spatial_ref"].attrs.get("crs_wkt") if "spatial_ref" in variables else None


def axis_of(dimension: Hashable) -> str | None:
    """Which axis of patches a dimension's name suggests.

    >>> axis_of("Bands"), axis_of("cover_row"), axis_of("dim_0")
    ('channel', 'row', None)
    """
    for axis, words in _AXIS_NAMES.items():
        if re.fullmatch(rf"(.*_)?({words})s?", str(dimension), re.IGNORECASE):
            return axis
    return None


def channel_features(dataset: xr.Dataset, array: Hashable) -> dict[str, str]:
    """The feature of each channel of an array, in the array's order.

    The second dimension names the channels. Along ``channel`` their features are in ``feature``,
    and along ``<name>_channel`` in ``<name>_feature``; otherwise each is a feature of its own.
    A raster shaped (point, row, col) has no channels, so its rows make one feature.
    """
    variable = dataset.variables[array]
    if variable.ndim == 1:
        name = str(variable.attrs.get(OWN_NAME, array))
        return {name: name}
    if [axis_of(dimension) for dimension in variable.dims[1:]] in (["row", "col"], ["col", "row"]):
        return {f"{array}_{number}": str(array) for number in range(variable.shape[1])}
    dimension = str(variable.dims[1])
    labels = dataset.variables[dimension].values if dimension in dataset.variables else None
    if labels is None or labels.dtype.kind in "iuf":
        # Bare numbers would merge the first channels of unrelated arrays into one feature.
        numbers = range(variable.shape[1]) if labels is None else labels
        channels = [f"{array}_{number}" for number in numbers]
    else:
        channels = [str(label) for label in labels]
    features = dataset.variables.get(dimension.removesuffix("channel") + "feature")
    if features is None or features.dims != (dimension,):
        return dict(zip(channels, channels, strict=True))
    return dict(zip(channels, map(str, features.values), strict=True))


def default_targets(store: xr.Dataset) -> list[str]:
    """The target columns that the store was made with."""
    return [str(name) for name in np.atleast_1d(store.attrs.get("default_target", []))]
