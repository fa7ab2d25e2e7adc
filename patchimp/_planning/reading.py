"""How a model's output is to be read: what is picked from it, its classes and its space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from patchimp._inputs.bound import BoundInputs
from patchimp._metrics.scale import Scale
from patchimp._models.adapters.base import Adapter
from patchimp._models.model import Model
from patchimp._models.outputs import Outputs
from patchimp._models.picking import Picker
from patchimp._routes.probes import explained_failure
from patchimp._routes.runner import Runner


def own_outputs(
    name: str, model: Model, adapter: Adapter, inputs: BoundInputs, has_target: bool
) -> Outputs:
    """What one model says of its output, before the targets of the whole run are known."""
    picker = None
    if model.output is not None:
        picker = Picker(name, model.output, adapter.classes(), inputs.layout == "channels_last")
        # Either class scores as both do, and alone the first would be taken for the last.
        if has_target and model.classes is None and picker.picks_one_of_two_classes():
            picker = None
    classes = adapter.classes() if model.classes is None and picker is None else model.classes
    labels = None if classes is None else pd.Index(classes).tolist()
    return Outputs(name, Scale(model.transform, model.clip), picker, labels)


def stand_in_targets(
    runners: Sequence[Runner], size: int
) -> tuple[dict[str, pd.Series], list[Any]]:
    """For a call with no target: empty ones for what the first model returns, and all classes."""
    first, classes = runners[0], [runner.outputs.own_classes for runner in runners]
    arguments = [argument.copy() for argument in first.inputs.feed(first.sample).arguments]
    with explained_failure(first.name, arguments):
        raw = first.adapter(*arguments)
    outputs = first.outputs.names_in(raw, len(first.sample.rows))
    if first.scale.of_classes:
        classes = [own or list(range(max(len(outputs), 2))) for own in classes]
    names = ["prediction"] if any(classes) else outputs
    return {name: pd.Series(np.full(size, np.nan)) for name in names}, classes
