"""Which cells are missing."""

import re

import numpy as np
import pytest
import rasterio
import rioxarray
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine

import patchimp as pi
from patchimp._cli import main
from patchimp._core.nodata import stray_codes
from patchimp._extraction import cutting
from tests.rasters.synthetic import (
    NORTH,
    NORTH_UP,
    WEST,
    at,
    centres,
    channels,
    field,
    layer,
    patch,
    write,
)

POINT, HOLE = at((5, 7)), field() == 507
HOLED = patch(np.where(HOLE, np.nan, field()), 5, 7, 3)


def holding(code, dtype="float32"):
    return np.where(HOLE, code, field().astype(float)).astype(dtype)


def cut(rasters, **options):
    return pi.extract(rasters, POINT, window=3, **options)["patches"].values[0]


@pytest.mark.parametrize(
    ("code", "dtype", "scale"),
    [(-9999, "f4", 1), (-999.9, "f8", 1), (65535, "u2", 1), (-32768, "i2", 0.01), (1e20, "f4", 1)],
)
@pytest.mark.parametrize("is_decoded", [False, True])
def test_an_undeclared_code_is_missing(tmp_path, code, dtype, scale, is_decoded):
    source = write(tmp_path / "a.tif", holding(code, dtype), set={"scales": (scale,)})
    if is_decoded:
        source = rioxarray.open_rasterio(source, mask_and_scale=True)
    with pytest.warns(pi.PatchimpWarning, match=r"far from all other values in a \("):
        assert_allclose(cut(source)[0], HOLED * scale, rtol=1e-6)
    assert_allclose(cut(source, nodata=code)[0], HOLED * scale, rtol=1e-6)
    for kept in (None, {"a": None}, {"a": []}):
        assert_allclose(cut(source, nodata=kept)[0, 1, 1], code * scale, rtol=1e-6)


def test_a_code_among_its_neighbours_is_a_value(tmp_path):
    depths = write(tmp_path / "a.tif", field() - 10506)
    assert centres(pi.extract(depths, POINT, window=1)) == -9999
    heights = write(tmp_path / "b.tif", field(20, 100), tiled=True, blockxsize=16, blockysize=16)
    assert centres(pi.extract(heights, at((9, 99), (0, 0)), window=1)).tolist() == [[999], [0]]


@pytest.mark.parametrize("to_disk", [False, True])
def test_a_stray_code_is_neither_blended_nor_a_class(raster, tmp_path, monkeypatch, to_disk):
    monkeypatch.setattr(cutting, "TASK_BYTES", 200)
    values = np.stack([holding(-9999), np.where(HOLE, -(2**31), field() % 3)])
    shifted, points = (
        Affine(10, 0, WEST + 3, 0, -10, NORTH - 3),
        at((5, 7), (15, 3), (6, 8), (9, 25)),
    )
    path = write(tmp_path / "a.tif", values, shifted, set={"descriptions": ("height", "kind")})
    options = {"window": 3, "like": raster, "categorical": "kind"}
    with pytest.warns(pi.PatchimpWarning, match=r"height \(-9999\), kind"):
        store = pi.extract(path, points, out=tmp_path / "s.zarr" if to_disk else None, **options)
    values[:, HOLE] = np.nan
    write(path, values, shifted, set={"descriptions": ("height", "kind")})
    assert channels(store) == ["height", "kind_0", "kind_1", "kind_2"]
    assert_array_equal(store["patches"], pi.extract(path, points, **options)["patches"])
    assert "own codes: height (-9999)" in str(pi.describe(store))


def test_a_listed_class_is_not_a_stray_code(tmp_path):
    path = write(tmp_path / "a.tif", np.where(HOLE, 999, 1).astype("int16"))
    assert cut(path, categorical={"a": [1, 999]})[:, 1, 1].tolist() == [0, 1]


