"""Split a result by target, by family of models and by group of points. Nothing is scored here."""

from collections.abc import Hashable

import xarray as xr

from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.kinds import kind_of
from patchimp._report.kinds.kind import Facet, Key
from patchimp._report.points import PointLabels
from patchimp._report.selection import by_target


def facets_of(
    result: xr.Dataset, metric: str | None, target: object, by: PointLabels | None = None
) -> list[Facet]:
    """Check a result, and return a facet for each family of each of its targets."""
    kind = kind_of(result)
    result_of_target = by_target(result, metric, target)
    facets = []
    for name, of_target in result_of_target.items():
        target_key: Key = {"target": name} if len(result_of_target) > 1 else {}
        facets += kind.facets(target_key, of_target, by)
    return facets


def only_facet(
    result: xr.Dataset, metric: str | None, target: object, family: str | None, purpose: str
) -> Facet:
    """Return the one facet of a result that the arguments leave, or refuse several.

    ``purpose`` names what needs it, such as "A map", and begins the error.
    """
    facets = facets_of(result, metric, target)
    if family is not None:
        families = [label for label in _labels(facets, key_name="family") if label is not None]
        if family not in families:
            raise unknown("family", family, families)
        facets = [facet for facet in facets if facet.key["family"] == family]
    for key_name in ("target", "family"):
        choices = _labels(facets, key_name)
        if len(choices) > 1:
            raise PatchimpError(
                f"{purpose} shows one {key_name}. Pass `{key_name}` as one of {listing(choices)}."
            )
    return facets[0]


def _labels(facets: list[Facet], key_name: str) -> list[Hashable]:
    """Return the facets' distinct targets or families, in order; None for one that has none."""
    return list(dict.fromkeys(facet.key.get(key_name) for facet in facets))
