"""Which layers a source has: groups, odd axes, archives, folders and open datasets."""

import gzip
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from numpy.testing import assert_array_equal
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

import patchimp as pi
from tests.rasters.synthetic import UTM, at, centres, channels, field, layer, write

pytest.importorskip("netCDF4")


def found(rasters, **options):
    store = pi.extract(rasters, at((5, 7)), window=1, **options)
    return dict(zip(channels(store), centres(store)[0], strict=True))


@pytest.mark.parametrize("form", ["tree", "a.nc", "a.h5", "download", "a.zarr"])
def test_every_group_is_read(cube, tmp_path, form):
    def group(**added):
        return xr.Dataset({name: (("y", "x"), field() + n) for name, n in added.items()})

    groups = {"/": cube[["rain"]], "/day": group(gas=1, ice=2), "/night/late": group(gas=3)}
    source = xr.DataTree.from_dict(groups)
    if form == "a.zarr":
        source.to_zarr(source := tmp_path / form, consolidated=False)
    elif form != "tree":
        source.to_netcdf(source := tmp_path / form, engine="netcdf4")
    assert found(source) == {"rain": 507, "day_gas": 508, "ice": 509, "night_late_gas": 510}
    assert pi.extract(source, at((5, 7)), window=1).rio.crs == UTM


def test_an_odd_variable_is_named_and_left_out(cube, tmp_path):
    odd = {"flag": layer().astype(str), "swath": (("scan", "pixel"), np.ones((9, 9)))}
    cube.assign(odd | {"weight": cube["y"] * 2}).to_netcdf(path := tmp_path / "a.nc")
    with pytest.warns(pi.PatchimpWarning, match="left out") as warned:
        assert list(found(path)) == ["rain", "heat_2020-01-01", "heat_2020-02-01"]
    assert [
        str(warning.message).split()[0] for warning in warned if "left out" in str(warning.message)
    ] == ["'flag'", "'swath'"]


@pytest.mark.parametrize(
    ("attrs", "steps", "labels"),
    [
        ({"units": "months since 1960-01-01"}, [0.5, 13.5], ["1960-01-01", "1961-02-01"]),
        ({"units": "years since 2000-1-1 0:0:0"}, [0, 3], ["2000-01-01", "2003-01-01"]),
        (
            {"units": "days since 2001-1-1", "calendar": "360_day"},
            [0, 59],
            ["2001-01-01", "2001-02-30"],
        ),
        ({"units": "hours since 2001-1-1"}, [12, 36], ["2001-01-01", "2001-01-02"]),
        ({"units": "days since the thaw"}, [1, 2], ["1", "2"]),
        ({"units": "m"}, np.float32([0.05, 0.15]), ["0.05", "0.15"]),
    ],
)
def test_any_time_axis_gives_layers(cube, tmp_path, attrs, steps, labels):
    cube.assign_coords(time=("time", steps, attrs)).to_netcdf(tmp_path / "a.nc")
    assert found(tmp_path / "a.nc") == {
        "rain": 507,
        f"heat_{labels[0]}": 508,
        f"heat_{labels[1]}": 509,
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_opens_as_its_folder_does(raster, cube, tmp_path, kind):
    formats = {"esri.bil": "EHdr", "text.txt": "AAIGrid", "saga.sdat": "SAGA", "envi.dat": "ENVI"}
    for name, driver in formats.items():
        rasterio.shutil.copy(raster, raster.with_name(name), driver=driver)
    cube.to_netcdf(raster.with_name("cube.nc"))
    raster.with_name("README.txt").write_text("Cite us.")
    archive = shutil.make_archive(tmp_path / "packed" / "all", kind, tmp_path, "cov")
    expected = found(raster.parent)
    assert len(expected) == 8
    assert (
        list(found(archive).items())
        == list(found(tmp_path / "packed").items())
        == list(expected.items())
    )
    shutil.move(archive, raster.parent)  # beside its own contents, which are not read twice
    assert found(raster.parent) == expected


def test_gzipped_files(raster, cube, tmp_path):
    rasterio.shutil.copy(raster, raster.with_name("text.asc"), driver="AAIGrid")
    cube.to_netcdf(raster.with_name("cube.nc"))
    expected = found(raster.parent)
    for name in ("cube.nc", "field.tif", "text.asc"):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(raster.with_name(name).read_bytes()))
    assert found(str(tmp_path / "*.gz")) == expected
    (tmp_path / "cut.zip").write_bytes(b"PK\x03\x04")
    with pytest.raises(pi.PatchimpError, match=r"cut\.zip could not be unpacked"):
        found(tmp_path / "cut.zip")


