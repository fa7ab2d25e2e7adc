import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import patchimp as pi
from tests.reference import driver, field, naive_predictions, of

STORE = field(120)
PRESENT = STORE["soc"].values + np.random.default_rng(0).normal(size=120) > 0
LEVEL = np.array(["low", "mid", "high"])[np.digitize(STORE["soc"], [-0.5, 0.5])]


def chance(x):
    return expit(driver(x))


def scores(x):
    """For the sorted labels: high, low, mid."""
    return np.outer(driver(x), [3, -3, 0]) + np.array([-1.5, -1.5, 0])


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (chance, PRESENT),
        (lambda x: chance(x)[:, None], PRESENT.astype(int)),
        (lambda x: np.c_[1 - chance(x), chance(x)], PRESENT.astype(float)),
        (lambda x: [chance(x)], np.where(PRESENT, "yes", "no")),
        (lambda x: {"out": chance(x)[:, None]}, pd.Categorical(PRESENT)),
        (lambda x: chance(x).tolist(), PRESENT.astype(object)),
        (pi.Model(lambda x: 1 - chance(x), classes=[True, False]), PRESENT),
        (pi.Model(lambda x: np.c_[chance(x), 1 - chance(x)], classes=[7, 3]), 3 + 4 * PRESENT),
        (pi.Model(chance, classes=["found"]), np.where(PRESENT, "found", "missing")),
        (pi.Model(driver, transform="logits"), PRESENT),
        (
            pi.Model(lambda x: np.c_[x[:, 2, 0, 0], driver(x) + x[:, 2, 0, 0]], transform="logits"),
            PRESENT,
        ),
    ],
)
def test_every_form_of_two_classes_gives_scikit_learns_auc(model, target):
    result = pi.permutation_importance(model, STORE, target=target, metric="auto")
    assert result.attrs["ranked_by"] == "auc"
    cube, own = naive_predictions(lambda s: chance(s["patches"].values), STORE, result)
    baseline = metrics.roc_auc_score(PRESENT, chance(own["patches"].values))
    drop = [[baseline - metrics.roc_auc_score(PRESENT, case) for case in row] for row in cube]
    np.testing.assert_allclose(of(result, "auc"), drop, atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: softmax(scores(x), axis=1),
        pi.Model(scores, transform="logits"),
        pi.Model(
            lambda x: softmax(scores(x), axis=1)[:, [1, 2, 0]], classes=["low", "mid", "high"]
        ),
    ],
)
def test_several_classes(model):
    result = pi.importance(model, STORE, target=LEVEL)
    assert list(result["label"]) == ["high", "low", "mid"]
    cube, own = naive_predictions(lambda s: softmax(scores(s["patches"].values), 1), STORE, result)
    baseline = metrics.log_loss(LEVEL, softmax(scores(own["patches"].values), axis=1))
    rise = [[metrics.log_loss(LEVEL, case) - baseline for case in row] for row in cube]
    np.testing.assert_allclose(of(result, "log_loss"), rise, atol=1e-5)


def test_a_fold_model_that_never_saw_a_class_gives_it_no_probability():
    whole = pi.Model(lambda x: softmax(scores(x), axis=1), classes=["high", "low", "mid"])
    lacking = pi.Model(lambda x: softmax(scores(x)[:, :2], axis=1), classes=["high", "low"])
    result = pi.importance([whole, lacking], STORE, target=LEVEL)
    assert (result["prediction"][1].sel(label="mid") == 0).all()


def test_several_species_at_once():
    store = STORE.assign(oak=("point", PRESENT), ash=("point", ~PRESENT))
    result = pi.importance(lambda x: np.c_[chance(x), 1 - chance(x)], store, target=["oak", "ash"])
    single = of(pi.importance(chance, store, target="oak"), "auc")
    for target in ("oak", "ash"):
        np.testing.assert_allclose(of(result.sel(target=target), "auc"), single, atol=1e-9)


def test_a_users_own_metric_ranks_beside_the_built_in_ones():
    result = pi.permutation_importance(driver, STORE, metric=metrics.mean_absolute_error)
    assert result.attrs["ranked_by"] == "mean_absolute_error"
    np.testing.assert_allclose(of(result, "mean_absolute_error"), of(result, "mae"), atol=1e-9)
