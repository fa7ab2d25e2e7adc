"""Check a model against the outputs that the user saved when training it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from patchimp._core.errors import PatchimpError, listing
from patchimp._models.outputs import Outputs
from patchimp._models.picking import as_array, is_list_of_heads
from patchimp._routes.rounding import rounding_share

_RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Expected:
    """The user's ``Model(expected=...)``, lined up with the rows that the model is scored on."""

    saved_output: object  # whole as the model returns it, or as its `output` picks it
    row_count: int  # in the saved output
    positions: np.ndarray  # of each scored row in the saved output

    def picked_from_whole(self, outputs: Outputs) -> np.ndarray:
        """Return the (scored row, output) predictions, if the user saved all that it returns."""
        return outputs(self.saved_output, self.row_count)[self.positions]

    def already_picked(self, outputs: Outputs) -> np.ndarray:
        """Return the (scored row, output) predictions, if the user saved only those to score."""
        return self.picked_from_whole(replace(outputs, picker=None))

    def is_shaped_like(self, raw_output: object, raw_row_count: int) -> bool:
        """Return whether the saved output has as many values for a row as ``raw_output`` has."""
        saved_width = _values_per_row(self.saved_output, self.row_count)
        return saved_width == _values_per_row(raw_output, raw_row_count)


def _values_per_row(output: object, row_count: int) -> int:
    """Count the numbers for one row in an array, or in a list or a dict of arrays."""
    if isinstance(output, Mapping):
        return sum(_values_per_row(head, row_count) for head in output.values())
    if isinstance(output, list | tuple) and is_list_of_heads(output, row_count):
        return sum(_values_per_row(head, row_count) for head in output)
    return as_array(output).size // row_count


def check_reproduced(
    model_name: str,
    predicted: np.ndarray,
    expected: np.ndarray,
    labels: np.ndarray,
    spread: float,
    rounds_coarsely: bool,
) -> None:
    """Refuse (row, output) predictions that differ from the expected ones for these points.

    ``spread`` is the standard deviation of all the expected predictions.
    """
    tolerance = rounding_share(rounds_coarsely, _RELATIVE_TOLERANCE) * spread
    is_close = np.isclose(predicted, expected, rtol=_RELATIVE_TOLERANCE, atol=tolerance)
    is_wrong = ~is_close.all(axis=1)
    if is_wrong.any():
        raise PatchimpError(
            f"Model {model_name!r} does not reproduce `expected` at points "
            f"{listing(labels[is_wrong])}: it gives {predicted[is_wrong][0].squeeze()} for "
            f"{expected[is_wrong][0].squeeze()}. Check its weights, and the order and scaling of "
            "its channels. `expected` must be its raw output, made on the same kind of device, "
            "in the order of `rows` if those are integers, and otherwise in the data's."
        )
