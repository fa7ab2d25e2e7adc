"""Run the pieces of an ONNX model, each as a model of its own."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from patchimp._inputs.pool import Feed
from patchimp._models.adapters.onnx import OnnxAdapter, open_session
from patchimp._routes.first_layer.graph import Function, Linear, Native, Step, Transpose
from patchimp._routes.first_layer.network import Network, trial_batches
from patchimp._routes.first_layer.onnx.graph import Node, Translation, free_batch_size
from patchimp._routes.route import Unsupported


class OnnxNetwork(Network):
    seconds_per_piece = 0.1

    def __init__(self, adapter: OnnxAdapter, sample: Feed) -> None:
        if adapter.saved is None or not adapter.on_cpu or adapter.predict_kwargs:
            raise Unsupported("it runs in the user's own session")
        self._adapter, model = adapter, adapter.model()
        self._versions = {
            "opset_imports": list(model.opset_import),
            "ir_version": max(model.ir_version, 4),
        }
        inputs = [each.name for each in adapter.declared]
        feeds = [dict(zip(inputs, self.load(each), strict=True)) for each in trial_batches(sample)]
        if rows := adapter.fixed_rows:
            free_batch_size(model, rows)
        translation = Translation(model, adapter.outputs, feeds)
        self._dtypes = translation.dtypes
        self._adopt(translation.graph, adapter.heads(adapter.outputs))

    def compile(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> Function:
        nodes = [node for step in steps for node in _nodes(step)]
        constants = {name: value for node in nodes for name, value in node.constants.items()}
        graph = helper.make_graph(
            [node.proto for node in nodes],
            "piece",
            [self._declaration(name) for name in inputs],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
        )
        session = open_session(helper.make_model(graph, **self._versions).SerializeToString())
        return lambda *arrays: session.run(outputs, dict(zip(inputs, arrays, strict=True)))

    def _declaration(self, name: str) -> Any:
        dtype = helper.np_dtype_to_tensor_dtype(self._dtypes.get(name, np.dtype(np.float32)))
        return helper.make_tensor_value_info(name, dtype, ["rows", *self.graph.shapes[name]])


def _nodes(step: Step) -> list[Node]:
    operation = step.operation
    if isinstance(operation, Native):
        return [operation.call]
    if isinstance(operation, Transpose):
        return [
            Node(helper.make_node("Transpose", step.inputs, step.outputs, perm=operation.axes), {})
        ]
    return _layer_nodes(operation, step.inputs[0], step.outputs[0])


def _layer_nodes(layer: Linear, source: str, result: str) -> list[Node]:
    weight, bias, product = (f"{result}:{part}" for part in ("weight", "bias", "product"))
    if not layer.kernel:
        return [
            Node(helper.make_node("MatMul", [source, weight], [product]), {weight: layer.weight.T}),
            Node(helper.make_node("Add", [product, bias], [result]), {bias: layer.bias}),
        ]
    convolution = helper.make_node(
        "Conv",
        [source, weight, bias],
        [result],
        strides=layer.stride,
        dilations=layer.dilation,
        pads=np.transpose(layer.padding).ravel().tolist(),
    )
    return [Node(convolution, {weight: layer.weight, bias: layer.bias})]
