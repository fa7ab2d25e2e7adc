"""Point tables as people have them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import patchimp as pi
from patchimp._core.columns import column
from tests.rasters.synthetic import UTM, centres

CLEAN = """id,site,x,y,pH,n,wet
007,Bjørnø,500075.5,6199945.25,6.125,12,TRUE
012,Århus,500015.5,6199985.5,NA,1500,FALSE
130,Ebergötzen,500295.75,6199805.5,-4.5,7,TRUE
"""
TABLE = pd.DataFrame(
    {
        "id": ["007", "012", "130"],
        "site": ["Bjørnø", "Århus", "Ebergötzen"],
        "x": [500075.5, 500015.5, 500295.75],
        "y": [6199945.25, 6199985.5, 6199805.5],
        "pH": [6.125, np.nan, -4.5],
        "n": [12, 1500, 7],
        "wet": [True, False, True],
    }
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "single spaces": CLEAN.replace(",", " "),
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands": EUROPEAN.replace(";500", ";500.").replace("6199", "6 199 "),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,,,,\n\n"),
    "title": "Soil survey, 2021\nExported by the lab\n\n" + CLEAN,
    "padded title": "Soil survey;;;;;;\nYear;2021;;;;;\n" + EUROPEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "padded": CLEAN.replace(",", " , "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "empty for missing": CLEAN.replace("NA", ""),
    "minus sign": CLEAN.replace("-", "−"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "points.csv").write_bytes(text.encode(encoding))
        return pi.from_table(tmp_path / "points.csv", **options)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_dialects_give_the_same_store(read, form):
    xr.testing.assert_identical(read(FORMS[form], target="pH"), pi.from_table(TABLE, target="pH"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_give_the_same_store(read, encoding):
    xr.testing.assert_identical(read(EUROPEAN, encoding), pi.from_table(TABLE))


def test_a_files_columns_are_found_in_any_letter_case(read):
    store = read(CLEAN, target="PH", x="X", y="Y")
    xr.testing.assert_identical(store, pi.from_table(TABLE, target="pH", x="x", y="y"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["m²", "µg", "São Paulo", "–", "Bjørnø"])
def test_one_late_accent_is_read(read, word, encoding):
    assert read("a,t\n" + "1,wet\n" * 50_000 + f"2,{word}\n", encoding)["t"][-1] == word


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "geoparquet", "gpkg", "shp", "geojson", ""])
def test_formats_give_the_same_points(raster, tmp_path, suffix):
    geopandas = pytest.importorskip("geopandas")
    shapes = geopandas.points_from_xy(TABLE.x, TABLE.y, crs=UTM)
    frame = geopandas.GeoDataFrame(TABLE.drop(columns=["x", "y"]), geometry=shapes).to_crs(4326)
    path = tmp_path / f"points.{suffix}"
    writers = {
        "xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1),
        "parquet": TABLE.set_index("id").to_parquet,
        "geoparquet": frame.to_parquet,
        "": lambda path: None,
    }
    writers.get(suffix, frame.to_file)(path)
    store = pi.extract(raster, path if suffix else frame, window=1, target="pH")
    assert centres(store)[:, 0].tolist() == [507, 101, 1929]
    for name in ("id", "site", "pH", "n", "wet"):
        assert column(store, name).astype(str).equals(TABLE[name].astype(str)), name


def test_shapes_that_are_not_points_are_refused(raster):
    geopandas = pytest.importorskip("geopandas")
    circles = geopandas.points_from_xy(TABLE.x, TABLE.y, crs=UTM).buffer(1)
    with pytest.raises(pi.PatchimpError, match=r"Polygon.*centroids"):
        pi.extract(raster, geopandas.GeoDataFrame(geometry=circles), window=1)


@pytest.mark.parametrize(
    "text",
    [
        'a,t\n1,"1,234"\n2,"2,500"\n',
        "a;t\n1;1,234\n2;2,500\n",
        "a;t\n1;1.234\n2;2.500\n",
        "a;t\n0,5;1.234\n2,5;2.500\n",
        "a\tt\n0.5\t1,234\n2.5\t17\n",
        "a;t\n1;1,234\n2;12.5\n",
        'a,t\n"1,2","1,250"\n3,"2,500"\n',
        "a\tt\n1,2\t1,250\n3\t980\n",
        'a,t\n0.5,"1,2"\n2.5,"3,4"\n',
        "a;t\n1;1,5\n2;2.5\n3;3.5\n",
    ],
)
def test_numbers_that_can_be_read_two_ways_never_pass_quietly(read, text):
    with pytest.raises(pi.PatchimpError, match=r"Column 't' holds '1[.,]\d+' on line 2"):
        read(text, target="t")
    with pytest.warns(pi.PatchimpWarning, match="kept as text"):
        assert read(text)["t"].dtype == object


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a;t\n0,5;1,234\n2,5;2,500\n", [1.234, 2.5]),
        ("a,t\n1,1.234\n2,2.500\n", [1.234, 2.5]),
        ("a;t\n1;0,234\n2;2,500\n", [0.234, 2.5]),
        ('a,t\n1,"1,234.5"\n2,"2,500"\n', [1234.5, 2500]),
        ("Survey, spring\nt,x,y\n1,2,3\n4,5,6\n", [1, 4]),
        ("# By the lab, in May, 2021\nt,x,y,z\n1,2,3,4\n4,5,6,7\n", [1, 4]),
        ("t\n1.5\n2\n", [1.5, 2]),
        ("a,t\n1,12345678901234567890\n2,3\n", ["12345678901234567890", "3"]),
        ("a,t\n1,None\n2,Low\n", ["None", "Low"]),
        ('a,t\n1,"wet,\nclay"\n2,5" core\n', ["wet,\nclay", '5" core']),
        ("t,pH,400,410\nA,6,0.5,0.25\nB,7,0.75,0.5\n", ["A", "B"]),
        ("t,a,b,c,d,e\nA,,,,,\nB,,,,,\nC,1,2,3,4,5\n", ["A", "B", "C"]),
        ("t,2019,2020\nA,120,340\nB,3,4\n", ["A", "B"]),
        ("t,400,410\nA,0.5,0.25\nB,0.75,0.5\n", ["A", "B"]),
        (",t,u\nA,NA,NA\nB,wet,2\nC,1,2\nD,wet,2\n", [np.nan, "wet", "1", "wet"]),
        ("t,pH\npoor,5\ngood,5.5\naverage,7\n", ["poor", "good", "average"]),
        ('a\tt\tb\n1\thill\t5\n2\t"\t6\n3\t"\t7\n4\t"Big\t8\n', ["hill", '"', '"', '"Big']),
        ('a\tt\n1\t"wet\nclay"\n2\t"5"" core"\n', ["wet\nclay", '5" core']),
        ('a\tt\n1\t5" core\n2\t"wet"\n', ['5" core', "wet"]),
        ('a,"pH\n(water)",t\n1,2,3\n', [3]),
        ('a, t\n1, "wet"\n2,  "dry"\n', ["wet", "dry"]),
        ("a,t\n1,2\na,t\n3,4,\n", [2, 4]),
    ],
)
def test_what_the_file_settles_is_read(read, text, values):
    np.testing.assert_equal(read(text)["t"].values.tolist(), values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("6.125", "<0.5"), r"'<0\.5' in row 0 \(line 2"),
        (CLEAN.replace("500015.5", "9°30'E"), r"x column.*row 1 \(line 3"),
        (CLEAN.replace("6.125", "6,125"), "Line 2 .* has 8 fields"),
        (CLEAN.replace(",1500", ""), "Line 3 .* has 6 fields"),
        (CLEAN.replace("Bjørnø", '"Bjørnø'), "quotation mark on line 2"),
        (CLEAN.replace("Bjørnø", '"').replace("Århus", '"'), "quotation mark on line 2"),
        ('pH,x\n1,"\n2,"\n', "quotation mark on line 2"),
        pytest.param('pH,x\n1,2\n3,"4\n' + "5,6\n" * 50_000, "mark on line 3", id="long"),
        (CLEAN + "Mean,all,500129,6199912,0.81,506,TRUE\nSD,all,1,1,1,1,TRUE\n", "'Mean' row"),
        ("A,NA,2.5\nB,1.5,3.5\n", "no row of column names"),
        ("A,2019,2020\nB,2018,2021\n", "no row of column names"),
        (CLEAN.replace(",n,", ",pH,"), "several columns called 'pH'"),
        (CLEAN + "Total,,,,1.6,1519,\n", "'Total' row"),
        (CLEAN.partition("\n")[2], "no row of column names"),
        (CLEAN.partition("\n")[0], "no rows of data"),
        (CLEAN + "\0" * 50, "not text, or is damaged"),
        (CLEAN.replace("wet\n", "wet\n,,m,m,,,\n"), "Line 2 .* such as units"),
        ("", "no rows of data"),
    ],
)
def test_damaged_tables_are_explained(read, text, message):
    with pytest.raises(pi.PatchimpError, match=message):
        read(text, target="pH", x="x", y="y")


def test_true_and_false_are_classes_even_with_gaps(read):
    values = column(read(CLEAN.replace("FALSE", "NA"), target="wet"), "wet")
    assert values.dtype == "boolean"
    assert values.isna().tolist() == [False, True, False]


@given(
    st.lists(st.tuples(*[st.floats(-1e7, 1e7) | st.integers(-999, 999)] * 3), min_size=1),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", ".")]),
    st.sampled_from(["%.1f", "%.3f", "%.5f", "%g"]),
)
def test_numbers_are_read_rightly_or_refused(tmp_path_factory, rows, marks, digits):
    path = tmp_path_factory.mktemp("drawn") / "table.csv"
    table = pd.DataFrame(rows, columns=list("abc"), dtype=float)
    table.to_csv(path, sep=marks[0], decimal=marks[1], float_format=digits, index=False)
    try:
        store = pi.from_table(path, target=list("abc"), nodata=None)
    except pi.PatchimpError as error:
        assert "does not settle" in str(error)  # noqa: PT017
    else:
        assert np.array_equal(store.to_dataframe(), table.map(lambda value: float(digits % value)))


@pytest.mark.parametrize(
    "pair",
    [
        ("X", "Y"),
        ("x", "Y"),
        ("Lon", "LAT"),
        ("long", "lat"),
        ("Longitude", "Latitude"),
        ("decimalLongitude", "decimalLatitude"),
        ("Easting (m)", "Northing (m)"),
        ("UTMX", "UTMY"),
        ("POINT_X", "POINT_Y"),
        ("x_coord", "y_coord"),
        ("coords.x1", "coords.x2"),
    ],
)
def test_usual_coordinate_names_are_found(raster, pair):
    table = pd.DataFrame(1.0, TABLE.index, ["max", "may", "N", "clay", "ph_x", "ph_y"])
    table[pair[1]], table[pair[0]] = TABLE["y"], TABLE["x"]
    store = pi.extract(raster, table, window=1, crs=UTM)
    assert store["x"].values.tolist() == TABLE["x"].tolist()
    assert store["y"].values.tolist() == TABLE["y"].tolist()


def test_several_pairs_or_none_are_an_error(raster):
    with pytest.raises(pi.PatchimpError, match=r"\('lon', 'lat'\), \('x', 'y'\)"):
        pi.extract(raster, TABLE.assign(lon=9, lat=56), window=1)
    with pytest.raises(pi.PatchimpError, match="No pair"):
        pi.extract(raster, TABLE.drop(columns="x"), window=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["y", "x", "point", "row", "C/N", "patches", "spatial_ref"])
def test_a_target_may_have_any_name(raster, tmp_path, name):
    table = pd.DataFrame({"east": TABLE.x, "north": TABLE.y, name: [3, 1, 2], f"{name}_": 9})
    store = pi.extract(raster, table, window=1, target=name, out=tmp_path / "store.zarr")
    assert store.attrs["default_target"] == name
    assert column(store, name).tolist() == [3, 1, 2]
    assert column(store, f"{name}_").tolist() == [9, 9, 9]
    assert store["y"].values.tolist() == TABLE.y.tolist()


@pytest.mark.parametrize(("first", "last"), [("<0.5,<0.1", "6,3"), ("n.d.,n.d.", "n.d.,3")])
def test_a_first_sample_below_detection_is_no_row_of_units(read, first, last):
    store = read(f"id,As,Cd\nA,{first}\nB,5.5,2\nC,{last}\n")
    assert store["id"].values.tolist() == ["A", "B", "C"]


def test_other_digits_are_numbers_but_stay_as_they_are_in_text(read):
    store = read("site,pH,n\n畑\uff11,\uff15.\uff15,\u0663\n畑\uff12,6.5,4\n", target="pH")
    assert store["site"].values.tolist() == ["畑\uff11", "畑\uff12"]
    assert (store["pH"].values.tolist(), store["n"].values.tolist()) == ([5.5, 6.5], [3, 4])
