"""The engine against a naive loop and closed forms, however the work is cut up."""

import time

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import patchimp as pi
from patchimp._engine.points import shuffle, sizing, supply
from tests.reference import ccc, driver, field, naive_predictions, naive_rise_in_rmse, of, rmse


def on_store(store):
    return driver(store["patches"].values)


@settings(max_examples=20)
@given(
    chunks=st.none() | st.tuples(st.integers(3, 40), st.integers(1, 3), st.integers(3, 5)),
    batch_size=st.sampled_from([None, 1, 7, 40]),
    scheduler=st.sampled_from(["threads", "synchronous"]),
    within=st.sampled_from([None, 50]),
    spilled=st.booleans(),
)
def test_any_chunking_batch_and_scheduler(chunks, batch_size, scheduler, within, spilled):
    store = field(40).sortby("soc")
    data = (
        store.chunk(dict(zip(["point", "channel", "row"], chunks, strict=True)))
        if chunks
        else store
    )
    with dask.config.set(scheduler=scheduler), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "TASK_BYTES", 4000)
        patch.setattr(sizing, "BATCH_BYTES", 700)
        patch.setattr(shuffle, "TASK_BYTES", 2000)
        if spilled:
            patch.setattr(supply, "PROCESS_BYTES", 5000)
        result = pi.permutation_importance(
            driver, data, draws=2, within=within, batch_size=batch_size
        )
    cube, own = naive_predictions(on_store, store, result)
    np.testing.assert_allclose(result["prediction"][0], cube, atol=1e-5)
    observed = own["soc"].values
    drop = [[ccc(observed, on_store(own)) - ccc(observed, case) for case in row] for row in cube]
    np.testing.assert_allclose(of(result, "ccc"), drop, atol=1e-6)
    assert (result["importance"].sel(feature="c") == 0).all()
    assert result["donor"][0].sortby("point").values.tolist() == (
        pi.donors(field(40), draws=2, within=within).values.tolist()
    )


@pytest.mark.slow
def test_processes_give_what_threads_give():
    store = field().chunk(point=25)
    with dask.config.set(scheduler="processes", num_workers=1):
        in_processes = pi.importance(driver, store)
    xr.testing.assert_allclose(in_processes, pi.importance(driver, store))


def test_a_lazy_result_computes_nothing_until_asked():
    rows_seen = []

    def counted(patches):
        rows_seen.append(len(patches))
        return driver(patches)

    def refuse(*_, **__):
        raise AssertionError("computed too early")

    store = field(2000).chunk(point=300)
    model = pi.Model(counted, transform=(np.negative, np.negative))
    with dask.config.set(scheduler=refuse):
        lazy = pi.importance(model, store, compute=False)
    assert lazy["importance"].chunks
    assert sum(rows_seen) < 2000
    with pytest.warns(pi.PatchimpWarning, match="no skill"):
        xr.testing.assert_identical(lazy.compute(), pi.importance(model, store))


def test_one_donor_serves_every_input():
    store = field(window=9)
    tags = np.arange(60, dtype="float32")
    store["patches"].values[:, 2] = tags[:, None, None]
    store["c"] = ("point", tags)

    def predict(small, large, column):
        assert (small[:, 2] == column[..., None]).all()
        assert (large[:, 2] == column[..., None]).all()
        return driver(large) + 1e-3 * column[:, 0]

    result = pi.importance(pi.Model(predict, pi.Inputs([3, 9, "c"])), store)
    assert list(result["feature"]) == ["a", "b", "c"]
    change = result["prediction"][0, 2] - result["baseline_prediction"][0]
    np.testing.assert_allclose(change, 1e-3 * (result["donor"][0] - tags), atol=1e-5)


def test_a_series_a_second_grid_and_a_column_beside_the_patches():
    random = np.random.default_rng(1)
    store = field(depth=random.uniform(0, 2, 60)).assign(
        climate=(("point", "band", "month"), random.normal(size=(60, 2, 12))),
        coarse=(("point", "layer", "north", "east"), random.normal(size=(60, 1, 3, 3))),
    )
    store = store.assign_coords(band=["rain", "a"], layer=["relief"])

    def predict(patches, climate, coarse, depth):
        extra = climate[:, 0, 3] * climate[:, 1, 5] + coarse[:, 0, 0, 1] * depth[:, 0]
        return driver(patches) + 0.1 * extra

    inputs = pi.Inputs([5, "climate", "coarse", "depth"])
    result = pi.importance(pi.Model(predict, inputs), store)
    assert list(result["feature"]) == ["a", "b", "c", "rain", "relief", "depth"]

    def plainly(s):
        return predict(s.patches.values, s.climate.values, s.coarse.values, s.depth.values[:, None])

    np.testing.assert_allclose(
        of(result), naive_rise_in_rmse(plainly, store, result, "soc"), atol=1e-5
    )


