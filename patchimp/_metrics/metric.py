"""The metrics for each kind of target."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._metrics import kernels
from patchimp._metrics.observations import Observations
from patchimp._metrics.scale import Scale

TargetKind: TypeAlias = Literal["continuous", "binary", "multiclass"]
Formula: TypeAlias = Callable[[kernels.Fit], np.ndarray]


class Metric(NamedTuple):
    """A measure of skill, with its direction."""

    name: str
    formula: Formula
    greater_is_better: bool
    in_model_space: bool = False  # it compares the transformed target with the unclipped output

    def kernel(
        self, observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the skill of each case of (case, point) or (case, point, class) predictions."""
        sample = Observations(observed, weights)
        return self.formula(kernels.Fit(sample, np.ascontiguousarray(predicted)))

    def lost(self, baseline: np.ndarray, swapped: np.ndarray) -> np.ndarray:
        """Return the skill that a swap loses: a drop in a score, or a rise in an error."""
        return baseline - swapped if self.greater_is_better else swapped - baseline


_RMSE = Metric("rmse", kernels.rmse, greater_is_better=False)
_LOG_LOSS = Metric("log_loss", kernels.log_loss, greater_is_better=False)
_BRIER = Metric("brier", kernels.brier, greater_is_better=False)
_AUC = Metric("auc", kernels.auc, greater_is_better=True)
_TSS = Metric("tss", kernels.tss, greater_is_better=True)
_BOYCE = Metric("boyce", kernels.boyce, greater_is_better=True)
_AVERAGE_PRECISION = Metric("average_precision", kernels.average_precision, greater_is_better=True)

# For a target of classes, the first is the default.
_BUILT_IN: dict[TargetKind, tuple[Metric, ...]] = {
    "continuous": (
        Metric("ccc", kernels.ccc, greater_is_better=True),
        _RMSE,
        Metric("mae", kernels.mae, greater_is_better=False),
        Metric("r2", kernels.r2, greater_is_better=True),
        Metric("rmse_transform", kernels.rmse, greater_is_better=False, in_model_space=True),
        Metric("ccc_transform", kernels.ccc, greater_is_better=True, in_model_space=True),
        Metric("r2_transform", kernels.r2, greater_is_better=True, in_model_space=True),
    ),
    "binary": (_AUC, _LOG_LOSS, _BRIER, _RMSE, _TSS, _BOYCE, _AVERAGE_PRECISION),
    "multiclass": (_LOG_LOSS, Metric("accuracy", kernels.accuracy, greater_is_better=True), _BRIER),
}
_NEED_NO_PROBABILITIES = (_AUC, _TSS, _BOYCE, _AVERAGE_PRECISION)


def built_in_metrics(kind: TargetKind) -> tuple[Metric, ...]:
    return _BUILT_IN[kind]


def metrics_for(kind: TargetKind, scales: Sequence[Scale]) -> tuple[Metric, ...]:
    """Return the built-in metrics that have a meaning for all the models with these scales.

    The transform "scores" marks suitability on any scale, which only metrics of rank can judge.
    """
    if not any(scale.name == "scores" for scale in scales):
        return _BUILT_IN[kind]
    if kind != "binary":
        raise PatchimpError(
            "transform='scores' is for a target of two classes. For more classes, return their "
            "probabilities or logits; for a quantity, drop `transform`."
        )
    return _NEED_NO_PROBABILITIES


def default_metric(kind: TargetKind, scales: Sequence[Scale]) -> str:
    """Name the metric that ranks the features of these models, unless the user picks another.

    For a quantity it is the error that the models were fitted to make small. A measure of
    agreement such as the CCC can rise when a feature that the model needs is swapped.
    """
    if kind != "continuous":
        return _BUILT_IN[kind][0].name
    transform = scales[0].transform
    is_shared = all(scale.transform == transform for scale in scales)
    # "rmse_transform" is the RMSE of the transformed target, such as its logarithm.
    return "rmse_transform" if is_shared and transform is not None else "rmse"


def metric_names() -> list[str]:
    """Return the names of the built-in metrics of all kinds of target, each once."""
    names = [metric.name for metrics in _BUILT_IN.values() for metric in metrics]
    return list(dict.fromkeys(names))
