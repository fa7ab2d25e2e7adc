"""What patchimp asks of a model. Each framework overrides only what is special about it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument, Layout

# These are the user's own objects, or a framework's.
Predictor: TypeAlias = Any  # a fitted model of any framework, a function, or an ONNX file's path
RawOutput: TypeAlias = Any  # what a predictor returns: an array, or a list or dict of them
Label: TypeAlias = Any  # what a class is called: a number, a string or a boolean


class Adapter:
    """Calls a function on NumPy arrays, or on a DataFrame in the table layout.

    An adapter is made when a run starts, never changes the user's model, and can be pickled
    with cloudpickle.
    """

    layout: Layout = "channels_first"  # what the model is given when there are no `Inputs`
    takes_frames = True  # if not, a table reaches the model as one float array
    rounds_coarsely = False  # as a GPU does, which may multiply in TF32
    thread_safe = False  # if not, calls take turns
    batch_bytes = 8 << 20  # of arguments in one call, unless the user sets `batch_size`
    input_names: Sequence[str] | None = None  # of its arguments, if it takes them by name
    takes_keywords = False  # if not, arguments that have names reach it as one dict

    def __init__(
        self, predictor: Predictor, device: str | None, predict_kwargs: Mapping[str, Any]
    ) -> None:
        """Take the user's model and the keywords for its calls, and ready it on the device."""
        self.predictor = predictor
        self.predict_kwargs = dict(predict_kwargs)
        self.on_gpu = False
        self.read_model(predictor)
        self.use_device(device)

    def read_model(self, predictor: Predictor) -> None:
        """Refuse a model that cannot be used, and note what it says of itself."""

    def use_device(self, device: str | None) -> None:
        """Get ready to predict on a device, or refuse one that the model cannot be moved to."""
        if device not in (None, "cpu"):
            raise PatchimpError(
                f"device={device!r} is for PyTorch modules. Leave it out, and set the device of "
                f"this {type(self.predictor).__name__} in its own library."
            )

    def __call__(self, *arguments: Argument) -> RawOutput:
        """Predict one batch. The model may edit the arguments."""
        return self.apply(self.predictor, arguments)

    def name_inputs(self, names: Sequence[str]) -> None:
        """Note that the arguments will come in this order, and go to the model by these names."""
        self.input_names = names
        function: Predictor = getattr(self.predictor, "forward", self.predictor)
        with suppress(ValueError, TypeError):  # compiled code may have no signature
            self.takes_keywords = set(names) <= set(inspect.signature(function).parameters)

    def apply(self, function: Callable[..., RawOutput], arguments: Sequence[object]) -> RawOutput:
        """Call the model, or a copy of it, with the arguments in the form that it takes."""
        if self.input_names is None:
            return function(*arguments, **self.predict_kwargs)
        by_name = dict(zip(self.input_names, arguments, strict=True))
        if self.takes_keywords:
            return function(**by_name, **self.predict_kwargs)
        return function(by_name, **self.predict_kwargs)

    def columns(self, available: Sequence[str]) -> Sequence[str] | None:
        """Return the columns that the model names, in its order; None if it names none.

        They are spelt as in ``available``, the data's columns, but need not all be among those.
        """
        return None

    def classes(self) -> Sequence[Label] | None:
        """Return the labels of its probability columns. A single column is the last of them."""
        return None

    def training_table(self) -> pd.DataFrame | np.ndarray | None:
        """Return the table that the model was fitted on, if it keeps that."""
        return None

    def weights_digest(self) -> str | None:
        """Return a hash of what it has learnt, the same in every process and after reloading."""
        return None
