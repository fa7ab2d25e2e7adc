"""Map a network from a few gradients in each cell, where swaps take hundreds of predictions.

A gradient times a cell's distance from a reference, summed over a unit, is a *clue* to the unit's
Shapley value. A *label* is a cell's shares against one random donor: noisy, but unbiased. A
*formula* turns clues into values, and is fitted to the labels of some of the map's cells. Its error
is measured at cells that were held out. If that is too large, the next *stage* takes more clues.

`stages` says what is worth trying, `clues` and `labels` call the models, `formula` fits, `verdict`
judges, and `search` puts those steps together into an `attributor`. `foresight` serves estimates.
"""

from patchimp._maps.fitted.attributor import FittedValues
from patchimp._maps.fitted.foresight import WALKS_IN_A_PILOT, ForeseenFit, foreseen_fit
from patchimp._maps.fitted.search import fit_within_error, with_gradients

__all__ = [
    "WALKS_IN_A_PILOT",
    "FittedValues",
    "ForeseenFit",
    "fit_within_error",
    "foreseen_fit",
    "with_gradients",
]
