"""A user's own metric: a scikit-learn scorer, or a function of observed and predicted values."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from patchimp._core.errors import PatchimpError, warn
from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import Kind, Metric, metric_names
from patchimp._metrics.observations import Observations

_Response = Literal["values", "probability", "probabilities", "labels"]


def custom_metric(
    function: Callable[..., Any],
    kind: Kind,
    classes: Sequence[Any],
    observed: np.ndarray,
    weights: np.ndarray | None = None,
    scores: bool = False,
) -> Metric:
    """Wrap a scikit-learn scorer, or a function of (observed, predicted[, sample_weight]).

    A scorer states its direction. A function is tried on good and poor predictions of
    ``observed`` (values or class numbers), which shows its direction and the input it needs.
    With their ``weights``, a metric that takes none is refused here, before any prediction.
    ``scores`` says that the predictions are not probabilities, and so give no labels.
    """
    is_scorer = hasattr(function, "_score_func")
    inner = getattr(function, "_score_func", function)
    name = _name(inner)
    sample = Observations(observed, np.ones(len(observed)) if weights is None else weights)
    trials = Fit(sample, _trial_predictions(kind, len(classes), observed))
    failures = []
    for response, labels in _conventions(function, kind, classes):
        formula = _Formula(function, name, response, labels, _weight_parameter(inner), scores)
        try:
            ratings = _ratings(formula, trials)
        except PatchimpError as error:
            failures.append(error)
            continue
        if is_scorer:
            if kind == "binary":
                _warn_if_denied_probabilities(formula, trials)
            return Metric(name, formula, function._sign > 0)  # type: ignore[attr-defined]
        good, poor = ratings[~np.isnan(ratings).any(axis=1)].T
        leads = np.where(np.isclose(good, poor, rtol=1e-9, atol=0), 0, good - poor)
        if leads.any() and (all(leads >= 0) or all(leads <= 0)):
            return Metric(name, formula, bool(leads.max() > 0))
        if _differ(ratings):
            break  # it can use this input, so a poorer one must not be tried in its place
    if len(failures) == len(list(_conventions(function, kind, classes))):
        raise failures[-1 if scores else 0]
    response_method = "" if kind == "continuous" else ", response_method='predict_proba'"
    raise PatchimpError(
        f"The metric {name!r} does not rate good predictions consistently above or below poor "
        "ones, so its direction is unknown. If it is best at 0, as a bias is, return its absolute "
        "value. Otherwise state its direction with "
        f"sklearn.metrics.make_scorer(..., greater_is_better=...{response_method})."
    )


def _ratings(formula: "_Formula", trials: Fit) -> np.ndarray:
    """Of each good trial and its poor one, (pair, 2)."""
    with warnings.catch_warnings(action="ignore"):
        return formula(trials).reshape(-1, 2)


def _differ(ratings: np.ndarray) -> bool:
    return len(np.unique(ratings[np.isfinite(ratings)])) > 1


def _warn_if_denied_probabilities(formula: "_Formula", trials: Fit) -> None:
    """`make_scorer` asks for labels unless it is told otherwise, whatever its function needs."""
    scorer = formula.function
    if scorer._response_method != "predict":
        return
    bare = replace(formula, function=partial(scorer._score_func, **scorer._kwargs))
    with suppress(PatchimpError):
        graded = _ratings(replace(bare, response="probability"), trials)
        if _differ(graded) and not np.array_equal(graded, _ratings(bare, trials)):
            warn(
                f"The scorer {formula.name!r} asks for labels, so it sees only which class is "
                "likelier, though its function can use probabilities. Make it with "
                "make_scorer(..., response_method='predict_proba') to give it those."
            )


@dataclass(frozen=True, eq=False)
class _Formula:
    """Calls the user's metric once for each case."""

    function: Any
    name: str
    response: _Response
    labels: np.ndarray | None  # what each class number is called
    weight_parameter: str | None
    scores: bool

    def __call__(self, fit: Fit) -> np.ndarray:
        observed, predicted = fit.sample.observed, fit.predicted
        options = self._options(fit.sample.weights)
        truth = observed if self.labels is None else self.labels[observed.astype(int)]
        try:
            # Copies, as the function may write to its arguments.
            return np.array([self._call(truth.copy(), case.copy(), options) for case in predicted])
        except PatchimpError:
            raise
        except Exception as error:
            raise PatchimpError(
                f"The metric {self.name!r} failed: {type(error).__name__}: {error} It must be a "
                "scikit-learn scorer for this kind of target, or a function of (observed, "
                "predicted) that returns one number."
            ) from error

    def _options(self, weights: np.ndarray) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.weight_parameter:
            options[self.weight_parameter] = weights.copy()
        elif np.ptp(weights) > 0:
            raise PatchimpError(
                f"The metric {self.name!r} takes no weights, so `weights` would be ignored. "
                "Give it a `sample_weight` argument, or drop `weights`."
            )
        # Without the list of classes, scikit-learn fails on rows that lack one of them.
        listed = _parameters(self.function).get("labels")
        if self.response == "probabilities" and listed and listed.default is None:
            options["labels"] = np.sort(self.labels)  # type: ignore[arg-type]
        return options

    def _call(self, truth: np.ndarray, predicted: np.ndarray, options: dict[str, Any]) -> float:
        if self.labels is not None and predicted.ndim == 1:
            predicted = np.column_stack([1 - predicted, predicted])
        if hasattr(self.function, "_score_func"):
            estimator = _stand_in()(self.labels, self.scores)
            return float(
                self.function._sign * self.function(estimator, predicted, truth, **options)
            )
        return float(self.function(truth, self._response(predicted), **options))

    def _response(self, predicted: np.ndarray) -> np.ndarray:
        if self.labels is None:
            return predicted
        if self.response == "labels":
            return _likeliest(self.labels, predicted, self.scores)
        if self.response == "probabilities":
            return predicted[:, np.argsort(self.labels)]
        positive = getattr(self.function, "keywords", {}).get("pos_label", np.sort(self.labels)[-1])
        return predicted[:, self.labels.tolist().index(positive)]


