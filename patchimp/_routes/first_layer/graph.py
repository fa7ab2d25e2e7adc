"""A network as a list of steps, in terms that every framework can supply.

A *value* is an array that passes between steps, and is known by its name.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # NumPy's, or a framework's tensor
Nest: TypeAlias = Any  # one thing, or dicts, lists and tuples of them, as a model may return
Shape: TypeAlias = tuple[int, ...]
Padding: TypeAlias = tuple[tuple[int, int], ...]  # the cells before and after, on each axis

# ``function(*inputs)`` gives a graph's outputs.
Function: TypeAlias = Callable[..., Sequence[Array]]
# ``function(rows, *inputs)`` gives one step's outputs, for a batch of so many rows.
StepFunction: TypeAlias = Callable[..., Sequence[Array]]

FLOAT_BYTES = 4  # of a float32

# The nominal pace of one core.
_ELEMENTS_A_SECOND = 1e9
_PRODUCTS_A_SECOND = 2e10


@dataclass(frozen=True, eq=False)
class Linear:
    """A float32 convolution with zero padding and one group; with no kernel, a dense layer."""

    weight: np.ndarray  # (filter, channel, *kernel)
    bias: np.ndarray  # (filter,)
    channels_last: bool = True
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: Padding = ()

    @property
    def filters(self) -> int:
        """The number of channels that it gives."""
        return self.weight.shape[0]

    @property
    def channels(self) -> int:
        """The number of channels that it takes."""
        return self.weight.shape[1]

    @property
    def kernel(self) -> Shape:
        """The kernel's size on each axis of cells; empty for a dense layer."""
        return self.weight.shape[2:]

    @property
    def weight_by_tap(self) -> np.ndarray:
        """The weight as (filter, channel, tap), where a tap is one cell of the kernel."""
        return self.weight.reshape(self.filters, self.channels, -1)


class Transpose(NamedTuple):
    """Puts a value's axes in another order. The rows stay first."""

    axes: tuple[int, ...]

    def shape_after(self, row_shape: Shape) -> Shape:
        """Return the shape of one row of the result."""
        return tuple(row_shape[axis - 1] for axis in self.axes[1:])


class Affine(NamedTuple):
    """``value * scale + shift``, with one pair for each position on an axis."""

    axis: int
    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class Native:
    """Any other operation, with what is known of it. Knowing nothing is always safe."""

    call: Any  # whatever its framework needs to run it
    mixed_axes: tuple[int, ...] | None = None  # the only axes along which it combines elements
    only_moves: bool = False  # each element of the output is one of the inputs', or a constant
    is_sum: bool = False  # it is the sum of its two inputs
    affine: Affine | None = None
    is_linear: bool = False  # it keeps a straight path straight, as the three above do too


class Step(NamedTuple):
    """An operation, with the names of the values that it takes and gives."""

    operation: Linear | Transpose | Native
    inputs: tuple[str, ...]  # constants are part of the operation
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Graph:
    """A network, or a piece of one."""

    steps: Sequence[Step]  # in the order that they run
    inputs: Sequence[str]
    outputs: Sequence[str]
    shapes: Mapping[str, Shape]  # of one row, for the values whose first axis is the rows
    float_names: frozenset[str]  # the float32 values

    def uses(self) -> Counter[str]:
        """Count how often each value is read, by an operation or as an output."""
        uses = Counter(self.outputs)
        for step in self.steps:
            uses.update(step.inputs)
        return uses

    def all_have_row_axis(self, names: Iterable[str]) -> bool:
        """Return whether the first axis of each of these values is the rows."""
        return all(name in self.shapes for name in names)

    def row_bytes(self, name: str) -> int:
        """Return the size of one row of a value, as float32."""
        return FLOAT_BYTES * math.prod(self.shapes[name])

    def seconds_for_a_row(self) -> float:
        """Estimate one core's time for a row, from its values' elements and its multiplications."""
        size_by_name = {name: math.prod(shape) for name, shape in self.shapes.items()}
        product_count = 0
        for step in self.steps:
            if isinstance(step.operation, Linear):
                products_per_element = step.operation.weight[0].size
                product_count += products_per_element * size_by_name.get(step.outputs[0], 0)
        return sum(size_by_name.values()) / _ELEMENTS_A_SECOND + product_count / _PRODUCTS_A_SECOND

    def piece(
        self, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]
    ) -> "Graph":
        """Return the graph of some of its steps."""
        return replace(self, steps=steps, inputs=inputs, outputs=outputs)


