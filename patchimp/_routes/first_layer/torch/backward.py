"""Steps as functions that have gradients, which those with packed weights do not."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchimp._routes.first_layer.graph import Function, Graph, Linear, Step, Transpose
from patchimp._routes.first_layer.torch.graph import Replay
from patchimp._routes.first_layer.torch.tuning import split_padding


def with_gradients(graph: Graph, step: Step, tensor_of: Callable[[np.ndarray], Tensor]) -> Function:
    operation = step.operation
    if isinstance(operation, Linear):
        return _layer(operation, tensor_of(operation.weight), tensor_of(operation.bias))
    if isinstance(operation, Transpose):
        return lambda rows, tensor: [tensor.permute(operation.axes)]
    name = isinstance(operation.call, Replay) and operation.call.call.name
    if name in ("mean", "adaptive_avg_pool2d") and operation.mixes == (2, 3):
        before, after = (graph.shapes[each[0]] for each in (step.inputs, step.outputs))
        if len(before) == 3 and math.prod(after) == before[0]:
            # A mean's gradient is a new array that is not channels-last, and slows all before it.
            cells = math.prod(before[1:])
            return lambda rows, tensor: [tensor.sum((2, 3)).reshape(rows, *after) / cells]
    return operation.call


def _layer(layer: Linear, weight: Tensor, bias: Tensor) -> Function:
    if not layer.kernel:
        return lambda rows, tensor: [functional.linear(tensor, weight, bias)]
    if weight.ndim == 4:
        weight = weight.contiguous(memory_format=torch.channels_last)
    convolve = getattr(functional, f"conv{len(layer.kernel)}d")
    padding, uneven = split_padding(layer)

    def run(rows: int, tensor: Tensor) -> list[Tensor]:
        tensor = functional.pad(tensor, uneven) if any(uneven) else tensor
        return [convolve(tensor, weight, bias, layer.stride, padding, layer.dilation)]

    return run
