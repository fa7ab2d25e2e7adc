"""Turn two recordings of a module, at two batch sizes, into one graph for any size."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchimp._models.adapters.tensors import map_arrays
from patchimp._models.adapters.torch import to_numpy
from patchimp._routes.first_layer.graph import (
    Function,
    Graph,
    Linear,
    Native,
    Step,
    batch_norm,
    same_padding,
    trace_back,
)
from patchimp._routes.first_layer.torch import operations as known
from patchimp._routes.first_layer.torch.record import Call, Recording, Value, leaves
from patchimp._routes.route import Unsupported

aten = torch.ops.aten

_DENSE_WEIGHTS = {"linear": "weight", "matmul": "other", "mm": "mat2"}


@dataclass(frozen=True)
class PerRow:
    """A size that grows with the batch."""

    times: int


class Replay:
    """A recorded call as a function of the rows in a batch and of its inputs."""

    def __init__(self, call: Call) -> None:
        if call.operation is aten.view.default:
            # Tensors may now be laid out otherwise, and a view could fail where a reshape will not.
            renamed = dict(zip(("self", "shape"), call.arguments.values(), strict=True))
            call = Call(aten.reshape.default, renamed, call.outputs)
        self.call, self.inputs = call, _inputs(call)
        keywords = {each.name for each in call.operation._schema.arguments if each.kwarg_only}
        self._keywords = {key: call.arguments[key] for key in keywords}
        self._positional = [value for key, value in call.arguments.items() if key not in keywords]
        self._open = [at for at, value in enumerate(self._positional) if _varies(value)]

    def __call__(self, rows: int, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        def filled(value: Any) -> Any:
            if isinstance(value, Value):
                return inputs[self.inputs.index(value.name)]
            if isinstance(value, list):
                return [filled(item) for item in value]
            return value.times * rows if isinstance(value, PerRow) else value

        arguments = self._positional.copy()
        for at in self._open:
            arguments[at] = filled(arguments[at])
        result = self.call.operation(*arguments, **self._keywords)
        return [result] if isinstance(result, torch.Tensor) else result


class Reshape:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def __call__(self, rows: int, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return [tensor.reshape(rows, *self.shape)]


class Translation:
    """Gives the `graph`, and the module's `output` with a Value in the place of each tensor."""

    def __init__(self, small: Recording, large: Recording) -> None:
        self._rows = tuple(len(each.examples[each.inputs[0]]) for each in (small, large))
        self._examples = small.examples
        first_calls, second_calls = (
            [call.operation for call in each.calls] for each in (small, large)
        )
        if first_calls != second_calls or small.examples.keys() != large.examples.keys():
            raise Unsupported("its operations differ from batch to batch")
        shapes = {
            name: tuple(example.shape[1:])
            for name, example in small.examples.items()
            if (example.shape, large.examples[name].shape)
            == tuple((rows, *example.shape[1:]) for rows in self._rows)
        }
        floats = {name for name, each in small.examples.items() if each.dtype == torch.float32}
        self.graph = Graph([], small.inputs, [], shapes, floats)
        self._resolved: dict[str, Any] = {}  # constants, and values that are others renamed
        for first, second in zip(small.calls, large.calls, strict=True):
            arguments = self._merged(first.arguments, second.arguments)
            self._add(first._replace(arguments=arguments))
        self.output = self._merged(small.output, large.output)
        outputs = list(leaves(self.output))
        if not all(isinstance(each, Value) for each in outputs):
            raise Unsupported("it returns something other than tensors of predictions")
        self.graph.outputs = [each.name for each in outputs]
        self.graph.steps, _ = trace_back(self.graph.steps, self.graph.outputs, small.inputs)

    def _merged(self, first: Any, second: Any) -> Any:
        try:
            return map_arrays(self._merged_leaf, first, second)
        except (ValueError, KeyError, TypeError) as error:
            raise Unsupported("an argument differs from batch to batch") from error

    def _merged_leaf(self, first: Any, second: Any) -> Any:
        if isinstance(first, torch.Tensor):
            if first is second or torch.equal(first, second):
                return first
        elif first == second or (first != first and second != second):
            return self._resolved.get(first.name, first) if isinstance(first, Value) else first
        elif type(first) is int:
            times = first // self._rows[0]
            if (first, second) == tuple(times * rows for rows in self._rows):
                return PerRow(times)
        raise ValueError

    def _add(self, call: Call) -> None:
        inputs = _inputs(call)
        source = next(iter(call.arguments.values()))
        if not _varies(call.arguments):
            self._resolved.update(zip(call.outputs, Replay(call)(0), strict=True))
        elif call.name in known.UNCHANGING or self._converts_nothing(call, source):
            self._resolved[call.outputs[0]] = source
        else:
            self._check(call, source)
            alone = isinstance(source, Value) and inputs == (source.name,)
            shaped = self.graph.shapes.keys() >= {*inputs, *call.outputs}
            operation = self._described(call, inputs, alone) if shaped else None
            if call.name == "linear" and alone and not shaped and inputs[0] in self.graph.floats:
                # Attention puts its rows second, which makes no odds to a dense layer.
                operation = _dense(call, self._examples[inputs[0]].shape[1:])
            operation = operation or Native(Replay(call))
            self.graph.steps.append(Step(operation, inputs, call.outputs))

    def _converts_nothing(self, call: Call, source: Any) -> bool:
        if call.name not in ("to", "_to_copy", "type_as") or not isinstance(source, Value):
            return False
        before, after = self._examples[source.name], self._examples[call.outputs[0]]
        return (before.dtype, before.device) == (after.dtype, after.device)

    def _check(self, call: Call, source: Any) -> None:
        arguments = call.arguments
        options = [each.name for each in call.operation._schema.arguments if each.kwarg_only]
        if _varies([arguments[name] for name in options]):
            raise Unsupported(f"an option of {call.name} depends on the batch")
        if call.name in known.CUTTING and getattr(source, "name", None) in self.graph.shapes:
            whole = call.name == "slice" and arguments["end"] in (None, sys.maxsize)
            if arguments["dim"] % self._examples[source.name].ndim == 0 and not whole:
                raise Unsupported("it cuts its batch into parts")

    def _described(
        self, call: Call, inputs: tuple[str, ...], alone: bool
    ) -> Linear | Native | None:
        """What is known of a call whose inputs and outputs all have an axis of rows."""
        name, arguments, replay = call.name, call.arguments, Replay(call)
        if name in known.ELEMENTWISE:
            adds = name == "add" and arguments.get("alpha") == 1
            return Native(replay, mixes=(), adds=adds, linear=_scales(call))
        if name in known.RESHAPING and alone and "dtype" not in arguments:
            return Native(Reshape(self.graph.shapes[call.outputs[0]]), moves=True)
        if name in known.MOVING:
            return Native(replay, moves=True)
        if not alone:
            return None
        shape = self.graph.shapes[inputs[0]]
        axes = range(len(shape) + 1)
        if name in known.REDUCING and arguments.get("dim") not in (None, []):
            return Native(replay, mixes=tuple(axes[each] for each in np.ravel(arguments["dim"])))
        if name in known.POOLING:
            return Native(replay, mixes=tuple(axes[-int(next(filter(str.isdigit, name))) :]))
        if name == "instance_norm":
            return Native(replay, mixes=tuple(axes[2:]))
        if name == "batch_norm":
            keys = ("running_mean", "running_var", "weight", "bias")
            affine = batch_norm(1, [to_numpy(arguments[key]) for key in keys], arguments["eps"])
            return Native(replay, mixes=(), affine=affine)
        if inputs[0] not in self.graph.floats:
            return None
        if name in known.CONVOLUTIONS:
            return _convolution(call, shape, replay)
        return _dense(call, shape) if name in _DENSE_WEIGHTS else None


