"""Read scikit-learn's trees, forests and gradient boosting."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from patchimp._models.adapters.composite import kind_of
from patchimp._routes.forest.trees import NO_CHILD, Forest, Tree, codes_in, with_categories
from patchimp._routes.links import Link, expit, identity, softmax
from patchimp._routes.preparation import Estimator

_SINGLE_TREES = ("DecisionTree", "ExtraTree")
_PLAIN_LOSSES = ("squared_error", "absolute_error", "huber", "quantile")


def read_sklearn(model: Estimator) -> Forest | None:
    """Return the model's trees, or None if it is of another kind or uses what the kernels lack."""
    algorithm = _algorithm_of(model)
    if algorithm == "HistGradientBoosting":
        return _read_histogram_boosting(model)
    if _splits_on_categories(model):
        return None
    if algorithm in _SINGLE_TREES:
        return _read_averaged(model, members=[model])
    if algorithm in ("RandomForest", "ExtraTrees"):
        return _read_averaged(model, members=model.estimators_)
    if algorithm == "Bagging":
        return _read_bagging(model)
    if algorithm == "GradientBoosting":
        return _read_boosting(model)
    return None


def read_tree(member: Estimator, leaf_values: np.ndarray, first_output: int = 0) -> Tree:
    """Return the splits of a fitted decision tree, with (node, ...) values for its leaves."""
    structure = member.tree_
    return Tree(
        left=structure.children_left,
        right=structure.children_right,
        column=structure.feature,
        threshold=structure.threshold,
        missing_left=structure.missing_go_to_left,
        leaf_values=leaf_values.reshape(structure.node_count, -1),
        first_output=first_output,
    )


def _algorithm_of(model: Estimator) -> str:
    """Return the name that scikit-learn's classifier and regressor of one kind have in common."""
    return kind_of(model).removesuffix("Classifier").removesuffix("Regressor")


def _splits_on_categories(model: Estimator) -> bool:
    """Return whether a tree or forest has `categorical_features`, as scikit-learn 1.10 allows."""
    return getattr(model, "is_categorical_", None) is not None


def _read_averaged(model: Estimator, members: Sequence[Estimator]) -> Forest:
    """Return the forest of a model that predicts the mean of some decision trees.

    ``model`` gives only the classes, and whether missing values are taken. It may be a member.
    """
    from sklearn.utils import get_tags

    classes_by_target = np.atleast_1d(getattr(model, "n_classes_", []))
    return Forest(
        trees=[read_tree(member, member.tree_.value) for member in members],
        sums_to_raw_output=partial(_mean_of_trees, len(members), classes_by_target),
        comparison_dtype=np.float32,
        takes_missing=get_tags(model).input_tags.allow_nan,
        has_link=False,
    )


def _mean_of_trees(
    n_trees: int, classes_by_target: np.ndarray, sums: np.ndarray
) -> np.ndarray | list[np.ndarray]:
    """Turn (row, output) sums of leaves into their mean, in the form that scikit-learn gives it.

    ``classes_by_target`` counts each target's classes, and is empty for a regressor. A classifier
    of several targets gives a list with the (row, class) probabilities of each.
    """
    means = sums / n_trees
    n_targets = len(classes_by_target)
    if n_targets < 2:
        return means
    # Every target is padded to the largest number of classes.
    padded = means.reshape(len(means), n_targets, -1)
    return [padded[:, target, :n_classes] for target, n_classes in enumerate(classes_by_target)]


def _read_bagging(model: Estimator) -> Forest | None:
    """Return the forest of bagged decision trees, or None if something else was bagged.

    The trees are fitted with weights and not on resampled rows, so each knows every class.
    """
    first_member = model.estimators_[0]
    if _algorithm_of(first_member) not in _SINGLE_TREES or _splits_on_categories(first_member):
        return None
    forest = _read_averaged(first_member, model.estimators_)
    trees = []
    for tree, bagged_columns in zip(forest.trees, model.estimators_features_, strict=True):
        # A tree numbers only the columns in its bag, and has a negative number at a leaf.
        trees.append(tree._replace(column=bagged_columns[tree.column.clip(min=0)]))
    return replace(forest, trees=trees)


