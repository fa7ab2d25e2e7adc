"""Square blocks on the ground, as labels."""

import numpy as np
import xarray as xr

from patchimp._core.strata import block_numbers
from patchimp._store.data import Data, as_store


def blocks(data: Data, size: float | str, *, origin: tuple[float, float] = (0, 0)) -> np.ndarray:
    """Number each point's square block, as ``within`` and ``clusters`` would cut them.

    Use them as the groups of scikit-learn's ``GroupKFold``, or move the grid to see whether a
    finding depends on where its lines fall. A point with no location is a block of its own.

    Parameters
    ----------
    data
        A store or its path, or a result.
    size
        The side of a block: a distance on the ground, such as ``"10 km"``, or a number in the
        units of ``x`` and ``y``.
    origin
        How far east and north to move the grid: in metres if ``size`` is a distance, else in the
        units of ``x`` and ``y``.

    Examples
    --------
    >>> import pandas as pd, patchimp as pi
    >>> table = pd.DataFrame({"lon": [9.501, 9.502, 9.9], "lat": [56.4, 56.4, 56.4]})
    >>> pi.blocks(pi.from_table(table, x="lon", y="lat", crs="EPSG:4326"), "5 km")
    array([0, 0, 1])
    """
    if not (isinstance(data, xr.Dataset) and "ranked_by" in data.attrs):  # a result serves as it is
        data = as_store(data)
    block_of_point = block_numbers(data, size, "size", origin)
    has_no_location = block_of_point < 0
    block_of_point[has_no_location] = block_of_point.max() + 1 + np.arange(has_no_location.sum())
    return block_of_point
