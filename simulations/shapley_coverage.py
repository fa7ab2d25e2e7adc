"""How often do 95% intervals from the standard errors cover the enumerated Shapley values?

    python -m simulations.shapley_coverage [--runs 100] [--draws 8]

Each case fixes a model and its points, enumerates every coalition and donor, and then runs
`Shapley` with many seeds. The rankings' intervals are made as docs/results.md says. Features that
the model does not use are left out, as their values are exactly 0.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.stats import t
from sklearn.ensemble import RandomForestRegressor

import patchimp as pi
from benchmarks.timing import print_header, print_row
from tests.methods.shapley.enumeration import enumerated

NAMES = list("abcdefgh")
POINTS = 120


def formula(x):
    a, b, c, d, e, f, g, h = np.asarray(x).T
    return a + np.tanh(b + c - d) + 0.5 * np.tanh(a) * e + np.maximum(f, g) + 0.2 * np.sin(h + a)


def sample(rng, size=POINTS, rows_in_profile=1):
    """Correlated covariates. In a profile only the last, its depth, differs between the rows."""
    sites = size // rows_in_profile
    x = (rng.normal(size=(sites, 8)) + 0.7 * rng.normal(size=(sites, 1))).repeat(rows_in_profile, 0)
    x[:, -1] = rng.normal(size=size)
    table = pd.DataFrame(x, columns=NAMES).assign(carbon=formula(x) + 0.5 * rng.normal(size=size))
    return table.assign(x=np.arange(size) // rows_in_profile, y=0.0, weight=1.0)


def cases(rng):
    train = sample(rng, 500)
    forest = RandomForestRegressor(20, max_depth=8, max_features=3, random_state=0)
    forest.fit(train[NAMES].to_numpy(), train["carbon"])
    weights = rng.lognormal(0, 1, POINTS)
    return {
        "a function": (formula, sample(rng)),
        "with weights": (formula, sample(rng).assign(weight=weights)),
        "profiles of 5 rows": (formula, sample(rng, rows_in_profile=5)),
        "profiles and weights": (formula, sample(rng, rows_in_profile=5).assign(weight=weights)),
        "a random forest": (forest, sample(rng)),
    }


def coverage(model, table, runs, draws):
    """Return how often intervals cover the points' values, their mean size, and SAGE."""
    x, weights = table[NAMES].to_numpy(), table["weight"] / table["weight"].sum()
    values, sage = enumerated(getattr(model, "predict", model), x, table["carbon"].values)
    values, sage = values[..., 0], sage[..., 0]  # of the one output
    truths = {"absolute_attribution": np.abs(values) @ weights, "sage": sage @ weights}
    store = pi.from_table(table, x="x", y="y")
    model = pi.Model(model, pi.Inputs(NAMES, layout="table"))
    covered = []
    for seed in range(runs):
        method = pi.Shapley(draws=draws, seed=seed)
        options = {"target": "carbon", "weights": "weight", "accelerate": False}
        result = pi.importance(model, store, method, **options, progress=False).isel(model=0)
        misses = np.abs(result["attribution"] - values) / result["attribution_se"]
        covered.append([(misses <= t.ppf(0.975, 2 * draws - 2)).values.mean()])
        for name, truth in truths.items():
            by_draw = result[name].values @ weights.values
            standard = by_draw.std(axis=1, ddof=1) / np.sqrt(draws)
            misses = np.abs(by_draw.mean(axis=1) - truth) / standard
            covered[-1].append(np.mean(misses <= t.ppf(0.975, draws - 1)))
    return np.mean(covered, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--draws", type=int, default=8)
    options = parser.parse_args()
    print_header("case", "a point's value", "mean absolute value", "SAGE")
    for name, case in cases(np.random.default_rng(0)).items():
        print_row(name, *(f"{share:.1%}" for share in coverage(*case, options.runs, options.draws)))


if __name__ == "__main__":
    main()
