"""What the shortcut asks of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import ModuleType

import numpy as np

from patchimp._core.budgets import BATCH_BYTES
from patchimp._inputs.pool import Argument, Feed
from patchimp._models.adapters.tensors import NetworkAdapter, batch_bytes_for, map_arrays
from patchimp._routes.first_layer.fold import folded
from patchimp._routes.first_layer.graph import (
    Array,
    Function,
    Graph,
    Linear,
    Nest,
    Step,
    outputs_of,
)
from patchimp._routes.route import Unsupported

_LEAST_BATCH_BYTES = BATCH_BYTES // 4


class Network(ABC):
    """A model's graph, a way to run pieces of it, and the arrays that those take: NumPy's here.

    A subclass reads an adapter's model, and raises `Unsupported` unless the graph gives the
    model's answer for every input.
    """

    xp: ModuleType = np  # the functions for its arrays
    on_gpu = False
    seconds_per_piece: float  # of direct prediction, roughly, that earn back compiling one
    most_pieces: float = 16  # as each holds a copy of the weights

    def __init__(self, adapter: NetworkAdapter, graph: Graph, output_names: Nest) -> None:
        """Keep a model's graph, and the form in which the model returns its arrays.

        ``output_names`` is what the model returns, with a value's name in the place of each array.
        """
        self.adapter = adapter
        self.graph = graph
        self._output_names = output_names

    def batch_bytes(self) -> int:
        """Return the size that the largest value in one call should have."""
        operations = (step.operation for step in self.graph.steps)
        weight_bytes = sum(layer.weight.nbytes for layer in operations if isinstance(layer, Linear))
        return batch_bytes_for(weight_bytes, least=_LEAST_BATCH_BYTES)

    def load(self, arguments: Sequence[Argument]) -> list[Array]:
        """Return a model's arguments as the graph's inputs."""
        return self.adapter.conformed(arguments)

    @abstractmethod
    def compile(self, piece: Graph) -> Function:
        """Return a thread-safe function that runs a piece and leaves its inputs as they are."""

    def run_once(self, step: Step, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs of a step that will not be run again."""
        function = self.compile(self.graph.piece([step], step.inputs, step.outputs))
        outputs = function(*[self.asarray(array) for array in inputs])
        return [self.to_numpy(output) for output in outputs]

    def outputs_among(self, values: dict[str, Array]) -> list[Array]:
        """Pick the graph's outputs from values by name. They must not be views of larger arrays."""
        return [values[name] for name in self.graph.outputs]

    def assemble(self, outputs: Sequence[Array]) -> Nest:
        """Arrange the graph's outputs as the model's adapter would return them."""
        by_name = dict(zip(self.graph.outputs, outputs, strict=True))
        return map_arrays(by_name.get, self._output_names)

    def join_calls(self, outputs_by_call: Sequence[Sequence[Array]]) -> Nest:
        """Join the outputs of successive calls by rows, and arrange them as the model does."""
        by_output = zip(*outputs_by_call, strict=True)
        return self.assemble([self.to_numpy(self.xp.concatenate(parts)) for parts in by_output])

    def inputs_at(self, inputs: Sequence[Array], rows: np.ndarray) -> dict[str, Array]:
        """Return some rows of each of the graph's inputs, by name."""
        positions = self.asarray(rows)
        return {
            name: self.take(array, positions, axis=0)
            for name, array in zip(self.graph.inputs, inputs, strict=True)
        }

    def running(self) -> AbstractContextManager[object]:
        """Return the context for all work on its arrays."""
        return np.errstate(all="ignore")

    def asarray(self, array: np.ndarray) -> Array:
        """Return one of NumPy's arrays as the kind that its pieces take, on their device."""
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        """Return an array of the kind that its pieces give as one of NumPy's."""
        return array

    def copy(self, array: Array) -> Array:
        """Return a copy that shares no memory with the array."""
        return self.xp.concatenate([array])  # which NumPy and PyTorch spell alike

    def take(self, array: Array, positions: Array, axis: int) -> Array:
        """Return a copy of an array's entries at some positions on one axis."""
        return array.take(positions, axis)

    def add_product(self, base: Array, left: Array, right: Array) -> Array:
        """Return ``base + left @ right``, for (row, a), (swap, row, b) and (swap, b, a) arrays."""
        product = left @ right
        product += base
        return product


class DifferentiableNetwork(Network):
    """A network whose framework has gradients."""

    @abstractmethod
    def differentiable(self, piece: Graph) -> Function:
        """Return a function of the framework's own tensors that runs a piece, with gradients."""


def simplified(graph: Graph, adapter: NetworkAdapter) -> Graph:
    """Return a graph with batch norms merged into their layers; refuse one tied to a batch size."""
    # A value with no axis of rows may be about one row: on a batch of one, `x.max()` is that row's.
    if adapter.fixed_batch_size and not graph.all_have_row_axis(outputs_of(graph.steps)):
        raise Unsupported("its batch size is fixed")
    return folded(graph)


def trial_batches(sample: Feed) -> list[list[np.ndarray]]:
    """Return two lists of arguments: a small and a large batch, of different rows if possible.

    Whatever depends on the size of a batch, or on its data, then shows as a difference.
    """
    batches = []
    for rows in (np.arange(3), np.arange(3, 8)):
        batches.append([np.take(array, rows, axis=0, mode="wrap") for array in sample.arguments])
    return batches
