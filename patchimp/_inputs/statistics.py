"""The mean, std and fill of inputs, from any form that users give them in to each channel's own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._inputs.parts import Part

STATISTICS = {"mean": 0.0, "std": 1.0, "fill": np.nan}  # with the value that changes nothing


def with_statistics(parts: Sequence[Part], mean: Any, std: Any, fill: Any) -> list[Part]:
    """The parts with their own values of checked statistics."""
    given = {"mean": mean, "std": std, "fill": fill}
    tables = {name: _by_channel(name, value, parts) for name, value in given.items()}
    tables["fill"] = tables["mean"] | tables["fill"]
    return [_from_tables(part, tables) for part in parts]


def checked_statistic(name: str, value: Any) -> Any:
    """None, a number, a flat array, or a Series by channel."""
    if value is None:
        return None
    if isinstance(value, xr.DataArray) and value.ndim == 1 and value.dims[0] in value.coords:
        value = value.to_series()
    try:
        if isinstance(value, Mapping | pd.Series):
            value = pd.Series(dict(value), dtype=float).rename(index=str)
        else:
            value = np.array(value, float).ravel() if np.ndim(value) else float(value)
    except (TypeError, ValueError) as error:
        raise PatchimpError(f"`{name}` must hold numbers, not {value!r:.80}.") from error
    if not np.all(np.isfinite(value)) or (name == "std" and np.any(value <= 0)):
        rule = "finite and above 0; use 1 for a constant channel" if name == "std" else "finite"
        raise PatchimpError(f"Every value of `{name}` must be {rule}.")
    return value


def _by_channel(name: str, value: Any, parts: Sequence[Part]) -> dict[str, float]:
    if value is None:
        return {}
    numeric = [part for part in parts if part.is_numeric]
    channels = list(dict.fromkeys(channel for part in numeric for channel in part.channels))
    named = value.index if isinstance(value, pd.Series) else ()
    for part in parts:
        if part.holds_codes and (part.name in named or (not numeric and np.size(value))):
            raise PatchimpError(
                f"{part.name!r} is a raster of integers, so it is taken for class codes, which "
                f"have no `{name}`. If it is a quantity, store it as floats."
            )
    if isinstance(value, pd.Series):
        valid = {*channels, *(f"{part.source}/{c}" for part in numeric for c in part.channels)}
        strangers = [key for key in value.index if key not in valid]
        # Statistics of a whole store may serve a subset of it, unless a name looks mistyped.
        if strangers and not set(channels) <= set(value.index):
            raise unknown(f"channel in `{name}`:", strangers[0], channels)
        return dict(zip(value.index, value, strict=True))
    if isinstance(value, float):
        return dict.fromkeys(channels, value)
    of_patches = next((part.channels for part in parts if part.source == "patches"), channels)
    for candidates in (channels, of_patches):
        if len(value) == len(candidates):
            return dict(zip(candidates, value, strict=True))
    raise PatchimpError(
        f"`{name}` has {len(value)} values, but the inputs have {len(channels)} channels: "
        f"{listing(channels)}. Give one for each, or a mapping by name."
    )


def _from_tables(part: Part, tables: Mapping[str, Mapping[str, float]]) -> Part:
    found: dict[str, Any] = {}
    for name, neutral in STATISTICS.items():
        table = tables[name]
        values = [table.get(f"{part.source}/{c}", table.get(c)) for c in part.channels]
        if any(value is not None for value in values):
            found[name] = np.array([neutral if value is None else value for value in values])
    return replace(part, **found) if found else part
