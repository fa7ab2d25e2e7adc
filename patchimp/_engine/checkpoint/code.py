"""Hash code by what it does, so that the hash is the same in every process."""

from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from patchimp._core.arrays import digest
from patchimp._routes.runner import Runner


def code_digest(runner: Runner) -> str:
    """A hash of what a model's functions do, and those of their own modules that they call."""
    functions = runner.adapter.predictor, runner.outputs.function
    return digest(text.encode() for own in functions for text in code_of(own, set())) or "none"


def code_of(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, CodeType):
        yield repr((value.co_code, value.co_names))
        for constant in value.co_consts:
            is_set = isinstance(constant, frozenset)  # whose order differs between processes
            plain = sorted(map(repr, constant)) if is_set else [repr(constant)]
            yield from code_of(constant, seen) if isinstance(constant, CodeType) else plain
    elif isinstance(value, FunctionType) and id(value) not in seen:
        seen.add(id(value))
        yield from code_of(value.__code__, seen)
        reached = [value.__globals__.get(name) for name in value.__code__.co_names]
        with suppress(ValueError):  # a variable that has no value yet
            reached += [cell.cell_contents for cell in value.__closure__ or ()]
        for own in reached:
            if isinstance(own, FunctionType) and own.__globals__ is value.__globals__:
                yield from code_of(own, seen)
    elif inner := getattr(value, "__func__", None) or getattr(value, "func", None):
        yield from code_of(inner, seen)
    elif not hasattr(value, "get_params") and "__call__" in vars(type(value)):
        yield from code_of(type(value).__call__, seen)
