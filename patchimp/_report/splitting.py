"""Split a result at points into its families of models, and its points into groups."""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._report.contents import names
from patchimp._report.points import PointLabels, point_labels, scored_points

_MOST_GROUPS = 1000
_MOST_GROUPS_TIMES_POINTS = 100_000_000  # each group keeps a few numbers for every point

CountedPoints: TypeAlias = Callable[[xr.Dataset], np.ndarray]  # as `Kind.counted_points`


def by_family(result: xr.Dataset) -> Iterator[tuple[dict[str, Hashable], xr.Dataset]]:
    """Yield each family's key, and the result for its models. Without families, the key is {}."""
    if "family" not in result.coords:
        yield {}, result
        return
    family_of_model = np.broadcast_to(names(result, "family"), result.sizes["model"])
    for family in dict.fromkeys(family_of_model.tolist()):
        yield {"family": family}, result.isel(model=family_of_model == family)


def groups_of_points(
    result: xr.Dataset, counted_points: CountedPoints, by: PointLabels
) -> dict[Hashable, np.ndarray]:
    """Return a mask of the points for each label of ``by``, in sorted or categorical order.

    ``counted_points`` gives a result's mask of the points that count, such as those with a target.
    """
    if "observed" not in result.variables or "baseline_prediction" not in result.variables:
        raise PatchimpError(
            "`by` needs the predictions at the result's points, which it does not hold. Keep all "
            "of its variables, or run the method on each group's `rows`."
        )
    is_used = np.asarray(scored_points(result).any(axis=0))  # (point,)
    is_counted = counted_points(result)
    # One of several targets may be missing everywhere, and still has its groups.
    if is_counted.any():
        is_used &= is_counted
    group_of_point = np.full(len(is_used), -1)
    group_of_point[is_used], labels = pd.factorize(
        point_labels(result, by, "by")[is_used], sort=True
    )
    if not len(labels):
        raise PatchimpError("`by` has no label for any scored point. Check its bins or its column.")
    n_used = is_used.sum()
    most_groups = max(1, min(_MOST_GROUPS, _MOST_GROUPS_TIMES_POINTS // len(is_used), n_used // 2))
    if len(labels) > most_groups:
        raise PatchimpError(
            f"`by` makes {len(labels):,} groups of {n_used:,} points, which allow at most "
            f"{most_groups:,}. Put numbers in bins, as in by=pd.cut(result['depth'], [0, 30, 100])."
        )
    return {label: group_of_point == number for number, label in enumerate(labels.tolist())}
