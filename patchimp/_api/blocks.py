"""Square blocks on the ground, as labels."""

from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.strata import block_numbers
from patchimp._store.data import as_store


def blocks(data: Any, size: float | str, *, origin: tuple[float, float] = (0, 0)) -> np.ndarray:
    """The number of each point's square block, as ``within`` and ``clusters`` would cut them.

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
    is_result = isinstance(data, xr.Dataset) and "ranked_by" in data.attrs
    numbers = block_numbers(data if is_result else as_store(data), size, "size", origin)
    nowhere = numbers < 0
    numbers[nowhere] = numbers.max() + 1 + np.arange(nowhere.sum())
    return numbers
