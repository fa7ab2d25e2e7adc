"""What the models read at any cells of a map: just what they would read at a point there."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.columns import crs_wkt
from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._inputs.parts import Part, StoredValues, read_parts
from patchimp._inputs.pool import StoreArrays
from patchimp._maps.area import Area
from patchimp._maps.columns import ColumnOrigins, LayerColumn, in_dtype
from patchimp._maps.comparison import Comparison
from patchimp._maps.grids import lie_apart
from patchimp._maps.matching import Matcher
from patchimp._maps.patches import PatchCutter
from patchimp._rasters.dates import Date
from patchimp._rasters.grid import Grid, reproject
from patchimp._rasters.sources import Rasters
from patchimp._rasters.stack import Stack
from patchimp._rasters.warping import WarpedRaster

NO_GAP = -1
PAST = "before/"  # starts the keys of a cell's earlier values, among its present ones
_MOST_TRIES_FOR_A_CELL = 64  # of a sample, as most cells may be blank
_SPARE_TRIES = 1.2


class CellBatch(NamedTuple):
    """Some cells of a tile, with what the models read there.

    A flat cell is a cell's number in its tile or area, counted row after row.
    """

    tile_cell_count: int
    """How many of the tile's cells the batch accounts for, with those that it leaves out."""
    flat_cells: np.ndarray
    values: StoreArrays
    gap_layers: np.ndarray
    """For each cell, the number of a layer that has a gap in its patches, or NO_GAP."""
    flat_cells_left_out: np.ndarray
    """The cells that are left out for want of a required layer, though they have others."""
    lacking_layers: np.ndarray
    """For each of those, the number of a layer that it lacks."""

    @classmethod
    def blank(cls, tile_cell_count: int) -> "CellBatch":
        """Return a batch with no cell to map, which accounts for so many of its tile's cells."""
        nothing = np.empty(0, np.intp)
        return cls(tile_cell_count, nothing, {}, nothing, nothing, nothing)

    @property
    def has_no_gap(self) -> np.ndarray:
        """Whether the rasters give all of each cell's patches."""
        return self.gap_layers == NO_GAP


