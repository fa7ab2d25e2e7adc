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
from patchimp._report.facets import Facet, Importances
from patchimp._report.layouts import method_name
from patchimp._report.margins import Deletions


class Reporter(NamedTuple):
    """Each gives one entry for each of a facet's sets of points."""

    importances: Callable[[Facet, str], list[Importances]]
    # Of one result, or of the first less a second that has the same points and features.
    designs: Callable[[Sequence[xr.Dataset], Sequence[np.ndarray], Within, str], Deletions]


_SKILL_LOST = Reporter(skill_lost.importances, skill_lost_intervals.designs)
_BY_METHOD = {
    "shapley": Reporter(attribution.importances, attribution_intervals.designs),
    "effects": Reporter(effects.importances, effects_intervals.designs),
}


def reporter_of(result: xr.Dataset) -> Reporter:
    """Most methods save changed predictions, and report the skill lost."""
    return _BY_METHOD.get(method_name(result), _SKILL_LOST)
