"""Read XGBoost's trees from its JSON model."""

import json
from typing import Any

import numpy as np
import xgboost
from scipy.special import expit, logit, softmax

from patchimp._models.shortcuts.forest.trees import Forest, Tree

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
    if objective not in _LINKS or ensemble["name"] != "gbtree":
        return None
    trees, outputs = ensemble["model"]["trees"], ensemble["model"]["tree_info"]
    if not trees or any(map(_is_special, trees)):
        return None
    link, inverse = _LINKS[objective]
    start = link(json.loads(learner["learner_model_param"]["base_score"]))
    return Forest(
        [_tree(tree, output) for tree, output in zip(trees, outputs, strict=True)],
        lambda sums: inverse(sums + start).astype(np.float32),
        np.float32,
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


def _is_special(tree: dict[str, Any]) -> bool:
    """Whether it splits on categories, or has a vector at each leaf."""
    return any(tree["split_type"]) or int(tree["tree_param"]["size_leaf_vector"]) > 1


def _tree(tree: dict[str, Any], output: int) -> Tree:
    conditions = np.array(tree["split_conditions"], np.float32)  # a leaf keeps its value here
    return Tree(
        left=np.array(tree["left_children"]),
        right=np.array(tree["right_children"]),
        feature=np.array(tree["split_indices"]),
        threshold=np.nextafter(conditions, np.float32(-np.inf)),  # it goes left only if below
        missing_left=np.array(tree["default_left"]),
        values=conditions[:, None],
        first_output=output,
    )
