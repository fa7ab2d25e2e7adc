"""The forest shortcut: walk only the paths that a swap changes."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from patchimp._models.adapters.composite import library_of
from patchimp._routes.forest.forest_route import ForestRoute
from patchimp._routes.preparation import Preparation
from patchimp._routes.route import Route, Workload

# Below these the shortcut cannot earn back reading the trees, and then loading the compiled kernel.
_FEWEST_PREDICTIONS = 10_000
_FEWEST_STEPS = 1e8  # of direct prediction, from a split to the next
_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost", "quantile_forest")


def forest_route(
    model: Any, preparation: Preparation, workload: Workload, **options: Any
) -> Route | None:
    """The route for a tree model. Only a quantile forest takes an option, its ``quantiles``."""
    library = library_of(model)
    is_known = library in _LIBRARIES and find_spec("numba")
    if workload.predictions < _FEWEST_PREDICTIONS or not is_known:
        return None
    forest = import_module(f"{__name__}.{library}").read(model, **options)
    if forest is None:
        return None
    depths = sum(len(tree.left).bit_length() for tree in forest.trees)
    if workload.predictions * depths < _FEWEST_STEPS:
        return None
    prepared = preparation.then(forest.transformer)
    return ForestRoute(forest, prepared, workload) if prepared else None