def test_given_codes_join_the_declared_one_unless_a_layer_is_kept_as_it_is(raster, tmp_path):
    path = write(tmp_path / "a.tif", nodata=507)
    assert np.isnan(cut([path, raster], nodata={"a": [406, 608]})).sum((1, 2)).tolist() == [3, 0]
    assert_array_equal(cut(path, nodata=None)[0], HOLED)
    assert cut(path, nodata={"a": None})[0, 1, 1] == 507
    both = pi.add_patches(pi.extract(path, POINT, window=1), raster, name="b", window=3, nodata=507)
    assert_array_equal(both["b"][0, 0], HOLED)
    for wrong, message in (({"A": 1}, "Did you mean 'a'"), ("-9999", "must be a number")):
        with pytest.raises(pi.PatchimpError, match=message):
            cut(path, nodata=wrong)


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        ("", 1),
        ("--nodata 406,408", 3),
        ("--nodata a=406 --nodata a=408", 3),
        ("--nodata a=none", 0),
    ],
)
def test_codes_on_the_command_line(tmp_path, arguments, missing):
    POINT.to_csv(points := tmp_path / "points.csv")
    paths = write(tmp_path / "a.tif", nodata=507), points, tmp_path / "out.zarr"
    run = CliRunner().invoke(main, ["extract", *map(str, paths), "--window=3", *arguments.split()])
    assert run.exit_code == 0, run.output
    assert pi.open_store(paths[2])["patches"].isnull().sum() == missing


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: a.coarsen(x=5, y=5).mean(),
        lambda a: a.rolling(x=3, min_periods=1).mean(),
        lambda a: (a - a) / (a + a + 1),
        lambda a: a.copy(data=a.values / np.float64(1000)),
        lambda a: a.chunk().astype(float),
    ],
)
def test_a_code_that_may_have_been_mixed_into_values_is_refused(tmp_path, compute):
    values = np.where(np.arange(30) < 6, -9999, holding(-9999))
    path = write(tmp_path / "a.tif", values, nodata=-9999)
    with pytest.raises(pi.PatchimpError, match=r"-9999.*mask_and_scale=True"):
        cut(compute(rioxarray.open_rasterio(path)))
    assert not (cut(compute(rioxarray.open_rasterio(path, mask_and_scale=True))) < 0).any()


def test_the_user_settles_an_inherited_code():
    water = layer(HOLE.astype("uint8"), nodata=0).rename("water")
    for unsettled in ("auto", -9999):
        with pytest.raises(pi.PatchimpError, match=r"nodata={'water': None}"):
            cut(water, nodata=unsettled)
    assert_array_equal(cut(water, nodata={"water": None})[0], np.isnan(HOLED))
    assert np.isnan(cut(water, nodata={"water": 0})).sum() == 8


@given(
    code=st.sampled_from([-777.7, -9999, 0, 0.1, 1e20, -3.4e38, -1.5e-30]),
    dtype=st.sampled_from(["float32", "float64"]),
    error=st.sampled_from([0, 1e-9, 1e-7, -1e-7, 1e-5]),
)
def test_whatever_gdal_masks_is_missing(tmp_path_factory, code, dtype, error):
    values = holding(code * (1 + error), dtype)
    path = write(tmp_path_factory.mktemp("drawn") / "a.tif", values, nodata=code)
    with rasterio.open(path) as file:
        expected = (file.read_masks(1) == 0) | (abs(values) > 3e38)
    assert_array_equal(np.isnan(cut(path, nodata=None)[0]), expected[4:7, 6:9])


@pytest.mark.parametrize(("count", "dtype"), [(1, "float32"), (5, "uint16")])
def test_an_alpha_band_masks_any_bands(tmp_path, count, dtype):
    kinds = [
        rasterio.enums.ColorInterp[name] for name in ["gray", *["undefined"] * (count - 1), "alpha"]
    ]
    values = np.stack([*[field()] * count, 255 * ~HOLE]).astype(dtype)
    path = write(tmp_path / "a.tif", values, set={"colorinterp": kinds})
    assert_array_equal(cut(path), [HOLED] * count)


@pytest.mark.parametrize("code", [np.float64(-777.7), "-777.7"])
def test_a_missing_value_of_another_type_than_the_cells(tmp_path, code):
    netcdf = pytest.importorskip("netCDF4")
    layer(holding(-777.7)).rename("a").to_netcdf(
        path := tmp_path / "a.nc", encoding={"a": {"_FillValue": None}}
    )
    with netcdf.Dataset(path, "a") as file:
        file["a"].setncattr("missing_value", code)
    assert_array_equal(cut(path)[0], HOLED)


@pytest.mark.parametrize("word", ["nan", "NaN", "-9999", "NA", "-nan"])
def test_a_text_grid_of_whole_numbers(tmp_path, word):
    rows = "\n".join(" ".join(f"{cell:.0f}" for cell in row) for row in field())
    head = f"ncols 30\nnrows 20\nxllcorner {WEST}\nyllcorner {NORTH - 200}\ncellsize 10\n"
    (tmp_path / "a.asc").write_text(f"{head}NODATA_value -9999\n{rows.replace(' 507', ' ' + word)}")
    if word in ("NA", "-nan"):
        with pytest.raises(pi.PatchimpError, match="would read as 0"):
            cut(tmp_path / "a.asc")
    else:
        assert_array_equal(cut(tmp_path / "a.asc")[0], HOLED)


