"""Record the operations of a PyTorch module as it runs, hooks and TorchScript included.

The module is given tensors of a subclass that reports each operation made on it. This takes
milliseconds where `torch.export` takes seconds. A recording stands for the module only if no data
reached Python, where it could steer a branch, so every such way out is watched.

A tensor "holds data" if it is an input or was computed from one. Any other is a constant.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patchimp._models.adapters import torchscript
from patchimp._models.adapters.tensors import map_arrays
from patchimp._routes.first_layer.graph import Nest
from patchimp._routes.first_layer.torch import operations
from patchimp._routes.first_layer.torch.operations import Operation, schema_of
from patchimp._routes.route import Unsupported


@dataclass(frozen=True)
class Value:
    """Stands for a tensor, by its name in a recording."""

    name: str


class Call(NamedTuple):
    """One operation that a module made."""

    operation: Operation
    arguments: dict[str, Any]  # all of them by name, with a Value in the place of each tensor
    outputs: tuple[str, ...]  # the names of the tensors that it returned

    @property
    def name(self) -> str:
        return operations.name_of(self.operation)


class TensorType(NamedTuple):
    """What a recording keeps of each tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Recording(NamedTuple):
    """What a module did with one batch. None of the calls changes its arguments."""

    calls: list[Call]
    inputs: list[str]
    output: Nest  # as the module returned it, with a Value in the place of each tensor
    types: dict[str, TensorType]  # of every tensor, by name
    constants: dict[str, Tensor]  # the tensors that hold no data, as they were when used

    @property
    def rows(self) -> int:
        """The number of rows in the recorded batch."""
        return self.types[self.inputs[0]].shape[0]


def record(forward: Callable[..., Nest], inputs: Sequence[Tensor]) -> Recording:
    """Run ``forward(*inputs)`` and return its calls, or raise `Unsupported` with the reason.

    The recorder notes each operation, and the watcher any way in which Python sees the data. An
    objection is a reason why the recording could not stand for the module.
    """
    recorder = _Recorder()
    # Inference mode keeps layers such as `linear` whole; TorchScript's optimiser would hide them.
    with torch.inference_mode(), torchscript.unoptimised():
        traced_inputs = [recorder.traced(tensor.clone()) for tensor in inputs]
        input_names = [recorder.name_dependent(tensor) for tensor in traced_inputs]
        try:
            with _Watcher(recorder):
                returned = forward(*traced_inputs)
            output = map_arrays(recorder.value_of, returned)
        except Exception as error:
            reason = next(iter(recorder.objections), f"it could not be recorded ({error})")
            raise Unsupported(reason) from error
        finally:
            recorder.finish()
    if recorder.objections:
        raise Unsupported(recorder.objections[0])
    # What was made in inference mode cannot take part in gradients, but a copy of it can.
    constants = {
        name: constant.clone() if constant.is_inference() else constant
        for name, constant in recorder.constants.items()
    }
    return Recording(recorder.calls, input_names, output, recorder.types, constants)


def leaves(nest: Nest) -> Iterator[Any]:
    """Yield everything inside nested dicts, lists and tuples."""
    if isinstance(nest, dict):
        yield from leaves(list(nest.values()))
    elif isinstance(nest, list | tuple):
        for branch in nest:
            yield from leaves(branch)
    else:
        yield nest


def _tensors_in(nest: Nest) -> list[Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]


