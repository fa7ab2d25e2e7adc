"""The forest shortcut gives each library's own predictions, or declines."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import ensemble, tree
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, OneHotEncoder, StandardScaler

import patchimp as pi
from patchimp._inputs.pool import Feed
from patchimp._routes import forest
from tests.models.tables import NUMBERS, assert_matches_loop, matrix, route_for
from tests.reference import swapped

pytest.importorskip("numba")

SMALL = {"n_estimators": 4, "n_jobs": 1}
LIGHT = SMALL | {"min_child_samples": 2, "min_data_in_bin": 1, "verbose": -1}
BAGGED = {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}
HISTOGRAM = {"max_iter": 3, "min_samples_leaf": 2}

QUANTITIES, CLASSES = ("positive", "two quantities"), ("binary", "three classes", "two labels")
MODELS = [
    (tree.DecisionTreeRegressor(), QUANTITIES),
    (tree.ExtraTreeClassifier(), CLASSES),
    (ensemble.RandomForestRegressor(**SMALL), QUANTITIES),
    (ensemble.RandomForestClassifier(**SMALL, min_samples_leaf=3), CLASSES),
    (ensemble.ExtraTreesRegressor(**SMALL), QUANTITIES),
    (ensemble.ExtraTreesClassifier(**SMALL, class_weight="balanced"), CLASSES),
    (ensemble.GradientBoostingRegressor(n_estimators=4, loss="huber"), QUANTITIES[:1]),
    (ensemble.GradientBoostingClassifier(n_estimators=3), CLASSES[:2]),
    (ensemble.GradientBoostingClassifier(n_estimators=3, loss="exponential"), CLASSES[:1]),
    (ensemble.HistGradientBoostingRegressor(**HISTOGRAM, loss="gamma"), QUANTITIES[:1]),
    (ensemble.HistGradientBoostingClassifier(**HISTOGRAM), CLASSES[:2]),
    (xgboost.XGBRegressor(**SMALL), QUANTITIES),
    (xgboost.XGBRegressor(**SMALL, objective="reg:tweedie", tree_method="exact"), QUANTITIES[:1]),
    (xgboost.XGBClassifier(**SMALL, min_child_weight=0.1), CLASSES[:2]),
    (xgboost.XGBRFClassifier(**SMALL, min_child_weight=0.1), CLASSES[:2]),
    (lightgbm.LGBMRegressor(**LIGHT), QUANTITIES[:1]),
    (lightgbm.LGBMRegressor(**LIGHT, objective="poisson", boosting_type="dart"), QUANTITIES[:1]),
    (lightgbm.LGBMClassifier(**LIGHT, sigmoid=0.7), CLASSES[:2]),
    (lightgbm.LGBMClassifier(**LIGHT, **BAGGED), CLASSES[:2]),
]


def awkward_values(rng, rows, columns, missing):
    """Draw values on the thresholds, and so near them that only float64 can tell them apart."""
    values = rng.integers(-6, 7, (rows, columns)) / rng.choice([1, 2, 10], columns)
    values *= 1 + rng.choice([0, 0, 1e-9, -1e-9, 1e-7, -1e-7], values.shape)
    return np.where(rng.random(values.shape) < missing, np.nan, values)


def target_of(kind, values, rng):
    """Draw a target of one kind that depends on every column, and on what is missing."""
    signal = np.nan_to_num(values, nan=9) @ rng.normal(size=values.shape[1])
    rank = np.argsort(np.argsort(signal + rng.normal(size=len(values)))) / len(values)
    return {
        "positive": np.exp(3 * rank),
        "two quantities": np.column_stack([rank, 1e6 * rank**2]),
        "binary": (rank > 0.6) * 1,
        "three classes": (3 * rank).astype(int),
        "two labels": np.column_stack([rank > 0.5, 3 * rank]).astype(int),
    }[kind]


@pytest.mark.parametrize(("model", "kinds"), MODELS, ids=[type(m).__name__ for m, _ in MODELS])
@settings(max_examples=8)
@given(data=st.data(), seed=st.integers(0, 999), columns=st.integers(1, 6))
def test_generated_forests_match_their_own_predictions(model, kinds, data, seed, columns):
    rng = np.random.default_rng(seed)
    takes_missing = not type(model).__name__.startswith("GradientBoosting")
    gaps = st.sampled_from([0, 0.2] if takes_missing else [0])
    fitted_on = awkward_values(rng, 80, columns, data.draw(gaps))
    target = target_of(data.draw(st.sampled_from(kinds)), fitted_on, rng)
    model = clone(model).set_params(random_state=seed).fit(fitted_on, target)
    rows, draws = data.draw(st.sampled_from([(1, 1), (30, 3), (20, 11), (300, 2)]))
    pool = awkward_values(rng, rows + 5, columns, data.draw(gaps)) / rng.choice([1, 2], columns)
    donors = rng.integers(0, len(pool), (draws, rows))
    group_of = rng.integers(0, columns, columns)
    groups = [np.flatnonzero(group_of == group) for group in np.unique(group_of)[-3:]]

    ticks = []
    predictions = route_for(model, pool, groups).predict(Feed((pool,), (1,), donors), ticks.append)

    def predict(values):
        raw = matrix(getattr(model, "predict_proba", model.predict)(values), len(values))
        return raw[
            :, -predictions.baseline.shape[1] :
        ]  # of two classes, a booster gives the second

    baseline = predict(pool[:rows])
    rounding = 1e-5 if "xgboost" in type(model).__module__ else 1e-12
    scale = np.abs(predict(fitted_on)).max(axis=0)
    np.testing.assert_allclose(predictions.baseline / scale, baseline / scale, atol=rounding)
    for group, predicted in zip(groups, predictions.swapped, strict=True):
        values = np.tile(pool[:rows], (draws, 1))
        values[:, group] = pool[donors.ravel()][:, group]
        expected = predict(values).reshape(predicted.shape)
        np.testing.assert_allclose(predicted / scale, expected / scale, atol=rounding)
    assert sum(ticks) == len(groups) * draws * rows


def assert_swaps_each_column(model, pool, rng):
    """Swap each column of a frame on the shortcut, and compare with the model's predictions."""
    donors = rng.integers(0, len(pool), (2, len(pool)))
    route = route_for(model, pool, [(column,) for column in range(pool.shape[1])])
    predictions = route.predict(Feed((pool,), (1,), donors), lambda _: None)
    for column, predicted in zip(pool.columns, predictions.swapped, strict=True):
        expected = model.predict(pd.concat([swapped(pool, [column], draw) for draw in donors]))
        np.testing.assert_allclose(predicted.ravel(), expected, atol=1e-5)


