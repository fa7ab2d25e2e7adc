"""Say when the other features explain too much: by chance, or because some are near-copies."""

from collections.abc import Sequence

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._methods.conditional.store_scores import StoreScores

_MOST_CHANNELS_A_POINT = 0.2
_NEAR_COPY = 0.96  # as R², so a correlation of 0.98
_MOST_PARTNERS = 3
_GROUPS_SHOWN = 5


def check_enough_points(
    stored: StoreScores, locations: np.ndarray, sets: Sequence[list[int]]
) -> None:
    """With p other channels and n points, chance explains p/n of any feature."""
    varying = [number for number, own in enumerate(stored.channels) if own.varies]
    asked = sorted(set(varying).intersection(number for own in sets for number in own))
    if len(varying) < 2 or not asked:
        return
    known = np.isfinite(stored.means).sum(axis=1)
    rarest = min(asked, key=lambda number: known[number])
    is_known = np.isfinite(stored.means[rarest])
    where = "" if is_known.all() else f" where {stored.channels[rarest].name!r} is known"
    # Rows at one location share their patches, but not their columns.
    of_arrays = sum(stored.channels[number].number is not None for number in varying)
    counts = [
        (len(varying), int(is_known.sum()), "points"),
        (of_arrays, len(np.unique(locations[stored.rows[is_known]])), "locations"),
    ]
    channels, points, unit = max(counts, key=lambda own: own[0] / own[1])
    facts = f"{channels:,} channels (a class counts as one) and {points:,} {unit}{where}"
    remedy = "Give the model fewer channels, or add points to the data: they need no target."
    if channels >= points:
        raise PatchimpError(
            f"Conditional cannot tell what a feature adds with {facts}, as the others then "
            f"explain any feature by chance. {remedy} Permutation has no such limit."
        )
    if channels > _MOST_CHANNELS_A_POINT * points:
        warn(
            f"With {facts}, chance explains about {channels / points:.0%} of each feature, and "
            f"conditional importances shrink by as much (p/n = {channels / points:.2f}). {remedy}"
        )


def name_near_copies(
    stored: StoreScores, covariance: np.ndarray, sets: Sequence[list[int]], explained: np.ndarray
) -> None:
    feature_of = {c: feature for part in stored.parts for c, feature in part.feature_of.items()}
    names = [feature_of[channel.name] for channel in stored.channels]
    groups: list[set[str]] = []
    for own, share in zip(sets, explained, strict=True):
        if share >= _NEAR_COPY and (partners := _partners(covariance, own)):
            group = {names[number] for number in own + partners}
            joined = [other for other in groups if other & group]
            groups = [other for other in groups if other not in joined] + [group.union(*joined)]
    asked = [{names[number] for number in own} for own in sets]
    listed = [
        sorted(group, key=names.index) for group in groups if not any(group <= own for own in asked)
    ]
    if listed:
        shown = listed[:_GROUPS_SHOWN]
        more = f"; and {len(listed) - len(shown)} more sets" * (len(listed) > len(shown))
        proposed = {f"{group[0]} and its like": group for group in shown}
        warn(
            "Some features are near-copies, or follow from each other: "
            f"{'; '.join(map(listing, shown))}{more}. Given the others each adds little, however "
            f"much they matter together. To measure that, pass groups={proposed}."
        )


def _partners(covariance: np.ndarray, own: list[int]) -> list[int]:
    """The few other channels that all but explain these, if any do: a copy, or parts of a sum."""
    left, partners = covariance.copy(), list[int]()
    while len(partners) < _MOST_PARTNERS * len(own):
        gains = np.square(left[own]).sum(axis=0) / np.maximum(left.diagonal(), 1e-9)
        gains[own] = 0
        if not gains[best := int(gains.argmax())]:
            break
        partners.append(best)
        left -= np.outer(left[best], left[best]) / max(left[best, best], 1e-9)
        if left[own, own].sum() <= (1 - _NEAR_COPY) * covariance[own, own].sum():
            return partners
    return []
