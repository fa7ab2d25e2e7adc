"""Lay a table of points and their patches out as a store."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import OWN_NAME
from patchimp._core.names import SafeNames
from patchimp._core.rows import TABLE_INDEX
from patchimp._folders.version import FORMAT, __version__
from patchimp._points.points import Points
from patchimp._points.targets import DECLARED

MAIN_ARRAY = "patches"
RESERVED = frozenset(
    {"point", "x", "y", "spatial_ref", "dropped_point", "dropped_reason"}
    | {MAIN_ARRAY, "channel", "feature", "row", "col"}
)


class PatchNames(NamedTuple):
    """What an array of patches, its dimensions and its coordinates are called."""

    array: str
    channel: str
    feature: str
    row: str
    col: str

    @classmethod
    def of(cls, array: str) -> "PatchNames":
        prefix = "" if array == MAIN_ARRAY else f"{array}_"
        return cls(array, *(prefix + field for field in cls._fields[1:]))

    def dims(self, ndim: int) -> tuple[str, ...]:
        # Not "time", which is a usual name for a column of the table.
        steps = (f"{self.array}_time",) if ndim == 5 else ()
        return ("point", self.channel, *steps, self.row, self.col)


def with_patches(
    store: xr.Dataset,
    values: Any,
    channels: Sequence[str],
    features: Sequence[str],
    name: str = MAIN_ARRAY,
    attrs: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """The store with one more array, shaped (point, channel, row, col) or with time before row."""
    names = PatchNames.of(name)
    labels = {names.channel: channels, names.feature: features}
    return store.assign_coords(
        {key: (names.channel, np.array(text, object)) for key, text in labels.items()}
    ).assign({name: xr.Variable(names.dims(values.ndim), values, attrs)})


def point_store(points: Points) -> xr.Dataset:
    """A store of the table alone: its columns, its locations and what it says of itself."""
    attrs: dict[str, Any] = {"patchimp_format": FORMAT, "patchimp_version": __version__}
    if targets := points.targets:
        attrs["default_target"] = targets[0] if len(targets) == 1 else targets
    if points.declared:
        attrs[DECLARED] = points.declared
    coords: dict[str, Any] = {"point": np.arange(points.size)}
    columns = dict(points.columns)
    if points.xy is not None:
        for axis, name, values in zip("xy", points.xy_columns, points.xy.T, strict=True):
            coords[axis] = ("point", values)
            if name is not None:
                attrs[f"{axis}_column"] = name
            if name == axis and _is_same(columns[axis], values):
                del columns[axis]
    if points.crs is not None:
        coords["spatial_ref"] = _spatial_ref(points.crs)
    store = xr.Dataset(_column_variables(columns), coords, attrs)
    if points.labels is not None:
        store.variables["point"].encoding[TABLE_INDEX] = points.labels
    return store


def _is_same(column: pd.Series, values: np.ndarray) -> bool:
    is_numeric = column.dtype.kind in "iuf"
    return is_numeric and np.array_equal(column.to_numpy(float, na_value=np.nan), values, True)


def _spatial_ref(wkt: str) -> xr.Variable:
    import rioxarray  # noqa: F401  (it registers the `rio` accessor)

    return xr.Variable((), 0, {"crs_wkt": wkt, "spatial_ref": wkt})


def _column_variables(columns: Mapping[str, pd.Series]) -> dict[str, xr.Variable]:
    variables = {}
    for name, series in columns.items():
        values = column_values(series).copy()  # pandas lends its arrays read-only
        if name in RESERVED:
            variables[SafeNames(columns).free(name)] = as_variable(values, {OWN_NAME: name})
        else:
            variables[name] = as_variable(values)
    return variables


def column_values(series: pd.Series) -> Any:
    """A column's own array, NumPy's or pandas', without a copy."""
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def as_variable(values: Any, attrs: Any = None, dimension: Hashable = "point") -> xr.Variable:
    """A column's values as a variable. xarray holds text as Python objects."""
    if isinstance(values.dtype, pd.StringDtype):
        values = values.to_numpy(object, na_value=np.nan)
    return xr.Variable((dimension,), values, attrs, fastpath=isinstance(values, np.ndarray))
