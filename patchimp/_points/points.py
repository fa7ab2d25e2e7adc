"""Read the user's points: their columns, targets, locations and CRS."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from patchimp._core.columns import ArrowTable, as_pandas, named_columns
from patchimp._core.errors import PatchimpError, warn
from patchimp._core.rows import check_same_order
from patchimp._points.coordinate_names import coordinate_pairs, find_coordinates
from patchimp._points.geometry import (
    GeometryArray,
    geometry_coordinates,
    pop_geometry,
    rows_of_other_shapes,
    written_geometry,
)
from patchimp._points.targets import (
    Columns,
    checked_target,
    coordinate_values,
    declared_codes,
    resolve_targets,
)


class CrsObject(Protocol):
    """A CRS of pyproj, rasterio or a like library."""

    def to_wkt(self) -> str: ...


# A table with one row for each point, or the path or URL of its file.
PointTable: TypeAlias = pd.DataFrame | ArrowTable | str | os.PathLike[str]
# The names of the columns that models predict, or their values.
Target: TypeAlias = str | Sequence[str] | ArrayLike | ArrowTable
# The name of the column of x or of y, or its values.
Coordinate: TypeAlias = str | ArrayLike
# A code such as "EPSG:4326" or 4326, WKT, or a library's own object.
Crs: TypeAlias = str | int | CrsObject
# The codes that mean a missing value: "auto", the same codes for all, or codes by name.
NodataCodes: TypeAlias = float | Sequence[float] | None
Nodata: TypeAlias = str | NodataCodes | Mapping[str, NodataCodes]

# What to pass in place of the containers of these packages, which cannot give any row on demand.
_REMEDY_BY_PACKAGES: dict[tuple[str, ...], str] = {
    ("scipy.sparse.",): "Pass its dense form, as from .toarray(). If a pipeline's encoder made it, "
    "pass the whole pipeline and the original table, so that each variable is one feature.",
    ("torch.utils.data.", "tensorflow.python.data.", "keras.src.trainers."): "Features are swapped "
    "between any two points, so stack all the samples into one array, which may be memory-mapped, "
    "and pass from_arrays(patches, target=...).",
    ("xgboost.", "lightgbm."): "Pass the DataFrame or the array that it was made from.",
}
_MOST_DEGREES = 360


class Points(NamedTuple):
    """A table of points that has been read and checked."""

    columns: Columns
    size: int  # how many points there are
    targets: list[str]  # the names of the target columns
    xy: np.ndarray | None  # shaped (point, 2)
    xy_columns: tuple[str | None, str | None]  # the columns that x and y came from, if they did
    crs: str | None  # as WKT
    table_index: pd.Index | None  # the index of the user's DataFrame
    targets_with_given_codes: list[str]  # those whose nodata codes the user gave


def read_points(
    table: PointTable,
    target: Target | None,
    x: Coordinate | None,
    y: Coordinate | None,
    crs: Crs | None,
    needs_locations: bool = False,
    has_index: bool = True,
    nodata: Nodata = "auto",
) -> Points:
    """Read and check a table of points, with the arguments of `from_table`.

    `extract` sets ``needs_locations``. The coordinates are then looked for if the user names none,
    and ``nodata`` applies only to the targets that it names, as the rest is for the rasters.
    ``has_index`` says whether a DataFrame's index is one that the user knows their rows by.
    """
    if (x is None) != (y is None):
        raise PatchimpError("Give both `x` and `y`, or neither.")
    table_index = table.index if has_index and isinstance(table, pd.DataFrame) else None
    check_same_order(table_index, target, "target")
    check_same_order(table_index, x, "x")
    check_same_order(table_index, y, "y")

    frame, doubt_by_column = _as_frame(table)
    if isinstance(table, str | os.PathLike):
        target, x, y = (_as_spelt_in_file(name, frame.columns) for name in (target, x, y))
    columns = named_columns(frame)
    point_count = len(frame)
    if point_count == 0:
        raise PatchimpError("The table has no rows.")
    geometry = pop_geometry(frame, columns)
    targets = resolve_targets(columns, point_count, target)
    if needs_locations and x is None and geometry is None:
        x, y, geometry = _find_locations(columns, targets)
    x_column, y_column = _column_name(x), _column_name(y)
    _report_doubts(doubt_by_column, needed_columns=[*targets, x_column, y_column])

    target_nodata = _nodata_of_targets(nodata, targets) if needs_locations else nodata
    codes_by_target = declared_codes(target_nodata, targets)
    for name in targets:
        columns[name] = checked_target(name, columns[name], codes_by_target.get(name))

    xy = None
    if x is not None and y is not None:
        x_values = coordinate_values(columns, point_count, x, "x")
        y_values = coordinate_values(columns, point_count, y, "y")
        xy = np.column_stack([x_values, y_values])
        if crs is None and geometry is not None:
            _check_crs_fits(geometry, xy, x_column)
    elif geometry is not None and (needs_locations or rows_of_other_shapes(geometry).size == 0):
        xy = geometry_coordinates(geometry)
    if crs is None and geometry is not None and xy is not None:
        crs = geometry.crs
    return Points(
        columns=columns,
        size=point_count,
        targets=targets,
        xy=xy,
        xy_columns=(x_column, y_column),
        crs=None if crs is None else as_wkt(crs),
        table_index=table_index,
        targets_with_given_codes=list(codes_by_target),
    )


def check_kind(data: object) -> None:
    """Refuse what holds data but cannot give any row or cell on demand, and say what to pass."""
    for base_class in type(data).__mro__:
        package, _, _ = base_class.__module__.rpartition(".")
        for refused_packages, remedy in _REMEDY_BY_PACKAGES.items():
            if f"{package}.".startswith(refused_packages):
                raise PatchimpError(f"A {type(data).__name__} cannot serve as data. {remedy}")


def _as_frame(table: PointTable) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the table as a DataFrame, and messages by column name.

    There is a message for each column of a file whose numbers can be read in two ways.
    """
    if isinstance(table, str | os.PathLike):
        from patchimp._points.table_files import read_table  # its libraries are slow to import

        return read_table(os.fspath(table))
    frame = as_pandas(table)
    if not isinstance(frame, pd.DataFrame):
        check_kind(frame)
        raise PatchimpError(
            f"The points must be a DataFrame or a file, not {type(frame).__name__}."
        )
    return frame, {}


