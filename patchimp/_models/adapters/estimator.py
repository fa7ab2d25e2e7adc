"""Anything with ``predict_proba`` or ``predict``: scikit-learn's estimators and their like."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._models.adapters.base import Adapter, Layout, Workload
from patchimp._models.route import Argument, Route
from patchimp._models.shortcuts.forest import forest_route
from patchimp._models.shortcuts.linear import linear_route
from patchimp._models.shortcuts.preparation import Preparation, kind_of

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_KERNEL_ROWS = ("X_train_", "X_fit_")  # of Gaussian processes and kernel ridge
_TRAINING_ROWS = (*_KERNEL_ROWS, "_fit_X")  # and of nearest neighbours
_WEIGHTS = ("coef_", "intercept_", "dual_coef_", "coefs_", "intercepts_", "mean_", "scale_")

# What a model makes of a narrow table (hidden layers, spline bases) is far larger than the table.
BATCH_ROWS = 32_768
_INNER_CELLS = 1 << 20  # in a call's kernel matrix or widest hidden layer


class EstimatorAdapter(Adapter):
    """Gives an estimator its columns in the form and the order that it was fitted on."""

    layout: Layout = "table"

    def __init__(
        self, predictor: Any, device: str | None, predict_kwargs: Mapping[str, Any]
    ) -> None:
        super().__init__(predictor, device, predict_kwargs)
        self.check_usable()
        self.predictor = _on_one_thread(predictor)
        self.thread_safe = all(map(_runs_no_user_code, _nested(predictor)))
        self.names = self.fitted_names()
        self.width = self.fitted_width()
        self.unread = _dropped_columns(predictor)
        if self.width:
            self.batch_bytes = bytes_for(_batch_rows(predictor), self.width)

    def check_usable(self) -> None:
        """Refuse a model that is unfitted, or that gives classes without probabilities."""
        last = _end(self.predictor, -1)
        if _library(last) in _LIBRARIES and hasattr(last, "fit") and not _is_fitted(last):
            raise not_fitted(last)
        if len(getattr(self.predictor, "classes_", ())) and not hasattr(
            self.predictor, "predict_proba"
        ):
            raise PatchimpError(
                f"This {type(last).__name__} predicts classes but no probabilities, which the "
                "metrics need. Fit it inside scikit-learn's CalibratedClassifierCV."
            )

    def fitted_names(self) -> list[str] | None:
        """The names of the columns that it was fitted on, if they had any."""
        names = getattr(self.predictor, "feature_names_in_", None)
        return None if names is None else [str(name) for name in names]

    def fitted_width(self) -> int | None:
        """How many columns it was fitted on; None leaves it to match them itself."""
        bases = {base.__name__ for base in type(self.predictor).__mro__}
        return getattr(self.predictor, "n_features_in_", None) if "BaseEstimator" in bases else None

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
        return [name for name in self._own_spelling(available) if name not in self.unread]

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
        parts = _nested(self.predictor)
        return digest(array for part in parts for array in _weights(part))

    def shortcut(self, workload: Workload) -> Route | None:
        table = workload.sample.arguments[0]
        if self.predict_kwargs or table.ndim != 2:
            return None
        columns = np.arange(table.shape[1])
        if self.names is not None and isinstance(table, pd.DataFrame):
            own = self._own_spelling(list(table.columns))
            columns = table.columns.get_indexer(pd.Index(own))
        model = refitted(self.predictor)
        *steps, last = (
            [step for _, step in model.steps] if kind_of(model) == "Pipeline" else [model]
        )
        if (prepared := Preparation([self.aligned], columns).then(*steps)) is None:
            return None
        last = refitted(last)
        return linear_route(last, prepared, workload) or forest_route(last, prepared, workload)

    def _own_spelling(self, available: Sequence[str]) -> list[str]:
        """The model's columns as the data spell them: LightGBM stores "a b" as "a_b"."""
        names = self.names or []
        if _library(_end(self.predictor, 0)) != "lightgbm":
            return names
        spellings = {name.replace(" ", "_"): name for name in available}
        return [name if name in available else spellings.get(name, name) for name in names]


def select_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """The named columns, in that order."""
    given = list(table.columns)
    if given == list(names):
        return table
    missing = [name for name in names if name not in table.columns]
    if missing:
        raise PatchimpError(
            f"The model was fitted on {listing(missing)}, which it is not given: it gets "
            f"{listing(given)}. Add the missing columns to the data or to `Inputs`."
        )
    return table[list(names)]


def check_width(table: Argument, width: int) -> None:
    """Refuse a table that cannot be matched to the model's columns by position."""
    if table.shape[1] != width:
        given = f" ({listing(table.columns)})" if isinstance(table, pd.DataFrame) else ""
        raise PatchimpError(
            f"The model was fitted on {width} columns and is given {table.shape[1]}{given}, with "
            "no names to match them by. Pass only its own columns, in its order, or list them "
            'with Inputs([...], layout="table").'
        )


