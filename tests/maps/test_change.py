"""Maps of change, against a loop over every coalition."""

import json
from itertools import combinations
from math import factorial

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor

import patchimp as pi
from patchimp._cli import main
from tests.maps.support import cell_store, grid_of, noise

NAMES = [f"l{n}" for n in range(10)]


@pytest.fixture(scope="module")
def past():
    return grid_of(**{name: noise(n, 15, 18).astype("float32") for n, name in enumerate(NAMES)})


@pytest.fixture(scope="module")
def points(past):
    return cell_store(past, count=150)


def shifted(past, names):
    """Return just the layers that change."""
    return past[list(names)].map(lambda layer: layer + 1 + layer.roll(x=3) / 2)


def bent(rows):
    """Every layer acts together with every other."""
    rows = np.asarray(rows).reshape(len(rows), -1)
    return np.tanh(rows @ np.linspace(0.1, 0.5, 10)) + rows[:, 1] * rows[:, 2] * rows[:, 9] / 4


def by_every_coalition(predict, past, later):
    """Return the (layer, y, x) Shapley values of the change."""
    changed = list(later.data_vars)
    worth = {}
    for size in range(len(changed) + 1):
        for coalition in combinations(changed, size):
            mixed = past.assign({name: later[name] for name in coalition})
            worth[frozenset(coalition)] = predict(mixed.to_dataarray().values.reshape(10, -1).T)
    values = np.zeros((10, past.sizes["y"] * past.sizes["x"]))
    for coalition, predicted in worth.items():
        for name in coalition:
            weight = factorial(len(coalition) - 1) * factorial(len(changed) - len(coalition))
            step = predicted - worth[coalition - {name}]
            values[NAMES.index(name)] += weight * step / factorial(len(changed))
    return values.reshape(10, past.sizes["y"], -1)


@pytest.mark.parametrize("changed", [["l2"], ["l9", "l1", "l2"], NAMES[5:]])
def test_a_few_changed_layers_get_their_exact_shares(past, points, changed):
    later = shifted(past, changed)
    maps = pi.map_attribution(bent, points, later, before=past)
    np.testing.assert_allclose(maps["attribution"], by_every_coalition(bent, past, later), 0, 1e-5)
    assert not maps["attribution"].drop_sel(feature=changed).any()
    assert maps.attrs["error"] == 0
    assert "mean_prediction" not in maps
    assert set(json.loads(maps.attrs["changed"])) == set(changed)
    for name, rasters in [("prediction_before", past), ("prediction", past.assign(later))]:
        expected = bent(rasters.to_dataarray().values.reshape(10, -1).T)
        np.testing.assert_allclose(maps[name].values.ravel(), expected, atol=1e-5)
    xr.testing.assert_identical(
        pi.map_attribution(bent, points, past.assign(later), before=past), maps
    )


@pytest.mark.slow
def test_many_changed_layers_meet_the_goal_and_add_up(past, points):
    later = shifted(past, NAMES[1:])
    maps = pi.map_attribution(bent, points, later, pi.Shapley(error=0.08), before=past)
    truth = by_every_coalition(bent, past, later)
    true_error = np.linalg.norm(maps["attribution"] - truth) / np.linalg.norm(truth)
    assert 0.001 < true_error < 0.08
    assert 1 / 1.5 < maps.attrs["error"] / true_error < 1.5
    assert not maps["attribution"].sel(feature="l0").any()
    assert (maps["attribution_error"] > 0).values.tolist() == [False] + [True] * 9
    change = maps["prediction"] - maps["prediction_before"]
    np.testing.assert_allclose(maps["attribution"].sum("feature"), change, atol=1e-5)


def test_a_change_in_one_cell_of_many_is_not_taken_for_exact():
    past = grid_of(**{name: noise(n, 150, 150).astype("float32") for n, name in enumerate(NAMES)})
    later = past.copy(deep=True)
    for name in NAMES:
        later[name][70, 70] += 1
    maps = pi.map_attribution(bent, cell_store(past), later, before=past, applicability=False)
    assert maps.attrs["error"] > 0.001
    assert maps["dominant"].count() <= 1 == maps["attribution"].any("feature").sum()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forest", "classifier", "logit"])
