"""The values of sums of trees against a whole background, beside every coalition of every pair."""

from itertools import combinations
from math import comb

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, tree
from sklearn.base import clone

from patchimp._inputs.pool import Feed, no_tick
from tests.models.tables import matrix, route_for

pytest.importorskip("numba")

ROOMY = 1 << 24
SMALL = {"n_estimators": 4, "n_jobs": 1, "random_state": 0}
LIGHT = SMALL | {"min_child_samples": 2, "min_data_in_bin": 1, "verbose": -1}


def enumerated_shares(predict, rows, background, groups):
    """Return (group, row, donor, output) Shapley values of two frames, by the definition."""
    own = rows.take(np.arange(len(rows)).repeat(len(background))).reset_index(drop=True)
    donors = pd.concat([background] * len(rows), ignore_index=True)
    shares = 0
    for size in range(len(groups) + 1):
        for coalition in combinations(range(len(groups)), size):
            names = [own.columns[column] for group in coalition for column in groups[group]]
            worth = matrix(predict(donors.assign(**own[names])), len(own)).astype(float)
            weights = [
                1 / comb(len(groups) - 1, size - 1)
                if group in coalition
                else -1 / comb(len(groups) - 1, size)
                for group in range(len(groups))
            ]
            shares = shares + np.multiply.outer(weights, worth) / len(groups)
    return shares.reshape(len(groups), len(rows), len(background), -1)


def survey(rows=150, gaps=0.0, seed=0):
    """Return six correlated columns with ties, and a target in which they interact."""
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(rows, 6)) + rng.normal(size=(rows, 1))).round(1)
    a, b, c, d, e, _ = values.T
    target = a * b + np.maximum(c, d) + (e > 0) * a + rng.normal(size=rows)
    values[rng.random(values.shape) < gaps] = np.nan
    return pd.DataFrame(values, columns=list("abcdef")), target


def lanes_of(route, table):
    return route.lanes(Feed((table,), (1,), np.empty((0, len(table)), int)))


def assert_exact(model, table, groups, table_bytes=ROOMY):
    """Compare the terms and the remainder of all pairs with the definition. Return the terms."""
    rows, background = table[:7], table[5:30]
    route = route_for(model, table, groups).route
    terms = route.terms(table_bytes)
    in_parts = [lanes_of(route, background[:10]), lanes_of(route, background[10:])]
    tables, lanes = terms.tables(in_parts), lanes_of(route, rows)
    values = terms.values(tables, lanes)
    for copies in (3, 20):  # Among more rows, values are worked out once for each mask.
        among_more = terms.values(tables, np.tile(lanes, (copies, 1)))[:, : len(rows)]
        np.testing.assert_allclose(among_more, values, atol=1e-12)
    if terms.remainder is not None:
        donors = np.arange(5, 30)[:, None].repeat(7, axis=1)
        shares = route.shares_in(terms.remainder, lanes_of(route, table), donors, no_tick)
        values += shares.mean(axis=0)
    predict = getattr(model, "predict_proba", model.predict)
    wanted = enumerated_shares(predict, rows, background, groups).mean(axis=2)
    np.testing.assert_allclose(values, wanted, atol=2e-6 * np.abs(wanted).max())
    return terms


MODELS = {
    "tree": (tree.DecisionTreeRegressor(random_state=0), lambda y: y),
    "two targets": (ensemble.RandomForestRegressor(**SMALL), lambda y: np.c_[y, y**2]),
    "three classes": (ensemble.ExtraTreesClassifier(**SMALL), lambda y: np.digitize(y, [0, 2])),
    "histogram": (ensemble.HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=2), abs),
    "xgboost": (xgboost.XGBRegressor(**SMALL), lambda y: y),
    "xgboost, two targets": (xgboost.XGBRegressor(**SMALL), lambda y: np.c_[y, -abs(y)]),
    "lightgbm": (lightgbm.LGBMRegressor(**LIGHT), lambda y: y),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("table_bytes", [ROOMY, 1500, 0])
def test_values_are_those_of_every_coalition_wherever_the_trees_are_cut(name, table_bytes):
    table, target = survey(gaps=0.1)
    model, as_target = MODELS[name]
    model = clone(model).fit(table, as_target(target))
    terms = assert_exact(model, table, [(0,), (1, 5), (2,), (3,), (4,)], table_bytes)
    assert (terms.remainder is None) == (table_bytes == ROOMY)


def test_catboost():
    catboost = pytest.importorskip("catboost")
    table, target = survey(gaps=0.1)
    model = catboost.CatBoostRegressor(5, depth=4, verbose=0, allow_writing_files=False)
    assert_exact(model.fit(table, target), table, [(0,), (1, 5), (2, 3), (4,)])


@pytest.mark.parametrize("table_bytes", [ROOMY, 300])
@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMRegressor(**LIGHT, min_data_per_group=1, cat_smooth=0.1),
        xgboost.XGBRegressor(**SMALL, enable_categorical=True),
        ensemble.HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_split_on_categories_is_one_term(model, table_bytes):
    table, target = survey(400)
    rng = np.random.default_rng(1)
    for name in "ef":
        codes = rng.integers(-1, 14, len(table))  # where -1 is missing
        table[name] = pd.Categorical.from_codes(codes, list("ABCDEFGHIJKLMN"))
        target = target + 3 * rng.normal(size=15)[codes]
    model = clone(model).fit(table, target)
    terms = assert_exact(model, table, [(0, 1), (2, 3), (4,), (5,)], table_bytes)
    assert terms.trees.is_chained.sum() > 20
    assert len(terms.term_records) < len(terms.trees.leaves)


def test_a_layer_that_no_row_varies_in_gets_exactly_nothing():
    table, target = survey()
    model = ensemble.RandomForestRegressor(**SMALL).fit(table, target)
    route = route_for(model, table, [(column,) for column in range(6)]).route
    lanes, terms = lanes_of(route, table.assign(a=0.35)), route.terms(ROOMY)
    values = terms.values(terms.tables([lanes]), lanes)
    assert not values[0].any()
    assert values[1].all()


def test_a_tree_with_no_split_has_no_values():
    table, _ = survey()
    model = tree.DecisionTreeRegressor().fit(table, np.ones(len(table)))
    route = route_for(model, table, [(0, 1, 2), (3, 4, 5)]).route
    lanes, terms = lanes_of(route, table), route.terms(ROOMY)
    assert not terms.values(terms.tables([lanes]), lanes).any()


def test_each_unit_may_weigh_the_background_in_its_own_way():
    table, target = survey()
    groups = [(0,), (1, 5), (2, 3), (4,)]
    model = ensemble.RandomForestRegressor(**SMALL).fit(table, np.c_[target, target**2])
    route = route_for(model, table, groups).route
    weights = np.random.default_rng(0).normal(size=(4, 12, 2))
    rows, background = table[:7], table[7:19]
    values = route.terms(ROOMY).weighted_shares(
        lanes_of(route, rows), donor_lanes=lanes_of(route, background), donor_weights=weights
    )
    shares = enumerated_shares(model.predict, rows, background, groups)
    np.testing.assert_allclose(values, np.einsum("urdo,udo->uro", shares, weights), atol=1e-8)
