import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import patchimp as pi
from tests.reference import driver, field


def correlated(points=400, seed=0):
    covariance = 0.9 + 0.1 * np.eye(3)
    values = np.random.default_rng(seed).multivariate_normal([0, 0, 0], covariance, points)
    return pd.DataFrame(values, columns=["a", "b", "c"])


def curve(result, feature, name="effect", model=0):
    """The edges and the values of a curve, without the padding."""
    own = result.sel(feature=feature).isel(model=model)
    kept = own["edge_value"].notnull().values
    return own["edge_value"].values[kept], own[name].values[kept]


def by_hand(predict, patches, channel, edges, weights=1):
    """The (bin, ...) mean steps, with each point's whole patch shifted to its bin's edges."""
    centre = patches[:, channel, patches.shape[2] // 2, patches.shape[3] // 2]
    steps = []
    for number in range(len(edges) - 1):
        inside = ((centre > edges[number]) | (number == 0)) & (centre <= edges[number + 1])
        ends = []
        for edge in edges[number : number + 2]:
            moved = patches[inside]
            moved[:, channel] -= centre[inside, None, None]
            moved[:, channel] += edge
            ends.append(predict(moved))
        steps.append(
            np.average(ends[1] - ends[0], 0, np.broadcast_to(weights, len(inside))[inside])
        )
    return np.array(steps)


def test_additive_curves_come_back_under_strong_correlation():
    table, curves = correlated(), {"a": np.sin, "b": np.square, "c": np.zeros_like}
    result = pi.importance(lambda t: np.sin(t["a"]) + t["b"] ** 2, table, pi.Effects())
    for name, truth in curves.items():
        edges, effect = curve(result, name)
        np.testing.assert_allclose(np.diff(effect), np.diff(truth(edges)), atol=1e-12)
        np.testing.assert_allclose(effect, truth(edges) - truth(table[name]).mean(), atol=0.2)
        np.testing.assert_allclose(curve(result, name, "effect_se")[1], 0, atol=1e-12)


@pytest.mark.parametrize("accelerate", [False, "always"])
def test_it_equals_pyale(accelerate):
    from PyALE import ale

    table = correlated(401 if accelerate else 250).assign(c=lambda t: t["c"].round(1))
    forest = RandomForestRegressor(5, random_state=0).fit(table, table.prod(axis=1) + table["a"])
    result = pi.importance(forest, table, pi.Effects(), accelerate=accelerate)
    assert result["route"].item() == ("forest" if accelerate else "direct")
    for name in table:
        theirs = ale(table, forest, [name], "continuous", 20, include_CI=False, plot=False)
        np.testing.assert_allclose(curve(result, name), (theirs.index, theirs["eff"]), atol=1e-9)


def network(store):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(8, 4, 5), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 2)
    net = torch.nn.Sequential(*layers).requires_grad_(False)
    return net, lambda x: net(torch.tensor(x)).numpy()


def window_means(store):
    inputs = pi.Inputs([1, 5], layout="table")
    [table] = inputs.arrays(store)
    classes = np.digitize(store["soc"], [-0.5, 0.5])
    forest = RandomForestClassifier(5, random_state=0).fit(table.values, classes)

    def predict(x):
        return forest.predict_proba(np.hstack([x[:, :, 2, 2], x.mean(axis=(2, 3))]))

    return pi.Model(forest, inputs), predict


@pytest.mark.parametrize(
    ("make", "route"),
    [(network, "first_layer"), (window_means, "forest"), (lambda _: (driver, driver), "direct")],
)
def test_patches_equal_a_loop_on_every_route(make, route):
    store = field(150, channels=list("abcdefgh"))
    model, predict = make(store)
    weights = np.random.default_rng(0).integers(1, 4, 150)
    store = store.drop_vars("soc").drop_attrs(deep=False)
    result = pi.importance(model, store, pi.Effects(bins=5), weights=weights, accelerate="always")
    assert result["route"].item() == route
    patches = store["patches"].values
    for channel, name in enumerate("ab"):
        edges, effect = curve(result, name)
        repeated = patches[:, channel, 2, 2].repeat(weights)
        np.testing.assert_allclose(
            (repeated[:, None] <= edges).mean(0), np.arange(6) / 5, atol=0.02
        )
        steps = by_hand(predict, patches, channel, edges, weights)
        np.testing.assert_allclose(np.diff(effect, axis=0), steps, atol=1e-5)


def test_ties_gaps_and_few_values():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "rare": np.repeat([1, 2, 7], [197, 2, 1]),
            "dry": np.maximum(random.normal(size=200), 0),
            "gappy": pd.array([None, *range(199)], "Int64"),
            "flat": 3.0,
            "drained": np.arange(200) < 50,
        }
    )

    def predict(own):
        assert own.dtypes.equals(table.dtypes)
        return own.astype(float).fillna(-1000).sum(axis=1)

    result = pi.importance(predict, table, pi.Effects())
    for name in ("rare", "flat", "drained"):
        edges, effect = curve(result, name)
        np.testing.assert_array_equal(edges, np.unique(table[name]))
        np.testing.assert_allclose(effect, edges - table[name].mean(), atol=1e-9)
    for name in ("dry", "gappy"):
        edges, effect = curve(result, name)
        assert (np.diff(edges) > 0).all()
        np.testing.assert_allclose(np.diff(effect), np.diff(edges))
    assert np.isnan(result["local_effect"].sel(feature="gappy")[0, 0])


