"""Measure the time and the memory of reporting a large lazy map.

    python -m benchmarks.map_reports [CASE ...] [--scale 0.5]

The map has 4,000 x 4,000 cells and 20 features of random values, in degrees.
"""

import resource
import sys
import tempfile
import time
from functools import partial

import dask.array
import geopandas
import numpy as np
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import shapely
import xarray as xr

import patchimp as pi
from benchmarks.timing import print_row, run_cases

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
    "by_30_classes": lambda maps: pi.summary(maps, by=(maps["x"] + 2 * maps["y"]) // 1),
    "by_400_polygons": lambda maps: pi.summary(maps, by=districts()),
    "plot": lambda maps: pi.plot(maps).figure.canvas.draw(),
    "to_geotiff": write_files,
}


def measure(report, scale):
    maps, start = lazy_map(round(4000 * scale)), time.process_time()
    REPORTS[report](maps)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    print_row(report, f"{time.process_time() - start:.0f}", f"{peak / 1e6:,.0f}")


if __name__ == "__main__":
    cases = {report: partial(measure, report) for report in REPORTS}
    run_cases(__doc__, cases, ["report", "CPU time (s)", "peak memory (MB)"])
