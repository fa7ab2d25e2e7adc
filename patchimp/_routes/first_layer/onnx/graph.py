"""Read an ONNX model into a graph, by running it at two batch sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from patchimp._models.adapters.onnx import open_session
from patchimp._routes.first_layer.graph import (
    Graph,
    Linear,
    Native,
    Step,
    batch_norm,
    same_padding,
    trace_back,
)
from patchimp._routes.first_layer.name_sets import name_set
from patchimp._routes.route import Unsupported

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

# The inputs of these, from this one on, set the output's shape, and must not depend on the data.
_SIZES_FROM = dict.fromkeys(
    _RESHAPING | _REDUCING | name_set("Dropout Expand Pad Resize Slice Split Tile TopK"), 1
)
_SIZES_FROM |= {"ConstantOfShape": 0, "Range": 0}


class Node(NamedTuple):
    proto: Any
    constants: dict[str, np.ndarray]


class Translation:
    """Gives the `graph`, and the `dtypes` of its values."""

    def __init__(
        self, model: Any, outputs: list[str], feeds: Sequence[dict[str, np.ndarray]]
    ) -> None:
        self._from_data = _from_data(model.graph.node, set(feeds[0]))
        self.constants = {
            each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer
        }
        small, large = _every_value(model, feeds)
        rows = [len(next(iter(feed.values()))) for feed in feeds]
        self.dtypes = {name: value.dtype for name, value in small.items()}
        shapes = {
            name: value.shape[1:]
            for name, value in small.items()
            if [value.shape, large[name].shape] == [(each, *value.shape[1:]) for each in rows]
        }
        floats = {name for name, dtype in self.dtypes.items() if dtype == np.float32}
        self.constants |= {
            name: value
            for name, value in small.items()
            if name not in self._from_data and np.array_equal(value, large[name])
        }
        self.graph = Graph([], list(feeds[0]), outputs, shapes, floats)
        steps = [self._step(node) for node in model.graph.node]
        self.graph.steps, sources = trace_back(steps, outputs, self.graph.inputs)
        if self.constants.keys() & outputs or {*sources} - {*self.graph.inputs}:
            raise Unsupported("an output does not come from its inputs")

    def _step(self, node: Any) -> Step:
        shapes, outputs = self.graph.shapes, tuple(filter(None, node.output))
        if node.op_type in _RESHAPING and shapes.keys() >= {node.input[0], *outputs}:
            # With its shape spelt out, it no longer asks earlier values for theirs.
            shape = f"{outputs[0]}:shape"
            self.constants[shape] = np.array([-1, *shapes[outputs[0]]], np.int64)
            node = onnx.helper.make_node("Reshape", [node.input[0], shape], outputs)
        constants = {name: self.constants[name] for name in node.input if name in self.constants}
        inputs = tuple(dict.fromkeys(name for name in node.input if name and name not in constants))
        call = Node(node, constants)
        shaped = inputs and shapes.keys() >= {*inputs, *outputs}
        return Step(
            (self._described(call, inputs) if shaped else None) or Native(call), inputs, outputs
        )

    def _described(self, call: Node, inputs: tuple[str, ...]) -> Linear | Native | None:
        kind = call.proto.op_type
        if kind in _ELEMENTWISE:
            return Native(call, mixes=(), adds=kind == "Add")
        if kind in _MOVING:
            return Native(call, moves=True)
        if inputs != (call.proto.input[0],) or inputs[0] in call.proto.input[1:]:
            return None
        options = {
            each.name: onnx.helper.get_attribute_value(each) for each in call.proto.attribute
        }
        operands = [call.constants.get(name) for name in call.proto.input[1:]] + [None] * 4
        shape = self.graph.shapes[inputs[0]]
        axes = range(len(shape) + 1)
        if kind in _POOLING and len(call.proto.output) == 1:
            return Native(call, mixes=tuple(axes[2:]))
        if kind in _REDUCING and len(
            reduced := options.get("axes", [] if operands[0] is None else operands[0])
        ):
            return Native(call, mixes=tuple(axes[each] for each in reduced))
        if kind == "BatchNormalization" and not options.get("training_mode"):
            gain, offset, mean, variance = operands[:4]
            eps = options.get("epsilon", 1e-5)
            return Native(call, mixes=(), affine=batch_norm(1, [mean, variance, gain, offset], eps))
        if inputs[0] not in self.graph.floats or kind not in ("Conv", "Gemm", "MatMul"):
            return None
        return (_convolution if kind == "Conv" else _dense)(call, shape, options, *operands[:2])


def _convolution(
    call: Node, shape: tuple[int, ...], options: dict[str, Any], weight: Any, bias: Any
) -> Linear | Native | None:
    if (groups := options.get("group", 1)) != 1:
        depthwise = groups == shape[0] == len(weight)
        return Native(call, mixes=tuple(range(2, weight.ndim))) if depthwise else None
    rank = weight.ndim - 2
    stride, dilation = (tuple(options.get(key, [1] * rank)) for key in ("strides", "dilations"))
    pads = options.get("pads", [0] * 2 * rank)
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    if (mode := options.get("auto_pad", b"")).startswith(b"SAME"):
        padding = same_padding(shape[1:], weight.shape[2:], stride, dilation)
        padding = tuple((b, a) for a, b in padding) if mode == b"SAME_LOWER" else padding
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    return Linear(weight, bias, False, stride, dilation, padding)


def _dense(
    call: Node, shape: tuple[int, ...], options: dict[str, Any], weight: Any, bias: Any
) -> Linear | None:
    if weight.ndim != 2 or not shape or options.get("transA"):
        return None
    weight = options.get("alpha", 1) * (weight if options.get("transB") else weight.T)
    bias = 0 if bias is None else options.get("beta", 1) * bias.ravel()
    return Linear(weight, np.zeros(len(weight), np.float32) + bias)


def free_batch_size(model: Any, rows: int) -> None:
    """Let a model that was exported for so many rows take any number, as far as reshapes go."""
    graph = model.graph
    del graph.value_info[:]
    tensors = {each.name: each for each in graph.initializer}
    for value in graph.input:
        if value.name not in tensors:
            value.type.tensor_type.shape.dim[0].dim_param = "rows"
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Reshape" and node.input[1] in tensors:
            shape = onnx.numpy_helper.to_array(tensors[node.input[1]]).tolist()
            if shape[:1] == [rows]:
                node.input[1] = f"{node.output[0]}:free"
                copying_rows = np.array([0, *shape[1:]], np.int64)
                graph.initializer.append(onnx.numpy_helper.from_array(copying_rows, node.input[1]))
                del node.attribute[:]


def _from_data(nodes: Sequence[Any], inputs: set[str]) -> set[str]:
    """The values that depend on the data, in a graph whose shapes never do."""
    found = set(inputs)
    for node in nodes:
        if node.domain not in ("", "ai.onnx") or node.op_type not in _ALLOWED:
            raise Unsupported(f"it uses {node.op_type}")
        if found.intersection(node.input[_SIZES_FROM.get(node.op_type, len(node.input)) :]):
            raise Unsupported(f"the shape of a {node.op_type} depends on the data")
        if node.op_type not in ("Shape", "Size") and found.intersection(node.input):
            found.update(filter(None, node.output))
    return found


def _every_value(model: Any, feeds: Sequence[dict[str, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    made = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    try:
        session = open_session(model.SerializeToString())
        return [feed | dict(zip(made, session.run(made, feed), strict=True)) for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise Unsupported(f"it does not run at other batch sizes ({error})") from error
