"""Find ready-made one-hot sets among the channels, so that each is swapped as one feature."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.errors import listing, warn
from patchimp._core.lazy import read_here
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import Part, stored_values
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Features

_SEPARATOR = re.compile(r"(?<=.)[_.:=\[ -](?=.)")  # between a layer's name and a class's


class _BinaryChannels(NamedTuple):
    """Channels of one array, or the columns, that hold only 0 and 1 in the sample."""

    channels: list[str]
    cells: Any  # (row, channel, ...) in all the scored rows; a NumPy or dask array


def joined_features(
    store: xr.Dataset, inputs: Sequence[BoundInputs], sample: Pool, rows: np.ndarray
) -> dict[str, str]:
    """Return the feature of each channel that the models receive, with one-hot sets joined.

    A set's channels have names that begin alike, hold only 0 and 1 in these ``rows`` of the store,
    and are never 1 together.
    """
    feature_of: dict[str, str] = {}
    for model_inputs in inputs:
        feature_of |= model_inputs.feature_of
    ungrouped_channels = [channel for channel, feature in feature_of.items() if channel == feature]
    named_alike = {
        channel for group in _by_prefix(ungrouped_channels).values() for channel in group
    }
    parts = [part for model_inputs in inputs for part in model_inputs.parts]
    parts = [part for part in parts if part.is_numeric and named_alike.intersection(part.channels)]

    for binary_channels in _binary_in_sample(store, parts, named_alike, sample, rows):
        for prefix, channels in _one_hot_sets(binary_channels).items():
            feature = f"{prefix}_*" if prefix in feature_of.values() else prefix
            feature_of |= dict.fromkeys(channels, feature)
            warn(
                f"The 0/1 channels {listing(channels)} are never 1 together, so they are joined as "
                f"the one-hot feature {feature!r}. If they are separate layers, give them names "
                "that begin differently."
            )
    return feature_of


def _is_binary(cells: Any) -> Any:
    """Tell, for each channel of (row, channel, ...) cells, if it holds only 0, 1 and NaN."""
    return ((cells == 0) | (cells == 1) | np.isnan(cells)).all(axis=(0, *range(2, cells.ndim)))


def _binary_in_sample(
    store: xr.Dataset,
    parts: Sequence[Part],
    candidates: Collection[str],
    sample: Pool,
    rows: np.ndarray,
) -> list[_BinaryChannels]:
    """Find the candidate channels that are 0/1 in the sample, with their cells in ``rows``.

    ``candidates`` are channels' names. There is one entry for each array that has several 0/1
    channels, and one for all the 0/1 columns together.
    """
    by_array = []
    binary_columns = {}
    for array_name in dict.fromkeys(part.source for part in parts):
        parts_of_array = [part for part in parts if part.source == array_name]
        stored, in_sample = stored_values(store, array_name), sample.values[array_name]
        if parts_of_array[0].is_column:
            column = parts_of_array[0].unscaled()
            if _is_binary(column.scaled(in_sample, None)).all():
                binary_columns[column.channels[0]] = column.scaled(stored[rows], np.float32)
            continue
        is_binary = _is_binary(in_sample)  # (channel,)
        position_of_channel = {}
        for part in parts_of_array:
            assert part.positions is not None  # which only a column lacks
            for channel, position in zip(part.channels, part.positions, strict=True):
                if channel in candidates and is_binary[position]:
                    position_of_channel[channel] = position
        if len(position_of_channel) > 1:
            by_array.append(
                _BinaryChannels(
                    list(position_of_channel), stored[:, list(position_of_channel.values())][rows]
                )
            )
    if binary_columns:
        by_array.append(
            _BinaryChannels(list(binary_columns), np.hstack(list(binary_columns.values())))
        )
    return by_array


def _by_prefix(channels: Iterable[str]) -> dict[str, list[str]]:
    """List the channels that share each prefix, such as ``geology`` in ``geology_3``.

    The shortest prefixes come first, and those of just one channel are left out.
    """
    channels_by_prefix = defaultdict(list)
    for channel in channels:
        for separator in _SEPARATOR.finditer(channel):
            channels_by_prefix[channel[: separator.start()]].append(channel)
    prefixes = [
        prefix
        for prefix in sorted(channels_by_prefix, key=len)
        if len(channels_by_prefix[prefix]) > 1
    ]
    return {prefix: channels_by_prefix[prefix] for prefix in prefixes}


def _one_hot_sets(binary_channels: _BinaryChannels) -> Features:
    """Read some 0/1 channels' cells, and return the channels of each one-hot set by its prefix."""
    other_axes = (0, *range(2, binary_channels.cells.ndim))
    ones = (binary_channels.cells == 1).astype(np.float32)
    is_binary, counts_together = read_here(  # (channel,) and (channel, channel)
        _is_binary(binary_channels.cells), np.tensordot(ones, ones, (other_axes, other_axes))
    )
    position_of_channel = {
        name: number for number, name in enumerate(binary_channels.channels) if is_binary[number]
    }

    prefix_of_set: dict[tuple[str, ...], str] = {}
    for prefix, channels in _by_prefix(position_of_channel).items():
        positions = [position_of_channel[channel] for channel in channels]
        is_ever_together = counts_together[np.ix_(positions, positions)] > 0
        is_one_hot = is_ever_together.diagonal().any() and not np.triu(is_ever_together, 1).any()
        is_in_a_set = any(channels[0] in members for members in prefix_of_set)
        # The shortest prefix decides the set, and the longest that all share names it.
        if tuple(channels) in prefix_of_set or (is_one_hot and not is_in_a_set):
            prefix_of_set[tuple(channels)] = prefix
    return {prefix: members for members, prefix in prefix_of_set.items()}
