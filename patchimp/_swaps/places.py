"""Where in a patch a swap acts: everywhere, in some rings, or in one input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from patchimp._core.errors import PatchimpError


class Footprint(NamedTuple):
    """One input of a model."""

    name: str
    shape: tuple[int, ...]  # of one channel
    channels: frozenset[str]
    has_rings: bool


@dataclass(frozen=True)
class Replacement:
    """One row of the result: the channels that a point takes from its donor, and where."""

    name: str
    channels: frozenset[str]
    rings: tuple[int, ...] | None = None  # only these rings of the inputs that have rings
    part: str | None = None  # only this input
    cells: int = 0
    place: str = ""
    feature: str = ""


def ring_numbers(shape: tuple[int, ...]) -> np.ndarray:
    """Each cell's steps from the point's own, a diagonal step counting as one.

    >>> ring_numbers((3, 4))
    array([[2, 1, 1, 1],
           [2, 1, 0, 1],
           [2, 1, 1, 1]])
    """
    rows, cols = (np.abs(np.arange(size) - size // 2) for size in shape)
    return np.maximum.outer(rows, cols)


def by_ring(
    inputs: Sequence[Footprint], rings: Mapping[str, Sequence[int]] | None, each_ring: bool
) -> list[Replacement]:
    """The named rings; by default the centre, perhaps each ring, and all but the centre."""
    windows = [footprint for footprint in inputs if footprint.has_rings]
    numbers = ring_numbers(max((window.shape for window in windows), key=prod, default=(1, 1)))
    outermost = int(numbers.max())
    if not outermost:
        raise PatchimpError(
            "Context(by='ring') needs a model that takes a window of more than one cell. "
            "Use Permutation, or Context(by='window')."
        )
    if rings is None:
        outer = range(1, outermost + 1)
        single = {f"ring {ring}": [ring] for ring in outer if each_ring}
        rings = {"centre": [0], **single, "all but centre": outer}
    channels = frozenset().union(*(window.channels for window in windows))
    places = []
    for name, members in rings.items():
        if max(members) > outermost:
            raise PatchimpError(
                f"{name!r} lists ring {max(members)}, but the largest window that a model takes "
                f"ends at ring {outermost}. List rings from 0 to {outermost}."
            )
        cells = int(np.isin(numbers, members).sum())
        places.append(Replacement(name, channels, rings=tuple(members), cells=cells, place=name))
    return places


def by_window(inputs: Sequence[Footprint]) -> list[Replacement]:
    """Each input whole."""
    places: dict[str, Replacement] = {}
    for name, shape, channels, _ in inputs:
        channels |= places[name].channels if name in places else frozenset()
        places[name] = Replacement(name, channels, part=name, cells=prod(shape), place=name)
    return list(places.values())
