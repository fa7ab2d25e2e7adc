"""One number for each feature at each point: its centre cell, its column or its class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._inputs.parts import Part, read_parts
from patchimp._inputs.units import Features


def centre_values(
    store: xr.Dataset, parts: Sequence[Part], features: Features, rows: np.ndarray
) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Unscaled (feature, row) values, and the classes of those that are class numbers.

    A series gives its mean. A group has no value, and gives NaN.
    """
    centres: dict[Any, Part] = {(part.source, *part.channels): part.centre() for part in parts}
    channels: dict[str, Any] = {}
    read = read_parts(store, list(centres.values()), rows)
    for part, cells in zip(centres.values(), read, strict=True):
        if part.is_numeric:
            cells = part.unscaled().scaled(cells, None)
            cells = cells.reshape(*cells.shape[:2], -1).mean(axis=2).T
        elif part.holds_codes:
            cells = cells.ravel()
        for channel, own in zip(part.channels, cells if part.is_numeric else [cells], strict=True):
            channels.setdefault(channel, own)

    values, classes = np.full((len(features), len(rows)), np.nan), {}
    for own, (name, members) in zip(values, features.items(), strict=True):
        found = [channels[channel] for channel in members]
        are_numbers = all(pd.api.types.is_float_dtype(cells.dtype) for cells in found)
        if len(found) == 1 and are_numbers:
            own[:] = found[0]
        elif len(found) == 1:
            codes, levels = pd.factorize(pd.Series(found[0]), sort=True)
            own[:], classes[name] = np.where(codes < 0, np.nan, codes), list(map(str, levels))
        elif are_numbers and _is_one_hot(flags := np.nan_to_num(found)):
            # A set may lack its reference class, in which every channel is 0.
            others = np.where(np.isnan(found).any(axis=0), np.nan, len(members))
            own[:] = np.where(flags.any(axis=0), flags.argmax(axis=0), others)
            classes[name] = [channel.removeprefix(f"{name}_") for channel in members]
            classes[name] += ["other"] * bool((own == len(members)).any())
    return values, classes


def _is_one_hot(flags: np.ndarray) -> bool:
    return bool(np.isin(flags, (0, 1)).all() and flags.sum(axis=0).max() == 1)
