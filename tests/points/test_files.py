"""No file, sheet, layer or record is passed over without a word."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import zipfile

import pandas as pd
import pytest
import xarray as xr

import patchimp as pi
from tests.points.test_tables import CLEAN, TABLE
from tests.rasters.synthetic import UTM, centres

CELLS = [507, 101, 1929]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sites():
    geopandas = pytest.importorskip("geopandas")
    shapes = geopandas.points_from_xy(TABLE.x, TABLE.y, crs=UTM)
    return geopandas.GeoDataFrame(TABLE[["pH"]], geometry=shapes)


def zipped(members):
    with zipfile.ZipFile("points.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return "points.zip"


def cells(raster, points, **options):
    return centres(pi.extract(raster, points, window=1, **options))[:, 0].tolist()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip", "GZ"])
def test_a_compressed_table_opens_as_its_contents(suffix):
    TABLE.to_csv(f"points.csv.{suffix}", index=False)
    xr.testing.assert_identical(pi.from_table(f"points.csv.{suffix}"), pi.from_table(TABLE))


@pytest.mark.parametrize("name", ["points.tar.gz", "points.tgz"])
def test_a_tarred_table(name):
    TABLE.to_csv("points.csv", index=False)
    with tarfile.open(name, "w:gz") as archive:
        archive.add("points.csv")
    xr.testing.assert_identical(pi.from_table(name), pi.from_table(TABLE))


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_cut_archive_is_refused(tmp_path, library):
    path = tmp_path / f"points.csv.{ {gzip: 'gz', bz2: 'bz2', lzma: 'xz'}[library] }"
    path.write_bytes(library.compress(CLEAN.encode())[:-20])
    with pytest.raises(pi.PatchimpError, match="Check that it is whole"):
        pi.from_table(path)


def test_an_archive_holds_one_table_besides_its_packaging():
    members = {"2021/points.csv": CLEAN, "README.txt": "Hello", "__MACOSX/._points.csv": "\0"}
    xr.testing.assert_identical(pi.from_table(zipped(members)), pi.from_table(TABLE))
    with pytest.raises(pi.PatchimpError, match=r"several files.*'2021/points.csv', 'more.csv'"):
        pi.from_table(zipped(members | {"more.csv": CLEAN}))
    with pytest.raises(pi.PatchimpError, match=r"no file.*'dem.tif'"):
        pi.from_table(zipped({"dem.tif": ""}))


def test_a_table_called_metadata_is_read_or_named():
    xr.testing.assert_identical(
        pi.from_table(zipped({"metadata.csv": CLEAN})), pi.from_table(TABLE)
    )
    with pytest.warns(pi.PatchimpWarning, match=r"'counts.csv' is read, and not 'metadata.csv'"):
        pi.from_table(zipped({"metadata.csv": CLEAN, "counts.csv": CLEAN}))


@pytest.mark.parametrize("name", ["a.shp", "in a folder/a.shp", "a.gpkg", "a.geojson", "a.gdb"])
def test_a_zipped_vector_file(raster, tmp_path, sites, name):
    (tmp_path / "packed" / name).parent.mkdir(parents=True)
    sites.to_file(f"packed/{name}", driver="OpenFileGDB" if "gdb" in name else None)
    assert cells(raster, shutil.make_archive("points", "zip", "packed")) == CELLS


def test_gzipped_geojson(raster, tmp_path, sites):
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(sites.to_json(to_wgs84=True).encode()))
    assert cells(raster, "a.geojson.gz") == CELLS


def test_other_layers_are_named(raster, sites):
    sites.set_geometry(sites.buffer(5)).to_file("a.gpkg", layer="plots")
    sites.to_file("a.gpkg", layer="cores")
    with pytest.warns(pi.PatchimpWarning, match="'cores' is read, and not 'plots'"):
        assert cells(raster, "a.gpkg") == CELLS
    sites.to_file("a.gpkg", layer="pits")
    with pytest.raises(pi.PatchimpError, match=r"several layers.*'cores', 'pits'"):
        pi.from_table("a.gpkg")


def test_other_sheets_are_named_and_hidden_ones_come_last():
    with pd.ExcelWriter("a.xlsx") as writer:
        pd.DataFrame({"A survey": ["of 2021"]}).to_excel(writer, sheet_name="cover", index=False)
        for name, rows in {"old": 1, "data": 3, "more": 2}.items():
            TABLE[:rows].to_excel(writer, sheet_name=name, index=False)
        writer.book["old"].sheet_state = "hidden"
    with pytest.warns(pi.PatchimpWarning, match="'data' is read, and not 'more', 'old'"):
        xr.testing.assert_identical(pi.from_table("a.xlsx"), pi.from_table(TABLE))


@pytest.mark.parametrize("form", ["wkt", "with height", "ewkt", "geojson", "geojson with crs"])
def test_points_written_as_text(raster, sites, form):
    import shapely

    degrees = sites.to_crs(4326).geometry
    crs = f'{{"crs":{{"type":"name","properties":{{"name":"{UTM}"}}}},'
    text = {
        "wkt": sites.geometry.to_wkt(),
        "with height": sites.force_3d(4).to_wkt(),
        "ewkt": "SRID=4326;" + degrees.to_wkt(),
        "geojson": shapely.to_geojson(degrees.values),
        "geojson with crs": [
            crs + point[1:] for point in shapely.to_geojson(sites.geometry.values)
        ],
    }
    pd.DataFrame({"n": [1, 2, 3, 4], ".geo": [None, *text[form]]}).to_csv("a.csv", index=False)
    with pytest.warns(pi.PatchimpWarning, match="1 have no coordinates"):
        assert cells(raster, "a.csv") == CELLS


@pytest.mark.usefixtures("sites")
def test_written_points_yield_to_columns_and_are_checked(raster):
    assert cells(raster, TABLE.assign(wkt="POINT (0 0)")) == CELLS
    for text, message in {
        "POINT (1,5 2)": r"'POINT \(1,5 2\)' in row 1",
        "SRID=25832;POINT (1 2)": "mixes the CRSs",
        "POLYGON ((0 0, 1 0, 1 1, 0 0))": "Row 1 .* Polygon",
    }.items():
        with pytest.raises(pi.PatchimpError, match=message):
            cells(raster, pd.DataFrame({"wkt": ["SRID=4326;POINT (9 56)", text]}))
