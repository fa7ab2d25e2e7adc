"""statsmodels' fitted results, from formulas or arrays: GLMs, GAMs, mixed and discrete models.

In statsmodels' words, `exog` is the design matrix and `endog` the response. Their `orig_` forms
are as the user passed them, or as the formula made them, with their names.
"""

import ast
import contextlib
import pickle
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument, Layout
from patchimp._models.adapters import formula
from patchimp._models.adapters.base import Adapter, Label, Predictor, RawOutput
from patchimp._models.adapters.tabular import (
    BATCH_ROWS,
    check_width,
    not_fitted,
    select_columns,
    table_batch_bytes,
)

StatsModel: TypeAlias = Any  # the `model` of statsmodels' results

# How a formula names the column of one level of its response: y[True], or y[T.clay].
_LEVEL_COLUMN = re.compile(r"(?P<term>.+?)\[(?:T\.)?(?P<level>.*)\]")


class StatsmodelsAdapter(Adapter):
    """Builds the design matrix from the data's own columns, so that they are the features.

    As in statsmodels' own ``predict``, a mixed model's random effects are zero.
    """

    layout: Layout = "table"

    def read_model(self, predictor: Predictor) -> None:
        """Refuse unusable results, and find which columns of the data each part of the model reads.

        The parts are the linear predictor, a GAM's splines, any offset or exposure, and the
        predictors of a zero-inflated model's extra zeros.
        """
        if not hasattr(predictor, "params") or not hasattr(predictor, "model"):
            raise not_fitted(predictor)
        self.model = predictor.model
        if self.model.exog is None:
            raise PatchimpError(
                f"This {type(self.model).__name__} keeps no predictors, so its columns and classes "
                "are unknown. Pass results that still hold their data, or a function."
            )
        self.params = np.asarray(predictor.params)
        self.formula_spec = _formula_spec(self.model)
        self.smoother = getattr(self.model, "smoother", None)  # of a GAM
        self.fitted_table = _fitted_table(self.model)
        self.has_user_names = _has_user_names(self.model)

        self.linear_columns, self.constant_position = self._find_linear_columns()
        self.smooth_columns = self._find_smooth_columns()
        self.offset_columns = self._find_offset_columns()
        self.inflation_columns = _inflation_columns(self.model)
        needed_columns = [
            *self.linear_columns,
            *self.smooth_columns,
            *(name for name in self.inflation_columns if name),
            *self.offset_columns.values(),
        ]
        self.column_names = list(dict.fromkeys(needed_columns))
        self.batch_bytes = table_batch_bytes(BATCH_ROWS, len(self.column_names))

    def __getstate__(self) -> bytes:
        return formula.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __call__(self, *arguments: Argument) -> RawOutput:
        """Predict from one table, which also gives any offset, exposure and zero inflation.

        Among the ``inflation_columns``, None stands for the constant.
        """
        (argument,) = arguments
        table = self._aligned(argument)
        options = dict(self.predict_kwargs)
        for option, column in self.offset_columns.items():
            options[option] = table[column].to_numpy(float)
        if self.inflation_columns:
            ones = np.ones(len(table))
            inflation = [table[name] if name else ones for name in self.inflation_columns]
            options["exog_infl"] = np.column_stack(inflation).astype(float)
        return self.model.predict(self.params, self._design_matrix(table), **options)

    def columns(self, available: Sequence[str]) -> Sequence[str] | None:
        """Return the columns that it reads; None if statsmodels made up their names."""
        return self.column_names if self.has_user_names else None

    def classes(self) -> Sequence[Label] | None:
        """Return the classes of an ordinal, multinomial or binomial model; None for others."""
        is_ordinal = hasattr(self.model, "labels") and hasattr(self.model, "k_levels")
        if is_ordinal:
            return np.asarray(self.model.labels).tolist()

        response = pd.DataFrame(self.model.data.orig_endog)
        is_multinomial = hasattr(self.model, "wendog") and hasattr(self.model, "J")
        if is_multinomial:
            if response.shape[1] == 1:
                response = pd.get_dummies(response.iloc[:, 0])
            return _response_levels(response, self.fitted_table) or response.columns.tolist()

        levels = _response_levels(response, self.fitted_table)
        if levels is None or len(levels) != 2:
            return None
        # Given a column for each level, a binomial model predicts the first.
        return levels[::-1]

    def training_table(self) -> pd.DataFrame | np.ndarray | None:
        """Return the columns that it was fitted on, with the response; an array if unnamed."""
        table = self.fitted_table
        if self.smoother is not None and not set(self.smooth_columns) <= set(table.columns):
            smoothed = dict(zip(self.smooth_columns, self.smoother.x.T, strict=True))
            table = table.assign(**smoothed)
        if not self.has_user_names:
            return table.reindex(columns=self.column_names).to_numpy()
        used_columns = dict.fromkeys([*self.column_names, *_response_columns(self.model, table)])
        return table[[name for name in used_columns if name in table.columns]]

    def weights_digest(self) -> str | None:
        return digest([self.params])

    def _aligned(self, argument: Argument) -> pd.DataFrame:
        """Return the model's columns under its names, matched by name or else by position."""
        if self.has_user_names and isinstance(argument, pd.DataFrame):
            return select_columns(argument, self.column_names)
        table = pd.DataFrame(argument)
        if self.constant_position is not None and table.shape[1] == len(self.column_names) + 1:
            # The user may have added the constant too.
            spare_column = table.columns[self.constant_position]
            if (table[spare_column] == 1).all():
                table = table.drop(columns=spare_column)
        check_width(table, len(self.column_names))
        return table.set_axis(self.column_names, axis=1)

    def _design_matrix(self, table: pd.DataFrame) -> np.ndarray:
        """Return the (row, coefficient) matrix of an aligned table, with any spline bases last."""
        if self.formula_spec is not None:
            design = formula.design_matrix(self.formula_spec, table)
        else:
            design = table[self.linear_columns].to_numpy(float)
        if self.constant_position is not None:
            design = np.insert(design, self.constant_position, 1, axis=1)
        if self.smoother is None:
            return design
        spline_bases = self.smoother.transform(table[self.smooth_columns].to_numpy(float))
        return np.hstack([design, spline_bases])

    def _find_linear_columns(self) -> tuple[list[str], int | None]:
        """Return the columns of the linear part, and where any `add_constant` put its ones."""
        table = self.fitted_table
        if self.formula_spec is not None:
            return formula.formula_columns(self.formula_spec, table.columns), None
        width = pd.DataFrame(_linear_data(self.model).orig_exog).shape[1]
        names = list(table.columns[:width])
        columns_of_ones = [name for name in names if (table[name] == 1).all()]
        if not columns_of_ones:
            return names, None
        constant_position = names.index(
            "const" if "const" in columns_of_ones else columns_of_ones[0]
        )
        del names[constant_position]
        return names, constant_position

    def _find_smooth_columns(self) -> list[str]:
        """Name a GAM's smoothed columns: as the data do if they hold them, else as the GAM does."""
        if self.smoother is None:
            return []
        return [
            _column_holding(smoothed, self.fitted_table) or str(name)
            for name, smoothed in zip(self.smoother.variable_names, self.smoother.x.T, strict=True)
        ]

    def _find_offset_columns(self) -> dict[str, str]:
        """Return the columns that hold the "offset" and "exposure", which `predict` would omit."""
        columns = {}  # a column's name, by "offset" or "exposure"
        for option in ("offset", "exposure"):
            setting = self.predict_kwargs.get(option)  # a column's name, or one number
            as_fitted = getattr(self.model, option, None)
            if setting is None and as_fitted is not None and np.any(as_fitted):
                # The model keeps the log of an exposure.
                in_data_units = np.exp(as_fitted) if option == "exposure" else as_fitted
                column = _column_holding(in_data_units, self.fitted_table)
                if column is None:
                    raise _offset_error(option)
                columns[option] = column
            elif isinstance(setting, str):
                columns[option] = setting
            elif pd.api.types.is_list_like(setting):
                raise _offset_error(option)
        return columns


