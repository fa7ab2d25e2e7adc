"""Shapley values and SAGE from every coalition and every donor."""

from math import comb

import numpy as np


def coalition_means(predict, x):
    """(coalition, row, output): bit j of a coalition's number says that feature j is the row's."""
    rows, features = x.shape[:2]
    repeated, donors = np.repeat(x, rows, axis=0), np.concatenate([x] * rows)
    means = []
    for coalition in range(2**features):
        mixed = donors.copy()
        kept = [j for j in range(features) if coalition >> j & 1]
        mixed[:, kept] = repeated[:, kept]
        means.append(np.reshape(predict(mixed), (rows, rows, -1)).mean(axis=1, dtype=float))
    return np.array(means)


def shapley_values(worth):
    """From (coalition, ...) to (feature, ...)."""
    features = len(worth).bit_length() - 1
    values = np.zeros((features, *worth.shape[1:]))
    for coalition in range(len(worth)):
        for j in range(features):
            if not coalition >> j & 1:
                weight = 1 / (features * comb(features - 1, coalition.bit_count()))
                values[j] += weight * (worth[coalition | 1 << j] - worth[coalition])
    return values


def enumerated(predict, x, observed):
    """The (feature, row, output) values, and each row's terms of SAGE."""
    means = coalition_means(predict, x)
    losses = np.square(np.reshape(observed, means.shape[1:]) - means)
    return shapley_values(means), shapley_values(-losses)
