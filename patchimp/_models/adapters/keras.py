"""Keras 3 models, on any backend."""

import inspect
import math
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument
from patchimp._models.adapters.base import Predictor, RawOutput
from patchimp._models.adapters.tensors import (
    DeclaredInput,
    NetworkAdapter,
    batch_bytes_for,
    holds_codes,
    in_batches,
    map_arrays,
)

BackendTensor: TypeAlias = Any  # of JAX, TensorFlow or PyTorch

_LEAST_BATCH_BYTES = 4 << 20
_WEIGHT_BYTES = 4  # a float32
_BATCH_SIZE_BITS = 4  # a compiled batch size keeps so many leading bits, so eight to a doubling
_TRACING_LOCK = threading.RLock()


class KerasAdapter(NetworkAdapter):
    """Calls the model compiled, as `predict_on_batch` would, but stores nothing on it."""

    framework = "Keras"

    def read_model(self, predictor: Predictor) -> None:
        """Refuse an unbuilt model, note its inputs and its batches' size, and compile it."""
        if not isinstance(predictor, keras.Layer) or not predictor.built:
            raise PatchimpError(
                f"This {type(predictor).__name__} is not a built Keras model. Fit it or load its "
                "weights first."
            )
        self.declare(_declared_inputs(predictor), keras.config.image_data_format())
        weight_bytes = _WEIGHT_BYTES * predictor.count_params()
        self.batch_bytes = batch_bytes_for(weight_bytes, least=_LEAST_BATCH_BYTES)
        # The options of `predict` itself, such as `verbose`, do not bear on what it returns.
        predict_parameters = inspect.signature(keras.Model.predict).parameters
        self.call_options = {
            name: option
            for name, option in self.predict_kwargs.items()
            if name not in predict_parameters
        }
        self._compile()

    def _compile(self) -> None:
        """Wrap the forward pass as a function of NumPy arrays, compiled if the model allows."""
        self.jit = _may_compile(self.predictor)
        self._compiled = Compiled(self.forward, self.predictor.variables, jit=self.jit)

    def __call__(self, *arguments: Argument) -> RawOutput:
        """Predict in batches of the size that the model fixes, or else of one that is compiled."""
        arrays = self.conformed(arguments)
        batch_size = self.fixed_batch_size or self._compiled.padded_batch_size(len(arrays[0]))
        return in_batches(self._compiled, arrays, batch_size)

    def conformed(self, arguments: Sequence[Argument]) -> list[np.ndarray]:
        """Return the arguments in the dtypes that the model declares, or else in Keras's floats."""
        arrays = super().conformed(arguments)
        if self.declared_inputs:
            return arrays
        float_dtype = keras.config.floatx()
        return [
            array if holds_codes(array) else array.astype(float_dtype, copy=False)
            for array in arrays
        ]

    def forward(self, *tensors: BackendTensor) -> RawOutput:
        """Call the model for inference, on a tensor for each part of its inputs."""
        options = {"training": False} | self.call_options
        return self.predictor(self._nested_as_model_takes(tensors), **options)

    def _nested_as_model_takes(self, tensors: Sequence[BackendTensor]) -> object:
        """Return the parts' tensors as the model's one argument: a tensor, a list or a dict."""
        if self.input_names:
            by_name = dict(zip(self.input_names, tensors, strict=True))
            if not self.declared_inputs:
                return by_name
            tensors = [by_name[name] for name in self.names_in_network_order]
        structure = _input_structure(self.predictor)
        if isinstance(structure, Mapping):
            return dict(zip(structure, tensors, strict=True))
        if isinstance(structure, list | tuple):
            return keras.tree.pack_sequence_as(structure, list(tensors))
        return tensors[0] if len(tensors) == 1 else list(tensors)

    def weights_digest(self) -> str | None:
        return digest(keras.ops.convert_to_numpy(weight) for weight in self.predictor.weights)

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled, with the model as the bytes of a ``.keras`` file."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            self.predictor.save(path)
            saved_model = path.read_bytes()
        custom_objects = _custom_objects(self.predictor)
        return vars(self) | {"predictor": (saved_model, custom_objects), "_compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the model from its pickled bytes, and compile it again."""
        saved_model, custom_objects = state["predictor"]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            path.write_bytes(saved_model)
            # The bytes came inside a pickle, so they are trusted already.
            model = keras.saving.load_model(path, custom_objects, compile=False, safe_mode=False)
        vars(self).update(state, predictor=model)
        self._compile()


class Compiled:
    """A function of Keras tensors as one of NumPy arrays, which changes no variable.

    With ``jit`` it is compiled for each shape of its arguments, if the backend can do that.
    """

    def __init__(
        self, function: Callable[..., RawOutput], variables: list[keras.Variable], jit: bool
    ) -> None:
        """Wrap a function of tensors that reads these variables, and with ``jit`` compile it."""

        def stateless(weights: list[BackendTensor], *tensors: BackendTensor) -> RawOutput:
            """Call the function with ``weights`` as the variables' values, changing none."""
            with keras.StatelessScope(list(zip(variables, weights, strict=True))):
                return function(*tensors)

        backend = keras.backend.backend()
        self.jit = jit and backend in ("jax", "tensorflow")
        self._variables = variables
        self._frozen_weights: list[BackendTensor] = []
        self._traced_shapes: set[tuple[tuple[int, ...], ...]] = set()
        if self.jit and backend == "jax":
            import jax

            self._call = jax.jit(stateless)
        elif self.jit:
            import tensorflow as tf

            self._call = tf.function(stateless)
        else:
            self._call = partial(_call_eagerly, stateless)

    def padded_batch_size(self, rows: int) -> int:
        """Round a count of rows up to one of a few batch sizes, as each is compiled anew."""
        if not self.jit:
            return rows
        multiple = 2 ** max(rows.bit_length() - _BATCH_SIZE_BITS, 0)
        return math.ceil(rows / multiple) * multiple

    def freeze(self) -> None:
        """Keep the variables' present values, and so save asking for them in each call."""
        self._frozen_weights = self._current_weights()

    def _current_weights(self) -> list[BackendTensor]:
        return [variable.value for variable in self._variables]

    def __call__(self, *arrays: np.ndarray) -> RawOutput:
        """Call the function on NumPy arrays. Threads take turns to trace it for new shapes."""
        shapes = tuple(array.shape for array in arrays)
        weights = self._frozen_weights or self._current_weights()
        if shapes in self._traced_shapes:
            output = self._call(weights, *arrays)
        else:
            with _TRACING_LOCK:  # the user's Python runs, and may keep state on its layers
                output = self._call(weights, *arrays)
            if self.jit:
                self._traced_shapes.add(shapes)
        return map_arrays(_to_numpy, output)


def _call_eagerly(
    stateless: Callable[..., RawOutput], weights: list[BackendTensor], *arrays: np.ndarray
) -> RawOutput:
    """Call a function of (weights, *tensors) on arrays, uncompiled and keeping no gradients."""
    tensors = [keras.ops.convert_to_tensor(array) for array in arrays]
    if keras.backend.backend() != "torch":
        return stateless(weights, *tensors)
    import torch

    with torch.no_grad():
        return stateless(weights, *tensors)


def _to_numpy(tensor: BackendTensor) -> np.ndarray:
    """Convert a tensor to NumPy, half precision as float32."""
    array = keras.ops.convert_to_numpy(tensor)
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array


def _may_compile(model: keras.Layer) -> bool:
    """Tell whether both the user and the model's layers allow it to be compiled."""
    if getattr(model, "run_eagerly", False):
        return False
    if keras.backend.backend() != "jax":
        return True
    return all(layer.supports_jit for layer in _all_layers(model))


def _all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model and the layers inside it, at any depth."""
    return list(model._flatten_layers())


def _input_structure(model: keras.Layer) -> object:
    """Return a functional model's inputs as written: a tensor, a list or a dict; else None."""
    return getattr(model, "_inputs_struct", None)


def _declared_inputs(model: keras.Layer) -> list[DeclaredInput]:
    """Return the inputs of a functional or Sequential model. A subclassed one declares none."""
    structure = _input_structure(model)
    if isinstance(structure, Mapping):
        named_tensors = list(structure.items())
    else:
        named_tensors = [(tensor.name, tensor) for tensor in getattr(model, "inputs", None) or []]
    inputs = []
    for name, tensor in named_tensors:
        batch_size, *row_shape = tensor.shape
        if isinstance(model, keras.Sequential):
            batch_size = None  # with no Input it notes the size of its first batch, yet takes any
        inputs.append(DeclaredInput(name, (batch_size, *row_shape), tensor.dtype))
    return inputs


def _custom_objects(model: keras.Layer) -> dict[str, object]:
    """Map registered names to the user's own layer classes and functions, for workers to load."""
    classes_and_functions: list[Callable[..., object]] = []
    for layer in _all_layers(model):
        classes_and_functions.append(type(layer))
        for attribute in ("activation", "function"):
            function = getattr(layer, attribute, None)
            if inspect.isfunction(function):
                classes_and_functions.append(function)
    return {
        keras.saving.get_registered_name(definition): definition
        for definition in classes_and_functions
        if not definition.__module__.startswith("keras.")
    }
