"""Choose the function for each of PyTorch's steps, so that as little as possible is copied."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchimp._routes.first_layer.graph import (
    Graph,
    Linear,
    Native,
    Step,
    StepFunction,
    Transpose,
    to_channels_last,
)
from patchimp._routes.first_layer.torch import operations
from patchimp._routes.first_layer.torch.record import Call, Value
from patchimp._routes.first_layer.torch.replay import Replay, Reshape

# These may write their result over their first argument.
_OVERWRITING = ("add", "gelu", "leaky_relu", "mul", "relu", "sigmoid", "silu", "tanh")
# These always return new memory, as a linear layer does too.
_ALLOCATING = (*_OVERWRITING, "mean")

# A dense layer of at least this size repays the copy of its input into oneDNN's layout.
_WIDE_CHANNELS = 256
_WIDE_FILTERS = 128

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


class DeviceLayer:
    """A linear layer, with its weights on the device."""

    def __init__(self, layer: Linear, to_tensor: Callable[[np.ndarray], Tensor]) -> None:
        """Put a linear layer's weights on the device, and split its padding as PyTorch needs."""
        self._layer = layer
        self._weight, self._bias = to_tensor(layer.weight), to_tensor(layer.bias)
        if len(layer.kernel) == 2:
            # Its results are then channels-last too, in which convolutions are quickest.
            self._weight = self._weight.contiguous(memory_format=torch.channels_last)
        # A convolution pads both sides alike. `pad` adds the rest, and takes the last axis first.
        self._even_padding = [min(sides) for sides in layer.padding]
        self._extra_padding = []
        for before, after in reversed(layer.padding):
            self._extra_padding += [max(before - after, 0), max(after - before, 0)]

    def __call__(self, rows: int, tensor: Tensor) -> Sequence[Tensor]:
        """Run the dense or convolutional layer on a batch; ``rows`` is unused."""
        layer, weight, bias = self._layer, self._weight, self._bias
        if not layer.kernel:
            return [functional.linear(tensor, weight, bias)]
        if any(self._extra_padding):
            tensor = functional.pad(tensor, self._extra_padding)
        convolve = _CONVOLUTIONS[len(layer.kernel)]
        return [convolve(tensor, weight, bias, layer.stride, self._even_padding, layer.dilation)]

    def without_gradients(self, rows: int, tensor: Tensor) -> Sequence[Tensor]:
        """Run the layer by oneDNN if it is dense and wide, which on AMD's CPUs halves the time."""
        if tensor.ndim != 2 or self._onednn_weight is None:
            return self(rows, tensor)
        return [functional.linear(tensor.to_mkldnn(), self._onednn_weight, self._bias).to_dense()]

    @cached_property
    def _onednn_weight(self) -> Tensor | None:
        """The weight in oneDNN's layout, or None if the layer is better run without it."""
        is_wide = self._layer.channels >= _WIDE_CHANNELS and self._layer.filters >= _WIDE_FILTERS
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        if has_onednn and self._weight.is_cpu and is_wide:
            return self._weight.to_mkldnn()
        return None


def forward_functions(
    graph: Graph, device_layer_of: Callable[[Linear], DeviceLayer]
) -> list[StepFunction]:
    """Return a function for each step, which writes over its input where nothing else needs it."""
    uses_left = graph.uses()
    unshared: set[str] = set()  # the values made in this graph whose memory no other value has
    functions: list[StepFunction] = []
    for step in graph.steps:
        uses_left.subtract(step.inputs)
        call = _recorded_call(step)
        spare = {name for name in step.inputs if name in unshared and not uses_left[name]}
        if call and _can_overwrite(graph, call, spare):
            functions.append(Replay(call._replace(operation=operations.in_place(call.operation))))
        elif isinstance(step.operation, Linear):
            functions.append(device_layer_of(step.operation).without_gradients)
        else:
            functions.append(_plain_function(step, device_layer_of))

        if isinstance(step.operation, Linear) or (call and call.name in _ALLOCATING):
            unshared.update(graph.float_names.intersection(step.outputs) & graph.shapes.keys())
        else:  # it may have returned a view
            unshared.difference_update(step.inputs)
    return functions


