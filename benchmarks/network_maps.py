"""The default map of a network, beside that of an earlier release.

    python -m benchmarks.network_maps [CASE ...] [--earlier FOLDER] [--scale 0.5]

`FOLDER` holds the earlier release's `patchimp` package. Our time is one whole call. The earlier
release would take hours, so it maps a small corner against a small background, and its time is
scaled up by the rows that it explains, which are cells and background points alike. Applicability
is left out. `--clock cpu` counts CPU time, for a busy machine.

The true error is taken at random cells of our map, from a plain loop of walks through the network
itself, less that loop's own noise. It is given as a range of one standard error. In `interactions`,
our goal is the error that the earlier default has, which is what eight draws give today.
`ebergoetzen` and `vindum` have real rasters, the first with two one-hot layers. `vindum` played no
part in tuning.
"""

import json
import os
import pickle
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import patchimp as pi
from benchmarks.architectures import DESIGNS, Design, TwoWindows
from benchmarks.maps import landscape
from benchmarks.timing import import_everything, in_a_folder, print_row, run_cases
from tests.small_cnn import trained

DATA = Path(os.environ.get("PATCHIMP_DATA", Path(__file__).parents[2] / "shared/data"))
CLOCKS = {"wall": "perf_counter", "cpu": "process_time"}
POINTS = 1_000
SMALL_DESIGN = Design(channels=0, windows=(3, 5), filters=(16, 16), embedding=32)
COLUMNS = ["case", "cells", "way", "stated error", "true error", "patchimp (s)", "earlier (s)"]
EARLIER_MAP = """
import json, pickle, sys, time, warnings
import numpy as np
import patchimp as pi

warnings.simplefilter("ignore")
with open(sys.argv[1], "rb") as file:
    net, windows, rasters, points, cut, rows, bounds = pickle.load(file)
clock = getattr(time, sys.argv[2])
store = pi.extract(rasters, points, **cut)
model = pi.Model(net, pi.Inputs(windows).fit(store))
runs = []
for count, area in zip((rows[0], *rows), (bounds[0], *bounds)):  # the first only warms up
    start = clock()
    is_background = np.arange(store.sizes["point"]) < count
    maps = pi.map_attribution(model, store, rasters, rows=is_background, bounds=area)
    runs.append((clock() - start, count + int(maps["prediction"].count())))
print(json.dumps(runs[1:]))
"""


