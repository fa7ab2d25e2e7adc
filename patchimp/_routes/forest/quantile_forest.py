"""Read a quantile forest that keeps one training value in each leaf, as it does by default."""

from functools import partial
from typing import Any

import numpy as np

from patchimp._routes.forest.sklearn import read_tree
from patchimp._routes.forest.trees import Forest


def read(model: Any, quantiles: Any = None) -> Forest | None:
    """The model's trees, each as an output of its own, unless it uses what the kernel lacks."""
    quantiles = np.atleast_1d(model.default_quantiles if quantiles is None else quantiles)
    is_plain = model.max_samples_leaf == model.n_outputs_ == 1 and model.monotonic_cst is None
    if not is_plain or quantiles.dtype.kind not in "if":
        return None
    (observed,) = np.asarray(model.forest_.y_train)
    kept = np.asarray(model.forest_.y_train_leaves)[:, :, 0, 0] - 1
    trees = [
        read_tree(member.tree_, observed[kept[number, : member.tree_.node_count]], number)
        for number, member in enumerate(model.estimators_)
    ]
    finish = partial(_quantiles, quantiles * (len(trees) - 1))
    return Forest(trees, finish, np.float32, takes_missing=False, is_sum=False)


def _quantiles(places: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """As `numpy.quantile`, whose partitions take several times as long as a sort."""
    ordered = np.sort(votes, axis=1)
    below, above = (ordered[:, end(places).astype(int)] for end in (np.floor, np.ceil))
    return below + places % 1 * (above - below)
