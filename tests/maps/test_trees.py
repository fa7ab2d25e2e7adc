"""Sums of trees get exact values by default, in maps."""

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import patchimp as pi
from patchimp._routes import exact_trees
from tests.maps.support import grid_of
from tests.routes.test_exact_trees import LIGHT, SMALL, enumerated_shares, survey

pytest.importorskip("numba")

NAMES, SIDE = list("abcd"), 8


def mapped(models, background, cells, *method, **options):
    """Return the map of a table of cells, and its (feature, cell) values."""
    rasters = grid_of(**{name: cells[name].to_numpy().reshape(SIDE, SIDE) for name in NAMES})
    store = pi.from_table(background)
    maps = pi.map_attribution(models, store, rasters, *method, applicability=False, **options)
    return maps, maps["attribution"].sel(feature=NAMES).values.reshape(len(NAMES), -1)


def tables(gaps=0.0):
    """Return a background, its target, and other rows to serve as cells."""
    background, target = survey(80, gaps)
    cells, _ = survey(SIDE**2, seed=1)
    return background[NAMES].astype("f4"), target, cells[NAMES].astype("f4")


def by_definition(predict, cells, background):
    groups = [(column,) for column in range(len(NAMES))]
    return enumerated_shares(predict, cells, background, groups).mean(axis=2)[..., 0]


def test_a_weighted_mean_of_tree_models_is_exact_and_says_so(tmp_path):
    background, target, cells = tables(gaps=0.1)
    cells.loc[:9, "a"] = np.nan
    forest = RandomForestRegressor(**SMALL).fit(background, target)
    booster = xgboost.XGBRegressor(**SMALL).fit(background, target)
    models = [pi.Model(forest, ensemble_weight=3), pi.Model(booster)]
    maps, values = mapped(models, background, cells, out=tmp_path / "maps.zarr")

    def predict(rows):
        return (3 * forest.predict(rows) + booster.predict(rows)) / 4

    np.testing.assert_allclose(values, by_definition(predict, cells, background), atol=1e-5)
    assert maps.attrs["method"].startswith("shapley, exact")
    assert maps.attrs["error"] == 0
    assert not maps["attribution_error"].any()


def test_a_boosted_classifier_is_exact_in_logits():
    background, target, cells = tables()
    model = lightgbm.LGBMClassifier(**LIGHT).fit(background, target > 1)
    _, values = mapped(model, background, cells, pi.Shapley(scale="logit"))
    wanted = by_definition(lambda rows: model.predict(rows, raw_score=True), cells, background)
    np.testing.assert_allclose(values, wanted, atol=1e-5)


def test_a_forest_keeps_its_exact_values_beside_another_model():
    background, target, cells = tables()
    forest = RandomForestRegressor(**SMALL).fit(background, target)
    line = LinearRegression().fit(background, target)
    _, values = mapped([forest, line], background, cells)
    wanted = by_definition(
        lambda rows: forest.predict(rows) + line.predict(rows), cells, background
    )
    np.testing.assert_allclose(values, wanted / 2, atol=1e-5)


@pytest.mark.slow
def test_a_cut_forest_knows_its_error_and_loses_it_with_every_point_as_a_donor(monkeypatch):
    monkeypatch.setattr(exact_trees, "_TABLE_BYTES_OF_A_MODEL", 8000)
    background, target, cells = tables()
    forest = RandomForestRegressor(**SMALL).fit(background, target)
    wanted = by_definition(forest.predict, cells, background)

    maps, values = mapped(forest, background, cells)
    error = np.linalg.norm(values - wanted) / np.linalg.norm(wanted)
    assert 0.001 < error < 0.1
    assert maps.attrs["error"] == pytest.approx(error, rel=0.3)
    _, values = mapped(forest, background, cells, pi.Shapley(draws=len(background)))
    np.testing.assert_allclose(values, wanted, atol=1e-5)


def test_a_linear_model_is_exact_in_groups_and_gives_a_constant_layer_nothing():
    background, target, cells = tables()
    background["d"] = cells["d"] = np.float32(0.1)
    targets = np.column_stack([target + 1e4, background["a"] - background["b"]])
    model = make_pipeline(StandardScaler(), LinearRegression()).fit(background, targets)
    model[-1].coef_[:, -1] = 1
    rasters = grid_of(**{name: cells[name].to_numpy().reshape(SIDE, SIDE) for name in NAMES})
    store = pi.from_table(background)
    maps = pi.map_attribution(model, store, rasters, groups={"ab": ["a", "b"]}, applicability=False)

    slopes = model[-1].coef_ / model[0].scale_  # (target, layer)
    a, b, c, _ = ((cells - background.mean()).to_numpy()[:, None] * slopes).T
    values = maps["attribution"].stack(cell=("y", "x"))
    np.testing.assert_allclose(values.sel(feature="ab"), a + b, atol=1e-5)
    np.testing.assert_allclose(values.sel(feature="c"), c, atol=1e-5)
    assert not values.sel(feature="d").any()
    assert maps.attrs["method"].startswith("shapley, exact")


def test_a_map_has_lightgbms_own_predictions_with_gaps():
    background, target, cells = tables(gaps=0.1)
    cells.loc[:9, "a"] = np.nan
    model = lightgbm.LGBMClassifier(**LIGHT).fit(background, target > 1)
    maps, _ = mapped(model, background, cells, pi.Shapley(scale="logit"))
    wanted = model.predict_proba(cells)[:, 1]
    np.testing.assert_allclose(maps["prediction"].values.ravel(), wanted, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_classifier", [False, True])
def test_a_small_remainder_is_left_out_only_well_within_the_goal(monkeypatch, is_classifier):
    monkeypatch.setattr(
        exact_trees, "_TABLE_BYTES_OF_A_MODEL", 35_000 if is_classifier else 200_000
    )
    background, target, cells = tables()
    if is_classifier:
        forest = RandomForestClassifier(30, random_state=0).fit(background, target > 1)
    else:
        forest = RandomForestRegressor(30, random_state=0).fit(background, target)

    def predict(rows):
        return forest.predict_proba(rows)[:, 1] if is_classifier else forest.predict(rows)

    wanted = by_definition(predict, cells, background)
    maps, values = mapped(forest, background, cells, pi.Shapley(error=0.5))
    error = np.linalg.norm(values - wanted) / np.linalg.norm(wanted)
    assert "from cut trees" in maps.attrs["method"]
    assert maps.attrs["error"] == pytest.approx(error, rel=0.3)
    np.testing.assert_allclose(values.sum(axis=0), wanted.sum(axis=0), atol=1e-5)

    maps, _ = mapped(forest, background, cells, pi.Shapley(error=1.5 * error))
    assert "draws" in maps.attrs["method"]


@pytest.mark.slow
def test_an_estimate_foresees_whether_a_remainder_is_left_out(monkeypatch):
    monkeypatch.setattr(exact_trees, "_TABLE_BYTES_OF_A_MODEL", 8000)
    background, target, cells = tables()
    forest = RandomForestRegressor(**SMALL).fit(background, target)
    rasters = grid_of(**{name: cells[name].to_numpy().reshape(SIDE, SIDE) for name in NAMES})
    coarse, fine = (
        pi.estimate(forest, pi.from_table(background), pi.Shapley(error=error), rasters=rasters)
        for error in (0.9, 0.05)
    )
    assert coarse.draws == 1 < fine.draws
