"""Time exact Shapley values beside Woodelf, `pred_contribs` and an earlier patchimp.

    python -m benchmarks.trees [maps] [points] [real] [one_hot] [--scale 0.1] [--cpu]
    python -m benchmarks.trees deep linear --earlier FOLDER

Each time is the quickest of a few whole calls without imports or compiling, and includes reading
the rasters. Peers get every core: boosters by their own threads, and Woodelf by the quicker of one
process and one for each core. Races leave out applicability, and the last column is patchimp's time
with it. The difference is the largest from the peer's values, as a share of their root mean square;
`pred_contribs` estimates another quantity. Install `woodelf-explainer` first.

Nothing was tuned to `real` and `one_hot`. The first maps a Danish field, if PATCHIMP_DATA has it.
`deep` and `linear` need the source of the earlier release in FOLDER. The error of `deep` is against
all the pairs of a few cells, by shap.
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
from typing import NamedTuple

import numpy as np
import pandas as pd
import rasterio
from joblib import Parallel, delayed
from scipy.ndimage import gaussian_filter

import patchimp as pi
from benchmarks.timing import CORES, in_a_folder, print_row, run_cases

LAYERS, TRAINING_POINTS, BACKGROUND_POINTS = 60, 2_000, 1_000
MAP_CELLS, DEEP_MAP_CELLS, CHECKED_CELLS = 100_000, 100_000, 24
TOLERANCE, DEEP_ERROR = 1e-4, 0.03
CLASS_LAYERS, CLASSES = 6, 8  # of `one_hot`
MOST_REPEATS, SECONDS_FOR_REPEATS = 5, 5
CORNER = {"bounds": (0, -20, 20, 0)}  # a few cells, with which to load the kernels
VINDUM = Path(os.environ.get("PATCHIMP_DATA", Path(__file__).parents[2] / "shared/data"), "vindum")

# Run by the earlier release, in a process of its own. The first call loads its kernels.
EARLIER_MAP = """
import json, pickle, sys, time
import numpy as np
import patchimp as pi

folder, clock, repeats = sys.argv[1], getattr(time, sys.argv[2]), int(sys.argv[3])
model, table = pickle.loads(open(f"{folder}/call.pickle", "rb").read())
call = model, pi.from_table(table), f"{folder}/rasters"
pi.map_attribution(*call, bounds=(0, -20, 20, 0), progress=False)
times = []
for _ in range(repeats):
    start = clock()
    maps = pi.map_attribution(*call, progress=False)
    times.append(clock() - start)
print(json.dumps(min(times)))
np.save(f"{folder}/earlier.npy", maps["attribution"].values)
"""


class Run(NamedTuple):
    """One side of a race."""

    seconds: float
    values: np.ndarray  # (row, layer)
    seconds_with_applicability: float | None = None


def write_rasters(folder, cells, class_layers=0):
    """Write about so many cells of correlated, smooth layers. The last may hold classes."""
    rng, side = np.random.default_rng(0), round(cells**0.5)
    noise = rng.standard_normal((12 + LAYERS, side, side), np.float32)
    fields = gaussian_filter(noise, 1.5, mode="wrap", axes=(1, 2))
    layers = np.tensordot(rng.standard_normal((LAYERS, 12)) / 12**0.5, fields[:12], 1)
    layers += 0.6 * fields[12:]
    grid = {"crs": "EPSG:25832", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    (folder / "rasters").mkdir()
    for number, layer in enumerate(layers):
        path = folder / "rasters" / f"layer_{number:02}.tif"
        # Rounded, as Woodelf can send a value one float32 from a threshold the wrong way.
        values = np.round(4096 * layer / layer.std()) / 4096
        if number >= LAYERS - class_layers:
            values = np.digitize(values, np.linspace(-1.5, 1.5, CLASSES - 1))
        with rasterio.open(path, "w", "GTiff", side, side, 1, dtype="float32", **grid) as file:
            file.write(values.astype(np.float32), 1)


def read_cells(rasters):
    """Read a folder as a table with a row for each cell that has every layer."""
    columns = {}
    with rasterio.Env(GTIFF_SRS_SOURCE="GEOKEYS"):  # which patchimp, too, opens files sooner with
        for path in sorted(rasters.glob("*.tif")):
            with rasterio.open(path) as file:
                cells = file.read(1).ravel()
                if file.nodata is not None:
                    cells = np.where(cells == file.nodata, np.nan, cells)
                columns[path.stem] = cells.astype(np.float32, copy=False)
    return pd.DataFrame(columns).dropna()


def noisy_target(table):
    """Return a target that is made of the first six layers."""
    a, b, c, d, e, f = table.to_numpy().T[:6]
    noise = np.random.default_rng(1).standard_normal(len(table))
    return a + np.tanh(2 * b) + 0.5 * c * d + np.maximum(e, f) + 0.5 * noise


def fitted(model, folder):
    """Fit a model to some of the cells, and return the background's table."""
    table = read_cells(folder / "rasters").sample(TRAINING_POINTS, replace=True, random_state=0)
    table = table.reset_index(drop=True)
    model.fit(table, noisy_target(table))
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
    """Return the quickest of a few calls, or the only one if it is long."""
    times = []
    while len(times) < MOST_REPEATS and sum(times) < SECONDS_FOR_REPEATS:
        start = clock()
        values = call()
        times.append(clock() - start)
    return Run(min(times), values)


