"""Maps made by hand, with every variable that a map can have."""

import json

import numpy as np
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import xarray as xr
from rasterio import Affine

from patchimp._report.dominant import dominant_feature

FEATURES = ["rain", "heat", "<wet> & più"]
ERRORS = np.array([0.05, 0.1, 0.02])
UTM_PLACE = Affine(10, 0, 500_000, 0, -10, 6_000_000)
CELLS = ("y", "x")


def make_map(rows=20, cols=30, place=UTM_PLACE, crs="EPSG:25832", seed=0):
    """Random values, with a blank corner."""
    random = np.random.default_rng(seed)
    attribution = random.normal(size=(3, rows, cols)).astype("f4")
    attribution *= np.array([2, 1, 0.5], "f4")[:, None, None]
    attribution[:, :2, :3] = np.nan
    prediction = 10 + attribution.sum(axis=0)
    dissimilarity = np.abs(attribution[1])
    variables = {
        "prediction": (CELLS, prediction),
        "attribution": (("feature", *CELLS), attribution),
        "dominant": (CELLS, dominant_feature(attribution, 0, ERRORS).astype("f4")),
        "attribution_error": ("feature", ERRORS),
        "prediction_sd": (CELLS, prediction / 9),
        "dissimilarity": (CELLS, dissimilarity),
        "applicable": (CELLS, dissimilarity <= 1.5),
        "most_dissimilar": (CELLS, np.floor(dissimilarity) % 3),
        "n_out_of_range": (CELLS, np.floor(dissimilarity)),
    }
    coords = {
        "feature": FEATURES,
        "mean_prediction": 10.0,
        "y": place.f + place.e * (np.arange(rows) + 0.5),
        "x": place.c + place.a * (np.arange(cols) + 0.5),
    }
    attrs = {"error": 0.07, "threshold": 1.5, "applicability_features": json.dumps(FEATURES)}
    maps = xr.Dataset(variables, coords, attrs).rio.write_transform(place)
    return maps if crs is None else maps.rio.write_crs(crs)
