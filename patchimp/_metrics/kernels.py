"""The metrics' formulas.

Each takes ``observed`` (point,), ``predicted`` (case, point) and ``weights`` (point,) that sum to
one, and returns (case,). With more than two classes ``predicted`` is (case, point, class).
Sums go through ``einsum``, which rounds each case alike wherever it stands; BLAS does not, and
equal predictions must get equal skill.
"""

import numpy as np

_EPSILON = float(np.finfo(np.float64).eps)


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("...p,p->...", values, weights)


def mse(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(np.square(predicted - observed), weights)


def rmse(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.sqrt(mse(observed, predicted, weights))


def mae(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(np.abs(predicted - observed), weights)


def r2(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    variance = mse(observed, _mean(observed, weights), weights)
    return 1 - mse(observed, predicted, weights) / variance


def ccc(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # 2 cov / (var + var + bias²), whose denominator is also the squared error plus 2 cov.
    deviations = weights * (observed - _mean(observed, weights))
    twice_covariance = 2 * _mean(predicted - predicted[:, :1], deviations)
    return twice_covariance / (mse(observed, predicted, weights) + twice_covariance)


def auc(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    present, absent = np.flatnonzero(observed == 1), np.flatnonzero(observed != 1)
    of_present, of_absent = (weights[rows] / weights[rows].sum() for rows in (present, absent))
    unweighted = np.ptp(weights) == 0
    areas = np.empty(len(predicted))
    for case, scores in enumerate(predicted):
        high, high_weights = _sorted(scores[present], of_present, unweighted)
        low, low_weights = _sorted(scores[absent], of_absent, unweighted)
        share_below = np.concatenate([[0], np.cumsum(low_weights)])
        left = right = np.searchsorted(low, high)
        if (low.take(left, mode="clip") == high).any():
            right = np.searchsorted(low, high, side="right")
        areas[case] = _mean(share_below[left] + share_below[right], high_weights) / 2
    return areas


def _sorted(scores: np.ndarray, weights: np.ndarray, equal: bool) -> tuple[np.ndarray, np.ndarray]:
    if equal:
        return np.sort(scores), weights
    order = np.argsort(scores)
    return scores[order], weights[order]


def log_loss(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if predicted.ndim == 2:
        of_truth = np.abs(predicted - (1 - observed))
    else:
        of_truth = predicted[:, np.arange(len(observed)), observed.astype(int)].copy(order="C")
    return -_mean(np.log(np.clip(of_truth, _EPSILON, 1 - _EPSILON)), weights)


def brier(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if predicted.ndim == 2:
        return mse(observed, predicted, weights)
    truth = observed[:, None] == np.arange(predicted.shape[-1])
    return _mean(np.square(predicted - truth).sum(axis=-1), weights)


def accuracy(observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean((predicted.argmax(axis=-1) == observed).astype(float), weights)
