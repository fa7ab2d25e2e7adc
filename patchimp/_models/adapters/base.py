"""What patchimp asks of a model. Each framework overrides only what is special about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._models.route import Argument, Block, Route, Swap

Layout: TypeAlias = Literal["channels_first", "channels_last", "table"]


@dataclass(frozen=True)
class Workload:
    """What a shortcut is built for."""

    sample: Block  # a few dozen real rows at most
    swaps: Sequence[Swap]  # none is empty
    rows: int  # in the whole run
    read: Callable[[Any, int], np.ndarray]  # (what the model returns, rows) -> (row, output)
    batch_size: int | None  # the user's cap on the rows in one call
    direct_seconds: float  # roughly, on one core; infinite where the user insists on a shortcut


class Adapter:
    """Calls a function on NumPy arrays, or on a DataFrame in the table layout.

    An adapter is made when a run starts, never changes the user's model, and can be pickled
    with cloudpickle.
    """

    layout: Layout = "channels_first"  # what it is given when there are no `Inputs`
    takes_frames = True  # if not, a table reaches it as one float array
    thread_safe = False  # if not, that is checked, and calls take turns where it fails
    batch_bytes = 8 << 20  # of arguments in one call, unless the user sets `batch_size`

    def __init__(
        self, predictor: Any, device: str | None, predict_kwargs: Mapping[str, Any]
    ) -> None:
        self.predictor = predictor
        self.predict_kwargs = dict(predict_kwargs)
        self.on_gpu = False
        self.use_device(device)

    def use_device(self, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise PatchimpError(
                f"device={device!r} is for PyTorch modules. Leave it out, and set the device of "
                f"this {type(self.predictor).__name__} in its own library."
            )

    def __call__(self, *arguments: Argument) -> Any:
        """Predict one batch, which it may edit. Returns an array, or a list or dict of them."""
        return self.predictor(*arguments, **self.predict_kwargs)

    def columns(self, available: Sequence[str]) -> Sequence[str] | None:
        """The columns that the model names, in its order, whether they are available or not."""
        return None

    def classes(self) -> Sequence[Any] | None:
        """The labels of its probability columns. A single column is the last of them."""
        return None

    def training_table(self) -> pd.DataFrame | np.ndarray | None:
        """The predictors that it was fitted on, where it keeps them."""
        return None

    def weights_digest(self) -> str | None:
        """A hash of what it has learnt, the same in every process and after reloading."""
        return None

    def shortcut(self, workload: Workload) -> Route | None:
        """A faster route, if there is one that would earn back its set-up."""
        return None
