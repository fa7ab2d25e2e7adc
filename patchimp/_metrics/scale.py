"""Between the space a model predicts in and the target's own units."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from patchimp._core.errors import PatchimpError, unknown

Function: TypeAlias = Callable[[np.ndarray], Any]
Transform: TypeAlias = str | tuple[Function, Function] | None

_PAIRS: dict[str, tuple[Function, Function]] = {
    "log1p": (np.log1p, np.expm1),
    "log": (np.log, np.exp),
    "sqrt": (np.sqrt, np.square),
}
_OF_CLASSES = ("logits", "scores")
ANY_SCALE = ("scores", "custom")  # models can share these names, and not their units
_UNLIKE = 5  # the ratio of two models' spreads at which one drowns the other
_ENOUGH_FOR_A_SPREAD = 10


@dataclass(frozen=True)
class Scale:
    """A model's ``transform`` and ``clip``. Arrays have their outputs on the last axis."""

    transform: Transform = None
    clip: tuple[float | None, float | None] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.transform, str):
            if self.transform not in (*_PAIRS, *_OF_CLASSES):
                raise unknown("transform", self.transform, [*_PAIRS, *_OF_CLASSES])
        elif self.transform is not None and not _is_pair_of_functions(self.transform):
            raise PatchimpError(
                f"`transform` must be a name such as 'log1p' or a (forward, inverse) pair of "
                f"functions, not {self.transform!r}."
            )
        if self.clip is not None:
            object.__setattr__(self, "clip", _checked_clip(self.clip))

    @property
    def name(self) -> str | None:
        """The transform's name; ``"custom"`` for a pair of functions."""
        named = self.transform is None or isinstance(self.transform, str)
        return self.transform if named else "custom"  # type: ignore[return-value]

    @property
    def of_classes(self) -> bool:
        """Whether it says that outputs are for classes, and may be any number."""
        return self.transform in _OF_CLASSES

    def forward(self, observed: np.ndarray) -> np.ndarray:
        """A continuous target in the model's space."""
        return self._apply(0, observed)

    def inverse(self, predicted: np.ndarray) -> np.ndarray:
        """The model's output in the target's units, or as probabilities, before clipping."""
        if self.transform != "logits":
            return self._apply(1, predicted)
        from scipy.special import expit

        return expit(predicted)

    def to_float(self, predicted: np.ndarray, of_classes: bool) -> np.ndarray:
        """Outputs in double precision, but plain probabilities in their own, for the log loss."""
        is_plain = of_classes and self.transform is None and predicted.dtype == np.float32
        return predicted if is_plain else predicted.astype(np.float64, copy=False)

    def to_units(self, predicted: np.ndarray, exclusive: bool = False) -> np.ndarray:
        """The inverse, clipped. ``exclusive`` says that the columns are rival classes."""
        if exclusive and self.transform == "logits":
            odds = np.exp(predicted - predicted.max(axis=-1, keepdims=True))
            values = odds / odds.sum(axis=-1, keepdims=True)
        else:
            values = self.inverse(predicted)
        return values if self.clip is None else np.clip(values, *self.clip)

    def _apply(self, direction: int, values: np.ndarray) -> np.ndarray:
        if self.transform is None or self.transform == "scores":
            return values
        # Callers check for non-finite values, and can name the rows.
        with np.errstate(all="ignore"):
            if isinstance(self.transform, str):
                return _PAIRS[self.transform][direction](values)
            outputs = values.shape[-1]
            flat = values.flatten() if outputs == 1 else values.reshape(-1, outputs).copy()
            return np.asarray(self.transform[direction](flat), float).reshape(values.shape)


def on_unlike_scales(outputs: np.ndarray, weights: Any) -> bool:
    """Whether the mean of some (model, point, ...) outputs would follow only the widest.

    They are compared where all have a value. ``weights`` may bring them to one scale.

    >>> outputs = np.outer([1, 1000], np.arange(20))
    >>> on_unlike_scales(outputs, [1, 1]), on_unlike_scales(outputs, [1, 0.001])
    (True, False)
    """
    outputs = outputs.reshape(*outputs.shape[:2], -1)
    outputs = outputs[:, np.isfinite(outputs).all(axis=(0, 2))]
    if outputs.shape[1] < _ENOUGH_FOR_A_SPREAD:
        return False
    spreads = outputs.std(axis=1, dtype=float).sum(axis=1)
    return all(own.max() > _UNLIKE * own.min() > 0 for own in (spreads, spreads * weights))


def _is_pair_of_functions(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(callable, value))


def _checked_clip(clip: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = clip
        low, high = float(-np.inf if low is None else low), float(np.inf if high is None else high)
        if low < high and not isinstance(clip, str):
            return low, high
    raise PatchimpError(f"`clip` must be (low, high) with low below high, not {clip!r}.")
