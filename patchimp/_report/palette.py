"""The colours that figures and GeoTIFFs share."""

import numpy as np

# Okabe and Ito's, then some of Paul Tol's: the first stay distinct under colour blindness.
SERIES_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_FIRST_COLOURS = (*SERIES_COLOURS[:-1], "#F0E442", "#332288", "#882255", "#999933")
_HUES = ("blue", "orange", "green", "pink", "blue", "orange", "yellow", "blue", "pink", "yellow")
DISTINCT_COLOUR_COUNT = len(_FIRST_COLOURS)  # so many are easily told apart side by side
_LEVELS = np.arange(20, 246, 15)  # of red, green and blue, in the colours that follow those
_LEAST_CHROMA, _MOST_CHROMA = 60, 180  # less is grey, and more is garish
_VISIBILITY = np.array([3, 4, 2])  # how much a difference in red, green and blue shows


def feature_colours(count: int) -> list[str]:
    """Return a colour for each feature, as ``"#RRGGBB"``. A longer list starts the same.

    After the first few, each is the colour least like all before it. None is grey, which is kept
    for what has no value.

    >>> feature_colours(2), len(set(feature_colours(255)))
    (['#0072B2', '#E69F00'], 255)
    """
    if count <= DISTINCT_COLOUR_COUNT:
        return list(_FIRST_COLOURS[:count])
    # (colour, 3)
    candidates = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), axis=-1).reshape(-1, 3)
    chroma = np.ptp(candidates, axis=1)
    candidates = candidates[(chroma >= _LEAST_CHROMA) & (chroma <= _MOST_CHROMA)]
    colours: list[str] = []
    distance_to_taken = np.full(len(candidates), np.inf)  # squared, to the nearest colour so far
    for number in range(min(count, len(candidates))):
        if number < len(_FIRST_COLOURS):
            rgb = list(bytes.fromhex(_FIRST_COLOURS[number].removeprefix("#")))
        else:
            rgb = candidates[distance_to_taken.argmax()].tolist()
        colours.append(f"#{bytes(rgb).hex().upper()}")
        distance_to_taken = np.minimum(distance_to_taken, np.square(candidates - rgb) @ _VISIBILITY)
    return [colours[number % len(colours)] for number in range(count)]


def unlike_colours(feature_numbers: list[int]) -> list[str]:
    """Return colours for up to ten features of a map, by number, given with the largest first.

    Each keeps its own colour, unless that is taken, or is of a larger feature's hue while another
    hue is free. Two shades of orange would hide the border between the two largest.

    >>> unlike_colours([1, 2]) == feature_colours(3)[1:], unlike_colours([5, 1])
    (True, ['#D55E00', '#0072B2'])
    """
    colour_numbers: list[int] = []
    for feature in feature_numbers:
        free_numbers = [
            number for number in range(DISTINCT_COLOUR_COUNT) if number not in colour_numbers
        ]
        hues_taken = {_HUES[number] for number in colour_numbers}
        choices = [
            number for number in free_numbers if _HUES[number] not in hues_taken
        ] or free_numbers
        colour_numbers.append(feature if feature in choices else choices[0])
    return [_FIRST_COLOURS[number] for number in colour_numbers]
