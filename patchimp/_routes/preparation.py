"""What a table goes through before the model proper, such as a pipeline's scalers and encoders.

If every step treats each column on its own, it makes no difference whether a swap is made before
the steps or after them. A shortcut then runs them once, and swaps the prepared columns. For that
it must know each prepared column's *origin*: the position of the feed's column that it comes from.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._inputs.pool import Argument, Swap, UnitCells
from patchimp._models.adapters.composite import Estimator, kind_of

Table: TypeAlias = Any  # what such a step takes or gives: an array, a DataFrame or a sparse matrix

_MOST_ADDED_COLUMNS = 500  # by an encoder, whose sparse output the shortcuts make dense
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
    """Steps that each treat every column on its own, and where their columns come from."""

    steps: Sequence[Callable[[Table], Table]]
    origins: np.ndarray  # for each prepared column, the position of its column in the feed
    # The adapter's lock. A ColumnTransformer resets the process's warning filters as it runs,
    # which two threads cannot safely do at once.
    model_lock: AbstractContextManager[object]

    def __call__(self, table: Argument) -> Table:
        """Take the feed's table through the steps before the model, such as its scalers."""
        with self.model_lock:
            for step in self.steps:
                table = step(table)
        return table

    def then(self, *transformers: Estimator) -> "Preparation | None":
        """Return this preparation followed by some of scikit-learn's transformers.

        Return None if one of them may mix columns, or if they add too many. A prepared column's
        origin is the position of the feed's column that it comes from.
        """
        origins = _origins_after_all(transformers, self.origins)
        if origins is None or len(origins) > len(self.origins) + _MOST_ADDED_COLUMNS:
            return None
        added_steps = [step.transform for step in transformers if not _is_placeholder(step)]
        return Preparation([*self.steps, *added_steps], origins, self.model_lock)

    def columns_of(self, unit: UnitCells) -> np.ndarray:
        """Return the positions of a unit's columns once a pipeline's steps have made them."""
        cells_in_table = unit[0]  # the table is the model's only argument
        return np.flatnonzero(np.isin(self.origins, cells_in_table.channels))


def swapped_columns(columns_by_unit: Sequence[np.ndarray], swap: Swap) -> np.ndarray:
    """Return the sorted positions of the prepared columns that a swap replaces."""
    return reduce(np.union1d, [columns_by_unit[unit] for unit in swap])


def as_numbers(table: Table) -> np.ndarray:
    """Return a table as a dense (row, column) array of floats, with NaN for what is missing."""
    if isinstance(table, pd.DataFrame):
        return table.to_numpy(float, na_value=np.nan)
    if hasattr(table, "toarray"):
        table = table.toarray()
    return np.asarray(table, float)


def _is_placeholder(step: Estimator) -> bool:
    """Return whether a pipeline's step stands for doing nothing."""
    return step in (None, "passthrough")


def _origins_after_all(steps: Sequence[Estimator], origins: np.ndarray) -> np.ndarray | None:
    """Return which of the feed's columns each column comes from, after some pipeline steps.

    ``origins`` says the same of the columns before them. Return None if a step may mix columns.
    """
    for step in steps:
        next_origins = _origins_after(step, origins)
        if next_origins is None:
            return None
        origins = next_origins
    return origins


def _origins_after(step: Estimator, origins: np.ndarray) -> np.ndarray | None:
    """Return which of the feed's columns each column comes from, after one pipeline step.

    ``origins`` says the same of the columns before it. Return None if it may mix columns.
    """
    kind = kind_of(step)
    if _is_placeholder(step) or kind in _ONE_TO_ONE:
        return origins
    if kind == "FunctionTransformer":
        return origins if _is_cell_by_cell(step.func) else None
    if kind in _SELECTORS:
        return origins[step.get_support()]
    if kind == "OneHotEncoder":
        return np.repeat(origins, _one_hot_widths(step))
    if kind == "SimpleImputer":
        return _origins_after_imputer(step, origins)
    if kind == "Pipeline":
        return _origins_after_all([inner_step for _name, inner_step in step.steps], origins)
    if kind == "ColumnTransformer":
        return _origins_after_column_transformer(step, origins)
    return None


def _is_cell_by_cell(function: Callable[..., object] | None) -> bool:
    """Return whether a FunctionTransformer's function is known to treat each cell on its own."""
    from sklearn.utils import check_array

    if function is None:  # the identity
        return True
    if isinstance(function, np.ufunc):
        return function.signature is None  # one with a signature, such as matmul, takes whole axes
    # Histogram boosting passes its numeric columns through a `partial` of `check_array`.
    return getattr(function, "func", None) is check_array


def _one_hot_widths(encoder: Estimator) -> list[int]:
    """Return how many columns a OneHotEncoder makes of each column that it takes."""
    widths = [len(categories) for categories in encoder.categories_]
    for column, infrequent in enumerate(getattr(encoder, "infrequent_categories_", [])):
        if infrequent is not None:
            widths[column] -= len(infrequent) - 1  # they share one column
    if encoder.drop_idx_ is not None:
        for column, dropped_category in enumerate(encoder.drop_idx_):
            if dropped_category is not None:
                widths[column] -= 1
    return widths


def _origins_after_imputer(imputer: Estimator, origins: np.ndarray) -> np.ndarray | None:
    """Return which of the feed's columns each imputed column, and then each flag, comes from.

    ``origins`` says the same of the columns that it takes. Return None if the imputer drops a
    column, as it does with one that was empty in training.
    """
    flagged_columns = imputer.indicator_.features_ if imputer.add_indicator else []
    if len(imputer.get_feature_names_out()) != len(origins) + len(flagged_columns):
        return None
    return np.concatenate([origins, origins[flagged_columns]])


def _origins_after_column_transformer(
    transformer: Estimator, origins: np.ndarray
) -> np.ndarray | None:
    """Return which of the feed's columns each column of a ColumnTransformer comes from.

    ``origins`` says the same of the columns that it takes. Return None if a branch may mix columns.
    """
    origins_by_branch = []
    unselected = np.arange(transformer.n_features_in_)
    for name, step, selection in transformer.transformers_:
        # The remainder comes last. Some releases of scikit-learn warn if its selection is read.
        columns = unselected if name == "remainder" else _selected_columns(transformer, selection)
        unselected = np.setdiff1d(unselected, columns)
        if step == "drop" or len(columns) == 0:
            continue
        branch_origins = _origins_after(step, origins[columns])
        if branch_origins is None:
            return None
        origins_by_branch.append(branch_origins)
    return np.concatenate(origins_by_branch)


def _selected_columns(transformer: Estimator, selection: Any) -> np.ndarray:
    """Return the positions of the columns that one branch of a ColumnTransformer takes.

    The user's ``selection`` is a name or a position, a list or slice of either, or a mask.
    """
    names = getattr(transformer, "feature_names_in_", None)
    position_by_name = pd.Series(np.arange(transformer.n_features_in_), index=names)
    if isinstance(selection, slice):
        keys = [selection.start, selection.stop]
    else:
        keys = selection = np.atleast_1d(selection).tolist()
    is_by_name = any(isinstance(key, str) for key in keys)
    selected = position_by_name.loc[selection] if is_by_name else position_by_name.iloc[selection]
    return selected.to_numpy()
