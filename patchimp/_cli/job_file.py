"""The job file: a TOML form of the Python arguments."""

import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from patchimp._core.errors import PatchimpError, unknown
from patchimp._methods import METHODS

_Rows = dict[str, Any] | list[bool] | list[int]
_Statistic = float | list[float] | dict[str, float]


class _Section(BaseModel):
    """Only types are checked here; values are checked by the functions that take them."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return given

    def given(self, *without: str) -> dict[str, Any]:
        """The keys that the file sets, so that defaults stand only in the Python functions."""
        return {name: getattr(self, name) for name in self.model_fields_set - set(without)}


class InputsSection(_Section):
    parts: list[int | str] | dict[str, int | str] | None = None
    channels: list[str] | None = None
    layout: str | None = None
    mean: _Statistic | None = None
    std: _Statistic | None = None
    fill: _Statistic | None = None
    feature_dims: dict[str, str] | None = None


class ModelSection(_Section):
    load: str
    trust: bool = False
    inputs: InputsSection | str | None = None
    output: int | str | list[int | str] | None = None
    transform: str | None = None
    clip: list[float] | None = None
    classes: list[Any] | None = None
    train: _Rows | None = None
    rows: _Rows | None = None
    expected: str | list[Any] | None = None
    family: str | None = None
    ensemble_weight: float | None = None
    device: str | None = None
    predict_kwargs: dict[str, Any] | None = None


class CommonKeys(_Section):
    data: str
    out: str
    models: dict[str, ModelSection] = Field(min_length=1)
    target: str | list[str] | None = None
    rows: _Rows | None = None
    features: str | list[str] | None = None
    groups: dict[str, str | list[str]] | None = None
    batch_size: int | None = None
    accelerate: bool | Literal["always"] | None = None
    overwrite: bool = False
    trust: bool = False


class JobFile(CommonKeys):
    weights: str | None = None


class MapFile(CommonKeys):
    rasters: str | list[str] | dict[str, str | list[str]]
    geotiffs: str | None = None
    constants: dict[str, Any] | None = None
    time: Any = None
    bounds: list[float] | None = None
    step: int | None = None


def _section(method: Any) -> Any:
    """A method's keys. The method itself checks all but the plainest of their values."""
    hints = {own.name: get_type_hints(method)[own.name] for own in fields(method)}
    types = {name: hint if hint in (int, bool) else Any for name, hint in hints.items()}
    keys: dict[str, Any] = {name: (kind, None) for name, kind in types.items()}
    return create_model("MethodSection", __base__=_Section, **keys) | None, None


_SECTIONS: dict[str, Any] = {name: _section(method) for name, method in METHODS.items()}
_Kind = TypeVar("_Kind", bound=CommonKeys)


def read_job(path: Path, kind: type[_Kind]) -> _Kind:
    with_methods = create_model(kind.__name__, __base__=kind, **_SECTIONS)
    try:
        return with_methods.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise PatchimpError(
            f"{path} is not TOML in UTF-8: {error}. Put text in quotes, and a Windows path in "
            "single quotes."
        ) from error
    except ValidationError as error:
        raise PatchimpError("\n".join([f"In {path}:", *_problems(error)])) from error


def _problems(error: ValidationError) -> list[str]:
    """One line for each key, where pydantic has one for each type that the key might have had."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        steps = [step for step in map(str, problem["loc"]) if not _names_a_type(step)]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            message = "This key is required."
        elif problem["type"] != "value_error":
            message = f"{message}, not {problem['input']!r:.60}."
        lines.setdefault(".".join(steps), message)
    return [f"  {key}: {message}" if key else f"  {message}" for key, message in lines.items()]


def _names_a_type(step: str) -> bool:
    return "[" in step or step in ("str", "int", "float", "bool") or step.endswith("Section")
