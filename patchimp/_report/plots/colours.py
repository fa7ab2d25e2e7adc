"""Colours for series, features and classes, and colour scales with their bars."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import Colormap, LinearSegmentedColormap, to_rgb, to_rgba_array
from matplotlib.patches import Patch

from patchimp._report.palette import (
    DISTINCT_COLOUR_COUNT,
    SERIES_COLOURS,
    feature_colours,
    unlike_colours,
)
from patchimp._report.plots.canvas import (
    LABEL_STYLE,
    MID_GREY,
    NO_VALUE,
    SMALL_FONT,
    Style,
    shortened,
    wrapped,
)

IN_DOUBT, NOT_APPLICABLE = "#F1EBDA", "#B4B4B4"
_OTHER_FEATURES = "#5C4A42"
_MARKERS = "osD^vP"
_MOST_IN_A_LEGEND = 8  # of a map's features


class ClassColours(NamedTuple):
    """The colours of some places or dots, and the legend that explains them."""

    rgba: np.ndarray
    """The red, green, blue and opacity of each."""
    entries: dict[str, Patch]


class Category(NamedTuple):
    """Places that have no feature to show, such as those in doubt."""

    name: str
    colour: str
    is_member: np.ndarray


def commonest(codes: np.ndarray, most: int) -> list[int]:
    """Return up to ``most`` of the commonest codes, ascending. Negative ones are missing."""
    distinct, counts = np.unique(codes[codes >= 0], return_counts=True)
    by_count = distinct[np.argsort(-counts, kind="stable")]
    return sorted(by_count[:most].tolist())


def class_colours(codes: np.ndarray, names: Sequence[str]) -> ClassColours:
    """Colour the commonest classes, and make the others grey. A negative code is missing."""
    shown_codes = commonest(codes, DISTINCT_COLOUR_COUNT)
    colour_of = dict(zip(shown_codes, feature_colours(len(shown_codes)), strict=True))
    legend_items = [(shortened(names[code]), colour) for code, colour in colour_of.items()]
    other_codes = codes[~np.isin(codes, shown_codes)]
    if other_codes.size:
        legend_items.append(("others" if (other_codes >= 0).any() else "missing", NO_VALUE))
    return ClassColours(
        _rgba_of_codes(codes, colour_of, len(names), NO_VALUE), _legend_entries(legend_items)
    )


def feature_map_colours(
    feature_numbers: np.ndarray,
    features: Sequence[str],
    areas: np.ndarray,
    categories: Sequence[Category] = (),
) -> ClassColours:
    """Colour places by a feature's number, with each one's part of the area in the legend.

    ``feature_numbers`` and ``areas`` are (place,). A place that is in one of the ``categories``,
    such as "in doubt", has the colour of the last that holds it instead.
    """
    category_of_place = np.full(len(feature_numbers), -1)
    for position, category in enumerate(categories):
        category_of_place[category.is_member] = position
    has_feature = category_of_place < 0
    codes = np.where(has_feature, feature_numbers, -1).astype(int)
    area_fractions = (
        np.bincount(codes[has_feature], areas[has_feature], len(features)) / areas.sum()
    )
    codes_by_area = np.argsort(-area_fractions, kind="stable")[
        : np.count_nonzero(area_fractions)
    ].tolist()

    shown_codes = codes_by_area[:_MOST_IN_A_LEGEND]
    colour_of = dict(zip(shown_codes, unlike_colours(shown_codes), strict=True))
    rgba = _rgba_of_codes(codes, colour_of, len(features), _OTHER_FEATURES)  # (place, 4)

    legend_items = [
        (_with_percentage(features[code], area_fractions[code]), colour_of[code])
        for code in colour_of
    ]
    other_codes = [code for code in codes_by_area if code not in colour_of]
    if other_codes:
        name = f"{len(other_codes)} others" if len(other_codes) > 1 else features[other_codes[0]]
        legend_items.append(
            (_with_percentage(name, area_fractions[other_codes].sum()), _OTHER_FEATURES)
        )
    for position, category in enumerate(categories):
        is_member = category_of_place == position
        if is_member.any():
            rgba[is_member] = to_rgba_array(category.colour)
            area_fraction = areas[is_member].sum() / areas.sum()
            legend_items.append((_with_percentage(category.name, area_fraction), category.colour))
    return ClassColours(rgba, _legend_entries(legend_items))


def percentage(fraction: float) -> str:
    """Write a fraction in whole percent, and one that would round to 0% as "<1%"."""
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def _with_percentage(name: str, fraction: float) -> str:
    """Write a legend's entry, such as "clay (12%)"."""
    return f"{shortened(name, letters=26)} ({percentage(fraction)})"