def by_woodelf(model, background, rows):
    from woodelf import WoodelfExplainer

    return WoodelfExplainer(model, background).shap_values(rows, verbose=False)


def time_woodelf(model, background, read_rows, clock):
    """Run Woodelf on the rows that ``read_rows()`` gives."""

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
    return min(runs, key=lambda run: run.seconds)


def by_paths(model, rows):
    import xgboost

    if isinstance(model, xgboost.XGBModel):
        return model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)
    return model.predict(rows, pred_contrib=True)


def time_our_map(model, store, rasters, clock, few_cells=CORNER):
    """Run a default map, without and with applicability. Its values are those of mapped cells."""

    def call(**options):
        maps = pi.map_attribution(model, store, rasters, progress=False, **options)
        return maps["attribution"].values

    call(**few_cells)
    seconds, values, _ = timed(partial(call, applicability=False), clock)
    by_cell = values.reshape(len(values), -1).T
    return Run(seconds, by_cell[~np.isnan(by_cell[:, 0])], timed(call, clock).seconds)


def time_earlier_map(model, background, folder, clock, earlier, repeats):
    """Run the earlier release's default map."""
    if earlier is None:
        sys.exit("This case races an earlier release. Give its source with --earlier.")
    (folder / "call.pickle").write_bytes(pickle.dumps((model, background)))
    printed = subprocess.check_output(
        [sys.executable, "-c", EARLIER_MAP, folder, clock.__name__, str(repeats)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(earlier.resolve())},
    )
    return Run(json.loads(printed), np.load(folder / "earlier.npy").reshape(LAYERS, -1).T)


def root_mean_square(values):
    return np.sqrt(np.mean(np.square(values)))


def print_race(case, peer, theirs, ours, target, remark=""):
    times = f"{theirs.seconds:.3g}", f"{ours.seconds:.3g}", f"{theirs.seconds / ours.seconds:.1f}x"
    with_applicability = ours.seconds_with_applicability
    last_column = "" if with_applicability is None else f"{with_applicability:.3g}"
    print_row(case, peer, *times, f"{target}x" if target else "", remark, last_column)


def race(case, peer, theirs, ours, target):
    """Print a race of two runs, and stop if their values differ."""
    difference = np.abs(ours.values - theirs.values).max() / root_mean_square(theirs.values)
    print_race(case, peer, theirs, ours, target, f"{difference:.0e}")
    if not difference <= TOLERANCE:
        sys.exit("The values differ from the peer's.")


@in_a_folder
def maps(folder, scale, clock, earlier):
    write_rasters(folder, MAP_CELLS * scale)
    rasters = folder / "rasters"
    for name, model in boosters().items():
        background = fitted(model, folder)
        ours = time_our_map(model, pi.from_table(background), rasters, clock)
        theirs = time_woodelf(model, background, partial(read_cells, rasters), clock)
        race(f"{name}, {len(ours.values):,} cells", "Woodelf", theirs, ours, 2.5)


def real(scale, clock, earlier):
    """Woodelf misroutes some of these cells, so each side's largest gap in adding up is given."""
    if not VINDUM.exists():
        print_row("real rasters", "skipped: set PATCHIMP_DATA to the real data's folder")
        return
    rasters, samples = VINDUM / "cov", pd.read_csv(VINDUM / "Vindum_SOM.csv")
    store = pi.extract(rasters, samples, window=1, x="UTMX", y="UTMY", progress=False)
    (table,) = pi.Inputs([1], layout="table").arrays(store)
    for name, model in boosters().items():
        model.fit(table, samples["logSOM"])
        ours = time_our_map(model, store, rasters, clock, few_cells={"step": 50})
        theirs = time_woodelf(model, table, lambda: read_cells(rasters)[table.columns], clock)
        totals = model.predict(read_cells(rasters)[table.columns]) - model.predict(table).mean()
        our_gap, their_gap = (
            np.abs(run.values.sum(axis=1) - totals).max() / root_mean_square(ours.values)
            for run in (ours, theirs)
        )
        case = f"Vindum: {name}, {len(ours.values):,} cells"
        print_race(case, "Woodelf", theirs, ours, None, f"gap {our_gap:.0e}; its, {their_gap:.0e}")
        if not our_gap <= TOLERANCE:
            sys.exit("The values do not add up to the predictions.")


