"""Linear layers that have gradients, which those with packed weights do not."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchimp._routes.first_layer.graph import Function, Linear


def differentiable_layer(layer: Linear, tensor_of: Callable[[np.ndarray], Tensor]) -> Function:
    weight, bias = tensor_of(layer.weight), tensor_of(layer.bias)
    if not layer.kernel:
        return lambda rows, tensor: [functional.linear(tensor, weight, bias)]
    if weight.ndim == 4:
        weight = weight.contiguous(memory_format=torch.channels_last)
    convolve = getattr(functional, f"conv{len(layer.kernel)}d")
    padding = [min(pair) for pair in layer.padding]
    uneven = [side - min(pair) for pair in reversed(layer.padding) for side in pair]

    def run(rows: int, tensor: Tensor) -> list[Tensor]:
        tensor = functional.pad(tensor, uneven) if any(uneven) else tensor
        return [convolve(tensor, weight, bias, layer.stride, padding, layer.dilation)]

    return run
