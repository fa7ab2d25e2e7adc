"""Conditional against closed forms, a plain loop, and landscapes whose truth is known."""

import tracemalloc

import dask
import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm, rankdata
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression

import patchimp as pi
from patchimp._methods.conditional import method, store_scores
from patchimp._planning.plan import CallOptions, make_job
from simulations.conditional_nulls import Simulated, called_important
from tests.engine.support import saved_answers
from tests.reference import of

NAMES = list("abcdefghij")


def layers(points, channels=4, window=3, rho=0.8, seed=0):
    """Gaussian patches of unit variance, in which each channel is like the one before it."""
    random = np.random.default_rng(seed)
    covariance = rho ** np.abs(np.subtract.outer(*[np.arange(channels)] * 2))
    white = random.normal(size=(points, channels, 1, 1)) * np.sqrt(0.7)
    white = white + random.normal(size=(points, channels, window, window)) * np.sqrt(0.3)
    return np.einsum("ij,njrc->nirc", np.linalg.cholesky(covariance), white), covariance


def store_of(patches, target, **options):
    return pi.from_arrays(patches, channels=NAMES[: patches.shape[1]], target=target, **options)


def centres(x):
    return x[:, :, x.shape[2] // 2, x.shape[3] // 2]


def rise_in_mse(result):
    errors = [(result[n] - result["observed"]) ** 2 for n in ("prediction", "baseline_prediction")]
    return (errors[0] - errors[1]).mean(["model", "draw", "point"]).to_series()


@pytest.mark.parametrize("window", [1, 5])
def test_a_linear_model_matches_the_closed_form(window):
    patches, covariance = layers(1000, 10, window)
    slopes = np.linspace(1, 2, 10)
    store = store_of(patches, centres(patches) @ slopes)
    result = pi.importance(lambda x: centres(x) @ slopes, store, pi.Conditional())
    left = 1 / np.diag(np.linalg.inv(covariance))
    np.testing.assert_allclose(rise_in_mse(result), 2 * slopes**2 * left, rtol=0.1)
    np.testing.assert_allclose(pi.summary(result)["explained"][NAMES], 1 - left, atol=0.04)


def plain_loop(patches, group, donors):
    """The new patches for one draw, by least squares on exact normal scores."""
    by_channel = np.moveaxis(patches, 1, -1)
    flat = by_channel.reshape(-1, patches.shape[1])
    scores = norm.ppf((rankdata(flat, axis=0) - 0.5) / len(flat)).reshape(by_channel.shape)
    means = scores.mean(axis=(1, 2), keepdims=True)
    others = [channel for channel in range(patches.shape[1]) if channel not in group]
    new = patches.copy()
    for channel in group:
        residual = 0
        for part in (means, scores - means):
            given = np.concatenate([part[..., others], np.ones_like(part[..., :1])], axis=-1)
            rows, own = given.reshape(-1, given.shape[-1]), part[..., channel]
            residual = residual + own - given @ np.linalg.lstsq(rows, own.ravel())[0]
        shares = norm.cdf(scores[..., channel] - residual + residual[donors])
        new[:, channel] = np.sort(flat[:, channel])[(shares * len(flat)).astype(int)]
    return new


@pytest.mark.parametrize("bytes_at_once", [64 << 20, 12_000])
def test_it_equals_a_loop_with_two_windows_and_overlapping_groups(monkeypatch, bytes_at_once):
    monkeypatch.setattr(method, "TASK_BYTES", bytes_at_once)
    patches = np.exp(layers(120, window=5)[0]).astype("float32")

    def model(small, large):
        return np.log(centres(small)[:, :3]).sum(axis=1) + np.log(large[:, 1]).mean(axis=(1, 2))

    groups = {"ab": ["a", "b"], "bc": ["b", "c"], "a": ["a"]}
    store, inputs = store_of(patches, model(patches, patches)), pi.Inputs([3, 5])
    result = pi.importance(pi.Model(model, inputs), store, pi.Conditional(draws=3), groups=groups)
    np.testing.assert_array_equal(result["donor"][0], pi.donors(store, draws=3))
    for name, group in {"ab": [0, 1], "bc": [1, 2], "a": [0]}.items():
        new = [plain_loop(patches, group, donors) for donors in result["donor"].values[0]]
        errors = result["prediction"].sel(feature=name)[0] - [model(own, own) for own in new]
        assert np.quantile(abs(errors), 0.95) < 0.01
    assert not of(result)[-1].any()  # "d", which the model ignores


def test_the_answer_for_a_feature_depends_only_on_its_own_model():
    patches, _ = layers(200)
    store = store_of(patches, centres(patches).sum(axis=1))

    def total(x):
        return centres(x).sum(axis=1)

    narrow = pi.Model(total, pi.Inputs(channels=["a", "b", "d"]))
    both = pi.importance({"all": total, "narrow": narrow}, store, pi.Conditional())
    alone = pi.importance(narrow, store, pi.Conditional(), features="b")
    np.testing.assert_allclose(of(both.sel(feature=["b"]), model=1), of(alone))
    assert not of(both.sel(feature=["c"]), model=1).any()
    assert np.isnan(both["explained"].sel(model="narrow", feature="c"))
    assert pi.summary(both.sel(model="narrow", feature="b"))["explained"].item() == pytest.approx(
        alone["explained"].item()
    )


def test_cells_that_the_model_does_not_read_play_no_part():
    patches, _ = layers(200, window=7)
    target = centres(patches)[:, [0, 2]].sum(axis=1)

    def model(small, large):
        return small[:, 0, 0, 1] + large[:, 1, 3, 2]

    inputs = pi.Inputs([2, 4], channels=["c", "a"])
    found = pi.importance(pi.Model(model, inputs), store_of(patches, target), pi.Conditional())
    cut = pi.from_arrays(patches[:, [2, 0], 1:5, 1:5], channels=["c", "a"], target=target)
    expected = pi.importance(pi.Model(model, inputs), cut, pi.Conditional())
    xr.testing.assert_allclose(found["prediction"], expected["prediction"])
    own = patches[:, 2, 2, 3] + patches[:, 0, 4, 3]
    np.testing.assert_allclose(found["baseline_prediction"][0], own, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", [Simulated(clusters=35), Simulated(classes=True)])
def test_a_proxy_is_seldom_called_important_and_its_driver_mostly_is(case):
    driver, proxy = called_important(case, pi.Conditional, samples=30)
    assert driver > 0.8
    assert proxy <= 0.1  # three of 30 are within chance of 2.5%
    assert called_important(case, pi.Permutation, samples=6)[1] > 0.8


def test_rows_that_are_not_scored_help_the_fit_and_lone_rows_stay():
    patches, _ = layers(400, channels=10)
    x = np.r_[np.zeros(12), np.arange(1, 389)]  # 12 of the 20 scored rows share a location
    store = store_of(patches, centres(patches)[:, 4], x=x, y=0 * x)
    result = pi.importance(lambda x: centres(x)[:, 4], store, pi.Conditional(), rows=range(20))
    alone = result["donor"].values[0] == result["point"].values
    change = (result["prediction"].sel(feature="e") - result["baseline_prediction"]).values[0]
    assert alone.any()
    np.testing.assert_array_equal(change == 0, alone)
    assert result["explained"].sel(feature="e").item() == pytest.approx(0.78, abs=0.04)


def test_other_arrays_and_columns_are_among_the_others():
    patches, _ = layers(600, channels=3, window=5)
    depth = patches[:, 2].mean(axis=(1, 2))
    store = store_of(patches[:, :1], centres(patches)[:, 0], points=pd.DataFrame({"depth": depth}))
    store["coarse"] = (("point", "band", "r", "c"), patches[:, 1:2, 1:4, 1:4])

    def model(fine, coarse, depth):
        return fine[:, 0, 2, 2] + 0.1 * (coarse[:, 0, 1, 1] + depth[:, 0])

    result = pi.importance(
        pi.Model(model, pi.Inputs([5, "coarse", "depth"])), store, pi.Conditional()
    )
    given = np.c_[np.ones(600), patches[:, 0].mean(axis=(1, 2)), store["coarse"].mean(["r", "c"])]
    left = np.linalg.lstsq(given, depth)[1][0] / 600
    change = result["prediction"].sel(feature="depth") - result["baseline_prediction"]
    assert change.var().item() == pytest.approx(2 * 0.1**2 * left, rel=0.1)
    explained = pi.summary(result)["explained"]
    assert explained["depth"] == pytest.approx(1 - left / depth.var(), abs=0.02)


def test_columns_keep_their_types_and_take_only_values_that_occur():
    random = np.random.default_rng(0)
    base = random.normal(size=(300, 1)) + random.normal(size=(300, 8))
    table = pd.DataFrame(
        {
            "flow": np.exp(3 * base[:, 0]).astype("float32"),
            "count": random.poisson(np.exp(base[:, 1] / 2)),
            "layers": pd.Series(np.round(base[:, 2]), dtype="Int64").mask(base[:, 7] > 2),
            "wet": base[:, 3] > 0,
            "rock": pd.Series(np.where(base[:, 4] > 0, "chalk", "shale")).mask(base[:, 7] < -2),
            "cover": pd.cut(base[:, 5], 3, labels=["crop", "grass", "wood"]),
            "day": pd.Timestamp("2020-06-01") + pd.to_timedelta(np.round(9 * base[:, 6]), "D"),
            "level": 1.0,
        }
    )
    seen = []

    def model(rows):
        seen.append(rows)
        numbers = np.log(rows["flow"]) / 3 + rows["count"] + rows["layers"].fillna(0) + rows["wet"]
        classes = (rows["rock"] == "chalk") + rows["cover"].cat.codes
        return (numbers + classes + rows["day"].dt.month + rows["level"]).to_numpy(float)

    result = pi.importance(model, table.assign(soc=model(table)), pi.Conditional(), target="soc")
    for rows in seen[2:]:
        pd.testing.assert_series_equal(rows.dtypes, seen[1].dtypes)
    for name, values in pd.concat(seen).items():
        assert values.dropna().isin(table[name]).all()
    lost = pi.summary(result)["importance"]
    assert lost.pop("level") == 0
    assert (lost > 0.1).all()


def test_columns_of_arrow_with_gaps_give_what_plain_ones_give():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(200, 2)).cumsum(axis=1), columns=["a", "b"])
    table.loc[::7, "b"] = np.nan

    def model(rows):
        return (rows["a"] + rows["b"].fillna(0)).to_numpy(float)

    plain, arrow = (
        pi.importance(model, own, pi.Conditional(), target=model(table))["prediction"]
        for own in (table, table.astype("double[pyarrow]"))
    )
    np.testing.assert_array_equal(arrow, plain)


