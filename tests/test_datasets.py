"""The example data, and the real data sets as they come."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import patchimp as pi
from tests.rasters.synthetic import centres


def complete(store, name="patches"):
    return int(np.isfinite(store[name].values).all(axis=(1, 2, 3)).sum())


def test_the_landscape_has_the_documented_drivers(land):
    store = pi.extract(*land, window=5, categorical="geology")
    table = pd.DataFrame(centres(store), columns=store["channel"].values)
    table["wetness"] = store["patches"].sel(channel="wetness").mean(["row", "col"]).values
    slopes = np.linalg.lstsq(table.astype(float), np.log(store["carbon"].values))[0]
    effects = dict(zip(table, slopes * table.std(), strict=True))
    fitted = [effects[name] for name in ("wetness", "ndvi", "noise", "elevation", "slope")]
    assert_allclose(fitted, [0.45, 0.25, 0, 0, 0], atol=0.06)
    assert complete(pi.extract(*land, window=17)) == 120


def test_the_landscape_replaces_its_points_only_if_they_are_unedited(tmp_path):
    pi.datasets.landscape(tmp_path, points=20)
    points = pi.datasets.landscape(tmp_path, points=30).points
    edited = points.read_text() + "31,1,2,3,0,train,1\n"
    points.write_text(edited)
    with pytest.raises(pi.PatchimpError, match="another folder"):
        pi.datasets.landscape(tmp_path)
    assert points.read_text() == edited
    assert len(edited.splitlines()) == 32


def test_the_landscape_repeats_and_spares_other_files(land, tmp_path):
    for _ in range(2):
        again = pi.datasets.landscape(tmp_path, points=120)
    assert again.points.read_bytes() == land.points.read_bytes()
    again.points.write_text("my,own\n1,2\n")
    with pytest.raises(pi.PatchimpError, match="another folder"):
        pi.datasets.landscape(tmp_path)
    assert again.points.read_text() == "my,own\n1,2\n"


@pytest.mark.parametrize("over_http", [False, True])
def test_vindum_is_fetched_once(real_data, tmp_path, monkeypatch, serve, over_http):
    import geopandas

    source = real_data / "vindum"
    monkeypatch.setenv("PATCHIMP_VINDUM", serve(source) if over_http else str(source))
    pi.datasets.vindum(tmp_path)
    monkeypatch.setenv("PATCHIMP_VINDUM", str(tmp_path / "gone"))
    store = pi.extract(*pi.datasets.vindum(tmp_path), window=9, target="SOM")
    published = pd.read_csv(source / "Vindum_SOM.csv")
    assert (complete(store), store.sizes["channel"]) == (285, 19)
    assert_allclose(store["SOM"], published["SOM"], atol=0.05)
    assert_allclose(store["x"], published["UTMX"], atol=0.5, rtol=0)
    assert_array_equal(store["dataset"], published["dataset"])
    outline = geopandas.read_file(tmp_path / "shapefiles" / "Vindum_field.shp").to_crs(25832)
    assert geopandas.points_from_xy(store["x"], store["y"]).within(outline.union_all()).all()


def test_a_changed_download_is_refused(tmp_path, monkeypatch, serve):
    (tmp_path / "mirror" / "cov").mkdir(parents=True)
    (tmp_path / "mirror" / "cov" / "DVI.tif").write_text("something else")
    monkeypatch.setenv("PATCHIMP_VINDUM", serve(tmp_path / "mirror"))
    with pytest.raises(pi.PatchimpError, match="SHA256"):
        pi.datasets.vindum(tmp_path / "copy")
    assert not (tmp_path / "copy" / "cov" / "DVI.tif").exists()


def test_vindums_shapefiles_work_like_its_table(real_data):
    folder = real_data / "vindum"
    assert complete(pi.extract(folder / "cov", folder / "Vindum_SOM.csv", window=9)) == 285
    shapes = pi.extract(folder / "cov", folder / "shapefiles" / "TrainPoint.shp", window=9)
    table = pd.DataFrame({"x": shapes["X_coordina"], "y": shapes["Y_coordina"]})
    assert complete(shapes) == 213
    assert_array_equal(shapes["patches"], pi.extract(folder / "cov", table, window=9)["patches"])


def test_ecuadors_centres_are_the_authors_values(real_data):
    folder = real_data / "ecuador_landslides"
    store = pi.extract(folder / "raster", folder / "lsl.csv", window=9, target="lslpts")
    published = pd.read_csv(folder / "lsl.csv")[store["channel"].values]
    assert_allclose(centres(store), published, atol=2e-4, rtol=0)
    assert (store["lslpts"].dtype, store["lslpts"].sum()) == (bool, 175)


def test_ebergoetzens_two_grids_go_into_one_store(real_data):
    fine, coarse, points = (
        real_data / "ebergoetzen" / n for n in ("grid25", "grid100", "eberg.csv")
    )
    with pytest.warns(pi.PatchimpWarning, match="892 are off the rasters"):
        warped = pi.extract([fine, coarse], points, window=9, like="DEMTOPx", categorical="PRMGEO6")
    with pytest.warns(pi.PatchimpWarning, match="892 are off the rasters"):
        store = pi.extract(fine, points, window=9)
    both = pi.add_patches(store, coarse, name="coarse", window=9, categorical="PRMGEO6")
    assert warped.sizes["point"] == both.sizes["point"] == 2778
    assert (complete(both), complete(both, "coarse")) == (881, 2356)
    geology = warped["channel"].values[warped["feature"] == "PRMGEO6"]
    assert_array_equal(
        centres(warped.sel(channel=geology)), centres(both.sel(coarse_channel=geology), "coarse")
    )


def test_edgerois_lon_lat_points_need_their_crs(real_data):
    arguments = (
        real_data / "edgeroi" / "grid100",
        real_data / "edgeroi" / "horizons_with_coords.csv",
    )
    with pytest.raises(pi.PatchimpError, match=r"longitude and latitude.*crs="):
        pi.extract(*arguments, window=9)
    store = pi.extract(*arguments, window=9, crs="EPSG:4283", target="ORCDRC")
    assert (complete(store), store["ORCDRC"].isnull().sum()) == (2258, 249)
