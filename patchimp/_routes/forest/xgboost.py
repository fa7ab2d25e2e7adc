"""Read XGBoost's trees from its JSON model."""

import json
import re
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchimp._routes.forest.trees import Forest, Tree, with_categories
from patchimp._routes.links import Link, expit, identity, logit, softmax
from patchimp._routes.preparation import Estimator, Table, as_numbers

_WRAPPERS = ("XGBRegressor", "XGBClassifier", "XGBRFRegressor", "XGBRFClassifier")
# Each tree's records of its training, which would double the time to parse the model.
_UNUSED_LISTS = re.compile(rb'"(?:base_weights|loss_changes|parents|sum_hessian)":\[[^\]]*\],')


class _Objective(NamedTuple):
    link: Link  # turns the saved `base_score` into the score that the trees are added to
    inverse_link: Link  # turns scores into predictions


_OBJECTIVES = {
    "reg:squarederror": _Objective(identity, identity),
    "reg:squaredlogerror": _Objective(identity, identity),
    "reg:pseudohubererror": _Objective(identity, identity),
    "reg:absoluteerror": _Objective(identity, identity),
    "reg:quantileerror": _Objective(identity, identity),
    "reg:logistic": _Objective(logit, expit),
    "binary:logistic": _Objective(logit, expit),
    "count:poisson": _Objective(np.log, np.exp),
    "reg:gamma": _Objective(np.log, np.exp),
    "reg:tweedie": _Objective(np.log, np.exp),
    "multi:softprob": _Objective(identity, softmax),
    "multi:softmax": _Objective(identity, softmax),
}


def read_xgboost(model: Estimator) -> Forest | None:
    """Return the model's trees, or None if it is of another kind or uses what the kernels lack."""
    booster = _booster_of(model)
    if booster is None:
        return None
    learner = json.loads(_UNUSED_LISTS.sub(b"", booster.save_raw("json")))["learner"]
    objective = learner["objective"]["name"]
    if objective not in _OBJECTIVES or not _is_plain_sum(learner["gradient_booster"]):
        return None
    saved_model = learner["gradient_booster"]["model"]
    saved_encodings = saved_model.get("cats", {}).get("enc", [])
    training_categories = [_categories(encoding) for encoding in saved_encodings]
    if not str(training_categories).isascii():  # XGBoost saves other names cut short
        return None

    output_of_tree = saved_model["tree_info"]
    link, inverse_link = _OBJECTIVES[objective]
    if objective == "reg:quantileerror" and _sorts_quantiles(booster, max(output_of_tree) + 1):
        inverse_link = partial(np.sort, axis=1)
    base_score = json.loads(learner["learner_model_param"]["base_score"])
    starting_score = link(np.asarray(base_score))
    trees = [
        _read_tree(saved_tree, output)
        for saved_tree, output in zip(saved_model["trees"], output_of_tree, strict=True)
    ]
    return Forest(
        trees=trees,
        sums_to_raw_output=lambda sums: inverse_link(sums + starting_score).astype(np.float32),
        comparison_dtype=np.float32,
        table_to_numbers=partial(_table_to_numbers, training_categories),
        has_link=inverse_link is not identity,
        log_odds_per_sum=1.0 if inverse_link is expit else None,
    )


def _booster_of(model: Estimator) -> Estimator | None:
    """Return a booster of just the rounds that the model predicts with, if it can be read.

    After early stopping, a scikit-learn wrapper stops at the best round, and a booster does not.
    """
    if type(model).__name__ == "Booster":
        return model
    if type(model).__name__ not in _WRAPPERS or not np.isnan(model.missing):
        return None
    if model.booster == "gblinear" or not hasattr(model, "best_iteration"):
        return model.get_booster()
    return model.get_booster()[: model.best_iteration + 1]


