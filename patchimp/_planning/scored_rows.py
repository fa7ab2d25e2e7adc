"""Which rows a model is scored on, and their weights."""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import Rows, per_point, select_rows
from patchimp._models.model import Model


def chosen_rows(store: xr.Dataset, name: str, model: Model, call_rows: Rows | None) -> np.ndarray:
    """Mark the call's `rows` that are among the model's own or, if it has none, not in `train`.

    The result is a mask over the store's rows.
    """
    is_asked_for = select_rows(store, call_rows)
    if model.rows is None and model.train is not None:
        is_chosen = is_asked_for & ~select_rows(store, model.train, "train")
        if not is_chosen.any():
            which = "every row" if call_rows is None else "every row of `rows`"
            raise PatchimpError(
                f"Model {name!r} was trained on {which}, so none is left to score. Add held-out "
                "rows. To score training rows on purpose, which credits features for "
                "overfitting, name them in Model(rows=...)."
            )
        return is_chosen
    is_chosen = is_asked_for & select_rows(store, model.rows)
    if not is_chosen.any():
        raise PatchimpError(
            f"The `rows` of model {name!r} and of the call share no row. Widen the call's `rows`, "
            "or leave this model out."
        )
    return is_chosen


def scored_rows(
    store: xr.Dataset, name: str, model: Model, call_rows: Rows | None, has_target: np.ndarray
) -> np.ndarray:
    """Return the positions of a model's chosen rows that have a target.

    ``has_target`` is a mask over the store's rows.
    """
    scored = np.flatnonzero(chosen_rows(store, name, model, call_rows) & has_target)
    if len(scored) < 2:
        raise PatchimpError(
            f"Model {name!r} has {len(scored)} row(s) with a target to be scored on, and needs "
            "at least 2. Widen `rows`, or check the target."
        )
    return scored


def checked_weights(
    store: xr.Dataset, weights: str | ArrayLike | None, scored: np.ndarray
) -> np.ndarray:
    """Return a weight for every row of the store.

    Only those at the ``scored`` positions are checked.
    """
    if weights is None:
        return np.ones(store.sizes["point"])
    column = per_point(store, weights, "weights")
    weight_of_row = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    is_usable = np.isfinite(weight_of_row[scored]) & (weight_of_row[scored] >= 0)
    unusable_rows = scored[~is_usable]
    if unusable_rows.size:
        raise PatchimpError(
            "`weights` must be finite and not negative, but points "
            f"{listing(store['point'].values[unusable_rows])} have "
            f"{listing(column.iloc[unusable_rows])}."
        )
    return weight_of_row
