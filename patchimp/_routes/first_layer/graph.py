"""A network as a list of steps, in terms that every framework can supply."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # NumPy's or PyTorch's
Function: TypeAlias = Callable[..., Sequence[Array]]


@dataclass(frozen=True, eq=False)
class Linear:
    """A float32 convolution with zero padding and one group; with no kernel, a dense layer."""

    weight: np.ndarray  # (out, in, *kernel)
    bias: np.ndarray
    channels_last: bool = True
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()  # before and after, on each axis

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]


class Transpose(NamedTuple):
    axes: tuple[int, ...]


class Affine(NamedTuple):
    """``value * scale + shift``, with one pair for each position on an axis."""

    axis: int
    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class Native:
    """Any other operation, with what is known of it. Knowing nothing is always safe."""

    call: Any  # whatever its framework needs to run it
    mixes: tuple[int, ...] | None = None  # the only axes along which it combines elements
    moves: bool = False  # each element of the output is one of the inputs', or a constant
    adds: bool = False  # it is the sum of its two inputs
    affine: Affine | None = None
    linear: bool = False  # it keeps a straight path straight, as the three above do too


class Step(NamedTuple):
    operation: Linear | Transpose | Native
    inputs: tuple[str, ...]  # constants are part of the operation
    outputs: tuple[str, ...]


@dataclass
class Graph:
    steps: list[Step]  # in the order that they run
    inputs: list[str]
    outputs: list[str]
    shapes: dict[str, tuple[int, ...]]  # of one row, for the values whose first axis is the rows
    floats: set[str]  # the float32 values

    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for step in self.steps for name in step.inputs)])

    def seconds_for_a_row(self) -> float:
        """A nominal time on one core, from the values that it holds and its multiplications."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        products = sum(
            step.operation.weight[0].size * sizes.get(step.outputs[0], 0)
            for step in self.steps
            if isinstance(step.operation, Linear)
        )
        return sum(sizes.values()) / 1e9 + products / 2e10

    def transposed(self, name: str, axes: tuple[int, ...], result: str) -> Step:
        """A new step, with the shape of its result put on record."""
        self.shapes[result] = tuple(self.shapes[name][axis - 1] for axis in axes[1:])
        return Step(Transpose(axes), (name,), (result,))


def trace_back(
    steps: Sequence[Step], outputs: Iterable[str], known: Collection[str]
) -> tuple[list[Step], list[str]]:
    """The steps that give the outputs from known values, and the known values they start from."""
    wanted, needed = dict.fromkeys(outputs), []
    for step in reversed(steps):
        if any(name in wanted and name not in known for name in step.outputs):
            needed.append(step)
            wanted.update(dict.fromkeys(step.inputs))
    made = {name for step in needed for name in step.outputs}
    return needed[::-1], [name for name in wanted if name not in made]


def chain(
    steps: Sequence[Step],
    functions: Sequence[Function],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> Function:
    """Run one function a step, as ``function(rows, *inputs)``, and drop each value once used."""
    last_use = {name: at for at, step in enumerate(steps) for name in step.inputs}
    spent = [
        {name for name in step.inputs if last_use[name] == at and name not in outputs}
        for at, step in enumerate(steps)
    ]

    def run(*arrays: Array) -> list[Array]:
        values, rows = dict(zip(inputs, arrays, strict=True)), arrays[0].shape[0]
        for step, function, names in zip(steps, functions, spent, strict=True):
            results = function(rows, *[values[name] for name in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
            for name in names:
                del values[name]
        return [values[name] for name in outputs]

    return run


def batch_norm(axis: int, weights: Sequence[Any], eps: float) -> Affine:
    """From its mean, variance, gain and offset, of which the last two may be None."""
    mean, variance, gain, offset = weights
    scale = (1 if gain is None else gain) / np.sqrt(np.asarray(variance, float) + eps)
    return Affine(axis, scale, (0 if offset is None else offset) - mean * scale)


def same_padding(
    sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """The padding that gives one output a stride, with any odd cell at the end."""
    totals = (
        max((size - 1) // step * step + (taps - 1) * gap + 1 - size, 0)
        for size, taps, step, gap in zip(sizes, kernel, stride, dilation, strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))
