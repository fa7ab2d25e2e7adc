"""A slow, plain account of the method, for the engine to be checked against."""

import numpy as np
import pandas as pd

import patchimp as pi


def field(points=60, channels=("a", "b", "c"), window=5, seed=0, **columns):
    """A store whose target is `driver` plus a little noise."""
    random = np.random.default_rng(seed)
    patches = random.normal(size=(points, len(channels), window, window)).astype("float32")
    table = pd.DataFrame({"soc": driver(patches) + 0.1 * random.normal(size=points), **columns})
    x, y = random.uniform(0, 100, (2, points))
    return pi.from_arrays(patches, channels=channels, points=table, target="soc", x=x, y=y)


def driver(patches):
    """Reads the first channel's mean and the second's centre, and no other."""
    centre = patches.shape[-1] // 2
    return 5 * patches[:, 0].mean(axis=(1, 2)) + np.tanh(patches[:, 1, centre, centre])


def ccc(observed, predicted):
    covariance = np.cov(observed, predicted, bias=True)
    bias = observed.mean() - predicted.mean()
    return 2 * covariance[0, 1] / (covariance[0, 0] + covariance[1, 1] + bias**2)


def rmse(observed, predicted):
    return np.sqrt(np.mean((observed - predicted) ** 2))


def naive_predictions(predict, store, result, model=0):
    """(feature, draw, scored point), swapping in the store itself and calling `predict(store)`."""
    donor = result["donor"].isel(model=model)
    donor = donor.isel(point=(donor[0] >= 0).values)
    own = store.sel(point=donor["point"].values).compute()
    cube = []
    for feature in result["feature"].values:
        for labels in donor.values:
            given, swapped = store.sel(point=labels).compute(), own.copy(deep=True)
            for name, array in swapped.data_vars.items():
                if array.ndim > 1:
                    dimension = array.dims[1]
                    features = store.get(dimension.replace("channel", "feature"), store[dimension])
                    chosen = features.values == feature
                    array.values[:, chosen] = given[name].values[:, chosen]
                elif name == feature:
                    swapped[name] = ("point", given[name].values)
            cube.append(predict(swapped))
    return np.reshape(cube, (-1, len(donor), *np.shape(cube)[1:])), own


def naive_rise_in_rmse(predict, store, result, target, model=0):
    cube, own = naive_predictions(predict, store, result, model)
    observed = own[target].values
    baseline = rmse(observed, predict(own))
    return np.array([[rmse(observed, case) - baseline for case in draws] for draws in cube])


def of(result, metric="rmse", model=0):
    """The (feature, draw) importances of one model."""
    return result["importance"].sel(metric=metric).isel(model=model).values
