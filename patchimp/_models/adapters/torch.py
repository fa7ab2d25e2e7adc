"""PyTorch modules: eager, scripted or exported."""

import copy
import inspect
import io
import itertools
import pickle
import re
import threading
from collections import OrderedDict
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
from patchimp._models.adapters import torchscript
from patchimp._models.adapters.base import Predictor, RawOutput
from patchimp._models.adapters.tensors import (
    DeclaredInput,
    NetworkAdapter,
    batch_bytes_for,
    holds_codes,
    in_batches,
    map_arrays,
)
from patchimp._models.adapters.torch_device import find_device, turn_on

_GPU_BATCH_BYTES = 32 << 20
_BORROWING_LOCK = threading.RLock()


class TorchAdapter(NetworkAdapter):
    """Predicts in evaluation mode, each thread on its own copy of the module.

    A module that cannot be copied faithfully is borrowed instead, by one thread at a time.
    """

    framework = "Torch"

    def read_model(self, predictor: Predictor) -> None:
        """Take the plain module out of the predictor, and note its inputs and its float dtype."""
        self.predictor, declared = _module_and_inputs(predictor)
        self.declare(declared, usual_layout="channels_first")
        float_tensors = [
            tensor for tensor in _tensors(self.predictor) if tensor.is_floating_point()
        ]
        self.dtype = float_tensors[0].dtype if float_tensors else torch.float32

    def name_inputs(self, names: Sequence[str]) -> None:
        """Note the names of the parts, by which the module is to get its arguments."""
        # An exported graph has respelt the user's names, so they are put back first.
        users_spelling = {_as_exported(name): name for name in names}
        respelt = [
            declared._replace(name=users_spelling.get(declared.name, declared.name))
            for declared in self.declared_inputs
        ]
        self.declare(respelt, self.layout)
        super().name_inputs(names)

    def use_device(self, device: str | None) -> None:
        """Copy the module to the named device, or else its own, and size the batches for that."""
        self.device = _device_of(self.predictor) if device is None else find_device(device)
        self.on_gpu = self.rounds_coarsely = self.device.type != "cpu"
        weight_bytes = sum(tensor.nbytes for tensor in _tensors(self.predictor))
        self.batch_bytes = _GPU_BATCH_BYTES if self.on_gpu else batch_bytes_for(weight_bytes)
        self._copy_to_device()

    def _copy_to_device(self) -> None:
        """Make the copy of the user's module from which each thread's copy is then taken."""
        self._devices = self.device, _device_of(self.predictor)  # the copies', and the original's
        with self.locked_devices():
            self._module_to_copy = _private_copy(self.predictor, self.device)
        self._idle_copies: list[torch.nn.Module] = []

    def locked_devices(self) -> AbstractContextManager[object]:
        """Return a context in which no other thread uses any GPU that the module is on."""
        return turn_on(*self._devices)

    def __call__(self, *arguments: Argument) -> RawOutput:
        """Predict one batch of NumPy arrays on this thread's copy of the module."""
        arrays = self.conformed(arguments)
        with self.locked_devices(), self.lent_module() as module, torch.no_grad():

            def predict(*batch: np.ndarray) -> RawOutput:
                tensors = [self.tensor(array) for array in batch]
                return map_arrays(to_numpy, self.apply(module, tensors))

            return in_batches(predict, arrays, self.fixed_batch_size)

    def apply(self, function: Callable[..., RawOutput], arguments: Sequence[object]) -> RawOutput:
        """Call a copy of the module, with named arguments in an exported graph's own order."""
        if not self.input_names or not self.declared_inputs:
            return super().apply(function, arguments)
        # Only an exported graph declares its inputs, and it takes the values of a dict one by one.
        by_name = dict(zip(self.input_names, arguments, strict=True))
        in_order = [by_name[name] for name in self.names_in_network_order]
        return function(*in_order, **self.predict_kwargs)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return an array on the module's device and in its dtype, sharing memory where it can."""
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        # `conformed` has cast a declared input already, except to bfloat16, which NumPy lacks.
        is_cast_already = bool(self.declared_inputs) and self.dtype != torch.bfloat16
        keeps_dtype = is_cast_already or holds_codes(array)
        return tensor.to(self.device, None if keeps_dtype else self.dtype)

    @contextmanager
    def lent_module(self) -> Iterator[torch.nn.Module]:
        """Lend the module, ready to predict, to this thread alone.

        Threads get copies of a private copy, and these are kept for reuse. If no private copy
        could be made, they take turns with the user's own module.
        """
        if self._module_to_copy is None:
            with _borrowed(self.predictor, self.device) as module:
                yield module
            return
        try:
            module = self._idle_copies.pop()
        except IndexError:
            # deepcopy takes what is in its memo for copied, so all the copies share their weights.
            memo = {id(weight): weight for weight in self._module_to_copy.parameters()}
            module = copy.deepcopy(self._module_to_copy, memo)
        yield module
        self._idle_copies.append(module)

    def weights_digest(self) -> str | None:
        """Return a hash of the module's parameters and buffers."""
        with self.locked_devices():
            return digest(to_numpy(tensor) for tensor in _tensors(self.predictor))

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled: the user's module as bytes, and none of its copies."""
        stream = io.BytesIO()
        with self.locked_devices():
            _ModulePickler(stream).dump(self.predictor)
        return vars(self) | {
            "predictor": stream.getvalue(),
            "_module_to_copy": None,
            "_idle_copies": [],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the module from its pickled bytes, and copy it to its device again."""
        with turn_on(*state["_devices"]):
            vars(self).update(state, predictor=pickle.loads(state["predictor"]))
        self._copy_to_device()


def to_numpy(tensor: RawOutput) -> RawOutput:
    """Convert a tensor to NumPy, half precision as float32. Anything else is returned as it is."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.dtype in (torch.bfloat16, torch.float16):
        tensor = tensor.float()
    return tensor.to_dense().numpy(force=True)


def _module_and_inputs(predictor: Predictor) -> tuple[torch.nn.Module, list[DeclaredInput]]:
    """Return the plain module inside a predictor, and its declared inputs if it was exported."""
    is_program = isinstance(predictor, torch.export.ExportedProgram)
    module = predictor.module() if is_program else predictor
    if not isinstance(module, torch.nn.Module):
        raise PatchimpError(
            f"Cannot predict with a {type(predictor).__name__}. Pass a torch.nn.Module, a "
            "scripted module or an exported program."
        )
    is_exported = isinstance(module, torch.fx.GraphModule) and hasattr(module, "range_constraints")
    if is_exported:
        return _without_guards(module), _exported_inputs(module)
    if type(module).__name__ == "OptimizedModule" and type(module).__module__.startswith("torch."):
        # This wrapper of `torch.compile` would compile again for every copy and batch size.
        return next(module.children()), []
    return module, []


def _without_guards(exported: torch.fx.GraphModule) -> torch.nn.Module:
    """Copy an exported graph without the checks on its inputs, which cannot be pickled."""
    graph = torch.fx.Graph()
    flat_outputs = graph.graph_copy(exported.graph, {})
    graph.output(exported.graph.process_outputs(list(flat_outputs)))
    for node in graph.nodes:
        node.meta, node.type = {}, None
        is_check = any(word in str(node.target) for word in ("guards", "assert_tensor_metadata"))
        if is_check and node.op.startswith("call") and not node.users:
            graph.erase_node(node)
    return torch.fx.GraphModule(exported, graph)


def _exported_inputs(exported: torch.fx.GraphModule) -> list[DeclaredInput]:
    """Return the tensors that an exported graph takes, named by their keys if it takes a dict."""
    nodes = exported.graph.find_nodes(op="placeholder")
    parameter_names = [
        _as_exported(name) for name in inspect.signature(exported.forward).parameters
    ]
    names = [_key_of_input(node.name, parameter_names) for node in nodes]
    if len(set(names)) < len(names):
        names = [node.name for node in nodes]

    inputs = []
    for name, node in zip(names, nodes, strict=True):
        example = node.meta["val"]
        if isinstance(example, torch.Tensor):
            shape = tuple(size if isinstance(size, int) else None for size in example.shape)
            inputs.append(DeclaredInput(name, shape, str(example.dtype).removeprefix("torch.")))
    return inputs


def _as_exported(name: str) -> str:
    """Spell the name of a parameter, or a dict's key, as an exported graph does."""
    return re.sub(r"[^a-z0-9]", "_", name.lower())


def _key_of_input(input_name: str, parameters: Sequence[str]) -> str:
    """Return "image" for the input "batch_image", which is a value of the dict `batch`.

    An input that comes from no dict keeps its name.
    """
    if input_name in parameters:
        return input_name
    for parameter in parameters:
        key = input_name.removeprefix(f"{parameter}_")
        if key != input_name and not key.isdigit():  # a number is a position in a list
            return key
    return input_name


def _tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Return the parameters and then the buffers of a module and of all its submodules."""
    return itertools.chain(module.parameters(), module.buffers())


def _device_of(module: torch.nn.Module) -> torch.device:
    """Return the device that holds the module's first tensor; the CPU if it has none."""
    first_tensor = next(_tensors(module), None)
    return torch.device("cpu") if first_tensor is None else first_tensor.device


def _private_copy(module: torch.nn.Module, device: torch.device) -> torch.nn.Module | None:
    """Return a copy on the device, in evaluation mode; None if no faithful copy can be made."""
    if any(_may_refer_to_original(submodule) for submodule in module.modules()):
        return None
    try:
        with torch.no_grad():  # or a scripted module's copy keeps a graph back to the original
            private = copy.deepcopy(module)
    except (RuntimeError, TypeError, pickle.PickleError):  # it holds a lock or an autograd graph
        return None
    return private.to(device).eval()


def _may_refer_to_original(module: torch.nn.Module) -> bool:
    """Tell whether the module holds a user's hook or closure, which `deepcopy` would not copy."""
    hooks_and_closures: list[object] = []
    for attribute in vars(module).values():
        if isinstance(attribute, OrderedDict):  # as which a module keeps each kind of hook
            hooks_and_closures.extend(attribute.values())
        elif getattr(attribute, "__closure__", None):
            hooks_and_closures.append(attribute)
    return any(
        isinstance(function, FunctionType) and not str(function.__module__).startswith("torch.")
        for function in hooks_and_closures
    )


@contextmanager
def _borrowed(module: torch.nn.Module, device: torch.device) -> Iterator[torch.nn.Module]:
    """Lend the user's own module for predicting, and put back its device, modes and buffers."""
    with _BORROWING_LOCK:
        was_training = {submodule: submodule.training for submodule in module.modules()}
        saved_buffers = [buffer.clone() for buffer in module.buffers()]
        home_device = _device_of(module)
        try:
            if device != home_device:
                module.to(device)
            yield module.eval()
        finally:
            if device != home_device:
                module.to(home_device)
            module.train(was_training[module])  # which the user's class may have extended
            for submodule, training in was_training.items():
                submodule.training = training
            for buffer, saved in zip(module.buffers(), saved_buffers, strict=False):
                if buffer.shape == saved.shape and not torch.equal(buffer, saved):
                    buffer.data.copy_(saved)


class _ModulePickler(cloudpickle.Pickler):
    """Also pickles scripted modules, and tensors that a module kept from its last batch."""

    def reducer_override(self, member: Any) -> Any:
        """Tell pickle how to save a scripted module, or a tensor without its autograd graph."""
        if torchscript.is_scripted(member):
            return torchscript.load_scripted, (member.save_to_buffer(),)
        if isinstance(member, torch.Tensor) and not member.is_leaf:
            return member.detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(member)
