"""A method is a frozen value: the user's settings for one kind of question."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import whole_number
from patchimp._methods.question import Question, Study

MOST_DRAWS = 10_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Method:
    def __post_init__(self) -> None:
        for name, least, most in (("draws", 1, MOST_DRAWS), ("seed", 0, None)):
            if hasattr(self, name):
                self._set(name, whole_number(name, getattr(self, name), least, most))

    @property
    def needs_target(self) -> bool:
        return True

    def question(self, study: Study) -> Question:
        """What this method asks of one call's models and data."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The arguments as plain values; an array stands as its hash."""
        arguments = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        return {"method": type(self).__name__.lower(), **arguments}

    def describe(self, ranked_by: str | None) -> str:
        """The method in one line."""
        draws = getattr(self, "draws", 0)
        words = [self._what(), f"{draws} draw{'s' * (draws > 1)}" if draws else None]
        return ", ".join(filter(None, [*words, ranked_by and f"ranked by {ranked_by}"]))

    def __str__(self) -> str:
        metric = getattr(self, "metric", None)
        return self.describe(None if metric == "auto" else _plain(metric))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Method) or self.settings() != other.settings():
            return False
        return all(own == vars(other)[name] for name, own in vars(self).items() if callable(own))

    def __hash__(self) -> int:
        return hash(str(self))

    def _what(self) -> str:
        return type(self).__name__.lower()

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: list(rings) for name, rings in value.items()}
    if callable(value):
        return getattr(value, "__name__", None) or type(value).__name__
    if np.ndim(value):
        hashes = pd.util.hash_pandas_object(pd.Series(np.ravel(value)), index=False)
        return f"array {hashlib.blake2b(hashes.to_numpy().tobytes(), digest_size=8).hexdigest()}"
    return value.item() if isinstance(value, np.generic) else value
