"""Refuse predictions that no metric could take, and say where they arose."""

from collections.abc import Sequence

import numpy as np

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.class_outputs import NOT_PROBABILITIES, PROBABILITY_SLACK
from patchimp._models.outputs import Outputs

_MISSING_CELLS = (
    "The likely cause is missing or extreme cells in its inputs: fill them as in training, "
    "with Inputs(fill=...), or leave those rows out with `rows`."
)
_OVERFLOW = "Check that `transform` is the space it predicts in; if it is, bound them with `clip`."


def check_valid(
    outputs: Outputs,
    cases: np.ndarray,
    labels: np.ndarray,
    swapped_names: Sequence[Sequence[str]] = (),
) -> None:
    """Refuse (case, row, output) predictions that are not finite, or are no probabilities.

    ``labels`` are the rows' `point` labels. If the cases are a baseline followed by the draws of
    some swaps, ``swapped_names`` holds the names of each swap's units, for the message.
    """
    extremes = np.stack([cases.min(axis=(0, 1)), cases.max(axis=(0, 1))])  # (2, output)
    if _is_valid(outputs, extremes).all():
        return

    is_wrong = ~_is_valid(outputs, cases)  # (case, row)
    first_wrong_case = int(is_wrong.any(axis=1).argmax())
    swap_phrase = ""
    if first_wrong_case > 0 and swapped_names:
        draws = (len(cases) - 1) // len(swapped_names)
        swap_phrase = f" once {listing(swapped_names[(first_wrong_case - 1) // draws])} is swapped"

    wrong_predictions = cases[first_wrong_case, is_wrong[first_wrong_case]]
    if not np.isfinite(wrong_predictions).all():
        fault, remedy = "non-finite predictions (NaN or infinity)", _MISSING_CELLS
    elif outputs.kind == "continuous":
        fault, remedy = "predictions that are non-finite in the target's units", _OVERFLOW
    else:
        fault, remedy = "probabilities outside 0 to 1", NOT_PROBABILITIES
    points = listing(np.sort(labels[is_wrong[first_wrong_case]]))
    raise PatchimpError(
        f"Model {outputs.model_name!r} gives {fault} at points {points}{swap_phrase}, such as "
        f"{wrong_predictions[0].squeeze()}. {remedy}"
    )


def _is_valid(outputs: Outputs, predictions: np.ndarray) -> np.ndarray:
    """Return whether each prediction can be scored. The last axis, of outputs, is reduced."""
    in_target_units = outputs.scale.to_units(predictions.astype(np.float64))
    is_valid = np.isfinite(predictions) & np.isfinite(in_target_units)
    are_scores = outputs.scale.name == "scores"  # a classifier's suitability, on any scale
    are_probabilities = outputs.kind != "continuous" and not are_scores
    if are_probabilities:
        is_valid &= np.abs(in_target_units - 0.5) <= 0.5 + PROBABILITY_SLACK
    return is_valid.all(axis=-1)
