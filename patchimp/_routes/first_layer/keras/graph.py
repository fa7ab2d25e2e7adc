"""Read a Keras model into a graph, by walking the calls of its layers on symbolic tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import KerasTensor

from patchimp._routes.first_layer.graph import (
    Array,
    Graph,
    Linear,
    Native,
    Nest,
    Shape,
    Step,
    StepFunction,
    batch_norm,
    name_set,
    same_padding,
    trace_back,
)
from patchimp._routes.route import Unsupported

Operation: TypeAlias = Any  # a layer, a model, or one of `keras.ops`
LayerCall: TypeAlias = Any  # Keras's node: one call of an operation on symbolic tensors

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
_LINEAR_LAYERS = name_set("Conv1D Conv2D Conv3D Dense")


def read_graph(
    model: keras.Layer, forward: Callable[..., Nest], inputs: Sequence[KerasTensor]
) -> tuple[Graph, Nest]:
    """Return a model's graph, and what it returns with a name in the place of each tensor.

    ``forward(*inputs)`` calls the model on symbolic tensors.
    """
    reader = _KerasReader()
    input_names = [reader.new_name(tensor) for tensor in inputs]
    with _leaving_no_trace(model):
        output = _call_symbolically(forward, *inputs)
        if output is None:
            raise Unsupported("it cannot be called on symbolic tensors")
        output_names = reader.add_steps_between(inputs, input_names, output)
    flat_output_names = keras.tree.flatten(output_names)
    steps, _ = trace_back(reader.steps, flat_output_names, input_names)
    graph = Graph(
        steps, input_names, flat_output_names, reader.shapes, frozenset(reader.float_names)
    )
    return graph, output_names


class _KerasReader:
    """Collects the steps of a graph, and the shapes of its values."""

    def __init__(self) -> None:
        """Start an empty graph. ``shapes`` are of one row; ``float_names`` name float32 values."""
        self.steps: list[Step] = []
        self.shapes: dict[str, Shape] = {}
        self.float_names: set[str] = set()
        self._named_tensors: list[KerasTensor] = []  # kept alive, so that no id is used twice

    def new_name(self, tensor: KerasTensor) -> str:
        """Return a new name for a symbolic tensor, and note its shape and dtype."""
        if getattr(tensor, "_keras_mask", None) is not None:
            raise Unsupported("it passes masks between layers")
        name = f"v{len(self._named_tensors)}"
        self._named_tensors.append(tensor)
        if tensor.shape[:1] == (None,) and None not in tensor.shape[1:]:
            self.shapes[name] = tuple(tensor.shape[1:])
        if tensor.dtype == "float32":
            self.float_names.add(name)
        return name

    def add_steps_between(
        self, inputs: Sequence[KerasTensor], input_names: Sequence[str], output: Nest
    ) -> Nest:
        """Add the steps from some named tensors to a nest of others, and return its names."""
        name_by_id = {id(tensor): name for tensor, name in zip(inputs, input_names, strict=True)}
        pending = list(keras.tree.flatten(output))
        while pending:
            if id(pending[-1]) in name_by_id:
                pending.pop()
                continue
            node = _call_that_made(pending[-1])
            unnamed = [tensor for tensor in node.input_tensors if id(tensor) not in name_by_id]
            if unnamed:
                pending += unnamed
                continue
            names = self._add_call(node, [name_by_id[id(tensor)] for tensor in node.input_tensors])
            for tensor, name in zip(node.outputs, names, strict=True):
                name_by_id[id(tensor)] = name
        return keras.tree.map_structure(lambda tensor: name_by_id[id(tensor)], output)

    def _add_call(self, node: LayerCall, input_names: list[str]) -> list[str]:
        """Add the steps for one call on the values with these names, and return its outputs'.

        A nested model, or a layer of the user's, is opened to add the calls inside it. A linear
        layer and its activation are two steps. ``Native`` wraps any other operation.
        """
        operation = node.operation
        if isinstance(operation, keras.Layer) and operation.compute_dtype != "float32":
            raise Unsupported("it does not compute in float32")
        inside = _inside_of(node)
        if inside is not None:
            return keras.tree.flatten(
                self.add_steps_between(inside.inputs, input_names, inside.output)
            )

        output_names = [self.new_name(tensor) for tensor in node.outputs]
        have_row_axis = self.shapes.keys() >= {*input_names, *output_names}
        described = None
        if have_row_axis and _is_built_in(operation) and not node.arguments.kwargs.get("training"):
            described = _described(
                node, self.shapes[input_names[0]], input_names[0] in self.float_names
            )

        if isinstance(described, Linear) and operation.activation is not keras.activations.linear:
            before_activation = self.new_name(node.outputs[0])
            activation = Native(lambda rows, tensor: [operation.activation(tensor)])
            self.steps.append(Step(described, tuple(input_names), (before_activation,)))
            self.steps.append(Step(activation, (before_activation,), tuple(output_names)))
        else:
            known_operation = described or Native(_replay(node))
            self.steps.append(Step(known_operation, tuple(input_names), tuple(output_names)))
        return output_names


def _replay(node: LayerCall) -> StepFunction:
    """Return a function that makes a symbolic call again, on real tensors."""
    input_ids = [id(symbolic) for symbolic in node.input_tensors]

    def replay(rows: int, *tensors: Array) -> list[Array]:
        """Call the operation on real tensors in place of the symbolic; ``rows`` is unused."""
        args, kwargs = node.arguments.fill_in(dict(zip(input_ids, tensors, strict=True)))
        return keras.tree.flatten(
            node.operation(*args, **_with_training_off(node.operation, kwargs))
        )

    return replay


def _described(node: LayerCall, row_shape: Shape, is_float32: bool) -> Linear | Native | None:
    """Describe a call of one of Keras's own operations; None if nothing is known of it.

    `row_shape` and `is_float32` are about its first input. Of a ``Native`` operation,
    ``mixed_axes`` lists the axes along which it combines elements, ``only_moves`` says that it only
    rearranges them, and ``is_sum`` that it is the sum of two inputs.
    """
    operation, replay = node.operation, _replay(node)
    kind = type(operation).__name__
    axes = range(len(row_shape) + 1)
    channels_last = getattr(operation, "data_format", "channels_last") == "channels_last"
    cell_axes = tuple(axes[1:-1] if channels_last else axes[2:])
    if kind in _ELEMENTWISE or (kind == "Activation" and _is_elementwise(operation.activation)):
        return Native(replay, mixed_axes=(), is_sum=kind == "Add", is_linear=kind in _SCALING)
    if kind in _MOVING:
        return Native(replay, only_moves=True)
    if kind in _POOLING or _convolves_each_channel_alone(operation):
        return Native(replay, mixed_axes=cell_axes)
    if kind in _REDUCING and operation.axis is not None:
        return Native(replay, mixed_axes=tuple(axes[axis] for axis in np.ravel(operation.axis)))
    if kind == "BatchNormalization":
        affine = batch_norm(
            axis=axes[operation.axis],
            mean=_to_numpy(operation.moving_mean),
            variance=_to_numpy(operation.moving_variance),
            gain=_to_numpy(operation.gamma),
            offset=_to_numpy(operation.beta),
            epsilon=operation.epsilon,
        )
        return Native(replay, mixed_axes=(), affine=affine)
    if kind in _LINEAR_LAYERS and is_float32 and not operation.quantization_mode:
        return _linear(operation, [row_shape[axis - 1] for axis in cell_axes], channels_last)
    return None


def _convolves_each_channel_alone(operation: Operation) -> bool:
    """Return whether it is a depthwise convolution that gives one channel for each it takes."""
    if not type(operation).__name__.startswith("DepthwiseConv"):
        return False
    return operation.depth_multiplier == 1 and _is_elementwise(operation.activation)


def _linear(layer: keras.Layer, sizes: list[int], channels_last: bool) -> Linear | None:
    """Return a dense or convolutional layer without its activation; None if it is not plain.

    `sizes` are those of its input's axes of cells.
    """
    weight = np.moveaxis(_to_numpy(layer.kernel), (-1, -2), (0, 1))  # (filter, channel, *kernel)
    bias = _to_numpy(layer.bias) if layer.use_bias else np.zeros(len(weight), np.float32)
    kernel = weight.shape[2:]
    if not kernel:
        return Linear(weight, bias)
    if layer.groups != 1 or layer.padding not in ("same", "valid"):
        return None
    stride, dilation = tuple(layer.strides), tuple(layer.dilation_rate)
    if layer.padding == "same":
        padding = same_padding(sizes, kernel, stride, dilation)
    else:
        padding = tuple((0, 0) for _ in kernel)
    return Linear(weight, bias, channels_last, stride, dilation, padding)


class _Inside(NamedTuple):
    """The symbolic tensors at the two ends of the calls that a layer is made of."""

    inputs: list[KerasTensor]
    output: Nest


def _inside_of(node: LayerCall) -> _Inside | None:
    """Return the symbolic tensors at both ends of the calls inside a model or a user's layer.

    Return None for a call that cannot be opened, and so stays one step.
    """
    layer, args, kwargs = node.operation, node.arguments.args, node.arguments.kwargs
    if type(layer).__call__ is not keras.Layer.__call__ or kwargs.get("training"):
        return None
    if _is_built_in(layer) and isinstance(layer, keras.Function):
        if not args or isinstance(args[0], dict) != isinstance(layer._inputs_struct, dict):
            return None
        inside = _Inside(layer.inputs, layer._outputs_struct)
    elif type(layer).call is keras.Sequential.call:
        # Its own graph has the size of the first batch that it saw, so its layers are called anew.
        inside = _Inside(node.input_tensors, _call_symbolically(_in_sequence, layer.layers, *args))
    elif isinstance(layer, keras.layers.Lambda) or not _is_built_in(layer):
        if not layer._call_has_training_arg:
            kwargs = {name: argument for name, argument in kwargs.items() if name != "training"}
        output = _call_symbolically(layer.call, *args, **_with_training_off(layer, kwargs))
        inside = _Inside(node.input_tensors, output)
    else:
        return None
    if inside.output is None:
        return None
    inner_ends = [*inside.inputs, *keras.tree.flatten(inside.output)]
    outer_ends = [*node.input_tensors, *node.outputs]
    return inside if _shapes_and_dtypes(inner_ends) == _shapes_and_dtypes(outer_ends) else None


def _in_sequence(layers: Sequence[keras.Layer], tensors: Nest) -> Nest:
    for layer in layers:
        tensors = layer(tensors)
    return tensors


def _shapes_and_dtypes(tensors: Sequence[KerasTensor]) -> list[tuple[object, str]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _with_training_off(operation: Operation, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add ``training=False`` to the options of an operation that takes it.

    Called alone, a layer is not told that the model predicts, and augmentation would run.
    """
    if getattr(operation, "_call_has_training_arg", False) and kwargs.get("training") is None:
        return kwargs | {"training": False}
    return kwargs


