"""An array by model and point that holds only each model's own points, and reads as NaN elsewhere.

Under five folds, four fifths of such an array would be NaN. xarray takes this for a NumPy array,
through NumPy's protocols for array-like classes. Any calculation on it gives a plain array.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike


class FoldArray(NDArrayOperatorsMixin):
    """Its axes are (model, feature, ...), with the points along a later one."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, point_axis: int, points: Sequence[np.ndarray]
    ) -> None:
        """Make room for a (model, feature, ...) array at only each model's own ``points``.

        ``points`` has an array for each model, of its positions along ``point_axis``.
        """
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), prod(shape)
        self._point_axis_in_a_model = point_axis - 1
        self._points_by_model = points
        self._values_by_model = []
        for points_of_model in points:
            shape_for_model = list(shape[1:])
            shape_for_model[self._point_axis_in_a_model] = len(points_of_model)
            self._values_by_model.append(np.empty(shape_for_model, dtype))

    @property
    def nbytes(self) -> int:
        """The memory that its values take."""
        return sum(values.nbytes for values in self._values_by_model)

    def put(self, models: slice, features: slice, values: np.ndarray) -> None:
        """Keep the part of a region's values, which are at all points, that is each model's own."""
        for model, at_all_points in zip(range(len(self))[models], values, strict=True):
            self._values_by_model[model][features] = at_all_points.take(
                self._points_by_model[model], self._point_axis_in_a_model
            )

    def _dense(self, models: slice = slice(None), features: slice = slice(None)) -> np.ndarray:
        """Return some models and features as a plain array, with NaN at other models' points."""
        model_numbers, feature_numbers = range(len(self))[models], range(self.shape[1])[features]
        shape = len(model_numbers), len(feature_numbers), *self.shape[2:]
        filled = np.full(shape, np.nan, self.dtype)
        for at_all_points, model in zip(filled, model_numbers, strict=True):
            before_points = (slice(None),) * self._point_axis_in_a_model
            at_all_points[*before_points, self._points_by_model[model]] = self._values_by_model[
                model
            ][features]
        return filled

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"FoldArray(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Any:
        """Index it as NumPy would. Only the models and features that are asked for are filled."""
        key = list(key) if isinstance(key, tuple) else [key]
        region = []  # a slice of the models, and then perhaps one of the features
        for axis, index in enumerate(key[:2]):
            if isinstance(index, slice):
                region.append(index)
                key[axis] = slice(None)
            elif isinstance(index, int | np.integer) and not isinstance(index, bool):
                position = range(self.shape[axis])[index]
                region.append(slice(position, position + 1))
                key[axis] = 0
            else:
                break
        return self._dense(*region)[tuple(key)]

    def __setitem__(self, key: Any, values: ArrayLike) -> None:
        """Set values anywhere. From then on it holds every point for every model."""
        dense = self._dense()
        dense[key] = values
        self._values_by_model = list(dense)
        self._points_by_model = [np.arange(self.shape[1 + self._point_axis_in_a_model])] * len(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._dense(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Apply a NumPy ufunc to plain copies, which have NaN at the points that are not held."""
        # In `array += 1`, Python then binds the name to the plain result.
        if any(isinstance(out, FoldArray) for out in options.get("out", ())):
            del options["out"]
        return getattr(ufunc, method)(*_plain(inputs), **_plain(options))

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any], kwargs: Mapping
    ) -> Any:
        """Call a NumPy function with a plain array in place of each `FoldArray`."""
        return function(*_plain(args), **_plain(kwargs))

    def __getattr__(self, name: str) -> Any:
        """Lend it the public methods of a NumPy array, such as `transpose` and `astype`."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if not callable(getattr(np.ndarray, name)):
            return getattr(self._dense(), name)
        return lambda *args, **kwargs: getattr(self._dense(), name)(*args, **kwargs)


def _plain(arguments: Any) -> Any:
    """Replace each `FoldArray` among a function's arguments by a plain array."""
    if isinstance(arguments, FoldArray):
        return np.asarray(arguments)
    if isinstance(arguments, dict):
        return {name: _plain(argument) for name, argument in arguments.items()}
    if type(arguments) in (list, tuple):
        return type(arguments)(map(_plain, arguments))
    return arguments
