"""A slow, plain account of the method, for the engine to be checked against."""

from contextlib import suppress

import numpy as np
import pandas as pd

import patchimp as pi
from patchimp._inputs.pool import Feed
from patchimp._routes.choice import find_shortcut
from patchimp._routes.route import Unsupported, Workload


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


def naive_loop(predict, data, swaps, donors):
    """(swap, draw, ...): `predict` of a copy in which rows hold their donors' values."""
    return np.array([[predict(swapped(data, swap, draw)) for draw in donors] for swap in swaps])


def swapped(data, swap, donors):
    """Of a table or a store, a swap names features; of a feed, it maps arguments to cells."""
    if isinstance(data, pd.DataFrame):
        copy = data.copy()
        for column in swap:
            copy[column] = data[column].iloc[donors].set_axis(data.index)
        return copy
    if isinstance(data, Feed):
        arguments = [argument.copy() for argument in data.arguments]
        for position, (channels, where) in swap.items():
            cells = np.moveaxis(arguments[position], data.channel_axes[position], 1)
            for channel in channels:
                band = cells[:, channel]
                band[:] = np.where(True if where is None else where, band[donors], band)
        return arguments
    store = data.compute().copy(deep=True)
    for name, array in store.data_vars.items():
        if array.dims[1:] not in [(), ("row", "col")]:
            along = "variable" if "variable" in array.dims else array.dims[1]
            chosen = np.isin(store.get(along.replace("channel", "feature"), store[along]), swap)
            cells = array.transpose("point", along, ...).values
            cells[:, chosen] = cells[donors][:, chosen]
        elif name in swap:
            store[name] = (array.dims, array.values[donors])
    return store


def naive_predictions(predict, store, result, model=0):
    """(feature, draw, scored point), swapping in the store itself and calling `predict(store)`."""
    donor = result["donor"].isel(model=model)
    donor = donor.isel(point=(donor[0] >= 0).values)
    scored = store.sel(point=donor["point"].values).compute()
    donors = [scored.indexes["point"].get_indexer(labels) for labels in donor.values]
    swaps = [[name] for name in result["feature"].values]
    return naive_loop(predict, scored, swaps, donors), scored


class Shortcut:
    """A model's shortcut with no engine and no probe, or None. It swaps each unit by default."""

    @classmethod
    def of(cls, adapter, *workload):
        self, workload = cls(), Workload(*workload)
        with suppress(Unsupported):
            self.route, self.swaps = find_shortcut(adapter, workload), workload.single_unit_swaps
            self.name = self.route and self.route.name
            return self.route and self

    def predict(self, feed, tick, swaps=None):
        return self.route.predict(feed, swaps or self.swaps, tick)


def naive_rise_in_rmse(predict, store, result, target, model=0):
    predictions, scored = naive_predictions(predict, store, result, model)
    observed = scored[target].values
    baseline = rmse(observed, predict(scored))
    return np.array([[rmse(observed, case) - baseline for case in draws] for draws in predictions])


def of(result, metric="rmse", model=0):
    """The (feature, draw) importances of one model."""
    return result["importance"].sel(metric=metric).isel(model=model).values
