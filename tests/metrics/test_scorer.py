from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import spearmanr
from sklearn import metrics as sk

from patchimp import PatchimpError
from patchimp._metrics.jackknife import Jackknife
from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import built_in_metrics
from patchimp._metrics.observations import Observations
from patchimp._metrics.ranking import tss_terms
from patchimp._metrics.scale import Scale
from patchimp._metrics.scorer import Scorer

KINDS = ["continuous", "binary", "multiclass"]
SEEDS = st.integers(0, 10_000)


def skill(kind, observed, predicted, weights=None, **scale):
    observed = np.asarray(observed, float)
    weights = np.ones(len(observed)) if weights is None else np.asarray(weights)
    metrics = built_in_metrics(kind)
    scorer = Scorer(kind, metrics, observed.reshape(len(observed), -1), weights, Scale(**scale))
    values = scorer(np.asarray(predicted).reshape(len(observed), -1))
    return {metric.name: value.squeeze() for metric, value in zip(metrics, values, strict=True)}


def example(kind, rng, size, cases=()):
    if kind == "continuous":
        observed = rng.gamma(2, size=size)
        return observed, (observed + rng.normal(size=(*cases, size)))[..., None]
    classes = 2 if kind == "binary" else 3
    observed = rng.permutation(size) % classes
    logits = np.eye(classes)[observed] + rng.normal(size=(*cases, size, classes))
    return observed.astype(float), softmax(logits, axis=-1)[..., int(kind == "binary") :]


def lins_ccc(observed, predicted, weights):
    (var_o, cov), (_, var_p) = np.cov(observed, predicted, aweights=weights, ddof=0)
    return 2 * cov / (var_o + var_p + np.average(observed - predicted, weights=weights) ** 2)


def boyce_by_loop(observed, scores, weights):
    """Predicted over expected in moving windows, with repeats dropped, as ecospat defines it."""
    scaled = (scores.astype(float) - scores.min()) / np.ptp(scores.astype(float))
    ratios = []
    for start in np.linspace(0, 0.9, 101):
        inside = (scaled >= start - 1e-7) & (scaled <= start + 0.1 + 1e-7)
        if inside.any():
            predicted = np.average(inside, weights=weights * observed)
            ratios.append(round(predicted / np.average(inside, weights=weights), 9))
    ratios = [ratio for ratio, _ in groupby(ratios)]
    return spearmanr(ratios, range(len(ratios))).statistic if len(ratios) > 1 else 0


@given(SEEDS, st.booleans())
def test_continuous_metrics_match_scikit_learn(seed, weighted):
    rng = np.random.default_rng(seed)
    observed = rng.gamma(2, size=40)
    raw = np.log1p(observed) + rng.normal(0, 0.4, 40)
    units, w = np.expm1(raw).clip(0, 5), rng.random(40) if weighted else None
    assert skill("continuous", observed, raw, w, transform="log1p", clip=(0, 5)) == pytest.approx(
        {
            "ccc": lins_ccc(observed, units, w),
            "rmse": sk.root_mean_squared_error(observed, units, sample_weight=w),
            "mae": sk.mean_absolute_error(observed, units, sample_weight=w),
            "r2": sk.r2_score(observed, units, sample_weight=w),
            "rmse_transform": sk.root_mean_squared_error(np.log1p(observed), raw, sample_weight=w),
            "ccc_transform": lins_ccc(np.log1p(observed), raw, w),
            "r2_transform": sk.r2_score(np.log1p(observed), raw, sample_weight=w),
        }
    )


@given(SEEDS, st.booleans(), st.sampled_from([0, 1, 2, 9]), st.sampled_from(["f4", "f8"]))
def test_binary_metrics_match_scikit_learn_with_ties_and_saturation(seed, weighted, digits, dtype):
    rng = np.random.default_rng(seed)
    observed, chance = example("binary", rng, 50)
    chance, w = chance[:, 0].round(digits).astype(dtype), rng.random(50) if weighted else None
    false_alarms, hits, _ = sk.roc_curve(observed, chance, sample_weight=w)
    assert skill("binary", observed, chance, w) == pytest.approx(
        {
            "auc": sk.roc_auc_score(observed, chance, sample_weight=w),
            "log_loss": sk.log_loss(observed, chance, sample_weight=w),
            "brier": sk.brier_score_loss(observed, chance, sample_weight=w),
            "rmse": sk.root_mean_squared_error(observed, chance, sample_weight=w),
            "tss": (hits - false_alarms).max(),
            "boyce": boyce_by_loop(observed, chance, np.ones(50) if w is None else w),
            "average_precision": sk.average_precision_score(observed, chance, sample_weight=w),
        },
        rel=1e-5,
    )


def test_multiclass_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    (observed, chances), w = example("multiclass", rng, 50), rng.random(50)
    expected = {
        "log_loss": sk.log_loss(observed, chances, sample_weight=w),
        "accuracy": sk.accuracy_score(observed, chances.argmax(axis=1), sample_weight=w),
        "brier": sk.brier_score_loss(observed, chances, sample_weight=w),
    }
    assert skill("multiclass", observed, chances, w) == pytest.approx(expected)
    logits = np.log(chances) + 1000
    assert skill("multiclass", observed, logits, w, transform="logits") == pytest.approx(expected)


