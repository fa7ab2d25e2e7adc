"""Say what a store holds, and what in it deserves a second look."""

import json
import os
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import (
    channel_features,
    column,
    coordinates,
    crs_wkt,
    default_targets,
    table_columns,
)
from patchimp._core.errors import joined, listing
from patchimp._core.nodata import codes_text, stray_codes
from patchimp._points.targets import stray_row
from patchimp._store.channel_counts import Tally, tallies_of
from patchimp._store.data import as_store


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
    dropped = pd.Series([], dtype=object)
    if "dropped_reason" in store.variables:
        dropped = store["dropped_reason"].to_series()
    lines, tables = _point_lines(store, dropped), []
    for name, variable in store.variables.items():
        if variable.ndim == 4 and variable.dims[0] == "point" and variable.size:
            tables.append(_layer_table(store, str(name)))
            lines += _layer_lines(str(name), variable, tables[-1])
            lines += _extraction_lines(store, variable)
        elif variable.ndim > 1:
            lines.append(f"{name}: {' x '.join(f'{n} {dim}' for dim, n in variable.sizes.items())}")
    wrap = textwrap.TextWrapper(100, subsequent_indent="    ", break_on_hyphens=False)
    text = "\n".join(map(wrap.fill, lines))
    return Description(text, pd.concat(tables) if tables else pd.DataFrame(), dropped)


def _point_lines(store: xr.Dataset, dropped: pd.Series) -> list[str]:
    size = store.sizes["point"]
    rows = store.attrs.get("table_rows")
    lines = [f"Points: {size:,}" + (f" kept of the table's {rows:,}" if rows else "")]
    for reason, points in dropped.groupby(dropped).groups.items():
        lines.append(f"  Dropped, {reason}: {len(points):,} (point {listing(points, 5)})")
    if rows and (since := rows - len(dropped) - size) > 0:
        lines.append(f"  Left out since extraction: {since:,}")
    if wkt := crs_wkt(store):
        from patchimp._rasters.grid import crs_name

        lines.append(f"CRS: {crs_name(wkt)}")
    columns = table_columns(store)
    if columns:
        lines.append(f"Columns: {joined(list(columns))}")
    strays = [
        f"{name} ({values.iloc[row]!r})"
        for name in columns
        if store.variables[columns[name]].dtype == object
        and (row := stray_row(values := column(store, name))) is not None
    ]
    if strays:
        lines.append(f"  Text, though mostly numbers: {joined(strays)}")
    for target in default_targets(store):
        if target in columns or target in store.variables:
            lines.append(f"Target: {target}, {_target_values(column(store, target))}")
    return lines


def _target_values(values: pd.Series) -> str:
    known = values.dropna()
    if values.dtype.kind in "iuf" and len(known):
        summary = f"from {known.min():.6g} to {known.max():.6g}"
    else:
        counts = known.value_counts()
        summary = f"{len(counts)} classes: " + joined(
            [f"{k} ({n:,})" for k, n in counts.items()], 8
        )
    return f"{summary}; {len(values) - len(known):,} missing"


def _layer_table(store: xr.Dataset, array: str) -> pd.DataFrame:
    layers: dict[str, list[tuple[str, Tally]]] = {}
    features = channel_features(store, array).items()
    for (channel, feature), tally in zip(features, tallies_of(store.variables[array]), strict=True):
        layers.setdefault(feature, []).append((channel, tally))
    rows = [{"array": array, **_layer_row(layer, channels)} for layer, channels in layers.items()]
    firsts: dict[tuple[Any, ...], str] = {}
    for row, (layer, channels) in zip(rows, layers.items(), strict=True):
        tallies = [tally for _, tally in channels]
        first = firsts.setdefault(tuple(sorted((t.digest, repr(t)) for t in tallies)), layer)
        is_telling = any(tally.digest for tally in tallies) and not row["constant"]
        row["duplicate_of"] = first if first != layer and is_telling else ""
    return pd.DataFrame(rows, pd.Index(list(layers), name="layer"))


def _layer_row(layer: str, channels: list[tuple[str, Tally]]) -> dict[str, Any]:
    name, first = channels[0]
    is_categorical = len(channels) > 1 or name != layer
    is_plain = not is_categorical and first.low is not None
    return {
        "channels": len(channels),
        "categorical": is_categorical,
        "incomplete_windows": max(tally.incomplete for _, tally in channels),
        "missing_centres": max(tally.missing_centres for _, tally in channels),
        "min": first.low if is_plain else np.nan,
        "max": first.high if is_plain else np.nan,
        "empty": first.low is None,
        "constant": first.low is not None and all(t.low == t.high for _, t in channels),
        "looks_categorical": is_plain and _looks_categorical(first),
        "whole_values": len(first.codes or ()) if is_plain else 0,
    }