def _is_plain_sum(saved_booster: dict[str, Any]) -> bool:
    """Return whether a booster is an unweighted sum of trees with one number in each leaf."""
    if saved_booster["name"] != "gbtree":
        return False
    # Newer releases save `dart` as `gbtree`, with a weight for each tree.
    if "weight_drop" in saved_booster["model"]:
        return False
    saved_trees = saved_booster["model"]["trees"]
    leaf_sizes = [int(saved_tree["tree_param"]["size_leaf_vector"]) for saved_tree in saved_trees]
    return len(saved_trees) > 0 and max(leaf_sizes) <= 1


def _sorts_quantiles(booster: Estimator, n_quantiles: int) -> bool:
    """Return whether XGBoost sorts quantiles to keep them from crossing, as newer releases do.

    A few real rows may not show it, so this makes them cross by starting from falling scores.
    """
    empty_row = np.full((1, booster.num_features()), np.nan)
    falling_scores = -1e30 * np.arange(n_quantiles)[None]
    quantiles = booster.inplace_predict(
        empty_row, base_margin=falling_scores, validate_features=False
    ).ravel()
    return bool(quantiles[0] < quantiles[-1])


def _categories(encoding: dict[str, list[int]]) -> list[int] | list[str]:
    """Return one column's categories in training, from their saved form.

    Whole numbers are saved as they are. Names are joined as signed bytes, with their offsets.
    """
    if "offsets" not in encoding:
        return encoding["values"]
    joined_names = np.array(encoding["values"], np.int8).tobytes().decode("latin-1")
    return [joined_names[start:end] for start, end in pairwise(encoding["offsets"])]


def _table_to_numbers(training_categories: list[list[int] | list[str]], table: Table) -> np.ndarray:
    """Return a table as the (row, column) numbers that XGBoost compares.

    ``training_categories`` has a list for every column, unless the model saved none.
    """
    if hasattr(table, "tocoo"):
        # To XGBoost, what a sparse matrix leaves out is missing, not zero.
        stored = table.tocoo()
        dense = np.full(table.shape, np.nan)
        dense[stored.row, stored.col] = stored.data
        return dense
    if isinstance(table, pd.DataFrame):
        table = table.copy(deep=False)
        for name in table.select_dtypes("category").columns:
            column = table[name]
            if training_categories:
                categories = training_categories[table.columns.get_loc(name)]
            else:
                categories = column.cat.categories
            codes = column.cat.set_categories(categories).cat.codes
            # The route declines an infinity, which leaves an unseen category to XGBoost itself.
            uncoded_values = np.where(column.isna(), np.nan, np.inf)
            table[name] = codes.where(codes >= 0, uncoded_values)
    return as_numbers(table)


def _read_tree(saved_tree: dict[str, Any], output: int) -> Tree:
    """Return one tree of the JSON model, which adds to one output."""
    # A split keeps its threshold in this field, and a leaf its value.
    conditions = np.array(saved_tree["split_conditions"], np.float32)
    left = np.array(saved_tree["left_children"])
    right = np.array(saved_tree["right_children"])
    missing_left = np.array(saved_tree["default_left"])

    # XGBoost sends the categories that a split lists to the right, so its sides change places.
    categorical_nodes = saved_tree["categories_nodes"]
    starts, sizes = saved_tree["categories_segments"], saved_tree["categories_sizes"]
    left_codes = {}
    for node, start, size in zip(categorical_nodes, starts, sizes, strict=True):
        is_split = left[node] >= 0  # pruning may have made it a leaf
        if is_split:
            left[node], right[node] = right[node], left[node]
            missing_left[node] = not missing_left[node]
            left_codes[node] = saved_tree["categories"][start : start + size]

    tree = Tree(
        left=left,
        right=right,
        column=np.array(saved_tree["split_indices"]),
        # In XGBoost a value goes left only if it is strictly below the condition.
        threshold=np.nextafter(conditions, np.float32(-np.inf)),
        missing_left=missing_left,
        leaf_values=conditions[:, None],
        first_output=output,
    )
    return with_categories(tree, left_codes)
