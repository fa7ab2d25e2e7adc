"""Outputs for two classes that are not probabilities, and the advice that they get."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit
from sklearn import metrics as sk

import patchimp as pi

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(400, 2)), columns=["clay", "noise"])
PRESENT = TABLE["clay"].values + RNG.normal(size=400) > 0


def chance(table):
    return expit(1.7 * table["clay"].values)


def both(table):
    return np.column_stack([1 - chance(table), chance(table)])


def run(predict, metric=None, **options):
    model = pi.Model(predict, **options)
    return pi.permutation_importance(model, TABLE, target=PRESENT, metric=metric, draws=2)


@pytest.mark.parametrize(
    ("predict", "classes"),
    [
        (lambda t: 1000 * chance(t) - 300, None),
        (lambda t: 100 * both(t), None),
        (lambda t: 100 - 100 * chance(t), [True, False]),
    ],
)
def test_scores_keep_the_metrics_of_rank_that_probabilities_give(predict, classes):
    scores, plain = run(predict, transform="scores", classes=classes), run(chance)
    assert scores["metric"].values.tolist() == ["auc", "tss", "boyce", "average_precision"]
    xr.testing.assert_allclose(scores["importance"], plain["importance"].sel(metric=scores.metric))
    pd.testing.assert_frame_equal(pi.summary(scores, ci=0.95), pi.summary(plain, ci=0.95))


@pytest.mark.parametrize("metric", [sk.roc_auc_score, sk.get_scorer("roc_auc")])
def test_scores_reach_a_metric_of_the_user_s_unchanged(metric):
    result = run(lambda t: 50 * t["clay"], metric, transform="scores")
    assert result["baseline"][-1].item() == pytest.approx(sk.roc_auc_score(PRESENT, TABLE["clay"]))


@pytest.mark.parametrize(
    ("predict", "options", "message"),
    [
        (lambda t: 100 * chance(t), {}, "'scores' for suitability"),
        (lambda t: 100 * chance(t), {"clip": (0, 1)}, "Drop `clip`"),
        (lambda t: 2 * t["clay"], {"clip": (0, 1)}, "Drop `clip`"),
        (both, {"transform": "logits"}, "sum to 1. Drop `transform`"),
        (chance, {"transform": "scores", "metric": "log_loss"}, "metric for scores"),
        (chance, {"transform": "scores", "metric": sk.f1_score}, "no threshold"),
        (chance, {"transform": "scores", "metric": sk.get_scorer("f1")}, "no threshold"),
    ],
)
def test_refusals(predict, options, message):
    with pytest.raises(pi.PatchimpError, match=message):
        run(predict, **options)


@pytest.mark.parametrize("predict", [chance, lambda t: 100 * chance(t), lambda t: 200 * t["clay"]])
def test_what_is_plainly_no_logit_warns(predict):
    with pytest.warns(pi.PatchimpWarning, match="transform='scores'"):
        run(predict, transform="logits")


def test_true_logits_and_a_regression_on_0_and_1_pass_in_silence():
    run(lambda t: 1.7 * t["clay"], transform="logits")
    run(lambda t: 0.5 + 0.3 * t["clay"], clip=(0, 1))


def binned(observed, score):
    found, expected = (np.histogram(score[observed == kind], 10, (0, 1))[0] for kind in (1, 0))
    ratios = pd.Series(found[expected > 0] / expected[expected > 0])
    return ratios.corr(pd.Series(range(len(ratios))), method="spearman")


def test_a_metric_that_bins_probabilities_gets_them():
    result = run(chance, binned)
    assert result["greater_is_better"][-1] == 1
    assert result["baseline"][-1].item() == binned(PRESENT, chance(TABLE))


def test_the_advice_for_an_unknown_direction_keeps_the_probabilities():
    with pytest.raises(pi.PatchimpError, match="response_method='predict_proba'"):
        run(chance, lambda y, p: np.std(p))
    with pytest.warns(pi.PatchimpWarning, match="asks for labels"):
        run(chance, sk.make_scorer(sk.roc_auc_score))
    run(chance, sk.make_scorer(sk.f1_score))
