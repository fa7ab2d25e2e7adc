"""A map's memory and growth, and its time to errors of 15% and 5% beside shap.

    python -m benchmarks.maps [memory] [overhead] [cnn] [--scale 0.5]

`memory` maps 20 layers of 4,000 x 4,000 cells with a linear model, and a sixteenth of them, each
in a new process, which then writes the GeoTIFFs and the table by zone. `overhead` is the CPU time
of a linear model's map of 60 layers, which is nearly all reading and assembly.

In the race patchimp's time is one whole call, without applicability. The peer reads the rasters,
cuts the patches and explains a sample of the cells on every core, and is scaled up to all of them
without its set-up. Each tool's error is against its own limit. The difference between the two is
in units of what those errors alone would make it, so it is about 1 if they have the same limit.
Maps of trees are raced in `benchmarks.trees`.
"""

import json
import sys
import time
from functools import partial

import dask
import numpy as np
import pandas as pd
import rasterio
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import LinearRegression

import patchimp as pi
from benchmarks.batch import command
from benchmarks.convergence import GOALS, relative_error, time_to_goal
from benchmarks.timing import (
    CORES,
    import_everything,
    in_a_folder,
    print_header,
    print_row,
    run_cases,
    timed,
)

LAYERS, POINTS, PERIOD, CELL = 20, 2_000, 500, 10
DRAWS = (2, 3, 4, 6, 8, 16, 32)
PEER_CELLS = 96
MEASURED = """
import json, sys, time
import rasterio, shapely
from sklearn.linear_model import LinearRegression
import patchimp as pi

folder, side = sys.argv[1], int(sys.argv[2])  # in metres
store = pi.open_store(f"{folder}/store.zarr")
table = pi.Inputs([1], layout="table").arrays(store)[0]
model, start = LinearRegression().fit(table, store["carbon"]), time.perf_counter()
cpu = time.process_time()
maps = pi.map_attribution(
    model, store, f"{folder}/rasters", bounds=(0, -side, side, 0), out=f"{folder}/{side}.zarr"
)
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
pi.to_geotiff(maps, f"{folder}/{side}_geotiffs")
halves = [shapely.box(west, -side, west + side / 2, 0) for west in (0, side / 2)]
assert pi.summary(maps, by=halves)["n_cells"].sum() == maps["attribution"].size
[peak] = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
with rasterio.open(f"{folder}/rasters/layer_00.tif") as file:
    [[last]] = file.sample([(side - 0.5, 0.5 - side)])
expected = model.coef_[0] * (last - table["layer_00"].mean())
assert abs(maps["attribution"][0, -1, -1].values - expected) < 1e-4
print(json.dumps({"peak": int(peak) * 1024, "seconds": seconds, "cpu": cpu}))
"""


def landscape(folder, side, window, layer_count=LAYERS):
    """Correlated layers that are smooth at two scales, and a store whose target is made of six."""
    rng, size = np.random.default_rng(0), min(side, PERIOD)
    noise = rng.standard_normal((2, 12 + layer_count, size, size), np.float32)
    fields = sum(
        n * gaussian_filter(own, n, mode="wrap", axes=(1, 2))
        for n, own in zip((1, 4), noise, strict=True)
    )
    layers = np.tensordot(rng.standard_normal((layer_count, 12)) / 12**0.5, fields[:12], 1)
    layers += 0.6 * fields[12:]
    layers = (layers / layers.std(axis=(1, 2), keepdims=True)).astype(np.float32)
    profile = {
        "crs": "EPSG:25832",
        "transform": rasterio.Affine(CELL, 0, 0, 0, -CELL, 0),
        "tiled": True,
    }
    (folder / "rasters").mkdir()
    for number, layer in enumerate(layers):
        path = folder / "rasters" / f"layer_{number:02}.tif"
        with rasterio.open(path, "w", "GTiff", side, side, 1, dtype="float32", **profile) as file:
            file.write(np.pad(layer, (0, side - size), "wrap"), 1)
    x, y = CELL * rng.uniform(window, side - window, (2, POINTS))
    store = pi.extract(folder / "rasters", pd.DataFrame({"x": x, "y": -y}), window=window)
    a, b, c, d, e, f = store["patches"].values[:, :6].mean(axis=(2, 3)).T
    target = a + np.tanh(2 * b) + 0.5 * c * d + np.maximum(e, f) + 0.5 * rng.standard_normal(POINTS)
    return store.assign(carbon=("point", (target / target.std()).astype(np.float32)))


