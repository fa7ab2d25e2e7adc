"""Run the pieces of a PyTorch module, on the CPU or on a GPU."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from patchimp._inputs.pool import Argument, Feed
from patchimp._models.adapters import torchscript
from patchimp._models.adapters.tensors import map_arrays
from patchimp._models.adapters.torch import TorchAdapter, to_numpy
from patchimp._routes.first_layer.graph import Function, Graph, Linear, Native, Nest, Step, chain
from patchimp._routes.first_layer.network import DifferentiableNetwork, simplified, trial_batches
from patchimp._routes.first_layer.torch.graph import read_graph
from patchimp._routes.first_layer.torch.record import Recording, leaves, record
from patchimp._routes.first_layer.torch.tuning import (
    DeviceLayer,
    differentiable_function,
    flatten_channels_last,
    forward_functions,
)
from patchimp._routes.route import Unsupported

_GPU_BATCH_BYTES = 256 << 20  # of the largest value in one call

# What an unread module holds inside is unknown, so the rows of its inputs are limited as well.
_UNREAD_BATCH_BYTES = 128 << 20
_UNREAD_BATCH_ROWS = 1024


class TorchNetwork(DifferentiableNetwork):
    """A PyTorch module. On a GPU, one that cannot be read is still swapped on the device."""

    xp = torch
    seconds_per_piece = 0.0
    most_pieces = math.inf  # they share their weights
    adapter: TorchAdapter

    def __init__(self, adapter: TorchAdapter, sample: Feed) -> None:
        """Read a module into a graph, by recording its calls on the sample's rows.

        On a GPU, a module that cannot be read becomes a graph of one step, with smaller batches.
        """
        self.on_gpu = adapter.on_gpu
        self._gpu_batch_bytes = _GPU_BATCH_BYTES
        self._device_layers: dict[Linear, DeviceLayer] = {}
        with adapter.locked_devices(), torch.no_grad():
            try:
                graph, output_names = _recorded_graph(adapter, sample)
            except Unsupported:
                if not adapter.on_gpu or adapter.fixed_batch_size:
                    raise
                inputs = _tensors(adapter, sample.arguments)
                graph, output_names = _graph_of_one_step(adapter, inputs)
                row_bytes = max(tensor[0].nbytes for tensor in inputs)
                self._gpu_batch_bytes = min(_UNREAD_BATCH_ROWS * row_bytes, _UNREAD_BATCH_BYTES)
        super().__init__(adapter, graph, output_names)

    def batch_bytes(self) -> int:
        """Return the size that the largest value in one call should have."""
        return self._gpu_batch_bytes if self.on_gpu else super().batch_bytes()

    def load(self, arguments: Sequence[Argument]) -> list[Tensor]:
        """Return a model's arguments as tensors on its device."""
        return _tensors(self.adapter, arguments)

    def compile(self, piece: Graph) -> Function:
        """Return a function that runs a piece without gradients, reusing memory where it can."""
        return chain(piece, forward_functions(piece, self._device_layer))

    def differentiable(self, piece: Graph) -> Function:
        """Return a function of tensors that runs a piece, with gradients."""
        with self.adapter.locked_devices():
            functions = [
                differentiable_function(piece, step, self._device_layer) for step in piece.steps
            ]
        return chain(piece, functions)

    def _device_layer(self, layer: Linear) -> DeviceLayer:
        """Return a linear layer with its weights on the device, where they are copied once."""
        if layer not in self._device_layers:
            self._device_layers[layer] = DeviceLayer(layer, self.asarray)
        return self._device_layers[layer]

    def outputs_among(self, values: dict[str, Tensor]) -> list[Tensor]:
        """Copy the graph's outputs from values by name, as a view would keep more alive."""
        return [values[name].clone() for name in self.graph.outputs]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Take this thread's turn on the device, with gradients off."""
        with torch.no_grad(), self.adapter.locked_devices():
            yield

    def asarray(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.adapter.device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return to_numpy(array)

    def take(self, array: Tensor, positions: Tensor, axis: int) -> Tensor:
        return array.index_select(axis, positions)

    def add_product(self, base: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Return ``base + left @ right``, for (row, a), (swap, row, b) and (swap, b, a) tensors."""
        return torch.baddbmm(base, left, right)


def _tensors(adapter: TorchAdapter, arguments: Sequence[Argument]) -> list[Tensor]:
    """Return a model's arguments on its device and in its dtypes."""
    return [adapter.tensor(array) for array in adapter.conformed(arguments)]


def _recorded_graph(adapter: TorchAdapter, sample: Feed) -> tuple[Graph, Nest]:
    """Return a module's graph, and what it returns with a name in the place of each tensor."""
    small, large = (_record(adapter, batch) for batch in trial_batches(sample))
    graph, output_names = read_graph(small, large)
    return flatten_channels_last(simplified(graph, adapter)), output_names


def _record(adapter: TorchAdapter, arguments: Sequence[Argument]) -> Recording:
    """Run the module on one batch of its arguments, and return the calls that it made."""
    inputs = _tensors(adapter, arguments)
    with adapter.lent_module() as module:
        if any(_script_reads_lists(part) for part in module.modules()):
            raise Unsupported("it reads data in TorchScript (tolist)")
        return record(lambda *tensors: adapter.apply(module, tensors), inputs)


def _script_reads_lists(module: torch.nn.Module) -> bool:
    """Return whether a module is TorchScript that calls `tolist`, which no recording would see."""
    if not torchscript.is_scripted(module):
        return False
    return "prim::tolist" in str(getattr(module, "inlined_graph", ""))


def _graph_of_one_step(adapter: TorchAdapter, inputs: list[Tensor]) -> tuple[Graph, Nest]:
    """Return a graph that calls the module whole, and its output with names for tensors."""

    def forward(*tensors: Tensor) -> Nest:
        """Call the whole module on copies of the tensors, which it may edit."""
        # TorchScript's optimiser would change a scripted module's rounding after its first calls.
        with adapter.lent_module() as module, torchscript.unoptimised():
            return adapter.apply(module, [tensor.clone() for tensor in tensors])

    def run_step(rows: int, *tensors: Tensor) -> list[Tensor]:
        """Call the whole module, and list the tensors that it returns; ``rows`` is unused."""
        return list(leaves(forward(*tensors)))

    returned = forward(*inputs)
    tensors = [*inputs, *leaves(returned)]
    if not all(isinstance(tensor, Tensor) and tensor.ndim > 0 for tensor in tensors):
        raise Unsupported("it returns something other than tensors of predictions")
    shapes = {f"v{number}": tuple(tensor.shape[1:]) for number, tensor in enumerate(tensors)}
    names = tuple(shapes)
    input_names, output_names = names[: len(inputs)], names[len(inputs) :]
    step = Step(Native(run_step), input_names, output_names)
    graph = Graph([step], input_names, output_names, shapes, float_names=frozenset())
    names_in_turn = iter(output_names)
    return graph, map_arrays(lambda tensor: next(names_in_turn), returned)
