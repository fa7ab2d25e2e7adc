"""Look inside pipelines, searches and ensembles."""

import copy
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np


def library_of(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def kind_of(step: Any) -> str:
    """The name of one of scikit-learn's own classes; a subclass may do anything, so has none."""
    return type(step).__name__ if library_of(step) == "sklearn" else ""


def refitted(estimator: Any) -> Any:
    """The estimator that a scikit-learn search predicts with, else the estimator itself."""
    while library_of(estimator) == "sklearn" and hasattr(estimator, "best_estimator_"):
        estimator = estimator.best_estimator_
    return estimator


def end_step(estimator: Any, position: int) -> Any:
    """The first (0) or last (-1) step, through any pipelines and searches."""
    step = steps_of(refitted(estimator))[position]
    return step if step is estimator else end_step(step, position)


def steps_of(estimator: Any) -> list[Any]:
    """The steps of scikit-learn's own pipeline; anything else is its only step."""
    if kind_of(estimator) != "Pipeline":
        return [estimator]
    return [step for _, step in estimator.steps if step not in (None, "passthrough")]


def nested(value: Any) -> Iterator[Any]:
    """The value and every estimator inside it."""
    if _is_estimator(value):
        yield value
        value = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, list | tuple):
        for item in value:
            yield from nested(item)


def on_one_thread(value: Any) -> Any:
    """A copy that shares what was learnt, with ``n_jobs=1`` throughout; else the value itself.

    Besides crowding the cores, a forest's threads add its trees in no fixed order.
    """
    if type(value) in (list, tuple):
        items = [on_one_thread(item) for item in value]
        same = all(item is old for item, old in zip(items, value, strict=True))
        return value if same else type(value)(items)
    if library_of(value) == "xgboost" and hasattr(value, "inplace_predict"):
        booster = value.copy()
        booster.set_param({"nthread": 1})
        return booster
    if not _is_estimator(value):
        return value
    state = getattr(value, "__dict__", {})
    changes = {name: new for name, old in state.items() if (new := on_one_thread(old)) is not old}
    if "n_jobs" in state:
        changes["n_jobs"] = 1
    if changes:
        value = copy.copy(value)
        vars(value).update(changes)
    if is_forest(value):
        method = "predict_proba" if hasattr(value, "classes_") else "predict"
        setattr(value, method, partial(_tree_by_tree, value, method))
    return value


def is_forest(estimator: Any) -> bool:
    kind = kind_of(estimator).removesuffix("Classifier").removesuffix("Regressor")
    return kind in ("RandomForest", "ExtraTrees")


def _tree_by_tree(forest: Any, method: str, table: Any) -> Any:
    """The forest's own mean without scikit-learn's job loop, so that threads can share it."""
    cells = forest._validate_X_predict(table)
    votes = (getattr(tree, method)(cells, check_input=False) for tree in forest.estimators_)
    if method == "predict_proba" and forest.n_outputs_ > 1:
        sums = reduce(lambda total, own: list(map(np.add, total, own)), votes)
        return [own / len(forest.estimators_) for own in sums]
    return sum(votes) / len(forest.estimators_)


def _is_estimator(value: Any) -> bool:
    is_booster = type(value).__name__ == "Booster"
    return is_booster or (hasattr(value, "get_params") and not isinstance(value, type))
