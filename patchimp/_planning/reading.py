"""How a model's output is to be read: what is picked from it, its classes and its space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from patchimp._inputs.block import Pool
from patchimp._inputs.bound import BoundInputs
from patchimp._metrics import Scale
from patchimp._models.adapters.base import Adapter
from patchimp._models.model import Model
from patchimp._models.observed import Targets
from patchimp._models.outputs import Outputs
from patchimp._models.picking import Picker
from patchimp._routes.probes import explained_failure


class Reading:
    """What one model says of its output, before the targets of the whole run are known."""

    def __init__(
        self, name: str, model: Model, adapter: Adapter, inputs: BoundInputs, has_target: bool
    ) -> None:
        self.name, self.adapter, self.inputs = name, adapter, inputs
        self.scale = Scale(model.transform, model.clip)
        self.picker = None
        if model.output is not None:
            picker = Picker(name, model.output, adapter.classes(), inputs.layout == "channels_last")
            # Either class scores as both do, and alone the first would be taken for the last.
            if not (has_target and model.classes is None and picker.picks_one_of_two_classes()):
                self.picker = picker
        uses_own = model.classes is None and self.picker is None
        classes = adapter.classes() if uses_own else model.classes
        self.classes = None if classes is None else pd.Index(classes).tolist()

    def outputs(self, targets: Targets) -> Outputs:
        return Outputs(
            self.name,
            targets.kind,
            targets.names,
            targets.classes,
            self.classes,
            logits=self.scale.name == "logits",
            scores=self.scale.name == "scores",
            picker=self.picker,
        )

    def output_names(self, sample: Pool) -> list[str]:
        arguments = [argument.copy() for argument in self.inputs.block(sample).arguments]
        with explained_failure(self.name, arguments):
            raw = self.adapter(*arguments)
        outputs = Outputs(self.name, "continuous", [], [[]], None, False, picker=self.picker)
        return outputs.names_in(raw, len(sample.rows))


def stand_in_targets(
    readings: Sequence[Reading], sample: Pool, size: int
) -> tuple[dict[str, pd.Series], list[Any]]:
    """For a call with no target: empty ones for what the first model returns, and all classes."""
    outputs, classes = readings[0].output_names(sample), [own.classes for own in readings]
    if readings[0].scale.of_classes:
        classes = [own or list(range(max(len(outputs), 2))) for own in classes]
    names = ["prediction"] if any(classes) else outputs
    return {name: pd.Series(np.full(size, np.nan)) for name in names}, classes