def _likeliest(labels: np.ndarray, predicted: np.ndarray, scores: bool) -> np.ndarray:
    if scores:
        raise PatchimpError(
            "This metric needs labels, but scores on any scale have no threshold that gives them. "
            "Use metric='tss', or a function that applies your own threshold to the scores."
        )
    return labels[predicted.argmax(axis=1)]


def _conventions(
    function: Any, kind: Kind, classes: Sequence[Any]
) -> Iterator[tuple[_Response, np.ndarray | None]]:
    """The inputs that a metric may want, likeliest first."""
    if kind == "continuous":
        yield "values", None
        return
    own, numbers = np.array(list(classes)), np.arange(len(classes))
    if not hasattr(function, "_score_func"):
        names_classes = {"pos_label", "labels"} & set(getattr(function, "keywords", ()))
        for labels in (own, numbers) if names_classes else (numbers, own):
            if kind == "binary":
                yield "probability", labels
            yield "probabilities", labels
    yield "labels", own
    yield "labels", numbers


def _trial_predictions(kind: Kind, classes: int, observed: np.ndarray) -> np.ndarray:
    """Good and poor predictions in turn, all within the range of what was observed."""
    if kind == "continuous":
        good = 0.999 * observed + 0.001 * observed.mean()
        shuffled = np.random.default_rng(0).permutation(good)
        return np.stack([good, (shuffled + good.max()) / 2, good, (shuffled + good.min()) / 2])
    # Moving along the sorted rows changes classes but not their shares.
    order = np.argsort(observed)
    moved = np.empty_like(observed)
    moved[order] = np.roll(observed[order], len(observed) // 2)
    chosen = np.stack([observed, moved])[..., None] == np.arange(classes)
    probabilities = 0.98 * chosen + 0.02 / classes
    if kind != "binary":
        return probabilities
    # A metric that bins the probabilities has no value unless the classes overlap in most bins.
    graded = np.empty(len(observed))
    for members in (observed == 0, observed == 1):
        graded[members] = np.sqrt((np.arange(members.sum()) + 0.5) / members.sum())
    graded = np.where(observed == 1, graded, 1 - graded)
    return np.stack([*probabilities[..., 1], graded, 1 - graded])


def _name(function: Any) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        return "custom"
    return f"custom_{name}" if name in (*metric_names(), "auto") else name


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # compiled functions may have no signature
        return {}


def _weight_parameter(function: Any) -> str | None:
    parameters = _parameters(function)
    return next((n for n in ("sample_weight", "weights", "weight", "w") if n in parameters), None)


@cache
def _stand_in() -> type:
    """An estimator whose input is its predictions, so that a scorer can pick what it needs."""
    from sklearn.base import BaseEstimator
    from sklearn.utils import Tags

    class StandIn(BaseEstimator):
        def __init__(self, labels: Any, scores: bool) -> None:
            self.labels, self.scores = labels, scores

        def __sklearn_tags__(self) -> Tags:
            tags = super().__sklearn_tags__()
            tags.estimator_type = "regressor" if self.labels is None else "classifier"
            return tags

        @property
        def classes_(self) -> np.ndarray:
            return np.sort(self.labels)

        def predict(self, predicted: np.ndarray) -> np.ndarray:
            if self.labels is None:
                return predicted
            return _likeliest(self.labels, predicted, self.scores)

        def predict_proba(self, predicted: np.ndarray) -> np.ndarray:
            return predicted[:, np.argsort(self.labels)]

        def decision_function(self, predicted: np.ndarray) -> np.ndarray:
            if self.scores:
                return self.predict_proba(predicted)[:, 1]
            logs = np.log(self.predict_proba(predicted).clip(np.finfo(predicted.dtype).tiny))
            return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    return StandIn
