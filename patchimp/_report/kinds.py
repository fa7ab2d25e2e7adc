"""What reports on each kind of result. `layouts.py` says what each kind holds."""

from collections.abc import Callable
from typing import NamedTuple

import xarray as xr

from patchimp._report import attribution, attribution_intervals, effects, intervals, skill_lost
from patchimp._report.layouts import method_name
from patchimp._report.margins import Margins
from patchimp._report.parts import Part, Scores


class Kind(NamedTuple):
    """Each gives one entry for each of a part's sets of points."""

    scores: Callable[[Part, str], list[Scores]]
    margins: Callable[..., list[Margins]]  # called as `intervals.margins` is


_SKILL_LOST = Kind(skill_lost.scores, intervals.margins)
_KINDS = {
    "shapley": Kind(attribution.scores, attribution_intervals.margins),
    "effects": Kind(effects.scores, effects.margins),
}


def kind_of(result: xr.Dataset) -> Kind:
    """Most methods save changed predictions, and report the skill lost."""
    return _KINDS.get(method_name(result), _SKILL_LOST)