class Case:
    """A trained network, with the rasters and the points that it was trained on."""

    def __init__(self, rasters, points, target, design, epochs, **cut):
        self.rasters, self.points, self.windows = rasters, points, list(design.windows)
        self.cut = {"window": max(design.windows), **cut}
        self.store = pi.extract(rasters, points, **self.cut)
        self.inputs = pi.Inputs(self.windows).fit(self.store)
        design = design._replace(channels=self.store.sizes["channel"])
        target = ((target - target.mean()) / target.std()).astype(np.float32)[:, None]
        arrays = self.inputs.arrays(self.store)
        self.net = trained(partial(TwoWindows, design), arrays, target, epochs=epochs)
        self.net.requires_grad_(False)

    def map(self, method, **options):
        model = pi.Model(self.net, self.inputs)
        return pi.map_attribution(
            model, self.store, self.rasters, method, applicability=False, **options
        )

    def true_error(self, maps, cell_count, walks):
        """Return a map's relative error at some random cells, less and plus one standard error."""
        random = np.random.default_rng(1)
        by_cell = maps.stack(cell=["y", "x"]).dropna("cell", subset=["prediction"])
        sample = by_cell.isel(cell=random.choice(by_cell.sizes["cell"], cell_count, replace=False))
        places = pd.DataFrame({axis: sample[axis].values for axis in "xy"})
        at_cells = pi.extract(self.rasters, pd.concat([places, self.points]), **self.cut)
        arrays = self.inputs.arrays(at_cells)
        cells = [torch.as_tensor(array[:cell_count]) for array in arrays]
        points = [torch.as_tensor(array[cell_count:]) for array in arrays]
        features = list(maps["feature"].values)
        layers = np.array(  # a class's channel is named for its layer, and then for its code
            [
                features.index(name if name in features else name.rpartition("_")[0])
                for name in self.store["channel"].values
            ]
        )

        # The map's values at the donors take out most of the noise. Centred, they add no bias.
        at_points = maps["attribution"].sel(
            {axis: self.store[axis].reset_coords(drop=True) for axis in "xy"}, method="nearest"
        )
        of_points = np.nan_to_num(at_points.values)
        of_points -= of_points.mean(axis=1, keepdims=True)
        estimates = np.empty((walks, *sample["attribution"].shape))
        for walk, cell in np.ndindex(walks, cell_count):
            donor = random.integers(len(points[0]))
            pair = [(own[cell], other[donor]) for own, other in zip(cells, points, strict=True)]
            estimates[walk, :, cell] = shares(self.net, pair, layers, random) + of_points[:, donor]
        mean, noise = estimates.mean(axis=0), estimates.var(axis=0, ddof=1) / len(estimates)
        errors = np.sum((sample["attribution"].values - mean) ** 2 - noise, axis=0)
        values = np.sum(mean**2 - noise, axis=0)
        squared = errors.sum() / values.sum()
        doubt = np.std(errors - squared * values, ddof=1) / np.sqrt(cell_count) / values.mean()
        return np.sqrt(np.maximum([squared - doubt, squared + doubt], 0))

    def earlier_seconds(self, folder, maps, earlier, clock, side):
        """Time an earlier release on two corners of the map, and scale that up to all of it."""
        rows, cols = np.array(maps["prediction"].shape) // 2
        x, y = maps["x"].values[cols:], maps["y"].values[rows:]
        half_cell = (x[1] - x[0]) / 2
        bounds = [
            (x[0] - half_cell, y[last] - half_cell, x[last] + half_cell, y[0] + half_cell)
            for last in (1, side - 1)
        ]
        call = self.net, self.windows, self.rasters, self.points, self.cut, (16, 32), bounds
        (folder / "call.pickle").write_bytes(pickle.dumps(call))
        # The earlier release's own benchmarks must not hide the network's class.
        (folder / "patchimp").symlink_to(Path(earlier).resolve() / "patchimp")
        command = [sys.executable, "-c", EARLIER_MAP, "call.pickle", CLOCKS[clock]]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
        (few_seconds, few_rows), (seconds, more_rows) = json.loads(printed.splitlines()[-1])
        all_rows = int(maps["prediction"].count()) + maps.attrs["background_points"]
        return seconds + (all_rows - more_rows) * (seconds - few_seconds) / (more_rows - few_rows)


def shares(net, pair, layers, random):
    """Walk both ways between a cell and a donor. ``layers`` has the layer of each channel."""
    places = random.permutation(layers.max() + 1)
    is_taken = torch.as_tensor(places[layers] < np.arange(len(places) + 1)[:, None])
    is_own = torch.cat([is_taken, ~is_taken])[:, :, None, None]
    steps = [torch.where(is_own, own, donated) for own, donated in pair]
    batches = zip(*(step.split(32) for step in steps), strict=True)
    there, back = torch.cat([net(*batch) for batch in batches]).numpy().reshape(2, -1)
    return (np.diff(there) - np.diff(back))[places] / 2


def simulated(folder, side, design, epochs, target_of=None):
    store = landscape(folder, side, max(design.windows), design.channels).isel(point=slice(POINTS))
    points = pd.DataFrame({axis: store[axis].values for axis in "xy"})
    target = store["carbon"].values if target_of is None else target_of(store["patches"].values)
    return Case(folder / "rasters", points, target, design, epochs)


