"""The right-hand side of a fitted formula, from patsy or formulaic."""

import ast
import io
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import pandas as pd

FormulaSpec: TypeAlias = Any  # patsy's DesignInfo or formulaic's ModelSpec
Factor: TypeAlias = Any  # one expression in a term, from either library


def formula_columns(spec: FormulaSpec, columns: Container[str]) -> list[str]:
    """Return the data's ``columns`` that a regression formula reads, in order of appearance."""
    expressions = []
    for term in spec.terms:
        expressions += [_as_python(factor) for factor in term.factors]
    return columns_read(expressions, columns)


def columns_read(expressions: Iterable[str], columns: Container[str]) -> list[str]:
    """Return the columns that some Python expressions read.

    >>> columns_read(["bs(Q('C/N'), df=df)", "np.log(slope)"], ["slope", "C/N", "log"])
    ['C/N', 'slope']
    """
    names: list[str] = []
    for expression in expressions:
        names += _variable_names(ast.parse(expression.strip()))
    return [name for name in dict.fromkeys(names) if name in columns]


def design_matrix(spec: FormulaSpec, table: pd.DataFrame) -> np.ndarray:
    """Return a regression formula's design matrix for a table, (row, coefficient).

    patsy and formulaic both drop a row that has a missing value. Here it stays, as NaN.
    """
    table = table.reset_index(drop=True)
    if hasattr(spec, "get_model_matrix"):  # formulaic
        matrix = spec.get_model_matrix(table, output="pandas", na_action="drop")
    else:
        from patsy import build_design_matrices

        (matrix,) = build_design_matrices([spec], table, return_type="dataframe")
    return matrix.reindex(table.index).to_numpy(float)


def dumps(holder: object) -> bytes:
    """Pickle something that holds a fitted formula.

    patsy refuses to be pickled, and statsmodels works round that by evaluating the formula again
    on loading, when the functions that it calls are out of scope.
    """
    stream = io.BytesIO()
    _VerbatimPickler(stream).dump(holder)
    return stream.getvalue()


class _VerbatimPickler(cloudpickle.Pickler):
    """Pickles the objects of a formula by their attributes, bypassing their own methods."""

    def reducer_override(self, member: Any) -> Any:
        """Tell pickle to rebuild an object of a formula from its attributes; others as usual."""
        is_of_formula = type(member).__module__.startswith(("patsy.", "statsmodels.base.data"))
        if not is_of_formula or not hasattr(member, "__dict__"):
            return super().reducer_override(member)
        list_items = dict_items = None
        return object.__new__, (type(member),), vars(member), list_items, dict_items, _set_state


def _set_state(member: object, state: dict[str, object]) -> None:
    """Give an object that is being unpickled its attributes."""
    vars(member).update(state)


def _as_python(factor: Factor) -> str:
    """Return a factor of a regression formula as Python, where ``Q("name")`` quotes a column."""
    if hasattr(factor, "code"):  # patsy
        return factor.code
    if factor.eval_method.value == "lookup":  # formulaic's bare column
        return f"Q({factor.expr!r})"
    return re.sub("`([^`]*)`", lambda backticked: f"Q({backticked[1]!r})", factor.expr)


def _variable_names(node: ast.AST) -> Iterator[str]:
    """Yield the plain and the quoted names in an expression, but not those of its functions."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
            yield name
        case ast.Call(ast.Name(), arguments, keywords):  # a column C is not the function C
            for child in [*arguments, *keywords]:
                yield from _variable_names(child)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _variable_names(child)
