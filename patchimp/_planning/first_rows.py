"""The first few scored rows, which settle most questions before the store is read for any."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.lazy import read_here
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import stored_values
from patchimp._inputs.pool import Pool

_SAMPLE_ROWS = 32


def samples(store: xr.Dataset, arrays: dict[str, Any], rows: Sequence[np.ndarray]) -> list[Pool]:
    """The first of each list of rows, which lie in few chunks, read in one pass."""
    firsts = [own[:_SAMPLE_ROWS] for own in rows]
    wanted = np.unique(np.concatenate(firsts))
    values = dict(zip(arrays, read_here(*(a[wanted] for a in arrays.values())), strict=True))
    labels = store.variables["point"].values
    slots = [np.searchsorted(wanted, own) for own in firsts]
    return [
        Pool.among({name: array[at] for name, array in values.items()}, own, labels[own])
        for own, at in zip(firsts, slots, strict=True)
    ]


def check_not_empty(store: xr.Dataset, bound: BoundInputs, sample: Pool, rows: np.ndarray) -> None:
    for part in bound.parts:
        seen: np.ndarray = part.select(sample.values[part.source])
        if part.is_column:
            is_empty = (
                pd.isna(seen).all() and pd.isna(stored_values(store, part.source)[rows]).all()
            )
            empty = part.channels if is_empty else []
        elif (suspect := _all_missing(seen)).any():
            part = part.only(suspect)
            (missing,) = read_here(
                _all_missing(part.select(stored_values(store, part.source))[rows])
            )
            empty = list(np.array(part.channels)[missing])
        else:
            continue
        if empty:
            raise PatchimpError(
                f"{listing(empty)} is missing in every scored row, so its importance would be a "
                "false 0. Check that its raster covers these points, or leave it out of the model."
            )


def _all_missing(cells: Any) -> Any:
    return np.isnan(cells).all(axis=(0, *range(2, cells.ndim)))