def _can_overwrite(graph: Graph, call: Call, spare: set[str]) -> bool:
    """Return whether a call's result may be written over its first argument.

    That must be one of the ``spare`` values, which nothing else needs, and have the result's shape.
    """
    if call.name not in _OVERWRITING:
        return False
    argument, result = call.arguments["self"], call.outputs[0]
    if not isinstance(argument, Value) or argument.name not in spare:
        return False
    return result in graph.float_names and graph.shapes[argument.name] == graph.shapes.get(result)


def differentiable_function(
    graph: Graph, step: Step, device_layer_of: Callable[[Linear], DeviceLayer]
) -> StepFunction:
    """Return a function that runs a step and keeps its inputs, as gradients need them."""
    if not _is_mean_of_each_channel(graph, step):
        return _plain_function(step, device_layer_of)
    # A mean's gradient is a new array that is not channels-last, and slows all before it.
    _, height, width = graph.shapes[step.inputs[0]]
    cell_count, row_shape = height * width, graph.shapes[step.outputs[0]]
    return lambda rows, tensor: [tensor.sum((2, 3)).reshape(rows, *row_shape) / cell_count]


def _is_mean_of_each_channel(graph: Graph, step: Step) -> bool:
    """Return whether a step averages (channel, height, width) rows over all their cells."""
    call = _recorded_call(step)
    if call is None or call.name not in ("mean", "adaptive_avg_pool2d"):
        return False
    if not isinstance(step.operation, Native) or step.operation.mixed_axes != (2, 3):
        return False
    shape_before, shape_after = graph.shapes[step.inputs[0]], graph.shapes[step.outputs[0]]
    return len(shape_before) == 3 and math.prod(shape_after) == shape_before[0]


def _plain_function(step: Step, device_layer_of: Callable[[Linear], DeviceLayer]) -> StepFunction:
    """Return a function that runs a step as it is, from a batch's row count and tensors."""
    operation = step.operation
    if isinstance(operation, Linear):
        return device_layer_of(operation)
    if isinstance(operation, Transpose):
        return lambda rows, tensor: [tensor.permute(operation.axes)]
    return operation.call


def _recorded_call(step: Step) -> Call | None:
    """Return the call that a step replays, if it is such a step."""
    if isinstance(step.operation, Native) and isinstance(step.operation.call, Replay):
        return step.operation.call.call
    return None


def flatten_channels_last(graph: Graph) -> Graph:
    """Reorder a dense layer's weights, so that flattening a convolution's result copies nothing."""
    flattenings = _flattenings_of_convolved(graph)
    shapes = dict(graph.shapes)
    rewritten: dict[tuple[str, ...], list[Step]] = {}  # by the outputs of the step they replace
    for step in graph.steps:
        dense = step.operation
        if not isinstance(dense, Linear) or step.inputs[0] not in flattenings:
            continue
        flattening = flattenings[step.inputs[0]]
        image_name, reordered_name = flattening.inputs[0], f"{step.inputs[0]}:cells"
        transpose = to_channels_last(rank=4)
        shapes[reordered_name] = transpose.shape_after(shapes[image_name])
        rewritten[flattening.outputs] = [
            Step(transpose, (image_name,), (reordered_name,)),
            flattening._replace(inputs=(reordered_name,)),
        ]
        by_channel = dense.weight.reshape(dense.filters, shapes[image_name][0], -1)
        weight = by_channel.swapaxes(1, 2).reshape(dense.weight.shape)
        rewritten[step.outputs] = [step._replace(operation=replace(dense, weight=weight))]

    steps = []
    for step in graph.steps:
        steps += rewritten.get(step.outputs, [step])
    return replace(graph, steps=steps, shapes=shapes)


def _flattenings_of_convolved(graph: Graph) -> dict[str, Step]:
    """Find the steps that flatten an image after a convolution, for one reader, by their output."""
    uses = graph.uses()
    convolved: set[str] = set()  # the results of convolutions, and all that follows from them
    flattenings = {}
    for step in graph.steps:
        operation = step.operation
        is_convolution = isinstance(operation, Linear) and bool(operation.kernel)
        if is_convolution or convolved.intersection(step.inputs):
            convolved.update(step.outputs)
        if isinstance(operation, Native) and isinstance(operation.call, Reshape):
            (image_name,), (reshaped_name,) = step.inputs, step.outputs
            shape = graph.shapes[image_name]
            flattens = len(shape) == 3 and operation.call.row_shape == (math.prod(shape),)
            if flattens and image_name in convolved and uses[reshaped_name] == 1:
                flattenings[reshaped_name] = step
    return flattenings
