"""The forest shortcut: walk only the paths that a swap changes."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from patchimp._models.adapters.base import Workload
from patchimp._models.route import Route

_KERNEL = f"{__name__}.kernel"
# Seconds of direct prediction below which the shortcut cannot earn back reading the trees, and
# importing Numba and loading the compiled kernel as well.
_WORTH_READING = 0.05
_WORTH_LOADING = 1.5


def forest_route(model: Any, names: Sequence[str] | None, workload: Workload) -> Route | None:
    """The route for a tree model that takes the named columns, or all of them by position."""
    library = type(model).__module__.partition(".")[0]
    least = _WORTH_READING if _KERNEL in sys.modules else _WORTH_LOADING
    if library not in ("sklearn", "xgboost", "lightgbm") or workload.direct_seconds < least:
        return None
    if find_spec("numba") is None:
        return None
    from patchimp._models.shortcuts.forest.route import ForestRoute, numeric_columns

    columns = numeric_columns(workload.sample.arguments, names)
    forest = None if columns is None else import_module(f"{__name__}.{library}").read(model)
    if columns is None or forest is None:
        return None
    return ForestRoute(forest, columns, workload)
