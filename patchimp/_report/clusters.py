"""The clusters of points that an interval takes to be independent of each other."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import column, coordinates, point_arrays, table_columns
from patchimp._core.compact_groups import compact_groups
from patchimp._core.errors import PatchimpError, unknown, warn
from patchimp._core.ground import ground_xy, metres
from patchimp._core.strata import Within, check_within, locations, strata
from patchimp._points.coordinate_names import coordinate_pairs
from patchimp._report.points import point_labels

_ENOUGH_CLUSTERS = 20
_FINE_COUNT, _COARSE_COUNT = 20, 10  # of the spatial clusters that "auto" tries
_SINGLE_POINTS = "single points"


class Clustering(NamedTuple):
    """One way to divide the points into clusters."""

    name: str  # for captions
    cluster_of_point: np.ndarray  # from 0; -1 for the points that take no part
    spatial_count: int = 0  # how many compact clusters were asked for; 0 if these are declared

    @property
    def size(self) -> int:
        """The number of clusters."""
        return int(self.cluster_of_point.max()) + 1


class Clusters:
    """What a user's `clusters` says about the points of a result."""

    def __init__(self, result: xr.Dataset, clusters: Within) -> None:
        """Read the user's `clusters` argument for the points of a result.

        Only "auto" tries spatial clusters, so only then are the points' ground coordinates kept.
        """
        if clusters is None:
            raise PatchimpError("`clusters` cannot be None. Leave it out, or pass 'locations'.")
        check_within(clusters, "clusters")
        result = _with_columns_as_coordinates(result)
        is_auto = _keyword_or_distance(result, clusters) == "auto"
        self._xy = ground_xy(result) if is_auto and coordinates(result) is not None else None
        self._location_of_point = locations(result)
        self._is_masked = np.isnan(result.variables["weight"].values)
        self._declared_clustering = _declared_clustering(result, clusters, self._location_of_point)
        # By the points used and the count. The groups of a table often use the same points.
        self._compact_cache: dict[tuple[bytes, int], Clustering | None] = {}

    @property
    def are_single_points(self) -> bool:
        """Whether each point is its own cluster, so that a donor outside the result has one too."""
        return self._declared_clustering.name == _SINGLE_POINTS

    def finest(self, is_used: np.ndarray) -> Clustering:
        """Return the clusters that the user declared, for the points in the mask ``is_used``.

        The mask may go on past the result's points, to donors that are clusters of their own.
        """
        cluster_of_point = self._declared_clustering.cluster_of_point
        lacks_cluster = (cluster_of_point < 0) & is_used[: len(cluster_of_point)]
        if (lacks_cluster & self._is_masked).any():
            raise PatchimpError(
                "No valid interval is known, as `where` has masked the clusters of the donors. "
                "Pass the whole result, and the condition as `by`."
            )
        if lacks_cluster.any():
            warn(
                f"{lacks_cluster.sum():,} points have no cluster, so each of their locations is "
                "taken to be independent of all others. Label them if they are not."
            )
        cluster_of_point = np.where(
            cluster_of_point < 0,
            cluster_of_point.max() + 1 + self._location_of_point,
            cluster_of_point,
        )
        clusters_of_outside_donors = (
            cluster_of_point.max() + 1 + np.arange(len(is_used) - len(cluster_of_point))
        )
        cluster_of_point = np.append(cluster_of_point, clusters_of_outside_donors)
        return Clustering(self._declared_clustering.name, _renumbered(cluster_of_point, is_used))

    def spatial(
        self, is_used: np.ndarray, allows: Callable[[np.ndarray], bool]
    ) -> list[Clustering]:
        """Return the spatial clusterings of ``"auto"`` for the points in a mask, finer first.

        ``allows`` takes each point's cluster, and tells whether the estimate can be made without
        any one of them. While it cannot, the finer count of clusters is doubled.
        """
        if self._xy is None:
            return []

        def first_allowed(count: int, most: float) -> list[Clustering]:
            """Double the count, up to ``most``, until a clustering is allowed; list it, or none."""
            while count <= most:
                key = is_used.tobytes(), count
                if key not in self._compact_cache:
                    self._compact_cache[key] = self._compact_clustering(is_used, count)
                clustering = self._compact_cache[key]
                if clustering is None:
                    break
                if allows(clustering.cluster_of_point):
                    return [clustering]
                count *= 2
            return []

        return first_allowed(_FINE_COUNT, most=np.inf) + first_allowed(
            _COARSE_COUNT, most=_COARSE_COUNT
        )

    def _compact_clustering(self, is_used: np.ndarray, count: int) -> Clustering | None:
        """Divide the points in a mask into compact clusters; None if there are too few places."""
        assert self._xy is not None
        is_placed = is_used & np.isfinite(self._xy).all(axis=1)
        as_complex = self._xy[is_placed] @ [1, 1j]  # which sort much faster than rows
        places, place_of_point = np.unique(as_complex, return_inverse=True)
        if count > len(places) / 2:
            return None
        place_xy = np.column_stack([places.real, places.imag])
        cluster_of_point = count + self._location_of_point  # a point with no place stands apart
        cluster_of_point[is_placed] = compact_groups(place_xy, count)[place_of_point]
        return Clustering(
            f"{count} spatial clusters", _renumbered(cluster_of_point, is_used), count
        )


