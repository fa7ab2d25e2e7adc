"""Read XGBoost's trees from its JSON model."""

import json
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from scipy.special import expit, logit, softmax

from patchimp._routes.forest.trees import Forest, Tree, with_categories
from patchimp._routes.preparation import as_numbers

_WRAPPERS = ("XGBRegressor", "XGBClassifier", "XGBRFRegressor", "XGBRFClassifier")
_PLAIN = ("squarederror", "squaredlogerror", "pseudohubererror", "absoluteerror", "quantileerror")

# By objective: the link, which `base_score` has yet to go through, and its inverse.
_LINKS: dict[str, tuple[Any, Any]] = {
    **{f"reg:{loss}": (np.asarray, np.asarray) for loss in _PLAIN},
    **dict.fromkeys(["reg:logistic", "binary:logistic"], (logit, expit)),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], (np.log, np.exp)),
    **dict.fromkeys(["multi:softprob", "multi:softmax"], (np.asarray, lambda x: softmax(x, 1))),
}


def read(model: Any) -> Forest | None:
    """The model's trees, unless it is of another kind or uses what the kernel lacks."""
    booster = _booster(model)
    if booster is None:
        return None
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, ensemble = learner["objective"]["name"], learner["gradient_booster"]
    # Newer releases save `dart` as `gbtree`, with a weight for each tree.
    if (
        objective not in _LINKS
        or ensemble["name"] != "gbtree"
        or "weight_drop" in ensemble["model"]
    ):
        return None
    trees, outputs = ensemble["model"]["trees"], ensemble["model"]["tree_info"]
    if not trees or any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees):
        return None
    categories = list(map(_categories, ensemble["model"].get("cats", {}).get("enc", [])))
    if not all(str(known).isascii() for known in categories):  # it saves those cut short
        return None
    link, inverse = _LINKS[objective]
    if objective == "reg:quantileerror" and _sorts_quantiles(booster, max(outputs) + 1):
        inverse = partial(np.sort, axis=1)
    start = link(json.loads(learner["learner_model_param"]["base_score"]))
    return Forest(
        [_tree(tree, output) for tree, output in zip(trees, outputs, strict=True)],
        lambda sums: inverse(sums + start).astype(np.float32),
        np.float32,
        encode=partial(_encode, categories),
        has_link=inverse is not np.asarray,
    )


def _booster(model: Any) -> Any:
    """The rounds that it predicts with: a wrapper stops at the best, and a booster does not."""
    if type(model) is xgboost.Booster:
        return model
    if type(model).__name__ not in _WRAPPERS or not np.isnan(model.missing):
        return None
    if model.booster == "gblinear" or not hasattr(model, "best_iteration"):
        return model.get_booster()
    return model.get_booster()[: model.best_iteration + 1]


def _sorts_quantiles(booster: Any, quantiles: int) -> bool:
    """Newer releases keep quantiles from crossing, which a few rows may not show. Make them."""
    row = np.full((1, booster.num_features()), np.nan)
    falling = -1e30 * np.arange(quantiles)[None]
    found = booster.inplace_predict(row, base_margin=falling, validate_features=False).ravel()
    return bool(found[0] < found[-1])


def _categories(saved: dict[str, list[int]]) -> list[Any]:
    """A column's categories in training: whole numbers, or text as signed bytes."""
    if "offsets" not in saved:
        return saved["values"]
    text = np.array(saved["values"], np.int8).tobytes().decode("latin-1")
    return [text[start:end] for start, end in pairwise(saved["offsets"])]


def _encode(categories: list[list[Any]], table: Any) -> np.ndarray:
    if hasattr(table, "tocoo"):  # what a sparse matrix leaves out is missing, not zero
        cells, table = table.tocoo(), np.full(table.shape, np.nan)
        table[cells.row, cells.col] = cells.data
    if isinstance(table, pd.DataFrame):
        table = table.copy(deep=False)
        for name in table.select_dtypes("category"):
            known = (
                categories[table.columns.get_loc(name)]
                if categories
                else table[name].cat.categories
            )
            codes = table[name].cat.set_categories(known).cat.codes
            # Infinity leaves a category that it has not seen to XGBoost itself.
            table[name] = codes.where(codes >= 0, np.where(table[name].isna(), np.nan, np.inf))
    return as_numbers(table)


def _tree(tree: dict[str, Any], output: int) -> Tree:
    conditions = np.array(tree["split_conditions"], np.float32)  # a leaf keeps its value here
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    missing_left = np.array(tree["default_left"])
    # The categories that a split lists go right, so its sides change places.
    nodes = tree["categories_nodes"]
    left[nodes], right[nodes], missing_left[nodes] = (
        right[nodes],
        left[nodes],
        1 - missing_left[nodes],
    )
    spans = zip(nodes, tree["categories_segments"], tree["categories_sizes"], strict=True)
    listed = {
        node: tree["categories"][at : at + size] for node, at, size in spans if left[node] >= 0
    }
    threshold = np.nextafter(conditions, np.float32(-np.inf))  # it goes left only if below
    feature = np.array(tree["split_indices"])
    plain = Tree(left, right, feature, threshold, missing_left, conditions[:, None], output)
    return with_categories(plain, listed)
