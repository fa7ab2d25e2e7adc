"""Fitted values of small networks, against the Shapley values that enumeration gives."""

import json
from math import comb

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot as plt

import patchimp as pi
from patchimp._maps.tiles import TileWork
from tests.maps.support import grid_of, noise
from tests.report.test_figures import caption

torch = pytest.importorskip("torch")
nn = torch.nn

SIDE, LAYERS, POINTS = 64, 6, 40
SOME_CELLS = np.arange(0, SIDE**2, 11)


class Formula(nn.Module):
    """A network that works out a function of the layers' means over a patch."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, patches):
        return self.function(*patches.mean((2, 3)).T)


def gentle(a, b, c, d, e, unused):
    return a + torch.tanh(b / 2) + 0.3 * c * d + 0.5 * nn.functional.softplus(e + a)


def pure_interactions(a, b, c, d, e, f):
    return torch.tanh(2 * a * b) + torch.sin(2 * c * d) + torch.tanh(a * e * f)


def cnn(channels=LAYERS, outputs=1, seed=0):
    torch.manual_seed(seed)
    steps = [nn.Conv2d(channels, 8, 2), nn.SiLU(), nn.Flatten(), nn.Linear(32, outputs)]
    return nn.Sequential(*steps).eval()


def places(rasters, cells):
    rows, cols = np.divmod(cells, SIDE)
    return pd.DataFrame({"x": rasters["x"].values[cols], "y": rasters["y"].values[rows]})


def store_of(rasters, window=1, **options):
    """Return a store of points in the north of the map, off its rim."""
    random = np.random.default_rng(0)
    cells = random.integers(1, 30, POINTS) * SIDE + random.integers(1, SIDE - 1, POINTS)
    return pi.extract(rasters, places(rasters, cells), window=window, **options)


def layers(side=SIDE):
    return {f"l{n}": noise(n, side, side) for n in range(LAYERS)}


@pytest.fixture(scope="module")
def rasters():
    return grid_of(**layers())


def mapped(model, store, rasters, method=None, **options):
    method = method or pi.Shapley()
    return pi.map_attribution(model, store, rasters, method, applicability=False, **options)


def enumerated(predict, cells, points, units=None):
    """Return (output, unit, cell) Shapley values, given each unit's channels."""
    units = units or [[channel] for channel in range(cells.shape[1])]
    values = 0
    for coalition in range(2 ** len(units)):
        is_in = np.array([coalition >> unit & 1 for unit in range(len(units))], bool)
        mixed = np.repeat(points[:, None], len(cells), axis=1)
        for unit in np.flatnonzero(is_in):
            mixed[:, :, units[unit]] = cells[:, units[unit]]
        with torch.no_grad():
            predicted = np.asarray(predict(torch.as_tensor(np.concatenate(mixed))))
        worth = predicted.reshape(len(points), len(cells), -1).mean(axis=0, dtype=float)
        others = is_in.sum() - is_in
        orders = len(units) * np.array([comb(len(units) - 1, count) for count in others])
        values = values + np.einsum("u,co->ouc", np.where(is_in, 1, -1) / orders, worth)
    return values


def truth_at(cells, predict, inputs, store, rasters, units=None, **options):
    at_cells = pi.extract(rasters, places(rasters, cells), window=store.sizes["row"], **options)
    return enumerated(predict, inputs.arrays(at_cells)[0], inputs.arrays(store)[0], units)


def values_at(maps, cells):
    """Return a map's (output, feature, cell) attributions."""
    return maps["attribution"].values.reshape(-1, maps.sizes["feature"], SIDE**2)[..., cells]


def true_error(maps, truth, cells=SOME_CELLS):
    return np.linalg.norm(values_at(maps, cells) - truth) / np.linalg.norm(truth)


def assert_honest(maps, truth, cells=SOME_CELLS, goal=0.1):
    error = true_error(maps, truth, cells)
    assert error < goal
    assert maps.attrs["error"] < goal
    assert error / 1.5 < maps.attrs["error"] < 1.5 * error + 0.02


