"""Which rows a model is scored on, and their weights."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import Rows, per_point, select_rows
from patchimp._models.model import Model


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


def scored_rows(
    store: xr.Dataset, name: str, model: Model, rows: Rows | None, has_target: np.ndarray
) -> np.ndarray:
    """The positions of the chosen rows that have a target."""
    scored = np.flatnonzero(chosen_rows(store, name, model, rows) & has_target)
    if len(scored) < 2:
        raise PatchimpError(
            f"Model {name!r} has {len(scored)} row(s) with a target to be scored on, and needs "
            "at least 2. Widen `rows`, or check the target."
        )
    return scored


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
