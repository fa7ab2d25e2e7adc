"""Run the pieces of an ONNX model, each as a model of its own."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from patchimp._inputs.pool import Feed
from patchimp._models.adapters.onnx import OnnxAdapter, open_session
from patchimp._routes.first_layer.graph import (
    Function,
    Graph,
    Linear,
    Native,
    Shape,
    Step,
    Transpose,
)
from patchimp._routes.first_layer.network import Network, simplified, trial_batches
from patchimp._routes.first_layer.onnx.graph import OnnxCall, free_batch_size, read_graph
from patchimp._routes.route import Unsupported

_LEAST_IR_VERSION = 4  # before it, every constant had to be declared as an input too


class OnnxNetwork(Network):
    """An ONNX model, run by ONNX Runtime on the CPU."""

    seconds_per_piece = 0.1

    def __init__(self, adapter: OnnxAdapter, sample: Feed) -> None:
        """Read an ONNX model into a graph, by running it on two batches of the sample's rows.

        ``adapter.as_raw_output`` arranges the outputs' names as the model returns its arrays.
        """
        if adapter.model_bytes is None or not adapter.on_cpu or adapter.predict_kwargs:
            raise Unsupported("it runs in the user's own session")
        model = adapter.model_copy()
        self._opsets = list(model.opset_import)
        self._ir_version = max(model.ir_version, _LEAST_IR_VERSION)
        input_names = [declared.name for declared in adapter.declared_inputs]
        batches = [
            dict(zip(input_names, adapter.conformed(arguments), strict=True))
            for arguments in trial_batches(sample)
        ]
        if adapter.fixed_batch_size:
            free_batch_size(model, adapter.fixed_batch_size)
        graph, self._dtypes = read_graph(model, adapter.output_names, batches)
        super().__init__(
            adapter, simplified(graph, adapter), adapter.as_raw_output(adapter.output_names)
        )

    def compile(self, piece: Graph) -> Function:
        """Return a function that runs a piece as an ONNX model of its own."""
        nodes, constants = [], {}
        for step in piece.steps:
            for call in _calls_of(step):
                nodes.append(call.node)
                constants.update(call.constants)
        onnx_graph = helper.make_graph(
            nodes,
            name="piece",
            inputs=[self._declaration(name, piece.shapes[name]) for name in piece.inputs],
            outputs=[onnx.ValueInfoProto(name=name) for name in piece.outputs],
            initializer=[numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        model = helper.make_model(
            onnx_graph, opset_imports=self._opsets, ir_version=self._ir_version
        )
        session = open_session(model.SerializeToString())

        def run(*inputs: np.ndarray) -> list[np.ndarray]:
            return session.run(list(piece.outputs), dict(zip(piece.inputs, inputs, strict=True)))

        return run

    def _declaration(self, name: str, row_shape: Shape) -> onnx.ValueInfoProto:
        """Declare a piece's input. One that the model lacks is a first layer's float32 result."""
        dtype = self._dtypes.get(name, np.dtype(np.float32))
        element_type = helper.np_dtype_to_tensor_dtype(dtype)
        return helper.make_tensor_value_info(name, element_type, ["rows", *row_shape])


def _calls_of(step: Step) -> list[OnnxCall]:
    """Return the nodes that do a step's work, with their constants."""
    operation = step.operation
    if isinstance(operation, Native):
        return [operation.call]
    if isinstance(operation, Transpose):
        node = helper.make_node("Transpose", step.inputs, step.outputs, perm=operation.axes)
        return [OnnxCall(node, constants={})]
    return _calls_of_layer(operation, step.inputs[0], step.outputs[0])


def _calls_of_layer(layer: Linear, input_name: str, result_name: str) -> list[OnnxCall]:
    """Return the nodes of a dense or convolutional layer between two values with these names."""
    weight_name, bias_name = f"{result_name}:weight", f"{result_name}:bias"
    if not layer.kernel:
        product_name = f"{result_name}:product"
        multiply = helper.make_node("MatMul", [input_name, weight_name], [product_name])
        add = helper.make_node("Add", [product_name, bias_name], [result_name])
        return [
            OnnxCall(multiply, {weight_name: layer.weight.T}),
            OnnxCall(add, {bias_name: layer.bias}),
        ]
    before, after = zip(*layer.padding, strict=True)
    convolve = helper.make_node(
        "Conv",
        [input_name, weight_name, bias_name],
        [result_name],
        strides=layer.stride,
        dilations=layer.dilation,
        pads=[*before, *after],
    )
    return [OnnxCall(convolve, {weight_name: layer.weight, bias_name: layer.bias})]
