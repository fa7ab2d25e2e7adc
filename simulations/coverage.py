"""How often do 95% intervals cover the true importance?

    python -m simulations.coverage [--samples N] [--cases WORD ...] [--declared]

Each case draws many test sets, and runs `importance` and `summary` on each. Its models are fixed,
except fold models, which are fitted afresh to each sample.

By default the points have coordinates and the intervals are the default ones. They are scored
against two truths. That of the sampled area, which they are about, comes from many more points of
the same smooth fields. That of other areas like it comes from points that each have fields of
their own. Without smooth fields the two are the same.

`--declared` tells `summary` the true clusters instead, and tries every metric, which takes far
longer.
"""

import argparse
import warnings
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

import patchimp as pi
from benchmarks.timing import print_header, print_row
from simulations.populations import (
    EDGEROI,
    FEATURES,
    Area,
    Case,
    Mapped,
    Population,
    draw_points,
    fixed_models,
    fold_models,
    run,
)

LEVEL = 0.95
CENSUS = 20_000  # the points behind a truth that has to be found again for each sample


class Coverage(NamedTuple):
    """How one report's intervals did, for each feature."""

    of_sampled_area: np.ndarray  # the share that covered this truth
    of_other_areas: np.ndarray
    width: np.ndarray  # the mean


def mapped_cases():
    """Return each case by name, with the reports that are made of its samples."""
    independent = Mapped(linear=False)
    clustered, smooth = replace(independent, clusters=35), replace(independent, reach=0.1)
    in_blocks = {"folds": 5, "fold_blocks": 5}
    others = ["by quarter", "by bins", "pooled", "compare", "compare skill"]
    return {
        "independent": (independent, ["default", "locations"]),
        "35 clusters": (clustered, ["default", "locations"]),
        "range 0.1": (smooth, ["default", "locations"]),
        "range 0.1, Edgeroi": (replace(smooth, layout="edgeroi"), ["default", "locations"]),
        "range 0.1, 5 folds of blocks": (replace(smooth, **in_blocks), ["default"]),
        "range 0.1, 5 folds of one strip": (replace(smooth, folds=5), ["default"]),
        "independent, 5 folds of blocks": (replace(independent, **in_blocks), ["default"]),
        "35 clusters, 5 folds of blocks": (replace(clustered, **in_blocks), ["default"]),
        "range 0.1, two classes": (replace(smooth, target="binary"), ["default"]),
        "range 0.25": (replace(smooth, reach=0.25), ["default"]),
        "range 0.6": (replace(smooth, reach=0.6), ["default"]),
        "independent, 2 seeds": (replace(independent, seeds=2), others),
        "range 0.1, 2 seeds": (replace(smooth, seeds=2), others),
    }


def intervals(report, result):
    """Return the low and the high ends of a report's intervals, each as (group, feature)."""
    if report.startswith("compare"):
        seeds = {name: result.isel(model=[number]) for number, name in enumerate("ab")}
        table = pi.compare(seeds, ci=LEVEL).loc[FEATURES]
        prefix = "baseline_" if report == "compare skill" else ""
        low, high = table[[f"{prefix}ci_low_b", f"{prefix}ci_high_b"]].to_numpy().T
        return low[None], high[None]
    options = {
        "default": {},
        "locations": {"clusters": "locations"},
        "by quarter": {"by": "quarter"},
        "by bins": {"by": pd.cut(result["strong"], [-np.inf, 0, np.inf])},
        "pooled": {"combine": "pooled"},
    }[report]
    table = pi.summary(result, ci=LEVEL, **options)
    if "by" not in options:
        table = pd.concat({"all": table})
    low, high = (table[end].unstack()[FEATURES].to_numpy() for end in ("ci_low", "ci_high"))
    return low, high


def truth(report, population, models, metric):
    """Return what a report estimates in a population, as (group, feature)."""
    points, importance = population.points, population.importance
    if report == "compare skill":  # the same for every feature
        first, second = (population.baseline([model])[metric] for model in models)
        return np.full((1, len(FEATURES)), second - first)
    if report == "by bins":
        is_high = points["strong"].to_numpy() > 0
        tables = [importance(models, ~is_high), importance(models, is_high)]
    elif report == "by quarter" and "quarter" in points:  # over all areas, the quarters are alike
        tables = [importance(models, points["quarter"].to_numpy() == n) for n in range(4)]
    elif report == "compare":
        tables = [importance(models[1:]) - importance(models[:1])]
    else:
        tables = [importance(models, pooled=report == "pooled")]
    return np.array([table.loc[metric] for table in tables])


