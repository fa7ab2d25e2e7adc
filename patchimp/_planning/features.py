"""From channels to features: groups and subsets."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from patchimp._core.errors import PatchimpError, listing, unknown, warn
from patchimp._inputs.units import Features


def arrange_features(
    feature_of: Mapping[str, str],
    groups: Mapping[str, str | Iterable[str]] | None,
    chosen: str | Iterable[str] | None,
) -> tuple[Features, Features]:
    """The chosen features and the others, from the channels that the models receive."""
    features: Features = {}
    for channel, feature in feature_of.items():
        features[feature] = (*features.get(feature, ()), channel)
    if groups is not None:
        features = _grouped(features, groups)
    names = list(features) if chosen is None else _matches(chosen, features, "`features`")
    return {name: features.pop(name) for name in names}, features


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
