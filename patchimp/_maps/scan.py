"""One pass over the rasters under a map, before any cell is predicted.

It finds the nodata codes and classes that the store's points never met, and sums up the values, so
that a run does not resume on other rasters. It sees every cell, whatever the tiles and `step`.
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchimp._core.errors import joined, warn
from patchimp._core.progress import progress_bar
from patchimp._core.scheduler import run_tasks
from patchimp._extraction.classes import class_codes
from patchimp._extraction.findings import Findings, warn_of_stray_codes
from patchimp._maps.area import Area
from patchimp._maps.patches import Patches
from patchimp._rasters.code_search import CodeSearch
from patchimp._rasters.grid import NOWHERE, Tile
from patchimp._rasters.stack import PlacedRaster
from patchimp._rasters.windows import READ_BYTES

_SAMPLED_CELLS = 64  # along each side of a map, to find how far it reaches on another grid


class Scanned(NamedTuple):
    patches: Patches
    """What was scanned, with the stray codes masked."""
    checksums: dict[str, str]  # by layer


def scan(
    patches: Patches,
    area: Area,
    store_values: Mapping[str, np.ndarray | pd.Categorical],
    progress: bool | None,
) -> Scanned:
    """Read all the cells that a map needs, mask their stray codes and warn of new classes.

    ``store_values`` has each channel's values in the store, which the models have taken as true.
    """
    layers = patches.layers
    column_classes = {
        layer: list(column.categories)
        for layer, column in store_values.items()
        if hasattr(column, "categories")
    }
    categorical = [*layers.classes, *column_classes]
    # A layer that only shares its file with those of the models is not searched.
    trusted = {layer: classes for layer, classes in layers.classes.items() if classes}
    searched = [layer for layer in layers.searched if layer in trusted or layer in store_values]
    reach = _reach(patches, area)
    tasks = []
    for placed in layers.stack.placed_rasters:
        for tile in _tiles(placed, reach):
            tasks.append(partial(_scan_tile, placed, tile, searched, categorical))
    checksums, findings = dict.fromkeys(layers.stack.layers, 0), Findings()

    def receive(task: int, outcome: tuple[dict[str, int], Findings]) -> None:
        tile_checksums, tile_findings = outcome
        for layer, checksum in tile_checksums.items():
            checksums[layer] += checksum
        findings.add(tile_findings)
        bar.update()

    with progress_bar(len(tasks), "tiles", progress, "Reading") as bar:
        run_tasks(tasks, receive, "scan")

    strays = findings.stray_codes(layers.stack, {**trusted, **store_values})
    warn_of_stray_codes(strays, "where the map reads it")
    _warn_of_new_classes(patches, column_classes, findings, strays)
    masked = replace(patches, layers=layers.with_stray_codes(strays))
    return Scanned(masked, {layer: f"{checksum:x}" for layer, checksum in checksums.items()})


def _reach(patches: Patches, area: Area) -> Tile:
    """Return the tile of the patches' grid that holds all that a map reads."""
    whole, first, last = slice(None), slice(0, 1), slice(-1, None)
    borders = [(first, whole), (last, whole), (whole, first), (whole, last)]
    # On another grid the extremes may lie inside, as about a pole.
    inside = [slice(None, None, max(len(axis) // _SAMPLED_CELLS, 1)) for axis in area.axes]
    rows, cols = np.hstack([patches.cells(area.part(*part)) for part in (*borders, inside)])
    has_place = rows != NOWHERE
    if not has_place.any():
        return patches.tile_about(np.array([0]), np.array([0]))
    return patches.tile_about(rows[has_place], cols[has_place])


def _tiles(placed: PlacedRaster, reach: Tile) -> list[Tile]:
    """Cut the part of ``reach`` that a raster covers into tiles, as wide as memory allows."""
    raster, grid = placed.raster, placed.raster.grid
    rows = range(max(reach.rows.start, placed.top), min(reach.rows.stop, placed.top + grid.height))
    cols = reach.cols
    if not grid.period:
        cols = range(max(cols.start, placed.left), min(cols.stop, placed.left + grid.width))
    most_cells = int(READ_BYTES / 4 // raster.cell_bytes)
    chunk_height, _ = raster.chunk_shape
    width = max(min(len(cols), most_cells // chunk_height), 1)
    height = max(most_cells // width, 1)
    tiles = []
    for top in range(0, len(rows), height):
        for left in range(0, len(cols), width):
            tiles.append(Tile(rows[top : top + height], cols[left : left + width]))
    return tiles


def _scan_tile(
    placed: PlacedRaster, tile: Tile, searched: list[str], categorical: list[str]
) -> tuple[dict[str, int], Findings]:
    """Return a checksum of each layer's cells in a tile, and what was met in them."""
    layers = placed.raster.layers
    search = CodeSearch(layer for layer in layers if layer in searched)
    cells = placed.cut_tile(tile, search)
    # The checksums of tiles are added up, so each must depend on where its tile lies.
    rows, cols = tile.moved(-placed.top, -placed.left)
    place_checksum = zlib.crc32(f"{rows} {cols}".encode())
    checksums = {
        layer: zlib.crc32(np.ascontiguousarray(band).data, place_checksum)
        for layer, band in zip(layers, cells, strict=True)
    }
    return checksums, Findings.of(search, layers, cells, categorical)


def _warn_of_new_classes(
    patches: Patches,
    column_classes: Mapping[str, list[float]],
    findings: Findings,
    strays: Mapping[str, list[float]],
) -> None:
    """Name the classes under the map that the store lacks, in the layers that a model reads.

    ``column_classes`` has the classes of the layers that are read as categorical columns.
    """
    for layer, classes in {**patches.layers.classes, **column_classes}.items():
        expected = np.array([*(classes or ()), *strays.get(layer, ())], np.float32)
        new_values = findings.class_values[layer].difference(expected.tolist())
        if layer in column_classes:
            new_classes = [f"{code:.9g}" for code in sorted(new_values)]
            fate, is_read = "missing in its column", True
        else:
            new_classes = [str(code) for code in class_codes(layer, new_values)]
            fate = "0 in all of its channels"
            is_read = any(f"{layer}_{code}" in patches.channels for code in classes or ())
        if new_classes and is_read:
            warn(
                f"Layer {layer!r} also holds the classes {joined(new_classes, 8)}, which the store "
                f"lacks. Their cells are {fate}, so the models have learnt little about them."
            )
