"""The kinds of raster that are read, their values, their names and their classes."""

import shutil

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import rioxarray
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

import patchimp as pi
from tests.rasters.synthetic import (
    CELL,
    NORTH,
    UTM,
    WEST,
    at,
    centres,
    channels,
    field,
    patch,
    write,
)

POINT, EXPECTED = at((5, 7)), patch(field(), 5, 7, 4)


def cut(rasters, **options):
    return pi.extract(rasters, POINT, window=4, **options)


def test_bands_are_masked_and_then_scaled_each_in_its_own_way(tmp_path):
    write(tmp_path / "ints.tif", np.stack([field(), field()]).astype("int16"))
    write(tmp_path / "floats.tif", field() + 0.5)
    bands = [("Int16", "ints", 1, 507, 0.1, 5), ("Int16", "ints", 2, 506, 2, -1)]
    bands += [("Float32", "floats", 1, 407.5, 1, 0)]
    (tmp_path / "stack.vrt").write_text(
        f'<VRTDataset rasterXSize="30" rasterYSize="20"><SRS>{UTM}</SRS>'
        f"<GeoTransform>{WEST},10,0,{NORTH},0,-10</GeoTransform>"
        + "".join(
            f'<VRTRasterBand dataType="{dtype}"><NoDataValue>{nodata}</NoDataValue><Scale>{scale}'
            f'</Scale><Offset>{offset}</Offset><SimpleSource><SourceFilename relativeToVRT="1">'
            f"{file}.tif</SourceFilename><SourceBand>{band}</SourceBand></SimpleSource>"
            "</VRTRasterBand>"
            for dtype, file, band, nodata, scale, offset in bands
        )
        + "</VRTDataset>"
    )
    store = cut(tmp_path / "stack.vrt")
    assert channels(store) == ["stack_1", "stack_2", "stack_3"]
    expected = [
        np.where(EXPECTED == 507, np.nan, EXPECTED * 0.1 + 5),
        np.where(EXPECTED == 506, np.nan, EXPECTED * 2 - 1),
        np.where(EXPECTED == 407, np.nan, EXPECTED + 0.5),
    ]
    assert_allclose(store["patches"][0], expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*differ across bands")
@pytest.mark.parametrize("options", [{}, {"masked": True}, {"mask_and_scale": True}, {"chunks": 8}])
@pytest.mark.parametrize("scales", [(0.5, 0.5), (0.5, 2)])
def test_scaling_happens_once_however_rioxarray_opened_the_file(tmp_path, options, scales):
    values = np.stack([field(), field()]).astype("int16")
    tags = {"scales": scales, "offsets": (3, 3), "descriptions": ("red", "nir")}
    path = write(tmp_path / "a.tif", values, nodata=507, set=tags)
    expected = [np.where(EXPECTED == 507, np.nan, EXPECTED * scale + 3) for scale in scales]
    with rioxarray.open_rasterio(path, **options) as array:
        for source in (path, array):
            assert channels(cut(source)) == ["red", "nir"]
            assert_array_equal(cut(source)["patches"][0], expected)
        reordered = cut(array.sel(band=[2, 1]))
        assert channels(reordered) == ["nir", "red"]
        assert_array_equal(reordered["patches"][0], expected[::-1])


@pytest.mark.parametrize("tags", [{"nodata": 0}, {"set": {"scales": (0.5,)}}])
def test_a_computed_layer_never_takes_its_parents_coding(tmp_path, tags):
    path = write(tmp_path / "a.tif", field().astype("int16"), **tags)
    with rioxarray.open_rasterio(path) as parent:
        assert_array_equal(cut(parent == 507)["patches"][0, 0], EXPECTED == 507)
        with pytest.raises(pi.PatchimpError, match="mask_and_scale=True"):
            cut(parent - 507)
        store = cut((parent - 507).drop_attrs(deep=False))
    assert_array_equal(store["patches"][0, 0], EXPECTED - 507)
    assert store.rio.crs == UTM


def test_a_computed_layer_keeps_a_code_that_no_value_could_be(tmp_path):
    path = write(tmp_path / "a.tif", np.where(field() == 507, -9999, field()), nodata=-9999)
    with rioxarray.open_rasterio(path) as parent:
        patches = cut(parent.astype(float))["patches"]
    assert_array_equal(patches[0, 0], np.where(EXPECTED == 507, np.nan, EXPECTED))


@pytest.mark.filterwarnings("ignore:.*differ across bands")
def test_a_band_without_its_number_does_not_take_the_first_bands_name_or_scale(tmp_path):
    tags = {"descriptions": ("red", "nir")}
    with rioxarray.open_rasterio(write(tmp_path / "a.tif", np.stack([field()] * 2), set=tags)) as a:
        assert channels(cut(a.sel(band=2, drop=True))) == ["a"]
    path = write(tmp_path / "b.tif", np.stack([field()] * 2), set={"scales": (1, 2)})
    with rioxarray.open_rasterio(path) as b, pytest.raises(pi.PatchimpError, match="drop=True"):
        cut(b.sel(band=2, drop=True))


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("f4", {}),
        ("i2", {"scale_factor": 0.1, "add_offset": 3.0}),
        ("i2", {"scale_factor": -0.1, "valid_range": np.int16([405, 607])}),
        ("u2", {"valid_min": np.uint16(406)}),
        ("f4", {"valid_max": np.float32(606)}),
    ],
)
def test_netcdf_cells_are_masked_as_its_own_library_masks_them(cube, tmp_path, dtype, attrs):
    netcdf = pytest.importorskip("netCDF4")
    cube.drop_vars(["rain", "heat", "time"]).to_netcdf(path := tmp_path / "a.nc")
    with netcdf.Dataset(path, "a") as file:
        rain = file.createVariable("rain", dtype, ("y", "x"))
        rain[4:] = field()[4:]  # the rows above are never written
        rain.setncatts(attrs)
    with netcdf.Dataset(path) as file:
        expected = patch(file["rain"][:].astype(float).filled(np.nan), 5, 7, 4)
    assert 0 < np.isnan(expected).sum() < expected.size
    assert_allclose(cut(path)["patches"][0, 0], expected, rtol=1e-6)


