"""How far does the model look?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, unknown, whole_number
from patchimp._inputs.parts import Part
from patchimp._inputs.units import Features, Unit, ring_numbers
from patchimp._methods.question import Question
from patchimp._methods.result import text
from patchimp._methods.skill import SkillLost
from patchimp._methods.study import Study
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
        checked = {str(name): _ring_list(name, rings) for name, rings in self.rings.items()}
        self._set("rings", checked)

    def question(self, study: Study) -> Question:
        return _SwapsByPlace(self, study)

    def _title(self) -> str:
        swapped_by = f"feature and {self.by}" if self.per_feature else self.by
        return f"context by {swapped_by}{self._donors_phrase()}"


def _ring_list(name: str, rings: Any) -> tuple[int, ...]:
    """Check the ring numbers that the user gave under one name, and return them sorted."""
    listed = rings if pd.api.types.is_list_like(rings) else [rings]
    numbers = sorted({whole_number(f"A ring of {name!r}", ring, least=0) for ring in listed})
    if not numbers:
        raise PatchimpError(
            f"{name!r} in `rings` is empty. List one or more rings; 0 is the centre."
        )
    return tuple(numbers)


@dataclass(frozen=True)
class _Place(Unit):
    """A unit that is a place in the patch: some rings, or one of the model's inputs."""

    cell_count: int = 0  # in one channel
    place_name: str = ""  # without the feature's
    feature: str = ""  # the one feature that is swapped there, if not all


class _SwapsByPlace(SkillLost[Context]):
    def __init__(self, method: Context, study: Study) -> None:
        """Make a unit of each place in the patch: a set of rings, or one of the models' inputs."""
        if method.by == "ring":
            windows = [part for bound in study.models for part in bound.inputs.with_rings]
            places = _ring_places(windows, method.rings, each_ring=not method.per_feature)
        else:
            places = _window_places([part for bound in study.models for part in bound.inputs.parts])
        self.places = _with_features(places, study.features, method.per_feature)
        if not self.places:
            raise PatchimpError("None of `features` has a patch. Name one that is a raster.")
        super().__init__(method, study, self.places)

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        if not self.method.per_feature:  # every place swaps the same channels, so list them once
            channels = {channel for place in self.places for channel in place.channels}
            settings["channels"] = {"": sorted(channels)}
        return settings

    def coordinates(self) -> dict[str, Any]:
        """Add each unit's count of cells, its place in the patch, and the feature swapped."""
        by_place: dict[str, Any] = {
            "cells": [place.cell_count for place in self.places],
            "place": text(place.place_name for place in self.places),
            "swapped": text(place.feature for place in self.places),
        }
        if self.method.by == "ring":
            by_place["ring_from"] = [min(place.rings or ()) for place in self.places]
            by_place["ring_to"] = [max(place.rings or ()) for place in self.places]
        coords = {name: ("feature", of_each_place) for name, of_each_place in by_place.items()}
        return super().coordinates() | coords


def _with_features(places: Sequence[_Place], features: Features, per_feature: bool) -> list[_Place]:
    """Narrow each place to the channels of each feature in turn, or of all the features at once.

    A place is a unit that covers some rings of the patch, or one of the models' inputs.
    """
    if not per_feature:
        all_channels = [channel for channels in features.values() for channel in channels]
        features = {"": tuple(all_channels)}
    narrowed = []
    for feature, feature_channels in features.items():
        for place in places:
            channels = place.channels.intersection(feature_channels)
            if channels:
                name = f"{feature}: {place.name}" if feature else place.name
                narrowed.append(replace(place, name=name, channels=channels, feature=feature))
    return narrowed


def _ring_places(
    windows: Sequence[Part], rings: Mapping[str, Sequence[int]] | None, each_ring: bool
) -> list[_Place]:
    """Make a place of each named set of rings in the models' windows.

    By default the sets are the centre, each ring if ``each_ring``, and all but the centre.
    """
    largest_shape = max((window.shape for window in windows), key=prod, default=(1, 1))
    ring_of_cell = ring_numbers(largest_shape)
    outermost = int(ring_of_cell.max())
    if not outermost:
        raise PatchimpError(
            "Context(by='ring') needs a model that takes a window of more than one cell. "
            "Use Permutation, or Context(by='window')."
        )
    if rings is None:
        outer_rings = range(1, outermost + 1)
        single_rings = {f"ring {ring}": [ring] for ring in outer_rings} if each_ring else {}
        rings = {"centre": [0], **single_rings, "all but centre": outer_rings}

    channels = frozenset(channel for window in windows for channel in window.channels)
    places = []
    for name, ring_list in rings.items():
        if max(ring_list) > outermost:
            raise PatchimpError(
                f"{name!r} lists ring {max(ring_list)}, but the largest window that a model takes "
                f"ends at ring {outermost}. List rings from 0 to {outermost}."
            )
        cell_count = int(np.isin(ring_of_cell, ring_list).sum())
        places.append(
            _Place(name, channels, rings=tuple(ring_list), cell_count=cell_count, place_name=name)
        )
    return places


def _window_places(parts: Sequence[Part]) -> list[_Place]:
    """Make a unit of each of the models' inputs. Inputs that share a name are one unit.

    Each of the ``parts`` is one input.
    """
    places: dict[str, _Place] = {}
    for part in parts:
        channels = frozenset(part.channels)
        if part.name in places:
            channels |= places[part.name].channels
        cell_count = prod(part.shape[-2:])
        places[part.name] = _Place(
            part.name, channels, part=part.name, cell_count=cell_count, place_name=part.name
        )
    return list(places.values())
