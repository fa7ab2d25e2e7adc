"""Find what a store holds among the rasters, by name."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import channel_features, coordinates, crs_wkt
from patchimp._core.errors import PatchimpError, listing
from patchimp._extraction.layers import Layers, reopen_layers
from patchimp._inputs.parts import Part, read_parts
from patchimp._maps.patches import Patches
from patchimp._rasters.grid import Grid, reproject
from patchimp._rasters.raster import Raster
from patchimp._rasters.sources import open_rasters
from patchimp._rasters.stack import align
from patchimp._store.layout import MAIN_ARRAY

_POINTS_COMPARED = 64


def matched_patches(store: xr.Dataset, part: Part, rasters: Any, time: Any) -> Patches:
    """The way to cut a part of the store from the rasters, as it was cut for the store."""
    if part.axis != 1 or len(part.shape) != 2 or part.shape[0] != part.shape[1]:
        raise PatchimpError(
            f"A model takes {part.source!r}, which is not an array of square patches, so it "
            "cannot be cut from rasters. Map a model of patches and columns."
        )
    array, layers = store[part.source], list(dict.fromkeys(part.feature_of.values()))
    rasters = rasters_of(store, part.source, rasters)
    is_recorded = "extraction" in array.attrs
    record = array.attrs if is_recorded else _guessed_record(store, part, rasters)
    if (dated := dated_layers(store, part)) and time is None:
        raise PatchimpError(
            f"{listing(dated)} changes with time, and a map shows one date. Choose it, as in "
            "time='2020-06-01' or time=2020."
        )
    patches = Patches(reopen_layers(record, layers, rasters, time), part.channels, part.shape[0])
    if not is_recorded:
        _check_same(store, part, patches)
    return patches


def rasters_of(store: xr.Dataset, array: str, rasters: Any) -> Any:
    """Layers of one name on two grids are told apart by a mapping from each array to its own."""
    arrays = {name for name, variable in store.variables.items() if variable.ndim > 1}
    is_by_array = isinstance(rasters, Mapping) and array in rasters and set(rasters) <= arrays
    return rasters[array] if is_by_array else rasters


def dated_layers(store: xr.Dataset, part: Part) -> list[str]:
    decided = json.loads(store[part.source].attrs.get("extraction", "{}"))
    return [layer for layer in decided.get("dated", ()) if layer in part.feature_of.values()]


def matched_columns(
    store: xr.Dataset, values: Mapping[str, Any], rasters: Any, rows: np.ndarray
) -> list[Patches]:
    """The way to read columns, given for some rows, from layers of their names. Finest first."""
    rasters = rasters_of(store, MAIN_ARRAY, rasters)
    owners = {layer: raster for raster in open_rasters(rasters) for layer in raster.layers}
    grid_of = {layer: raster.grid for layer, raster in owners.items()}
    usable = [name for name, own in values.items() if name in grid_of and _holds_numbers(own)]
    if lacking := [name for name in values if name not in usable]:
        example = pd.Series(values[lacking[0]]).iloc[:1].tolist()[0]
        raise PatchimpError(
            f"The models take the columns {listing(lacking)}, which no raster gives. Give each one "
            f"value for the whole map, as in constants={{{lacking[0]!r}: {example!r}}}; or, for "
            "numbers, add a raster of that name."
        )
    found = []
    for grid in sorted(dict.fromkeys(map(grid_of.__getitem__, values)), key=_cell_area):
        names = [name for name in values if grid_of[name] == grid]
        layers = reopen_layers(_record([owners[names[0]]], {}, False, names), names, rasters)
        found.append(Patches(layers, names, 1))
        if coordinates(store) is not None:
            _check_alike(store, {name: values[name] for name in names}, found[-1], rows)
    return found


def _holds_numbers(values: Any) -> bool:
    return pd.api.types.is_numeric_dtype(getattr(values, "categories", values))


def _cell_area(grid: Grid) -> float:
    metres = 111_000 if grid.in_degrees else 1
    return abs(grid.affine[0] * grid.affine[4]) * metres**2


def _check_alike(store: xr.Dataset, values: Mapping[str, Any], patches: Patches, at: Any) -> None:
    read = _at_points(store, patches, at[:_POINTS_COMPARED])[:, :, 0, 0]
    for (name, column), cells in zip(values.items(), read.T, strict=True):
        column = np.asarray(column, float)
        gaps = np.abs(column[: len(cells)] - cells)
        # Loosely, as the table's values may have been rounded or interpolated.
        if np.mean(gaps > np.nanstd(column) / 2 + 1e-4 * np.abs(cells)) > 0.5:
            raise PatchimpError(
                f"At the store's points, the layer {name!r} does not hold the values of the "
                "column of that name. Pass the raster that the column was taken from, in the "
                "same units, or give the column one value in `constants`."
            )


def _guessed_record(store: xr.Dataset, part: Part, rasters: Any) -> dict[str, Any]:
    """For patches that do not say how they were cut. Their channels' names tell the classes."""
    if coordinates(store) is None:
        raise _unrecorded(part, "its points have no locations at which to compare them")
    classes: dict[str, list[int]] = {}
    for channel, layer in channel_features(store, part.source).items():
        if (code := channel.removeprefix(f"{layer}_")) != channel and code.lstrip("-").isdigit():
            classes.setdefault(layer, []).append(int(code))
        elif channel != layer and channel in part.feature_of:
            raise _unrecorded(part, f"its channel {channel!r} is no layer or class of one")
    attrs = store[part.source].attrs
    warped = set(json.loads(attrs.get("warped", "[]")))
    layers = list(json.loads(attrs.get("sources", "{}")) or part.feature_of.values())
    # Any layer that was not warped may have given the grid, and with it the edges of all.
    opened = open_rasters(rasters)
    own = [raster for raster in opened if (set(raster.layers) - warped).intersection(layers)]
    if warped.issuperset(layers) or (warped and len({r.grid.upright() for r in own}) > 1):
        raise _unrecorded(part, "the grid that its layers were warped onto is not known")
    return _record(own or opened[:1], classes, bool(warped), layers)  # an absent one is named later


def _record(own: list[Raster], classes: Any, is_framed: bool, layers: list[str]) -> dict[str, Any]:
    """For some layers on the grid of these rasters, with no nodata codes but their files' own."""
    stack = replace(align(own, None, classes), is_framed=is_framed)
    return Layers(stack, classes, {layer: [] for layer in stack.layers}, None, layers).record()


def _check_same(store: xr.Dataset, part: Part, patches: Patches) -> None:
    rows = np.unique(np.linspace(0, store.sizes["point"] - 1, _POINTS_COMPARED).astype(int))
    [stored] = read_parts(store, [part], rows)
    same = np.isclose(_at_points(store, patches, rows), stored, 1e-4, 0, equal_nan=True)
    if differing := np.array(part.channels)[~same.all(axis=(0, 2, 3))].tolist():
        raise _unrecorded(part, f"at its points these rasters give other {listing(differing)}")


def _at_points(store: xr.Dataset, patches: Patches, rows: np.ndarray) -> np.ndarray:
    xy: Any = coordinates(store)
    crs = crs_wkt(store)
    grid = patches.layers.stack.grid
    return patches.cut(*grid.locate(*reproject(xy[rows, 0], xy[rows, 1], crs, grid.crs)))


def _unrecorded(part: Part, why: str) -> PatchimpError:
    return PatchimpError(
        f"The store's {part.source!r} does not record how it was cut from rasters, and {why}. "
        "Make a new store from these rasters with `extract`, and check the model on it."
    )
