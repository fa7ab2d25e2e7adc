"""Read LightGBM's trees from its text model, which is far quicker to get than its JSON."""

from functools import partial
from typing import TypeAlias

import numpy as np
import pandas as pd

from patchimp._routes.forest.trees import NO_CHILD, Forest, Tree, codes_in, with_categories
from patchimp._routes.links import Link, expit, identity, softmax
from patchimp._routes.preparation import Estimator, Table, as_numbers

_Fields: TypeAlias = dict[str, str]  # the "name=text" lines of the header, or of one tree

_PLAIN_OBJECTIVES = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")

# The bits of a split's `decision_type`.
_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_ZERO_IS_MISSING = 4
_NAN_IS_MISSING = 8


def read_lightgbm(model: Estimator) -> Forest | None:
    """Return the model's trees, or None if it is of another kind or uses what the kernels lack."""
    if type(model).__name__ not in ("Booster", "LGBMRegressor", "LGBMClassifier"):
        return None
    booster: Estimator = getattr(model, "booster_", model)
    if booster.params.get("pred_early_stop"):
        return None
    # Like `predict`, the text stops at the best round.
    text, _, _ = booster.model_to_string().partition("\nend of trees")
    sections = text.split("\nTree=")
    header, *saved_trees = [_split_pairs(section.splitlines(), "=") for section in sections]
    saved_objective = header.get("objective", "custom")
    inverse_link, steepness = _inverse_link(saved_objective), _steepness(saved_objective)
    if inverse_link is None or not saved_trees or not all(map(_is_readable, saved_trees)):
        return None
    n_outputs = int(header["num_tree_per_iteration"])
    is_averaged = "average_output" in header  # as a random forest is
    divisor = len(saved_trees) // n_outputs if is_averaged else 1
    trees = [
        _read_tree(saved_tree, output=number % n_outputs)
        for number, saved_tree in enumerate(saved_trees)
    ]
    return Forest(
        trees=trees,
        sums_to_raw_output=lambda sums: inverse_link(sums / divisor),
        comparison_dtype=np.float64,
        table_to_numbers=partial(_table_to_numbers, booster.pandas_categorical or []),
        has_link=inverse_link is not identity,
        log_odds_per_sum=None if steepness is None else steepness / divisor,
        is_slow_to_predict=True,
    )


def _table_to_numbers(training_categories: list[list[object]], table: Table) -> np.ndarray:
    """Return a table as the (row, column) numbers that LightGBM compares.

    ``training_categories`` has a list for each categorical column. A category becomes its position
    in that list, or NaN if it is not there.
    """
    if isinstance(table, pd.DataFrame):
        table = table.copy(deep=False)
        categorical_names = table.select_dtypes("category").columns
        for name, categories in zip(categorical_names, training_categories, strict=True):
            codes = table[name].cat.set_categories(categories).cat.codes
            table[name] = codes.where(codes >= 0)
    elif isinstance(table, np.ndarray) and table.dtype not in (np.float32, np.float64):
        table = table.astype(np.float32)  # as LightGBM does, which rounds large integers
    return as_numbers(table)


def _split_pairs(entries: list[str], separator: str) -> dict[str, str]:
    """Map what comes before the separator in each entry to what comes after it, if anything."""
    text_by_name = {}
    for entry in entries:
        name, _, text = entry.partition(separator)
        text_by_name[name] = text
    return text_by_name


def _inverse_link(saved_objective: str) -> Link | None:
    """Return the inverse link of an objective such as "binary sigmoid:1", if it is known."""
    objective, *options = saved_objective.split()
    if "sqrt" in options:
        return None
    if objective in _PLAIN_OBJECTIVES:
        return identity
    if objective in ("poisson", "gamma", "tweedie"):
        return np.exp
    steepness = _steepness(saved_objective)
    if steepness is not None:
        return lambda sums: expit(steepness * sums)
    if objective == "multiclass":
        return softmax
    return None


def _steepness(saved_objective: str) -> float | None:
    """Return the steepness of an objective's logistic function, or None if it has none."""
    objective, *options = saved_objective.split()
    if objective not in ("binary", "cross_entropy", "multiclassova"):
        return None
    return float(_split_pairs(options, ":").get("sigmoid", 1))


def _numbers(saved_tree: _Fields, field: str, dtype: type) -> np.ndarray:
    """Parse one of a tree's fields, which is a list of numbers with spaces between them."""
    return np.array(saved_tree[field].split(), dtype)


def _is_readable(saved_tree: _Fields) -> bool:
    """Return whether a tree has constant leaves, and takes no zero for a missing value."""
    zero_is_missing = _numbers(saved_tree, "decision_type", int) & _ZERO_IS_MISSING
    return saved_tree.get("is_linear") != "1" and not zero_is_missing.any()


def _read_tree(saved_tree: _Fields, output: int) -> Tree:
    """Return a tree that adds to one output, with its splits numbered first and then its leaves."""
    threshold = _numbers(saved_tree, "threshold", float)
    leaves = _numbers(saved_tree, "leaf_value", float)
    n_splits = len(threshold)

    decision_type = _numbers(saved_tree, "decision_type", int)
    is_categorical = (decision_type & _CATEGORICAL) > 0
    default_left = (decision_type & _DEFAULT_LEFT) > 0
    # A column that had no NaN in training reads one as zero.
    missing_left = np.where(decision_type & _NAN_IS_MISSING, default_left, threshold >= 0)
    missing_left[is_categorical] = False

    def children(field: str) -> np.ndarray:
        """Return each split's child on one side, with the leaves numbered after the splits."""
        # LightGBM numbers its leaves -1, -2 and so on.
        saved_children = _numbers(saved_tree, field, int)
        return np.where(saved_children < 0, n_splits - 1 - saved_children, saved_children)

    def by_node(by_split: np.ndarray) -> np.ndarray:
        """Extend an array by split to one by node, with a filler for each leaf."""
        return np.concatenate([by_split, np.full(len(leaves), NO_CHILD)])

    tree = Tree(
        left=by_node(children("left_child")),
        right=by_node(children("right_child")),
        column=by_node(_numbers(saved_tree, "split_feature", int)),
        threshold=by_node(threshold),
        missing_left=by_node(missing_left),
        leaf_values=np.concatenate([np.zeros(n_splits), leaves])[:, None],
        first_output=output,
    )
    if not is_categorical.any():
        return tree
    return with_categories(tree, _left_codes(saved_tree, np.flatnonzero(is_categorical), threshold))


def _left_codes(
    saved_tree: _Fields, categorical_nodes: np.ndarray, threshold: np.ndarray
) -> dict[int, list[int]]:
    """Return the category codes that go left at a tree's splits on categories, by node.

    In place of a threshold, such a split has the number of the bitset that holds its codes.
    """
    words = _numbers(saved_tree, "cat_threshold", int)
    boundaries = _numbers(saved_tree, "cat_boundaries", int)
    bitsets = np.split(words, boundaries[1:])
    return {node: codes_in(bitsets[int(threshold[node])]) for node in categorical_nodes.tolist()}
