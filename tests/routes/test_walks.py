"""Walks and exact shares of table models equal those from the model's own predictions."""

from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, linear_model
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import patchimp as pi
from patchimp._methods.shapley.pairs import pair_shares
from patchimp._planning.plan import CallOptions, make_job
from tests.methods.shapley.enumeration import shapley_values

pytest.importorskip("numba")

GROUPS = {"ab": ["a", "b"], "c": ["c"], "d": ["d"], "rock": ["rock"]}
FEW = {"n_estimators": 5, "random_state": 0}


def encoded(model):
    encode = make_column_transformer((OneHotEncoder(), ["rock"]), remainder="passthrough")
    return make_pipeline(encode, model)


# The model, its number of classes, and whether its predictions are sums.
MODELS = {
    "forest": (encoded(ensemble.RandomForestRegressor(**FEW)), 0, True),
    "forest of classes": (encoded(ensemble.ExtraTreesClassifier(**FEW)), 3, True),
    "boosting": (encoded(ensemble.GradientBoostingRegressor(**FEW)), 0, True),
    "boosted classes": (ensemble.HistGradientBoostingClassifier(max_iter=3), 3, False),
    "xgboost": (xgboost.XGBRegressor(**FEW, n_jobs=1, enable_categorical=True), 0, True),
    "xgboost of classes": (encoded(xgboost.XGBClassifier(**FEW, n_jobs=1)), 2, False),
    "lightgbm": (lightgbm.LGBMRegressor(**FEW, n_jobs=1, verbose=-1), 0, True),
    "linear": (encoded(linear_model.Ridge()), 0, True),
    "logistic": (encoded(linear_model.LogisticRegression()), 3, False),
}


def table_of(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("abcd"))
    table["rock"] = pd.Categorical(rng.choice(list("pqrst"), rows), list("pqrst"))
    return table, table.eval("a * c + b * c * d + d") + 2 * table["rock"].isin(["q", "s"])


def runner_and_pool(model, table, **options):
    job = make_job(model, table, pi.Shapley(draws=3), CallOptions(groups=GROUPS, **options))
    pool = replace(job.question.models[0].sample, tick=lambda count: None)
    return (
        job.question.runners[0],
        pool.among(pool.values, pool.rows, pool.labels, 3),
        job.question.orders,
    )


def predict_mixture(predict, table, starts, ends, swapped_groups):
    """Predict the rows at ``starts``, with some numbered groups taken from the rows at ``ends``."""
    rows = table.iloc[starts].reset_index(drop=True)
    columns_by_group = list(GROUPS.values())
    for group in swapped_groups:
        for column in columns_by_group[group]:
            rows[column] = table[column].values[ends]
    return predict(rows)


def looped_walks(predict, table, pool, orders):
    """Return the (draw, way, step, row, output) walks, with one call of the model for each step."""

    def walk(starts, ends, order):
        steps = range(len(order) + 1)
        return [predict_mixture(predict, table, starts, ends, order[:step]) for step in steps]

    walks = []
    for order, donors in zip(orders, pool.rows[pool.donors], strict=True):
        walks.append([walk(pool.rows, donors, order), walk(donors, pool.rows, order)])
    return np.array(walks)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_shortcuts_equal_a_loop(name):
    model, classes, is_sum = MODELS[name]
    train, target = table_of(400, 0)
    model.fit(train, pd.qcut(target, classes, labels=False) if classes else target)

    def predict(rows):
        predicted = getattr(model, "predict_proba", model.predict)(rows)
        return predicted.reshape(len(rows), -1)[:, int(classes == 2) :]

    table = table_of(40, 1)[0]
    runner, pool, orders = runner_and_pool(model, table, accelerate="always")
    looped = looped_walks(predict, table, pool, orders[:1].repeat(3, axis=0))[:1]
    np.testing.assert_allclose(runner.walk(pool, orders)[:1], looped, atol=1e-5)
    assert pool.totals["by_shortcut"] == pool.donors.size
    assert (runner.exact_shares(pool) is not None) == is_sum
    if is_sum:
        donors = pool.rows[pool.donors[2]]
        worth = []
        for coalition in range(2 ** len(GROUPS)):
            members = [group for group in range(len(GROUPS)) if (coalition >> group) & 1]
            worth.append(predict_mixture(predict, table, donors, pool.rows, members))
        shares = pair_shares(runner, pool, orders)[2]
        np.testing.assert_allclose(shares, shapley_values(np.array(worth)), atol=1e-5)


@pytest.mark.parametrize("batch_size", [None, 7, 100])
@pytest.mark.parametrize("columns", [["a", "b", "c", "d", "rock"], ["a", "b", "d"]])
def test_direct_walks_equal_a_loop(batch_size, columns):
    def predict(rows):
        predicted = rows["a"] * rows["d"] + rows["b"] + (rows.get("rock", "") == "q")
        rows["a"] = 0.0  # a model may change its arguments
        return predicted.to_numpy()[:, None]

    table = table_of(12, 1)[0]
    inputs = [pi.Inputs(names, layout="table") for names in (columns, list(table))]
    models = [pi.Model(predict, model_inputs) for model_inputs in inputs]
    runner, pool, orders = runner_and_pool(models, table, batch_size=batch_size)
    looped = looped_walks(lambda rows: predict(rows[columns].copy()), table, pool, orders)
    np.testing.assert_allclose(runner.walk(pool, orders), looped, atol=1e-12)


def test_pairs_that_a_shortcut_declines_are_walked_directly():
    train, target = table_of(100, 0)
    model, table = encoded(linear_model.Ridge()).fit(train, target), table_of(40, 1)[0]
    runner, pool, orders = runner_and_pool(model, table, accelerate="always")
    table.loc[pool.rows[3], "c"] = 1e6
    pool = replace(pool, values={**pool.values, "c": table["c"].values[pool.rows]})
    looped = looped_walks(lambda rows: model.predict(rows)[:, None], table, pool, orders)
    np.testing.assert_allclose(runner.walk(pool, orders), looped, atol=1e-6)
    assert pool.totals["by_shortcut"] == pool.donors.size - 6
    assert runner.exact_shares(pool) is None


def test_deep_trees_of_many_features_add_up():
    values = np.random.default_rng(0).normal(size=(6000, 70))
    model = ensemble.ExtraTreesRegressor(1, max_features=1, random_state=0)
    model.fit(values, values.sum(axis=1))
    # Opposite rows part at most splits, and outgrow the first room for their forks.
    rows = np.vstack([np.full((20, 70), 3.0), np.full((20, 70), -3.0)]) + values[:40] / 2
    result = pi.importance(model, rows, pi.Shapley(draws=2), accelerate="always")
    assert result["route"].item() == "forest"
    predicted = model.predict(rows)
    np.testing.assert_allclose(
        result["attribution"][0].sum("feature"), predicted - predicted.mean()
    )
