"""The right-hand side of a fitted formula, from patsy or formulaic."""

import ast
import io
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd


def formula_columns(spec: Any, fitted_on: Container[str]) -> list[str]:
    """The data's columns that the terms read, in order of appearance."""
    factors = [factor for term in spec.terms for factor in term.factors]
    return columns_read(map(_as_python, factors), fitted_on)


def columns_read(expressions: Iterable[str], columns: Container[str]) -> list[str]:
    """The columns that some Python expressions read.

    >>> columns_read(["bs(Q('C/N'), df=df)", "np.log(slope)"], ["slope", "C/N", "log"])
    ['C/N', 'slope']
    """
    names = (name for code in expressions for name in _names(ast.parse(code.strip())))
    return [name for name in dict.fromkeys(names) if name in columns]


def design_matrix(spec: Any, table: pd.DataFrame) -> np.ndarray:
    """The terms' values. Both libraries drop a row with a missing value; here it is NaN."""
    table = table.reset_index(drop=True)
    if hasattr(spec, "get_model_matrix"):
        matrix = spec.get_model_matrix(table, output="pandas", na_action="drop")
    else:
        from patsy import build_design_matrices

        (matrix,) = build_design_matrices([spec], table, return_type="dataframe")
    return matrix.reindex(table.index).to_numpy(float)


def dumps(value: Any) -> bytes:
    """Pickle something that holds a fitted formula.

    patsy refuses to be pickled, and statsmodels works round that by evaluating the formula again
    on loading, when the functions that it calls are out of scope.
    """
    file = io.BytesIO()
    _VerbatimPickler(file).dump(value)
    return file.getvalue()


class _VerbatimPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        module = type(value).__module__
        if module.startswith(("patsy.", "statsmodels.base.data")) and hasattr(value, "__dict__"):
            return object.__new__, (type(value),), vars(value), None, None, _restore
        return super().reducer_override(value)


def _restore(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _as_python(factor: Any) -> str:
    if hasattr(factor, "code"):  # patsy
        return factor.code
    if factor.eval_method.value == "lookup":
        return f"Q({factor.expr!r})"
    return re.sub("`([^`]*)`", lambda quoted: f"Q({quoted[1]!r})", factor.expr)


def _names(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
            yield name
        case ast.Call(ast.Name(), arguments, keywords):  # a column C is not the function C
            for child in [*arguments, *keywords]:
                yield from _names(child)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names(child)
