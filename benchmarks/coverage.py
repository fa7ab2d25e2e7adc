"""How often do 95% intervals cover the importance in the population?

    python -m benchmarks.coverage [--samples N] [--cases WORD ...] [--declared]

Each case fixes a model, draws many test sets, and runs `importance` and `summary` on each. The
population's importance comes from a million fresh points, each with an independent donor.
Fold models are fitted afresh to each sample, and their population has 20,000 points.

By default the points have coordinates and the intervals are the default ones. `--declared` tells
`summary` the true clusters instead, and tries every metric, which takes far longer.
"""

import argparse
import warnings
import zlib
from dataclasses import replace

import numpy as np
import pandas as pd

import patchimp as pi
from benchmarks.populations import (
    EDGEROI,
    FEATURES,
    Case,
    Mapped,
    draw_mapped,
    draw_points,
    fixed_models,
    fold_models,
    population,
    run,
)
from benchmarks.timing import print_header, print_row

LEVEL = 0.95


def mapped_cases():
    """Each case, and the reports that are made of its samples."""
    independent = Mapped(linear=False)
    clustered, smooth = replace(independent, clusters=35), replace(independent, reach=0.1)
    others = ["by quarter", "by bins", "pooled", "compare"]
    return {
        "independent": (independent, ["default", "locations"]),
        "35 clusters": (clustered, ["default", "locations"]),
        "range 0.1": (smooth, ["default", "locations"]),
        "range 0.1, Edgeroi": (replace(smooth, layout="edgeroi"), ["default", "locations"]),
        "range 0.1, 5 folds of blocks": (
            replace(smooth, folds=5, fold_blocks=5),
            ["default", "pooled"],
        ),
        "range 0.1, 5 folds of one strip": (replace(smooth, folds=5), ["default", "pooled"]),
        "range 0.1, two classes": (replace(smooth, target="binary"), ["default"]),
        "range 0.25": (replace(smooth, reach=0.25), ["default"]),
        "range 0.6": (replace(smooth, reach=0.6), ["default"]),
        "independent, 2 seeds": (replace(independent, seeds=2), others),
        "range 0.1, 2 seeds": (replace(smooth, seeds=2), others),
    }


def intervals(report, result):
    """The low and high ends, (group, feature, 2)."""
    if report == "compare":
        models = {str(n): result.isel(model=[n]) for n in range(2)}
        return (
            pi.compare(models, ci=LEVEL).loc[FEATURES, ["ci_low_1", "ci_high_1"]].to_numpy()[None]
        )
    options = {
        "locations": {"clusters": "locations"},
        "by quarter": {"by": "quarter"},
        "by bins": {"by": pd.cut(result["strong"], [-np.inf, 0, np.inf])},
        "pooled": {"combine": "pooled"},
    }
    table = pi.summary(result, ci=LEVEL, **options.get(report, {}))
    ends = table[["ci_low", "ci_high"]].to_numpy().reshape(-1, len(FEATURES), 2)
    order = pd.Index(FEATURES).get_indexer(table.index.get_level_values("feature"))
    return np.take_along_axis(ends, order.reshape(len(ends), -1, 1).argsort(axis=1), axis=1)


def truth(report, importance, models, metric, folds=None):
    """What the report estimates, (group, feature). The fields are alike in every quarter."""

    def pool(predicted):
        if folds is None:
            return predicted.mean(axis=0)
        points = np.arange(predicted.shape[2])
        return predicted[np.resize(folds, len(points)), :, points].T

    if report == "by bins":
        halves = lambda t: t["strong"] <= 0, lambda t: t["strong"] > 0
        found = [importance(models, where=half) for half in halves]
    elif report == "compare":
        found = [importance(models[1:]) - importance(models[:1])]
    else:
        found = [importance(models, pool=pool if report == "pooled" else None)]
    return np.array([table.loc[metric] for table in found])


def mapped_coverage(case, reports, samples, size=1_000_000):
    """For each report and feature, the share that cover and the mean width. None is a miss."""
    importance = population(case, size if case.folds == 1 else size // 50)
    models, metric = fixed_models(case), "auc" if case.kind == "binary" else "rmse"
    truths = {report: truth(report, importance, models, metric) for report in reports}
    hits, widths = ({report: [] for report in reports} for _ in range(2))
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    for seed in range(samples):
        points = draw_mapped(case, rng)
        if case.folds > 1:
            models, folds = fold_models(case, points), points["fold"].to_numpy()
            truths = {r: truth(r, importance, models, metric, folds) for r in reports}
        with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
            result = run(case, models, points, seed).sel(metric=[metric])
            for report in reports:
                low, high = np.moveaxis(intervals(report, result), -1, 0)
                hits[report].extend((low <= truths[report]) & (truths[report] <= high))
                widths[report].extend(high - low)
    return {r: (np.mean(hits[r], axis=0), np.nanmean(widths[r], axis=0)) for r in reports}


def print_mapped(words, samples):
    print_header(
        "case",
        "report",
        f"coverage (%) of {', '.join(FEATURES)}",
        "mean",
        "width / that of locations",
    )
    for name, (case, reports) in mapped_cases().items():
        if not any(word in name for word in words):
            continue
        if case.layout == "edgeroi" and not EDGEROI.exists():
            print_row(name, "", "skipped: set PATCHIMP_DATA to the real data's folder", "", "")
            continue
        found = mapped_coverage(case, reports, samples)
        for report, (shares, widths) in found.items():
            compared = report == "default" and "locations" in found
            ratio = f"{np.mean(widths / found['locations'][1]):.2f}" if compared else ""
            each = " ".join(map("{:.1f}".format, 100 * shares))
            print_row(name, report, each, f"{100 * shares.mean():.1f}", ratio)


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


def print_declared(words, samples):
    print_header("case", f"coverage (%) of {', '.join(FEATURES)}")
    for name, case in all_cases().items():
        if any(word in name for word in words):
            shares = 100 * coverage(case, samples)
            cells = (f"{m} " + " ".join(map("{:.1f}".format, row)) for m, row in shares.iterrows())
            print_row(name, "; ".join(cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, help="400, or 1,000 with --declared")
    parser.add_argument("--cases", nargs="+", default=[""], help="words in the cases' names")
    parser.add_argument("--declared", action="store_true")
    arguments = parser.parse_args()
    if arguments.declared:
        print_declared(arguments.cases, arguments.samples or 1000)
    else:
        print_mapped(arguments.cases, arguments.samples or 400)


if __name__ == "__main__":
    main()
