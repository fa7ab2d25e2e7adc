"""Say when the other features explain too much: by chance, or because some are near-copies."""

from collections.abc import Sequence

import numpy as np

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._methods.conditional.features import FeatureFit
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.conditional.ties import Trend

_MOST_CHANNELS_A_POINT = 0.2
_NEAR_COPY = 0.96  # as R², so a correlation of 0.98
_MOST_PARTNERS = 3  # for each channel of a feature
_GROUPS_SHOWN = 5
_LEAST_VARIANCE = 1e-9


def check_enough_points(stored: StoreScores, features: Sequence[list[int]]) -> None:
    """Warn of too few points, or refuse: p channels explain p/n of anything at n points."""
    varying = [number for number, channel in enumerate(stored.channels) if channel.varies]
    asked = sorted(set(varying) & set().union(*features))
    if len(varying) < 2 or not asked:
        return
    n_known = np.isfinite(stored.means).sum(axis=1)
    rarest = min(asked, key=lambda number: n_known[number])
    is_known = np.isfinite(stored.means[rarest])
    n_channels, n_points, noun = len(varying), int(is_known.sum()), "points"

    # Rows at one location share their patches, but not their columns.
    n_in_arrays = sum(stored.channels[number].index is not None for number in varying)
    n_locations = len(np.unique(stored.store_locations[stored.rows[is_known]]))
    if n_in_arrays / n_locations > n_channels / n_points:
        n_channels, n_points, noun = n_in_arrays, n_locations, "locations"

    where = "" if is_known.all() else f" where {stored.channels[rarest].name!r} is known"
    facts = f"{n_channels:,} channels (a class counts as one) and {n_points:,} {noun}{where}"
    remedy = "Give the model fewer channels, or add points to the data: they need no target."
    ratio = n_channels / n_points
    if ratio >= 1:
        raise PatchimpError(
            f"Conditional cannot tell what a feature adds with {facts}, as the others then "
            f"explain any feature by chance. {remedy} Permutation has no such limit."
        )
    if ratio > _MOST_CHANNELS_A_POINT:
        warn(
            f"With {facts}, chance explains about {ratio:.0%} of each feature, and "
            f"conditional importances shrink by as much (p/n = {ratio:.2f}). {remedy}"
        )


def name_near_copies(
    stored: StoreScores,
    covariance: np.ndarray,
    features: Sequence[list[int]],
    fits: Sequence[FeatureFit],
) -> None:
    """Warn of features that a few others all but explain, unless they are asked for together."""
    feature_of: dict[str, str] = {}
    for part in stored.parts:
        feature_of |= part.feature_of
    names = [feature_of[channel.name] for channel in stored.channels]

    groups: list[set[str]] = []
    for members, fit in zip(features, fits, strict=True):
        if not fit.explained >= _NEAR_COPY:  # it is NaN for a constant
            continue
        partners = _linear_partners(covariance, members)
        if not partners:
            partners = _curved_partners(stored, members, fit.curved_trends)
        if partners:
            groups = _merged(groups, {names[number] for number in members + partners})

    asked = [{names[number] for number in members} for members in features]
    unasked = [group for group in groups if not any(group <= feature for feature in asked)]
    if not unasked:
        return
    shown = [sorted(group, key=names.index) for group in unasked[:_GROUPS_SHOWN]]
    listed = [listing(group) for group in shown]
    if len(unasked) > len(shown):
        listed.append(f"and {len(unasked) - len(shown)} more sets")
    proposed = {f"{group[0]} and its like": group for group in shown}
    warn(
        f"Some features are near-copies, or follow from each other: {'; '.join(listed)}. Given the "
        "others each adds little, however much they matter together. To measure that, pass "
        f"groups={proposed}."
    )


def _merged(groups: list[set[str]], new_group: set[str]) -> list[set[str]]:
    """Return the groups with one more, which absorbs those that it overlaps."""
    apart = [group for group in groups if group.isdisjoint(new_group)]
    overlapping = [group for group in groups if not group.isdisjoint(new_group)]
    return [*apart, new_group.union(*overlapping)]


def _linear_partners(covariance: np.ndarray, members: list[int]) -> list[int]:
    """Return the few channels that all but explain these, if any do: a copy, or parts of a sum."""
    left = covariance.copy()  # the covariance given the partners so far
    partners: list[int] = []
    while len(partners) < _MOST_PARTNERS * len(members):
        gains = np.square(left[members]).sum(axis=0) / np.maximum(left.diagonal(), _LEAST_VARIANCE)
        gains[members] = 0
        best = int(gains.argmax())
        if not gains[best]:
            break
        partners.append(best)
        left -= np.outer(left[best], left[best]) / max(left[best, best], _LEAST_VARIANCE)
        if left[members, members].sum() <= (1 - _NEAR_COPY) * covariance[members, members].sum():
            return partners
    return []


def _curved_partners(stored: StoreScores, members: list[int], trends: list[Trend]) -> list[int]:
    """Return the channels that carry a feature's curved trends, if they are few."""
    partners: set[int] = set()
    for trend in trends:
        for term, variance in trend.terms.variances(stored.patches).items():
            if variance > 1 - _NEAR_COPY:
                partners.update(term.channels)
    return sorted(partners) if len(partners) <= _MOST_PARTNERS * len(members) else []
