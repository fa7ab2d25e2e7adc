"""Cut a stack's patches in parallel, into memory or into a store on disk.

Points are cut in slabs of neighbours, so that each block of a raster is read about once. A store
holds them in the table's order with all their channels together. On the way to disk, the cut
windows therefore wait in scratch files, from which each chunk takes its own stretch of bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.location import Location, read_ranges
from patchimp._core.tasks import run_tasks
from patchimp._extraction.classes import (
    Classes,
    channel_features,
    check_class_count,
    codes_met,
    place_channels,
)
from patchimp._rasters.grid import Grid
from patchimp._rasters.raster import Raster
from patchimp._rasters.stack import Stack
from patchimp._rasters.windows import cut_windows
from patchimp._store import channel_counts

TASK_BYTES = 64 << 20
_NEIGHBOURHOOD = 1024  # cells

# Receives a raster's number, a slab's number and its windows, which are None if on disk.
Keep = Callable[[int, int, Any], None]


@dataclass(frozen=True)
class Placement:
    """Where one raster's channels go in the store, and the classes of each of its layers."""

    channels: slice
    codes: list[list[int] | None]


class Cutter:
    """One extraction's work: the windows of every raster about every point."""

    def __init__(
        self, stack: Stack, xy: np.ndarray, window: int, classes: Classes, bar: Any
    ) -> None:
        self.stack, self.window, self.classes, self._bar = stack, window, dict(classes), bar
        rows, cols = stack.grid.locate(*xy.T)
        order = np.lexsort((cols, rows // _NEIGHBOURHOOD))
        bands = max(len(raster.layers) for raster in stack.rasters)
        count = math.ceil(len(xy) / max(1, TASK_BYTES // (4 * bands * window**2)))
        self.slabs = [np.sort(slab) for slab in np.array_split(order, count)]
        self._cells = [np.array([rows[slab], cols[slab]]) for slab in self.slabs]
        self._met: dict[str, set[int]] = {layer: set() for layer in classes}

    @property
    def shape(self) -> tuple[int, int, int, int]:
        channels = channel_features(self.stack.layers, self.classes)
        return sum(map(len, self.slabs)), len(channels), self.window, self.window

    def cut(self, categorical: bool, keep: Keep | None = None, scratch: Any = None) -> None:
        """Cut the rasters that have a categorical layer, or the others."""
        jobs = [
            (number, slab)
            for number, raster in enumerate(self.stack.rasters)
            if categorical == any(layer in self.classes for layer in raster.layers)
            for slab in range(len(self.slabs))
        ]

        def receive(position: int, result: Any) -> None:
            (number, slab), (windows, met) = jobs[position], result
            for layer, codes in met.items():
                self._met[layer] |= codes
                if self.classes[layer] is None:
                    check_class_count(layer, len(self._met[layer]))
            if keep:
                keep(number, slab, windows)
            self._bar.update(len(self.slabs[slab]) * len(self.stack.rasters[number].layers))

        run_tasks([self._task(*job, scratch) for job in jobs], receive, "cut")
        if categorical:
            self._settle_classes()

    def placements(self) -> list[Placement]:
        placements, start = [], 0
        for raster in self.stack.rasters:
            stop = start + len(channel_features(raster.layers, self.classes))
            placements.append(
                Placement(slice(start, stop), [self.classes.get(n) for n in raster.layers])
            )
            start = stop
        return placements

    def _task(self, number: int, slab: int, scratch: Location | None) -> Callable[[], Any]:
        raster = self.stack.rasters[number]
        return partial(
            _cut_slab,
            raster,
            self._cells[slab],
            self.stack.offsets[number],
            self.window,
            frame=self.stack.grid if self.stack.is_framed else None,
            categorical=[layer for layer in raster.layers if layer in self.classes],
            file=scratch and _scratch_file(scratch, number, slab),
        )

    def _settle_classes(self) -> None:
        for layer, met in self._met.items():
            listed = self.classes[layer]
            if listed is None and not met:
                raise PatchimpError(
                    f"Categorical layer {layer!r} is missing in every window. Leave it out, or "
                    f"give its classes: categorical={{{layer!r}: [1, 2, 3]}}."
                )
            if listed is None:
                self.classes[layer] = sorted(met)
            elif others := sorted(met - set(listed)):
                warn(
                    f"Layer {layer!r} also holds the classes {listing(others)}, which "
                    "`categorical` does not list. Their cells are 0 in all of its channels."
                )


def cut_into_memory(cutter: Cutter, check_size: Callable[[tuple[int, ...]], None]) -> np.ndarray:
    """The patches as one array. Categorical layers come first, as they decide its size."""
    check_size(cutter.shape)
    waiting: list[tuple[int, int, np.ndarray]] = []
    cutter.cut(categorical=True, keep=lambda *piece: waiting.append(piece))
    check_size(cutter.shape)
    patches, placements = np.empty(cutter.shape, np.float32), cutter.placements()

    def place(number: int, slab: int, windows: np.ndarray) -> None:
        placement = placements[number]
        place_channels(patches[:, placement.channels], cutter.slabs[slab], windows, placement.codes)

    while waiting:
        place(*waiting.pop())
    cutter.cut(categorical=False, keep=place)
    return patches


def fill_array(
    cutter: Cutter, scratch: Location, array: Location, chunk: int, bar: Any
) -> list[channel_counts.Tally]:
    """Fill an empty zarr array from the scratch files. Each chunk has one writer."""
    size, *point_shape = cutter.shape
    slab_of, place_in_slab = np.empty((2, size), np.int32)
    for slab, points in enumerate(cutter.slabs):
        slab_of[points], place_in_slab[points] = slab, np.arange(len(points))
    # Larger tasks make fewer reads of the scratch files; a small job needs more to share out.
    most = TASK_BYTES // (4 * chunk * math.prod(point_shape))
    step = chunk * max(1, min(most, size // chunk // 16))
    fill = partial(_fill_chunks, scratch, array, cutter.placements(), tuple(point_shape))
    tasks = [
        partial(fill, start, slab_of[start : start + step], place_in_slab[start : start + step])
        for start in range(0, size, step)
    ]
    tallies: list[list[channel_counts.Tally]] = []

    def receive(position: int, counted: list[channel_counts.Tally]) -> None:
        tallies[:] = [channel_counts.total([*tallies, counted])]
        bar.update(min(step, size - position * step) * len(cutter.stack.layers))

    run_tasks(tasks, receive, "write")
    return tallies[0]


def _cut_slab(
    raster: Raster,
    cells: np.ndarray,
    offset: tuple[int, int],
    window: int,
    frame: Grid | None,
    categorical: list[str],
    file: Location | None,
) -> tuple[np.ndarray | None, dict[str, set[int]]]:
    rows, cols = cells
    windows = cut_windows(raster, rows - offset[0], cols - offset[1], window)
    if frame is not None:
        steps = np.arange(window) - window // 2
        inside = frame.holds((rows[:, None] + steps)[..., None], (cols[:, None] + steps)[:, None])
        np.copyto(windows, np.nan, where=~inside[:, None])
    met = {layer: codes_met(layer, windows[:, raster.layers.index(layer)]) for layer in categorical}
    if file is None:
        return windows, met
    file.write(np.ascontiguousarray(windows).data, durable=False)
    return None, met


def _fill_chunks(
    scratch: Location,
    array: Location,
    placements: list[Placement],
    point_shape: tuple[int, ...],
    start: int,
    slab_of: np.ndarray,
    place_in_slab: np.ndarray,
) -> list[channel_counts.Tally]:
    import zarr

    patches = np.empty((len(slab_of), *point_shape), np.float32)
    for slab in np.unique(slab_of):
        rows = np.flatnonzero(slab_of == slab)
        first = int(place_in_slab[rows[0]])
        shapes = [(len(placement.codes), *point_shape[1:]) for placement in placements]
        sizes = [4 * math.prod(shape) for shape in shapes]
        pieces = read_ranges(
            [
                (_scratch_file(scratch, number, slab), first * size, (first + len(rows)) * size)
                for number, size in enumerate(sizes)
            ]
        )
        for placement, shape, piece in zip(placements, shapes, pieces, strict=True):
            windows = np.frombuffer(piece, np.float32).reshape(len(rows), *shape)
            place_channels(patches[:, placement.channels], rows, windows, placement.codes)
    del pieces, piece, windows
    # Looking for chunks that are all NaN would take as long as compressing them.
    stored = zarr.open_array(array.zarr_store, mode="r+").with_config({"write_empty_chunks": True})
    tallies = []
    for first in range(0, len(patches), stored.chunks[0]):
        chunk = patches[first : first + stored.chunks[0]]
        stored[start + first : start + first + len(chunk)] = chunk
        tallies.append(channel_counts.count(chunk))
    return channel_counts.total(tallies)


def _scratch_file(scratch: Location, raster: int, slab: int) -> Location:
    return scratch.child(f"{raster}-{slab}")
