import json

import numpy as np
import pandas as pd
import pytest

import patchimp as pi
from tests.reference import field


def test_fit_scales_by_the_training_centres_and_leaves_0_1_channels():
    store = field(depth=np.arange(60))
    patches = store["patches"].values
    patches[:, 2] = patches[:, 2] > 0.5
    patches[3, 0, 2, 2] = patches[40, 0, 1, 1] = patches[41, 2, 2, 2] = np.nan
    centres = patches[:30, :, 2, 2].astype(float)
    mean, std = np.nanmean(centres, axis=0), np.nanstd(centres, axis=0)
    expected = np.where(np.isnan(patches), mean[:, None, None], patches)
    expected[:, :2] = (expected[:, :2] - mean[:2, None, None]) / std[:2, None, None]

    unfitted = pi.Inputs([3, 5, "depth"])
    small, large, depth = unfitted.fit(store.chunk(point=9), range(30)).arrays(store)
    assert unfitted.mean is None
    assert {small.dtype, depth.dtype} == {np.dtype("float32")}
    np.testing.assert_allclose(large, expected, atol=1e-5)
    np.testing.assert_array_equal(small, large[..., 1:4, 1:4])
    np.testing.assert_allclose(depth[:, 0], (np.arange(60) - 14.5) / np.arange(30).std(), atol=1e-5)


