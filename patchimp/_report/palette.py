"""The colours that figures and GeoTIFFs share."""

import numpy as np

# Okabe and Ito's, then some of Paul Tol's: the first stay distinct under colour blindness.
SERIES_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_FIRST = (*SERIES_COLOURS[:-1], "#F0E442", "#332288", "#882255", "#999933")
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
