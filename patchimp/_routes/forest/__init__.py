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


def forest_route(model: Any, preparation: Preparation, workload: Workload) -> Route | None:
    """The route for a tree model of scikit-learn, XGBoost or LightGBM."""
    library = library_of(model)
    is_known = library in ("sklearn", "xgboost", "lightgbm") and find_spec("numba")
    if workload.predictions < _FEWEST_PREDICTIONS or not is_known:
        return None
    forest = import_module(f"{__name__}.{library}").read(model)
    if forest is None:
        return None
    depths = sum(len(tree.left).bit_length() for tree in forest.trees)
    prepared = workload.predictions * depths >= _FEWEST_STEPS and preparation.then(
        forest.transformer
    )
    return ForestRoute(forest, prepared, workload) if prepared else None
