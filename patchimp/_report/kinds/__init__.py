"""The kinds of result. To add one, subclass `Kind` and list it here."""

import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._report.kinds.attribution.kind import AttributionKind
from patchimp._report.kinds.effects.kind import EffectsKind
from patchimp._report.kinds.interactions.kind import InteractionsKind
from patchimp._report.kinds.kind import Kind
from patchimp._report.kinds.maps.contents import holds_maps
from patchimp._report.kinds.maps.kind import MapKind
from patchimp._report.kinds.plain import PlainKind
from patchimp._report.kinds.selection import SelectionKind
from patchimp._report.kinds.skill_lost.kind import SkillLostKind
from patchimp._report.layout import not_a_result

_KINDS = {
    kind.name: kind
    for kind in (
        SkillLostKind(),
        AttributionKind(),
        EffectsKind(),
        SelectionKind(),
        InteractionsKind(),
        PlainKind(),
    )
}
_MAP_KIND = MapKind()  # A map is known by its variables, as arithmetic drops its attributes.
# Releases 0.1 and 0.2 saved no kind, but each of their kinds has a variable that the others lack.
_EARLY_KIND_BY_VARIABLE = {
    "greater_is_better": SkillLostKind.name,
    "absolute_attribution": AttributionKind.name,
    "local_effect": EffectsKind.name,
}


def kind_of(result: object) -> Kind:
    """Return the kind of a result, or refuse something that is none."""
    if holds_maps(result):
        return _MAP_KIND
    if not isinstance(result, xr.Dataset):
        raise not_a_result(result)
    name = result.attrs.get("kind") or _early_kind(result)
    if name not in _KINDS:
        raise PatchimpError(
            f"This result is of the kind {name!r}, which a later release made. Upgrade patchimp."
        )
    return _KINDS[name]


def _early_kind(result: xr.Dataset) -> str:
    """Name the kind of a result from an early release, which saved none, by its variables."""
    for variable, name in _EARLY_KIND_BY_VARIABLE.items():
        if variable in result.variables:
            return name
    return SkillLostKind.name  # whose check then says what the result lacks


def checked(result: xr.Dataset) -> xr.Dataset:
    """Return a result with its usual dimensions, however it was narrowed, or refuse it."""
    return kind_of(result).checked(result)