def assert_adds_up(maps):
    total = maps["attribution"].sum("feature", skipna=False) + maps["mean_prediction"]
    np.testing.assert_allclose(total, maps["prediction"], atol=1e-4)


def test_a_network_is_fitted_by_default(rasters):
    net, store = Formula(gentle), store_of(rasters)
    maps = mapped(net, store, rasters)
    assert maps.attrs["fitted_to"] == "1 gradient"
    assert maps.attrs["method"] == "shapley, fitted to 1 gradient, ranked by attribution"
    truth = truth_at(SOME_CELLS, net, pi.Inputs(), store, rasters)
    assert_honest(maps, truth)
    assert_adds_up(maps)
    assert not maps["attribution"].sel(feature="l5").any()


def test_the_caption_says_that_values_are_fitted(rasters):
    maps = mapped(Formula(gentle), store_of(rasters), rasters)
    assert "fitted to 1 gradient" in caption(pi.plot_map(maps, "l0"))
    plt.close()


def test_an_estimate_foresees_which_way_is_taken(rasters, monkeypatch):
    monkeypatch.setattr("patchimp._api.estimate._SECONDS_TO_SPEND", 0.01)
    store, options = store_of(rasters), {"rasters": rasters, "applicability": False}
    fitted = pi.estimate(Formula(gentle), store, **options)
    swapped = pi.estimate(Formula(pure_interactions), store, pi.Shapley(error=0.03), **options)
    assert "6 features, fitted to 1 gradient\n" in repr(fitted)
    assert swapped.fitted_to is None
    assert swapped.predictions > 50 * fitted.predictions

    monkeypatch.setattr("patchimp._api.estimate._SECONDS_FOR_A_PILOT", 0)
    untried = pi.estimate(Formula(pure_interactions), store, **options)
    assert untried.fitted_to == "1 gradient, if that meets the error"


@pytest.mark.slow
def test_pure_interactions_fall_back_step_by_step(rasters):
    net, store = Formula(pure_interactions), store_of(rasters)
    truth = truth_at(SOME_CELLS, net, pi.Inputs(), store, rasters)
    ways = []
    for goal in (0.8, 0.45, 0.15, 0.07):
        maps = mapped(net, store, rasters, pi.Shapley(error=goal))
        assert_honest(maps, truth, goal=goal)
        assert_adds_up(maps)
        by_feature = np.sqrt(np.mean((values_at(maps, SOME_CELLS) - truth)[0] ** 2, axis=1))
        np.testing.assert_allclose(maps["attribution_error"], by_feature, atol=by_feature.max() / 2)
        ways.append(maps.attrs.get("fitted_to", "swaps"))
    assert ways[0] == "1 gradient"
    assert ways[1] == "10 gradients"
    assert ways[2].startswith("10 gradients and")
    assert ways[3] == "swaps"


@pytest.mark.slow
@pytest.mark.parametrize("far_cells", [4, 120, 2000])
def test_the_error_holds_far_beyond_the_points(far_cells):
    """The fewest far cells are among no labels, and yet they hold most of the map's squares."""
    cells = layers()
    is_far = np.arange(SIDE**2) >= SIDE**2 - far_cells
    for name in ("l1", "l2", "l3"):
        cells[name].flat[is_far] += 40 if far_cells < 10 else 5
    rasters, net = grid_of(**cells), Formula(gentle)
    store = store_of(rasters)
    maps = mapped(net, store, rasters)
    assert_adds_up(maps)
    sample = np.union1d(SOME_CELLS, np.flatnonzero(is_far)[-4:])
    truth = truth_at(sample, net, pi.Inputs(), store, rasters)
    far = is_far[sample]
    assert true_error(maps, truth[..., far], sample[far]) < 0.15
    assert true_error(maps, truth, sample) < 1.5 * maps.attrs["error"] < 0.15


