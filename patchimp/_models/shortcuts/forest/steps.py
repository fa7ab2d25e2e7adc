"""Which column each feature comes from, for the steps that treat every column on its own.

Such a step commutes with a swap, so rows go through it once, before any swap is made.
"""

from typing import Any

import numpy as np

_ONE_TO_ONE = (
    "MaxAbsScaler",
    "MinMaxScaler",
    "OrdinalEncoder",
    "PowerTransformer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
)
_SELECTORS = ("RFE", "RFECV", "SelectFromModel", "SelectKBest", "VarianceThreshold")


def kind_of(step: Any) -> str:
    """The name of one of scikit-learn's own classes; a subclass may do anything, so has none."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else ""


def sources_after(step: Any, sources: np.ndarray) -> np.ndarray | None:
    """The source of each output, given each input's; None for a step that may mix them."""
    kind = kind_of(step)
    if step in (None, "passthrough") or kind in _ONE_TO_ONE:
        return sources
    if kind == "FunctionTransformer":
        return sources if _is_cell_by_cell(step.func) else None
    if kind in _SELECTORS:
        return sources[step.get_support()]
    if kind == "OneHotEncoder":
        return np.repeat(sources, step._n_features_outs)
    if kind == "SimpleImputer":
        flagged = step.indicator_.features_ if step.add_indicator else []
        drops_none = len(step.get_feature_names_out()) == len(sources) + len(flagged)
        return np.concatenate([sources, sources[flagged]]) if drops_none else None
    if kind == "ColumnTransformer":
        return _side_by_side(step, sources)
    return (
        sources_after_all([part for _, part in step.steps], sources) if kind == "Pipeline" else None
    )


def sources_after_all(steps: list[Any], sources: np.ndarray) -> np.ndarray | None:
    for step in steps:
        if (found := sources_after(step, sources)) is None:
            return None
        sources = found
    return sources


def _is_cell_by_cell(function: Any) -> bool:
    from sklearn.utils import check_array

    if isinstance(function, np.ufunc):
        return function.signature is None
    return function is None or getattr(function, "func", None) is check_array  # in a `partial`


def _side_by_side(transformer: Any, sources: np.ndarray) -> np.ndarray | None:
    parts = []
    for name, step, _ in transformer.transformers_:
        inputs = transformer._transformer_to_input_indices[name]
        if step != "drop" and len(inputs):
            if (found := sources_after(step, sources[inputs])) is None:
                return None
            parts.append(found)
    return np.concatenate(parts)