def test_channels_first_and_last_agree_when_shapes_cannot_tell():
    store = field(channels=list("abcde"))
    last = pi.Model(lambda x: driver(np.moveaxis(x, -1, 1)), pi.Inputs(layout="channels_last"))
    result = pi.importance([driver, last], store)
    np.testing.assert_allclose(of(result, model=0), of(result, model=1), atol=1e-6)
    as_given = np.moveaxis(store["patches"].values, 1, -1)
    bare = pi.importance(last, as_given, target=store["soc"].values)
    np.testing.assert_allclose(of(bare), of(result), atol=1e-6)


def test_a_table_of_centres_and_means_shares_the_donors_of_a_patch_model():
    def on_table(table):
        return 5 * table["a_mean5"] + np.tanh(table["b"])

    models = [driver, pi.Model(on_table, pi.Inputs([1, 5], layout="table"))]
    for method in (pi.Permutation(), pi.Context(per_feature=True)):
        result = pi.importance(models, field(), method)
        np.testing.assert_allclose(of(result, model=0), of(result, model=1), atol=1e-5)


def test_a_donors_nan_in_another_channel_does_not_travel():
    store = field()
    store["patches"].values[7, 2] = np.nan
    result = pi.importance(lambda x: driver(x) + np.isnan(x[:, 2, 0, 0]) / 4, store)
    clean = pi.importance(driver, store)
    shift = (result["prediction"] - clean["prediction"]).sel(feature=["a", "b"])
    np.testing.assert_allclose(
        shift, np.broadcast_to((np.arange(60) == 7) / 4, shift.shape), atol=1e-6
    )


def test_the_mean_rise_in_mse_of_a_linear_model():
    random = np.random.default_rng(0)
    x, error, slope = random.normal(size=12), random.normal(size=12), 2.5
    table = pd.DataFrame({"x": x, "y": slope * x + error})
    # Eleven steps round the ring pair each row with every other once.
    result = pi.permutation_importance(lambda t: slope * t["x"], table, target="y", draws=11)
    baseline = result["baseline"].sel(metric="rmse").item()
    rise = np.mean((of(result) + baseline) ** 2) - baseline**2
    assert rise == pytest.approx(2 * slope**2 * x.var(ddof=1) + 2 * slope * np.cov(error, x)[0, 1])


def test_weights_stay_with_the_recipient_when_rows_are_dropped():
    table = pd.DataFrame({"v": [1.0, 9, 2, 4], "obs": [1, np.nan, 3, 4], "w": [1, np.nan, 2, 5]})
    result = pi.permutation_importance(
        lambda t: t["v"], table, target="obs", weights="w", features="v", donors=[[2, 3, 0]]
    )
    assert list(result["point"]) == [0, 2, 3]
    assert of(result).item() == pytest.approx(np.sqrt((1 + 2 + 5 * 9) / 8) - np.sqrt(2 / 8))


def test_transform_and_clip():
    store = field()
    store["soc"] = np.expm1(np.abs(store["soc"]))
    observed = store["soc"].values
    named, pair = (
        pi.Model(lambda x: np.abs(driver(x)), transform=transform, clip=(0.5, 5))
        for transform in ("log1p", (np.log1p, np.expm1))
    )
    result = pi.importance([named, pair], store)
    raw = np.abs(on_store(store))
    expected = [rmse(observed, np.expm1(raw).clip(0.5, 5)), rmse(np.log1p(observed), raw)]
    for model in range(2):
        found = result["baseline"].sel(metric=["rmse", "rmse_transform"])[:, model]
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_allclose(result["baseline_prediction"][0], raw)


def test_fold_models_within_their_folds_equal_their_own_runs():
    store = field(90, fold=np.arange(90) % 3)
    models = {
        f"fold {fold}": pi.Model(
            driver, pi.Inputs(std=1 + fold / 10), train=store["fold"] != fold, rows={"fold": fold}
        )
        for fold in range(3)
    }
    donors = pi.donors(store, within="fold")
    together = pi.permutation_importance(models, store, within="fold")
    for name, model in models.items():
        alone = pi.permutation_importance({name: model}, store, donors=donors)
        own = together.sel(model=[name], point=alone["point"])
        xr.testing.assert_allclose(own, alone)
        others = together.sel(model=name).drop_sel(point=alone["point"])
        assert others["prediction"].isnull().all()
        assert (others["donor"] == -1).all()


