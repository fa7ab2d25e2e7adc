"""Errors and warnings, and the wording they share."""

import difflib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from types import ModuleType
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")


class PatchimpError(ValueError):
    """A fault in the arguments, the data or the model, with a message on how to put it right."""

    __module__ = "patchimp"


class PatchimpWarning(UserWarning):
    """A warning of something that changes how the result should be read."""

    __module__ = "patchimp"


def warn(message: str) -> None:
    """Warn, pointing at the user's line however deep in the package the call is made."""
    frame = inspect.currentframe()
    stack_level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("patchimp."):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, PatchimpWarning, stacklevel=stack_level)


def listing(entries: Iterable[object], most: int = 8) -> str:
    """Quote the first few entries for a message, and say how many more there are.

    >>> listing(["a", "b", "c"], most=2)
    "'a', 'b' and 1 more"
    """
    # A NumPy scalar would be spelled as np.int64(3).
    plain_entries = [entry.item() if hasattr(entry, "item") else entry for entry in entries]
    return joined(plain_entries, most, spell=repr)


def joined(entries: Sequence[object], most: int = 40, spell: Callable[[object], str] = str) -> str:
    """Join the first ``most`` entries with commas, and say how many more there are.

    ``spell`` turns an entry into its text.
    """
    shown = ", ".join(spell(entry) for entry in entries[:most])
    if len(entries) > most:
        return f"{shown} and {len(entries) - most:,} more"
    return shown


def unknown(kind: str, name: object, valid: Iterable[object]) -> PatchimpError:
    """Return the error for a name that is not among the valid ones, with the nearest of them.

    ``kind`` is the noun for what was named.

    >>> print(unknown("metric", "RSME", ["rmse", "mae"]))
    Unknown metric 'RSME'. Did you mean 'rmse'? Choose from 'rmse', 'mae'.
    """
    choices = list(valid)
    by_lower_case = {str(choice).casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), by_lower_case, n=1)
    hint = f" Did you mean {listing([by_lower_case[nearest[0]]])}?" if nearest else ""
    remedy = f"Choose from {listing(choices, most=20)}." if choices else "There are none."
    return PatchimpError(f"Unknown {kind} {listing([name])}.{hint} {remedy}")


def checks_options(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
    """Have a function of models and data name its nearest option when given an unknown one."""
    names = list(inspect.signature(function).parameters)
    option_names = names[2:]  # those after the models and the data

    @functools.wraps(function)
    def checked(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Returned:
        for name in options:
            if name not in names:
                raise unknown("option", name, option_names)
        return function(*arguments, **options)

    return checked


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return the argument called ``name`` as an int, if it is a whole number within the bounds.

    10.0 serves for 10, as R passes every number so.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    bounds = f"of {least} or more" if most is None else f"from {least} to {most:,}"
    raise PatchimpError(f"{name} must be a whole number {bounds}, not {value!r}.")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which ``extra`` of the package installs it.

    ``purpose`` names what needs it, and begins the error.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PatchimpError(
            f"{purpose} needs {module}, which could not be imported ({error}). Install it with "
            f'`pip install ".[{extra}]"` in the patchimp folder, the extra patchimp[{extra}].'
        ) from error
