"""Link functions, and the inverses that turn a model's sums into its predictions.

SciPy is imported on first use, as it is slow to load and most runs need none of this.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Link: TypeAlias = Callable[[np.ndarray], np.ndarray]


def identity(sums: np.ndarray) -> np.ndarray:
    """Return the sums unchanged, as the inverse link of a model that has none."""
    return sums


def logit(probabilities: np.ndarray) -> np.ndarray:
    from scipy import special

    return special.logit(probabilities)


def expit(log_odds: np.ndarray) -> np.ndarray:
    from scipy import special

    return special.expit(log_odds)


def softmax(scores: np.ndarray) -> np.ndarray:
    """Turn (row, class) scores into probabilities that sum to 1 in each row."""
    from scipy import special

    return special.softmax(scores, axis=1)
