"""The whole way from rasters to a result, with a model that needs only NumPy."""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import xarray as xr

import patchimp as pi

_RIDGE = 30.0


def run_demo(folder: Path) -> xr.Dataset:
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
    return pi.importance({"ridge": model}, store, out=folder / "importance.zarr", overwrite=True)


def _fit_ridge(patches: np.ndarray, target: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A linear model with a weight for every cell of every channel."""
    cells = patches.reshape(len(patches), -1).astype(float)
    centre, level = cells.mean(axis=0), target.mean()
    cells -= centre
    penalty = _RIDGE * np.eye(cells.shape[1])
    weights = np.linalg.solve(cells.T @ cells + penalty, cells.T @ (target - level))
    return lambda batch: level + (batch.reshape(len(batch), -1) - centre) @ weights
