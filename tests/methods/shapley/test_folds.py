"""Fold models that really differ, each measured from the points of all folds."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.ensemble import RandomForestRegressor

import patchimp as pi
from benchmarks.convergence import relative_error
from patchimp._engine.points import sizing
from tests.methods.shapley.enumeration import enumerated

pytestmark = pytest.mark.slow

BY_FEATURE = ["attribution", "attribution_se", "absolute_attribution", "sage"]


def regional_sample(size, folds):
    """Return five layers, of which the first two follow the folds, and each point's fold."""
    random = np.random.default_rng(0)
    layers = random.normal(size=(size, 5))
    layers[:, 0].sort()
    layers[:, 1] = 0.8 * layers[:, 0] + 0.6 * layers[:, 1]
    return layers, np.arange(size) * folds // size


def formula_of(fold):
    """Each fold has other strengths, and only the first uses the last layer."""

    def formula(layers):
        a, b, c, d, e = layers.T
        shared = (2 - fold / 2) * a + (1 + fold / 3) * a * b + np.tanh(a * c + d)
        return shared + (e if fold == 0 else 0)

    return formula


def in_folds(models, fold_of_point):
    return [pi.Model(model, rows=fold_of_point == fold) for fold, model in enumerate(models)]


def enumerated_in_folds(functions, layers, observed, fold_of_point):
    """Return the (feature, point) values and terms of SAGE, each by the point's own model."""
    by_fold = np.array([enumerated(function, layers, observed) for function in functions])[..., 0]
    return np.moveaxis(by_fold[fold_of_point, :, :, np.arange(len(layers))], 0, -1)


@pytest.fixture(scope="module")
def survey():
    layers, fold_of_point = regional_sample(60, folds=5)
    functions = [formula_of(fold) for fold in range(5)]
    observed = formula_of(2)(layers)
    truth = enumerated_in_folds(functions, layers, observed, fold_of_point)
    return in_folds(functions, fold_of_point), layers, observed, truth


def test_values_and_sage_converge_to_enumeration(survey):
    models, layers, observed, (values, sage) = survey
    result = pi.importance(models, layers, pi.Shapley(draws=300), target=observed)
    estimated = result[BY_FEATURE].mean("model")
    stated_error = np.linalg.norm(estimated["attribution_se"]) / np.linalg.norm(values)
    assert relative_error(estimated["attribution"].values, values) < 1.3 * stated_error < 0.04
    by_draw = estimated["sage"].mean("point").values
    misses = np.abs(by_draw.mean(axis=1) - sage.mean(axis=1))
    assert (misses < 3 * by_draw.std(axis=1) / np.sqrt(300)).all()
    assert misses.max() < 0.03 * sage.mean(axis=1).max()


def test_few_draws_have_no_bias_and_know_their_error(survey):
    models, layers, _, (values, _) = survey
    results = [pi.importance(models, layers, pi.Shapley(seed=seed)) for seed in range(30)]
    by_seed = xr.concat([result[BY_FEATURE[:2]].mean("model") for result in results], "seed")
    misses = by_seed["attribution"].values - values
    typical_miss = np.sqrt(np.square(misses).mean())
    assert np.sqrt(np.square(misses.mean(axis=0)).mean()) < 1.2 * typical_miss / np.sqrt(30)
    assert np.sqrt(np.square(by_seed["attribution_se"]).mean()) == pytest.approx(typical_miss, 0.15)


def test_each_point_s_values_add_up_from_its_own_model_s_mean_over_all_points(survey):
    models, layers, observed, _ = survey
    result = pi.importance(models, layers, pi.Shapley(draws=2), target=observed)
    for fold, model in enumerate(models):
        predicted, of_fold = formula_of(fold)(layers), result.isel(model=fold)
        mean, of_points = predicted.mean(), of_fold.isel(point=model.rows)
        assert of_fold["mean_prediction"] == pytest.approx(mean)
        sums = of_points["attribution"].sum("feature")
        np.testing.assert_allclose(sums, (predicted - mean)[model.rows], atol=1e-8)
        gain = (observed - mean) ** 2 - (observed - predicted) ** 2
        sage = of_points["sage"].sum("feature").mean("draw")
        np.testing.assert_allclose(sage, gain[model.rows], atol=1e-6)
        assert (of_points["attribution"][-1] == 0).all() == (fold > 0)
        assert of_fold[BY_FEATURE].isel(point=~model.rows).isnull().all().to_array().all()


@pytest.mark.parametrize("folds", [2, 10, 50])
def test_additive_models_are_exact_however_many_folds(folds):
    layers, fold_of_point = regional_sample(100, folds)
    slopes = np.random.default_rng(1).normal(size=(folds, 5))
    models = in_folds([lambda x, s=s: x**2 @ s for s in slopes], fold_of_point)
    result = pi.importance(models, layers, pi.Shapley(draws=2))
    expected = (layers**2 - (layers**2).mean(axis=0)) * slopes[fold_of_point]
    np.testing.assert_allclose(result["attribution"].mean("model").T, expected, atol=1e-7)


