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
    """Some cells of a tile, by their numbers in it, with what the models read there."""

    tile_cell_count: int
    """How many of the tile's cells the batch accounts for, with those that it leaves out."""
    cells: np.ndarray
    values: StoreArrays
    gap_layers: np.ndarray
    """For each cell, the number of a layer that has a gap in its patches, or NO_GAP."""
    cells_left_out: np.ndarray
    """The cells that are left out for want of a required layer, though they have others."""
    lacking_layers: np.ndarray
    """For each of those, the number of a layer that it lacks."""

    @classmethod
    def blank(cls, tile_cell_count: int) -> "CellBatch":
        """Return a batch with no cell to map, which accounts for so many of its tile's cells."""
        nothing = np.empty(0, np.intp)
        return cls(tile_cell_count, nothing, {}, nothing, nothing, nothing)

    @property
    def is_whole(self) -> np.ndarray:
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
    arrays: Mapping[str, PatchCutter]
    array_dtypes: Mapping[str, np.dtype]
    tables: list[PatchCutter]
    """The single cells of the layers that are read as columns, for each of their grids."""
    columns: Mapping[str, LayerColumn]  # by layer
    axes: Mapping[str, str]
    """The columns that hold a coordinate, each with "x" or "y"."""
    store_crs: str | None
    constants: Mapping[str, StoredValues]  # each as a column of one row
    time: Date | None
    is_dated: bool
    is_required: np.ndarray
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
        tables, columns = matcher.columns(origins.layers)
        matches = [*arrays.values(), *tables]
        if not matches:
            raise PatchimpError(
                "The models read no layer of the rasters, so nothing can be mapped."
            )
        raster_parts = [covers[key] for key in arrays]
        for table in tables:
            raster_parts += [covers[columns[layer].key] for layer in table.patches.channels]
        comparisons: list[Comparison | None] = [None] * len(matches)
        if compare:
            comparisons = [matcher.array_comparison(covers[key], arrays[key]) for key in arrays]
            comparisons += [matcher.column_comparison(columns, table) for table in tables]
        covariates = cls(
            covers=covers,
            stack=matches[0].stack,
            arrays={key: match.patches for key, match in arrays.items()},
            array_dtypes={key: store[key].dtype for key in arrays},
            tables=[match.patches for match in tables],
            columns=columns,
            axes=origins.axes,
            store_crs=crs_wkt(store),
            constants=origins.constants,
            time=time,
            is_dated=any(match.dated_layers for match in matches),
            is_required=_never_missing(store, raster_parts, training_rows),
            comparisons=comparisons,
        )
        covariates._refuse_layers_apart()
        return covariates

    @property
    def patch_cutters(self) -> list[PatchCutter]:
        """The cutter of each array of patches, then of each grid's layers that are columns."""
        return [*self.arrays.values(), *self.tables]

    @property
    def layers(self) -> list[str]:
        """The layers that the models read. A `CellBatch` numbers them in this order."""
        return list(dict.fromkeys(self._channel_layers))

    @property
    def batch_cells(self) -> int:
        """How many cells' patches fit in the memory of a batch."""
        cell_bytes = sum(patches.cell_bytes * patches.window**2 for patches in self.patch_cutters)
        return max(BATCH_BYTES // cell_bytes, 1)

    def warn_of_differences(self) -> None:
        """Name the layers that disagree with the store at its points, as other units would."""
        differing = []
        for patches, comparison in zip(self.patch_cutters, self.comparisons, strict=True):
            if comparison is not None:
                differing += comparison.differing_layers(patches)
        if differing:
            warn(
                f"At the store's own points, the rasters give other values of {listing(differing)} "
                "than the store holds. Unless you mean to map other conditions, check that they "
                "are the right files, in the units that the models learned."
            )

    def channels_of(self, layers: Collection[str]) -> list[str]:
        """Name the channels that the models read from some layers."""
        channels = [channel for patches in self.patch_cutters for channel in patches.channels]
        return list(compress(channels, [layer in layers for layer in self._channel_layers]))

    def batches(self, tile: Area, size: int) -> Iterator[CellBatch]:
        """Read a tile, and yield its cells in batches of at most ``size``."""
        cells = tile.cells_in_mask()
        if len(cells) < tile.size:
            yield CellBatch.blank(tile.size - len(cells))
        if len(cells):
            yield from self._batches_of(tile, cells, size)

    def sample(self, area: Area, count: int, generator: np.random.Generator) -> StoreArrays:
        """Return the values of up to ``count`` random cells that are mapped; or {} if none is."""
        candidates = area.random_cells(_MOST_TRIES_FOR_A_CELL * count, generator)
        batches: list[CellBatch] = []
        tried_count = kept_count = 0
        while kept_count < count and tried_count < len(candidates):
            # Each round may pass over all the rasters, so it tries enough cells to be the last.
            fraction_kept = (kept_count + 1) / (tried_count + 1)
            trial_count = ceil(_SPARE_TRIES * (count - kept_count) / fraction_kept)
            cells = np.sort(candidates[tried_count : tried_count + trial_count])
            for chosen in even_slices(len(cells), self.batch_cells):
                batches += self._batches_of(area, cells[chosen], self.batch_cells)
            tried_count, kept_count = (
                tried_count + len(cells),
                sum(len(batch.cells) for batch in batches),
            )
        if not kept_count:
            return {}
        kept_cells = np.concatenate([batch.cells for batch in batches])
        in_random_order = np.argsort(
            pd.Index(candidates[:tried_count]).get_indexer(pd.Index(kept_cells))
        )
        return {
            key: _joined([batch.values[key] for batch in batches])[in_random_order[:count]]
            for key in batches[0].values
        }

    @cached_property
    def _channel_layers(self) -> list[str]:
        """The layer of each channel that the models read from rasters, in the cutters' order."""
        return [
            layer for patches in self.patch_cutters for layer in patches.layer_of_channel.values()
        ]

    @cached_property
    def _layer_numbers(self) -> np.ndarray:
        """The position in `layers` of each channel's layer, in the cutters' order."""
        return pd.Index(self.layers).get_indexer(pd.Index(self._channel_layers))

    def _batches_of(self, area: Area, cells: np.ndarray, size: int) -> Iterator[CellBatch]:
        """Yield some cells of an area in batches of at most ``size``, with their past if any."""
        batches = self._present_batches(area, cells, size)
        if self.past is None:
            return batches
        return map(self._with_past, batches, self.past._present_batches(area, cells, size))

    def _with_past(self, now: CellBatch, before: CellBatch) -> CellBatch:
        """Join the present and the past batch of the same cells. Either may leave a cell out.

        ``gap_layers`` numbers a layer with a gap in each kept cell's patches. ``lacking_layers``
        numbers a required layer that each of the ``cells_left_out`` lacks.
        """
        assert self.past is not None
        # This turns the past's numbers of layers into ours, and its last entry keeps NO_GAP.
        our_layer_numbers = np.array([*map(self.layers.index, self.past.layers), NO_GAP])
        had_values, has_values = np.isin(now.cells, before.cells), np.isin(before.cells, now.cells)
        values = {key: array[had_values] for key, array in now.values.items()}
        values |= {PAST + key: array[has_values] for key, array in before.values.items()}
        gaps, past_gaps = (
            now.gap_layers[had_values],
            our_layer_numbers[before.gap_layers[has_values]],
        )
        return CellBatch(
            tile_cell_count=now.tile_cell_count,
            cells=now.cells[had_values],
            values=values,
            gap_layers=np.where(gaps == NO_GAP, past_gaps, gaps),
            cells_left_out=np.concatenate([before.cells_left_out, now.cells_left_out]),
            lacking_layers=np.concatenate(
                [our_layer_numbers[before.lacking_layers], now.lacking_layers]
            ),
        )

    def _present_batches(self, area: Area, cells: np.ndarray, size: int) -> Iterator[CellBatch]:
        """Yield some cells of an area in batches of at most ``size``, without their past."""
        cutters = [patches.cutter(*patches.locate(area, cells)) for patches in self.patch_cutters]
        for chosen in even_slices(len(cells), size):
            yield self._batch(area, cells[chosen], [cutter(chosen) for cutter in cutters])

    def _batch(self, area: Area, cells: np.ndarray, cut: list[np.ndarray]) -> CellBatch:
        """Make a batch of some cells, without those that are empty or lack a required channel.

        ``cut`` has the (cell, channel, row, col) patches from each cutter. A channel is required if
        every training point has it. The batch numbers the layer at fault in each cell.
        """
        is_missing = [np.isnan(patches) for patches in cut]
        if not any(missing.any() for missing in is_missing):
            values, gaps = self._values(area, cells, cut), np.full(len(cells), NO_GAP)
            return CellBatch.blank(len(cells))._replace(cells=cells, values=values, gap_layers=gaps)

        # Both are (cell, channel).
        has_gap = np.hstack([missing.any(axis=(2, 3)) for missing in is_missing])
        lacks_centre = np.hstack([_centres(missing) for missing in is_missing])
        is_empty = lacks_centre.all(axis=1)
        lacking_layers = self._first_layer(lacks_centre & self.is_required)
        is_lacking = (lacking_layers != NO_GAP) & ~is_empty
        is_kept = ~is_empty & ~is_lacking
        if not is_kept.all():
            cut = [patches[is_kept] for patches in cut]
        return CellBatch(
            tile_cell_count=len(cells),
            cells=cells[is_kept],
            values=self._values(area, cells[is_kept], cut),
            gap_layers=self._first_layer(has_gap[is_kept]),
            cells_left_out=cells[is_lacking],
            lacking_layers=lacking_layers[is_lacking],
        )

    def _first_layer(self, is_marked: np.ndarray) -> np.ndarray:
        """Return the number of each cell's first layer that (cell, channel) marks, or NO_GAP."""
        first_layers = self._layer_numbers[is_marked.argmax(axis=1)]
        return np.where(is_marked.any(axis=1), first_layers, NO_GAP)

    def _values(self, area: Area, cells: np.ndarray, cut: list[np.ndarray]) -> StoreArrays:
        """Return each array and column at some cells, in the type that it has in the store.

        ``cut`` has the (cell, channel, row, col) patches of each array, then of each of ``tables``,
        which cut the layers that are columns. ``axes`` has the columns that hold "x" or "y".
        """
        cut_arrays, cut_tables = cut[: len(self.arrays)], cut[len(self.arrays) :]
        values = {}
        for (key, dtype), patches in zip(self.array_dtypes.items(), cut_arrays, strict=True):
            values[key] = in_dtype(patches, dtype)
        for table, patches in zip(self.tables, cut_tables, strict=True):
            for layer, numbers in zip(table.channels, _centres(patches).T, strict=True):
                column = self.columns[layer]
                values[column.key] = column.from_numbers(numbers)
        if self.axes:
            rows, cols = area.on_grid(cells)
            x, y = area.grid.to_world(rows + 0.5, cols + 0.5)
            x, y = reproject(x, y, area.grid.crs, self.store_crs)
            values |= {key: x if axis == "x" else y for key, axis in self.axes.items()}
        return values | {key: row.repeat(len(cells)) for key, row in self.constants.items()}

    def _refuse_layers_apart(self) -> None:
        """Refuse required layers that share no ground, as every cell would be blank.

        A channel is required if every training point has it.
        """
        required = set(np.array(self._channel_layers)[self.is_required].tolist())
        layer_of_grid: dict[Grid, str] = {}
        for patches in self.patch_cutters:
            for raster in patches.layers.stack.rasters:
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
