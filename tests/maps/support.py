import numpy as np
import pandas as pd
import xarray as xr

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