def test_forests_in_five_regions_agree_with_shap():
    pytest.importorskip("numba")
    shap = pytest.importorskip("shap")
    layers, fold_of_point = regional_sample(100, folds=5)
    forests, by_shap = [], np.empty_like(layers)
    for fold in range(5):
        is_scored = fold_of_point == fold
        forest = RandomForestRegressor(5, max_depth=5, random_state=fold)
        forests.append(forest.fit(layers[~is_scored], formula_of(0)(layers[~is_scored])))
        explainer = shap.TreeExplainer(forest, layers, feature_perturbation="interventional")
        by_shap[is_scored] = explainer(layers[is_scored], check_additivity=False).values
    models = in_folds(forests, fold_of_point)
    result = pi.importance(models, layers, pi.Shapley(draws=100), accelerate="always")
    assert relative_error(pi.to_explanation(result).values, by_shap) < 0.04


def test_gradients_of_products_are_their_shapley_values():
    torch = pytest.importorskip("torch")

    class Product(torch.nn.Module):
        def __init__(self, strength):
            super().__init__()
            self.strength = strength

        def forward(self, layers):
            return self.strength * layers[:, 0] * layers[:, 1] + layers[:, 2]

    layers, fold_of_point = regional_sample(45, folds=3)
    layers, networks = layers.astype(np.float32), [Product(strength) for strength in (1, -2, 3)]
    functions = [network.forward for network in networks]
    values, _ = enumerated_in_folds(functions, layers, layers[:, 0], fold_of_point)
    method = pi.Shapley(draws=100, estimator="gradients")
    result = pi.importance(in_folds(networks, fold_of_point), layers, method)
    assert relative_error(result["attribution"].mean("model").values, values) < 0.05
    assert np.abs(result["attribution_gap"]).max() < 1e-4


@pytest.mark.parametrize("way", ["small tasks", "out", "lazy"])
def test_the_way_of_running_changes_nothing(survey, way, monkeypatch, tmp_path):
    models, layers, observed, _ = survey
    whole = pi.importance(models, layers, pi.Shapley(draws=3), target=observed)
    if way == "small tasks":
        monkeypatch.setattr(sizing, "BATCH_BYTES", 3000)
        monkeypatch.setattr(sizing, "TASK_BYTES", 5000)
    options = {"out": {"out": tmp_path / "out"}, "lazy": {"compute": False}}.get(way, {})
    result = pi.importance(models, layers, pi.Shapley(draws=3), target=observed, **options)
    xr.testing.assert_allclose(result[BY_FEATURE].compute(), whole[BY_FEATURE], atol=1e-6)


def test_a_fold_skips_most_pairs_of_other_folds_and_the_estimate_knows():
    layers, fold_of_point = regional_sample(2000, folds=10)
    predicted_rows = []

    def counted(rows):
        predicted_rows.append(len(rows))
        return rows.sum(axis=1)

    models = in_folds([counted] * 10, fold_of_point)
    estimated = pi.estimate(models, layers, pi.Shapley()).predictions
    predicted_rows.clear()
    pi.importance(models, layers, pi.Shapley())
    assert sum(predicted_rows) == pytest.approx(estimated, rel=0.06)
    assert estimated < 0.3 * 10 * pi.estimate(counted, layers, pi.Shapley()).predictions


@pytest.mark.filterwarnings("ignore:The points lie in only")
def test_an_interval_is_that_of_running_again_without_each_cluster():
    """A region's mean size hangs on the background, which lies mostly in the other folds."""
    layers, fold_of_point = regional_sample(300, folds=3)
    table = pd.DataFrame(layers[:, :2], columns=["a", "b"]).assign(fold=fold_of_point)
    table["site"] = np.arange(300) // 10
    models = [
        pi.Model(lambda rows: rows["a"], pi.Inputs(["a", "b"], layout="table"), rows={"fold": fold})
        for fold in range(3)
    ]

    def size_in_first_fold(rows):
        return (rows["a"] - rows["a"].mean())[rows["fold"] == 0].abs().mean()

    without = [size_in_first_fold(table[table["site"] != site]) for site in range(30)]
    result = pi.importance(models, table, pi.Shapley())
    row = pi.summary(result, by="fold", ci=0.95, clusters="site").loc[(0, "a")]
    assert row["importance"] == pytest.approx(size_in_first_fold(table))
    margin = 2.05 * np.sqrt(29 * np.var(without))
    assert row["ci_high"] - row["importance"] == pytest.approx(margin, rel=0.15)
    with pytest.raises(pi.PatchimpError, match="every fold"):
        pi.summary(result.isel(model=0), ci=0.95)


@pytest.mark.parametrize("metric", ["attribution", "mse"])
def test_folds_with_backgrounds_of_their_own_still_get_their_interval(metric):
    """Releases up to 0.2 saved such results. Here each fold is first run as its own family."""
    layers = np.random.default_rng(0).normal(size=(200, 2))
    halves = {str(half): pi.Model(lambda x: x[:, 0], rows=range(half, 200, 2)) for half in (0, 1)}
    families = {name: [model] for name, model in halves.items()}
    result = pi.importance(families, layers, pi.Shapley(), target=layers[:, 0])
    apart = pi.summary(result, metric=metric, ci=0.95).xs("x0", level="feature")
    together = pi.summary(result.drop_vars("family"), metric=metric, ci=0.95).loc["x0"]
    assert together["importance"] == pytest.approx(apart["importance"].mean())
    margin = np.linalg.norm(apart["ci_high"] - apart["importance"]) / 2
    assert together["ci_high"] - together["importance"] == pytest.approx(margin, rel=0.05)
