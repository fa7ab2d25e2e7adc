"""The answer that several methods share: each draw's predictions, and the skill that they lose."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import unknown, warn
from patchimp._core.lazy import is_lazy
from patchimp._inputs.units import Unit
from patchimp._methods import misleading
from patchimp._methods.question import Question, Read, Study, Total, Variables
from patchimp._methods.result import text
from patchimp._metrics import Scorer, custom_metric, default_metric, metric_names, metrics_for
from patchimp._metrics.misreading import doubt_logits

_KNOTS = 4097


def check_metric(metric: Any) -> None:
    if not (callable(metric) or metric in (None, "auto", *metric_names())):
        raise unknown("metric", metric, [*metric_names(), "auto"])


class SkillLost(Question):
    def __init__(self, method: Any, study: Study, units: Sequence[Unit] | None = None) -> None:
        super().__init__(method, study, units)
        kind, observed, weights = self.targets.kind, self.targets.observed, self.targets.weights
        self._choose_metrics(method.metric)
        self.scorers = []
        for runner in self.runners:
            if not (varies := self.targets.varies(runner.rows)).all():
                cause = self.targets.why_unscored(runner.name, runner.rows)
                warn(f"{cause} there, and the importances are NaN. The other targets are scored.")
            scored = np.where(varies, observed[runner.rows], np.nan)
            self.scorers.append(
                Scorer(kind, self.metrics, scored, weights[runner.rows], runner.scale)
            )
        self.observed_range = np.stack([np.fmin.reduce(observed), np.fmax.reduce(observed)])

    def _choose_metrics(self, ranking: Any) -> None:
        targets, kind, points = self.targets, self.targets.kind, self.study.points
        scales = [runner.scale for runner in self.runners]
        scores = any(scale.name == "scores" for scale in scales)
        self.metrics = list(metrics_for(kind, scales))
        names = [metric.name for metric in self.metrics]
        if callable(ranking):
            tried = targets.varies(points).argmax()
            known = points[np.isfinite(targets.observed[points, tried])]
            observed, weights = targets.observed[known, tried], targets.weights[known]
            self.metrics.append(
                custom_metric(ranking, kind, targets.classes[tried], observed, weights, scores)
            )
            ranking = self.metrics[-1].name
        elif ranking is None:
            ranking = default_metric(kind, scales)
        elif ranking == "auto":
            ranking = "rmse" if kind == "continuous" else names[0]
        elif ranking not in names:
            raise unknown(
                f"metric for {'scores' if scores else f'a {kind} target'}:", ranking, names
            )
        self.ranked_by = ranking

    def sizes(self) -> dict[str, int]:
        return {"metric": len(self.metrics), "end": 2, "fact": 3}

    def variables(self) -> Variables:
        return {
            "importance": (("metric", "model", "feature", "draw", *self.by_target), float),
            "baseline": (("metric", "model", *self.by_target), float),
            "prediction": (("model", "feature", "draw", "point", *self.by_output), self.dtype),
            "baseline_prediction": (("model", "point", *self.by_output), self.dtype),
            "extremes": (("model", "feature", "end", *self.by_output), float),
            "outlier": (("model", "feature", "fact"), float),
            "baseline_outlier": (("model", "fact"), float),
        }

    def reduce(
        self, model: int, features: slice, read: Read, total: Total
    ) -> dict[str, np.ndarray]:
        scorer, baseline = self.scorers[model], read(slice(0, 1))
        cube = read(self.cases_of(features)).reshape(-1, self.draws, *baseline.shape[1:])
        low = np.minimum(cube.min(axis=(1, 2)), baseline.min(axis=1))
        high = np.maximum(cube.max(axis=(1, 2)), baseline.max(axis=1))
        found = {
            "importance": scorer(cube),  # the skill that is left, until `label`
            "prediction": cube,
            "extremes": np.stack([low, high], axis=1),
            "outlier": self._outliers(scorer, cube),
        }
        if features.start == 0:
            found["baseline"], found["baseline_prediction"] = scorer(baseline), baseline[0]
            found["baseline_outlier"] = self._outliers(scorer, baseline[None])
        return found

    def _outliers(self, scorer: Scorer, cube: np.ndarray) -> np.ndarray:
        if scorer.kind != "continuous" or self.ranked_by.endswith("_transform"):
            return np.zeros((len(cube), 3))
        return misleading.worst_outliers(scorer, cube, self.observed_range)

    def label(self, result: xr.Dataset) -> xr.Dataset:
        greater = np.array([metric.greater_is_better for metric in self.metrics], np.int8)
        left, baseline = result.variables["importance"], result.variables["baseline"]
        before = result.variables.get("draw_baseline", baseline)
        lost = (left - before).where(xr.Variable("metric", greater == 0), -left + before)
        added: dict[str, Any] = {"importance": lost}
        if not is_lazy(baseline.data):
            self._warn(result)
        if any(runner.scale.name == "custom" for runner in self.runners):
            added |= self._custom_scales(result.variables["extremes"].data)
        added["metric"] = ("metric", text(metric.name for metric in self.metrics))
        result = result.drop_vars(["extremes", "outlier", "baseline_outlier"])
        result.update(added | {"greater_is_better": ("metric", greater)})
        return result.set_coords("greater_is_better")

    def _warn(self, result: xr.Dataset) -> None:
        labels, points = self.study.store.variables["point"].values, self.study.points
        own, swapped = (result.variables[name].values for name in ("baseline_outlier", "outlier"))
        for model, runner in enumerate(self.runners):
            baseline = result.variables["baseline"].values[:, model]
            misleading.warn_if_unskilled(
                runner.name, self.scorers[model], baseline, self.targets.names
            )
            outputs = result.variables["baseline_prediction"].values[model].reshape(len(points), -1)
            doubt_logits(runner.name, runner.scale, outputs[np.searchsorted(points, runner.rows)])
            outliers = np.vstack([own[model], swapped[model]])
            misleading.warn_of_outliers(runner, outliers, self.names, labels[runner.rows])

    def _custom_scales(self, extremes: Any) -> dict[str, Any]:
        """A pair of functions cannot be saved as data, so what reports need of it is tabulated."""
        scales = [runner.scale for runner in self.runners]
        extremes = extremes.reshape(len(scales), 2 * len(self.names), -1)
        low, high = extremes.min(axis=1, keepdims=True), extremes.max(axis=1, keepdims=True)
        knots = low + (high - low) * np.linspace(0, 1, _KNOTS)[:, None]
        units = [
            own.rechunk(-1).map_blocks(scale.inverse, meta=np.empty((0, 0)))
            if is_lazy(own)
            else scale.inverse(own)
            for scale, own in zip(scales, knots, strict=True)
        ]
        observed = [scale.forward(self.targets.observed[self.study.points]) for scale in scales]
        tables = {
            "observed_transform": ("point", np.stack(observed)),
            "knot_output": ("knot", knots),
            "knot_units": ("knot", np.stack(units)),
        }
        return {
            name: (("model", along, *self.by_target), values if self.by_target else values[..., 0])
            for name, (along, values) in tables.items()
        }
