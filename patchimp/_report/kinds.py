"""What reports on each kind of result. `layouts.py` says what each kind holds."""

from collections.abc import Callable
from typing import NamedTuple

import xarray as xr

from patchimp._report import (
    attribution,
    attribution_intervals,
    effects,
    effects_intervals,
    skill_lost,
    skill_lost_intervals,
)
from patchimp._report.layouts import method_name
from patchimp._report.margins import Margins
from patchimp._report.parts import Importances, Part


class Kind(NamedTuple):
    """Each gives one entry for each of a part's sets of points."""

    importances: Callable[[Part, str], list[Importances]]
    margins: Callable[..., list[Margins]]  # called as `skill_lost_intervals.margins` is


_SKILL_LOST = Kind(skill_lost.importances, skill_lost_intervals.margins)
_KINDS = {
    "shapley": Kind(attribution.importances, attribution_intervals.margins),
    "effects": Kind(effects.importances, effects_intervals.margins),
}


def kind_of(result: xr.Dataset) -> Kind:
    """Most methods save changed predictions, and report the skill lost."""
    return _KINDS.get(method_name(result), _SKILL_LOST)
