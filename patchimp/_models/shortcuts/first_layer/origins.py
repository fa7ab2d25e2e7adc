"""Find the head of a network: the steps that commute with every swap.

Input elements that all swaps treat alike share an origin. While each element of a value comes
from one origin, as after scaling, cropping or pooling, swapping that value's elements gives what
swapping the input would. So the head runs once for a row, and not once for each swap.
"""

from collections.abc import Sequence

import numpy as np

from patchimp._models.route import Block, Cells, Swap
from patchimp._models.shortcuts.first_layer.graph import Native, Step
from patchimp._models.shortcuts.first_layer.network import Network

CONSTANT = 0


class Origins:
    def __init__(self, network: Network, sample: Block, swaps: Sequence[Swap]) -> None:
        self._network, self._axes = network, sample.channel_axes
        self._inputs = [np.ones(argument.shape[1:], np.intp) for argument in sample.arguments]
        self._count = 2
        for swap in swaps:
            self._separate(swap)
        graph = network.graph
        self.head = {
            name: origins.reshape(graph.shapes[name])
            for name, origins in zip(graph.inputs, self._inputs, strict=True)
        }
        for step in graph.steps:
            self.head.update(zip(step.outputs, self._follow(step), strict=False))

    def swapped(self, swap: Swap) -> np.ndarray:
        """Whether a swap replaces each origin."""
        replaced = np.zeros(self._count, bool)
        for position, cells in swap.items():
            replaced[self._by_channel(position)[_index(cells)]] = True
        return replaced

    def _by_channel(self, position: int) -> np.ndarray:
        axis = self._axes[position]
        return np.moveaxis(self._inputs[position], 0 if axis == 1 else -1, 0)

    def _separate(self, swap: Swap) -> None:
        """Give new origins to the elements that a swap replaces."""
        split = self.swapped(swap)
        renamed = self._count + np.cumsum(split) - 1
        self._count += int(split.sum())
        for position, cells in swap.items():
            origins, index = self._by_channel(position), _index(cells)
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
        origins = _combined([self.head[name] for name in step.inputs], operation.mixes)
        if origins is None:
            return []
        spread = [_spread(origins, operation.mixes, graph.shapes[name]) for name in step.outputs]
        return [] if any(each is None for each in spread) else spread  # type: ignore[return-value]

    def _moved(self, step: Step) -> list[np.ndarray]:
        """Run the step on the origins themselves, and on a row of zeros to cancel constants."""
        origins = {name: self.head[name] for name in step.inputs}
        rows = {name: np.array([each, 0 * each], np.float32) for name, each in origins.items()}
        results = self._network.run_once(step, rows)
        moved = [np.where(blank == 0, each, CONSTANT) for each, blank in results]
        valid = self._count < 2**24 and not any(
            (blank != 0)[each != blank].any() for each, blank in results
        )
        return [each.astype(np.intp) for each in moved] if valid else []


def _index(cells: Cells) -> tuple[np.ndarray, ...]:
    if cells.where is None:
        return (cells.channels,)
    return (cells.channels[:, None], *np.nonzero(cells.where))


def _combined(inputs: list[np.ndarray], mixes: tuple[int, ...]) -> np.ndarray | None:
    """The one origin behind each line of elements along the mixed axes, if there is only one."""
    shapes = [each.shape for each in inputs]
    if len(set(map(len, shapes))) > 1 or any(
        len({*sizes} - {1}) > 1 for sizes in zip(*shapes, strict=True)
    ):
        return None
    stacked = np.stack(np.broadcast_arrays(*inputs))
    origins = stacked.max(axis=(0, *mixes), keepdims=True)
    return origins[0] if ((stacked == origins) | (stacked == CONSTANT)).all() else None


def _spread(
    origins: np.ndarray, mixes: tuple[int, ...], shape: tuple[int, ...]
) -> np.ndarray | None:
    if len(shape) == origins.ndim - len(mixes):
        origins = origins.squeeze(tuple(axis - 1 for axis in mixes))
    return np.broadcast_to(origins, shape) if origins.ndim == len(shape) else None
