"""A map's numbers, against closed forms, the model itself and `Shapley` at the points."""

import itertools
import math

import numpy as np
import pytest
import rioxarray
import xarray as xr
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression

import patchimp as pi
from patchimp._maps import job, models
from tests.maps.support import CONTINUOUS, at_points, corner, entangled

TABLE = pi.Inputs([1], channels=CONTINUOUS, layout="table")


def table_of(store):
    return TABLE.arrays(store)[0]


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_linear_model_gives_its_slope_times_the_distance_from_the_mean(land, store, accelerate):
    table = table_of(store).astype(float)
    model = LinearRegression().fit(table, store["carbon"])
    maps = pi.map_attribution(model, store, land.rasters, step=3, accelerate=accelerate)
    for name, slope in zip(CONTINUOUS, model.coef_, strict=True):
        layer = rioxarray.open_rasterio(land.rasters / f"{name}.tif")[0, ::3, ::3]
        np.testing.assert_allclose(maps["x"], layer["x"])
        np.testing.assert_allclose(maps["y"], layer["y"])
        expected = slope * (layer.values - table[name].mean())
        np.testing.assert_allclose(maps["attribution"].sel(feature=name), expected, atol=2e-5)
    assert maps.rio.crs == layer.rio.crs
    assert maps.rio.transform().almost_equals(layer.rio.transform(recalc=True))
    np.testing.assert_array_equal(maps["dominant"], abs(maps["attribution"]).argmax("feature"))


def test_at_the_points_it_agrees_with_the_model_and_with_shapley(land, store):
    found = at_points(pi.map_attribution(entangled, store, land.rasters), store)
    np.testing.assert_allclose(found["prediction"], entangled(store["patches"].values), 1e-6)
    points = pi.importance(entangled, store, pi.Shapley()).isel(model=0)
    gaps = abs(found["attribution"].values - points["attribution"].values)
    used = points["attribution_se"].values > 1e-5
    assert np.mean(gaps[used] < 3 * points["attribution_se"].values[used]) > 0.9
    assert gaps[~used].max() < 1e-4
    np.testing.assert_allclose(found["mean_prediction"], points["mean_prediction"], 1e-6)


def test_with_every_point_as_a_donor_a_forest_gets_its_exact_shapley_values(land, store):
    table = table_of(store)[["ndvi", "slope", "wetness"]]
    forest = RandomForestRegressor(5, max_depth=5, random_state=0).fit(table, store["carbon"])
    maps = pi.map_attribution(
        forest, store, land.rasters, pi.Shapley(draws=12), rows=range(12), bounds=corner(store, 1)
    )
    cell = {
        name: rioxarray.open_rasterio(land.rasters / f"{name}.tif").sel(x=maps.x, y=maps.y).item()
        for name in table
    }

    def worth(present):
        return forest.predict(table[:12].assign(**{name: cell[name] for name in present})).mean()

    for name in table:
        before = [order[: order.index(name)] for order in itertools.permutations(table)]
        exact = sum(worth([*own, name]) - worth(own) for own in before) / math.factorial(3)
        assert maps["attribution"].sel(feature=name).item() == pytest.approx(exact, abs=1e-5)


def test_models_are_averaged_and_values_add_up_in_their_space(land, store):
    def ndvi(x):
        return x[:, 4, 2, 2]

    members = [pi.Model(f, transform="log") for f in (lambda x: entangled(x) / 20, ndvi)]
    one, other, both = (
        pi.map_attribution(own, store, land.rasters, bounds=corner(store))
        for own in (*members, members)
    )
    predictions = [one["prediction"], other["prediction"]]
    np.testing.assert_allclose(both["prediction"], np.mean(predictions, axis=0), 1e-5)
    np.testing.assert_allclose(both["prediction_sd"], np.std(predictions, 0, ddof=1), atol=1e-6)
    assert "prediction_sd" not in one
    in_their_space = (np.log(one["prediction"]) + np.log(other["prediction"])) / 2
    total = both["attribution"].sum("feature") + both["mean_prediction"]
    np.testing.assert_allclose(total, in_their_space, atol=1e-5)
    with pytest.raises(pi.PatchimpError, match=r"'log', 'none'.*Map them apart"):
        pi.map_attribution([members[0], ndvi], store, land.rasters)
    percent = pi.Model(lambda x: 100 * ndvi(x), transform=(lambda y: 100 * y, lambda z: z / 100))
    with pytest.raises(pi.PatchimpError, match="different scales"):
        pi.map_attribution(
            [pi.Model(ndvi, transform=(np.log, np.exp)), percent], store, land.rasters
        )


@pytest.mark.slow
def test_tiles_batches_bounds_and_steps_change_nothing(land, store, monkeypatch):
    def mapped(**options):
        return pi.map_attribution(entangled, store, land.rasters, pi.Shapley(draws=2), **options)

    whole = mapped(bounds=corner(store, 40))
    xr.testing.assert_equal(mapped(bounds=corner(store, 40), compute=False).compute(), whole)
    monkeypatch.setattr(job, "_TILE_BYTES", 4 * 7 * 45)
    monkeypatch.setattr(models, "BATCH_BYTES", 800 * 17)
    for part in (mapped(bounds=corner(store, 22)), mapped(bounds=corner(store, 40), step=3)):
        assert part.sizes["x"] > 10
        same_cells = whole.sel(x=part["x"], y=part["y"])
        for name in ("prediction", "attribution"):
            xr.testing.assert_allclose(part[name], same_cells[name], atol=1e-6)