def test_trees_take_their_shortcut(past, points, kind):
    table = points["patches"].values[:, :, 0, 0]
    method, later = pi.Shapley(), shifted(past, NAMES[3:] if kind == "forest" else NAMES[6:])
    if kind == "forest":
        model = RandomForestRegressor(5, max_depth=5, random_state=0).fit(table, bent(table))
        predict = model.predict
    else:
        model = GradientBoostingClassifier(n_estimators=8, random_state=0).fit(
            table, bent(table) > 0
        )
        predict = (
            model.decision_function if kind == "logit" else lambda x: model.predict_proba(x)[:, 1]
        )
        method = pi.Shapley(scale="logit" if kind == "logit" else "model")
    maps = pi.map_attribution(
        pi.Model(model, pi.Inputs([1], layout="table")), points, later, method, before=past
    )
    assert "forest" in maps.attrs["routes"]
    assert "exact" in maps.attrs["method"]
    np.testing.assert_allclose(
        maps["attribution"], by_every_coalition(predict, past, later), 0, 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "changed"), [("swaps", 4), ("swaps", 7), ("gradients", 4)])
def test_a_network_s_patches_change_whole(past, estimator, changed):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(10, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 1)
    net = torch.nn.Sequential(*layers).eval().requires_grad_(False)
    x, y = np.meshgrid(past["x"][1:-1], past["y"][1:-1])
    cells = pd.DataFrame({"x": x.ravel(), "y": y.ravel()})
    store, later = pi.extract(past, cells, window=3), shifted(past, NAMES[:changed])

    def predict(rows):
        grid = torch.as_tensor(rows.T.reshape(1, 10, 15, 18))
        inner = net[3](net[1](net[0](grid))[0].permute(1, 2, 0))[..., 0]
        return np.pad(inner.numpy(), 1).ravel()

    maps = pi.map_attribution(net, store, later, pi.Shapley(estimator=estimator), before=past)
    inner = maps.isel(x=slice(1, -1), y=slice(1, -1))
    truth = by_every_coalition(predict, past, later)[:, 1:-1, 1:-1]
    assert np.linalg.norm(inner["attribution"] - truth) < 0.1 * np.linalg.norm(truth)
    total = inner["attribution"].sum("feature") + inner.get("attribution_gap", 0)
    np.testing.assert_allclose(total, inner["prediction"] - inner["prediction_before"], atol=1e-5)


def test_groups_features_and_the_targets_units(past, points):
    model = pi.Model(lambda x: x[:, :3, 0, 0].sum(axis=1) / 4, transform="log")
    later = shifted(past, ["l0", "l1", "l2"])
    options = {"groups": {"both": ["l0", "l1"]}, "features": ["l5", "both"], "before": past}
    maps = pi.map_attribution(model, points, later, pi.Shapley(scale="target"), **options)
    then, now = (np.exp(rasters / 4) for rasters in (past, later))
    expected = (now["l0"] * now["l1"] - then["l0"] * then["l1"]) * (now["l2"] + then["l2"]) / 2
    np.testing.assert_allclose(maps["attribution"].sel(feature="both"), expected, atol=1e-4)
    assert not maps["attribution"].sel(feature="l5").any()


def test_a_cell_is_blank_if_either_time_is(past, points):
    def logarithm(x):
        if (x[:, 0] < -9).any():
            raise ArithmeticError
        return bent(x)

    later, earlier = shifted(past, ["l0", "l1"]), past.copy(deep=True)
    later["l0"][0, 0], later["l1"][0, 1] = -10, np.nan
    earlier["l0"][1, 0], earlier["l1"][1, 1] = -10, np.nan
    with pytest.warns(pi.PatchimpWarning, match="^2 of the map's 270 .* 2 of .* gap in 'l1'"):
        maps = pi.map_attribution(logarithm, points, later, before=earlier)
    for name in ("prediction", "prediction_before", "dissimilarity"):
        assert maps[name][:2, :2].isnull().all()
        assert maps[name].isnull().sum() == 4


def test_applicability_is_that_of_the_later_rasters(past, points):
    later = past.assign(l9=past["l9"] + 4)
    change = pi.map_attribution(bent, points, later, before=past)
    with pytest.warns(pi.PatchimpWarning, match="other values of 'l9'"):
        plain = pi.map_attribution(bent, points, later, pi.Shapley(draws=2))
    xr.testing.assert_equal(
        change["dissimilarity"], plain["dissimilarity"].drop_vars("mean_prediction")
    )
    assert (change["dominant"] == 9).all()