def test_rasters_in_subfolders_are_named(raster, tmp_path):
    write(raster.parent / "climate" / "rain.tif")
    with pytest.warns(pi.PatchimpWarning, match=r"subfolders 'climate'.*\*\*"):
        assert list(found(raster.parent)) == ["field"]
    assert list(found(raster.parent / "**" / "*.tif")) == ["rain", "field"]


def test_a_sound_file_is_not_called_damaged(raster):
    rasterio.shutil.copy(raster, raster.with_name("saga.sdat"), driver="SAGA")
    assert (
        found(raster.with_name("saga.sgrd")) == found(raster.with_name("*.sgrd")) == {"saga": 507}
    )
    for name, start, cause in (
        ("a.hdf", b"\x0e\x03\x13\x01", "HDF4"),
        ("a.ecw", b"e\x02", "lacks"),
    ):
        raster.with_name(name).write_bytes(start + bytes(2000))
        with pytest.raises(pi.PatchimpError, match=cause) as error:
            found(raster.with_name(name))
        assert "damaged" not in str(error.value).split(name)[-1]


def test_an_open_dataset_is_read_as_it_was_opened(raster):
    with rasterio.open(raster, "r+") as file:
        file.build_overviews([2], Resampling.average)
    with (
        rasterio.open(raster) as plain,
        rasterio.open(raster, overview_level=0) as overview,
        WarpedVRT(plain, crs="EPSG:25833") as warped,
        rasterio.MemoryFile(raster.read_bytes()) as memory,
        memory.open() as held,
    ):
        for dataset in (plain, overview, warped, held):
            point = pd.DataFrame([dataset.xy(5, 7)], columns=["x", "y"])
            store = pi.extract(dataset, point, window=3)
            assert_array_equal(store["patches"][0], dataset.read()[:, 4:7, 6:9])
            assert channels(store) == ["band" if dataset is held else "field"]


def test_every_image_of_a_file_is_read_or_named(tmp_path):
    for added, table in enumerate("ab"):
        more = {"APPEND_SUBDATASET": "YES"} if added else {}
        write(tmp_path / "tables.gpkg", field() + added, driver="GPKG", RASTER_TABLE=table, **more)
        write(tmp_path / "pages.tif", field() + added, **more)
    assert found(tmp_path / "tables.gpkg") == {"a": 507, "b": 508}
    with pytest.warns(pi.PatchimpWarning, match="first image.*GTIFF_DIR:2"):
        assert found(tmp_path / "pages.tif") == {"pages": 507}
    assert found(f"GTIFF_DIR:2:{tmp_path / 'pages.tif'}") == {"pages": 508}


def test_a_librarys_stand_in_is_no_name(raster):
    with xr.open_dataset(raster, engine="rasterio") as dataset:
        assert found(dataset) == found(dataset["band_data"]) == {"field": 507}


def test_a_pattern_leaves_the_name_of_its_folder_as_it_is(tmp_path, monkeypatch):
    write(tmp_path / "soil [2020]" / "clay.tif")
    write(tmp_path / "soil 2" / "clay.tif", field() + 1)
    assert found(tmp_path / "soil [2020]" / "*.tif") == {"clay": 507}
    assert found(tmp_path / "soil [0-9]" / "*.tif") == {"clay": 508}
    monkeypatch.chdir(tmp_path / "soil [2020]")
    assert found("*.tif") == {"clay": 507}


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_another_raster_of_the_same_name_in_an_archive_is_named(raster, tmp_path, kind):
    write(tmp_path / "2019" / raster.name, field() + 1, compress="deflate")
    shutil.make_archive(raster.parent / "2019", kind, tmp_path, "2019")
    with pytest.warns(pi.PatchimpWarning, match=r"other versions of 'field\.tif'"):
        assert found(raster.parent) == {"field": 507}


def test_a_zip_whose_paths_have_backslashes(raster, tmp_path):
    rasterio.shutil.copy(raster, tmp_path / "text.txt", driver="AAIGrid")
    with zipfile.ZipFile(tmp_path / "windows.zip", "w") as archive:
        archive.writestr("cov\\", "")
        archive.write(raster, "cov\\field.tif")
        archive.write(tmp_path / "text.txt", "cov\\text.txt")
    assert found(tmp_path / "windows.zip") == {"field": 507, "text": 507}


def test_zarr_in_an_archive_does_not_hide_the_rasters_beside_it(raster, cube, tmp_path):
    cube.to_zarr(raster.with_name("cube.zarr"), consolidated=False)
    archive = shutil.make_archive(tmp_path / "all", "zip", raster.parent)
    with pytest.warns(pi.PatchimpWarning, match="holds zarr"):
        assert found(archive) == {"field": 507}
