"""Score many sets of predictions against one set of observations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import Formula, Metric, TargetKind
from patchimp._metrics.observations import Observations
from patchimp._metrics.scale import Scale

_VALUES_IN_CACHE = 1 << 15  # so few predictions are scored at a time that they stay in the cache


class _ObservedTarget(NamedTuple):
    """One target, at the points where it is known and has a weight."""

    number: int  # its position among the targets
    point_positions: slice | np.ndarray
    in_units: Observations
    in_model_space: Observations


@dataclass(frozen=True)
class Scorer:
    """One model's metrics on its scored rows."""

    kind: TargetKind
    metrics: Sequence[Metric]
    observed: np.ndarray  # (point, target): values or class numbers; NaN where missing
    weights: np.ndarray  # (point,)
    scale: Scale

    def __call__(self, predicted: np.ndarray) -> np.ndarray:
        """Turn raw outputs, (..., point, output), into skill, (metric, ..., target).

        A target that no row has gets NaN.
        """
        *case_shape, point_count, output_count = predicted.shape
        cases = predicted.reshape(-1, point_count, output_count)  # (case, point, output)
        skill = np.full((len(self.metrics), len(cases), self.observed.shape[1]), np.nan)
        cases_per_batch = max(1, _VALUES_IN_CACHE // (point_count * output_count))
        for start in range(0, len(cases), cases_per_batch):
            batch_slice = slice(start, start + cases_per_batch)
            in_model_space = self.scale.to_float(
                cases[batch_slice], of_classes=self.kind != "continuous"
            )
            in_units = self.scale.to_units(in_model_space, exclusive=self.kind == "multiclass")
            for target in self._targets:
                skill[:, batch_slice, target.number] = self._score(target, in_model_space, in_units)
        return skill.reshape(len(self.metrics), *case_shape, -1)

    @cached_property
    def _targets(self) -> list[_ObservedTarget]:
        """The observations of each target that some point has, in its units and transformed."""
        observed = self.observed.astype(np.float64, copy=False)  # (point, target)
        transformed = self.scale.forward(observed) if self.kind == "continuous" else observed
        targets = []
        for number in range(observed.shape[1]):
            is_scored = ~np.isnan(observed[:, number]) & (self.weights > 0)  # (point,)
            if not is_scored.any():
                continue
            weights = self.weights[is_scored].astype(np.float64)
            target = _ObservedTarget(
                number,
                point_positions=slice(None) if is_scored.all() else np.flatnonzero(is_scored),
                in_units=Observations(observed[is_scored, number], weights),
                in_model_space=Observations(transformed[is_scored, number], weights),
            )
            targets.append(target)
        return targets

    def _score(
        self, target: _ObservedTarget, in_model_space: np.ndarray, in_units: np.ndarray
    ) -> list[np.ndarray]:
        """Return each metric's (case,) skill, from (case, point, output) arrays in both spaces.

        The predictions come twice: as the model gives them, and with its transform undone.
        """
        target_outputs = slice(None) if self.kind == "multiclass" else target.number

        def of_target(predicted: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(predicted[:, target.point_positions, target_outputs])

        fit_in_units = Fit(target.in_units, of_target(in_units))
        if self.kind == "continuous" and in_units is not in_model_space:
            fit_in_model_space = Fit(target.in_model_space, of_target(in_model_space))
        else:
            fit_in_model_space = fit_in_units

        # With no transform or clip the two spaces are one, and their metrics are computed once.
        skill_so_far: dict[tuple[Formula, Fit], np.ndarray] = {}
        skill_by_metric = []
        with np.errstate(all="ignore"):
            for metric in self.metrics:
                fit = fit_in_model_space if metric.in_model_space else fit_in_units
                if (metric.formula, fit) not in skill_so_far:
                    skill_so_far[metric.formula, fit] = metric.formula(fit)
                skill_by_metric.append(skill_so_far[metric.formula, fit])
        return skill_by_metric
