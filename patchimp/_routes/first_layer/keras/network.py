"""Run the pieces of a Keras model, compiled by its backend."""

import keras
import numpy as np

from patchimp._inputs.pool import Feed
from patchimp._models.adapters.keras import Compiled, KerasAdapter
from patchimp._models.adapters.tensors import in_batches
from patchimp._routes.first_layer.graph import Function, Linear, Native, Step, Transpose, chain
from patchimp._routes.first_layer.keras.graph import Translation
from patchimp._routes.first_layer.network import Network
from patchimp._routes.route import Unsupported


class KerasNetwork(Network):
    seconds_per_piece = 1.5

    def __init__(self, adapter: KerasAdapter, sample: Feed) -> None:
        if adapter.fixed_rows:
            raise Unsupported("its batch size is fixed")
        if adapter.options:
            raise Unsupported("its layers may read `predict_kwargs`")
        self._adapter = adapter
        arrays = self.load(sample.arguments)
        inputs = [keras.Input(each.shape[1:], dtype=each.dtype.name) for each in arrays]
        translation = Translation(adapter.predictor, adapter.forward, inputs)
        self._adopt(translation.graph, translation.output)

    def compile(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> Function:
        compiled = self._compiled(steps, inputs, outputs, self._adapter.jit)
        compiled.freeze()
        return lambda *arrays: in_batches(compiled, arrays, compiled.batch_for(len(arrays[0])))

    def differentiable(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> Function:
        return chain(steps, [_function(step) for step in steps], inputs, outputs)

    def run_once(self, step: Step, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        return self._compiled([step], list(inputs), list(step.outputs), False)(*inputs.values())

    def _compiled(
        self, steps: list[Step], inputs: list[str], outputs: list[str], jit: bool
    ) -> Compiled:
        function = self.differentiable(steps, inputs, outputs)
        return Compiled(function, self._adapter.predictor.variables, jit)


def _function(step: Step) -> Function:
    operation = step.operation
    if isinstance(operation, Native):
        return operation.call
    if isinstance(operation, Transpose):
        return lambda rows, tensor: [keras.ops.transpose(tensor, operation.axes)]
    return _layer(operation)


def _layer(layer: Linear) -> Function:
    ops = keras.ops
    kernel = np.ascontiguousarray(np.moveaxis(layer.weight, (0, 1), (-1, -2)))
    if not layer.kernel:
        return lambda rows, tensor: [ops.add(ops.matmul(tensor, kernel), layer.bias)]
    if layer.channels_last:
        data_format, bias = "channels_last", layer.bias
    else:
        data_format, bias = "channels_first", layer.bias.reshape(-1, *[1] * len(layer.kernel))
    padding = "same" if np.any(layer.padding) else "valid"  # Keras has no other
    options = (layer.stride, padding, data_format, layer.dilation)
    return lambda rows, tensor: [ops.add(ops.conv(tensor, kernel, *options), bias)]
