"""Fill a store on disk with the windows that were cut.

A store holds the points in the table's order with all their channels together, but they are cut by
neighbourhood and raster. So each chunk takes its own stretch of bytes from every scratch file.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from patchimp._core.scheduler import run_tasks
from patchimp._extraction import cutting
from patchimp._extraction.classes import place_channels
from patchimp._extraction.cutting import ChannelSpan, Cutter, scratch_file
from patchimp._folders.location import Location, read_ranges
from patchimp._store import channel_counts


def fill_array(
    cutter: Cutter, scratch: Location, array: Location, chunk: int, bar: Any
) -> list[channel_counts.Tally]:
    """Fill an empty zarr array from the scratch files. Each chunk has one writer."""
    size, *point_shape = cutter.shape
    slab_of, place_in_slab = np.empty((2, size), np.int32)
    for slab, points in enumerate(cutter.slabs):
        slab_of[points], place_in_slab[points] = slab, np.arange(len(points))
    # Larger tasks make fewer reads of the scratch files; a small job needs more to share out.
    most = cutting.TASK_BYTES // (4 * chunk * math.prod(point_shape))
    step = chunk * max(1, min(most, size // chunk // 16))
    fill = partial(_fill_chunks, scratch, array, cutter.spans(), tuple(point_shape))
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


def _fill_chunks(
    scratch: Location,
    array: Location,
    spans: list[ChannelSpan],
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
        shapes = [(len(span.codes), *point_shape[1:]) for span in spans]
        sizes = [4 * math.prod(shape) for shape in shapes]
        pieces = read_ranges(
            [
                (scratch_file(scratch, number, slab), first * size, (first + len(rows)) * size)
                for number, size in enumerate(sizes)
            ]
        )
        for span, shape, piece in zip(spans, shapes, pieces, strict=True):
            windows = np.frombuffer(piece, np.float32).reshape(len(rows), *shape)
            place_channels(patches[:, span.channels], rows, windows, span.codes)
    del pieces, piece, windows
    # Looking for chunks that are all NaN would take as long as compressing them.
    stored = zarr.open_array(array.zarr_store, mode="r+").with_config({"write_empty_chunks": True})
    tallies = []
    for first in range(0, len(patches), stored.chunks[0]):
        chunk = patches[first : first + stored.chunks[0]]
        stored[start + first : start + first + len(chunk)] = chunk
        tallies.append(channel_counts.count(chunk, start + first))
    return channel_counts.total(tallies)
