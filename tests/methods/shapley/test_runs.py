"""Shapley with the options of a call, and on each way of running it."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import patchimp as pi
from patchimp._engine.points import sizing
from tests.engine.support import saved_answers
from tests.reference import field

STORE = field(96, channels=list("abcde"), window=3, fold=np.arange(96) % 2)
METHOD = pi.Shapley(draws=3)
BY_FEATURE = ["attribution", "attribution_se", "absolute_attribution", "sage", "feature_value"]


def model(x):
    return x[:, 0].mean(axis=(1, 2)) * x[:, 1, 1, 1] * x[:, 2, 0, 0] + x[:, 3, 1, 1]


@pytest.fixture(scope="module")
def whole():
    return pi.importance(model, STORE, METHOD)


def assert_same(found, expected):
    xr.testing.assert_allclose(found[BY_FEATURE], expected[BY_FEATURE], atol=1e-5)


def test_chosen_features_keep_their_values(whole):
    found = pi.importance(model, STORE, METHOD, features=["c", "a"])
    assert_same(found, whole.sel(feature=["c", "a"]))


def test_the_cutting_of_the_work_changes_nothing(whole, monkeypatch):
    monkeypatch.setattr(sizing, "BATCH_BYTES", 2500)
    monkeypatch.setattr(sizing, "TASK_BYTES", 10_000)
    lazy = pi.importance(model, STORE.chunk(point=20), METHOD, compute=False, batch_size=10)
    assert lazy["sage"].chunksizes["feature"] == (2, 2, 1)
    assert_same(lazy.compute(), whole)


def test_the_order_of_the_store_changes_nothing(whole):
    found = pi.importance(model, STORE.isel(point=slice(None, None, -1)), METHOD)
    assert_same(found.sortby("point").drop_vars("store_row"), whole.drop_vars("store_row"))


def test_several_targets_with_gaps_and_a_transform(whole):
    soc = STORE["soc"].values
    store = STORE.assign(up=("point", np.exp(soc)), down=("point", np.exp(-soc)))
    store["down"][:10] = np.nan
    both = pi.Model(lambda x: np.column_stack([model(x), -model(x)]), transform="log")
    found = pi.importance(both, store, METHOD, target=["up", "down"])
    np.testing.assert_allclose(found["attribution"][..., 1], -whole["attribution"], atol=1e-5)
    np.testing.assert_allclose(found["sage"][..., 0], whole["sage"], atol=1e-4)
    np.testing.assert_allclose(found["sage"][..., 10:, 1], whole["sage"][..., 10:], atol=1e-4)
    assert found["sage"][..., :10, 1].isnull().all()


def test_weights_leave_the_points_values_alone(whole):
    assert_same(pi.importance(model, STORE, METHOD, weights=np.arange(96.0)), whole)


def test_feature_values_are_unscaled_centres_and_classes():
    scaled = pi.Model(model, pi.Inputs(mean=1, std=2))
    result = pi.importance(scaled, STORE, METHOD, groups={"ab": ["a", "b"]})
    np.testing.assert_array_equal(result["feature_value"][1:], STORE["patches"][:, 2:, 1, 1].T)
    assert result["feature_value"].sel(feature="ab").isnull().all()

    table = pd.DataFrame({"rock": ["till", "sand", None], "soil_a": [0, 1, 1], "soil_b": [1, 0, 0]})
    with pytest.warns(pi.PatchimpWarning, match="one-hot"):
        values = pi.importance(lambda t: t["soil_a"], table, METHOD)["feature_value"]
    np.testing.assert_array_equal(values, [[1, 0, np.nan], [1, 0, 0]])
    assert values.attrs["classes"] == '{"rock": ["sand", "till"], "soil": ["a", "b"]}'


def test_it_resumes_and_is_saved(whole, tmp_path):
    out, rows = tmp_path / "out", []

    def counted(x):
        rows.append(len(x))
        if len(saved_answers(out)) == stop_at:
            raise KeyboardInterrupt
        return model(x)

    stop_at = 9
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        pi.importance(counted, STORE, METHOD, out=out)
    stop_at, before = None, sum(rows)
    resumed = pi.importance(counted, STORE, METHOD, out=out)
    assert sum(rows) - before < before / 2
    resumed.to_netcdf(tmp_path / "saved.nc")
    assert_same(pi.open_result(tmp_path / "saved.nc"), whole)


def test_points_get_eight_draws_whatever_the_error():
    by_default = pi.importance(model, STORE, pi.Shapley(error=0.5))
    eight = pi.importance(model, STORE, pi.Shapley(draws=8))
    xr.testing.assert_equal(by_default, eight)
    for attribute in ("method", "settings"):
        assert by_default.attrs[attribute] == eight.attrs[attribute]


def test_the_estimate_counts_the_walks():
    assert pi.estimate(model, STORE, METHOD).predictions == 96 * 3 * 2 * 6


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"draws": 1}, {}, "2 draws or more"),
        ({"error": 0}, {}, "between 0 and 1"),
        ({"error": 10}, {}, "between 0 and 1"),
        ({"error": "0.1"}, {}, "between 0 and 1"),
        ({"estimator": "swap"}, {}, "swaps"),
        ({"metric": "rmse"}, {}, "metric='mse'"),
        ({"metric": "brier"}, {}, "continuous target is metric='mse'"),
        ({"metric": "mse"}, {"target": []}, "no target"),
        ({}, {"groups": {"x": ["a", "b"], "y": ["b", "c"]}}, "overlap in 'b'"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, options, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.importance(model, STORE, pi.Shapley(**settings), **options)


def test_a_mixture_that_the_model_cannot_predict_is_refused():
    table = pd.DataFrame({name: np.arange(50.0) for name in "abcd"})
    with pytest.raises(pi.PatchimpError, match="non-finite"):
        pi.importance(lambda t: t["a"].where(t["a"] == t["b"]), table, METHOD)
