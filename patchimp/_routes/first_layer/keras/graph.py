"""Read a Keras model into a graph, by walking the calls of its layers on symbolic tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import keras
import numpy as np

from patchimp._routes.first_layer.graph import (
    Function,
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

# By the names of Keras's own layers and operations. The user's subclasses are none of these.
_ELEMENTWISE = name_set("""
    Abs Absolute Add Average Cast Clip Cos Divide Dropout ELU Equal Exp GaussianDropout
    GaussianNoise Greater Identity Isfinite Isnan LeakyReLU Less Log Log1p Maximum Minimum
    Multiply NanToNum Negative Normalization Power PReLU ReLU Relu Rescaling Sigmoid Silu Sin
    SpatialDropout1D SpatialDropout2D Sqrt Square Subtract Tanh TrueDivide Where
""")
_ELEMENTWISE_ACTIVATIONS = name_set("""
    celu elu exponential gelu hard_sigmoid hard_silu leaky_relu linear mish relu relu6 selu
    sigmoid silu softplus softsign tanh
""")
_SCALING = name_set("Dropout Identity Normalization Rescaling SpatialDropout2D Subtract")
_MOVING = name_set("""
    Concatenate Cropping1D Cropping2D Cropping3D ExpandDims Flatten Flip GetItem Moveaxis Pad
    Permute Reshape Split Squeeze Stack Swapaxes Take Transpose ZeroPadding1D ZeroPadding2D
    ZeroPadding3D
""")
_POOLING = name_set("""
    AveragePooling1D AveragePooling2D GlobalAveragePooling1D GlobalAveragePooling2D
    GlobalMaxPooling1D GlobalMaxPooling2D MaxPooling1D MaxPooling2D
""")
_REDUCING = name_set("Amax Amin Max Mean Min Std Sum Var")
_LAYERS = name_set("Conv1D Conv2D Conv3D Dense")


class Translation:
    """Gives the `graph`, and the model's `output` with a name in the place of each tensor."""

    def __init__(self, model: Any, forward: Any, inputs: list[Any]) -> None:
        self.graph = Graph([], [], [], {}, set())
        self._steps: list[Step] = []
        self._seen: list[Any] = []  # keeps the tensors' ids from reuse
        self.graph.inputs = [self._new(each) for each in inputs]
        with _leaving_no_trace(model):
            output = _symbolically(forward, *inputs)
            if output is None:
                raise Unsupported("it cannot be called on symbolic tensors")
            self.output = self._walk(
                output, dict(zip(map(id, inputs), self.graph.inputs, strict=True))
            )
        self.graph.outputs = keras.tree.flatten(self.output)
        self.graph.steps, _ = trace_back(self._steps, self.graph.outputs, self.graph.inputs)

    def _new(self, tensor: Any) -> str:
        if getattr(tensor, "_keras_mask", None) is not None:
            raise Unsupported("it passes masks between layers")
        name = f"v{len(self._seen)}"
        self._seen.append(tensor)
        if tensor.shape[:1] == (None,) and None not in tensor.shape[1:]:
            self.graph.shapes[name] = tuple(tensor.shape[1:])
        if tensor.dtype == "float32":
            self.graph.floats.add(name)
        return name

    def _walk(self, output: Any, known: dict[int, str]) -> Any:
        """Add the steps from known tensors to a nest of others, and return those others' names."""
        pending = list(keras.tree.flatten(output))
        while pending:
            if id(pending[-1]) in known:
                pending.pop()
                continue
            node = _node_of(pending[-1])
            missing = [each for each in node.input_tensors if id(each) not in known]
            pending += missing
            if not missing:
                made = self._add(node, [known[id(each)] for each in node.input_tensors])
                known.update(zip(map(id, node.outputs), made, strict=True))
        return keras.tree.map_structure(lambda tensor: known[id(tensor)], output)

    def _add(self, node: Any, inputs: list[str]) -> list[str]:
        operation, arguments = node.operation, node.arguments
        if isinstance(operation, keras.Layer) and operation.compute_dtype != "float32":
            raise Unsupported("it does not compute in float32")
        if (inner := _opened(node)) is not None:
            known = dict(zip(map(id, inner[0]), inputs, strict=True))
            return keras.tree.flatten(self._walk(inner[1], known))

        def call(rows: int, *tensors: Any) -> list[Any]:
            args, kwargs = arguments.fill_in(
                dict(zip(map(id, node.input_tensors), tensors, strict=True))
            )
            return keras.tree.flatten(operation(*args, **_predicting(operation, kwargs)))

        outputs = [self._new(each) for each in node.outputs]
        shaped = self.graph.shapes.keys() >= {*inputs, *outputs}
        plain = shaped and _is_stock(operation) and not arguments.kwargs.get("training")
        described = self._described(operation, call, inputs) if plain else None
        if isinstance(described, Linear) and operation.activation is not keras.activations.linear:
            result = self._new(node.outputs[0])
            self._steps.append(Step(described, tuple(inputs), (result,)))
            described, inputs = Native(lambda rows, z: [operation.activation(z)]), [result]
        self._steps.append(Step(described or Native(call), tuple(inputs), tuple(outputs)))
        return outputs

    def _described(
        self, operation: Any, call: Function, inputs: list[str]
    ) -> Linear | Native | None:
        kind, shape = type(operation).__name__, self.graph.shapes[inputs[0]]
        axes = range(len(shape) + 1)
        last = getattr(operation, "data_format", "channels_last") == "channels_last"
        spatial = tuple(axes[1:-1] if last else axes[2:])
        if kind in _ELEMENTWISE or (kind == "Activation" and _is_elementwise(operation.activation)):
            return Native(call, mixes=(), adds=kind == "Add", linear=kind in _SCALING)
        if kind in _MOVING:
            return Native(call, moves=True)
        if kind in _POOLING or (
            kind.startswith("DepthwiseConv")
            and operation.depth_multiplier == 1
            and _is_elementwise(operation.activation)
        ):
            return Native(call, mixes=spatial)
        if kind in _REDUCING and operation.axis is not None:
            return Native(call, mixes=tuple(axes[each] for each in np.ravel(operation.axis)))
        if kind == "BatchNormalization":
            weights = (
                operation.moving_mean,
                operation.moving_variance,
                operation.gamma,
                operation.beta,
            )
            affine = batch_norm(axes[operation.axis], [*map(_numpy, weights)], operation.epsilon)
            return Native(call, mixes=(), affine=affine)
        if kind in _LAYERS and inputs[0] in self.graph.floats and not operation.quantization_mode:
            return _linear(operation, [shape[axis - 1] for axis in spatial], last)
        return None


