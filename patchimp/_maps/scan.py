"""One pass over the rasters under a map, before any cell is predicted.

It finds the nodata codes and classes that the store's points never met, and sums up the values, so
that a run does not resume on other rasters. It sees every cell, whatever the tiles and `step`.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from patchimp._core.budgets import BATCH_BYTES, TASK_BYTES
from patchimp._core.errors import joined, warn
from patchimp._core.progress import progress_bar
from patchimp._core.scheduler import run_tasks
from patchimp._extraction.classes import class_codes
from patchimp._extraction.findings import Findings, warn_of_stray_codes
from patchimp._extraction.layers import Layers
from patchimp._inputs.pool import StoreArrays
from patchimp._maps.area import Area
from patchimp._maps.columns import LayerColumn
from patchimp._maps.covariates import Covariates
from patchimp._maps.patches import PatchCutter
from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.grid import NOWHERE, Tile
from patchimp._rasters.stack import StackedRaster
from patchimp._rasters.warping import WarpedRaster

_SAMPLED_CELLS = 64  # along each side of a map, to find how far it reaches on another grid
_IN_MEMORY_BYTES = TASK_BYTES  # up to which the values that have been read are kept


class Scanned(NamedTuple):
    covariates: Covariates
    """What was scanned, with the stray codes masked."""
    checksums: dict[str, str]
    """Of each layer that the models read, unless nothing called for reading it."""


class RasterTile(NamedTuple):
    """What one task reads."""

    stacked: StackedRaster
    tile: Tile

    @property
    def input_bytes(self) -> int:
        """The size of the raster's own cells there, as float32."""
        raster = self.stacked.raster
        cell_count = self.tile.size
        if isinstance(raster, WarpedRaster):
            cell_count = round(cell_count * raster.rows_per_cell * raster.cols_per_cell)
        return 4 * len(raster.layers) * cell_count


class _Reading(NamedTuple):
    """What one task found."""

    checksums: dict[str, int]  # by layer
    findings: Findings
    bands: np.ndarray | None  # (band, row, col), if they are to be kept


@dataclass(frozen=True)
class ArrayScan:
    """Where one array of a map is read, and what is looked for."""

    layers: Layers
    read_layers: list[str]
    """Those that the models read. Others only share a file with them."""
    categorical: list[str]
    tiles_needed: list[Tile]
    """The tiles of the array's grid that hold all the patches."""

    @classmethod
    def of(
        cls, cutter: PatchCutter, areas: list[Area], class_columns: Iterable[str] = ()
    ) -> "ArrayScan":
        """Plan to read all that one array's patches take about the cells of some areas.

        ``class_columns`` names the layers that are read as columns of classes.
        """
        read_layers = list(dict.fromkeys(cutter.layer_of_channel.values()))
        categorical = [*cutter.layers.classes, *class_columns]
        tiles_needed = [_tile_needed(cutter, area) for area in areas]
        return cls(cutter.layers, read_layers, categorical, tiles_needed)

    @property
    def auto_nodata_layers(self) -> list[str]:
        """The layers that the models read, and in which stray nodata codes are to be sought."""
        return [layer for layer in self.read_layers if layer in self.layers.auto_nodata_layers]

    @property
    def bounding_tile(self) -> Tile:
        """The smallest tile of the array's grid that holds all that is to be read."""
        return reduce(Tile.joined, self.tiles_needed)

    @property
    def is_small(self) -> bool:
        """Whether each raster is read in one piece, whose values are then kept."""
        return 4 * len(self.layers.channels) * self.bounding_tile.size <= _IN_MEMORY_BYTES

    def pieces(self) -> list[RasterTile]:
        """List what each task reads: a tile of one raster. A small scan reads each in one."""
        stacked_rasters = self.layers.stack.stacked_rasters
        if self.is_small:
            return [RasterTile(stacked, self.bounding_tile) for stacked in stacked_rasters]
        return [
            RasterTile(stacked, tile)
            for stacked in stacked_rasters
            for tile in _tiles(stacked, self.tiles_needed)
        ]

    def tasks(self, pieces: list[RasterTile]) -> list[Callable[[], _Reading]]:
        """Return a function for each tile of a raster, which reads it and sums it up.

        Each holds no other raster than its own. A small scan's functions return the cells too.
        """
        read = partial(
            _read,
            auto_nodata_layers=self.auto_nodata_layers,
            categorical=self.categorical,
            keep=self.is_small,
        )
        return [partial(read, piece) for piece in pieces]


