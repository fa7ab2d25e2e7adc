"""Find the parts that a model asks for in a store, or say why they are not there."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import channel_features, point_arrays
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._inputs.axes import stored_axis
from patchimp._inputs.parts import Part


class Catalogue:
    """What a store can give a model."""

    def __init__(self, store: xr.Dataset) -> None:
        """List the store's arrays and columns, and the channels of its patches."""
        self.store = store
        # The store's name for each array and column, by every name that the user may call it.
        self.key_of_name = point_arrays(store)
        # The feature of each channel of the patches; empty if the data are a table.
        self.feature_of_patch_channel = (
            channel_features(store, "patches") if "patches" in store else {}
        )

    def part(self, window_or_name: int | str, channels: Sequence[str] | None = None) -> Part:
        """Return a window of the patches, another array or a column, with these channels or all."""
        if isinstance(window_or_name, str):
            return self._whole_variable(window_or_name, channels)
        return self._window(window_or_name, channels)

    def _window(self, window: int, channels: Sequence[str] | None) -> Part:
        """Return the part that is the central ``window`` cells square of the patches."""
        if not self.feature_of_patch_channel:
            raise PatchimpError(
                f"The inputs ask for a window of {window}, but the data have no patches. Name "
                "columns instead, or make a store with extract or from_arrays."
            )
        *time_steps, height, width = self.store.variables["patches"].shape[2:]
        if window > min(height, width):
            raise PatchimpError(
                f"The inputs ask for a window of {window}, but the store's window is "
                f"{min(height, width)}. Use a smaller one, or extract again with window={window}."
            )
        return self._array(f"window {window}", "patches", (*time_steps, window, window), channels)

    def _whole_variable(self, name: str, channels: Sequence[str] | None) -> Part:
        """Return the part that is a column, or an uncropped array, by the user's name for it."""
        if name not in self.key_of_name:
            raise unknown("input", name, [valid for valid in self.key_of_name if valid != "point"])
        variable_name = str(self.key_of_name[name])
        variable = self.store.variables[variable_name]
        if variable.ndim == 1:
            is_numeric = pd.api.types.is_numeric_dtype(variable.dtype) or variable.dtype.kind == "b"
            feature_of = channel_features(self.store, variable_name)
            return Part(name, variable_name, feature_of, is_numeric=is_numeric)
        if variable_name == "patches":
            name = f"window {variable.shape[-2]}"
        return self._array(name, variable_name, variable.shape[2:], channels)

    def _array(
        self,
        part_name: str,
        variable_name: str,
        shape: tuple[int, ...],
        channels: Sequence[str] | None,
    ) -> Part:
        """Return a part of an array, with each channel cropped about its centre to ``shape``."""
        variable = self.store.variables[variable_name]
        if variable_name == "patches":
            feature_of = self.feature_of_patch_channel
        else:
            feature_of = channel_features(self.store, variable_name)
        if len(feature_of) != variable.shape[1]:
            raise PatchimpError(
                f"{variable_name!r} has two channels of one name. Rename one of them."
            )

        crop = []
        for size, stored_size in zip(shape, variable.shape[2:], strict=True):
            start = stored_size // 2 - size // 2
            crop.append(slice(start, start + size))

        position_of = {channel: position for position, channel in enumerate(feature_of)}
        chosen_channels = (
            _expand_categoricals(channels, feature_of) if channels else list(feature_of)
        )
        feature_axis = stored_axis(variable)
        holds_codes = feature_axis is None and variable.dtype.kind in "iu"
        return Part(
            name=part_name,
            source=variable_name,
            feature_of={channel: feature_of[channel] for channel in chosen_channels},
            positions=np.array([position_of[channel] for channel in chosen_channels]),
            crop=tuple(crop),
            is_numeric=not holds_codes,
            axis=feature_axis,
        )


def check_no_target(parts: Sequence[Part], targets: Collection[str]) -> None:
    """Refuse inputs that would hand the model the very column that it is to predict."""
    for part in parts:
        if part.is_column and part.name in targets:
            raise PatchimpError(
                f"The target {part.name!r} is among the model's inputs. Leave it out of them, or "
                "name another target."
            )


def _expand_categoricals(names: Sequence[str], feature_of: Mapping[str, str]) -> list[str]:
    """Return the named channels, where the name of a categorical stands for all of its channels."""
    channels: list[str] = []
    for name in names:
        if name in feature_of:
            channels.append(name)
        elif name in feature_of.values():
            channels += [channel for channel, feature in feature_of.items() if feature == name]
        else:
            raise _unknown_channel(name, feature_of)
    if len(set(channels)) < len(channels):
        raise PatchimpError(f"`channels` names a channel twice: {listing(names, 20)}. Drop one.")
    return channels


def _unknown_channel(name: str, feature_of: Mapping[str, str]) -> PatchimpError:
    """Return the error for a channel that the store lacks, such as a class that no point met."""
    error = unknown("channel", name, feature_of)
    layer = name.rpartition("_")[0]
    layer_is_categorical = layer in feature_of.values() and layer not in feature_of
    if not layer_is_categorical:
        return error
    return PatchimpError(
        f"{error} To fix a layer's classes, extract with categorical={{{layer!r}: [...]}}."
    )
