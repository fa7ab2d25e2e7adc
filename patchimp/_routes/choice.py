"""Find the shortcut for an adapter. Counts alone decide, so a call always takes the same route."""

from importlib import import_module

import numpy as np
import pandas as pd

from patchimp._models.adapters.base import Adapter
from patchimp._models.adapters.composite import refitted, steps_of
from patchimp._models.adapters.estimator import EstimatorAdapter
from patchimp._routes.first_layer.network_route import FirstLayerRoute
from patchimp._routes.forest import forest_route
from patchimp._routes.linear import linear_route
from patchimp._routes.preparation import Preparation
from patchimp._routes.route import Route, Workload

# By name, so that no other framework is imported.
_NETWORKS = {"TorchAdapter": "Torch", "KerasAdapter": "Keras", "OnnxAdapter": "Onnx"}


def find_shortcut(adapter: Adapter, workload: Workload) -> Route | None:
    """A route that would earn back its set-up. `Unsupported` says why a network has none."""
    if isinstance(adapter, EstimatorAdapter):
        return _table_route(adapter, workload)
    if framework := _NETWORKS.get(type(adapter).__name__):
        module = import_module(f"patchimp._routes.first_layer.{framework.lower()}.network")
        return FirstLayerRoute(getattr(module, f"{framework}Network"), adapter, workload)
    return None


def _table_route(adapter: EstimatorAdapter, workload: Workload) -> Route | None:
    table = workload.sample.arguments[0]
    if adapter.predict_kwargs or table.ndim != 2:
        return None
    columns = np.arange(table.shape[1])
    if adapter.names is not None and isinstance(table, pd.DataFrame):
        columns = table.columns.get_indexer(pd.Index(adapter.own_spelling(list(table.columns))))
    *steps, last = steps_of(refitted(adapter.predictor))
    if (prepared := Preparation([adapter.aligned], columns, adapter.turns).then(*steps)) is None:
        return None
    last = refitted(last)
    return linear_route(last, prepared, workload) or forest_route(last, prepared, workload)
