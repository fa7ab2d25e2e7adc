"""How often does `Refit` call a layer of noise needed, and how often does it find the driver?

    python -m simulations.refit_nulls [--samples N]

The target is the driver plus noise of half its spread, and three more layers are pure noise. Each
sample has new points and new seeds. A layer is called needed when its default 95% interval lies
above zero. Many scored points are the hard case, as a fit's luck then outweighs the sample's.
"""

import argparse
import sys
import warnings

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

import patchimp as pi
from benchmarks.timing import print_header, print_row

ESTIMATORS = {
    "forest of 10 trees": RandomForestRegressor(10, max_features="sqrt", min_samples_leaf=3),
    "network of 8 units": MLPRegressor(
        hidden_layer_sizes=[8], learning_rate_init=0.02, max_iter=30
    ),
}
NOISE = ["noise 1", "noise 2", "noise 3"]
TRAINING_POINTS = 200
SCORED_POINTS = 200, 3000
MOST_CALLED_NEEDED = 0.06


def verdicts(estimator, sample):
    """Return whether each layer is called needed, by the number of scored points and of draws."""
    random = np.random.default_rng(sample)
    size = TRAINING_POINTS + max(SCORED_POINTS)
    table = pd.DataFrame(random.normal(size=(size, 4)), columns=["driver", *NOISE])
    target = table["driver"] + random.normal(0, 0.5, size)
    train = np.arange(size) < TRAINING_POINTS
    fitted = clone(estimator).set_params(random_state=0).fit(table[train], target[train])
    method = pi.Refit(seed=3 * sample)
    result = pi.importance(pi.Model(fitted, train=train), table, method, target=target)

    is_needed = {}
    for points in SCORED_POINTS:
        for draws in (3, 1):
            part = result.isel(point=slice(points), draw=slice(draws))
            is_needed[points, draws] = pi.summary(part, ci=0.95)["ci_low"] > 0
    return pd.DataFrame(is_needed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=200)
    samples = parser.parse_args().samples
    warnings.simplefilter("ignore", ConvergenceWarning)

    print_header("model", "scored points", "noise", "noise, with one draw", "driver")
    worst = 0
    for name, estimator in ESTIMATORS.items():
        shares = sum(verdicts(estimator, sample).astype(int) for sample in range(samples)) / samples
        of_noise, of_driver = shares.loc[NOISE].mean(), shares.loc["driver"]
        for points in SCORED_POINTS:
            cells = of_noise[points, 3], of_noise[points, 1], of_driver[points, 3]
            print_row(name, f"{points:,}", *(f"{share:.1%}" for share in cells))
            worst = max(worst, of_noise[points, 3])
    if worst > MOST_CALLED_NEEDED:
        sys.exit(f"Noise was called needed in {worst:.1%} of the samples.")


if __name__ == "__main__":
    main()
