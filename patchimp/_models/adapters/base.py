"""What patchimp asks of a model. Each framework overrides only what is special about it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument, Layout


class Adapter:
    """Calls a function on NumPy arrays, or on a DataFrame in the table layout.

    An adapter is made when a run starts, never changes the user's model, and can be pickled
    with cloudpickle.
    """

    layout: Layout = "channels_first"  # what it is given when there are no `Inputs`
    takes_frames = True  # if not, a table reaches it as one float array
    rounds_coarsely = False  # as a GPU does, which may multiply in TF32
    thread_safe = False  # if not, calls take turns
    batch_bytes = 8 << 20  # of arguments in one call, unless the user sets `batch_size`
    input_names: Sequence[str] | None = None  # of its arguments, if it takes them by name
    takes_keywords = False  # if not, arguments that have names reach it as one dict

    def __init__(
        self, predictor: Any, device: str | None, predict_kwargs: Mapping[str, Any]
    ) -> None:
        self.predictor = predictor
        self.predict_kwargs = dict(predict_kwargs)
        self.on_gpu = False
        self.turns: AbstractContextManager[Any] = nullcontext()  # a lock, unless it is thread-safe
        self.read_model(predictor)
        self.use_device(device)

    def read_model(self, predictor: Any) -> None:
        """Refuse a model that cannot be used, and note what it says of itself."""

    def use_device(self, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise PatchimpError(
                f"device={device!r} is for PyTorch modules. Leave it out, and set the device of "
                f"this {type(self.predictor).__name__} in its own library."
            )

    def __call__(self, *arguments: Argument) -> Any:
        """Predict one batch, which it may edit. Returns an array, or a list or dict of them."""
        return self.apply(self.predictor, arguments)

    def name_inputs(self, names: Sequence[str]) -> None:
        """Its arguments will come in this order, and go to the model under these names."""
        self.input_names = names
        with suppress(ValueError, TypeError):  # compiled code may have no signature
            function = getattr(self.predictor, "forward", self.predictor)
            self.takes_keywords = set(names) <= set(inspect.signature(function).parameters)

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Call the model, or a copy of it, with the arguments in the form that it takes."""
        if self.input_names is None:
            return function(*arguments, **self.predict_kwargs)
        named = dict(zip(self.input_names, arguments, strict=True))
        if self.takes_keywords:
            return function(**named, **self.predict_kwargs)
        return function(named, **self.predict_kwargs)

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
