"""The two ways to fit a model again: the user's own function, or a clone of an estimator."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument
from patchimp._methods.method import MOST_DRAWS
from patchimp._methods.refit.turns import needs_turns
from patchimp._models.adapters.composite import end_step, kind_of, library_of, nested
from patchimp._models.adapters.estimator import LIBRARIES, EstimatorAdapter
from patchimp._routes.bound_model import BoundModel

_PASS_FIT = "Pass Refit(fit), where fit(arrays, target, seed) returns a fitted predictor."


def takes_weights(fit: Any) -> bool:
    """Whether the user's function has that parameter. One that cannot be called is refused."""
    try:
        signature = inspect.signature(fit)
        has_weights = "weights" in signature.parameters
        signature.bind(0, 0, 0, **{"weights": 0} if has_weights else {})
    except (TypeError, ValueError) as error:
        raise PatchimpError(
            "`fit` must be a function fit(arrays, target, seed) that returns a fitted "
            f"predictor, not {fit!r:.80}. In a job file, write fit = 'script.py:function'."
        ) from error
    return has_weights


class OwnFit:
    description = "the function `fit`, or a value that it reads"
    shares_threads = False  # until its first fits show that it can
    takes_gaps = True  # in some of several targets

    def __init__(self, runner: BoundModel, fit: Callable[..., Any]) -> None:
        self.recipe, self.takes_weights = fit, takes_weights(fit)
        # Judged by the given model. Otherwise a lone fit is left all the cores.
        is_estimator = isinstance(runner.adapter, EstimatorAdapter)
        self.may_share_threads = is_estimator and not needs_turns(runner.adapter.predictor)

    def __call__(self, name: str, arrays: Any, target: Any, weights: Any, seed: int) -> Any:
        options = {} if weights is None else {"weights": weights.copy()}
        try:
            predictor = self.recipe(arrays, target.copy(), seed, **options)
        except Exception as error:
            raise _failure("`fit`", name, error, "Correct the function.") from error
        if predictor is None:
            raise PatchimpError("`fit` returned None. Have it return the predictor that it fitted.")
        return predictor


class Clone:
    takes_gaps = takes_weights = False

    def __init__(self, runner: BoundModel, predictor: Any) -> None:
        self.description = f"the parameters of model {runner.name!r}"
        adapter, kind = runner.adapter, type(predictor).__name__
        refusal = f"Model {runner.name!r} is a {kind}, which cannot be cloned to be fitted again."
        if not isinstance(adapter, EstimatorAdapter) or not hasattr(predictor, "fit"):
            raise PatchimpError(f"{refusal} {_PASS_FIT}")
        if runner.outputs.picker:
            raise PatchimpError(
                f"Model {runner.name!r} has `output`, so it may have been fitted on more than the "
                f"target. {_PASS_FIT} Its `output` is picked as the model's is."
            )
        try:
            from sklearn.base import clone

            self.recipe, self.adapter = clone(predictor), adapter
        except (ImportError, TypeError, RuntimeError) as error:
            raise PatchimpError(f"{refusal} {_PASS_FIT}") from error
        parts = list(_parts(self.recipe))
        # Without scikit-learn's contract a clone can lose settings, as pyGAM's loses its terms.
        if not all(map(_keeps_contract, parts)):
            raise PatchimpError(f"{refusal} {_PASS_FIT}")
        if any(kind_of(own) == "FrozenEstimator" or _is_prefit(own) for own in parts):
            raise PatchimpError(
                f"Model {runner.name!r} holds a frozen or prefit estimator, which a clone would "
                f"not fit again. {_PASS_FIT}"
            )
        are_known = all(library_of(own) in LIBRARIES for own in parts)
        self.shares_threads = are_known and not any(map(needs_turns, parts))
        self.may_share_threads = self.shares_threads
        for own in parts if self.shares_threads else ():
            # To scikit-learn None is one core, and to the boosting libraries all of them.
            if hasattr(own, "n_jobs") and (own.n_jobs or library_of(own) != "sklearn"):
                own.n_jobs = 1

    def __call__(self, name: str, arrays: Any, target: Any, weights: Any, seed: int) -> Any:
        from sklearn.base import clone

        estimator, seen = clone(self.recipe), Counter[type]()
        for own in _parts(estimator):
            if hasattr(own, "random_state"):
                # Members that differ only in their seeds must go on differing.
                own.random_state = seed + MOST_DRAWS * seen[type(own)]
                seen[type(own)] += 1
        try:
            estimator.fit(self._as_first_fitted(arrays[0]), target)
        except Exception as error:
            raise _failure("A clone", name, error, _PASS_FIT) from error
        return estimator

    def _as_first_fitted(self, table: Argument) -> Argument:
        if table.ndim != 2:
            return table
        table = self.adapter.aligned(table)
        if self.adapter.unread and isinstance(table, pd.DataFrame):
            # A ColumnTransformer may count columns that it drops, and that the data lack.
            steps = end_step(self.adapter.predictor, 0).transformers
            if not any(callable(columns) for *_, columns in steps):
                return table.reindex(columns=self.adapter.names)
        return table


def _parts(value: Any) -> Iterator[Any]:
    """An unfitted estimator, with those inside it or in its grid, and its splitters."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    elif next(nested(value), None) is value is not None:
        yield value
        yield from _parts(value.get_params(deep=False))
    elif hasattr(value, "get_n_splits") and getattr(value, "shuffle", True):
        yield value


def _keeps_contract(part: Any) -> bool:
    marks = "__sklearn_tags__", "_get_tags", "_estimator_type"
    return not hasattr(part, "fit") or any(hasattr(part, mark) for mark in marks)


def _is_prefit(estimator: Any) -> bool:
    return (
        getattr(estimator, "prefit", None) is True or str(getattr(estimator, "cv", "")) == "prefit"
    )


def _failure(who: str, name: str, error: Exception, remedy: str) -> PatchimpError:
    return PatchimpError(
        f"{who} failed to fit model {name!r}, with {type(error).__name__}: {error}\n{remedy}"
    )
