"""Turn two recordings of a module, at two batch sizes, into one graph for any size."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchimp._models.adapters.tensors import map_arrays
from patchimp._models.adapters.torch import to_numpy
from patchimp._routes.first_layer.graph import (
    Graph,
    Linear,
    Native,
    Nest,
    Shape,
    Step,
    StepFunction,
    batch_norm,
    row_shapes,
    same_padding,
    trace_back,
)
from patchimp._routes.first_layer.torch import operations
from patchimp._routes.first_layer.torch.record import Call, Recording, Value, leaves
from patchimp._routes.first_layer.torch.replay import (
    NumberRows,
    PerRow,
    RepeatForRows,
    Replay,
    Reshape,
    input_names,
    varies,
)
from patchimp._routes.route import Unsupported

# The operations that may be a dense layer, and the argument that is then its weight.
_DENSE_WEIGHTS = {"linear": "weight", "matmul": "other", "mm": "mat2"}

_ROUNDING = 2e-6  # of a float32 layer, as a share of its largest output


def read_graph(small: Recording, large: Recording) -> tuple[Graph, Nest]:
    """Return a module's graph, and what it returns with a name in the place of each tensor.

    ``small`` and ``large`` are recordings of its calls on two batches of different sizes.
    """
    small_operations = [call.operation for call in small.calls]
    large_operations = [call.operation for call in large.calls]
    same_values = small.types.keys() == large.types.keys()
    same_constants = small.constants.keys() == large.constants.keys()
    if small_operations != large_operations or not same_values or not same_constants:
        raise Unsupported("its operations differ from batch to batch")
    return _TorchReader(small, large).read()


class _TorchReader:
    """Compares two recordings call by call, and describes each call as a step."""

    def __init__(self, small: Recording, large: Recording) -> None:
        """Take recordings of a module on a small and a large batch, and find its values' shapes."""
        self._small, self._large = small, large
        self._types = small.types
        self._shapes = row_shapes(
            {name: tensor_type.shape for name, tensor_type in small.types.items()},
            {name: tensor_type.shape for name, tensor_type in large.types.items()},
            (small.rows, large.rows),
        )
        self._float_names = frozenset(
            name for name, tensor_type in small.types.items() if tensor_type.dtype == torch.float32
        )
        self._steps: list[Step] = []
        # What takes the place of a value that needs no step: a constant, or an earlier value.
        self._replacements: dict[str, Tensor | Value] = {}

    def read(self) -> tuple[Graph, Nest]:
        """Return the graph, and what the module returns with a name for each tensor."""
        small, large = self._small, self._large
        for name in small.constants:
            self._add_constant(name)
        for small_call, large_call in zip(small.calls, large.calls, strict=True):
            arguments = self._for_any_batch(small_call.arguments, large_call.arguments)
            self._add_call(small_call._replace(arguments=arguments))

        output = self._for_any_batch(small.output, large.output)
        if not all(isinstance(leaf, Value) for leaf in leaves(output)):
            raise Unsupported("it returns something other than tensors of predictions")
        output_names = map_arrays(lambda value: value.name, output)
        flat_output_names = list(leaves(output_names))
        steps, _ = trace_back(self._steps, flat_output_names, small.inputs)
        return Graph(
            steps, small.inputs, flat_output_names, self._shapes, self._float_names
        ), output_names

    def _add_constant(self, name: str) -> None:
        """Note a tensor that does not come from the inputs, as the two recordings saw it.

        If they agree it stands in for its name. One that grows with the batch needs a step,
        which makes it from the number of rows.
        """
        small, large = self._small.constants[name], self._large.constants[name]
        if _are_equal(small, large):
            self._replacements[name] = small
            return
        for make in _ways_to_grow(small, self._small.rows):
            (made_small,) = make(self._small.rows)
            (made_large,) = make(self._large.rows)
            if _are_close(made_small, small) and _are_close(made_large, large):
                self._steps.append(Step(Native(make), (), (name,)))
                if isinstance(make, NumberRows):
                    # A row's number depends on its place, so it cannot be computed once for a row.
                    self._shapes.pop(name, None)
                return
        raise Unsupported("it uses a tensor that differs from batch to batch, out of sight")

    def _for_any_batch(self, in_small: Nest, in_large: Nest) -> Nest:
        """Return arguments for any batch, from those recorded for the small and the large one."""
        try:
            return map_arrays(self._leaf_for_any_batch, in_small, in_large)
        except (ValueError, KeyError, TypeError) as error:
            raise Unsupported("an argument differs from batch to batch") from error

    def _leaf_for_any_batch(self, in_small: Any, in_large: Any) -> Any:
        """Return what stands for one argument, given what it was in the two recordings.

        A ``Value`` names a tensor, and is replaced if that is a constant or a copy of another. A
        whole number that grows with the batch becomes ``PerRow``.
        """
        both_nan = in_small != in_small and in_large != in_large
        if in_small == in_large or both_nan:
            if isinstance(in_small, Value):
                return self._replacements.get(in_small.name, in_small)
            return in_small
        if type(in_small) is int:
            times = in_small // self._small.rows
            if (in_small, in_large) == (times * self._small.rows, times * self._large.rows):
                return PerRow(times)
        raise ValueError("The difference does not follow from the number of rows.")

    def _add_call(self, call: Call) -> None:
        """Add a call as a step, unless it only passes its argument on.

        The output of such a call is replaced by its argument wherever it is read. ``Native``
        wraps an operation of which nothing is known.
        """
        if call.name in operations.UNCHANGING or self._converts_nothing(call):
            self._replacements[call.outputs[0]] = _first_argument(call)
            return
        self._check_suits_any_batch(call)
        operation = self._described(call) or Native(Replay(call))
        self._steps.append(Step(operation, input_names(call), call.outputs))

    def _converts_nothing(self, call: Call) -> bool:
        """Return whether a call converts a value to the dtype and device that it already has."""
        argument = _first_argument(call)
        if call.name not in ("to", "_to_copy", "type_as") or not isinstance(argument, Value):
            return False
        before, after = self._types[argument.name], self._types[call.outputs[0]]
        return (before.dtype, before.device) == (after.dtype, after.device)

    def _check_suits_any_batch(self, call: Call) -> None:
        """Refuse a call that could not be replayed for a batch of another size."""
        arguments = call.arguments
        if varies([arguments[name] for name in operations.keyword_only(call.operation)]):
            raise Unsupported(f"an option of {call.name} depends on the batch")
        tensor = _first_argument(call)
        if (
            call.name in operations.CUTTING
            and isinstance(tensor, Value)
            and tensor.name in self._shapes
        ):
            cuts_rows = arguments["dim"] % len(self._types[tensor.name].shape) == 0
            keeps_all = call.name == "slice" and arguments["end"] in (None, sys.maxsize)
            if cuts_rows and not keeps_all:
                raise Unsupported("it cuts its batch into parts")

    def _described(self, call: Call) -> Linear | Native | None:
        """Return a call with what is known of it; None if nothing is.

        Of a ``Native`` operation, ``mixed_axes`` lists the axes along which it combines elements,
        ``only_moves`` says that it only rearranges them, and ``is_sum`` that it is the sum of two
        inputs. ``_shapes`` has one row's shape for each value whose first axis is the rows.
        """
        name, read_names = call.name, input_names(call)
        has_one_input = len(read_names) == 1 and _first_argument(call) == Value(read_names[0])
        if not self._shapes.keys() >= {*read_names, *call.outputs}:
            # Attention puts its rows second, which makes no odds to a dense layer.
            if name == "linear" and has_one_input and read_names[0] in self._float_names:
                return _dense(call, self._types[read_names[0]].shape[1:])
            return None
        if name in operations.ELEMENTWISE:
            adds = name == "add" and call.arguments.get("alpha") == 1
            return Native(Replay(call), mixed_axes=(), is_sum=adds, is_linear=_is_linear(call))
        if name in operations.RESHAPING and has_one_input and "dtype" not in call.arguments:
            return Native(Reshape(self._shapes[call.outputs[0]]), only_moves=True)
        if name in operations.MOVING:
            return Native(Replay(call), only_moves=True)
        if has_one_input:
            return _described_layer(
                call, self._shapes[read_names[0]], read_names[0] in self._float_names
            )
        return None


