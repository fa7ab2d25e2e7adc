"""Merge into each linear layer the linear steps that follow it.

Nothing is merged from before a layer: its padding would no longer be zero, and large inputs
would lose their digits.
"""

from dataclasses import replace

import numpy as np

from patchimp._routes.first_layer.graph import Affine, Graph, Linear, Native, Step


def folded(graph: Graph) -> Graph:
    """Return the graph with batch norms, and sums of parallel layers, merged into those layers."""
    use_counts = graph.uses()
    step_by_outputs: dict[tuple[str, ...], Step] = {}
    for step in graph.steps:
        # A step can only be replaced if nothing else reads its result.
        feeding_steps = [
            step_by_outputs[(name,)]
            for name in step.inputs
            if (name,) in step_by_outputs and use_counts[name] == 1
        ]
        merged_layer = _merged(graph, step, feeding_steps)
        if merged_layer is None:
            step_by_outputs[step.outputs] = step
            continue
        for feeding_step in feeding_steps:
            del step_by_outputs[feeding_step.outputs]
        step_by_outputs[step.outputs] = Step(merged_layer, feeding_steps[0].inputs, step.outputs)
    return replace(graph, steps=list(step_by_outputs.values()))


def _merged(graph: Graph, step: Step, feeding_steps: list[Step]) -> Linear | None:
    """Return one layer that does the work of a step and of the layers that feed it, if one can.

    The step may scale and shift a layer's channels, as a batch norm does, or add two layers of
    one input. ``Native`` is any operation but a linear layer or a transpose.
    """
    operation = step.operation
    feeding_operations = [feeding_step.operation for feeding_step in feeding_steps]
    layers = [layer for layer in feeding_operations if isinstance(layer, Linear)]
    if not isinstance(operation, Native) or not layers or len(layers) != len(step.inputs):
        return None
    shape = graph.shapes.get(step.outputs[0])
    if shape is None or any(graph.shapes.get(name) != shape for name in step.inputs + step.outputs):
        return None
    channel_axis = len(shape) if layers[0].channels_last else 1
    if operation.affine and operation.affine.axis == channel_axis:
        return _scaled(layers[0], operation.affine)
    if operation.is_sum and len(layers) == 2 and feeding_steps[0].inputs == feeding_steps[1].inputs:
        smaller, larger = sorted(layers, key=lambda layer: layer.weight.size)
        return _summed(smaller, larger)
    return None


def _scaled(layer: Linear, affine: Affine) -> Linear:
    """Return a layer followed by a scale and a shift for each of its filters."""
    one_for_each_filter = (-1, *[1] * (layer.weight.ndim - 1))
    scale = affine.scale.astype(np.float32).reshape(one_for_each_filter)
    bias = layer.bias * affine.scale + affine.shift
    return replace(layer, weight=layer.weight * scale, bias=bias.astype(np.float32))


def _summed(pointwise: Linear, layer: Linear) -> Linear | None:
    """Return the sum of a 1x1 layer and a larger one as one layer; None if they do not fit.

    The 1x1 weights are added to the tap, or cell of the larger kernel, that reads the same cell.
    """
    are_alike = (pointwise.channels_last, pointwise.stride) == (layer.channels_last, layer.stride)
    is_pointwise = all(size == 1 for size in pointwise.kernel) and not np.any(pointwise.padding)
    if not are_alike or not is_pointwise:
        return None
    tap = []  # its position on each axis of the kernel
    for (padding_before, _), dilation, size in zip(
        layer.padding, layer.dilation, layer.kernel, strict=True
    ):
        position, remainder = divmod(padding_before, dilation)
        if remainder or position >= size:
            return None
        tap.append(position)
    weight = layer.weight.copy()
    by_tap = np.moveaxis(weight, (0, 1), (-2, -1))  # a view, as (*kernel, filter, channel)
    by_tap[tuple(tap)] += pointwise.weight.reshape(layer.filters, layer.channels)
    return replace(layer, weight=weight, bias=layer.bias + pointwise.bias)
