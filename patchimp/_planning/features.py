"""From channels to features: groups and subsets."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

import xarray as xr

from patchimp._core.columns import channel_features, point_arrays
from patchimp._core.errors import PatchimpError, listing, unknown, warn
from patchimp._inputs.units import Features

Patterns: TypeAlias = str | Iterable[str]  # names of features, which may hold * and ?
Groups: TypeAlias = Mapping[str, Patterns]


def arrange_features(
    store: xr.Dataset,
    feature_of: Mapping[str, str],
    groups: Groups | None,
    chosen: Patterns | None,
) -> tuple[Features, Features]:
    """Return the features to measure, and the others, each as channels by the feature's name.

    ``feature_of`` gives the feature of each channel that a model receives. ``chosen`` is the call's
    `features`, where None is all.
    """
    features = _channels_by_feature(feature_of)
    if groups is not None:
        features = _grouped(features, groups, _names_in(store))
    names = list(features) if chosen is None else _matching(chosen, features, "`features`")
    measured = {name: features.pop(name) for name in names}
    return measured, features


def _names_in(store: xr.Dataset) -> set[str]:
    """Return the name of every column, channel and feature of the store."""
    names = set()
    for name, variable_name in point_arrays(store).items():
        if store.variables[variable_name].ndim == 1:
            names.add(name)
        else:
            feature_of = channel_features(store, variable_name)
            names.update(feature_of, feature_of.values())
    return names


def _channels_by_feature(feature_of: Mapping[str, str]) -> Features:
    features: Features = {}
    for channel, feature in feature_of.items():
        features[feature] = (*features.get(feature, ()), channel)
    return features


def _grouped(features: Features, groups: Groups, store_names: Collection[str]) -> Features:
    """Return each group as one feature, followed by what is left of the other features.

    One set of groups can serve models of fewer layers, so a member that is among ``store_names``
    but reaches no model is passed over, and so is a group that has only such members.
    """
    if not isinstance(groups, Mapping):
        raise PatchimpError(
            "`groups` must map each group's name to its features, such as "
            f"{{'vegetation': ['NDVI', 'SAVI']}}, not {groups!r}."
        )
    channels_of: Features = {}  # of everything that a group may name
    for channels in features.values():
        channels_of |= {channel: (channel,) for channel in channels}
    channels_of |= features
    channels_of |= {name: () for name in sorted(store_names) if name not in channels_of}

    grouped: Features = {}
    for group, patterns in groups.items():
        members = _matching(patterns, channels_of, f"Group {group!r}")
        group_channels = [channel for member in members for channel in channels_of[member]]
        if group_channels:
            grouped[str(group)] = tuple(dict.fromkeys(group_channels))
            _warn_of_split_classes(group, set(group_channels), features)

    in_a_group = {channel for channels in grouped.values() for channel in channels}
    for feature, channels in features.items():
        left_over = tuple(channel for channel in channels if channel not in in_a_group)
        if not left_over:
            continue
        if feature in grouped:
            raise PatchimpError(
                f"Group {feature!r} has the name of a feature outside it. Rename the group."
            )
        grouped[feature] = left_over
    return grouped


def _warn_of_split_classes(group: str, group_channels: set[str], features: Features) -> None:
    """Warn if a group takes some, but not all, of the channels of a categorical feature."""
    for feature, channels in features.items():
        if 0 < len(group_channels.intersection(channels)) < len(channels):
            warn(
                f"Group {group!r} splits the categorical {feature!r}, so a swapped cell can "
                f"have two classes or none. Name {feature!r} to swap its channels together."
            )


def _matching(patterns: Patterns, names: Collection[str], argument: str) -> list[str]:
    """Return the names that match one or more patterns, each once. Every pattern must match.

    ``argument`` names where the patterns were given, for messages.
    """
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    matches: list[str] = []
    for pattern in map(str, patterns):
        if pattern in names:
            matches.append(pattern)
            continue
        by_wildcard = [name for name in names if fnmatchcase(name, pattern)]
        if not by_wildcard:
            raise unknown("feature", pattern, names)
        matches += by_wildcard
    if not matches:
        raise PatchimpError(f"{argument} is empty. Name one or more of {listing(names)}.")
    return list(dict.fromkeys(matches))
