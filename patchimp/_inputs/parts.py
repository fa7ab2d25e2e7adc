"""One input of a model, found in a store: which cells it is, and how they are scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series, channel_features, point_arrays
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.lazy import read_here
from patchimp._inputs.axes import stored_axis


@dataclass(frozen=True, eq=False)
class Part:
    name: str  # "window 3", or the array's or column's own
    source: str  # the store's variable
    feature_of: dict[str, str]  # the channels that it takes, in order
    positions: np.ndarray | None = None  # of those channels in the source; None for a column
    crop: tuple[slice, ...] = ()
    is_numeric: bool = True  # if not, it is a column of text or categories, or holds class codes
    axis: int | None = 1  # of the features in the user's array; None for a raster that is one
    mean: np.ndarray | None = None  # these three have a value for each channel, or are absent
    std: np.ndarray | None = None
    fill: np.ndarray | None = None

    @cached_property
    def channels(self) -> list[str]:
        return list(self.feature_of)

    @property
    def is_column(self) -> bool:
        return self.positions is None

    @property
    def holds_codes(self) -> bool:
        """Whether it is a raster of class codes, which are never scaled."""
        return not self.is_numeric and not self.is_column

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one channel."""
        return tuple(cut.stop - cut.start for cut in self.crop)

    def centre(self) -> "Part":
        """The point's own cell of a patch, at all times. A series stays whole."""
        if len(self.crop) < 2:
            return self
        middles = [(cut.start + cut.stop) // 2 for cut in self.crop[-2:]]
        return replace(self, crop=(*self.crop[:-2], *(slice(at, at + 1) for at in middles)))

    def only(self, keep: np.ndarray) -> "Part":
        """With just some of its channels, given as a mask."""
        if self.positions is None:
            return self
        feature_of = dict(compress(self.feature_of.items(), keep))
        return replace(self, feature_of=feature_of, positions=self.positions[keep])

    def unscaled(self) -> "Part":
        return replace(self, mean=None, std=None, fill=None)

    def select(self, values: Any) -> Any:
        """Its cells of the source's rows, lazily if those are lazy."""
        if self.positions is None:
            return values
        return values[:, :, *self.crop][:, as_index(self.positions)]

    def scaled(self, values: Any, dtype: Any) -> np.ndarray:
        """Selected cells as a new (row, channel, ...) array, filled and scaled."""
        if self.is_column:
            cells = pd.Series(values).to_numpy(np.float64, na_value=np.nan, copy=True)[:, None]
        else:
            cells = np.array(values, np.promote_types(values.dtype, np.float32), order="C")

        def along_channels(numbers: np.ndarray) -> np.ndarray:
            return numbers.astype(cells.dtype).reshape(-1, *[1] * len(self.shape))

        if self.fill is not None:
            np.copyto(cells, along_channels(self.fill), where=np.isnan(cells))
        if self.mean is not None:
            cells -= along_channels(self.mean)
        if self.std is not None:
            cells /= along_channels(self.std)
        return cells.astype(dtype or cells.dtype, copy=False)

    def changes(self, values: Any) -> bool:
        """Whether filling or scaling would alter a column, which otherwise keeps its dtype."""
        shifted = self.mean is not None and self.mean.any()
        stretched = self.std is not None and (self.std != 1).any()
        filled = self.fill is not None and pd.isna(values).any()
        return self.is_numeric and bool(shifted or stretched or filled)

    def column_names(self) -> list[str]:
        """Its columns in the table layout."""
        if np.prod(self.shape[-2:]) == 1:
            return self.channels
        if self.source == "patches":
            return [f"{channel}_mean{self.shape[-2]}" for channel in self.channels]
        return [f"{self.name}_{channel}_mean" for channel in self.channels]


def as_index(positions: np.ndarray) -> np.ndarray | slice:
    """A slice where one will do, as that needs no copy."""
    first = int(positions[0])
    is_run = np.array_equal(positions, np.arange(first, first + len(positions)))
    return slice(first, first + len(positions)) if is_run else positions


class Catalogue:
    """What a store can give a model."""

    def __init__(self, store: xr.Dataset) -> None:
        self.store = store
        self.variables = point_arrays(store)
        self.patch_channels = channel_features(store, "patches") if "patches" in store else {}

    def part(self, part: int | str, channels: Sequence[str] | None = None) -> Part:
        """A window of the patches, or another array or column, with these channels or all."""
        if isinstance(part, str) and part not in self.variables:
            raise unknown("input", part, [name for name in self.variables if name != "point"])
        if not isinstance(part, str) and not self.patch_channels:
            raise PatchimpError(
                f"The inputs ask for a window of {part}, but the data have no patches. Name "
                "columns instead, or make a store with extract or from_arrays."
            )
        source = str(self.variables[part]) if isinstance(part, str) else "patches"
        variable = self.store.variables[source]
        is_main = source == "patches"
        feature_of = self.patch_channels if is_main else channel_features(self.store, source)
        if variable.ndim == 1:
            is_numeric = pd.api.types.is_numeric_dtype(variable.dtype) or variable.dtype.kind == "b"
            return Part(str(part), source, feature_of, is_numeric=is_numeric)
        if len(feature_of) != variable.shape[1]:
            raise PatchimpError(f"{source!r} has two channels of one name. Rename one of them.")

        stored = variable.shape[2:]
        shape = stored if isinstance(part, str) else (*stored[:-2], part, part)
        if any(size > most for size, most in zip(shape, stored, strict=True)):
            raise PatchimpError(
                f"The inputs ask for a window of {part}, but the store's window is "
                f"{min(stored[-2:])}. Use a smaller one, or extract again with window={part}."
            )
        starts = [most // 2 - size // 2 for size, most in zip(shape, stored, strict=True)]
        position = {channel: index for index, channel in enumerate(feature_of)}
        chosen = _expanded(channels, feature_of) if channels else list(feature_of)
        axis = stored_axis(variable)
        return Part(
            name=f"window {shape[-2]}" if is_main else str(part),
            source=source,
            feature_of={channel: feature_of[channel] for channel in chosen},
            positions=np.array([position[channel] for channel in chosen]),
            crop=tuple(slice(at, at + size) for at, size in zip(starts, shape, strict=True)),
            is_numeric=axis is not None or variable.dtype.kind not in "iu",
            axis=axis,
        )


def _expanded(names: Sequence[str], feature_of: dict[str, str]) -> list[str]:
    """Channels, where the name of a categorical stands for all of its own."""
    channels: list[str] = []
    for name in names:
        own = [name] if name in feature_of else [c for c, f in feature_of.items() if f == name]
        if not own:
            layer = name.rpartition("_")[0]
            hint = f" To fix a layer's classes, extract with categorical={{{layer!r}: [...]}}."
            is_class = layer in feature_of.values() and layer not in feature_of
            raise PatchimpError(f"{unknown('channel', name, feature_of)}{hint * is_class}")
        channels += own
    if len(set(channels)) < len(channels):
        raise PatchimpError(f"`channels` names a channel twice: {listing(names, 20)}. Drop one.")
    return channels


def stored_values(store: xr.Dataset, source: str) -> Any:
    """A column as an array of its own dtype, in memory; an array as it is held, perhaps lazy."""
    variable = store.variables[source]
    values = variable.data
    is_plain = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    return values if is_plain or variable.ndim > 1 else as_series(variable).values


def read_parts(store: xr.Dataset, parts: Sequence[Part], rows: np.ndarray) -> tuple[Any, ...]:
    """The unscaled cells of each part, for these positions of the store."""
    # Each chunk is read once only if rows are taken in the store's order.
    ordered, places = np.unique(rows, return_inverse=True)
    if not np.array_equal(ordered, rows):
        return tuple(values[places] for values in read_parts(store, parts, ordered))
    selected = []
    for part in parts:
        values = stored_values(store, part.source)
        if part.positions is None:
            selected.append(values[rows])
        else:  # the channels last, as picking them may copy every row
            selected.append(values[:, :, *part.crop][rows][:, as_index(part.positions)])
    return read_here(*selected)


def channel_moments(part: Part, values: Any) -> pd.DataFrame:
    """The ``mean`` and ``std`` of each channel's known cells, and whether it ``is_binary``."""
    cells = part.unscaled().scaled(values, None)
    rows = []
    for index, channel in enumerate(part.channels):
        known = cells[:, index][np.isfinite(cells[:, index])].astype(np.float64)
        if not known.size:
            raise PatchimpError(
                f"{channel!r} is missing in every training row, so it has no mean. Leave it out "
                "with Inputs(channels=...), or check that its raster covers the points."
            )
        spread = known.std() if np.ptp(known) else 0.0
        rows.append((known.mean(), spread, ((known == 0) | (known == 1)).all()))
    return pd.DataFrame(rows, part.channels, ["mean", "std", "is_binary"])
