"""Hash arrays, and split their rows evenly."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def digest(arrays: Iterable[Any]) -> str | None:
    """One hash of some numeric arrays, bytes or Nones; None if there is nothing to hash."""
    hashed = None
    for array in arrays:
        hashed = hashed or hashlib.sha256()
        hashed.update(str(np.shape(array)).encode())
        hashed.update(b"none" if array is None else np.ascontiguousarray(array).tobytes())
    return hashed.hexdigest() if hashed else None


def even_step(total: int, most: int) -> int:
    """The step that covers ``total`` in as few near-equal stretches as ``most`` allows."""
    count = -(-total // max(most, 1))
    return -(-total // count) if total else 1


def even_slices(total: int, most: int) -> list[slice]:
    """The slices of ``even_step``; only the last may be shorter."""
    step = even_step(total, most)
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]
