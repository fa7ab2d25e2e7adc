"""Read a result's saved predictions back as the metrics take them."""

import json
from functools import partial

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.metric import Metric, built_in_metrics
from patchimp._metrics.scale import Scale
from patchimp._report.contents import ensemble_weights, names

# A result of an early release may have the user's own metric under one of these built-in names.
_METRICS_ADDED_LATER = ("tss", "boyce", "average_precision", "r2_transform")
_NEEDED = ("prediction", "baseline_prediction", "observed", "weight", "transform")
_TOLERANCE = 1e-3  # relative; predictions may have been saved in single precision


class SavedModel:
    """One model of a result that has been narrowed to one metric and one target."""

    def __init__(self, result: xr.Dataset, number: int) -> None:
        """Read the model with this number from a result of one metric and one target.

        ``rows`` are the positions of the points that it scored and that have a target. A user's own
        inverse transform is saved as a table, taken at the model outputs in ``knot_output``.
        """
        read = partial(_of_model, result, number)
        self.name = str(read("model"))
        self.target_kind = result.attrs["target_kind"]
        self.ensemble_weight = float(ensemble_weights(result)[number])
        self.observed = result.variables["observed"].values.astype(float)  # (point,)
        self.weights = result.variables["weight"].values.astype(float)  # (point,)
        self.baseline_prediction = read("baseline_prediction")  # (point[, class])
        # What each draw is measured against, (draw or 1, point[, class]).
        self.baselines_by_draw = self.baseline_prediction[None]
        if "draw_baseline_prediction" in result.variables:
            self.baselines_by_draw = read("draw_baseline_prediction")
        # Where importances are skill gained, the baseline was fitted on no feature.
        self.baseline_is_constant = is_gain(result)
        self._saved_skill = read("baseline").item()

        first_output = self.baseline_prediction.reshape(len(self.observed), -1)[:, 0]
        is_scored = ~np.isnan(first_output)
        self.rows = np.flatnonzero(is_scored & ~np.isnan(self.observed))
        self.holds_all_points = np.count_nonzero(is_scored) == read("n_points")

        self.transform = str(read("transform"))
        self._has_several_targets = len(json.loads(result.attrs["targets"])) > 1
        self.scale = _saved_scale(result, number)
        self._tabulated_outputs = read("knot_output") if self.transform == "custom" else None

    def gives_baseline(self, metric: Metric) -> bool:
        """Return whether the predictions give back the baseline skill that the run saved."""
        if np.isnan(self._saved_skill) and len(np.unique(self.observed[self.rows])) < 2:
            return True  # the run does not score a target that has one value
        rows = self.rows[self.weights[self.rows] > 0]
        observed = self.target_values(metric.in_model_space)[rows]
        predicted = self.for_scoring(self.baselines_by_draw[:, rows], metric.in_model_space)
        with np.errstate(all="ignore"):
            skill = metric.kernel(observed, predicted, self.weights[rows]).mean()
        return bool(np.isclose(skill, self._saved_skill, _TOLERANCE, atol=1e-6, equal_nan=True))

    def can_invert(self, metric: Metric) -> bool:
        """Return whether the saved predictions can be put in the units that a metric needs.

        A user's own inverse is saved as a table, which is wrong if it mixes several targets. So the
        table must give back the saved baseline skill or, for a part of the points, the target.
        """
        if self._tabulated_outputs is None or not self._has_several_targets:
            return True
        if metric.in_model_space or not self.rows.size:
            return True
        if self.holds_all_points:
            return self.gives_baseline(metric)
        transformed, observed = (
            self.target_values(in_model_space=True)[self.rows],
            self.observed[self.rows],
        )
        lowest, highest = self._tabulated_outputs[[0, -1]]
        is_in_table = (transformed >= lowest) & (transformed <= highest)
        turned_back = self.scale.inverse(transformed[is_in_table, None])[:, 0]
        return np.allclose(
            turned_back, observed[is_in_table], rtol=_TOLERANCE, atol=_TOLERANCE * observed.std()
        )

    def check_inverse(self, metric: Metric) -> None:
        """Refuse a metric if the saved predictions cannot be put in the units that it needs."""
        if not self.can_invert(metric):
            raise PatchimpError(
                f"The saved predictions of {self.name!r} cannot be turned back into the target's "
                "units, as happens when a `transform` mixes several outputs. Apply it inside the "
                "model, or use metric='rmse_transform'."
            )

    def target_values(self, in_model_space: bool = False) -> np.ndarray:
        """Return the target at every point of the result, transformed if ``in_model_space``."""
        return self.scale.forward(self.observed[:, None])[:, 0] if in_model_space else self.observed

    def for_scoring(self, raw: np.ndarray, in_model_space: bool = False) -> np.ndarray:
        """Turn saved (..., point[, class]) outputs into the target's units or probabilities.

        With ``in_model_space`` they are only made floats, and the transform is not undone.
        """
        outputs = self.scale.to_float(raw, of_classes=self.target_kind != "continuous")
        if in_model_space:
            return outputs
        if self.target_kind == "multiclass":
            return self.scale.to_units(outputs, exclusive=True)
        return self.scale.to_units(outputs[..., None])[..., 0]


