"""statsmodels' fitted results, from formulas or arrays: GLMs, GAMs, mixed and discrete models."""

import ast
import contextlib
import pickle
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters import formula
from patchimp._models.adapters.base import Adapter
from patchimp._models.adapters.tabular import (
    BATCH_ROWS,
    bytes_for,
    check_width,
    not_fitted,
    select_columns,
)


class StatsmodelsAdapter(Adapter):
    """Builds the design matrix from the data's own columns, so that they are the features.

    As in statsmodels' own ``predict``, a mixed model's random effects are zero.
    """

    layout: Layout = "table"

    def read_model(self, predictor: Any) -> None:
        if not hasattr(predictor, "params") or not hasattr(predictor, "model"):
            raise not_fitted(predictor)
        self.model = predictor.model
        if self.model.exog is None:
            raise PatchimpError(
                f"This {type(self.model).__name__} keeps no predictors, so its columns and classes "
                "are unknown. Pass results that still hold their data, or a function."
            )
        self.params = np.asarray(predictor.params)
        self.spec = _formula_spec(self.model)
        self.smoother = getattr(self.model, "smoother", None)
        self.fitted_on, self.named = _fitted_table(self.model)
        self.linear, self.constant = self._linear_columns()
        self.smooth = self._smooth_columns()
        self.offsets = self._offset_columns()
        self.inflation = _inflation_columns(self.model)
        needed = [*self.linear, *self.smooth, *filter(None, self.inflation), *self.offsets.values()]
        self.names = list(dict.fromkeys(needed))
        self.batch_bytes = bytes_for(BATCH_ROWS, len(self.names))

    def __getstate__(self) -> bytes:
        return formula.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __call__(self, *arguments: Argument) -> Any:
        (given,) = arguments
        table = self._aligned(given)
        by_row = {kind: table[name].to_numpy(float) for kind, name in self.offsets.items()}
        if self.inflation:
            columns = [table[name] if name else np.ones(len(table)) for name in self.inflation]
            by_row["exog_infl"] = np.column_stack(columns).astype(float)
        return self.model.predict(self.params, self._design(table), **self.predict_kwargs | by_row)

    def columns(self, available: Sequence[str]) -> Sequence[str] | None:
        return self.names if self.named else None

    def classes(self) -> Sequence[Any] | None:
        if hasattr(self.model, "labels") and hasattr(self.model, "k_levels"):  # ordinal
            return np.asarray(self.model.labels).tolist()
        response = pd.DataFrame(self.model.data.orig_endog)
        if hasattr(self.model, "wendog") and hasattr(self.model, "J"):  # multinomial
            if response.shape[1] == 1:
                response = pd.get_dummies(response.iloc[:, 0])
            return _levels(response, self.fitted_on) or response.columns.tolist()
        # Given a column for each level, a binomial model predicts the first.
        levels = _levels(response, self.fitted_on)
        return levels[::-1] if levels and len(levels) == 2 else None

    def training_table(self) -> pd.DataFrame | np.ndarray | None:
        table = self.fitted_on
        if self.smoother is not None and not set(self.smooth) <= set(table.columns):
            table = table.assign(**dict(zip(self.smooth, self.smoother.x.T, strict=True)))
        if not self.named:
            return table.reindex(columns=self.names).to_numpy()
        kept = dict.fromkeys([*self.names, *_response_columns(self.model, table)])
        return table[[name for name in kept if name in table.columns]]

    def weights_digest(self) -> str | None:
        return digest([self.params])

    def _aligned(self, table: Argument) -> pd.DataFrame:
        if self.named and isinstance(table, pd.DataFrame):
            return select_columns(table, self.names)
        table = pd.DataFrame(table)
        if self.constant is not None and table.shape[1] == len(self.names) + 1:
            ones = table.columns[self.constant]
            table = table.drop(columns=ones) if (table[ones] == 1).all() else table
        check_width(table, len(self.names))
        return table.set_axis(self.names, axis=1)

    def _design(self, table: pd.DataFrame) -> np.ndarray:
        if self.spec is not None:
            design = formula.design_matrix(self.spec, table)
        else:
            design = table[self.linear].to_numpy(float)
        if self.constant is not None:
            design = np.insert(design, self.constant, 1, axis=1)
        if self.smoother is None:
            return design
        return np.hstack([design, self.smoother.transform(table[self.smooth].to_numpy(float))])

    def _linear_columns(self) -> tuple[list[str], int | None]:
        """The columns of the linear part, and where ``add_constant`` put its ones among them."""
        if self.spec is not None:
            return formula.formula_columns(self.spec, self.fitted_on.columns), None
        data = getattr(self.model, "data_linear", self.model.data)
        names = list(self.fitted_on.columns[: np.shape(pd.DataFrame(data.orig_exog))[1]])
        ones = [name for name in names if (self.fitted_on[name] == 1).all()]
        if not ones:
            return names, None
        constant = names.index("const" if "const" in ones else ones[0])
        return names[:constant] + names[constant + 1 :], constant

    def _smooth_columns(self) -> list[str]:
        if self.smoother is None:
            return []
        return [
            _column_holding(values, self.fitted_on) or str(name)
            for name, values in zip(self.smoother.variable_names, self.smoother.x.T, strict=True)
        ]

    def _offset_columns(self) -> dict[str, str]:
        """The columns that hold the offset and the exposure, which ``predict`` would leave out."""
        columns = {}
        for kind in ("offset", "exposure"):
            given, fitted = self.predict_kwargs.get(kind), getattr(self.model, kind, None)
            if given is None and fitted is not None and np.any(fitted):
                values = np.exp(fitted) if kind == "exposure" else fitted  # it keeps the log
                given = _column_holding(values, self.fitted_on)
                if given is None:
                    raise _offset_error(kind)
            if pd.api.types.is_list_like(given):
                raise _offset_error(kind)
            if isinstance(given, str):
                columns[kind] = given
        return columns


