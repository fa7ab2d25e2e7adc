"""Whether a model is being scored on rows that it was fitted on."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import warn
from patchimp._core.rows import Rows, select_rows
from patchimp._core.strata import locations
from patchimp._routes.bound_model import BoundModel

UNKNOWN = -1


def count_in_sample(
    store: xr.Dataset, bound: BoundModel, train: Rows | None, targets: Mapping[str, pd.Series]
) -> int:
    """Count the scored rows that a model was fitted on, and warn of any. It may be `UNKNOWN`.

    Without ``train``, they are sought in any training table that the model keeps. ``targets`` holds
    the target's columns by name, over all the store's rows.
    """
    if train is None:
        count = _count_in_kept_table(store, bound, targets)
    else:
        is_training = select_rows(store, train, "train")
        count = int(is_training[bound.rows].sum())
        _warn_of_shared_locations(store, bound, is_training)
    if count > 0:
        warn(
            f"Model {bound.name!r} is scored in-sample: {count:,} of its {len(bound.rows):,} rows "
            "are training rows. That credits a feature for the overfitting it allowed. Score "
            "held-out rows."
        )
    return count


def _warn_of_shared_locations(
    store: xr.Dataset, bound: BoundModel, is_training: np.ndarray
) -> None:
    """Warn of held-out rows that lie at the same place as a training row."""
    location_of_row = locations(store)
    is_at_training_place = np.isin(location_of_row[bound.rows], location_of_row[is_training])
    count = int((is_at_training_place & ~is_training[bound.rows]).sum())
    if count:
        warn(
            f"{count:,} of the {len(bound.rows):,} rows that model {bound.name!r} is scored on "
            "share a location with a training row, so it has seen their patches. Split by location."
        )


def _count_in_kept_table(
    store: xr.Dataset, bound: BoundModel, targets: Mapping[str, pd.Series]
) -> int:
    """Count the scored rows that equal a row of the training table, for a model that keeps it.

    It is `UNKNOWN` if there is no such table, or chance could explain the matches.
    """
    inputs = bound.inputs
    training_table = bound.adapter.training_table() if inputs.layout == "table" else None
    if training_table is None:
        return UNKNOWN
    scored_table = pd.DataFrame(inputs.read(store, bound.rows)[0], columns=inputs.columns)
    if not isinstance(training_table, pd.DataFrame):
        if training_table.shape[1] != scored_table.shape[1]:
            return UNKNOWN
        training_table = pd.DataFrame(training_table, columns=scored_table.columns)
    scored_table = scored_table.assign(
        **{name: target.values[bound.rows] for name, target in targets.items()}
    )
    shared_columns = [name for name in training_table.columns if name in scored_table.columns]
    if set(shared_columns) <= set(targets):
        return UNKNOWN

    training_hashes = _row_hashes(training_table[shared_columns])
    scored_hashes = _row_hashes(scored_table[shared_columns])
    match_count = int(scored_hashes.isin(training_hashes).sum())
    are_the_same_rows = np.array_equal(np.sort(training_hashes), np.sort(scored_hashes))
    # Where training rows often equal each other, held-out rows equal them too, by chance.
    matches_by_chance = training_hashes.duplicated(keep=False).mean() * len(scored_hashes)
    if match_count == 0 or are_the_same_rows or match_count > 2 * matches_by_chance:
        return match_count
    return UNKNOWN


def _row_hashes(table: pd.DataFrame) -> pd.Series:
    """Hash each row, so that rows which differ only in their dtypes are equal."""

    def comparable(column: pd.Series) -> pd.Series:
        is_numeric = pd.api.types.is_numeric_dtype(column)
        return column.astype(np.float32 if is_numeric else str)

    return pd.util.hash_pandas_object(table.apply(comparable), index=False)