def _as_spelt_in_file(argument: Any, column_names: pd.Index) -> Any:
    """Respell a column's name, or each of a list, if just one column differs only in letter case.

    Any other argument, such as the user's values, is returned as it is.
    """
    if isinstance(argument, list) and len(argument) <= len(column_names):
        return [_as_spelt_in_file(name, column_names) for name in argument]
    if not isinstance(argument, str) or argument in column_names:
        return argument
    alike_names = [name for name in column_names if str(name).casefold() == argument.casefold()]
    return alike_names[0] if len(alike_names) == 1 else argument


def _find_locations(
    columns: Columns, targets: list[str]
) -> tuple[str | None, str | None, GeometryArray | None]:
    """Return (x, y, geometry): two columns with usual names, or else a geometry written as text."""
    candidates = [name for name in columns if name not in targets]
    if not coordinate_pairs(candidates):
        geometry = written_geometry(columns)
        if geometry is not None:
            return None, None, geometry
    x_column, y_column = find_coordinates(candidates)
    return x_column, y_column, None


def _column_name(coordinate: Coordinate | None) -> str | None:
    """Return the column that the argument ``x`` or ``y`` names, or None if it holds values."""
    if coordinate is None or np.ndim(coordinate) > 0:
        return None
    return str(coordinate)


def _nodata_of_targets(nodata: Nodata, targets: list[str]) -> Nodata:
    """Pick from the ``nodata`` of `extract` the entries that name targets, and not layers.

    Without any, return "auto", which has the usual codes looked for.
    """
    if not isinstance(nodata, Mapping):
        return "auto"
    codes_by_target = {name: nodata[name] for name in targets if name in nodata}
    return codes_by_target if codes_by_target else "auto"


def _report_doubts(doubts: dict[str, str], needed_columns: list[str | None]) -> None:
    """Refuse a needed column whose numbers can be read in two ways, and warn of any other.

    ``doubts`` holds a message for each such column, by its name.
    """
    for name in needed_columns:
        if name in doubts:
            raise PatchimpError(doubts[name])
    for message in doubts.values():
        warn(f"{message} The column is kept as text.")


def _check_crs_fits(geometry: GeometryArray, xy: np.ndarray, x_column: str | None) -> None:
    """Refuse to take coordinates that look like degrees to be in the geometry's projected CRS.

    Columns of degrees stay as they are when their table's geometry is projected.
    """
    if geometry.crs is None or not geometry.crs.is_projected:
        return
    may_be_degrees = not (abs(xy) > _MOST_DEGREES).any()
    geometry_lies_beyond = (abs(geometry.total_bounds) > _MOST_DEGREES).any()
    if may_be_degrees and geometry_lies_beyond:
        raise PatchimpError(
            f"{x_column or 'x'!r} looks like longitude, but the table's geometry is projected "
            f"({geometry.crs.name}). Give the columns' own CRS, as in crs='EPSG:4326'."
        )


def as_wkt(crs: Crs) -> str:
    """Return a CRS as WKT, from whatever names one."""
    import pyproj

    if isinstance(crs, float) and float(crs).is_integer():  # as R passes an EPSG code
        crs = int(crs)
    try:
        return pyproj.CRS.from_user_input(crs).to_wkt()
    except pyproj.exceptions.CRSError as error:
        raise PatchimpError(
            f"{crs!r} is not a known CRS. Give a code such as 'EPSG:4326', or WKT."
        ) from error
