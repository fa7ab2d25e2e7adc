"""What the shortcut asks of a framework."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from patchimp._inputs.pool import Argument, Feed
from patchimp._models.adapters.tensors import batch_bytes_for, map_arrays
from patchimp._routes.first_layer.fold import fold
from patchimp._routes.first_layer.graph import Array, Function, Graph, Linear, Step
from patchimp._routes.route import Unsupported


class Network:
    """A model's graph, a way to run pieces of it, and the arrays that those take: NumPy's here.

    Making one raises `Unsupported` unless the graph gives the model's answer for every input.
    """

    graph: Graph
    _adapter: Any
    on_gpu = False
    seconds_per_piece: float  # of direct prediction, roughly, that earn back compiling one
    most_pieces: float = 16  # as each holds a copy of the weights
    xp: Any = np

    def __init__(self, adapter: Any, sample: Feed) -> None:
        raise NotImplementedError

    def _adopt(self, graph: Graph, output: Any) -> None:
        """``output`` is what the model returns, with a name in the place of each array."""
        # On a batch of one, `x.max()` meant that row's.
        made = {name for step in graph.steps for name in step.outputs}
        if self._adapter.fixed_rows and made - graph.shapes.keys():
            raise Unsupported("its batch size is fixed")
        fold(graph)
        self.graph, self._output = graph, output

    def batch_bytes(self) -> int:
        """The size of the largest value in one call."""
        layers = (step.operation for step in self.graph.steps)
        weights = sum(layer.weight.nbytes for layer in layers if isinstance(layer, Linear))
        return batch_bytes_for(weights, least=4 << 20)

    def load(self, arguments: tuple[Argument, ...]) -> list[Array]:
        """The graph's inputs."""
        return self._adapter.conformed(arguments)

    def compile(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> Function:
        """A function that leaves its inputs as they are, and that threads can share."""
        raise NotImplementedError

    def differentiable(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> Function:
        """Like `compile`, but a function of the framework's own tensors that has gradients."""
        raise NotImplementedError

    def run_once(self, step: Step, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        function = self.compile([step], list(inputs), list(step.outputs))
        return [self.to_numpy(each) for each in function(*map(self.asarray, inputs.values()))]

    def detached(self, values: dict[str, Array]) -> list[Array]:
        """The graph's outputs among some values, such that they keep no feature map alive."""
        return [values[name] for name in self.graph.outputs]

    def assemble(self, outputs: Sequence[np.ndarray]) -> Any:
        """The graph's outputs as the model's adapter would return them."""
        return map_arrays(dict(zip(self.graph.outputs, outputs, strict=True)).get, self._output)

    def running(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore") if self.xp is np else nullcontext()

    def asarray(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def take(self, array: Array, positions: Array, axis: int) -> Array:
        return array.take(positions, axis)

    def add_product(self, base: Array, left: Array, right: Array) -> Array:
        """``base + left @ right`` for (row, a), (swap, row, b) and (swap, b, a)."""
        product = left @ right
        product += base
        return product


def trial_batches(sample: Feed) -> list[tuple[Argument, ...]]:
    """Two batches of other rows and sizes: whatever depends on either shows as a difference."""
    return [
        tuple(np.take(argument, rows, axis=0, mode="wrap") for argument in sample.arguments)
        for rows in (np.arange(3), np.arange(3, 8))
    ]