def _read_boosting(model: Estimator) -> Forest | None:
    """Return the forest of classic gradient boosting, if it starts from a constant."""
    inverse_link = _inverse_link(model)
    if inverse_link is None or model.init not in (None, "zero"):
        return None
    trees = [
        read_tree(member, model.learning_rate * member.tree_.value, output)
        for (_stage, output), member in np.ndenumerate(model.estimators_)
    ]
    starting_score = _starting_score(model)
    return Forest(
        trees=trees,
        sums_to_raw_output=lambda sums: inverse_link(sums + starting_score),
        comparison_dtype=np.float32,
        takes_missing=False,
        has_link=inverse_link is not identity,
        log_odds_per_sum=_log_odds_per_score(model),
    )


def _starting_score(model: Estimator) -> np.ndarray:
    """Return the (1, output) constant to which classic gradient boosting adds its trees."""
    without_trees = copy(model).set_params(learning_rate=0.0)
    score_of = getattr(without_trees, "decision_function", without_trees.predict)
    any_row = np.zeros((1, model.n_features_in_))
    if hasattr(model, "feature_names_in_"):
        return score_of(pd.DataFrame(any_row, columns=model.feature_names_in_)).reshape(1, -1)
    return score_of(any_row).reshape(1, -1)


def _read_histogram_boosting(model: Estimator) -> Forest | None:
    """Return the forest of histogram boosting, if its loss is known.

    scikit-learn offers no public way to these trees, so this reads three private attributes. If a
    release changes them, the runner warns that the shortcut broke, and predicts directly.
    """
    inverse_link = _inverse_link(model)
    if inverse_link is None:
        return None
    trees = []
    for stage in model._predictors:
        trees += [_read_histogram_tree(member, output) for output, member in enumerate(stage)]
    starting_score = model._baseline_prediction
    return Forest(
        trees=trees,
        sums_to_raw_output=lambda sums: inverse_link(sums + starting_score),
        comparison_dtype=np.float64,
        transformer=model._preprocessor,
        has_link=inverse_link is not identity,
        log_odds_per_sum=_log_odds_per_score(model),
    )


def _read_histogram_tree(member: Estimator, output: int) -> Tree:
    """Return one tree of histogram boosting, which adds to one output."""
    nodes = member.nodes
    is_leaf = nodes["is_leaf"].astype(bool)
    tree = Tree(
        left=np.where(is_leaf, NO_CHILD, nodes["left"].astype(int)),
        right=nodes["right"],
        column=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"],
        leaf_values=nodes["value"][:, None],
        first_output=output,
    )
    splits_on_categories = nodes["is_categorical"].astype(bool) & ~is_leaf
    left_codes = {}
    for node in np.flatnonzero(splits_on_categories).tolist():
        bitset = member.raw_left_cat_bitsets[nodes["bitset_idx"][node]]
        left_codes[node] = codes_in(bitset)
    return with_categories(tree, left_codes)


def _inverse_link(model: Estimator) -> Link | None:
    """Return the function from a booster's scores to its predictions, if its loss is known."""
    if model.loss in _PLAIN_LOSSES:
        return identity
    if model.loss in ("poisson", "gamma"):
        return np.exp
    if model.loss == "log_loss":
        return _two_probabilities if len(model.classes_) == 2 else softmax
    if model.loss == "exponential":
        return lambda half_log_odds: _two_probabilities(2 * half_log_odds)
    return None


def _log_odds_per_score(model: Estimator) -> float | None:
    """Return the log odds that a rise of 1 in a booster's score adds, if it has two classes."""
    if model.loss == "exponential":
        return 2.0
    return 1.0 if model.loss == "log_loss" and len(model.classes_) == 2 else None


def _two_probabilities(log_odds: np.ndarray) -> np.ndarray:
    """Turn the (row, 1) log odds of the second class into the (row, 2) probabilities of both."""
    of_second = expit(log_odds)
    return np.hstack([1 - of_second, of_second])
