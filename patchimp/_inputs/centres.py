"""One number for each feature at each point: its centre cell, its column or its class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._inputs.parts import Part, StoredValues, read_parts
from patchimp._inputs.units import Features


def centre_values(
    store: xr.Dataset, parts: Sequence[Part], features: Features, rows: np.ndarray
) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Return each feature's unscaled value at each row, shaped (feature, row).

    A series gives its mean, and a group of layers, which has no one value, gives NaN. A feature of
    classes gives class numbers, and the returned dict maps it to the names of its classes.
    """
    centres_by_channel = _channel_centres(store, parts, rows)
    feature_values = np.full((len(features), len(rows)), np.nan)
    class_names: dict[str, list[str]] = {}
    for index, (feature, channels) in enumerate(features.items()):
        centres = [centres_by_channel[channel] for channel in channels]  # each is (row,)
        are_numbers = all(pd.api.types.is_float_dtype(centre.dtype) for centre in centres)
        if len(channels) == 1 and are_numbers:
            feature_values[index] = centres[0]
        elif len(channels) == 1:
            feature_values[index], class_names[feature] = _classes_of_labels(centres[0])
        elif are_numbers and _is_one_hot(np.array(centres)):
            names = [channel.removeprefix(f"{feature}_") for channel in channels]
            feature_values[index], class_names[feature] = _classes_of_flags(
                np.array(centres), names
            )
    return feature_values, class_names


def _channel_centres(
    store: xr.Dataset, parts: Sequence[Part], rows: np.ndarray
) -> dict[str, StoredValues]:
    """Return each channel's (row,) values at the points, from the first part that holds it."""
    # Windows of different sizes share their centre, which is read once.
    part_by_channels = {(part.source, *part.channels): part.centre() for part in parts}
    centre_parts = list(part_by_channels.values())
    centres_of: dict[str, StoredValues] = {}
    for part, selected in zip(centre_parts, read_parts(store, centre_parts, rows), strict=True):
        if part.is_numeric:
            cells = part.unscaled().scaled(selected)
            by_channel = cells.reshape(*cells.shape[:2], -1).mean(axis=2).T
        elif part.holds_codes:
            by_channel = [selected.ravel()]
        else:
            by_channel = [selected]
        for channel, centres in zip(part.channels, by_channel, strict=True):
            centres_of.setdefault(channel, centres)
    return centres_of


def _classes_of_labels(labels: StoredValues) -> tuple[np.ndarray, list[str]]:
    """Return each row's class number, NaN if it has none, and the sorted classes' names."""
    codes, classes = pd.factorize(pd.Series(labels), sort=True)
    return np.where(codes < 0, np.nan, codes), [str(label) for label in classes]


def _is_one_hot(channel_values: np.ndarray) -> bool:
    """Tell whether (channel, row) values are flags, of which no row has more than one set."""
    known_values = np.nan_to_num(channel_values)
    return bool(np.isin(known_values, (0, 1)).all() and known_values.sum(axis=0).max() == 1)


def _classes_of_flags(flags: np.ndarray, class_names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return each row's class number from one-hot (class, row) flags, and the classes' names.

    A set may lack its reference class, in which every flag is 0. That one is added as "other".
    """
    other_class = len(class_names)
    is_set = flags == 1
    class_if_none_set = np.where(np.isnan(flags).any(axis=0), np.nan, other_class)
    class_numbers = np.where(is_set.any(axis=0), is_set.argmax(axis=0), class_if_none_set)
    if (class_numbers == other_class).any():
        return class_numbers, [*class_names, "other"]
    return class_numbers, class_names