@dataclass(frozen=True, eq=False)
class Covariates:
    """Each array or column comes from the rasters, from a cell's location, or from a constant.

    All are known by their keys in the store, unless a field says otherwise.
    """

    covers: Mapping[str, Part]
    stack: Stack
    """The grid and the extent of the map."""
    array_cutters: Mapping[str, PatchCutter]
    array_dtypes: Mapping[str, np.dtype]
    column_cutters: list[PatchCutter]
    """The single cells of the layers that are read as columns, for each of their grids."""
    column_of_layer: Mapping[str, LayerColumn]
    axis_of_column: Mapping[str, str]
    """The columns that hold a coordinate, each with "x" or "y"."""
    store_crs: str | None
    constants: Mapping[str, StoredValues]  # each as a column of one row
    time: Date | None
    is_dated: bool
    is_channel_required: np.ndarray
    """Whether every training point has each channel of `patch_cutters`, so a cell needs it too."""
    comparisons: list[Comparison | None]  # for each of `patch_cutters`
    past: "Covariates | None" = None
    """For a map of change: the same at the earlier time, which every cell then has as well."""

    @classmethod
    def of(
        cls,
        store: xr.Dataset,
        covers: Mapping[str, Part],
        training_rows: np.ndarray,
        rasters: Rasters,
        *,
        constants: Mapping[str, Any] | None,
        time: Date | None,
        earlier_rasters: Rasters | None = None,
        compare: bool = True,
    ) -> "Covariates":
        """Find the parts of a store that the models read among the rasters.

        In a map of change, layers that ``rasters`` lacks come from ``earlier_rasters``. A match is
        the rasters of one array or, among ``tables``, of the columns that share a grid. With
        ``compare``, the store's values at a few points are kept for `warn_of_differences`.
        """
        matcher = Matcher(store, rasters, earlier_rasters, time)
        arrays = {key: matcher.array(part) for key, part in covers.items() if not part.is_column}
        origins = ColumnOrigins.of(store, covers, constants)
        tables, columns = matcher.columns(origins.layers)  # a list of matches, and a dict by name
        matches = [*arrays.values(), *tables]
        if not matches:
            raise PatchimpError(
                "The models read no layer of the rasters, so nothing can be mapped."
            )
        raster_parts = [covers[key] for key in arrays]
        for table in tables:
            raster_parts += [covers[columns[layer].key] for layer in table.cutter.channels]
        comparisons: list[Comparison | None] = [None] * len(matches)
        if compare:
            comparisons = [matcher.array_comparison(covers[key], arrays[key]) for key in arrays]
            comparisons += [matcher.column_comparison(columns, table) for table in tables]
        covariates = cls(
            covers=covers,
            stack=matches[0].stack,
            array_cutters={key: match.cutter for key, match in arrays.items()},
            array_dtypes={key: store[key].dtype for key in arrays},
            column_cutters=[match.cutter for match in tables],
            column_of_layer=columns,
            axis_of_column=origins.axes,
            store_crs=crs_wkt(store),
            constants=origins.constants,
            time=time,
            is_dated=any(match.dated_layers for match in matches),
            is_channel_required=_never_missing(store, raster_parts, training_rows),
            comparisons=comparisons,
        )
        covariates._refuse_layers_apart()
        return covariates

    @property
    def patch_cutters(self) -> list[PatchCutter]:
        """The cutter of each array of patches, then of each grid's layers that are columns."""
        return [*self.array_cutters.values(), *self.column_cutters]

    @property
    def layers(self) -> list[str]:
        """The layers that the models read. A `CellBatch` numbers them in this order."""
        return list(dict.fromkeys(self._channel_layers))

    @property
    def cells_per_batch(self) -> int:
        """How many cells' patches fit in the memory of a batch."""
        cell_bytes = sum(cutter.cell_bytes * cutter.window**2 for cutter in self.patch_cutters)
        return max(BATCH_BYTES // cell_bytes, 1)

    def warn_of_differences(self) -> None:
        """Name the layers that disagree with the store at its points, as other units would."""
        differing = []
        for cutter, comparison in zip(self.patch_cutters, self.comparisons, strict=True):
            if comparison is not None:
                differing += comparison.differing_layers(cutter)
        if differing:
            warn(
                f"At the store's own points, the rasters give other values of {listing(differing)} "
                "than the store holds. Unless you mean to map other conditions, check that they "
                "are the right files, in the units that the models learned."
            )

    def channels_of(self, layers: Collection[str]) -> list[str]:
        """Name the channels that the models read from some layers."""
        channels = [channel for cutter in self.patch_cutters for channel in cutter.channels]
        return list(compress(channels, [layer in layers for layer in self._channel_layers]))

    def batches(self, tile: Area, size: int) -> Iterator[CellBatch]:
        """Read a tile, and yield its cells in batches of at most ``size``."""
        flat_cells = tile.flat_cells_in_mask()
        if len(flat_cells) < tile.size:
            yield CellBatch.blank(tile.size - len(flat_cells))
        if len(flat_cells):
            yield from self._batches_of(tile, flat_cells, size)

    def sample(self, area: Area, count: int, generator: np.random.Generator) -> StoreArrays:
        """Return the values of up to ``count`` random cells that are mapped; or {} if none is."""
        flat_candidates = area.random_flat_cells(_MOST_TRIES_FOR_A_CELL * count, generator)
        batches: list[CellBatch] = []
        tried_count = kept_count = 0
        while kept_count < count and tried_count < len(flat_candidates):
            # Each read may pass over all the rasters, so it tries enough cells to be the last.
            fraction_kept = (kept_count + 1) / (tried_count + 1)
            trial_count = ceil(_SPARE_TRIES * (count - kept_count) / fraction_kept)
            flat_cells = np.sort(flat_candidates[tried_count : tried_count + trial_count])
            for batch_slice in even_slices(len(flat_cells), self.cells_per_batch):
                batches += self._batches_of(area, flat_cells[batch_slice], self.cells_per_batch)
            tried_count += len(flat_cells)
            kept_count = sum(len(batch.flat_cells) for batch in batches)
        if not kept_count:
            return {}
        kept_flat_cells = np.concatenate([batch.flat_cells for batch in batches])
        in_random_order = np.argsort(
            pd.Index(flat_candidates[:tried_count]).get_indexer(pd.Index(kept_flat_cells))
        )
        return {
            key: _joined([batch.values[key] for batch in batches])[in_random_order[:count]]
            for key in batches[0].values
        }

    @cached_property
    def _channel_layers(self) -> list[str]:
        """The layer of each channel that the models read from rasters, in the cutters' order."""
        return [
            layer for cutter in self.patch_cutters for layer in cutter.layer_of_channel.values()
        ]

    @cached_property
    def _layer_numbers(self) -> np.ndarray:
        """The position in `layers` of each channel's layer, in the cutters' order."""
        return pd.Index(self.layers).get_indexer(pd.Index(self._channel_layers))

    def _batches_of(self, area: Area, flat_cells: np.ndarray, size: int) -> Iterator[CellBatch]:
        """Yield some cells of an area in batches of at most ``size``, with their past if any."""
        batches = self._present_batches(area, flat_cells, size)
        if self.past is None:
            return batches
        return map(self._with_past, batches, self.past._present_batches(area, flat_cells, size))

    def _with_past(self, now: CellBatch, before: CellBatch) -> CellBatch:
        """Join the present and the past batch of the same cells. Either may leave a cell out.

        ``gap_layers`` numbers a layer with a gap in each kept cell's patches. ``lacking_layers``
        numbers a required layer that each of the ``flat_cells_left_out`` lacks.
        """
        assert self.past is not None
        # This turns the past's numbers of layers into ours, and its last entry keeps NO_GAP.
        our_layer_numbers = np.array([*map(self.layers.index, self.past.layers), NO_GAP])
        had_values = np.isin(now.flat_cells, before.flat_cells)  # a mask of the present cells
        has_values = np.isin(before.flat_cells, now.flat_cells)  # a mask of the past cells
        values = {key: array[had_values] for key, array in now.values.items()}
        values |= {PAST + key: array[has_values] for key, array in before.values.items()}
        gap_layers = now.gap_layers[had_values]
        past_gap_layers = our_layer_numbers[before.gap_layers[has_values]]
        return CellBatch(
            tile_cell_count=now.tile_cell_count,
            flat_cells=now.flat_cells[had_values],
            values=values,
            gap_layers=np.where(gap_layers == NO_GAP, past_gap_layers, gap_layers),
            flat_cells_left_out=np.concatenate(
                [before.flat_cells_left_out, now.flat_cells_left_out]
            ),
            lacking_layers=np.concatenate(
                [our_layer_numbers[before.lacking_layers], now.lacking_layers]
            ),
        )

    def _present_batches(
        self, area: Area, flat_cells: np.ndarray, size: int
    ) -> Iterator[CellBatch]:
        """Yield some cells of an area in batches of at most ``size``, without their past."""
        readers = [
            cutter.slice_reader(*cutter.locate(area, flat_cells)) for cutter in self.patch_cutters
        ]
        for batch_slice in even_slices(len(flat_cells), size):
            patches_by_cutter = [read(batch_slice) for read in readers]
            yield self._batch(area, flat_cells[batch_slice], patches_by_cutter)

    def _batch(
        self, area: Area, flat_cells: np.ndarray, patches_by_cutter: list[np.ndarray]
    ) -> CellBatch:
        """Make a batch of some cells, without those that are empty or lack a required channel.

        ``patches_by_cutter`` has the (cell, channel, row, col) patches. A channel is required if
        every training point has it. The batch numbers the layer at fault in each cell.
        """
        is_missing = [np.isnan(patches) for patches in patches_by_cutter]  # a mask for each cutter
        if not any(missing.any() for missing in is_missing):
            values = self._values(area, flat_cells, patches_by_cutter)
            gap_layers = np.full(len(flat_cells), NO_GAP)
            return CellBatch.blank(len(flat_cells))._replace(
                flat_cells=flat_cells, values=values, gap_layers=gap_layers
            )

        # Both are (cell, channel).
        has_gap = np.hstack([missing.any(axis=(2, 3)) for missing in is_missing])
        lacks_centre = np.hstack([_centres(missing) for missing in is_missing])
        is_empty = lacks_centre.all(axis=1)
        lacking_layers = self._first_layer(lacks_centre & self.is_channel_required)
        is_lacking = (lacking_layers != NO_GAP) & ~is_empty
        is_kept = ~is_empty & ~is_lacking
        if not is_kept.all():
            patches_by_cutter = [patches[is_kept] for patches in patches_by_cutter]
        return CellBatch(
            tile_cell_count=len(flat_cells),
            flat_cells=flat_cells[is_kept],
            values=self._values(area, flat_cells[is_kept], patches_by_cutter),
            gap_layers=self._first_layer(has_gap[is_kept]),
            flat_cells_left_out=flat_cells[is_lacking],
            lacking_layers=lacking_layers[is_lacking],
        )

    def _first_layer(self, is_marked: np.ndarray) -> np.ndarray:
        """Return the number of each cell's first layer that (cell, channel) marks, or NO_GAP."""
        first_layers = self._layer_numbers[is_marked.argmax(axis=1)]
        return np.where(is_marked.any(axis=1), first_layers, NO_GAP)

    def _values(
        self, area: Area, flat_cells: np.ndarray, patches_by_cutter: list[np.ndarray]
    ) -> StoreArrays:
        """Return each array and column at some cells, in the type that it has in the store.

        ``patches_by_cutter`` has the (cell, channel, row, col) patches of each array, then of
        the layers that are columns. ``axis_of_column`` says which columns hold "x" or "y".
        """
        of_arrays = patches_by_cutter[: len(self.array_cutters)]
        of_columns = patches_by_cutter[len(self.array_cutters) :]
        values = {}
        for (key, dtype), patches in zip(self.array_dtypes.items(), of_arrays, strict=True):
            values[key] = in_dtype(patches, dtype)
        for cutter, patches in zip(self.column_cutters, of_columns, strict=True):
            for layer, numbers in zip(cutter.channels, _centres(patches).T, strict=True):
                column = self.column_of_layer[layer]
                values[column.key] = column.from_numbers(numbers)
        if self.axis_of_column:
            rows, cols = area.rows_and_cols(flat_cells)
            x, y = area.grid.to_world(rows + 0.5, cols + 0.5)
            x, y = reproject(x, y, area.grid.crs, self.store_crs)
            values |= {key: x if axis == "x" else y for key, axis in self.axis_of_column.items()}
        return values | {key: row.repeat(len(flat_cells)) for key, row in self.constants.items()}

    def _refuse_layers_apart(self) -> None:
        """Refuse required layers that share no ground, as every cell would be blank.

        A channel is required if every training point has it.
        """
        required = set(np.array(self._channel_layers)[self.is_channel_required].tolist())
        layer_of_grid: dict[Grid, str] = {}
        for cutter in self.patch_cutters:
            for raster in cutter.layers.stack.rasters:
                grid = raster.original.grid if isinstance(raster, WarpedRaster) else raster.grid
                for layer in sorted(required.intersection(raster.layers)):
                    layer_of_grid.setdefault(grid, layer)
        grids = list(layer_of_grid)
        for grid in grids[1:]:
            if lie_apart(grids[0], grid):
                raise PatchimpError(
                    f"The layers {layer_of_grid[grids[0]]!r} ({grids[0]}) and "
                    f"{layer_of_grid[grid]!r} ({grid}) share no ground, so no cell has both. Give "
                    "every layer for the region that is to be mapped."
                )


def present_of(values: StoreArrays) -> StoreArrays:
    """Return some cells' values without their past."""
    return {key: array for key, array in values.items() if not key.startswith(PAST)}


def past_of(values: StoreArrays) -> StoreArrays:
    """Return some cells' earlier values, under their keys in the store; or {} if they have none."""
    return {key.removeprefix(PAST): array for key, array in values.items() if key.startswith(PAST)}


def _centres(patches: np.ndarray) -> np.ndarray:
    """Return the (cell, channel) centres of (cell, channel, row, col) patches."""
    middle = patches.shape[-1] // 2
    return patches[:, :, middle, middle]


def _joined(pieces: list[StoredValues]) -> StoredValues:
    """Join the rows of an array or a column, keeping a type of pandas."""
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces)
    return pd.concat([pd.Series(piece) for piece in pieces]).values


def _never_missing(store: xr.Dataset, parts: list[Part], rows: np.ndarray) -> np.ndarray:
    """Tell, for each channel of some parts, whether all these rows have it at their own cell."""
    centres = read_parts(store, [part.centre() for part in parts], rows)
    is_missing = [np.asarray(pd.isna(cells)).reshape(len(rows), -1) for cells in centres]
    return ~np.concatenate([missing.any(axis=0) for missing in is_missing])