def scan(
    covariates: Covariates,
    area: Area,
    points: StoreArrays,
    needs_checksums: bool,
    progress: bool | None,
) -> Scanned:
    """Read all the cells that a map needs, mask their stray codes and warn of new classes.

    ``points`` has the store's arrays by key, at some points. Their values are taken as true.
    """
    scanner = _Scanner(list(area.tiles_in_mask()), needs_checksums, progress)
    array_cutters = {}
    for key, cutter in covariates.array_cutters.items():
        by_channel = dict(zip(cutter.channels, points[key].swapaxes(0, 1), strict=True))
        array_cutters[key] = scanner.scanned(cutter, by_channel, class_columns={})
    column_cutters = []
    for cutter in covariates.column_cutters:
        by_layer, class_columns = {}, {}  # the first has trusted values, or the codes of classes
        for layer in cutter.channels:
            column = covariates.column_of_layer[layer]
            if column.raster_codes is None:
                by_layer[layer] = column.as_numbers(points[column.key])
            else:
                by_layer[layer], class_columns[layer] = column.raster_codes, column
        column_cutters.append(scanner.scanned(cutter, by_layer, class_columns))
    scanned = replace(covariates, array_cutters=array_cutters, column_cutters=column_cutters)
    scanned.warn_of_differences()  # only now, as a small map's rasters are then in memory
    return Scanned(scanned, scanner.checksums())


class _Scanner:
    """Reads the arrays of one map in turn, and adds up the checksums of their layers."""

    def __init__(self, areas: list[Area], needs_checksums: bool, progress: bool | None) -> None:
        """Prepare to read the rasters under ``areas``, which together hold the cells to map.

        With ``needs_checksums``, even layers that need no search for codes or classes are read.
        """
        self._areas, self._needs_checksums, self._progress = areas, needs_checksums, progress
        self._checksum_by_layer: Counter[str] = Counter()

    def checksums(self) -> dict[str, str]:
        """Return each layer's checksum, the sum of its tiles', as hexadecimal text."""
        return {layer: f"{total:x}" for layer, total in sorted(self._checksum_by_layer.items())}

    def scanned(
        self,
        cutter: PatchCutter,
        store_values: Mapping[str, np.ndarray],
        class_columns: Mapping[str, LayerColumn],
    ) -> PatchCutter:
        """Read all that one array needs, and return its cutter with any stray codes masked.

        ``store_values`` has each channel's values in the store, which are trusted.
        ``class_columns`` has the layers that are columns of classes. A small array's cells stay in
        the cutter's memory.
        """
        layers, array_scan = cutter.layers, ArrayScan.of(cutter, self._areas, class_columns)
        layers_to_search = array_scan.auto_nodata_layers or array_scan.categorical
        if not (array_scan.is_small or layers_to_search or self._needs_checksums):
            return cutter
        findings, bands_by_raster = self._run(array_scan)
        listed_classes = {layer: codes for layer, codes in layers.classes.items() if codes}
        stray_codes_by_layer = findings.stray_codes(
            layers.stack, trusted={**listed_classes, **store_values}
        )
        warn_of_stray_codes(stray_codes_by_layer, place="where the map reads it")
        _warn_of_new_classes(cutter, class_columns, findings, stray_codes_by_layer)
        if stray_codes_by_layer:  # What has been read still holds them.
            return replace(cutter, layers=layers.with_stray_codes(stray_codes_by_layer))
        if array_scan.is_small:
            return cutter.with_tile_in_memory(array_scan.bounding_tile, bands_by_raster)
        return cutter

    def _run(self, array_scan: ArrayScan) -> tuple[Findings, list[np.ndarray]]:
        """Read each tile in a task, and add up the layers' checksums.

        Return the possible nodata codes and the classes that were met. If the scan is small, also
        return each raster's (band, row, col) values.
        """
        tasks, findings, kept_bands = array_scan.tasks(array_scan.pieces()), Findings(), {}

        def receive(task: int, reading: _Reading) -> None:
            """Take in one tile's checksums, its codes and classes, and any cells that it kept."""
            for layer in reading.checksums.keys() & array_scan.read_layers:
                self._checksum_by_layer[layer] += reading.checksums[layer]
            findings.add(reading.findings)
            if reading.bands is not None:
                kept_bands[task] = reading.bands
            bar.update()

        with progress_bar(len(tasks), "tiles", self._progress, "Reading") as bar:
            run_tasks(tasks, receive, name="scan")
        return findings, [kept_bands[task] for task in sorted(kept_bands)]


