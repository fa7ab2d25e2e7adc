"""Look inside pipelines, searches and ensembles."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from patchimp._inputs.pool import Argument

# An object with scikit-learn's interface, from any library, or the `Booster` inside one.
Estimator: TypeAlias = Any


def library_of(model: object) -> str:
    """Return the name of the top-level package that defines an object's class."""
    return type(model).__module__.partition(".")[0]


def kind_of(estimator: object) -> str:
    """Return the class name of one of scikit-learn's own estimators, and "" for any other.

    A user's subclass may do anything, so it gets "" too.
    """
    return type(estimator).__name__ if library_of(estimator) == "sklearn" else ""


def refitted(estimator: Estimator) -> Estimator:
    """Return the estimator that a scikit-learn search predicts with, else the estimator itself."""
    while library_of(estimator) == "sklearn" and hasattr(estimator, "best_estimator_"):
        estimator = estimator.best_estimator_
    return estimator


def first_step_of(estimator: Estimator) -> Estimator:
    """Return the estimator that takes the table first, through any pipelines and searches."""
    return _end_step(estimator, position=0)


def last_step_of(estimator: Estimator) -> Estimator:
    """Return the estimator that makes the prediction, through any pipelines and searches."""
    return _end_step(estimator, position=-1)


def _end_step(estimator: Estimator, position: int) -> Estimator:
    """Return the first (0) or last (-1) step, through any pipelines and searches."""
    step = steps_of(refitted(estimator))[position]
    return step if step is estimator else _end_step(step, position)


def steps_of(estimator: Estimator) -> list[Estimator]:
    """Return the steps of scikit-learn's own pipeline; anything else is its only step."""
    if kind_of(estimator) != "Pipeline":
        return [estimator]
    return [step for _, step in estimator.steps if step not in (None, "passthrough")]


def nested(holder: object) -> Iterator[Estimator]:
    """Yield every estimator in an estimator, a list or an array, at any depth, outermost first."""
    if _is_estimator(holder):
        yield holder
        members = list(getattr(holder, "__dict__", {}).values())
    elif isinstance(holder, np.ndarray) and holder.dtype == object:
        members = list(holder.flat)
    elif isinstance(holder, list | tuple):
        members = list(holder)
    else:
        return
    for member in members:
        yield from nested(member)


def on_one_thread(holder: Any) -> Any:
    """Return an estimator, or a list of them, with ``n_jobs=1`` throughout.

    What has to change is copied, and shares what was learnt. Anything else is returned as it is.
    Besides crowding the cores, a forest's threads add its trees in no fixed order.
    """
    if type(holder) in (list, tuple):
        members = [on_one_thread(member) for member in holder]
        is_unchanged = all(new is old for new, old in zip(members, holder, strict=True))
        return holder if is_unchanged else type(holder)(members)
    if library_of(holder) == "xgboost" and hasattr(holder, "inplace_predict"):
        booster = holder.copy()
        booster.set_param({"nthread": 1})
        return booster
    return _estimator_on_one_thread(holder) if _is_estimator(holder) else holder


def _estimator_on_one_thread(estimator: Estimator) -> Estimator:
    """Return a copy with ``n_jobs=1`` in it and in its members; itself if none has the setting."""
    changes = {}
    for name, attribute in getattr(estimator, "__dict__", {}).items():
        replacement = 1 if name == "n_jobs" else on_one_thread(attribute)
        if name == "n_jobs" or replacement is not attribute:
            changes[name] = replacement
    if not changes:
        return estimator

    duplicate = copy.copy(estimator)
    vars(duplicate).update(changes)
    if is_forest(duplicate):
        method_name = "predict_proba" if hasattr(duplicate, "classes_") else "predict"
        setattr(duplicate, method_name, partial(_mean_of_trees, duplicate, method_name))
    return duplicate


def is_forest(estimator: object) -> bool:
    """Tell whether it is one of scikit-learn's forests, which predict the mean of their trees."""
    kind = kind_of(estimator).removesuffix("Classifier").removesuffix("Regressor")
    return kind in ("RandomForest", "ExtraTrees")


def _mean_of_trees(
    forest: Estimator, method_name: str, table: Argument
) -> np.ndarray | list[np.ndarray]:
    """Predict as a forest does, without scikit-learn's job loop, so that threads can share it."""
    matrix = forest._validate_X_predict(table)
    tree_count = len(forest.estimators_)
    predictions_by_tree = (
        getattr(tree, method_name)(matrix, check_input=False) for tree in forest.estimators_
    )
    if method_name == "predict" or forest.n_outputs_ == 1:
        return np.divide(sum(predictions_by_tree), tree_count)

    # A classifier of several targets gives a list, with the probabilities of each.
    sums_by_target = next(predictions_by_tree)
    for tree_predictions in predictions_by_tree:
        sums_by_target = [
            total + probabilities
            for total, probabilities in zip(sums_by_target, tree_predictions, strict=True)
        ]
    return [total / tree_count for total in sums_by_target]


def _is_estimator(candidate: object) -> bool:
    """Tell whether it is an instance with scikit-learn's interface, or a boosting `Booster`."""
    if type(candidate).__name__ == "Booster":
        return True
    return hasattr(candidate, "get_params") and not isinstance(candidate, type)
