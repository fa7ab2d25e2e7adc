"""The linear shortcut gives scikit-learn's own predictions, or declines."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.neural_network import MLPRegressor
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
        (linear_model.PoissonRegressor(), "carbon"),
        (linear_model.TweedieRegressor(power=0), "carbon"),
        (linear_model.TweedieRegressor(power=1.5), "carbon"),
        (linear_model.TweedieRegressor(power=0, link="log"), "carbon"),
        (linear_model.LogisticRegression(), "present"),
        (linear_model.LogisticRegression(), "drainage"),
        (PLSRegression(3), "carbon"),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore:.*no skill", "ignore:lbfgs")
def test_pipelines_match_a_naive_loop(last, target, train, test):
    names = ["geology", *NUMBERS]
    encode = make_column_transformer((OneHotEncoder(), ["geology"]), remainder=StandardScaler())
    model = make_pipeline(encode, last).fit(train[names], train[target])
    result = pi.permutation_importance(model, test, target=target, draws=2, accelerate="always")

    def predict(rows):
        raw = getattr(model, "predict_proba", model.predict)(rows[names])
        return raw[:, 1] if target == "present" else raw

    assert result["route"].item() == "linear"
    assert_matches_loop(result, test, predict, names)


@pytest.mark.filterwarnings("ignore:.*no skill", "ignore:lbfgs")
def test_a_perceptron_runs_direct_and_matches_a_naive_loop(train, test):
    model = MLPRegressor(hidden_layer_sizes=(9, 5), solver="lbfgs", max_iter=20, random_state=0)
    model.fit(train[NUMBERS], train["carbon"])
    result = pi.permutation_importance(model, test, target="carbon", draws=2, accelerate="always")
    assert result["route"].item() == "direct"
    assert_matches_loop(result, test, lambda rows: model.predict(rows[NUMBERS]), NUMBERS)


def assert_linear_route_swaps_each_column(model, table):
    donors = np.roll(np.arange(len(table)), 1)
    route = route_for(model, table, [(column,) for column in range(table.shape[1])])
    predictions = route.predict(Feed((table,), (1,), donors[None]), lambda _: None)
    for name, predicted in zip(table.columns, predictions.swapped, strict=True):
        with_donors = table.assign(**{name: table[name].to_numpy()[donors]})
        np.testing.assert_allclose(predicted.ravel(), model.predict(with_donors))


@pytest.mark.parametrize(
    "selection",
    [
        ["C/N", "slope"],
        [2, 0],
        [-1],
        [],
        [True, False, False, True],
        slice(1, 3),
        slice("wet ness", "C/N"),
        make_column_selector("^[sn]"),
    ],
    ids=lambda selection: type(selection).__name__,
)
def test_every_way_to_select_columns_is_followed(selection, train):
    steps = make_column_transformer(
        (StandardScaler(), selection), ("drop", [1]), remainder="passthrough"
    )
    model = make_pipeline(steps, linear_model.Ridge()).fit(train[NUMBERS], train["carbon"])
    assert_linear_route_swaps_each_column(model, train[NUMBERS])


@pytest.mark.parametrize("drop", [None, "first", "if_binary"])
@pytest.mark.parametrize("max_categories", [None, 1, 3])
def test_one_hot_columns_are_traced_to_their_class(drop, max_categories):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"of {count}": rng.integers(0, count, 60) for count in (6, 2, 3)})
    table["depth"] = rng.normal(size=60)
    encoder = OneHotEncoder(drop=drop, max_categories=max_categories)
    steps = make_column_transformer((encoder, [0, 1, 2]), remainder="passthrough")
    model = make_pipeline(steps, linear_model.Ridge()).fit(table, rng.normal(size=60))
    assert_linear_route_swaps_each_column(model, table)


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
    predictions = route.predict(Feed((values,), (1,), np.arange(1, 7)[None]), lambda _: None)
    assert np.flatnonzero(np.isnan(predictions.baseline)).tolist() == [3]
    assert np.flatnonzero(np.isnan(predictions.swapped)).tolist() == [2, 3]


class Ridge(linear_model.Ridge):
    def predict(self, values):
        return np.minimum(super().predict(values), 12)


@pytest.mark.parametrize(
    "model", [Ridge(), make_pipeline(PolynomialFeatures(), linear_model.Ridge())]
)
def test_other_models_are_declined(model, train):
    assert route_for(model.fit(train[NUMBERS], train["carbon"]), train[NUMBERS]) is None
