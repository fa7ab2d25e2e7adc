"""Read LightGBM's trees from its text model, which is far quicker to get than its JSON."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from patchimp._routes.forest.trees import Forest, Tree, codes_in, with_categories
from patchimp._routes.preparation import as_numbers

_PLAIN = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")

# The bits of a split's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8


def read(model: Any) -> Forest | None:
    """The model's trees, unless it is of another kind or uses what the kernel lacks."""
    if type(model).__name__ not in ("Booster", "LGBMRegressor", "LGBMClassifier"):
        return None
    booster = getattr(model, "booster_", model)
    if booster.params.get("pred_early_stop"):
        return None
    text = booster.model_to_string().partition("\nend of trees")[0]  # up to the best round
    header, *members = map(_fields, text.split("\nTree="))
    inverse = _inverse_link(*header.get("objective", "custom").split())
    if inverse is None or not members or any(map(_is_special, members)):
        return None
    outputs = int(header["num_tree_per_iteration"])
    rounds = len(members) // outputs if "average_output" in header else 1
    trees = [_tree(member, number % outputs) for number, member in enumerate(members)]
    encode = partial(_encode, booster.pandas_categorical)
    return Forest(
        trees,
        lambda sums: inverse(sums / rounds),
        np.float64,
        encode=encode,
        has_link=inverse is not np.asarray,
    )


def _encode(categories: list[list[Any]] | None, table: Any) -> np.ndarray:
    """A category becomes its number among those of training; any other is missing."""
    if isinstance(table, pd.DataFrame):
        table = table.copy(deep=False)
        for name, known in zip(table.select_dtypes("category"), categories or [], strict=True):
            codes = table[name].cat.set_categories(known).cat.codes
            table[name] = codes.where(codes >= 0)
    elif isinstance(table, np.ndarray) and table.dtype not in (np.float32, np.float64):
        table = table.astype(np.float32)  # as LightGBM does, which rounds large integers
    return as_numbers(table)


def _fields(section: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in section.splitlines())


def _inverse_link(objective: str, *options: str) -> Callable[[np.ndarray], np.ndarray] | None:
    settings = dict(option.partition(":")[::2] for option in options)
    if "sqrt" in settings:
        return None
    if objective in _PLAIN:
        return np.asarray
    if objective in ("poisson", "gamma", "tweedie"):
        return np.exp
    if objective in ("binary", "cross_entropy", "multiclassova"):
        return lambda sums: expit(float(settings.get("sigmoid", 1)) * sums)
    return (lambda sums: softmax(sums, axis=1)) if objective == "multiclass" else None


def _numbers(tree: dict[str, str], field: str, dtype: type) -> np.ndarray:
    return np.array(tree[field].split(), dtype)


def _is_special(tree: dict[str, str]) -> bool:
    zero_is_missing = _numbers(tree, "decision_type", int) & _ZERO_IS_MISSING
    return tree.get("is_linear") == "1" or bool(zero_is_missing.any())


def _tree(tree: dict[str, str], output: int) -> Tree:
    threshold, leaves = _numbers(tree, "threshold", float), _numbers(tree, "leaf_value", float)
    kind = _numbers(tree, "decision_type", int)
    # A column that had no NaN in training reads one as zero.
    missing_left = np.where(kind & _NAN_IS_MISSING, kind & _DEFAULT_LEFT > 0, threshold >= 0)
    going_left = {}
    if (on_categories := kind & _CATEGORICAL > 0).any():
        missing_left[on_categories] = False
        words, ends = _numbers(tree, "cat_threshold", int), _numbers(tree, "cat_boundaries", int)
        bitsets = np.split(words, ends[1:])
        for node in np.flatnonzero(on_categories).tolist():
            going_left[node] = codes_in(bitsets[int(threshold[node])])

    def then_leaves(splits: np.ndarray) -> np.ndarray:
        return np.concatenate([splits, np.full(len(leaves), -1)])

    # LightGBM counts its leaves down from -1; here they follow the splits.
    children = (_numbers(tree, side, int) for side in ("left_child", "right_child"))
    left, right = (np.where(side < 0, len(threshold) + ~side, side) for side in children)
    splits = left, right, _numbers(tree, "split_feature", int), threshold, missing_left
    left, right, feature, threshold, missing_left = map(then_leaves, splits)
    values = np.concatenate([np.zeros(len(kind)), leaves])[:, None]
    plain = Tree(left, right, feature, threshold, missing_left, values, output)
    return with_categories(plain, going_left)
