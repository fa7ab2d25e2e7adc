"""Which cells a point gets."""

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from rasterio import Affine
from rasterio.windows import Window

import patchimp as pi
from patchimp._extraction import cutting
from patchimp._rasters import windows
from patchimp._rasters.files import FileSource
from tests.rasters.synthetic import (
    CELL,
    NORTH,
    NORTH_UP,
    UTM,
    WEST,
    at,
    centres,
    field,
    patch,
    write,
)

CELLS = [(5, 7), (0, 0), (19, 29), (0, 29), (10, 1)]


@pytest.mark.parametrize("window", [1, 2, 3, 4, 9, 41])
def test_patches_are_exact_about_the_points_cell(raster, window):
    store = pi.extract(raster, at(*CELLS), window=window)
    assert store["patches"].dtype == "float32"
    assert store["patches"].dims == ("point", "channel", "row", "col")
    assert_array_equal(store["patches"][:, 0], [patch(field(), *cell, window) for cell in CELLS])


def test_the_largest_of_several_windows_is_stored(raster):
    store = pi.extract(raster, at((5, 7)), window=[3, 2])
    assert store["patches"][0, 0].values.tolist() == [
        [406, 407, 408],
        [506, 507, 508],
        [606, 607, 608],
    ]


@pytest.mark.parametrize("window", [3, 4])
@pytest.mark.parametrize(("down", "across"), [(-1, 1), (1, -1), (-1, -1)])
def test_south_up_and_mirrored_files_give_the_same_patches(raster, tmp_path, down, across, window):
    west, north = WEST + 300 * (across < 0), NORTH - 200 * (down < 0)
    transform = Affine(CELL * across, 0, west, 0, -CELL * down, north)
    flipped = write(tmp_path / "flipped.tif", field()[::down, ::across], transform)
    on_edges = at(*CELLS) + np.array([-CELL / 2, CELL / 2])
    points = pd.concat([at(*CELLS), on_edges])
    expected = [patch(field(), *cell, window) for cell in CELLS * 2]
    for rasters in ([flipped], [flipped, raster]):
        for channel in pi.extract(rasters, points, window=window)["patches"].transpose(
            "channel", ...
        ):
            assert_array_equal(channel, expected)


def test_a_cell_owns_its_west_and_north_edges(tmp_path):
    path = write(
        tmp_path / "a.tif", field(48, 48), Affine(1 / 24, 0, -62, 0, -1 / 24, 11), "EPSG:4326"
    )
    steps = np.arange(48)
    points = pd.DataFrame({"lon": -62 + steps / 24, "lat": 11 - steps / 24})
    assert_array_equal(centres(pi.extract(path, points, window=1))[:, 0], 101 * steps)


def test_only_the_north_west_corner_is_inside(raster):
    corners = pd.DataFrame({"x": [WEST, WEST + 300] * 2, "y": [NORTH] * 2 + [NORTH - 200] * 2})
    with pytest.warns(pi.PatchimpWarning, match="3 are off the rasters"):
        assert pi.extract(raster, corners, window=1)["point"].values.tolist() == [0]


def test_points_beyond_each_side_are_dropped_and_listed(raster):
    points = at((-1, 5), (3, 4), (20, 5), (5, -1), (5, 30), (6, 6), (1, 1)).assign(z=range(7))
    points.loc[6, "x"] = np.nan
    with pytest.warns(pi.PatchimpWarning, match="4 are off the rasters and 1 have no coordinates"):
        store = pi.extract(raster, points, window=3)
    assert store["point"].values.tolist() == store["z"].values.tolist() == [1, 5]
    assert centres(store)[:, 0].tolist() == [304, 606]
    assert pi.describe(store).dropped.to_dict() == {
        **dict.fromkeys([0, 2, 3, 4], "off the rasters"),
        6: "no coordinates",
    }