@pytest.mark.parametrize("window", [1, 3])
def test_missing_cells_stay_missing_and_leave_no_driver_in_a_proxy(window):
    patches, _ = layers(2000, channels=2, window=window, rho=0.9)
    target = centres(patches)[:, 0].copy()
    random = np.random.default_rng(0)
    patches[random.random(2000) < 0.3, 1] = np.nan
    patches[:, 1][random.random(patches[:, 1].shape) < 0.05] = np.nan

    def model(x):
        return np.nan_to_num(centres(x)[:, 1], nan=0.125)

    result = pi.importance(model, store_of(patches, target), pi.Conditional(), features="b")
    new, own = result["prediction"].values[0, 0], centres(patches)[:, 1]
    np.testing.assert_array_equal(new == 0.125, np.tile(np.isnan(own), (5, 1)))
    known = ~np.isnan(own)
    slope = np.polyfit(target[known], new[:, known].mean(axis=0), 1)[0]
    assert slope == pytest.approx(0.9, abs=0.03)
    assert result["explained"].item() == pytest.approx(0.81, abs=0.03)


def covered(points=1500):
    """A driver, three classes of cover that follow it, and a layer that follows the classes."""
    patches, _ = layers(points, channels=2, rho=0.9)
    cover = np.digitize(patches[:, 1:], [-0.5, 0.5])
    wetness = cover + 0.3 * np.random.default_rng(1).normal(size=cover.shape)
    cells = np.hstack([patches[:, :1], cover == 0, cover == 1, cover == 2, wetness])
    names = ["driver", "cover_0", "cover_1", "cover_2", "wetness"]
    store = pi.from_arrays(cells.astype("float32"), channels=names, target=patches[:, 0, 1, 1])
    return store.assign_coords(feature=("channel", ["driver", *["cover"] * 3, "wetness"]))


