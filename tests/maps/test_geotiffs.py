"""GeoTIFFs hold a map's values at their places, and replace nothing until they are whole."""

import os
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import rioxarray
from rasterio import Affine

import patchimp as pi
from patchimp._report.palette import feature_colours
from tests.maps.handmade import FEATURES, make_map
from tests.maps.support import entangled

QUICK = pi.Shapley(draws=2)


def read(path):
    bands = rioxarray.open_rasterio(path, masked=True)
    return bands.squeeze("band") if len(bands) == 1 else bands


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_real_map_keeps_its_place_and_names(tmp_path, land, store):
    maps = pi.map_attribution(entangled, store, land.rasters, QUICK, step=8)
    for path in pi.to_geotiff(maps, tmp_path)[:3]:
        written = read(path)
        np.testing.assert_array_equal(written, maps[path.stem])
        np.testing.assert_allclose([written["x"], written["y"]], [maps["x"], maps["y"]], 1e-12)
        with rasterio.open(path) as file:
            assert file.crs == maps.rio.crs
            assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            bands = list(maps["feature"].values) if file.count > 1 else [path.stem]
            assert list(file.descriptions) == bands
    maps["attribution"].rio.to_raster(tmp_path / "plain.tif")
    assert rioxarray.open_rasterio(tmp_path / "plain.tif").rio.bounds() == maps.rio.bounds()


def test_every_variable_of_the_cells_has_a_file(tmp_path):
    maps = make_map().pipe(lambda maps: maps.assign(prediction_before=maps["prediction"] - 1))
    paths = pi.to_geotiff(maps, tmp_path)
    assert {path.stem for path in paths} == set(maps) - {"attribution_error"}
    for path in paths:
        np.testing.assert_array_equal(read(path), maps[path.stem].where(maps["prediction"] > -99))
    for name in ("dominant.tif", "most_dissimilar.tif"):
        with rasterio.open(tmp_path / name) as file:
            colours = [f"#{bytes(file.colormap(1)[code][:3]).hex().upper()}" for code in range(3)]
        assert colours == feature_colours(3)
        rasterio.shutil.copy(tmp_path / name, tmp_path / "seen.vrt", "VRT")
        assert "<Category>&lt;wet&gt; &amp; più<" in (tmp_path / "seen.vrt").read_text("utf-8")


def test_the_dominant_feature_is_one_of_those_selected(tmp_path):
    maps = make_map().sel(feature=FEATURES[:0:-1]).drop_vars("attribution_error")
    first, second = abs(maps["attribution"].values)
    dominant = read(pi.to_geotiff(maps, tmp_path)[2])
    np.testing.assert_array_equal(dominant, np.where(np.isnan(first), np.nan, second > first))


