"""How often do 95% intervals cover the importance in the population?

    python -m benchmarks.coverage [--samples 1000] [--cases WORD ...]

Each case fixes a model, draws many test sets, and runs `importance` and `summary` on each. The
population's importance comes from a million fresh points, each with an independent donor.
Fold models are fitted afresh to each sample, and their population has 20,000 points.
"""

import argparse
import warnings
import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, softmax

import patchimp as pi
from benchmarks.timing import print_header, print_row
from patchimp._metrics import Scale, Scorer, built_in_metrics

FEATURES = ["strong", "weak", "spurious"]  # the model uses the last, and the truth does not
REGIONS = 4


@dataclass(frozen=True)
class Case:
    target: str = "continuous"  # or skewed, binary, rare or multiclass
    linear: bool = True
    points: int = 300
    clusters: int | None = None
    weighted: bool = False
    seeds: int = 1
    folds: int = 1
    draws: int = 5
    fill: str = "permute"
    within: str | None = None
    declared: str | None = field(default="cluster", repr=False)  # what `summary` is told

    @property
    def kind(self):
        return {"skewed": "continuous", "rare": "binary"}.get(self.target, self.target)

    @property
    def transform(self):
        return "log" if self.target == "skewed" else None

    @property
    def metrics(self):
        metrics = built_in_metrics(self.kind)
        return [metric for metric in metrics if self.transform or not metric.in_model_space]


def all_cases():
    cases = {}
    for name, linear in (("linear", True), ("non-linear", False)):
        cases[f"independent, {name}"] = Case(linear=linear)
        cases[f"35 clusters, {name}"] = Case(linear=linear, clusters=35)
    clustered = Case(clusters=35, linear=False)
    cases |= {
        "weights": replace(clustered, weighted=True),
        "3 seeds": replace(clustered, seeds=3),
        "5 folds": replace(clustered, folds=5),
        "mean fill": replace(clustered, fill="mean", draws=1),
        "within 4 regions": replace(clustered, within="region"),
        "within the clusters": replace(clustered, within="cluster"),
        "1 draw": replace(clustered, draws=1),
        "clusters not declared": replace(clustered, declared=None),
        "10 clusters": replace(clustered, clusters=10),
        "70 independent points": Case(linear=False, points=70),
    }
    both = {
        f"{name}; {target}": replace(case, target=target)
        for target in ("continuous", "binary")
        for name, case in cases.items()
    }
    return both | {
        f"{design}; {target}": Case(target, linear=False, clusters=clusters)
        for target in ("skewed", "rare", "multiclass")
        for design, clusters in (("independent", None), ("35 clusters", 35))
    }


def signal(case, table, slopes):
    strong, weak, spurious = (np.asarray(table[name]) for name in FEATURES)
    if not case.linear:
        strong, weak = 1.3 * np.sin(1.5 * strong) + 0.4 * strong * np.tanh(weak), np.abs(weak) - 0.8
    return slopes[0] * strong + slopes[1] * weak + slopes[2] * spurious


def response(case, value):
    """A model's output for a signal: a value, a logarithm or probabilities."""
    if case.kind == "continuous":
        return value
    if case.kind == "binary":
        return expit(1.5 * value - 3 * (case.target == "rare"))
    return softmax(1.5 * np.outer(value, [-1, 0, 1]), axis=1)


