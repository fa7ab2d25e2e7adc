"""Find what a store holds among the rasters, by name."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import channel_features, coordinates, crs_wkt
from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._extraction.classes import Classes
from patchimp._extraction.layers import Layers, Record, reopen_layers
from patchimp._inputs.parts import Part, read_parts, stored_values
from patchimp._maps.columns import LayerColumn
from patchimp._maps.comparison import ROUNDING, Comparison
from patchimp._maps.grids import map_stack, patch_grid, rough_cell_area
from patchimp._maps.patches import PatchCutter
from patchimp._rasters.dates import Date
from patchimp._rasters.grid import Pair, reproject
from patchimp._rasters.raster import Raster
from patchimp._rasters.sources import Rasters, layers_of, open_rasters
from patchimp._rasters.stack import Stack, align
from patchimp._store.layout import MAIN_ARRAY

_POINTS_COMPARED = 48


class _Points(NamedTuple):
    positions: np.ndarray  # in the store
    rows: np.ndarray
    cols: np.ndarray  # of their cells on a grid


class Match(NamedTuple):
    """The rasters that give one array of the store, or those of its columns that share a grid."""

    cutter: PatchCutter
    stack: Stack
    """The grid and the extent that a map of them would have."""
    dated_layers: list[str]
    """The layers that change with time."""


class Matcher:
    """Finds the arrays and columns of one store among the rasters that a map is given.

    The layers that ``rasters`` lacks are looked for in ``earlier_rasters``, if there are any.
    """

    def __init__(
        self,
        store: xr.Dataset,
        rasters: Rasters,
        earlier_rasters: Rasters | None,
        time: Date | None,
    ) -> None:
        """Keep what a map is given. ``time`` is its date, for the layers that are cubes.

        In a map of change, the layers that ``rasters`` lacks come from ``earlier_rasters``.
        """
        self._store, self._time = store, time
        self._rasters, self._earlier_rasters = rasters, earlier_rasters

    @cached_property
    def _point_xy(self) -> Pair | None:
        """The x and y of the store's points, if it has them."""
        xy = coordinates(self._store)
        return None if xy is None else (xy[:, 0], xy[:, 1])

    def array(self, part: Part) -> Match:
        """Find the way to cut a part of an array from the rasters, as it was cut for the store.

        The array's record says how that was. Without one it is guessed, and the guess is checked.
        """
        if part.axis != 1 or len(part.shape) != 2 or part.shape[0] != part.shape[1]:
            raise PatchimpError(
                f"A model takes {part.source!r}, which is not an array of square patches, so it "
                "cannot be cut from rasters. Map a model of patches and columns."
            )
        record = Record.from_attrs(self._store[part.source].attrs)
        given_rasters = self._open(
            part.source, keeps_time_axis=record is not None and record.date_column is not None
        )
        if record is not None:
            return self._match_by_record(part, record, given_rasters)
        match = self._match_by_record(
            part, self._guessed_record(part, given_rasters), given_rasters
        )
        self._check_guess(part, match.cutter)
        return match

    def columns(self, keys: Mapping[str, str]) -> tuple[list[Match], dict[str, LayerColumn]]:
        """Find the layers for some columns, given by their names and their keys in the store.

        Return a match for each grid, the finest first, and each column by its name. A match cuts
        the layers of one grid. Its record says how, as a store's would.
        """
        if not keys:
            return [], {}
        raster_of_layer = layers_of(self._open(MAIN_ARRAY, keeps_time_axis=False))
        columns = {}
        for name, key in keys.items():
            column = LayerColumn.of(key, stored_values(self._store, key))
            if column is not None and name in raster_of_layer:
                columns[name] = column
        self._refuse_absent_columns({name: keys[name] for name in keys if name not in columns})

        matches = []
        grids = dict.fromkeys(raster_of_layer[name].grid for name in columns)
        for grid in sorted(grids, key=rough_cell_area):
            names = [name for name in columns if raster_of_layer[name].grid == grid]
            needed = list(dict.fromkeys(raster_of_layer[name] for name in names))
            record = _plain_record(
                needed[:1], classes={}, is_clipped_to_grid=False, auto_nodata_layers=names
            )
            layers = reopen_layers(record, needed, record.grid, is_clipped_to_grid=False)
            matches.append(
                Match(PatchCutter(layers, names, window=1), layers.stack, dated_layers=[])
            )
        return matches, columns

    def array_comparison(self, part: Part, match: Match) -> Comparison | None:
        """Read an array's centres at a few of the store's points, to compare with the rasters.

        ``match`` cuts that array from them. Return None if no point lies on them. The values should
        be exactly equal if the store's record shows the same grid and no less warping.
        """
        stack = match.cutter.layers.stack
        points = self._points_on(stack)
        if not points.positions.size:
            return None
        [stored] = read_parts(self._store, [part.centre()], points.positions)
        record = Record.from_attrs(self._store[part.source].attrs)
        should_be_equal = (
            record is not None
            and record.grid.offset_of(stack.grid) is not None
            and set(stack.warped_layers) <= set(record.warped_layers)
        )
        return Comparison(
            points.rows, points.cols, stored[:, :, 0, 0], should_be_equal, match.dated_layers
        )

    def column_comparison(
        self, columns: Mapping[str, LayerColumn], match: Match
    ) -> Comparison | None:
        """Read some columns at a few of the store's points, to compare with the rasters.

        ``match`` cuts the layers of their names. Return None if no point lies on them.
        """
        points = self._points_on(match.stack)
        if not points.positions.size:
            return None
        stored = []
        for name in match.cutter.channels:
            values = stored_values(self._store, columns[name].key)[points.positions]
            stored.append(columns[name].as_numbers(values))
        # A table's values may have been rounded or interpolated.
        return Comparison(
            points.rows,
            points.cols,
            np.column_stack(stored),
            should_be_equal=False,
            dated_layers=[],
        )

    def _open(self, array: str, keeps_time_axis: bool) -> list[Raster]:
        """Open the rasters that are meant for one array of the store.

        In a map of change, the earlier rasters give the layers that the later ones lack. With
        ``keeps_time_axis``, a cube's times are steps of one layer, and not a layer each.
        """
        opened = open_rasters(self._meant_for(array, self._rasters), keeps_time_axis)
        if self._earlier_rasters is None:
            return opened
        earlier = open_rasters(self._meant_for(array, self._earlier_rasters), keeps_time_axis)
        _warn_of_unmatched(set(layers_of(opened)), set(layers_of(earlier)))
        return opened + _without_layers(earlier, set(layers_of(opened)))

    def _meant_for(self, array: str, rasters: Rasters) -> Rasters:
        """Pick an array's rasters, if they are given by array to tell layers of one name apart."""
        arrays = {name for name, variable in self._store.variables.items() if variable.ndim > 1}
        if isinstance(rasters, Mapping) and array in rasters and set(rasters) <= arrays:
            return rasters[array]
        return rasters

    def _match_by_record(self, part: Part, record: Record, given_rasters: list[Raster]) -> Match:
        """Prepare to cut a part from the rasters, as ``record`` says the store's was."""
        wanted = list(dict.fromkeys(part.feature_of.values()))
        dated_layers = [layer for layer in record.dated_layers if layer in wanted]
        if dated_layers and self._time is None:
            raise PatchimpError(
                f"{listing(dated_layers)} changes with time, and a map shows one date. Choose it, "
                "as in time='2020-06-01' or time=2020."
            )
        needed, window = _rasters_holding(wanted, given_rasters), part.shape[0]
        stack = map_stack(record, given_rasters, needed, self._point_xy)
        grid = patch_grid(record.grid, stack, window)
        layers = reopen_layers(record, needed, grid, record.is_clipped_to_grid, self._time)
        return Match(PatchCutter(layers, part.channels, window), stack, dated_layers)

    def _refuse_absent_columns(self, keys: Mapping[str, str]) -> None:
        """Refuse any columns that no raster gives, given as their keys in the store by name."""
        if not keys:
            return
        name, key = next(iter(keys.items()))
        [example] = pd.Series(stored_values(self._store, key)[:1]).tolist()
        raise PatchimpError(
            f"The models take the columns {listing(keys)}, which no raster gives. Give each one "
            f"value for the whole map, as in constants={{{name!r}: {example!r}}}; or, for "
            "numbers and class codes, add a raster of that name."
        )

    def _guessed_record(self, part: Part, given_rasters: list[Raster]) -> Record:
        """Guess how patches without a record were cut. Their channels' names tell the classes.

        ``part.source`` is the name of their array in the store.
        """
        if self._point_xy is None:
            raise _unrecorded(part, "its points have no locations at which to compare them")
        classes: dict[str, list[int]] = {}
        for channel, layer in channel_features(self._store, part.source).items():
            code = channel.removeprefix(f"{layer}_")
            if code != channel and code.lstrip("-").isdigit():
                classes.setdefault(layer, []).append(int(code))
            elif channel != layer and channel in part.feature_of:
                raise _unrecorded(part, f"its channel {channel!r} is no layer or class of one")

        attrs = self._store[part.source].attrs
        warped = set(json.loads(attrs.get("warped", "[]")))
        layers = list(json.loads(attrs.get("sources", "{}")) or part.feature_of.values())
        # Any layer that was not warped may have given the grid, and with it the edges of all.
        never_warped = set(layers) - warped
        unwarped_rasters = [
            raster for raster in given_rasters if never_warped.intersection(raster.layers)
        ]
        grids = {raster.grid.north_up() for raster in unwarped_rasters}
        if not never_warped or (warped and len(grids) > 1):
            raise _unrecorded(part, "the grid that its layers were warped onto is not known")
        # If there is none, any will do, as `_match_by_record` then refuses the absent layers.
        return _plain_record(
            unwarped_rasters or given_rasters[:1],
            classes,
            is_clipped_to_grid=bool(warped),
            auto_nodata_layers=layers,
        )

    def _check_guess(self, part: Part, cutter: PatchCutter) -> None:
        """Refuse rasters that do not give the very patches of the store at its points."""
        points = self._points_on(cutter.layers.stack)
        if not points.positions.size:
            raise _unrecorded(part, "none of its points lies on these rasters")
        [stored] = read_parts(self._store, [part], points.positions)
        cut = cutter.cut(points.rows, points.cols)
        is_same = np.isclose(cut, stored, rtol=ROUNDING, atol=0, equal_nan=True)
        differing = np.array(part.channels)[~is_same.all(axis=(0, 2, 3))]
        if differing.size:
            raise _unrecorded(part, f"at its points these rasters give other {listing(differing)}")

    def _points_on(self, stack: Stack) -> _Points:
        """Choose a few points on the rasters: their positions in the store, then rows and cols."""
        x, y = self._point_xy or (np.empty(0), np.empty(0))
        x, y = reproject(x, y, crs_wkt(self._store), stack.grid.crs)
        positions = np.flatnonzero(stack.holds(x, y))
        positions = positions[:: len(positions) // _POINTS_COMPARED + 1]
        return _Points(positions, *stack.grid.locate(x[positions], y[positions]))


def _warn_of_unmatched(later: set[str], earlier: set[str]) -> None:
    """Name the later layers that may be misnamed, as their earlier ones would then stand in."""
    if later - earlier and earlier - later:
        warn(
            f"The layers {listing(sorted(later - earlier))} are not among those of `before`, so "
            f"they are not used, and {listing(sorted(earlier - later))} count as unchanged. Give "
            "each later layer the name of the one that it replaces."
        )


def _without_layers(rasters: list[Raster], unwanted: set[str]) -> list[Raster]:
    """Leave some layers out. One that shares its file with others is only renamed."""
    kept = []
    for raster in rasters:
        if not unwanted.issuperset(raster.layers):
            names = [f"{name} (replaced)" if name in unwanted else name for name in raster.layers]
            kept.append(replace(raster, layers=names))
    return kept


def _rasters_holding(layers: list[str], rasters: list[Raster]) -> list[Raster]:
    """Return the rasters that hold some layers. They keep their other bands."""
    raster_of_layer = layers_of(rasters)
    if absent := [layer for layer in layers if layer not in raster_of_layer]:
        raise PatchimpError(
            f"The rasters lack the layers {listing(absent)}; they have "
            f"{listing(raster_of_layer, 20)}. Pass those that the store was extracted from, or "
            "name them with a mapping."
        )
    return list(dict.fromkeys(raster_of_layer[layer] for layer in layers))


def _plain_record(
    rasters: list[Raster], classes: Classes, is_clipped_to_grid: bool, auto_nodata_layers: list[str]
) -> Record:
    """Describe how to cut layers on these rasters' grid, with only their files' nodata codes.

    ``auto_nodata_layers`` is the layers in which to look for stray codes.
    """
    stack = align(rasters, like=None, categorical=classes)
    stack = replace(stack, is_clipped_to_grid=is_clipped_to_grid)
    no_added_codes: dict[str, list[float]] = {layer: [] for layer in stack.layer_names}
    layers = Layers(
        stack, classes, no_added_codes, date_column=None, auto_nodata_layers=auto_nodata_layers
    )
    return layers.record()


def _unrecorded(part: Part, why: str) -> PatchimpError:
    """Return the error for patches that cannot be cut again. ``why`` ends its first sentence."""
    return PatchimpError(
        f"The store's {part.source!r} does not record how it was cut from rasters, and {why}. "
        "Make a new store from these rasters with `extract`, and check the model on it."
    )