def test_mask_and_alpha_bands_mask(tmp_path):
    shown = np.where(field() == 507, 0, 255).astype("uint8")
    path = write(tmp_path / "masked.tif")
    with rasterio.open(path, "r+") as raster:
        raster.write_mask(shown)
    assert_array_equal(cut(path)["patches"][0, 0], np.where(EXPECTED == 507, np.nan, EXPECTED))
    colours = np.stack([*np.full((3, 20, 30), 9, "uint8"), shown])
    store = cut(write(tmp_path / "photo.tif", colours, photometric="RGB", alpha="YES"))
    assert_array_equal(store["patches"][0], [np.where(EXPECTED == 507, np.nan, 9)] * 3)


def test_a_named_fourth_byte_band_is_data_not_alpha(tmp_path):
    names = ("red", "green", "blue", "nir")
    values = np.stack([np.full((20, 30), value, "uint8") for value in (1, 2, 3, 0)])
    store = cut(write(tmp_path / "a.tif", values, set={"descriptions": names}))
    assert dict(zip(channels(store), centres(store)[0], strict=True)) == dict(
        zip(names, (1, 2, 3, 0), strict=True)
    )


@pytest.mark.parametrize("of", [lambda cells: (cells - 507) % 50, lambda cells: cells == 507])
def test_a_fourth_byte_band_of_other_values_is_data_not_alpha(tmp_path, of):
    values = np.stack([of(field())] * 4).astype("uint8")
    assert_array_equal(cut(write(tmp_path / "a.tif", values))["patches"][0], [of(EXPECTED)] * 4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("nodata", [-1.7976931348623157e308, -1.797693e308, None])
def test_the_lowest_float64_is_missing_without_overflow(tmp_path, nodata):
    values = np.where(field() == 507, np.finfo(float).min, field().astype(float))
    store = cut(write(tmp_path / "a.tif", values, nodata=nodata))
    assert_array_equal(store["patches"][0, 0], np.where(EXPECTED == 507, np.nan, EXPECTED))


def test_a_folder_gives_each_raster_once_in_sorted_order(tmp_path):
    write(tmp_path / "b with space.TIF", tfw="YES")
    write(tmp_path / "Z.tif")
    formats = {"envi.dat": "ENVI", "esri.bil": "EHdr", "text.asc": "AAIGrid", "erdas.img": "HFA"}
    formats |= {"saga.sdat": "SAGA", "cloud.tif": "COG", "ucs.txt": "AAIGrid"}
    for name, driver in formats.items():
        rasterio.shutil.copy(tmp_path / "Z.tif", tmp_path / name, driver=driver)
    shutil.copy(tmp_path / "Z.tif", tmp_path / "Z.tif.ovr")
    at(*np.ndindex(3, 3)).assign(z=1).to_csv(tmp_path / "points.csv", index=False)
    for junk in ("._Z.tif", "README", "notes.txt", "notes.docx", "Z.qml"):
        (tmp_path / junk).write_text("not a raster")
    (tmp_path / "old").mkdir()
    cut(tmp_path / "Z.tif", out=tmp_path / "store.zarr")
    store = cut(tmp_path)
    stems = ["Z", "b with space", "cloud", "envi", "erdas", "esri", "saga", "text", "ucs"]
    assert channels(store) == stems
    assert_array_equal(store["patches"][0], [EXPECTED] * 9)
    assert channels(cut(str(tmp_path / "e*"))) == ["envi", "erdas", "esri"]


@pytest.mark.parametrize("size", [0, 20, 1000])
def test_a_damaged_raster_is_an_error(raster, size):
    raster.with_name("broken.tif").write_bytes(raster.read_bytes()[:size])
    with pytest.raises(pi.PatchimpError, match=r"broken\.tif could not be read"):
        cut(raster.parent)


def test_layers_are_named_and_ordered_by_the_caller(raster, tmp_path):
    pair = write(tmp_path / "s2.tif", np.stack([field()] * 2), set={"descriptions": ("B4", "B8")})
    assert channels(cut([pair, raster])) == ["B4", "B8", "field"]
    named = {"z": raster, "may": pair, "june": pair}
    assert channels(cut(named)) == ["z", "may_B4", "may_B8", "june_B4", "june_B8"]
    with pytest.raises(pi.PatchimpError, match=r"Several layers are called 'B4'.*mapping"):
        cut([pair, pair])


@pytest.mark.parametrize("form", ["memory", "lazy", "turned", "sliced", "netcdf", "zarr"])
def test_xarray_objects_netcdf_and_zarr(cube, tmp_path, form):
    source = {
        "lazy": cube.chunk(x=7, y=3),
        "turned": cube.sortby("y").transpose("x", "time", "y"),
        "sliced": cube.isel(x=slice(3, None), y=slice(1, 15)),
    }.get(form, cube)
    if form == "netcdf":
        pytest.importorskip("netCDF4")
        packed = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}
        cube["rain"].encoding |= packed
        cube.sortby("y").to_netcdf(source := tmp_path / "cube.nc")
    if form == "zarr":
        cube.to_zarr(source := tmp_path / "cube.zarr", consolidated=False)
    store = cut(source)
    found = dict(zip(channels(store), store["patches"].values[0], strict=True))
    assert sorted(found) == ["heat_2020-01-01", "heat_2020-02-01", "rain"]
    assert_array_equal([found[name] for name in sorted(found)], [EXPECTED + n for n in (1, 2, 0)])
    assert store.rio.crs == UTM


