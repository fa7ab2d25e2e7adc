"""Score many sets of predictions against one set of observations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchimp._metrics.metric import Kind, Metric
from patchimp._metrics.scale import Scale

_VALUES_IN_CACHE = 1 << 16


@dataclass(frozen=True)
class Scorer:
    """One model's metrics on its scored rows."""

    kind: Kind
    metrics: Sequence[Metric]
    observed: np.ndarray  # (point, target): values or class numbers; NaN where missing
    weights: np.ndarray  # (point,)
    scale: Scale

    def __call__(self, predicted: np.ndarray) -> np.ndarray:
        """From raw outputs (..., point, output) to skill (metric, ..., target)."""
        cases = predicted.reshape(-1, *predicted.shape[-2:])
        skill = np.empty((len(self.metrics), len(cases), self.observed.shape[1]))
        step = max(1, _VALUES_IN_CACHE // cases[0].size)
        for start in range(0, len(cases), step):
            raw = cases[start : start + step].astype(np.float64, copy=False)
            units = self.scale.to_units(raw, exclusive=self.kind == "multiclass")
            for target in range(self.observed.shape[1]):
                skill[:, start : start + step, target] = self._score(target, raw, units)
        return skill.reshape(len(self.metrics), *predicted.shape[:-2], -1)

    def _score(self, target: int, raw: np.ndarray, units: np.ndarray) -> list[np.ndarray]:
        known = ~np.isnan(self.observed[:, target])
        points = slice(None) if known.all() else known
        outputs = slice(None) if self.kind == "multiclass" else target
        weights = self.weights[points] / self.weights[points].sum()

        def pair(observed: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return observed[points, target], np.ascontiguousarray(predicted[:, points, outputs])

        in_units = in_model_space = pair(self.observed, units)
        if self.kind == "continuous":
            in_model_space = pair(self.scale.forward(self.observed), raw)
        with np.errstate(all="ignore"):
            return [
                metric.kernel(*(in_model_space if metric.in_model_space else in_units), weights)
                for metric in self.metrics
            ]