def test_several_targets_with_gaps_in_each():
    store = field()
    store["clay"] = -2 * store["soc"].where(store["point"] % 4 > 0)
    store["soc"] = store["soc"].where(store["point"] % 6 > 0)
    result = pi.importance(
        lambda x: {"clay": -2 * driver(x), "soc": driver(x)}, store, target=["soc", "clay"]
    )
    assert result["n_points"].item() == 55
    cube, own = naive_predictions(on_store, store, result)
    for target, factor in (("soc", 1), ("clay", -2)):
        known = own[target].notnull().values
        observed = own[target].values[known]
        baseline = rmse(observed, factor * on_store(own)[known])
        rise = [[rmse(observed, factor * case[known]) - baseline for case in row] for row in cube]
        np.testing.assert_allclose(of(result.sel(target=target)), rise, atol=1e-5)


@pytest.mark.parametrize("layout", ["channels_first", "table"])
def test_a_mean_fill_uses_the_training_centres(layout):
    store = field()
    store["patches"].values[:, 0] += 0.3
    store["soc"] = store["soc"] + 1.5
    train = np.arange(60) < 30
    patches = store["patches"].values

    def on_table(table):
        return 5 * table["a_mean5"] + np.tanh(table["b"])

    predictor, parts = (on_table, [1, 5]) if layout == "table" else (driver, [5])
    model = pi.Model(predictor, pi.Inputs(parts, layout=layout), train=train)
    result = pi.permutation_importance(model, store, fill="mean")
    assert "donor" not in result
    for channel in range(3):
        filled = patches[~train].copy()
        filled[:, channel] = patches[train, channel, 2, 2].mean()
        np.testing.assert_allclose(result["prediction"][0, channel], [driver(filled)], atol=1e-5)


def test_a_mean_fill_is_zero_once_scaled():
    store, seen = field(), []

    def predict(x):
        seen.append((x[:, 2] == 0).all(axis=(1, 2)).sum())
        return driver(x)

    model = pi.Model(predict, pi.Inputs().fit(store))
    pi.permutation_importance(model, store, fill="mean", features="c")
    assert sum(seen) == 60


def test_text_and_categories_keep_their_dtypes():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "soil": pd.Categorical(random.choice(["peat", "sand"], 50), ["sand", "peat", "clay"]),
            "use": random.choice(["crop", "wood"], 50),
            "count": random.integers(0, 5, 50),
            "wet": random.random(50) > 0.5,
            "age": pd.array([None, *range(49)], "Int64"),
        }
    )

    def predict(given):
        pd.testing.assert_series_equal(given.dtypes, table.dtypes)
        return 2.0 * (given["soil"] == "peat") + (given["use"] == "wood") + given["count"]

    observed = predict(table).to_numpy()
    result = pi.permutation_importance(predict, table, target=observed, draws=1)
    for name in table:
        swapped = table.assign(**{name: table[name].array[result["donor"].values[0, 0]]})
        np.testing.assert_array_equal(
            result["prediction"].sel(feature=name)[0, 0], predict(swapped)
        )


def test_a_model_that_edits_its_batch_changes_nothing():
    store = field()
    before = store["patches"].values.copy()
    store["patches"].values.flags.writeable = False

    def vandal(x):
        answer = driver(x)
        x[:] = 0
        return answer

    xr.testing.assert_identical(pi.importance(vandal, store), pi.importance(driver, store))
    np.testing.assert_array_equal(store["patches"], before)


def test_a_model_that_cannot_share_threads_takes_turns(tmp_path):
    state = {}

    def stateful(x):
        state["batch"] = x
        time.sleep(1e-4)
        return driver(state["batch"])

    store = field(320)
    with dask.config.set(num_workers=4):
        result = pi.importance(stateful, store, out=tmp_path / "out")
    np.testing.assert_allclose(of(result), of(pi.importance(driver, store)), atol=1e-6)


def test_rounding_that_depends_on_the_row_leaves_an_unused_feature_at_zero():
    def uneven(x):
        return driver(x) * (1 + np.float32(2e-7) * (np.arange(len(x)) % 7))

    result = pi.permutation_importance(uneven, field(), draws=20)
    assert (result["importance"].sel(feature="c") == 0).all()


def test_the_bar_counts_predictions_and_shows_the_time_left(capsys):
    pi.importance(driver, field(), progress=True)
    assert "960/960 [00:00<" in capsys.readouterr().err
    pi.importance(driver, field())
    assert capsys.readouterr().err == ""
