"""Carry only the cells that models read, and not the store's whole rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import Part


def covering_parts(parts: Iterable[Part]) -> dict[str, Part]:
    """For each array or column, the least unscaled part that holds all these parts of it."""
    covers: dict[str, Part] = {}
    for part in parts:
        cover = covers.setdefault(part.source, part.unscaled())
        if part.positions is not None and cover.positions is not None:
            places = dict(zip(cover.channels, cover.positions, strict=True))
            places |= dict(zip(part.channels, part.positions, strict=True))
            channels = sorted(places, key=places.__getitem__)
            feature_of = cover.feature_of | part.feature_of
            covers[part.source] = replace(
                cover,
                name=part.source,
                feature_of={channel: feature_of[channel] for channel in channels},
                positions=np.array([places[channel] for channel in channels]),
                crop=max(cover, part, key=lambda own: own.shape).crop,
            )
    return covers


def narrowed(inputs: BoundInputs, covers: Mapping[str, Part]) -> BoundInputs:
    """The same inputs, for rows that hold just what the covers select."""

    def within(part: Part, cover: Part) -> Part:
        if part.is_column:
            return part
        cuts = zip(part.crop, cover.crop, strict=True)
        return replace(
            part,
            positions=np.array(list(map(cover.channels.index, part.channels))),
            crop=tuple(slice(own.start - of.start, own.stop - of.start) for own, of in cuts),
        )

    return replace(inputs, parts=[within(part, covers[part.source]) for part in inputs.parts])