def _offset_error(kind: str) -> PatchimpError:
    return PatchimpError(
        f"The model needs each row's {kind}. Put it in a column of the data, and name that with "
        f'Model(..., predict_kwargs={{"{kind}": "column"}}), or give one number there for all rows.'
    )


def _inflation_columns(model: Any) -> list[str | None]:
    """The predictors of a zero-inflated model's extra zeros; None stands for the constant."""
    if not hasattr(model, "exog_infl"):
        return []
    values = np.asarray(model.exog_infl).reshape(len(model.exog), -1).T
    return [
        None if (column == 1).all() else name.removeprefix("inflate_")
        for name, column in zip(model.exog_names, values, strict=False)
    ]


def _formula_spec(model: Any) -> Any:
    """The fitted right-hand side, which statsmodels 0.15 renamed; None without a formula."""
    if not hasattr(model.data, "frame"):
        return None
    places = [(model, "model_spec_linear"), (model, "design_info_linear")]
    places += [(model.data, "model_spec"), (model.data, "design_info")]
    return next((getattr(owner, name) for owner, name in places if hasattr(owner, name)), None)


def _fitted_table(model: Any) -> tuple[pd.DataFrame, bool]:
    """The rows that the model was fitted on, and whether the user named their columns."""
    if hasattr(model.data, "frame"):
        table = pd.DataFrame(model.data.frame).rename(columns=str).reset_index(drop=True)
        return table.drop(index=getattr(model.data, "missing_row_idx", [])), True
    data = getattr(model, "data_linear", model.data)
    table = pd.DataFrame(data.orig_exog).rename(columns=str).reset_index(drop=True)
    named = isinstance(data.orig_exog, pd.DataFrame | pd.Series)
    if isinstance(data.orig_endog, pd.Series) and str(data.orig_endog.name) not in table.columns:
        table[str(data.orig_endog.name)] = data.orig_endog.to_numpy()
    if hasattr(model, "smoother"):
        smooth = list(model.smoother.variable_names)
        named = smooth != [f"x{i}" for i in range(len(smooth))] and (named or data.exog is None)
    return table, named


def _response_columns(model: Any, table: pd.DataFrame) -> list[str]:
    response = pd.DataFrame(model.data.orig_endog).columns
    terms = [re.sub(r"\[.*\]$", "", str(name)) for name in response]
    with contextlib.suppress(SyntaxError):  # a plain name, such as "pH (water)"
        terms += formula.columns_read(terms, table.columns)
    return terms


def _column_holding(values: np.ndarray, table: pd.DataFrame) -> str | None:
    if np.shape(values) != (len(table),):
        return None
    for name, column in table.select_dtypes("number").items():
        if np.allclose(column.to_numpy(float, na_value=np.nan), values, rtol=1e-6, atol=0):
            return str(name)
    return None


def _levels(response: pd.DataFrame, table: pd.DataFrame) -> list[Any] | None:
    """The labels in the names that a formula gives its response: ``y[False]``, ``y[True]``."""
    matches = [re.fullmatch(r"(.+?)\[(?:T\.)?(.*)\]", str(name)) for name in response.columns]
    found = [match for match in matches if match]
    if len(found) < max(len(matches), 2) or len({match[1] for match in found}) > 1:
        return None
    source = formula.columns_read([found[0][1]], table.columns)
    own = table[source[0]].drop_duplicates().tolist() if source else []
    labels = {str(label): label for label in own}
    return [labels[match[2]] if match[2] in labels else _literal(match[2]) for match in found]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
