"""Number the blocks, classes and locations that points fall in."""

from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import coordinates, point_arrays
from patchimp._core.errors import PatchimpError
from patchimp._core.ground import crs_of, ground_squares, ground_xy, metres, unit_name
from patchimp._core.rows import per_point

Within: TypeAlias = float | str | ArrayLike | None


def check_within(within: Any, argument: str = "within") -> None:
    """Check what can be checked of a block size, a column's name or labels without the data."""
    if within is None or isinstance(within, str) or np.ndim(within) == 1:
        return
    if isinstance(within, bool) or not isinstance(within, Real) or not 0 < float(within) < np.inf:
        raise PatchimpError(
            f"`{argument}` must be a positive block size, a distance such as '10 km', a column's "
            f"name or one label per point, not {within!r}."
        )


def strata(dataset: xr.Dataset, within: Within, argument: str = "within") -> np.ndarray:
    """The number of each point's block or class; -1 where it has none."""
    check_within(within, argument)
    if within is None:
        return np.zeros(dataset.sizes["point"], np.intp)
    is_distance = isinstance(within, str) and metres(within) is not None
    if isinstance(within, Real) or (is_distance and within not in point_arrays(dataset)):
        return block_numbers(dataset, within, argument)
    return pd.factorize(per_point(dataset, within, argument))[0]


def block_numbers(
    dataset: xr.Dataset, size: Any, argument: str, origin: ArrayLike = (0, 0)
) -> np.ndarray:
    """The number of each point's square block; -1 where it has no location."""
    asked, on_ground = f"`{argument}={size!r}`", isinstance(size, str)
    side = metres(size) if on_ground else size
    if isinstance(side, bool) or not isinstance(side, Real) or not 0 < float(side) < np.inf:
        raise PatchimpError(f"{asked} must be a positive number, or a distance such as '10 km'.")
    corner = np.asarray(origin)
    if corner.shape != (2,) or corner.dtype.kind not in "iuf" or not np.isfinite(corner).all():
        raise PatchimpError(f"`origin` must be two numbers, east and north, not {origin!r}.")
    xy, crs = coordinates(dataset), crs_of(dataset)
    if xy is None or not np.isfinite(xy).all(axis=1).any():
        raise PatchimpError(
            f"{asked} asks for square blocks, but the data have no coordinates. "
            "Name them with from_table(table, x=..., y=...) or from_arrays(..., x=..., y=...)."
        )
    if on_ground and crs is None:
        raise PatchimpError(
            f"{asked} is a distance on the ground, but the data have no CRS to say what x and y "
            "are measured in. Name it with from_table(..., crs=...) or from_arrays(..., crs=...), "
            "or give the size as a number in the units of x and y."
        )
    side = float(side)
    squares = ground_squares(xy, crs, side, corner) if on_ground else np.floor((xy - corner) / side)
    numbers = _number_pairs(squares)
    if numbers.max() < 0:
        raise PatchimpError(
            f"No point lies on the globe in the CRS {crs.name!r}. Check `crs`, and that x is the "
            "longitude and y the latitude."
        )
    if numbers.max() < 4:
        _check_divides(dataset, asked, side, on_ground, numbers)
    return numbers


def _check_divides(
    dataset: xr.Dataset, asked: str, side: float, on_ground: bool, numbers: np.ndarray
) -> None:
    placed: Any = ground_xy(dataset) if on_ground else coordinates(dataset)
    span = np.ptp(placed[numbers >= 0], axis=0)
    # However large the blocks, the lines through the origin still part points around Greenwich.
    if numbers.max() > 0 and side < 10 * span.max():
        return
    unit = unit_name(dataset)
    units = "units that no CRS names" if unit is None else f"{unit}s".replace("foots", "feet")
    raise PatchimpError(
        f"{asked} is so large that one block holds every point: they span {span[0]:,.6g} by "
        f"{span[1]:,.6g}{' m' * on_ground}, and x and y are in {units}. Give a smaller size"
        + ("." if on_ground or unit is None else ", or a distance on the ground such as '10 km'.")
    )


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