def _offset_error(option: str) -> PatchimpError:
    """Return the error for a model whose "offset" or "exposure" is in no known column."""
    return PatchimpError(
        f"The model needs each row's {option}. Put it in a column of the data, and name that with "
        f'Model(..., predict_kwargs={{"{option}": "column"}}), or give one number there for all '
        "rows."
    )


def _inflation_columns(model: StatsModel) -> list[str | None]:
    """Name the predictors of a zero-inflated model's extra zeros; None stands for the constant."""
    if not hasattr(model, "exog_infl"):
        return []
    inflation_design = np.asarray(model.exog_infl).reshape(len(model.exog), -1)
    # The names of these coefficients come before those of the others.
    return [
        None if (column == 1).all() else name.removeprefix("inflate_")
        for name, column in zip(model.exog_names, inflation_design.T, strict=False)
    ]


def _has_formula(model: StatsModel) -> bool:
    return hasattr(model.data, "frame")


def _linear_data(model: StatsModel) -> Any:
    """Return statsmodels' record of the data, which for a GAM is that without the spline bases."""
    return getattr(model, "data_linear", model.data)


def _formula_spec(model: StatsModel) -> formula.FormulaSpec | None:
    """Return the fitted right-hand side, which statsmodels 0.15 renamed; None without a formula."""
    if not _has_formula(model):
        return None
    for owner, attribute in [
        (model, "model_spec_linear"),
        (model, "design_info_linear"),
        (model.data, "model_spec"),
        (model.data, "design_info"),
    ]:
        if hasattr(owner, attribute):
            return getattr(owner, attribute)
    return None


