"""Run the pieces of a PyTorch module, on the CPU or on a GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchimp._inputs.pool import Argument, Feed
from patchimp._models.adapters.tensors import map_arrays
from patchimp._models.adapters.torch import TorchAdapter, to_numpy
from patchimp._routes.first_layer.graph import Function, Graph, Linear, Native, Step, chain
from patchimp._routes.first_layer.network import Network, trial_batches
from patchimp._routes.first_layer.torch.backward import with_gradients
from patchimp._routes.first_layer.torch.graph import Replay, Translation
from patchimp._routes.first_layer.torch.record import Recording, leaves, record
from patchimp._routes.first_layer.torch.script import scripted
from patchimp._routes.first_layer.torch.tuning import DeviceLayer, calls_for, flatten_channels_last
from patchimp._routes.route import Unsupported


class TorchNetwork(Network):
    xp = torch
    seconds_per_piece = 0.0
    most_pieces = math.inf

    def __init__(self, adapter: TorchAdapter, sample: Feed) -> None:
        self._adapter, self.on_gpu = adapter, adapter.on_gpu
        self._gpu_batch_bytes = 256 << 20
        self._layers: dict[Linear, DeviceLayer] = {}
        self._whole: Function | None = None
        with adapter.turn():
            try:
                self._read(sample)
            except Unsupported:
                if not self.on_gpu or adapter.fixed_rows:
                    raise
                self._wrap(sample)

    def _read(self, sample: Feed) -> None:
        small, large = (self._record(self.load(batch)) for batch in trial_batches(sample))
        with self.running():
            translation = Translation(small, large)
        self._adopt(translation.graph, map_arrays(lambda value: value.name, translation.output))
        flatten_channels_last(self.graph)

    def _record(self, inputs: list[Tensor]) -> Recording:
        adapter = self._adapter
        with adapter.module() as module:
            scripts = (
                part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)
            )
            if any("prim::tolist" in str(getattr(part, "inlined_graph", "")) for part in scripts):
                raise Unsupported("it reads data in TorchScript (tolist)")
            return record(lambda *tensors: adapter.apply(module, tensors), inputs)

    def _wrap(self, sample: Feed) -> None:
        """The whole module as one step: swaps are still made on the device."""
        adapter = self._adapter

        def forward(*inputs: Tensor) -> Any:
            with adapter.module() as module:
                return adapter.apply(module, [each.clone() for each in inputs])

        inputs = self.load(sample.arguments)
        with self.running():
            output = forward(*inputs)
        tensors = [*inputs, *leaves(output)]
        if not all(isinstance(each, Tensor) and each.ndim for each in tensors):
            raise Unsupported("it returns something other than tensors of predictions")
        shapes = {f"v{at}": tuple(each.shape[1:]) for at, each in enumerate(tensors)}
        names = list(shapes)
        given, returned = names[: len(inputs)], names[len(inputs) :]
        self._whole = lambda rows, *inputs: list(leaves(forward(*inputs)))
        step = Step(Native(self._whole), (*given,), (*returned,))
        in_turn = iter(returned)
        graph = Graph([step], given, returned, shapes, set())
        self._adopt(graph, map_arrays(lambda _: next(in_turn), output))
        # What it holds inside is unknown, so rows are limited as well as bytes.
        self._gpu_batch_bytes = min(1024 * max(each[0].nbytes for each in inputs), 128 << 20)

    def batch_bytes(self) -> int:
        return self._gpu_batch_bytes if self.on_gpu else super().batch_bytes()

    def load(self, arguments: tuple[Argument, ...]) -> list[Tensor]:
        return [self._adapter.tensor(array) for array in self._adapter.conformed(arguments)]

    def compile(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> Function:
        if self._whole:
            return chain(steps, [self._whole], inputs, outputs)
        calls = list(calls_for(self.graph, steps, outputs, self._layer))
        if function := scripted(calls, inputs, outputs):
            return function
        replays = list(map(Replay, calls))
        steps = [Step(Native(each), each.inputs, each.call.outputs) for each in replays]
        return chain(steps, replays, inputs, outputs)

    def _layer(self, step: Step) -> DeviceLayer:
        layer: Any = step.operation
        if layer not in self._layers:
            weight, bias = self.asarray(layer.weight), self.asarray(layer.bias)
            shape = self.graph.shapes.get(step.inputs[0], ())
            self._layers[layer] = DeviceLayer(layer, weight, bias, shape)
        return self._layers[layer]

    def detached(self, values: dict[str, Tensor]) -> list[Tensor]:
        return [values[name].clone() for name in self.graph.outputs]

    def differentiable(self, steps: list[Step], inputs: list[str], outputs: list[str]) -> Function:
        with self._adapter.turn():
            functions = [with_gradients(self.graph, step, self.asarray) for step in steps]
        return chain(steps, functions, inputs, outputs)

    @contextmanager
    def running(self) -> Iterator[None]:
        # The interpreter's optimiser would change a piece's rounding after its first calls.
        unoptimised = torch.jit.optimized_execution(False)
        with torch.no_grad(), unoptimised, self._adapter.turn():
            yield

    def asarray(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self._adapter.device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return to_numpy(array)

    def take(self, array: Tensor, positions: Tensor, axis: int) -> Tensor:
        return array.index_select(axis, positions)

    def add_product(self, base: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return torch.baddbmm(base, left, right)
