"""The forest shortcut: walk only the paths that a swap changes.

A reader turns a library's model into a `Forest`, and `ForestRoute` passes that to kernels that
Numba compiles. Importing a reader does not import its library, and Numba is imported only when a
kernel is first needed.
"""

from collections.abc import Callable
from importlib.util import find_spec

from patchimp._models.adapters.composite import library_of
from patchimp._routes.forest.catboost import read_catboost
from patchimp._routes.forest.lightgbm import read_lightgbm
from patchimp._routes.forest.quantile_forest import read_quantile_forest
from patchimp._routes.forest.route import ForestRoute, outputs_are_leaf_sums
from patchimp._routes.forest.sklearn import read_sklearn
from patchimp._routes.forest.trees import Forest
from patchimp._routes.forest.xgboost import read_xgboost
from patchimp._routes.preparation import Estimator, Preparation
from patchimp._routes.route import Workload

_READERS: dict[str, Callable[..., Forest | None]] = {
    "catboost": read_catboost,
    "lightgbm": read_lightgbm,
    "quantile_forest": read_quantile_forest,
    "sklearn": read_sklearn,
    "xgboost": read_xgboost,
}

# A run with fewer predictions cannot earn back reading the trees.
_FEWEST_PREDICTIONS = 10_000
# A run in which direct prediction would pass fewer splits cannot earn back loading the kernel.
_FEWEST_SPLITS_PASSED = 1e8


def forest_route(
    model: Estimator, preparation: Preparation, workload: Workload, **predict_kwargs: object
) -> ForestRoute | None:
    """Return the route for a tree model that can be read, if the run would gain by it.

    Only a quantile forest may have ``predict_kwargs``, and only its ``quantiles``.

    ``preparation`` is a pipeline's steps before the model. ``workload`` counts the run's
    predictions, and may want exact Shapley values, which a plain sum of leaves gives.
    """
    read_forest = _READERS.get(library_of(model))
    if read_forest is None or find_spec("numba") is None:
        return None
    if workload.prediction_count < _FEWEST_PREDICTIONS and not workload.wants_exact:
        return None
    forest = read_forest(model, **predict_kwargs)
    if forest is None:
        return None
    gives_exact_values = workload.wants_exact and outputs_are_leaf_sums(forest, workload)
    if not gives_exact_values and not _repays_the_kernel(forest, workload.prediction_count):
        return None
    whole_preparation = preparation.then(forest.transformer)
    if whole_preparation is None:
        return None
    return ForestRoute(forest, whole_preparation, workload)


def _repays_the_kernel(forest: Forest, prediction_count: float) -> bool:
    """Return whether making so many predictions directly would outlast loading the kernel."""
    # A balanced tree is about as deep as the base-2 logarithm of its number of nodes.
    splits_per_prediction = sum(len(tree.left).bit_length() for tree in forest.trees)
    splits_passed = prediction_count * splits_per_prediction
    return prediction_count >= _FEWEST_PREDICTIONS and splits_passed >= _FEWEST_SPLITS_PASSED
