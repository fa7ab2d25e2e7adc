"""Make a `Metric` of a user's own: find out by trial what it takes, and which way is better."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from patchimp._core.errors import PatchimpError, warn
from patchimp._metrics.custom_formula import (
    CustomFormula,
    PredictionForm,
    UserMetric,
    bound_keywords,
    is_scorer,
    score_function,
)
from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import Metric, TargetKind, metric_names
from patchimp._metrics.observations import Observations

_TIE = 1e-9  # two ratings that differ by a smaller share are equal


class _Convention(NamedTuple):
    """One form in which a metric may want its arguments."""

    prediction_form: PredictionForm
    class_names: np.ndarray | None  # (class,): what it calls each; None for a quantity


def custom_metric(
    function: UserMetric,
    kind: TargetKind,
    classes: Sequence[Hashable],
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
    name = _metric_name(function)
    sample = Observations(observed, np.ones(len(observed)) if weights is None else weights)
    trials = Fit(sample, _trial_predictions(kind, len(classes), observed))
    conventions = _conventions(function, kind, classes)

    errors = []
    for prediction_form, class_names in conventions:
        formula = CustomFormula(function, name, prediction_form, class_names, are_scores=scores)
        try:
            ratings = _rate_trials(formula, trials)  # (trial, 2): of good and poor predictions
        except PatchimpError as error:
            errors.append(error)
            continue
        if is_scorer(function):
            if kind == "binary":
                _warn_if_denied_probabilities(formula, trials)
            return Metric(name, formula, greater_is_better=function._sign > 0)
        greater_is_better = _direction(ratings)
        if greater_is_better is not None:
            return Metric(name, formula, greater_is_better)
        if _ratings_vary(ratings):
            break  # it can use this input, so a poorer one must not be tried in its place

    if len(errors) == len(conventions):
        # Hard class predictions are tried last, and their failure says why scores give none.
        raise errors[-1] if scores else errors[0]
    response_method = "" if kind == "continuous" else ", response_method='predict_proba'"
    raise PatchimpError(
        f"The metric {name!r} does not rate good predictions consistently above or below poor "
        "ones, so its direction is unknown. If it is best at 0, as a bias is, return its absolute "
        "value. Otherwise state its direction with "
        f"sklearn.metrics.make_scorer(..., greater_is_better=...{response_method})."
    )


def _metric_name(metric: UserMetric) -> str:
    """Return the name of a user's metric in the result, which no built-in metric has."""
    function = score_function(metric)
    function = getattr(function, "func", function)  # inside a `functools.partial`
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        return "custom"
    return f"custom_{name}" if name in (*metric_names(), "auto") else name


def _conventions(
    metric: UserMetric, kind: TargetKind, classes: Sequence[Hashable]
) -> list[_Convention]:
    """List the forms in which a user's metric may want its arguments, likeliest first.

    A form is what it takes as predictions ("probability" is that of the positive class alone), and
    what it calls each class: the user's label or the class's number.
    """
    if kind == "continuous":
        return [_Convention("values", None)]
    user_labels = np.array(list(classes))
    class_numbers = np.arange(len(classes))
    conventions = []
    if not is_scorer(metric):  # a scorer asks its estimator for the response that it wants
        names_a_class = {"pos_label", "labels"} & set(bound_keywords(metric))
        namings = (user_labels, class_numbers) if names_a_class else (class_numbers, user_labels)
        for class_names in namings:
            if kind == "binary":
                conventions.append(_Convention("probability", class_names))
            conventions.append(_Convention("probabilities", class_names))
    return [*conventions, _Convention("labels", user_labels), _Convention("labels", class_numbers)]


def _rate_trials(formula: CustomFormula, trials: Fit) -> np.ndarray:
    """Score made-up predictions, good and poor in turn, with a user's metric.

    The ratings are shaped (trial, 2), with the good predictions' first.
    """
    with warnings.catch_warnings(action="ignore"):
        return formula(trials).reshape(-1, 2)


