"""Read CatBoost's symmetric trees, each level of which has one split, from its JSON model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from patchimp._routes.forest.trees import NO_CHILD, Forest, Tree
from patchimp._routes.links import Link, expit, identity, softmax
from patchimp._routes.preparation import Estimator

_INVERSE_LINKS: dict[str, Link] = {
    "RMSE": identity,
    "MultiRMSE": identity,
    "MAE": identity,
    "Quantile": identity,
    "Huber": identity,
    "MAPE": identity,
    "Poisson": np.exp,
    "Tweedie": np.exp,
    "Logloss": expit,
    "CrossEntropy": expit,
    "MultiClass": softmax,
}
_MOST_NODES = 4_000_000  # once the trees are written out in full


def read_catboost(model: Estimator) -> Forest | None:
    """Return the model's trees, or None if it is of another kind or uses what the kernels lack."""
    if type(model).__name__ not in ("CatBoostRegressor", "CatBoostClassifier"):
        return None
    loss_with_settings = model.get_all_params().get("loss_function", "")  # as "Huber:delta=1"
    inverse_link = _INVERSE_LINKS.get(loss_with_settings.partition(":")[0])
    if inverse_link is None or model.get_cat_feature_indices() or model.get_text_feature_indices():
        return None
    saved_model = _as_json(model)
    saved_trees = saved_model.get("oblivious_trees", [])
    saved_columns = saved_model["features_info"]["float_features"]
    n_nodes = sum(2 * len(saved_tree["leaf_weights"]) for saved_tree in saved_trees)
    # `n_features_in_` would not do here, as it is 0 for a model that was loaded from a file.
    if len(saved_columns) != len(model.feature_names_) or not 0 < n_nodes <= _MOST_NODES:
        return None
    missing_left = np.array([column["nan_value_treatment"] != "AsTrue" for column in saved_columns])
    scale, bias = saved_model["scale_and_bias"]
    return Forest(
        trees=[_read_tree(saved_tree, missing_left) for saved_tree in saved_trees],
        sums_to_raw_output=lambda sums: inverse_link(scale * sums + bias),
        comparison_dtype=np.float32,
        has_link=inverse_link is not identity,
        log_odds_per_sum=scale if inverse_link is expit else None,
    )


def _as_json(model: Estimator) -> dict[str, Any]:
    """Return the model's parsed JSON form, which CatBoost will write only to a file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.json")
        model.save_model(str(path), format="json")
        return json.loads(path.read_bytes())


def _read_tree(saved_tree: dict[str, Any], missing_left: np.ndarray) -> Tree:
    """Write out in full a symmetric tree, all of whose nodes at one depth share a split.

    ``missing_left`` says for each of the model's columns whether a missing value goes left.
    """
    # The last split gives the highest bit of a leaf's number, so it is the root's.
    split_by_depth = (saved_tree["splits"] or [])[::-1]
    leaves = np.reshape(saved_tree["leaf_values"], (2 ** len(split_by_depth), -1))
    n_splits = len(leaves) - 1
    nodes = np.arange(n_splits + len(leaves))
    left = np.where(nodes < n_splits, 2 * nodes + 1, NO_CHILD)

    # The zeros fill the depth of the leaves, which test nothing.
    column_by_depth = [split["float_feature_index"] for split in split_by_depth] + [0]
    threshold_by_depth = [split["border"] for split in split_by_depth] + [0]
    nodes_by_depth = 2 ** np.arange(len(split_by_depth) + 1)
    column = np.repeat(column_by_depth, nodes_by_depth)
    threshold = np.repeat(np.array(threshold_by_depth, np.float32), nodes_by_depth)
    leaf_values = np.concatenate([np.zeros((n_splits, leaves.shape[1])), leaves])
    return Tree(left, left + 1, column, threshold, missing_left[column], leaf_values)
