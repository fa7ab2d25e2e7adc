"""Zones and masks on another grid, against each cell's centre looked up on its own."""

import pickle

import geopandas
import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from rasterio import Affine

from patchimp import PatchimpError
from patchimp._rasters.grid import Grid, Tile
from patchimp._rasters.zones import open_mask, open_zones
from tests.rasters.synthetic import NORTH, NORTH_UP, UTM, WEST, field, layer, write

GRID = Grid(tuple(NORTH_UP)[:6], 20, 30, pyproj.CRS(UTM).to_wkt())
X, Y = GRID.to_world(*(np.indices((20, 30)) + 0.5))
LON, LAT = pyproj.Transformer.from_crs(UTM, 4326, always_xy=True).transform(X, Y)


def masks_by_name(zones, grid=GRID):
    every_cell = np.arange(grid.height * grid.width).reshape(grid.height, grid.width)
    return {name: np.isin(every_cell, cells) for name, cells in zones.cells_by_zone(grid)}


@pytest.mark.parametrize("south_up", [False, True])
def test_classes_in_another_crs_are_those_under_the_centres(tmp_path, south_up):
    classes = np.random.default_rng(0).integers(0, 4, (9, 12)).astype("uint8")
    place = Affine(3e-4, 0, LON.min() + 5e-4, 0, -2e-4, LAT.max() - 1e-4)
    if south_up:
        place = Affine(3e-4, 0, place.c, 0, 2e-4, place.f - 9 * 2e-4)
    path = write(tmp_path / "use.tif", classes, place, "EPSG:4326", nodata=3)
    with rasterio.open(path) as file:
        expected = np.reshape(list(file.sample(zip(LON.flat, LAT.flat, strict=True))), X.shape)
    masks = masks_by_name(pickle.loads(pickle.dumps(open_zones(path))))
    assert sorted(masks) == [0, 1, 2]
    for code, mask in masks.items():
        np.testing.assert_array_equal(mask, expected == code)
    np.testing.assert_array_equal(open_mask(path).covers(GRID), np.isin(expected, [1, 2]))
    part = GRID.part(Tile.at(3, 7, 5, 11))
    np.testing.assert_array_equal(masks_by_name(open_zones(path), part)[1], masks[1][3:8, 7:18])


def test_a_boolean_array_is_a_mask():
    np.testing.assert_array_equal(open_mask(layer() > 700).covers(GRID), field() > 700)


@pytest.mark.parametrize("name", ["zones.gpkg", "zones.shp", "zones.geojson", "zones.parquet"])
def test_named_polygons_in_degrees_may_overlap_and_come_in_pieces(tmp_path, name):
    discs = [shapely.Point(LON[10, col], LAT[10, col]).buffer(7e-4) for col in (5, 11, 8)]
    columns = {"district": ["a", "b", "a"], "people": [1, 2, 3]}
    frame = geopandas.GeoDataFrame(columns, geometry=discs, crs=4326)
    (frame.to_parquet if name.endswith("parquet") else frame.to_file)(tmp_path / name)
    inside = [shapely.contains_xy(disc, LON, LAT) for disc in discs]
    zones = open_zones(tmp_path / name)
    assert [len(cells) for _, cells in zones.cells_by_zone(GRID)] == [
        (inside[0] | inside[2]).sum(),
        inside[1].sum(),
    ]
    np.testing.assert_array_equal(masks_by_name(zones)["a"], inside[0] | inside[2])
    np.testing.assert_array_equal(open_mask(tmp_path / name).covers(GRID), np.any(inside, axis=0))


def test_a_centre_on_a_border_is_in_one_zone():
    west = shapely.box(WEST, NORTH - 200, WEST + 105, NORTH)
    east = shapely.box(WEST + 105, NORTH - 200, WEST + 300, NORTH)
    masks = masks_by_name(open_zones({"west": west, "east": east}))
    assert (masks["west"] ^ masks["east"]).all()


def test_polygons_meet_a_grid_that_counts_longitude_to_360():
    grid = Grid((10.0, 0, 0, 0, -10.0, 90.0), 18, 36, pyproj.CRS(4326).to_wkt())
    covered = open_mask(geopandas.GeoSeries([shapely.box(-20, 0, 10, 10)], crs=4326)).covers(grid)
    assert np.argwhere(covered).tolist() == [[8, 0], [8, 34], [8, 35]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (field(), "plain array"),
        (layer() / 7, "whole numbers"),
        ({"a": layer(), "b": layer()}, "one layer"),
        (shapely.Point(0, 0), "is a Point"),
        (shapely.Polygon(), "no polygon"),
        ("absent.gpkg", "could not be read"),
        (
            geopandas.GeoDataFrame({"a": ["x"], "b": ["y"]}, geometry=[shapely.box(0, 0, 1, 1)]),
            "could name the zones",
        ),
    ],
)
def test_what_cannot_be_zones_is_refused(source, message):
    with pytest.raises(PatchimpError, match=message):
        masks_by_name(open_zones(source))
