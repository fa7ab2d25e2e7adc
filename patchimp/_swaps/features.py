"""From channels to features: one-hot sets, groups and subsets."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError, listing, unknown, warn

Features: TypeAlias = dict[str, tuple[str, ...]]  # the channels of each feature


def arrange_features(
    feature_of: Mapping[str, str],
    groups: Mapping[str, str | Iterable[str]] | None,
    chosen: str | Iterable[str] | None,
) -> Features:
    """Apply the caller's ``groups`` and ``features`` to the channels that the models receive."""
    features: Features = {}
    for channel, feature in feature_of.items():
        features[feature] = (*features.get(feature, ()), channel)
    if groups is not None:
        features = _grouped(features, groups)
    if chosen is None:
        return features
    return {name: features[name] for name in _matches(chosen, features, "`features`")}


def _grouped(features: Features, groups: Mapping[str, str | Iterable[str]]) -> Features:
    if not isinstance(groups, Mapping):
        raise PatchimpError(
            "`groups` must map each group's name to its features, such as "
            f"{{'vegetation': ['NDVI', 'SAVI']}}, not {groups!r}."
        )
    members: Features = {channel: (channel,) for own in features.values() for channel in own}
    members |= features
    themes: Features = {}
    for theme, patterns in groups.items():
        names = _matches(patterns, members, f"Group {theme!r}")
        themes[str(theme)] = tuple(dict.fromkeys(c for name in names for c in members[name]))
        for feature, own in features.items():
            if 0 < len(set(own) & set(themes[str(theme)])) < len(own):
                warn(
                    f"Group {theme!r} splits the categorical {feature!r}, so a swapped cell can "
                    f"have two classes or none. Name {feature!r} to swap its channels together."
                )
    taken = {channel for own in themes.values() for channel in own}
    for feature, own in features.items():
        if rest := tuple(channel for channel in own if channel not in taken):
            if feature in themes:
                raise PatchimpError(
                    f"Group {feature!r} has the name of a feature outside it. Rename the group."
                )
            themes[feature] = rest
    return themes


def _matches(patterns: Any, names: Collection[str], argument: str) -> list[str]:
    found: list[str] = []
    is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    for pattern in map(str, patterns if is_list else [patterns]):
        matched = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matched:
            raise unknown("feature", pattern, names)
        found += matched
    if not found:
        raise PatchimpError(f"{argument} is empty. Name one or more of {listing(names)}.")
    return list(dict.fromkeys(found))


def _by_prefix(channels: Iterable[str]) -> dict[str, list[str]]:
    """Channels that share a prefix, such as ``geology`` in ``geology_3`` or ``geology=sand``."""
    sets = defaultdict(list)
    for channel in channels:
        for separator in re.finditer(r"(?<=.)[_.:=\[ -](?=.)", channel):
            sets[channel[: separator.start()]].append(channel)
    return {prefix: sets[prefix] for prefix in sorted(sets, key=len) if len(sets[prefix]) > 1}


def one_hot_candidates(channels: Sequence[str]) -> list[str]:
    """The channels whose names would let them be part of a one-hot set."""
    named_alike = {channel for own in _by_prefix(channels).values() for channel in own}
    return [channel for channel in channels if channel in named_alike]


def one_hot_sets(channels: Sequence[str], together: np.ndarray) -> Features:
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