SELECTIONS = {
    "gap": lambda maps: maps.where((maps.x < 500_080) | (maps.x > 500_220), drop=True),
    "two far columns": lambda maps: maps.isel(x=[4, 25]),
    "four corners": lambda maps: maps.isel(x=[4, 14], y=[3, 13]),
    "one cell": lambda maps: maps.isel(x=[7], y=[9]),
    "shuffled": lambda maps: maps.isel(x=[9, 2, 3, 17], y=slice(None, None, -1)),
    "transposed": lambda maps: maps.transpose("x", "y", "feature"),
    "no transform": lambda maps: maps.drop_vars("spatial_ref").isel(x=[4, 5, 9]),
    "lazy with a gap": lambda maps: maps.chunk(x=7, y=6).isel(y=[2, 3, 11, 12, 19]),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_a_selection_is_never_stretched_or_shifted(tmp_path, monkeypatch, select):
    monkeypatch.setattr("patchimp._report.kinds.maps.gridded.TASK_BYTES", 5000)  # many tiles
    whole = make_map()
    part = select(whole[["prediction", "attribution", "dominant", "attribution_error"]])
    is_kept = whole["x"].isin(part["x"]) & whole["y"].isin(part["y"])
    for path in pi.to_geotiff(part, tmp_path):
        written = read(path)
        assert written.rio.resolution() == (10, -10)
        expected = whole[path.stem].where(is_kept)
        np.testing.assert_array_equal(written.reindex(x=whole["x"], y=whole["y"]), expected)


@pytest.mark.parametrize(
    "coarser",
    [
        lambda maps: maps.isel(x=slice(1, None, 2), y=slice(None, None, 2)),
        lambda maps: maps.coarsen(x=2, y=2).mean(),
    ],
)
def test_a_map_thinned_alike_both_ways_has_larger_cells(tmp_path, coarser):
    maps = coarser(make_map()[["prediction", "attribution"]])
    written = read(pi.to_geotiff(maps, tmp_path)[0])
    assert written.rio.resolution() == (20, -20)
    np.testing.assert_array_equal(written.sel(x=maps["x"], y=maps["y"]), maps["prediction"])


def test_what_has_no_place_is_refused(tmp_path):
    maps = make_map()
    for part, message in [
        (maps.sel(y=slice(0, 9e6)), "is empty"),
        (maps.isel(x=3), "lost its rows"),
        (maps.isel(x=[3, 3]), "distinct numbers"),
        (maps.assign_coords(x=maps["x"] + np.arange(30) ** 1.5), "no regular grid"),
        (maps["prediction"], "a whole result"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            pi.to_geotiff(part, tmp_path / "maps")
    assert not list(tmp_path.iterdir())


def test_every_file_keeps_a_rotated_pole(tmp_path):
    crs = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=39.25 +lon_0=18 +datum=WGS84"
    maps = make_map(place=Affine(0.11, 0, 0, 0, -0.11, 2.2), crs=crs)
    for path in pi.to_geotiff(maps, tmp_path):
        with rasterio.open(path) as file:
            assert file.crs == maps.rio.crs


@pytest.mark.parametrize("name", ["prediction.tif", "dominant.tif.aux.xml", "prediction.tif.ovr"])
def test_a_users_file_or_sidecar_goes_only_if_asked(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(pi.PatchimpError, match=f"already holds '{name}'"):
        pi.to_geotiff(make_map(), tmp_path)
    assert contents(tmp_path) == {name: b"mine"}
    pi.to_geotiff(make_map(), tmp_path, overwrite=True)
    assert b"mine" not in contents(tmp_path).values()


@pytest.mark.parametrize("lost_bytes", [30, 20_000])
def test_a_copy_cut_short_without_an_error_replaces_nothing(tmp_path, monkeypatch, lost_bytes):
    """This is what GDAL does when the disk fills."""
    pi.to_geotiff(make_map(), tmp_path)
    before, copy = contents(tmp_path), rasterio.shutil.copy

    def copy_to_a_full_disk(source, path, **options):
        copy(source, path, **options)
        if path.stem == "attribution":
            os.truncate(path, path.stat().st_size - lost_bytes)

    monkeypatch.setattr(rasterio.shutil, "copy", copy_to_a_full_disk)
    with pytest.raises(pi.PatchimpError, match="are as they were"):
        pi.to_geotiff(make_map(300, 40, seed=1), tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_the_drafts_of_a_killed_run_are_cleared_by_the_next(tmp_path):
    dies_midway = (
        "import os, sys, rasterio.shutil, patchimp; from tests.maps.handmade import make_map\n"
        "rasterio.shutil.copy = lambda *_, **__: os._exit(9)\n"
        "patchimp.to_geotiff(make_map(), sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", dies_midway, tmp_path]).returncode == 9
    assert all(path.name.startswith(".") for path in tmp_path.iterdir())
    pi.to_geotiff(make_map(), tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_a_lazy_map_is_computed_once(tmp_path):
    maps, computed = make_map()[["attribution"]].chunk(x=10), []
    values = maps["attribution"].data
    values = values.map_blocks(lambda chunk: computed.append(1) or chunk, meta=values._meta)
    maps = maps.copy(data={"attribution": values})
    pi.to_geotiff(maps.assign(prediction=maps["attribution"].sum("feature")), tmp_path)
    assert len(computed) == 3


def test_each_class_has_its_files_and_a_failure_leaves_none(tmp_path, land, store):
    def shares(x):
        odds = np.exp(x[:, [4, 5, 7], 2, 2] / 9)
        return odds / odds.sum(axis=1, keepdims=True)

    model = pi.Model(shares, classes=["../up", "A", "a"])
    store = store.assign(kind=("point", np.resize(model.classes, 120)))
    maps = pi.map_attribution(model, store, land.rasters, QUICK, step=20, target="kind").chunk()
    values = maps["attribution"]
    broken = maps.assign(attribution=values.map_blocks(lambda _: 1 / 0, template=values))
    with pytest.raises(ZeroDivisionError):
        pi.to_geotiff(broken, tmp_path)
    assert not list(tmp_path.iterdir())
    paths = pi.to_geotiff(maps, tmp_path)
    assert len({path.name.lower() for path in paths if path.parent == tmp_path}) == len(paths) >= 7
    np.testing.assert_array_equal(rioxarray.open_rasterio(paths[3]), maps["attribution"][2])
