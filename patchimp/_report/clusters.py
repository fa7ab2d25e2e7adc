"""The clusters of points that an interval takes to be independent of each other."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import column
from patchimp._core.errors import PatchimpError, warn
from patchimp._core.strata import Within, check_within, locations, strata

_ENOUGH_CLUSTERS = 20


def cluster_numbers(result: xr.Dataset, clusters: Within) -> np.ndarray:
    """A number for each point of the result. By default a cluster is one location."""
    check_within(clusters, "clusters")
    if clusters is None:
        return locations(result)
    if isinstance(clusters, str):
        labels = column(result, clusters)
        clusters = labels.mask(labels == "")
    elif np.ndim(clusters) == 1:
        clusters = _labels_of_scored_points(result, clusters)
    numbers = strata(result, clusters, "clusters")
    if unlabelled := np.count_nonzero(numbers < 0):
        warn(
            f"{unlabelled:,} points have no cluster, so each of their locations is taken to be "
            "independent of all others. Label them if they are not."
        )
    return np.where(numbers < 0, numbers.max() + 1 + locations(result), numbers)


def warn_if_few(numbers: np.ndarray, weights: np.ndarray, present: np.ndarray | None) -> None:
    """Warn where few clusters, or a few large ones, hold the points or either of two classes."""
    sets = {"points": weights}
    if present is not None:
        sets |= {"presences": weights * present, "absences": weights * ~present}
    for name, counted in sets.items():
        sizes = np.bincount(numbers, counted)
        effective = sizes.sum() ** 2 / np.square(sizes).sum()  # Kish's
        if effective < _ENOUGH_CLUSTERS - 0.5:
            count = np.count_nonzero(sizes)
            uneven = f", as good as {effective:.0f} of equal size" if effective < count - 1 else ""
            warn(
                f"The {name} lie in only {count:,} clusters{uneven}. With fewer than "
                f"{_ENOUGH_CLUSTERS} clusters the intervals are rough and tend to be too narrow."
            )
            return


def _labels_of_scored_points(result: xr.Dataset, labels: Any) -> Any:
    points, in_store = result["point"].values, int(result.attrs["store_points"])
    index = labels.indexes.get("point") if isinstance(labels, xr.DataArray) else None
    if index is not None and np.isin(points, index).all():
        return labels.sel(point=points)
    if len(labels) == in_store:
        return pd.Series(labels).iloc[result["store_row"].values]
    if len(labels) != len(points):
        raise PatchimpError(
            f"`clusters` has {len(labels):,} labels. Give one for each of the store's "
            f"{in_store:,} points or of the result's {len(points):,}, or a column's name."
        )
    return labels