def test_float32_logits_do_not_saturate():
    logits = np.array([18, 20, 22, 24], np.float32)
    found = skill("binary", [0, 0, 1, 1], logits, transform="logits")
    assert found["auc"] == 1
    assert found["log_loss"] == pytest.approx(-np.log(expit([-18.0, -20, 22, 24])).mean())


def test_the_terms_of_the_tss_are_its_derivatives_by_each_weight():
    rng = np.random.default_rng(0)
    (observed, chance), weights = example("binary", rng, 40), rng.uniform(0.5, 2, 40)
    terms = tss_terms(Observations(observed, weights), chance.round(1))
    own, *nudged = (
        skill("binary", observed, chance.round(1), changed)["tss"]
        for changed in (weights, *(weights + 1e-6 * np.eye(40)))
    )
    np.testing.assert_allclose(terms, own + weights.sum() * (nudged - own) / 1e-6, atol=1e-5)


def test_constant_scores_have_no_skill():
    found = skill("binary", [0, 0, 0, 1], np.full(4, 0.3))
    of_rank = [found[name] for name in ("auc", "tss", "boyce", "average_precision")]
    assert of_rank == [0.5, 0, 0, 0.25]


def test_auc_of_negative_zero_and_of_scores_just_below_it():
    assert skill("binary", [0, 1], [0.0, -0.0])["auc"] == 0.5
    assert skill("binary", [0, 1], [-1e-9, 0.0])["auc"] == 1


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1e-4, 0), (1, 1e6)])
def test_ccc_of_the_worked_example(factor, offset):
    observed, predicted = np.array([[3, -0.5, 2, 7], [2.5, 0, 2, 8]]) * factor + offset
    assert skill("continuous", observed, predicted)["ccc"] == pytest.approx(0.9767892, abs=1e-7)
    assert skill("continuous", observed, np.full(4, 0.1))["ccc"] == 0


def test_weights_and_gaps_by_hand():
    observed = [[1, np.nan, np.nan], [2, 5, np.nan], [4, 7, np.nan], [9, 9, np.nan]]
    predicted = [[2.0, 0, 0], [2, 6, 0], [1, 9, 0], [0, 0, 0]]
    found = skill("continuous", observed, predicted, [1, 2, 3, 0])
    np.testing.assert_allclose(found["mae"], [(1 + 0 + 9) / 6, (2 + 6) / 5, np.nan])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [7, 201, 9001])
@pytest.mark.parametrize("weighted", [False, True])
def test_equal_predictions_get_equal_bits_wherever_they_stand(kind, size, weighted):
    rng = np.random.default_rng(size)
    observed, cases = example(kind, rng, size, (9,))
    weights = rng.random(size) if weighted else np.ones(size)
    scorer = Scorer(kind, built_in_metrics(kind), observed[:, None], weights, Scale())
    for batch in (cases, np.asfortranarray(cases), cases.astype(np.float32)):
        alone = np.stack([scorer(case.copy()) for case in batch], axis=1)
        np.testing.assert_array_equal(scorer(batch), alone)


@given(SEEDS, st.sampled_from(KINDS), st.booleans())
def test_the_jackknife_equals_scoring_what_is_left(seed, kind, weighted):
    rng = np.random.default_rng(seed)
    observed, predicted = example(kind, rng, 40)
    predicted = predicted.round(1).squeeze()[None]
    weights = rng.uniform(0.1, 1, 40) if weighted else np.ones(40)
    recipient, donor = rng.choice([0, 1, 2, 4, 5, 6], (2, 40))
    kept = [
        *((recipient != cluster) & (donor != cluster) for cluster in range(8)),
        *~np.eye(40, dtype=bool),
    ]
    fit = Fit(Jackknife(observed, weights, [(8, np.stack([recipient, donor]))]), predicted)
    for metric in built_in_metrics(kind):
        if metric.name == "tss":  # only to first order; see below
            continue
        if metric.name in ("boyce", "average_precision"):
            with pytest.raises(PatchimpError, match=f"No valid interval .* '{metric.name}'"):
                metric.formula(fit)
            continue
        naive = [metric.kernel(observed[k], predicted[:, k], weights[k])[0] for k in kept]
        np.testing.assert_allclose(metric.formula(fit), naive, atol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_jackknife_of_the_auc_holds_with_more_keys_than_fit_in_32_bits(weighted):
    size, n_clusters = 60_000, 40_000
    rng = np.random.default_rng(0)
    observed, chances = example("binary", rng, size)
    chances = chances[:, 0].round(2)
    weights = rng.uniform(0.1, 1, size) if weighted else np.ones(size)
    clusters = rng.integers(n_clusters, size=(2, size))
    clusters[0, :20_000] = n_clusters - 1
    jackknife = Jackknife(observed, weights, [(n_clusters, clusters)])
    kept = (clusters != n_clusters - 1).all(axis=0)
    expected = sk.roc_auc_score(observed[kept], chances[kept], sample_weight=weights[kept])
    assert jackknife.area_under_curve(chances)[n_clusters - 1] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ({"transform": "lop1p"}, "Did you mean 'log1p'"),
        ({"transform": np.log}, "pair of functions"),
        ({"clip": (3, 1)}, "low below high"),
    ],
)
def test_bad_scales(scale, message):
    with pytest.raises(PatchimpError, match=message):
        Scale(**scale)