def _linear(layer: Any, sizes: list[int], channels_last: bool) -> Linear | None:
    weight = np.moveaxis(_numpy(layer.kernel), (-1, -2), (0, 1))
    bias = _numpy(layer.bias) if layer.use_bias else np.zeros(len(weight), np.float32)
    if weight.ndim == 2:
        return Linear(weight, bias)
    if layer.groups != 1 or layer.padding not in ("same", "valid"):
        return None
    stride, dilation = tuple(layer.strides), tuple(layer.dilation_rate)
    same = same_padding(sizes, weight.shape[2:], stride, dilation)
    padding = same if layer.padding == "same" else ((0, 0),) * len(sizes)
    return Linear(weight, bias, channels_last, stride, dilation, padding)


def _opened(node: Any) -> tuple[list[Any], Any] | None:
    """The tensors into and out of a model, or a layer of the user's; None if it stays closed."""
    layer, args, kwargs = node.operation, node.arguments.args, node.arguments.kwargs
    if type(layer).__call__ is not keras.Layer.__call__ or kwargs.get("training"):
        return None
    if _is_stock(layer) and isinstance(layer, keras.Function):
        inputs, output = layer.inputs, layer._outputs_struct
        if not args or isinstance(args[0], dict) != isinstance(layer._inputs_struct, dict):
            return None
    elif type(layer).call is keras.Sequential.call:
        # Its own graph has the size of the first batch that it saw, so its layers are called anew.
        inputs = node.input_tensors
        output = _symbolically(reduce, lambda x, each: each(x), layer.layers, *args)
    elif isinstance(layer, keras.layers.Lambda) or not _is_stock(layer):
        inputs = node.input_tensors
        if not layer._call_has_training_arg:
            kwargs = {name: value for name, value in kwargs.items() if name != "training"}
        output = _symbolically(layer.call, *args, **_predicting(layer, kwargs))
    else:
        return None
    found = [] if output is None else inputs + keras.tree.flatten(output)
    wanted = [*node.input_tensors, *node.outputs]
    alike = [(each.shape, each.dtype) for each in found] == [
        (each.shape, each.dtype) for each in wanted
    ]
    return (inputs, output) if alike else None


def _predicting(operation: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Called alone, a layer is not told that the model predicts, and augmentation would run."""
    if getattr(operation, "_call_has_training_arg", False) and kwargs.get("training") is None:
        return kwargs | {"training": False}
    return kwargs


def _symbolically(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        output = function(*args, **kwargs)
    except Exception:  # it needs real data, or its backend's own tensors
        return None
    return output if all(map(keras.backend.is_keras_tensor, keras.tree.flatten(output))) else None


def _node_of(tensor: Any) -> Any:
    operation, position, _ = getattr(tensor, "_keras_history", (None, 0, 0))
    if operation is None or not operation._inbound_nodes[position].input_tensors:
        raise Unsupported("it uses a tensor that does not come from its inputs")
    return operation._inbound_nodes[position]


@contextmanager
def _leaving_no_trace(model: Any) -> Iterator[None]:
    """Symbolic calls are noted on each layer; the user's model must come back without ours."""
    layers = model._flatten_layers()
    notes = [
        (nodes, len(nodes))
        for each in layers
        for nodes in (each._inbound_nodes, each._outbound_nodes)
    ]
    try:
        yield
    finally:
        for nodes, count in notes:
            del nodes[count:]


def _is_stock(operation: Any) -> bool:
    return type(operation).__module__.startswith("keras.src.")


def _is_elementwise(activation: Any) -> bool:
    return any(
        activation is getattr(keras.activations, name, None) for name in _ELEMENTWISE_ACTIVATIONS
    )


def _numpy(variable: Any) -> Any:
    return None if variable is None else keras.ops.convert_to_numpy(variable)
