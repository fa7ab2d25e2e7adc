"""Errors and warnings, and the wording they share."""

import difflib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class PatchimpError(ValueError):
    """A fault in the arguments, the data or the model, with a message on how to put it right."""

    __module__ = "patchimp"


class PatchimpWarning(UserWarning):
    """A warning of something that changes how the result should be read."""

    __module__ = "patchimp"


def warn(message: str) -> None:
    """Warn, pointing at the caller's own line however deep in the package we are."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("patchimp."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PatchimpWarning, stacklevel=level)


def listing(items: Iterable[Any], most: int = 8) -> str:
    """Quote the first few items for a message.

    >>> listing(["a", "b", "c"], most=2)
    "'a', 'b' and 1 more"
    """
    values = [item.item() if hasattr(item, "item") else item for item in items]
    return joined(values, most, repr)


def joined(items: Sequence[Any], most: int = 40, spell: Callable[[Any], str] = str) -> str:
    """The first items, and how many more there are."""
    shown = ", ".join(map(spell, items[:most]))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def unknown(kind: str, name: object, valid: Iterable[Any]) -> PatchimpError:
    """The error for a name that is not among the valid ones, with the nearest of them.

    >>> print(unknown("metric", "RSME", ["rmse", "mae"]))
    Unknown metric 'RSME'. Did you mean 'rmse'? Choose from 'rmse', 'mae'.
    """
    choices = list(valid)
    folded = {str(choice).casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" Did you mean {listing([folded[close[0]]])}?" if close else ""
    options = f"Choose from {listing(choices, 20)}." if choices else "There are none."
    return PatchimpError(f"Unknown {kind} {listing([name])}.{hint} {options}")


def checks_options(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Have a function name the nearest of its options when it is given an unknown one."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*arguments: _P.args, **options: _P.kwargs) -> _R:
        for name in options:
            if name not in names:
                raise unknown("option", name, names[2:])
        return function(*arguments, **options)

    return checked


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """Check an argument that counts something."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        span = f"of {least} or more" if most is None else f"from {least} to {most:,}"
        raise PatchimpError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PatchimpError(
            f"{purpose} needs {module}, which could not be imported ({error}). Install it with "
            f'`pip install ".[{extra}]"` in the patchimp folder, the extra patchimp[{extra}].'
        ) from error
