"""Merge into each linear layer the linear steps that follow it.

Nothing is merged from before a layer: its padding would no longer be zero, and large inputs
would lose their digits.
"""

from dataclasses import replace

import numpy as np

from patchimp._routes.first_layer.graph import Affine, Graph, Linear, Native, Step


def fold(graph: Graph) -> None:
    uses = graph.uses()
    steps: dict[tuple[str, ...], Step] = {}
    for step in graph.steps:
        sources = [steps.get((name,)) if uses[name] == 1 else None for name in step.inputs]
        layers = [each for each in sources if each and isinstance(each.operation, Linear)]
        merged = _merged(graph, step, layers) if layers and layers == sources else None
        if merged:
            for layer in layers:
                del steps[layer.outputs]
            step = Step(merged, layers[0].inputs, step.outputs)
        steps[step.outputs] = step
    graph.steps = list(steps.values())


def _merged(graph: Graph, step: Step, sources: list[Step]) -> Linear | None:
    operation = step.operation
    shapes = {graph.shapes.get(name) for name in step.inputs + step.outputs}
    shape = shapes.pop()
    if not isinstance(operation, Native) or shapes or shape is None:
        return None
    layers = [each.operation for each in sources if isinstance(each.operation, Linear)]
    channel_axis = len(shape) if layers[0].channels_last else 1
    if operation.affine and operation.affine.axis == channel_axis:
        return _scaled(layers[0], operation.affine)
    if operation.adds and len(sources) == 2 and sources[0].inputs == sources[1].inputs:
        return _summed(*sorted(layers, key=lambda layer: layer.weight.size))
    return None


def _scaled(layer: Linear, affine: Affine) -> Linear:
    scale = affine.scale.astype(np.float32).reshape(-1, *[1] * (layer.weight.ndim - 1))
    bias = layer.bias * affine.scale + affine.shift
    return replace(layer, weight=layer.weight * scale, bias=bias.astype(np.float32))


def _summed(point: Linear, layer: Linear) -> Linear | None:
    """A 1x1 layer added to the tap of a larger one that reads the same cell."""
    alike = (point.channels_last, point.stride) == (layer.channels_last, layer.stride)
    if not alike or any(size != 1 for size in point.kernel) or np.any(point.padding):
        return None
    axes = zip(layer.padding, layer.dilation, layer.kernel, strict=True)
    taps = [
        before // gap if before in range(0, size * gap, gap) else -1
        for (before, _), gap, size in axes
    ]
    if -1 in taps:
        return None
    weight = layer.weight.copy()
    np.moveaxis(weight, (0, 1), (-2, -1))[tuple(taps)] += point.weight.reshape(weight.shape[:2])
    return replace(layer, weight=weight, bias=layer.bias + point.bias)
