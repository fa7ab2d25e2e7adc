"""Name a metric as a reader of a paper would, for the axes and captions of figures."""

from collections.abc import Sequence

import xarray as xr

from patchimp._report.contents import names, target_of

_WORDS = {
    "ccc": "concordance",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "variance explained",
    "auc": "area under the ROC curve",
    "log_loss": "cross-entropy",
    "brier": "Brier score",
    "tss": "true skill statistic",
    "boyce": "Boyce index",
}
_TRANSFORM_SUFFIX = "_transform"  # ends the name of a metric that is taken before any inverse
_NAMED_TRANSFORMS = ("log", "log10", "log2", "log1p", "sqrt", "logit")


def metric_in_words(results: Sequence[xr.Dataset]) -> str:
    """Name the one metric that some results share, such as "concordance of log(clay)"."""
    [metric] = names(results[0], "metric")
    plain_metric = metric.removesuffix(_TRANSFORM_SUFFIX)
    if plain_metric == metric or plain_metric not in _WORDS:
        return _WORDS.get(metric, metric.replace("_", " "))
    transformed_targets: set[tuple[str, str]] = set()
    for result in results:
        transforms = names(result, "transform") if "transform" in result.variables else ["custom"]
        transformed_targets.update((transform, target_of(result)) for transform in transforms)
    transform, target = min(transformed_targets)
    if len(transformed_targets) == 1 and transform in _NAMED_TRANSFORMS:
        return f"{_WORDS[plain_metric]} of {transform}({target})"
    return f"{_WORDS[plain_metric]} on the model's scale"
