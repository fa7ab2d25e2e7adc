"""Divide places on the ground into compact groups of about equal count."""

import numpy as np

_K_MEANS_STEPS = 10


def compact_groups(xy: np.ndarray, count: int) -> np.ndarray:
    """Divide distinct (location, 2) places into compact groups, and return the group of each.

    Splits of equal count give the first centres, and a few steps of k-means round them off.
    """
    from scipy.cluster.vq import vq

    xy = xy - xy.mean(axis=0)
    centres = np.array(_centres_of_equal_groups(xy, count))  # (group, 2)
    for _ in range(_K_MEANS_STEPS):
        groups, _ = vq(xy, centres, check_finite=False)  # (location,) group numbers
        group_sizes = np.bincount(groups, minlength=count)[:, None]
        xy_sums = np.column_stack([np.bincount(groups, along_axis, count) for along_axis in xy.T])
        np.divide(xy_sums, group_sizes, out=centres, where=group_sizes > 0)
    return groups


def _centres_of_equal_groups(xy: np.ndarray, count: int) -> list[np.ndarray]:
    """Split (location, 2) places into ``count`` groups of equal size, and return their means.

    Each split is across the longer side of the places.
    """
    if count == 1:
        return [xy.mean(axis=0)]
    longer_axis = np.ptp(xy, axis=0).argmax()
    in_order = xy[np.argsort(xy[:, longer_axis], kind="stable")]
    groups_before_cut = count // 2
    cut = len(xy) * groups_before_cut // count
    centres_before_cut = _centres_of_equal_groups(in_order[:cut], groups_before_cut)
    return centres_before_cut + _centres_of_equal_groups(in_order[cut:], count - groups_before_cut)