def classed_table(rng, rows, classes, missing):
    """Draw two numeric and two categorical columns, with a share of their values missing."""
    table = pd.DataFrame({"depth": rng.normal(size=rows), "clay": rng.normal(size=rows)})
    table.insert(1, "code", pd.Categorical(10 * rng.integers(0, classes, rows)))
    table["soil"] = pd.Categorical(rng.choice(list("abcde"), rows), rng.permutation(list("abcde")))
    return table.mask(rng.random(table.shape) < missing)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ensemble.HistGradientBoostingRegressor(**HISTOGRAM),
        xgboost.XGBRegressor(**SMALL, enable_categorical=True),
        lightgbm.LGBMRegressor(**LIGHT, min_data_per_group=2, cat_smooth=1, cat_l2=0),
    ],
    ids=lambda model: type(model).__name__,
)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([2, 9, 40]),
    gaps=st.tuples(*[st.sampled_from([0, 0.15])] * 2),
)
def test_generated_splits_on_categories(model, seed, classes, gaps):
    rng = np.random.default_rng(seed)
    fitted_on = classed_table(rng, 600, classes, gaps[0])
    effects = [rng.normal(size=41)[fitted_on[name].cat.codes] for name in ("code", "soil")]
    model.fit(fitted_on, sum(effects) + fitted_on["depth"].fillna(0))
    unseen = 0 if isinstance(model, xgboost.XGBModel) else 2  # XGBoost refuses them
    assert_swaps_each_column(model, classed_table(rng, 50, classes + unseen, gaps[1]), rng)


@pytest.mark.parametrize("sparse", [0, 1])
@pytest.mark.parametrize(
    "last",
    [tree.ExtraTreeRegressor(), xgboost.XGBRegressor(**SMALL), lightgbm.LGBMRegressor(**LIGHT)],
    ids=lambda model: type(model).__name__,
)
def test_pipelines_that_treat_each_column_on_its_own(last, sparse):
    rng = np.random.default_rng(0)
    fitted_on, pool = (classed_table(rng, rows, 6, 0.1).assign(id=1.0) for rows in (300, 40))
    encode = make_column_transformer(
        (OneHotEncoder(drop="first", max_categories=5), ["soil", "code"]),
        (
            make_pipeline(
                SimpleImputer(add_indicator=True), FunctionTransformer(np.exp), StandardScaler()
            ),
            ["clay", "depth"],
        ),
        sparse_threshold=sparse,
    )
    model = make_pipeline(encode, "passthrough", SelectKBest(f_regression, k=10), last)
    model.fit(fitted_on, rng.normal(size=300))
    assert_swaps_each_column(model, pool.drop(columns="id").iloc[:, ::-1], rng)


