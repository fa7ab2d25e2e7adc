"""Series whose features are not second, patches over time, class codes and named parts."""

import json
from pathlib import Path

import numpy as np
import pytest

import patchimp as pi
from tests.reference import field

FORMATS = Path(__file__).parents[1] / "formats"


def mixed(points=40):
    """Patches, a (point, year, variable) series and a raster of class codes."""
    random = np.random.default_rng(1)
    store = field(points, depth=random.random(points))
    weather = random.normal([600, 9], [80, 2], (points, 6, 2)).astype("float32")
    store["weather"] = (("point", "year", "variable"), weather)
    store["cover"] = (("point", "row", "col"), random.integers(0, 7, (points, 5, 5), np.uint8))
    return store.assign_coords(variable=["rain", "heat"])


def over_time(points=40):
    cubes = np.random.default_rng(2).normal(3, 2, (points, 2, 4, 5, 5)).astype("float32")
    return pi.from_arrays(cubes, channels=["red", "nir"], target=cubes[:, 0, 1, 2, 2])


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("lazy", [False, True])
def test_series_and_codes_keep_their_shape_in_any_layout(layout, lazy):
    store = mixed()
    given = store.chunk(point=7) if lazy else store
    inputs = pi.Inputs([3, "weather", "cover"], layout=layout).fit(given, range(30))
    _, weather, cover = inputs.arrays(given, [5, 2])
    own = store["weather"].values
    scaled = (own - own[:30].mean(axis=(0, 1))) / own[:30].std(axis=(0, 1))
    np.testing.assert_allclose(weather, scaled[[5, 2]], atol=1e-4)
    np.testing.assert_array_equal(cover, store["cover"].values[[5, 2]].astype(int), strict=True)
    assert store["weather"].dims == ("point", "year", "variable")
    assert not store["weather"].attrs


def test_a_raster_of_floats_is_scaled_as_one_channel():
    store = mixed().assign(height=lambda store: store["cover"] * 10.0)
    [found] = pi.Inputs(["height"], layout="channels_last").fit(store).arrays(store)
    height = store["height"].values
    centres = height[:, 2, 2]
    np.testing.assert_allclose(found, (height - centres.mean()) / centres.std(), atol=1e-5)


def test_feature_dims_names_the_features_where_names_do_not_tell():
    store = mixed().rename(year="a_axis", variable="b_axis")
    inputs = pi.Inputs(["weather"], feature_dims={"weather": "b_axis"}, channels=["heat"])
    np.testing.assert_array_equal(inputs.arrays(store)[0], store["weather"].values[..., 1:])
    model = pi.Model(lambda weather: weather[:, 0, 0], inputs)
    with pytest.raises(pi.PatchimpError, match="along both 'b_axis' and 'a_axis'"):
        pi.importance([model, pi.Model(model.predictor, pi.Inputs(["weather"]))], store)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_dims": {"weather": "varaible"}}, "Did you mean 'variable'"),
        ({"feature_dims": {"wether": "variable"}}, "Did you mean 'weather'"),
        ({"feature_dims": "variable"}, "must map arrays"),
        ({"mean": {"cover": 3, "rain": 0, "heat": 0}}, "class codes"),
        ({"layout": "table"}, "without names"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(pi.PatchimpError, match=message):
        pi.Inputs({"w": "weather", "c": "cover"}, **options).arrays(mixed())


def test_a_table_has_a_series_mean_and_the_centre_code():
    store = mixed()
    [table] = pi.Inputs(["weather", "cover"], layout="table").arrays(store)
    assert list(table) == ["weather_rain_mean", "weather_heat_mean", "cover"]
    np.testing.assert_allclose(table.iloc[:, :2], store["weather"].mean("year"), rtol=1e-5)
    np.testing.assert_array_equal(table["cover"], store["cover"][:, 2, 2])


def test_patches_over_time_are_cropped_in_space_alone():
    store = over_time()
    cubes = store["patches"].values
    np.testing.assert_array_equal(pi.Inputs().arrays(store)[0], cubes)
    [last] = pi.Inputs([3], layout="channels_last").fit(store).arrays(store)
    centres = cubes[..., 2, 2]
    wanted = np.moveaxis(cubes[..., 1:4, 1:4], 1, -1) - centres.mean(axis=(0, 2))
    np.testing.assert_allclose(last, wanted / centres.std(axis=(0, 2)), atol=1e-5)

    [table] = pi.Inputs([1, 3], layout="table").arrays(store)
    assert list(table) == ["red", "nir", "red_mean3", "nir_mean3"]
    means = [centres.mean(axis=2), cubes[..., 1:4, 1:4].mean(axis=(2, 3, 4))]
    np.testing.assert_allclose(table, np.hstack(means), atol=1e-5)
    with pytest.raises(pi.PatchimpError, match="window is 5"):
        pi.Inputs([7]).arrays(store)


def test_inputs_of_every_shape_are_saved_as_format_2(tmp_path):
    store, path = mixed(), tmp_path / "inputs.json"
    for parts in [[3, "cover"], [3, "weather"], {"image": 3}]:
        inputs = pi.Inputs(parts).fit(store)
        inputs.save(path)
        assert json.loads(path.read_text())["patchimp_format"] == 2
        assert pi.Inputs.load(path) == inputs


def test_a_file_of_format_2():
    store = mixed()
    found = pi.Inputs.load(FORMATS / "inputs_2.json").arrays(store)
    assert list(found) == ["image", "series", "codes"]
    weather = store["weather"].values
    wanted = (weather - weather.mean(axis=(0, 1))) / weather.std(axis=(0, 1))
    np.testing.assert_allclose(found["series"], wanted, atol=1e-4)


def test_a_file_of_format_1_still_scales_along_the_second_dimension():
    """Release 0.1 wrote it, and a model may have been trained on what it gave."""
    store = mixed()
    found = pi.Inputs.load(FORMATS / "inputs_1_series.json").arrays(store)
    for own, name in zip(found, ["weather", "cover"], strict=True):
        values = np.moveaxis(store[name].values.astype(float), 1, -1)
        wanted = (values - values.mean(axis=(0, 1))) / values.std(axis=(0, 1))
        np.testing.assert_allclose(own, wanted, atol=1e-4)
