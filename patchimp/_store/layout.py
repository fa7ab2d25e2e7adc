"""Lay a table of points and their patches out as a store."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import OWN_NAME
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import TABLE_INDEX
from patchimp._core.version import FORMAT, __version__

MAIN_ARRAY = "patches"
RESERVED = frozenset(
    {"point", "x", "y", "spatial_ref", "dropped_point", "dropped_reason"}
    | {MAIN_ARRAY, "channel", "feature", "row", "col"}
)


class Points(NamedTuple):
    """A table of points that has been read and checked."""

    columns: dict[str, pd.Series]
    size: int
    targets: list[str]
    xy: np.ndarray | None
    xy_columns: tuple[str | None, str | None]
    crs: str | None
    labels: pd.Index | None  # the index of a DataFrame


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

    @property
    def dims(self) -> tuple[str, str, str, str]:
        return ("point", self.channel, self.row, self.col)


def with_patches(
    store: xr.Dataset,
    values: Any,
    channels: Sequence[str],
    features: Sequence[str],
    name: str = MAIN_ARRAY,
    attrs: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """The store with one more array, shaped (point, channel, row, col)."""
    names = PatchNames.of(name)
    labels = {names.channel: channels, names.feature: features}
    return store.assign_coords(
        {key: (names.channel, np.array(text, object)) for key, text in labels.items()}
    ).assign({name: xr.Variable(names.dims, values, attrs)})


def named_columns(table: pd.DataFrame) -> dict[str, pd.Series]:
    """The table's columns by their names as text, which must differ."""
    columns = {str(name): values for name, values in table.items()}
    if len(columns) < table.shape[1]:
        raise PatchimpError(
            f"The table has several columns called {listing(repeated(map(str, table.columns)))}. "
            "Rename them, so that each name finds one column."
        )
    return columns


def repeated(names: Any) -> list[str]:
    """The names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


def free_name(name: str, taken: Collection[Hashable]) -> str:
    """The name with as many trailing underscores as make it new."""
    name += "_"
    return free_name(name, taken) if name in taken else name


def point_store(points: Points) -> xr.Dataset:
    """A store of the table alone: its columns, its locations and what it says of itself."""
    attrs: dict[str, Any] = {"patchimp_format": FORMAT, "patchimp_version": __version__}
    if targets := points.targets:
        attrs["default_target"] = targets[0] if len(targets) == 1 else targets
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


def as_wkt(crs: Any) -> str:
    """A CRS as WKT, from whatever names one."""
    import pyproj

    try:
        return pyproj.CRS.from_user_input(crs).to_wkt()
    except pyproj.exceptions.CRSError as error:
        raise PatchimpError(
            f"{crs!r} is not a known CRS. Give a code such as 'EPSG:4326', or WKT."
        ) from error


def _spatial_ref(wkt: str) -> xr.Variable:
    import rioxarray  # noqa: F401  (it registers the `rio` accessor)

    return xr.Variable((), 0, {"crs_wkt": wkt, "spatial_ref": wkt})


def _column_variables(columns: Mapping[str, pd.Series]) -> dict[str, xr.Variable]:
    variables = {}
    for name, series in columns.items():
        values = column_values(series).copy()  # pandas lends its arrays read-only
        if name in RESERVED:
            variables[free_name(name, columns)] = as_variable(values, {OWN_NAME: name})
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
