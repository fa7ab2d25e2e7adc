"""The mean gradient on the straight path between two rows, in any framework's tensors.

The path stays straight through linear steps, such as a first convolution. Those run only at its
two ends and are run backwards once; only the rest of the network runs at each place.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np

from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Feed
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.first_layer.graph import (
    FLOAT_BYTES,
    Array,
    Function,
    Graph,
    Native,
    Nest,
    Step,
    inputs_of,
    outputs_of,
)
from patchimp._routes.first_layer.network import DifferentiableNetwork
from patchimp._routes.gradients.output_weights import returned_arrays
from patchimp._routes.route import Unsupported

PLACES = 4  # on each path, at which the gradient is taken

# Every value is kept for the way back, and together they may take this many times a batch's bytes.
_KEPT_BATCHES = 4

# Takes gradients at a function's results to gradients at its inputs.
Pullback: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


def jittered_places(draws: int, seed: int) -> np.ndarray:
    """Return (draw, place) between 0 and 1: one in each quarter, and mirrored about the middle.

    The draws share out each quarter too. Mirrored places are exact for a quadratic, and give a
    pair the same shares whichever row is the donor.
    """
    random = generator(seed, Stream.GRADIENT_PATHS)
    jitter = (random.permutation(draws) + random.random(draws)) / draws
    outer, inner = jitter / PLACES, (2 - jitter) / PLACES
    return np.column_stack([outer, inner, 1 - inner, 1 - outer])


class _Halves(NamedTuple):
    """A network in two parts, which meet at the *bends*: the values where a path may first bend."""

    straight: Function  # from the inputs to the bends
    rest: Callable[..., Nest]  # from the bends to what the model returns
    batch_rows: int  # that suit one call of the rest


class GradientPath(ABC):
    """Finds a network's mean gradients between rows. A subclass serves one framework."""

    xp: ModuleType  # the functions for the framework's tensors

    def __init__(
        self,
        adapter: NetworkAdapter,
        sample: Feed,
        output_weights: list[np.ndarray],
        reuse_first_layer: bool,
    ) -> None:
        """`output_weights` has an (element, output) array for each array that the model returns."""
        self.adapter = adapter
        self._output_weights = output_weights
        if reuse_first_layer:
            halves = _cut_at_the_bends(self.read_network(sample))
        else:
            row_elements = sum(np.asarray(argument)[0].size for argument in sample.arguments)
            batch_rows = adapter.batch_bytes // (FLOAT_BYTES * row_elements)
            halves = _Halves(lambda *inputs: inputs, self.forward, batch_rows)
        self._straight, self._rest, self.batch_rows = halves

    @abstractmethod
    def __call__(
        self, own: Sequence[np.ndarray], donors: Sequence[np.ndarray], places: np.ndarray
    ) -> list[list[np.ndarray]]:
        """Return `mean_gradients`, from and to NumPy's arrays."""

    @abstractmethod
    def read_network(self, sample: Feed) -> DifferentiableNetwork:
        """Read the model into a graph."""

    @abstractmethod
    def forward(self, *inputs: Array) -> Nest:
        """Call the whole model on tensors."""

    @staticmethod
    @abstractmethod
    def differentiated(
        function: Function, inputs: Sequence[Array]
    ) -> tuple[Sequence[Array], Pullback]:
        """Return a function's results, and the way from gradients at those to its inputs."""

    @abstractmethod
    def tensor(self, array: np.ndarray) -> Array:
        """Return an array as the model takes it."""

    def batch_for(self, rows: int) -> int:
        """Return the size to which a batch of so many rows is filled up."""
        return rows

    def mean_gradients(
        self, own: Sequence[Array], donors: Sequence[Array], places: Array
    ) -> list[Sequence[Array]]:
        """Return, for each output, its mean gradient at each input, as (draw * row, ...).

        `own` has each input as (row, ...), and `donors` as (draw * row, ...). The (place, draw)
        `places` run from 0 at the donor to 1 at the row.
        """
        xp, place_count = self.xp, places.shape[0]
        donor_bends, back_to_inputs = self.differentiated(self._straight, donors)
        own_bends = self._straight(*own)
        bends_on_path = [
            self._along_path(of_donors, of_rows, places)
            for of_donors, of_rows in zip(donor_bends, own_bends, strict=True)
        ]
        returned, back_to_bends = self.differentiated(
            lambda *bends: returned_arrays(self._rest(*bends)), bends_on_path
        )
        gradients_by_output = []
        for output in range(self._output_weights[0].shape[1]):
            # Dividing by the number of places here makes the sum over them a mean.
            at_returned = [
                self._for_every_row(weights[:, output] / place_count, like=array)
                for weights, array in zip(self._output_weights, returned, strict=True)
            ]
            at_bends = []
            for gradient in back_to_bends(at_returned):
                by_place = xp.reshape(gradient, (place_count, -1, *gradient.shape[1:]))
                at_bends.append(xp.sum(by_place, 0))
            gradients_by_output.append(back_to_inputs(at_bends))
        return gradients_by_output

    def _along_path(self, of_donors: Array, of_rows: Array, places: Array) -> Array:
        """Return a value as (place * draw * row, ...), from (draw * row, ...) and (row, ...)."""
        reshape, (place_count, draws) = self.xp.reshape, places.shape
        starts = reshape(of_donors, (draws, *of_rows.shape))
        fractions = reshape(places, (place_count, draws, *[1] * len(of_rows.shape)))
        return reshape(starts + fractions * (of_rows - starts), (-1, *of_rows.shape[1:]))

    def _for_every_row(self, elements: np.ndarray, like: Array) -> Array:
        """Return a tensor shaped like another, each of whose rows holds these elements."""
        row = self.xp.reshape(self.tensor(elements), like.shape[1:])
        return self.xp.broadcast_to(row, like.shape)


def _cut_at_the_bends(network: DifferentiableNetwork) -> _Halves:
    """Cut a network after the first steps, which keep a path straight."""
    graph = network.graph
    straight_values = set(graph.inputs)
    straight_steps, other_steps = [], []
    for step in graph.steps:
        follows_straight = bool(step.inputs) and straight_values.issuperset(step.inputs)
        if follows_straight and _keeps_a_path_straight(graph, step):
            straight_steps.append(step)
            straight_values.update(step.outputs)
        else:
            other_steps.append(step)
    if not straight_steps:
        raise Unsupported("it does not start with a linear layer")
    read_later = dict.fromkeys([*inputs_of(other_steps), *graph.outputs])
    bends = [name for name in read_later if name in straight_values]

    to_bends = network.differentiable(graph.piece(straight_steps, graph.inputs, bends))
    from_bends = network.differentiable(graph.piece(other_steps, bends, graph.outputs))
    row_bytes = [
        graph.row_bytes(name) if name in graph.shapes else FLOAT_BYTES
        for name in (*bends, *outputs_of(other_steps))
    ]
    return _Halves(
        straight=to_bends,
        rest=lambda *values: network.assemble(from_bends(*values)),
        batch_rows=network.batch_bytes() // max(*row_bytes, sum(row_bytes) // _KEPT_BATCHES),
    )


def _keeps_a_path_straight(graph: Graph, step: Step) -> bool:
    """Return whether a step is linear, and all its values are float32 rows."""
    names, operation = step.inputs + step.outputs, step.operation
    if not graph.floats.issuperset(names) or not graph.have_rows(names):
        return False
    if not isinstance(operation, Native):
        return True
    return operation.linear or operation.moves or operation.adds or operation.affine is not None
