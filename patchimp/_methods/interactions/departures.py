"""What both passes make of a *departure*: how far a swap's effect is from being additive."""

import numpy as np

from patchimp._routes.runner import Runner

_ROUNDING_STEPS = 16  # of a float's last digit, by which a sum of four predictions may be off


def without_rounding(departures: np.ndarray, runner: Runner) -> np.ndarray:
    """Return (..., output) departures with 0 for those that rounding alone could make.

    An additive model then has no interaction at all, and so no ranking of noise.
    """
    sample_predictions = runner.sample_predictions  # (row, output)
    rounding_of_output = np.finfo(sample_predictions.dtype).eps * np.abs(sample_predictions).max(
        axis=0
    )
    input_precision = np.finfo(np.float32).eps  # as patches are held
    rounding_of_inputs = input_precision * sample_predictions.std(axis=0)
    is_rounding = np.abs(departures) <= _ROUNDING_STEPS * (rounding_of_output + rounding_of_inputs)
    return np.where(is_rounding, 0, departures)


def strength(departures: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return half the root mean square of (..., draw, row, output) departures, as (..., output).

    ``weights`` are the rows'. The half makes it c for the term c·a·b of standard normal layers.
    """
    by_row = np.square(departures, dtype=float).mean(axis=-3)
    return np.sqrt(np.average(by_row, axis=-2, weights=weights)) / 2
