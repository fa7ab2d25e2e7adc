"""The models of a call, in any of the forms that it takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.names import repeated
from patchimp._models.adapters.base import Adapter
from patchimp._models.model import Model


def named_models(models: Any) -> dict[str, Model]:
    if isinstance(models, list | tuple):
        models = {f"model_{number}": model for number, model in enumerate(models)}
    elif not isinstance(models, Mapping):
        models = {"model": models}
    named: list[tuple[str, Model]] = []
    for key, entry in models.items():
        if not isinstance(entry, Mapping | list | tuple):
            named.append((str(key), _as_model(entry)))
            continue
        if not entry:
            raise PatchimpError(f"The family {key!r} is empty. Give it a model, or leave it out.")
        for name, own in entry.items() if isinstance(entry, Mapping) else enumerate(entry):
            named.append((f"{key}_{name}", replace(_as_model(own), family=str(key))))
    if not named:
        raise PatchimpError("`models` is empty. Pass one model, a list, or a mapping by name.")
    if twice := repeated(name for name, _ in named):
        raise PatchimpError(f"Several models would be called {listing(twice)}. Rename one.")
    return dict(named)


def _as_model(model: Any) -> Model:
    return model if isinstance(model, Model) else Model(model)


def layout_of(data: Any, models: Sequence[Model], adapters: Sequence[Adapter]) -> str:
    """A bare 4-D array is laid out as the models take it, unless its shape says otherwise."""
    shape: tuple[int, ...] = getattr(data, "shape", ())
    if len(shape) != 4 or shape[1] != shape[2] == shape[3]:
        return "channels_first"
    layouts = {(m.inputs or own).layout for m, own in zip(models, adapters, strict=True)}
    if layouts == {"channels_last"}:
        return "channels_last"
    if shape[1] == shape[2] != shape[3]:
        raise PatchimpError(
            f"The array is shaped {shape}, as if its channels were last. If so, give the model "
            "Inputs(layout='channels_last'); or say which it is with from_arrays(..., layout=...)."
        )
    return "channels_first"
