"""Which rows a model is scored on, who donates to them, and whether it has seen them before."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.rows import Rows, per_point, select_rows
from patchimp._core.strata import locations, strata
from patchimp._models import Model
from patchimp._models.adapters.base import Adapter
from patchimp._models.feed import Feed
from patchimp._swaps import Donors, Method, draw_donors, given_donors

UNKNOWN = -1
MOST_PAIRS = 200_000_000  # of draw and scored point; each takes 8 bytes on every worker
_MOST_ALONE = 0.2


def chosen_rows(store: xr.Dataset, name: str, model: Model, rows: Rows | None) -> np.ndarray:
    """The rows in both the model's and the call's ``rows``; with neither, all but ``train``."""
    if model.rows is None and rows is None and model.train is not None:
        chosen = ~select_rows(store, model.train, "train")
        if not chosen.any():
            raise PatchimpError(
                f"Model {name!r} was trained on every row, so none is left to score. Add held-out "
                "rows, or name the rows to score with `rows`."
            )
        return chosen
    chosen = select_rows(store, model.rows) & select_rows(store, rows)
    if not chosen.any():
        raise PatchimpError(f"The `rows` of model {name!r} and of the call share no row. Drop one.")
    return chosen


def checked_weights(store: xr.Dataset, weights: Any, scored: np.ndarray) -> np.ndarray:
    if weights is None:
        return np.ones(store.sizes["point"])
    given = per_point(store, weights, "weights")
    numbers = pd.to_numeric(given, errors="coerce").to_numpy(float, na_value=np.nan)
    unfit = scored[~(np.isfinite(numbers[scored]) & (numbers[scored] >= 0))]
    if unfit.size:
        raise PatchimpError(
            f"`weights` must be finite and not negative, but points "
            f"{listing(store['point'].values[unfit])} have {listing(given.iloc[unfit])}."
        )
    return numbers


class DonorDraw:
    """Donors for any set of rows of one store."""

    def __init__(self, store: xr.Dataset, method: Method, scored: np.ndarray) -> None:
        if method.draws * len(scored) > MOST_PAIRS:
            raise PatchimpError(
                f"{method.draws:,} draws of {len(scored):,} points are beyond the limit of "
                f"{MOST_PAIRS:,} pairs. So many points need only a few draws."
            )
        self.method, self.scored = method, scored
        self.labels = store.variables["point"].values
        self.strata, self.locations = strata(store, method.within), locations(store)

    def __call__(self, rows: np.ndarray) -> Donors:
        method = self.method
        if method.fills_with_mean:
            return Donors(rows, rows[None])
        if (given := getattr(method, "donors", None)) is not None:
            return given_donors(given, rows, self.scored, self.labels)
        found = draw_donors(
            rows, self.labels, self.strata, self.locations, method.draws, method.seed
        )
        if found.n_alone > _MOST_ALONE * len(rows):
            count = f"{found.n_alone:,} of the {len(rows):,} scored points are alone"
            cause = "with no donor at another location in their block or class"
            remedy = (
                "Use larger blocks (in the units of the store's x and y) or broader classes."
                if method.within is not None
                else "Score points from more locations."
            )
            if found.n_alone == len(rows):
                raise PatchimpError(f"All {count.partition(' of the ')[2]}, {cause}. {remedy}")
            warn(f"{count}, {cause}. They keep their values, which shrinks importances. {remedy}")
        return found


def count_in_sample(
    store: xr.Dataset,
    name: str,
    model: Model,
    adapter: Adapter,
    feed: Feed,
    rows: np.ndarray,
    targets: dict[str, pd.Series],
) -> int:
    """How many scored rows the model was fitted on, with a warning if any."""
    if model.train is None:
        count = _count_in_own_data(store, adapter, feed, rows, targets)
    else:
        train = select_rows(store, model.train, "train")
        count = int(train[rows].sum())
        site = locations(store)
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


def _count_in_own_data(
    store: xr.Dataset, adapter: Adapter, feed: Feed, rows: np.ndarray, targets: dict[str, pd.Series]
) -> int:
    trained = adapter.training_table() if feed.layout == "table" else None
    if trained is None:
        return UNKNOWN
    scored = pd.DataFrame(feed.read(store, rows)[0], columns=feed.columns)
    if not isinstance(trained, pd.DataFrame) or (feed.as_matrix and adapter.columns([])):
        trained = pd.DataFrame(trained)
        if trained.shape[1] != scored.shape[1]:
            return UNKNOWN
        trained = trained.set_axis(scored.columns, axis=1)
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
