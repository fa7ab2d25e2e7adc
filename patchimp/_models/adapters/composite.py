"""Look inside pipelines, searches and ensembles."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from patchimp._models.shortcuts.preparation import kind_of, library_of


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
    return value


def _is_estimator(value: Any) -> bool:
    is_booster = type(value).__name__ == "Booster"
    return is_booster or (hasattr(value, "get_params") and not isinstance(value, type))