@in_a_folder
def one_hot(folder, scale, clock, earlier):
    """Woodelf has a value for each class and patchimp one for the layer, so totals are compared."""
    write_rasters(folder, MAP_CELLS * scale, CLASS_LAYERS)
    rasters, side = folder / "rasters", round((MAP_CELLS * scale) ** 0.5)
    class_layers = [path.stem for path in sorted(rasters.iterdir())[-CLASS_LAYERS:]]
    x, y = np.random.default_rng(0).uniform(0, 10 * side, (2, BACKGROUND_POINTS))
    samples = pd.DataFrame({"x": x, "y": -y})
    store = pi.extract(rasters, samples, window=1, categorical=class_layers, progress=False)
    (table,) = pi.Inputs([1], layout="table").arrays(store)
    class_effects = table.iloc[:, -CLASS_LAYERS * CLASSES :: 3].sum(axis=1)

    def read_rows():
        cells = read_cells(rasters).astype(dict.fromkeys(class_layers, int))
        return pd.get_dummies(cells, columns=class_layers, dtype=np.float32)[table.columns]

    for name, model in boosters().items():
        model.fit(table, noisy_target(table) + class_effects)
        ours = time_our_map(model, store, rasters, clock)
        theirs = time_woodelf(model, table, read_rows, clock)
        totals = (run._replace(values=run.values.sum(axis=1)) for run in (theirs, ours))
        race(f"one-hot: {name}, {len(ours.values):,} cells", "Woodelf", *totals, None)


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
        race(case, "Woodelf", theirs, ours, 10)
        by_paths(model, table[:50])
        print_race(case, "pred_contribs", timed(partial(by_paths, model, table), clock), ours, 2)


def by_all_pairs(model, background, rows):
    """Return a forest's (row, layer) values against the whole background, by shap."""
    import shap

    masker = shap.maskers.Independent(background, len(background))
    with redirect_stderr(StringIO()):  # its progress bar
        return shap.TreeExplainer(model, masker).shap_values(rows, check_additivity=False)


@in_a_folder
def deep(folder, scale, clock, earlier):
    from sklearn.ensemble import RandomForestRegressor

    write_rasters(folder, DEEP_MAP_CELLS * scale)
    model = RandomForestRegressor(100, max_features=1 / 3, random_state=0)
    background = fitted(model, folder)
    theirs = time_earlier_map(model, background, folder, clock, earlier, repeats=1)
    ours = time_our_map(model, pi.from_table(background), folder / "rasters", clock)

    cells = read_cells(folder / "rasters").sample(CHECKED_CELLS, random_state=1)
    truth = by_all_pairs(model, background, cells)
    our_error, their_error = (
        root_mean_square(run.values[cells.index] - truth) / root_mean_square(truth)
        for run in (ours, theirs)
    )
    case = f"full-depth forest, {len(ours.values):,} cells"
    errors = f"{our_error:.1%} off; it, {their_error:.1%}"
    print_race(case, "the earlier release", theirs, ours, 5, errors)
    if our_error > DEEP_ERROR:
        sys.exit(f"The map is over {DEEP_ERROR:.0%} off.")


@in_a_folder
def linear(folder, scale, clock, earlier):
    from sklearn.linear_model import LinearRegression

    write_rasters(folder, MAP_CELLS * scale)
    model = LinearRegression()
    background = fitted(model, folder)
    theirs = time_earlier_map(model, background, folder, clock, earlier, MOST_REPEATS)
    ours = time_our_map(model, pi.from_table(background), folder / "rasters", clock)
    race(f"linear model, {len(ours.values):,} cells", "the earlier release", theirs, ours, 3)


if __name__ == "__main__":
    options = {
        "--earlier": {"type": Path, "help": "the source of the release to race"},
        "--cpu": {
            "dest": "clock",
            "action": "store_const",
            "const": time.process_time,
            "default": time.perf_counter,
            "help": "time by the CPU, on a busy machine",
        },
    }
    times = "peer (s)", "patchimp (s)", "ratio", "target"
    columns = "case", "peer", *times, "difference", "with applicability (s)"
    cases, by_default = (
        [maps, points, real, one_hot, deep, linear],
        ["maps", "points", "real", "one_hot"],
    )
    run_cases(__doc__, cases, columns, options=options, by_default=by_default)
