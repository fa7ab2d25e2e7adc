"""Add up the shares of a network's input elements, by unit and by cell of the patch."""

from collections.abc import Sequence

import numpy as np

from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.pool import Feed, UnitCells


def windows_of(inputs: BoundInputs) -> dict[int, tuple[int, ...]]:
    """The shapes of the arguments that are centred on the point, by their position."""
    parts = inputs.parts if inputs.layout != "table" else []
    return {at: part.shape[-2:] for at, part in enumerate(parts) if part in inputs.with_rings}


class Sums:
    def __init__(self, inputs: BoundInputs, units: Sequence[UnitCells], sample: Feed) -> None:
        self._windows = windows_of(inputs)
        self.has_cells = np.array([bool(unit.keys() & self._windows.keys()) for unit in units])
        self._members = [  # (unit, channel) for each argument
            np.zeros((len(units), argument.shape[axis]), np.float32)
            for argument, axis in zip(sample.arguments, sample.channel_axes, strict=True)
        ]
        for number, unit in enumerate(units):
            for position, cells in unit.items():
                self._members[position][number, cells.channels] = 1

    def by_unit(self, terms: list[np.ndarray]) -> np.ndarray:
        """(draw, unit, row), from (draw, row, channel, cell) for each argument."""
        pairs = zip(self._members, terms, strict=True)
        return np.sum([members @ np.einsum("drcs->dcr", term) for members, term in pairs], axis=0)

    def add_by_cell(self, terms: list[np.ndarray], totals: np.ndarray) -> None:
        """Add all the draws to (row, unit, *window), whose centre is every argument's."""
        for at, shape in self._windows.items():
            top, left = (a // 2 - b // 2 for a, b in zip(totals.shape[2:], shape, strict=True))
            cells = totals[..., top : top + shape[0], left : left + shape[1]]
            members, own = self._members[at], terms[at].sum(axis=0)
            if own.shape[2] < shape[0] * shape[1]:  # a raster's rows stand in for its channels
                members, own = members[:, :1], own.reshape(len(own), 1, -1)
            at_all_times = own.reshape(*own.shape[:2], -1, shape[0] * shape[1]).sum(axis=2)
            cells += (members @ at_all_times).reshape(cells.shape)