@pytest.mark.slow
def test_groups_and_a_choice_of_features(land, store):
    options = {"groups": {"wet": ["wetness", "slope"]}, "bounds": corner(store, 10)}
    whole = pi.map_attribution(entangled, store, land.rasters, **options)
    some = pi.map_attribution(entangled, store, land.rasters, features=["ndvi", "wet"], **options)
    assert list(some["feature"].values) == ["ndvi", "wet"]
    xr.testing.assert_allclose(some["attribution"], whole["attribution"].sel(feature=some.feature))
    assert not whole["attribution"].sel(feature="noise").any()


def test_classes_get_their_dimension(land, store):
    kind = np.array(["clay", "peat", "sand"])[np.digitize(store["carbon"], [2.5, 4])]
    store = store.assign(kind=("point", kind))
    forest = RandomForestClassifier(4, max_depth=4, random_state=0).fit(table_of(store), kind)
    maps = pi.map_attribution(forest, store, land.rasters, pi.Shapley(draws=2), target="kind")
    assert maps["attribution"].dims == ("label", "feature", "y", "x")
    assert list(maps["label"].values) == ["clay", "peat", "sand"]
    expected = forest.predict_proba(table_of(store))
    np.testing.assert_allclose(at_points(maps, store)["prediction"].T, expected, atol=1e-6)
    total = maps["attribution"].sum("feature") + maps["mean_prediction"]
    np.testing.assert_allclose(total, maps["prediction"], atol=1e-5)
    leader = abs(maps["attribution"]).argmax("feature")
    assert (maps["dominant"] == leader).mean() > 0.7
    assert (maps["dominant"].fillna(leader) == leader).all()
    assert maps["attribution_error"].dims == ("label", "feature")


def test_several_outputs_get_their_dimension(land, store):
    store = store.assign(twice=2 * store["carbon"])
    maps = pi.map_attribution(
        lambda x: entangled(x)[:, None] * [1, 2],
        store,
        land.rasters,
        target=["carbon", "twice"],
        bounds=corner(store, 9),
    )["attribution"]
    np.testing.assert_allclose(2 * maps.sel(target="carbon"), maps.sel(target="twice"), atol=1e-5)


@pytest.mark.slow
def test_a_network_takes_its_shortcut_and_gives_what_it_gives_directly(land, store):
    import torch

    from tests.small_cnn import TwoWindows

    torch.manual_seed(0)
    model = pi.Model(TwoWindows(8).eval(), pi.Inputs([3, 5]).fit(store))
    fast, direct = (
        pi.map_attribution(model, store, land.rasters, pi.Shapley(draws=2), step=9, accelerate=own)
        for own in (True, False)
    )
    assert "first_layer" in fast.attrs["routes"]
    assert fast["prediction"].notnull().all()
    xr.testing.assert_allclose(fast["attribution"], direct["attribution"], atol=1e-6)


def test_a_map_of_a_weighted_ensemble(land, store):
    inputs = pi.Inputs([1], channels=["slope", "ndvi"])
    slope, ndvi = (lambda x, at=at: x[:, at, 0, 0] for at in (0, 1))
    members = [pi.Model(slope, inputs), pi.Model(ndvi, inputs, ensemble_weight=3)]
    whole = pi.Model(lambda x: (slope(x) + 3 * ndvi(x)) / 4, inputs)
    found, wanted = (pi.map_attribution(m, store, land.rasters, step=20) for m in (members, whole))
    for name in ("prediction", "attribution", "mean_prediction"):
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-5)


@pytest.mark.slow
def test_gradients_agree_with_those_at_the_points_and_report_their_gap(land, store):
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Conv2d(8, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 1)
    )
    model = pi.Model(net.eval(), pi.Inputs([3]).fit(store))
    method = pi.Shapley(estimator="gradients", draws=8)
    found = at_points(pi.map_attribution(model, store, land.rasters, method), store)
    expected = pi.importance(model, store, method)["attribution"].values[0]
    assert np.linalg.norm(found["attribution"] - expected) < 0.15 * np.linalg.norm(expected)
    total = found["attribution"].sum("feature") + found["attribution_gap"]
    np.testing.assert_allclose(total + found["mean_prediction"], found["prediction"], atol=1e-5)


def test_gradients_that_miss_a_jump_are_warned_of(land, store):
    import torch

    class Stepped(torch.nn.Module):
        def forward(self, x):
            return (x.sum(dim=(1, 2, 3)) / 100 + (x[:, 0, 0, 0] > 0))[:, None]

    model = pi.Model(Stepped(), pi.Inputs([1], channels=["ndvi", "slope"]).fit(store))
    with pytest.warns(pi.PatchimpWarning, match="miss its predictions"):
        pi.map_attribution(model, store, land.rasters, pi.Shapley(estimator="gradients"), step=50)


def test_a_map_beyond_memory_is_refused(land, store, monkeypatch):
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 5e8)

    def many_outputs(x):
        return x[:, :1, 2, 2].repeat(200, axis=1)

    with pytest.raises(pi.PatchimpError, match=r"map would take 0\.3 GB.*0\.5 GB.*out="):
        pi.map_attribution(many_outputs, store, land.rasters, target=[])


@pytest.mark.slow
def test_a_map_kept_in_another_scheme_is_refused_and_still_opens(land, store, tmp_path):
    def run():
        return pi.map_attribution(entangled, store, land.rasters, step=20, out=tmp_path / "map")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("patchimp._maps.job.MapJob.scheme", 2)
        before = run()["attribution"].values
    with pytest.raises(pi.PatchimpError, match="from another release"):
        run()
    np.testing.assert_array_equal(pi.open_result(tmp_path / "map")["attribution"], before)
