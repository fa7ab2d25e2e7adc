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


class _Trial(NamedTuple):
    """A piece of the work, and how much of it that is, in any unit."""

    run: Callable[[], object]
    size: int


class ReadingCost(NamedTuple):
    input_bytes: int  # of the cells under the map, as float32
    core_seconds: float


def reading_cost(covariates: Covariates, area: Area, tile_shape: tuple[int, int]) -> ReadingCost:
    """Count the scan, which reads every cell whatever the map's step, and then the tiles."""
    areas = list(area.tiles_in_mask())
    of_the_past = [] if covariates.past is None else covariates.past.from_rasters
    scans = [ArrayScan.of(patches, areas) for patches in [*covariates.from_rasters, *of_the_past]]
    readings: list[_Trial] = []
    for scan in scans:
        pieces = scan.pieces()
        readings += map(_Trial, scan.tasks(pieces), [piece.input_bytes for piece in pieces])
    cuttings = []
    if not all(scan.is_small for scan in scans):
        for tile in _tiles(area, tile_shape):
            if next(tile.tiles_in_mask(), None) is not None:
                cuttings.append(_Trial(partial(_cut, covariates, tile), tile.size))
    input_bytes = sum(reading.size for reading in readings)
    return ReadingCost(input_bytes, _seconds_for(readings) + _seconds_for(cuttings))


def _tiles(area: Area, tile_shape: tuple[int, int]) -> list[Area]:
    height, width = tile_shape
    return [
        area.part(slice(top, top + height), slice(left, left + width))
        for top in range(0, len(area.rows), height)
        for left in range(0, len(area.cols), width)
    ]


def _cut(covariates: Covariates, tile: Area) -> None:
    for _ in covariates.batches(tile, covariates.batch_cells):
        pass


def _seconds_for(trials: list[_Trial]) -> float:
    """Run random trials for as long as there is time, and scale their seconds up to all."""
    start, size_done, seconds = time.perf_counter(), 0, 0.0
    with one_thread():
        for position in np.random.default_rng(0).permutation(len(trials)):
            trials[position].run()
            size_done += trials[position].size
            seconds = time.perf_counter() - start
            if seconds > _SECONDS_TO_SPEND:
                break
    return seconds * sum(trial.size for trial in trials) / max(size_done, 1)
