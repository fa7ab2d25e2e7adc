"""Learn from the training rows how each channel is to be filled and scaled: `Inputs.fit`."""

from collections.abc import Sequence
from math import inf, prod, sqrt
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import TASK_BYTES
from patchimp._inputs.parts import (
    Part,
    StoredValues,
    channel_moments,
    differ_beyond_rounding,
    read_parts,
)


class ChannelScaling(NamedTuple):
    """The statistics of one channel, as `Inputs` takes them."""

    mean: float
    std: float
    fill: float


def learn_scalings(
    store: xr.Dataset, parts: Sequence[Part], rows: np.ndarray
) -> dict[str, ChannelScaling]:
    """Return the scaling of each numeric channel, by its name, from these rows of the store.

    A name that a second array repeats is keyed ``<array>/<channel>`` there.
    """
    widest_parts: dict[str, Part] = {}  # by the name of their array or column
    for part in parts:
        if part.is_numeric and part.shape >= widest_parts.get(part.source, part).shape:
            widest_parts[part.source] = part
    centre_cells_by_part = read_parts(
        store, [part.centre() for part in widest_parts.values()], rows
    )

    scalings: dict[str, ChannelScaling] = {}
    for part, centre_cells in zip(widest_parts.values(), centre_cells_by_part, strict=True):
        for channel, scaling in _scalings_of_part(store, part, rows, centre_cells).items():
            key = f"{part.source}/{channel}" if channel in scalings else channel
            scalings[key] = scaling
    return scalings


def _scalings_of_part(
    store: xr.Dataset, part: Part, rows: np.ndarray, centre_cells: StoredValues
) -> dict[str, ChannelScaling]:
    """Scale each channel by its centre cells, or by whole windows if the centres show no scale.

    Centres that are constant, or all 0 and 1, say nothing of the cells around them. No profile is
    dug in a lake, so a water mask is 0 at every point, though it may be 255 one cell away.
    """
    moments = channel_moments(part.centre(), centre_cells)
    scalings = {
        channel: ChannelScaling(mean, std, fill=mean)
        for channel, mean, std, _ in moments.itertuples()
    }
    shows_no_scale = (moments["is_binary"] | (moments["std"] == 0)).to_numpy()
    if not shows_no_scale.any():
        return scalings

    part_without_scale = part.only(shows_no_scale)
    tallies = {
        channel: _WindowTally(scalings[channel].mean) for channel in part_without_scale.channels
    }
    sorted_rows = np.sort(rows)
    for batch in even_slices(len(rows), _rows_per_read(store, part)):
        (selected,) = read_parts(store, [part_without_scale], sorted_rows[batch])
        cells = part_without_scale.unscaled().scaled(selected)  # (row, channel, ...)
        for index, tally in enumerate(tallies.values()):
            tally.add(cells[:, index])
    return scalings | {channel: tally.scaling() for channel, tally in tallies.items()}


def _rows_per_read(store: xr.Dataset, part: Part) -> int:
    """Return how many rows of a part to read at once. A read copies all the stored channels."""
    stored_channels = 1 if part.is_column else store.variables[part.source].shape[1]
    row_bytes = stored_channels * prod(part.shape) * np.dtype(np.float64).itemsize
    return max(1, TASK_BYTES // row_bytes)


class _WindowTally:
    """What the known cells in one channel's training windows have shown so far."""

    def __init__(self, centre_mean: float) -> None:
        """Start an empty tally of a channel's cells, whose centre cells have this mean."""
        self.centre_mean = centre_mean
        self.cell_count = 0
        self.squared_deviations = 0.0  # summed, from the mean of the centre cells
        self.lowest, self.highest = inf, -inf
        self.is_binary = True
        self.varies = False

    def add(self, cells: np.ndarray) -> None:
        """Count a batch of the channel's cells, of any shape."""
        known = cells[np.isfinite(cells)].astype(np.float64)
        if not known.size:
            return
        self.cell_count += known.size
        self.squared_deviations += np.square(known - self.centre_mean).sum()
        self.lowest = min(self.lowest, known.min())
        self.highest = max(self.highest, known.max())
        self.is_binary &= bool(((known == 0) | (known == 1)).all())
        self.varies = differ_beyond_rounding(self.lowest, self.highest, cells.dtype)

    def scaling(self) -> ChannelScaling:
        """Return the channel's scaling. One of 0 and 1 is left unscaled; a constant has std 0."""
        mean = 0.0 if self.is_binary else self.centre_mean
        if not self.varies:
            std = 0.0
        elif self.is_binary:
            std = 1.0
        else:
            std = sqrt(self.squared_deviations / self.cell_count)
        return ChannelScaling(mean, std, fill=self.centre_mean)
