"""The whole way from rasters to figures, with a model that needs only NumPy."""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import patchimp as pi
from patchimp._report.plots.canvas import new_figure

_RIDGE = 30.0


def run_demo(folder: Path) -> tuple[xr.Dataset, Figure]:
    """The result that ranks the layers, and a figure of that, a beeswarm and a map."""
    rasters, points = pi.datasets.landscape(folder)
    path = folder / "store.zarr"
    store = pi.extract(
        rasters,
        points,
        window=5,
        target="carbon",
        categorical=["geology"],
        out=path,
        overwrite=True,
    )
    click.echo(f"Wrote a synthetic landscape and its store of patches to {folder}\n")

    train = {"split": "train"}
    inputs = pi.Inputs([5]).fit(store, train)
    (patches,) = inputs.arrays(store, train)
    carbon = store["carbon"].values[store["split"].values == "train"]
    model = pi.Model(_fit_ridge(patches, np.log(carbon)), inputs, transform="log", train=train)
    result = pi.importance({"ridge": model}, store, out=folder / "importance.zarr", overwrite=True)
    shares = pi.importance(model, store, pi.Shapley())
    # A linear model's Shapley values are exact with any number of draws.
    maps = pi.map_attribution(model, store, rasters, pi.Shapley(draws=2), step=2)

    figure = new_figure(13, 4)
    left, middle, right = figure.subplots(1, 3)
    pi.plot(result, ax=left).set_title("What does the model rely on?")
    pi.plot(shares, ax=middle).set_title("Which way does each layer push?")
    pi.plot_map(maps, "dominant", ax=right).set_title("Which layer matters most where?")
    return result, figure


def _fit_ridge(patches: np.ndarray, target: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A linear model with a weight for every cell of every channel."""
    cells = patches.reshape(len(patches), -1).astype(float)
    centre, level = cells.mean(axis=0), target.mean()
    cells -= centre
    penalty = _RIDGE * np.eye(cells.shape[1])
    weights = np.linalg.solve(cells.T @ cells + penalty, cells.T @ (target - level))
    return lambda batch: level + (batch.reshape(len(batch), -1) - centre) @ weights
