"""Trees inside other estimators, and those of CatBoost and quantile forests, keep the shortcut."""

import pickle

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler

import patchimp as pi
from tests.models.tables import NUMBERS, assert_matches_loop

pytest.importorskip("numba")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*no skill")]


def forest():
    return ensemble.RandomForestRegressor(5, random_state=0)


def boosted(kind, **options):
    made = getattr(pytest.importorskip("catboost"), f"CatBoost{kind}")
    return made(iterations=12, depth=4, verbose=0, allow_writing_files=False, **options)


def quantile_forest(**options):
    return pytest.importorskip("quantile_forest").RandomForestQuantileRegressor(8, **options)


def voting_classifier():
    members = ensemble.ExtraTreesClassifier(4), ensemble.GradientBoostingClassifier(n_estimators=4)
    named = zip("abc", [*members, LogisticRegression()], strict=True)
    return ensemble.VotingClassifier(list(named), voting="soft", weights=[3, 2, 1])


MODELS = {
    "log target": (
        lambda: TransformedTargetRegressor(forest(), func=np.log, inverse_func=np.exp),
        "carbon",
    ),
    "power targets": (
        lambda: TransformedTargetRegressor(
            make_pipeline(StandardScaler(), forest()), transformer=PowerTransformer()
        ),
        ["carbon", "farm"],
    ),
    "bagged": (lambda: ensemble.BaggingRegressor(n_estimators=6, max_features=3), "carbon"),
    "bagged classes": (lambda: ensemble.BaggingClassifier(bootstrap_features=True), "drainage"),
    "voting": (
        lambda: ensemble.VotingRegressor(
            [("a", forest()), ("b", "drop"), ("c", Ridge())], weights=[2, 9, 1]
        ),
        "carbon",
    ),
    "voting on two": (voting_classifier, "present"),
    "voting on three": (voting_classifier, "drainage"),
    "catboost": (lambda: boosted("Regressor"), "carbon"),
    "catboost counts": (lambda: boosted("Regressor", loss_function="Poisson"), "carbon"),
    "catboost, gaps high": (lambda: boosted("Classifier", nan_mode="Max"), "present"),
    "catboost, gaps low": (lambda: boosted("Classifier"), "drainage"),
    "median": (quantile_forest, "carbon"),
}


@pytest.mark.parametrize("name", MODELS)
def test_they_match_a_naive_loop(name, train, test):
    make, target = MODELS[name]
    if "gaps" in name:
        train.loc[::5, "slope"] = test.loc[::7, ["slope", "wet ness"]] = np.nan
    model = make().fit(train[NUMBERS], train[target])
    result = pi.permutation_importance(model, test, target=target, draws=2, accelerate="always")

    def predict(rows):
        raw = getattr(model, "predict_proba", model.predict)(rows[NUMBERS])
        return raw[:, 1] if target == "present" else raw

    assert result["route"].item() == "forest"
    assert_matches_loop(result, test, predict, NUMBERS)


@pytest.mark.parametrize("name", ["log target", "voting on two", "catboost counts", "median"])
def test_their_shapley_values_are_those_of_the_direct_route(name, train, test):
    make, target = MODELS[name]
    model = make().fit(train[NUMBERS], train[target])
    fast, direct = (
        pi.importance(model, test, pi.Shapley(), target=target, accelerate=accelerate)
        for accelerate in ("always", False)
    )
    np.testing.assert_allclose(fast["attribution"], direct["attribution"], atol=1e-7)


def test_a_reloaded_catboost_model_keeps_the_shortcut(train, test):
    model = pickle.loads(pickle.dumps(boosted("Regressor").fit(train[NUMBERS], train["carbon"])))
    result = pi.importance(model, test, target="carbon", accelerate="always")
    assert result["route"].item() == "forest"
    assert_matches_loop(result, test, lambda rows: model.predict(rows[NUMBERS]), NUMBERS)


def test_a_quantile_of_your_choice(train, test):
    fitted = quantile_forest().fit(train[NUMBERS], train["carbon"])
    model = pi.Model(fitted, predict_kwargs={"quantiles": 0.9})
    result = pi.importance(model, test, target="carbon", accelerate="always")
    assert result["route"].item() == "forest"
    assert_matches_loop(result, test, lambda rows: fitted.predict(rows[NUMBERS], 0.9), NUMBERS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: quantile_forest(max_samples_leaf=None),
        lambda: boosted("Regressor", grow_policy="Lossguide"),
        lambda: ensemble.BaggingRegressor(Ridge()),
        lambda: ensemble.VotingRegressor([("a", forest()), ("b", KNeighborsRegressor())]),
    ],
)
def test_other_forms_run_direct(make, train, test):
    model = make().fit(train[NUMBERS], train["carbon"])
    result = pi.importance(model, test, target="carbon", accelerate="always")
    assert result["route"].item() == "direct"
