"""Keras 3 models, on any backend."""

import inspect
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument
from patchimp._models.adapters.tensors import (
    Declared,
    NetworkAdapter,
    batch_bytes_for,
    holds_codes,
    in_batches,
    map_arrays,
)

_TRACING = threading.RLock()


class KerasAdapter(NetworkAdapter):
    """Calls the model compiled, as `predict_on_batch` would, but stores nothing on it."""

    framework = "Keras"

    def read_model(self, predictor: Any) -> None:
        if not isinstance(predictor, keras.Layer) or not predictor.built:
            raise PatchimpError(
                f"This {type(predictor).__name__} is not a built Keras model. Fit it or load its "
                "weights first."
            )
        self.declare(_declared_inputs(predictor), keras.config.image_data_format())
        self.batch_bytes = batch_bytes_for(4 * predictor.count_params(), least=4 << 20)
        self._start()

    def _start(self) -> None:
        # `predict`'s own options, such as `verbose`, do not bear on what it returns.
        ignored = inspect.signature(keras.Model.predict).parameters
        self.options = {k: v for k, v in self.predict_kwargs.items() if k not in ignored}
        self.jit = _may_compile(self.predictor)
        self._compiled = Compiled(self.forward, self.predictor.variables, self.jit)

    def __call__(self, *arguments: Argument) -> Any:
        arrays = self.conformed(arguments)
        size = self.fixed_rows or self._compiled.batch_for(len(arrays[0]))
        return in_batches(self._compiled, arrays, size)

    def conformed(self, arguments: Sequence[Argument]) -> list[np.ndarray]:
        arrays, floats = super().conformed(arguments), keras.config.floatx()
        if self.declared:
            return arrays
        return [a if holds_codes(a) else a.astype(floats, copy=False) for a in arrays]

    def forward(self, *tensors: Any) -> Any:
        structure = _input_structure(self.predictor)
        named = dict(zip(self.input_names or (), tensors, strict=False))
        if named and self.declared:
            tensors = tuple(named[name] for name in self.own_order)
        if named and not self.declared:
            inputs: Any = named
        elif isinstance(structure, Mapping):
            inputs = dict(zip(structure, tensors, strict=True))
        elif isinstance(structure, list | tuple):
            inputs = keras.tree.pack_sequence_as(structure, list(tensors))
        else:
            inputs = tensors[0] if len(tensors) == 1 else list(tensors)
        return self.predictor(inputs, **{"training": False} | self.options)

    def weights_digest(self) -> str | None:
        return digest(keras.ops.convert_to_numpy(weight) for weight in self.predictor.weights)

    def __getstate__(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            self.predictor.save(path)
            saved = path.read_bytes(), _custom_objects(self.predictor)
        return self.__dict__ | {"predictor": saved, "_compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved, custom = state["predictor"]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            path.write_bytes(saved)
            # The bytes came inside a pickle, so they are trusted already.
            model = keras.saving.load_model(path, custom, compile=False, safe_mode=False)
        self.__dict__ = state | {"predictor": model}
        self._start()


class Compiled:
    """A function of Keras tensors as one of NumPy arrays, which changes no variable."""

    def __init__(self, function: Callable[..., Any], variables: list[Any], jit: bool) -> None:
        def stateless(values: list[Any], *tensors: Any) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(*tensors)

        backend = keras.backend.backend()
        self.jit = jit and backend in ("jax", "tensorflow")
        self._variables = variables
        self._frozen: list[Any] = []
        self._traced: set[tuple[Any, ...]] = set()
        if self.jit and backend == "jax":
            import jax

            self._call = jax.jit(stateless)
        elif self.jit:
            import tensorflow as tf

            self._call = tf.function(stateless)
        else:
            self._call = partial(_eagerly, stateless)

    def batch_for(self, rows: int) -> int:
        """Every batch size is compiled anew, so there are at most eight to a doubling."""
        step = 1 << max(rows.bit_length() - 4, 0)
        return -(-rows // step) * step if self.jit else rows

    def freeze(self) -> None:
        """Keep the variables' present values, and so save asking for them in each call."""
        self._frozen = self._values()

    def _values(self) -> list[Any]:
        return [variable.value for variable in self._variables]

    def __call__(self, *arrays: np.ndarray) -> Any:
        shapes = tuple(array.shape for array in arrays)
        values = self._frozen or self._values()
        if shapes in self._traced:
            output = self._call(values, *arrays)
        else:
            with _TRACING:  # the user's Python runs, and may keep state on its layers
                output = self._call(values, *arrays)
            self._traced.update([shapes] if self.jit else [])
        return map_arrays(_to_numpy, output)


def _eagerly(function: Callable[..., Any], values: list[Any], *arrays: np.ndarray) -> Any:
    tensors = [keras.ops.convert_to_tensor(array) for array in arrays]
    if keras.backend.backend() != "torch":
        return function(values, *tensors)
    import torch

    with torch.no_grad():
        return function(values, *tensors)


def _to_numpy(tensor: Any) -> np.ndarray:
    array = keras.ops.convert_to_numpy(tensor)
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array


def _may_compile(model: Any) -> bool:
    if getattr(model, "run_eagerly", False):
        return False
    return keras.backend.backend() != "jax" or all(layer.supports_jit for layer in _layers(model))


def _layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def _input_structure(model: Any) -> Any:
    """A functional model's input: a tensor, a list, or a dict in the order it was written."""
    return getattr(model, "_inputs_struct", None)


def _declared_inputs(model: Any) -> list[Declared]:
    structure = _input_structure(model)
    listed = ((each.name, each) for each in getattr(model, "inputs", None) or [])
    # A Sequential model with no Input notes the size of its first batch, yet takes any other.
    free = isinstance(model, keras.Sequential)
    return [
        Declared(name, (None if free else each.shape[0], *each.shape[1:]), each.dtype)
        for name, each in (structure.items() if isinstance(structure, Mapping) else listed)
    ]


def _custom_objects(model: Any) -> dict[str, Any]:
    """The user's own layers and functions, which a worker may be unable to import."""
    layers = _layers(model)
    functions = [
        getattr(layer, name, None) for layer in layers for name in ("activation", "function")
    ]
    found = [*map(type, layers), *filter(inspect.isfunction, functions)]
    own = [each for each in found if not each.__module__.startswith("keras.")]
    return {keras.saving.get_registered_name(each): each for each in own}
