"""The metrics for each kind of target."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError
from patchimp._metrics import kernels
from patchimp._metrics.observations import Observations
from patchimp._metrics.scale import Scale

Kind: TypeAlias = Literal["continuous", "binary", "multiclass"]


class Metric(NamedTuple):
    name: str
    formula: Callable[[kernels.Fit], np.ndarray]
    greater_is_better: bool
    in_model_space: bool = False  # the transformed target against the unclipped output

    def kernel(
        self, observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The skill of each case of predictions, (case, point) or (case, point, class)."""
        return self.formula(
            kernels.Fit(Observations(observed, weights), np.ascontiguousarray(predicted))
        )

    def lost(self, baseline: Any, swapped: Any) -> Any:
        """The skill lost: a drop in a score, a rise in an error."""
        return baseline - swapped if self.greater_is_better else swapped - baseline


_RMSE = Metric("rmse", kernels.rmse, False)
_LOG_LOSS = Metric("log_loss", kernels.log_loss, False)
_BRIER = Metric("brier", kernels.brier, False)
_AUC = Metric("auc", kernels.auc, True)
_OF_SCORES = (
    Metric("tss", kernels.tss, True),
    Metric("boyce", kernels.boyce, True),
    Metric("average_precision", kernels.average_precision, True),
)
_BUILT_IN: dict[Kind, tuple[Metric, ...]] = {
    "continuous": (
        Metric("ccc", kernels.ccc, True),
        _RMSE,
        Metric("mae", kernels.mae, False),
        Metric("r2", kernels.r2, True),
        Metric("rmse_transform", kernels.rmse, False, in_model_space=True),
        Metric("ccc_transform", kernels.ccc, True, in_model_space=True),
    ),
    "binary": (_AUC, _LOG_LOSS, _BRIER, _RMSE, *_OF_SCORES),
    "multiclass": (_LOG_LOSS, Metric("accuracy", kernels.accuracy, True), _BRIER),
}


def built_in_metrics(kind: Kind) -> tuple[Metric, ...]:
    return _BUILT_IN[kind]


def metrics_for(kind: Kind, scales: Sequence[Scale]) -> tuple[Metric, ...]:
    """The built-in metrics that have a meaning for all these models."""
    if not any(scale.name == "scores" for scale in scales):
        return _BUILT_IN[kind]
    if kind != "binary":
        raise PatchimpError(
            "transform='scores' is for a target of two classes. For more classes, return their "
            "probabilities or logits; for a quantity, drop `transform`."
        )
    return _AUC, *_OF_SCORES


def default_metric(kind: Kind, scales: Sequence[Scale]) -> str:
    """The metric that ranks the features of these models, unless the user picks another.

    For a quantity it is the error that the models were fitted to make small. A measure of
    agreement such as the CCC can rise when a feature that the model needs is swapped.
    """
    if kind != "continuous":
        return _BUILT_IN[kind][0].name
    shared = all(scale.transform == scales[0].transform for scale in scales)
    return "rmse_transform" if shared and scales[0].transform is not None else "rmse"


def metric_names() -> list[str]:
    """The built-in metrics of all kinds of target."""
    return list(dict.fromkeys(metric.name for group in _BUILT_IN.values() for metric in group))
