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
    rings: tuple[int, ...] | None = None  # only these rings of the inputs that have rings
    part: str | None = None  # only this input


def ring_numbers(shape: tuple[int, ...]) -> np.ndarray:
    """Each cell's steps from the point's own, a diagonal step counting as one.

    >>> ring_numbers((3, 4))
    array([[2, 1, 1, 1],
           [2, 1, 0, 1],
           [2, 1, 1, 1]])
    """
    rows, cols = (np.abs(np.arange(size) - size // 2) for size in shape[-2:])
    return np.maximum.outer(rows, cols)
