"""Warn about a loss of skill that is right as arithmetic and still likely to mislead."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from patchimp._core.errors import listing, warn
from patchimp._metrics.scorer import Scorer
from patchimp._routes.bound_model import BoundModel

_FEWEST_ROWS_FOR_AN_OUTLIER = 20
_DECISIVE_SHARE = 0.5  # of the squared error


class Outlier(NamedTuple):
    """A prediction far outside the target's range."""

    error_share: float  # of the squared error of all the rows in its case
    model: int
    swapped: str | None  # the feature's name; None in the baseline
    row: int  # among the model's scored rows
    prediction: float  # in the target's units


def warn_if_unskilled(
    model_names: Sequence[str], scorer: Scorer, baseline: np.ndarray, target_names: Sequence[str]
) -> None:
    """Warn of a model, or of its folds together, that predicts a target no better than a guess.

    ``baseline`` is the (metric[, target]) skill with nothing swapped. ``model_names`` are one
    model's, or its folds'.
    """
    subject = "Model" if len(model_names) == 1 else "The model with the folds"
    metric_names = [metric.name for metric in scorer.metrics]
    by_target = baseline.reshape(len(metric_names), -1).T
    for target_name, scores in zip(target_names, by_target, strict=True):
        skill = dict(zip(metric_names, scores, strict=True))
        telling_metric = _metric_that_shows_no_skill(scorer, skill)
        if telling_metric is not None:
            warn(
                f"{subject} {listing(model_names)} shows no skill, or next to none, on "
                f"{target_name!r} before any swap (baseline {telling_metric} "
                f"{skill[telling_metric]:.3g}), so its importances say little. Check its "
                "`transform` and `classes`, and the order and scaling of its channels."
            )


def _metric_that_shows_no_skill(scorer: Scorer, skill: Mapping[str, float]) -> str | None:
    """Return the name of a metric by which the model has next to no skill, if there is one.

    ``skill`` holds one target's baseline scores, by the metric's name.
    """
    if scorer.kind == "binary":
        return "auc" if skill["auc"] < 0.55 else None
    if scorer.kind == "continuous":
        # One wild back-transformed value can sink r2 alone; that has its own warning.
        is_skilled_in_model_space = scorer.scale.name is not None and skill["ccc_transform"] > 0.5
        return "r2" if skill["r2"] < 0.05 and not is_skilled_in_model_space else None
    class_weights = np.bincount(scorer.observed[:, 0].astype(int), scorer.weights)
    class_shares = class_weights / class_weights.sum()
    beats_commonest_class = skill["accuracy"] > class_shares.max() + 1e-9
    beats_class_shares = skill["brier"] < 0.99 - class_shares @ class_shares
    return None if beats_commonest_class or beats_class_shares else "accuracy"


def decisive_outliers(
    model: int,
    scorer: Scorer,
    cases: np.ndarray,
    swapped_names: Sequence[str | None],
    observed_range: np.ndarray,
) -> list[Outlier]:
    """Find the wild predictions that make up most of their case's squared error.

    ``cases`` is (case, row, output), and ``swapped_names`` names what each case swaps. A prediction
    is wild if it lies beyond the (2, output) ``observed_range`` by half of that range. Each case
    gives one outlier at most.
    """
    if cases.shape[1] < _FEWEST_ROWS_FOR_AN_OUTLIER:
        return []
    lowest, highest = observed_range
    margin = (highest - lowest) / 2

    def is_wild(in_target_units: np.ndarray) -> np.ndarray:
        return (in_target_units < lowest - margin) | (in_target_units > highest + margin)

    extremes = np.stack([cases.min(axis=(0, 1)), cases.max(axis=(0, 1))], dtype=float)
    if not is_wild(scorer.scale.to_units(extremes)).any():
        return []

    outliers = []
    for case, swapped in zip(cases, swapped_names, strict=True):
        predictions = scorer.scale.to_units(case.astype(float))  # (row, output)
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.square(predictions - scorer.observed))
            errors *= scorer.weights[:, None]
            error_shares = np.nan_to_num(errors / errors.sum(axis=0))
        error_shares[~is_wild(predictions)] = 0
        row, output = np.unravel_index(error_shares.argmax(), error_shares.shape)
        largest_error_share = error_shares[row, output]
        if largest_error_share > _DECISIVE_SHARE:
            prediction = float(predictions[row, output])
            outliers.append(Outlier(largest_error_share, model, swapped, int(row), prediction))
    return outliers


def warn_of_outlier(bound: BoundModel, outlier: Outlier, label: int) -> None:
    """Warn that one wild prediction, at the point with this label, decides a model's ranking."""
    robust_metric = "rmse_transform" if bound.scale.name else "mae"
    when = "" if outlier.swapped is None else f" once {outlier.swapped!r} is swapped"
    warn(
        f"One row decides the ranking of model {bound.name!r}: it predicts "
        f"{outlier.prediction:.4g} for point {label}{when}, far outside the target's range, and "
        f"that is {outlier.error_share:.0%} of the squared error. Bound its predictions with "
        f"`clip`, or rank by {robust_metric!r}."
    )
