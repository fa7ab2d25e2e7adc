"""Which points a result holds, which models scored each, and the labels that a user gives them."""

from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.columns import as_series, column
from patchimp._core.errors import PatchimpError

# A column's name, or a label for each point of the store or of the result.
PointLabels: TypeAlias = str | ArrayLike


def scored_points(result: xr.Dataset) -> np.ndarray:
    """Return whether each model has a prediction at each point, as (model, point)."""
    predicted = result.variables["baseline_prediction"].transpose("model", "point", ...).values
    by_output = predicted.reshape(*predicted.shape[:2], -1)
    return ~np.isnan(by_output[..., 0])


def donor_labels(result: xr.Dataset) -> np.ndarray | None:
    """Return the label of each point's donor, as (model, draw, point); None if there are none."""
    donor = result.variables.get("donor")
    if donor is None or "draw" not in donor.dims:
        return None
    return donor.transpose("model", "draw", "point").values


def rows_in_sample(result: xr.Dataset) -> int:
    """Return how many scored rows the models are known to have been fitted on."""
    return int(result.variables["n_in_sample"].values.clip(0).sum())


def holds_all_points(result: xr.Dataset) -> bool:
    """Return whether a result still holds each point that its models were scored on, once."""
    points_of_model = result.variables["n_points"].values  # (model,) counts
    if "point" not in result.dims:
        return True
    if not result.get_index("point").is_unique:
        return False
    if "baseline_prediction" not in result.variables:
        return bool(result.sizes["point"] >= points_of_model.max())
    return np.array_equal(scored_points(result).sum(axis=1), points_of_model)


def none_scored() -> PatchimpError:
    """Return the error for a selection that leaves nothing to report."""
    return PatchimpError("None of these points was scored. Widen the selection.")


def point_labels(result: xr.Dataset, labels: PointLabels, argument: str) -> pd.Series:
    """Return a label for each point of a result. ``argument`` names the labels in errors."""
    if isinstance(labels, str):
        from_column = column(result, labels)
        return from_column.mask(from_column == "")
    if np.ndim(labels) != 1:
        raise PatchimpError(
            f"`{argument}` must be a column's name or one label for each point, such as "
            f"pd.cut(result['depth'], [0, 30, 100]), not {type(labels).__name__}."
        )
    if not isinstance(labels, xr.DataArray):
        return _matched_by_position(result, pd.Series(labels), argument)
    points = result["point"].values
    labelled_points = labels.indexes.get("point")
    has_index = labelled_points is not None and labelled_points.is_unique
    if has_index and np.isin(points, labels["point"].values).all():
        return as_series(labels.sel(point=points).variable)
    return _matched_by_position(result, as_series(labels.variable), argument)


def _matched_by_position(result: xr.Dataset, labels: pd.Series, argument: str) -> pd.Series:
    """Return the user's labels at the result's points. ``argument`` names them in errors.

    They may be one for each of the store's points, or one for each of the result's.
    """
    store_rows = result["store_row"].values  # (point,) positions in the store
    n_in_store, n_in_result = int(result.attrs["store_points"]), len(store_rows)
    if len(labels) == n_in_store == n_in_result and (np.diff(store_rows) != 1).any():
        raise PatchimpError(
            f"The result's points were reordered, so `{argument}` could follow their order or the "
            "store's. Add it to the result with .assign(name=('point', labels)), in the result's "
            "order, and pass that name."
        )
    if len(labels) == n_in_store:
        return labels.iloc[store_rows].reset_index(drop=True)
    if len(labels) != n_in_result:
        raise PatchimpError(
            f"`{argument}` has {len(labels):,} labels. Give one for each of the store's "
            f"{n_in_store:,} points or of the result's {n_in_result:,}, or a column's name."
        )
    return labels.reset_index(drop=True)
