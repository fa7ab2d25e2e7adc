"""A cell's inputs are what `extract` gives at its centre, wherever they come from."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from rasterio import Affine

import patchimp as pi
from patchimp._maps import job, patches, scan
from tests.maps.support import centres
from tests.rasters.synthetic import CELL, NORTH, NORTH_UP, WEST, at, field, layer, write

pytestmark = pytest.mark.slow

QUICK = pi.Shapley(draws=2)
POINTS = at((4, 5), (8, 20), (12, 9), (15, 24), (6, 14))


def checksum(*arrays):
    """A model that any change in any cell of its inputs shows in."""
    cells = np.hstack([np.nan_to_num(array, nan=-7.0).reshape(len(array), -1) for array in arrays])
    return cells.astype(float) @ np.random.default_rng(0).uniform(0.5, 1, cells.shape[1])


def total(patches):
    return patches.sum(axis=(1, 2, 3))


def noise(seed, height=20, width=30):
    return np.random.default_rng(seed).random((height, width), np.float32)


@pytest.fixture(params=["in memory", "small tiles", "cell by cell"])
def any_tiles(request, monkeypatch):
    """Each way in which a map's cells come to be read."""
    if request.param != "in memory":
        monkeypatch.setattr(scan, "_IN_MEMORY_BYTES", 0)
    if request.param == "small tiles":
        monkeypatch.setattr(job, "_TILE_BYTES", 4000)
    if request.param == "cell by cell":
        monkeypatch.setattr(patches, "ONE_READ_BYTES", 0)


@pytest.fixture
def awkward(tmp_path):
    """Holes, classes, a south-up layer that juts out, and a coarser layer that is offset."""
    holed, elsewhere, tmp_path = noise(0), tmp_path / "c.tif", tmp_path / "aligned"
    holed[2:5, 10:13], holed[17, 3] = -1, 77
    write(tmp_path / "a.tif", holed, nodata=-1)
    write(tmp_path / "kind.tif", (4 * noise(1)).astype("uint8"), nodata=0)
    write(tmp_path / "b.tif", noise(2, 23, 26), Affine(CELL, 0, WEST + 60, 0, CELL, NORTH - 210))
    coarse = Affine(33, 0, WEST - 14, 0, -33, NORTH + 9)
    return tmp_path, write(elsewhere, noise(3, 7, 9), coarse)


@pytest.mark.filterwarnings("ignore:.*off the layers")
@pytest.mark.parametrize("warped", [False, True])
def test_edges_holes_classes_and_warping(awkward, any_tiles, warped):
    rasters = list(awkward) if warped else awkward[0]
    options = {"window": 4, "categorical": {"kind": [1, 3]}, "nodata": {"a": 77}}
    options |= {"like": "a"} if warped else {}
    with pytest.warns(pi.PatchimpWarning, match="also holds the classes"):
        store = pi.extract(rasters, POINTS, **options)
    with pytest.warns(pi.PatchimpWarning, match="classes 2, which the store lacks"):
        maps = pi.map_attribution(checksum, store, rasters, QUICK)
    assert maps["prediction"].shape == ((20, 30) if warped else (23, 32))
    with pytest.warns(pi.PatchimpWarning):
        every = pi.extract(rasters, centres(maps), **options)
    expected = np.full(maps["prediction"].size, np.nan)
    is_missing = np.isnan(every["patches"].values[:, :, 2, 2])
    is_required = ~np.isnan(store["patches"].values[:, :, 2, 2]).any(axis=0)
    known = ~is_missing[:, is_required].any(axis=1) & ~is_missing.all(axis=1)
    expected[every["point"][known]] = checksum(every["patches"].values[known])
    np.testing.assert_allclose(maps["prediction"].values.ravel(), expected, 1e-6)
    for name in ("attribution", "dominant"):
        assert (maps[name].isnull() == maps["prediction"].isnull()).all()


@pytest.mark.parametrize("by_array", [False, True])
def test_a_second_grid_in_another_crs(tmp_path, any_tiles, by_array):
    fine = write(tmp_path / "a.tif", noise(0))
    degrees = Affine(0.0007, 0, 8.998, 0, -0.0005, 55.947)
    coarse = write(tmp_path / "c" / f"{'ba'[by_array]}.tif", noise(1, 9, 12), degrees, "EPSG:4326")

    def stored(points):
        return pi.add_patches(pi.extract(fine, points, window=5), coarse, name="wide", window=3)

    rasters = {"patches": fine, "wide": coarse} if by_array else [fine, coarse]
    inputs = pi.Inputs([2, "wide"])
    maps = pi.map_attribution(pi.Model(checksum, inputs), stored(POINTS), rasters, QUICK)
    expected = checksum(*inputs.arrays(stored(centres(maps))))
    np.testing.assert_allclose(maps["prediction"].values.ravel(), expected, 1e-6)


