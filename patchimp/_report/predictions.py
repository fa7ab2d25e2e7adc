"""Read a result's saved predictions back as the metrics take them."""

import json
from collections.abc import Iterator

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.metric import Metric, built_in_metrics
from patchimp._metrics.scale import Scale
from patchimp._report.layouts import ensemble_weights
from patchimp._report.selection import names

_BYTES_AT_ONCE = 1 << 28
# A result of release 0.1 may have the user's own metric under one of these built-in names.
_LATER_METRICS = ("tss", "boyce", "average_precision")
_NEEDED = ("prediction", "baseline_prediction", "observed", "weight", "transform")


class SavedModel:
    """One model of a result that has been narrowed to one target."""

    def __init__(self, result: xr.Dataset, number: int) -> None:
        def read(name: str, *first: str) -> np.ndarray:
            return (
                result.variables[name]
                .isel(model=number)
                .transpose(*first, "point", ..., missing_dims="ignore")
                .values
            )

        self.name = str(read("model"))
        self.kind = result.attrs["target_kind"]
        self.baseline = read("baseline_prediction")
        # What each draw is measured against, (draw or 1, point[, label]).
        self.baselines = self.baseline[None]
        if "draw_baseline_prediction" in result.variables:
            self.baselines = read("draw_baseline_prediction", "draw")
        self.observed = result.variables["observed"].values.astype(float)
        self.weights = result.variables["weight"].values.astype(float)
        self.ensemble_weight = float(ensemble_weights(result)[number])
        self._skill = read("baseline").item()
        unscored = np.isnan(self.baseline.reshape(len(self.observed), -1)[:, 0])
        self.rows = np.flatnonzero(~unscored & ~np.isnan(self.observed))
        self.is_whole = np.count_nonzero(~unscored) == read("n_points")
        self.transform = str(read("transform"))
        self._may_mix = self.transform == "custom" and len(json.loads(result.attrs["targets"])) > 1
        clip = read("clip_low").item(), read("clip_high").item()
        if self.transform == "custom":
            outputs, units, forward = map(read, ("knot_output", "knot_units", "observed_transform"))
            self._output_range = outputs[0], outputs[-1]
            self.scale = Scale(
                (lambda _: forward, lambda raw: np.interp(raw, outputs, units)), clip
            )
        else:
            self.scale = Scale(None if self.transform == "none" else self.transform, clip)

    def gives_baseline(self, metric: Metric) -> bool:
        """Whether the predictions give back the baseline that the run saved."""
        if np.isnan(self._skill) and len(np.unique(self.observed[self.rows])) < 2:
            return True  # the run does not score a target that has one value
        rows = self.rows[self.weights[self.rows] > 0]
        observed = self.truth(metric.in_model_space)[rows]
        predicted = self.convert(self.baselines[:, rows], metric.in_model_space)
        with np.errstate(all="ignore"):
            skill = metric.kernel(observed, predicted, self.weights[rows]).mean()
        return bool(np.isclose(skill, self._skill, rtol=1e-3, atol=1e-6, equal_nan=True))

    def check_inverse(self, metric: Metric) -> None:
        """A result keeps a custom inverse as a table, which holds only if outputs go singly."""
        if not self._may_mix or metric.in_model_space or not self.rows.size:
            return
        if self.is_whole and self.gives_baseline(metric):
            return
        forward, observed = self.truth(True)[self.rows], self.observed[self.rows]
        known = (forward >= self._output_range[0]) & (forward <= self._output_range[1])
        back = self.scale.inverse(forward[known, None])[:, 0]
        if self.is_whole or not np.allclose(back, observed[known], 1e-3, 1e-3 * observed.std()):
            raise PatchimpError(
                f"The saved predictions of {self.name!r} cannot be turned back into the target's "
                "units, as happens when a `transform` mixes several outputs. Apply it inside the "
                "model, or use metric='rmse_transform'."
            )

    def truth(self, in_model_space: bool = False) -> np.ndarray:
        """The target at every point of the result."""
        return self.scale.forward(self.observed[:, None])[:, 0] if in_model_space else self.observed

    def convert(self, raw: np.ndarray, in_model_space: bool = False) -> np.ndarray:
        """Saved outputs as the metrics take them."""
        raw = self.scale.to_float(raw, self.kind != "continuous")
        if in_model_space:
            return raw
        if self.kind == "multiclass":
            return self.scale.to_units(raw, exclusive=True)
        return self.scale.to_units(raw[..., None])[..., 0]


def built_in_metric(result: xr.Dataset) -> Metric | None:
    """The metric of a result that has been narrowed to one; None for the user's own."""
    [name] = names(result, "metric")
    metric = next(
        (m for m in built_in_metrics(result.attrs["target_kind"]) if m.name == name), None
    )
    if metric and name in _LATER_METRICS and has_predictions(result):
        models = (model for model in saved_models(result) if model.is_whole)
        return metric if all(model.gives_baseline(metric) for model in models) else None
    return metric


def has_predictions(result: xr.Dataset) -> bool:
    """Whether it holds all that is needed to score it again."""
    return all(name in result.variables for name in _NEEDED)


def metric_to_score(result: xr.Dataset, purpose: str) -> Metric:
    """The result's metric, which must be built in, as a result holds no code."""
    if (metric := built_in_metric(result)) is None:
        [name] = names(result, "metric")
        built_in = (m.name for m in built_in_metrics(result.attrs["target_kind"]) if m.name != name)
        raise PatchimpError(
            f"{purpose} needs the predictions to be scored again, and a result does not hold the "
            f"code of your own metric {name!r}. Pass `metric` as one of "
            f"{listing(built_in)}."
        )
    return metric


def saved_models(result: xr.Dataset) -> list[SavedModel]:
    """The result's models, once it is known to hold their predictions."""
    if missing := [name for name in _NEEDED if name not in result.variables]:
        raise PatchimpError(
            f"This needs the saved predictions, but the result lacks {listing(missing)}. "
            "Keep all of its variables."
        )
    return [SavedModel(result, number) for number in range(result.sizes["model"])]


def by_feature(result: xr.Dataset, variable: str = "prediction") -> Iterator[np.ndarray]:
    """Each feature's values, (model, draw, point[, label]), reading a few at a time."""
    cube = result.variables[variable]
    features, order = cube.sizes["feature"], ("feature", "model", "draw", "point")
    step = max(1, _BYTES_AT_ONCE * features // max(cube.nbytes, 1))
    for start in range(0, features, step):
        block = cube.isel(feature=slice(start, start + step)).compute()
        yield from block.transpose(*order, ..., missing_dims="ignore").values
