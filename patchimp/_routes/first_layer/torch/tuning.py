"""Make PyTorch's steps quick: packed weights, channels last, and no needless copies."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from patchimp._routes.first_layer.graph import (
    Function,
    Graph,
    Linear,
    Native,
    Step,
    to_channels_last,
)
from patchimp._routes.first_layer.torch.graph import Replay, Reshape
from patchimp._routes.first_layer.torch.record import Value

_PACKED_FROM = 2048  # weights; below, oneDNN takes longer to start than to run
_OVERWRITING = ("add", "leaky_relu", "mul", "relu", "sigmoid", "silu", "tanh")


def layer_function(layer: Linear, weight: Tensor, bias: Tensor, shape: tuple[int, ...]) -> Function:
    onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    packed = onednn and weight.is_cpu and weight.numel() >= _PACKED_FROM
    if layer.kernel:
        return _convolution(layer, weight, bias, shape, packed and len(layer.kernel) == 2)
    if packed:
        return _packed_dense(weight, bias)
    return lambda rows, tensor: [functional.linear(tensor, weight, bias)]


def _packed_dense(weight: Tensor, bias: Tensor) -> Function:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows, tensor: [linear(tensor, packed, bias, "none", [], "")]


def _convolution(
    layer: Linear, weight: Tensor, bias: Tensor, shape: tuple[int, ...], packed: bool
) -> Function:
    padding = [min(pair) for pair in layer.padding]
    uneven = [side - min(pair) for pair in reversed(layer.padding) for side in pair]
    options: tuple[Any, ...]
    if packed:
        geometry = (padding, layer.stride, layer.dilation, 1)
        weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, [32, *shape])
        convolve, options = (
            torch.ops.mkldnn._convolution_pointwise.default,
            (*geometry, "none", [], ""),
        )
    else:
        if weight.ndim == 4:
            weight = weight.contiguous(memory_format=torch.channels_last)
        convolve = getattr(functional, f"conv{len(layer.kernel)}d")
        options = (layer.stride, padding, layer.dilation)

    def run(rows: int, tensor: Tensor) -> list[Tensor]:
        tensor = functional.pad(tensor, uneven) if any(uneven) else tensor
        if packed:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return [convolve(tensor, weight, bias, *options)]

    return run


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


def overwriting(
    graph: Graph, steps: list[Step], outputs: list[str]
) -> dict[tuple[str, ...], Function]:
    """In-place twins, by their outputs, for the steps that are the last to need a new tensor."""
    uses = Counter([*outputs, *(name for step in steps for name in step.inputs)])
    unshared: set[str] = set()
    twins: dict[tuple[str, ...], Function] = {}
    for step in steps:
        uses.subtract(step.inputs)
        replay: Any = getattr(step.operation, "call", None)
        name = replay.call.name if isinstance(replay, Replay) else None
        if name in _OVERWRITING:
            target, result = replay.call.arguments["self"], step.outputs[0]
            spare = isinstance(target, Value) and target.name in unshared and not uses[target.name]
            alike = (
                spare
                and result in graph.floats
                and graph.shapes[target.name] == graph.shapes.get(result)
            )
            twins |= {step.outputs: replay.in_place()} if alike else {}
        if isinstance(step.operation, Linear) or name in (*_OVERWRITING, "mean"):
            unshared.update(graph.floats.intersection(step.outputs) & graph.shapes.keys())
        else:  # it may have returned a view
            unshared.difference_update(step.inputs)
    return twins
