"""A map of change beside shap and Captum, with each cell's past as its baseline.

    python -m benchmarks.map_change [CASE ...] [--scale 0.5] [--changed 4 12]

Times are CPU seconds on one thread. patchimp's is one whole call, with its reading and its check
of the error, and without applicability. A peer is handed its inputs, explains a sample of the cells
in large batches, and is scaled up to all of them. It treats the unchanged layers as one feature.
Captum gets as many orders as would give patchimp's error, or 5% if that is exact. The quickest
peer is shown. The last column is against a plain batched loop over every coalition, which also
gives the truth.
"""

import time
import warnings
from functools import partial
from math import ceil, factorial

import dask
import numpy as np
import pandas as pd
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import torch
import xarray as xr
from scipy.ndimage import gaussian_filter
from threadpoolctl import threadpool_limits
from torch import nn

import patchimp as pi
from benchmarks.timing import print_row, run_cases

LAYERS, POINTS = 30, 1000
GOAL = 0.05
PEER_CELLS, CELLS_WITH_TRUTH, PEER_ORDERS = 1024, 24, 8


def scenarios(side, changed):
    """Return the earlier and the later rasters, and a store of the earlier with a target."""
    random = np.random.default_rng(0)
    fields = gaussian_filter(random.normal(size=(2, LAYERS, side, side)), (0, 0, 2, 2))
    layers, shifts = (fields / fields.std()).astype(np.float32)
    shifts[:changed] = 1 + shifts[:changed] / 2
    shifts[changed:] = 0
    coords = {"y": -np.arange(side) - 0.5, "x": np.arange(side) + 0.5}
    earlier, later = (
        xr.Dataset({f"l{n:02}": (("y", "x"), layer) for n, layer in enumerate(values)}, coords)
        for values in (layers, layers + shifts)
    )
    rows, cols = random.integers(4, side - 4, (2, POINTS))
    drivers = layers[:16, rows, cols]
    target = np.tanh(drivers).sum(axis=0) + (drivers[0::2] * drivers[1::2]).sum(axis=0)
    points = pd.DataFrame({"x": coords["x"][cols], "y": coords["y"][rows], "target": target})
    return earlier.rio.write_crs(32633), later.rio.write_crs(32633), points


def boosted_trees(earlier, points):
    """Return a model, its inputs, its store, and a function that predicts a tensor."""
    from xgboost import XGBRegressor

    store = pi.extract(earlier, points, window=1, target="target")
    inputs = pi.Inputs([1], layout="table")
    model = XGBRegressor(n_estimators=300, max_depth=6, learning_rate=0.05, n_jobs=1)
    model.fit(np.asarray(inputs.arrays(store)[0]), store["target"].values)
    return model, inputs, store, lambda rows: torch.as_tensor(model.predict(rows.numpy()))


def cnn(earlier, points):
    torch.manual_seed(0)
    store = pi.extract(earlier, points, window=9, target="target")
    inputs = pi.Inputs([9]).fit(store)
    first = [nn.Conv2d(LAYERS, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*first, nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 1))
    patches = torch.as_tensor(inputs.arrays(store)[0])
    target = torch.as_tensor(store["target"].values, dtype=torch.float32)
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for batch in torch.randint(POINTS, (400, 64)):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(patches[batch])[:, 0], target[batch]).backward()
        optimiser.step()
    model.eval().requires_grad_(False)
    return model, inputs, store, lambda rows: model(rows)[:, 0]


MODELS = {fit.__name__: fit for fit in (boosted_trees, cnn)}


def cpu_seconds(function, *arguments, **options):
    """Return the CPU seconds that a call takes, and its value."""
    start = time.process_time()
    value = function(*arguments, **options)
    return time.process_time() - start, value


def by_every_coalition(predict, now, past, changed):
    """Return the exact (cell, changed layer) values, by a plain loop."""
    values = np.zeros((len(now), changed))
    for coalition in range(2**changed):
        is_later = np.array([coalition >> layer & 1 for layer in range(changed)], bool)
        mixed, later_layers = past.clone(), np.flatnonzero(is_later)
        mixed[:, later_layers] = now[:, later_layers]
        size = len(later_layers)
        gained = factorial(max(size - 1, 0)) * factorial(changed - size)
        lost = factorial(size) * factorial(max(changed - size - 1, 0))
        weights = np.where(is_later, gained, -lost) / factorial(changed)
        values += predict(mixed).numpy()[:, None] * weights
    return values


