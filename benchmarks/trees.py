"""Time exact Shapley values of trees beside Woodelf, `pred_contribs` and an earlier patchimp.

    python -m benchmarks.trees [maps] [points] [deep] [--scale 0.1] [--earlier FOLDER] [--cpu]

Each time is one whole call without imports or compiling, and includes reading the rasters. Peers
get every core: boosters by their own threads, and Woodelf by the quicker of one process and one
for each core. The difference is the largest from Woodelf's values, as a share of their root mean
square; `pred_contribs` estimates another quantity. `deep` needs the source of the earlier release
in FOLDER, and its error is against all the pairs of a few cells. Install `woodelf-explainer` first.
"""

import json
import os
import pickle
import subprocess
import sys
import time
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from joblib import Parallel, delayed
from scipy.ndimage import gaussian_filter

import patchimp as pi
from benchmarks.timing import CORES, in_a_folder, print_row, run_cases

LAYERS, TRAINING_POINTS, BACKGROUND_POINTS = 60, 2_000, 1_000
MAP_CELLS, DEEP_MAP_CELLS, CHECKED_CELLS = 100_000, 100_000, 24
TOLERANCE = 1e-4

# Run by the earlier release, in a process of its own. The first call loads its kernels.
EARLIER_MAP = """
import json, pickle, sys, time
import numpy as np
import patchimp as pi

folder, clock = sys.argv[1], getattr(time, sys.argv[2])
model, table = pickle.loads(open(f"{folder}/call.pickle", "rb").read())
call = model, pi.from_table(table), f"{folder}/rasters"
pi.map_attribution(*call, bounds=(0, -20, 20, 0), progress=False)
start = clock()
maps = pi.map_attribution(*call, progress=False)
print(json.dumps(clock() - start))
np.save(f"{folder}/earlier.npy", maps["attribution"].values)
"""


def write_rasters(folder, cells):
    """Write about so many cells of correlated, smooth layers."""
    rng, side = np.random.default_rng(0), round(cells**0.5)
    noise = rng.standard_normal((12 + LAYERS, side, side), np.float32)
    fields = gaussian_filter(noise, 1.5, mode="wrap", axes=(1, 2))
    layers = np.tensordot(rng.standard_normal((LAYERS, 12)) / 12**0.5, fields[:12], 1)
    layers += 0.6 * fields[12:]
    grid = {"crs": "EPSG:25832", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    (folder / "rasters").mkdir()
    for number, layer in enumerate(layers):
        path = folder / "rasters" / f"layer_{number:02}.tif"
        with rasterio.open(path, "w", "GTiff", side, side, 1, dtype="float32", **grid) as file:
            # Rounded, as Woodelf can send a value one float32 from a threshold the wrong way.
            file.write((np.round(4096 * layer / layer.std()) / 4096).astype(np.float32), 1)


def read_cells(folder):
    """Read the rasters as a table with a row for each cell."""
    columns = {}
    for path in sorted((folder / "rasters").iterdir()):
        with rasterio.open(path) as file:
            columns[path.stem] = file.read(1).ravel()
    return pd.DataFrame(columns)


def fitted(model, folder):
    """Fit a model to a target made of six layers, and return the background's table."""
    rng = np.random.default_rng(1)
    table = read_cells(folder).sample(TRAINING_POINTS, replace=True, random_state=0)
    table = table.reset_index(drop=True)
    a, b, c, d, e, f = table.to_numpy().T[:6]
    target = a + np.tanh(2 * b) + 0.5 * c * d + np.maximum(e, f)
    model.fit(table, target + 0.5 * rng.standard_normal(len(table)))
    return table[:BACKGROUND_POINTS]


def boosters():
    from lightgbm import LGBMRegressor
    from xgboost import XGBRegressor

    return {
        "XGBoost, 300 trees of depth 6": XGBRegressor(
            n_estimators=300, learning_rate=0.05, n_jobs=CORES
        ),
        "LightGBM's defaults": LGBMRegressor(verbose=-1, n_jobs=CORES),
    }


def timed(call, clock):
    start = clock()
    values = call()
    return clock() - start, values


def by_woodelf(model, background, rows):
    from woodelf import WoodelfExplainer

    return WoodelfExplainer(model, background).shap_values(rows, verbose=False)


def time_woodelf(model, background, read_rows, clock):
    """Return Woodelf's seconds and (row, layer) values for the rows that ``read_rows()`` gives."""

    def in_processes(count, read=read_rows):
        rows = read()
        parts = [rows.iloc[part] for part in np.array_split(np.arange(len(rows)), count)]
        calls = (delayed(by_woodelf)(model, background, part) for part in parts)
        return np.concatenate(Parallel(count, max_nbytes=None)(calls))

    # The time of other processes does not show on this one's CPU clock.
    counts = {1} if clock is time.process_time else {1, CORES}
    for count in counts:
        in_processes(count, read=background.head(2 * count).copy)  # which imports and starts them
    runs = [timed(partial(in_processes, count), clock) for count in counts]
    return min(runs, key=lambda run: run[0])


def by_paths(model, rows):
    import xgboost

    if isinstance(model, xgboost.XGBModel):
        return model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)
    return model.predict(rows, pred_contrib=True)