def _first_argument(call: Call) -> Any:
    return next(iter(call.arguments.values()))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same shape and elements, with NaN equal to NaN."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or torch.allclose(
        first, second, rtol=0, atol=0, equal_nan=True
    )


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are equal but for rounding, which varies with the batch size."""
    if _are_equal(first, second):
        return True
    if first.shape != second.shape or not first.is_floating_point():
        return False
    largest = first.nan_to_num(posinf=0, neginf=0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=_ROUNDING * largest)


def _ways_to_grow(constant: Tensor, rows: int) -> list[StepFunction]:
    """List the functions of the batch size that may have made a constant for so many rows."""
    ways: list[StepFunction] = []
    for axis, size in enumerate(constant.shape):
        if size % rows == 0:
            ways.append(RepeatForRows(constant.narrow(axis, 0, size // rows), axis))
        if size == rows and constant.dtype == torch.int64:
            first, second = constant.narrow(axis, 0, 1), constant.narrow(axis, 1, 1)
            ways.append(NumberRows(first, second - first, axis))
    return ways


def _described_layer(call: Call, row_shape: Shape, is_float32: bool) -> Linear | Native | None:
    """Describe a call on one value, whose rows have this shape; None if nothing is known of it.

    Of a ``Native`` operation, ``mixed_axes`` lists the axes along which it combines elements.
    """
    name, arguments = call.name, call.arguments
    axes = range(len(row_shape) + 1)
    if name in operations.REDUCING and arguments.get("dim") not in (None, []):
        return Native(
            Replay(call), mixed_axes=tuple(axes[dim] for dim in np.ravel(arguments["dim"]))
        )
    if name in operations.POOLING:
        pooled_axis_count = next(int(letter) for letter in name if letter.isdigit())
        return Native(Replay(call), mixed_axes=tuple(axes[-pooled_axis_count:]))
    if name == "instance_norm":
        return Native(Replay(call), mixed_axes=tuple(axes[2:]))
    if name == "batch_norm":
        affine = batch_norm(
            axis=1,
            mean=to_numpy(arguments["running_mean"]),
            variance=to_numpy(arguments["running_var"]),
            gain=to_numpy(arguments["weight"]),
            offset=to_numpy(arguments["bias"]),
            epsilon=arguments["eps"],
        )
        return Native(Replay(call), mixed_axes=(), affine=affine)
    if is_float32 and name in operations.CONVOLUTIONS:
        return _convolution(call, row_shape)
    if is_float32 and name in _DENSE_WEIGHTS:
        return _dense(call, row_shape)
    return None


def _is_linear(call: Call) -> bool:
    """Return whether an elementwise call is a difference, or scales by a constant."""
    varying_parameters = [
        name for name, argument in call.arguments.items() if isinstance(argument, Value)
    ]
    if call.name == "div":
        return varying_parameters == ["self"] and not call.arguments.get("rounding_mode")
    if call.name == "mul":
        return len(varying_parameters) == 1
    return call.name in ("sub", "rsub", "neg")


def _dense(call: Call, row_shape: Shape) -> Linear | None:
    """Return a product with a constant matrix as a dense layer; None for any other product."""
    matrix = call.arguments[_DENSE_WEIGHTS[call.name]]
    if not isinstance(matrix, Tensor) or matrix.ndim != 2 or not row_shape:
        return None
    weight = matrix if call.name == "linear" else matrix.T
    return Linear(to_numpy(weight), _bias(call, filters=len(weight)))


def _convolution(call: Call, row_shape: Shape) -> Linear | Native | None:
    """Describe a plain or depthwise convolution of (channel, *cells) rows; None for any other.

    A plain one is a linear layer. Of a depthwise one, only the axes that it mixes are noted.
    """
    arguments, weight = call.arguments, call.arguments["weight"]
    if arguments.get("transposed") or weight.ndim != len(row_shape) + 1:
        return None
    channels, *sizes = row_shape
    filters, _, *kernel = weight.shape
    if arguments["groups"] != 1:
        is_depthwise = arguments["groups"] == channels == filters
        return (
            Native(Replay(call), mixed_axes=tuple(range(2, weight.ndim))) if is_depthwise else None
        )

    def for_each_axis(setting: int | list[int]) -> tuple[int, ...]:
        """Return a setting as one number for each axis of the kernel."""
        return tuple(np.broadcast_to(setting, len(kernel)).tolist())

    stride, dilation = for_each_axis(arguments["stride"]), for_each_axis(arguments["dilation"])
    if arguments["padding"] == "same":
        padding = same_padding(sizes, kernel, stride, dilation)
    else:
        margins = for_each_axis(0 if arguments["padding"] == "valid" else arguments["padding"])
        padding = tuple((margin, margin) for margin in margins)
    return Linear(
        to_numpy(weight),
        _bias(call, filters),
        channels_last=False,
        stride=stride,
        dilation=dilation,
        padding=padding,
    )


def _bias(call: Call, filters: int) -> np.ndarray:
    """Return a layer's (filter,) bias, which is 0 if it has none."""
    bias = call.arguments.get("bias")
    return np.zeros(filters, np.float32) + (0 if bias is None else to_numpy(bias))