@pytest.mark.parametrize("stored", [4, 5])
@pytest.mark.parametrize("window", [1, 2, 3, 4])
def test_a_crop_keeps_the_point_at_half_its_size(stored, window):
    store = field(window=stored)
    (crop,) = pi.Inputs(window).arrays(store)
    assert crop.shape[2:] == (window, window)
    own_cell = store["patches"].values[..., stored // 2, stored // 2]
    np.testing.assert_array_equal(crop[..., window // 2, window // 2], own_cell)


def test_nan_stays_without_a_mean_and_becomes_zero_with_one():
    store = field()
    store["patches"].values[0, 1] = np.nan
    assert np.isnan(pi.Inputs().arrays(store)[0][0, 1]).all()
    assert (pi.Inputs(mean=[1, 2, 3], std=2).arrays(store)[0][0, 1] == 0).all()
    assert (pi.Inputs(mean={"b": 2}, fill={"b": 5}).arrays(store)[0][0, 1] == 3).all()


def test_fitted_inputs_find_their_channels_by_name_after_a_round_trip(tmp_path):
    store = field().assign(coarse=lambda s: s["patches"].rename(channel="layer") * 10)
    inputs = pi.Inputs([3, "coarse"], layout="channels_last").fit(store)
    inputs.save(tmp_path / "inputs.json")
    loaded = pi.Inputs.load(tmp_path / "inputs.json")
    assert loaded == inputs
    reordered = store.isel(channel=[2, 0, 1], layer=[1, 2, 0])
    for found, expected in zip(loaded.arrays(reordered), inputs.arrays(store), strict=True):
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(found[:, 2, 2].std(axis=0), 1, rtol=1e-5)
    with pytest.raises(pi.PatchimpError, match="Unknown channel 'c'"):
        loaded.arrays(store.isel(channel=[0, 1]))


def test_files_that_are_not_inputs_of_this_format(tmp_path):
    path = tmp_path / "inputs.json"
    for content, message in [
        (json.dumps({"patchimp_format": 3}), "Upgrade patchimp"),
        ("[1]", "Inputs.save"),
        ("3", "Inputs.save"),
        ("{", "Inputs.save"),
    ]:
        path.write_text(content)
        with pytest.raises(pi.PatchimpError, match=message):
            pi.Inputs.load(path)


def test_the_table_layout():
    store = field(use=["crop", "wood"] * 30)
    (table,) = pi.Inputs([1, 3, "use"], channels=["b", "a"], layout="table").arrays(
        store, {"use": "wood"}
    )
    assert list(table) == ["b", "a", "b_mean3", "a_mean3", "use"]
    patches = store["patches"].values[1::2]
    np.testing.assert_array_equal(table["b"], patches[:, 1, 2, 2])
    np.testing.assert_allclose(
        table["a_mean3"], patches[:, 0, 1:4, 1:4].mean(axis=(1, 2)), atol=1e-6
    )
    assert set(table["use"]) == {"wood"}


@pytest.mark.parametrize("layout", ["channels_first", "table"])
def test_integer_rows_line_up_with_indexing(layout):
    store, rows = field(depth=np.arange(60)), [41, 3, 3, 20]
    inputs = pi.Inputs([1, "depth"], layout=layout)
    for found, whole in zip(
        inputs.arrays(store.chunk(point=9), rows), inputs.arrays(store), strict=True
    ):
        np.testing.assert_array_equal(found, np.asarray(whole)[rows])


def test_a_part_that_the_data_lack_is_refused():
    store = field(depth=np.arange(60))
    for inputs, data, message in [
        (pi.Inputs(["depht"]), store, "Unknown input 'depht'. Did you mean 'depth'"),
        (pi.Inputs([3]), store.drop_dims("channel"), "window of 3, but the data have no patches"),
        (pi.Inputs([3]), store.assign_coords(channel=list("aab")), "two channels of one name"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            inputs.arrays(data)


def test_a_column_of_arrow_booleans_is_zeros_and_ones():
    table = pd.DataFrame({"tilled": pd.array([True, False, None], dtype="bool[pyarrow]")})
    store = pi.from_table(table)
    (tilled,) = pi.Inputs(["tilled"]).arrays(store)
    np.testing.assert_array_equal(tilled[:, 0], [1, 0, np.nan])


def with_second_channel(cells):
    """A store of 100 patches, whose channel "water" holds these cells."""
    patches = np.random.default_rng(0).normal(size=(100, 2, 3, 3)).astype("f4")
    patches[:, 1] = cells
    return pi.from_arrays(patches, channels=["dem", "water"], target=patches[:, 0, 1, 1])


@pytest.mark.parametrize(("constant", "trained_on"), [(0, 0), (1, 1), (7.3, 0)])
def test_a_channel_that_never_varied_in_training_stays_as_it_was(constant, trained_on, tmp_path):
    cells = np.full((100, 3, 3), constant, "f4")
    cells[98], cells[99] = np.nan, 255
    store, train = with_second_channel(cells), np.arange(100) < 80
    pi.Inputs([3]).fit(store, train).save(tmp_path / "inputs.json")
    inputs = pi.Inputs.load(tmp_path / "inputs.json")
    assert (inputs.arrays(store)[0][:, 1] == trained_on).all()

    untrained_on_water = pi.Model(lambda x: x[:, :, 1, 1] @ [1, 0.3], inputs, train=train)
    importance = pi.summary(pi.importance(untrained_on_water, store))["importance"]
    assert importance["water"] == 0 < importance["dem"]


def test_a_column_that_never_varied_in_training_stays_as_it_was():
    table = pd.DataFrame({"const": 1, "year": [2020] * 3 + [1990], "clay": [1.0, 2, 3, 4]})
    (scaled,) = pi.Inputs(layout="table").fit(table, range(3)).arrays(table)
    np.testing.assert_array_equal(scaled[["const", "year"]], [[1, 0]] * 4)


def test_rounding_is_not_taken_for_variation():
    cells = np.full((100, 3, 3), 0.3, "f4")
    cells[::2], cells[99] = np.nextafter(cells[0], 1), 0.4
    store = with_second_channel(cells)
    assert not pi.Inputs([3]).fit(store, range(80)).arrays(store)[0][:, 1].any()


@pytest.mark.parametrize("centres", [0, np.arange(100) % 2])
def test_the_window_sets_the_scale_where_the_centres_show_none(centres, monkeypatch):
    monkeypatch.setattr("patchimp._inputs.training.TASK_BYTES", 4000)  # several reads
    cells = np.zeros((100, 3, 3))
    cells[:, 1, 1], cells[::3, 0] = centres, 255
    store = with_second_channel(cells).chunk(point=30)
    deviations = cells - cells[:80, 1, 1].mean()
    expected = deviations / np.sqrt(np.mean(deviations[:80] ** 2))
    _, window = pi.Inputs([1, 3]).fit(store, range(80)).arrays(store)
    np.testing.assert_allclose(window[:, 1], expected, rtol=1e-5)


def test_flags_that_vary_only_around_the_points_are_left_as_they_are():
    cells = np.zeros((100, 3, 3))
    cells[::3, 0] = 1
    store = with_second_channel(cells)
    np.testing.assert_array_equal(pi.Inputs([3]).fit(store).arrays(store)[0][:, 1], cells)


def test_a_file_that_left_a_constant_channel_unscaled_still_does(tmp_path):
    """Its model may have been trained on other rows than those that the inputs were fitted on."""
    saved = {"patchimp_format": 1, "parts": [3], "channels": ["water"], "layout": "channels_first"}
    saved |= {"mean": {"water": 0.0}, "std": {"water": 1.0}, "fill": {"water": 0.0}}
    (tmp_path / "inputs.json").write_text(json.dumps(saved | {"fitted": {"patches": ["water"]}}))
    (water,) = pi.Inputs.load(tmp_path / "inputs.json").arrays(with_second_channel(255))
    assert (water == 255).all()
