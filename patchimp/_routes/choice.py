"""Find the shortcut for an adapter. Counts alone decide, so a call always takes the same route."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from patchimp._models.adapters.base import Adapter
from patchimp._models.adapters.composite import end_step, kind_of, library_of, refitted, steps_of
from patchimp._models.adapters.estimator import EstimatorAdapter
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.ensemble import EnsembleRoute
from patchimp._routes.first_layer.network_route import FirstLayerRoute
from patchimp._routes.forest import forest_route
from patchimp._routes.linear import linear_route
from patchimp._routes.preparation import Preparation
from patchimp._routes.route import Route, Workload

_WORTH_READING_ALL = 50_000  # predictions, for an ensemble's members


def find_shortcut(adapter: Adapter, workload: Workload) -> Route | None:
    """A route that would earn back its set-up. `Unsupported` says why a network has none."""
    if isinstance(adapter, EstimatorAdapter):
        return _table_route(adapter, workload)
    if isinstance(adapter, NetworkAdapter):
        module = import_module(f"patchimp._routes.first_layer.{adapter.framework.lower()}.network")
        return FirstLayerRoute(getattr(module, f"{adapter.framework}Network"), adapter, workload)
    return None


def _table_route(adapter: EstimatorAdapter, workload: Workload) -> Route | None:
    table, options = workload.sample.arguments[0], adapter.predict_kwargs
    has_quantiles = library_of(end_step(adapter.predictor, -1)) == "quantile_forest"
    if options.keys() - ({"quantiles"} if has_quantiles else set()) or table.ndim != 2:
        return None
    columns = np.arange(table.shape[1])
    if adapter.names is not None and isinstance(table, pd.DataFrame):
        columns = table.columns.get_indexer(pd.Index(adapter.own_spelling(list(table.columns))))
    preparation = Preparation([adapter.aligned], columns, adapter.turns)
    return _estimator_route(adapter.predictor, preparation, workload, **options)


def _estimator_route(
    estimator: Any, preparation: Preparation, workload: Workload, **options: Any
) -> Route | None:
    *steps, last = steps_of(refitted(estimator))
    if (prepared := preparation.then(*steps)) is None:
        return None
    last = refitted(last)
    if kind_of(last) == "TransformedTargetRegressor":
        inner = _estimator_route(last.regressor_, prepared, replace(workload, read=_as_columns))
        return inner and EnsembleRoute(
            [inner], None, partial(_back, last.transformer_, workload.read)
        )
    if kind_of(last) in ("VotingRegressor", "VotingClassifier"):
        if workload.predictions < _WORTH_READING_ALL or not workload.keeps_sums:
            return None
        insisting = replace(workload, predictions=np.inf)
        members = [_estimator_route(own, prepared, insisting) for own in last.estimators_]
        routes = [route for route in members if route]
        return EnsembleRoute(routes, last._weights_not_none) if all(members) else None
    return linear_route(last, prepared, workload) or forest_route(
        last, prepared, workload, **options
    )


def _as_columns(raw: Any, rows: int) -> np.ndarray:
    return np.reshape(raw, (rows, -1))


def _back(transformer: Any, read: Any, predictions: np.ndarray) -> np.ndarray:
    return read(transformer.inverse_transform(predictions), len(predictions))
