"""How a model's output is to be read: what is picked from it, its classes and its space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from patchimp._core.reticulate import is_called_from_r
from patchimp._inputs.bound import BoundInputs
from patchimp._metrics.scale import Scale
from patchimp._models.adapters.base import Adapter
from patchimp._models.model import Model
from patchimp._models.observed import Targets
from patchimp._models.outputs import Outputs
from patchimp._models.picking import Picker
from patchimp._routes.bound_model import BoundModel
from patchimp._routes.trial import raw_sample_output


def declared_outputs(
    name: str,
    model: Model,
    adapter: Adapter,
    inputs: BoundInputs,
    target_columns: Mapping[str, pd.Series],
) -> Outputs:
    """Collect what one model says of its output, before the targets of the run are known.

    The picker applies the model's ``output``, which chooses a part of what it returns.
    """
    picker = None
    if model.output is not None:
        channels_last = inputs.layout == "channels_last"
        picker = Picker(name, model.output, adapter.classes(), channels_last)
        # A lone column is read as the last class, so picking the first would turn the skill over.
        # Both columns together score the same as either, so both are kept.
        if target_columns and model.classes is None and picker.picks_one_of_two_classes():
            picker = None
    classes = model.classes
    if classes is None and picker is None:
        classes = adapter.classes()
    if classes is None and is_called_from_r():
        classes = _factor_levels(target_columns)
    class_labels = None if classes is None else pd.Index(classes).tolist()
    return Outputs(name, Scale(model.transform, model.clip), picker, class_labels)


def _factor_levels(target_columns: Mapping[str, pd.Series]) -> list[str] | None:
    """Return the levels of a lone target that is a factor, in the order of R's models."""
    if len(target_columns) != 1:
        return None
    (column,) = target_columns.values()
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return None
    return column.cat.remove_unused_categories().cat.categories.tolist()


def find_targets(
    models: Sequence[BoundModel],
    target_columns: dict[str, pd.Series],
    points: np.ndarray,
    weights: np.ndarray,
) -> Targets:
    """Work out what the run predicts, from the target's columns and the models' own classes.

    A call with no target gets an empty one for each value that its first model returns.
    ``points`` are the scored rows, and ``weights`` has a weight for every row of the store.
    """
    model_classes = [bound.outputs.model_classes for bound in models]
    if not target_columns:
        first = models[0]
        target_names = first.outputs.names_in(raw_sample_output(first), len(first.sample.rows))
        if first.scale.of_classes:
            numbered_classes = list(range(max(len(target_names), 2)))
            model_classes = [classes or numbered_classes for classes in model_classes]
        if any(model_classes):
            target_names = ["prediction"]
        target_columns = {name: pd.Series(np.full(len(weights), np.nan)) for name in target_names}
    scales = [bound.scale for bound in models]
    return Targets.of(target_columns, points, weights, model_classes, scales)


def reading_for(bound: BoundModel, targets: Targets) -> BoundModel:
    """Return the model with its output read as these targets, in the run's order of classes."""
    outputs = replace(
        bound.outputs, kind=targets.kind, targets=targets.names, classes=targets.classes
    )
    return replace(bound, outputs=outputs)
