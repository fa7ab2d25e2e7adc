"""Divide places on the ground into compact groups of about equal count."""

import numpy as np

_K_MEANS_STEPS = 10


def compact_groups(xy: np.ndarray, count: int) -> np.ndarray:
    """Divide distinct (location, 2) places into compact groups, and return the group of each.

    Splits into equal shares give the first centres, and a few steps of k-means round them off.
    """
    from scipy.cluster.vq import vq

    xy = xy - xy.mean(axis=0)
    centres = np.array(_centres_of_equal_shares(xy, count))
    for _ in range(_K_MEANS_STEPS):
        groups, _ = vq(xy, centres, check_finite=False)
        sizes = np.bincount(groups, minlength=count)[:, None]
        sums = np.column_stack([np.bincount(groups, along_axis, count) for along_axis in xy.T])
        np.divide(sums, sizes, out=centres, where=sizes > 0)
    return groups


def _centres_of_equal_shares(xy: np.ndarray, count: int) -> list[np.ndarray]:
    """Split places across their longer side until there are ``count`` parts; return the means."""
    if count == 1:
        return [xy.mean(axis=0)]
    longer_axis = np.ptp(xy, axis=0).argmax()
    in_order = xy[np.argsort(xy[:, longer_axis], kind="stable")]
    count_before = count // 2
    cut = len(xy) * count_before // count
    before = _centres_of_equal_shares(in_order[:cut], count_before)
    return before + _centres_of_equal_shares(in_order[cut:], count - count_before)