def _tile_needed(cutter: PatchCutter, area: Area) -> Tile:
    """Return the tile of the patches' grid that holds all that an area reads."""
    whole, first, last = slice(None), slice(0, 1), slice(-1, None)
    borders = [(first, whole), (last, whole), (whole, first), (whole, last)]
    sampled_parts = [area.part(rows, cols) for rows, cols in borders]
    # On another grid the extremes may lie inside, as about a pole.
    row_step = max(len(area.rows) // _SAMPLED_CELLS, 1)
    col_step = max(len(area.cols) // _SAMPLED_CELLS, 1)
    sampled_parts.append(area.part(slice(None, None, row_step), slice(None, None, col_step)))
    rows, cols = np.hstack([cutter.locate(part, np.arange(part.size)) for part in sampled_parts])
    has_place = rows != NOWHERE
    if not has_place.any():
        return cutter.tile_about(np.array([0]), np.array([0]))
    return cutter.tile_about(rows[has_place], cols[has_place])


def _tiles(stacked: StackedRaster, tiles_needed: list[Tile]) -> list[Tile]:
    """Cut the parts of some tiles that a raster covers into tiles as wide as memory allows."""
    raster, grid = stacked.raster, stacked.raster.grid
    most_cells = int(BATCH_BYTES / 2 // raster.cell_bytes)
    chunk_height, _ = raster.chunk_shape
    tiles = []
    for rows, cols in tiles_needed:
        rows = range(max(rows.start, stacked.top), min(rows.stop, stacked.top + grid.height))
        if not grid.cols_round_globe:
            cols = range(max(cols.start, stacked.left), min(cols.stop, stacked.left + grid.width))
        width = max(min(len(cols), most_cells // chunk_height), 1)
        height = max(most_cells // width, 1)
        for top in range(0, len(rows), height):
            for left in range(0, len(cols), width):
                tiles.append(Tile(rows[top : top + height], cols[left : left + width]))
    return tiles


def _read(
    piece: RasterTile, auto_nodata_layers: list[str], categorical: list[str], keep: bool
) -> _Reading:
    """Read one tile of a raster, and return its layers' checksums and what was met in them.

    That is the possible nodata codes of the ``auto_nodata_layers``, and the values of the
    ``categorical`` ones. With ``keep``, the (band, row, col) values come back too.
    """
    stacked, tile = piece
    layers = stacked.raster.layers
    search = CodeSearch(layer for layer in layers if layer in auto_nodata_layers)
    bands = stacked.cut_tile(tile, search)
    # The checksums of tiles are added up, so each must depend on where its tile lies.
    rows, cols = tile.moved(-stacked.top, -stacked.left)
    place_checksum = zlib.crc32(f"{rows} {cols}".encode())
    checksums = {
        layer: zlib.crc32(np.ascontiguousarray(band).data, place_checksum)
        for layer, band in zip(layers, bands, strict=True)
    }
    findings = Findings.of(search, layers, bands, categorical)
    return _Reading(checksums, findings, bands if keep else None)


def _warn_of_new_classes(
    cutter: PatchCutter,
    class_columns: Mapping[str, LayerColumn],
    findings: Findings,
    stray_codes_by_layer: Mapping[str, list[float]],
) -> None:
    """Name the classes under the map that the store lacks, in the layers that a model reads.

    ``findings`` has the values that were met in each. ``class_columns`` has the layers that are
    columns of classes.
    """
    for layer in dict.fromkeys(cutter.layer_of_channel.values()):
        column = class_columns.get(layer)
        known_codes = cutter.layers.classes.get(layer) if column is None else column.raster_codes
        if known_codes is None:
            continue
        expected = np.array([*known_codes, *stray_codes_by_layer.get(layer, ())], np.float32)
        new_values = findings.class_values[layer].difference(expected.tolist())
        if not new_values:
            continue
        if column is None:
            new_classes = [str(code) for code in class_codes(layer, new_values)]
            fate = "are 0 in all of its channels"
        else:
            new_classes = [f"{code:.9g}" for code in sorted(new_values)]
            fate = "get the code as text" if column.is_text else "are missing in its column"
        warn(
            f"Layer {layer!r} also holds the classes {joined(new_classes, 8)}, which the store "
            f"lacks. Their cells {fate}, so the models have learnt little about them."
        )
