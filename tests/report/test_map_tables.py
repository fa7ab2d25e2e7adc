"""Tables of maps, against sums worked out cell by cell."""

import geopandas
import numpy as np
import pandas as pd
import pyproj
import pytest
import shapely
import xarray as xr
from rasterio import Affine

import patchimp as pi
from tests.maps.handmade import FEATURES, UTM_PLACE, make_map

ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=39.25 +lon_0=18 +datum=WGS84"
GRIDS = {
    "utm": (UTM_PLACE, "EPSG:25832"),
    "degrees": (Affine(1, 0, -10, 0, -2, 80), "EPSG:4326"),
    "web mercator": (Affine(1e5, 0, 0, 0, -1e5, 1.1e7), "EPSG:3857"),
    "a little of web mercator": (Affine(5e3, 0, 0, 0, -5e3, 1.1e7), "EPSG:3857"),
    "feet": (Affine(100, 0, 1e6, 0, -100, 2e5), "EPSG:2263"),
    "rotated pole": (Affine(0.5, 0, 0, 0, -0.5, 20), ROTATED_POLE),
}


def table_of_cells(maps, place):
    """A row for each mapped cell, with the area within its outline on the ellipsoid."""
    cells = maps.drop_dims("feature").to_dataframe(["y", "x"]).reset_index()
    cells[FEATURES] = maps["attribution"].values.reshape(3, -1).T
    to_degrees = pyproj.Transformer.from_crs(maps.rio.crs, 4326, always_xy=True)
    square = shapely.box(-0.5, -0.5, 0.5, 0.5).segmentize(0.1).exterior
    across, down = (shapely.get_coordinates(square) * [place.a, place.e]).T
    globe = pyproj.Geod(ellps="WGS84")
    outlines = [to_degrees.transform(cell.x + across, cell.y + down) for cell in cells.itertuples()]
    cells["area"] = [abs(globe.polygon_area_perimeter(*outline)[0]) for outline in outlines]
    return cells.dropna(subset="prediction")


def by_hand(cells):
    def mean(values):
        return np.average(values, weights=cells["area"])

    return pd.DataFrame(
        {
            "importance": [mean(cells[name].abs()) for name in FEATURES],
            "mean_attribution": [mean(cells[name]) for name in FEATURES],
            "dominant_share": [mean(cells["dominant"] == number) for number in range(3)],
            "in_doubt_share": mean(cells["dominant"].isna()),
            "mean_prediction": mean(cells["prediction"]),
            "applicable_share": mean(cells["applicable"]),
            "area_km2": cells["area"].sum() / 1e6,
            "n_cells": len(cells),
        },
        pd.Index(FEATURES, name="feature"),
    )


def assert_as_by_hand(table, cells):
    pd.testing.assert_frame_equal(
        table.loc[FEATURES].drop(columns="ranking"), by_hand(cells), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(("place", "crs"), GRIDS.values(), ids=GRIDS)
def test_a_table_by_class_is_weighted_by_area_on_the_ground(place, crs):
    maps = make_map(place=place, crs=crs)
    classes = maps["prediction"].copy(
        data=np.random.default_rng(1).choice([0, 7, np.nan], (20, 30))
    )
    cells = table_of_cells(maps.assign(zone=classes), place)
    assert_as_by_hand(pi.summary(maps), cells)
    table = pi.summary(maps, by=classes)
    assert list(table.index.unique("group")) == [0, 7]
    for zone, members in cells.groupby("zone"):
        assert_as_by_hand(table.loc[zone], members)


def test_named_polygons_over_a_lazy_map_in_many_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr("patchimp._report.kinds.maps.gridded.TASK_BYTES", 9000)
    maps = make_map()
    maps.chunk(x=8, y=8).to_zarr(tmp_path / "maps.zarr", zarr_format=2)
    discs = [shapely.Point(x, 5_999_900).buffer(77) for x in (500_200, 500_100, 700_000)]
    districts = geopandas.GeoDataFrame({"name": ["east", "west", "far"]}, geometry=discs, crs=25832)
    districts.to_crs(4326).to_file(tmp_path / "districts.gpkg")
    table = pi.summary(xr.open_zarr(tmp_path / "maps.zarr"), by=tmp_path / "districts.gpkg")
    assert list(table.index.unique("group")) == ["east", "west"]
    cells = table_of_cells(maps, UTM_PLACE)
    for name, disc in zip(["east", "west"], discs, strict=False):
        assert_as_by_hand(table.loc[name], cells[shapely.contains_xy(disc, cells["x"], cells["y"])])


def test_a_masked_map_with_a_gap_counts_what_is_left():
    maps = make_map()
    part = maps.where(maps["applicable"] & (abs(maps["x"] - 500_150) > 50), drop=True)
    cells = table_of_cells(maps, UTM_PLACE).query("applicable and abs(x - 500_150) > 50")
    assert_as_by_hand(pi.summary(part), cells)


def test_each_class_has_its_own_table():
    maps, other = make_map(), make_map(seed=1)
    both = xr.concat([maps, other], pd.Index(["bog", "sand"], name="label"), data_vars="all")
    both = both.assign_attrs(targets='["soil"]', target_kind="multiclass")
    pd.testing.assert_frame_equal(pi.summary(both).loc["sand"], pi.summary(other))
    pd.testing.assert_frame_equal(pi.summary(both, target="bog"), pi.summary(maps))
    with pytest.raises(pi.PatchimpError, match="Unknown class 'peat'"):
        pi.summary(both, target="peat")


def test_maps_compare_by_zone():
    maps = {"now": make_map(), "later": make_map(seed=1)}
    zones = (maps["now"]["x"] > 500_100).broadcast_like(maps["now"]["prediction"])
    table = pi.compare(maps, by=zones)
    for name, of_name in maps.items():
        expected = pi.summary(of_name, by=zones)["importance"]
        pd.testing.assert_series_equal(table[name], expected, check_names=False)


def test_what_a_map_cannot_answer_is_refused():
    maps = make_map()
    for call, message in [
        (lambda: pi.summary(maps, ci=0.95), "no sampling interval"),
        (lambda: pi.compare({"a": maps, "b": maps}, ci=0.95), "no sampling interval"),
        (lambda: pi.summary(maps, metric="rmse"), "Unknown metric"),
        (lambda: pi.summary(maps, by=shapely.box(0, 0, 9, 9)), "No zone of `by`"),
        (lambda: pi.summary(maps.where(maps["x"] < 0)), "No cell"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            call()
