"""A method is a frozen value: the user's settings for one kind of question."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from patchimp._core.errors import whole_number
from patchimp._methods.question import Question
from patchimp._methods.study import Study

MOST_DRAWS = 10_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Method:
    """The base of every method. It checks ``draws`` and ``seed``, where a method has them."""

    def __post_init__(self) -> None:
        """Check ``draws`` and ``seed``, if the method has them."""
        settings = vars(self)
        # None is valid only where it is the default, and there the method chooses the number.
        chooses_draws = settings.get("draws") is None and getattr(type(self), "draws", None) is None
        if not chooses_draws:
            self._set("draws", whole_number("draws", settings["draws"], 1, MOST_DRAWS))
        if "seed" in settings:
            self._set("seed", whole_number("seed", settings["seed"], 0))

    @property
    def needs_target(self) -> bool:
        return True

    def question(self, study: Study) -> Question:
        """Return what this method asks of one call's models and data."""
        raise NotImplementedError

    def settings(self) -> dict[str, object]:
        """Return the method's name and arguments as plain values. An array stands as its hash."""
        plain_arguments = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        return {"method": type(self).__name__.lower(), **plain_arguments}

    def describe(self, ranked_by: str | None) -> str:
        """Describe the method in one line, with the metric that ranks the features if given."""
        phrases = [self._title()]
        draws = getattr(self, "draws", None)
        if draws:
            phrases.append("1 draw" if draws == 1 else f"{draws} draws")
        if ranked_by:
            phrases.append(f"ranked by {ranked_by}")
        return ", ".join(phrases)

    def __str__(self) -> str:
        metric = getattr(self, "metric", None)
        return self.describe(None if metric in (None, "auto") else str(_plain(metric)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Method) or self.settings() != other.settings():
            return False
        # The settings know a function only by its name.
        functions = {name: value for name, value in vars(self).items() if callable(value)}
        return all(function == vars(other)[name] for name, function in functions.items())

    def __hash__(self) -> int:
        """Hash its one-line description, which equal methods share, and not all its settings."""
        return hash(str(self))

    def _title(self) -> str:
        """Return the words that begin the method's description."""
        return type(self).__name__.lower()

    def _set(self, name: str, value: object) -> None:
        """Replace a setting with its checked form, which a frozen dataclass would refuse."""
        object.__setattr__(self, name, value)


def _plain(setting: object) -> object:
    """Return a setting as JSON can hold it: a function as its name, and an array as its hash."""
    if isinstance(setting, Mapping):
        return {name: list(ring_numbers) for name, ring_numbers in setting.items()}
    if callable(setting):
        return getattr(setting, "__name__", None) or type(setting).__name__
    if pd.api.types.is_list_like(setting):
        elements = pd.Series(np.ravel(np.asarray(setting)))
        element_hashes = pd.util.hash_pandas_object(elements, index=False).to_numpy()
        return f"array {hashlib.blake2b(element_hashes.tobytes(), digest_size=8).hexdigest()}"
    return setting.item() if isinstance(setting, np.generic) else setting