def test_uneven_coordinates_are_refused(cube):
    with pytest.raises(pi.PatchimpError, match="not evenly spaced"):
        cut(cube.drop_isel(x=4))


def test_rasters_and_points_at_urls(raster, serve):
    POINT.to_csv(raster.with_name("points.csv"), index=False)
    url = serve(raster.parent)
    store = pi.extract(f"{url}/field.tif?key=secret", f"{url}/points.csv", window=4)
    assert channels(store) == ["field"]
    assert_array_equal(store["patches"][0, 0], EXPECTED)
    assert "secret" not in str(store["patches"].attrs)
    with pytest.raises(pi.PatchimpError, match=r"absent\.tif"):
        cut(f"{url}/absent.tif")


@pytest.fixture
def classes():
    values = np.random.default_rng(0).choice([10.0, 20.0, 95.0], (20, 30))
    values[5, 6], values[19, 29] = -9999, 40
    return values


def test_class_codes_become_channels_of_one_feature(raster, classes):
    write(raster.with_name("cover.tif"), classes, nodata=-9999)
    store = cut(raster.parent, categorical=["cover"])
    assert channels(store) == ["cover_10", "cover_20", "cover_95", "field"]
    assert store["feature"].values.tolist() == ["cover"] * 3 + ["field"]
    codes = patch(classes, 5, 7, 4)
    expected = [np.where(codes == -9999, np.nan, codes == code) for code in (10, 20, 95)]
    assert_array_equal(store["patches"][0], [*expected, EXPECTED])


