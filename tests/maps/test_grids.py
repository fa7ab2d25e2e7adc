"""A map lies on the rasters that it is given, and within its mask."""

import geopandas
import numpy as np
import pytest
import rasterio.features
import rioxarray
import shapely
import xarray as xr
from rasterio import Affine

import patchimp as pi
from patchimp._maps import scan
from tests.maps.support import centres
from tests.maps.test_cells import POINTS, QUICK, checksum, noise, total
from tests.rasters.synthetic import NORTH, NORTH_UP, UTM, WEST, at, layer, write

pytestmark = pytest.mark.slow

AWKWARD_DEGREES = Affine(0.008327968, 0, 20.45242, 0, -0.008353187, 42.37448)
FAR_AWAY = Affine(10, 0, 700_003, 0, -10, 5_000_001)


@pytest.mark.parametrize("form", ["file", "south-up file", "array", "cropped array", "float32"])
def test_coordinates_are_those_that_xarray_shows(tmp_path, form):
    place = AWKWARD_DEGREES * Affine.scale(1, -1 if form == "south-up file" else 1)
    raster = write(tmp_path / "dem.tif", noise(0, 36, 62), place, "EPSG:4326")
    store = pi.extract(raster, at((8, 9), (9, 30), (20, 15), transform=place), window=1)
    dem = rioxarray.open_rasterio(raster).squeeze(drop=True).rename("dem")
    if form == "cropped array":
        dem = dem[3:31, 7:]
    if form == "float32":
        dem = dem.assign_coords(x=dem.x.astype("float32"), y=dem.y.astype("float32"))
    given = raster if "file" in form else dem
    maps = pi.map_attribution(total, store, given, QUICK)
    assert (maps["prediction"] == dem).sum() == dem.size
    part = pi.map_attribution(total, store, given, QUICK, step=3, bounds=(20.6, 42.2, 20.8, 42.6))
    assert (part["prediction"] == dem).sum() == part["prediction"].size


@pytest.mark.parametrize("like", [None, "a"])
@pytest.mark.parametrize("crs", [UTM, "EPSG:32633", "EPSG:3035"])
def test_another_region_is_mapped_on_its_own_grid(tmp_path, crs, like):
    store = pi.extract({"a": layer(noise(0)).rio.write_crs(UTM)}, POINTS, window=3, like=like)
    place = Affine.translation(3.5e6, -2e6) * FAR_AWAY if crs == "EPSG:3035" else FAR_AWAY
    away = write(tmp_path / "a.tif", noise(1, 25, 35), place, crs)
    maps = pi.map_attribution(checksum, store, away, QUICK)
    assert (maps.rio.crs, maps.rio.transform(), maps.rio.shape) == (crs, place, (25, 35))
    expected = checksum(pi.extract(away, centres(maps), window=3)["patches"].values)
    np.testing.assert_allclose(maps["prediction"].values.ravel(), expected, 1e-6)


def test_a_coarser_layer_of_another_region_joins_the_grid(tmp_path):
    store = pi.extract({"a": layer(noise(0)), "b": layer(noise(1))}, POINTS, window=1)
    coarse = np.full((10, 15), 5, "float32")
    away = [
        write(tmp_path / "b.tif", coarse, FAR_AWAY * Affine.scale(2)),
        write(tmp_path / "a.tif", noise(2), FAR_AWAY),
    ]
    maps = pi.map_attribution(total, store, away, QUICK)
    np.testing.assert_allclose(maps["prediction"], noise(2) + 5, 1e-6)
    with pytest.raises(pi.PatchimpError, match=r"layers 'a' .* and 'b' .* share no ground"):
        pi.map_attribution(total, store, {"a": away[1], "b": layer(noise(1))})


@pytest.mark.parametrize(
    ("place", "crs"),
    [
        (FAR_AWAY * Affine.scale(0.5), UTM),
        (FAR_AWAY * Affine.scale(3), UTM),
        (Affine(0.0003, 0, 9, 0, -0.0003, 45), "EPSG:4326"),
    ],
)
def test_patches_get_the_cell_size_that_the_model_learned(tmp_path, place, crs):
    store = pi.extract(write(tmp_path / "home" / "east.tif"), POINTS, window=3)
    x = place.c + place.a * (np.arange(30) + 0.5)
    metres_east = (x - x[0]) * (78_847 if crs == "EPSG:4326" else 1)  # in a degree, at 45° north
    away = write(tmp_path / "east.tif", np.tile(metres_east, (20, 1)), place, crs)
    maps = pi.map_attribution(lambda p: p[:, 0, 1, 2] - p[:, 0, 1, 0], store, away, QUICK)
    assert (maps.rio.transform(), maps.rio.shape) == (place, (20, 30))
    np.testing.assert_allclose(maps["prediction"][5:-5, 5:-5], 20, rtol=0.002)


