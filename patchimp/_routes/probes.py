"""Try a model and its shortcut on a few rows before trusting them with the run."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Argument, no_tick
from patchimp._routes.direct import Direct
from patchimp._routes.route import Route, Workload

# Of the predictions' spread. Rounding stays under 1e-4 of it, and real faults are 0.02 or more.
_TOLERANCE = 1e-3
# TF32, which PyTorch uses for convolutions on a GPU by default, was seen to reach 2.6e-3.
_COARSE_TOLERANCE = 1e-2
_ROWS_FOR_A_SHORTCUT = 4


def agree(found: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    return bool(np.all(np.abs(found - reference) <= tolerance))


def share_for(coarse: bool, usual: float = _TOLERANCE) -> float:
    """The share of the spread that a check puts down to rounding."""
    return _COARSE_TOLERANCE if coarse else usual


def rounding(predictions: np.ndarray, share: float = _TOLERANCE) -> float:
    """The most by which rounding could move predictions like these."""
    ulp = float(np.finfo(np.float32).eps * np.abs(predictions).max())
    return share * float(predictions.std(axis=0).max()) + 16 * ulp


@contextmanager
def explained_failure(name: str, arguments: Sequence[Argument]) -> Iterator[None]:
    """A failure of a model's first call most likely means that the inputs do not fit it."""
    try:
        yield
    except PatchimpError:
        raise
    except Exception as error:
        given = " and ".join(
            f"a table of {list(argument.columns)!r:.300}"
            if isinstance(argument, pd.DataFrame)
            else f"an array shaped {argument.shape}"
            for argument in arguments
        )
        raise PatchimpError(
            f"Model {name!r} failed on {given} with {type(error).__name__}: {error}\n"
            "If it takes other arguments, describe them with Model(predictor, Inputs(...))."
        ) from error


def check_repeatable(
    name: str, direct: Direct, arguments: Sequence[Argument], reference: np.ndarray, share: float
) -> None:
    """Refuse a model whose answer for a row is not fixed."""

    def same_for(rows: np.ndarray) -> bool:
        found = direct.plain([argument.take(rows, axis=0) for argument in arguments])
        return agree(found, reference[rows], rounding(reference, share))

    rows = np.arange(len(reference))
    if not same_for(rows):
        raise PatchimpError(
            f"Model {name!r} is not deterministic: its predictions differ between calls on the "
            "same rows, and that noise would count as importance. Turn off dropout and sampling, "
            "or predict a fixed average."
        )
    # One half may hold the batch's largest and smallest values, but then the other does not.
    if not (same_for(rows[: len(rows) // 2][::-1]) and same_for(rows[len(rows) // 2 :])):
        raise PatchimpError(
            f"Model {name!r} depends on the batch: its predictions for a row differ with the rows "
            "around it. Give batch norm running statistics, and scale inputs by fixed training "
            "values, not by those of the batch."
        )


def response_to_noise(direct: Direct, arguments: Sequence[Argument]) -> np.ndarray:
    """Predictions for jittered rows, which reach weights that a few real rows leave idle."""
    random = np.random.default_rng(0)

    def jittered(values: Any) -> Any:
        if isinstance(values, pd.DataFrame):
            return values.apply(jittered)
        if not pd.api.types.is_float_dtype(values.dtype):
            return values
        return (values + random.random(values.shape)).astype(values.dtype)

    try:
        with warnings.catch_warnings(action="ignore"):
            return np.nan_to_num(direct.plain(list(map(jittered, arguments))), posinf=0, neginf=0)
    except (ValueError, LookupError, ArithmeticError):  # it accepts only values that can occur
        return np.zeros((1, 1))


def shortcut_holds(
    shortcut: Route, direct: Direct, workload: Workload, reference: np.ndarray, share: float
) -> bool:
    """Whether a shortcut gives direct prediction's answer for every unit that it takes on."""
    sample, swaps = workload.sample, workload.each_unit
    rows = np.unique(np.linspace(0, sample.size - 1, _ROWS_FOR_A_SHORTCUT).astype(int))
    feed = sample.subset(rows)
    found, wanted = (route.predict(feed, swaps, no_tick) for route in (shortcut, direct))
    width = reference.shape[1]
    tolerance = rounding(np.concatenate([reference, wanted.swapped.reshape(-1, width)]), share)
    return all(
        own.shape == true.shape and agree(own[~np.isnan(own)], true[~np.isnan(own)], tolerance)
        for own, true in zip(found, wanted, strict=True)
    )
