"""Split a result by target, by family of models and by group of points. Nothing is scored here."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.contents import names
from patchimp._report.kinds import kind_of
from patchimp._report.kinds.kind import Facet, Key, Kind
from patchimp._report.points import PointLabels, point_labels, scored_points
from patchimp._report.selection import by_target

_MOST_GROUPS = 1000
_MOST_GROUPS_TIMES_POINTS = 100_000_000  # each group keeps a few numbers for every point


def facets_of(
    result: xr.Dataset, metric: str | None, target: object, by: PointLabels | None = None
) -> list[Facet]:
    """Check a result, and return a facet for each family of each of its targets."""
    kind = kind_of(result)
    targets = by_target(result, metric, target)
    facets = []
    for name, of_target in targets.items():
        target_key: Key = {"target": name} if len(targets) > 1 else {}
        for family_key, of_family in _families(of_target):
            groups = None if by is None else _groups(kind, of_family, by)
            facets.append(Facet(target_key | family_key, kind, of_family, groups))
    return facets


def only_facet(
    result: xr.Dataset, metric: str | None, target: object, family: str | None, purpose: str
) -> Facet:
    """Return the one target and family that something can show. ``purpose`` begins the error."""
    facets = facets_of(result, metric, target)
    if family is not None:
        families = [label for label in _labels(facets, "family") if label is not None]
        if family not in families:
            raise unknown("family", family, families)
        facets = [facet for facet in facets if facet.key["family"] == family]
    for level in ("target", "family"):
        choices = _labels(facets, level)
        if len(choices) > 1:
            raise PatchimpError(
                f"{purpose} shows one {level}. Pass `{level}` as one of {listing(choices)}."
            )
    return facets[0]


def _labels(facets: list[Facet], level: str) -> list[Hashable]:
    """Return the facets' distinct targets or families, in order; None for one that has none."""
    return list(dict.fromkeys(facet.key.get(level) for facet in facets))


def _families(result: xr.Dataset) -> Iterator[tuple[Key, xr.Dataset]]:
    """Yield each family's key and models. Models that name no family are all of one."""
    if "family" not in result.coords:
        yield {}, result
        return
    family_of_model = np.broadcast_to(names(result, "family"), result.sizes["model"])
    for family in dict.fromkeys(family_of_model.tolist()):
        yield {"family": family}, result.isel(model=family_of_model == family)


def _groups(kind: Kind, result: xr.Dataset, by: PointLabels) -> dict[Hashable, np.ndarray]:
    """Return a mask of the points for each label, in the labels' order or their categories'."""
    if "observed" not in result.variables or "baseline_prediction" not in result.variables:
        raise PatchimpError(
            "`by` needs the predictions at the result's points, which it does not hold. Keep all "
            "of its variables, or run the method on each group's `rows`."
        )
    is_used = np.asarray(scored_points(result).any(axis=0))
    counted = kind.counted_points(result)
    if counted.any():  # one of several targets may be missing everywhere, and still has its groups
        is_used &= counted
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