def test_an_earlier_date(past):
    years = pd.to_datetime(["2000-01-01", "2020-01-01"])
    rasters = past[["l0"]].assign(heat=past["l1"] * xr.DataArray([1, 3], {"time": years}))
    table = pd.DataFrame({"x": past["x"][:12], "y": past["y"][:12], "day": years.repeat(6)})
    store = pi.extract(rasters, table, window=1, time="day")
    for before in (2000, "2000-01-01", years[0]):
        maps = pi.map_attribution(
            lambda x: x[:, 0, 0, 0] * x[:, 1, 0, 0], store, rasters, time=2020, before=before
        )
        heat = maps["attribution"].sel(feature="heat")
        np.testing.assert_allclose(heat, 2 * past["l0"] * past["l1"], atol=1e-5)


def test_mistakes_are_named(past, points):
    later = shifted(past, ["l1"])
    with pytest.raises(pi.PatchimpError, match="give the later one too"):
        pi.map_attribution(bent, points, later, before=1990)
    with pytest.raises(pi.PatchimpError, match="no background"):
        pi.map_attribution(bent, points, later, before=past, rows=range(9))
    with pytest.raises(pi.PatchimpError, match="lack the layers 'l0'"):
        pi.map_attribution(bent, points, past, before=later)
    with pytest.warns(pi.PatchimpWarning, match="'l2_2050' are not among those of `before`"):
        pi.map_attribution(bent, points, later.assign(l2_2050=past["l2"] + 1), before=past)
    with pytest.warns(pi.PatchimpWarning, match="No layer that the models read differs"):
        maps = pi.map_attribution(bent, points, past, before=past)
    assert not maps["attribution"].any()


def test_on_disk_and_on_a_cluster(past, points, tmp_path, cluster):
    later, limit = shifted(past, NAMES[2:]), {"value": 99}
    earlier = past.copy(deep=True)
    earlier["l2"][14, 17] = 50

    def capped(x):
        return np.minimum(x[:, 2, 0, 0], limit["value"]) + np.tanh(x.sum(axis=(1, 2, 3)))

    call = {"models": capped, "store": points, "rasters": later, "before": earlier}
    expected = pi.map_attribution(**call)
    call["out"] = tmp_path / "change.zarr"
    with dask.config.set(scheduler=cluster):
        xr.testing.assert_identical(pi.map_attribution(**call).compute(), expected)
    xr.testing.assert_identical(pi.map_attribution(**call).compute(), expected)
    with pytest.raises(pi.PatchimpError, match="the layer 'l2 before'"):
        pi.map_attribution(**call | {"before": past})
    limit["value"] = 49
    with pytest.raises(pi.PatchimpError, match="What changed: the predictions"):
        pi.map_attribution(**call)


def test_from_a_job_file(past, points, tmp_path):
    later = shifted(past, ["l1", "l2"])
    for folder, rasters in [("1990", past), ("2050", later)]:
        (tmp_path / folder).mkdir()
        for name, layer in rasters.items():
            layer.rio.to_raster(tmp_path / folder / f"{name}.tif")
    pi.save_store(points, tmp_path / "store.zarr")
    (tmp_path / "product.py").write_text(
        "def build():\n    return lambda x: x[:, 1:3, 0, 0].prod(1)"
    )
    job = tmp_path / "job.toml"
    job.write_text(
        'data = "store.zarr"\nrasters = "2050"\nbefore = "1990"\nout = "change.zarr"\n'
        '[models.model]\nload = "product.py:build"\n'
    )
    dry_run = CliRunner().invoke(main, ["map", str(job), "--dry-run"], catch_exceptions=False)
    assert "Predictions:  1,080" in dry_run.output
    run = CliRunner().invoke(main, ["map", str(job)], catch_exceptions=False)
    assert run.exit_code == 0, run.output
    expected = by_every_coalition(lambda rows: rows[:, 1] * rows[:, 2], past, later)
    maps = pi.open_result(tmp_path / "change.zarr")
    np.testing.assert_allclose(maps["attribution"], expected, atol=1e-5)
