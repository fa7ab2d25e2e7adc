"""Time every method through the API, the command line and a started cluster.

    python -m benchmarks.interfaces [small] [large] [--scale 0.5]

The model is histogram boosting on a synthetic landscape, on which no setting was chosen. The
command line's time includes Python's imports, and writing the result.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import dask
import joblib
from distributed import Client
from sklearn.ensemble import HistGradientBoostingRegressor

import patchimp as pi
from benchmarks.timing import CORES, print_row, run_cases, timed

SIZES = {"small": (400, 8), "large": (30_000, 1)}  # points, and the step of the map
METHODS = [pi.Permutation(), pi.Conditional(), pi.Refit(), pi.Shapley(), pi.Effects()]
TRAIN = {"fold": 0}
MODEL = """
[models.boosted]
load = "model.joblib"
trust = true
inputs = "inputs.json"
train = { fold = 0 }
"""


def prepare(folder, points):
    rasters, table = pi.datasets.landscape(folder, points=points)
    options = {"target": "carbon", "categorical": ["geology"], "out": folder / "store.zarr"}
    store = pi.extract(rasters, table, window=7, **options)
    inputs = pi.Inputs([1, 3, 7], layout="table").fit(store, TRAIN)
    boosted = HistGradientBoostingRegressor(max_iter=150, early_stopping=False)
    boosted.fit(*inputs.arrays(store, TRAIN), store["carbon"][store["fold"] == 0])
    inputs.save(folder / "inputs.json")
    joblib.dump(boosted, folder / "model.joblib")
    return pi.Model(boosted, inputs, train=TRAIN), store, rasters


def command(folder, name, keys):
    job = folder / "job.toml"
    job.write_text(f'data = "store.zarr"\nout = "{name}.zarr"\noverwrite = true\n{keys}\n{MODEL}')
    call = [sys.executable, "-m", "patchimp", name, job]
    return lambda: subprocess.run(call, check=True, capture_output=True)


def rows(folder, points, step, client):
    model, store, rasters = prepare(folder, points)
    calls = {
        name: (lambda method=method: pi.importance(model, store, method), "run", f"[{name}]")
        for method in METHODS
        for name in [method.settings()["method"]]
    }
    keys = f"rasters = {json.dumps(str(rasters))}\nstep = {step}"
    calls["map"] = lambda: pi.map_attribution(model, store, rasters, step=step), "map", keys
    for name, (call, *job) in calls.items():
        here = timed(call, repeats=2)[0]
        with dask.config.set(scheduler=client):
            there = timed(call, repeats=2)[0]
        yield name, here, timed(command(folder, *job))[0], there


def measure(points, step, scale):
    points = max(round(points * scale), 200)
    options = {"threads_per_worker": 1, "dashboard_address": None, "set_as_default": False}
    with Client(n_workers=CORES, **options) as client, tempfile.TemporaryDirectory() as folder:
        for name, *times in rows(Path(folder), points, step, client):
            print_row(name, f"{points:,}", *(f"{seconds:.2f}" for seconds in times))


if __name__ == "__main__":
    warnings.simplefilter("ignore", pi.PatchimpWarning)
    cases = {name: partial(measure, points, step) for name, (points, step) in SIZES.items()}
    columns = "method", "points", "API (s)", "command line (s)", "started cluster (s)"
    run_cases(__doc__, cases, columns)
