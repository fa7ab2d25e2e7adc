"""Is a default map's stated error its true one, and does it meet the goal?

    python -m simulations.map_error [--models NAME ...] [--seeds 4] [--cells 200] [--vindum FOLDER]

Each model is mapped with several seeds. The true values, at a random sample of the map's cells,
come from a plain loop over the model's own `predict`: it walks both ways between each cell and
every background point, in an order drawn anew for each point. That is done twice, so that the
noise of those orders cancels. The last two columns are the cells that name a dominant layer, and
those in which two seeds both name one and differ. Without Vindum's folder, only simulated layers
are used.
"""

import argparse
import os
import sys
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import xarray as xr
from scipy.ndimage import gaussian_filter

import patchimp as pi
from benchmarks.timing import print_header, print_row

VINDUM = Path(os.environ.get("PATCHIMP_DATA", Path(__file__).parents[2] / "shared/data"), "vindum")
WINDOW = 3
BACKGROUND_POINTS = 140
GAM_LAYERS = 6
SMALLEST_SEEN = 0.01  # the true error that the loop's own noise would hide
GOAL = pi.Shapley().error


def correlated_layers():
    """Return 20 smooth layers that are correlated by 0.5, a store of them, and a map's step."""
    random = np.random.default_rng(0)
    fields = gaussian_filter(random.normal(size=(21, 120, 120)), (0, 2, 2))
    fields /= fields.std()
    layers = (fields[0] + fields[1:]) / np.sqrt(2)
    coords = {"y": -np.arange(120) - 0.5, "x": np.arange(120) + 0.5}
    named = {f"layer_{number:02}": (("y", "x"), layer) for number, layer in enumerate(layers)}
    rasters = xr.Dataset(named, coords).rio.write_crs(32633)
    rows, cols = random.integers(1, 119, (2, 600))
    a, b, c, d = layers[:4, rows, cols]
    target = a + np.tanh(2 * b) + a * c + (d > 0.5) + 0.7 * random.normal(size=len(rows))
    points = pd.DataFrame({"x": coords["x"][cols], "y": coords["y"][rows], "target": target})
    return rasters, pi.extract(rasters, points, window=WINDOW, target="target"), 3


def vindum_layers(folder):
    """Return the same for the 19 layers of a Danish field, with the log of its organic matter."""
    points = pd.read_csv(folder / "Vindum_SOM.csv").rename(columns={"logSOM": "target"})
    store = pi.extract(folder / "cov", points, window=WINDOW, target="target", x="UTMX", y="UTMY")
    return folder / "cov", store, 5


def table_inputs(store, layer_count=None):
    channels = list(store["channel"].values[:layer_count])
    return pi.Inputs([1], channels=channels, layout="table").fit(store)


def forest(store):
    """Return a fitted model, its inputs, and a function that predicts an array of them."""
    from sklearn.ensemble import RandomForestRegressor

    inputs = table_inputs(store)
    model = RandomForestRegressor(50, max_features=0.3, random_state=0)
    model.fit(np.asarray(inputs.arrays(store)[0]), store["target"])
    return model, inputs, model.predict


def boosted_classifier(store):
    from lightgbm import LGBMClassifier

    inputs = table_inputs(store)
    model = LGBMClassifier(n_estimators=100, n_jobs=1, verbose=-1, random_state=0)
    model.fit(np.asarray(inputs.arrays(store)[0]), store["is_high"].values)
    return model, inputs, lambda rows: model.predict_proba(rows)[:, 1]


def gam(store):
    from pygam import LogisticGAM

    inputs = table_inputs(store, GAM_LAYERS)
    model = LogisticGAM(n_splines=6)
    model.fit(np.asarray(inputs.arrays(store)[0]), store["is_high"].values)
    return model, inputs, model.predict_proba


def cnn(store):
    import torch
    from torch import nn

    torch.manual_seed(0)
    inputs = pi.Inputs([WINDOW]).fit(store)
    patches = torch.as_tensor(inputs.arrays(store)[0])
    target = torch.as_tensor(store["target"].values, dtype=torch.float32)
    layers = [nn.Conv2d(patches.shape[1], 16, 2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 32)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(patches)[:, 0], target).backward()
        optimiser.step()
    model.eval().requires_grad_(False)
    return model, inputs, lambda rows: model(torch.as_tensor(rows)).numpy()[:, 0]


