from functools import partial

import cloudpickle
import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from patchimp import PatchimpError
from patchimp._metrics.custom import custom_metric
from patchimp._metrics.scale import Scale
from patchimp._metrics.scorer import Scorer

N = 60
RNG = np.random.default_rng(0)
WEIGHTS = RNG.uniform(0.5, 2, N)
VALUES = RNG.gamma(3, size=N)
ESTIMATES = VALUES * RNG.uniform(0.7, 1.3, N)
PRESENT = (RNG.random(N) < 0.4).astype(float)
CHANCE = 0.3 * PRESENT + 0.7 * RNG.random(N)
NAMES = np.array(["no", "yes"])
TEXT, CALLED = NAMES[PRESENT.astype(int)], NAMES[(CHANCE > 0.5).astype(int)]


def score(function, kind, classes, observed, predicted, weights=WEIGHTS):
    metric = cloudpickle.loads(cloudpickle.dumps(custom_metric(function, kind, classes, observed)))
    scorer = Scorer(kind, [metric], observed[:, None], weights, Scale())
    return metric, scorer(predicted.reshape(len(observed), -1)).item()


@pytest.mark.parametrize(
    ("function", "greater"),
    [
        (sk.mean_absolute_error, False),
        (sk.mean_poisson_deviance, False),
        (sk.explained_variance_score, True),
        (partial(sk.mean_pinball_loss, alpha=0.9), False),
        (lambda y, p, w: np.average(abs(y - p), weights=w), False),
    ],
)
def test_a_function_shows_its_direction(function, greater):
    metric, value = score(function, "continuous", [], VALUES, ESTIMATES)
    weights = {"w" if metric.name == "custom" else "sample_weight": WEIGHTS}
    assert metric.greater_is_better is greater
    assert value == pytest.approx(function(VALUES, ESTIMATES, **weights))


@pytest.mark.parametrize(
    ("function", "arguments", "greater"),
    [
        (sk.roc_auc_score, (PRESENT, CHANCE), True),
        (sk.log_loss, (PRESENT, CHANCE), False),
        (sk.average_precision_score, (PRESENT, CHANCE), True),
        (partial(sk.average_precision_score, pos_label="no"), (TEXT, 1 - CHANCE), True),
        (sk.accuracy_score, (TEXT, CALLED), True),
        (sk.f1_score, (PRESENT, CHANCE > 0.5), True),
        (partial(sk.f1_score, pos_label="no"), (TEXT, CALLED), True),
        (sk.zero_one_loss, (TEXT, CALLED), False),
        (
            lambda y, p, sample_weight: np.average(y == p, weights=sample_weight),
            (TEXT, CALLED),
            True,
        ),
    ],
)
def test_a_function_gets_probabilities_or_labels_as_it_needs(function, arguments, greater):
    metric, value = score(function, "binary", ["no", "yes"], PRESENT, CHANCE)
    assert metric.greater_is_better is greater
    assert value == pytest.approx(function(*arguments, sample_weight=WEIGHTS))


def test_unsorted_classes_do_not_reverse_the_auc():
    _, value = score(sk.roc_auc_score, "binary", ["yes", "no"], PRESENT, CHANCE)
    assert value == pytest.approx(sk.roc_auc_score(PRESENT, CHANCE, sample_weight=WEIGHTS))


def test_probabilities_of_a_class_that_no_row_has():
    chances = np.random.default_rng(1).dirichlet(np.ones(3), N)
    metric, value = score(sk.log_loss, "multiclass", ["c", "a", "b"], PRESENT, chances)
    expected = -np.average(np.log(chances[np.arange(N), PRESENT.astype(int)]), weights=WEIGHTS)
    assert (metric.name, value) == ("custom_log_loss", pytest.approx(expected))


@pytest.mark.parametrize(
    ("scorer", "classes"),
    [
        (sk.get_scorer("roc_auc"), ["b", "a"]),
        (sk.get_scorer("neg_log_loss"), ["b", "a"]),
        (sk.make_scorer(sk.fbeta_score, beta=2, pos_label="a"), ["a", "b"]),
        (sk.make_scorer(sk.hinge_loss, response_method="decision_function"), ["a", "b"]),
        (sk.get_scorer("roc_auc_ovr"), ["c", "a", "b"]),
        (sk.get_scorer("balanced_accuracy"), ["c", "a", "b"]),
    ],
)
def test_a_scorer_gives_what_it_gives_on_the_estimator(scorer, classes):
    numbers = np.arange(N) % len(classes)
    table = numbers[:, None] + np.random.default_rng(2).normal(size=(N, 2))
    labels = np.array(classes)[numbers]
    model = LogisticRegression().fit(table, labels)
    chances = model.predict_proba(table)[:, np.searchsorted(model.classes_, classes)]
    kind, chances = ("binary", chances[:, 1]) if len(classes) == 2 else ("multiclass", chances)
    metric, value = score(scorer, kind, classes, numbers.astype(float), chances)
    signed = value if metric.greater_is_better else -value
    assert signed == pytest.approx(scorer(model, table, labels, sample_weight=WEIGHTS))


def test_a_negated_scorer_is_reported_as_the_error_it_is():
    scorer = sk.get_scorer("neg_mean_absolute_error")
    metric, value = score(scorer, "continuous", [], VALUES, ESTIMATES, np.ones(N))
    assert (metric.name, metric.greater_is_better) == ("mean_absolute_error", False)
    assert value == pytest.approx(abs(VALUES - ESTIMATES).mean())


def test_unequal_weights_are_refused_before_any_scoring():
    assert (
        custom_metric(sk.max_error, "continuous", [], VALUES, np.full(N, 2.0)).name == "max_error"
    )
    with pytest.raises(PatchimpError, match="takes no weights"):
        custom_metric(sk.max_error, "continuous", [], VALUES, WEIGHTS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (sk.max_error, "takes no weights"),
        (lambda y, p: np.mean(p - y), "direction is unknown"),
        (lambda y, p: p - y, "returns one number"),
        (sk.get_scorer("roc_auc"), "for this kind of target"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(PatchimpError, match=message):
        score(function, "continuous", [], VALUES, ESTIMATES)
