"""Nodata codes of a layer or a column: those that the user gives, and those held undeclared."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError, joined

# 0 and 255 are usual too, but are as often true values.
USUAL_CODES = np.array(
    [
        *(-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -999999),
        *(999, 999.9, 9999, 9999.9, 99999, 999999),
        *(-32768, -32767, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1),
        *(-1e20, 1e20, -1e30, 1e30, -9.96921e36, 9.96921e36),
    ],
    np.float32,
)


def listed_codes(codes: Any) -> list[float]:
    """Check the codes that the user gave for a layer or a target."""
    listed = list(codes) if pd.api.types.is_list_like(codes) else [codes]
    if not all(isinstance(code, Real) and not isinstance(code, bool) for code in listed):
        raise PatchimpError(
            "`nodata` must be a number, a list of numbers, None, or a mapping from names to "
            f"these, not {codes!r}."
        )
    return [float(code) for code in listed]


def is_usual_code(values: ArrayLike) -> np.ndarray:
    """Which values are usual nodata codes, to the seven digits that float32 keeps."""
    with np.errstate(over="ignore"):
        return np.isin(np.asarray(values, np.float32), USUAL_CODES)


def stray_codes(values: ArrayLike) -> list[float]:
    """The usual nodata codes among some values that lie far from all the others.

    A code is far if the gap to the others is wider than half of the code and than their whole
    range. Their range does not matter for a negative code if they go hardly below 0, as heights do
    at a coast. So of the others, only the least and the greatest count.

    >>> stray_codes([3.5, -9999, 12.0, np.nan])
    [-9999.0]
    >>> stray_codes([-9999, -9200, -4000, 150])  # depths of the sea
    []
    """
    numbers = np.asarray(values, float).ravel()
    numbers = numbers[np.isfinite(numbers)]
    is_code = is_usual_code(numbers)
    codes, others = np.unique(numbers[is_code]), numbers[~is_code]
    if not others.size:
        return [float(code) for code in codes if code <= -999 or code > 9999]
    low, high = others.min(), others.max()
    gaps = np.maximum(low - codes, codes - high)
    is_far = (gaps > abs(codes) / 2) & ((gaps > high - low) | ((codes < 0) & (low > codes / 20)))
    return [float(code) for code in codes[is_far]]


def codes_text(codes: Mapping[str, Sequence[float]]) -> str:
    """Layers and their codes, for a message.

    >>> codes_text({"clay": [-9999.0], "rain": [-99.9, 9999]})
    'clay (-9999), rain (-99.9, 9999)'
    """
    named = [f"{layer} ({', '.join(f'{c:.10g}' for c in own)})" for layer, own in codes.items()]
    return joined(named, 8)