def _of_model(result: xr.Dataset, number: int, name: str) -> np.ndarray:
    """Read one model's part of a variable, with any draws and then any points as the first axes."""
    part = result.variables[name].isel(model=number)
    return part.transpose("draw", "point", ..., missing_dims="ignore").values


def _saved_scale(result: xr.Dataset, number: int) -> Scale:
    """Return one model's transform and clip.

    A result holds no code. So a custom transform stands there as the transformed target, and its
    inverse as a table.
    """
    read = partial(_of_model, result, number)
    transform, clip = str(read("transform")), (read("clip_low").item(), read("clip_high").item())
    if transform != "custom":
        return Scale(None if transform == "none" else transform, clip)
    transformed_target = read("observed_transform")
    inverse = partial(np.interp, xp=read("knot_output"), fp=read("knot_units"))
    return Scale((lambda _: transformed_target, inverse), clip)


def built_in_metric(result: xr.Dataset) -> Metric | None:
    """Return the metric of a result that has been narrowed to one; None for the user's own.

    In an early release's result, a user's metric may have a name that is now built in. So such a
    metric must give back the saved baseline skill.
    """
    [name] = names(result, "metric")
    built_in = {metric.name: metric for metric in built_in_metrics(result.attrs["target_kind"])}
    metric = built_in.get(name)
    if metric is not None and name in _METRICS_ADDED_LATER and has_predictions(result):
        whole_models = (model for model in saved_models(result) if model.holds_all_points)
        if not all(model.gives_baseline(metric) for model in whole_models):
            return None
    return metric


def is_gain(result: xr.Dataset) -> bool:
    """Return whether importances are the skill gained over the baseline, and not that lost."""
    return "is_gain" in result.coords


def has_predictions(result: xr.Dataset) -> bool:
    """Return whether a result holds all that is needed to score it again."""
    return all(name in result.variables for name in _NEEDED)


def metric_to_score(result: xr.Dataset, purpose: str) -> Metric:
    """Return the result's metric, or refuse the user's own. ``purpose`` begins the error."""
    metric = built_in_metric(result)
    if metric is None:
        [name] = names(result, "metric")
        built_in = built_in_metrics(result.attrs["target_kind"])
        choices = listing(other.name for other in built_in if other.name != name)
        raise PatchimpError(
            f"{purpose} needs the predictions to be scored again, and a result does not hold the "
            f"code of your own metric {name!r}. Pass `metric` as one of {choices}."
        )
    return metric


def check_has_predictions(result: xr.Dataset) -> None:
    """Refuse a result that has lost something that is needed to score it again."""
    missing = [name for name in _NEEDED if name not in result.variables]
    if missing:
        raise PatchimpError(
            f"This needs the saved predictions, but the result lacks {listing(missing)}. "
            "Keep all of its variables."
        )


def saved_models(result: xr.Dataset) -> list[SavedModel]:
    """Return the result's models, or refuse a result that has lost their predictions."""
    check_has_predictions(result)
    return [SavedModel(result, number) for number in range(result.sizes["model"])]
