"""Small real results to report on."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import patchimp as pi

FEATURES = ["clay", "slope", "noise"]
INPUTS = pi.Inputs(FEATURES, layout="table", fill=dict.fromkeys(FEATURES, 0.0))


def make_table(size=120, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(size, 3)), columns=FEATURES)
    signal = table["clay"] + 0.5 * table["slope"] + rng.normal(0, 0.3, size)
    return table.assign(
        carbon=np.exp(signal),
        ph=signal.where(np.arange(size) % 7 > 0),
        present=signal > 0,
        soil=np.array(["bog", "loam", "sand"])[np.digitize(signal, [-0.5, 0.5])],
        east=rng.uniform(0, 1000, size),
        north=rng.uniform(0, 1000, size),
        site=[f"site {number % 30}" for number in range(size)],
        fold=np.arange(size) % 3,
        area=rng.uniform(0.7, 1.3, size),
    )


def linear(slope=1.0, link=lambda signal: signal, **options):
    """A model that ignores `noise`."""
    return pi.Model(
        lambda rows: link(slope * rows["clay"].to_numpy() + 0.5 * rows["slope"].to_numpy()),
        INPUTS,
        **options,
    )


def binary(slope=1.0, **options):
    return linear(slope, lambda signal: expit(3 * signal), **options)


def three_classes(**options):
    return linear(link=lambda signal: softmax(np.outer(signal, [-3, 0, 3]), axis=1), **options)


@pytest.fixture(scope="session")
def store():
    return pi.from_table(make_table(), target="ph", x="east", y="north", crs="EPSG:32632")


@pytest.fixture(scope="session")
def result(store):
    return pi.importance({"a": linear(0.9), "b": linear(1.1)}, store, pi.Permutation(draws=3))


@pytest.fixture(scope="session")
def two_targets(store):
    model = linear(link=lambda signal: np.column_stack([signal, np.exp(signal.clip(-1, 1))]))
    return pi.importance(model, store, target=["ph", "carbon"])


@pytest.fixture(scope="session")
def in_sample(store):
    with pytest.warns(pi.PatchimpWarning):
        return pi.importance(linear(train={"fold": 0}, rows={"fold": [0, 1]}), store)


@pytest.fixture(scope="session")
def patch_store():
    patches = np.random.default_rng(0).normal(size=(80, 2, 5, 5)).astype(np.float32)
    return pi.from_arrays(patches, channels=["wet", "ndvi"], target=near_and_far(patches))


def near_and_far(patches):
    return patches[:, 0, 2, 2] + 0.3 * patches[:, 1, 0].sum(axis=1)


@pytest.fixture(autouse=True)
def close_figures():
    from matplotlib import pyplot

    yield
    pyplot.close("all")
