"""The functions that run a graph's steps on PyTorch's tensors, for any number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchimp._routes.first_layer.graph import Nest, Shape
from patchimp._routes.first_layer.torch.operations import keyword_only
from patchimp._routes.first_layer.torch.record import Call, Value, leaves


@dataclass(frozen=True)
class PerRow:
    """An argument that is a multiple of the number of rows in the batch."""

    times: int


class Replay:
    """A recorded call as a function of the rows in a batch and of its input tensors."""

    def __init__(self, call: Call) -> None:
        """Sort a recorded call's arguments into positional and keyword, and note which vary."""
        if call.operation is torch.ops.aten.view.default:
            # A tensor may be laid out otherwise here, for which only a view could fail.
            arguments = {"self": call.arguments["self"], "shape": call.arguments["size"]}
            call = Call(torch.ops.aten.reshape.default, arguments, call.outputs)
        self.call = call
        self._input_names = input_names(call)
        self._positional = []
        self._keywords = {}
        for name, argument in call.arguments.items():
            if name in keyword_only(call.operation):
                self._keywords[name] = argument
            else:
                self._positional.append(argument)
        self._varying_positions = [
            position for position, argument in enumerate(self._positional) if varies(argument)
        ]

    def __call__(self, row_count: int, *inputs: Tensor) -> Sequence[Tensor]:
        """Make the recorded call again, on the input tensors of a batch of so many rows."""
        arguments = self._positional.copy()
        for position in self._varying_positions:
            arguments[position] = self._filled(arguments[position], row_count, inputs)
        results = self.call.operation(*arguments, **self._keywords)
        return [results] if isinstance(results, Tensor) else results

    def _filled(self, argument: Any, row_count: int, inputs: Sequence[Tensor]) -> Any:
        """Return an argument with this batch's tensors and sizes for its stand-ins.

        A ``Value`` stands for an input by name, and ``PerRow`` for a multiple of the batch's rows.
        """
        if isinstance(argument, Value):
            return inputs[self._input_names.index(argument.name)]
        if isinstance(argument, PerRow):
            return argument.times * row_count
        if isinstance(argument, list):
            return [self._filled(element, row_count, inputs) for element in argument]
        return argument


@dataclass(frozen=True)
class Reshape:
    """Gives each row another shape."""

    row_shape: Shape

    def __call__(self, row_count: int, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor.reshape(row_count, *self.row_shape)]


@dataclass(frozen=True, eq=False)
class RepeatForRows:
    """Gives a constant once for each row, such as a recurrent layer's first state."""

    constant: Tensor
    axis: int  # along which the copies lie

    def __call__(self, row_count: int) -> Sequence[Tensor]:
        """Return the constant repeated along its axis, once for each of so many rows."""
        copies = [1] * self.constant.ndim
        copies[self.axis] = row_count
        return [self.constant.repeat(copies)]


@dataclass(frozen=True, eq=False)
class NumberRows:
    """Gives ``first + step * row`` along one axis, as a module needs to index each row."""

    first: Tensor  # of size 1 on the axis, as is the step
    step: Tensor
    axis: int

    def __call__(self, row_count: int) -> Sequence[Tensor]:
        """Return ``first + step * row`` along the axis, for each of so many rows."""
        shape = [1] * self.first.ndim
        shape[self.axis] = row_count
        row_numbers = torch.arange(row_count, device=self.first.device).reshape(shape)
        return [self.first + self.step * row_numbers]


def input_names(call: Call) -> tuple[str, ...]:
    """Return the names of the values that a call reads, each once."""
    names = (leaf.name for leaf in leaves(call.arguments) if isinstance(leaf, Value))
    return tuple(dict.fromkeys(names))


def varies(arguments: Nest) -> bool:
    """Return whether anything among some arguments differs from batch to batch."""
    return any(isinstance(leaf, Value | PerRow) for leaf in leaves(arguments))