def _looks_categorical(tally: Tally) -> bool:
    """Whether few whole values are classes, and not a rounded quantity such as a temperature."""
    codes = tally.codes or []
    if len(codes) < 2 or codes == [0, 1]:  # That is already the channel that it would become.
        return False
    # Classes are numbered from about 1 or with wide gaps, and any two may be neighbours.
    is_gradual = tally.unit_changes > 0.8 * tally.changes
    if 0 <= codes[0] <= 2:
        return not (is_gradual and len(codes) > 5)
    return not is_gradual and codes[-1] - codes[0] >= 2 * len(codes)


def _extraction_lines(store: xr.Dataset, patches: xr.Variable) -> list[str]:
    """What `extract` decided, and the points that its grid does not tell apart."""
    xy = coordinates(store)
    if "extraction" not in patches.attrs or xy is None:
        return []
    from patchimp._rasters.grid import Grid, reproject

    decided, lines = json.loads(patches.attrs["extraction"]), []
    if masked := {layer: codes for layer, codes in decided["nodata"].items() if codes}:
        lines.append(f"  Taken as missing, besides the files' own codes: {codes_text(masked)}")
    if decided["dated"]:
        lines.append(f"  At each point's {decided['time']}: {joined(decided['dated'])}")
    grid = Grid.from_json(patches.attrs["grid"])
    rows, cols = grid.locate(*reproject(xy[:, 0], xy[:, 1], crs_wkt(store), grid.crs))
    cells = pd.DataFrame({"row": rows, "col": cols}, store["point"].values)
    targets = [
        column(store, t).notna() for t in default_targets(store) if t in table_columns(store)
    ]
    cells = cells[np.any(targets, axis=0)] if targets else cells
    shared = cells[cells.duplicated(keep=False)].sort_values(["row", "col"], kind="stable")
    if len(shared):
        lines.append(
            f"  Points that share a cell, so keep them in one fold: {len(shared):,} in "
            f"{len(shared.drop_duplicates()):,} of the cells (point {listing(shared.index, 6)})"
        )
    return lines


def _layer_lines(array: str, variable: xr.Variable, table: pd.DataFrame) -> list[str]:
    _, channels, height, width = variable.shape
    heading = f"{array}: {len(table)} layers, {channels} channels, {height} x {width} cells"
    if "cell_size" in variable.attrs:
        heading += " of {:.6g} x {:.6g}".format(*variable.attrs["cell_size"])
    findings: dict[str, list[str]] = {}
    for layer, row in table.iterrows():
        for title, text in _findings(str(layer), row).items():
            findings.setdefault(title, []).append(text)
    lines = [heading, f"  Layers: {joined(findings.pop('Layers'))}"]
    lines.append(f"  Windows with missing cells: {_gaps(table)}")
    return lines + [f"  {title}: {', '.join(texts)}" for title, texts in findings.items()]


def _gaps(table: pd.DataFrame) -> str:
    """The counts of incomplete windows, worst first. Layers with one mask share an entry."""
    layers: dict[tuple[int, int], list[str]] = {}
    for layer, row in table[table["incomplete_windows"] > 0].iterrows():
        counts = row["incomplete_windows"], row["missing_centres"]
        layers.setdefault(counts, []).append(str(layer))
    entries = [
        f"{windows:,}{f' ({centres:,} at the centre)' if centres else ''} in {joined(names)}"
        for (windows, centres), names in sorted(layers.items(), reverse=True)
    ]
    return "; ".join(entries) or "none"


def _findings(layer: str, row: pd.Series) -> dict[str, str]:
    found = {"Layers": f"{layer} ({row['channels']} classes)" if row["categorical"] else layer}
    if row["empty"]:
        found["Missing everywhere"] = layer
    if row["constant"]:
        value = "" if row["categorical"] else f" ({row['min']:.6g})"
        found["Constant, so of no use to a model"] = layer + value
    if row["looks_categorical"]:
        title = "Few whole values, so perhaps categorical (if so, list in `categorical`)"
        found[title] = f"{layer} ({row['whole_values']})"
    if row["duplicate_of"]:
        found["The same as another layer at every point"] = f"{layer} (as {row['duplicate_of']})"
    for code in (row["min"], row["max"]):
        if stray_codes([code]):
            title = "Holds a usual nodata code that its file does not declare"
            found[title] = f"{layer} ({code:.10g})"
    return found
