"""Find the head of a network: the steps that commute with every swap.

Input elements that all swaps treat alike share an origin, which is a number. While each element of
a value comes from one origin, as after scaling, cropping or pooling, swapping that value's elements
gives what swapping the input would. So the head runs once for a row, and not once for each swap.
"""

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from patchimp._inputs.pool import Cells, Feed, UnitCells
from patchimp._routes.first_layer.graph import Native, Shape, Step
from patchimp._routes.first_layer.network import Network

_CONSTANT = 0  # the origin of an element that comes from no input, such as padding
_UNSWAPPED = 1  # the origin of an input element that no unit covers
_EXACT_IN_FLOAT32 = 2**24


class Head(NamedTuple):
    """The values that commute with every swap, and where their elements come from."""

    origins: dict[str, np.ndarray]  # for each of those values, the origin of each element of a row
    is_covered: np.ndarray  # (unit, origin): whether the unit covers the origin


def find_head(network: Network, sample: Feed, units: Sequence[UnitCells]) -> Head:
    """Return the values of a network's head, with the origin of each of their elements.

    Origins are numbered on the inputs, and followed through each step that does not mix them.
    """
    input_origins = _InputOrigins(sample, units)
    graph = network.graph
    origins_by_name = {
        name: of_argument.reshape(graph.shapes[name])
        for name, of_argument in zip(graph.inputs, input_origins.by_argument, strict=True)
    }
    for step in graph.steps:
        if step.inputs and all(name in origins_by_name for name in step.inputs):
            step_origins = [origins_by_name[name] for name in step.inputs]
            origins_by_name |= _follow(network, step, step_origins, input_origins.count)
    return Head(origins_by_name, np.array([input_origins.covered_by(unit) for unit in units]))


class _InputOrigins:
    """The origin of each element of a row of each argument. No unit covers only part of one."""

    def __init__(self, sample: Feed, units: Sequence[UnitCells]) -> None:
        """Number the origins of the arguments' elements, splitting them by each unit in turn."""
        self._channel_axes = sample.channel_axes
        self.by_argument = [
            np.full(argument.shape[1:], _UNSWAPPED, np.intp) for argument in sample.arguments
        ]
        self.count = _UNSWAPPED + 1  # of the origins that have been given out
        for unit in units:
            self._separate(unit)

    def covered_by(self, unit: UnitCells) -> np.ndarray:
        """Return, for each origin, whether a unit covers any of its elements."""
        covered = np.zeros(self.count, bool)
        for position, cells in unit.items():
            origins = self._channels_first(position)
            covered[origins[_index_of(cells, origins)]] = True
        return covered

    def _separate(self, unit: UnitCells) -> None:
        """Split each origin that a unit touches: the unit's elements of it get a new number."""
        is_covered = self.covered_by(unit)
        new_origin_of = self.count + np.cumsum(is_covered) - 1
        self.count += int(is_covered.sum())
        for position, cells in unit.items():
            origins = self._channels_first(position)
            index = _index_of(cells, origins)
            origins[index] = new_origin_of[origins[index]]

    def _channels_first(self, position: int) -> np.ndarray:
        """Return a (channel, ...) view of the origins of the argument at this position."""
        return np.moveaxis(self.by_argument[position], self._channel_axes[position] - 1, 0)


def _index_of(cells: Cells, origins: np.ndarray) -> tuple[np.ndarray | EllipsisType, ...]:
    """Return the index that picks a unit's cells from one row's (channel, ...) origins."""
    if cells.where is None:
        return (cells.channels,)
    if origins.ndim == 2:  # a raster with no axis of channels
        return np.nonzero(cells.where)
    return (cells.channels[:, None], ..., *np.nonzero(cells.where))


def _follow(
    network: Network, step: Step, input_origins: list[np.ndarray], origin_count: int
) -> dict[str, np.ndarray]:
    """Return the origins of a step's outputs by name; the dict is empty if it mixes origins.

    A step that ``only_moves`` rearranges elements. ``mixed_axes`` lists the axes along which it
    combines them, where 0 is the rows, and is None if unknown. A line runs along those axes.
    """
    operation, graph = step.operation, network.graph
    if not isinstance(operation, Native) or not graph.all_have_row_axis(step.outputs):
        return {}
    if operation.only_moves and graph.float_names.issuperset(step.inputs + step.outputs):
        return _moved(network, step, input_origins) if origin_count <= _EXACT_IN_FLOAT32 else {}
    mixed_axes = operation.mixed_axes
    if mixed_axes is None or 0 in mixed_axes:
        return {}
    try:
        by_line = _origin_of_each_line(input_origins, mixed_axes)
        return {name: _spread(by_line, mixed_axes, graph.shapes[name]) for name in step.outputs}
    except ValueError:  # origins mix, or the shapes are not those of such a step
        return {}


def _moved(network: Network, step: Step, input_origins: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Return the origins after a step that only moves elements, by running it on the origins.

    The batch has a second row, of zeros. Where that does not come out 0, the step put a constant.
    """
    batch = [np.array([origins, np.zeros_like(origins)], np.float32) for origins in input_origins]
    origins_by_name = {}
    for name, output in zip(step.outputs, network.run_once(step, batch), strict=True):
        from_origins, from_zeros = output
        is_constant = from_zeros != 0
        if (is_constant & (from_origins != from_zeros)).any():  # it moved them between rows
            return {}
        origins_by_name[name] = np.where(is_constant, _CONSTANT, from_origins).astype(np.intp)
    return origins_by_name


def _origin_of_each_line(
    input_origins: list[np.ndarray], mixed_axes: tuple[int, ...]
) -> np.ndarray:
    """Return the one origin behind each line of elements along the mixed axes, which get size 1.

    The axes are counted as in a batch, where the rows are axis 0.
    """
    if len({origins.ndim for origins in input_origins}) > 1:
        raise ValueError("The inputs' axes do not line up.")
    stacked = np.stack(np.broadcast_arrays(*input_origins))
    by_line = stacked.max(axis=(0, *mixed_axes), keepdims=True)
    if ((stacked != by_line) & (stacked != _CONSTANT)).any():
        raise ValueError("A line has several origins.")
    return by_line[0]


def _spread(
    origin_by_line: np.ndarray, mixed_axes: tuple[int, ...], row_shape: Shape
) -> np.ndarray:
    """Return the origins of one row of a step's output, from those of its input's lines.

    A line runs along the ``mixed_axes``, which the step combines, and which count the rows as
    axis 0.
    """
    if len(row_shape) != origin_by_line.ndim:  # a reduction that dropped its axes
        return origin_by_line.squeeze(tuple(axis - 1 for axis in mixed_axes)).reshape(row_shape)
    return np.broadcast_to(origin_by_line, row_shape)
