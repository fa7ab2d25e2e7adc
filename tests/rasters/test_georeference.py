"""Where an array lies, as the libraries and centres that publish rasters say it."""

import datetime

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio.warp
import xarray as xr
from numpy.testing import assert_array_equal
from rasterio import Affine

import patchimp as pi
from tests.rasters.synthetic import (
    CELL,
    NORTH,
    NORTH_UP,
    UTM,
    WEST,
    at,
    centres,
    channels,
    field,
    layer,
    write,
)

# Anywhere in their cells, as half a cell's error does not show at the centres.
POINTS = at(*(np.random.default_rng(0).random((40, 2)) * [14, 22] + 3.5))
LONLAT = pd.DataFrame({"lon": [9.7], "lat": [12.2]})  # in cell 709 of `globe`


def globe(lon=None):
    lon = np.arange(30) + 0.5 if lon is None else lon
    return xr.DataArray(field(), {"lat": 19.5 - np.arange(20), "lon": lon}, name="rain")


def cells(rasters, points=POINTS, **options):
    return centres(pi.extract(rasters, points, window=1, **options))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """STAC items of local GeoTIFFs, and the files by layer."""
    pystac, folder = pytest.importorskip("pystac"), tmp_path_factory.mktemp("stac")
    w, s, e, n = rasterio.warp.transform_bounds(UTM, 4326, WEST, NORTH - 200, WEST + 300, NORTH)
    outline = {"type": "Polygon", "coordinates": [[[w, s], [e, s], [e, n], [w, n], [w, s]]]}
    schemas = [
        f"https://stac-extensions.github.io/{name}/v1.1.0/schema.json"
        for name in ("projection", "raster")
    ]
    fields = {
        "proj:shape": [20, 30],
        "proj:transform": list(NORTH_UP)[:6],
        "raster:bands": [{"nodata": 0, "data_type": "uint16"}],
    }
    items, files = [], {}
    for day in (10, 20):
        when = datetime.datetime(2020, 6, day, 10, 30)
        item = pystac.Item(
            str(day), outline, [w, s, e, n], when, {"proj:epsg": 25832}, None, None, schemas
        )
        for number, band in enumerate(["red", "nir"], 1):
            values = np.where(field() % 7 == 3, 0, field() * number + day).astype("uint16")
            files[f"{band}_2020-06-{day}"] = path = write(
                folder / f"{band}{day}.tif", values, nodata=0
            )
            item.add_asset(
                band, pystac.Asset(str(path), None, None, "image/tiff", ["data"], fields)
            )
        items.append(item)
    return items, files


def stacked(items, **options):
    stackstac = pytest.importorskip("stackstac")
    return stackstac.stack([item.to_dict() for item in items], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "load",
    [
        stacked,
        lambda items: stacked(items, xy_coords="center"),
        lambda items: stacked(items, xy_coords=False),
        lambda items: stacked(items).compute()[..., ::-1, 1:],
        lambda items: stacked(items).to_dataset("band"),
        lambda items: stacked(items).drop_attrs(),
        lambda items: pytest.importorskip("odc.stac").load(items),
        lambda items: pytest.importorskip("odc.stac").load(items, chunks={}),
    ],
)
def test_stac_loaders_give_the_files_own_values(scenes, load):
    items, files = scenes
    store, expected = (pi.extract(source, POINTS, window=3) for source in (load(items), files))
    assert sorted(channels(store)) == sorted(files)
    assert expected["patches"].isnull().any()
    assert_array_equal(store["patches"].sel(channel=list(files)), expected["patches"])
    assert store.rio.crs == UTM


