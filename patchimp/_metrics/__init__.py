"""Skill from predictions: NumPy kernels, with no labels and no dask."""

from patchimp._metrics.custom import custom_metric
from patchimp._metrics.jackknife import Jackknife
from patchimp._metrics.kernels import Fit
from patchimp._metrics.metric import (
    Kind,
    Metric,
    built_in_metrics,
    default_metric,
    metric_names,
    metrics_for,
)
from patchimp._metrics.observations import Observations
from patchimp._metrics.scale import Scale
from patchimp._metrics.scorer import Scorer

__all__ = [
    "Fit",
    "Jackknife",
    "Kind",
    "Metric",
    "Observations",
    "Scale",
    "Scorer",
    "built_in_metrics",
    "custom_metric",
    "default_metric",
    "metric_names",
    "metrics_for",
]
