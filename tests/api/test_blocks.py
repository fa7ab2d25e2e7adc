"""Blocks and distances on the ground, against geodesics."""

import numpy as np
import pandas as pd
import pyproj
import pytest
from scipy.spatial.distance import pdist
from sklearn.model_selection import GroupKFold

import patchimp as pi
from patchimp._core.ground import ground_xy

PLACES = {
    "degrees": (4326, 150, -30),
    "date line": (4326, 180, 65),
    "pole": (4326, 0, 89.7),
    "feet": (2263, -74, 40.7),
    "Web Mercator": (3857, 20, 60),
    "Homolosine": ("ESRI:54052", 150, -30),
    "with heights": ("EPSG:27700+5701", -1, 52),
}


def scattered(crs, lon, lat, size=500):
    """Points within 20 km of a place, and the metres between each pair."""
    rng, globe = np.random.default_rng(0), pyproj.Geod(ellps="WGS84")
    bearing, reach = rng.uniform(0, 360, size), 20_000 * np.sqrt(rng.random(size))
    lons, lats, _ = globe.fwd(np.full(size, lon), np.full(size, lat), bearing, reach)
    x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(lons, lats)
    table = pd.DataFrame({"east": x, "north": y, "clay": rng.normal(size=size)})
    store = pi.from_table(table, target=table["clay"].values, x="east", y="north", crs=crs)
    one, other = np.triu_indices(size, 1)
    return store, globe.inv(lons[one], lats[one], lons[other], lats[other])[2]


def clay(table):
    return table["clay"]


@pytest.mark.parametrize("place", PLACES)
def test_distances_and_blocks_are_true_in_any_crs(place):
    store, apart = scattered(*PLACES[place])
    np.testing.assert_allclose(pdist(ground_xy(store)), apart, rtol=0.01)
    labels = pi.blocks(store, "5 km")
    together = pdist(labels[:, None]) == 0
    assert 5000 < apart[together].max() < 1.1 * 5000 * np.sqrt(2)
    assert 50 <= labels.max() < 75  # the disc is as large as 50 blocks, and cuts some


@pytest.mark.parametrize("place", ["degrees", "date line", "feet"])
def test_a_part_of_a_result_has_the_blocks_of_the_whole_store(place):
    store, _ = scattered(*PLACES[place])
    result = pi.permutation_importance(clay, store, within="5000m")
    assert "within blocks of 5000m" in result.attrs["method"]
    whole = pi.blocks(store, "5 km")
    assert (whole[result["donor"].values] == whole).all()
    north = np.flatnonzero(store["y"] > store["y"].quantile(0.7))
    part = pi.blocks(result.isel(point=north), "5 km")
    np.testing.assert_array_equal(pd.factorize(part)[0], pd.factorize(whole[north])[0])


def test_a_metric_grid_is_kept_and_can_be_moved():
    store, _ = scattered(32632, 9, 56)
    for size, origin in [("2 km", (0, 0)), (2000, (0, 0)), ("2 km", (500, 1000))]:
        squares = zip(
            (store.x.values - origin[0]) // 2000, (store.y.values - origin[1]) // 2000, strict=True
        )
        labels = pi.blocks(store, size, origin=origin)
        np.testing.assert_array_equal(labels, pd.factorize(pd.Series(list(squares)))[0])
    assert len(list(GroupKFold(3).split(labels, groups=labels))) == 3


def test_a_column_of_that_name_wins():
    table = pd.DataFrame({"10 km": list("abab")})
    assert pi.donors(table, draws=1, within="10 km").values.tolist() == [[2, 3, 0, 1]]


@pytest.mark.parametrize("lon", [20, 0], ids=["one block", "parted by Greenwich"])
def test_metres_given_for_degrees_are_refused(lon):
    store, _ = scattered(4326, lon, 52)
    with pytest.raises(pi.PatchimpError, match=r"one block.*in degrees.*'10 km'"):
        pi.permutation_importance(clay, store, within=10_000)


def test_refusals():
    store, _ = scattered(32632, 9, 56)
    for call, message in [
        (lambda: pi.blocks(store.drop_vars("spatial_ref"), "1 km"), "no CRS"),
        (lambda: pi.blocks(store, "9000 km"), "one block"),
        (lambda: pi.blocks(store, "0 km"), "positive"),
        (lambda: pi.blocks(store, "clay"), "such as '10 km'"),
        (lambda: pi.blocks(store, 100, origin=50), "two numbers"),
        (lambda: pi.blocks(pd.DataFrame({"a": [1, 2]}), 100), "no coordinates"),
    ]:
        with pytest.raises(pi.PatchimpError, match=message):
            call()
