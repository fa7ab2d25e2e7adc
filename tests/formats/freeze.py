"""Write the archive of a release: a store, its `Inputs`, and a result of every method.

    python -m tests.formats.freeze tests/formats/release_VERSION.zip

Run it once for each release, and commit the file. Beside each Dataset, the archive holds a hash of
every variable as that release read it, and beside each result the table that it made.
"""

import hashlib
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import rioxarray  # noqa: F401
import xarray as xr

import patchimp as pi

SIDE = 12  # of the rasters, in cells
N_POINTS = 48


def contents(dataset):
    """Give each variable's dimensions and a hash of its values, and the attributes."""
    variables = {}
    for name, variable in dataset.variables.items():
        values = np.asarray(variable.values)
        if values.dtype.kind in "biuf":
            text = [repr(number) for number in values.ravel().tolist()]
        else:
            text = ["" if pd.isna(value) else str(value) for value in values.ravel().tolist()]
        digest = hashlib.sha256(json.dumps([values.shape, text]).encode()).hexdigest()[:16]
        variables[name] = [list(variable.dims), digest]
    attributes = {name: str(value) for name, value in dataset.attrs.items()}
    return {"variables": variables, "attributes": attributes}


def landscape():
    """Return small rasters, and points on them with two quantities, a class and two folds."""
    random = np.random.default_rng(0)
    height, wetness = random.normal(size=(2, SIDE, SIDE))
    rock = random.choice([10, 20], (SIDE, SIDE))
    layers = {"height": height, "wetness": wetness, "rock": rock}
    centres = 5.0 + 10 * np.arange(SIDE)
    rasters = xr.Dataset(
        {name: (("y", "x"), cells) for name, cells in layers.items()},
        {"x": centres, "y": centres[::-1]},
    )
    inner_cells = random.choice((SIDE - 2) ** 2, N_POINTS, replace=False)
    rows, cols = 1 + np.array(np.divmod(inner_cells, SIDE - 2))
    carbon = 2 * height[rows, cols] + wetness[rows, cols] + random.normal(0, 0.3, N_POINTS)
    points = pd.DataFrame(
        {
            "x": centres[cols],
            "y": centres[::-1][rows],
            "carbon": carbon,
            "clay": wetness[rows, cols] + random.normal(0, 0.3, N_POINTS),
            "soil": pd.cut(carbon, [-np.inf, -1, 1, np.inf], labels=["sand", "loam", "peat"]),
            "fold": (cols >= SIDE // 2).astype(int),
        }
    )
    return rasters.rio.write_crs("EPSG:32632"), points


def calls(store, table_inputs, patch_inputs):
    """Return the arguments of `importance` for each result, by its name."""
    import torch
    from sklearn.linear_model import LinearRegression, LogisticRegression
    from sklearn.tree import DecisionTreeRegressor

    def fitted(estimator, target, train):
        estimator.fit(*table_inputs.arrays(store, train), np.asarray(target)[train])
        return pi.Model(estimator, table_inputs, train=train)

    in_west = store["fold"].values == 0
    folds = [fitted(LinearRegression(), store["carbon"], train) for train in (in_west, ~in_west)]
    classifier = fitted(LogisticRegression(), store["soil"], in_west)
    both_targets = np.column_stack([store["carbon"], store["clay"]])
    two_outputs = fitted(LinearRegression(), both_targets, in_west)
    tree = fitted(DecisionTreeRegressor(max_depth=3, random_state=0), store["carbon"], in_west)
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(4, 2, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(2, 1)
    network = pi.Model(torch.nn.Sequential(*layers), patch_inputs)

    return {
        "permutation": (folds[0], pi.Permutation(draws=2), {}),
        "permutation_folds": (folds, pi.Permutation(draws=2), {}),
        "permutation_classes": (classifier, pi.Permutation(draws=2), {"target": "soil"}),
        "permutation_targets": (
            two_outputs,
            pi.Permutation(draws=2),
            {"target": ["carbon", "clay"]},
        ),
        "context": (network, pi.Context(draws=2), {}),
        "conditional": (folds[0], pi.Conditional(draws=2), {}),
        "refit": (folds[0], pi.Refit(draws=2), {}),
        "shapley": (folds[0], pi.Shapley(draws=4), {}),
        "shapley_folds": (folds, pi.Shapley(draws=4), {}),
        "shapley_classes": (classifier, pi.Shapley(draws=4), {"target": "soil"}),
        "shapley_gradients": (network, pi.Shapley(draws=4, estimator="gradients"), {}),
        "effects": (folds[0], pi.Effects(bins=4), {}),
        "effects_folds": (folds, pi.Effects(bins=4), {}),
        "partial_dependence": (folds, pi.Effects(bins=4, kind="partial"), {}),
        "refit_only": (folds[0], pi.Refit(only=True), {}),
        "selection": (folds, pi.Selection(), {}),
        "interactions": (network, pi.Interactions(draws=2), {}),
        "shapley_trees": (tree, pi.Shapley(), {}),
    }


def write(folder):
    """Write all the files into a folder."""
    rasters, points = landscape()
    store = pi.extract(
        rasters, points, window=3, target="carbon", categorical=["rock"], out=folder / "store.zarr"
    )
    table_inputs = pi.Inputs([1], layout="table").fit(store)
    patch_inputs = pi.Inputs([3]).fit(store)
    table_inputs.save(folder / "table_inputs.json")
    patch_inputs.save(folder / "patch_inputs.json")
    (table,), (patches,) = table_inputs.arrays(store), patch_inputs.arrays(store)
    np.savez_compressed(folder / "arrays.npz", table_inputs=table, patch_inputs=patches)

    datasets = {"store.zarr": store}
    by_name = calls(store, table_inputs, patch_inputs)
    for name, (models, method, options) in by_name.items():
        result = pi.importance(models, store, method, out=folder / f"{name}.zarr", **options)
        pi.summary(result).reset_index().to_csv(folder / f"{name}.csv", index=False)
        datasets[f"{name}.zarr"] = result
    for name, of_result in {"map": "shapley_folds", "map_classes": "shapley_classes"}.items():
        models, method, options = by_name[of_result]
        out = folder / f"{name}.zarr"
        datasets[out.name] = pi.map_attribution(models, store, rasters, method, out=out, **options)
    wetter = {"wetness": rasters["wetness"] + 1}
    out = folder / "map_of_change.zarr"
    datasets[out.name] = pi.map_attribution(
        by_name["shapley"][0], store, wetter, before=rasters, out=out
    )
    for name in ("shapley", "map"):
        datasets[f"{name}.zarr"].compute().to_netcdf(folder / f"{name}.nc")
        datasets[f"{name}.nc"] = pi.open_result(folder / f"{name}.nc")

    described = {name: contents(dataset) for name, dataset in datasets.items()}
    (folder / "contents.json").write_text(json.dumps(described))


if __name__ == "__main__":
    archive = Path(sys.argv[1])
    if archive.exists():
        sys.exit(f"{archive} exists, and a release's archive is never written again.")
    warnings.simplefilter("ignore", pi.PatchimpWarning)  # the network is not trained
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        shutil.make_archive(archive.with_suffix(""), "zip", scratch)
