"""What a table goes through before the model proper, such as a pipeline's scalers and encoders.

A step that treats each column on its own commutes with a swap, so a shortcut runs it once.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from patchimp._inputs.pool import Argument, Swap, UnitCells
from patchimp._models.adapters.composite import kind_of

_MOST_ADDED_FEATURES = 500  # by an encoder, whose sparse output the shortcuts make dense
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


@dataclass(frozen=True)
class Preparation:
    steps: Sequence[Callable[[Any], Any]]
    sources: np.ndarray  # the feed's column behind each feature that comes out
    turns: AbstractContextManager[Any]

    def __call__(self, table: Argument) -> Any:
        with self.turns:
            for step in self.steps:
                table = step(table)
        return table

    def then(self, *transformers: Any) -> "Preparation | None":
        """With some of scikit-learn's transformers added, unless one may mix columns."""
        sources = _sources_after_all(transformers, self.sources)
        if sources is None or len(sources) > len(self.sources) + _MOST_ADDED_FEATURES:
            return None
        added = [step.transform for step in transformers if step not in (None, "passthrough")]
        return Preparation([*self.steps, *added], sources, self.turns)

    def features_of(self, unit: UnitCells) -> np.ndarray:
        """The positions of the features that a unit covers."""
        return np.flatnonzero((self.sources[:, None] == unit[0].channels).any(axis=1))


def features_in(of_units: Sequence[np.ndarray], swap: Swap) -> np.ndarray:
    """The features that a swap replaces, given those of each unit."""
    return reduce(np.union1d, [of_units[number] for number in swap])


def as_numbers(table: Any) -> np.ndarray:
    if isinstance(table, pd.DataFrame):
        return table.to_numpy(float, na_value=np.nan)
    return np.asarray(table.toarray() if hasattr(table, "toarray") else table, float)


def _sources_after(step: Any, sources: np.ndarray) -> np.ndarray | None:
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
    if kind == "Pipeline":
        return _sources_after_all([part for _, part in step.steps], sources)
    return _side_by_side(step, sources) if kind == "ColumnTransformer" else None


def _sources_after_all(steps: Sequence[Any], sources: np.ndarray) -> np.ndarray | None:
    for step in steps:
        if (found := _sources_after(step, sources)) is None:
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
            if (found := _sources_after(step, sources[inputs])) is None:
                return None
            parts.append(found)
    return np.concatenate(parts)
