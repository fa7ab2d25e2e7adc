"""PyTorch modules: eager, scripted or exported."""

import copy
import io
import itertools
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument
from patchimp._models.adapters.tensors import (
    Declared,
    NetworkAdapter,
    batch_bytes_for,
    holds_codes,
    in_batches,
    map_arrays,
)
from patchimp._models.adapters.torch_device import find_device, turn_on

_BORROWING = threading.RLock()


class TorchAdapter(NetworkAdapter):
    """Predicts in evaluation mode, each thread on its own copy of the module.

    A module that cannot be copied faithfully is borrowed instead, by one thread at a time.
    """

    framework = "Torch"

    def read_model(self, predictor: Any) -> None:
        self.predictor, declared = _as_module(predictor)
        self.declare(declared, "channels_first")
        floats = (each.dtype for each in _tensors(self.predictor) if each.is_floating_point())
        self.dtype = next(floats, torch.float32)

    def _start(self) -> None:
        self._devices = self.device, _home(self.predictor)
        with self.turn():
            self._master = _private_copy(self.predictor, self.device)
        self._idle: list[torch.nn.Module] = []

    def turn(self) -> AbstractContextManager[Any]:
        return turn_on(*self._devices)

    def use_device(self, device: str | None) -> None:
        self.device = find_device(device) if device is not None else _home(self.predictor)
        self.on_gpu = self.rounds_coarsely = self.device.type != "cpu"
        weights = sum(tensor.nbytes for tensor in _tensors(self.predictor))
        self.batch_bytes = 32 << 20 if self.on_gpu else batch_bytes_for(weights)
        self._start()

    def __call__(self, *arguments: Argument) -> Any:
        arrays = self.conformed(arguments)
        with self.turn(), self.module() as module, torch.no_grad():

            def predict(*batch: np.ndarray) -> Any:
                return map_arrays(to_numpy, self.apply(module, list(map(self.tensor, batch))))

            return in_batches(predict, arrays, self.fixed_rows)

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if not (self.input_names and self.declared):
            return super().apply(function, arguments)
        # An exported graph takes the values of its dict one by one.
        named = dict(zip(self.input_names, arguments, strict=True))
        return function(*(named[name] for name in self.own_order), **self.predict_kwargs)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """An array on the module's device and in its dtype, shared where it can be."""
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        keeps_dtype = self.declared and self.dtype != torch.bfloat16
        return tensor.to(self.device, None if keeps_dtype or holds_codes(array) else self.dtype)

    @contextmanager
    def module(self) -> Iterator[torch.nn.Module]:
        """The module, ready to predict, for this thread alone."""
        if self._master is None:
            with _borrowed(self.predictor, self.device) as module:
                yield module
            return
        try:
            module = self._idle.pop()
        except IndexError:
            weights = {id(weight): weight for weight in self._master.parameters()}
            module = copy.deepcopy(self._master, weights)
        yield module
        self._idle.append(module)

    def weights_digest(self) -> str | None:
        with self.turn():
            return digest(to_numpy(tensor) for tensor in _tensors(self.predictor))

    def __getstate__(self) -> dict[str, Any]:
        stream = io.BytesIO()
        with self.turn():
            _ModulePickler(stream).dump(self.predictor)
        return self.__dict__ | {"predictor": stream.getvalue(), "_master": None, "_idle": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with turn_on(*state["_devices"]):
            self.__dict__ = state | {"predictor": pickle.loads(state["predictor"])}
        self._start()


def to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.float() if value.dtype in (torch.bfloat16, torch.float16) else value
    return value.to_dense().numpy(force=True)


def _as_module(predictor: Any) -> tuple[torch.nn.Module, list[Declared]]:
    """The module inside a predictor, and its inputs if it was exported."""
    if isinstance(predictor, torch.export.ExportedProgram):
        predictor = predictor.module()
    if not isinstance(predictor, torch.nn.Module):
        raise PatchimpError(
            f"Cannot predict with a {type(predictor).__name__}. Pass a torch.nn.Module, a "
            "scripted module or an exported program."
        )
    if isinstance(predictor, torch.fx.GraphModule) and hasattr(predictor, "range_constraints"):
        return _unguarded(predictor), _exported_inputs(predictor)
    # A compiled module would compile again for every copy and batch size.
    return getattr(predictor, "_orig_mod", predictor), []


def _unguarded(exported: torch.fx.GraphModule) -> torch.nn.Module:
    """An exported graph without the checks on its inputs, which cannot be pickled."""
    graph = torch.fx.Graph()
    graph.output(exported._out_spec.unflatten(list(graph.graph_copy(exported.graph, {}))))
    for node in graph.nodes:
        node.meta, node.type = {}, None
        if str(node.target) in ("_guards_fn", "aten._assert_tensor_metadata.default"):
            graph.erase_node(node)
    return torch.fx.GraphModule(exported, graph)


def _exported_inputs(module: torch.fx.GraphModule) -> list[Declared]:
    nodes = module.graph.find_nodes(op="placeholder")
    paths, _ = torch.utils._pytree.tree_flatten_with_path(module._in_spec.unflatten(nodes))
    keys = [getattr(path[-1], "key", node.name) for path, node in paths]
    names = keys if len(set(keys)) == len(keys) else [node.name for node in nodes]
    examples = {name: node.meta["val"] for name, node in zip(names, nodes, strict=True)}
    return [
        Declared(
            name,
            tuple(size if isinstance(size, int) else None for size in example.shape),
            str(example.dtype).removeprefix("torch."),
        )
        for name, example in examples.items()
        if isinstance(example, torch.Tensor)
    ]


def _tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _home(module: torch.nn.Module) -> torch.device:
    return next((tensor.device for tensor in _tensors(module)), torch.device("cpu"))


def _private_copy(module: torch.nn.Module, device: torch.device) -> torch.nn.Module | None:
    if any(map(_reaches_outside, module.modules())):
        return None
    try:
        with torch.no_grad():  # or a scripted module's copy keeps a graph back to the original
            private = copy.deepcopy(module)
    except (RuntimeError, TypeError, pickle.PickleError):  # it holds a lock or an autograd graph
        return None
    return private.to(device).eval()


def _reaches_outside(module: torch.nn.Module) -> bool:
    """Whether a hook or a closure could still refer to the original from inside a copy."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    closures = [value for value in vars(module).values() if getattr(value, "__closure__", None)]
    functions = (value for value in hooks + closures if isinstance(value, FunctionType))
    return any(not str(function.__module__).startswith("torch.") for function in functions)


@contextmanager
def _borrowed(module: torch.nn.Module, device: torch.device) -> Iterator[torch.nn.Module]:
    with _BORROWING:
        modes = {part: part.training for part in module.modules()}
        buffers = [buffer.clone() for buffer in module.buffers()]
        home = _home(module)
        try:
            yield (module if device == home else module.to(device)).eval()
        finally:
            (module if device == home else module.to(home)).train(modes[module])
            for part, mode in modes.items():
                part.training = mode
            for buffer, saved in zip(module.buffers(), buffers, strict=False):
                if buffer.shape == saved.shape and not torch.equal(buffer, saved):
                    buffer.data.copy_(saved)


class _ModulePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return _load_scripted, (value.save_to_buffer(),)
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            return value.detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _load_scripted(saved: bytes) -> torch.nn.Module:
    return torch.jit.load(io.BytesIO(saved))
