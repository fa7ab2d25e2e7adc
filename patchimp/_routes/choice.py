"""Find the shortcut for an adapter. Counts alone decide, so a call always takes the same route."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from patchimp._models.adapters.base import Adapter
from patchimp._models.adapters.composite import (
    kind_of,
    last_step_of,
    library_of,
    refitted,
    steps_of,
)
from patchimp._models.adapters.estimator import EstimatorAdapter
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.ensemble import EnsembleRoute, TableRoute
from patchimp._routes.first_layer.network_route import first_layer_route
from patchimp._routes.forest import forest_route
from patchimp._routes.linear import linear_route
from patchimp._routes.preparation import Estimator, Preparation
from patchimp._routes.route import Route, Workload

# A run with fewer predictions cannot earn back reading every member of a voting ensemble.
_FEWEST_PREDICTIONS_FOR_VOTING = 50_000


def find_shortcut(adapter: Adapter, workload: Workload) -> Route | None:
    """Return a shortcut that would earn back its set-up, or None if there is none.

    For a network that has none, `Unsupported` is raised with the reason.

    The ``workload`` has the units to swap, a few sample rows and the run's count of predictions.
    """
    if isinstance(adapter, EstimatorAdapter):
        return _table_route(adapter, workload)
    if isinstance(adapter, NetworkAdapter):
        return first_layer_route(adapter, workload)
    return None


def _table_route(adapter: EstimatorAdapter, workload: Workload) -> TableRoute | None:
    """Return the shortcut for an estimator that is given a table, or None if it has none.

    The route's preparation starts by putting the feed's columns as the estimator was fitted on
    them. ``feed_columns`` has the position in the feed of each of those columns.
    """
    table = workload.sample.arguments[0]
    if table.ndim != 2 or not _knows_predict_kwargs(adapter):
        return None
    if adapter.column_names is not None and isinstance(table, pd.DataFrame):
        fitted_names = adapter.columns_as_spelt_in(list(table.columns))
        feed_columns = table.columns.get_indexer(pd.Index(fitted_names))
    else:
        feed_columns = np.arange(table.shape[1])
    preparation = Preparation([adapter.aligned], feed_columns, workload.model_lock)
    return _estimator_route(adapter.predictor, preparation, workload, **adapter.predict_kwargs)


def _knows_predict_kwargs(adapter: EstimatorAdapter) -> bool:
    """Return whether a shortcut can honour every keyword that the user passes to `predict`."""
    final_step = last_step_of(adapter.predictor)
    known_keywords = {"quantiles"} if library_of(final_step) == "quantile_forest" else set()
    return adapter.predict_kwargs.keys() <= known_keywords


def _estimator_route(
    estimator: Estimator, preparation: Preparation, workload: Workload, **predict_kwargs: object
) -> TableRoute | None:
    """Return the shortcut for the model at the end of any pipelines and searches, or None.

    ``preparation`` is what the table has been through before it reaches this estimator.
    """
    *transformers, final_step = steps_of(refitted(estimator))
    whole_preparation = preparation.then(*transformers)
    if whole_preparation is None:
        return None
    model = refitted(final_step)
    if kind_of(model) == "TransformedTargetRegressor":
        return _transformed_target_route(model, whole_preparation, workload)
    if kind_of(model) in ("VotingRegressor", "VotingClassifier"):
        return _voting_route(model, whole_preparation, workload)
    linear = linear_route(model, whole_preparation, workload)
    if linear is not None:
        return linear
    return forest_route(model, whole_preparation, workload, **predict_kwargs)


def _transformed_target_route(
    model: Estimator, preparation: Preparation, workload: Workload
) -> EnsembleRoute | None:
    """Return the inner regressor's shortcut, followed by the inverse of the target's transform.

    ``preparation`` is what the table has been through before it reaches the model.
    """
    # The user's reading of the outputs applies only once the transform is undone.
    inner_workload = replace(
        workload, read_outputs=_as_columns, reads_log_odds=False, wants_exact=False
    )
    inner_route = _estimator_route(model.regressor_, preparation, inner_workload)
    if inner_route is None:
        return None
    undo_transform = partial(_back_transformed, model.transformer_, workload.read_outputs)
    return EnsembleRoute([inner_route], weights=None, undo_transform=undo_transform)


def _voting_route(
    model: Estimator, preparation: Preparation, workload: Workload
) -> EnsembleRoute | None:
    """Return the weighted mean of the members' shortcuts, or None unless they all have one.

    ``preparation`` is what the table has been through before it reaches the ensemble.
    """
    is_small_run = workload.prediction_count < _FEWEST_PREDICTIONS_FOR_VOTING
    if is_small_run or not workload.has_linear_outputs:
        return None
    # A member too small to repay a shortcut of its own must not deny one to the others.
    endless_workload = replace(workload, prediction_count=np.inf)
    member_routes = []
    for member in model.estimators_:
        route = _estimator_route(member, preparation, endless_workload)
        if route is None:
            return None
        member_routes.append(route)
    return EnsembleRoute(member_routes, _voting_weights(model))


def _voting_weights(model: Estimator) -> list[float] | None:
    """Return the weight of each member that was not dropped, or None if they weigh the same."""
    if model.weights is None:
        return None
    members = [member for _name, member in model.estimators]
    weighted_members = zip(model.weights, members, strict=True)
    return [weight for weight, member in weighted_members if member != "drop"]


def _as_columns(predictions: np.ndarray, n_rows: int) -> np.ndarray:
    """Return a regressor's predictions as (row, output)."""
    return np.reshape(predictions, (n_rows, -1))


def _back_transformed(
    transformer: Estimator,
    read_outputs: Callable[[object, int], np.ndarray],
    predictions: np.ndarray,
) -> np.ndarray:
    """Undo a target's transform on (row, output) predictions, and read the outputs from them."""
    return read_outputs(transformer.inverse_transform(predictions), len(predictions))
