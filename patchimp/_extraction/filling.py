"""Fill a store on disk with the windows that were cut.

A store holds the points in the table's order with all their channels together, but they are cut by
neighbourhood and raster. So each chunk takes its own stretch of bytes from every scratch file.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from patchimp._core.scheduler import run_tasks
from patchimp._extraction import cutting
from patchimp._extraction.classes import RasterChannels
from patchimp._extraction.cutting import CuttingPlan, RasterPiece
from patchimp._extraction.layers import Layers
from patchimp._folders.location import Location, read_ranges
from patchimp._store import channel_counts

_FEWEST_TASKS = 16  # so that a small store is shared out too


class _Stretch(NamedTuple):
    """Consecutive points of the store, and where each was cut."""

    first_point: int
    bundle_of_point: np.ndarray
    positions_in_bundle: np.ndarray


def fill_array(
    layers: Layers,
    plan: CuttingPlan,
    scratch: Location,
    array: Location,
    points_per_chunk: int,
    progress: bool | None,
) -> list[channel_counts.Tally]:
    """Fill an empty zarr array from the scratch files of windows, and return channels' counts.

    Each task writes a stretch of consecutive points in whole chunks, so each chunk has one writer.
    A tally counts one channel's missing cells and values.
    """
    point_count, patch_shape = plan.point_count, plan.patches_shape(layers)[1:]
    # Larger tasks make fewer reads of the scratch files.
    chunk_bytes = np.float32().nbytes * points_per_chunk * math.prod(patch_shape)
    most_chunks = cutting.TASK_BYTES // chunk_bytes
    chunks_per_task = max(1, min(most_chunks, point_count // points_per_chunk // _FEWEST_TASKS))
    stretches = _stretches(plan, chunks_per_task * points_per_chunk)
    fill = partial(_fill_chunks, scratch, array, layers.raster_channels, patch_shape)
    tallies: list[channel_counts.Tally] = []

    with plan.progress_bar(layers, progress, description="Writing") as bar:

        def receive(task: int, task_tallies: list[channel_counts.Tally]) -> None:
            """Add one task's counts of each channel to the total, and its windows to the bar."""
            nonlocal tallies
            tallies = channel_counts.total([tallies, task_tallies] if tallies else [task_tallies])
            points_written = len(stretches[task].bundle_of_point)
            bar.update(points_written * len(layers.stack.layer_names))

        run_tasks([partial(fill, stretch) for stretch in stretches], receive, name="write")
    return tallies


def _stretches(plan: CuttingPlan, length: int) -> list[_Stretch]:
    """Cut the store's points into runs of ``length``, with each one's place in its bundle."""
    bundle_of_point, positions_in_bundle = np.empty((2, plan.point_count), np.int32)
    for bundle_number, bundle in enumerate(plan.bundles):
        bundle_of_point[bundle.store_rows] = bundle_number
        positions_in_bundle[bundle.store_rows] = np.arange(len(bundle.store_rows))
    return [
        _Stretch(
            first,
            bundle_of_point[first : first + length],
            positions_in_bundle[first : first + length],
        )
        for first in range(0, plan.point_count, length)
    ]


def _fill_chunks(
    scratch: Location,
    array: Location,
    raster_channels: list[RasterChannels],
    patch_shape: tuple[int, ...],
    stretch: _Stretch,
) -> list[channel_counts.Tally]:
    """Write a stretch of consecutive points to the zarr ``array``, from the scratch files.

    Return each channel's counts of missing cells and values. ``raster_channels`` says where each
    raster's bands go in a patch, whose shape is (channel, row, col).
    """
    import zarr

    patches = _gather_patches(scratch, raster_channels, patch_shape, stretch)
    # Looking for chunks that are all NaN would take as long as compressing them.
    stored = zarr.open_array(array.zarr_store, mode="r+").with_config({"write_empty_chunks": True})
    points_per_chunk = stored.chunks[0]
    chunk_tallies = []
    for start in range(0, len(patches), points_per_chunk):
        chunk, first_point = patches[start : start + points_per_chunk], stretch.first_point + start
        stored[first_point : first_point + len(chunk)] = chunk
        chunk_tallies.append(channel_counts.count(chunk, first_point))
    return channel_counts.total(chunk_tallies)


def _gather_patches(
    scratch: Location,
    raster_channels: list[RasterChannels],
    patch_shape: tuple[int, ...],
    stretch: _Stretch,
) -> np.ndarray:
    """Read the (point, channel, row, col) patches of a stretch from the scratch files.

    A stretch is consecutive points, with each one's bundle and position in it. There is a file of
    float32 windows for each raster and bundle. ``raster_channels`` says where each raster's bands
    go.
    """
    patches = np.empty((len(stretch.bundle_of_point), *patch_shape), np.float32)
    _, height, width = patch_shape
    for bundle_number in np.unique(stretch.bundle_of_point).tolist():
        # A bundle's points are in the store's order, so a stretch's lie together in its files.
        rows_in_stretch = np.flatnonzero(stretch.bundle_of_point == bundle_number)
        first_in_bundle = int(stretch.positions_in_bundle[rows_in_stretch[0]])
        byte_ranges = []
        for raster_number, channel_writer in enumerate(raster_channels):
            point_bytes = np.float32().nbytes * len(channel_writer.band_classes) * height * width
            file = RasterPiece(raster_number, bundle_number).file_in(scratch)
            byte_ranges.append(
                (
                    file,
                    first_in_bundle * point_bytes,
                    (first_in_bundle + len(rows_in_stretch)) * point_bytes,
                )
            )
        for channel_writer, window_bytes in zip(
            raster_channels, read_ranges(byte_ranges), strict=True
        ):
            windows = np.frombuffer(window_bytes, np.float32).reshape(
                len(rows_in_stretch), -1, height, width
            )
            channel_writer.write(patches, rows_in_stretch, windows)
    return patches