def _scales(call: Call) -> bool:
    """Whether an elementwise call is a difference, or a product or quotient with a constant."""
    varying = [key for key, value in call.arguments.items() if isinstance(value, Value)]
    if call.name == "div":
        return varying == ["self"] and not call.arguments.get("rounding_mode")
    return call.name in ("sub", "rsub", "neg") or (call.name == "mul" and len(varying) == 1)


def _dense(call: Call, shape: tuple[int, ...]) -> Linear | None:
    weight = call.arguments[_DENSE_WEIGHTS[call.name]]
    if not isinstance(weight, torch.Tensor) or weight.ndim != 2 or not shape:
        return None
    weight = weight if call.name == "linear" else weight.T
    return Linear(to_numpy(weight), _bias(call, len(weight)))


def _convolution(call: Call, shape: tuple[int, ...], replay: Function) -> Linear | Native | None:
    arguments, weight = call.arguments, call.arguments["weight"]
    if arguments.get("transposed") or weight.ndim != len(shape) + 1:
        return None
    if arguments["groups"] != 1:
        depthwise = arguments["groups"] == shape[0] == len(weight)
        return Native(replay, mixes=tuple(range(2, weight.ndim))) if depthwise else None

    def per_axis(value: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(value, weight.ndim - 2).tolist())

    stride, dilation = per_axis(arguments["stride"]), per_axis(arguments["dilation"])
    if arguments["padding"] == "same":
        padding = same_padding(shape[1:], weight.shape[2:], stride, dilation)
    else:
        cells = per_axis(0 if arguments["padding"] == "valid" else arguments["padding"])
        padding = tuple(zip(cells, cells, strict=True))
    return Linear(to_numpy(weight), _bias(call, len(weight)), False, stride, dilation, padding)


def _bias(call: Call, size: int) -> np.ndarray:
    bias = call.arguments.get("bias")
    return np.zeros(size, np.float32) + (0 if bias is None else to_numpy(bias))


def _inputs(call: Call) -> tuple[str, ...]:
    values = (each.name for each in leaves(call.arguments) if isinstance(each, Value))
    return tuple(dict.fromkeys(values))


def _varies(nested: Any) -> bool:
    return any(isinstance(each, Value | PerRow) for each in leaves(nested))
