"""Read scikit-learn's trees, forests and gradient boosting."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from patchimp._models.adapters.composite import kind_of
from patchimp._routes.forest.trees import Forest, Tree, codes_in, with_categories


def read(model: Any) -> Forest | None:
    """The model's trees, unless it is of another kind or uses what the kernel lacks."""
    kind = type(model).__name__.removesuffix("Classifier").removesuffix("Regressor")
    if kind == "HistGradientBoosting":
        return _histogram_boosted(model)
    if getattr(model, "is_categorical_", None) is not None:  # scikit-learn 1.10's own splits
        return None
    if kind in ("DecisionTree", "ExtraTree"):
        return _averaged(model, [model])
    if kind in ("RandomForest", "ExtraTrees"):
        return _averaged(model, model.estimators_)
    if kind == "Bagging":
        return _bagged(model)
    return _boosted(model) if kind == "GradientBoosting" else None


def _averaged(model: Any, members: list[Any]) -> Forest:
    from sklearn.utils import get_tags

    classes = np.atleast_1d(getattr(model, "n_classes_", []))
    trees = [read_tree(member.tree_, member.tree_.value) for member in members]
    finish = partial(_mean, len(trees), classes)
    return Forest(trees, finish, np.float32, get_tags(model).input_tags.allow_nan, has_link=False)


def _bagged(model: Any) -> Forest | None:
    """Single trees, each on its own columns. They are fitted with weights, so know every class."""
    members = model.estimators_
    if not kind_of(members[0]).startswith(("DecisionTree", "ExtraTreeC", "ExtraTreeR")):
        return None
    if read(members[0]) is None:
        return None
    forest = _averaged(members[0], members)
    trees = [
        tree._replace(feature=columns[tree.feature.clip(0)])
        for tree, columns in zip(forest.trees, model.estimators_features_, strict=True)
    ]
    return replace(forest, trees=trees)


def _mean(trees: int, classes: np.ndarray, sums: np.ndarray) -> Any:
    means = sums / trees
    if len(classes) < 2:
        return means
    by_output = means.reshape(len(means), len(classes), -1)
    return [by_output[:, output, :count] for output, count in enumerate(classes)]


def _boosted(model: Any) -> Forest | None:
    if model.init not in (None, "zero"):  # another model, which may read the columns
        return None
    trees = [
        read_tree(member.tree_, model.learning_rate * member.tree_.value, output)
        for (_, output), member in np.ndenumerate(model.estimators_)
    ]
    start = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))
    return Forest(
        trees, _link(model, start), np.float32, takes_missing=False, has_link=_has_link(model)
    )


def _histogram_boosted(model: Any) -> Forest:
    trees = [
        _histogram_tree(member, output)
        for stage in model._predictors
        for output, member in enumerate(stage)
    ]
    finish = _link(model, model._baseline_prediction)
    return Forest(
        trees, finish, np.float64, transformer=model._preprocessor, has_link=_has_link(model)
    )


def _has_link(model: Any) -> bool:
    return type(model._loss.link).__name__ != "IdentityLink"


def _link(model: Any, start: np.ndarray) -> Any:
    loss = model._loss
    inverse = loss.predict_proba if hasattr(model, "classes_") else loss.link.inverse
    return lambda sums: inverse(sums + start)


def read_tree(tree: Any, values: np.ndarray, output: int = 0) -> Tree:
    return Tree(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=tree.threshold,
        missing_left=tree.missing_go_to_left,
        values=values.reshape(tree.node_count, -1),
        first_output=output,
    )


def _histogram_tree(member: Any, output: int) -> Tree:
    nodes = member.nodes
    going_left = {
        int(node): codes_in(member.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        for node in np.flatnonzero(nodes["is_categorical"] > nodes["is_leaf"])
    }
    tree = Tree(
        left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)),
        right=nodes["right"],
        feature=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"],
        values=nodes["value"][:, None],
        first_output=output,
    )
    return with_categories(tree, going_left)
