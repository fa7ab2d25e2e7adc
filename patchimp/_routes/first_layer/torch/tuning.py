"""Make PyTorch's steps quick: packed weights, fused activations, and no needless copies."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patchimp._routes.first_layer.graph import (
    Graph,
    Linear,
    Native,
    Step,
    Transpose,
    to_channels_last,
)
from patchimp._routes.first_layer.torch.graph import PerRow, Replay, Reshape
from patchimp._routes.first_layer.torch.record import Call, Value

aten = torch.ops.aten

_PACKED_FROM = 2048  # weights; below, oneDNN takes longer to start than to run
_OVERWRITING = ("add", "leaky_relu", "mul", "relu", "sigmoid", "silu", "tanh")
# As oneDNN names them. Its relu is left out, as it turns NaN into 0.
_FUSED = {"silu": "swish", "gelu": "gelu"}


class DeviceLayer:
    """A linear layer, with its weights laid out for the device."""

    def __init__(self, layer: Linear, weight: Tensor, bias: Tensor, shape: tuple[int, ...]) -> None:
        onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        fits = weight.is_cpu and weight.numel() >= _PACKED_FROM and weight.ndim in (2, 4)
        self.packed, self._rank = onednn and fits, len(layer.kernel)
        (padding, self._uneven), mkldnn = split_padding(layer), torch.ops.mkldnn
        geometry: tuple[Any, ...] = ()
        if self.packed and layer.kernel:
            geometry = padding, layer.stride, layer.dilation, 1
            weight = mkldnn._reorder_convolution_weight(weight, *geometry, [32, *shape])
            self._operation = mkldnn._convolution_pointwise
        elif self.packed:
            weight = mkldnn._reorder_linear_weight(weight, 128)
            self._operation = mkldnn._linear_pointwise
        elif layer.kernel:
            geometry = layer.stride, padding, layer.dilation, 1
            if self._rank == 2:
                weight = weight.contiguous(memory_format=torch.channels_last)
            self._operation = getattr(aten, f"conv{self._rank}d")
        else:
            self._operation = aten.linear
        self._arguments = weight, bias, *geometry

    def calls(self, source: str, result: str, activation: Call | None) -> Iterator[Call]:
        if any(self._uneven):
            source, unpadded = f"{result}:padded", source
            yield _call(aten.constant_pad_nd, unpadded, source, self._uneven, 0)
        if self._rank == 2:
            source, unordered = f"{result}:ordered", source
            yield _call(aten.contiguous, unordered, source, torch.channels_last)
        fused: tuple[Any, ...] = ("none", [], "") if self.packed else ()
        if activation:
            fused = _FUSED[activation.name], [], activation.arguments.get("approximate", "")
            result = activation.outputs[0]
        yield _call(self._operation, source, result, *self._arguments, *fused)


def split_padding(layer: Linear) -> tuple[list[int], list[int]]:
    """What a convolution can add itself, and the uneven rest as `pad` takes it, last axis first."""
    uneven = [side - min(pair) for pair in reversed(layer.padding) for side in pair]
    return [min(pair) for pair in layer.padding], uneven


def calls_for(
    graph: Graph, steps: list[Step], outputs: list[str], layer_of: Callable[[Step], DeviceLayer]
) -> Iterator[Call]:
    """The quickest calls that do what some steps do."""
    uses = Counter([*outputs, *(name for step in steps for name in step.inputs)])
    activations = {
        step.inputs[0]: call
        for step in steps
        if (call := _recorded(step)) and call.name in _FUSED and uses[step.inputs[0]] == 1
    }
    in_place, fused = _overwriting(graph, steps, uses), set[str]()
    for step in steps:
        operation, result = step.operation, step.outputs[0]
        if isinstance(operation, Linear):
            layer = layer_of(step)
            activation = activations.get(result) if layer.packed else None
            fused.update(activation.outputs if activation else ())
            yield from layer.calls(step.inputs[0], result, activation)
        elif isinstance(operation, Transpose):
            yield _call(aten.permute, step.inputs[0], result, operation.axes)
        elif isinstance(operation.call, Reshape):
            yield _call(aten.reshape, step.inputs[0], result, [PerRow(1), *operation.call.shape])
        elif result not in fused:
            yield in_place.get(result, operation.call.call)


def _call(packet: Any, source: str, result: str, *others: Any) -> Call:
    names = (each.name for each in packet.default._schema.arguments)
    return Call(packet.default, dict(zip(names, (Value(source), *others), strict=True)), (result,))


def _recorded(step: Step) -> Call | None:
    replay = getattr(step.operation, "call", None)
    return replay.call if isinstance(replay, Replay) else None


def flatten_channels_last(graph: Graph) -> None:
    """Reorder a dense layer's weights, so that flattening a convolution's result copies nothing."""
    uses = graph.uses()
    convolved: set[str] = set()
    flattened: dict[str, Step] = {}
    steps: dict[tuple[str, ...], list[Step]] = {}
    for step in graph.steps:
        operation, source = step.operation, next(iter(step.inputs), "")
        steps[step.outputs] = [step]
        if convolved.intersection(step.inputs) or (
            isinstance(operation, Linear) and operation.kernel
        ):
            convolved.update(step.outputs)
        if isinstance(operation, Native) and isinstance(operation.call, Reshape):
            shape = graph.shapes[source]
            is_flat = len(shape) == 3 and operation.call.shape == (math.prod(shape),)
            if is_flat and source in convolved and uses[step.outputs[0]] == 1:
                flattened[step.outputs[0]] = step
        elif isinstance(operation, Linear) and source in flattened:
            flatten = flattened[source]
            image, last = flatten.inputs[0], f"{source}:cells"
            steps[flatten.outputs] = [
                graph.transposed(image, to_channels_last(4), last),
                flatten._replace(inputs=(last,)),
            ]
            planes = operation.weight.reshape(len(operation.weight), graph.shapes[image][0], -1)
            weight = planes.swapaxes(1, 2).reshape(operation.weight.shape)
            steps[step.outputs] = [step._replace(operation=replace(operation, weight=weight))]
    graph.steps = [step for each in steps.values() for step in each]


def _overwriting(graph: Graph, steps: list[Step], uses: Counter[str]) -> dict[str, Call]:
    """In-place twins, by their results, for the steps that are the last to need a new tensor."""
    uses = uses.copy()
    unshared: set[str] = set()
    twins: dict[str, Call] = {}
    for step in steps:
        uses.subtract(step.inputs)
        call = _recorded(step)
        if call and call.name in _OVERWRITING:
            target, result = call.arguments["self"], step.outputs[0]
            spare = isinstance(target, Value) and target.name in unshared and not uses[target.name]
            alike = (
                spare
                and result in graph.floats
                and graph.shapes[target.name] == graph.shapes.get(result)
            )
            if alike:
                twin = getattr(getattr(aten, f"{call.name}_"), call.operation._overloadname)
                twins[result] = call._replace(operation=twin)
        if isinstance(step.operation, Linear) or (call and call.name in (*_OVERWRITING, "mean")):
            unshared.update(graph.floats.intersection(step.outputs) & graph.shapes.keys())
        else:  # it may have returned a view
            unshared.difference_update(step.inputs)
    return twins