def _fitted_table(model: StatsModel) -> pd.DataFrame:
    """Return the training rows: a formula's whole frame, or predictors and a named response."""
    if _has_formula(model):
        table = pd.DataFrame(model.data.frame).rename(columns=str).reset_index(drop=True)
        return table.drop(index=getattr(model.data, "missing_row_idx", []))
    linear_data = _linear_data(model)
    table = pd.DataFrame(linear_data.orig_exog).rename(columns=str).reset_index(drop=True)
    response = linear_data.orig_endog
    if isinstance(response, pd.Series) and str(response.name) not in table.columns:
        table[str(response.name)] = response.to_numpy()
    return table


def _has_user_names(model: StatsModel) -> bool:
    """Tell whether the user named all the model's columns, which statsmodels would else number."""
    if _has_formula(model):
        return True
    linear_data = _linear_data(model)
    linear_are_named = isinstance(linear_data.orig_exog, pd.DataFrame | pd.Series)
    if not hasattr(model, "smoother"):
        return linear_are_named
    smooth_names = list(model.smoother.variable_names)
    smooth_are_named = smooth_names != [f"x{number}" for number in range(len(smooth_names))]
    return smooth_are_named and (linear_are_named or linear_data.exog is None)


def _response_columns(model: StatsModel, table: pd.DataFrame) -> list[str]:
    """Return the response's terms, such as "np.log(carbon)", and the columns that those read."""
    response_names = pd.DataFrame(model.data.orig_endog).columns
    terms = [re.sub(r"\[.*\]$", "", str(name)) for name in response_names]  # less any [level]
    with contextlib.suppress(SyntaxError):  # a plain name, such as "pH (water)"
        return terms + formula.columns_read(terms, table.columns)
    return terms


def _column_holding(numbers: np.ndarray, table: pd.DataFrame) -> str | None:
    """Name the first column of the table that holds these (row,) numbers, if any does."""
    if np.shape(numbers) != (len(table),):
        return None
    for name, column in table.select_dtypes("number").items():
        if np.allclose(column.to_numpy(float, na_value=np.nan), numbers, rtol=1e-6, atol=0):
            return str(name)
    return None


def _response_levels(response: pd.DataFrame, table: pd.DataFrame) -> list[Label] | None:
    """Read the classes from a response whose columns are named as ``y[False]``, ``y[True]`` are.

    In such a name, ``y`` is the formula's term and ``False`` the level. Each class has the type
    that it has in the fitted ``table``. Other responses give None.
    """
    terms, level_texts = set(), []
    for name in response.columns:
        match = _LEVEL_COLUMN.fullmatch(str(name))
        if match is None:
            return None
        terms.add(match["term"])
        level_texts.append(match["level"])
    if len(level_texts) < 2 or len(terms) > 1:
        return None

    response_columns = formula.columns_read(terms, table.columns)
    labels = table[response_columns[0]].drop_duplicates().tolist() if response_columns else []
    label_of = {str(label): label for label in labels}
    return [label_of[level] if level in label_of else _as_literal(level) for level in level_texts]


def _as_literal(text: str) -> Label:
    """Return the number or boolean that a text spells, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