@pytest.mark.parametrize("read", [centres, lambda x: x.mean(axis=(2, 3))])
def test_classes_stay_whole_and_keep_their_tie_to_the_others(read):
    def model(x):
        assert (np.sort(x[:, 1:4], axis=1) == np.array([0, 0, 1])[:, None, None]).all()
        return read(x)[:, 3] - read(x)[:, 1]

    store = covered().isel(channel=slice(4))
    result = pi.importance(model, store, pi.Conditional(), features="cover")
    new, own = result["prediction"].values[0, 0], result["baseline_prediction"].values[0]
    driver = read(store["patches"].values)[:, 0]
    assert (new != own).mean() > 0.2
    found = np.mean([np.corrcoef(driver, draw)[0, 1] for draw in new])
    assert found == pytest.approx(np.corrcoef(driver, own)[0, 1], abs=0.02)


def test_a_group_of_classes_and_numbers_moves_as_one():
    def model(x):
        return x[:, 0, 1, 1] + centres(x) @ [0, 0, -1, -2, 1]  # the driver, and wetness's noise

    groups = {"surface": ["cover", "wetness"]}
    result = pi.importance(model, covered(), pi.Conditional(), groups=groups).sel(feature="surface")
    noise = result["prediction"] - result["observed"]
    assert noise.std() < 0.4  # 0.3 in the data, and 0.7 if they moved apart
    assert (result["prediction"] - result["baseline_prediction"]).std() > 0.3


