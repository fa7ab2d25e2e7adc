"""Number the blocks, classes and locations that points fall in."""

from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import coordinates
from patchimp._core.errors import PatchimpError
from patchimp._core.rows import per_point

Within: TypeAlias = float | str | ArrayLike | None


def check_within(within: Any, argument: str = "within") -> None:
    """Check what can be checked of a block size, a column's name or labels without the data."""
    if within is None or isinstance(within, str) or np.ndim(within) == 1:
        return
    if isinstance(within, bool) or not isinstance(within, Real) or not 0 < float(within) < np.inf:
        raise PatchimpError(
            f"`{argument}` must be a positive block size, a column's name or one label per point, "
            f"not {within!r}."
        )


def strata(dataset: xr.Dataset, within: Within, argument: str = "within") -> np.ndarray:
    """The number of each point's block or class; -1 where it has none."""
    check_within(within, argument)
    if within is None:
        return np.zeros(dataset.sizes["point"], np.intp)
    if not isinstance(within, Real):
        return pd.factorize(per_point(dataset, within, argument))[0]
    xy = coordinates(dataset)
    if xy is None:
        raise PatchimpError(
            f"`{argument}={within}` asks for square blocks, but the data have no coordinates. "
            "Name them with from_table(table, x=..., y=...) or from_arrays(..., x=..., y=...)."
        )
    return _number_pairs(np.floor(xy / float(within)))


def locations(dataset: xr.Dataset) -> np.ndarray:
    """A number for each point, shared by those at the same x and y."""
    own = np.arange(dataset.sizes["point"])
    xy = coordinates(dataset)
    if xy is None:
        return own
    shared = _number_pairs(xy)
    return np.where(shared < 0, len(own) + own, shared)


def _number_pairs(pairs: np.ndarray) -> np.ndarray:
    known = np.isfinite(pairs).all(axis=1)
    first, second = (pd.factorize(axis)[0] for axis in pairs[known].T)
    numbers = np.full(len(pairs), -1, np.intp)
    numbers[known] = pd.factorize(first * len(pairs) + second)[0]
    return numbers