def race(name, case, folder, least, effort, earlier, clock, goal=None):
    """``effort`` has the cells and walks of the truth, and the side of the earlier's corner."""
    import_everything()
    cell_count, walks, side = effort
    method, now = pi.Shapley(error=goal or pi.Shapley().error), getattr(time, CLOCKS[clock])
    start = now()
    maps = case.map(method)
    seconds = now() - start
    least_error, most_error = case.true_error(maps, cell_count, walks)
    earlier_seconds, ratio = "", ""
    if earlier:
        scaled_up = case.earlier_seconds(folder, maps, earlier, clock, side)
        earlier_seconds, ratio = f"~{scaled_up:,.0f}", f"{scaled_up / seconds:.1f}x"
    errors = (
        f"{maps.attrs['error']:.1%} of {method.error:.1%}",
        f"{least_error:.1%} to {most_error:.1%}",
    )
    way, cells = maps.attrs["method"].split(", ")[1], f"{int(maps['prediction'].count()):,}"
    print_row(name, cells, way, *errors, f"{seconds:.1f}", earlier_seconds, ratio, least)
    if least_error > method.error:
        sys.exit("The map misses its goal.")


@in_a_folder
def mid(folder, scale, **settings):
    case = simulated(folder, round(250 * scale), DESIGNS["mid"], epochs=4)
    race("mid", case, folder, "25x", (64, 16, 12), **settings)


@in_a_folder
def lean(folder, scale, **settings):
    case = simulated(folder, round(220 * scale), DESIGNS["lean"], epochs=4)
    race("lean", case, folder, "60x", (16, 20, 5), **settings)


@in_a_folder
def interactions(folder, scale, **settings):
    def three_products(patches):
        means = patches[:, :6, 3:6, 3:6].mean(axis=(2, 3))
        return (means[:, ::2] * means[:, 1::2]).sum(axis=1)

    case = simulated(folder, round(140 * scale), DESIGNS["few"], 12, three_products)
    goal = case.map(pi.Shapley(draws=8), step=8).attrs["error"]
    race("pure interactions", case, folder, "1x", (128, 32, 20), goal=goal, **settings)


@in_a_folder
def ebergoetzen(folder, scale, **settings):
    source = DATA / "ebergoetzen"
    if not source.is_dir():
        return
    warnings.simplefilter("ignore", pi.PatchimpWarning)
    layers = ["grid25/DEMTOPx", "grid25/TWITOPx", "grid25/NVILANx", "grid100/DEMSRT6"]
    layers += ["grid100/TIRAST6", "grid100/PRMGEO6", "grid100/LNCCOR6"]
    rasters = [source / f"{layer}.tif" for layer in layers]
    cut = {"like": "DEMSRT6", "categorical": ["PRMGEO6", "LNCCOR6"]}
    table = pd.read_csv(source / "eberg.csv").rename(columns={"X": "x", "Y": "y"})
    table = table[table["SNDMHT_A"] > 0].sample(frac=1, random_state=0, ignore_index=True)
    inside = pi.extract(rasters, table, window=1, target="SNDMHT_A", **cut).isel(
        point=slice(POINTS)
    )
    points = pd.DataFrame({axis: inside[axis].values for axis in "xy"})
    case = Case(rasters, points, np.log(inside["SNDMHT_A"].values), SMALL_DESIGN, 4, **cut)
    race("Ebergötzen", case, folder, "", (256, 32, 40), **settings)


@in_a_folder
def vindum(folder, scale, **settings):
    source = DATA / "vindum"
    if not source.is_dir():
        return
    warnings.simplefilter("ignore", pi.PatchimpWarning)
    table = pd.read_csv(source / "Vindum_SOM.csv").rename(columns={"UTMX": "x", "UTMY": "y"})
    case = Case(source / "cov", table[["x", "y"]], table["logSOM"].values, SMALL_DESIGN, epochs=15)
    race("Vindum", case, folder, "", (256, 32, 40), **settings)


if __name__ == "__main__":
    options = {
        "--earlier": {"metavar": "FOLDER", "help": "the source of an earlier release"},
        "--clock": {"choices": CLOCKS, "default": "wall"},
    }
    columns = [*COLUMNS, "ratio", "target"]
    run_cases(__doc__, [mid, lean, interactions, ebergoetzen, vindum], columns, options=options)
