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


def check_enough_points(store_scores: StoreScores, features: Sequence[list[int]]) -> None:
    """Warn of too few points, or refuse: p channels explain p/n of anything at n points.

    Each of the ``features`` is a list of its channels' numbers.
    """
    varying_channels = [
        number for number, channel in enumerate(store_scores.channels) if channel.varies
    ]
    measured_channels = sorted(set(varying_channels) & set().union(*features))
    if len(varying_channels) < 2 or not measured_channels:
        return
    n_known = np.isfinite(store_scores.means).sum(axis=1)  # (channel,)
    rarest = min(measured_channels, key=lambda number: n_known[number])
    is_known = np.isfinite(store_scores.means[rarest])  # (row,)
    n_channels, n_points, noun = len(varying_channels), int(is_known.sum()), "points"

    # Rows at one location share their patches, but not their columns.
    n_raster_channels = sum(
        store_scores.channels[number].position_in_array is not None for number in varying_channels
    )
    n_locations = len(np.unique(store_scores.location_of_store_row[store_scores.rows[is_known]]))
    if n_raster_channels / n_locations > n_channels / n_points:
        n_channels, n_points, noun = n_raster_channels, n_locations, "locations"

    where = "" if is_known.all() else f" where {store_scores.channels[rarest].name!r} is known"
    facts = f"{n_channels:,} channels (a class counts as one) and {n_points:,} {noun}{where}"
    remedy = "Give the model fewer channels, or add points to the data: they need no target."
    channels_per_point = n_channels / n_points
    if channels_per_point >= 1:
        raise PatchimpError(
            f"Conditional cannot tell what a feature adds with {facts}, as the others then "
            f"explain any feature by chance. {remedy} Permutation has no such limit."
        )
    if channels_per_point > _MOST_CHANNELS_A_POINT:
        warn(
            f"With {facts}, chance explains about {channels_per_point:.0%} of each feature, and "
            f"conditional importances shrink by as much (p/n = {channels_per_point:.2f}). {remedy}"
        )


def name_near_copies(
    store_scores: StoreScores,
    covariance: np.ndarray,
    features: Sequence[list[int]],
    fits: Sequence[FeatureFit],
) -> None:
    """Warn of features that a few others all but explain, unless they are asked for together.

    Each of the ``features`` is a list of its channels' numbers, and has one of the ``fits``.
    ``covariance`` is (channel, channel). A feature's partners are the channels that explain it.
    """
    feature_by_channel_name: dict[str, str] = {}
    for part in store_scores.parts:
        feature_by_channel_name |= part.feature_of
    feature_of_channel = [
        feature_by_channel_name[channel.name] for channel in store_scores.channels
    ]

    near_copy_groups: list[set[str]] = []
    for members, fit in zip(features, fits, strict=True):
        if not fit.r_squared >= _NEAR_COPY:  # it is NaN for a constant
            continue
        partner_numbers = _linear_partners(covariance, members)
        if not partner_numbers:
            partner_numbers = _curved_partners(store_scores, members, fit.curved_trends)
        if partner_numbers:
            near_copy_groups = _merged(
                near_copy_groups,
                {feature_of_channel[number] for number in members + partner_numbers},
            )

    measured_groups = [{feature_of_channel[number] for number in members} for members in features]
    unmeasured_groups = [
        group
        for group in near_copy_groups
        if not any(group <= measured for measured in measured_groups)
    ]
    if not unmeasured_groups:
        return
    shown = [
        sorted(group, key=feature_of_channel.index) for group in unmeasured_groups[:_GROUPS_SHOWN]
    ]
    listed = [listing(group) for group in shown]
    if len(unmeasured_groups) > len(shown):
        listed.append(f"and {len(unmeasured_groups) - len(shown)} more sets")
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
    """Return the few channels that all but explain these, if any do: a copy, or parts of a sum.

    ``members`` are the numbers of one feature's channels, and ``covariance`` is (channel, channel).
    """
    covariance_left = covariance.copy()  # the covariance given the partners so far
    partner_numbers: list[int] = []
    while len(partner_numbers) < _MOST_PARTNERS * len(members):
        variance_explained = np.square(covariance_left[members]).sum(axis=0) / np.maximum(
            covariance_left.diagonal(), _LEAST_VARIANCE
        )
        variance_explained[members] = 0
        best = int(variance_explained.argmax())
        if not variance_explained[best]:
            break
        partner_numbers.append(best)
        covariance_left -= np.outer(covariance_left[best], covariance_left[best]) / max(
            covariance_left[best, best], _LEAST_VARIANCE
        )
        if (
            covariance_left[members, members].sum()
            <= (1 - _NEAR_COPY) * covariance[members, members].sum()
        ):
            return partner_numbers
    return []


def _curved_partners(
    store_scores: StoreScores, members: list[int], trends: list[Trend]
) -> list[int]:
    """Return the channels that explain much of a feature in a curved way, if they are few.

    ``members`` are the numbers of its channels, and ``trends`` their non-linear regressions on
    other channels. Each term of those is a spline or a product of normal scores.
    """
    partner_numbers: set[int] = set()
    for trend in trends:
        for term, variance in trend.regression.variances(store_scores.patches).items():
            if variance > 1 - _NEAR_COPY:
                partner_numbers.update(term.channels)
    return sorted(partner_numbers) if len(partner_numbers) <= _MOST_PARTNERS * len(members) else []
