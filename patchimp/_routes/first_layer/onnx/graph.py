"""Read an ONNX model into a graph, by running it at two batch sizes."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from patchimp._models.adapters.onnx import open_session
from patchimp._routes.first_layer.graph import (
    Graph,
    Linear,
    Native,
    Padding,
    Shape,
    Step,
    batch_norm,
    name_set,
    row_shapes,
    same_padding,
    trace_back,
)
from patchimp._routes.route import Unsupported

Arrays: TypeAlias = dict[str, np.ndarray]  # by their names in the model

_ELEMENTWISE = name_set("""
    Abs Add And Atan Cast CastLike Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin
    Softplus Softsign Sqrt Sub Sum Swish Tan Tanh Where Xor
""")
_RESHAPING = name_set("Flatten Reshape Squeeze Unsqueeze")
_MOVING = _RESHAPING | name_set(
    "Concat DepthToSpace Expand Gather Pad Slice SpaceToDepth Split Tile Transpose"
)
_POOLING = name_set("AveragePool GlobalAveragePool GlobalMaxPool InstanceNormalization MaxPool")
_REDUCING = name_set("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
_OTHERS = name_set("""
    ArgMax ArgMin Attention BatchNormalization Constant ConstantOfShape Conv ConvTranspose CumSum
    Dropout Einsum GatherElements GatherND Gemm GroupNormalization GRU LayerNormalization
    LogSoftmax LpNormalization LSTM MatMul Range Resize RNN ScatterND Shape Size Softmax TopK
    Trilu
""")
_ALLOWED = _ELEMENTWISE | _MOVING | _POOLING | _REDUCING | _OTHERS

# The position of each operation's first input that sets the output's shape. From that one on, its
# inputs must not depend on the data.
_FIRST_SIZE_INPUT = dict.fromkeys(
    _RESHAPING | _REDUCING | name_set("Dropout Expand Pad Resize Slice Split Tile TopK"), 1
)
_FIRST_SIZE_INPUT |= {"ConstantOfShape": 0, "Range": 0}


class OnnxCall(NamedTuple):
    """A node, with those of its inputs that are the same for every batch."""

    node: onnx.NodeProto
    constants: Arrays

    def constant_at(self, position: int) -> Any:
        """Return the array that is its input at a position; None if that is absent or varies."""
        if position >= len(self.node.input):
            return None
        return self.constants.get(self.node.input[position])

    def option(self, name: str, default: Any = None) -> Any:
        """Return one of the node's attributes."""
        for attribute in self.node.attribute:
            if attribute.name == name:
                return helper.get_attribute_value(attribute)
        return default


def read_graph(
    model: onnx.ModelProto, outputs: list[str], batches: Sequence[Arrays]
) -> tuple[Graph, dict[str, np.dtype]]:
    """Return the graph that gives some of a model's outputs, and the dtype of each value.

    `batches` are the model's inputs for a small and a large batch. The model is edited.
    """
    input_names = list(batches[0])
    from_data = _values_from_data(model.graph.node, input_names)
    small_values, large_values = _every_value(model, batches)

    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for name, array in small_values.items():
        if name not in from_data and np.array_equal(array, large_values[name]):
            constants[name] = array
    shapes = row_shapes(
        {name: array.shape for name, array in small_values.items()},
        {name: array.shape for name, array in large_values.items()},
        rows=(len(small_values[input_names[0]]), len(large_values[input_names[0]])),
    )
    dtypes = {name: array.dtype for name, array in small_values.items()}
    float32_names = frozenset(name for name, dtype in dtypes.items() if dtype == np.float32)

    all_steps = [_step(node, constants, shapes, float32_names) for node in model.graph.node]
    steps, starting_names = trace_back(all_steps, outputs, input_names)
    if constants.keys() & outputs or not set(starting_names) <= set(input_names):
        raise Unsupported("an output does not come from its inputs")
    return Graph(steps, input_names, outputs, shapes, float32_names), dtypes


def _step(
    node: onnx.NodeProto, constants: Arrays, shapes: dict[str, Shape], float_names: Collection[str]
) -> Step:
    """Return a node as a step, given the model's constants, row shapes and float32 values.

    ``Native`` wraps any operation that is not a linear layer; bare, it says that nothing is known.
    """
    output_names = tuple(name for name in node.output if name)  # an optional one may have no name
    if node.op_type in _RESHAPING and shapes.keys() >= {node.input[0], *output_names}:
        # With its shape spelt out, it does not have to ask earlier values for theirs.
        shape_name = f"{output_names[0]}:shape"
        node = helper.make_node("Reshape", [node.input[0], shape_name], output_names)
        constants = constants | {shape_name: np.array([-1, *shapes[output_names[0]]], np.int64)}
    call = OnnxCall(node, {name: constants[name] for name in node.input if name in constants})
    varying_names = tuple(
        dict.fromkeys(name for name in node.input if name and name not in call.constants)
    )
    described = None
    if varying_names and shapes.keys() >= {*varying_names, *output_names}:
        described = _described(
            call, varying_names, shapes[varying_names[0]], varying_names[0] in float_names
        )
    return Step(described or Native(call), varying_names, output_names)


