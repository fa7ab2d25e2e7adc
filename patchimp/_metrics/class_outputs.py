"""Notice outputs for classes that are plainly not what ``transform`` or ``clip`` says."""

import numpy as np

from patchimp._core.errors import PatchimpError, warn
from patchimp._metrics.scale import Scale

_FEWEST_ROWS = 8
NOT_PROBABILITIES = (
    "Say what they are with Model(transform=...): 'scores' for suitability on any other scale, "
    "such as 0 to 100 or a decision function, or 'logits' only if a sigmoid or softmax makes them "
    "its probabilities. A regression on 0 and 1 that strays a little outside takes clip=(0, 1)."
)


def check_reading(model: str, scale: Scale, outputs: np.ndarray) -> None:
    """Judge a model's first outputs, (row, output), for a target of classes."""
    span = f"its first outputs run from {outputs.min():.3g} to {outputs.max():.3g}"
    if scale.name is None and (np.abs(outputs - 0.5) > 1).mean() > 0.25:
        raise PatchimpError(
            f"Model {model!r} does not give probabilities: {span}, and `clip` would make most of "
            f"them equal. Drop `clip`. {NOT_PROBABILITIES}"
        )


def doubt_logits(model: str, scale: Scale, outputs: np.ndarray) -> None:
    """Judge a model's outputs for all its rows, as the first few may all be presences."""
    if scale.name != "logits" or len(outputs) < _FEWEST_ROWS:
        return
    span = f"its outputs run from {outputs.min():.3g} to {outputs.max():.3g}"
    if (outputs.min() >= 0 and outputs.max() > 0) or np.median(np.abs(outputs.max(axis=1))) > 30:
        warn(
            f"Model {model!r} has transform='logits', but {span}, and logits seldom are all "
            "positive or so large. If they are probabilities, drop `transform`; if they are "
            "suitability on another scale, pass transform='scores'. Either is misread as logits."
        )


def are_probabilities(columns: np.ndarray) -> bool:
    """Whether several columns are shares of 1 in every row, as no logits are."""
    first = columns[: 4 * _FEWEST_ROWS]
    are_shares = first.min() >= 0 and np.abs(first.sum(axis=1) - 1).max() < 1e-3
    return len(first) >= _FEWEST_ROWS and bool(are_shares)