MODELS = {fit.__name__: fit for fit in (forest, boosted_classifier, gam, cnn)}


def true_values(predict, cells, background, seed):
    """Return the (layer, cell) Shapley values of some cells' inputs, by walking."""
    random = np.random.default_rng(seed)
    layer_count = cells.shape[1]
    values = np.zeros((layer_count, len(cells)))
    for point in background:
        order = random.permutation(layer_count)
        for way in (order, order[::-1]):
            steps = np.broadcast_to(point, (layer_count + 1, *cells.shape)).copy()
            for step, layer in enumerate(way):
                steps[step + 1 :, :, layer] = cells[:, layer]
            predicted = predict(steps.reshape(-1, *point.shape)).reshape(layer_count + 1, -1)
            values[way] += np.diff(predicted, axis=0)
    return values / (2 * len(background))


def check(fit, rasters, store, step, seeds, cell_count):
    """Return the columns of one model's row in the table, and whether it passed."""
    store = store.assign(is_high=store["target"] > store["target"].median())
    model, inputs, predict = fit(store)
    rows = np.arange(BACKGROUND_POINTS) * (store.sizes["point"] // BACKGROUND_POINTS)
    target = "is_high" if fit in (boosted_classifier, gam) else "target"
    call = {"rasters": rasters, "rows": rows, "step": step, "target": target}
    maps = [
        pi.map_attribution(pi.Model(model, inputs), store, method=pi.Shapley(seed=seed), **call)
        for seed in range(seeds)
    ]
    by_cell = [
        seeded.stack(cell=["y", "x"]).dropna("cell", subset=["prediction"]) for seeded in maps
    ]
    sample = np.random.default_rng(0).choice(by_cell[0].sizes["cell"], cell_count, replace=False)
    places = pd.DataFrame({axis: by_cell[0][axis].values[sample] for axis in "xy"})
    cells = np.asarray(inputs.arrays(pi.extract(rasters, places, window=WINDOW))[0])
    background = np.asarray(inputs.arrays(store)[0])[rows]
    truth, again = (true_values(predict, cells, background, seed) for seed in (1, 2))

    values = np.array([seeded["attribution"].values[:, sample] for seeded in by_cell])
    squares = np.sum((values - truth) * (values - again), axis=(1, 2))
    true_errors = np.sqrt(squares.clip(min=0) / np.sum(truth * again))
    stated_errors = np.array([seeded.attrs["error"] for seeded in maps])
    ratios = stated_errors.clip(min=SMALLEST_SEEN) / true_errors.clip(min=SMALLEST_SEEN)
    dominant = np.array([seeded["dominant"].values for seeded in by_cell])
    gaps = np.array([first - second for first, second in combinations(dominant, 2)])
    differing = np.mean(gaps[~np.isnan(gaps)] != 0)
    columns = [
        ", ".join(seeded.attrs["method"].split(", ")[1].removesuffix(" draws") for seeded in maps),
        f"{true_errors.min():.1%} to {true_errors.max():.1%}",
        f"{ratios.min():.2f} to {ratios.max():.2f}",
        f"{np.mean(~np.isnan(dominant)):.0%}",
        f"{differing:.1%}",
    ]
    is_honest = ratios.min() > 1 / 1.5 and ratios.max() < 1.5
    return columns, is_honest and true_errors.max() < GOAL and differing < 0.03


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--cells", type=int, default=200, help="at which the truth is found")
    parser.add_argument("--vindum", type=Path, default=VINDUM)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "X .* feature names")

    landscapes = {"correlated": correlated_layers()}
    if options.vindum.exists():
        landscapes["Vindum"] = vindum_layers(options.vindum)
    print_header("layers", "model", "draws", "true error", "stated / true", "named", "differ")
    failed = []
    for landscape, (rasters, store, step) in landscapes.items():
        for name in options.models:
            columns, passed = check(
                MODELS[name], rasters, store, step, options.seeds, options.cells
            )
            print_row(landscape, name.replace("_", " "), *columns)
            if not passed:
                failed.append(f"{name} on {landscape}")
    if failed:
        sys.exit(f"These miss a target: {', '.join(failed)}")


if __name__ == "__main__":
    main()