def test_near_copies_are_named_and_their_group_is_measured():
    patches, _ = layers(300, channels=3, rho=0.3)
    patches = np.hstack([patches, np.exp(patches[:, :1])])

    def model(x):
        return centres(x)[:, 0] + np.log(centres(x)[:, 3])

    store = store_of(patches, model(patches))
    with pytest.warns(pi.PatchimpWarning, match=r"near-copies.*: 'a', 'd'\..*\['a', 'd'\]"):
        apart = pi.importance(model, store, pi.Conditional())
    assert rise_in_mse(apart).max() < 1e-3
    together = pi.importance(model, store, pi.Conditional(), groups={"both": ["a", "d"]})
    assert rise_in_mse(together)["both"] == pytest.approx(2 * 4 * 0.91, rel=0.2)


def test_too_few_points_are_a_warning_and_then_an_error():
    def run(points, **options):
        patches, _ = layers(points, channels=10, rho=0)
        store = store_of(patches, centres(patches)[:, 0], **options)
        return pi.importance(lambda x: centres(x)[:, 0], store, pi.Conditional())

    run(50)
    with pytest.warns(pi.PatchimpWarning, match="10 channels .* 40 points.* 25%"):
        run(40)
    with pytest.warns(pi.PatchimpWarning, match="20 locations"):
        run(60, x=np.arange(60) // 3, y=np.zeros(60))
    with pytest.raises(pi.PatchimpError, match=r"10 channels .* 9 points"):
        run(9)


@pytest.mark.parametrize("route", ["first_layer", "forest"])
def test_shortcuts_give_the_direct_answer(route):
    patches = layers(150)[0].astype("float32")
    if route == "forest":
        pytest.importorskip("numba")
        target = centres(patches)[:, 0]
        model = RandomForestRegressor(5, random_state=0).fit(
            centres(patches)[::2], target[::2] + 0.1
        )
    else:
        torch = pytest.importorskip("torch")
        torch.manual_seed(0)
        steps = torch.nn.Conv2d(4, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 1)
        model = torch.nn.Sequential(*steps).requires_grad_(False)
        target = model(torch.tensor(patches)).numpy()[:, 0]
    call = model, store_of(patches, target), pi.Conditional()
    fast, direct = (
        pi.importance(*call, rows=range(1, 150, 2), accelerate=own) for own in ("always", False)
    )
    assert fast["route"].item() == route
    np.testing.assert_allclose(fast["prediction"], direct["prediction"], atol=1e-5)


def reads_all(x):
    return centres(x) @ np.array([1, 0, 0.1, 0.2, 0.1])


def test_a_lazy_store_on_a_cluster_gives_the_same(cluster, tmp_path):
    store = covered(200)
    expected = pi.importance(reads_all, store, pi.Conditional())
    with dask.config.set(scheduler=cluster), cluster.as_current():
        lazy = store.chunk(point=70, channel=2)
        found = pi.importance(reads_all, lazy, pi.Conditional(), out=tmp_path / "out")
    xr.testing.assert_allclose(found, expected)
    pd.testing.assert_frame_equal(pi.summary(found, ci=0.95), pi.summary(expected, ci=0.95))


def test_it_resumes_unless_an_unscored_point_has_changed(tmp_path):
    store, out = covered(200), tmp_path / "out"

    def stopping(x):
        if len(saved_answers(out)) == stop_at:
            raise KeyboardInterrupt
        return reads_all(x)

    def run(store, **options):
        return pi.importance(stopping, store, pi.Conditional(), rows=range(100), **options)

    stop_at = 4
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        run(store, out=out)
    stop_at, edited = None, store.copy(deep=True)
    edited["patches"][150, 0] += 1
    with pytest.raises(pi.PatchimpError, match="values of the store's points"):
        run(edited, out=out)
    xr.testing.assert_allclose(run(store, out=out), run(store))


@pytest.mark.slow
def test_a_large_lazy_store_is_fitted_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(store_scores, "_MOST_CELLS", 1 << 15)
    monkeypatch.setattr(store_scores, "_MOST_MEANS", 4 * 6000)
    monkeypatch.setattr(store_scores, "TASK_BYTES", 1 << 20)

    def chunk(block_id):
        return layers(100, window=15, seed=block_id[0])[0].astype("float32")

    chunks = (100,) * 140, 4, 15, 15
    patches = dask.array.map_blocks(chunk, chunks=chunks, meta=np.empty((0,) * 4, "float32"))
    store = store_of(patches, np.r_[centres(chunk([0]))[:, 0], np.full(13_900, np.nan)])
    call = lambda x: centres(x)[:, 0], store, pi.Conditional()
    explained = pi.importance(*call)["explained"]
    np.testing.assert_allclose(explained[0], [0.64, 0.78, 0.78, 0.64], atol=0.015)
    tracemalloc.start()
    with dask.config.set(num_workers=2):
        make_job(*call, CallOptions())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < patches.nbytes / 3


@pytest.mark.parametrize("columns", [["a", "b_mean3"], ["c", "depth", "a", "b"]], ids=str)
def test_a_table_may_take_other_channels_from_each_window(columns):
    patches, _ = layers(200, channels=3, rho=0)
    table = pd.DataFrame(centres(patches), columns=NAMES[:3])
    table = table.assign(b_mean3=patches[:, 1].mean(axis=(1, 2)), depth=np.arange(200) / 60)
    target = table[columns].sum(axis=1).to_numpy()
    model = LinearRegression().fit(table[columns], target)
    store = store_of(patches, target, points=table[["depth"]])
    result = pi.importance(model, store, pi.Conditional())
    np.testing.assert_allclose(result["baseline_prediction"][0], target, atol=1e-5)
    # The layers are independent, so each costs what it costs under plain permutation.
    np.testing.assert_allclose(rise_in_mse(result), 2 * table[columns].var(), rtol=0.2)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_column_cut_into_intervals_gives_what_its_labels_as_text_give():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(200, 2)).cumsum(axis=1), columns=["a", "b"])
    table["b"] = pd.cut(table["b"], [-np.inf, -1, 1, np.inf])

    def model(rows):
        return (rows["a"] + rows["b"].cat.codes).to_numpy(float)

    cut, text = (
        pi.importance(model, own, pi.Conditional(), target=model(table))["prediction"]
        for own in (table, table.assign(b=table["b"].cat.rename_categories(str)))
    )
    np.testing.assert_array_equal(cut, text)
