"""Add up the shares of a network's input elements, by unit and by cell of the patch."""

from collections.abc import Sequence

import numpy as np

from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.pool import Feed, UnitCells


def windows_of(inputs: BoundInputs) -> dict[int, tuple[int, ...]]:
    """Return the (height, width) of each argument that is centred on the point, by its position."""
    if inputs.layout == "table":
        return {}
    return {
        position: part.shape[-2:]
        for position, part in enumerate(inputs.parts)
        if part in inputs.with_rings
    }


class ShareSums:
    """Adds up element shares, which are a (draw, row, channel, cell) array for each argument."""

    def __init__(self, inputs: BoundInputs, units: Sequence[UnitCells], sample: Feed) -> None:
        """Note which channels of each argument belong to each unit, and the arguments' windows."""
        self._windows = windows_of(inputs)
        # Whether each unit is in an argument that has a window.
        self.has_cells = np.array([bool(unit.keys() & self._windows.keys()) for unit in units])
        # For each argument, (unit, channel) is 1 where the unit has the channel.
        self._memberships = [
            np.zeros((len(units), argument.shape[axis]), np.float32)
            for argument, axis in zip(sample.arguments, sample.channel_axes, strict=True)
        ]
        for number, unit in enumerate(units):
            for position, cells in unit.items():
                self._memberships[position][number, cells.channels] = 1

    def by_unit(self, element_shares: list[np.ndarray]) -> np.ndarray:
        """Sum each argument's (draw, row, channel, cell) shares to (draw, unit, row)."""
        by_argument = []
        for membership, shares in zip(self._memberships, element_shares, strict=True):
            # This sums over the cells, and leaves (draw, channel, row).
            by_channel = np.einsum("drcs->dcr", shares)
            by_argument.append(membership @ by_channel)
        return np.sum(by_argument, axis=0)

    def add_by_cell(self, element_shares: list[np.ndarray], totals: np.ndarray) -> None:
        """Add all the draws to (row, unit, height, width) totals, centred as every argument is.

        ``element_shares`` is (draw, row, channel, cell) for each argument, and a membership is
        (unit, channel), with 1 where the unit has the channel.
        """
        total_height, total_width = totals.shape[2:]
        for position, (height, width) in self._windows.items():
            membership = self._memberships[position]
            shares = element_shares[position].sum(axis=0)  # (row, channel, cell)
            row_count, channel_count, cell_count = shares.shape
            if cell_count < height * width:  # a raster's rows stand in for its channels
                membership, channel_count = membership[:, :1], 1
            over_all_times = shares.reshape(row_count, channel_count, -1, height * width).sum(
                axis=2
            )
            top, left = total_height // 2 - height // 2, total_width // 2 - width // 2
            window_totals = totals[..., top : top + height, left : left + width]
            window_totals += (membership @ over_all_times).reshape(window_totals.shape)
