"""Tell a real change in a prediction from a difference in rounding."""

import numpy as np

GRID_BITS = 51  # of a float64's 53, which leaves room to add and subtract sums exactly

# Of the predictions' spread. Rounding stays under 1e-4 of it, and real faults are 0.02 or more.
_USUAL_SHARE = 1e-3
# TF32, which PyTorch uses for convolutions on a GPU by default, was seen to reach 2.6e-3.
_COARSE_SHARE = 1e-2
# Stricter, as it decides that a change is none.
_IDLE_SHARE = 1e-5


def agree(predictions: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    """Return whether every prediction lies within the tolerance of its reference."""
    return bool(np.all(np.abs(predictions - reference) <= tolerance))


def rounding_share(rounds_coarsely: bool, usual: float = _USUAL_SHARE) -> float:
    """Return the share of the predictions' spread that a check puts down to rounding."""
    return _COARSE_SHARE if rounds_coarsely else usual


def rounding(predictions: np.ndarray, fraction_of_spread: float = _USUAL_SHARE) -> float:
    """Return the most by which rounding could move (row, output) predictions like these."""
    spread = float(predictions.std(axis=0).max())
    last_digit = float(np.finfo(np.float32).eps * np.abs(predictions).max())
    return fraction_of_spread * spread + 16 * last_digit


def keep_unchanged(swapped: np.ndarray, unswapped: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Make a swap that changed nothing give the baseline to the last bit.

    Rounding can depend on the route, the call and a row's place in its batch, and would give an
    unused feature a tiny importance. So ``swapped`` is compared with ``unswapped``, the same rows
    predicted in the same way, and takes the value of ``baseline`` wherever the two are equal.
    """
    return np.where(swapped == unswapped, baseline, swapped)


def keep_idle_units_idle(by_coalition: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Take rounding out of (coalition, ...) predictions, so that an unused unit scores 0.

    Bit j of a coalition's number says that unit j is swapped. A unit that changes nothing alone,
    and no more than rounding beside others, is made to change nothing at all. ``reference`` holds
    any (row, output) predictions of the model.
    """
    coalitions = np.arange(len(by_coalition))
    tolerance = rounding(reference, _IDLE_SHARE)
    for unit in range(len(by_coalition).bit_length() - 1):
        without_unit = by_coalition[coalitions & ~(1 << unit)]
        is_idle_alone = (by_coalition[1 << unit] == by_coalition[0]).all()
        if is_idle_alone and agree(by_coalition, without_unit, tolerance):
            by_coalition = without_unit
    return by_coalition
