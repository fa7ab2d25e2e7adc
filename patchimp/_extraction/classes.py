"""Turn categorical layers into one 0/1 channel for each class."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._core.nodata import LARGEST_CODE

MOST_CLASSES = 256
_MOST_VALUES_KEPT = 2**16

Categorical: TypeAlias = str | Iterable[str] | Mapping[str, Iterable[int]]
# The classes of each categorical layer; None until the patches have been read.
Classes: TypeAlias = Mapping[str, list[int] | None]


class ChannelName(NamedTuple):
    channel: str
    layer: str


def declared_classes(categorical: Categorical | None, layers: Sequence[str]) -> Classes:
    """Check the ``categorical`` argument against the names of the layers.

    Return the classes of each categorical layer, or None where the user lists none.
    """
    classes_by_layer: Mapping[str, Iterable[int] | None]
    if categorical is None:
        classes_by_layer = {}
    elif isinstance(categorical, str):
        classes_by_layer = {categorical: None}
    elif isinstance(categorical, Mapping):
        classes_by_layer = categorical
    elif isinstance(categorical, Iterable):
        classes_by_layer = dict.fromkeys(categorical)
    else:
        raise PatchimpError(
            f"`categorical` must name the layers that hold classes, not be {categorical!r}. "
            f"Choose from {listing(layers)}."
        )
    for layer in classes_by_layer:
        if layer not in layers:
            raise unknown("categorical layer", layer, layers)
    return {
        layer: None if classes is None else _checked_classes(layer, classes)
        for layer, classes in classes_by_layer.items()
    }


def distinct_values(cells: np.ndarray) -> set[float]:
    """Return the values among a layer's cells, or enough to show that they are too many."""
    distinct = pd.unique(cells.ravel())
    return set(distinct[~np.isnan(distinct)][:_MOST_VALUES_KEPT].tolist())


def class_codes(layer: str, values: Collection[float]) -> list[int]:
    """Return a categorical layer's values as class codes, in order, or refuse them."""
    codes = np.array(sorted(values))
    non_codes = codes[(codes != np.round(codes)) | (abs(codes) > LARGEST_CODE)]
    if non_codes.size:
        raise PatchimpError(
            f"Layer {layer!r} is listed as categorical, but holds {non_codes[0]:.7g}, and class "
            f"codes are whole numbers up to {LARGEST_CODE:,}. Leave it out of `categorical` if it "
            "is continuous. If resampling blended its classes, resample the original by nearest "
            "neighbour; if its codes are too large, renumber them."
        )
    return [int(code) for code in codes]


def check_class_count(layer: str, count: int) -> None:
    """Refuse a categorical layer that has too many classes."""
    if count > MOST_CLASSES:
        raise PatchimpError(
            f"Layer {layer!r} is listed as categorical, but has at least {count:,} classes, and "
            f"the limit is {MOST_CLASSES}. Leave it out of `categorical` if it is continuous, or "
            "else merge its classes."
        )


def channel_names(layers: Sequence[str], classes: Classes) -> list[ChannelName]:
    """Name the channels of some layers. Until its classes are known, a layer counts as one.

    Each entry holds a channel's name and its layer's.
    """
    names = []
    for layer in layers:
        codes = classes.get(layer)
        if codes:
            names += [ChannelName(f"{layer}_{code}", layer) for code in codes]
        else:
            names.append(ChannelName(layer, layer))
    return names


class RasterChannels(NamedTuple):
    """Where the bands of one raster go among the channels of a patch."""

    channels: slice
    band_classes: list[list[int] | None]
    """The classes of each band, or None for a continuous one."""

    def write(self, patches: np.ndarray, points: np.ndarray | slice, windows: np.ndarray) -> None:
        """Write (point, band, row, col) windows into some rows of (point, channel, row, col).

        A band of classes becomes one 0/1 channel for each class. ``points`` has their positions.
        """
        if not any(self.band_classes):
            patches[points, self.channels] = windows
            return
        channel = self.channels.start
        for band, classes in enumerate(self.band_classes):
            cells = windows[:, band]  # (point, row, col)
            if classes is None:
                patches[points, channel] = cells
                channel += 1
                continue
            is_missing = np.isnan(cells)
            for code in classes:
                patches[points, channel] = np.where(is_missing, cells, cells == code)
                channel += 1


def _checked_classes(layer: str, classes: Any) -> list[int]:
    """Check the classes that the user gave for a layer. They keep their order, if they have one."""
    listed = list(classes) if pd.api.types.is_list_like(classes) else []
    are_whole = all(isinstance(code, Real) and float(code).is_integer() for code in listed)
    if not listed or not are_whole or len(set(listed)) < len(listed):
        raise PatchimpError(
            f"The classes of {layer!r} must be a list of distinct whole numbers, not "
            f"{listing(listed) or repr(classes)}."
        )
    check_class_count(layer, len(listed))
    codes = [int(code) for code in listed]
    return sorted(codes) if isinstance(classes, set | frozenset) else codes
