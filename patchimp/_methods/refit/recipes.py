"""The two ways to fit a model again: the user's own function, or a clone of an estimator."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument
from patchimp._methods.refit.chance import (
    is_free_of_chance,
    may_share_threads,
    members_of,
    reseed,
)
from patchimp._methods.study import Study
from patchimp._models.adapters.base import Predictor
from patchimp._models.adapters.composite import Estimator, first_step_of, kind_of, library_of
from patchimp._models.adapters.estimator import EstimatorAdapter
from patchimp._routes.bound_model import BoundModel

FitFunction: TypeAlias = Callable[..., Predictor]
Arrays: TypeAlias = Any  # a model's arguments, as `Inputs.arrays` gives them: a tuple or a dict

_PASS_FIT = (
    "Pass Refit(fit) or Selection(fit), where fit(arrays, target, seed) returns a fitted predictor."
)
_CATBOOST_LOG_OPTIONS = ("verbose", "verbose_eval", "silent", "logging_level")


def takes_weights(fit: FitFunction) -> bool:
    """Tell whether the user's function takes ``weights``. Refuse one that cannot be called."""
    try:
        signature = inspect.signature(fit)
        options = {"weights": None} if "weights" in signature.parameters else {}
        signature.bind("arrays", "target", "seed", **options)
    except (TypeError, ValueError) as error:
        raise PatchimpError(
            "`fit` must be a function fit(arrays, target, seed) that returns a fitted "
            f"predictor, not {fit!r:.80}. In a job file, write fit = 'script.py:function'."
        ) from error
    return bool(options)


class UsersFit:
    """Fits by calling the user's function, of which nothing is assumed."""

    holds_chance = True
    shares_threads = False
    takes_gaps = True  # rows that lack some of several targets

    def __init__(self, function: FitFunction) -> None:
        self.function = function
        self.takes_weights = takes_weights(function)

    def fit(
        self, name: str, arrays: Arrays, target: np.ndarray, weights: np.ndarray | None, seed: int
    ) -> Predictor:
        """Return a newly fitted predictor. ``name`` says which fit it is, should it fail."""
        options = {} if weights is None else {"weights": weights.copy()}
        try:
            predictor = self.function(arrays, target.copy(), seed, **options)
        except Exception as error:
            raise _failure("`fit`", name, error, "Correct the function.") from error
        if predictor is None:
            raise PatchimpError("`fit` returned None. Have it return the predictor that it fitted.")
        return predictor


class Clone:
    """Fits an unfitted copy of an estimator that has scikit-learn's interface."""

    takes_gaps = False
    takes_weights = False

    def __init__(self, bound: BoundModel, estimator: Estimator) -> None:
        """Keep an unfitted copy of an estimator. Refuse one whose clone would be another model.

        Its members are the estimator and all those inside it. They tell whether a fit draws random
        numbers (``holds_chance``), and whether fits can run on several threads
        (``shares_threads``).
        """
        if not isinstance(bound.adapter, EstimatorAdapter) or not hasattr(estimator, "fit"):
            raise _cannot_be_cloned(bound.name, estimator)
        if bound.outputs.picker:
            raise PatchimpError(
                f"Model {bound.name!r} has `output`, so it may have been fitted on more than the "
                f"target. {_PASS_FIT} Its `output` is picked as the model's is."
            )
        self.adapter = bound.adapter
        try:
            self.unfitted = _unfitted(estimator)
        except (ImportError, TypeError, RuntimeError) as error:
            raise _cannot_be_cloned(bound.name, estimator) from error

        members = list(members_of(self.unfitted))
        # Without scikit-learn's contract a clone can lose settings, as pyGAM's loses its terms.
        if not all(map(_keeps_contract, members)):
            raise _cannot_be_cloned(bound.name, estimator)
        if any(map(_stays_fitted, members)):
            raise PatchimpError(
                f"Model {bound.name!r} holds a frozen or prefit estimator, which a clone would "
                f"not fit again. {_PASS_FIT}"
            )
        self.holds_chance = not all(map(is_free_of_chance, members))
        self.shares_threads = all(map(may_share_threads, members))
        if self.shares_threads:
            for member in members:
                _keep_to_one_core(member)

    def fit(
        self, name: str, arrays: Arrays, target: np.ndarray, weights: np.ndarray | None, seed: int
    ) -> Predictor:
        """Return a newly fitted estimator. ``name`` says which fit it is, should it fail.

        ``arrays`` are the model's arguments, of which it takes the first. It uses no ``weights``.
        """
        estimator = _unfitted(self.unfitted)
        reseed(estimator, seed)
        try:
            estimator.fit(self._as_first_fitted(arrays[0]), target)
        except Exception as error:
            raise _failure("A clone", name, error, _PASS_FIT) from error
        return estimator

    def _as_first_fitted(self, table: Argument) -> Argument:
        """Give a table the form and the columns that the user's estimator was fitted on."""
        if table.ndim != 2:
            return table
        table = self.adapter.aligned(table)
        if not self.adapter.dropped_columns or not isinstance(table, pd.DataFrame):
            return table
        # A ColumnTransformer may count columns that it drops, and that the data lack.
        transformers = first_step_of(self.adapter.predictor).transformers
        picks_by_function = any(callable(columns) for _, _, columns in transformers)
        return table if picks_by_function else table.reindex(columns=self.adapter.column_names)


