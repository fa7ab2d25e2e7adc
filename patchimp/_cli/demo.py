"""The whole way from rasters to figures, with a model that needs only NumPy."""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import patchimp as pi
from patchimp._report.plots.canvas import new_figure

_RIDGE_PENALTY = 30.0


def run_demo(folder: Path) -> tuple[xr.Dataset, Figure]:
    """Return the result that ranks the layers, and one figure: ranking, beeswarm and map."""
    rasters, points = pi.datasets.landscape(folder)
    store_path = folder / "store.zarr"
    store = pi.extract(
        rasters,
        points,
        window=5,
        target="carbon",
        categorical=["geology"],
        out=store_path,
        overwrite=True,
    )
    click.echo(f"Wrote a synthetic landscape and its store of patches to {folder}\n")

    train = {"split": "train"}
    inputs = pi.Inputs([5]).fit(store, train)
    (patches,) = inputs.arrays(store, train)
    carbon = store["carbon"].values[store["split"].values == "train"]
    model = pi.Model(_fit_ridge(patches, np.log(carbon)), inputs, transform="log", train=train)
    result = pi.importance({"ridge": model}, store, out=folder / "importance.zarr", overwrite=True)
    attribution = pi.importance(model, store, pi.Shapley())
    # A linear model's Shapley values are exact with any number of draws.
    maps = pi.map_attribution(model, store, rasters, pi.Shapley(draws=2), step=2)

    figure = new_figure(13, 4)
    left, middle, right = figure.subplots(1, 3)
    pi.plot(result, ax=left).set_title("What does the model rely on?")
    pi.plot(attribution, ax=middle).set_title("Which way does each layer push?")
    pi.plot_map(maps, "dominant", ax=right).set_title("Which layer matters most where?")
    return result, figure


def _fit_ridge(patches: np.ndarray, target: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a linear model with a weight for every cell of every channel, and return its function."""
    cells = patches.reshape(len(patches), -1).astype(float)
    mean_cells, mean_target = cells.mean(axis=0), target.mean()
    centred = cells - mean_cells
    penalty = _RIDGE_PENALTY * np.eye(cells.shape[1])
    weights = np.linalg.solve(centred.T @ centred + penalty, centred.T @ (target - mean_target))

    def predict(batch: np.ndarray) -> np.ndarray:
        return mean_target + (batch.reshape(len(batch), -1) - mean_cells) @ weights

    return predict
