"""Say where an option belongs, when a call is given one that is a method's."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import ParamSpec, TypeVar

from patchimp._core.errors import PatchimpError, checks_options
from patchimp._methods import METHODS

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def checks_call_options(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Have a function that takes a `method` explain any option that is not its own."""
    signature = inspect.signature(function)
    with_spelling_checked = checks_options(function)

    @functools.wraps(function)
    def checked(*arguments: Parameters.args, **options: Parameters.kwargs) -> Returned:
        for name in options.keys() - signature.parameters.keys():
            arguments_by_name = signature.bind_partial(*arguments).arguments | options
            chosen_method = arguments_by_name.get("method", signature.parameters["method"].default)
            _refuse_setting_of_a_method(name, options[name], chosen_method)
        return with_spelling_checked(*arguments, **options)

    return checked


def _refuse_setting_of_a_method(name: str, value: object, chosen_method: object) -> None:
    """Refuse an option that is a method's setting, and show how to give it to that method.

    The method shown is the call's own if that has the setting.
    """
    classes_with_setting = [
        method for method in METHODS.values() if name in {field.name for field in fields(method)}
    ]
    if not classes_with_setting:
        return
    class_to_show = (
        type(chosen_method)
        if type(chosen_method) in classes_with_setting
        else classes_with_setting[0]
    )
    shown_value = repr(value) if isinstance(value, int | float | str) else "..."
    raise PatchimpError(
        f"`{name}` is a setting of the method, and not of the call. Pass "
        f"method=pi.{class_to_show.__name__}({name}={shown_value})."
    )
