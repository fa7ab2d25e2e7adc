"""ONNX models: a file, a ModelProto or an ONNX Runtime session."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError, require
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters.base import Label, Predictor, RawOutput
from patchimp._models.adapters.tensors import (
    DeclaredInput,
    NetworkAdapter,
    batch_bytes_for,
    in_batches,
)

onnx = require("onnx", "onnx", "An ONNX model")
onnxruntime = require("onnxruntime", "onnx", "An ONNX model")

# The libraries' own classes, which have no types.
InferenceSession: TypeAlias = Any
NodeArg: TypeAlias = Any  # an input or output of a session
ModelProto: TypeAlias = Any
GraphProto: TypeAlias = Any

CPU = ("CPUExecutionProvider",)
_NUMPY_DTYPES = {"float": "float32", "double": "float64", "string": "str"}  # where the names differ
_LAST_TO_FIRST = [0, 3, 1, 2]  # the permutation that moves the channels
_LOG_ONLY_FATAL = 4


class OnnxAdapter(NetworkAdapter):
    """Runs the model in a session of its own, which takes one core a call.

    A user's session is kept if it runs elsewhere than on the CPU, or if its file no longer
    holds its model.
    """

    framework = "Onnx"

    def read_model(self, predictor: Predictor) -> None:
        """Keep the model as bytes, and note its inputs, its outputs and any classes.

        The bytes behind a user's session are read from its file, and so must be checked against
        that session at the first prediction.
        """
        if isinstance(predictor, onnxruntime.InferenceSession):
            self._user_session = predictor
            self.providers = tuple(predictor.get_providers())
            self.model_bytes = _serialised_model_of(predictor)  # None if that cannot be had
        else:
            self._user_session = None
            self.providers = CPU
            self.model_bytes = _serialised(predictor)
        self._bytes_are_unchecked = self._user_session is not None
        self.on_cpu = set(self.providers) <= {*CPU, "AzureExecutionProvider"}
        self.rounds_coarsely = not self.on_cpu
        self.batch_bytes = batch_bytes_for(len(self.model_bytes or b""))

        session = self._user_session or self._private_session
        self.output_names = list(
            self.predict_kwargs.pop("output_names", None) or _score_names(session)
        )
        graph = self.model_copy().graph
        self.class_labels = _class_labels(graph)
        inputs = [_as_declared(session_input) for session_input in session.get_inputs()]
        self.declare(inputs, _layout_of(graph))

    @cached_property
    def _private_session(self) -> InferenceSession:
        """A session of one thread, opened from the model's bytes."""
        try:
            return open_session(self.model_bytes, self.providers)
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise PatchimpError(f"ONNX Runtime cannot load this model: {error}") from error

    def model_copy(self) -> ModelProto:
        """Return a new copy of the model, with its weights inside, which the caller may edit."""
        return onnx.load_from_string(self.model_bytes or b"")

    def __call__(self, *arguments: Argument) -> RawOutput:
        """Predict, in batches of the size that the model was saved with if it takes no other."""
        return in_batches(self._predict, self.conformed(arguments), self.fixed_batch_size)

    def _predict(self, *arrays: np.ndarray) -> RawOutput:
        """Run one batch, which has an array for each of the model's declared inputs."""
        input_names = [declared.name for declared in self.declared_inputs]
        arrays_by_name = dict(zip(input_names, arrays, strict=True))
        if self._bytes_are_unchecked:
            self._check_saved_model(arrays_by_name)
        session = self._user_session or self._private_session
        return self.as_raw_output(self._run(session, arrays_by_name))

    def as_raw_output(self, outputs: Sequence[object]) -> RawOutput:
        """Return the entries, one for each output name, as a dict by name, or alone if one."""
        return (
            outputs[0] if len(outputs) == 1 else dict(zip(self.output_names, outputs, strict=True))
        )

    def _run(
        self, session: InferenceSession, arrays_by_name: dict[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Return the session's array for each of the output names."""
        raw_outputs = session.run(self.output_names, arrays_by_name, **self.predict_kwargs)
        return [_as_array(raw_output, self.class_labels) for raw_output in raw_outputs]

    def _check_saved_model(self, arrays_by_name: dict[str, np.ndarray]) -> None:
        """Check the model read from a session's file, which may have been written over since.

        If it predicts this batch as the user's session does, it takes over on the CPU. If not, it
        is forgotten.
        """
        expected_arrays = self._run(self._user_session or self._private_session, arrays_by_name)
        try:
            arrays = self._run(self._private_session, arrays_by_name)
            is_same_model = all(
                np.allclose(array, expected, rtol=1e-5, atol=1e-7, equal_nan=True)
                for array, expected in zip(arrays, expected_arrays, strict=True)
            )
        except Exception:  # it has custom operators, or is another model altogether
            is_same_model = False
        if not is_same_model:
            self.model_bytes = None
        elif self.on_cpu:
            self._user_session = None
        self._bytes_are_unchecked = False

    def classes(self) -> Sequence[Label] | None:
        return self.class_labels

    def weights_digest(self) -> str | None:
        return hashlib.sha256(self.model_bytes).hexdigest() if self.model_bytes else None

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled: the model's bytes and settings, and no session."""
        if self.model_bytes is None:
            raise PatchimpError(
                "This ONNX session cannot be sent to workers: its file is gone or has changed, or "
                "it has custom operators. Pass the path of the model's .onnx file."
            )
        state = dict(vars(self), predictor=None, _user_session=None, _bytes_are_unchecked=False)
        state.pop("_private_session", None)
        return state


def open_session(model_bytes: bytes | None, providers: Sequence[str] = CPU) -> InferenceSession:
    """Open a serialised model in a session that uses one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_ONLY_FATAL  # errors are raised, so need no printing
    return onnxruntime.InferenceSession(model_bytes, options, providers=list(providers))


def _serialised(model_or_path: ModelProto | str | os.PathLike[str]) -> bytes:
    """Return the bytes of a model, with any external weights inside them."""
    from google.protobuf.message import Error as ProtobufError

    description = "the ONNX model"
    try:
        if not isinstance(model_or_path, str | os.PathLike):
            return model_or_path.SerializeToString()
        description += f" {model_or_path}"
        return onnx.load(Path(model_or_path).expanduser()).SerializeToString()
    except (OSError, ValueError, ProtobufError, onnx.checker.ValidationError) as error:
        raise PatchimpError(
            f"Cannot read {description}: {error}. It must be an ONNX file of under 2 GB, with any "
            "weight files beside it."
        ) from error


def _serialised_model_of(session: InferenceSession) -> bytes | None:
    """Return the bytes that a session was opened from; None if its file cannot be read."""
    try:
        return session._model_bytes or _serialised(session._model_path)
    except PatchimpError:
        return None


def _as_declared(session_input: NodeArg) -> DeclaredInput:
    """Return the name, shape and NumPy dtype of a session's input. A free size is None."""
    onnx_dtype = session_input.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in session_input.shape)
    return DeclaredInput(
        session_input.name, shape or None, _NUMPY_DTYPES.get(onnx_dtype, onnx_dtype)
    )


def _score_names(session: InferenceSession) -> list[str]:
    """Name the outputs that hold floats, so not a classifier's labels; all if none does."""
    outputs = session.get_outputs()
    float_outputs = [
        output for output in outputs if "float" in output.type or "double" in output.type
    ]
    return [output.name for output in float_outputs or outputs]


def _class_labels(graph: GraphProto) -> list[Label] | None:
    """Return the labels that a converted classifier keeps in one of its nodes, if it has any."""
    for node in graph.node:
        for attribute in node.attribute:
            if not attribute.name.startswith("classlabels_"):
                continue
            if attribute.strings:
                return [label.decode() for label in attribute.strings]
            if attribute.ints:
                return list(attribute.ints)
    return None


def _layout_of(graph: GraphProto) -> Layout:
    """Return a graph's layout. ONNX convolves with channels first, so others transpose before."""
    for node in graph.node:
        if node.op_type == "Conv":
            break
        if node.op_type != "Transpose":
            continue
        if any(attribute.ints == _LAST_TO_FIRST for attribute in node.attribute):
            return "channels_last"
    return "channels_first"


def _as_array(raw_output: RawOutput, class_labels: list[Label] | None) -> np.ndarray:
    """Convert an output to an array. A dict of probabilities for each row gives (row, class)."""
    if not isinstance(raw_output, list) or not isinstance(raw_output[0], dict):
        return np.asarray(raw_output)
    column_labels = class_labels or list(raw_output[0])
    return np.array([[row[label] for label in column_labels] for row in raw_output])
