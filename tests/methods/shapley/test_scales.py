"""Values on each scale, against enumeration of the rescaled predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import patchimp as pi
from benchmarks.convergence import relative_error
from tests.maps.support import cell_store, grid_of, noise
from tests.methods.shapley.enumeration import enumerated

LAYERS = np.random.default_rng(0).normal(size=(200, 4))
SIGNAL = LAYERS @ [1.0, -0.5, 0.3, 0] + 0.5 * LAYERS[:, 0] * LAYERS[:, 3]
POINTS = LAYERS[:16]


def explained(model, scale, draws=300, **options):
    method = pi.Shapley(scale=scale, draws=draws)
    return pi.importance(model, POINTS, method, accelerate="always", **options).isel(model=0)


def assert_is_enumeration(result, rescaled):
    values = enumerated(rescaled, POINTS, rescaled(POINTS))[0].squeeze()
    assert relative_error(result["attribution"].values, values) < 0.04
    from_mean = rescaled(POINTS) - rescaled(POINTS).mean(axis=0)
    np.testing.assert_allclose(result["attribution"].sum("feature"), from_mean, atol=1e-5)
    np.testing.assert_allclose(result["baseline_prediction"], rescaled(POINTS), atol=1e-5)


def network():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    net.requires_grad_(False)[2].weight *= 5
    return net, lambda rows: net(torch.tensor(rows).float()).numpy()[:, 0]


def fitted(estimator):
    return estimator.fit(LAYERS, SIGNAL), estimator.predict


ROUTES = {
    "direct": lambda: (lambda rows: rows[:, 0] - rows[:, 1],) * 2,
    "linear": lambda: fitted(LinearRegression()),
    "forest": lambda: fitted(RandomForestRegressor(3, max_depth=5, random_state=0)),
    "first_layer": network,
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_each_prediction_is_back_transformed_and_clipped_on_every_route(route):
    if route == "forest":
        pytest.importorskip("numba")
    predictor, predict = ROUTES[route]()
    model = pi.Model(predictor, transform="log", clip=(None, 3), expected=predict(POINTS))
    observed = np.exp(SIGNAL[:16])
    result = explained(model, "target", target=observed)

    def in_units(rows):
        return np.exp(predict(rows)).clip(max=3)

    assert result["route"] == route
    assert_is_enumeration(result, in_units)
    predicted = in_units(POINTS)
    gain = (observed - predicted.mean()) ** 2 - (observed - predicted) ** 2
    np.testing.assert_allclose(result["sage"].sum("feature").mean("draw"), gain, atol=1e-4)


def test_a_logistic_regression_s_logits_are_its_linear_terms():
    classes = SIGNAL > 0
    model = LogisticRegression().fit(LAYERS, classes)
    result = explained(model, "logit", draws=2, target=classes[:16])
    terms = model.coef_ * (POINTS - POINTS.mean(axis=0))
    np.testing.assert_allclose(result["attribution"].T, terms, atol=1e-7)
    # SAGE is still the Brier score's.
    as_probabilities = explained(model, "model", draws=2, target=classes[:16])
    np.testing.assert_allclose(result["sage"], as_probabilities["sage"], atol=1e-7)
    assert "the logit of" in pi.plot(result, kind="bar", ci=None).get_xlabel()


def test_a_boosted_classifier_s_logits_are_its_margins():
    pytest.importorskip("numba")
    model = GradientBoostingClassifier(n_estimators=10).fit(LAYERS, SIGNAL > 0)
    assert_is_enumeration(explained(model, "logit"), model.decision_function)


@pytest.mark.parametrize(("scale", "link"), [("target", lambda p: p), ("logit", logit)])
def test_each_of_three_classes_has_its_probability_or_its_log_odds(scale, link):
    def logits(rows):
        return np.column_stack([rows[:, 0] * rows[:, 1], rows[:, 2], rows[:, 3]])

    model, classes = pi.Model(logits, transform="logits"), np.arange(16) % 3
    result = explained(model, scale, target=classes)
    assert_is_enumeration(result, lambda rows: link(softmax(logits(rows), axis=1)))
    on_own_scale = explained(model, "model", target=classes)
    np.testing.assert_allclose(result["sage"], on_own_scale["sage"], atol=1e-7)


def test_models_with_other_transforms_are_ranked_together_in_the_target_s_units():
    in_logs = pi.Model(lambda rows: rows[:, 0], transform="log")
    result = pi.importance([in_logs, lambda x: np.exp(x[:, 0])], POINTS, pi.Shapley(scale="target"))
    table, in_units = pi.summary(result), np.exp(POINTS[:, 0])
    assert table["importance"]["x0"] == pytest.approx(np.abs(in_units - in_units.mean()).mean())


@pytest.mark.parametrize(("scale", "link"), [("target", expit), ("logit", lambda logits: logits)])
def test_a_map_is_on_the_scale(scale, link):
    rasters = grid_of(a=noise(0, 15, 15), b=noise(1, 15, 15))
    store, inputs = cell_store(rasters), pi.Inputs([1], layout="table")
    models = [
        pi.Model(lambda table: table["a"], inputs, transform="logits"),
        pi.Model(lambda table: expit(table["a"]), inputs, classes=[0, 1]),
    ]
    maps = pi.map_attribution(models, store, rasters, pi.Shapley(scale=scale))
    expected = link(rasters["a"].values) - link(store["patches"].values[:, 0]).mean()
    np.testing.assert_allclose(maps["attribution"].sel(feature="a"), expected, atol=1e-4)
    np.testing.assert_allclose(maps["prediction"], expit(rasters["a"].values), atol=1e-6)


def test_certainty_is_warned_of_and_a_clip_bounds_it():
    def sure(rows):
        return (rows[:, 0] > 0) * 1.0

    with pytest.warns(pi.PatchimpWarning, match=r"taken as ±16.*clip"):
        explained(sure, "logit", draws=2)
    result = explained(pi.Model(sure, clip=(0.01, 0.99)), "logit", draws=2)
    assert np.ptp(result["attribution"].values[0]) == pytest.approx(2 * logit(0.99))


def test_a_scale_that_has_no_meaning_is_refused():
    with pytest.raises(pi.PatchimpError, match="Unknown scale 'log'"):
        pi.Shapley(scale="log")
    with pytest.raises(pi.PatchimpError, match="needs probabilities"):
        explained(lambda rows: rows[:, 0], "logit")
    with pytest.raises(pi.PatchimpError, match="scores have no other scale"):
        explained(pi.Model(lambda rows: rows[:, 0], transform="scores"), "target")
    method = pi.Shapley(estimator="gradients", scale="target")
    with pytest.raises(pi.PatchimpError, match="Use estimator='swaps'"):
        pi.importance(pi.Model(network()[0], transform="log"), POINTS, method)


def test_tables_and_captions_give_the_relative_error():
    table = pd.DataFrame(LAYERS[:60, :3], columns=list("abc"))
    result = pi.importance(lambda t: t["a"] * t["b"] + t["c"], table, pi.Shapley())
    values = enumerated(lambda x: x[:, 0] * x[:, 1] + x[:, 2], table.values, table["a"].values)[0]
    true_error = relative_error(result["attribution"].values[0, 0], values[0, :, 0])
    stated = pi.summary(result)["relative_error"]
    assert stated["a"] == pytest.approx(true_error, rel=0.3)
    assert stated["c"] < 1e-8

    overall = np.linalg.norm(result["attribution_se"]) / np.linalg.norm(result["attribution"])
    caption = " ".join(" ".join(text.get_text() for text in pi.plot(result).texts).split())
    assert f"Relative error of the values: {overall:.0%}." in caption