def _rgba_of_codes(
    codes: np.ndarray, colour_of: Mapping[int, str], code_count: int, other_colour: str
) -> np.ndarray:
    """Return the (..., 4) RGBA colour of each class code.

    A code that ``colour_of`` lacks, or -1 for a missing one, gets ``other_colour``.
    """
    # The table has one more row than there are codes, which -1 picks.
    table = to_rgba_array([colour_of.get(code, other_colour) for code in range(code_count + 1)])
    return table.astype(np.float32)[codes]


def _legend_entries(names_and_colours: Iterable[tuple[str, str]]) -> dict[str, Patch]:
    """Return a coloured square for each name, padding any repeated name to keep it apart."""
    entries = {}
    for name, colour in names_and_colours:
        while name in entries:  # as two shortened names may be
            name += " "
        entries[name] = Patch(facecolor=colour, edgecolor=MID_GREY, linewidth=0.3)
    return entries


def style(number: int) -> Style:
    """Return a series' colour and marker, so that series differ in grey print too."""
    colour = SERIES_COLOURS[number % len(SERIES_COLOURS)]
    return {"color": colour, "marker": _MARKERS[number % len(_MARKERS)]}


def tint(colour: str, strength: float = 0.4) -> tuple[float, float, float]:
    """Return a colour mixed with white, on which darker marks can be seen."""
    red, green, blue = (1 - strength + strength * channel for channel in to_rgb(colour))
    return red, green, blue


# Scales.


def signed_colours() -> Colormap:
    """Return a scale that is blue below zero, red above, and grey for no value."""
    return colormaps["RdBu_r"].with_extremes(bad=NO_VALUE)


def value_colours() -> Colormap:
    """Return a scale from blue to red, as readers of shap expect, and lighter towards the red."""
    colours = LinearSegmentedColormap.from_list("value", ["#1450C8", "#A349B0", "#FF5040"])
    return colours.with_extremes(bad=NO_VALUE)


def central_range(values: np.ndarray, tail: float = 0.05) -> tuple[float, float]:
    """Return the range of the values without the fraction ``tail`` at each end.

    It is for a colour scale, which a few extremes would otherwise take up, and is never empty.
    """
    known = values[np.isfinite(values)]
    if not known.size:
        return 0, 1
    for trimmed in (tail, 0):
        low, high = np.quantile(known, [trimmed, 1 - trimmed])
        if low < high:
            return low, high
    return known[0] - 1, known[0] + 1


def signed_limit(value_sets: Sequence[np.ndarray]) -> float:
    """Return where a scale about zero ends, which a few extremes would otherwise bleach.

    At most a twentieth of all values lie beyond it, and a tenth of those of any one set.
    """
    magnitudes = np.abs(np.concatenate([values[np.isfinite(values)] for values in value_sets]))
    if not magnitudes.any():
        return 1.0
    fraction_beyond = min(0.05, 0.1 / len(value_sets))
    return float(np.quantile(magnitudes, 1 - fraction_beyond) or magnitudes.max())


def colour_bar_arrows(values: np.ndarray, low: float, high: float) -> str:
    """Name the ends of a colour bar that need an arrow, as matplotlib's ``extend`` does."""
    has_lower, has_higher = (values < low).any(), (values > high).any()
    if has_lower:
        return "both" if has_higher else "min"
    return "max" if has_higher else "neither"


def add_colour_bar(ax: Axes, marks: ScalarMappable, label: str, **options: Any) -> Colorbar:
    """Add a colour bar for ``marks`` beside the axes, or in those of the option ``cax``."""
    if "cax" not in options:
        options = {"ax": ax, "aspect": 28, "pad": 0.03, "anchor": (0, 1)} | options
    bar = ax.figure.colorbar(marks, **options)
    bar.set_label(wrapped(label, letters=45), **LABEL_STYLE)
    bar.ax.tick_params(labelsize=SMALL_FONT)
    bar.ax.yaxis.get_offset_text().set(fontsize=SMALL_FONT, ha="left")
    return bar
