"""Files that are tiles of one raster are read as one, and no others are."""

import shutil

import dask
import numpy as np
import pytest
import rasterio
from numpy.testing import assert_array_equal
from rasterio import Affine

import patchimp as pi
from tests.rasters.synthetic import NORTH_UP, at, centres, channels, field, patch, write

pytestmark = pytest.mark.slow

CORNERS = [(0, 0), (0, 16), (12, 0), (12, 16)]
CELLS = [(11, 15), (12, 16), (0, 0), (19, 29), (5, 16), (12, 3)]
EARTH_ENGINE = "dem-{top:010d}-{left:010d}"


def export(folder, name=EARTH_ENGINE, values=None, corners=CORNERS, **options):
    """Write 20 x 30 cells as tiles of at most 12 x 16, and list their files."""
    values = field() if values is None else values
    folder.mkdir(exist_ok=True)
    paths = []
    for number, (top, left) in enumerate(corners):
        stem = name.format(top=top, left=left, row=top // 12 + 1, col=left // 16 + 1, n=number)
        transform = NORTH_UP * Affine.translation(left, top)
        cells = values[..., top : top + 12, left : left + 16]
        paths.append(write(folder / f"{stem}.tif", cells, transform, **options))
    return paths


def assert_cuts_as(rasters, values, layers, cells=CELLS, **options):
    store = pi.extract(rasters, at(*cells), window=5, **options)
    assert channels(store) == layers
    bands = values.reshape(-1, 20, 30)
    for cut, cell in zip(store["patches"].values, cells, strict=True):
        assert_array_equal(cut, [patch(band, *cell, 5) for band in bands])


@pytest.mark.parametrize(
    "name",
    [EARTH_ENGINE, "dem_{row}_{col}", "dem_{left}_{top}", "dem_tile_{n}", "N5{row}E01{col}_dem"],
)
def test_tiles_are_one_layer(tmp_path, name):
    paths = export(tmp_path / "export", name)
    for rasters in (tmp_path / "export", paths[::-1], tmp_path / "export" / "*.tif"):
        assert_cuts_as(rasters, field(), ["dem"])
    assert_cuts_as({"height": tmp_path / "export"}, field(), ["height"])


def test_tiles_whose_bands_have_names_need_no_place_in_their_own(tmp_path):
    values = np.stack([field(), -field()]).astype("int16")
    export(tmp_path / "export", "scene{n}", values, set={"descriptions": ("B4", "B8")})
    assert_cuts_as(tmp_path / "export", values, ["B4", "B8"])


def test_several_exports_in_a_folder_an_archive_or_subfolders(tmp_path):
    export(tmp_path / "all")
    export(tmp_path / "all", EARTH_ENGINE.replace("dem", "R&D rain"), field() + 1)
    write(tmp_path / "all" / "whole.tif", field() + 2)
    values, layers = np.stack([field() + 1, field(), field() + 2]), ["R&D rain", "dem", "whole"]
    assert_cuts_as(tmp_path / "all", values, layers)
    assert_cuts_as(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all"), values, layers)
    export(tmp_path / "nested", "{n}/dem")
    assert_cuts_as(tmp_path / "nested" / "*" / "*.tif", field(), ["dem"])


@pytest.mark.parametrize(
    "names",
    [("clay", "sand"), ("bio1", "bio2"), ("clay_0_5", "clay_5_15"), ("a_2020_1", "a_2020_2")],
)
def test_neighbouring_layers_stay_apart(tmp_path, names):
    for name, corner in zip(names, CORNERS, strict=False):
        export(tmp_path / "two", name, corners=[corner], set={"descriptions": ("b1",)})
    with pytest.warns(pi.PatchimpWarning, match="2 of 2 points are off the layers"):
        store = pi.extract(tmp_path / "two", at((5, 7), (5, 20)), window=1)
    assert channels(store) == list(names)
    assert_array_equal(centres(store), [[507, np.nan], [np.nan, 520]])


def test_a_list_under_a_name_is_tiles_whatever_they_are_called(tmp_path):
    assert_cuts_as({"dem": export(tmp_path / "export", "county{n}")}, field(), ["dem"])


@pytest.mark.parametrize(
    ("left", "options", "cause"),
    [
        (15, {}, "overlaps"),
        (16.5, {}, "not on one north-up grid"),
        (16, {"crs": "EPSG:25833"}, "not on one north-up grid"),
        (16, {"nodata": 0}, "differ in their bands"),
        (16, {"set": {"scales": (0.5,)}}, "differ in their bands"),
    ],
)
def test_files_that_do_not_fit_are_not_joined(tmp_path, left, options, cause):
    west = write(tmp_path / "dem_tile_1.tif", field(20, 16))
    place = NORTH_UP * Affine.translation(left, 0)
    east = write(tmp_path / "dem_tile_2.tif", field(20, 16), place, **options)
    with pytest.raises(pi.PatchimpError, match=f"tiles of one raster, but.*{cause}"):
        pi.extract({"dem": [west, east]}, at((5, 7)), window=1)
    with pytest.warns(pi.PatchimpWarning, match="off the layers 'dem_tile_2'"):
        pi.extract([west, east], at((5, 7)), window=1, like=west)


def test_a_gap_and_a_tiles_own_mask_are_missing(tmp_path):
    paths = export(tmp_path / "export", values=field().astype("u2"), corners=CORNERS[:3], nodata=1)
    with rasterio.open(paths[1], "r+") as file:
        file.write_mask(field()[:12, 16:] != 517)
    expected = np.where(field() == 517, np.nan, field())
    expected[12:, 16:] = np.nan
    cells = [(11, 15), (0, 0), (5, 16)]
    assert_cuts_as(paths, expected, ["dem"], cells, nodata={"dem": None})
    assert_cuts_as(paths, np.where(expected == 1, np.nan, expected), ["dem"], cells)
    with pytest.warns(pi.PatchimpWarning, match="1 are off the rasters"):
        assert centres(pi.extract(paths, at((5, 7), (15, 20)), window=1)).tolist() == [[507]]


def test_codes_and_scales_apply_and_warping_shows_no_seam(tmp_path):
    values = np.where(field() == 1116, 2**31 - 1, field().astype("i4"))
    options = {"set": {"scales": (0.5,)}}
    like = write(tmp_path / "like.tif", transform=NORTH_UP * Affine.translation(0.3, 0.3))
    whole = write(tmp_path / "dem.tif", values, **options)
    with pytest.warns(pi.PatchimpWarning, match=r"dem \(2147483647\)"):
        store = pi.extract(
            export(tmp_path / "e", values=values, **options), at(*CELLS), window=5, like=like
        )
    expected = pi.extract(whole, at(*CELLS), window=5, like=like, nodata=2**31 - 1)
    assert_array_equal(store["patches"], expected["patches"])


def test_a_damaged_tile_is_an_error_and_no_gap(tmp_path):
    paths = export(tmp_path / "export", compress="deflate")
    paths[3].write_bytes(paths[3].read_bytes()[:-60])
    with pytest.raises(pi.PatchimpError, match="could not be read"):
        pi.extract(paths, at(*CELLS), window=5)


def test_tiles_at_urls(tmp_path, serve):
    paths = export(tmp_path / "export")
    url = serve(tmp_path / "export")
    assert_cuts_as([f"{url}/{path.name}" for path in paths], field(), ["dem"])


def test_threads_read_tiles_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("patchimp._extraction.cutting.TASK_BYTES", 200)
    paths = export(tmp_path / "export", compress="deflate")
    with dask.config.set(num_workers=6):
        assert_cuts_as(paths, field(), ["dem"], list(np.ndindex(20, 30))[::3])


def test_a_store_and_a_map_of_tiles_on_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    export(tmp_path / "export")
    whole, points = write(tmp_path / "dem.tif"), at(*np.argwhere(field() % 17 == 0))

    def mapped(rasters):
        store = pi.extract(rasters, points, window=3)
        return pi.map_attribution(lambda x: np.nanmean(x, axis=(1, 2, 3)), store, rasters)

    expected = mapped(whole)
    with distributed.Client(processes=False, n_workers=2, dashboard_address=None):
        tiled = mapped(tmp_path / "export")
    assert_array_equal(tiled["prediction"], expected["prediction"])
    assert tiled["prediction"].sel(x=500_155, y=6_199_885).item() == pytest.approx(1115)
