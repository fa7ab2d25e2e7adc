"""Which feature moves a prediction most."""

import numpy as np


def dominant_feature(attribution: np.ndarray, axis: int) -> np.ndarray:
    """Return the number of the feature with the largest absolute attribution, as a float.

    The features are along ``axis``. It is NaN where the attributions are missing.

    >>> dominant_feature(np.array([[1.0, -2.0], [np.nan, np.nan]]), axis=1).tolist()
    [1.0, nan]
    """
    is_missing = np.isnan(attribution.take(0, axis=axis))
    return np.where(is_missing, np.nan, np.abs(attribution).argmax(axis=axis))
