"""The job file: a TOML form of the Python arguments."""

import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from patchimp._core.errors import PatchimpError, unknown
from patchimp._methods import METHODS, Method

_Rows = dict[str, Any] | list[bool] | list[int]
_Statistic = float | list[float] | dict[str, float]


class _Section(BaseModel):
    """Only types are checked here; values are checked by the functions that take them."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, section: object) -> object:
        """Refuse an unknown key with the nearest known one, which pydantic would not name."""
        if isinstance(section, dict):
            for key in section:
                if key not in cls.model_fields:
                    raise unknown("key", key, cls.model_fields)
        return section

    def given_values(self, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the values that this section of the job file sets, but for the keys ``without``.

        Keys that it omits are left out, so that defaults stand only in the functions.
        """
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
    before: Any = None  # paths like those of `rasters`, or a date
    geotiffs: str | None = None
    applicability: bool | dict[str, float] | None = None
    constants: dict[str, Any] | None = None
    time: Any = None
    bounds: list[float] | None = None
    step: int | None = None
    mask: str | None = None
    zones: str | None = None


def _method_section(method: type[Method]) -> type[_Section]:
    """Make the section of a method's settings. The method checks all but numbers and flags."""
    hints = get_type_hints(method)
    type_and_default_by_key: dict[str, Any] = {}
    for setting in fields(method):
        hint = hints[setting.name]
        type_and_default_by_key[setting.name] = (
            hint if hint in (int, int | None, bool) else Any,
            None,
        )
    return create_model("MethodSection", __base__=_Section, **type_and_default_by_key)


_METHOD_SECTIONS: dict[str, Any] = {
    name: (_method_section(method) | None, None) for name, method in METHODS.items()
}
_FileType = TypeVar("_FileType", bound=CommonKeys)


def read_job(path: Path, file_type: type[_FileType]) -> _FileType:
    """Read and check a job file, which has the keys of its type and may have a method's section."""
    type_with_methods = create_model(file_type.__name__, __base__=file_type, **_METHOD_SECTIONS)
    try:
        return type_with_methods.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise PatchimpError(
            f"{path} is not TOML in UTF-8: {error}. Put text in quotes, and a Windows path in "
            "single quotes."
        ) from error
    except ValidationError as error:
        raise PatchimpError("\n".join([f"In {path}:", *_problems(error)])) from error


def _problems(error: ValidationError) -> list[str]:
    """Describe each faulty key in one line, by the first of pydantic's faults for that key."""
    message_by_key: dict[str, str] = {}
    for problem in error.errors():
        key_path = [entry for entry in map(str, problem["loc"]) if not _names_a_type(entry)]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            message = "This key is required."
        elif problem["type"] != "value_error":
            message = f"{message}, not {problem['input']!r:.60}."
        message_by_key.setdefault(".".join(key_path), message)
    return [
        f"  {key}: {message}" if key else f"  {message}" for key, message in message_by_key.items()
    ]


def _names_a_type(entry: str) -> bool:
    """Tell whether an entry of pydantic's path to a fault names a type that it tried, not a key."""
    return "[" in entry or entry in ("str", "int", "float", "bool") or entry.endswith("Section")
