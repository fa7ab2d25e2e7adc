"""Read CatBoost's symmetric trees, each level of which has one split, from its JSON model."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from patchimp._routes.forest.trees import Forest, Tree

_INVERSE_LINKS: dict[str, Any] = {
    **dict.fromkeys(["RMSE", "MultiRMSE", "MAE", "Quantile", "Huber", "MAPE"], np.asarray),
    **dict.fromkeys(["Poisson", "Tweedie"], np.exp),
    **dict.fromkeys(["Logloss", "CrossEntropy"], expit),
    "MultiClass": partial(softmax, axis=1),
}
_MOST_NODES = 4_000_000  # once the trees are written out in full


def read(model: Any) -> Forest | None:
    """The model's trees, unless it is of another kind or uses what the kernel lacks."""
    if type(model).__name__ not in ("CatBoostRegressor", "CatBoostClassifier"):
        return None
    inverse = _INVERSE_LINKS.get(model.get_all_params().get("loss_function", "").partition(":")[0])
    if inverse is None or model.get_cat_feature_indices() or model.get_text_feature_indices():
        return None
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(f"{folder}/model", format="json")
        saved = json.loads(Path(folder, "model").read_bytes())
    members, columns = saved.get("oblivious_trees", []), saved["features_info"]["float_features"]
    nodes = sum(2 * len(tree["leaf_weights"]) for tree in members)
    if len(columns) != model.n_features_in_ or not 0 < nodes <= _MOST_NODES:
        return None
    missing_left = np.array([column["nan_value_treatment"] != "AsTrue" for column in columns])
    scale, bias = saved["scale_and_bias"]
    trees = [_tree(tree, missing_left) for tree in members]
    has_link = inverse is not np.asarray
    return Forest(trees, lambda sums: inverse(scale * sums + bias), np.float32, has_link=has_link)


def _tree(tree: dict[str, Any], missing_left: np.ndarray) -> Tree:
    splits = (tree["splits"] or [])[::-1]  # the last gives the highest bit of a leaf's number
    leaves = np.reshape(tree["leaf_values"], (2 ** len(splits), -1))
    nodes, widths = np.arange(2 * len(leaves) - 1), 2 ** np.arange(len(splits) + 1)
    feature = np.repeat([*(split["float_feature_index"] for split in splits), 0], widths)
    border = np.repeat(np.array([*(split["border"] for split in splits), 0], np.float32), widths)
    left = np.where(nodes < len(leaves) - 1, 2 * nodes + 1, -1)
    values = np.concatenate([leaves[1:], leaves])
    return Tree(left, left + 1, feature, border, missing_left[feature], values)
