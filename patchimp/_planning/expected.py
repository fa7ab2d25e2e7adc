"""Line up the outputs that a model must give with its scored rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.rows import Rows, row_positions
from patchimp._models.model import Model
from patchimp._planning.scored_rows import chosen_rows
from patchimp._routes.expected import Expected


def lined_up(
    store: xr.Dataset, name: str, model: Model, scored_rows: np.ndarray, call_rows: Rows | None
) -> Expected | None:
    """Find where each of a model's ``scored_rows`` is in its `expected` outputs, if it has any.

    The outputs may also cover the chosen rows that lack a target. They follow the order of the
    model's own `rows`, or else of the call's, which is the data's unless those are integers.
    """
    if model.expected is None:
        return None
    rows_chosen = np.flatnonzero(chosen_rows(store, name, model, call_rows))
    row_counts = _possible_row_counts(model.expected)
    if len(scored_rows) in row_counts:
        rows_with_outputs = scored_rows
    elif len(rows_chosen) in row_counts:
        rows_with_outputs = rows_chosen
    else:
        raise PatchimpError(
            f"`expected` of model {name!r} holds {max(row_counts, default=1):,} outputs, but "
            f"{len(scored_rows):,} rows are scored. Give an output for each, in the data's order."
        )
    rows_in_order_given = row_positions(store, call_rows if model.rows is None else model.rows)
    rows_in_order_given = rows_in_order_given[np.isin(rows_in_order_given, rows_with_outputs)]
    lists_a_row_twice = len(rows_in_order_given) > len(rows_with_outputs)
    if lists_a_row_twice:  # which is scored once
        rows_in_order_given = rows_with_outputs
    positions = np.argsort(rows_in_order_given)[np.searchsorted(rows_with_outputs, scored_rows)]
    return Expected(model.expected, len(rows_with_outputs), positions)


def _possible_row_counts(saved_output: Any) -> list[int]:
    """Return how many rows a saved output may have: its length, or that of its first array.

    A list may hold a value for each row, or an array for each of a network's outputs.
    """
    if isinstance(saved_output, Mapping):
        saved_output = list(saved_output.values())
    if not isinstance(saved_output, list | tuple):
        return list(np.shape(saved_output)[:1])
    first_array_shape = np.shape(saved_output[0]) if saved_output else ()
    return [len(saved_output), *first_array_shape[:1]]
