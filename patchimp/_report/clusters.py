"""The clusters of points that an interval takes to be independent of each other."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import coordinates, point_arrays, table_columns
from patchimp._core.errors import PatchimpError, unknown, warn
from patchimp._core.ground import ground_xy, metres
from patchimp._core.strata import Within, check_within, locations, strata
from patchimp._report.points import point_labels

_ENOUGH_CLUSTERS = 20
_SPATIAL_COUNTS = (20, 10)
_K_MEANS_STEPS = 10
_SINGLE = "single points"


class Clustering(NamedTuple):
    name: str  # for captions; of spatial clusters, only how many were asked for
    numbers: np.ndarray  # for each point, from 0; -1 for those that take no part

    @property
    def size(self) -> int:
        return int(self.numbers.max()) + 1


class Clusters:
    """What `clusters` says about the points of a result."""

    def __init__(self, result: xr.Dataset, clusters: Within) -> None:
        check_within(clusters, "clusters")
        is_word = isinstance(clusters, str) and clusters not in point_arrays(result)
        is_auto = clusters is None or (is_word and clusters == "auto")
        is_located = coordinates(result) is not None
        self._xy = ground_xy(result) if is_auto and is_located else None
        self._locations = self._numbers = locations(result)
        self._name = "locations" if is_located else _SINGLE
        self._is_masked = np.isnan(result.variables["weight"].values)
        if not is_auto and not (is_word and clusters == "locations"):
            self._numbers, self._name = _declared(result, clusters, is_word)

    @property
    def are_single_points(self) -> bool:
        """If so, even a point that the result does not hold has a known cluster: its own."""
        return self._name == _SINGLE

    def finest(self, used: np.ndarray) -> Clustering:
        """Of the points in a mask, which may go on past the result's own."""
        numbers, own = self._numbers, used[: len(self._numbers)]
        if ((numbers < 0) & own & self._is_masked).any():
            raise PatchimpError(
                "No valid interval is known, as `where` has masked the clusters of the donors. "
                "Pass the whole result, and the condition as `by`."
            )
        if unlabelled := np.count_nonzero(numbers[own] < 0):
            warn(
                f"{unlabelled:,} points have no cluster, so each of their locations is taken to be "
                "independent of all others. Label them if they are not."
            )
        numbers = np.where(numbers < 0, numbers.max() + 1 + self._locations, numbers)
        numbers = np.append(numbers, numbers.max() + 1 + np.arange(len(used) - len(own)))
        return _clustering(numbers, used, self._name)

    def spatial(self, used: np.ndarray, allows: Callable[[np.ndarray], bool]) -> list[Clustering]:
        """The coarser ones of ``"auto"``, finer first. One that is not allowed is doubled."""
        if self._xy is None:
            return []
        placed = used & np.isfinite(self._xy).all(axis=1)
        sites, site = np.unique(self._xy[placed] @ [1, 1j], return_inverse=True)
        xy = np.column_stack([sites.real, sites.imag])
        found: list[Clustering] = []
        for count in _SPATIAL_COUNTS:
            # Doubling stops where it reaches what has been tried.
            while count <= len(xy) / 2 and (count < _SPATIAL_COUNTS[0] or not found):
                numbers = count + self._locations
                numbers[placed] = compact_groups(xy, count)[site]
                if allows((clustering := _clustering(numbers, used, str(count))).numbers):
                    found.append(clustering)
                    break
                count *= 2
        return found


def in_words(used: Sequence[Sequence[Clustering]]) -> str:
    """Name the clusterings of several intervals, each of which has the finest first."""
    counts = sorted({int(one.name) for own in used for one in own[1:]}, reverse=True)
    if not counts:
        return used[0][0].name if used else ""
    *finer, last = [used[0][0].name, *map(str, counts)]
    return f"the widest of {', '.join(finer)} and {last} spatial clusters"


def compact_groups(xy: np.ndarray, count: int) -> np.ndarray:
    """Number distinct locations by group: equal shares by k-d splits, rounded off by k-means."""
    from scipy.cluster.vq import vq

    def centres_of(points: np.ndarray, count: int) -> list[np.ndarray]:
        if count == 1:
            return [points.mean(axis=0)]
        points = points[np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")]
        half = count // 2
        cut = len(points) * half // count
        return centres_of(points[:cut], half) + centres_of(points[cut:], count - half)

    xy = xy - xy.mean(axis=0)
    centres = np.array(centres_of(xy, count))
    for _ in range(_K_MEANS_STEPS):
        numbers = vq(xy, centres, check_finite=False)[0]
        sizes = np.bincount(numbers, minlength=count)[:, None]
        sums = np.column_stack([np.bincount(numbers, axis, count) for axis in xy.T])
        np.divide(sums, sizes, out=centres, where=sizes > 0)
    return numbers


def too_few(numbers: np.ndarray, weights: np.ndarray, present: np.ndarray | None) -> str | None:
    """A warning if few clusters, or a few large ones, hold the points or either of two classes."""
    sets = {"points": weights}
    if present is not None:
        sets |= {"presences": weights * present, "absences": weights * ~present}
    for name, counted in sets.items():
        sizes = np.bincount(numbers, counted)
        effective = sizes.sum() ** 2 / np.square(sizes).sum()  # Kish's
        if effective < _ENOUGH_CLUSTERS - 0.5:
            count = np.count_nonzero(sizes)
            uneven = f", as good as {effective:.0f} of equal size" if effective < count - 1 else ""
            return (
                f"The {name} lie in only {count:,} clusters{uneven}. With fewer than "
                f"{_ENOUGH_CLUSTERS} clusters the intervals are rough and tend to be too narrow."
            )
    return None


def _declared(result: xr.Dataset, clusters: Within, is_word: bool) -> tuple[np.ndarray, str]:
    """Each point's number, -1 where it has none, and what to call these clusters."""
    if is_word and metres(str(clusters)) is None:
        raise unknown("column", clusters, ["auto", "locations", *table_columns(result)])
    if is_word or isinstance(clusters, Real):
        numbers = strata(result, clusters, "clusters")
        noun = f"blocks of {clusters!s}" if is_word else f"blocks of side {clusters:g}"
    else:
        numbers = pd.factorize(point_labels(result, clusters, "clusters"))[0]
        noun = f"clusters by {clusters}" if isinstance(clusters, str) else "given clusters"
    return numbers, f"{numbers.max() + 1:,} {noun}"


def _clustering(numbers: np.ndarray, used: np.ndarray, name: str) -> Clustering:
    dense = np.full(len(used), -1)
    dense[used] = pd.factorize(numbers[used])[0]
    return Clustering(name, dense)
