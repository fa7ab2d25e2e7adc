"""Refuse predictions that no metric could take, and say where they arose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.class_outputs import NOT_PROBABILITIES
from patchimp._models.outputs import Outputs

_MISSING_CELLS = (
    "The likely cause is missing or extreme cells in its inputs: fill them as in training, "
    "with Inputs(fill=...), or leave those rows out with `rows`."
)
_OVERFLOW = "Check that `transform` is the space it predicts in; if it is, bound them with `clip`."


def check_valid(
    outputs: Outputs, cases: np.ndarray, labels: Any, swapped_in: Callable[[int], list[str]]
) -> None:
    """Given (case, row, output), the rows' labels, and the names of what each case swaps."""

    def is_valid(values: np.ndarray) -> np.ndarray:
        units = outputs.scale.to_units(values.astype(np.float64))
        is_free = outputs.kind == "continuous" or outputs.scale.name == "scores"
        is_probability = is_free or np.abs(units - 0.5) <= 0.500001
        return (np.isfinite(values) & np.isfinite(units) & is_probability).all(axis=-1)

    if is_valid(np.stack([cases.min(axis=(0, 1)), cases.max(axis=(0, 1))])).all():
        return
    wrong = ~is_valid(cases)
    case = int(wrong.any(axis=1).argmax())
    when = f" once {listing(names)} is swapped" if (names := swapped_in(case)) else ""
    values = cases[case, wrong[case]]
    if not np.isfinite(values).all():
        what, remedy = "non-finite predictions (NaN or infinity)", _MISSING_CELLS
    elif outputs.kind == "continuous":
        what, remedy = "predictions that are non-finite in the target's units", _OVERFLOW
    else:
        what, remedy = "probabilities outside 0 to 1", NOT_PROBABILITIES
    raise PatchimpError(
        f"Model {outputs.model!r} gives {what} at points {listing(np.sort(labels[wrong[case]]))}"
        f"{when}, such as {values[0].squeeze()}. {remedy}"
    )
