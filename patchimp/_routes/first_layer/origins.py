"""Find the head of a network: the steps that commute with every swap.

Input elements that all swaps treat alike share an origin. While each element of a value comes
from one origin, as after scaling, cropping or pooling, swapping that value's elements gives what
swapping the input would. So the head runs once for a row, and not once for each swap.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from patchimp._inputs.pool import Cells, Feed, UnitCells
from patchimp._routes.first_layer.graph import Native, Step
from patchimp._routes.first_layer.network import Network

CONSTANT = 0
_EXACT_IN_FLOAT32 = 2**24


class Origins:
    """Gives `head`: for each value in the head, the origin of each element of a row."""

    def __init__(self, network: Network, sample: Feed, units: Sequence[UnitCells]) -> None:
        self._network, self._axes = network, sample.channel_axes
        self._inputs = [np.ones(argument.shape[1:], np.intp) for argument in sample.arguments]
        self._count = 2
        for unit in units:
            self._separate(unit)
        graph = network.graph
        self.head = {
            name: origins.reshape(graph.shapes[name])
            for name, origins in zip(graph.inputs, self._inputs, strict=True)
        }
        for step in graph.steps:
            self.head.update(zip(step.outputs, self._follow(step), strict=False))

    def swapped(self, unit: UnitCells) -> np.ndarray:
        """Whether a unit covers each origin."""
        replaced = np.zeros(self._count, bool)
        for position, cells in unit.items():
            origins = self._by_channel(position)
            replaced[origins[_index(cells, origins)]] = True
        return replaced

    def _by_channel(self, position: int) -> np.ndarray:
        return np.moveaxis(self._inputs[position], self._axes[position] - 1, 0)

    def _separate(self, unit: UnitCells) -> None:
        """Give new origins to the elements that a unit covers."""
        split = self.swapped(unit)
        renamed = self._count + np.cumsum(split) - 1
        self._count += int(split.sum())
        for position, cells in unit.items():
            origins = self._by_channel(position)
            index = _index(cells, origins)
            origins[index] = renamed[origins[index]]

    def _follow(self, step: Step) -> list[np.ndarray]:
        """The origins of a step's outputs; none if it is not in the head."""
        operation, graph = step.operation, self._network.graph
        fed = step.inputs and all(name in self.head for name in step.inputs)
        if not fed or not isinstance(operation, Native) or {*step.outputs} - graph.shapes.keys():
            return []
        if operation.moves and graph.floats.issuperset(step.inputs + step.outputs):
            return self._moved(step)
        if operation.mixes is None or 0 in operation.mixes:
            return []
        try:
            origins = _combined([self.head[name] for name in step.inputs], operation.mixes)
            return [_spread(origins, operation.mixes, graph.shapes[name]) for name in step.outputs]
        except ValueError:  # origins mix, or the shapes are not those of such a step
            return []

    def _moved(self, step: Step) -> list[np.ndarray]:
        """Run the step on the origins themselves, and on a row of zeros to cancel constants."""
        origins = {name: self.head[name] for name in step.inputs}
        rows = {name: np.array([each, 0 * each], np.float32) for name, each in origins.items()}
        results = self._network.run_once(step, rows)
        rows_mix = any(((each != blank) & (blank != 0)).any() for each, blank in results)
        if rows_mix or self._count > _EXACT_IN_FLOAT32:
            return []
        return [np.where(blank == 0, each, CONSTANT).astype(np.intp) for each, blank in results]


def _index(cells: Cells, origins: np.ndarray) -> tuple[Any, ...]:
    if cells.where is None:
        return (cells.channels,)
    if origins.ndim == 2:  # a raster with no axis of channels
        return np.nonzero(cells.where)
    return (cells.channels[:, None], ..., *np.nonzero(cells.where))


def _combined(inputs: list[np.ndarray], mixes: tuple[int, ...]) -> np.ndarray:
    """The one origin behind each line of elements along the mixed axes."""
    stacked = np.stack(np.broadcast_arrays(*inputs))
    origins = stacked.max(axis=(0, *mixes), keepdims=True)
    aligned = all(each.ndim == stacked.ndim - 1 for each in inputs)
    if not aligned or ((stacked != origins) & (stacked != CONSTANT)).any():
        raise ValueError
    return origins[0]


def _spread(origins: np.ndarray, mixes: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) != origins.ndim:  # a reduction that dropped its axes
        return origins.squeeze(tuple(axis - 1 for axis in mixes)).reshape(shape)
    return np.broadcast_to(origins, shape)
