"""Colours that tell many features or classes apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from patchimp._report.plots.canvas import NO_VALUE, shortened

# Okabe and Ito's, then some of Paul Tol's: the first stay distinct under colour blindness.
_FIRST = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"),
    *("#332288", "#882255", "#999933"),
)
_DISTINCT, _MOST_IN_A_LEGEND = 24, 10
_LEVELS = np.arange(20, 246, 15)
_EYE = np.array([3, 4, 2])  # how much a difference in red, green and blue shows


def feature_colours(count: int) -> list[str]:
    """A colour for each feature, by its number, as ``"#RRGGBB"``. A longer list starts the same.

    None is grey, which is kept for what has no value.

    >>> feature_colours(2), len(set(feature_colours(255)))
    (['#0072B2', '#E69F00'], 255)
    """
    free = np.stack(np.meshgrid(*[_LEVELS] * 3), axis=-1).reshape(-1, 3)
    free = free[np.abs(np.ptp(free, axis=1) - 120) <= 60]  # neither grey nor garish
    colours: list[str] = []
    nearest = np.full(len(free), np.inf)
    for number in range(min(count, len(free))):
        furthest = f"#{bytes(free[nearest.argmax()].tolist()).hex().upper()}"
        colours.append(_FIRST[number] if number < len(_FIRST) else furthest)
        nearest = np.minimum(nearest, np.square(free - [*bytes.fromhex(colours[-1][1:])]) @ _EYE)
    return [colours[number % len(colours)] for number in range(count)]


def commonest(codes: np.ndarray, most: int) -> list[int]:
    """The codes that occur most, in their own order. Negative ones are missing."""
    found, counts = np.unique(codes[codes >= 0], return_counts=True)
    return sorted(found[np.argsort(-counts, kind="stable")[:most]].tolist())


def dominant_colours(
    codes: np.ndarray, features: Sequence[str]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each place's RGBA, and a legend with each feature's share of the places, largest first."""
    shares = np.bincount(codes, minlength=len(features)) / len(codes)
    shown = sorted(commonest(codes, _MOST_IN_A_LEGEND), key=lambda code: -shares[code])
    # A few features keep the colours of the GeoTIFF. Among many, those would be too alike.
    numbers = shown if len(features) <= _DISTINCT else range(len(shown))
    palette = feature_colours(_DISTINCT)
    colours = {code: palette[number] for code, number in zip(shown, numbers, strict=True)}
    names = [
        f"{shortened(name, 26)} ({f'{share:.0%}' if share >= 0.005 else '<1%'})"
        for name, share in zip(features, shares, strict=True)
    ]
    return class_colours(codes, colours, names)


def class_colours(
    codes: np.ndarray, colours: Mapping[int, str], names: Sequence[str]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each code's RGBA, and a legend's entries. Those with no colour of their own are grey."""
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch

    table = to_rgba_array([colours.get(code, NO_VALUE) for code in range(len(names) + 1)])
    keys = [(shortened(names[code]), colour) for code, colour in colours.items()]
    if (rest := codes[~np.isin(codes, list(colours))]).size:
        keys.append(("others" if (rest >= 0).any() else "missing", NO_VALUE))
    entries: dict[str, Any] = {}
    for name, colour in keys:
        while name in entries:  # as two shortened names may be
            name += " "
        entries[name] = Patch(color=colour)
    return table[codes], entries
