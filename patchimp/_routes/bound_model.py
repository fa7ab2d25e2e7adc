"""A model tied to one store: what it takes, how its output is read, and which rows it scores."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.pool import Argument, Pool, no_tick
from patchimp._metrics.scale import Scale
from patchimp._models.adapters.base import Adapter
from patchimp._models.outputs import Outputs
from patchimp._routes.direct import Direct
from patchimp._routes.expected import Expected
from patchimp._routes.rounding import rounding_share

ThreadSettings: TypeAlias = Callable[[], AbstractContextManager[object]]


def _callers_thread_settings() -> ThreadSettings:
    """Return a way to give any thread the caller's scikit-learn settings.

    `set_config` holds for one thread only, yet it decides what a pipeline's steps pass on.
    """
    sklearn = sys.modules.get("sklearn")
    if sklearn is None:
        return nullcontext
    transform_output = sklearn.get_config()["transform_output"]
    if transform_output == "default":
        return nullcontext
    return partial(sklearn.config_context, transform_output=transform_output)


@dataclass(frozen=True, eq=False)
class BoundModel:
    """One of a call's models, ready to be called. Trying it gives a `Runner`."""

    name: str
    adapter: Adapter
    inputs: BoundInputs
    outputs: Outputs
    rows: np.ndarray  # the positions in the store that it is scored on, sorted
    sample: Pool  # the first few of those rows, to try it on
    batch_size: int | None  # the user's cap on the rows in one call
    model_lock: AbstractContextManager[object]  # a lock, unless threads may call it at once
    expected: Expected | None = None
    thread_settings: ThreadSettings = field(default_factory=_callers_thread_settings)

    @property
    def scale(self) -> Scale:
        return self.outputs.scale

    @property
    def rounding_share(self) -> float:
        """The share of its predictions' spread that a check puts down to rounding."""
        return rounding_share(self.adapter.rounds_coarsely)

    @property
    def direct(self) -> Direct:
        """The route that calls the model itself. It knows no units yet."""
        rows_in_budget = max(1, self.adapter.batch_bytes // self.inputs.row_bytes)
        return Direct(self.call, units=[], batch_rows=self.batch_size or rows_in_budget)

    def call(self, arguments: Sequence[Argument]) -> np.ndarray:
        """Return the (row, output) predictions for one batch of the model's arguments."""
        row_count = len(arguments[0])
        if self.inputs.tabulates_late:  # its rings are swapped by now, so cells may be averaged
            arguments = [self.inputs.tabulated(arguments)]
        with self.model_lock, self.thread_settings():  # its lock, and scikit-learn's settings
            raw_output = self.adapter(*arguments)
            return self.outputs(raw_output, row_count)

    def predict_unswapped(self, pool: Pool) -> np.ndarray:
        """Return the model's own (row, output) predictions for a pool's rows as they are."""
        return self.direct.predict(self.inputs.feed(pool), swaps=[], tick=no_tick).baseline

    def sample_arguments(self) -> Sequence[Argument]:
        """Return the model's arguments for the few rows that it is tried on."""
        return self.inputs.feed(self.sample).arguments
