"""Split a result by target, by family of models and by group of points. Nothing is scored here."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.points import counted_points, point_labels, scored_points
from patchimp._report.selection import by_target, names

_MOST_GROUPS = 1000
_MOST_GROUPS_BY_POINTS = 100_000_000  # each group keeps a few numbers for every point


class Facet(NamedTuple):
    """One metric, one target and one family of a result."""

    key: dict[str, Hashable]  # its "target" and "family", where the report has to name them
    result: xr.Dataset
    groups: dict[Hashable, np.ndarray] | None  # under `by`, a mask of the points for each label

    @property
    def masks(self) -> list[np.ndarray]:
        """The sets of points to report on."""
        everywhere = np.ones(self.result.sizes.get("point", 0), bool)
        return [everywhere] if self.groups is None else list(self.groups.values())

    @property
    def keys(self) -> list[dict[str, Hashable]]:
        """What names each of the masks."""
        if self.groups is None:
            return [self.key]
        return [self.key | {"group": label} for label in self.groups]


class Importances(NamedTuple):
    """The numbers of one set of points."""

    result: xr.Dataset  # with each model's own scores and counts, as `at_points` leaves it
    columns: dict[str, Any]  # of the table: ``importance`` for each feature, and what goes with it


def facets_of(result: Any, metric: str | None, target: Any, by: Any = None) -> list[Facet]:
    """Check a result, and give each of its targets' families."""
    targets = by_target(result, metric, target)
    facets = []
    for name, of_target in targets.items():
        key: dict[str, Hashable] = {"target": name} if len(targets) > 1 else {}
        for family, own in _families(of_target):
            facets.append(Facet(key | family, own, None if by is None else _groups(own, by)))
    return facets


def only_facet(result: Any, metric: str | None, target: Any, family: Any, purpose: str) -> Facet:
    """The one target and family that something can show."""
    facets = facets_of(result, metric, target)
    if family is not None:
        families = list(dict.fromkeys(f.key["family"] for f in facets if "family" in f.key))
        if family not in families:
            raise unknown("family", family, families)
        facets = [facet for facet in facets if facet.key["family"] == family]
    for level in ("target", "family"):
        if len(choices := dict.fromkeys(facet.key.get(level) for facet in facets)) > 1:
            raise PatchimpError(
                f"{purpose} shows one {level}. Pass `{level}` as one of {listing(choices)}."
            )
    return facets[0]


def deviation(values: np.ndarray, axis: int) -> np.ndarray:
    """The standard deviation with n - 1; NaN, with no warning, for a single value."""
    if values.shape[axis] == 1:
        return np.full_like(values.squeeze(axis), np.nan)
    return values.std(axis=axis, ddof=1)


def _families(result: xr.Dataset) -> Iterator[tuple[dict[str, Hashable], xr.Dataset]]:
    if "family" not in result.coords:
        yield {}, result
        return
    families = np.broadcast_to(names(result, "family"), result.sizes["model"])
    for family in dict.fromkeys(families.tolist()):
        yield {"family": family}, result.isel(model=families == family)


def _groups(result: xr.Dataset, by: Any) -> dict[Hashable, np.ndarray]:
    """In the order of the labels, or of their categories. A point with no label is in none."""
    if "observed" not in result.variables or "baseline_prediction" not in result.variables:
        raise PatchimpError("`by` needs the result's points. Keep all of its variables.")
    counted = counted_points(result)
    # One of several targets may be missing everywhere, and then has its groups all the same.
    held = scored_points(result).any(axis=0) & (counted | ~counted.any())
    numbers = np.full(len(held), -1)
    numbers[held], labels = pd.factorize(point_labels(result, by, "by")[held], sort=True)
    if not len(labels):
        raise PatchimpError("`by` has no label for any scored point. Check its bins or its column.")
    most = max(1, min(_MOST_GROUPS, _MOST_GROUPS_BY_POINTS // len(held), held.sum() // 2))
    if len(labels) > most:
        raise PatchimpError(
            f"`by` makes {len(labels):,} groups of {held.sum():,} points, which allow at most "
            f"{most:,}. Put numbers in bins, as in by=pd.cut(result['depth'], [0, 30, 100])."
        )
    return {label: numbers == number for number, label in enumerate(labels.tolist())}
