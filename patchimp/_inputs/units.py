"""The units that swaps are made of: channels, everywhere or in some rings or one input."""

from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError, listing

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


def check_no_overlap(features: Features, consequence: str) -> None:
    """Refuse groups that have a channel in common. ``consequence`` is a clause that says why."""
    uses = Counter(channel for channels in features.values() for channel in channels)
    shared = {channel for channel, count in uses.items() if count > 1}
    if shared:
        groups = [name for name, channels in features.items() if shared.intersection(channels)]
        raise PatchimpError(
            f"The groups {listing(groups)} overlap in {listing(sorted(shared))}, {consequence}. "
            "Put each feature in one group."
        )
