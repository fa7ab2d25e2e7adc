"""Small rasters whose cells say where they are, and a naive way to cut patches."""

import numpy as np
import pandas as pd
import rasterio
import xarray as xr
from rasterio import Affine

WEST, NORTH, CELL, UTM = 500_000.0, 6_200_000.0, 10.0, "EPSG:25832"
NORTH_UP = Affine(CELL, 0, WEST, 0, -CELL, NORTH)


def field(height=20, width=30):
    return np.add.outer(100 * np.arange(height), np.arange(width)).astype("float32")


def layer(values=None, **attrs):
    """A DataArray on the grid that `write` uses."""
    coords = {"y": NORTH - CELL * (np.arange(20) + 0.5), "x": WEST + CELL * (np.arange(30) + 0.5)}
    return xr.DataArray(field() if values is None else values, coords, attrs=attrs)


def write(path, values=None, transform=NORTH_UP, crs=UTM, driver="GTiff", set=(), **options):
    values = field() if values is None else values
    values = values.reshape(-1, *values.shape[-2:])
    count, height, width = values.shape
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(
        path, "w", driver, width, height, count, crs, transform, values.dtype, **options
    ) as raster:
        for name, value in dict(set).items():
            setattr(raster, name, value)
        raster.write(values)
    return path


def at(*cells, transform=NORTH_UP):
    """Points in the middle of some (row, col) cells."""
    rows, cols = np.transpose(cells) + 0.5
    return pd.DataFrame(
        {"x": transform.c + transform.a * cols, "y": transform.f + transform.e * rows}
    )


def patch(values, row, col, window):
    cells = np.full((window, window), np.nan, "float32")
    for i, j in np.ndindex(window, window):
        r, c = row - window // 2 + i, col - window // 2 + j
        if 0 <= r < values.shape[0] and 0 <= c < values.shape[1]:
            cells[i, j] = values[r, c]
    return cells


def centres(store, name="patches"):
    values = store[name].values
    return values[:, :, values.shape[2] // 2, values.shape[3] // 2]


def channels(store):
    return store["channel"].values.tolist()
