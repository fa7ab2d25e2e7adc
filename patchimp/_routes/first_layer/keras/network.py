"""Run the pieces of a Keras model, compiled by its backend."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from patchimp._inputs.pool import Feed
from patchimp._models.adapters.keras import Compiled, KerasAdapter
from patchimp._models.adapters.tensors import in_batches
from patchimp._routes.first_layer.graph import (
    Function,
    Graph,
    Linear,
    Native,
    Step,
    StepFunction,
    Transpose,
    chain,
)
from patchimp._routes.first_layer.keras.graph import read_graph
from patchimp._routes.first_layer.network import DifferentiableNetwork, simplified
from patchimp._routes.route import Unsupported


class KerasNetwork(DifferentiableNetwork):
    """A Keras model, on any backend. Its pieces take and give NumPy's arrays."""

    seconds_per_piece = 1.5
    adapter: KerasAdapter

    def __init__(self, adapter: KerasAdapter, sample: Feed) -> None:
        """Read a Keras model into a graph, by calling it on symbolic tensors like the sample."""
        if adapter.fixed_batch_size:
            raise Unsupported("its batch size is fixed")
        if adapter.call_options:
            raise Unsupported("its layers may read `predict_kwargs`")
        arrays = adapter.conformed(sample.arguments)
        inputs = [keras.Input(array.shape[1:], dtype=array.dtype.name) for array in arrays]
        graph, output_names = read_graph(adapter.predictor, adapter.forward, inputs)
        super().__init__(adapter, simplified(graph, adapter), output_names)

    def compile(self, piece: Graph) -> Function:
        """Return a function of NumPy arrays that runs a piece, with the weights as they are now."""
        compiled = self._compiled(piece, jit=self.adapter.jit)
        compiled.freeze()

        def run(*inputs: np.ndarray) -> list[np.ndarray]:
            return in_batches(compiled, inputs, compiled.padded_batch_size(len(inputs[0])))

        return run

    def differentiable(self, piece: Graph) -> Function:
        """Return a function of the backend's tensors that runs a piece, with gradients."""
        return chain(piece, [_step_function(step) for step in piece.steps])

    def run_once(self, step: Step, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs of one step, which is not worth compiling."""
        piece = self.graph.piece([step], step.inputs, step.outputs)
        return self._compiled(piece, jit=False)(*inputs)

    def _compiled(self, piece: Graph, jit: bool) -> Compiled:
        """Wrap a piece as a function of NumPy arrays, which with ``jit`` the backend compiles."""
        return Compiled(self.differentiable(piece), self.adapter.predictor.variables, jit)


def _step_function(step: Step) -> StepFunction:
    """Return a function that runs a step on the backend's tensors."""
    operation = step.operation
    if isinstance(operation, Native):
        return operation.call
    if isinstance(operation, Transpose):
        return lambda rows, tensor: [ops.transpose(tensor, operation.axes)]
    return _layer_function(operation)


def _layer_function(layer: Linear) -> StepFunction:
    """Return a function that runs a dense or convolutional layer on the backend's tensors."""
    # Keras takes the weight as (*kernel, channel, filter).
    weight = np.ascontiguousarray(np.moveaxis(layer.weight, (0, 1), (-1, -2)))
    if not layer.kernel:
        return lambda rows, tensor: [ops.add(ops.matmul(tensor, weight), layer.bias)]
    if layer.channels_last:
        data_format, bias = "channels_last", layer.bias
    else:
        data_format, bias = "channels_first", layer.bias.reshape(-1, *[1] * len(layer.kernel))
    padding = "same" if np.any(layer.padding) else "valid"  # Keras has no other
    options = (layer.stride, padding, data_format, layer.dilation)
    return lambda rows, tensor: [ops.add(ops.conv(tensor, weight, *options), bias)]
