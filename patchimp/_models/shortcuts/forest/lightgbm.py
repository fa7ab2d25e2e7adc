"""Read LightGBM's trees from its text model, which is far quicker to get than its JSON."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from patchimp._models.shortcuts.forest.trees import Forest, Tree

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
    return Forest(trees, lambda sums: inverse(sums / rounds), np.float64)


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
    unusual = _numbers(tree, "decision_type", int) & (_CATEGORICAL | _ZERO_IS_MISSING)
    return tree.get("is_linear") == "1" or bool(unusual.any())


def _tree(tree: dict[str, str], output: int) -> Tree:
    """Number the leaves, which LightGBM counts down from -1, after the splits."""
    threshold, leaves = _numbers(tree, "threshold", float), _numbers(tree, "leaf_value", float)
    left, right = (_numbers(tree, side, int) for side in ("left_child", "right_child"))
    left, right = (np.where(side < 0, len(threshold) + ~side, side) for side in (left, right))
    kind = _numbers(tree, "decision_type", int)
    return Tree(
        left=np.concatenate([left, np.full(len(leaves), -1)]),
        right=right,
        feature=_numbers(tree, "split_feature", int),
        threshold=threshold,
        # A column that had no NaN in training reads one as zero.
        missing_left=np.where(kind & _NAN_IS_MISSING, kind & _DEFAULT_LEFT > 0, threshold >= 0),
        values=np.concatenate([np.zeros(len(threshold)), leaves])[:, None],
        first_output=output,
    )