def time_our_map(model, background, folder, clock):
    """Return the seconds of a default map, without applicability, and its (cell, layer) values."""

    def call(**options):
        store, rasters = pi.from_table(background), folder / "rasters"
        maps = pi.map_attribution(
            model, store, rasters, applicability=False, progress=False, **options
        )
        return maps["attribution"].values.reshape(LAYERS, -1).T

    call(bounds=(0, -20, 20, 0))
    return timed(call, clock)


def root_mean_square(values):
    return np.sqrt(np.mean(np.square(values)))


def print_race(case, peer, peer_seconds, seconds, target, remark=""):
    times = f"{peer_seconds:.3g}", f"{seconds:.3g}", f"{peer_seconds / seconds:.1f}x"
    print_row(case, peer, *times, f"{target}x", remark)


def race_woodelf(case, theirs, ours, target):
    """Print a race, given each side's seconds and values. Stop if the values differ."""
    (peer_seconds, peer_values), (seconds, values) = theirs, ours
    difference = np.abs(values - peer_values).max() / root_mean_square(peer_values)
    print_race(case, "Woodelf", peer_seconds, seconds, target, f"{difference:.0e}")
    if not difference <= TOLERANCE:
        sys.exit("The values differ from Woodelf's.")


@in_a_folder
def maps(folder, scale, clock, earlier):
    write_rasters(folder, MAP_CELLS * scale)
    for name, model in boosters().items():
        background = fitted(model, folder)
        ours = time_our_map(model, background, folder, clock)
        theirs = time_woodelf(model, background, partial(read_cells, folder), clock)
        race_woodelf(f"{name}, {len(ours[1]):,} cells", theirs, ours, 2.5)


def at_points(model, table):
    result = pi.importance(model, table, pi.Shapley(), progress=False)
    return result["attribution"].isel(model=0).values.T


@in_a_folder
def points(folder, scale, clock, earlier):
    write_rasters(folder, MAP_CELLS)
    for name, model in boosters().items():
        table = fitted(model, folder)
        case = f"{name}, {len(table):,} points"
        at_points(model, table[:50])
        ours = timed(partial(at_points, model, table), clock)
        theirs = time_woodelf(model, table, table.copy, clock)
        race_woodelf(case, theirs, ours, 10)
        by_paths(model, table[:50])
        peer_seconds, _ = timed(partial(by_paths, model, table), clock)
        print_race(case, "pred_contribs", peer_seconds, ours[0], 2)


def by_all_pairs(model, background, rows):
    """Return a forest's (row, layer) values against the whole background, by shap."""
    import shap

    masker = shap.maskers.Independent(background, len(background))
    with redirect_stderr(StringIO()):  # its progress bar
        return shap.TreeExplainer(model, masker).shap_values(rows, check_additivity=False)


@in_a_folder
def deep(folder, scale, clock, earlier):
    from sklearn.ensemble import RandomForestRegressor

    if earlier is None:
        sys.exit("`deep` races an earlier release. Give its source with --earlier.")
    write_rasters(folder, DEEP_MAP_CELLS * scale)
    model = RandomForestRegressor(100, max_features=1 / 3, random_state=0)
    background = fitted(model, folder)
    seconds, values = time_our_map(model, background, folder, clock)

    (folder / "call.pickle").write_bytes(pickle.dumps((model, background)))
    printed = subprocess.check_output(
        [sys.executable, "-c", EARLIER_MAP, folder, clock.__name__],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(earlier.resolve())},
    )
    earlier_values = np.load(folder / "earlier.npy").reshape(LAYERS, -1).T

    cells = read_cells(folder).sample(CHECKED_CELLS, random_state=1)
    truth = by_all_pairs(model, background, cells)
    ours, theirs = (
        root_mean_square(estimates[cells.index] - truth) / root_mean_square(truth)
        for estimates in (values, earlier_values)
    )
    case, errors = f"full-depth forest, {len(values):,} cells", f"{ours:.1%} off; it, {theirs:.1%}"
    print_race(case, "the earlier release", json.loads(printed), seconds, 5, errors)


if __name__ == "__main__":
    options = {
        "--earlier": {"type": Path, "help": "the source of the release to race in `deep`"},
        "--cpu": {
            "dest": "clock",
            "action": "store_const",
            "const": time.process_time,
            "default": time.perf_counter,
            "help": "time by the CPU, on a busy machine",
        },
    }
    columns = "case", "peer", "peer (s)", "patchimp (s)", "ratio", "target", "difference"
    cases = [maps, points, deep]
    run_cases(__doc__, cases, columns, options=options, by_default=["maps", "points"])
