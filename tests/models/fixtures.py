import numpy as np
import pandas as pd
import pytest


def _soil(seed, rows):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "slope": rng.uniform(0, 3, rows),
            "wet ness": rng.normal(size=rows),
            "C/N": rng.uniform(8, 20, rows),
            "noise": rng.normal(size=rows),
            "geology": rng.choice(["sand", "clay", "till"], rows),
            "farm": rng.integers(0, 8, rows),
        }
    )
    signal = table["slope"] ** 2 / 2 + table["wet ness"] + 2 * (table["geology"] == "clay")
    table["carbon"] = 5 + signal + 0.2 * table["farm"] + rng.normal(0, 0.3, rows)
    table["present"] = signal + rng.logistic(0, 0.6, rows) > 2
    grades = np.digitize(signal + rng.logistic(0, 0.5, rows), [1.2, 3])
    table["drainage"] = np.array(["poor", "fair", "good"])[grades]
    return table


@pytest.fixture
def train():
    return _soil(0, 300)


@pytest.fixture
def test():
    """Other rows, inside the range of the training ones so that splines reach them."""
    return _soil(1, 120).query("0.1 < slope < 2.9 and 8.5 < `C/N` < 19.5").reset_index(drop=True)
