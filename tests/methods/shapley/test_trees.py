"""Sums of trees get exact values by default, at points."""

import lightgbm
import numpy as np
import pytest
import xgboost
from scipy.special import logit
from sklearn import ensemble
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import patchimp as pi
from patchimp._routes import exact_trees
from tests.routes.test_exact_trees import LIGHT, SMALL, enumerated_shares, survey

pytest.importorskip("numba")

GROUPS = {"bf": ["b", "f"], "cd": ["c", "d"]}
COLUMNS = {"a": (0,), "bf": (1, 5), "cd": (2, 3), "e": (4,)}


def by_definition(predict, rows, background):
    """Return the (feature, row, output) values of the features in `COLUMNS`."""
    return enumerated_shares(predict, rows, background, list(COLUMNS.values())).mean(axis=2)


def values_of(result, model=0, variable="attribution"):
    values = result[variable].isel(model=model).sel(feature=list(COLUMNS)).dropna("point").values
    return values.reshape(*values.shape[:2], -1)


def forest_on(table, target):
    return ensemble.RandomForestRegressor(**SMALL).fit(table, target)


@pytest.mark.parametrize("with_target", [False, True])
def test_a_small_run_is_exact_and_says_so(with_target):
    table, target = survey(60, gaps=0.1)
    model = make_pipeline(SimpleImputer(add_indicator=True), xgboost.XGBRegressor(**SMALL))
    model.fit(table, target)
    observed = target if with_target else None
    result = pi.importance(model, table, pi.Shapley(), groups=GROUPS, target=observed)
    wanted = by_definition(model.predict, table, table)
    np.testing.assert_allclose(values_of(result), wanted, atol=1e-5)
    assert result["exact"].item()
    assert result["route"].item() == "forest"
    assert not result["attribution_se"].any()
    sizes = pi.summary(result)["importance"][list(COLUMNS)]
    np.testing.assert_allclose(sizes, np.abs(wanted).mean(axis=(1, 2)), rtol=1e-5)
    caption = " ".join(text.get_text() for text in pi.plot(result).figure.findobj(is_text))
    assert "Shapley, exact." in " ".join(caption.split())


def is_text(artist):
    return hasattr(artist, "get_text")


def test_sage_is_that_of_the_sampled_values():
    table, target = survey(200)
    model, method = forest_on(table, target), pi.Shapley(draws=16, metric="mse")
    exact, sampled = (
        pi.importance(model, table, method, target=target, accelerate=accelerate)["sage"]
        for accelerate in (True, False)
    )
    by_feature = sampled.mean(["draw", "point"])
    np.testing.assert_allclose(
        exact.mean(["draw", "point"]), by_feature, atol=0.05 * by_feature.max().item()
    )


def test_each_fold_is_exact_against_the_points_of_all_folds():
    table, target = survey(45)
    fold = np.arange(45) % 3
    forests = [forest_on(table[fold != held], target[fold != held]) for held in range(3)]
    models = [pi.Model(forest, train=fold != held) for held, forest in enumerate(forests)]
    result = pi.importance(models, table, pi.Shapley(), groups=GROUPS)
    for held, forest in enumerate(forests):
        wanted = by_definition(forest.predict, table[fold == held], table)
        np.testing.assert_allclose(values_of(result, held), wanted, atol=1e-6)
    assert np.isfinite(pi.summary(result, ci=0.9).filter(like="ci_")).all(axis=None)


def test_a_forest_beside_another_model_and_with_some_features_chosen(tmp_path):
    table, target = survey(40)
    forest, other = forest_on(table, target), KNeighborsRegressor().fit(*survey(seed=1))
    options = {"groups": GROUPS, "features": ["cd", "e"]}
    both = pi.importance([other, forest], table, pi.Shapley(), out=tmp_path / "r.zarr", **options)
    alone = pi.importance(other, table, pi.Shapley(), **options)
    assert both["exact"].values.tolist() == [False, True]
    np.testing.assert_allclose(both["attribution"][0], alone["attribution"][0], atol=1e-12)
    wanted = by_definition(forest.predict, table, table)[2:, :, 0]
    np.testing.assert_allclose(both["attribution"][1].sel(feature=["cd", "e"]), wanted, atol=1e-6)