def _call_symbolically(function: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest | None:
    """Return what a function makes of symbolic tensors; None if that is not symbolic too."""
    try:
        output = function(*args, **kwargs)
    except Exception:  # it needs real data, or its backend's own tensors
        return None
    is_symbolic = all(keras.backend.is_keras_tensor(leaf) for leaf in keras.tree.flatten(output))
    return output if is_symbolic else None


def _call_that_made(tensor: KerasTensor) -> LayerCall:
    """Return Keras's record of the call that gave a symbolic tensor; refuse one without inputs."""
    operation, call_number, _ = getattr(tensor, "_keras_history", (None, 0, 0))
    if operation is None or not operation._inbound_nodes[call_number].input_tensors:
        raise Unsupported("it uses a tensor that does not come from its inputs")
    return operation._inbound_nodes[call_number]


@contextmanager
def _leaving_no_trace(model: keras.Layer) -> Iterator[None]:
    """Take back the symbolic calls made inside, which Keras notes on each of a model's layers."""
    call_lists = []
    for layer in model._flatten_layers():
        call_lists += [layer._inbound_nodes, layer._outbound_nodes]
    lengths_before = [len(calls) for calls in call_lists]
    try:
        yield
    finally:
        for calls, length in zip(call_lists, lengths_before, strict=True):
            del calls[length:]


def _is_built_in(operation: Operation) -> bool:
    """Return whether an operation's class is Keras's own, and not the user's."""
    return type(operation).__module__.startswith("keras.src.")


def _is_elementwise(activation: object) -> bool:
    """Return whether an activation is one of Keras's that treat each element on its own."""
    return any(
        activation is getattr(keras.activations, name, None) for name in _ELEMENTWISE_ACTIVATIONS
    )


def _to_numpy(variable: keras.Variable | None) -> Array:
    return None if variable is None else keras.ops.convert_to_numpy(variable)
