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
    """Return the (draw, place) fractions of the way from donor to row at which to take gradients.

    There is one in each quarter, mirrored about the middle, and the draws share out each quarter
    too. Mirrored places are exact for a quadratic, and give a pair the same shares whichever row
    is the donor.
    """
    random = generator(seed, Stream.GRADIENT_PATHS)
    jitter = (random.permutation(draws) + random.random(draws)) / draws
    outer, inner = jitter / PLACES, (2 - jitter) / PLACES
    return np.column_stack([outer, inner, 1 - inner, 1 - outer])


class _Halves(NamedTuple):
    """A network as its first, linear steps and all the others. Hidden values pass between them."""

    linear_part: Function  # from the inputs to the hidden values
    nonlinear_part: Callable[..., Nest]  # from the hidden values to what the model returns
    batch_rows: int  # that suit one call of the nonlinear part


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
        """Split a network into a linear part, which runs only at a path's ends, and the others.

        Without ``reuse_first_layer`` the linear part is empty. ``output_weights`` has, for each
        array that the model returns, the (element, output) weights that make the scored outputs
        of it.
        """
        self.adapter = adapter
        self._output_weights = output_weights
        if reuse_first_layer:
            halves = _cut_after_linear_steps(self.read_network(sample))
        else:
            row_elements = sum(np.asarray(argument)[0].size for argument in sample.arguments)
            batch_rows = adapter.batch_bytes // (FLOAT_BYTES * row_elements)
            halves = _Halves(lambda *inputs: inputs, self.forward, batch_rows)
        self._linear_part, self._nonlinear_part, self.batch_rows = halves

    @abstractmethod
    def __call__(
        self, own: Sequence[np.ndarray], donors: Sequence[np.ndarray], places: np.ndarray
    ) -> list[list[np.ndarray]]:
        """Return, for each output, its mean gradient at each input between donors and rows.

        ``own`` has each input as (row, ...), and ``donors`` as (draw * row, ...), as the
        gradients are. ``places`` are the (place, draw) fractions of the way from donor to row.
        """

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

    def padded_batch_size(self, rows: int) -> int:
        """Return the size to which a batch of so many rows is filled up."""
        return rows

    def mean_gradients(
        self, own: Sequence[Array], donors: Sequence[Array], places: Array
    ) -> list[Sequence[Array]]:
        """Return, for each output, its mean gradient at each input, as (draw * row, ...).

        `own` has each input as (row, ...), and `donors` as (draw * row, ...). The (place, draw)
        `places` run from 0 at the donor to 1 at the row.

        The network's first, linear part runs only at the two ends. The hidden values that it
        gives are interpolated to each place, and the nonlinear part runs on those.
        """
        xp, place_count = self.xp, places.shape[0]
        donor_hidden, back_to_inputs = self.differentiated(self._linear_part, donors)
        own_hidden = self._linear_part(*own)
        hidden_on_path = [
            self._along_path(of_donors, of_rows, places)
            for of_donors, of_rows in zip(donor_hidden, own_hidden, strict=True)
        ]
        returned, back_to_hidden = self.differentiated(
            lambda *hidden: returned_arrays(self._nonlinear_part(*hidden)), hidden_on_path
        )
        gradients_by_output = []
        for output in range(self._output_weights[0].shape[1]):
            # Dividing by the number of places here makes the sum over them a mean.
            at_returned = [
                self._for_every_row(weights[:, output] / place_count, like=array)
                for weights, array in zip(self._output_weights, returned, strict=True)
            ]
            at_hidden = []
            for gradient in back_to_hidden(at_returned):
                by_place = xp.reshape(gradient, (place_count, -1, *gradient.shape[1:]))
                at_hidden.append(xp.sum(by_place, 0))
            gradients_by_output.append(back_to_inputs(at_hidden))
        return gradients_by_output

    def _along_path(self, of_donors: Array, of_rows: Array, places: Array) -> Array:
        """Interpolate a value from the donors, (draw * row, ...), to the rows, (row, ...).

        ``places`` are (place, draw) fractions of the way. The result is (place * draw * row, ...).
        """
        reshape, (place_count, draw_count) = self.xp.reshape, places.shape
        starts = reshape(of_donors, (draw_count, *of_rows.shape))
        fractions = reshape(places, (place_count, draw_count, *[1] * len(of_rows.shape)))
        return reshape(starts + fractions * (of_rows - starts), (-1, *of_rows.shape[1:]))

    def _for_every_row(self, elements: np.ndarray, like: Array) -> Array:
        """Return a tensor shaped like another, each of whose rows holds these elements."""
        row = self.xp.reshape(self.tensor(elements), like.shape[1:])
        return self.xp.broadcast_to(row, like.shape)


def _cut_after_linear_steps(network: DifferentiableNetwork) -> _Halves:
    """Cut a network in two, after the first steps that are linear in its inputs.

    The hidden values are those that pass from the first part to the second. A batch must fit its
    bytes in any one value, and a few times those in all, as gradients keep them all.
    """
    graph = network.graph
    linear_names = set(graph.inputs)
    linear_steps, other_steps = [], []
    for step in graph.steps:
        reads_only_linear = bool(step.inputs) and linear_names.issuperset(step.inputs)
        if reads_only_linear and _is_linear(graph, step):
            linear_steps.append(step)
            linear_names.update(step.outputs)
        else:
            other_steps.append(step)
    if not linear_steps:
        raise Unsupported("it does not start with a linear layer")
    read_later = dict.fromkeys([*inputs_of(other_steps), *graph.outputs])
    hidden_names = [name for name in read_later if name in linear_names]

    to_hidden = network.differentiable(graph.piece(linear_steps, graph.inputs, hidden_names))
    from_hidden = network.differentiable(graph.piece(other_steps, hidden_names, graph.outputs))
    row_bytes_by_value = [
        graph.row_bytes(name) if name in graph.shapes else FLOAT_BYTES
        for name in (*hidden_names, *outputs_of(other_steps))
    ]
    return _Halves(
        linear_part=to_hidden,
        nonlinear_part=lambda *values: network.assemble(from_hidden(*values)),
        batch_rows=network.batch_bytes()
        // max(*row_bytes_by_value, sum(row_bytes_by_value) // _KEPT_BATCHES),
    )


def _is_linear(graph: Graph, step: Step) -> bool:
    """Return whether a step is linear, and all its values are float32 rows.

    Linear layers and transposes are. Any other operation is ``Native``, and says if it scales,
    moves or adds elements.
    """
    names, operation = step.inputs + step.outputs, step.operation
    if not graph.float_names.issuperset(names) or not graph.all_have_row_axis(names):
        return False
    if not isinstance(operation, Native):
        return True
    return (
        operation.is_linear
        or operation.only_moves
        or operation.is_sum
        or operation.affine is not None
    )