def test_no_real_layer_holds_a_stray_code_until_it_is_given_one(real_data):
    for path in real_data.rglob("*.tif"):
        with rasterio.open(path) as file:
            for band in file.read(masked=True):
                values = np.unique(band.compressed())
                assert stray_codes(values) == [], path
                assert stray_codes(np.append(values, -9999)) == [-9999], path


@pytest.mark.parametrize("options", [{}, {"masked": True}, {"mask_and_scale": True}])
def test_bands_made_into_variables_keep_their_files_code_and_scale(tmp_path, options):
    values = np.stack([holding(0, "u2")] * 2)
    path = write(tmp_path / "a.tif", values, nodata=0, set={"scales": (0.5, 0.5)})
    bands = rioxarray.open_rasterio(path, **options).to_dataset("band").rename({1: "a", 2: "b"})
    assert_array_equal(cut(bands), [HOLED / 2] * 2)


@pytest.mark.parametrize(
    ("values", "stray"),
    [
        ([-9999, -300, 32_000], [-9999]),  # heights at a coast, in centimetres
        ([-99, -3, 800], [-99]),
        ([-9999, -6000, 32_000], []),
        ([-99, -40, 300], []),
        ([0, 640, 999], []),
        ([0, 7, 255], []),
    ],
)
def test_which_codes_are_far(values, stray):
    assert stray_codes(values) == stray


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "dtype", "scale", "offset"),
    [
        (2**31 - 1, "i4", 1, 0),
        (-(2**31), "i4", 1, 0),
        (-(2**31) + 1, "i4", 1, 0),
        (2**32 - 1, "u4", 1, 0),
        (2**31 - 1, "i8", 1, 0),
        (2**31 - 1, "f8", 1, 0),
        (2**31 - 1, "i4", 0.001, 5),
        (-9999, "i2", 0.01, 100),  # which unpacks to nearly 0
        (-999.9, "f4", 0.1, 0),
    ],
)
@pytest.mark.parametrize("form", ["file", "decoded", "warped"])
def test_the_code_that_the_warning_names_is_masked(
    raster, tmp_path, code, dtype, scale, offset, form
):
    def source(name, **declared):
        place = Affine(10, 0, WEST + 3, 0, -10, NORTH - 3) if form == "warped" else NORTH_UP
        packing = {"scales": (scale,), "offsets": (offset,)}
        path = write(
            tmp_path / name / "a.tif", holding(code, dtype), place, set=packing, **declared
        )
        return rioxarray.open_rasterio(path, mask_and_scale=True) if form == "decoded" else path

    undeclared = source("undeclared")
    with pytest.warns(pi.PatchimpWarning, match="far from all other values") as warned:
        searched = cut(undeclared, like=raster)
    assert np.isnan(searched).sum() == 1
    assert_allclose(searched, cut(source("declared", nodata=code), like=raster), rtol=1e-6)
    named = float(re.search(r"in a \((.+?)\)", str(warned.pop(pi.PatchimpWarning).message))[1])
    assert_array_equal(cut(undeclared, like=raster, nodata=named), searched)
    assert named == code or form == "decoded"


@pytest.mark.parametrize("cells", [[(5, 7), (12, 12), (15, 20)], [(10, 3), (12, 12), (15, 20)]])
def test_a_map_masks_an_int32_code_whether_or_not_the_store_met_it(tmp_path, cells):
    path = write(tmp_path / "a.tif", holding(2**31 - 1, "i4"), set={"scales": (0.5,)})
    with pytest.warns(pi.PatchimpWarning, match=r"a \(2147483647\)"):
        mapped = map_of_largest_cell(path, at(*cells))
    assert mapped["prediction"].max() == field().max() / 2


def map_of_largest_cell(path, points):
    store = pi.extract(path, points, window=3)
    return pi.map_attribution(lambda x: np.nan_to_num(x).max(axis=(1, 2, 3)), store, path)


def test_a_code_far_from_the_listed_classes_is_missing(tmp_path):
    path = write(tmp_path / "a.tif", np.where(HOLE, 999, 1).astype("int16"))
    with pytest.warns(pi.PatchimpWarning, match=r"a \(999\)"):
        assert np.isnan(cut(path, categorical={"a": [1, 2]})[:, 1, 1]).all()
