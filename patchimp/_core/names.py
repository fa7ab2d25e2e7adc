"""Keep names apart."""

from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any


def repeated(names: Any) -> list[str]:
    """The names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


def free_name(name: str, taken: Collection[Hashable]) -> str:
    """The name with as many trailing underscores as make it new."""
    name += "_"
    return free_name(name, taken) if name in taken else name
