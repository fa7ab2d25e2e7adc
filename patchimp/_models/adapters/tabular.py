"""What the adapters of table models share."""

from collections.abc import Sequence

import pandas as pd

from patchimp._core.budgets import CELL_BYTES
from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.pool import Argument
from patchimp._models.adapters.base import Adapter

# What a model makes of a narrow table (hidden layers, spline bases) is far larger than the table.
BATCH_ROWS = 32_768


def select_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the columns that a model was fitted on, in its order."""
    if list(table.columns) == list(names):
        return table
    missing = [name for name in names if name not in table.columns]
    if missing:
        raise PatchimpError(
            f"The model was fitted on {listing(missing)}, which it is not given: it gets "
            f"{listing(table.columns)}. Add the missing columns to the data or to `Inputs`."
        )
    return table[list(names)]


def check_width(table: Argument, width: int) -> None:
    """Refuse a table that cannot be matched by position to the model's ``width`` columns."""
    if table.shape[1] != width:
        names = f" ({listing(table.columns)})" if isinstance(table, pd.DataFrame) else ""
        raise PatchimpError(
            f"The model was fitted on {width} columns and is given {table.shape[1]}{names}, with "
            "no names to match them by. Pass only its own columns, in its order, or list them "
            'with Inputs([...], layout="table").'
        )


def table_batch_bytes(row_count: int, width: int) -> int:
    """Return the ``batch_bytes`` that hold a call to so many rows of ``width`` columns."""
    return min(Adapter.batch_bytes, CELL_BYTES * row_count * max(width, 1))


def not_fitted(model: object) -> PatchimpError:
    return PatchimpError(
        f"This {type(model).__name__} has not been fitted. Pass what its `fit` returns."
    )