def trace_back(
    steps: Sequence[Step], outputs: Iterable[str], known: Collection[str]
) -> tuple[list[Step], list[str]]:
    """Return the steps from known values to the outputs, and the names that they start from."""
    wanted = dict.fromkeys(outputs)  # a set that keeps its order
    needed_steps = []
    for step in reversed(steps):
        if any(name in wanted and name not in known for name in step.outputs):
            needed_steps.append(step)
            wanted.update(dict.fromkeys(step.inputs))
    needed_steps.reverse()
    computed = set(outputs_of(needed_steps))
    return needed_steps, [name for name in wanted if name not in computed]


def inputs_of(steps: Iterable[Step]) -> list[str]:
    """Return the names of the values that some steps read, in order and with repeats."""
    return [name for step in steps for name in step.inputs]


def outputs_of(steps: Iterable[Step]) -> list[str]:
    """Return the names of the values that some steps give, in order."""
    return [name for step in steps for name in step.outputs]


def chain(graph: Graph, functions: Sequence[StepFunction]) -> Function:
    """Join one function for each step into one for the graph, which drops each value once used."""
    last_reader: dict[str, int] = {}
    for number, step in enumerate(graph.steps):
        last_reader.update(dict.fromkeys(step.inputs, number))
    last_read_by_step: list[list[str]] = [[] for _ in graph.steps]
    for name, number in last_reader.items():
        if name not in graph.outputs:
            last_read_by_step[number].append(name)

    def run(*inputs: Array) -> list[Array]:
        """Run the steps in turn on the graph's inputs, and drop each value after its last use."""
        row_count = inputs[0].shape[0]
        value_by_name = dict(zip(graph.inputs, inputs, strict=True))
        for step, function, last_read_here in zip(
            graph.steps, functions, last_read_by_step, strict=True
        ):
            results = function(row_count, *[value_by_name[name] for name in step.inputs])
            value_by_name.update(zip(step.outputs, results, strict=True))
            for name in last_read_here:
                del value_by_name[name]
        return [value_by_name[name] for name in graph.outputs]

    return run


def row_shapes(
    small: Mapping[str, Shape], large: Mapping[str, Shape], rows: tuple[int, int]
) -> dict[str, Shape]:
    """Return the shape of one row, for each value whose first axis is the rows.

    `small` and `large` hold the whole shape of each value in two batches of these many rows.
    """
    shapes = {}
    for name, whole_shape in small.items():
        row_shape = whole_shape[1:]
        if whole_shape == (rows[0], *row_shape) and large[name] == (rows[1], *row_shape):
            shapes[name] = row_shape
    return shapes


def batch_norm(
    axis: int,
    mean: np.ndarray,
    variance: np.ndarray,
    gain: np.ndarray | None,
    offset: np.ndarray | None,
    epsilon: float,
) -> Affine:
    """Return a batch norm in evaluation mode as a scale and a shift."""
    spread = np.sqrt(np.asarray(variance, float) + epsilon)
    scale = (1 if gain is None else gain) / spread
    shift = (0 if offset is None else offset) - mean * scale
    return Affine(axis, scale, shift)


def same_padding(
    sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Padding:
    """Return the padding that gives one output for each stride, with any odd cell at the end."""
    padding = []
    for size, kernel_size, axis_stride, axis_dilation in zip(
        sizes, kernel, stride, dilation, strict=True
    ):
        last_start = (size - 1) // axis_stride * axis_stride
        kernel_reach = (kernel_size - 1) * axis_dilation + 1
        total = max(last_start + kernel_reach - size, 0)
        padding.append((total // 2, total - total // 2))
    return tuple(padding)


def to_channels_last(rank: int) -> Transpose:
    """Return the step from (row, channel, *cells) to (row, *cells, channel), of so many axes."""
    return Transpose((0, *range(2, rank), 1))


def to_channels_first(rank: int) -> Transpose:
    """Return the step from (row, *cells, channel) to (row, channel, *cells), of so many axes."""
    return Transpose((0, rank - 1, *range(1, rank - 1)))


def name_set(text: str) -> frozenset[str]:
    """Return the words of a text, as long lists of operations read best without quotes."""
    return frozenset(text.split())