def test_a_world_map_wraps_round(tmp_path, any_tiles):
    world = Affine(20, 0, 0, 0, -20, 90)
    raster = write(tmp_path / "a.tif", noise(0, 9, 18), world, "EPSG:4326")
    store = pi.extract(raster, at((2, 3), (4, 4), (5, 1), transform=world), window=3)
    maps = pi.map_attribution(checksum, store, raster, QUICK)
    expected = checksum(pi.extract(raster, centres(maps), window=3)["patches"].values)
    np.testing.assert_allclose(maps["prediction"].values.ravel(), expected, 1e-6)
    assert maps["prediction"][1:-1].min() > 0  # so no patch lacks a cell
    across = pi.map_attribution(checksum, store, raster, QUICK, bounds=(-40, -90, 40, 90))
    assert list(across["x"]) == [-30, -10, 10, 30]
    np.testing.assert_array_equal(across["prediction"], maps["prediction"][:, [16, 17, 0, 1]])


def test_a_stray_code_far_from_the_points_is_missing_and_a_true_value_stays(tmp_path, any_tiles):
    stray, hills = np.ones((60, 60), "float32"), np.ones((60, 60), "float32")
    stray[:, 30:] += noise(0, 60, 30)
    stray[40:, 40:], hills[55:, :8], hills[59, 59] = -9999, 999, 1200
    rasters = [write(tmp_path / "stray.tif", stray), write(tmp_path / "hills.tif", hills)]
    store = pi.extract(rasters, POINTS, window=1)
    with pytest.warns(pi.PatchimpWarning, match=r"in stray \(-9999\), where"):
        maps = pi.map_attribution(lambda x: x.sum(axis=(1, 2, 3)), store, rasters, QUICK)
    np.testing.assert_allclose(maps["prediction"], np.where(stray < 0, np.nan, stray + hills))
    kept = pi.extract(rasters, POINTS, window=1, nodata=None)
    maps = pi.map_attribution(lambda x: x.sum(axis=(1, 2, 3)), kept, rasters, QUICK)
    np.testing.assert_allclose(maps["prediction"], stray + hills)


def test_a_cell_is_blank_if_it_lacks_a_layer_that_no_training_point_lacked(tmp_path):
    a, b, unread = noise(0), noise(1), noise(2)
    a[0, :7], b[19, 4:], unread[10] = np.nan, np.nan, np.nan
    a[19, 29] = b[15, 24] = np.nan  # a cell with no layer at all, and the fourth point's
    layers = {"a": a, "b": b, "unread": unread}
    rasters = [write(tmp_path / f"{name}.tif", cells) for name, cells in layers.items()]
    store = pi.extract(rasters, POINTS, window=1)
    filled = pi.Inputs([1], channels=["a", "b"], fill=0.0)

    with pytest.warns(pi.PatchimpWarning, match="^7 of the map's 600 cells .* gap in 'a', which"):
        maps = pi.map_attribution(pi.Model(total, filled), store, rasters, QUICK)
    np.testing.assert_allclose(maps["prediction"], a + np.nan_to_num(b), 1e-6)

    model = pi.Model(total, filled, train=[0, 1, 2, 4])
    with pytest.warns(pi.PatchimpWarning, match="^33 of the map's 600 cells .* gap in 'b', 'a', "):
        maps = pi.map_attribution(model, store, rasters, QUICK, out=tmp_path / "maps.zarr")
    np.testing.assert_allclose(maps["prediction"], a + b, 1e-6)
    assert json.loads(maps.attrs["layers"]) == ["a", "b"]
    np.testing.assert_array_equal(maps["missing_layer"] == 0, np.isnan(a) & ~np.isnan(b))
    np.testing.assert_array_equal(maps["missing_layer"] == 1, np.isnan(b) & ~np.isnan(a))