def test_rows_that_reach_the_same_leaves_tie(train, test):
    """Rounding that remembered a row's unswapped prediction would bias the AUC."""
    model = ensemble.RandomForestClassifier(3, max_depth=2, random_state=0)
    model.fit(train[NUMBERS], train["present"])
    fast, direct = (
        pi.permutation_importance(model, test, target="present", accelerate=accelerate)
        for accelerate in ("always", False)
    )
    assert (fast["route"].item(), direct["route"].item()) == ("forest", "direct")
    np.testing.assert_allclose(fast["importance"], direct["importance"], atol=1e-12)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestRegressor(5, n_jobs=2),
        GridSearchCV(ensemble.ExtraTreesRegressor(5), {"max_depth": [6]}, cv=2),
        ensemble.HistGradientBoostingRegressor(max_iter=10),
        xgboost.XGBRegressor(n_estimators=10, n_jobs=1),
        lightgbm.LGBMRegressor(n_estimators=15, n_jobs=1, verbose=-1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_whole_run_on_reordered_columns(model, train, test):
    model.fit(train[NUMBERS].assign(noise=0.0), train["carbon"])
    inputs = pi.Inputs(["geology", *NUMBERS[::-1]], layout="table")
    result = pi.permutation_importance(
        pi.Model(model, inputs), test, target="carbon", draws=2, accelerate="always"
    )
    assert result["route"].item() == "forest"
    features = ["geology", *NUMBERS]
    assert_matches_loop(result, test, lambda rows: model.predict(rows[NUMBERS]), features, 1e-5)
    assert (result["importance"].sel(feature=["geology", "noise"]) == 0).all()


def test_swaps_may_share_columns_and_join_units(train):
    values = train[NUMBERS].to_numpy()
    model = tree.DecisionTreeRegressor().fit(values, train["carbon"])
    feed = Feed((values,), (1,), np.arange(1, 21)[None])
    route = route_for(model, values, [(0, 1), (1, 2), (3,)])
    predictions = route.predict(feed, lambda _: None, [(0,), (1,), (0, 2), (0, 1, 2)])
    masks = [[1, 1, 0, 0], [0, 1, 1, 0], [1, 1, 0, 1], [1, 1, 1, 1]]
    expected = [model.predict(np.where(mask, values[1:21], values[:20])) for mask in masks]
    np.testing.assert_allclose(predictions.swapped.squeeze(), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e39])
def test_values_that_the_model_refuses_are_left_to_it(value, train):
    values = train[NUMBERS].to_numpy(copy=True)
    model = ensemble.GradientBoostingRegressor(n_estimators=2).fit(values, train["carbon"])
    values[3, 0] = value
    feed = Feed((values,), (1,), np.arange(1, 7)[None])
    predictions = route_for(model, values).predict(feed, lambda _: None)
    assert np.flatnonzero(np.isnan(predictions.baseline)).tolist() == [3]
    assert np.flatnonzero(np.isnan(predictions.swapped)).tolist() == [2, 3]


class RandomForestRegressor(ensemble.RandomForestRegressor):
    def predict(self, values):
        return np.minimum(super().predict(values), 12)


@pytest.mark.parametrize(
    "model",
    [
        RandomForestRegressor(2),
        make_pipeline(PCA(), tree.DecisionTreeRegressor()),
        make_pipeline(FunctionTransformer(np.fliplr), tree.DecisionTreeRegressor()),
        make_pipeline(make_column_transformer((Normalizer(), [0, 1])), tree.ExtraTreeRegressor()),
        ensemble.AdaBoostRegressor(n_estimators=2),
        ensemble.GradientBoostingRegressor(n_estimators=2, init=LinearRegression()),
        xgboost.XGBRegressor(**SMALL, booster="dart", rate_drop=0.9),
        xgboost.XGBRegressor(**SMALL, booster="gblinear"),
        xgboost.XGBRegressor(**SMALL, missing=-9999),
        lightgbm.LGBMRegressor(**LIGHT, linear_tree=True),
        lightgbm.LGBMRegressor(**LIGHT, zero_as_missing=True),
        lightgbm.LGBMRegressor(**LIGHT, reg_sqrt=True),
    ],
    ids=lambda model: type(model).__name__,
)
def test_other_models_are_declined(model, train):
    assert route_for(model.fit(train[NUMBERS], train["carbon"]), train[NUMBERS]) is None


def test_a_forests_own_categorical_splits_are_declined(train):
    if "categorical_features" not in ensemble.RandomForestRegressor().get_params():
        pytest.skip("needs scikit-learn 1.10")
    table = train[["farm", "slope"]]
    model = ensemble.RandomForestRegressor(2, categorical_features=[0]).fit(table, train["carbon"])
    assert route_for(model, table) is None


def test_small_jobs_options_and_a_missing_numba_run_direct(train, monkeypatch):
    table = train[NUMBERS]
    model = xgboost.XGBRegressor(**SMALL).fit(table, train["carbon"])
    assert route_for(model, table).name == "forest"
    assert route_for(model, table, predictions=20_000) is None
    assert route_for(model, table, iteration_range=(0, 2)) is None
    monkeypatch.setattr(forest, "find_spec", lambda name: None)
    assert route_for(model, table) is None


def test_a_tree_that_is_one_leaf():
    values = pd.DataFrame({"a": np.arange(9.0)})
    for model in (tree.DecisionTreeRegressor(), lightgbm.LGBMRegressor(**LIGHT)):
        route = route_for(model.fit(values, np.full(9, 2.5)), values)
        predictions = route.predict(Feed((values,), (1,), np.arange(9)[None, ::-1]), lambda _: None)
        assert (predictions.baseline == 2.5).all()
        assert (predictions.swapped == 2.5).all()
