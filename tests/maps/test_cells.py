"""A cell's inputs are what `extract` gives at its centre, wherever they come from."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from rasterio import Affine
from sklearn.linear_model import LinearRegression

import patchimp as pi
from patchimp._maps import job, patches
from tests.maps.support import centres
from tests.rasters.synthetic import CELL, NORTH, NORTH_UP, WEST, at, field, write

QUICK = pi.Shapley(draws=2)
POINTS = at((4, 5), (8, 20), (12, 9), (15, 24), (6, 14))


def checksum(*arrays):
    """A model that any change in any cell of its inputs shows in."""
    cells = np.hstack([np.nan_to_num(own, nan=-7.0).reshape(len(own), -1) for own in arrays])
    return cells.astype(float) @ np.random.default_rng(0).uniform(0.5, 1, cells.shape[1])


def noise(seed, height=20, width=30):
    return np.random.default_rng(seed).random((height, width), np.float32)


@pytest.fixture(params=["one box", "small tiles", "cell by cell"])
def any_tiles(request, monkeypatch):
    if request.param == "small tiles":
        monkeypatch.setattr(job, "_TILE_BYTES", 1200)
    elif request.param == "cell by cell":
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
    known = ~np.isnan(every["patches"].values[:, :, 2, 2]).all(axis=1)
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


def test_cells_that_a_model_refuses_are_missing(tmp_path, any_tiles):
    a, b = noise(0), noise(1)
    a[0, :7], b[19, 4:] = np.nan, np.nan
    rasters = [write(tmp_path / "a.tif", a), write(tmp_path / "b.tif", b)]
    store = pi.extract(rasters, POINTS, window=1)
    table = pi.Inputs([1], layout="table").arrays(store)[0]
    model = LinearRegression().fit(table, table["a"] - 2 * table["b"])
    maps = pi.map_attribution(model, store, rasters, QUICK)
    np.testing.assert_allclose(maps["prediction"], a - 2 * b, atol=1e-5)
    filled = pi.Model(model, pi.Inputs([1], layout="table", fill=0.0))
    maps = pi.map_attribution(filled, store, rasters, QUICK)
    np.testing.assert_allclose(maps["prediction"], np.nan_to_num(a) - 2 * np.nan_to_num(b), 0, 1e-5)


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
    with pytest.raises(pi.PatchimpError, match="'fine' does not hold the values of the column"):
        pi.map_attribution(model, in_other_units, tmp_path)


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