@pytest.mark.parametrize(("crs", "west"), [(UTM, WEST), ("EPSG:3044", WEST), ("EPSG:31467", 3.5e6)])
def test_lon_lat_points_get_the_patches_of_projected_ones(tmp_path, crs, west):
    transform = Affine(CELL, 0, west, 0, -CELL, 5.7e6)
    path, points = write(tmp_path / "a.tif", None, transform, crs), at(*CELLS, transform=transform)
    lon, lat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(points.x, points.y)
    store = pi.extract(path, pd.DataFrame({"y": lat, "x": lon}), window=3, crs="EPSG:4326")
    assert_array_equal(store["patches"][:, 0], [patch(field(), *cell, 3) for cell in CELLS])
    np.testing.assert_allclose(store["x"], points.x, atol=0.01, rtol=0)
    assert_array_equal(store["x_"], lon)
    assert store.rio.crs == rasterio.CRS.from_user_input(crs)


def test_points_that_miss_are_explained(raster):
    points = at(*CELLS)
    with pytest.raises(pi.PatchimpError, match=r"(?s)swapped.*x 6199805 to.*x 500000 to 500300"):
        pi.extract(raster, points, window=3, x="y", y="x")
    with pytest.raises(
        pi.PatchimpError, match=r"(?s)longitude and latitude.*crs=.*x 9 to 9.*25832"
    ):
        pi.extract(raster, pd.DataFrame({"x": [9.0], "y": [55.9]}), window=3)
    with pytest.raises(pi.PatchimpError, match="another CRS"):
        pi.extract(raster, points + 1e5, window=3)


def test_degrees_are_not_taken_for_metres_on_a_map_about_its_origin(tmp_path):
    path = write(tmp_path / "a.tif", None, Affine(1e5, 0, -1.5e6, 0, -1e5, 1e6), "ESRI:54009")
    with pytest.raises(pi.PatchimpError, match="longitude and latitude"):
        pi.extract(path, pd.DataFrame({"x": [3.0, -7], "y": [5.0, 2]}), window=1)


def test_crs_overrides_a_wrong_prj(raster, tmp_path):
    geopandas = pytest.importorskip("geopandas")
    points = at(*CELLS)
    shapes = geopandas.points_from_xy(points.x, points.y, crs="EPSG:25833")
    geopandas.GeoDataFrame(geometry=shapes).to_file(tmp_path / "wrong.shp")
    with pytest.raises(pi.PatchimpError, match=r"(?s)\.prj.*crs='EPSG:25832'.*EPSG:25833"):
        pi.extract(raster, tmp_path / "wrong.shp", window=1)
    assert centres(pi.extract(raster, tmp_path / "wrong.shp", window=1, crs=UTM))[0] == 507


@pytest.mark.parametrize("crs", [None, UTM])
def test_without_a_raster_crs_coordinates_are_taken_as_they_are(tmp_path, crs):
    store = pi.extract(write(tmp_path / "a.tif", crs=None), at((5, 7)), window=1, crs=crs)
    assert centres(store) == 507


def test_global_grids_wrap(tmp_path):
    values = field(18, 36)
    pacific = write(tmp_path / "a.tif", values, Affine(10, 0, 0, 0, -10, 90), "EPSG:4326")
    atlantic = Affine(10, 0, -180, 0, -10, 90)
    atlantic = write(tmp_path / "b.tif", np.roll(values, 18, axis=1), atlantic, "EPSG:4326")
    points = pd.DataFrame({"lon": [-62, 298, 2, 179, 180, -180, 360], "lat": 85})
    middles = np.array([29, 29, 0, 17, 18, 18, 0])
    for rasters in ([pacific, atlantic], [atlantic, pacific]):
        patches = pi.extract(rasters, points, window=3)["patches"].values
        assert np.isnan(patches[:, :, 0]).all()
        for channel in (0, 1):
            assert_array_equal(patches[:, channel, 1], (middles[:, None] + [-1, 0, 1]) % 36)


def test_a_regional_grid_in_0_to_360_does_not_wrap_onto_itself(tmp_path):
    path = write(tmp_path / "a.tif", None, Affine(1, 0, 298, 0, -1, 10), "EPSG:4326")
    store = pi.extract(path, pd.DataFrame({"lon": [-62], "lat": [5.5]}), window=3)
    assert_array_equal(store["patches"][0, 0], patch(field(), 4, 0, 3))


