"""Does any imputer let hidimstat's CFI pass the ties that `Conditional` passes?

    python -m simulations.conditional_imputers [--samples N] [--points N] [--imputers NAME ...]

The tables are those of `simulations.conditional_nulls`. As CFI does, each imputer is fitted on the
scored rows and its residuals are shuffled. CFI's own p-value is about the shuffles alone, so a
feature is called important here when a t interval over the points lies above zero. Each entry is
how often that befell the proxy, and in brackets the driver.
"""

import argparse
import zlib

import numpy as np
from lightgbm import LGBMRegressor
from scipy.stats import ttest_1samp
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, SplineTransformer

from benchmarks.timing import print_header, print_row
from simulations.conditional_nulls import CURVED, Simulated

DRAWS = 5
IMPUTERS = {
    "linear": LinearRegression,
    "splines": lambda: make_pipeline(SplineTransformer(n_knots=7), Ridge(0.1)),
    "quadratic": lambda: make_pipeline(PolynomialFeatures(2), Ridge()),
    "neighbours": KNeighborsRegressor,
    "boosting": lambda: LGBMRegressor(n_jobs=1, verbose=-1),
    "forest": lambda: RandomForestRegressor(20, random_state=0),
    "extra trees": lambda: ExtraTreesRegressor(20, min_samples_leaf=3, random_state=0),
}


def is_called_important(sample, column, imputer, rng):
    """Say whether drawing one column anew raises the squared error beyond chance."""
    from hidimstat.samplers import ConditionalSampler

    patches = sample.store["patches"].values
    target = sample.store["target"].values
    table = patches[:, :, 0, 0]
    others = np.delete(table, column, axis=1)
    sampler = ConditionalSampler(imputer(), data_type="continuous")
    sampler.fit(others, table[:, column])

    errors = []
    for new_column in sampler.sample(others, table[:, column], DRAWS, rng):
        drawn = patches.copy()
        drawn[:, column, 0, 0] = new_column
        errors.append(np.square(sample.model(drawn) - target))
    rises = np.mean(errors, axis=0) - np.square(sample.model(patches) - target)
    return ttest_1samp(rises, 0, alternative="greater").pvalue < 0.025


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--points", type=int, default=300)
    parser.add_argument("--imputers", nargs="*", default=list(IMPUTERS), choices=list(IMPUTERS))
    options = parser.parse_args()
    ties = ["linear", *CURVED]
    print_header("imputer", *ties)
    for name in options.imputers:
        entries = []
        for tie in ties:
            rng = np.random.default_rng(zlib.crc32(tie.encode()))
            case = Simulated(tie, points=options.points, window=1)
            verdicts = []
            for _ in range(options.samples):
                sample = case.draw(rng)
                verdicts.append(
                    [is_called_important(sample, c, IMPUTERS[name], rng) for c in (0, 1)]
                )
            driver, proxy = np.mean(verdicts, axis=0)
            entries.append(f"{proxy:.0%} ({driver:.0%})")
        print_row(name, *entries)


if __name__ == "__main__":
    main()
