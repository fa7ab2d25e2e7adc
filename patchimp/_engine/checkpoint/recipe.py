"""Hash what is too costly to try out, such as a training loop with its number of epochs."""

import dis
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain, pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._engine.checkpoint.code import code_of

# Of partial functions, methods, properties, decorators and SciPy's distributions.
_WRAPPED = ("func", "args", "keywords", "kwds", "__func__", "__self__", "fget", "__wrapped__")
_READS = re.compile(r"LOAD_\w*(GLOBALS?|DEREF|NAME)")
_RECORDING = ("append", "add", "extend", "update")


def recipe_digest(recipe: Any) -> str:
    """A hash of a value, with all the user's code and values that it reaches."""
    package = (getattr(recipe, "__module__", None) or "").partition(".")[0]
    walk = _Walk(package if isinstance(recipe, FunctionType) else None)
    return digest(text.encode(errors="replace") for text in walk(recipe)) or "none"


class _Walk:
    def __init__(self, package: str | None) -> None:
        self.package = package  # the user's own, even if it is installed
        self.seen: dict[int, Any] = {}

    def __call__(self, value: Any) -> Iterator[str]:
        if value is None or np.isscalar(value):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(self(item)) for item in value)
        elif isinstance(value, tuple):  # Python shares equal ones as it likes
            yield from chain("(", *map(self, value), ")")
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            yield from self(tuple(self._contents(value)))

    def _contents(self, value: Any) -> Iterator[Any]:
        if isinstance(value, FunctionType | type):
            yield value.__qualname__
            if self._is_own(value.__module__):
                yield from self._of_class(value) if isinstance(value, type) else self._reads(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
            return
        elif isinstance(value, Mapping | list):
            yield from value.items() if isinstance(value, Mapping) else value
        elif isinstance(value, pd.DataFrame):
            yield from value.items()
        elif hasattr(value, "get_params"):
            yield from (type(value), value.get_params(deep=False))
        elif hasattr(value, "__array__"):
            array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
            yield array.tolist() if array.dtype == object else digest([array])
        elif hasattr(value, "state_dict"):
            yield from (type(value), repr(value), value.state_dict())
        elif self._is_own(type(value).__module__) and hasattr(value, "__dict__"):
            yield from (type(value), vars(value))
        else:
            yield re.sub(r" at 0x\w+", "", repr(value), flags=re.IGNORECASE)
        if not isinstance(value, type | Mapping | pd.DataFrame):
            yield from (getattr(value, name, None) for name in _WRAPPED)

    def _of_class(self, kind: type) -> Iterator[Any]:
        yield kind.__bases__
        for name, own in sorted(vars(kind).items()):
            if isinstance(own, FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, own

    def _reads(self, function: FunctionType) -> Iterator[Any]:
        """Its code and the values that it names, but not its own logs and counters."""
        code = function.__code__
        yield tuple(code_of(code, set())), function.__defaults__, function.__kwdefaults__
        steps = list(_instructions(code))
        names = {step.argval for step in steps if isinstance(step.argval, str)}
        values = {name: own for name, own in function.__globals__.items() if name in names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                values[name] = cell.cell_contents
        read = {step.argval for step in steps if _READS.fullmatch(step.opname)}
        for name in sorted((read & values.keys()) - _written(steps, values)):
            yield (own := values[name])
            if isinstance(own, ModuleType) and self._is_own(own.__name__):
                yield [vars(own)[key] for key in sorted(names & vars(own).keys())]
        yield from (_source(step.argval) for step in steps if step.opname == "IMPORT_NAME")

    def _is_own(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in ("__main__", self.package) or package not in sys.modules:
            return True
        return not _is_installed(getattr(sys.modules[package], "__file__", None))


def _is_installed(file: str | None) -> bool:
    libraries = sysconfig.get_path("stdlib"), f"{Path(__file__).parents[2]}{os.sep}"
    return not (file and file.endswith(".py")) or "-packages" in file or file.startswith(libraries)


def _source(module: str) -> bytes | None:
    """Of one of the user's modules, which need not have been imported yet."""
    with suppress(ImportError, ValueError):
        if not _is_installed(getattr(find_spec(module.partition(".")[0]), "origin", None)):
            return Path(getattr(find_spec(module), "origin", os.devnull)).read_bytes()
    return None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _written(steps: list[dis.Instruction], values: Mapping[str, Any]) -> set[str]:
    """The names that some code assigns to, and the lists and sets that it adds to."""
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return assigned | {
        step.argval
        for step, after in pairwise(steps)
        if after.argval in _RECORDING and isinstance(values.get(str(step.argval)), list | set)
    }
