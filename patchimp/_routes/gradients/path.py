"""The mean gradient on the straight path between two rows, in any framework's tensors.

The path stays straight through linear steps, such as a first convolution. Those run only at its
two ends and are run backwards once; only the rest of the network runs at each place.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from patchimp._inputs.pool import Feed
from patchimp._routes.first_layer.graph import Array, Function, Graph, Native, Step
from patchimp._routes.gradients.reading import heads
from patchimp._routes.route import Unsupported

PLACES = 4

Pullback: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


def jittered_places(draws: int, seed: int) -> np.ndarray:
    """(draw, place) between 0 and 1: one in each quarter, and mirrored about the middle.

    The draws share out each quarter too. Mirrored places are exact for a quadratic, and give a
    pair the same shares whichever row is the donor.
    """
    random = np.random.default_rng([seed, 5])
    jitter = (random.permutation(draws) + random.random(draws)) / draws
    outer, inner = jitter / PLACES, (2 - jitter) / PLACES
    return np.column_stack([outer, inner, 1 - inner, 1 - outer])


class Path:
    """A network cut where the path first bends. If not `cut`, that is at its inputs."""

    xp: Any  # the framework's array functions
    network_type: Any

    def __init__(self, adapter: Any, sample: Feed, weights: list[np.ndarray], cut: bool) -> None:
        self.adapter, self._weights = adapter, weights
        self._straight: Function = lambda *inputs: inputs
        self._rest: Callable[..., Any] = self.forward
        largest = sum(np.asarray(argument)[0].size for argument in sample.arguments)
        self.batch_rows = adapter.batch_bytes // (4 * largest)
        if cut:
            self._cut(self.network_type(adapter, sample))

    def _cut(self, network: Any) -> None:
        graph = network.graph
        straight, bends, rest = _at_the_bends(graph)
        if not straight:
            raise Unsupported("it does not start with a linear layer")
        self._straight = network.differentiable(graph.piece(straight, graph.inputs, bends))
        outputs = network.differentiable(graph.piece(rest, bends, graph.outputs))
        self._rest = lambda *values: network.assemble(outputs(*values))
        names = [*bends, *(name for step in rest for name in step.outputs)]
        sizes = [4 * int(np.prod(graph.shapes.get(name, 1))) for name in names]
        # All of them are kept for the way back, so a deep network takes fewer rows.
        self.batch_rows = network.batch_bytes() // max(*sizes, sum(sizes) // 4)

    def __call__(
        self, own: Sequence[np.ndarray], donors: Sequence[np.ndarray], places: np.ndarray
    ) -> list[list[np.ndarray]]:
        """`mean_gradients` for NumPy's arrays."""
        raise NotImplementedError

    def forward(self, *inputs: Array) -> Any:
        """The whole network."""
        raise NotImplementedError

    @staticmethod
    def differentiated(
        function: Function, inputs: Sequence[Array]
    ) -> tuple[Sequence[Array], Pullback]:
        """A function's results, and a way from gradients at those to gradients at its inputs."""
        raise NotImplementedError

    def tensor(self, array: np.ndarray) -> Array:
        raise NotImplementedError

    def batch_for(self, rows: int) -> int:
        """The size to which a batch is filled up."""
        return rows

    def mean_gradients(
        self, own: Sequence[Array], donors: Sequence[Array], places: Array
    ) -> list[Sequence[Array]]:
        """Of each output at each input, for (row,) and (draw * row,) inputs and (place, draw)."""
        reshape, (count, draws) = self.xp.reshape, places.shape
        starts, to_inputs = self.differentiated(self._straight, donors)
        points = []
        for start, end in zip(starts, self._straight(*own), strict=True):
            start = reshape(start, (draws, *end.shape))
            shares = reshape(places, (count, draws, *[1] * len(end.shape)))
            points.append(reshape(start + shares * (end - start), (-1, *end.shape[1:])))
        returned, to_bends = self.differentiated(lambda *at: heads(self._rest(*at)), points)
        gradients = []
        for output in range(self._weights[0].shape[1]):
            seeds = [
                self.xp.broadcast_to(
                    reshape(self.tensor(weights[:, output] / count), head.shape[1:]), head.shape
                )
                for weights, head in zip(self._weights, returned, strict=True)
            ]
            by_place = (reshape(each, (count, -1, *each.shape[1:])) for each in to_bends(seeds))
            gradients.append(to_inputs([self.xp.sum(each, 0) for each in by_place]))
        return gradients


def _at_the_bends(graph: Graph) -> tuple[list[Step], list[str], list[Step]]:
    """The steps that keep a path straight, the values at which it bends, and the other steps."""
    usable = graph.floats & graph.shapes.keys()
    known, straight, rest = set(graph.inputs), [], []
    for step in graph.steps:
        own = step.operation
        linear = not isinstance(own, Native) or own.linear or own.moves or own.adds or own.affine
        fed = step.inputs and known.issuperset(step.inputs)
        if linear and fed and usable.issuperset(step.inputs + step.outputs):
            straight.append(step)
            known.update(step.outputs)
        else:
            rest.append(step)
    used = [*(name for step in rest for name in step.inputs), *graph.outputs]
    return straight, [name for name in dict.fromkeys(used) if name in known], rest
