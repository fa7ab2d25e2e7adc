"""ONNX models: a file, a ModelProto or an ONNX Runtime session."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from patchimp._core.errors import PatchimpError, require
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters.tensors import Declared, NetworkAdapter, batch_bytes_for, in_batches

onnx = require("onnx", "onnx", "An ONNX model")
onnxruntime = require("onnxruntime", "onnx", "An ONNX model")

CPU = ("CPUExecutionProvider",)
_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


class OnnxAdapter(NetworkAdapter):
    """Runs the model in a session of its own, which takes one core a call.

    A user's session is kept if it runs elsewhere than on the CPU, or if its file no longer
    holds its model.
    """

    framework = "Onnx"

    def read_model(self, predictor: Any) -> None:
        self._given = predictor if isinstance(predictor, onnxruntime.InferenceSession) else None
        self._compared = self._given is None
        self.providers = tuple(self._given.get_providers()) if self._given else CPU
        self.on_cpu = set(self.providers) <= {*CPU, "AzureExecutionProvider"}
        self.rounds_coarsely = not self.on_cpu
        self.saved = _saved(predictor) if self._given is None else _saved_by(self._given)
        self.batch_bytes = batch_bytes_for(len(self.saved or b""))
        session = self._given or self._session
        self.outputs = list(self.predict_kwargs.pop("output_names", None) or _scores(session))
        graph = self.model().graph
        self.labels = _class_labels(graph)
        self.declare([_declared(each) for each in session.get_inputs()], _layout_of(graph))

    @cached_property
    def _session(self) -> Any:
        try:
            return open_session(self.saved, self.providers)
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise PatchimpError(f"ONNX Runtime cannot load this model: {error}") from error

    def model(self) -> Any:
        """A ModelProto of the caller's own, with its weights inside."""
        return onnx.load_from_string(self.saved or b"")

    def __call__(self, *arguments: Argument) -> Any:
        return in_batches(self._predict, self.conformed(arguments), self.fixed_rows)

    def _predict(self, *arrays: np.ndarray) -> Any:
        feed = {each.name: array for each, array in zip(self.declared, arrays, strict=True)}
        if not self._compared:
            self._compare(feed)
        return self.heads(self._run(self._given or self._session, feed))

    def heads(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if len(outputs) == 1 else dict(zip(self.outputs, outputs, strict=True))

    def _run(self, session: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        heads = session.run(self.outputs, feed, **self.predict_kwargs)
        return [_as_array(head, self.labels) for head in heads]

    def _compare(self, feed: dict[str, np.ndarray]) -> None:
        """Check the model read from a session's file, which may have been written over since."""
        given = self._given
        expected = self._run(given or self._session, feed)
        try:
            pairs = zip(self._run(self._session, feed), expected, strict=True)
            same = all(np.allclose(a, b, 1e-5, 1e-7, equal_nan=True) for a, b in pairs)
        except Exception:  # custom operators, or another model altogether
            same = False
        if not same:
            self.saved = None
        elif self.on_cpu:
            self._given = None
        self._compared = True

    def classes(self) -> Sequence[Any] | None:
        return self.labels

    def weights_digest(self) -> str | None:
        return hashlib.sha256(self.saved).hexdigest() if self.saved else None

    def __getstate__(self) -> dict[str, Any]:
        if self.saved is None:
            raise PatchimpError(
                "This ONNX session cannot be sent to workers: its file is gone or has changed, or "
                "it has custom operators. Pass the path of the model's .onnx file."
            )
        state = self.__dict__ | {"predictor": None, "_given": None, "_compared": True}
        state.pop("_session", None)
        return state


def open_session(saved: bytes | None, providers: Sequence[str] = CPU) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # errors are raised, so need no printing
    return onnxruntime.InferenceSession(saved, options, providers=list(providers))


def _saved(model: Any) -> bytes:
    """The model with any external weights inside it."""
    from google.protobuf.message import Error as ProtobufError

    is_path = isinstance(model, str | os.PathLike)
    try:
        return (onnx.load(Path(model).expanduser()) if is_path else model).SerializeToString()
    except (OSError, ValueError, ProtobufError, onnx.checker.ValidationError) as error:
        raise PatchimpError(
            f"Cannot read the ONNX model{f' {model}' if is_path else ''}: {error}. It must be an "
            "ONNX file of under 2 GB, with any weight files beside it."
        ) from error


def _saved_by(session: Any) -> bytes | None:
    try:
        return session._model_bytes or _saved(session._model_path)
    except PatchimpError:
        return None


def _declared(value: Any) -> Declared:
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    return Declared(value.name, shape or None, _DTYPES.get(dtype, dtype))


def _scores(session: Any) -> list[str]:
    """The outputs but a classifier's labels, which come beside its probabilities."""
    outputs = session.get_outputs()
    scores = [each for each in outputs if "float" in each.type or "double" in each.type]
    return [each.name for each in scores or outputs]


def _class_labels(graph: Any) -> list[Any] | None:
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
            return [text.decode() for text in attribute.strings] or list(attribute.ints)
    return None


def _layout_of(graph: Any) -> Layout:
    """Convolutions in ONNX are channels-first, so other models transpose before them."""
    for node in graph.node:
        if node.op_type == "Conv":
            break
        if node.op_type == "Transpose" and any(a.ints == [0, 3, 1, 2] for a in node.attribute):
            return "channels_last"
    return "channels_first"


def _as_array(output: Any, labels: list[Any] | None) -> np.ndarray:
    if isinstance(output, list) and isinstance(output[0], dict):  # probabilities by label
        return np.array([[row[label] for label in labels or row] for row in output])
    return np.asarray(output)
