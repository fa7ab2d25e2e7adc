"""How a band's numbers stand for values: nodata codes, a valid range and a scale."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from patchimp._core.nodata import USUAL_CODES

# No measurement is this large. GIS programs write such values for nodata, and not all say so.
LARGEST_VALUE = 3e38
# GDAL's relative tolerance for a code among floats, which may have been rounded to float32.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_ENDS_OF_16_BITS = (-32768, -32767, 32767, 65535)


class Scaling(NamedTuple):
    """The line ``value = number * scale + offset``."""

    scale: float = 1.0
    offset: float = 0.0

    @property
    def is_identity(self) -> bool:
        return self.scale == 1 and self.offset == 0

    def apply(self, numbers: np.ndarray) -> np.ndarray:
        """Turn cells' stored numbers into their values, in the same shape."""
        if self.is_identity:
            return numbers
        return numbers.astype(float) * self.scale + self.offset

    def scaled_code(self, code: float) -> tuple[float, float]:
        """Return the least and greatest value that scaling in float32 may make of a code."""
        value = code * self.scale + self.offset
        error = _ROUNDING * (abs(code * self.scale) + abs(self.offset))
        return value - error, value + error

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Return the float64 numbers behind some values. Usual nodata codes come back exactly."""
        values = values.astype(float)
        if self.is_identity or self.scale == 0:
            return values
        numbers = (values - self.offset) / self.scale
        lowest, highest = values.min(initial=np.inf), values.max(initial=-np.inf)
        for code in USUAL_CODES:
            least, most = self.scaled_code(code)
            if least <= highest and most >= lowest:
                numbers[(values >= least) & (values <= most)] = code
        return numbers


@dataclass(frozen=True)
class Coding:
    """All that turns one band's numbers into values."""

    declared_codes: tuple[float, ...] = ()
    """The nodata codes that the file or array states."""
    scaling: Scaling = Scaling()  # noqa: RUF009
    valid_range: tuple[float, float] = (-np.inf, np.inf)
    applied_scaling: Scaling = Scaling()  # noqa: RUF009
    """The file's scaling, if xarray has applied it already. The numbers are then floats."""
    added_codes: tuple[float, ...] = ()
    """Further nodata codes, which count both before and after `applied_scaling`."""
    has_inherited_codes: bool = False
    """Whether the declared codes are those of a raster that the band was computed from."""

    def with_codes(self, codes: Iterable[float]) -> "Coding":
        """Return the coding with more nodata codes, besides those that the file declares."""
        return replace(self, added_codes=(*self.added_codes, *map(float, codes)))

    def without_codes(self) -> "Coding":
        """Return the coding with no nodata codes, not even those of a raster it came from."""
        return replace(self, declared_codes=(), added_codes=(), has_inherited_codes=False)

    def decode(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Write a band's stored numbers into float32 ``out``: scaled, and NaN where missing."""
        with np.errstate(over="ignore", invalid="ignore"):
            out[...] = self.scaling.apply(numbers)
            for is_missing in self._missing_masks(numbers):
                out[is_missing] = np.nan

    def as_in_file(self, numbers: np.ndarray) -> np.ndarray:
        """Return some numbers as their file holds them, for the search for stray codes.

        ``applied_scaling`` is what xarray has already done to them, and ``scaling`` is still to do.
        """
        in_file = self.applied_scaling.undo(numbers)
        if self.scaling.offset == 0 and self.applied_scaling.offset == 0:
            return in_file
        # Packing with an offset spans the whole type, so its ends are true values. They are moved
        # inwards, where the search does not take them for codes.
        is_end = np.isin(in_file, _ENDS_OF_16_BITS)
        return np.where(is_end, in_file - 2 * np.sign(in_file), in_file)

    def values_as_in_file(self, values: np.ndarray) -> np.ndarray:
        """Undo all scaling of float32 values, giving the numbers that their file holds."""
        return self.as_in_file(self.scaling.undo(values))

    def _missing_masks(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Yield a mask for each reason why some of the numbers may be missing."""
        # Most tiles have no missing cell, which their extremes show more cheaply than a mask.
        lowest = float(np.fmin.reduce(numbers, axis=None))
        highest = float(np.fmax.reduce(numbers, axis=None))
        # Each nodata code stands for the numbers between two limits, as floats get rounded.
        code_ranges = (
            self._float_code_ranges if numbers.dtype.kind == "f" else self._whole_code_ranges
        )
        for least, most in code_ranges:
            if least <= lowest <= most:
                yield numbers <= most
            elif lowest < least <= highest:
                yield (numbers >= least) & (numbers <= most)

        least_valid = max(self.valid_range[0], -LARGEST_VALUE)
        most_valid = min(self.valid_range[1], LARGEST_VALUE)
        if lowest < least_valid or highest > most_valid:
            yield (numbers < least_valid) | (numbers > most_valid)

    @cached_property
    def _whole_code_ranges(self) -> list[tuple[float, float]]:
        """Each nodata code, the file's or the user's, as a (least, greatest) of whole numbers."""
        return [(code, code) for code in self.declared_codes + self.added_codes]

    @cached_property
    def _float_code_ranges(self) -> list[tuple[float, float]]:
        """The (least, greatest) float that rounding may make of each nodata code.

        Added codes, which the user gave, a search found or xarray left unmasked, count also after
        the ``applied_scaling`` that xarray has done.
        """
        ranges = [Scaling().scaled_code(code) for code in self.declared_codes + self.added_codes]
        if not self.applied_scaling.is_identity:
            ranges += [self.applied_scaling.scaled_code(code) for code in self.added_codes]
        return ranges


def finite_codes(codes: Iterable[float | None]) -> tuple[float, ...]:
    """Drop the codes that say nothing, as a cell of NaN or infinity is missing anyway."""
    return tuple(float(code) for code in codes if code is not None and np.isfinite(code))
