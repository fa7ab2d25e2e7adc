"""Carry only the cells that models read, and not the store's whole rows.

The *cover* of an array or column is the smallest part of it that holds what every model reads.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import Part


def covering_parts(parts: Iterable[Part]) -> dict[str, Part]:
    """Return the unscaled cover of each array or column that these parts read, by its name."""
    covers: dict[str, Part] = {}
    for part in parts:
        cover = covers.get(part.source, part.unscaled())
        covers[part.source] = _widened(cover, part)
    return covers


def narrowed(inputs: BoundInputs, covers: Mapping[str, Part]) -> BoundInputs:
    """Return the same inputs, for rows that hold just the cells that the covers select."""
    parts = [_within(part, covers[part.source]) for part in inputs.parts]
    return replace(inputs, parts=parts)


def _widened(cover: Part, part: Part) -> Part:
    """Return the cover with the channels and the window of another part of its array added."""
    if cover.positions is None or part.positions is None:  # a column is always taken whole
        return cover
    position_of = dict(zip(cover.channels, cover.positions, strict=True))
    position_of |= dict(zip(part.channels, part.positions, strict=True))
    channels = sorted(position_of, key=lambda channel: position_of[channel])
    feature_of = cover.feature_of | part.feature_of
    return replace(
        cover,
        name=part.source,
        feature_of={channel: feature_of[channel] for channel in channels},
        positions=np.array([position_of[channel] for channel in channels]),
        crop=part.crop if part.shape > cover.shape else cover.crop,
    )


def _within(part: Part, cover: Part) -> Part:
    """Return the part with its channels and its crop counted from the start of its cover."""
    if part.is_column:
        return part
    positions = [cover.channels.index(channel) for channel in part.channels]
    crop = [
        slice(inner.start - outer.start, inner.stop - outer.start)
        for inner, outer in zip(part.crop, cover.crop, strict=True)
    ]
    return replace(part, positions=np.array(positions), crop=tuple(crop))
