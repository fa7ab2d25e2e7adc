"""Stores from tables and arrays, and what is said of them."""

import itertools
import subprocess
import sys

import dask
import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import patchimp as pi
from patchimp._core.columns import column, coordinates
from tests.rasters.synthetic import at, field, write

FRAME = pd.DataFrame({"x": [1.0, 2, 3], "y": [4.0, 5, 6], 7: list("aba")}, index=[9, 3, 5])


def refuse_to_compute(*args, **kwargs):
    raise AssertionError("a lazy array was computed")


def test_a_bare_table_has_no_coordinates_and_no_index():
    store = pi.from_table(FRAME)
    assert coordinates(store) is None
    assert store["point"].values.tolist() == [0, 1, 2]
    assert column(store, "x").tolist() == [1, 2, 3]
    assert column(store, "7").tolist() == ["a", "b", "a"]
    assert "default_target" not in store.attrs
    store["x_"] += 1
    assert store["x_"].values.tolist() == (FRAME["x"] + 1).tolist()


def test_coordinates_come_from_columns_or_values():
    store = pi.from_table(FRAME, x="y", y=[7, 8, 9], crs=25832)
    assert coordinates(store).tolist() == [[4, 7], [5, 8], [6, 9]]
    assert column(store, "y").tolist() == [4, 5, 6]
    assert (store.attrs["x_column"], store.rio.crs) == ("y", "EPSG:25832")


@pytest.mark.parametrize(
    ("target", "names", "last"),
    [
        (7, "7", ["a", "b", "a"]),
        (["x", "y"], ["x", "y"], [4, 5, 6]),
        (["x", "y", "x"], "target", ["x", "y", "x"]),
        (np.array([3, 2, 1]), "target", [3, 2, 1]),
        (np.array([[3], [2], [1]]), "target", [3, 2, 1]),
        (np.eye(3)[:, :2], ["target_0", "target_1"], [0, 1, 0]),
        (pd.Series([3, 2, 1], [50, 30, 90], name="clay"), "clay", [3, 2, 1]),
        (xr.DataArray([3, 2, 1], {"site": list("abc")}, name="clay"), "clay", [3, 2, 1]),
        (FRAME["y"], "y", [4, 5, 6]),
        (FRAME["y"] * 2, "y_", [8, 10, 12]),
        (pd.DataFrame({"sand": 1, "silt": [3, 2, 1]}), ["sand", "silt"], [3, 2, 1]),
    ],
)
def test_targets_are_names_or_values(target, names, last):
    store = pi.from_table(FRAME, target=target)
    assert store.attrs["default_target"] == names
    assert column(store, np.atleast_1d(names)[-1]).tolist() == last
    assert column(store, "y").tolist() == [4, 5, 6]


@pytest.mark.parametrize("values", [["1.5", "<0.5", "2"], [1.5, "n.d.", 2], ["1", "1,5", "2"]])
def test_a_target_of_numbers_and_text_names_its_row(values):
    with pytest.raises(pi.PatchimpError, match="in row 1"):
        pi.from_table(pd.DataFrame({"t": values}), target="t")


@pytest.mark.slow
def test_a_table_does_not_import_gdal():
    code = "import sys, pandas, patchimp; patchimp.from_table(pandas.DataFrame({'a': [1]}))"
    check = "; assert not {'rasterio', 'pyproj', 'zarr'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code + check], check=True)


