"""How far does the model look?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, unknown, whole_number
from patchimp._inputs.parts import Part
from patchimp._inputs.units import Unit, ring_numbers
from patchimp._methods.question import Question, Study
from patchimp._methods.result import text
from patchimp._methods.skill import SkillLost
from patchimp._methods.swapping import Swapping


@dataclass(frozen=True, kw_only=True, eq=False)
class Context(Swapping):
    """How far from the point does the model look?

    Each point takes a part of its patch, such as one ring of cells, from its donor.

    Parameters
    ----------
    by
        ``"ring"``: the centre cell, each ring of cells around it, and all but the centre.
        ``"window"``: each of the model's inputs whole.
    rings
        Named sets of rings to swap instead, such as ``{"near": [0, 1], "far": [2, 3]}``.
    per_feature
        Cross each feature with the centre and the rest, or with ``rings`` or the windows.
    draws, within, metric, seed
        As in `Permutation`, and giving the same donors.

    Examples
    --------
    >>> import patchimp as pi
    >>> print(pi.Context(per_feature=True, within="region"))
    context by feature and ring within region, 5 draws
    """

    by: Literal["ring", "window"] = "ring"
    rings: Mapping[str, Sequence[int]] | None = None
    per_feature: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by not in ("ring", "window"):
            raise unknown("value of `by`:", self.by, ["ring", "window"])
        if self.per_feature not in (True, False):
            raise PatchimpError(f"`per_feature` must be True or False, not {self.per_feature!r}.")
        if self.rings is None:
            return
        if self.by != "ring":
            raise PatchimpError("`rings` goes with by='ring'. Drop one of them.")
        if not isinstance(self.rings, Mapping) or not self.rings:
            raise PatchimpError(
                "`rings` must map names to ring numbers, such as {'near': [0, 1], 'far': [2, 3]}, "
                f"not {self.rings!r}."
            )
        self._set("rings", {str(name): _ring_list(name, own) for name, own in self.rings.items()})

    def question(self, study: Study) -> Question:
        return _Places(self, study)

    def _what(self) -> str:
        return f"context by {'feature and ' * bool(self.per_feature)}{self.by}{self._where()}"


def _ring_list(name: str, rings: Any) -> tuple[int, ...]:
    listed = rings if pd.api.types.is_list_like(rings) else [rings]
    numbers = sorted({whole_number(f"A ring of {name!r}", ring, least=0) for ring in listed})
    if not numbers:
        raise PatchimpError(
            f"{name!r} in `rings` is empty. List one or more rings; 0 is the centre."
        )
    return tuple(numbers)


@dataclass(frozen=True)
class _Place(Unit):
    cells: int = 0
    place: str = ""
    feature: str = ""


class _Places(SkillLost):
    def __init__(self, method: Context, study: Study) -> None:
        if method.by == "ring":
            windows = [part for runner in study.runners for part in runner.inputs.with_rings]
            places = _by_ring(windows, method.rings, each_ring=not method.per_feature)
        else:
            places = _by_window([part for runner in study.runners for part in runner.inputs.parts])
        features = study.features
        if not method.per_feature:
            features = {"": tuple(channel for own in features.values() for channel in own)}
        self.places = [
            replace(
                place,
                name=f"{feature}: {place.name}" if feature else place.name,
                channels=channels,
                feature=feature,
            )
            for feature, own in features.items()
            for place in places
            if (channels := place.channels.intersection(own))
        ]
        if not self.places:
            raise PatchimpError("None of `features` has a patch. Name one that is a raster.")
        super().__init__(method, study, self.places)

    def settings(self) -> dict[str, Any]:
        channels = {"": sorted(set().union(*(place.channels for place in self.places)))}
        return super().settings() | ({} if self.method.per_feature else {"channels": channels})

    def coordinates(self) -> dict[str, Any]:
        coords: dict[str, Any] = {
            "cells": [place.cells for place in self.places],
            "place": text(place.place for place in self.places),
            "swapped": text(place.feature for place in self.places),
        }
        if self.method.by == "ring":
            coords["ring_from"] = [min(place.rings or ()) for place in self.places]
            coords["ring_to"] = [max(place.rings or ()) for place in self.places]
        return super().coordinates() | {name: ("feature", own) for name, own in coords.items()}


def _by_ring(
    windows: Sequence[Part], rings: Mapping[str, Sequence[int]] | None, each_ring: bool
) -> list[_Place]:
    """The named rings; by default the centre, perhaps each ring, and all but the centre."""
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
        places.append(_Place(name, channels, rings=tuple(members), cells=cells, place=name))
    return places


def _by_window(parts: Sequence[Part]) -> list[_Place]:
    """Each input whole."""
    places: dict[str, _Place] = {}
    for name, shape, channels in ((p.name, p.shape, frozenset(p.channels)) for p in parts):
        channels |= places[name].channels if name in places else frozenset()
        places[name] = _Place(name, channels, part=name, cells=prod(shape[-2:]), place=name)
    return list(places.values())
