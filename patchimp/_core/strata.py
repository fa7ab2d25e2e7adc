"""Number the blocks, classes and locations that points fall in.

Throughout, ``argument`` is the name of the user's argument, for the messages.
"""

from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import coordinates, point_arrays
from patchimp._core.errors import PatchimpError
from patchimp._core.ground import crs_of, ground_squares, ground_xy, metres, unit_name
from patchimp._core.rows import per_point

# The side of square blocks, as a number or a distance; a column's name; or a label for each point.
Within: TypeAlias = float | str | ArrayLike | None

# However large the blocks, the lines through their origin may still part the points into four,
# as around Greenwich. Blocks this many times as wide as the points' extent count as one even so.
_BLOCKS_AT_A_CORNER = 4
_FAR_TOO_LARGE = 10


def check_within(within: Within, argument: str = "within") -> None:
    """Check what can be checked of a block size, a column's name or labels without the data.

    ``argument`` names the user's argument in the error.
    """
    if within is None or isinstance(within, str) or np.ndim(within) == 1:
        return
    if not _is_positive_number(within):
        raise PatchimpError(
            f"`{argument}` must be a positive block size, a distance such as '10 km', a column's "
            f"name or one label per point, not {within!r}."
        )


def strata(dataset: xr.Dataset, within: Within, argument: str = "within") -> np.ndarray:
    """Return the number of each point's block or class, or -1 for a point that has none.

    ``within`` is a block size, a column's name, a class for each point, or None for one stratum.
    ``argument`` names it in errors.
    """
    check_within(within, argument)
    if within is None:
        return np.zeros(dataset.sizes["point"], np.intp)
    if isinstance(within, Real):
        return block_numbers(dataset, within, argument)
    is_distance = isinstance(within, str) and metres(within) is not None
    if is_distance and within not in point_arrays(dataset):  # a column may be called "10 km"
        return block_numbers(dataset, within, argument)
    class_numbers, _ = pd.factorize(per_point(dataset, within, argument))
    return class_numbers


def block_numbers(
    dataset: xr.Dataset, size: object, argument: str, origin: ArrayLike = (0, 0)
) -> np.ndarray:
    """Return the number of each point's square block, or -1 for a point with no location.

    ``size`` is the side of a block: a number in the units of x and y, or a distance on the ground
    such as "10 km". ``origin`` is the (east, north) of a corner of the blocks. ``argument`` names
    the user's argument in errors.
    """
    request = f"`{argument}={size!r}`"
    is_on_ground = isinstance(size, str)
    side = _checked_side(size, request)
    corner = np.asarray(origin)
    if corner.shape != (2,) or corner.dtype.kind not in "iuf" or not np.isfinite(corner).all():
        raise PatchimpError(f"`origin` must be two numbers, east and north, not {origin!r}.")
    xy = coordinates(dataset)
    if xy is None or not np.isfinite(xy).all(axis=1).any():
        raise PatchimpError(
            f"{request} asks for square blocks, but the data have no coordinates. "
            "Name them with from_table(table, x=..., y=...) or from_arrays(..., x=..., y=...)."
        )
    if is_on_ground:
        block_of_point = _ground_blocks(dataset, xy, side, corner, request)
    else:
        block_of_point = _number_distinct_xy(np.floor((xy - corner) / side))
    if block_of_point.max() < _BLOCKS_AT_A_CORNER:
        _check_points_are_divided(dataset, block_of_point, side, is_on_ground, request)
    return block_of_point


def locations(dataset: xr.Dataset) -> np.ndarray:
    """Return a number for each point, which only the points at the same x and y share."""
    rows = np.arange(dataset.sizes["point"])
    xy = coordinates(dataset)
    if xy is None:
        return rows
    location_numbers = _number_distinct_xy(xy)
    unused_numbers = len(rows) + rows
    return np.where(location_numbers < 0, unused_numbers, location_numbers)


def _is_positive_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < np.inf


def _checked_side(size: object, request: str) -> float:
    """Return a block's side as a number. ``request`` quotes the user's argument, for the error."""
    side = metres(size) if isinstance(size, str) else size
    if isinstance(side, Real) and _is_positive_number(side):
        return float(side)
    raise PatchimpError(f"{request} must be a positive number, or a distance such as '10 km'.")


def _ground_blocks(
    dataset: xr.Dataset, xy: np.ndarray, side: float, corner: np.ndarray, request: str
) -> np.ndarray:
    """Number the blocks of the points ``xy``, where ``side`` and ``corner`` are in metres.

    ``request`` quotes the user's argument, for the error.
    """
    crs = crs_of(dataset)
    if crs is None:
        raise PatchimpError(
            f"{request} is a distance on the ground, but the data have no CRS to say what x and y "
            "are measured in. Name it with from_table(..., crs=...) or from_arrays(..., crs=...), "
            "or give the size as a number in the units of x and y."
        )
    block_of_point = _number_distinct_xy(ground_squares(xy, crs, side, corner))
    if block_of_point.max() < 0:
        raise PatchimpError(
            f"No point lies on the globe in the CRS {crs.name!r}. Check `crs`, and that x is the "
            "longitude and y the latitude."
        )
    return block_of_point


def _check_points_are_divided(
    dataset: xr.Dataset, blocks: np.ndarray, side: float, is_on_ground: bool, request: str
) -> None:
    """Refuse blocks so large that one could hold every point, as when degrees are taken for metres.

    ``blocks`` holds each point's block. ``side`` is in metres if ``is_on_ground``, and else in the
    units of x and y. ``request`` quotes the user's argument.
    """
    xy = np.asarray(ground_xy(dataset) if is_on_ground else coordinates(dataset))
    width, height = np.ptp(xy[blocks >= 0], axis=0)
    if blocks.max() > 0 and side < _FAR_TOO_LARGE * max(width, height):
        return
    extent = f"{width:,.6g} by {height:,.6g}"
    if is_on_ground:
        extent += " m"
    remedy = "Give a smaller size"
    crs_unit = unit_name(dataset)
    if crs_unit is None:
        crs_units = "units that no CRS names"
    else:
        crs_units = f"{crs_unit}s".replace("foots", "feet")
        if not is_on_ground:
            remedy += ", or a distance on the ground such as '10 km'"
    raise PatchimpError(
        f"{request} is so large that one block holds every point: they span {extent}, and x and y "
        f"are in {crs_units}. {remedy}."
    )


def _number_distinct_xy(xy: np.ndarray) -> np.ndarray:
    """Number the distinct rows of an array shaped (point, 2); -1 where one is not finite."""
    is_finite = np.isfinite(xy).all(axis=1)
    x_numbers, _ = pd.factorize(xy[is_finite, 0])
    y_numbers, _ = pd.factorize(xy[is_finite, 1])
    xy_numbers = np.full(len(xy), -1, np.intp)
    xy_numbers[is_finite], _ = pd.factorize(x_numbers * len(xy) + y_numbers)
    return xy_numbers
