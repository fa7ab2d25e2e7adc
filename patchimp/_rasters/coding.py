"""How a band's stored numbers stand for values: nodata, valid range and scale."""

from typing import NamedTuple

import numpy as np

# No measurement is this large. GIS programs write such values for nodata, and not all say so.
LARGEST_VALUE = 3e38
# GDAL's tolerance for a code among floats, which may have been rounded to float32 on the way.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Coding(NamedTuple):
    """What is to be applied to one band's numbers."""

    nodata: tuple[float | None, ...] = ()
    scale: float = 1
    offset: float = 0
    valid: tuple[float, float] | None = None
    unpacked: tuple[float, float] = (1, 0)
    """The scale and offset that xarray has applied already."""
    is_inherited: bool = False
    """Whether the codes are those of a raster that the band was computed from."""

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def with_codes(self, codes: list[float]) -> "Coding":
        """With further codes, as a file would store them or as xarray shows them."""
        scale, offset = map(float, self.unpacked)
        both = {*codes, *(code * scale + offset for code in codes)}
        return self._replace(nodata=(*self.nodata, *both))

    def stored(self, values: np.ndarray) -> np.ndarray:
        """The numbers that the file holds for some values, to be searched for codes."""
        scale, offset = map(float, (self.scale, self.offset) if self.is_scaled else self.unpacked)
        if (scale, offset) == (1, 0) or scale == 0:
            return values
        numbers = np.round((values.astype(float) - offset) / scale)
        # Packing with an offset spans the whole type, so its ends are true values: move them.
        is_end = np.isin(numbers, [-32768, -32767, 32767, 65535]) & (offset != 0)
        return np.where(is_end, numbers - 2 * np.sign(numbers), numbers)

    def values(self, raw: np.ndarray) -> np.ndarray:
        """As float32: masked first, then scaled. ``raw`` is left as it is, but may be shared."""
        with np.errstate(over="ignore", invalid="ignore"):
            # Most boxes have no missing cell, which their extremes show more cheaply than a mask.
            low, high = float(np.fmin.reduce(raw, None)), float(np.fmax.reduce(raw, None))
            masks = []
            for code in self.nodata:
                if code is not None:
                    slack = abs(float(code)) * _ROUNDING * (raw.dtype.kind == "f")
                    least, most = float(code) - slack, float(code) + slack
                    if low <= most and high >= least:
                        masks.append(
                            raw <= most if low >= least else (raw >= least) & (raw <= most)
                        )
            least, most = self.valid or (-np.inf, np.inf)
            least, most = max(least, -LARGEST_VALUE), min(most, LARGEST_VALUE)
            if low < least or high > most:
                masks.append((raw < least) | (raw > most))
            scaled = raw.astype(float) * self.scale + self.offset if self.is_scaled else raw
            values = scaled.astype(np.float32, copy=bool(masks))
        for mask in masks:
            values[mask] = np.nan
        return values
