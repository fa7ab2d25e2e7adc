"""A map's measured error, against the Shapley values of models that have a closed form."""

import json

import numpy as np
import pytest
import xarray as xr

import patchimp as pi
from tests.maps.support import cell_store, grid_of, noise

pytestmark = pytest.mark.slow

LAYERS = 8


@pytest.fixture(scope="module")
def rasters():
    return grid_of(**{f"l{n}": noise(n, 30, 30) for n in range(LAYERS)})


@pytest.fixture(scope="module")
def points(rasters):
    return cell_store(rasters, count=300, extent=30)


def products(patches):
    """Three products of two layers, a layer by itself, and one that is not used."""
    centres = patches[:, :, 0, 0]
    return (centres[:, 0:6:2] * centres[:, 1:6:2]).sum(axis=1) + 2 * centres[:, 6]


def true_values(rasters, points):
    """Return the (feature, y, x) Shapley values of `products`."""
    cells, background = rasters.to_dataarray().values, points["patches"].values[:, :, 0, 0].T
    means, values = background.mean(axis=1), np.zeros_like(cells)
    for layer in range(6):
        partner = layer ^ 1
        with_partner = (cells[layer] - means[layer]) * cells[partner]
        without = cells[layer] * means[partner] - np.mean(background[layer] * background[partner])
        values[layer] = (with_partner + without) / 2
    values[6] = 2 * (cells[6] - means[6])
    return values


def relative_error(maps, truth):
    return np.linalg.norm(maps["attribution"] - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("draws", [2, 8])
def test_the_stated_error_is_the_true_one(rasters, points, draws, seed):
    method = pi.Shapley(draws=draws, error=0.01, seed=seed)
    maps, truth = (
        pi.map_attribution(products, points, rasters, method),
        true_values(rasters, points),
    )
    assert len(json.loads(maps.attrs["donors"])) == draws
    assert 1 / 1.5 < maps.attrs["error"] / relative_error(maps, truth) < 1.5
    by_feature = np.sqrt(np.mean((maps["attribution"].values - truth) ** 2, axis=(1, 2)))
    np.testing.assert_allclose(maps["attribution_error"], by_feature, atol=0.6 * by_feature.max())
    np.testing.assert_allclose(maps["attribution_error"][6:], 0, atol=1e-5)


def test_a_map_draws_until_it_meets_its_goal(rasters, points):
    truth, draws = true_values(rasters, points), []
    for goal in (0.3, 0.02):
        maps = pi.map_attribution(products, points, rasters, pi.Shapley(error=goal))
        assert max(maps.attrs["error"], relative_error(maps, truth)) < goal
        draws.append(json.loads(maps.attrs["settings"])["draws"])
        assert f"{draws[-1]} draws" in maps.attrs["method"]
    assert draws[0] == 8 < draws[1]


def test_the_error_is_that_of_the_maps_own_cells(rasters):
    far = rasters * xr.where(rasters["x"] > 150, 8, 1)
    points = cell_store(far, extent=15)
    near, away = (
        pi.map_attribution(products, points, far, pi.Shapley(draws=4), bounds=(west, -300, east, 0))
        for west, east in ((0, 150), (150, 300))
    )
    assert away["attribution_error"].sum() > 4 * near["attribution_error"].sum()


def test_a_goal_beyond_the_cap_is_warned_of(rasters, points):
    with pytest.warns(pi.PatchimpWarning, match=r"over error=0\.0001.*256 draws.*draws=\d+"):
        maps = pi.map_attribution(products, points, rasters, pi.Shapley(error=1e-4), step=10)
    assert maps.attrs["error"] > 1e-4


def test_each_target_meets_the_goal_whatever_its_units(rasters, points):
    def both(patches):
        return np.column_stack([1e4 * patches[:, 7, 0, 0], products(patches)])

    store = points.assign(large=points["x"], small=points["y"])
    method, target = pi.Shapley(error=0.03), ["large", "small"]
    maps = pi.map_attribution(both, store, rasters, method, target=target)
    assert relative_error(maps.sel(target="small"), true_values(rasters, points)) < 0.03


def test_dominant_is_blank_where_it_is_in_doubt(rasters, points):
    maps = pi.map_attribution(products, points, rasters, pi.Shapley(draws=2))
    true_leader = np.abs(true_values(rasters, points)).argmax(axis=0)
    is_named = maps["dominant"].notnull().values
    is_wrong = abs(maps["attribution"]).argmax("feature").values != true_leader
    assert 0.4 < is_named.mean() < 0.95
    assert is_wrong[is_named].mean() < is_wrong[~is_named].mean() / 4
    constant = pi.map_attribution(lambda x: np.ones(len(x)), points, rasters, step=10)
    assert constant["dominant"].isnull().all()
    assert constant.attrs["error"] == 0


def test_an_estimate_foresees_the_draws(rasters, points):
    method = pi.Shapley(error=0.03)
    maps = pi.map_attribution(products, points, rasters, method)
    foreseen = pi.estimate(products, points, rasters, method).draws
    assert foreseen > 8
    assert 1 / 4 <= foreseen / json.loads(maps.attrs["settings"])["draws"] <= 4
