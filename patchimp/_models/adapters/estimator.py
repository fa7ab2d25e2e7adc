"""Anything with ``predict_proba`` or ``predict``: scikit-learn's estimators and their like."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters.base import Adapter, Label, Predictor, RawOutput
from patchimp._models.adapters.composite import (
    Estimator,
    first_step_of,
    is_forest,
    last_step_of,
    library_of,
    nested,
    on_one_thread,
    refitted,
)
from patchimp._models.adapters.tabular import (
    BATCH_ROWS,
    check_width,
    not_fitted,
    select_columns,
    table_batch_bytes,
)

LIBRARIES = ("sklearn", "xgboost", "lightgbm")  # whose estimators are known well enough to trust

# The attributes in which estimators keep each kind of thing.
_KERNEL_ROWS = ("X_train_", "X_fit_")  # of Gaussian processes and kernel ridge
_TRAINING_ROWS = (*_KERNEL_ROWS, "_fit_X")  # and of nearest neighbours
_WEIGHTS = ("coef_", "intercept_", "dual_coef_", "coefs_", "intercepts_", "mean_", "scale_")
_MEMBERS = ("estimators_", "transformers_", "transformer_list")

_MOST_INNER_CELLS = 1 << 20  # in a call's kernel matrix or widest hidden layer


class EstimatorAdapter(Adapter):
    """Gives an estimator its columns in the form and the order that it was fitted on."""

    layout: Layout = "table"

    def read_model(self, predictor: Predictor) -> None:
        """Check the estimator, hold it to one thread, and note its columns' names and number."""
        self.check_usable()
        self.predictor = on_one_thread(predictor)
        estimators = list(nested(predictor))
        self.thread_safe = all(_is_thread_safe(estimator) for estimator in estimators)
        self.uses_lightgbm = any(library_of(estimator) == "lightgbm" for estimator in estimators)
        self.column_names = self.fitted_names()
        self.column_count = self.fitted_width()
        self.dropped_columns = _dropped_columns(predictor)
        if self.column_count:
            self.batch_bytes = table_batch_bytes(_batch_rows(predictor), self.column_count)

    def check_usable(self) -> None:
        """Refuse a model that is unfitted, or that gives classes without probabilities."""
        last_step = last_step_of(self.predictor)
        if library_of(last_step) in LIBRARIES and hasattr(last_step, "fit"):
            _check_fitted(last_step)
        class_count = len(getattr(self.predictor, "classes_", ()))
        if class_count > 0 and not hasattr(self.predictor, "predict_proba"):
            remedy = "Fit it inside scikit-learn's CalibratedClassifierCV."
            if class_count == 2 and hasattr(self.predictor, "decision_function"):
                remedy += (
                    " Or, to rank by AUC, pass its `decision_function` with transform='scores'."
                )
            raise PatchimpError(
                f"This {type(last_step).__name__} predicts classes but no probabilities, which "
                f"the metrics need. {remedy}"
            )

    def fitted_names(self) -> list[str] | None:
        """Return the names of the columns that it was fitted on, if they had any."""
        first_step = first_step_of(self.predictor)
        sklearn_names = getattr(first_step, "feature_names_in_", None)
        if sklearn_names is not None:
            return [str(name) for name in sklearn_names]
        catboost_names = getattr(first_step, "feature_names_", None) or []
        are_positions = all(str(name).isdigit() for name in catboost_names)  # as for an array
        return None if are_positions else list(catboost_names)

    def fitted_width(self) -> int | None:
        """Return how many columns it was fitted on, if it says."""
        return getattr(first_step_of(self.predictor), "n_features_in_", None) or None

    def __call__(self, *arguments: Argument) -> RawOutput:
        """Predict one batch, with a table's columns put as the estimator was fitted on them."""
        is_one_table = len(arguments) == 1 and arguments[0].ndim == 2
        if is_one_table:
            return self.predict(self.aligned(arguments[0]))
        return self.predict(*arguments)

    def predict(self, *arguments: Argument) -> RawOutput:
        """Predict from aligned arguments: a classifier's probabilities, or else its values."""
        method = getattr(self.predictor, "predict_proba", None) or self.predictor.predict
        return method(*arguments, **self.predict_kwargs)

    def aligned(self, table: Argument) -> Argument:
        """Return the table as the model saw it when fitted: a frame in its order, or an array."""
        if self.column_names is not None and isinstance(table, pd.DataFrame):
            return select_columns(table, self.columns(list(table.columns)) or ())
        if self.column_count is None:
            return table
        check_width(table, self.column_count)
        if self.column_names is None:
            return np.asarray(table)
        return pd.DataFrame(table, columns=self.column_names, copy=False)

    def columns(self, available: Sequence[str]) -> Sequence[str] | None:
        """Return the columns that it reads, spelt as the data's ``available`` ones, if named."""
        if self.column_names is None:
            return None
        return [
            name for name in self.columns_as_spelt_in(available) if name not in self.dropped_columns
        ]

    def classes(self) -> Sequence[Label] | None:
        """Return the classes of a classifier of one target; None for any other model."""
        labels = getattr(self.predictor, "classes_", None)
        if labels is None or len(labels) == 0:
            return None
        has_several_targets = np.ndim(labels[0]) > 0  # and so a list of labels for each
        return None if has_several_targets else np.asarray(labels).tolist()

    def training_table(self) -> pd.DataFrame | np.ndarray | None:
        """Return the rows that a kernel or nearest-neighbour model keeps; None for others."""
        estimator = refitted(self.predictor)
        for attribute in _TRAINING_ROWS:
            table = getattr(estimator, attribute, None)
            if isinstance(table, np.ndarray):
                return (
                    table
                    if self.column_names is None
                    else pd.DataFrame(table, columns=self.column_names)
                )
        return None

    def weights_digest(self) -> str | None:
        """Return a hash of the coefficients and the trees of every estimator in the model."""
        learnt: list[np.ndarray | bytes] = []
        for estimator in nested(self.predictor):
            learnt.extend(_coefficients(estimator))
            learnt.extend(_trees(estimator))
        return digest(learnt)

    def columns_as_spelt_in(self, available: Sequence[str]) -> list[str]:
        """Return the model's columns as the ``available`` ones of the data spell them.

        LightGBM stores "a b" as "a_b".
        """
        names = self.column_names or []
        if not self.uses_lightgbm:
            return names
        data_name_of = {name.replace(" ", "_"): name for name in available}
        return [name if name in available else data_name_of.get(name, name) for name in names]