def test_the_rim_that_a_model_refuses_is_counted(raster):
    store = pi.extract(raster, POINTS, window=3)
    with pytest.warns(pi.PatchimpWarning, match="^96 of the map's 600 cells .* gap in 'field'"):
        maps = pi.map_attribution(total, store, raster, QUICK)
    assert maps["prediction"][1:-1, 1:-1].notnull().all()
    np.testing.assert_array_equal(maps["missing_layer"].notnull(), maps["prediction"].isnull())


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cell_that_lacks_nothing_is_not_left_blank_in_silence(tmp_path, any_tiles, on_disk):
    a, b = 1 + noise(0), noise(1)
    a[17:, :4], a[1, 28], b[19, 2:6] = -1, 0, np.nan
    a[0, :3] = b[0, :3] = np.nan
    rasters = [write(tmp_path / "a.tif", a), write(tmp_path / "b.tif", b)]

    def logarithm(x):
        with np.errstate(all="ignore"):
            return np.log(x[:, 0, 0, 0]) + x[:, 1, 0, 0]

    call = logarithm, pi.extract(rasters, POINTS, window=1), rasters, QUICK
    for _ in range(1 + on_disk):  # a finished map says so again
        with pytest.warns(pi.PatchimpWarning, match="11 of the map's 600 cells are blank"):
            maps = pi.map_attribution(*call, out=tmp_path / "maps.zarr" if on_disk else None)
    np.testing.assert_array_equal(maps["unpredicted"], (a <= 0) & ~np.isnan(b), strict=True)
    np.testing.assert_array_equal(maps["prediction"].isnull(), ~(a > 0) | np.isnan(b))
    assert pi.map_attribution(*call, compute=False)["unpredicted"].equals(maps["unpredicted"])


def test_a_map_takes_one_date(cube):
    store = pi.extract(
        cube,
        POINTS.assign(day=["2020-01-09", "2020-03-01"] * 2 + ["2020-01-02"]),
        window=1,
        time="day",
    )
    for time, rise in (("2020-01-31", 1), (2021, 2)):
        maps = pi.map_attribution(lambda x: x[:, 1, 0, 0], store, cube, QUICK, time=time)
        np.testing.assert_array_equal(maps["prediction"], field() + rise)
    with pytest.raises(pi.PatchimpError, match="'heat' changes with time"):
        pi.map_attribution(checksum, store, cube)


