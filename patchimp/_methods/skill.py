"""The answer that several methods share: each draw's predictions, and the skill that they lose."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import unknown, warn
from patchimp._core.lazy import is_lazy
from patchimp._inputs.units import Unit
from patchimp._methods import misleading
from patchimp._methods.question import Question, Read, Reduced, Study, Total, Variables
from patchimp._methods.result import text
from patchimp._metrics.class_outputs import doubt_logits
from patchimp._metrics.custom import custom_metric
from patchimp._metrics.metric import default_metric, metric_names, metrics_for
from patchimp._metrics.scorer import Scorer

_KNOTS = 4097
_PASSING = ("extremes", "outlier", "baseline_outlier")  # reduced for `finish`, and not kept


def check_metric(metric: Any) -> None:
    if not (callable(metric) or metric in (None, "auto", *metric_names())):
        raise unknown("metric", metric, [*metric_names(), "auto"])


class SkillLost(Question):
    result_kind = "skill lost"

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
        scorer, wanted = self.scorers[model], self.cases_of(features)
        before = 0 if features.start else wanted.start  # the baseline is scored with the first slab
        cases = read(slice(wanted.start - before, wanted.stop))
        skill, baseline = scorer(cases), cases[:1] if before else read(slice(0, 1))
        cube = cases[before:].reshape(-1, self.draws, *cases.shape[1:])
        low = np.minimum(cube.min(axis=(1, 2)), baseline.min(axis=1))
        high = np.maximum(cube.max(axis=(1, 2)), baseline.max(axis=1))
        found = {
            "importance": skill[:, before:],  # the skill that is left, until `finish`
            "prediction": cube,
            "extremes": np.stack([low, high], axis=1),
            "outlier": self._outliers(scorer, cube),
        }
        if before:
            found["baseline"], found["baseline_prediction"] = skill[:, :1], baseline[0]
            found["baseline_outlier"] = self._outliers(scorer, baseline[None])
        return found

    def _outliers(self, scorer: Scorer, cube: np.ndarray) -> np.ndarray:
        if scorer.kind != "continuous" or self.ranked_by.endswith("_transform"):
            return np.zeros((len(cube), 3))
        return misleading.worst_outliers(scorer, cube, self.observed_range)

    def finish(self, reduced: Reduced) -> Reduced:
        if not is_lazy(reduced["baseline"].data):
            self._warn({name: own.values for name, own in reduced.items()})
        left, before = reduced["importance"], reduced.get("draw_baseline", reduced["baseline"])
        signs = [-1 if metric.greater_is_better else 1 for metric in self.metrics]
        lost = (left - before) * xr.Variable("metric", signs) + 0.0  # or a 0 would print as -0
        finished = reduced | {"importance": lost}
        if any(runner.scale.name == "custom" for runner in self.runners):
            finished |= self._custom_scales(reduced["extremes"].data)
        return {name: own for name, own in finished.items() if name not in _PASSING}

    def coordinates(self) -> dict[str, Any]:
        greater = np.array([metric.greater_is_better for metric in self.metrics], np.int8)
        names = text(metric.name for metric in self.metrics)
        return {"metric": names, "greater_is_better": ("metric", greater)}

    def _warn(self, values: dict[str, np.ndarray]) -> None:
        labels, points = self.study.store.variables["point"].values, self.study.points
        for model, runner in enumerate(self.runners):
            baseline = values["baseline"][:, model]
            misleading.warn_if_unskilled(
                runner.name, self.scorers[model], baseline, self.targets.names
            )
            outputs = values["baseline_prediction"][model].reshape(len(points), -1)
            doubt_logits(runner.name, runner.scale, outputs[np.searchsorted(points, runner.rows)])
            outliers = np.vstack([values["baseline_outlier"][model], values["outlier"][model]])
            misleading.warn_of_outliers(runner, outliers, self.names, labels[runner.rows])

    def _custom_scales(self, extremes: Any) -> Reduced:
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
        last = slice(None) if self.by_target else 0
        return {
            name: xr.Variable(("model", dim, *self.by_target), own[..., last])
            for name, (dim, own) in tables.items()
        }
