"""How often do `summary`'s 95% intervals cover a population's ranking of Shapley values?

    python -m simulations.shapley_intervals [--samples 200]

Each case draws many samples of 300 points for fixed models. The population's values come from one
run on 100,000 points. The features are a rare class, a skewed layer, and two that act together.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import patchimp as pi
from benchmarks.timing import print_header, print_row

FEATURES = ["rare", "skewed", "a", "b"]
CASES = {
    "independent": {},
    "35 clusters": {"clusters": 35},
    "weights": {"weighted": True},
    "5 folds": {"folds": 5},
    "two classes, logits": {"classes": True},
}


def formula(rows, strength=1.0):
    rare, skewed, a, b = (rows[name].to_numpy() for name in FEATURES)
    return 2 * rare + strength * (0.7 * skewed + a) + np.tanh(a * b) - 1


def run(rng, size, clusters=None, weighted=False, folds=1, classes=False):
    """Explain two models on one sample. A cluster shares half of each layer's variance."""
    site = np.arange(size) % (clusters if clusters and size < 1000 else size)
    normal = (rng.normal(size=(size, 5))[site] + rng.normal(size=(size, 5))) / np.sqrt(2)
    table = pd.DataFrame(normal[:, :4], columns=FEATURES)
    table = table.assign(rare=(table["rare"] > 1.2) * 1.0, skewed=np.exp(table["skewed"] / 2))
    signal = formula(table)
    table["value"] = rng.random(size) < expit(signal) if classes else signal + normal[:, 4]
    table[["east", "north"]] = rng.random((size, 2))[site] + rng.normal(0, 0.002, (size, 2))
    table["weight"] = rng.uniform(0.2, 1.8, size) if weighted else 1.0
    inputs = pi.Inputs(FEATURES, layout="table")
    models = {
        name: [
            pi.Model(
                lambda rows, strength=strength: formula(rows, strength),
                inputs,
                transform="logits" if classes else None,
                rows=np.arange(size) % folds == fold,
            )
            for fold in range(folds)
        ]
        for name, strength in (("first", 1.0), ("second", 0.6))
    }
    store = pi.from_table(table, target="value", x="east", y="north")
    return pi.importance(models, store, pi.Shapley(seed=rng.integers(1 << 30)), weights="weight")


def reports(result, ci):
    """Yield each report's name, and its table with (value, low, high) columns."""
    first = result.isel(model=result["family"].values == "first")
    for metric in (
        "attribution",
        "mse" if result.attrs["target_kind"] == "continuous" else "brier",
    ):
        name, options = "size" if metric == "attribution" else "SAGE", {"metric": metric, "ci": ci}
        yield name, pi.summary(first, **options)
        yield f"{name} by a > 0", pi.summary(first, by=first["a"] > 0, **options)
        table = pi.compare(result, **options)
        table = table.rename(columns=lambda column: column.removesuffix("_second"))
        yield f"{name}, compare", table.assign(importance=table["second"] - table["first"])


def coverage(samples, population=100_000, **case):
    """Return the coverage by report and feature. A difference that is exactly 0 is left out."""
    rng = np.random.default_rng(0)
    truth = dict(reports(run(rng, population, **case), None))
    hits = {}
    for _ in range(samples):
        for name, table in reports(run(rng, 300, **case), 0.95):
            true = truth[name]["importance"].reindex(table.index)
            covered = true.between(table["ci_low"], table["ci_high"])[true.abs() > 1e-6]
            hits.setdefault(name, []).append(covered)
    return {name: pd.concat(covered, axis=1).mean(axis=1) for name, covered in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=200)
    samples = parser.parse_args().samples
    warnings.simplefilter("ignore", pi.PatchimpWarning)
    print_header("case", "report", "coverage", "of the worst feature")
    for label, case in CASES.items():
        for name, shares in coverage(samples, **case).items():
            print_row(label, name, f"{shares.mean():.1%}", f"{shares.min():.1%}")


if __name__ == "__main__":
    main()