def _check_fitted(estimator: Estimator) -> None:
    """Refuse an estimator that scikit-learn says has not been fitted."""
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise not_fitted(estimator) from None


def _batch_rows(estimator: Estimator) -> int:
    """Return the most rows for one call: few, if a kernel or a hidden layer makes each row wide."""
    last_step = last_step_of(estimator)
    # A kernel has a column for each training row that the estimator keeps.
    kernel_widths = [np.shape(getattr(last_step, name, ()))[0] for name in _KERNEL_ROWS]
    layer_widths = [len(biases) for biases in getattr(last_step, "intercepts_", [])]
    widest = max(1, *kernel_widths, *layer_widths)
    return int(np.clip(_MOST_INNER_CELLS // widest, 1, BATCH_ROWS))


def _dropped_columns(estimator: Estimator) -> frozenset[str]:
    """Name what a leading ColumnTransformer was fitted on but never reads, such as the target."""
    first_step = first_step_of(estimator)
    if not hasattr(first_step, "transformers_") or not hasattr(first_step, "feature_names_in_"):
        return frozenset()
    name, transformer, column_selector = first_step.transformers_[-1]
    if (name, transformer) != ("remainder", "drop"):
        return frozenset()
    are_positions_or_mask = np.asarray(column_selector).dtype.kind in "ib"
    column_names = (
        first_step.feature_names_in_[column_selector] if are_positions_or_mask else column_selector
    )
    return frozenset(map(str, column_names))


def _is_thread_safe(estimator: Estimator) -> bool:
    """Tell whether threads may call an estimator at once, leaving aside those nested in it.

    They may not if it runs the user's own code, or scikit-learn's job loop, which resets the
    warning filters. `on_one_thread` spares a forest that loop.
    """
    wraps_function = hasattr(estimator, "func")  # as a FunctionTransformer does
    runs_user_code = library_of(estimator) not in LIBRARIES or wraps_function
    has_members = any(hasattr(estimator, name) for name in _MEMBERS)
    runs_job_loop = has_members and hasattr(estimator, "n_jobs") and not is_forest(estimator)
    return not runs_user_code and not runs_job_loop


def _coefficients(estimator: Estimator) -> Iterator[np.ndarray]:
    """Yield the arrays of floats that an estimator has learnt, if it is linear or a network."""
    attributes = getattr(estimator, "__dict__", {})
    for name in _WEIGHTS:
        learnt = attributes.get(name, [])
        arrays = learnt if isinstance(learnt, list) else [learnt]
        yield from (array for array in arrays if np.asarray(array).dtype.kind == "f")


def _trees(estimator: Estimator) -> Iterator[np.ndarray | bytes]:
    """Yield the splits and leaves of an estimator's own trees, as arrays or as dumped text."""
    library = library_of(estimator)
    if library == "xgboost" and hasattr(estimator, "get_dump"):
        yield "".join(estimator.get_dump()).encode()
    elif library == "lightgbm" and hasattr(estimator, "model_to_string"):
        trees, _, _settings = estimator.model_to_string().partition("end of trees")
        yield trees.encode()
    elif library == "sklearn":
        # Nodes are given field by field, as the padding between their fields is arbitrary.
        attributes = getattr(estimator, "__dict__", {})
        if "tree_" in attributes:
            yield from (estimator.tree_.feature, estimator.tree_.threshold, estimator.tree_.value)
        for trees_of_round in attributes.get("_predictors", []):  # of histogram boosting
            for tree in trees_of_round:
                for field in ("feature_idx", "num_threshold", "value"):
                    yield tree.nodes[field]
