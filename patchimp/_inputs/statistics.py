"""Match the mean, std and fill of `Inputs`, in any form that users give, to the channels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._inputs.parts import Part

GivenStatistic: TypeAlias = ArrayLike | Mapping[str, float] | None
# Once checked, it is one number for all channels, an array in their order, or a Series by name.
Statistic: TypeAlias = float | np.ndarray | pd.Series | None


def checked_statistic(name: str, statistic: GivenStatistic) -> Statistic:
    """Check the argument ``name`` of `Inputs`, which is "mean", "std" or "fill"."""
    if statistic is None:
        return None
    try:
        numbers = _as_floats(statistic)
    except (TypeError, ValueError) as error:
        raise PatchimpError(f"`{name}` must hold numbers, not {statistic!r:.80}.") from error
    if not np.all(np.isfinite(numbers)):
        raise PatchimpError(f"Every value of `{name}` must be finite.")
    return numbers


def check_std(std: Statistic, has_fill: bool) -> None:
    """Refuse a negative std, and a std of 0 if nothing says what value the channel then has."""
    if std is None or np.all(std > 0) or (has_fill and np.all(std >= 0)):
        return
    raise PatchimpError(
        "Every value of `std` must be above 0. A channel that never varied in training may have "
        "0, if `mean` or `fill` gives its value."
    )


def with_statistics(
    parts: Sequence[Part], mean: Statistic, std: Statistic, fill: Statistic
) -> list[Part]:
    """Return the parts, each with the mean, std and fill of its channels."""
    mean_of = _by_channel("mean", mean, parts)
    std_of = _by_channel("std", std, parts)
    fill_of = mean_of | _by_channel("fill", fill, parts)
    return [
        replace(
            part,
            mean=_for_channels_of(part, mean_of, default=0.0),
            std=_for_channels_of(part, std_of, default=1.0),
            fill=_for_channels_of(part, fill_of, default=np.nan),
        )
        for part in parts
    ]


def _as_floats(statistic: ArrayLike | Mapping[str, float]) -> float | np.ndarray | pd.Series:
    """Return labelled numbers as a Series, others as a flat array, and one number as a float."""
    if isinstance(statistic, xr.DataArray):
        is_labelled = statistic.ndim == 1 and statistic.dims[0] in statistic.coords
        if is_labelled:
            statistic = statistic.to_series()
    if isinstance(statistic, Mapping | pd.Series):
        return pd.Series(dict(statistic), dtype=float).rename(index=str)
    numbers = np.array(statistic, float)
    return numbers.ravel() if numbers.ndim else float(numbers)


def _by_channel(name: str, statistic: Statistic, parts: Sequence[Part]) -> dict[str, float]:
    """Return the statistic called ``name`` as a number for each channel that it speaks of."""
    if statistic is None:
        return {}
    _check_not_of_codes(name, statistic, parts)
    channels = _numeric_channels(parts)
    if isinstance(statistic, pd.Series):
        _check_channel_names(name, statistic.index, parts)
        return dict(zip(statistic.index, statistic, strict=True))
    if isinstance(statistic, float):
        return dict.fromkeys(channels, statistic)

    # An array is in the order of all the channels, or of those of the patches alone.
    patch_channels = next((part.channels for part in parts if part.source == "patches"), channels)
    for channel_order in (channels, patch_channels):
        if len(statistic) == len(channel_order):
            return dict(zip(channel_order, statistic, strict=True))
    raise PatchimpError(
        f"`{name}` has {len(statistic)} values, but the inputs have {len(channels)} channels: "
        f"{listing(channels)}. Give one for each, or a mapping by name."
    )


def _numeric_channels(parts: Sequence[Part]) -> list[str]:
    """Return the names of the channels that can be scaled, each once, in order."""
    channels = [channel for part in parts if part.is_numeric for channel in part.channels]
    return list(dict.fromkeys(channels))


def _check_not_of_codes(
    name: str, statistic: float | np.ndarray | pd.Series, parts: Sequence[Part]
) -> None:
    """Refuse to scale or fill a raster of class codes by the "mean", "std" or "fill" in ``name``.

    The statistic is meant for such a raster if it names it, or if no part is numeric.
    """
    named_channels = statistic.index if isinstance(statistic, pd.Series) else ()
    fits_nothing_else = np.size(statistic) > 0 and not any(part.is_numeric for part in parts)
    for part in parts:
        if part.holds_codes and (part.name in named_channels or fits_nothing_else):
            raise PatchimpError(
                f"{part.name!r} is a raster of integers, so it is taken for class codes, which "
                f"have no `{name}`. If it is a quantity, store it as floats."
            )


def _check_channel_names(name: str, keys: pd.Index, parts: Sequence[Part]) -> None:
    """Refuse the keys of the statistic called ``name`` if one of them looks mistyped.

    The statistics of a whole store may serve a subset of it, so spare keys pass if no channel
    lacks a key.
    """
    channels = _numeric_channels(parts)
    if set(channels) <= set(keys):
        return
    valid_keys = set(channels)
    for part in parts:
        if part.is_numeric:
            valid_keys.update(f"{part.source}/{channel}" for channel in part.channels)
    for key in keys:
        if key not in valid_keys:
            raise unknown(f"channel in `{name}`:", key, channels)


def _for_channels_of(
    part: Part, statistic_by_channel: Mapping[str, float], default: float
) -> np.ndarray | None:
    """Return a statistic for a part, shaped (channel,); None if none of its channels has one.

    A key is a channel's name, or ``<array>/<channel>``. A channel with no key gets ``default``.
    """
    statistic_of_each_channel = [
        statistic_by_channel.get(f"{part.source}/{channel}", statistic_by_channel.get(channel))
        for channel in part.channels
    ]
    if all(number is None for number in statistic_of_each_channel):
        return None
    return np.array([default if number is None else number for number in statistic_of_each_channel])
