"""Say what a store holds, and what in it deserves a second look."""

import json
import os
import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import (
    column,
    coordinates,
    crs_wkt,
    default_targets,
    table_columns,
)
from patchimp._core.errors import joined, listing
from patchimp._core.nodata import codes_text
from patchimp._points.targets import stray_row
from patchimp._store.data import as_store
from patchimp._store.layer_findings import layer_lines, layer_table

_LINE_WIDTH = 100


@dataclass(frozen=True, repr=False, eq=False)
class Description:
    """A store's report. It prints as text; ``layers`` and ``dropped`` hold its figures."""

    text: str
    layers: pd.DataFrame
    dropped: pd.Series

    def __repr__(self) -> str:
        return self.text


def describe(store: xr.Dataset | str | os.PathLike[str]) -> Description:
    """Report a store's points, its layers' missing cells, and layers that look wrong.

    Parameters
    ----------
    store : Dataset or path
        A store on disk that `extract` wrote answers from saved counts. Any other, or a subset,
        is read once.

    Returns
    -------
    Description
        It prints as text. Its ``layers`` is a DataFrame with a row for each layer, and its
        ``dropped`` gives the reason for each dropped point.

    Examples
    --------
    >>> import numpy as np, patchimp as pi
    >>> patches = np.random.default_rng(0).normal(size=(4, 2, 3, 3))
    >>> patches[:, 0], patches[0, 1, 0, 0] = 7.5, np.nan
    >>> pi.describe(pi.from_arrays(patches, channels=["flat", "ndvi"]))
    Points: 4
    patches: 2 layers, 2 channels, 3 x 3 cells
      Layers: flat, ndvi
      Windows with missing cells: 1 in ndvi
      Constant, so of no use to a model: flat (7.5)
    """
    store = as_store(store)
    if "dropped_reason" in store.variables:
        dropped = store["dropped_reason"].to_series()
    else:
        dropped = pd.Series([], dtype=object)
    lines = _point_lines(store, dropped) + _column_lines(store)
    layer_tables = []
    for name, variable in store.variables.items():
        if variable.ndim == 4 and variable.dims[0] == "point" and variable.size:
            table = layer_table(store, str(name))
            layer_tables.append(table)
            lines += layer_lines(str(name), variable, table)
            lines += _extraction_lines(store, variable)
        elif variable.ndim > 1:
            shape = " x ".join(f"{size} {dimension}" for dimension, size in variable.sizes.items())
            lines.append(f"{name}: {shape}")
    wrapper = textwrap.TextWrapper(_LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    text = "\n".join(wrapper.fill(line) for line in lines)
    layers = pd.concat(layer_tables) if layer_tables else pd.DataFrame()
    return Description(text, layers, dropped)


def _point_lines(store: xr.Dataset, dropped: pd.Series) -> list[str]:
    """Say how many points are kept, why the others are not, and what CRS they are in.

    ``dropped`` gives the reason for each point that extraction left out, by the point's label.
    """
    point_count = store.sizes["point"]
    table_row_count = store.attrs.get("table_rows")
    heading = f"Points: {point_count:,}"
    if table_row_count:
        heading += f" kept of the table's {table_row_count:,}"
    lines = [heading]
    for reason, labels in dropped.groupby(dropped).groups.items():
        lines.append(f"  Dropped, {reason}: {len(labels):,} (point {listing(labels, most=5)})")
    if table_row_count:
        left_out_count = table_row_count - len(dropped) - point_count
        if left_out_count > 0:
            lines.append(f"  Left out since extraction: {left_out_count:,}")
    if wkt := crs_wkt(store):
        from patchimp._rasters.grid import crs_name

        lines.append(f"CRS: {crs_name(wkt)}")
    return lines


def _column_lines(store: xr.Dataset) -> list[str]:
    """Name the columns, point out stray text among numbers, and sum up each target."""
    variable_key_by_column = table_columns(store)
    lines = [f"Columns: {joined(list(variable_key_by_column))}"] if variable_key_by_column else []
    columns_with_stray_text = []
    for name, key in variable_key_by_column.items():
        if store.variables[key].dtype == object:
            texts = column(store, name)
            row = stray_row(texts)
            if row is not None:
                columns_with_stray_text.append(f"{name} ({texts.iloc[row]!r})")
    if columns_with_stray_text:
        lines.append(f"  Text, though mostly numbers: {joined(columns_with_stray_text)}")
    for target in default_targets(store):
        if target in variable_key_by_column or target in store.variables:
            lines.append(f"Target: {target}, {_target_summary(column(store, target))}")
    return lines


def _target_summary(target: pd.Series) -> str:
    """Give a target's range or the sizes of its classes, and how many values are missing."""
    known = target.dropna()
    if target.dtype.kind in "iuf" and len(known):
        summary = f"from {known.min():.6g} to {known.max():.6g}"
    else:
        classes = [f"{label} ({count:,})" for label, count in known.value_counts().items()]
        summary = f"{len(classes)} classes: {joined(classes, most=8)}"
    return f"{summary}; {len(target) - len(known):,} missing"


def _extraction_lines(store: xr.Dataset, patches: xr.Variable) -> list[str]:
    """Say what `extract` decided for these patches, and which points share a cell of their grid.

    Among the decisions, "dated" lists the layers that have steps in time, and "time" names the
    column that chose each point's step.
    """
    xy = coordinates(store)
    if "extraction" not in patches.attrs or xy is None:
        return []
    decisions = json.loads(patches.attrs["extraction"])
    lines = []
    if masked_codes := {layer: codes for layer, codes in decisions["nodata"].items() if codes}:
        lines.append(
            f"  Taken as missing, besides the files' own codes: {codes_text(masked_codes)}"
        )
    if decisions["dated"]:
        lines.append(f"  At each point's {decisions['time']}: {joined(decisions['dated'])}")
    shared_cells = _points_sharing_cells(store, xy, patches.attrs["grid"])  # a row for each point
    if len(shared_cells):
        cell_count = len(shared_cells.drop_duplicates())
        lines.append(
            f"  Points that share a cell, so keep them in one fold: {len(shared_cells):,} in "
            f"{cell_count:,} of the cells (point {listing(shared_cells.index, most=6)})"
        )
    return lines


def _points_sharing_cells(store: xr.Dataset, xy: np.ndarray, grid_json: str) -> pd.DataFrame:
    """Return the ``row`` and ``col`` on the grid of each point that shares its cell with another.

    The table is indexed by the points' labels, and sorted by cell. ``xy`` is shaped (point, 2), in
    the store's CRS. If the store has targets, a point without any is left out, as no fold has it.
    """
    from patchimp._rasters.grid import Grid, reproject

    grid = Grid.from_json(grid_json)
    x, y = reproject(xy[:, 0], xy[:, 1], crs_wkt(store), grid.crs)
    rows, cols = grid.locate(x, y)
    cells = pd.DataFrame({"row": rows, "col": cols}, index=store["point"].values)
    targets = [name for name in default_targets(store) if name in table_columns(store)]
    if targets:
        has_target = np.any([column(store, name).notna() for name in targets], axis=0)
        cells = cells[has_target]
    return cells[cells.duplicated(keep=False)].sort_values(["row", "col"], kind="stable")
