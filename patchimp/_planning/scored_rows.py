"""Which rows a model is scored on, their weights, and who donates to them."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.rows import Rows, per_point, select_rows
from patchimp._core.strata import locations, strata
from patchimp._models import Model
from patchimp._swaps import Donors, Method, draw_donors, given_donors

MOST_PAIRS = 200_000_000  # of draw and scored point; each takes 8 bytes on every worker
_MOST_ALONE = 0.2


def chosen_rows(store: xr.Dataset, name: str, model: Model, rows: Rows | None) -> np.ndarray:
    """The call's ``rows`` that are among the model's own or, if it has none, not in ``train``."""
    asked = select_rows(store, rows)
    if model.rows is None and model.train is not None:
        chosen = asked & ~select_rows(store, model.train, "train")
        if not chosen.any():
            raise PatchimpError(
                f"Model {name!r} was trained on every row{' of `rows`' * (rows is not None)}, so "
                "none is left to score. Add held-out rows. To score training rows on purpose, "
                "which credits features for overfitting, name them in Model(rows=...)."
            )
        return chosen
    chosen = asked & select_rows(store, model.rows)
    if not chosen.any():
        raise PatchimpError(
            f"The `rows` of model {name!r} and of the call share no row. Widen the call's `rows`, "
            "or leave this model out."
        )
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
                "Use larger blocks or broader classes."
                if method.within is not None
                else "Score points from more locations."
            )
            if found.n_alone == len(rows):
                raise PatchimpError(f"All {count.partition(' of the ')[2]}, {cause}. {remedy}")
            warn(f"{count}, {cause}. They keep their values, which shrinks importances. {remedy}")
        return found
