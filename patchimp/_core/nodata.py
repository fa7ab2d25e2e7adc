"""Nodata codes of a layer or a column: those that the user gives, and those held undeclared."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError, joined

LARGEST_CODE = 2**24 - 1  # of a class; above it, float32 gives neighbouring codes one value
# 0 and 255 are usual too, but are as often true values.
USUAL_CODES = (
    *(-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -999999),
    *(999, 999.9, 9999, 9999.9, 99999, 999999),
    *(-32768, -32767, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1),
    *(-1e20, 1e20, -1e30, 1e30, -9.96921e36, 9.96921e36),
)
_USUAL_CODES_FLOAT32 = np.array(USUAL_CODES, np.float32)


def listed_codes(codes: Any) -> list[float]:
    """Check the code or codes that the user gave for a layer or a target, and list them."""
    listed = list(codes) if pd.api.types.is_list_like(codes) else [codes]
    if not all(isinstance(code, Real) and not isinstance(code, bool) for code in listed):
        raise PatchimpError(
            "`nodata` must be a number, a list of numbers, None, or a mapping from names to "
            f"these, not {codes!r}."
        )
    return [float(code) for code in listed]


def is_usual_code(numbers: ArrayLike) -> np.ndarray:
    """Tell which numbers are usual nodata codes, to the seven digits that float32 keeps."""
    with np.errstate(over="ignore"):
        return np.isin(np.asarray(numbers, np.float32), _USUAL_CODES_FLOAT32)


def stray_codes(numbers: ArrayLike) -> list[float]:
    """Return the usual nodata codes among some numbers that lie far from all the others.

    A code is far if the gap to the others is wider than half of the code and than their whole
    range. Their range does not matter for a negative code if they go hardly below 0, as heights do
    at a coast. So of the others, only the least and the greatest count.

    >>> stray_codes([3.5, -9999, 12.0, np.nan])
    [-9999.0]
    >>> stray_codes([-9999, -9200, -4000, 150])  # depths of the sea
    []
    """
    finite = np.asarray(numbers, float).ravel()
    finite = finite[np.isfinite(finite)]
    is_code = is_usual_code(finite)
    usual_codes_present, measurements = np.unique(finite[is_code]), finite[~is_code]
    if not measurements.size:
        # With nothing to compare them with, the smaller codes may well be measurements.
        return [float(code) for code in usual_codes_present if code <= -999 or code > 9999]

    lowest, highest = measurements.min(), measurements.max()
    distances_outside = np.maximum(lowest - usual_codes_present, usual_codes_present - highest)
    is_apart = distances_outside > abs(usual_codes_present) / 2
    is_beyond_range = distances_outside > highest - lowest
    is_below_a_coast = (usual_codes_present < 0) & (lowest > usual_codes_present / 20)
    is_far = is_apart & (is_beyond_range | is_below_a_coast)
    return [float(code) for code in usual_codes_present[is_far]]


def codes_text(codes_by_layer: Mapping[str, Sequence[float]]) -> str:
    """Spell layers and their codes for a message.

    >>> codes_text({"clay": [-9999.0], "rain": [-99.9, 9999]})
    'clay (-9999), rain (-99.9, 9999)'
    """
    entries = []
    for layer, codes in codes_by_layer.items():
        spelt = ", ".join(f"{code:.10g}" for code in codes)
        entries.append(f"{layer} ({spelt})")
    return joined(entries, 8)
