"""Measure the time and the memory of reporting a large lazy map.

Usage: python -m benchmarks.map_reports [SIDE]      (in cells; by default 4,000)

Each report runs in a process of its own. The map has 20 features of random values, in degrees.
"""

import resource
import subprocess
import sys
import tempfile
import time

import dask.array
import geopandas
import numpy as np
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import shapely
import xarray as xr

import patchimp as pi

FEATURE_COUNT = 20
DEGREES = 10  # along a side of the map


def lazy_map(side):
    shape, chunks = (FEATURE_COUNT, side, side), (FEATURE_COUNT, 400, 400)
    values = dask.array.random.default_rng(0).random(shape, np.float32, chunks=chunks) - 0.5
    centres = (np.arange(side) + 0.5) * DEGREES / side
    features = [f"layer {number}" for number in range(FEATURE_COUNT)]
    coords = {"feature": features, "y": 60 - centres, "x": centres}
    variables = {"attribution": (tuple(coords), values), "prediction": (("y", "x"), values.sum(0))}
    return xr.Dataset(variables, coords).rio.write_crs(4326)


def districts():
    """Return 400 round districts, in another CRS than the map's."""
    x, y = np.mgrid[0.25:DEGREES:0.5, 50.25:60:0.5].reshape(2, -1)
    return geopandas.GeoSeries(shapely.buffer(shapely.points(x, y), 0.25), crs=4326).to_crs(3035)


def write_files(maps):
    with tempfile.TemporaryDirectory() as folder:
        pi.to_geotiff(maps, folder)


REPORTS = {
    "summary": pi.summary,
    "summary by 30 classes": lambda maps: pi.summary(maps, by=(maps["x"] + 2 * maps["y"]) // 1),
    "summary by 400 polygons": lambda maps: pi.summary(maps, by=districts()),
    "plot": lambda maps: pi.plot(maps).figure.canvas.draw(),
    "to_geotiff": write_files,
}


def measure(report, side):
    maps, start = lazy_map(side), time.process_time()
    REPORTS[report](maps)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    print(f"{report}: {time.process_time() - start:.0f} s of CPU, {peak / 1e6:,.0f} MB at most")


if __name__ == "__main__":
    side = sys.argv[1] if len(sys.argv) > 1 else "4000"
    if len(sys.argv) > 2:
        measure(sys.argv[2], int(side))
    else:
        for report in REPORTS:
            subprocess.run([sys.executable, "-m", __spec__.name, side, report], check=True)