class _Traced(Tensor):
    """A tensor that hands each operation on it to a recorder."""

    recorder: "_Recorder"

    @classmethod
    def __torch_dispatch__(
        cls, operation: Operation, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Hand an operation on traced tensors to their recorder, which runs and notes it."""
        traced = (leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, _Traced))
        return next(traced).recorder.run(operation, args, kwargs or {})


class _LatestName(NamedTuple):
    """The name that a tensor holding data was last given."""

    name: str
    edit_count: int  # how often its memory had been written to by then


class _Recorder:
    """Collects calls. Objections are kept until the end, as the module might catch an exception."""

    def __init__(self) -> None:
        """Start an empty recording of a module's calls.

        An objection is a reason why it could not stand for the module. A tensor holds data if it
        was computed from the inputs, and is otherwise a constant. An address identifies the
        memory that a tensor shares with its views.
        """
        self.calls: list[Call] = []
        self.objections: list[str] = []
        self.types: dict[str, TensorType] = {}
        self.constants: dict[str, Tensor] = {}
        self.is_listening = True  # not while it handles tensors itself, nor once it has finished
        self._thread = threading.current_thread()
        # Tensors are kept alive, so that no id or address is used twice.
        self._traced_tensors: list[_Traced] = []
        self._module_tensor_by_address: dict[int, Tensor] = {}  # the untraced constants
        self._latest_name_by_id: dict[int, _LatestName] = {}  # of each tensor that holds data
        self._edits_by_address: Counter[int] = Counter()
        self._data_addresses: set[int] = set()
        self._constant_addresses: set[int] = set()

    def traced(self, tensor: Tensor) -> _Traced:
        """Return a tensor with the same memory, whose operations come to this recorder."""
        if isinstance(tensor, _Traced):
            return tensor
        traced = tensor.as_subclass(_Traced)
        traced.recorder = self
        self._traced_tensors.append(traced)
        return traced

    def finish(self) -> None:
        """Turn the traced tensors into ordinary ones, as the module or a hook may keep some."""
        self.is_listening = False
        for traced in self._traced_tensors:
            with suppress(RuntimeError):  # TorchScript still holds it; it computes as any other
                torch.utils.swap_tensors(traced, _untraced(traced))
        self._traced_tensors.clear()

    def name_dependent(self, tensor: _Traced) -> str:
        """Give a new name to an input, or to a tensor computed from one, and return the name.

        The name is kept with the count of edits to the tensor's memory, so that a
        later edit through a view is noticed.
        """
        name, address = self._new_name(tensor), _address(tensor)
        self._latest_name_by_id[id(tensor)] = _LatestName(name, self._edits_by_address[address])
        if address not in self._constant_addresses:  # `expand_as` gives a view of a constant
            self._data_addresses.add(address)
        return name

    def _new_name(self, tensor: Tensor) -> str:
        """Return an unused name, under which a tensor's shape, dtype and device are noted."""
        name = f"v{len(self.types)}"
        self.types[name] = TensorType(tuple(tensor.shape), tensor.dtype, tensor.device)
        return name

    def depends_on_inputs(self, nest: Nest) -> bool:
        """Return whether any tensor in a nest comes from the inputs, or shares memory with one."""
        return any(
            id(tensor) in self._latest_name_by_id or _address(tensor) in self._data_addresses
            for tensor in _tensors_in(nest)
        )

    def value_of(self, argument: object) -> object:
        """Return the Value that stands for a tensor, and any other argument as it is.

        A tensor computed from the inputs has its latest name kept, with the count of
        edits to its memory by then. An objection is a reason to give up the recording.
        """
        if not isinstance(argument, Tensor):
            return argument
        latest = self._latest_name_by_id.get(id(argument))
        if latest is None:
            return self._constant(argument)
        if latest.edit_count != self._edits_by_address[_address(argument)]:
            self.objections.append("it edits a tensor in place through a view")
        return Value(latest.name)

    def _constant(self, tensor: Tensor) -> Value:
        """Keep a tensor that was not computed from the data, and return what stands for it.

        An objection is a reason to give up the recording. The module's tensors are those
        that it held before this call.
        """
        if self.depends_on_inputs(tensor):
            self.objections.append("it edits a tensor through a view, or reads one out of sight")
        if type(tensor) not in (Tensor, torch.nn.Parameter, _Traced):
            self.objections.append(f"it uses a tensor of the class {type(tensor).__name__}")
        name, address = self._new_name(tensor), _address(tensor)
        self._constant_addresses.add(address)
        if not isinstance(tensor, _Traced):
            self._module_tensor_by_address[address] = tensor
        if isinstance(tensor, torch.nn.Parameter):
            # A borrowed module's parameters go back to their own device; their values must stay.
            self.constants[name] = tensor.data
        else:
            # A copy, as the module may edit a constant after this use.
            self.constants[name] = _untraced(tensor).clone()
        return Value(name)

    def run(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation on traced tensors, and record it if any comes from the inputs.

        Nothing is recorded of a mere question, such as a shape, nor once there is an objection:
        a reason to give up the recording. The recorder does not listen to its own operations.
        """
        if threading.current_thread() is not self._thread:
            self.objections.append("it computes in another thread")
        is_question = operations.name_of(operation) in operations.HARMLESS_QUESTIONS
        if is_question or not self.is_listening or self.objections:
            return _run_unseen(operation, args, kwargs)
        self.is_listening = False
        try:
            if self.depends_on_inputs([args, kwargs]):
                return self._run_on_data(operation, args, kwargs)
            if schema_of(operation).is_mutable:  # a view of this constant may have been named
                self._edits_by_address.update(_address(target) for target in _tensors_in(args[:1]))
            return self.traced_results(_run_unseen(operation, args, kwargs), [args, kwargs])
        finally:
            self.is_listening = True

    def traced_results(self, results: Nest, arguments: Nest) -> Nest:
        """Trace the constants that a call made, as the module may go on to write data into them.

        A view of one of the module's own tensors stays as it is.
        """
        tensors = _tensors_in(arguments)
        module_addresses = {
            _address(tensor) for tensor in tensors if not isinstance(tensor, _Traced)
        }

        def traced_if_new(result: Any) -> Any:
            """Trace a dense tensor that the call made, but not a view of the module's own."""
            is_dense = type(result) is Tensor and result.layout == torch.strided
            return (
                self.traced(result)
                if is_dense and _address(result) not in module_addresses
                else result
            )

        return _map_results(traced_if_new, results)

    def _run_on_data(
        self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run and record an operation that reads data, or object if it could not be replayed."""
        arguments = operations.arguments_by_name(operation, args, kwargs)
        recorded_arguments = map_arrays(self.value_of, arguments)
        results = _run_unseen(operation, args, kwargs)
        flat_results = list(leaves(results))
        if not flat_results or not all(isinstance(part, Tensor) for part in flat_results):
            self.objections.append(f"it reads data in Python ({operation})")
            return results
        if schema_of(operation).is_mutable:
            self._note_write(args[0])
            operation = operations.out_of_place(operation)
        if not operations.can_replay(operation, arguments):
            self.objections.append(f"it uses {operation} in a way that cannot be replayed")
            return results
        results = _map_results(self.traced, results)
        output_names = tuple(self.name_dependent(tensor) for tensor in leaves(results))
        self.calls.append(Call(operation, recorded_arguments, output_names))
        return results

    def _note_write(self, target: Tensor) -> None:
        """Note an edit in place, which leaves the other views of its target out of date.

        The target now depends on the inputs. If it is one of the module's own tensors, that is
        an objection: a reason to give up the recording.
        """
        address = _address(target)
        self._edits_by_address[address] += 1
        self._data_addresses.add(address)
        if address in self._module_tensor_by_address:
            self.objections.append("it writes data into a tensor that it was not seen to make")


class _Watcher(TorchFunctionMode):
    """Sees Python's calls of PyTorch, among them ways to the data that are no operation."""

    def __init__(self, recorder: _Recorder) -> None:
        """Watch Python's calls of PyTorch, and tell the recorder of any that read the inputs."""
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Make a call, and object if it let Python see data in any way that was not recorded."""
        recorder, kwargs = self._recorder, kwargs or {}
        name = _python_name(function)
        if not recorder.is_listening or name in operations.HARMLESS_QUESTIONS:
            return function(*args, **kwargs)
        if not recorder.depends_on_inputs([args, kwargs]):
            if name in operations.CONVERSIONS:
                args = (_untraced(args[0]), *args[1:])
            return recorder.traced_results(function(*args, **kwargs), [args, kwargs])
        objection = f"it reads data in Python ({name})"
        try:
            results = function(*args, **kwargs)
        except Exception:
            recorder.objections.append(objection)
            raise
        flat_results = [part for part in leaves(results) if part is not None]
        was_recorded = bool(flat_results) and all(
            recorder.depends_on_inputs(part) for part in flat_results
        )
        # The recorder judges ATen's operations itself, some of which return nothing.
        is_aten = hasattr(function, "overloadpacket")
        if name in operations.CALLBACKS or not (was_recorded or is_aten):
            recorder.objections.append(objection)
        return results


def _python_name(function: Any) -> str:
    """Return the name of a function, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def _run_unseen(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operation as on ordinary tensors. What it makes is not traced."""
    return Tensor.__torch_dispatch__(operation, (), tuple(args), kwargs)


def _untraced(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the same memory."""
    return _run_unseen(torch.ops.aten.alias.default, [tensor], {})


def _map_results(function: Callable[[Any], Any], results: Nest) -> Nest:
    """Apply a function to a call's one result, or to each of a list or tuple of them."""
    if isinstance(results, list | tuple):
        return type(results)([function(result) for result in results])
    return function(results)


def _address(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views alone."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)  # empty tensors have no memory
