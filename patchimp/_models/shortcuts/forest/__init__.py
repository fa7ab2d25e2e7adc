"""The forest shortcut: walk only the paths that a swap changes."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from patchimp._models.adapters.base import Workload
from patchimp._models.route import Route
from patchimp._models.shortcuts.forest.route import ForestRoute
from patchimp._models.shortcuts.preparation import Preparation, library_of

# Seconds of direct prediction below which the shortcut cannot earn back reading the trees, and
# importing Numba and loading the compiled kernel as well.
_WORTH_READING = 0.05
_WORTH_LOADING = 1.5
_MOST_SWAPS = 65_534  # the kernel numbers them in 16 bits


def forest_route(model: Any, preparation: Preparation, workload: Workload) -> Route | None:
    """The route for a tree model of scikit-learn, XGBoost or LightGBM."""
    least = _WORTH_READING if f"{__name__}.kernel" in sys.modules else _WORTH_LOADING
    if workload.direct_seconds < least or len(workload.swaps) > _MOST_SWAPS:
        return None
    library = library_of(model)
    if library not in ("sklearn", "xgboost", "lightgbm") or find_spec("numba") is None:
        return None
    forest = import_module(f"{__name__}.{library}").read(model)
    prepared = forest and preparation.then(forest.transformer)
    return ForestRoute(forest, prepared, workload) if prepared else None