def draw_points(case, rng, cluster=None):
    """In clusters of uneven size, half of each feature's and the error's variance is shared."""
    size = case.points if cluster is None else len(cluster)
    if cluster is None:
        cluster = rng.integers(case.clusters, size=size) if case.clusters else np.arange(size)
    own, shared = rng.normal(size=(2, 4, size))
    strong, other, spurious, error = (own + shared[:, cluster]) / np.sqrt(2)
    region = cluster % REGIONS
    if case.within == "region":
        strong = 0.8 * strong + 0.5 * (region - 1.5)
    table = {"strong": strong, "weak": 0.4 * strong + 0.9 * other, "spurious": spurious}
    truth = signal(case, table, (1, 0.5, 0))
    if case.kind == "continuous":
        observed = truth + 0.7 * error
        observed = np.exp(observed) if case.transform else observed
    else:
        chances = response(case, truth).reshape(size, -1)
        if case.kind == "binary":
            observed = ndtr(error) < chances[:, 0]
        else:
            observed = (ndtr(error)[:, None] > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    weight = rng.lognormal(0, 0.5, size) * (1 + (strong > 0)) if case.weighted else np.ones(size)
    extras = {"cluster": cluster, "region": region, "fold": cluster % case.folds, "weight": weight}
    return pd.DataFrame({**table, "observed": observed, **extras})


def fixed_models(case):
    """Models with somewhat wrong slopes, which differ between seeds."""
    spread = 0.1 * (case.seeds > 1)
    slopes = np.random.default_rng(0).normal((0.9, 0.55, 0.2), spread, (case.seeds, 3))
    return [lambda table, own=own: response(case, signal(case, table, own)) for own in slopes]


def fold_models(case, points):
    """Small networks, each with its last layer fitted to the other folds of this sample."""
    first = np.random.default_rng(0).normal(0, 0.7, (4, 30)).astype(np.float32)

    def hidden(table):
        columns = np.column_stack([np.asarray(table[name], np.float32) for name in FEATURES])
        return np.tanh(columns @ first[1:] + first[0])

    def fitted(train):
        units, observed = hidden(train), train["observed"].to_numpy(float)
        aim = observed if case.kind == "continuous" else 3 * observed - 1.5
        last = np.linalg.solve(units.T @ units + np.eye(30), units.T @ aim)
        return lambda table: response(case, hidden(table) @ last)

    return [fitted(points[points["fold"] != fold]) for fold in range(case.folds)]


def population(case, size):
    """A function from models to their importance (metric, feature) on many fresh points."""
    rows, rng = np.arange(size), np.random.default_rng(1)
    if case.within == "cluster":
        points, donors = draw_points(case, rng, cluster=rows // 2), rows ^ 1
    else:  # independent points, which take turns by region
        points, donors = draw_points(case, rng, cluster=rows), np.roll(rows, REGIONS)
    observed, weights = points[["observed"]].to_numpy(float), points["weight"].to_numpy()
    score = Scorer(case.kind, case.metrics, observed, weights, Scale(case.transform))
    tables = [points] + [
        points.assign(**{name: 0.0 if case.fill == "mean" else points[name].to_numpy()[donors]})
        for name in FEATURES
    ]

    def importance(models):
        predicted = np.array([[predict(table) for table in tables] for predict in models])
        skill = score(predicted.reshape(len(models), len(tables), size, -1)).mean(axis=(1, 3))
        lost = [m.lost(row[0], row[1:]) for m, row in zip(case.metrics, skill, strict=True)]
        return pd.DataFrame(lost, [metric.name for metric in case.metrics], FEATURES)

    return importance


def run(case, predictors, points, seed):
    inputs = pi.Inputs(FEATURES, layout="table", fill=dict.fromkeys(FEATURES, 0.0))
    models = [
        pi.Model(
            predict,
            inputs,
            transform=case.transform,
            classes=[0, 1, 2] if case.kind == "multiclass" else None,
            rows={"fold": number % case.folds},
        )
        for number, predict in enumerate(predictors)
    ]
    method = pi.Permutation(draws=case.draws, within=case.within, fill=case.fill, seed=seed)
    return pi.importance(models, points, method, target="observed", weights="weight")


def covers(case, result, metric, truth):
    """Whether each feature's interval holds the truth. A refusal counts as a miss."""
    try:
        table = pi.summary(result, metric=metric, ci=0.95, clusters=case.declared).loc[FEATURES]
    except pi.PatchimpError as error:
        if "No interval is possible" not in str(error):
            raise
        return np.zeros(len(FEATURES), bool)
    return truth.loc[metric].between(table["ci_low"], table["ci_high"]).to_numpy()


def coverage(case, samples, metrics=None, size=1_000_000):
    """The share of intervals that cover the population's importance, by metric and feature."""
    metrics = metrics or [metric.name for metric in case.metrics]
    importance = population(case, size if case.folds == 1 else size // 50)
    models = fixed_models(case)
    truth, hits = importance(models), []
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    for seed in range(samples):
        points = draw_points(case, rng)
        if case.folds > 1:
            models = fold_models(case, points)
            truth = importance(models)
        with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
            result = run(case, models, points, seed)
            hits.append([covers(case, result, metric, truth) for metric in metrics])
    return pd.DataFrame(np.mean(hits, axis=0), metrics, FEATURES)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--cases", nargs="+", default=[""], help="words in the cases' names")
    arguments = parser.parse_args()
    print_header("case", f"coverage (%) of {', '.join(FEATURES)}")
    for name, case in all_cases().items():
        if any(word in name for word in arguments.cases):
            shares = 100 * coverage(case, arguments.samples)
            cells = (f"{m} " + " ".join(map("{:.1f}".format, row)) for m, row in shares.iterrows())
            print_row(name, "; ".join(cells))


if __name__ == "__main__":
    main()