def bytes_for(rows: int, width: int) -> int:
    """The ``batch_bytes`` that hold a call to so many rows."""
    return min(Adapter.batch_bytes, 4 * rows * max(width, 1))


def not_fitted(model: Any) -> PatchimpError:
    return PatchimpError(
        f"This {type(model).__name__} has not been fitted. Pass what its `fit` returns."
    )


def digest(arrays: Iterable[Any]) -> str | None:
    """One hash of some numeric arrays or bytes; None if there are none."""
    hashed, empty = hashlib.sha256(), True
    for array in arrays:
        hashed.update(np.ascontiguousarray(array).tobytes())
        empty = False
    return None if empty else hashed.hexdigest()


def refitted(estimator: Any) -> Any:
    """The estimator that a scikit-learn search predicts with, else the estimator itself."""
    while _library(estimator) == "sklearn" and hasattr(estimator, "best_estimator_"):
        estimator = estimator.best_estimator_
    return estimator


def _library(estimator: Any) -> str:
    return type(estimator).__module__.partition(".")[0]


def _end(estimator: Any, position: int) -> Any:
    """The first (0) or last (-1) step, through any pipelines and searches."""
    estimator = refitted(estimator)
    if _library(estimator) == "sklearn" and hasattr(estimator, "steps"):
        return _end(estimator.steps[position][1], position)
    return estimator


def _is_fitted(estimator: Any) -> bool:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def _batch_rows(estimator: Any) -> int:
    last = _end(estimator, -1)
    widths = [np.shape(getattr(last, name, ()))[0] for name in _KERNEL_ROWS]
    widths += [len(layer) for layer in getattr(last, "intercepts_", [])]
    return int(np.clip(_INNER_CELLS // max(*widths, 1), 1, BATCH_ROWS))


def _dropped_columns(estimator: Any) -> frozenset[str]:
    """What a leading ColumnTransformer was fitted beside but never reads, such as the target."""
    first = _end(estimator, 0)
    if not hasattr(first, "transformers_") or not hasattr(first, "feature_names_in_"):
        return frozenset()
    name, action, columns = first.transformers_[-1]
    if (name, action) != ("remainder", "drop"):
        return frozenset()
    if np.asarray(columns).dtype.kind in "ib":
        columns = first.feature_names_in_[columns]
    return frozenset(map(str, columns))


def _is_estimator(value: Any) -> bool:
    is_booster = type(value).__name__ == "Booster"
    return is_booster or (hasattr(value, "get_params") and not isinstance(value, type))


def _nested(value: Any) -> Iterator[Any]:
    """The value and every estimator inside it."""
    if _is_estimator(value):
        yield value
        value = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _nested(item)


def _runs_no_user_code(estimator: Any) -> bool:
    return _library(estimator) in _LIBRARIES and not hasattr(estimator, "func")


def _on_one_thread(value: Any) -> Any:
    """A copy that shares what was learnt, with ``n_jobs=1`` throughout; else the value itself.

    Besides crowding the cores, a forest's threads add its trees in no fixed order.
    """
    if type(value) in (list, tuple):
        items = [_on_one_thread(item) for item in value]
        same = all(item is old for item, old in zip(items, value, strict=True))
        return value if same else type(value)(items)
    if _library(value) == "xgboost" and hasattr(value, "inplace_predict"):
        booster = value.copy()
        booster.set_param({"nthread": 1})
        return booster
    if not _is_estimator(value):
        return value
    state = getattr(value, "__dict__", {})
    changes = {name: new for name, old in state.items() if (new := _on_one_thread(old)) is not old}
    if "n_jobs" in state:
        changes["n_jobs"] = 1
    if changes:
        value = copy.copy(value)
        vars(value).update(changes)
    return value


def _weights(estimator: Any) -> Iterator[Any]:
    state = getattr(estimator, "__dict__", {})
    for name in _WEIGHTS:
        arrays = state.get(name, [])
        for array in arrays if isinstance(arrays, list) else [arrays]:
            if np.asarray(array).dtype.kind == "f":
                yield array
    if _library(estimator) == "xgboost" and hasattr(estimator, "get_dump"):
        yield "".join(estimator.get_dump()).encode()
    elif _library(estimator) == "lightgbm" and hasattr(estimator, "model_to_string"):
        yield estimator.model_to_string().partition("end of trees")[0].encode()
    elif _library(estimator) == "sklearn":
        # Field by field, as the padding between the fields of a node is arbitrary.
        if "tree_" in state:
            yield from (estimator.tree_.feature, estimator.tree_.threshold, estimator.tree_.value)
        for tree in chain.from_iterable(state.get("_predictors", [])):
            yield from (tree.nodes[field] for field in ("feature_idx", "num_threshold", "value"))
