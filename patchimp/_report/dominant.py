"""Which feature moves a prediction most. Maps, their files, tables and figures all ask here."""

import numpy as np


def dominant_feature(
    attribution: np.ndarray, axis: int, error: np.ndarray | None = None
) -> np.ndarray:
    """Return the number of the feature with the largest absolute attribution, as a float.

    The features are along ``axis``, and ``error`` holds each one's root mean square error. The
    answer is NaN where the attributions are missing, and where it is in doubt: where all are 0,
    or the leader is ahead of the runner-up by less than their two errors together.

    >>> cells = np.array([[1.0, -2.0], [1.0, 1.1], [0.0, 0.0], [np.nan, np.nan]])
    >>> dominant_feature(cells, axis=1, error=np.array([0.1, 0.1])).tolist()
    [1.0, nan, nan, nan]
    """
    magnitudes = np.abs(np.moveaxis(attribution, axis, -1), order="C")  # (..., feature)
    leader, largest = magnitudes.argmax(axis=-1), magnitudes.max(axis=-1)
    is_clear = largest > 0
    if error is not None and len(error) > 1:
        np.put_along_axis(magnitudes, leader[..., None], -1, axis=-1)
        runner_up = magnitudes.argmax(axis=-1)
        lead = largest - magnitudes.max(axis=-1)
        # Shares add up to a fixed total, so one feature's excess is often the other's shortfall.
        is_clear &= lead >= error[leader] + error[runner_up]
    return np.where(is_clear, leader, np.nan)