@in_a_folder
def memory(folder, scale):
    side = round(4_000 * scale)
    pi.save_store(landscape(folder, side, 1), folder / "store.zarr")
    print_header("cells", "time (s)", "CPU time a cell (µs)", "peak memory (GB)", "target")
    for part in (side // 4, side):
        used = json.loads(command("-c", MEASURED, folder, CELL * part).splitlines()[-1])
        times = f"{used['seconds']:.1f}", f"{1e6 * used['cpu'] / part**2:.2f}"
        print_row(f"{part:,} x {part:,}", *times, f"{used['peak'] / 1e9:.2f}", "1.5")


@in_a_folder
def overhead(folder, scale):
    side = round(316 * scale)
    store = landscape(folder, side, 1, layer_count=60)
    model = LinearRegression().fit(*pi.Inputs([1], layout="table").arrays(store), store["carbon"])
    print_header("cells", "applicability", "CPU time on one thread (s)")
    for applicability in (False, True):
        seconds = []
        for _ in range(4):
            start = time.process_time()
            with dask.config.set(scheduler="synchronous"):
                pi.map_attribution(model, store, folder / "rasters", applicability=applicability)
            seconds.append(time.process_time() - start)
        print_row(f"{side**2:,}", applicability, f"{min(seconds):.2f}")


def cut(folder, window, cells):
    """The peer's patches about some cells, given by their numbers in the map."""
    layers = []
    for path in sorted((folder / "rasters").iterdir()):
        with rasterio.open(path) as file:
            layers.append(np.pad(file.read(1), window // 2))
    rows, cols = np.divmod(cells, file.width)
    return sliding_window_view(np.stack(layers, axis=-1), (window, window), (0, 1))[rows, cols]


def race(case, least, model, store, folder, estimator, peers):
    """``peers`` has each one's ``run(effort, seed, cells)`` and its efforts, by its name."""
    import_everything()
    effort_columns = "its effort", "its time (s)", "our draws", "our error", "our time (s)"
    print_header("case", "goal", "peer", *effort_columns, "ratio", "target", "difference")
    with rasterio.open(folder / "rasters" / "layer_00.tif") as file:
        size = file.width * file.height
    cells = np.random.default_rng(0).permutation(size)[:PEER_CELLS]

    def ours(draws, seed, step=1):
        method = pi.Shapley(draws=draws, estimator=estimator, seed=seed)
        call = model, store, folder / "rasters", method
        maps = pi.map_attribution(*call, step=step, applicability=False)
        return maps["attribution"].values.reshape(LAYERS, -1).T

    # Seeds may choose the same donors, so their scatter would flatter: the limit has many more.
    limit = np.mean([ours(128, seed, step=8) for seed in (10, 11)], axis=0)
    for goal in GOALS:
        at_goal = time_to_goal(partial(ours, step=8), DRAWS, goal, 3, limit)
        draws = int(np.ceil(at_goal.effort - 1e-9))
        error = relative_error(ours(draws, 0, step=8), limit)
        seconds, values = timed(partial(ours, draws, 0))
        our_columns = draws, f"{error:.0%}", f"{seconds:.3g}"
        for name, (run, efforts) in peers.items():
            for _ in range(3):  # until each worker has imported and compiled
                start = timed(partial(run, efforts[0], 0, cells[:CORES]))[0]
            theirs = time_to_goal(partial(run, cells=cells), efforts, goal, 4)
            peer_seconds = max(theirs.seconds - start, 0) * size / (PEER_CELLS - CORES)
            noise = np.hypot(theirs.error / 2, error) * np.linalg.norm(values[cells])
            difference = np.linalg.norm(theirs.values - values[cells]) / noise
            peer_columns = name, f"{theirs.effort:.0f}", f"{peer_seconds:.3g}"
            ratios = f"{peer_seconds / seconds:.1f}x", f"{least}x", f"{difference:.2f}"
            print_row(
                f"{case}, {size:,} cells", f"{goal:.0%}", *peer_columns, *our_columns, *ratios
            )
            if difference > 1.5:
                sys.exit("The values differ from the peer's by more than sampling explains.")


@in_a_folder
def cnn(folder, scale):
    import shap
    import torch

    from benchmarks.shapley_networks import two_convolutions
    from tests.small_cnn import trained

    store = landscape(folder, round(120 * scale), 7)
    patches, target = store["patches"].values, store["carbon"].values[:, None]
    net = trained(partial(two_convolutions, LAYERS), [patches], target, epochs=5)
    net.requires_grad_(False)
    torch.set_num_threads(CORES)

    def run(batch, samples, seed, cells):
        explainer = shap.GradientExplainer(net, torch.from_numpy(patches), batch_size=batch)
        values = explainer.shap_values(torch.from_numpy(cut(folder, 7, cells)), samples, rseed=seed)
        return values.sum(axis=(2, 3, 4))

    batch = min((32, 256), key=lambda own: timed(partial(run, own, 64, 0, np.arange(16)), 2)[0])
    peers = {"GradientExplainer": (partial(run, batch), [32, 64, 128, 256])}
    race("CNN of 7 x 7", 5, pi.Model(net, pi.Inputs(fill=0.0)), store, folder, "gradients", peers)


if __name__ == "__main__":
    run_cases(__doc__, [memory, overhead, cnn])