@pytest.mark.parametrize("xy_coords", ["topleft", "center"])
def test_a_layer_computed_from_stackstac_stays_in_place(scenes, xy_coords):
    items, files = scenes
    red = stacked(items, xy_coords=xy_coords).sel(band="red")
    assert channels(pi.extract(red, POINTS, window=1)) == ["red_2020-06-10", "red_2020-06-20"]
    assert_array_equal(cells(red.min("time")), cells(files["red_2020-06-10"]))
    coarse = red[0].coarsen(x=2, y=2).max()
    rows, cols = (((NORTH - POINTS.y) // 20).astype(int), ((POINTS.x - WEST) // 20).astype(int))
    assert_array_equal(cells(coarse)[:, 0], coarse.values[rows, cols])


def test_a_layer_computed_from_odc_stac_must_be_masked_first(scenes):
    items, files = scenes
    loaded = pytest.importorskip("odc.stac").load(items).isel(time=0)
    with pytest.raises(pi.PatchimpError, match=r"nodata code 0.*\.where"):
        cells(loaded.nir - loaded.red)
    masked = loaded.where(loaded != 0)
    expected = cells(files["nir_2020-06-10"]) - cells(files["red_2020-06-10"])
    assert_array_equal(cells((masked.nir - masked.red).drop_attrs(deep=False)), expected)


def test_the_crs_of_a_product_is_not_that_of_its_grid():
    """Earth Engine's variables name the CRS that they were resampled from."""
    for product in ("SR-ORG:6974", "EPSG:32633"):
        assert cells(globe().T.assign_attrs(crs=product), LONLAT, crs=4326) == 709
    projected = layer(crs="EPSG:32633").rename(x="X", y="Y").to_dataset(name="a")
    assert pi.extract(projected.assign_attrs(crs=UTM), POINTS, window=1).rio.crs == UTM


@pytest.mark.parametrize("false_easting", [0, 4321, 4_321_000])
@pytest.mark.parametrize("is_file", [True, False])
def test_axes_in_kilometres(tmp_path, false_easting, is_file):
    east = 4_321_000 if false_easting else 0
    crs = pyproj.CRS(f"+proj=laea +lat_0=52 +lon_0=10 +x_0={east} +ellps=WGS84")
    mapping = {key: value for key, value in crs.to_cf().items() if key != "crs_wkt"}
    ticks = {"y": 200.0 - np.arange(20), "x": east / 1000 + np.arange(30)}
    source = xr.Dataset(
        {
            "rain": (("y", "x"), field(), {"grid_mapping": "laea"}),
            "laea": ("laea", [0], mapping | {"false_easting": false_easting}),
        },
        {name: (name, values, {"units": "km"}) for name, values in ticks.items()},
    )
    if is_file:
        pytest.importorskip("netCDF4")
        source.to_netcdf(source := tmp_path / "rain.nc")
    lon, lat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(east + 9300, 193e3)
    assert cells(source, pd.DataFrame({"lon": [lon], "lat": [lat]}), crs=4326) == 709


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("west", "seam"), [(-5, 0), (175, -180)])
def test_longitudes_that_jump_at_a_seam(west, seam, is_sorted):
    array = globe((west + np.arange(30) + 0.5 - seam) % 360 + seam)
    points = pd.DataFrame({"lon": west + np.array([2.2, 9.9]), "lat": 12.2})
    assert cells(array.sortby("lon") if is_sorted else array, points).tolist() == [[702], [709]]


def test_axes_on_their_bounds_or_under_other_names():
    edges = np.arange(31.0)
    cornered = globe(("lon", edges[:-1], {"bounds": "lon_bnds"})).to_dataset()
    cornered["lon_bnds"] = ("lon", "nv"), np.column_stack([edges[:-1], edges[1:]])
    assert cells(cornered, LONLAT) == 709
    axes = {"Latitude": ("i", globe().lat.values), "Longitude": ("j", globe().lon.values)}
    assert cells(xr.Dataset({"rain": (("i", "j"), field()), **axes}), LONLAT) == 709


def test_a_single_row_takes_its_height_from_the_transform(cube):
    assert cells(cube["rain"][5:6], at((5, 7))) == 507
    with pytest.raises(pi.PatchimpError, match="one cell along 'y'"):
        cells(layer()[5:6], at((5, 7)))


def test_a_curved_grid_is_not_placed_by_its_cell_numbers():
    lat, lon = np.mgrid[:20, :30] * 0.7
    coords = {"y": range(20), "x": range(30), "lat": (("y", "x"), lat), "lon": (("y", "x"), lon)}
    with pytest.raises(pi.PatchimpError, match="swath or a curved grid"):
        cells(xr.DataArray(field(), coords, ("y", "x")), LONLAT)


def test_degrees_under_a_projected_crs_are_refused(tmp_path):
    world = write(tmp_path / "a.tif", None, Affine(1, 0, 0, 0, -1, 20), "EPSG:4326")
    for points in (LONLAT, LONLAT.set_axis(["x", "y"], axis=1)):
        with pytest.raises(pi.PatchimpError, match="look like longitude and latitude"):
            cells(world, points, crs="EPSG:32632")
    plot = write(tmp_path / "b.tif", None, Affine(CELL, 0, 0, 0, -CELL, 200), "EPSG:3857")
    assert cells(plot, pd.DataFrame({"x": [95], "y": [125]}), crs="EPSG:3857") == 709


def test_columns_of_degrees_do_not_take_the_crs_of_a_projected_geometry():
    geopandas = pytest.importorskip("geopandas")
    shapes = geopandas.points_from_xy(LONLAT.lon, LONLAT.lat, crs=4326)
    sites = geopandas.GeoDataFrame(LONLAT, geometry=shapes).to_crs(32632)
    with pytest.raises(pi.PatchimpError, match="columns' own CRS"):
        pi.from_table(sites, x="lon", y="lat")
    assert cells(globe(), sites) == cells(globe(), sites, x="lon", y="lat", crs=4326) == 709
