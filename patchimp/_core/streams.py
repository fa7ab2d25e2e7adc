"""The independent streams of random numbers that one `seed` gives."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What each stream is drawn for. Changing a number would change published results."""

    ROWS_LEFT_ALONE = 0
    DONOR_CYCLES = 1
    SHAPLEY_CYCLES = 2
    FEATURE_ORDERS = 3
    MAP_DONORS = 4
    GRADIENT_PATHS = 5
    MAP_CANDIDATES = 5  # the same as the last, as published maps were drawn with it
    MAP_BACKGROUND = 6
    TRAINING_SAMPLE = 20
    SCREENED_POINTS = 21
    SELECTION_DONORS = 30
    SELECTION_RESAMPLES = 31
    MAP_CHECKED_CELLS = 50
    MAP_CHECKS = 51
    MAP_LABELLED_CELLS = 60
    MAP_LABELS = 61


def generator(seed: int, stream: Stream, *subkeys: int) -> np.random.Generator:
    """Return the random generator for one use of a seed, which ``stream`` names.

    The ``subkeys``, such as a draw's number, give independent generators within that use.
    """
    return np.random.default_rng([seed, stream, *subkeys])
