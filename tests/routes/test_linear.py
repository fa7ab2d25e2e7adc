"""The linear shortcut gives scikit-learn's own predictions, or declines."""

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

import patchimp as pi
from patchimp._inputs.pool import Feed
from tests.models.tables import NUMBERS, assert_matches_loop, route_for


@pytest.mark.parametrize(
    ("last", "target"),
    [
        (linear_model.LinearRegression(), ["carbon", "farm"]),
        (linear_model.LassoCV(cv=2), "carbon"),
        (linear_model.BayesianRidge(), "carbon"),
        (linear_model.GammaRegressor(alpha=0), "carbon"),
        (linear_model.LogisticRegression(), "present"),
        (linear_model.LogisticRegression(), "drainage"),
        (PLSRegression(3), "carbon"),
        (MLPRegressor(hidden_layer_sizes=(9, 5), solver="lbfgs", max_iter=20), "carbon"),
        (MLPClassifier(9, "tanh", solver="lbfgs", max_iter=20), "present"),
        (MLPClassifier(9, solver="lbfgs", max_iter=20), "drainage"),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore:.*no skill", "ignore:lbfgs")
def test_pipelines_match_a_naive_loop(last, target, train, test, monkeypatch):
    monkeypatch.setattr("patchimp._routes.linear._TERMS_AT_ONCE", 1)
    monkeypatch.setattr("patchimp._engine.sizing._WORK_FOR_A_CORE", 1 << 30)
    names = ["geology", *NUMBERS]
    encode = make_column_transformer((OneHotEncoder(), ["geology"]), remainder=StandardScaler())
    model = make_pipeline(encode, last).fit(train[names], train[target])
    result = pi.permutation_importance(model, test, target=target, draws=2, accelerate="always")

    def predict(rows):
        raw = getattr(model, "predict_proba", model.predict)(rows[names])
        return raw[:, 1] if target == "present" else raw

    assert result["route"].item() == "linear"
    assert_matches_loop(result, test, predict, names)


def test_rows_of_equal_values_tie_and_a_zero_weight_scores_zero(train, test):
    train, test = (
        table.assign(**table[NUMBERS].round().assign(noise=0.0)) for table in (train, test)
    )
    test["noise"] = np.arange(len(test)) % 2
    names = ["slope", "wet ness", "noise"]
    model = linear_model.LogisticRegression().fit(train[names], train["present"])
    result = pi.permutation_importance(model, test, target="present", accelerate="always")
    assert result["route"].item() == "linear"
    assert (
        len(np.unique(result["prediction"])) <= test["slope"].nunique() * test["wet ness"].nunique()
    )
    assert (result["importance"].sel(feature="noise") == 0).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38, -9999])
def test_extreme_rows_and_their_recipients_are_declined(value, train):
    values = train[NUMBERS].to_numpy(copy=True)
    model = linear_model.Ridge().fit(values, train["carbon"])
    route = route_for(model, values)
    values[3, 0] = value
    found = route.predict(Feed((values,), (1,), np.arange(1, 7)[None]), lambda _: None)
    assert np.flatnonzero(np.isnan(found.baseline)).tolist() == [3]
    assert np.flatnonzero(np.isnan(found.swapped)).tolist() == [2, 3]


class Ridge(linear_model.Ridge):
    def predict(self, values):
        return np.minimum(super().predict(values), 12)


@pytest.mark.parametrize(
    "model", [Ridge(), make_pipeline(PolynomialFeatures(), linear_model.Ridge())]
)
def test_other_models_are_declined(model, train):
    assert route_for(model.fit(train[NUMBERS], train["carbon"]), train[NUMBERS]) is None
