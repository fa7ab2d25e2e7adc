"""Record the operations of a PyTorch module as it runs, hooks and all.

This takes milliseconds where `torch.export` takes seconds. A recording stands for the module
only if no data reached Python, where it could steer a branch, so every such way out is watched.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from patchimp._models.adapters.tensors import map_arrays
from patchimp._routes.first_layer.torch import operations as known
from patchimp._routes.route import Unsupported


@dataclass(frozen=True)
class Value:
    """Stands for a tensor that the module was given, or made."""

    name: str


class Call(NamedTuple):
    operation: Any  # an ATen overload that changes none of its arguments
    arguments: dict[str, Any]  # all of them, by name
    outputs: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.operation.overloadpacket.__name__


class Recording(NamedTuple):
    calls: list[Call]
    inputs: list[str]
    output: Any  # as the module returned it, with a Value for each tensor
    examples: dict[str, torch.Tensor]  # for their shapes and dtypes


def record(forward: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Recording:
    # Inference mode keeps layers such as `linear` whole; TorchScript's optimiser would hide them.
    with torch.inference_mode(), torch.jit.optimized_execution(False):
        inputs = [tensor.clone() for tensor in inputs]
        recorder = _Recorder()
        names = [recorder.name(tensor, from_data=True) for tensor in inputs]
        try:
            with _Watcher(recorder), recorder:
                output = forward(*inputs)
        except Exception as error:
            raise Unsupported(f"it could not be recorded ({error})") from error
        output = map_arrays(recorder.value_of, output)
    if recorder.objections:
        raise Unsupported(recorder.objections[0])
    return Recording(recorder.calls, names, output, recorder.examples)


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, dict | list | tuple):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves(item)
    else:
        yield nested


class _Recorder(TorchDispatchMode):
    """Objections are kept until the end, as the module might catch an exception."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.objections: list[str] = []
        self.examples: dict[str, torch.Tensor] = {}  # also keeps ids and addresses from reuse
        self._latest: dict[int, tuple[str, int]] = {}  # name, and the writes it has seen
        self._from_data: set[str] = set()
        self._writes: Counter[int] = Counter()
        self._owned: set[int] = set()
        self._constant_memory: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves importing it

    def name(self, tensor: torch.Tensor, from_data: bool) -> str:
        name, memory = f"v{len(self.examples)}", _memory(tensor)
        self.examples[name] = tensor
        self._latest[id(tensor)] = name, self._writes[memory]
        self._from_data.update([name] if from_data else [])
        self._owned.update({memory} - self._constant_memory)
        return name

    def value_of(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        memory = _memory(argument)
        if id(argument) not in self._latest:
            if memory in self._owned or type(argument) not in (torch.Tensor, torch.nn.Parameter):
                self.objections.append("it uses a tensor that was made out of sight")
            self._constant_memory.add(memory)
            # A borrowed module's parameters go back to their own device; their values must stay.
            return argument.data if isinstance(argument, torch.nn.Parameter) else argument
        name, writes = self._latest[id(argument)]
        if writes != self._writes[memory]:
            self.objections.append("it edits a tensor in place through a view")
        return Value(name)

    def from_data(self, nested: Any) -> bool:
        names = (self._latest.get(id(leaf), ("", 0))[0] for leaf in leaves(nested))
        return not self._from_data.isdisjoint(names)

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = operation._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | (kwargs or {})
        given = {each.name: given.get(each.name, each.default_value) for each in schema}
        arguments, from_data = map_arrays(self.value_of, given), self.from_data(given)
        result = operation(*args, **(kwargs or {}))
        tensors = list(leaves(result))
        if not tensors or not all(isinstance(each, torch.Tensor) for each in tensors):
            self.objections += [f"it reads data in Python ({operation})"] if from_data else []
            return result
        if operation._schema.is_mutable:
            operation = self._without_writing(operation, args[0])
        call = Call(operation, arguments, tuple(self.name(each, from_data) for each in tensors))
        if not _replayable(call, given):
            self.objections.append(f"it uses {operation} in a way that cannot be replayed")
        self.calls.append(call)
        return result

    def _without_writing(self, operation: Any, target: torch.Tensor) -> Any:
        """The twin of an in-place operation. Other views of its target are now out of date."""
        self._writes[_memory(target)] += 1
        if _memory(target) not in self._owned:
            self.objections.append("it changes its own state")
        name = operation.overloadpacket.__name__
        twin = getattr(getattr(torch.ops.aten, name[:-1], None), operation._overloadname, None)
        return twin if name.endswith("_") and twin is not None else operation


class _Watcher(TorchFunctionMode):
    """Sees the ways to a tensor's data that pass by the dispatcher, such as `numpy`."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(function, torch._ops.OpOverload):  # the recorder sees these itself
            return result
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if name in known.HARMLESS_QUESTIONS or not self._recorder.from_data([args, kwargs]):
            return result
        parts = [part for part in leaves(result) if part is not None]
        recorded = parts and all(map(self._recorder.from_data, parts))
        if not recorded or name in ("apply_", "map_", "map2_"):
            self._recorder.objections.append(f"it reads data in Python ({name})")
        return result


def _memory(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata


def _replayable(call: Call, given: dict[str, Any]) -> bool:
    operation, name = call.operation, call.name
    if operation.namespace != "aten" or name not in known.ALLOWED or operation._schema.is_mutable:
        return False
    if name == "index":  # a mask's count of cells may depend on the data
        return all(each is None or each.dtype == torch.int64 for each in given["indices"])
    if name in ("where", "narrow"):
        return operation._overloadname != {"where": "default", "narrow": "Tensor"}[name]
    if name == "instance_norm":
        return given["running_mean"] is None or not given["use_input_stats"]
    return not any(given.get(switch) for switch in ("train", "training", "dropout_p"))