def test_a_point_with_no_centre_is_left_out():
    store = field(80)
    store["patches"][:10, 0, 2, 2] = store["patches"][10:20, 0, 0, 0] = np.nan
    model = pi.Model(driver, pi.Inputs([5], fill=0))
    whole, rest = (pi.importance(model, store, pi.Effects(), rows=range(n, 80)) for n in (0, 10))
    np.testing.assert_allclose(curve(whole, "a"), curve(rest, "a"), atol=1e-6)


def test_a_whole_patch_becomes_each_class():
    codes = np.random.default_rng(0).integers(3, size=(90, 1, 3, 3))
    patches = np.hstack([codes == 1, codes == 2, codes[::-1] == 0]).astype("float32")
    store = pi.from_arrays(patches, channels=["rock_lime", "rock_slate", "forest"])

    def predict(x):
        return x.mean(axis=(2, 3)) @ [2, 5, 7]

    with pytest.warns(pi.PatchimpWarning, match="one-hot"):
        result = pi.importance(predict, store, pi.Effects())
    assert result["edge_label"].values.tolist() == [["lime", "slate", "other"], ["0", "1", ""]]
    shares = patches.mean(axis=(0, 2, 3))
    expected = np.array([2, 5, 0]) - shares[:2] @ [2, 5], 7 * (np.arange(2) - shares[2])
    for name, own in zip(("rock", "forest"), expected, strict=True):
        np.testing.assert_allclose(curve(result, name)[1], own, atol=1e-5)
    error = (patches[:, 2].mean(axis=(1, 2)) * 7).std(ddof=1) / np.sqrt(90)
    np.testing.assert_allclose(curve(result, "forest", "effect_se")[1], error, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_a_column_of_text(dtype):
    soil = pd.Series(np.resize(["sand", "clay", "loam", "sand"], 400), dtype=dtype)
    table, levels = correlated().assign(soil=soil), {"clay": 4, "loam": 0, "sand": -2}
    encoder = OneHotEncoder(), make_column_selector(dtype_exclude="number")
    model = make_pipeline(
        make_column_transformer(encoder, remainder="passthrough"), LinearRegression()
    ).fit(table, soil.map(levels).astype(float) + table["a"])
    result = pi.importance(model, table, pi.Effects(), accelerate="always")
    assert result["route"].item() == "linear"
    assert result["edge_label"].sel(feature="soil").values[:3].tolist() == list(levels)
    np.testing.assert_allclose(curve(result, "soil")[1], list(levels.values()), atol=1e-9)


def test_a_raster_of_codes_and_named_inputs():
    random = np.random.default_rng(0)
    store = field(90).assign(cover=(("point", "row", "col"), random.choice([3, 8], (90, 5, 5))))

    def predict(patches, cover):
        assert cover.dtype == np.int64
        return patches[:, 0, 2, 2] + cover.mean(axis=(1, 2))

    model = pi.Model(predict, pi.Inputs({"patches": 5, "cover": "cover"}))
    result = pi.importance(model, store, pi.Effects())
    assert result["edge_label"].sel(feature="cover").values[:2].tolist() == ["3", "8"]
    np.testing.assert_allclose(curve(result, "cover")[1], [3, 8] - store["cover"].values.mean())


def test_folds_share_their_edges_and_bridge_empty_bins():
    table = correlated()
    middle = table["a"].abs() < 0.5
    models = [pi.Model(lambda t: 2 * t["a"], rows=own) for own in (middle, ~middle)]
    result = pi.importance(models, table, pi.Effects())
    edges, outer = curve(result, "a", model=1)
    np.testing.assert_allclose(np.diff(outer), 2 * np.diff(edges))
    reached = edges[~np.isnan(curve(result, "a")[1])]
    assert -0.8 < reached[0] <= -0.49 < 0.49 <= reached[-1] < 0.8


def test_the_standard_error_is_that_between_samples():
    grid = np.linspace(-2, 2, 6)
    random = np.random.default_rng(0)
    tables = pd.DataFrame({"a": np.resize(grid, 60 * 150), "b": random.normal(size=60 * 150)})
    models = [
        pi.Model(lambda t: t["a"] * t["b"], rows=range(n, n + 60)) for n in range(0, 9000, 60)
    ]
    result = pi.importance(models, tables, pi.Effects(), features="a")
    effects, errors = result["effect"].values[:, 0], result["effect_se"].values[:, 0]
    np.testing.assert_allclose(np.sqrt((errors**2).mean(axis=0)), effects.std(axis=0), rtol=0.2)


def test_groups_are_refused():
    with pytest.raises(pi.PatchimpError, match="'both' holds several layers"):
        pi.importance(driver, field(), pi.Effects(), groups={"both": ["a", "b"]})
    with pytest.raises(pi.PatchimpError, match="bins must be a whole number"):
        pi.Effects(bins=0)


def test_every_way_of_running_gives_the_same(cluster, tmp_path):
    store = field(120, zone=np.resize(["east", "west"], 120))
    pi.save_store(store, tmp_path / "store.zarr")

    def predict(table):
        return table["a_mean5"] * table["b"] + (table["zone"] == "east")

    model = pi.Model(predict, pi.Inputs([1, 5, "zone"], layout="table"))
    call = model, tmp_path / "store.zarr", pi.Effects()
    expected = pi.importance(*call, compute=False).compute()
    with dask.config.set(scheduler=cluster), cluster.as_current():
        found = pi.importance(*call, out=tmp_path / "out")
    found.to_netcdf(tmp_path / "effects.nc")
    for own in (found, pi.open_result(tmp_path / "effects.nc")):
        xr.testing.assert_allclose(own, expected)
    assert pi.estimate(*call).predictions == 120 * (1 + 2 * 3 + 2)
