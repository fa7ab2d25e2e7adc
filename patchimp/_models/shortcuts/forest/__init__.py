"""The forest shortcut: walk only the paths that a swap changes."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from patchimp._models.adapters.base import Workload
from patchimp._models.route import Argument, Route
from patchimp._models.shortcuts.forest.route import ForestRoute
from patchimp._models.shortcuts.forest.steps import kind_of, sources_after_all

# Seconds of direct prediction below which the shortcut cannot earn back reading the trees, and
# importing Numba and loading the compiled kernel as well.
_WORTH_READING = 0.05
_WORTH_LOADING = 1.0
_MOST_SWAPS = 65_534  # the kernel numbers them in 16 bits
_MOST_ADDED_FEATURES = 500  # by encoders, whose sparse output the kernel makes dense


def forest_route(
    model: Any, align: Callable[[Argument], Argument], columns: np.ndarray, workload: Workload
) -> Route | None:
    """The route for a tree model, or a pipeline that ends in one.

    ``align`` makes the model's own table from a block's, and ``columns`` says where each of its
    columns lies in the block's.
    """
    least = _WORTH_READING if f"{__name__}.kernel" in sys.modules else _WORTH_LOADING
    if workload.direct_seconds < least or len(workload.swaps) > _MOST_SWAPS:
        return None
    *steps, last = [step for _, step in model.steps] if kind_of(model) == "Pipeline" else [model]
    library = type(last).__module__.partition(".")[0]
    if library not in ("sklearn", "xgboost", "lightgbm") or find_spec("numba") is None:
        return None
    if (forest := import_module(f"{__name__}.{library}").read(last)) is None:
        return None
    steps = [step for step in [*steps, forest.preparation] if step not in (None, "passthrough")]
    sources = sources_after_all(steps, columns)
    if sources is None or len(sources) > len(columns) + _MOST_ADDED_FEATURES:
        return None
    return ForestRoute(forest, [align, *(step.transform for step in steps)], sources, workload)
