"""The first few scored rows, which settle most questions before the store is read for any."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.lazy import read_here
from patchimp._inputs.parts import Part, stored_values
from patchimp._inputs.pool import Pool, StoreArrays
from patchimp._routes.bound_model import BoundModel

_SAMPLE_ROWS = 32


def read_samples(
    store: xr.Dataset, arrays: StoreArrays, scored_rows: Sequence[np.ndarray]
) -> list[Pool]:
    """Read the first of each model's scored rows, in one pass. They lie in few chunks.

    ``scored_rows`` and the result have one entry for each model.
    """
    sample_rows = [rows[:_SAMPLE_ROWS] for rows in scored_rows]
    rows_to_read = np.unique(np.concatenate(sample_rows))
    loaded = read_here(*(array[rows_to_read] for array in arrays.values()))
    labels = store.variables["point"].values
    samples = []
    for rows in sample_rows:
        positions = np.searchsorted(rows_to_read, rows)
        values = {name: array[positions] for name, array in zip(arrays, loaded, strict=True)}
        samples.append(Pool.among(values, rows, labels[rows]))
    return samples


def check_no_empty_channel(store: xr.Dataset, bound: BoundModel) -> None:
    """Refuse a model that takes a channel which is missing in all its scored rows."""
    for part in bound.inputs.parts:
        empty_channels = _empty_channels(store, part, bound)
        if empty_channels:
            raise PatchimpError(
                f"{listing(empty_channels)} is missing in every scored row, so its importance "
                "would be a false 0. Check that its raster covers these points, or leave it out "
                "of the model."
            )


def _empty_channels(store: xr.Dataset, part: Part, bound: BoundModel) -> list[str]:
    """Name the channels of one input that are missing in all of a model's scored rows.

    The store is read only for the channels that are missing in the model's sample.
    """
    in_sample: np.ndarray = part.select(bound.sample.values[part.source])
    stored = stored_values(store, part.source)
    if part.is_column:
        if pd.isna(in_sample).all() and pd.isna(stored[bound.rows]).all():
            return list(part.channels)
        return []
    is_suspect = _is_all_missing(in_sample)  # (channel,)
    if not is_suspect.any():
        return []
    suspects = part.only(is_suspect)
    (is_empty,) = read_here(_is_all_missing(suspects.select(stored)[bound.rows]))
    return list(np.array(suspects.channels)[is_empty])


def _is_all_missing(patches: Any) -> Any:
    """Tell, for each channel of (row, channel, ...) NumPy or dask patches, if every cell is NaN."""
    return np.isnan(patches).all(axis=(0, *range(2, patches.ndim)))
