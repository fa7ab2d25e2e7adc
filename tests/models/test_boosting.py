"""XGBoost and LightGBM on both routes, against a naive loop."""

import pickle

import cloudpickle
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.special import softmax
from sklearn.model_selection import GridSearchCV

import patchimp as pi
from patchimp._inputs.pool import Feed
from patchimp._models.adapters import adapt
from tests.models.tables import NUMBERS, assert_matches_loop, route_for

QUIET = {"verbose": -1, "n_jobs": 1}
WRAPPERS = [
    xgboost.XGBRegressor(n_estimators=8, n_jobs=1),
    lightgbm.LGBMRegressor(n_estimators=20, **QUIET),
]


@pytest.fixture(params=["direct", "forest"])
def check(request):
    """Runs a model on one route, and compares it with a loop over its own ``predict``."""
    if request.param == "forest":
        pytest.importorskip("numba")

    def check(model, table, target, predict, features=NUMBERS):
        accelerate = request.param == "forest" and "always"
        result = pi.permutation_importance(
            model, table, target=target, draws=2, accelerate=accelerate
        )
        assert result["route"].item() == request.param
        assert_matches_loop(result, table, lambda rows: predict(rows[features]), features, 1e-5)

    return check


@pytest.mark.parametrize("model", WRAPPERS, ids=["xgboost", "lightgbm"])
@pytest.mark.filterwarnings("error:.*feature names")
def test_names_with_spaces_no_names_and_numbers_for_names(model, check, train, test):
    model.fit(train[NUMBERS], train["carbon"])
    check(model, test[test.columns[::-1]], "carbon", model.predict)

    search = GridSearchCV(model, {}, cv=2).fit(train[NUMBERS], train["carbon"])
    check(search, test, "carbon", search.predict)

    model.fit(train[NUMBERS].to_numpy(), train["carbon"])
    check(model, test[[*NUMBERS, "carbon"]], "carbon", lambda rows: model.predict(rows.to_numpy()))

    numbers = dict(zip(NUMBERS, [3, 0, 1, 2], strict=True))
    model.fit(train[NUMBERS].rename(columns=numbers), train["carbon"])
    numbered = test[test.columns[::-1]].rename(columns=numbers)
    result = pi.permutation_importance(model, numbered, target="carbon")
    wanted = model.predict(numbered[[3, 0, 1, 2]])
    np.testing.assert_allclose(result["baseline_prediction"].squeeze(), wanted, rtol=1e-5)


def test_early_stopping(check, train, test):
    fitted_on, watched = (train[NUMBERS], train["carbon"]), (test[NUMBERS], test["carbon"])
    extreme = xgboost.XGBRegressor(learning_rate=0.8, early_stopping_rounds=4, n_jobs=1)
    extreme.fit(*fitted_on, eval_set=[watched], verbose=False)
    booster = extreme.get_booster()
    assert extreme.best_iteration + 1 < booster.num_boosted_rounds()
    check(extreme, test, "carbon", extreme.predict)
    check(booster, test, "carbon", booster.inplace_predict)

    light = lightgbm.train(
        {"learning_rate": 0.8} | QUIET,
        lightgbm.Dataset(*fitted_on),
        valid_sets=[lightgbm.Dataset(*watched)],
        callbacks=[lightgbm.early_stopping(4, verbose=False)],
        keep_training_booster=True,
    )
    assert light.best_iteration < light.current_iteration()
    check(light, test, "carbon", light.predict)