def test_listed_classes_fix_the_channels(tmp_path, classes):
    path = write(tmp_path / "cover.tif", classes, nodata=-9999)
    with pytest.warns(pi.PatchimpWarning, match="also holds the classes 20"):
        store = cut(path, categorical={"cover": [95, 10, 3]})
    assert channels(store) == ["cover_95", "cover_10", "cover_3"]
    assert store["patches"].sum(["point", "row", "col"])[2] == 0


@pytest.mark.parametrize(
    ("values", "message"),
    [(field() / 7, "whole numbers"), (field(), "limit is 256"), (field() + 2**25, "16,777,215")],
)
def test_a_continuous_layer_is_not_made_categorical(tmp_path, values, message):
    path = write(tmp_path / "a.tif", values)
    with pytest.raises(pi.PatchimpError, match=message):
        pi.extract(path, POINT, window=41, categorical="a", out=tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize(
    ("transform", "crs"),
    [
        (Affine(35, 0, WEST - 13, 0, -35, NORTH + 8), UTM),
        (Affine(3, 0, WEST + 1, 0, -4, NORTH - 1), UTM),
        (Affine(7, 0, WEST + 5, 0, 7, NORTH - 230), UTM),
        (Affine(9.8, 2, WEST - 50, 2, -9.8, NORTH + 7), UTM),
        (Affine(2e-4, 0, 8.9991, 0, -1.3e-4, 55.9461), "EPSG:4326"),
    ],
)
def test_like_gives_gdals_warp_of_the_whole_raster(raster, tmp_path, transform, crs):
    values = np.random.default_rng(0).integers(1, 5, (2, 60, 90)).astype("float32")
    values[0, 3:6, 4:9] = -1
    tags = {"descriptions": ("amount", "kind")}
    path = write(tmp_path / "other.tif", values, transform, crs, nodata=-1, set=tags)
    cells = [(2, 3), (9, 9), (17, 25), (10, 11)]
    store = pi.extract([path, raster], at(*cells), window=7, like="field", categorical="kind")
    kinds = store["patches"].sel(channel=[f"kind_{code}" for code in (1, 2, 3, 4)]).values
    found = [store["patches"].values[:, 0], np.einsum("pcij,c->pij", kinds, [1, 2, 3, 4])]
    shrink = {"XSCALE": min(transform.a / CELL, 1), "YSCALE": min(abs(transform.e) / CELL, 1)}
    options = shrink if crs == UTM and not transform.b else {"XSCALE": 1, "YSCALE": 1}
    for band, method in enumerate([Resampling.bilinear, Resampling.nearest]):
        alone = write(tmp_path / "alone.tif", values[band], transform, crs, nodata=-1)
        with rasterio.open(raster) as grid, rasterio.open(alone) as source:
            onto = {key: grid.profile[key] for key in ("crs", "transform", "width", "height")}
            with WarpedVRT(source, resampling=method, tolerance=1e-9, **onto, **options) as warped:
                whole = warped.read(1, masked=True).filled(np.nan)
        assert_allclose(found[band], [patch(whole, *cell, 7) for cell in cells], atol=1e-4)


def test_a_rotated_grid_needs_like_and_then_keeps_a_plane(raster, tmp_path):
    transform = Affine(8, 6, WEST - 200, 6, -8, NORTH + 20)
    rows, cols = np.mgrid[:60, :60] + 0.5
    east, south = -200 + 8 * cols + 6 * rows, -20 - 6 * cols + 8 * rows
    path = write(tmp_path / "plane.tif", 10 * (south - 5) + (east - 5) / 10, transform)
    with pytest.raises(pi.PatchimpError, match=r"rotated.*like="):
        cut(path)
    assert_allclose(cut(path, like=raster)["patches"][0, 0], EXPECTED, rtol=1e-5)
    with rioxarray.open_rasterio(path) as array:
        assert_allclose(cut(array, like=raster)["patches"][0, 0], EXPECTED, rtol=1e-5)


@pytest.mark.parametrize("west", [0, -180])
@pytest.mark.parametrize(
    ("crs", "lon"), [("EPSG:32631", 0), ("EPSG:32660", 180), ("EPSG:32620", -62)]
)
def test_a_global_layer_is_warped_across_its_seam(tmp_path, west, crs, lon):
    longitudes = west + np.arange(360) + 0.5
    values = np.tile((longitudes - lon + 180) % 360 - 180, (180, 1))
    path = write(tmp_path / "globe.tif", values, Affine(1, 0, west, 0, -1, 90), "EPSG:4326")
    to_grid = pyproj.Transformer.from_crs(4326, crs, always_xy=True)
    x, y = to_grid.transform(lon, 10)
    transform = Affine(4e4, 0, x - 21e4, 0, -4e4, y + 2e5)
    grid = write(tmp_path / "grid.tif", field(10, 10), transform, crs)
    store = pi.extract(path, at((5, 5), transform=transform), window=7, like=grid)
    row = at(*[(5, col) for col in range(2, 9)], transform=transform)
    true, _ = to_grid.transform(row.x, row.y, direction="INVERSE")
    assert_allclose(store["patches"][0, 0, 3], (np.array(true) - lon + 180) % 360 - 180, atol=1e-4)


def test_add_patches_keeps_every_point_on_a_second_grid(raster, tmp_path):
    coarse = write(tmp_path / "rain.tif", field(4, 4), Affine(50, 0, WEST, 0, -50, NORTH))
    store = pi.extract(raster, at((5, 7), (5, 29)), window=3)
    with pytest.warns(pi.PatchimpWarning, match="1 of 2 points are off the layers 'rain'"):
        both = pi.add_patches(store, coarse, name="coarse", window=2)
    assert both["coarse"].dims == ("point", "coarse_channel", "coarse_row", "coarse_col")
    assert both["coarse_feature"].values.tolist() == ["rain"]
    assert_array_equal(both["coarse"][:, 0], [[[0, 1], [100, 101]], np.full((2, 2), np.nan)])
    assert "coarse" not in store
    with pytest.raises(pi.PatchimpError, match="already has 'coarse'"):
        pi.add_patches(both, coarse, name="coarse", window=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be a whole number"),
        ({"window": 2.5}, "window must be a whole number"),
        ({"window": []}, "window must be a whole number"),
        ({"window": 5000}, "1,024"),
        ({"categorical": ["feild"]}, "Did you mean 'field'"),
        ({"categorical": {"field": ["a"]}}, "whole numbers"),
        ({"categorical": True}, "must name the layers.*Choose from 'field'"),
        ({"like": "feild"}, "Did you mean 'field'"),
        ({"target": "X"}, "Did you mean 'x'"),
        ({"x": "x"}, "both `x` and `y`"),
        ({"crs": "EPSG:0"}, "not a known CRS"),
        ({"rasters": "nowhere/*.tif"}, "no raster"),
        ({"rasters": np.zeros((3, 3))}, "from_arrays"),
        ({"points": "nowhere.csv"}, "no file of points"),
        ({"points": at(*[(5, 7)] * 20_000), "window": 1024}, r"83\.9 GB.*out="),
    ],
)
def test_bad_arguments(raster, options, message, monkeypatch):
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 16e9)
    with pytest.raises(pi.PatchimpError, match=message):
        pi.extract(**{"rasters": raster, "points": POINT, "window": 3, **options})
