"""Whether a model is being scored on rows that it was fitted on."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import warn
from patchimp._core.rows import select_rows
from patchimp._core.strata import locations
from patchimp._models.model import Model
from patchimp._routes.runner import Runner

UNKNOWN = -1


def count_in_sample(
    store: xr.Dataset, model: Model, runner: Runner, targets: Mapping[str, pd.Series]
) -> int:
    """How many scored rows the model was fitted on, with a warning if any."""
    name, rows = runner.name, runner.rows
    if model.train is None:
        count = _count_in_own_data(store, runner, targets)
    else:
        train, site = select_rows(store, model.train, "train"), locations(store)
        count = int(train[rows].sum())
        if shared := int((np.isin(site[rows], site[train]) & ~train[rows]).sum()):
            warn(
                f"{shared:,} of the {len(rows):,} rows that model {name!r} is scored on share a "
                "location with a training row, so it has seen their patches. Split by location."
            )
    if count > 0:
        warn(
            f"Model {name!r} is scored in-sample: {count:,} of its {len(rows):,} rows are training "
            "rows. That credits a feature for the overfitting it allowed. Score held-out rows."
        )
    return count


def _count_in_own_data(store: xr.Dataset, runner: Runner, targets: Mapping[str, pd.Series]) -> int:
    inputs, rows = runner.inputs, runner.rows
    trained = runner.adapter.training_table() if inputs.layout == "table" else None
    if trained is None:
        return UNKNOWN
    scored = pd.DataFrame(inputs.read(store, rows)[0], columns=inputs.columns)
    if not isinstance(trained, pd.DataFrame):
        if trained.shape[1] != scored.shape[1]:
            return UNKNOWN
        trained = pd.DataFrame(trained, columns=scored.columns)
    scored = scored.assign(**{name: values.values[rows] for name, values in targets.items()})
    shared = [name for name in trained.columns if name in scored.columns]
    if set(shared) <= set(targets):
        return UNKNOWN
    old, new = (_row_hashes(table[shared]) for table in (trained, scored))
    matches = int(new.isin(old).sum())
    # Where training rows often equal each other, held-out rows equal them too, by chance.
    by_chance = old.duplicated(keep=False).mean() * len(new)
    all_the_same = len(old) == len(new) and np.array_equal(np.sort(old), np.sort(new))
    return matches if not matches or all_the_same or matches > 2 * by_chance else UNKNOWN


def _row_hashes(table: pd.DataFrame) -> pd.Series:
    def comparable(values: pd.Series) -> pd.Series:
        is_number = pd.api.types.is_numeric_dtype(values)
        return values.astype(np.float32 if is_number else str)

    return pd.util.hash_pandas_object(table.apply(comparable), index=False)
