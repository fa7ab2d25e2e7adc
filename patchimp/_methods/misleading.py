"""Warn about a loss of skill that is right as arithmetic and still likely to mislead."""

import numpy as np

from patchimp._core.errors import warn
from patchimp._metrics.scorer import Scorer
from patchimp._routes.runner import Runner

_FEWEST_ROWS_FOR_AN_OUTLIER = 20


def warn_if_unskilled(model: str, scorer: Scorer, baseline: np.ndarray, targets: list[str]) -> None:
    """Given one model's (metric, target) skill with nothing swapped."""
    for name, values in zip(targets, baseline.reshape(len(baseline), -1).T, strict=True):
        skill = dict(zip((metric.name for metric in scorer.metrics), values, strict=True))
        if (shown := _lack_of_skill(scorer, skill)) is not None:
            warn(
                f"Model {model!r} shows no skill, or next to none, on {name!r} "
                f"before any swap (baseline {shown} {skill[shown]:.3g}), so its importances "
                "say little. Check its `transform` and `classes`, and the order and scaling "
                "of its channels. If it is one of several folds whose rows hardly vary, judge them "
                "together with summary(result, combine='pooled')."
            )


def _lack_of_skill(scorer: Scorer, skill: dict[str, float]) -> str | None:
    """The metric that shows it, if any does."""
    if scorer.kind == "binary":
        return "auc" if skill["auc"] < 0.55 else None
    if scorer.kind == "continuous":
        # One wild back-transformed value can sink r2 alone; that has its own warning.
        skilled_in_own_space = scorer.scale.name and skill["ccc_transform"] > 0.5
        return "r2" if skill["r2"] < 0.05 and not skilled_in_own_space else None
    totals = np.bincount(scorer.observed[:, 0].astype(int), scorer.weights)
    shares = totals / totals.sum()
    guessing = skill["accuracy"] <= shares.max() + 1e-9 and skill["brier"] >= 0.99 - shares @ shares
    return "accuracy" if guessing else None


def worst_outliers(scorer: Scorer, cube: np.ndarray, observed_range: np.ndarray) -> np.ndarray:
    """For each feature of (feature, draw, row, output), the wild prediction that matters most.

    Each is its share of a draw's squared error, its row and its value; all 0 where there is none.
    """
    found = np.zeros((len(cube), 3))
    low, high = observed_range + np.diff(observed_range, axis=0) * [[-0.5], [0.5]]
    bounds = scorer.scale.to_units(
        np.stack([cube.min((0, 1, 2)), cube.max((0, 1, 2))], dtype=float)
    )
    if cube.shape[2] < _FEWEST_ROWS_FOR_AN_OUTLIER or ((bounds >= low) & (bounds <= high)).all():
        return found
    for outlier, draws in zip(found, cube, strict=True):
        units = scorer.scale.to_units(draws.astype(float))
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.square(units - scorer.observed)) * scorer.weights[:, None]
            shares = np.nan_to_num(errors / errors.sum(axis=1, keepdims=True))
        shares[(units >= low) & (units <= high)] = 0
        worst = np.unravel_index(shares.argmax(), shares.shape)
        outlier[:] = shares[worst], worst[1], units[worst]
    return found


def warn_of_outliers(
    runner: Runner, outliers: np.ndarray, names: list[str], labels: np.ndarray
) -> None:
    """Given the worst outlier of the baseline and then of each feature."""
    worst = int(outliers[:, 0].argmax())
    share, row, value = outliers[worst]
    if share > 0.5:
        robust = "rmse_transform" if runner.scale.name else "mae"
        when = f" once {names[worst - 1]!r} is swapped" if worst else ""
        warn(
            f"One row decides the ranking of model {runner.name!r}: it predicts {value:.4g} for "
            f"point {labels[int(row)]}{when}, far outside the target's range, and that is "
            f"{share:.0%} of the squared error. Bound its predictions with `clip`, or rank by "
            f"{robust!r}."
        )
