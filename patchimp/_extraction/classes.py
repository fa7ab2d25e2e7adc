"""Turn categorical layers into one 0/1 channel for each class."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing, unknown

MOST_CLASSES = 256
LARGEST_CODE = 2**24 - 1  # Above it, float32 gives neighbouring codes one value.

# The classes of each categorical layer; None until the patches have been read.
Classes: TypeAlias = dict[str, list[int] | None]


def declared_classes(categorical: Any, layers: Sequence[str]) -> Classes:
    """Check the ``categorical`` argument."""
    if not isinstance(categorical, Iterable | None):
        raise PatchimpError(
            f"`categorical` must name the layers that hold classes, not be {categorical!r}. "
            f"Choose from {listing(layers)}."
        )
    if not isinstance(categorical, Mapping):
        names = [categorical] if isinstance(categorical, str) else categorical
        categorical = dict.fromkeys(() if names is None else names)
    for layer in categorical:
        if layer not in layers:
            raise unknown("categorical layer", layer, layers)
    return {
        layer: None if codes is None else _checked(layer, codes)
        for layer, codes in categorical.items()
    }


def codes_met(cells: np.ndarray) -> set[float]:
    """The values among a layer's cells, or enough of them to show that they are too many."""
    codes = pd.unique(cells.ravel())
    return set(codes[~np.isnan(codes)][: 2**16].tolist())


def whole_codes(layer: str, met: Collection[float]) -> list[int]:
    """A layer's values as class codes, in order."""
    codes = np.array(sorted(met))
    odd = codes[(codes != np.round(codes)) | (abs(codes) > LARGEST_CODE)]
    if odd.size:
        raise PatchimpError(
            f"Layer {layer!r} is listed as categorical, but holds {odd[0]:.7g}, and class codes "
            f"are whole numbers up to {LARGEST_CODE:,}. Leave it out of `categorical` if it is "
            "continuous. If resampling blended its classes, resample the original by nearest "
            "neighbour; if its codes are too large, renumber them."
        )
    return [int(code) for code in codes]


def check_class_count(layer: str, count: int) -> None:
    if count > MOST_CLASSES:
        raise PatchimpError(
            f"Layer {layer!r} is listed as categorical, but has at least {count:,} classes, and "
            f"the limit is {MOST_CLASSES}. Leave it out of `categorical` if it is continuous, or "
            "else merge its classes."
        )


def layer_channels(layers: Sequence[str], classes: Classes) -> list[tuple[str, str]]:
    """Each channel's name and feature. Until its classes are known, a layer counts as one."""
    return [
        (channel, layer)
        for layer in layers
        for channel in [f"{layer}_{code}" for code in classes.get(layer) or ()] or [layer]
    ]


def place_channels(
    target: np.ndarray, rows: Any, windows: np.ndarray, codes: Sequence[list[int] | None]
) -> None:
    """Write (point, band, row, col) into some rows of ``target``, a channel for each class."""
    if not any(codes):
        target[rows] = windows
        return
    channel = 0
    for band, band_codes in enumerate(codes):
        cells = windows[:, band]
        if band_codes is None:
            target[rows, channel] = cells
        for place, code in enumerate(band_codes or (), channel):
            target[rows, place] = np.where(np.isnan(cells), cells, cells == code)
        channel += len(band_codes) if band_codes else 1


def _checked(layer: str, codes: Any) -> list[int]:
    listed = list(codes) if pd.api.types.is_list_like(codes) else []
    is_whole = all(isinstance(code, Real) and float(code).is_integer() for code in listed)
    if not listed or not is_whole or len(set(listed)) < len(listed):
        raise PatchimpError(
            f"The classes of {layer!r} must be a list of distinct whole numbers, not "
            f"{listing(listed) or repr(codes)}."
        )
    check_class_count(layer, len(listed))
    whole = [int(code) for code in listed]
    return sorted(whole) if isinstance(codes, set | frozenset) else whole
