"""Call a user's own metric, with its arguments in one of the forms that it may want."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._metrics.kernels import Fit

# A scikit-learn scorer, or a function of (observed, predicted[, sample_weight]).
UserMetric: TypeAlias = Any

# What a metric gets as its predictions: a quantity's values, the probability of the positive
# class, a probability for each class, or the likeliest class.
PredictionForm: TypeAlias = Literal["values", "probability", "probabilities", "labels"]

_WEIGHT_PARAMETERS = ("sample_weight", "weights", "weight", "w")


def is_scorer(metric: UserMetric) -> bool:
    """Tell whether a metric came from scikit-learn's `make_scorer`, and so takes an estimator."""
    return hasattr(metric, "_score_func")


def score_function(metric: UserMetric) -> Callable[..., float]:
    """Return the function inside a scorer, or a plain function itself."""
    return metric._score_func if is_scorer(metric) else metric


def bound_keywords(metric: UserMetric) -> dict[str, object]:
    """Return the keywords that `functools.partial` has bound to a function."""
    return getattr(metric, "keywords", {})


@dataclass(frozen=True, eq=False)
class CustomFormula:
    """A user's metric as the formula of a `Metric`. It is called once for each case."""

    metric: UserMetric
    name: str
    prediction_form: PredictionForm
    class_names: np.ndarray | None  # what the metric calls each class; None for a quantity
    are_scores: bool  # the predictions are on any scale, and so give no labels

    def __call__(self, fit: Fit) -> np.ndarray:
        """Return the user's metric for each case of the predictions, as (case,)."""
        observed = fit.sample.observed  # (point,) values or class numbers
        if self.class_names is not None:
            observed = self.class_names[observed.astype(int)]
        options = self._weight_option(fit.sample.weights) | self._labels_option()
        try:
            # The metric gets copies, as it may write to its arguments.
            ratings = [self._rate(observed.copy(), case.copy(), options) for case in fit.predicted]
        except PatchimpError:
            raise
        except Exception as error:
            raise PatchimpError(
                f"The metric {self.name!r} failed: {type(error).__name__}: {error} It must be a "
                "scikit-learn scorer for this kind of target, or a function of (observed, "
                "predicted) that returns one number."
            ) from error
        return np.array(ratings)

    def _weight_option(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return the keyword that passes the weights; refuse a metric that would ignore them."""
        parameters = _parameters(score_function(self.metric))
        for parameter_name in _WEIGHT_PARAMETERS:
            if parameter_name in parameters:
                return {parameter_name: weights.copy()}
        if np.ptp(weights) > 0:
            raise PatchimpError(
                f"The metric {self.name!r} takes no weights, so `weights` would be ignored. "
                "Give it a `sample_weight` argument, or drop `weights`."
            )
        return {}

    def _labels_option(self) -> dict[str, np.ndarray]:
        """Return the keyword that lists the classes, which scikit-learn needs if rows lack one.

        It is passed only to a metric that takes every class's probability, and has `labels` unset.
        """
        if self.class_names is None or self.prediction_form != "probabilities":
            return {}
        parameter = _parameters(self.metric).get("labels")
        is_left_open = parameter is not None and parameter.default is None
        return {"labels": np.sort(self.class_names)} if is_left_open else {}

    def _rate(
        self, observed: np.ndarray, predicted: np.ndarray, options: dict[str, np.ndarray]
    ) -> float:
        """Return the metric of one case's predictions, shaped (point,) or (point, class).

        ``options`` are the metric's keywords. A scikit-learn scorer wants an estimator, so it gets
        one that returns its input, which is the predictions.
        """
        if self.class_names is not None and predicted.ndim == 1:
            predicted = np.column_stack([1 - predicted, predicted])
        if not is_scorer(self.metric):
            return float(self.metric(observed, self._in_wanted_form(predicted), **options))
        estimator = _echo_estimator_class()(self.class_names, self.are_scores)
        signed_rating = self.metric(estimator, predicted, observed, **options)
        return float(self.metric._sign * signed_rating)  # a scorer negates an error

    def _in_wanted_form(self, predicted: np.ndarray) -> np.ndarray:
        """Put one case's predictions in the form that the metric takes.

        A quantity's stay as they are. (point, class) probabilities become the likeliest labels,
        columns in the order of the sorted labels, or the positive class's column.
        """
        if self.class_names is None:
            return predicted
        if self.prediction_form == "labels":
            return _likeliest_labels(self.class_names, predicted, self.are_scores)
        if self.prediction_form == "probabilities":
            return predicted[:, np.argsort(self.class_names)]
        positive_label = bound_keywords(self.metric).get("pos_label", np.sort(self.class_names)[-1])
        return predicted[:, self.class_names.tolist().index(positive_label)]


def _likeliest_labels(
    class_names: np.ndarray, predicted: np.ndarray, are_scores: bool
) -> np.ndarray:
    """Return the label of each point's likeliest class, from (point, class) probabilities.

    ``are_scores`` says that they are suitability on any scale instead, which is refused.
    """
    if are_scores:
        raise PatchimpError(
            "This metric needs labels, but scores on any scale have no threshold that gives them. "
            "Use metric='tss', or a function that applies your own threshold to the scores."
        )
    return class_names[predicted.argmax(axis=1)]


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return a function's parameters by name, or none if it has no signature."""
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # compiled functions may have no signature
        return {}


@cache
def _echo_estimator_class() -> type:
    """Return an estimator whose input is its predictions, so that a scorer can pick what it needs.

    The class is made on first use, because scikit-learn is optional.
    """
    from sklearn.base import BaseEstimator
    from sklearn.utils import Tags

    class EchoEstimator(BaseEstimator):
        def __init__(self, class_names: np.ndarray, are_scores: bool) -> None:
            """Keep the classes' labels, and whether predictions are scores on any scale."""
            self.class_names = class_names  # None for a quantity
            self.are_scores = are_scores

        def __sklearn_tags__(self) -> Tags:
            tags = super().__sklearn_tags__()
            tags.estimator_type = "regressor" if self.class_names is None else "classifier"
            return tags

        @property
        def classes_(self) -> np.ndarray:
            return np.sort(self.class_names)

        def predict(self, predicted: np.ndarray) -> np.ndarray:
            """Return the predictions that are passed as input: values, or the likeliest labels."""
            if self.class_names is None:
                return predicted
            return _likeliest_labels(self.class_names, predicted, self.are_scores)

        def predict_proba(self, predicted: np.ndarray) -> np.ndarray:
            """Return the (point, class) input, with its classes in the order of `classes_`."""
            return predicted[:, np.argsort(self.class_names)]

        def decision_function(self, predicted: np.ndarray) -> np.ndarray:
            """Return the log odds of the second of two classes, or each class's log probability."""
            by_class = self.predict_proba(predicted)
            if self.are_scores:  # on any scale, so they have no log odds
                return by_class[:, 1]
            logs = np.log(by_class.clip(np.finfo(predicted.dtype).tiny))
            return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    return EchoEstimator