def _direction(ratings: np.ndarray) -> bool | None:
    """Tell whether greater is better for a metric; None if its ratings tie or disagree.

    ``ratings`` are its (trial, 2) values for good and for poor predictions.
    """
    is_rated = ~np.isnan(ratings).any(axis=1)
    good, poor = ratings[is_rated].T
    is_tie = np.isclose(good, poor, rtol=_TIE, atol=0)
    good_is_ever_greater = bool((good > poor)[~is_tie].any())
    good_is_ever_less = bool((good < poor)[~is_tie].any())
    return None if good_is_ever_greater == good_is_ever_less else good_is_ever_greater


def _ratings_vary(ratings: np.ndarray) -> bool:
    """Tell whether a metric gave more than one finite value to the trial predictions."""
    return len(np.unique(ratings[np.isfinite(ratings)])) > 1


def _warn_if_denied_probabilities(formula: CustomFormula, trials: Fit) -> None:
    """Warn of a scorer that asks for labels, though its function would use probabilities.

    `make_scorer` asks for labels unless it is told otherwise, whatever its function needs.
    ``trials`` holds made-up good and poor predictions, on which both forms are tried.
    """
    scorer = formula.metric
    if scorer._response_method != "predict":
        return
    on_labels = replace(formula, metric=partial(score_function(scorer), **scorer._kwargs))
    on_probabilities = replace(on_labels, prediction_form="probability")
    try:
        ratings_of_probabilities = _rate_trials(on_probabilities, trials)
        ratings_of_labels = _rate_trials(on_labels, trials)
    except PatchimpError:
        return
    rates_them_alike = np.array_equal(ratings_of_probabilities, ratings_of_labels)
    if _ratings_vary(ratings_of_probabilities) and not rates_them_alike:
        warn(
            f"The scorer {formula.name!r} asks for labels, so it sees only which class is "
            "likelier, though its function can use probabilities. Make it with "
            "make_scorer(..., response_method='predict_proba') to give it those."
        )


def _trial_predictions(kind: TargetKind, class_count: int, observed: np.ndarray) -> np.ndarray:
    """Make up good and poor predictions in turn, (case, point) or (case, point, class)."""
    if kind == "continuous":
        return _trials_of_a_quantity(observed)
    good, poor = _confident_trials(observed, class_count)
    if kind == "multiclass":
        return np.stack([good, poor])
    graded = _graded_probabilities(observed)  # (point,), of the second class
    return np.stack([good[:, 1], poor[:, 1], graded, 1 - graded])


def _trials_of_a_quantity(observed: np.ndarray) -> np.ndarray:
    """Make up (case, point) predictions of a quantity: good, too high, good, and too low.

    All lie within the observed range.
    """
    good = 0.999 * observed + 0.001 * observed.mean()
    shuffled = np.random.default_rng(0).permutation(good)
    too_high = (shuffled + good.max()) / 2
    too_low = (shuffled + good.min()) / 2
    return np.stack([good, too_high, good, too_low])


def _confident_trials(observed: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (point, class) probabilities that are sure of the right class, and of wrong ones."""
    # Moving along the sorted rows changes classes but not their frequencies.
    order = np.argsort(observed)  # `observed` is (point,) class numbers
    wrong_classes = np.empty_like(observed)
    wrong_classes[order] = np.roll(observed[order], len(observed) // 2)

    def sure_of(classes: np.ndarray) -> np.ndarray:
        is_chosen = classes[:, None] == np.arange(class_count)
        return 0.98 * is_chosen + 0.02 / class_count

    return sure_of(observed), sure_of(wrong_classes)


def _graded_probabilities(observed: np.ndarray) -> np.ndarray:
    """Return good (point,) probabilities of class 1, which spread from 0 to 1 in both classes.

    A metric that bins the probabilities has no value unless the classes overlap in most bins.
    """
    chance_of_truth = np.empty(len(observed))
    for is_member in (observed == 0, observed == 1):
        member_count = is_member.sum()
        chance_of_truth[is_member] = np.sqrt((np.arange(member_count) + 0.5) / member_count)
    return np.where(observed == 1, chance_of_truth, 1 - chance_of_truth)
