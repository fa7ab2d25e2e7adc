"""Join ATen calls into one, which PyTorch's interpreter runs without the GIL.

Threads that come back to Python after every operation spend their time queuing for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from patchimp._routes.first_layer.graph import Function
from patchimp._routes.first_layer.torch.graph import PerRow
from patchimp._routes.first_layer.torch.record import Call, Value

# In the order of their numbers, by which the interpreter knows them.
_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


def scripted(
    calls: Sequence[Call], inputs: Sequence[str], outputs: Sequence[str]
) -> Function | None:
    """A function of the inputs, for any number of rows; None if the interpreter lacks a call."""
    script = _Script(inputs)
    try:
        for call in calls:
            script.add(call)
    except RuntimeError:  # Python lets a number stand for a tensor in more places
        return None
    return script.finished(outputs)


class _Script:
    def __init__(self, inputs: Sequence[str]) -> None:
        self._graph = graph = torch._C.Graph()
        self._values = {name: graph.addInput() for name in inputs}
        self._rows = graph.insert("aten::size", [self._values[inputs[0]], graph.insertConstant(0)])
        self._weights: list[Tensor] = []  # passed as inputs, since packed ones cannot be constants

    def add(self, call: Call) -> None:
        schema = call.operation._schema
        given = [self._value(call.arguments[each.name], each.type) for each in schema.arguments]
        node = self._node(schema.name, given, [each.type for each in schema.returns])
        if node.schema() == "(no schema)":
            raise RuntimeError(schema)
        if isinstance(schema.returns[0].type, torch.ListType):
            kinds = [torch.TensorType.get()] * len(call.outputs)
            node = self._node("prim::ListUnpack", [node.output()], kinds)
        self._values.update(zip(call.outputs, node.outputs(), strict=True))

    def finished(self, outputs: Sequence[str]) -> Function:
        made = [self._values[name] for name in outputs]
        results = self._node("prim::ListConstruct", made, [torch.ListType.ofTensors()])
        self._graph.registerOutput(results.output())
        function, weights = torch._C._create_function_from_graph("run", self._graph), self._weights
        return lambda *tensors: function(*tensors, *weights)

    def _value(self, argument: Any, kind: Any) -> Any:
        graph = self._graph
        if isinstance(argument, Value):
            return self._values[argument.name]
        if isinstance(argument, Tensor):
            self._weights.append(argument)
            return graph.addInput()
        if isinstance(argument, PerRow):
            return graph.insert("aten::mul", [self._rows, graph.insertConstant(argument.times)])
        if isinstance(argument, list | tuple):
            kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
            items = [self._value(item, kind.getElementType()) for item in argument]
            return self._node("prim::ListConstruct", items, [kind]).output()
        is_format = isinstance(argument, torch.memory_format)
        return graph.insertConstant(_FORMATS.index(argument) if is_format else argument)

    def _node(self, name: str, inputs: list[Any], kinds: list[Any]) -> Any:
        node = self._graph.insertNode(self._graph.create(name, inputs, len(kinds)))
        for output, kind in zip(node.outputs(), kinds, strict=True):
            output.setType(kind)
        return node
