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
    store: xr.Dataset, name: str, model: Model, scored: np.ndarray, call_rows: Rows | None
) -> Expected | None:
    """Find where each of a model's ``scored`` rows is in its `expected` outputs, if it has any.

    The outputs may also cover the chosen rows that lack a target. They follow the order of the
    model's own `rows`, or else of the call's, which is the data's unless those are integers.
    """
    if model.expected is None:
        return None
    chosen = np.flatnonzero(chosen_rows(store, name, model, call_rows))
    row_counts = _possible_row_counts(model.expected)
    if len(scored) in row_counts:
        covered = scored
    elif len(chosen) in row_counts:
        covered = chosen
    else:
        raise PatchimpError(
            f"`expected` of model {name!r} holds {max(row_counts, default=1):,} outputs, but "
            f"{len(scored):,} rows are scored. Give an output for each, in the data's order."
        )
    listed = row_positions(store, call_rows if model.rows is None else model.rows)
    listed = listed[np.isin(listed, covered)]
    if len(listed) > len(covered):  # some rows are listed twice, and are scored once
        listed = covered
    positions = np.argsort(listed)[np.searchsorted(covered, scored)]
    return Expected(model.expected, len(covered), positions)


def _possible_row_counts(saved_output: Any) -> list[int]:
    """Return how many rows a saved output may have: its own length, or that of its first head."""
    if isinstance(saved_output, Mapping):
        saved_output = list(saved_output.values())
    if not isinstance(saved_output, list | tuple):
        return list(np.shape(saved_output)[:1])
    first_head_shape = np.shape(saved_output[0]) if saved_output else ()
    return [len(saved_output), *first_head_shape[:1]]
