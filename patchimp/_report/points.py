"""Which points a result holds, which of them count, and which models scored each."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series, column
from patchimp._core.errors import PatchimpError
from patchimp._report.layouts import ensemble_weights, explains_predictions
from patchimp._report.selection import names


def scored_points(result: xr.Dataset) -> np.ndarray:
    """Whether each model has a prediction at each point, (model, point)."""
    predicted = result.variables["baseline_prediction"].transpose("model", "point", ...).values
    return ~np.isnan(predicted.reshape(*predicted.shape[:2], -1)[..., 0])


def votes(result: xr.Dataset) -> np.ndarray:
    """Each model's share in the mean at each point, (model, point); 0 where it scored none."""
    weights = scored_points(result) * ensemble_weights(result)[:, None]
    return weights / np.where(weights.any(axis=0), weights.sum(axis=0), 1)


def uses_target(result: xr.Dataset) -> bool:
    """Whether its metric is one of skill, for which a point counts only if it has a target."""
    return not explains_predictions(result) or names(result, "metric")[0] in ("mse", "brier")


def counted_points(result: xr.Dataset) -> np.ndarray:
    """Which points count: those that are not masked, and that have the target if one is needed."""
    marks = result.variables[_counted_by(result)].transpose("point", ...).values
    return ~np.isnan(marks).reshape(len(marks), -1).all(axis=1)


def at_points(result: xr.Dataset, points: np.ndarray | bool = True) -> xr.Dataset:
    """With the counts of these points, and without the models that scored none of them."""
    if "baseline_prediction" not in result or "observed" not in result:
        return result
    scored = scored_points(result) & points & counted_points(result)
    counts, name = scored.sum(axis=1), _counted_by(result)
    changed = {
        name: result.variables[name].where(xr.Variable("point", scored.any(axis=0))),
        "n_points": ("model", counts),
        # A result does not say which rows were trained on, so for a part this is the most.
        "n_in_sample": ("model", np.minimum(result.variables["n_in_sample"].values, counts)),
    }
    if "donor" in result and "draw" in result["donor"].dims:
        donors = result.variables["donor"].transpose("draw", "model", "point").values
        alone = (donors == result.variables["point"].values).all(axis=0) & scored
        changed["n_alone"] = ("model", alone.sum(axis=1))
    result = result.assign(changed)
    return result if counts.all() or not counts.any() else result.isel(model=counts > 0)


def rows_in_sample(result: xr.Dataset) -> int:
    """How many scored rows the models are known to have been fitted on."""
    return int(result.variables["n_in_sample"].values.clip(0).sum())


def is_whole(result: xr.Dataset) -> bool:
    """Whether a result still holds each point that its models were scored on, once."""
    counts = result.variables["n_points"].values
    if "point" not in result.dims:
        return True
    if not result.get_index("point").is_unique:
        return False
    if "baseline_prediction" not in result.variables:
        return bool(result.sizes["point"] >= counts.max())
    return np.array_equal(scored_points(result).sum(axis=1), counts)


def none_scored() -> PatchimpError:
    """The error for a selection that leaves nothing to report."""
    return PatchimpError("None of these points was scored. Widen the selection.")


def point_labels(result: xr.Dataset, labels: Any, argument: str) -> pd.Series:
    """A label for each point of a result, from a column or from labels of the store's points."""
    if isinstance(labels, str):
        values = column(result, labels)
        return values.mask(values == "")
    if np.ndim(labels) != 1:
        raise PatchimpError(
            f"`{argument}` must be a column's name or one label for each point, such as "
            f"pd.cut(result['depth'], [0, 30, 100]), not {type(labels).__name__}."
        )
    points, rows = result["point"].values, result["store_row"].values
    if isinstance(labels, xr.DataArray):
        index = labels.indexes.get("point")
        if index is not None and index.is_unique and np.isin(points, index).all():
            return as_series(labels.sel(point=points).variable)
        labels = as_series(labels.variable)
    values, in_store = pd.Series(labels).reset_index(drop=True), int(result.attrs["store_points"])
    if len(values) == in_store == len(points) and (np.diff(rows) != 1).any():
        raise PatchimpError(
            f"The result's points were reordered, so `{argument}` could follow their order or the "
            "store's. Add it to the result with .assign(name=('point', labels)), in the result's "
            "order, and pass that name."
        )
    if len(values) == in_store:
        return values.iloc[rows].reset_index(drop=True)
    if len(values) != len(points):
        raise PatchimpError(
            f"`{argument}` has {len(values):,} labels. Give one for each of the store's "
            f"{in_store:,} points or of the result's {len(points):,}, or a column's name."
        )
    return values


def _counted_by(result: xr.Dataset) -> str:
    """The variable that is NaN at the points that do not count."""
    return "observed" if uses_target(result) else "weight"
