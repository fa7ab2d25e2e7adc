"""Find ready-made one-hot sets among the channels, so that each is swapped as one feature."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import listing, warn
from patchimp._core.lazy import read_here
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import Part, stored_values
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Features


def joined_features(
    store: xr.Dataset, inputs: Sequence[BoundInputs], sample: Pool, rows: np.ndarray
) -> dict[str, str]:
    """The feature of each channel that a model receives, with ready-made one-hot sets joined."""
    feature_of = {channel: own for bound in inputs for channel, own in bound.feature_of.items()}
    candidates = set(_candidates([c for c, own in feature_of.items() if c == own]))
    parts = [part for bound in inputs for part in bound.parts if part.is_numeric]
    parts = [part for part in parts if candidates.intersection(part.channels)]
    for channels, cells in _binary_in_sample(store, parts, candidates, sample, rows):
        axes = (0, *range(2, cells.ndim))
        ones = (cells == 1).astype(np.float32)
        is_binary, together = read_here(_is_binary(cells), np.tensordot(ones, ones, (axes, axes)))
        binary = list(np.array(channels)[is_binary])
        for prefix, members in _exclusive_sets(
            binary, together[is_binary][:, is_binary] > 0
        ).items():
            name = f"{prefix}_*" if prefix in feature_of.values() else str(prefix)
            feature_of |= dict.fromkeys(map(str, members), name)
            warn(
                f"The 0/1 channels {listing(members)} are never 1 together, so they are joined as "
                f"the one-hot feature {name!r}. If they are separate layers, give them names that "
                "begin differently."
            )
    return feature_of


def _is_binary(cells: Any) -> Any:
    return ((cells == 0) | (cells == 1) | np.isnan(cells)).all(axis=(0, *range(2, cells.ndim)))


def _binary_in_sample(
    store: xr.Dataset, parts: Sequence[Part], candidates: set[str], sample: Pool, rows: np.ndarray
) -> list[tuple[list[str], Any]]:
    """For each array, and for the columns as one, the channels that may be 0/1 and their cells."""
    found: list[tuple[list[str], Any]] = []
    columns = {}
    for source in dict.fromkeys(part.source for part in parts):
        own = [part for part in parts if part.source == source]
        values, seen = stored_values(store, source), sample.values[source]
        if own[0].is_column:
            bare = own[0].unscaled()
            if _is_binary(bare.scaled(seen, None)).all():
                columns[bare.channels[0]] = bare.scaled(values[rows], np.float32)
            continue
        may_be = _is_binary(seen)
        position = {
            channel: index
            for part in own
            for channel, index in zip(part.channels, part.positions, strict=True)  # type: ignore[arg-type]
            if channel in candidates and may_be[index]
        }
        if len(position) > 1:
            found.append((list(position), values[:, list(position.values())][rows]))
    return [*found, (list(columns), np.hstack(list(columns.values())))] if columns else found


def _by_prefix(channels: Iterable[str]) -> dict[str, list[str]]:
    """Channels that share a prefix, such as ``geology`` in ``geology_3`` or ``geology=sand``."""
    sets = defaultdict(list)
    for channel in channels:
        for separator in re.finditer(r"(?<=.)[_.:=\[ -](?=.)", channel):
            sets[channel[: separator.start()]].append(channel)
    return {prefix: sets[prefix] for prefix in sorted(sets, key=len) if len(sets[prefix]) > 1}


def _candidates(channels: Sequence[str]) -> list[str]:
    """The channels whose names would let them be part of a one-hot set."""
    named_alike = {channel for own in _by_prefix(channels).values() for channel in own}
    return [channel for channel in channels if channel in named_alike]


def _exclusive_sets(channels: Sequence[str], together: np.ndarray) -> Features:
    """Sets among 0/1 channels, given whether each pair is ever 1 in the same cell."""
    position = {channel: index for index, channel in enumerate(channels)}
    found: dict[tuple[str, ...], str] = {}
    for prefix, members in _by_prefix(channels).items():
        index = [position[channel] for channel in members]
        pairs = together[np.ix_(index, index)]
        is_free = not any(members[0] in own for own in found)
        exclusive = pairs.diagonal().any() and not np.triu(pairs, 1).any()
        # The shortest prefix decides the set, and the longest that all share names it.
        if tuple(members) in found or (is_free and exclusive):
            found[tuple(members)] = prefix
    return {prefix: members for members, prefix in found.items()}
