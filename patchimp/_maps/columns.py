"""Give the cells of a map their columns, in the types that the store's points have."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import OWN_NAME
from patchimp._core.errors import PatchimpError, unknown
from patchimp._inputs.parts import Part, StoredValues, stored_values

Dtype: TypeAlias = Any  # of NumPy or of pandas


class ColumnOrigins(NamedTuple):
    """Where a map's cells get each of the columns that the models take."""

    constants: dict[str, StoredValues]  # by key, each as a column of one row
    axes: dict[str, str]  # "x" or "y", by key
    layers: dict[str, str]  # the key of each of the others, by the name of its layer

    @classmethod
    def of(
        cls, store: xr.Dataset, covers: Mapping[str, Part], constants: Mapping[str, Any] | None
    ) -> "ColumnOrigins":
        """Decide for each column of the models whether it is a constant, x or y, or a layer.

        A column has its own name, and the key of its variable in the store. ``axes`` has "x" or
        "y" by key, and ``layers`` has the key by the layer's name.
        """
        key_of_name = {part.channels[0]: key for key, part in covers.items() if part.is_column}
        stored_columns = {name: stored_values(store, key) for name, key in key_of_name.items()}
        constant_of_name = _checked_constants(constants, stored_columns)
        constant_of_key, axes, layers = {}, {}, {}
        for name, key in key_of_name.items():
            axis = _axis_of_column(store, key)
            if name in constant_of_name:
                constant_of_key[key] = constant_of_name[name]
            elif axis is not None:
                axes[key] = axis
            else:
                layers[name] = key
        return cls(constant_of_key, axes, layers)


@dataclass(frozen=True, eq=False)
class LayerColumn:
    """A column of the store that a map reads from the layer of its name."""

    key: str  # of its variable in the store
    dtype: Dtype
    classes: pd.Index | None
    """Its classes, if it holds categories or text."""
    raster_codes: np.ndarray | None
    """The float32 number by which a raster gives each of those classes."""

    @classmethod
    def of(cls, key: str, stored: StoredValues) -> "LayerColumn | None":
        """Describe a whole column of the store, or return None if no raster could hold it."""
        if pd.api.types.is_numeric_dtype(stored.dtype):
            return cls(key, stored.dtype, None, None)
        classes = pd.Categorical(stored).categories
        try:
            raster_codes = np.array([float(label) for label in classes], np.float32)
        except (TypeError, ValueError):
            return None
        if not pd.Index(raster_codes).is_unique:
            return None
        return cls(key, stored.dtype, classes, raster_codes)

    @property
    def is_text(self) -> bool:
        """Whether the column holds classes as plain text, and not as pandas' categories."""
        return self.classes is not None and not isinstance(self.dtype, pd.CategoricalDtype)

    def as_numbers(self, values: StoredValues) -> np.ndarray:
        """Return values of the column as a raster would hold them."""
        if self.classes is None or self.raster_codes is None:
            return pd.Series(values).to_numpy(float, na_value=np.nan)
        positions = self.classes.get_indexer(pd.Index(values))
        return np.append(self.raster_codes, np.nan)[positions]

    def from_numbers(self, numbers: np.ndarray) -> StoredValues:
        """Return a raster's (cell,) values in the type of the store's column.

        An unknown code becomes text in a column of text, and is missing among categories.
        """
        if self.classes is None or self.raster_codes is None:
            return in_dtype(numbers, self.dtype)
        positions = pd.Index(self.raster_codes).get_indexer(pd.Index(numbers))
        if not self.is_text:
            return pd.Categorical.from_codes(positions, dtype=self.dtype)
        texts = np.append(self.classes.to_numpy(object), np.nan)[positions]
        is_new_class = (positions < 0) & ~np.isnan(numbers)
        texts[is_new_class] = [f"{code:.9g}" for code in numbers[is_new_class]]
        return pd.Series(texts, dtype=self.dtype).values


def in_dtype(numbers: np.ndarray, dtype: Dtype) -> StoredValues:
    """Return floats in the type of a store's column or array, unless that would change them."""
    numpy_dtype = getattr(dtype, "numpy_dtype", dtype)
    can_be_missing = numpy_dtype is not dtype  # as in pandas' Int64
    is_missing = np.isnan(numbers) if can_be_missing else np.False_
    with np.errstate(invalid="ignore"):
        cast = numbers.astype(numpy_dtype, copy=False)
    if cast.dtype.kind != "f" and not ((cast == numbers) | is_missing).all():
        return numbers
    if can_be_missing:
        return pd.Series(cast, dtype=dtype).mask(np.isnan(numbers)).values
    return cast


def _axis_of_column(store: xr.Dataset, key: str) -> str | None:
    """Return "x" or "y" if a column holds that coordinate of the points."""
    name = store[key].attrs.get(OWN_NAME, key)
    for axis in "xy":
        is_named_so = name in (axis, store.attrs.get(f"{axis}_column"))
        if is_named_so and axis in store.variables and np.array_equal(store[key], store[axis]):
            return axis
    return None


def _checked_constants(
    constants: Mapping[str, Any] | None, columns: Mapping[str, StoredValues]
) -> dict[str, StoredValues]:
    """Check ``constants`` against the models' columns, and return each as a column of one row.

    ``columns`` has the store's values of those, by name.
    """
    if constants is None:
        return {}
    if not isinstance(constants, Mapping):
        raise PatchimpError(
            f"`constants` must map columns to values, as {{'depth': 0.15}}, not {constants!r:.80}."
        )
    for name in constants:
        if name not in columns:
            raise unknown("column of the models in `constants`", name, columns)
    return {name: _one_row(name, value, columns[name]) for name, value in constants.items()}


def _one_row(name: str, value: object, stored: StoredValues) -> StoredValues:
    """Return a constant in the type of the stored column called ``name``."""
    dtype = stored.dtype
    if pd.api.types.is_numeric_dtype(dtype):
        if not isinstance(value, Real | np.bool_) or not np.isfinite(float(value)):
            raise PatchimpError(f"The constant {name!r} must be a number, not {value!r:.80}.")
        return in_dtype(np.array([value], float), dtype)
    if isinstance(dtype, pd.CategoricalDtype) and value not in list(dtype.categories):
        raise unknown(f"class of {name!r}", value, dtype.categories)
    try:
        return pd.Series([value], dtype=dtype).values
    except (TypeError, ValueError) as error:
        raise PatchimpError(
            f"The constant {name!r} must be like {pd.Series(stored).iloc[0]!r}, not {value!r:.80}."
        ) from error
