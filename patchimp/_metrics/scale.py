"""Between the space a model predicts in and the target's own units."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError, unknown

Function: TypeAlias = Callable[[np.ndarray], ArrayLike]
Transform: TypeAlias = str | tuple[Function, Function] | None  # a name, or (forward, inverse)
Clip: TypeAlias = tuple[float | None, float | None]  # (low, high)

ANY_SCALE = ("scores", "custom")  # models can share these names, and not their units

_FORWARD = {"log1p": np.log1p, "log": np.log, "sqrt": np.sqrt}
_INVERSE = {"log1p": np.expm1, "log": np.exp, "sqrt": np.square}
_TRANSFORMS_OF_CLASSES = ("logits", "scores")
_UNLIKE_RATIO = 5  # of two models' spreads, at which one drowns the other
_FEWEST_POINTS_FOR_A_SPREAD = 10


@dataclass(frozen=True)
class Scale:
    """A model's ``transform`` and ``clip``. Arrays have their outputs on the last axis."""

    transform: Transform = None
    clip: Clip | None = None

    def __post_init__(self) -> None:
        """Check the transform, and turn the bounds of ``clip`` into floats."""
        _check_transform(self.transform)
        if self.clip is not None:
            object.__setattr__(self, "clip", _checked_clip(self.clip))

    @property
    def name(self) -> str | None:
        """The transform's name; ``"custom"`` for a pair of functions."""
        if self.transform is None or isinstance(self.transform, str):
            return self.transform
        return "custom"

    @property
    def of_classes(self) -> bool:
        """Whether the transform says that outputs are for classes, and may be any number."""
        return self.transform in _TRANSFORMS_OF_CLASSES

    def forward(self, observed: np.ndarray) -> np.ndarray:
        """Return a continuous target in the model's space.

        A value outside the transform's domain becomes NaN or infinite without a warning, here and
        in `inverse`. Callers check for that, and can name the rows.
        """
        if self.transform is None or self.transform == "scores":  # suitability, taken as it is
            return observed
        with np.errstate(all="ignore"):
            if isinstance(self.transform, str):
                return _FORWARD[self.transform](observed)
            forward, _ = self.transform
            return _apply_by_row(forward, observed)

    def inverse(self, predicted: np.ndarray) -> np.ndarray:
        """Return the model's output in the target's units, or as probabilities, unclipped."""
        if self.transform is None or self.transform == "scores":  # suitability, taken as it is
            return predicted
        if self.transform == "logits":
            from scipy.special import expit

            return expit(predicted)
        with np.errstate(all="ignore"):
            if isinstance(self.transform, str):
                return _INVERSE[self.transform](predicted)
            _, inverse = self.transform
            return _apply_by_row(inverse, predicted)

    def to_float(self, predicted: np.ndarray, of_classes: bool) -> np.ndarray:
        """Return outputs in double precision, unless they are float32 probabilities.

        Those keep their type, as the log loss has to know how finely they were rounded.

        ``of_classes`` says that the target is classes, and no quantity.
        """
        are_probabilities = of_classes and self.transform is None
        if are_probabilities and predicted.dtype == np.float32:
            return predicted
        return predicted.astype(np.float64, copy=False)

    def to_units(self, predicted: np.ndarray, exclusive: bool = False) -> np.ndarray:
        """Return (..., output) predictions in the target's units or as probabilities, clipped.

        ``exclusive`` says that the outputs are rival classes, so that logits take a softmax.
        """
        if exclusive and self.transform == "logits":
            relative_probabilities = np.exp(predicted - predicted.max(axis=-1, keepdims=True))
            in_units = relative_probabilities / relative_probabilities.sum(axis=-1, keepdims=True)
        else:
            in_units = self.inverse(predicted)
        return in_units if self.clip is None else np.clip(in_units, *self.clip)


def on_unlike_scales(outputs: np.ndarray, weights: ArrayLike) -> bool:
    """Tell whether the mean of some (model, point, ...) outputs would follow only the widest.

    They are compared where all have a value. The models' ``weights`` may bring them to one scale.

    >>> outputs = np.outer([1, 1000], np.arange(20))
    >>> on_unlike_scales(outputs, [1, 1]), on_unlike_scales(outputs, [1, 0.001])
    (True, False)
    """
    by_output = outputs.reshape(*outputs.shape[:2], -1)
    all_have_a_value = np.isfinite(by_output).all(axis=(0, 2))
    if all_have_a_value.sum() < _FEWEST_POINTS_FOR_A_SPREAD:
        return False
    sds = by_output[:, all_have_a_value].std(axis=1, dtype=float).sum(axis=1)  # (model,)
    return _are_unlike(sds) and _are_unlike(sds * np.asarray(weights))


def _are_unlike(sds: np.ndarray) -> bool:
    """Tell whether the largest of some models' SDs dwarfs the smallest, unless that one is 0."""
    return bool(sds.min() > 0 and sds.max() > _UNLIKE_RATIO * sds.min())


def _apply_by_row(function: Function, array: np.ndarray) -> np.ndarray:
    """Apply the user's function to a copy of (..., output), shaped (row,) or (row, output)."""
    output_count = array.shape[-1]
    rows = array.flatten() if output_count == 1 else array.reshape(-1, output_count).copy()
    return np.asarray(function(rows), float).reshape(array.shape)


def _check_transform(transform: object) -> None:
    """Refuse a `transform` that is not None, a known name or a pair of functions."""
    if isinstance(transform, str):
        names = [*_FORWARD, *_TRANSFORMS_OF_CLASSES]
        if transform not in names:
            raise unknown("transform", transform, names)
    elif transform is not None and not _is_pair_of_functions(transform):
        raise PatchimpError(
            f"`transform` must be a name such as 'log1p' or a (forward, inverse) pair of "
            f"functions, not {transform!r}."
        )


def _is_pair_of_functions(transform: object) -> bool:
    if not isinstance(transform, tuple | list):
        return False
    return len(transform) == 2 and all(map(callable, transform))


def _checked_clip(clip: Clip) -> tuple[float, float]:
    """Return the bounds as floats, with an infinity for one that is None."""
    with suppress(TypeError, ValueError):
        low, high = clip
        low = -np.inf if low is None else float(low)
        high = np.inf if high is None else float(high)
        if low < high and not isinstance(clip, str):
            return low, high
    raise PatchimpError(f"`clip` must be (low, high) with low below high, not {clip!r}.")