def test_a_rare_cell_that_the_gradients_mislead_gets_swaps():
    cells = layers()
    cells["l1"][-1, -1] = 60  # where its effect has long been level, unlike its mean gradient
    rasters, net = grid_of(**cells), Formula(gentle)
    store, last = store_of(rasters), np.array([SIDE**2 - 1])
    maps = mapped(net, store, rasters)
    assert maps.attrs["fitted_to"] == "1 gradient"
    assert true_error(maps, truth_at(last, net, pi.Inputs(), store, rasters), last) < 0.1


def test_a_rare_cause_that_has_no_gradient_gets_swaps():
    cells = layers()
    cells["l5"][-1, -1] = 9
    rasters = grid_of(**cells)
    net = Formula(lambda *means: gentle(*means) + 2 * (means[5] > 8))
    maps = mapped(net, store_of(rasters), rasters)
    assert "fitted_to" in maps.attrs
    assert maps["attribution"].values[5, -1, -1] == pytest.approx(2, abs=1e-4)


@pytest.mark.slow
def test_groups_classes_and_fold_models(rasters):
    store = store_of(rasters, window=3)
    nets = [nn.Sequential(cnn(outputs=3, seed=seed), nn.Softmax(1)) for seed in range(2)]
    inputs, folds = pi.Inputs(fill=0.0), np.arange(POINTS) % 2
    models = {
        f"fold {fold}": pi.Model(net, inputs, classes=list("abc"), train=folds != fold)
        for fold, net in enumerate(nets)
    }
    maps = mapped(models, store, rasters, groups={"first two": ["l0", "l1"]})
    assert "fitted_to" in maps.attrs
    assert_adds_up(maps)
    units = [[0, 1] if name == "first two" else [int(name[1])] for name in maps["feature"].values]
    cells = SOME_CELLS[::3]
    truth = truth_at(cells, lambda x: (nets[0](x) + nets[1](x)) / 2, inputs, store, rasters, units)
    assert_honest(maps, truth, cells)


def test_each_target_meets_the_goal_in_its_own_units(rasters):
    def two_targets(*means):
        return torch.stack([1000 * means[0], gentle(*means) / 1000], dim=1)

    net, store = Formula(two_targets), store_of(rasters)
    maps = mapped(net, store, rasters, features=["l0", "l2", "l3"])
    assert "fitted_to" in maps.attrs
    truth = truth_at(SOME_CELLS, net, pi.Inputs(), store, rasters)[:, [0, 2, 3]]
    large, small = np.linalg.norm(values_at(maps, SOME_CELLS) - truth, axis=(1, 2))
    assert large / np.linalg.norm(truth[0]) < 1e-3
    assert small / np.linalg.norm(truth[1]) < 1.5 * maps.attrs["error"] < 0.15


class TakesGaps(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, patches):
        return self.net(torch.nan_to_num(patches, 0.3))


@pytest.mark.parametrize("fill", [0.0, None])
def test_one_hot_layers_gaps_and_a_mask(fill):
    cells = layers()
    cells["l0"] = np.digitize(cells["l0"], [-0.5, 0.5]).astype("uint8") + 1
    cells["l1"][noise(9, SIDE, SIDE) > 1.3] = np.nan
    rasters = grid_of(**cells)
    store = store_of(rasters, window=3, categorical="l0")
    net, inputs = TakesGaps(cnn(channels=8)), pi.Inputs(fill=fill)
    is_wanted = xr.ones_like(rasters["l2"], "uint8").where(rasters["x"] > 100, 0)
    maps = mapped(pi.Model(net, inputs), store, rasters, mask=is_wanted)
    assert "fitted_to" in maps.attrs
    np.testing.assert_array_equal(maps["attribution"].notnull().all("feature"), is_wanted)
    assert_adds_up(maps)
    sample = SOME_CELLS[SOME_CELLS % SIDE >= 10]
    units = [[0, 1, 2], [3], [4], [5], [6], [7]]
    truth = truth_at(sample, net, inputs, store, rasters, units, categorical="l0")
    assert_honest(maps, truth, sample)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* cells are blank although")
