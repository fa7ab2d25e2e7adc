"""Read a quantile forest that keeps one training value in each leaf, as it does by default."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from patchimp._routes.forest.sklearn import read_tree
from patchimp._routes.forest.trees import Forest
from patchimp._routes.preparation import Estimator


def read_quantile_forest(model: Estimator, quantiles: ArrayLike | None = None) -> Forest | None:
    """Return the model's trees, each as an output of its own, or None if they cannot be read."""
    probabilities = np.atleast_1d(model.default_quantiles if quantiles is None else quantiles)
    if probabilities.dtype.kind not in "if":  # such as the word "mean"
        return None
    if model.max_samples_leaf != 1 or model.n_outputs_ != 1 or model.monotonic_cst is not None:
        return None
    (training_targets,) = np.asarray(model.forest_.y_train)
    # Its axes are (tree, node, target, kept value), and it counts the training rows from 1.
    row_numbers = np.asarray(model.forest_.y_train_leaves)
    kept_rows = row_numbers[..., 0, 0] - 1  # (tree, node)
    trees = []
    for number, member in enumerate(model.estimators_):
        leaf_values = training_targets[kept_rows[number, : member.tree_.node_count]]
        trees.append(read_tree(member, leaf_values, first_output=number))
    return Forest(
        trees=trees,
        sums_to_raw_output=partial(_quantiles, probabilities),
        comparison_dtype=np.float32,
        takes_missing=False,
        has_output_per_tree=True,
    )


def _quantiles(probabilities: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return the (row, probability) quantiles of (row, tree) votes, interpolated linearly.

    `numpy.quantile` gives the same, but its partitions take several times as long as a sort.
    """
    sorted_votes = np.sort(votes, axis=1)
    ranks = probabilities * (votes.shape[1] - 1)
    below = sorted_votes[:, np.floor(ranks).astype(int)]
    above = sorted_votes[:, np.ceil(ranks).astype(int)]
    return below + (ranks % 1) * (above - below)
