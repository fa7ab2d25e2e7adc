"""Shapley values and SAGE against enumeration, closed forms and shap."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import patchimp as pi
from benchmarks.convergence import relative_error
from simulations import shapley_coverage
from tests.methods.shapley.enumeration import enumerated


def formula(x):
    """The last of the eight features is not used."""
    a, b, c, d, e, f, g, _ = x.T
    return a + np.tanh(b + c - d) + 0.5 * np.tanh(a) * e + np.maximum(f, g)


def sample(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 8)) + 0.7 * rng.normal(size=(rows, 1))
    return x, formula(x) + 0.3 * rng.normal(size=rows)


def explained(model, x, draws=8, metric=None, **options):
    method = pi.Shapley(draws=draws, metric=metric)
    return pi.importance(model, x, method, accelerate="always", **options).isel(model=0)


def assert_within_error(result, values):
    standard = np.linalg.norm(result["attribution_se"]) / np.linalg.norm(values)
    assert relative_error(result["attribution"].values, values) < 1.5 * standard + 1e-9 < 0.07


def fitted(model, of_classes=False):
    x, y = sample(300, seed=1)
    x[:, -1] = 0
    model.fit(x, y > 0.5 if of_classes else y)
    return model, (lambda x: model.predict_proba(x)[:, 1]) if of_classes else model.predict


ROUTES = {
    "direct": lambda: (formula, formula),
    "forest": lambda: fitted(RandomForestRegressor(4, max_depth=6, random_state=0)),
    "forest of classes": lambda: fitted(GradientBoostingClassifier(n_estimators=10), True),
    "linear": lambda: fitted(LinearRegression()),
    "linear of classes": lambda: fitted(LogisticRegression(), True),
}


@pytest.mark.parametrize("route", ROUTES)
def test_values_and_sage_converge_to_enumeration(route):
    if "forest" in route:
        pytest.importorskip("numba")
    (model, predict), (x, y) = ROUTES[route](), sample(16)
    y = y > 0.5 if "classes" in route else y
    values, sage = (own[..., 0] for own in enumerated(predict, x, y))
    result = explained(model, x, draws=600, target=y)
    assert result["route"].item() == route.split()[0]
    assert_within_error(result, values)
    for name, terms in (("sage", sage), ("absolute_attribution", np.abs(values))):
        by_draw = result[name].mean("point").values
        misses = np.abs(by_draw.mean(axis=1) - terms.mean(axis=1))
        assert (misses <= 3.5 * by_draw.std(axis=1) / 600**0.5 + 1e-9).all()
        assert misses.max() < 0.04 * terms.mean(axis=1).max()

    for own in (result, explained(model, x, draws=2, target=y)):
        np.testing.assert_allclose(own["mean_prediction"], predict(x).mean())
        np.testing.assert_allclose(
            own["attribution"].sum("feature"), predict(x) - predict(x).mean(), atol=1e-9
        )
        gain = (y - predict(x).mean()) ** 2 - (y - predict(x)) ** 2
        np.testing.assert_allclose(own["sage"].sum("feature").mean("draw"), gain, atol=1e-8)
        for name in ("attribution", "attribution_se", "absolute_attribution", "sage"):
            assert (own[name][-1] == 0).all()


@pytest.mark.parametrize(("draws", "accelerate"), [(2, False), (2, "always"), (5, "always")])
def test_a_linear_model_gives_its_closed_form(draws, accelerate):
    (model, _), (x, _) = fitted(LinearRegression()), sample(500)
    result = pi.importance(model, x, pi.Shapley(draws=draws), accelerate=accelerate)
    expected = (model.coef_ * (x - x.mean(axis=0))).T
    np.testing.assert_allclose(result["attribution"][0], expected, atol=1e-8)
    assert result["attribution_se"].max() < 1e-8
    assert "sage" not in result


def test_trees_agree_with_shap():
    pytest.importorskip("numba")
    shap = pytest.importorskip("shap")
    (model, _), (x, _) = ROUTES["forest"](), sample(40)
    theirs = shap.TreeExplainer(model, x, feature_perturbation="interventional")
    assert relative_error(explained(model, x, 400)["attribution"].T, theirs(x).values) < 0.015
    # Two points meet every donor at once.
    theirs = shap.TreeExplainer(model, x[:2], feature_perturbation="interventional")
    found = explained(model, x[:2], draws=2)["attribution"].T
    np.testing.assert_allclose(found, theirs(x[:2]).values, atol=1e-6)


@pytest.mark.parametrize("features", [1, 2, 3])
def test_few_features_are_enumerated(features):
    def product(x):
        return np.exp(x.prod(axis=1))

    x, y = sample(2)
    values, sage = enumerated(product, x[:, :features], y)
    result = explained(product, x[:, :features], draws=2, target=y)
    np.testing.assert_allclose(result["attribution"], values[..., 0])
    np.testing.assert_allclose(result["sage"].mean("draw"), sage[..., 0])


@pytest.mark.parametrize("features", [3, 8])
def test_rounding_by_place_in_the_batch_gives_an_unused_feature_nothing(features):
    def uneven(x):
        return x[:, 0] * x[:, 1] + 1e-13 * np.arange(len(x))

    result = explained(uneven, sample(20)[0][:, :features], draws=12)
    assert (result["attribution"][2:] == 0).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_logits_are_explained_as_they_are_and_scored_as_probabilities(classes):
    def logits(x):
        return np.column_stack([x[:, 0] * x[:, 1], x[:, 2] - x[:, 3], x[:, 0]])[
            :, : 2 * classes - 3
        ]

    def probabilities(x):
        return expit(logits(x)) if classes == 2 else softmax(logits(x), axis=1)

    x, y = sample(15)[0][:, :4], np.arange(15) % classes
    truth = y if classes == 2 else np.eye(3)[y]
    result = explained(pi.Model(logits, transform="logits"), x, 600, "brier", target=y)
    assert_within_error(result, enumerated(logits, x, truth)[0].squeeze())
    sage = enumerated(probabilities, x, truth)[1].sum(axis=2).mean(axis=1)
    assert relative_error(result["sage"].mean(["draw", "point"]).values, sage) < 0.03
    assert result.attrs["ranked_by"] == "brier"


def test_intervals_cover():
    model, table = shapley_coverage.cases(np.random.default_rng(0))["profiles and weights"]
    covered = shapley_coverage.coverage(model, table[:60], runs=40, draws=8)
    assert ((covered > 0.9) & (covered < 0.98)).all(), covered