def by_captum(predict, now, past, changed):
    from captum.attr import ShapleyValueSampling

    feature_of_layer = torch.arange(LAYERS).clamp(max=changed)
    mask = feature_of_layer.reshape(1, LAYERS, *[1] * (now.ndim - 2))
    values = ShapleyValueSampling(predict).attribute(
        now, baselines=past, feature_mask=mask, n_samples=PEER_ORDERS
    )
    return values.reshape(len(now), LAYERS, -1)[:, :changed, 0].numpy()


def by_tree_explainer(explainer, now, past, changed):
    """Explain each cell against its own past, without reading the trees anew."""
    values = []
    for row, baseline in zip(now.numpy(), past.numpy(), strict=True):
        explainer.data = baseline[None]
        values.append(explainer.shap_values(row[None], check_additivity=False)[0, :changed])
    return np.array(values)


def race(fit, side, changed):
    """Return the columns of one row of the table."""
    earlier, later, points = scenarios(side, changed)
    model, inputs, store, predict = fit(earlier, points)
    call = pi.Model(model, inputs), store, later, pi.Shapley(error=GOAL)
    pi.map_attribution(*call, before=earlier, step=side)  # to import and compile
    seconds, maps = cpu_seconds(pi.map_attribution, *call, before=earlier, applicability=False)

    rows, cols = np.random.default_rng(1).integers(4, side - 4, (2, PEER_CELLS))
    places = pd.DataFrame({"x": later["x"].values[cols], "y": later["y"].values[rows]})
    window = store.sizes["row"]
    now, past = (
        torch.tensor(np.asarray(inputs.arrays(pi.extract(rasters, places, window=window))[0]))
        for rasters in (later, earlier)
    )
    known = slice(CELLS_WITH_TRUTH)
    truth = by_every_coalition(predict, now[known], past[known], changed)

    def error_of(values):
        return np.linalg.norm(values[known] - truth) / np.linalg.norm(truth)

    error = error_of(maps["attribution"].values[:changed, rows, cols].T)
    by_captum(predict, now[known], past[known], changed)
    sampling_seconds, sampled = cpu_seconds(by_captum, predict, now, past, changed)
    seconds_for_a_step = sampling_seconds / (PEER_ORDERS * (changed + 1))
    peer_goal = error if maps.attrs["error"] > 1e-4 else GOAL
    orders = ceil(PEER_ORDERS * (error_of(sampled) / peer_goal) ** 2)
    peers = {f"Captum, {orders} orders": seconds_for_a_step * orders * (changed + 1)}
    if fit is boosted_trees:
        import shap

        explainer = shap.TreeExplainer(model, past[:1].numpy())
        tree_seconds, exact = cpu_seconds(by_tree_explainer, explainer, now, past, changed)
        assert error_of(exact) < 1e-3
        peers["shap's TreeExplainer"] = tree_seconds
    peer = min(peers, key=peers.get)
    peer_seconds = peers[peer] * side**2 / PEER_CELLS
    ours = maps.attrs["method"].split(", ")[1], f"{error:.1%}", f"{seconds:.3g}"
    loop_seconds = seconds_for_a_step * 2**changed * side**2 / PEER_CELLS
    ratios = f"{peer_seconds / seconds:.1f}x", f"{loop_seconds / seconds:.1f}x"
    return *ours, peer, f"{peer_seconds:.3g}", *ratios


def report(name, scale, changed):
    """Print a model's row for each number of changed layers."""
    warnings.filterwarnings("ignore", category=pi.PatchimpWarning)
    torch.set_num_threads(1)
    with threadpool_limits(1), dask.config.set(scheduler="synchronous"):
        for count in changed:
            print_row(name.replace("_", " "), count, *race(MODELS[name], round(200 * scale), count))


if __name__ == "__main__":
    changed = {"nargs": "+", "type": int, "default": [4, 12], "help": f"of {LAYERS} layers"}
    our_columns = "patchimp", "error", "seconds"
    columns = "model", "changed", *our_columns, "peer", "seconds", "ratio", "to the loop"
    cases = {name: partial(report, name) for name in MODELS}
    run_cases(__doc__, cases, columns, options={"--changed": changed})
