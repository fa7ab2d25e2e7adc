"""Warn about a result that is right as arithmetic and still likely to mislead."""

from collections.abc import Sequence

import numpy as np

from patchimp._core.errors import warn
from patchimp._engine import Entry, Outcome, Outlier
from patchimp._planning.plan import Plan


def warn_about(plan: Plan, baseline: Outcome, swapped: Outcome) -> None:
    for number, entry in enumerate(plan.job.entries):
        for target, name in enumerate(plan.targets.names):
            values = baseline.skill[number, 0, 0, :, target]
            skill = {
                metric.name: value
                for metric, value in zip(plan.targets.metrics, values, strict=True)
            }
            if (shown := _lack_of_skill(entry, skill)) is not None:
                warn(
                    f"Model {entry.runner.name!r} shows no skill, or next to none, on {name!r} "
                    f"before any swap (baseline {shown} {skill[shown]:.3g}), so its importances "
                    "say little. Check its `transform` and `classes`, and the order and scaling "
                    "of its channels."
                )
        if not plan.targets.ranked_by.endswith("_transform"):
            _warn_of_outliers(entry, [*baseline.outlier[number], *swapped.outlier[number]])


def _lack_of_skill(entry: Entry, skill: dict[str, float]) -> str | None:
    """The metric that shows it, if any does."""
    if entry.scorer.kind == "binary":
        return "auc" if skill["auc"] < 0.55 else None
    if entry.scorer.kind == "continuous":
        # One wild back-transformed value can sink r2 alone; that has its own warning.
        skilled_in_own_space = entry.runner.scale.name and skill["ccc_transform"] > 0.5
        return "r2" if skill["r2"] < 0.05 and not skilled_in_own_space else None
    totals = np.bincount(entry.scorer.observed[:, 0].astype(int), entry.scorer.weights)
    shares = totals / totals.sum()
    guessing = skill["accuracy"] <= shares.max() + 1e-9 and skill["brier"] >= 0.99 - shares @ shares
    return "accuracy" if guessing else None


def _warn_of_outliers(entry: Entry, outliers: Sequence[Outlier]) -> None:
    if not outliers:
        return
    share, point, value, feature = max(outliers, key=lambda outlier: outlier.share)
    when = "" if feature is None else f" once {feature!r} is swapped"
    warn(
        f"One row decides the ranking of model {entry.runner.name!r}: it predicts {value:.4g} for "
        f"point {point}{when}, far outside the target's range, and that is {share:.0%} of the "
        "squared error. Bound its predictions with `clip`, or rank by 'rmse_transform'."
    )