def test_columns_come_from_constants_and_from_the_cells_location(raster):
    land_use = pd.Categorical(["field", "wood", "field", "wood", "wood"])
    points = POINTS.rename(columns={"x": "east", "y": "north"})
    points = points.assign(depth=[0.1, 0.2, 0.3, 0.4, 0.5], use=land_use)
    store = pi.extract(raster, points, window=1, x="east", y="north")
    model = pi.Model(
        lambda t: t["field"] + 10 * t["depth"] + 5 * (t["use"] == "wood") + t["east"] - WEST,
        pi.Inputs([1, "depth", "use", "east"], layout="table"),
    )
    maps = pi.map_attribution(model, store, raster, QUICK, constants={"depth": 1, "use": "wood"})
    np.testing.assert_allclose(maps["prediction"], field() + 15 + maps["x"].values - WEST)
    np.testing.assert_allclose(maps["attribution"].sel(feature="depth"), 7, 1e-6)
    for constants, message in [
        ({"depth": 1}, "columns 'use', which no raster gives.*constants={'use': 'field'}"),
        ({"depht": 1}, "'depht'. Did you mean 'depth'"),
        ({"depth": "deep", "use": "wood"}, "'depth' must be a number"),
        ({"depth": 1, "use": "town"}, "Unknown class of 'use' 'town'"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            pi.map_attribution(model, store, raster, constants=constants)


def test_a_model_of_a_table_reads_its_columns_from_layers_of_their_names(tmp_path):
    fine, coarse = noise(0), (9 * noise(1, 10, 15)).astype("int16")
    write(tmp_path / "fine.tif", fine)
    write(tmp_path / "coarse.tif", coarse, NORTH_UP * Affine.scale(2))
    coarse = coarse.repeat(2, axis=0).repeat(2, axis=1)
    cells = [4, 8, 12, 15, 6], [5, 20, 9, 24, 14]
    table = POINTS.assign(coarse=coarse[cells], fine=fine[cells])

    def model(t):
        return t["coarse"] * t["fine"]

    maps = pi.map_attribution(model, pi.from_table(table, x="x", y="y"), tmp_path, QUICK)
    np.testing.assert_allclose(maps["prediction"], coarse * fine, 1e-6)
    in_other_units = pi.from_table(table.assign(fine=100 * table["fine"]), x="x", y="y")
    with pytest.warns(pi.PatchimpWarning, match="give other values of 'fine' than the store"):
        pi.map_attribution(model, in_other_units, tmp_path, QUICK)


@pytest.mark.parametrize(
    "dtype", ["int16", "Int64", "float64", "category", "object", "string", "text category"]
)
def test_a_column_has_the_type_that_it_has_at_the_points(dtype):
    soil = 10 * (np.arange(600).reshape(20, 30) % 3 + 1.0)
    soil[18, 20] = np.nan
    column = pd.Series([10, 20, 30, 20, 10])
    if dtype in ("object", "string", "text category"):
        column = column.astype(str)
    has_hole = dtype not in ("int16", "category")
    if has_hole:
        column = column.mask(column.index == 4)
    table = pd.DataFrame({"soil": column.astype(dtype.split()[-1]), "other": np.arange(5.0)})
    store, dtypes_met = pi.from_table(table), set()

    def model(rows):
        dtypes_met.add(rows["soil"].dtype)
        as_text = np.array([str(code) for code in rows["soil"].array])
        return rows["soil"].isna() + 3.0 * (as_text == ("20.0" if dtype == "float64" else "20"))

    maps = pi.map_attribution(model, store, {"soil": layer(soil), "other": layer()}, QUICK)
    assert dtypes_met == {pi.Inputs(["soil"], layout="table").arrays(store)[0]["soil"].dtype}
    expected = np.where(np.isnan(soil), 1 if has_hole else np.nan, 3 * (soil == 20))
    np.testing.assert_array_equal(maps["prediction"], expected)


def test_a_layer_that_disagrees_with_the_store_is_named():
    rasters = {"height": layer(noise(0)), "heat": layer(noise(1)), "rain": layer(noise(2))}
    store = pi.extract(rasters, POINTS, window=3)
    rasters["heat"] = rasters["heat"] + 0.05
    rasters["rain"] = rasters["rain"].where(rasters["rain"].x < WEST + 100)
    with pytest.warns(pi.PatchimpWarning, match="give other values of 'heat' than the store"):
        pi.map_attribution(checksum, store, rasters, QUICK)


def test_a_class_that_a_column_lacks_is_named(tmp_path):
    soil = (np.arange(600).reshape(20, 30) % 2 + 1).astype("uint8")
    soil[18], soil[19] = 7, 0
    raster = write(tmp_path / "soil.tif", soil, nodata=0)
    table = POINTS.assign(soil=pd.Categorical([2, 1, 2, 1, 1]))
    call = lambda t: t["soil"].astype(float), pi.from_table(table, x="x", y="y"), raster, QUICK
    with pytest.warns(pi.PatchimpWarning) as caught:
        maps = pi.map_attribution(*call)
    assert "'soil' also holds the classes 7, which the store lacks" in str(caught[0].message)
    assert "30 of the map's 600 cells are blank" in str(caught[1].message)
    np.testing.assert_array_equal(maps["prediction"][:18], soil[:18])
    pi.map_attribution(*call, bounds=(WEST, NORTH - 18 * CELL, WEST + 30 * CELL, NORTH))


def test_a_store_of_the_first_release_is_matched_at_its_points(awkward):
    def stores(rasters):
        store = pi.extract(rasters, POINTS[1:], window=3, categorical="kind", like="a")
        old = store.copy(deep=True)
        del old["patches"].attrs["extraction"], old["patches"].attrs["grid"]
        return store, old

    rasters = [awkward[1], awkward[0] / "a.tif", awkward[0] / "kind.tif"]
    store, old = stores(rasters)
    xr.testing.assert_equal(
        *(pi.map_attribution(checksum, s, rasters, QUICK) for s in (store, old))
    )
    with pytest.raises(pi.PatchimpError, match="warped onto is not known"):
        pi.map_attribution(checksum, stores(list(awkward))[1], list(awkward))
    write(awkward[0] / "a.tif", noise(9))
    with pytest.raises(pi.PatchimpError, match="these rasters give other 'a'"):
        pi.map_attribution(checksum, old, rasters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rasters": "ndvi.tif"}, "lack the layers 'elevation', 'geology'"),
        ({"bounds": (0, 0, 1, 1)}, "No cell lies within.*they span"),
        ({"bounds": (2, 0, 1, 1)}, "west below east"),
        ({"mask": layer(np.zeros((20, 30)))}, "`mask` holds the centre of no cell"),
        ({"step": 0}, "step must be a whole number"),
        ({"time": 2020}, "no layer that was extracted by date"),
        ({"method": pi.Permutation()}, r"must be Shapley\(\)"),
        ({"method": pi.Shapley(metric="mse")}, "no observations"),
        ({"out": "maps.zarr", "compute": False}, "cannot be lazy"),
    ],
)
def test_a_bad_call_is_refused_before_any_model_runs(land, store, options, message):
    rasters = land.rasters / options.pop("rasters", "")
    with pytest.raises(pi.PatchimpError, match=message):
        pi.map_attribution(lambda x: 1 / 0, store, rasters, **options)