def mapped_coverage(case, reports, samples, size=1_000_000):
    """Return the `Coverage` of each report. An interval that is missing counts as a miss."""
    metric = "auc" if case.kind == "binary" else "rmse"

    def truths(population, models):
        return {report: truth(report, population, models, metric) for report in reports}

    all_areas = Population.of_all_areas(case, size if case.folds == 1 else CENSUS)
    models = fixed_models(case)
    of_other_areas = truths(all_areas, models) if case.folds == 1 else {}
    # Each entry is one interval's fields of `Coverage`, (field, feature).
    outcomes = {report: [] for report in reports}
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    for seed in range(samples):
        area = Area(case, rng)
        points = area.survey(rng)
        if case.folds > 1:
            models = fold_models(case, points)
            of_other_areas = truths(all_areas, models)
        of_area = of_other_areas
        if case.reach:
            of_area = truths(Population(case, area.census(CENSUS, rng)), models)
        with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
            result = run(case, models, points, seed).sel(metric=[metric])
            for report in reports:
                low, high = intervals(report, result)
                right_values = of_area[report], of_other_areas[report]
                covered = [(low <= right) & (right <= high) for right in right_values]
                outcomes[report].extend(np.stack([*covered, high - low], axis=1))
    return {report: Coverage(*np.nanmean(outcomes[report], axis=0)) for report in reports}


def in_percent(shares):
    """Write the mean of the features' shares, and then each of them."""
    of_features = " ".join(f"{100 * share:.1f}" for share in shares)
    return f"{100 * np.mean(shares):.1f} ({of_features})"


def print_mapped(words, samples):
    """Print the coverage of the default intervals, in the cases whose names have any word."""
    print(f"Coverage in percent: the mean, and then that of {', '.join(FEATURES)}.\n")
    print_header("case", "report", "the sampled area", "other areas", "width / that of locations")
    for name, (case, reports) in mapped_cases().items():
        if not any(word in name for word in words):
            continue
        if case.layout == "edgeroi" and not EDGEROI.exists():
            print_row(name, "", "skipped: set PATCHIMP_DATA to the real data's folder", "", "")
            continue
        by_report = mapped_coverage(case, reports, samples)
        for report, (of_sampled_area, of_other_areas, width) in by_report.items():
            ratio = ""
            if report == "default" and "locations" in by_report:
                ratio = f"{np.mean(width / by_report['locations'].width):.2f}"
            print_row(name, report, in_percent(of_sampled_area), in_percent(of_other_areas), ratio)


def all_cases():
    """Return by name the cases whose clusters are declared."""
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
        "clusters not declared": replace(clustered, declared="auto"),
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


def covers(case, result, metric, right_values):
    """Return whether each feature's interval holds the truth. A refusal counts as a miss."""
    try:
        table = pi.summary(result, metric=metric, ci=LEVEL, clusters=case.declared).loc[FEATURES]
    except pi.PatchimpError as error:
        if "No interval is possible" not in str(error):
            raise
        return np.zeros(len(FEATURES), bool)
    return right_values.loc[metric].between(table["ci_low"], table["ci_high"]).to_numpy()


def coverage(case, samples, metrics=None, size=1_000_000):
    """Return the share of intervals that cover the true importance, by metric and feature."""
    metrics = metrics or [metric.name for metric in case.metrics]
    population = Population.of_all_areas(case, size if case.folds == 1 else CENSUS)
    models = fixed_models(case)
    right_values = population.importance(models) if case.folds == 1 else None
    hits = []  # (sample, metric, feature)
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    for seed in range(samples):
        points = draw_points(case, rng)
        if case.folds > 1:
            models = fold_models(case, points)
            right_values = population.importance(models)
        with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
            result = run(case, models, points, seed)
            hits.append([covers(case, result, metric, right_values) for metric in metrics])
    return pd.DataFrame(np.mean(hits, axis=0), metrics, FEATURES)


def print_declared(words, samples):
    """Print the coverage with the true clusters named, in the cases whose names have any word."""
    print_header("case", f"coverage (%): the mean, and then that of {', '.join(FEATURES)}")
    for name, case in all_cases().items():
        if any(word in name for word in words):
            by_metric = coverage(case, samples).iterrows()
            cells = (f"{metric} {in_percent(shares)}" for metric, shares in by_metric)
            print_row(name, "; ".join(cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, help="300, or 1,000 with --declared")
    parser.add_argument("--cases", nargs="+", default=[""], help="words in the cases' names")
    parser.add_argument("--declared", action="store_true")
    arguments = parser.parse_args()
    if arguments.declared:
        print_declared(arguments.cases, arguments.samples or 1000)
    else:
        print_mapped(arguments.cases, arguments.samples or 300)


if __name__ == "__main__":
    main()