def test_cells_that_the_network_refuses_stay_blank():
    cells = layers()
    cells["l0"] = np.abs(cells["l0"]) + 1
    cells["l0"][-8:] = -1
    rasters = grid_of(**cells)
    net = Formula(lambda a, *others: gentle(torch.log(a), *others))
    maps = mapped(net, store_of(rasters), rasters)
    assert "fitted_to" in maps.attrs
    np.testing.assert_array_equal(maps["attribution"].isnull().any("feature"), cells["l0"] < 0)
    assert_adds_up(maps)


def without_gradients(*means):
    return torch.as_tensor(gentle(*means).detach().numpy())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "options"),
    [
        (Formula(gentle), pi.Shapley(), {"step": 2}),
        (Formula(gentle), pi.Shapley(draws=8), {}),
        (Formula(gentle), pi.Shapley(), {"accelerate": False}),
        (Formula(without_gradients), pi.Shapley(), {}),
        (pi.Model(Formula(gentle), transform="log"), pi.Shapley(scale="target", error=0.5), {}),
    ],
    ids=["small", "draws", "not accelerated", "no gradient", "curved scale"],
)
def test_these_maps_keep_swaps(rasters, model, method, options):
    maps = mapped(model, store_of(rasters), rasters, method, **options)
    assert "fitted_to" not in maps.attrs
    assert json.loads(maps.attrs["settings"])["draws"] >= 8
    assert_adds_up(maps)


@pytest.mark.slow
def test_values_do_not_depend_on_tiles_batches_or_resuming(rasters, tmp_path, monkeypatch):
    net, store = Formula(gentle), store_of(rasters)
    whole = mapped(net, store, rasters)
    with monkeypatch.context() as patched:
        patched.setattr("patchimp._maps.job._FEWEST_TILES", 3)
        other_tiles = mapped(net, store.isel(point=slice(None, None, -1)), rasters, batch_size=100)
    np.testing.assert_allclose(other_tiles["attribution"], whole["attribution"], atol=1e-4)

    out = tmp_path / "maps.zarr"
    map_tile, tiles_done = TileWork.map_tile, []

    def stop_at_the_fourth(work, tick, region):
        if len(tiles_done) == 3:
            raise KeyboardInterrupt
        tiles_done.append(region)
        return map_tile(work, tick, region)

    with monkeypatch.context() as patched, dask.config.set(scheduler="synchronous"):
        patched.setattr(TileWork, "map_tile", stop_at_the_fourth)
        with pytest.raises(KeyboardInterrupt):
            mapped(net, store, rasters, out=out)
    resumed = mapped(net, store, rasters, out=out)
    np.testing.assert_allclose(resumed["attribution"], whole["attribution"], atol=1e-4)
    assert pi.open_result(out).attrs["fitted_to"] == whole.attrs["fitted_to"]


def test_a_cluster_gives_the_same_values(rasters, cluster):
    model, store = pi.Model(cnn(), pi.Inputs(fill=0.0)), store_of(rasters, window=3)
    here = mapped(model, store, rasters)
    with dask.config.set(scheduler=cluster):
        there = mapped(model, store, rasters)
    assert there.attrs["fitted_to"] == here.attrs["fitted_to"]
    np.testing.assert_allclose(there["attribution"], here["attribution"], atol=1e-4)


def test_a_keras_network_with_its_channels_last(rasters):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    steps = [keras.layers.Conv2D(8, 2, activation="silu"), keras.layers.Flatten()]
    net = keras.Sequential([keras.Input((3, 3, LAYERS)), *steps, keras.layers.Dense(1)])
    store, inputs = store_of(rasters, window=3), pi.Inputs(fill=0.0)
    maps = mapped(pi.Model(net, pi.Inputs(fill=0.0, layout="channels_last")), store, rasters)
    assert "fitted_to" in maps.attrs

    def predict(patches):
        return net.predict_on_batch(np.moveaxis(patches.numpy(), 1, 3))

    cells = SOME_CELLS[::3]
    assert_honest(maps, truth_at(cells, predict, inputs, store, rasters), cells)