def test_boosters_give_probabilities_of_numbered_classes(check, train, test):
    codes = {"poor": 0, "fair": 1, "good": 2}
    labels, test = train["drainage"].map(codes), test.assign(drainage=test["drainage"].map(codes))
    settings = {"objective": "multi:softmax", "num_class": 3, "nthread": 1}
    extreme = xgboost.train(settings, xgboost.DMatrix(train[NUMBERS], labels), 4)

    def probabilities(rows):
        return softmax(extreme.inplace_predict(rows, predict_type="margin"), axis=1)

    check(extreme, test, "drainage", probabilities)
    settings = {"objective": "multiclass", "num_class": 3} | QUIET
    light = lightgbm.train(settings, lightgbm.Dataset(train[NUMBERS], labels), 8)
    check(light, test, "drainage", light.predict)


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True),
        lightgbm.LGBMClassifier(n_estimators=15, min_data_per_group=5, **QUIET),
    ],
    ids=["xgboost", "lightgbm"],
)
def test_categorical_columns(model, check, train, test):
    names = [*NUMBERS, "geology"]
    train = train.astype({"geology": "category"})
    test = test.astype({"geology": pd.CategoricalDtype(["till", "clay", "sand"])})
    model.fit(train[names], train["present"])
    check(model, test, "present", lambda rows: model.predict_proba(rows)[:, 1], names)


def test_predict_kwargs_choose_the_rounds(train, test):
    for model, rounds in zip(
        WRAPPERS, [{"iteration_range": (0, 5)}, {"num_iteration": 12}], strict=True
    ):
        model.fit(train[NUMBERS], train["carbon"])
        result = pi.permutation_importance(
            pi.Model(model, predict_kwargs=rounds), test, target="carbon", accelerate="always"
        )
        wanted = model.predict(test[NUMBERS], **rounds)
        np.testing.assert_allclose(result["baseline_prediction"].squeeze(), wanted, rtol=1e-6)


@pytest.mark.parametrize("model", WRAPPERS, ids=["xgboost", "lightgbm"])
def test_the_adapter_travels_and_keeps_its_digest(model, train):
    adapter = adapt(model.fit(train[NUMBERS], train["carbon"]), None, {})
    reloaded, digest = pickle.loads(cloudpickle.dumps(adapter)), adapter.weights_digest()
    np.testing.assert_array_equal(reloaded(train[NUMBERS]), model.predict(train[NUMBERS]))
    refitted = adapt(model.fit(train[NUMBERS], -train["carbon"]), None, {})
    assert reloaded.weights_digest() == digest != refitted.weights_digest()


def test_the_users_booster_keeps_its_threads(train):
    model = xgboost.XGBRegressor(n_estimators=1, n_jobs=2).fit(train[NUMBERS], train["carbon"])
    assert '"nthread":"1"' in adapt(model, None, {}).predictor.get_booster().save_config()
    assert '"nthread":"2"' in model.get_booster().save_config()


@pytest.mark.parametrize("model", [xgboost.XGBClassifier(), lightgbm.LGBMClassifier()])
def test_an_unfitted_model_is_refused(model, test):
    with pytest.raises(pi.PatchimpError, match="has not been fitted"):
        pi.permutation_importance(model, test, target="present")


def test_lightgbm_rounds_the_large_integers_of_an_array():
    pytest.importorskip("numba")
    x = 2**26 + np.random.default_rng(0).integers(0, 40, (300, 2))
    y = x[:, 0] % 40.0
    model = lightgbm.LGBMRegressor(n_estimators=20, min_child_samples=2, **QUIET)
    model.fit(x.astype(float), y)
    block = Feed((x,), (1,), np.zeros((1, len(x)), int))
    found = route_for(model, x).predict(block, lambda _: None).baseline[:, 0]
    np.testing.assert_allclose(found, model.predict(x))


def test_quantiles_that_cross_come_as_xgboost_gives_them(train, test):
    pytest.importorskip("numba")
    model = xgboost.XGBRegressor(
        objective="reg:quantileerror", quantile_alpha=[0.45, 0.5, 0.55], n_estimators=8, n_jobs=1
    ).fit(train[NUMBERS], train["carbon"])
    table = test[NUMBERS]
    block = Feed((table,), (1,), np.zeros((1, len(table)), int))
    found = route_for(model, table).predict(block, lambda _: None).baseline
    np.testing.assert_allclose(found, model.predict(table), atol=1e-5)