def test_each_class_of_a_forest_is_exact():
    table, target = survey(40)
    model = ensemble.RandomForestClassifier(**SMALL).fit(table, np.digitize(target, [0, 2]))
    result = pi.importance(model, table, pi.Shapley(), groups=GROUPS)
    wanted = by_definition(model.predict_proba, table, table)
    np.testing.assert_allclose(values_of(result), wanted, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBClassifier(**SMALL),
        lightgbm.LGBMClassifier(**LIGHT, sigmoid=0.7),
        lightgbm.LGBMClassifier(**LIGHT, boosting_type="rf", subsample=0.7, subsample_freq=1),
        ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=2),
        ensemble.GradientBoostingClassifier(n_estimators=3, loss="exponential"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_boosted_classifier_is_exact_in_logits(model):
    table, target = survey(50)
    model = clone(model).fit(table, target > 1)
    result = pi.importance(model, table, pi.Shapley(scale="logit"), groups=GROUPS)
    wanted = by_definition(lambda rows: logit(model.predict_proba(rows)[:, 1]), table, table)
    np.testing.assert_allclose(values_of(result), wanted, atol=1e-5)
    assert result["exact"].item()


@pytest.mark.parametrize(("scale", "clip"), [("model", None), ("logit", (0.3, 0.7))])
def test_what_is_no_sum_of_leaves_is_sampled_and_adds_up(scale, clip):
    table, target = survey(50)
    model = pi.Model(xgboost.XGBClassifier(**SMALL).fit(table, target > 1), clip=clip)
    result = pi.importance(model, table, pi.Shapley(scale=scale), accelerate="always")
    assert "exact" not in result
    total = result["attribution"].sum("feature") + result["mean_prediction"]
    np.testing.assert_allclose(total, result["baseline_prediction"], atol=1e-5)


def test_a_cut_forest_has_no_bias_and_knows_its_error(monkeypatch):
    monkeypatch.setattr(exact_trees, "_TABLE_BYTES_OF_A_MODEL", 1000)
    table, target = survey(60)
    forest = forest_on(table, target)
    results = [
        pi.importance(forest, table, pi.Shapley(seed=seed), groups=GROUPS) for seed in range(16)
    ]
    assert not results[0]["exact"].item()
    errors = [values_of(result) for result in results] - by_definition(forest.predict, table, table)
    claimed = [values_of(result, variable="attribution_se") for result in results]
    assert errors.std() == pytest.approx(np.sqrt(np.mean(np.square(claimed))), rel=0.15)
    assert errors.mean(axis=0).std() < 1.3 * errors.std() / np.sqrt(len(results))


def test_intervals_allow_for_the_background_of_an_interaction():
    """Where `a` switches `b` on, the share of such points in the background sets `b`'s size."""
    table, _ = survey(1500)
    table = table[["a", "b"]].assign(a=np.random.default_rng(1).normal(size=len(table)))
    model = lightgbm.LGBMRegressor(**LIGHT | {"n_estimators": 1, "learning_rate": 1})
    model.fit(table, (table["a"] > 0) * np.sign(table["b"] + 0.05))
    size = 300
    result = pi.importance(model, table[:size], pi.Shapley())
    low, high = pi.summary(result, ci=0.95).loc["b", ["ci_low", "ci_high"]]
    # The size is the mean of (switch + the background's mean switch) / 2, or the mean switch.
    standard_error = (table["a"][:size] > 0).std() / np.sqrt(size)
    assert (high - low) / 2 == pytest.approx(1.96 * standard_error, rel=0.2)
