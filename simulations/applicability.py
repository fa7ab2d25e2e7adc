"""Does the dissimilarity index find a map's worst errors?

    python -m simulations.applicability [--landscapes 8]

A forest and a small CNN are fitted to noisy points of simulated landscapes, and their maps are
compared with the known truth. The AUC is the chance that a cell among the worst tenth of the errors
has a larger index than another cell.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import xarray as xr
from scipy.ndimage import gaussian_filter, uniform_filter
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import roc_auc_score

import patchimp as pi
from benchmarks.timing import print_header, print_row

SIDE, LAYERS, POINTS, WINDOW = 160, 12, 400, 5
PLOTS, PLOT_RADIUS = 20, 6  # of a clustered sample; the radius is in cells
NOISE = 0.3  # of the observations, as a share of the truth's standard deviation
GOAL = 0.7
QUICK = pi.Shapley(draws=2)


def correlated_layers(rng, count, side):
    """Return (layer, row, col) fields that vary at two scales, and share half of their variance."""
    fields = np.zeros((count + 4, side, side))
    for scale in (2, 10):
        fields += scale * gaussian_filter(rng.standard_normal(fields.shape), scale, axes=(1, 2))
    layers = fields[4:] + np.tensordot(rng.standard_normal((count, 4)) / 2, fields[:4], 1)
    layers -= layers.mean(axis=(1, 2), keepdims=True)
    return (layers / layers.std(axis=(1, 2), keepdims=True)).astype(np.float32)


def as_rasters(layers):
    metres = 10.0 * np.arange(layers.shape[1])
    variables = {f"layer_{number}": (("y", "x"), cells) for number, cells in enumerate(layers)}
    return xr.Dataset(variables, {"y": 6e6 - metres, "x": 5e5 + metres}).rio.write_crs(32632)


def store_at(rasters, rows, cols, target, window):
    points = pd.DataFrame({"x": rasters["x"][cols], "y": rasters["y"][rows], "carbon": target})
    return pi.extract(rasters, points.drop_duplicates(["x", "y"]), window=window, target="carbon")


def simulation(seed, is_clustered):
    """Return rasters, the true target in each cell, and a store of noisy points."""
    rng = np.random.default_rng(seed)
    layers = correlated_layers(rng, LAYERS, SIDE)
    around = uniform_filter(layers, WINDOW, axes=(1, 2))
    truth = around[0] + np.sin(1.5 * layers[1]) + 0.5 * layers[2] * around[3] + 0.3 * layers[4] ** 2
    margin = WINDOW // 2
    if is_clustered:
        plots = rng.integers(margin + PLOT_RADIUS, SIDE - margin - PLOT_RADIUS, (2, PLOTS))
        steps = rng.integers(-PLOT_RADIUS, PLOT_RADIUS + 1, (2, POINTS))
        rows, cols = plots.repeat(POINTS // PLOTS, axis=1) + steps
    else:
        rows, cols = rng.integers(margin, SIDE - margin, (2, POINTS))
    rasters = as_rasters(layers)
    observed = rng.normal(truth[rows, cols], NOISE * truth.std())
    truth = rasters["layer_0"].copy(data=truth)
    return rasters, truth, store_at(rasters, rows, cols, observed, WINDOW)


def forest(store):
    inputs = pi.Inputs([1, WINDOW], layout="table").fit(store)
    trees = RandomForestRegressor(50, min_samples_leaf=3, max_features=0.33, random_state=0)
    return pi.Model(trees.fit(*inputs.arrays(store), store["carbon"]), inputs), QUICK


def cnn(store):
    from tests.small_cnn import TwoWindows, trained

    inputs = pi.Inputs([3, WINDOW]).fit(store)
    target = store["carbon"].values.astype(np.float32)[:, None]
    net = trained(lambda: TwoWindows(LAYERS), inputs.arrays(store), target, epochs=40)
    return pi.Model(net, inputs), pi.Shapley(draws=2, estimator="gradients")


def scores(fit, seed, is_clustered):
    """Return the AUC, the share of cells not applicable, and their RMSE over that of the rest."""
    rasters, truth, store = simulation(seed, is_clustered)
    model, method = fit(store)
    maps = pi.map_attribution(model, store, rasters, method, step=3)
    maps = maps.isel(y=slice(1, -1), x=slice(1, -1))  # whose patches are whole
    errors = np.abs(maps["prediction"] - truth).values.ravel()
    auc = roc_auc_score(errors > np.quantile(errors, 0.9), maps["dissimilarity"].values.ravel())
    is_inside = maps["applicable"].values.ravel()
    squares = pd.Series(errors**2)
    return (
        auc,
        1 - is_inside.mean(),
        np.sqrt(squares[~is_inside].mean() / squares[is_inside].mean()),
    )


def errors(landscapes):
    print_header("model", "points", "AUC", "its range", "goal", "outside", "RMSE outside / inside")
    for fit in (forest, cnn):
        for is_clustered in (True, False):
            aucs, outside, ratios = np.transpose(
                [scores(fit, seed, is_clustered) for seed in range(landscapes)]
            )
            print_row(
                fit.__name__,
                f"in {PLOTS} plots" if is_clustered else "at random",
                f"{aucs.mean():.2f}",
                f"{aucs.min():.2f} to {aucs.max():.2f}",
                GOAL,
                f"{outside.mean():.1%}",
                f"{np.nanmedian(ratios):.1f}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--landscapes", type=int, default=8)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The gradients")  # no attribution is used here
    errors(options.landscapes)
