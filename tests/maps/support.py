import numpy as np
import pandas as pd
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import xarray as xr

import patchimp as pi

CONTINUOUS = ["elevation", "ndvi", "noise", "slope", "wetness"]


def entangled(x):
    """A model of the landscape's eight channels, with interactions and a neighbourhood."""
    geology, ndvi, wetness = x[:, 1, 2, 2], x[:, 4, 2, 2], x[:, 7].mean(axis=(1, 2))
    return wetness * (1 + geology) + 4 * np.tanh(3 * ndvi) * np.sqrt(np.abs(x[:, 7, 0, 4]))


def at_points(maps, store):
    xy = {axis: xr.DataArray(store[axis].values, dims="point") for axis in "xy"}
    return maps.sel(xy, method="nearest")


def centres(maps):
    """A table of the cells' centres, row after row."""
    x, y = np.meshgrid(maps["x"], maps["y"])
    return pd.DataFrame({"x": x.ravel(), "y": y.ravel()})


def corner(maps_or_store, cells=30):
    """Bounds about the south-west part of the points."""
    west, south = float(maps_or_store["x"].min()), float(maps_or_store["y"].min())
    return west, south, west + 10 * cells - 1, south + 10 * cells - 1


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def grid_of(**layers):
    """Layers by name, on cells of 10 m whose north-west corner is the origin."""
    height, width = np.shape(next(iter(layers.values())))
    coords = {"y": -10 * (np.arange(height) + 0.5), "x": 10 * (np.arange(width) + 0.5)}
    variables = {name: (("y", "x"), cells) for name, cells in layers.items()}
    return xr.Dataset(variables, coords).rio.write_crs(32633)


def cell_store(rasters, count=80, extent=15):
    """A store of single cells, from the north-west corner of a `grid_of`."""
    rows, cols = np.divmod(np.random.default_rng(0).permutation(extent**2)[:count], extent)
    points = pd.DataFrame({"x": rasters["x"].values[cols], "y": rasters["y"].values[rows]})
    return pi.extract(rasters, points, window=1)
