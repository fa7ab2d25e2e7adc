"""Let fits share a process's threads only where they cannot disturb each other.

A training loop usually seeds a generator that the whole process shares, and two such loops at once
would draw each other's numbers. So the first fits of unknown code run alone, and are watched.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from patchimp._models.adapters.composite import nested

# Fits a model, and returns it with a function that gives its predictions.
Fitted = Callable[[], tuple[Any, Callable[[], np.ndarray]]]

_ALONE = threading.Lock()


class Turns:
    """For the fits of one model, in one process."""

    def __init__(self, are_safe: bool) -> None:
        self._are_safe: bool | None = are_safe or None  # None until two fits have differed
        self._first: tuple[Callable[[], np.ndarray], np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, (self._are_safe,)

    def run(self, fitted: Fitted, seed: int) -> np.ndarray:
        if not self._are_safe:
            with _ALONE:
                if not self._are_safe:
                    return self._watched(fitted, seed)
        return fitted()[1]()

    def _watched(self, fitted: Fitted, seed: int) -> np.ndarray:
        with _seeded(seed):
            before = _states()
            predictor, predict = fitted()
            predicted = predict()
            if _states() != before or needs_turns(predictor):
                self._are_safe, self._first = False, None
            elif self._first is not None and not np.array_equal(predicted, self._first[1]):
                # If the first fit's predictions have changed, every fit trains the same object.
                (again, first), self._first = self._first, None
                self._are_safe = np.array_equal(again(), first)
            elif self._are_safe is None and self._first is None:
                self._first = predict, predicted
        return predicted


def needs_turns(predictor: Any) -> bool:
    """Whether its library draws from a shared generator that cannot be watched."""
    packages = {base.__module__.partition(".")[0] for base in type(predictor).__mro__}
    return bool(packages & {"torch", "keras"}) or any(
        type(own).__module__.startswith("sklearn.svm") or getattr(own, "solver", "") == "liblinear"
        for own in nested(predictor)
    )


def _generators() -> list[tuple[Callable[..., Any], ...]]:
    """How to seed, read and restore each of the process's generators."""
    found: list[tuple[Callable[..., Any], ...]] = [
        (random.seed, random.getstate, random.setstate),
        (np.random.seed, np.random.get_state, np.random.set_state),
    ]
    if torch := sys.modules.get("torch"):
        own = torch.default_generator
        found.append((own.manual_seed, own.get_state, own.set_state))
    return found


def _states() -> list[Any]:
    def plain(state: Any) -> Any:
        return list(map(plain, state)) if isinstance(state, tuple) else np.asarray(state).tolist()

    return [plain(read()) for _, read, _ in _generators()]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """So that a fit that seeds nothing repeats too, and the user's own numbers are not moved."""
    saved = [(start, restore, read()) for start, read, restore in _generators()]
    try:
        for start, *_ in saved:
            start(seed)
        yield
    finally:
        for _, restore, state in saved:
            restore(state)
