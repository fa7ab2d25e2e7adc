"""The models of a call, in any of the forms that it takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.names import repeated
from patchimp._models.adapters.base import Adapter, Predictor
from patchimp._models.model import Model

Family: TypeAlias = Sequence[Model | Predictor] | Mapping[str, Model | Predictor]
Models: TypeAlias = Model | Predictor | Family | Mapping[str, Family]


def named_models(models: Models) -> dict[str, Model]:
    """Return each of a call's models by its name, with its family if the call groups them."""
    if isinstance(models, list | tuple):
        models = {f"model_{number}": model for number, model in enumerate(models)}
    elif not isinstance(models, Mapping):
        models = {"model": models}

    named: list[tuple[str, Model]] = []
    for name, model_or_family in models.items():
        if isinstance(model_or_family, Mapping | list | tuple):
            named += _members(name, model_or_family)
        else:
            named.append((str(name), _as_model(model_or_family)))
    if not named:
        raise PatchimpError("`models` is empty. Pass one model, a list, or a mapping by name.")
    if repeated_names := repeated(name for name, _ in named):
        raise PatchimpError(
            f"Several models would be called {listing(repeated_names)}. Rename one."
        )
    return dict(named)


def _members(family_name: str, family: Family) -> list[tuple[str, Model]]:
    """Name each model of a family after the family and its own key or number."""
    if not family:
        raise PatchimpError(
            f"The family {family_name!r} is empty. Give it a model, or leave it out."
        )
    keyed = family.items() if isinstance(family, Mapping) else enumerate(family)
    return [
        (f"{family_name}_{key}", replace(_as_model(model), family=str(family_name)))
        for key, model in keyed
    ]


def _as_model(model: Model | Predictor) -> Model:
    return model if isinstance(model, Model) else Model(model)


def layout_of(data: object, models: Sequence[Model], adapters: Sequence[Adapter]) -> str:
    """Tell where the channels are, if the data is a bare 4-D array.

    It is laid out as the models take it, unless its shape says otherwise.
    """
    shape: tuple[int, ...] = getattr(data, "shape", ())
    if len(shape) != 4:
        return "channels_first"
    is_square_if_channels_first = shape[2] == shape[3]
    is_square_if_channels_last = shape[1] == shape[2]
    if is_square_if_channels_first and not is_square_if_channels_last:
        return "channels_first"
    models_with_adapters = zip(models, adapters, strict=True)
    layouts = {(model.inputs or adapter).layout for model, adapter in models_with_adapters}
    if layouts == {"channels_last"}:
        return "channels_last"
    if is_square_if_channels_last and not is_square_if_channels_first:
        raise PatchimpError(
            f"The array is shaped {shape}, as if its channels were last. If so, give the model "
            "Inputs(layout='channels_last'); or say which it is with from_arrays(..., layout=...)."
        )
    return "channels_first"
