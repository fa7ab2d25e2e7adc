"""Colours for series, features and classes, and colour scales with their bars."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, to_rgb, to_rgba_array
from matplotlib.patches import Patch

from patchimp._report.palette import SERIES_COLOURS, feature_colours
from patchimp._report.plots.canvas import LABEL, NO_VALUE, SMALL, shortened, wrapped

_MARKERS = "osD^vP"
_DISTINCT, _MOST_IN_A_LEGEND = 24, 10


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


def style(number: int) -> dict[str, Any]:
    """A colour and a marker, so that series differ in grey print too."""
    colour = SERIES_COLOURS[number % len(SERIES_COLOURS)]
    return {"color": colour, "marker": _MARKERS[number % len(_MARKERS)]}


def tint(colour: str) -> tuple[float, ...]:
    """A pale form of a colour, on which marks of that colour can be seen."""
    return tuple(0.6 + 0.4 * channel for channel in to_rgb(colour))


def signed_colours() -> Any:
    """Blue below zero, red above, and grey for no value."""
    return colormaps["RdBu_r"].with_extremes(bad=NO_VALUE)


def value_colours() -> Any:
    """Blue for low and red for high, as readers of shap expect, and lighter towards the red."""
    colours = LinearSegmentedColormap.from_list("value", ["#1450C8", "#A349B0", "#FF5040"])
    return colours.with_extremes(bad=NO_VALUE)


def bulk(values: np.ndarray, tail: float = 0.05) -> tuple[float, float]:
    """The range for a colour scale, which a few extremes would otherwise take up."""
    known = values[np.isfinite(values)]
    for share in (tail, 0) if known.size else ():
        low, high = np.quantile(known, [share, 1 - share])
        if low < high:
            return low, high
    return (known[0] - 1, known[0] + 1) if known.size else (0, 1)


def beyond(values: np.ndarray, low: float, high: float) -> str:
    """Which ends of a colour bar need an arrow."""
    return ("neither", "min", "max", "both")[int((values < low).any()) + 2 * (values > high).any()]


def add_colour_bar(ax: Any, marks: Any, label: str, **options: Any) -> Any:
    """Beside one axes, or a list of them."""
    place = {} if "cax" in options else {"ax": ax, "aspect": 28, "pad": 0.03, "anchor": (0, 1)}
    bar = marks.axes.figure.colorbar(marks, **place, **options)
    bar.set_label(wrapped(label, 45), **LABEL)
    bar.ax.tick_params(labelsize=SMALL)
    return bar


def add_signed_bar(ax: Any, marks: Sequence[Any], label: str, **options: Any) -> None:
    """Colour all the marks on one scale about zero, which leaves out the extremes of each."""
    values = [np.ma.compressed(own.get_array()) for own in marks]
    low, high = min(own.min() for own in values), max(own.max() for own in values)
    limit = max(np.quantile(np.abs(own), 0.95) for own in values) or max(-low, high) or 1
    for own in marks:
        own.set(cmap=signed_colours().with_extremes(bad="none"), clim=(-limit, limit))
    add_colour_bar(
        ax, marks[0], label, extend=beyond(np.array([low, high]), -limit, limit), **options
    )
