"""What reports on each kind of result. `layouts.py` says what each kind holds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.strata import Within
from patchimp._report import (
    attribution,
    attribution_intervals,
    effects,
    effects_intervals,
    skill_lost,
    skill_lost_intervals,
)
from patchimp._report.layouts import method_name
from patchimp._report.margins import Deletions
from patchimp._report.parts import Importances, Part


class Kind(NamedTuple):
    """Each gives one entry for each of a part's sets of points."""

    importances: Callable[[Part, str], list[Importances]]
    # Of one result, or of the first less a second that has the same points and features.
    designs: Callable[[Sequence[xr.Dataset], Sequence[np.ndarray], Within, str], Deletions]


_SKILL_LOST = Kind(skill_lost.importances, skill_lost_intervals.designs)
_KINDS = {
    "shapley": Kind(attribution.importances, attribution_intervals.designs),
    "effects": Kind(effects.importances, effects_intervals.designs),
}


def kind_of(result: xr.Dataset) -> Kind:
    """Most methods save changed predictions, and report the skill lost."""
    return _KINDS.get(method_name(result), _SKILL_LOST)
