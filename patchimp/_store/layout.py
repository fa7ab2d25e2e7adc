"""Lay a table of points and their patches out as a store."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import OWN_NAME
from patchimp._core.lazy import AnyArray
from patchimp._core.names import SafeNames
from patchimp._core.rows import TABLE_INDEX
from patchimp._folders.version import FORMAT, __version__
from patchimp._points.points import Points
from patchimp._points.targets import DECLARED

MAIN_ARRAY = "patches"
# The names that a store needs for itself. A column that has one is kept under another.
RESERVED = frozenset(
    {"point", "x", "y", "spatial_ref", "dropped_point", "dropped_reason"}
    | {MAIN_ARRAY, "channel", "feature", "row", "col"}
)

ColumnArray: TypeAlias = np.ndarray | pd.api.extensions.ExtensionArray


class PatchNames(NamedTuple):
    """What an array of patches, its dimensions and its coordinates are called."""

    array: str
    channel: str
    feature: str
    row: str
    col: str

    @classmethod
    def of(cls, array: str) -> "PatchNames":
        """Return the names that go with an array. All but the main one's begin with its name."""
        prefix = "" if array == MAIN_ARRAY else f"{array}_"
        return cls(array, f"{prefix}channel", f"{prefix}feature", f"{prefix}row", f"{prefix}col")

    def dims(self, ndim: int) -> tuple[str, ...]:
        """Return the array's dimensions in order. With five of them, one is time."""
        if ndim == 5:
            # Plain "time" is a usual name for a column of the table.
            return ("point", self.channel, f"{self.array}_time", self.row, self.col)
        return ("point", self.channel, self.row, self.col)


def with_patches(
    store: xr.Dataset,
    patches: AnyArray,
    channels: Sequence[str],
    features: Sequence[str],
    name: str = MAIN_ARRAY,
    attrs: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Return the store with one more array of patches, and the name and feature of each channel.

    ``patches`` is shaped (point, channel, row, col), or has time before row.
    """
    names = PatchNames.of(name)
    channel_coordinates = {
        names.channel: (names.channel, np.array(channels, object)),
        names.feature: (names.channel, np.array(features, object)),
    }
    variable = xr.Variable(names.dims(patches.ndim), patches, attrs)
    return store.assign_coords(channel_coordinates).assign({name: variable})


def point_store(points: Points) -> xr.Dataset:
    """Make a store of a table of points alone, with no patches."""
    coords = {"point": xr.Variable("point", np.arange(points.size))}
    columns = dict(points.columns)
    if points.xy is not None:
        for axis, column_name, coordinate in zip("xy", points.xy_columns, points.xy.T, strict=True):
            coords[axis] = xr.Variable("point", coordinate)
            if column_name == axis and _holds_same_numbers(columns[axis], coordinate):
                del columns[axis]  # the coordinate stands in for the column of its name
    if points.crs is not None:
        coords["spatial_ref"] = _spatial_ref(points.crs)
    store = xr.Dataset(_column_variables(columns), coords, _store_attributes(points))
    if points.table_index is not None:  # the index of the user's DataFrame
        store.variables["point"].encoding[TABLE_INDEX] = points.table_index
    return store


def column_values(series: pd.Series) -> ColumnArray:
    """Return the array behind a column, whether NumPy's or pandas', without a copy."""
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def as_variable(
    array: ColumnArray, attrs: Mapping[Any, Any] | None = None, dimension: Hashable = "point"
) -> xr.Variable:
    """Wrap a column's array in a variable, with text as Python objects, as xarray holds it."""
    if not isinstance(array, np.ndarray) and isinstance(array.dtype, pd.StringDtype):
        array = array.to_numpy(object, na_value=np.nan)
    # Off its fast path, xarray would guess a new dtype for an array of objects.
    return xr.Variable((dimension,), array, attrs, fastpath=isinstance(array, np.ndarray))


def _store_attributes(points: Points) -> dict[str, object]:
    """Return what a store says of itself: its format, and what its columns were named as."""
    attrs: dict[str, object] = {"patchimp_format": FORMAT, "patchimp_version": __version__}
    if len(points.targets) == 1:
        attrs["default_target"] = points.targets[0]
    elif points.targets:
        attrs["default_target"] = points.targets
    if points.targets_with_given_codes:
        attrs[DECLARED] = points.targets_with_given_codes
    for axis, column_name in zip("xy", points.xy_columns, strict=True):
        if column_name is not None:
            attrs[f"{axis}_column"] = column_name
    return attrs


def _holds_same_numbers(column: pd.Series, numbers: np.ndarray) -> bool:
    if column.dtype.kind not in "iuf":
        return False
    return np.array_equal(column.to_numpy(float, na_value=np.nan), numbers, equal_nan=True)


def _spatial_ref(wkt: str) -> xr.Variable:
    """Return the scalar variable in which rioxarray and GDAL look for a CRS."""
    import rioxarray  # noqa: F401  (it registers the `rio` accessor)

    return xr.Variable((), 0, {"crs_wkt": wkt, "spatial_ref": wkt})


def _column_variables(columns: Mapping[str, pd.Series]) -> dict[str, xr.Variable]:
    """Make a variable of each column, under another name if the store needs the column's."""
    variables = {}
    for name, series in columns.items():
        array = column_values(series).copy()  # pandas lends its arrays read-only
        if name in RESERVED:
            free_name = SafeNames(taken=columns).free(name)
            variables[free_name] = as_variable(array, {OWN_NAME: name})
        else:
            variables[name] = as_variable(array)
    return variables
