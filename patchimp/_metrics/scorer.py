"""Score many sets of predictions against one set of observations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import Kind, Metric
from patchimp._metrics.observations import Observations
from patchimp._metrics.scale import Scale

_VALUES_IN_CACHE = 1 << 15


class _Target(NamedTuple):
    points: slice | np.ndarray  # those that have it
    in_units: Observations
    in_model_space: Observations


@dataclass(frozen=True)
class Scorer:
    """One model's metrics on its scored rows."""

    kind: Kind
    metrics: Sequence[Metric]
    observed: np.ndarray  # (point, target): values or class numbers; NaN where missing
    weights: np.ndarray  # (point,)
    scale: Scale

    def __call__(self, predicted: np.ndarray) -> np.ndarray:
        """From raw outputs (..., point, output) to skill (metric, ..., target).

        A target that no row has gets NaN.
        """
        cases = predicted.reshape(-1, *predicted.shape[-2:])
        skill = np.full((len(self.metrics), len(cases), self.observed.shape[1]), np.nan)
        step = max(1, _VALUES_IN_CACHE // cases[0].size)
        for start in range(0, len(cases), step):
            raw = self.scale.to_float(cases[start : start + step], self.kind != "continuous")
            units = self.scale.to_units(raw, exclusive=self.kind == "multiclass")
            for number in self._targets:
                skill[:, start : start + step, number] = self._score(number, raw, units)
        return skill.reshape(len(self.metrics), *predicted.shape[:-2], -1)

    @cached_property
    def _targets(self) -> dict[int, _Target]:
        observed = self.observed.astype(np.float64, copy=False)
        transformed = self.scale.forward(observed) if self.kind == "continuous" else observed
        targets = {}
        for number, known in enumerate(~np.isnan(observed.T) & (self.weights > 0)):
            if known.any():
                weights = self.weights[known].astype(np.float64)
                targets[number] = _Target(
                    slice(None) if known.all() else np.flatnonzero(known),
                    Observations(observed[known, number], weights),
                    Observations(transformed[known, number], weights),
                )
        return targets

    def _score(self, number: int, raw: np.ndarray, units: np.ndarray) -> list[np.ndarray]:
        target = self._targets[number]
        outputs = slice(None) if self.kind == "multiclass" else number

        def fit(sample: Observations, predicted: np.ndarray) -> Fit:
            return Fit(sample, np.ascontiguousarray(predicted[:, target.points, outputs]))

        in_units = in_model_space = fit(target.in_units, units)
        if self.kind == "continuous" and units is not raw:
            in_model_space = fit(target.in_model_space, raw)
        # With no transform or clip, the two spaces are one, and so are their metrics.
        jobs = [(m.formula, in_model_space if m.in_model_space else in_units) for m in self.metrics]
        with np.errstate(all="ignore"):
            skill = {job: job[0](job[1]) for job in dict.fromkeys(jobs)}
        return [skill[job] for job in jobs]
