"""Anything with ``predict_proba`` or ``predict``: scikit-learn's estimators and their like."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters.base import Adapter
from patchimp._models.adapters.composite import (
    end_step,
    is_forest,
    library_of,
    nested,
    on_one_thread,
    refitted,
)
from patchimp._models.adapters.tabular import (
    BATCH_ROWS,
    bytes_for,
    check_width,
    not_fitted,
    select_columns,
)

LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_KERNEL_ROWS = ("X_train_", "X_fit_")  # of Gaussian processes and kernel ridge
_TRAINING_ROWS = (*_KERNEL_ROWS, "_fit_X")  # and of nearest neighbours
_WEIGHTS = ("coef_", "intercept_", "dual_coef_", "coefs_", "intercepts_", "mean_", "scale_")
_MEMBERS = ("estimators_", "transformers_", "transformer_list")
_INNER_CELLS = 1 << 20  # in a call's kernel matrix or widest hidden layer


class EstimatorAdapter(Adapter):
    """Gives an estimator its columns in the form and the order that it was fitted on."""

    layout: Layout = "table"

    def read_model(self, predictor: Any) -> None:
        self.check_usable()
        self.predictor = on_one_thread(predictor)
        parts = list(nested(predictor))
        self.thread_safe = all(map(_shares_threads, parts))
        self.uses_lightgbm = "lightgbm" in map(library_of, parts)
        self.names = self.fitted_names()
        self.width = self.fitted_width()
        self.unread = _dropped_columns(predictor)
        if self.width:
            self.batch_bytes = bytes_for(_batch_rows(predictor), self.width)

    def check_usable(self) -> None:
        """Refuse a model that is unfitted, or that gives classes without probabilities."""
        last = end_step(self.predictor, -1)
        if library_of(last) in LIBRARIES and hasattr(last, "fit"):
            _check_fitted(last)
        has_classes = len(getattr(self.predictor, "classes_", ())) > 0
        if has_classes and not hasattr(self.predictor, "predict_proba"):
            raise PatchimpError(
                f"This {type(last).__name__} predicts classes but no probabilities, which the "
                "metrics need. Fit it inside scikit-learn's CalibratedClassifierCV."
            )

    def fitted_names(self) -> list[str] | None:
        """The names of the columns that it was fitted on, if they had any."""
        first = end_step(self.predictor, 0)
        names = getattr(first, "feature_names_in_", None)
        if names is not None:
            return [str(name) for name in names]
        names = getattr(first, "feature_names_", None) or []  # CatBoost's; it numbers an array's
        return None if all(str(name).isdigit() for name in names) else list(names)

    def fitted_width(self) -> int | None:
        """How many columns it was fitted on, if it says."""
        return getattr(end_step(self.predictor, 0), "n_features_in_", None) or None

    def __call__(self, *arguments: Argument) -> Any:
        if len(arguments) == 1 and arguments[0].ndim == 2:
            arguments = (self.aligned(arguments[0]),)
        return self.predict(*arguments)

    def predict(self, *arguments: Argument) -> Any:
        method = getattr(self.predictor, "predict_proba", None) or self.predictor.predict
        return method(*arguments, **self.predict_kwargs)

    def aligned(self, table: Argument) -> Argument:
        """The table as the model saw it when fitted: a frame in its order, or an array."""
        if self.names is not None and isinstance(table, pd.DataFrame):
            return select_columns(table, self.columns(list(table.columns)) or ())
        if self.width is None:
            return table
        check_width(table, self.width)
        if self.names is None:
            return np.asarray(table)
        return pd.DataFrame(table, columns=self.names, copy=False)

    def columns(self, available: Sequence[str]) -> Sequence[str] | None:
        if self.names is None:
            return None
        return [name for name in self.own_spelling(available) if name not in self.unread]

    def classes(self) -> Sequence[Any] | None:
        classes = getattr(self.predictor, "classes_", None)
        if classes is None or len(classes) == 0 or np.ndim(classes[0]):  # a list for each output
            return None
        return np.asarray(classes).tolist()

    def training_table(self) -> pd.DataFrame | np.ndarray | None:
        kept = (getattr(refitted(self.predictor), name, None) for name in _TRAINING_ROWS)
        rows = next((rows for rows in kept if isinstance(rows, np.ndarray)), None)
        if rows is None or self.names is None:
            return rows
        return pd.DataFrame(rows, columns=self.names)

    def weights_digest(self) -> str | None:
        parts = nested(self.predictor)
        return digest(array for part in parts for array in _weights(part))

    def own_spelling(self, available: Sequence[str]) -> list[str]:
        """The model's columns as the data spell them: LightGBM stores "a b" as "a_b"."""
        names = self.names or []
        if not self.uses_lightgbm:
            return names
        spellings = {name.replace(" ", "_"): name for name in available}
        return [name if name in available else spellings.get(name, name) for name in names]


def _check_fitted(estimator: Any) -> None:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise not_fitted(estimator) from None


def _batch_rows(estimator: Any) -> int:
    last = end_step(estimator, -1)
    widths = [np.shape(getattr(last, name, ()))[0] for name in _KERNEL_ROWS]
    widths += [len(layer) for layer in getattr(last, "intercepts_", [])]
    return int(np.clip(_INNER_CELLS // max(*widths, 1), 1, BATCH_ROWS))


def _dropped_columns(estimator: Any) -> frozenset[str]:
    """What a leading ColumnTransformer was fitted beside but never reads, such as the target."""
    first = end_step(estimator, 0)
    if not hasattr(first, "transformers_") or not hasattr(first, "feature_names_in_"):
        return frozenset()
    name, action, columns = first.transformers_[-1]
    if (name, action) != ("remainder", "drop"):
        return frozenset()
    if np.asarray(columns).dtype.kind in "ib":
        columns = first.feature_names_in_[columns]
    return frozenset(map(str, columns))


def _shares_threads(estimator: Any) -> bool:
    """Not a user's own code, nor scikit-learn's job loop, which resets the warning filters."""
    has_members = any(hasattr(estimator, name) for name in _MEMBERS)
    loops = has_members and hasattr(estimator, "n_jobs") and not is_forest(estimator)
    return library_of(estimator) in LIBRARIES and not hasattr(estimator, "func") and not loops


def _weights(estimator: Any) -> Iterator[Any]:
    state = getattr(estimator, "__dict__", {})
    for name in _WEIGHTS:
        arrays = state.get(name, [])
        for array in arrays if isinstance(arrays, list) else [arrays]:
            if np.asarray(array).dtype.kind == "f":
                yield array
    if library_of(estimator) == "xgboost" and hasattr(estimator, "get_dump"):
        yield "".join(estimator.get_dump()).encode()
    elif library_of(estimator) == "lightgbm" and hasattr(estimator, "model_to_string"):
        yield estimator.model_to_string().partition("end of trees")[0].encode()
    elif library_of(estimator) == "sklearn":
        # Field by field, as the padding between the fields of a node is arbitrary.
        if "tree_" in state:
            yield from (estimator.tree_.feature, estimator.tree_.threshold, estimator.tree_.value)
        for tree in chain.from_iterable(state.get("_predictors", [])):
            yield from (tree.nodes[field] for field in ("feature_idx", "num_threshold", "value"))