Recipe: TypeAlias = UsersFit | Clone


def recipes_for(study: Study, fit: FitFunction | None) -> list[Recipe]:
    """Return the way to fit each of a study's models again."""
    if fit is not None:
        return [UsersFit(fit) for _ in study.models]
    bound_and_declared = zip(study.models, study.declared, strict=True)
    return [Clone(bound, declared.predictor) for bound, declared in bound_and_declared]


def _unfitted(estimator: Estimator) -> Estimator:
    """Clone an estimator as scikit-learn does, but for CatBoost, on whose lists that fails."""
    from sklearn.base import clone

    if library_of(estimator) == "catboost":
        return _unfitted_catboost(estimator)
    if kind_of(estimator) != "Pipeline" or estimator.steps[-1][1] in (None, "passthrough"):
        return clone(estimator)
    *transformers, (last_name, last_step) = estimator.steps
    pipeline = copy.copy(estimator)
    pipeline.steps = [*clone(transformers, safe=False), (last_name, _unfitted(last_step))]
    return pipeline


def _unfitted_catboost(booster: Estimator) -> Estimator:
    """Return a quiet copy of a CatBoost model, which leaves the log of the user's own fit alone."""
    parameters = booster.get_params()
    if booster.is_fitted():  # these may have been named in the call of `fit`
        parameters.setdefault("cat_features", booster.get_cat_feature_indices() or None)
        parameters.setdefault("text_features", booster.get_text_feature_indices() or None)
    for option in _CATBOOST_LOG_OPTIONS:
        parameters.pop(option, None)
    parameters |= {"logging_level": "Silent", "allow_writing_files": False}
    return type(booster)(**parameters)


def _keeps_contract(member: Estimator) -> bool:
    """Tell whether an estimator says that it follows scikit-learn's rules."""
    sklearn_attributes = "__sklearn_tags__", "_get_tags", "_estimator_type"
    return not hasattr(member, "fit") or any(
        hasattr(member, attribute) for attribute in sklearn_attributes
    )


def _stays_fitted(member: Estimator) -> bool:
    """Tell whether an estimator keeps what another has learnt, when it is fitted again."""
    is_prefit = getattr(member, "prefit", None) is True
    calibrates_prefit = str(getattr(member, "cv", "")) == "prefit"
    return kind_of(member) == "FrozenEstimator" or is_prefit or calibrates_prefit


def _keep_to_one_core(member: Estimator) -> None:
    """Stop an estimator from starting threads of its own, as every core has a fit already."""
    if not hasattr(member, "n_jobs"):
        return
    # To scikit-learn None is one core, and to the boosting libraries all of them.
    if member.n_jobs is not None or library_of(member) != "sklearn":
        member.n_jobs = 1


def _cannot_be_cloned(name: str, predictor: Predictor) -> PatchimpError:
    return PatchimpError(
        f"Model {name!r} is a {type(predictor).__name__}, which cannot be cloned to be fitted "
        f"again. {_PASS_FIT}"
    )


def _failure(fitter: str, name: str, error: Exception, remedy: str) -> PatchimpError:
    """Make the error for a failed fit of model ``name``. ``fitter`` says what was fitting it."""
    return PatchimpError(
        f"{fitter} failed to fit model {name!r}, with {type(error).__name__}: {error}\n{remedy}"
    )
