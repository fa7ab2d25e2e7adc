"""Hash arrays, and split their rows evenly."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike


def digest(arrays: Iterable[ArrayLike | None]) -> str | None:
    """Return one hash of some numeric arrays, bytes or Nones, or None if there are none at all."""
    hasher = hashlib.sha256()
    is_empty = True
    for array in arrays:
        is_empty = False
        if array is None:
            hasher.update(b"()none")
        else:
            hasher.update(str(np.shape(array)).encode())
            hasher.update(np.ascontiguousarray(array).tobytes())
    return None if is_empty else hasher.hexdigest()


def even_step(total: int, most: int) -> int:
    """Return the length that cuts ``total`` into the fewest near-equal stretches of up to ``most``.

    >>> even_step(10, most=6), even_step(10, most=4)
    (5, 4)
    """
    if not total:
        return 1
    stretch_count = _divide_rounding_up(total, max(most, 1))
    return _divide_rounding_up(total, stretch_count)


def even_slices(total: int, most: int) -> list[slice]:
    """Cut ``range(total)`` into slices of the length `even_step`. Only the last may be shorter."""
    step = even_step(total, most)
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