def in_words(clusterings_of_intervals: Sequence[Sequence[Clustering]]) -> str:
    """Name the clusterings of several intervals, each of which lists its finest first."""
    if not clusterings_of_intervals:
        return ""
    finest_name = clusterings_of_intervals[0][0].name
    cluster_counts: set[int] = set()
    for _, *spatial in clusterings_of_intervals:
        cluster_counts.update(clustering.spatial_count for clustering in spatial)
    if not cluster_counts:
        return finest_name
    *finer, coarsest = [finest_name, *map(str, sorted(cluster_counts, reverse=True))]
    return f"the widest of {', '.join(finer)} and {coarsest} spatial clusters"


def few_clusters_warning(
    cluster_of_point: np.ndarray, weights: np.ndarray, is_present: np.ndarray | None
) -> str | None:
    """Return a warning if few clusters, or a few large ones, hold the points or either class.

    The arrays are (point,). ``is_present`` marks the presences, or is None if classes do not
    matter.
    """
    weights_by_noun = {"points": weights}
    if is_present is not None:
        weights_by_noun["presences"] = np.where(is_present, weights, 0)
        weights_by_noun["absences"] = np.where(is_present, 0, weights)
    for noun, counted_weights in weights_by_noun.items():
        cluster_weights = np.bincount(cluster_of_point, counted_weights)
        # Kish's count of equal clusters.
        effective_count = cluster_weights.sum() ** 2 / np.square(cluster_weights).sum()
        if effective_count < _ENOUGH_CLUSTERS - 0.5:
            count = np.count_nonzero(cluster_weights)
            uneven = (
                f", as good as {effective_count:.0f} of equal size"
                if effective_count < count - 1
                else ""
            )
            return (
                f"The {noun} lie in only {count:,} clusters{uneven}. With fewer than "
                f"{_ENOUGH_CLUSTERS} clusters the intervals are rough and tend to be too narrow."
            )
    return None


def _with_columns_as_coordinates(result: xr.Dataset) -> xr.Dataset:
    """Place the points of a plain table by its columns, if one pair is named as coordinates are.

    Rows at one farm would otherwise count as independent. A bare x and y may be anything, and
    east and north are often made from the aspect.
    """
    if coordinates(result) is not None:
        return result
    pairs = coordinate_pairs(table_columns(result))
    pairs = [(x_name, y_name) for x_name, y_name in pairs if x_name.casefold() not in ("x", "east")]
    if len(pairs) != 1:
        return result
    x, y = (column(result, name) for name in pairs[0])
    if not (pd.api.types.is_numeric_dtype(x) and pd.api.types.is_numeric_dtype(y)):
        return result
    return result.assign_coords(x=("point", x.to_numpy(float)), y=("point", y.to_numpy(float)))


def _keyword_or_distance(result: xr.Dataset, clusters: Within) -> str | None:
    """Return `clusters` if it is a keyword or a distance, and None if it is anything else."""
    is_word = isinstance(clusters, str) and clusters not in point_arrays(result)
    return str(clusters) if is_word else None


def _declared_clustering(
    result: xr.Dataset, clusters: Within, location_of_point: np.ndarray
) -> Clustering:
    """Return the clusters that a user named. Those of ``"auto"`` begin as the locations."""
    word = _keyword_or_distance(result, clusters)
    if word in ("auto", "locations"):
        name = _SINGLE_POINTS if coordinates(result) is None else "locations"
        return Clustering(name, location_of_point)
    if word is not None or isinstance(clusters, Real):
        return _blocks(result, clusters)
    assert clusters is not None  # which `Clusters` has refused
    cluster_of_point, labels = pd.factorize(point_labels(result, clusters, "clusters"))
    noun = f"clusters by {clusters}" if isinstance(clusters, str) else "given clusters"
    return Clustering(f"{len(labels):,} {noun}", cluster_of_point)


def _blocks(result: xr.Dataset, size: Within) -> Clustering:
    """Return square blocks, whose size is a number or a distance such as "10 km"."""
    if isinstance(size, str) and metres(size) is None:
        raise unknown("column", size, ["auto", "locations", *table_columns(result)])
    block_of_point = strata(result, size, "clusters")
    side = size if isinstance(size, str) else f"side {size:g}"
    return Clustering(f"{block_of_point.max() + 1:,} blocks of {side}", block_of_point)


def _renumbered(cluster_of_point: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Number from 0, with no gaps, the clusters of the points in a mask. The others get -1."""
    without_gaps = np.full(len(is_used), -1)
    without_gaps[is_used] = pd.factorize(cluster_of_point[is_used])[0]
    return without_gaps