def _described(
    call: OnnxCall, inputs: tuple[str, ...], row_shape: Shape, is_float32: bool
) -> Linear | Native | None:
    """Describe a call whose values all have rows; None if nothing is known of it.

    `inputs` are those that vary, and `row_shape` and `is_float32` are about the first of them. Of a
    ``Native`` operation, ``mixed_axes`` lists the axes along which it combines elements,
    ``only_moves`` says that it only rearranges them, and ``is_sum`` that it is the sum of two
    inputs.
    """
    node, kind = call.node, call.node.op_type
    if kind in _ELEMENTWISE:
        return Native(call, mixed_axes=(), is_sum=kind == "Add")
    if kind in _MOVING:
        return Native(call, only_moves=True)
    only_the_first_varies = inputs == (node.input[0],) and inputs[0] not in node.input[1:]
    if not only_the_first_varies:
        return None
    axes = range(len(row_shape) + 1)
    if kind in _POOLING and len(node.output) == 1:
        return Native(call, mixed_axes=tuple(axes[2:]))
    if kind in _REDUCING:
        reduced_axes = call.option("axes", default=call.constant_at(1))
        if reduced_axes is None or len(reduced_axes) == 0:
            return None
        return Native(call, mixed_axes=tuple(axes[axis] for axis in reduced_axes))
    if kind == "BatchNormalization" and not call.option("training_mode"):
        gain, offset, mean, variance = (call.constant_at(position) for position in (1, 2, 3, 4))
        epsilon = call.option("epsilon", default=1e-5)
        affine = batch_norm(
            axis=1, mean=mean, variance=variance, gain=gain, offset=offset, epsilon=epsilon
        )
        return Native(call, mixed_axes=(), affine=affine)
    if is_float32 and kind == "Conv":
        return _convolution(call, row_shape)
    if is_float32 and kind in ("Gemm", "MatMul"):
        return _dense(call, row_shape)
    return None


def _convolution(call: OnnxCall, row_shape: Shape) -> Linear | Native | None:
    """Describe a plain or depthwise convolution of (channel, *cells) rows; None for any other.

    A plain one is a linear layer. Of a depthwise one, only the axes that it mixes are noted.
    """
    weight, bias = call.constant_at(1), call.constant_at(2)
    channels, *sizes = row_shape
    filters, _, *kernel = weight.shape
    groups = call.option("group", 1)
    if groups != 1:
        is_depthwise = groups == channels == filters
        return Native(call, mixed_axes=tuple(range(2, weight.ndim))) if is_depthwise else None
    if bias is None:
        bias = np.zeros(filters, np.float32)

    rank = len(kernel)
    stride = tuple(call.option("strides", [1] * rank))
    dilation = tuple(call.option("dilations", [1] * rank))
    automatic_padding = call.option("auto_pad")
    padding: Padding
    if automatic_padding == b"SAME_UPPER":
        padding = same_padding(sizes, kernel, stride, dilation)
    elif automatic_padding == b"SAME_LOWER":  # any odd cell goes at the start
        upper = same_padding(sizes, kernel, stride, dilation)
        padding = tuple((after, before) for before, after in upper)
    else:
        pads = call.option("pads", [0] * 2 * rank)  # before each axis, and then after each
        padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    return Linear(
        weight, bias, channels_last=False, stride=stride, dilation=dilation, padding=padding
    )


def _dense(call: OnnxCall, row_shape: Shape) -> Linear | None:
    """Return a product with a constant matrix as a dense layer; None for any other product."""
    matrix, offset = call.constant_at(1), call.constant_at(2)
    if matrix.ndim != 2 or not row_shape or call.option("transA"):
        return None
    weight = call.option("alpha", 1) * (matrix if call.option("transB") else matrix.T)
    bias = np.zeros(len(weight), np.float32)
    if offset is not None:
        bias = bias + call.option("beta", 1) * offset.ravel()
    return Linear(weight, bias)


def free_batch_size(model: onnx.ModelProto, rows: int) -> None:
    """Let a model that was exported for so many rows take any number, as far as reshapes go."""
    graph = model.graph
    del graph.value_info[:]
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for graph_input in graph.input:
        if graph_input.name not in constants:
            graph_input.type.tensor_type.shape.dim[0].dim_param = "rows"
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).tolist()
            if shape[:1] == [rows]:
                # A size of 0 copies the input's, unless the attribute `allowzero` is set.
                free_shape = np.array([0, *shape[1:]], np.int64)
                node.input[1] = f"{node.output[0]}:free"
                graph.initializer.append(numpy_helper.from_array(free_shape, node.input[1]))
                del node.attribute[:]


def _values_from_data(nodes: Sequence[onnx.NodeProto], inputs: Sequence[str]) -> set[str]:
    """Name the values that depend on the data, and refuse a graph whose shapes might."""
    from_data = set(inputs)
    for node in nodes:
        if node.domain not in ("", "ai.onnx") or node.op_type not in _ALLOWED:
            raise Unsupported(f"it uses {node.op_type}")
        first_size_input = _FIRST_SIZE_INPUT.get(node.op_type, len(node.input))
        if from_data.intersection(node.input[first_size_input:]):
            raise Unsupported(f"the shape of a {node.op_type} depends on the data")
        if node.op_type not in ("Shape", "Size") and from_data.intersection(node.input):
            from_data.update(name for name in node.output if name)
    return from_data


def _every_value(model: onnx.ModelProto, batches: Sequence[Arrays]) -> list[Arrays]:
    """Run a model on each batch, and return for each a dict of every value, inputs included."""
    names = []
    for node in model.graph.node:
        names += [name for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    try:
        session = open_session(model.SerializeToString())
        return [
            inputs | dict(zip(names, session.run(names, inputs), strict=True)) for inputs in batches
        ]
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise Unsupported(f"it does not run at other batch sizes ({error})") from error
