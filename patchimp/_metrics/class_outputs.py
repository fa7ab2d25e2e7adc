"""Notice when a classifier's outputs are plainly not what its ``transform`` or ``clip`` says."""

import numpy as np

from patchimp._core.errors import PatchimpError, warn
from patchimp._metrics.scale import Scale

PROBABILITY_SLACK = 1e-6  # by which rounding may take one beyond 0 or 1
NOT_PROBABILITIES = (
    "Say what they are with Model(transform=...): 'scores' for suitability on any other scale, "
    "such as 0 to 100 or a decision function, or 'logits' only if a sigmoid or softmax makes them "
    "its probabilities. A regression on 0 and 1 that strays a little outside takes clip=(0, 1)."
)

_FEWEST_ROWS = 8  # fewer could look like anything by chance
_ROWS_TO_SUM = 32
_SUM_TOLERANCE = 1e-3
_MOST_FAR_OUTSIDE = 0.25  # the share of a regression's outputs that may miss 0 to 1 by over 0.5
_HUGE_LOGIT = 30  # odds of 1e13 to 1


def check_reading(model_name: str, scale: Scale, outputs: np.ndarray) -> None:
    """Refuse a classifier's first (row, output) values if many lie far outside 0 to 1.

    Such values are no probabilities, and ``clip`` would flatten them. With a transform, all pass.
    """
    is_far_outside = np.abs(outputs - 0.5) > 1
    has_no_transform = scale.name is None
    if has_no_transform and is_far_outside.mean() > _MOST_FAR_OUTSIDE:
        raise PatchimpError(
            f"Model {model_name!r} does not give probabilities: its first outputs run from "
            f"{outputs.min():.3g} to {outputs.max():.3g}, and `clip` would make most of them "
            f"equal. Drop `clip`. {NOT_PROBABILITIES}"
        )


def doubt_logits(model_name: str, scale: Scale, outputs: np.ndarray) -> None:
    """Warn if (row, output) values that are said to be logits do not look like them.

    Pass all of the model's rows, as the first few may all be presences.
    """
    if scale.name != "logits" or len(outputs) < _FEWEST_ROWS:
        return
    lowest, highest = outputs.min(), outputs.max()
    are_all_positive = lowest >= 0 and highest > 0
    if are_all_positive or np.median(np.abs(outputs.max(axis=1))) > _HUGE_LOGIT:
        warn(
            f"Model {model_name!r} has transform='logits', but its outputs run from {lowest:.3g} "
            f"to {highest:.3g}, and logits seldom are all positive or so large. If they are "
            "probabilities, drop `transform`; if they are suitability on another scale, pass "
            "transform='scores'. Either is misread as logits."
        )


def are_probabilities(outputs: np.ndarray) -> bool:
    """Tell whether the first rows of (row, class) outputs are shares of 1, as logits never are."""
    first_rows = outputs[:_ROWS_TO_SUM]
    if len(first_rows) < _FEWEST_ROWS:
        return False
    sum_to_one = np.abs(first_rows.sum(axis=1) - 1).max() < _SUM_TOLERANCE
    return bool(first_rows.min() >= 0 and sum_to_one)
