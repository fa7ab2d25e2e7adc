"""Foresee how much a map will read, and how long that will take, from a sample of the reading."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from patchimp._core.threads import one_thread
from patchimp._maps.area import Area
from patchimp._maps.covariates import Covariates
from patchimp._maps.scan import ArrayScan

_SECONDS_TO_SPEND = 0.5  # on each of the two passes


class _TimedPiece(NamedTuple):
    """A piece of the work, and how much of it that is, in any unit."""

    run: Callable[[], object]
    size: int


class ReadingCost(NamedTuple):
    input_bytes: int  # of the cells under the map, as float32
    core_seconds: float


def reading_cost(covariates: Covariates, area: Area, tile_shape: tuple[int, int]) -> ReadingCost:
    """Estimate the bytes that a map reads, and the seconds that one core takes to read them.

    There are two passes. The scan reads every cell, whatever the map's step. Each tile then cuts
    its patches, unless the scan was small enough to keep them in memory.
    """
    areas = list(area.tiles_in_mask())
    of_the_past = [] if covariates.past is None else covariates.past.patch_cutters
    scans = [ArrayScan.of(cutter, areas) for cutter in [*covariates.patch_cutters, *of_the_past]]
    readings: list[_TimedPiece] = []
    for scan in scans:
        pieces = scan.pieces()
        readings += map(_TimedPiece, scan.tasks(pieces), [piece.input_bytes for piece in pieces])
    cuttings = []
    if not all(scan.is_small for scan in scans):
        for tile in _tiles(area, tile_shape):
            if next(tile.tiles_in_mask(), None) is not None:
                cuttings.append(_TimedPiece(partial(_cut, covariates, tile), tile.size))
    input_bytes = sum(reading.size for reading in readings)
    return ReadingCost(input_bytes, _seconds_for(readings) + _seconds_for(cuttings))


def _tiles(area: Area, tile_shape: tuple[int, int]) -> list[Area]:
    """Cut an area into tiles of this height and width."""
    height, width = tile_shape
    return [
        area.part(slice(top, top + height), slice(left, left + width))
        for top in range(0, len(area.rows), height)
        for left in range(0, len(area.cols), width)
    ]


def _cut(covariates: Covariates, tile: Area) -> None:
    """Cut all of a tile's patches and drop them, so that the cutting can be timed."""
    for _ in covariates.batches(tile, covariates.cells_per_batch):
        pass


def _seconds_for(pieces_of_work: list[_TimedPiece]) -> float:
    """Run random pieces for a short while, and scale their seconds up by size to all."""
    start, size_done, seconds = time.perf_counter(), 0, 0.0
    with one_thread():
        for position in np.random.default_rng(0).permutation(len(pieces_of_work)):
            pieces_of_work[position].run()
            size_done += pieces_of_work[position].size
            seconds = time.perf_counter() - start
            if seconds > _SECONDS_TO_SPEND:
                break
    return seconds * sum(work.size for work in pieces_of_work) / max(size_done, 1)
