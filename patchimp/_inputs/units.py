"""The units that swaps are made of: channels, everywhere or in some rings or one input."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Features: TypeAlias = dict[str, tuple[str, ...]]  # the channels of each feature


@dataclass(frozen=True)
class Unit:
    """Cells that a point takes from its donor together."""

    name: str
    channels: frozenset[str]
    rings: tuple[int, ...] | None = None  # if given, only these rings of the parts that have rings
    part: str | None = None  # if given, only the part of the inputs that has this name


def ring_numbers(shape: tuple[int, ...]) -> np.ndarray:
    """Return the ring of each (row, col) cell: its steps from the centre, a diagonal being one.

    >>> ring_numbers((3, 4))
    array([[2, 1, 1, 1],
           [2, 1, 0, 1],
           [2, 1, 1, 1]])
    """
    height, width = shape[-2:]
    row_steps = np.abs(np.arange(height) - height // 2)
    col_steps = np.abs(np.arange(width) - width // 2)
    return np.maximum.outer(row_steps, col_steps)
