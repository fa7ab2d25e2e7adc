"""The harm at each point: how much worse its prediction gets when one feature is changed."""

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import built_in_metrics
from patchimp._metrics.observations import Observations
from patchimp._report.contents import by_feature, names, target_of
from patchimp._report.kinds.skill_lost.saved_models import SavedModel, is_gain, saved_models


def harm_at_points(result: xr.Dataset) -> np.ndarray:
    """Return how much worse each point's prediction gets when one feature is changed.

    It is the mean over draws and models, or NaN where no model scored the point. The result has
    been narrowed to one feature and one target. If its importances are gains over a baseline with
    no features, the sign is turned, to give the error that the feature saves.
    """
    [changed_outputs] = by_feature(result)  # (model, draw, point[, class])
    total, model_count = np.zeros((2, result.sizes["point"]))
    for model, outputs in zip(saved_models(result), changed_outputs, strict=True):
        # (draw, row)
        rise = _point_errors(model, outputs) - _point_errors(model, model.baselines_by_draw)
        total[model.rows] += rise.mean(axis=0)
        model_count[model.rows] += 1
    if is_gain(result):
        total = -total
    return total / np.where(model_count > 0, model_count, np.nan)


def harm_label(result: xr.Dataset) -> str:
    """Name the change in a point's error that a map of this result shows, for its colour bar.

    The transform "scores" marks suitability on any scale, in place of probabilities.
    """
    change_of_error, change_of_probability, direction = "Rise", "Drop", "away from"
    if is_gain(result):
        change_of_error, change_of_probability, direction = "Drop", "Rise", "towards"
    if result.attrs["target_kind"] == "continuous":
        return f"{change_of_error} in absolute error of {target_of(result)}"
    transforms = set(names(result, "transform"))
    if "scores" not in transforms:
        return f"{change_of_probability} in probability of the observed class"
    if len(transforms) > 1:
        raise PatchimpError(
            "Scores and probabilities cannot share a map. Choose models with result.sel(model=...)."
        )
    return f"Shift in score {direction} the observed class"


def check_custom_inverses(at_rmse: xr.Dataset) -> None:
    """Refuse a result whose predictions cannot be put back in the target's units.

    A user's inverse transform is saved as a table, which fails if it mixes several outputs.
    ``at_rmse`` is the result narrowed to the RMSE, whose saved value the table must reproduce.
    """
    rmse = next(metric for metric in built_in_metrics("continuous") if metric.name == "rmse")
    for model in saved_models(at_rmse):
        model.check_inverse(rmse)


def _point_errors(model: SavedModel, outputs: np.ndarray) -> np.ndarray:
    """Return the errors of saved (draw, point[, class]) outputs, as (draw, row of the model).

    An error is the absolute one for a quantity, and else 1 less the observed class's probability.
    """
    observed = model.observed[model.rows]
    fit = Fit(
        Observations(observed, np.ones(len(observed))), model.for_scoring(outputs[:, model.rows])
    )
    if model.target_kind == "binary":  # The sign is turned for presences, which are 1.
        return fit.errors * (1 - 2 * observed)
    return np.abs(fit.errors) if model.target_kind == "continuous" else 1 - fit.chance_of_truth