def test_grids_must_agree_but_for_rounding_and_extent(raster, tmp_path):
    noisy = Affine(CELL + 1e-13, 0, WEST + 1e-9, 0, -CELL, NORTH)
    inner = Affine(CELL, 0, WEST + 4 * CELL, 0, -CELL, NORTH - 2 * CELL)
    others = [
        write(tmp_path / "noisy.tif", None, noisy),
        write(tmp_path / "twin.tif", crs="EPSG:3044"),
        write(tmp_path / "inner.tif", field()[2:12, 4:20], inner),
    ]
    for rasters in ([raster, *others], [*others[::-1], raster]):
        store = pi.extract(rasters, at((5, 7)), window=3)
        assert_array_equal(store["patches"][0], [patch(field(), 5, 7, 3)] * 4)
    with pytest.warns(pi.PatchimpWarning, match="1 of 2 points are off the layers 'inner'"):
        store = pi.extract([others[2], raster], at((5, 7), (18, 1)), window=1)
    assert_array_equal(centres(store), [[507, 507], [np.nan, 1801]])


@pytest.mark.parametrize(
    "other",
    [
        {"transform": Affine(CELL, 0, WEST + CELL / 2, 0, -CELL, NORTH)},
        {"transform": Affine(2 * CELL, 0, WEST, 0, -2 * CELL, NORTH)},
        {"transform": Affine(CELL, 1, WEST, 1, -CELL, NORTH)},
        {"crs": "EPSG:25833"},
    ],
)
def test_another_grid_is_refused(raster, tmp_path, other):
    with pytest.raises(pi.PatchimpError, match=r"Layer 'odd'.*like='field'"):
        pi.extract([raster, write(tmp_path / "odd.tif", **other)], at((5, 7)), window=3)


@given(data=st.data())
def test_patches_agree_with_rasterios_windowed_reads(tmp_path_factory, data):
    def number(least, most):
        return data.draw(st.integers(least, most))

    rng = np.random.default_rng(number(0, 999))
    shape, window = (number(1, 3), number(1, 90), number(1, 90)), number(1, 20)
    cell = data.draw(st.sampled_from([0.3, 1.6, 30, 926.625]))
    transform = Affine(
        cell, 0, rng.uniform(1e5, 8e5), 0, -cell * number(1, 2), rng.uniform(1e6, 7e6)
    )
    tiles = {"tiled": True, "blockxsize": 16 * number(1, 3), "blockysize": 16 * number(1, 3)}
    blocks = data.draw(st.sampled_from([tiles, {"blockysize": number(1, 9)}]))
    dtype = data.draw(st.sampled_from(["uint8", "int16", "float32", "float64"]))
    folder = tmp_path_factory.mktemp("drawn")
    values = rng.integers(0, 40, shape).astype(dtype)
    path = write(folder / "a.tif", values, transform, nodata=7, **blocks)
    points = at(*(rng.random((number(1, 12), 2)) * shape[1:] - 0.5), transform=transform)
    with pytest.MonkeyPatch.context() as limits:
        limits.setattr(windows, "READ_BYTES", data.draw(st.sampled_from([1, 5000, 1 << 25])))
        limits.setattr(cutting, "TASK_BYTES", data.draw(st.sampled_from([2000, 1 << 25])))
        store = pi.extract(path, points, window=window)
    with rasterio.open(path) as raster:
        for found, x, y in zip(store["patches"].values, points.x, points.y, strict=True):
            row, col = raster.index(x, y)
            box = Window(col - window // 2, row - window // 2, window, window)
            cells = raster.read(window=box, boundless=True, masked=True)
            assert_array_equal(found, cells.astype("float32").filled(np.nan))


def test_only_the_blocks_under_windows_are_read(tmp_path, monkeypatch):
    path = write(
        tmp_path / "a.tif", field(320, 320), NORTH_UP, tiled=True, blockxsize=16, blockysize=16
    )
    read, blocks = FileSource._read, []

    def noting(self, dataset, rows, cols):
        down, across = (range(s.start // 16, (s.stop - 1) // 16 + 1) for s in (rows, cols))
        blocks.extend((row, col) for row in down for col in across)
        return read(self, dataset, rows, cols)

    monkeypatch.setattr(FileSource, "_read", noting)
    pi.extract(path, at((5, 5), (300, 300), (8, 9), (24, 24), (160, 8), (7, 7)), window=3)
    assert sorted(blocks) == [(0, 0), (1, 1), (9, 0), (10, 0), (18, 18)]