def test_arrays_are_not_copied(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "int16", (3, 5, 4, 2))
    store = pi.from_arrays(mapped, layout="channels_last", channels=["a", "b"], points=FRAME)
    mapped[2, 4, 3, 1] = 7
    assert store["patches"].dtype == "int16"
    assert store["patches"].sel(channel="b")[2, 4, 3] == 7
    with dask.config.set(scheduler=refuse_to_compute):
        assert pi.from_arrays(dask.array.ones((3, 2, 5, 5), chunks=2))["patches"].chunks[0] == (
            2,
            1,
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patches": np.zeros((3, 2))}, "four dimensions"),
        ({"channels": ["a"]}, "1 names.*2 channels"),
        ({"channels": ["a", "a"]}, "repeats 'a'"),
        ({"layout": "channel_last"}, "Did you mean 'channels_last'"),
        ({"points": FRAME[:2]}, "2 rows for 3 patches"),
        ({"target": [1, 2]}, "each of the 3 points"),
    ],
)
def test_bad_arrays(options, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.from_arrays(**{"patches": np.zeros((3, 2, 5, 5)), **options})


CHIPS = xr.DataArray(
    np.random.default_rng(0).random((6, 2, 3, 4)),
    {"band": ["red", "nir"], "site": list("abcdef"), "carbon": ("site", np.arange(6.0))},
    ("site", "band", "y", "x"),
)


@pytest.mark.parametrize("order", list(itertools.permutations(CHIPS.dims))[::5])
def test_a_data_array_goes_by_its_names(order):
    points = pd.DataFrame({"site": list("abcdef"), "carbon": np.arange(6.0)})
    plain = pi.from_arrays(CHIPS.values, channels=["red", "nir"], points=points, target="carbon")
    xr.testing.assert_identical(pi.from_arrays(CHIPS.transpose(*order), target="carbon"), plain)


def test_dimensions_of_other_names_follow_the_layout():
    chips = xr.DataArray(CHIPS.values, {"nm": [400, 500, 600, 700]}, ("n", "a", "b", "nm"))
    patches = pi.from_arrays(chips, layout="channels_last")["patches"]
    assert np.array_equal(patches.sel(channel="nm_500"), CHIPS.values[..., 1])


def test_a_store_s_patches_keep_their_features_and_locations():
    store = pi.from_arrays(CHIPS.values, x=np.arange(6), y=np.ones(6), crs=25832)
    store = store.assign_coords(feature=("channel", np.array(["cover"] * 2, object)))
    again = pi.from_arrays(store["patches"])
    xr.testing.assert_equal(again, store)
    assert again.rio.crs == "EPSG:25832"


def test_a_bare_data_array_reaches_the_model_as_it_is():
    chips = CHIPS.transpose("site", "band", "x", "y")
    result = pi.importance(lambda b: b[:, 1, 3, 0], chips, target=chips.values[:, 1, 3, 0])
    assert list(pi.summary(result).index) == ["nir", "red"]


def rise_in_rmse(predict, values, channel, donors):
    swapped = np.repeat(values[None], len(donors), axis=0)
    swapped[:, :, channel] = values[donors][:, :, channel]
    errors = np.array([predict(draw) - predict(values) for draw in swapped])
    return np.sqrt((errors**2).mean(axis=1)).mean()


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_patches_over_time_are_measured_by_channel(tmp_path, layout):
    def predict(batch):
        return 3 * batch[:, 1, 2].mean(axis=(1, 2)) + batch[:, 0, 0, 1, 1]

    series = np.random.default_rng(0).random((30, 2, 4, 3, 3), "f4")
    laid_out = series if layout == "channels_first" else np.moveaxis(series, 1, -1)
    points = pd.DataFrame({"time": 2020, "carbon": predict(series)})
    store = pi.from_arrays(laid_out, points=points, target="carbon", layout=layout)
    pi.save_store(store, tmp_path / "series.zarr")
    result = pi.importance(pi.Model(predict, pi.Inputs(["patches"])), tmp_path / "series.zarr")
    expected = [rise_in_rmse(predict, series, c, pi.donors(store).values) for c in (0, 1)]
    importances = pi.summary(result, metric="rmse")["importance"].sort_index()
    np.testing.assert_allclose(importances, expected, rtol=1e-4)


def test_a_raster_of_class_codes_is_one_feature():
    def predict(cover):
        return cover[:, 0, 2] - cover[:, 2, 1]

    cover = np.random.default_rng(0).integers(0, 9, (30, 3, 3))
    store = pi.from_table(pd.DataFrame({"carbon": predict(cover)}), target="carbon")
    store["cover"] = (("point", "row", "col"), cover)
    table = pi.summary(pi.importance(pi.Model(predict, pi.Inputs(["cover"])), store), metric="rmse")
    expected = rise_in_rmse(predict, cover, slice(None), pi.donors(store).values)
    assert table["importance"].to_dict() == {"cover": pytest.approx(expected)}


@pytest.mark.parametrize("kind", ["sparse", "dataset", "loader"])
def test_other_kinds_of_data_are_told_what_to_pass(kind):
    data, remedy = scipy.sparse.eye_array(4).tocsr(), "toarray"
    if kind != "sparse":
        torch = pytest.importorskip("torch")
        data, remedy = torch.utils.data.TensorDataset(torch.zeros(4, 2, 3, 3)), "stack all"
        data = torch.utils.data.DataLoader(data) if kind == "loader" else data
    for call in (pi.from_arrays, pi.from_table, lambda d: pi.importance(sum, d, target=range(4))):
        with pytest.raises(pi.PatchimpError, match=remedy):
            call(data)


@pytest.fixture
def described(raster, tmp_path):
    write(raster.with_name("flat.tif"), np.full((20, 30), 2.5))
    write(raster.with_name("cover.tif"), field() % 3 + 1)
    write(raster.with_name("holed.tif"), field() / 7, nodata=507 / np.float32(7))
    write(raster.with_name("raw.tif"), np.where(field() == 1010, -9999, field() / 7))
    points = at((5, 7), (5, 9), (10, 10), (-4, 0), (15, 20)).assign(pH=["5", "6", "<4", "7", "8"])
    with pytest.warns(pi.PatchimpWarning):
        return pi.extract(raster.parent, points, window=5, nodata=None, out=tmp_path / "store.zarr")


def test_an_extracted_store_is_described_without_being_read(described):
    with dask.config.set(scheduler=refuse_to_compute):
        report = pi.describe(described)
    for line in (
        "Points: 4 kept of the table's 5",
        "Dropped, off the rasters: 1 (point 3)",
        "Text, though mostly numbers: pH ('<4')",
        "Windows with missing cells: 2 (1 at the centre) in holed\n",
        "model: flat (2.5)\n",
        "`categorical`): cover (3)\n",
        "does not declare: raw (-9999)",
    ):
        assert line in str(report)
    pd.testing.assert_frame_equal(report.layers, pi.describe(described.compute()).layers)


def test_the_description_follows_subsets_and_edits(described):
    def incomplete(store):
        return pi.describe(store).layers.loc["holed", "incomplete_windows"]

    assert incomplete(described.isel(point=[1, 2])) == 1
    assert incomplete(described.isel(row=slice(1, 4), col=slice(1, 4))) == 1
    assert incomplete(described.fillna(0)) == 0
    assert "Left out since extraction: 2" in str(pi.describe(described.isel(point=[1, 2])))
