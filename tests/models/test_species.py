"""A species that is absent from the scored rows does not end a run of many."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import patchimp as pi

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(120, 3)), columns=["rain", "heat", "noise"])
NAMES = ["rare", "oak", "ash"]
PRESENT = pd.DataFrame(X.values[:, [0, 0, 1]] > RANDOM.logistic(0, 0.3, (120, 3)), columns=NAMES)


def suitability(table):
    return expit(3 * table[["rain", "rain", "heat"]].values)


def measured(species, predict=suitability, **options):
    model = pi.Model(predict, pi.Inputs(list(X), layout="table"))
    table = pd.concat([X, species], axis=1)
    return pi.permutation_importance(model, table, target=list(species), draws=2, **options)


@pytest.mark.parametrize(
    "species",
    [
        PRESENT.assign(rare=False),
        PRESENT.assign(rare=True).astype(int),
        PRESENT.astype(float).assign(rare=np.nan),
        PRESENT.assign(rare=False).replace({True: "present", False: "absent"}),
        pd.DataFrame(suitability(X), columns=NAMES).assign(rare=0),
    ],
    ids=["absent", "everywhere", "not surveyed", "words", "cover"],
)
def test_it_is_nan_and_the_rest_are_as_without_it(species):
    with pytest.warns(pi.PatchimpWarning, match="at most one (class|value) of 'rare'"):
        result = measured(species)
    rest = measured(species[NAMES[1:]], lambda table: suitability(table)[:, 1:])
    assert result["importance"].sel(target="rare").isnull().all()
    np.testing.assert_allclose(result["importance"].sel(target=NAMES[1:]), rest["importance"])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Target 'rare' has only one|No interval .* for 'rare'")
        warnings.simplefilter("error", RuntimeWarning)
        for metric in result["metric"].values:
            assert pi.summary(result, metric=metric).loc["rare", "importance"].isna().all()
        table = pi.summary(result, ci=0.9)
        assert table.loc["rare", "ci_low"].isna().all()
        pd.testing.assert_frame_equal(
            table.loc[NAMES[1:]], pi.summary(rest, ci=0.9), check_dtype=False
        )
        assert len(pi.summary(result, by=X["noise"].values > 0)) == 18
        assert len(pi.compare({"a": result, "b": result}, ci=0.9)) == 9
        pi.plot(result, ci=0.9)
        plt.close("all")


def test_a_fold_without_it_is_scored_with_the_others_or_left_out_of_a_metric_of_ones_own():
    species = PRESENT.assign(rare=PRESENT["rare"] & (X.index < 60))
    inputs = pi.Inputs(list(X), layout="table")
    folds = [pi.Model(suitability, inputs, rows=range(at, at + 60)) for at in (0, 60)]
    result = pi.permutation_importance(folds, X.join(species), target=NAMES, metric=roc_auc_score)
    with pytest.warns(pi.PatchimpWarning, match="left out of the mean"):
        mean = pi.summary(result, target="rare", metric="roc_auc_score")
    pooled = pi.summary(result, target="rare", metric="auc")
    truth, predicted = species["rare"], suitability(X)[:, 0]
    assert mean["baseline"].iloc[0] == pytest.approx(roc_auc_score(truth[:60], predicted[:60]))
    assert pooled["baseline"].iloc[0] == pytest.approx(roc_auc_score(truth, predicted))


def test_a_metric_of_ones_own_never_sees_it():
    with pytest.warns(pi.PatchimpWarning, match="'rare'"):
        result = measured(PRESENT.assign(rare=False), metric=roc_auc_score)
    own = result["importance"].isel(metric=-1)
    np.testing.assert_allclose(own, result["importance"].sel(metric="auc"), atol=1e-12)


def test_with_no_target_left_it_is_an_error():
    with pytest.raises(pi.PatchimpError, match="at most one class of 'rare', 'oak', 'ash'"):
        measured(PRESENT & False)


def test_a_classifier_without_probabilities_is_pointed_to_its_scores():
    svm = pytest.importorskip("sklearn.svm")
    rows = np.random.default_rng(0).normal(size=(200, 2))
    present = rows[:, 0] > 0
    classifier = svm.LinearSVC().fit(rows[:100], present[:100])
    with pytest.raises(pi.PatchimpError, match="`decision_function` with transform='scores'"):
        pi.importance(classifier, rows[100:], target=present[100:])
    model = pi.Model(classifier.decision_function, transform="scores")
    importance = pi.summary(pi.importance(model, rows[100:], target=present[100:]))["importance"]
    np.testing.assert_allclose(importance, [0.5, 0], atol=0.06)
