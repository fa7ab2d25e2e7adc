"""Put a study's models on the scale on which a method is to describe them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patchimp._core.errors import listing, warn
from patchimp._methods.study import Study
from patchimp._models.rescaled import (
    LARGEST_LOGIT,
    LEAST_PROBABILITY,
    RescaledOutputs,
    ScaleName,
    on_scale,
)
from patchimp._routes.bound_model import BoundModel
from patchimp._routes.trial import check_measurable


def study_on_scale(study: Study, scale_name: ScaleName, keep_scores: bool = False) -> Study:
    """Return the study with models that seem to predict on this scale. Doing it twice is safe.

    A classifier's raw scores, which are no probabilities, have no other scale. They are refused, or
    with ``keep_scores`` left as they are.
    """
    models = []
    for bound in study.models:
        is_kept = keep_scores and bound.scale.name == "scores"
        outputs = bound.outputs if is_kept else on_scale(bound.outputs, scale_name)
        if outputs is not bound.outputs:
            check_measurable(bound)  # as some mistakes show only on the model's own scale
        models.append(replace(bound, outputs=outputs))
    return replace(study, models=models)


def warn_of_certainty(models: Sequence[BoundModel], predictions: Sequence[np.ndarray]) -> None:
    """Warn if any model's rescaled predictions are the logits that stand for 0 or 1.

    ``predictions`` holds one array for each model.
    """
    names = []
    for bound, predicted in zip(models, predictions, strict=True):
        outputs = bound.outputs
        has_logits = isinstance(outputs, RescaledOutputs) and outputs.scale_name == "logit"
        if has_logits and np.isclose(np.abs(predicted), LARGEST_LOGIT).any():
            names.append(bound.name)
    if names:
        warn(
            f"Model {listing(names)} gives probabilities within {LEAST_PROBABILITY:g} of 0 or 1. "
            f"Their logits were taken as ±{LARGEST_LOGIT:.0f}, which can outweigh all else. Bound "
            "them with Model(clip=(0.01, 0.99)), or use scale='target'."
        )
