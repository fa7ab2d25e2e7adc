"""Line up the outputs that a model must give with its rows."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.rows import Rows, row_positions
from patchimp._models.model import Model
from patchimp._planning.scored_rows import chosen_rows
from patchimp._routes.runner import Runner


def set_expected(store: xr.Dataset, model: Model, runner: Runner, asked: Rows | None) -> None:
    """Give the runner the first reading of `expected` that the first few rows bear out."""
    chosen = np.flatnonzero(chosen_rows(store, runner.name, model, asked))
    lengths = _lengths(model.expected)
    rows = next((own for own in (runner.rows, chosen) if len(own) in lengths), None)
    if rows is None:
        raise PatchimpError(
            f"`expected` of model {runner.name!r} holds {max(lengths, default=1):,} outputs, but "
            f"{len(runner.rows):,} rows are scored. Give an output for each, in the data's order."
        )
    # Shuffled integers, as from a splitter, may be the order of the outputs too.
    listed = row_positions(store, asked if model.rows is None else model.rows)
    listed, scored = listed[np.isin(listed, rows)], np.searchsorted(rows, runner.rows)
    orders = [scored]
    if len(listed) == len(rows) and not np.array_equal(listed, rows):
        orders.insert(0, np.argsort(listed)[scored])

    *others, last = (own[order] for own in _readings(model, runner, len(rows)) for order in orders)
    for runner.expected in others:
        with suppress(PatchimpError):
            return runner.check_expected(runner.sample)
    runner.expected = last
    return runner.check_expected(runner.sample)


def _readings(model: Model, runner: Runner, rows: int) -> list[np.ndarray]:
    """As what `output` picks, and as the raw output."""
    if runner.outputs.picker is None:
        return [runner.outputs(model.expected, rows)]
    found = []
    for outputs in (replace(runner.outputs, picker=None), runner.outputs):
        with suppress(PatchimpError):
            found.append(outputs(model.expected, rows))
    return found or [runner.outputs(model.expected, rows)]


def _lengths(given: Any) -> list[int]:
    """How many rows it may have: its own length, or that of its first head."""
    heads = list(given.values()) if isinstance(given, Mapping) else given
    if isinstance(heads, list | tuple):
        return [len(heads), *(size for head in heads[:1] for size in np.shape(head)[:1])]
    return list(np.shape(heads)[:1])
