"""Random models on random rasters: each cell of the GeoTIFF is the model's prediction there."""

import numpy as np
import pandas as pd
import pytest
import rasterio
from rasterio import Affine
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

import patchimp as pi
from tests.rasters.synthetic import write

pytestmark = pytest.mark.slow

# A CRS, a north-west corner in it, and the size of a cell.
PLACES = [
    ("EPSG:25832", 500_000, 6_200_000, 30),
    ("EPSG:32633", 311_111.1, 5_432_109.8, 30),
    ("EPSG:3035", 4_321_000.5, 3_210_000.25, 30),
    ("EPSG:4326", 20.45242, 42.37448, 0.008327968),
    ("EPSG:4326", 179.95, -16.2, 0.008327968),  # across the date line
    ("EPSG:2263", 984_250, 200_000, 100),  # in feet
]
CLASSES = [10, 20, 30]


def random_rasters(rng, folder, place, with_coarse_layer):
    """Write layers with gaps. Return the transform of their grid, and its shape."""
    crs, west, north, cell = place
    shape = tuple(2 * rng.integers(6, 11, 2))
    transform = Affine(cell, 0, west + cell * rng.random(), 0, -cell, north)
    layers = {
        "height": rng.normal(size=shape).astype("float32"),
        "rain": rng.integers(1, 900, shape).astype("int16"),
        "soil": rng.choice(CLASSES, shape).astype("uint8"),
    }
    for name, cells in layers.items():
        code = 0 if name == "soil" else -9999
        cells[rng.random(shape) < rng.choice([0, 0.01, 0.03])] = code
        if name != "height" and rng.random() < 0.3:
            south_up = transform * Affine(1, 0, 0, 0, -1, shape[0])
            write(folder / f"{name}.tif", cells[::-1], south_up, crs, nodata=code)
        else:
            write(folder / f"{name}.tif", cells, transform, crs, nodata=code)
    if with_coarse_layer:
        coarse = transform * Affine.translation(-1.3, -0.6) * Affine.scale(2.5)
        write(folder / "heat.tif", rng.normal(size=(10, 10)), coarse, crs)
    return transform, shape


def places_in(rng, transform, rows, cols):
    """A table with one place anywhere in each of these cells."""
    within = rng.uniform(0.05, 0.95, (2, len(rows)))
    x, y = transform * (cols + within[0], rows + within[1])
    return pd.DataFrame({"x": x, "y": y})


def random_model(rng, kind, store, window):
    """Return a `Model`, and the function that gives its own predictions for any store."""
    target = np.nan_to_num(store["patches"].values / store["patches"].max("point").values.clip(1))
    target = np.tanh(target.sum(axis=(1, 2, 3)) / window**2) + rng.normal(0, 0.01, len(target))
    if kind == "function":
        weights = rng.normal(size=store["patches"].shape[1:])
        inputs = pi.Inputs([window])

        def weighted_sum(patches):  # which has no value where a patch has a gap
            return (patches * weights).sum(axis=(1, 2, 3))

        return pi.Model(weighted_sum, inputs), lambda other: weighted_sum(*inputs.arrays(other))

    inputs = pi.Inputs(sorted({1, window}), layout="table")
    if kind != "boosted":  # which takes gaps as they are
        inputs = inputs.fit(store)
    if kind == "classifier":
        store["carbon"] = "point", (target > np.median(target)).astype(int)
        fitted = LogisticRegression().fit(*inputs.arrays(store), store["carbon"])
        return pi.Model(fitted, inputs), lambda at: fitted.predict_proba(*inputs.arrays(at))[:, 1]
    fitted = {
        "linear": LinearRegression(),
        "forest": RandomForestRegressor(3, max_depth=4, random_state=0),
        "boosted": HistGradientBoostingRegressor(max_iter=4, min_samples_leaf=4),
        "neighbours": KNeighborsRegressor(3, weights="distance", algorithm="kd_tree"),
    }[kind].fit(*inputs.arrays(store), target)
    model = pi.Model(fitted, inputs, transform="log")
    return model, lambda other: np.exp(fitted.predict(*inputs.arrays(other)))


KINDS = ["function", "linear", "forest", "boosted", "classifier", "neighbours"]


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_every_cell_of_the_geotiff_is_the_prediction_for_a_point_there(tmp_path, seed):
    rng = np.random.default_rng(seed)
    window, has_coarse_layer = int(rng.integers(1, 5)), rng.random() < 0.5
    options = {"window": window, "categorical": {"soil": CLASSES}}
    options["like"] = "height" if has_coarse_layer else None
    place = PLACES[rng.integers(len(PLACES))]
    rasters = tmp_path / "home"
    transform, (height, width) = random_rasters(rng, rasters, place, has_coarse_layer)
    rows, cols = rng.integers(2, height - 2, 40), rng.integers(2, width - 2, 40)
    store = pi.extract(rasters, places_in(rng, transform, rows, cols), **options)
    kind = KINDS[seed % len(KINDS)]
    if kind == "function":
        store = store.isel(point=store["patches"].notnull().all(["channel", "row", "col"]))
    model, predict = random_model(rng, kind, store, window)

    if rng.random() < 0.5:
        elsewhere = [other for other in PLACES if other != place and other[-1] == place[-1]]
        crs, west, north, cell = elsewhere[rng.integers(len(elsewhere))] if elsewhere else place
        place, rasters = (crs, west, north - 500 * cell, cell), tmp_path / "away"
        transform, (height, width) = random_rasters(rng, rasters, place, has_coarse_layer)
    is_in_mask = rng.random((height, width)) < rng.choice([0.6, 1])
    mask = write(tmp_path / "mask.tif", is_in_mask.astype("uint8"), transform, place[0])
    target = "carbon" if kind == "classifier" else None
    maps = pi.map_attribution(model, store, rasters, pi.Shapley(draws=2), mask=mask, target=target)
    pi.to_geotiff(maps[["prediction", "attribution", "dominant"]], tmp_path / "maps")

    places = places_in(rng, transform, *np.indices((height, width)).reshape(2, -1))
    with rasterio.open(tmp_path / "maps" / "prediction.tif") as file:
        assert file.crs == place[0]
        rows, cols = rasterio.transform.rowcol(file.transform, places["x"], places["y"])
        mapped = file.read(file.count, masked=True).filled(np.nan)[rows, cols]
    everywhere = pi.extract(rasters, places, **options)
    centre = {"row": window // 2, "col": window // 2}
    is_required = store["patches"][centre].notnull().all("point")
    is_missing = everywhere["patches"][centre].isnull()
    is_lacking = (is_missing & is_required).any("channel") | is_missing.all("channel")
    expected = np.where(is_lacking | ~is_in_mask.ravel(), np.nan, predict(everywhere))
    assert np.isfinite(expected).sum() > 10
    np.testing.assert_allclose(mapped, expected, rtol=1e-5)