def test_rasters_that_were_warped_onto_a_template_are_mapped_on_it_only_at_home(tmp_path):
    coarse = Affine(25, 0, WEST + 7, 0, -25, NORTH - 3)
    template = write(tmp_path / "template.tif", noise(0, 7, 11), coarse)
    home = write(tmp_path / "a.tif", noise(1))
    store = pi.extract(home, POINTS, window=1, like=template)
    maps = pi.map_attribution(total, store, home, QUICK)
    assert (maps.rio.transform(), maps.rio.shape) == (coarse, (7, 11))
    away = write(tmp_path / "away" / "a.tif", noise(2), FAR_AWAY)
    np.testing.assert_allclose(pi.map_attribution(total, store, away, QUICK).prediction, noise(2))


def test_a_rotated_raster_is_mapped_north_up(tmp_path):
    store = pi.extract({"a": layer(noise(0))}, POINTS, window=1)
    turned = write(tmp_path / "a.tif", np.ones((20, 30)), FAR_AWAY * Affine.rotation(30))
    maps = pi.map_attribution(total, store, turned, QUICK)
    assert maps["prediction"].sum() == pytest.approx(600, rel=0.02)


@pytest.mark.parametrize("form", ["polygon", "vector file", "raster file", "array"])
def test_only_the_cells_in_a_mask_are_predicted(tmp_path, form):
    rasters = write(tmp_path / "a.tif", np.arange(600.0).reshape(20, 30))
    store = pi.extract(rasters, POINTS, window=3)
    triangle = shapely.Polygon([(WEST, NORTH), (WEST + 204.7, NORTH - 21), (WEST, NORTH - 142)])
    inside = rasterio.features.geometry_mask([triangle], (20, 30), NORTH_UP, invert=True)
    geopandas.GeoSeries([triangle], crs=UTM).to_crs(4326).to_file(tmp_path / "mask.gpkg")
    mask = {
        "polygon": triangle,
        "vector file": tmp_path / "mask.gpkg",
        "raster file": write(tmp_path / "mask.tif", inside.astype("uint8")),
        "array": layer(inside),
    }[form]
    cells_met = set()

    def model(patches):
        cells_met.update(patches[:, 0, 1, 1].tolist())
        return checksum(patches)

    whole = pi.map_attribution(checksum, store, rasters, QUICK)
    maps = pi.map_attribution(model, store, rasters, QUICK, mask=mask)
    for name in ("prediction", "attribution"):
        xr.testing.assert_allclose(maps[name], whole[name].where(inside))
    assert not maps["unpredicted"].any()
    assert cells_met == {*np.flatnonzero(inside), *store["patches"].values[:, 0, 1, 1]}


def test_the_rasters_outside_a_mask_are_not_read(monkeypatch):
    monkeypatch.setattr(scan, "_IN_MEMORY_BYTES", 0)
    eager = layer(noise(0)).rename("a")
    store = pi.extract(eager, at((1, 1), (2, 3), (4, 2)), window=3)

    def only_the_west(block):
        assert block.x.max() < WEST + 100, "a chunk outside the mask was read"
        return block

    lazy = eager.chunk(x=10).map_blocks(only_the_west, template=eager.chunk(x=10))
    mask = shapely.box(WEST, NORTH - 200, WEST + 80, NORTH)
    assert pi.map_attribution(checksum, store, lazy, QUICK, mask=mask).prediction.count() == 160


def test_a_run_does_not_resume_under_another_mask(tmp_path, raster):
    call = total, pi.extract(raster, POINTS, window=1), raster, QUICK
    out, mask = tmp_path / "maps.zarr", layer(noise(0) > 0.5)
    first = pi.map_attribution(*call, mask=mask, out=out).compute()
    xr.testing.assert_identical(pi.map_attribution(*call, mask=mask, out=out).compute(), first)
    with pytest.raises(pi.PatchimpError, match=r"What changed: .*the setting `mask`"):
        pi.map_attribution(*call, mask=~mask, out=out)


def test_a_mask_holds_over_many_tiles_and_with_a_step(tmp_path):
    cells = noise(0, 530, 4300)
    rasters = write(tmp_path / "a.tif", cells)
    is_inside = (noise(1, 530, 4300) > 0.99) & (np.arange(4300) > 21)
    is_inside[:9] = False
    mask = write(tmp_path / "mask.tif", is_inside.astype("uint8"))
    store = pi.extract(rasters, POINTS, window=1)
    maps = pi.map_attribution(total, store, rasters, QUICK, mask=mask, step=2, applicability=False)
    np.testing.assert_array_equal(maps["prediction"], np.where(is_inside, cells, np.nan)[::2, ::2])
