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
    geometry_coordinates,
    not_points,
    pop_geometry,
    written_geometry,
)
from patchimp._points.targets import (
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

_OTHER_KINDS: dict[tuple[str, ...], str] = {
    ("scipy.sparse.",): "Pass its dense form, as from .toarray(). If a pipeline's encoder made it, "
    "pass the whole pipeline and the original table, so that each variable is one feature.",
    ("torch.utils.data.", "tensorflow.python.data.", "keras.src.trainers."): "Features are swapped "
    "between any two points, so stack all the samples into one array, which may be memory-mapped, "
    "and pass from_arrays(patches, target=...).",
    ("xgboost.", "lightgbm."): "Pass the DataFrame or the array that it was made from.",
}


class Points(NamedTuple):
    """A table of points that has been read and checked."""

    columns: dict[str, pd.Series]
    size: int
    targets: list[str]
    xy: np.ndarray | None
    xy_columns: tuple[str | None, str | None]
    crs: str | None
    labels: pd.Index | None  # the index of a DataFrame
    declared: list[str]  # the targets whose nodata codes the user gave


def read_points(
    table: Any,
    target: Any,
    x: Any,
    y: Any,
    crs: Any,
    needs_locations: bool = False,
    has_index: bool = True,
    nodata: Any = "auto",
) -> Points:
    """Check a table, or read it from a file. Coordinate columns are guessed only if needed."""
    if (x is None) != (y is None):
        raise PatchimpError("Give both `x` and `y`, or neither.")
    doubts: dict[str, str] = {}
    index = table.index if has_index and isinstance(table, pd.DataFrame) else None
    for argument, values in (("target", target), ("x", x), ("y", y)):
        check_same_order(index, values, argument)
    table = as_pandas(table)
    if isinstance(table, str | os.PathLike):
        from patchimp._points.table_files import read_table  # its libraries are slow to import

        table, doubts = read_table(os.fspath(table))
        target, x, y = (_as_spelt(name, table.columns) for name in (target, x, y))
    elif not isinstance(table, pd.DataFrame):
        check_kind(table)
        raise PatchimpError(
            f"The points must be a DataFrame or a file, not {type(table).__name__}."
        )
    columns, size = named_columns(table), len(table)
    if size == 0:
        raise PatchimpError("The table has no rows.")
    geometry = pop_geometry(table, columns)
    targets = resolve_targets(columns, size, target)
    if x is None and geometry is None and needs_locations:
        names = [name for name in columns if name not in targets]
        geometry = None if coordinate_pairs(names) else written_geometry(columns)
        x, y = find_coordinates(names) if geometry is None else (None, None)
    x_name, y_name = (None if given is None or np.ndim(given) else str(given) for given in (x, y))
    _raise_doubts(doubts, [*targets, x_name, y_name])
    if needs_locations:  # In `extract`, all other codes are the rasters'.
        named = nodata if isinstance(nodata, Mapping) else {}
        nodata = {name: named[name] for name in targets if name in named} or "auto"
    declared = declared_codes(nodata, targets)
    for name in targets:
        columns[name] = checked_target(name, columns[name], declared.get(name))
    xy = None
    if x is not None:
        xy = np.column_stack([coordinate_values(columns, size, *v) for v in ((x, "x"), (y, "y"))])
    elif geometry is not None and (needs_locations or not_points(geometry).size == 0):
        xy = geometry_coordinates(geometry)
    if crs is None and geometry is not None and xy is not None:
        crs = geometry.crs
        if x is not None:
            _check_crs_fits(geometry, xy, x_name)
    wkt = None if crs is None else as_wkt(crs)
    return Points(columns, size, targets, xy, (x_name, y_name), wkt, index, list(declared))


def check_kind(data: Any) -> None:
    """Refuse what holds data but cannot give any row or cell on demand, and say what to pass."""
    homes = {kind.__module__.rpartition(".")[0] + "." for kind in type(data).__mro__}
    for packages, remedy in _OTHER_KINDS.items():
        if any(home.startswith(packages) for home in homes):
            raise PatchimpError(f"A {type(data).__name__} cannot serve as data. {remedy}")


def _as_spelt(name: Any, columns: pd.Index) -> Any:
    """Names as a file spells them, where one column differs from each only in letter case."""
    if isinstance(name, list) and len(name) <= len(columns):
        return [_as_spelt(each, columns) for each in name]
    if not isinstance(name, str) or name in columns:
        return name
    alike = [own for own in columns if str(own).casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def _raise_doubts(doubts: dict[str, str], needed: list[str | None]) -> None:
    """Numbers that can be read two ways stop the work if it needs them; others stay text."""
    for name in needed:
        if name in doubts:
            raise PatchimpError(doubts[name])
    for doubt in doubts.values():
        warn(f"{doubt} The column is kept as text.")


def _check_crs_fits(geometry: Any, xy: np.ndarray, x_name: str | None) -> None:
    """Columns of degrees stay as they are when their table's geometry is projected."""
    is_projected = geometry.crs is not None and geometry.crs.is_projected
    if is_projected and not (abs(xy) > 360).any() and (abs(geometry.total_bounds) > 360).any():
        raise PatchimpError(
            f"{x_name or 'x'!r} looks like longitude, but the table's geometry is projected "
            f"({geometry.crs.name}). Give the columns' own CRS, as in crs='EPSG:4326'."
        )


def as_wkt(crs: Any) -> str:
    """A CRS as WKT, from whatever names one."""
    import pyproj

    try:
        return pyproj.CRS.from_user_input(crs).to_wkt()
    except pyproj.exceptions.CRSError as error:
        raise PatchimpError(
            f"{crs!r} is not a known CRS. Give a code such as 'EPSG:4326', or WKT."
        ) from error
