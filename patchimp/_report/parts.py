"""Split a result by target, by family of models and by group of points. Nothing is scored here."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series, column
from patchimp._core.errors import PatchimpError, listing, unknown
from patchimp._report.layouts import in_model_space
from patchimp._report.selection import by_target, ensemble_weights, names

_MOST_GROUPS = 1000
_MOST_GROUPS_BY_POINTS = 100_000_000  # each group keeps a few numbers for every point


class Part(NamedTuple):
    """One metric, one target and one family of a result."""

    key: dict[str, Hashable]  # its "target" and "family", where the report has to name them
    result: xr.Dataset
    groups: dict[Hashable, np.ndarray] | None  # under `by`, a mask of the points for each label

    @property
    def masks(self) -> list[np.ndarray]:
        """The sets of points to report on."""
        everywhere = np.ones(self.result.sizes.get("point", 0), bool)
        return [everywhere] if self.groups is None else list(self.groups.values())

    @property
    def keys(self) -> list[dict[str, Hashable]]:
        """What names each of the masks."""
        if self.groups is None:
            return [self.key]
        return [self.key | {"group": label} for label in self.groups]


class Scores(NamedTuple):
    """The numbers of one set of points."""

    result: xr.Dataset  # with each model's own scores and counts, and its `marker` only there
    columns: dict[str, Any]  # of the table: ``importance`` for each feature, and what goes with it


def split(result: Any, metric: str | None, target: Any, by: Any = None) -> list[Part]:
    """Check a result, and give each of its targets' families."""
    targets = by_target(result, metric, target)
    parts = []
    for name, of_target in targets.items():
        key: dict[str, Hashable] = {"target": name} if len(targets) > 1 else {}
        for family, own in _families(of_target):
            parts.append(Part(key | family, own, None if by is None else _groups(own, by)))
    return parts


def only_part(result: Any, metric: str | None, target: Any, family: Any, purpose: str) -> Part:
    """The one target and family that something can show."""
    parts = split(result, metric, target)
    if family is not None:
        families = list(dict.fromkeys(p.key["family"] for p in parts if "family" in p.key))
        if family not in families:
            raise unknown("family", family, families)
        parts = [part for part in parts if part.key["family"] == family]
    for level in ("target", "family"):
        if len(choices := dict.fromkeys(part.key.get(level) for part in parts)) > 1:
            raise PatchimpError(
                f"{purpose} shows one {level}. Pass `{level}` as one of {listing(choices)}."
            )
    return parts[0]


def scored_points(result: xr.Dataset) -> np.ndarray:
    """Whether each model has a prediction at each point, (model, point)."""
    predicted = result.variables["baseline_prediction"].transpose("model", "point", ...).values
    return ~np.isnan(predicted.reshape(*predicted.shape[:2], -1)[..., 0])


def votes(result: xr.Dataset) -> np.ndarray:
    """Each model's share in the mean at each point, (model, point); 0 where it scored none."""
    weights = scored_points(result) * ensemble_weights(result)[:, None]
    return weights / np.where(weights.any(axis=0), weights.sum(axis=0), 1)


def marker(result: xr.Dataset) -> str:
    """The variable that is NaN at the points that do not count. Some methods need no target."""
    needs_none = in_model_space(result) and {"attribution", "effect"} & {*names(result, "metric")}
    return "weight" if needs_none else "observed"


def at_points(result: xr.Dataset, points: np.ndarray | bool = True) -> xr.Dataset:
    """With the counts of these points, and without the models that scored none of them."""
    if "baseline_prediction" not in result or "observed" not in result:
        return result
    marks = result.variables[marker(result)].transpose("point", ...)
    known = ~np.isnan(marks.values).reshape(len(marks), -1).all(axis=1)
    scored = scored_points(result) & points & known
    counts = scored.sum(axis=1)
    changed = {
        marker(result): marks.where(xr.Variable("point", scored.any(axis=0))),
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


def deviation(values: np.ndarray, axis: int) -> np.ndarray:
    """The standard deviation with n - 1; NaN, with no warning, for a single value."""
    if values.shape[axis] == 1:
        return np.full_like(values.squeeze(axis), np.nan)
    return values.std(axis=axis, ddof=1)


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


def _families(result: xr.Dataset) -> Iterator[tuple[dict[str, Hashable], xr.Dataset]]:
    if "family" not in result.coords:
        yield {}, result
        return
    families = np.broadcast_to(names(result, "family"), result.sizes["model"])
    for family in dict.fromkeys(families.tolist()):
        yield {"family": family}, result.isel(model=families == family)


def _groups(result: xr.Dataset, by: Any) -> dict[Hashable, np.ndarray]:
    """In the order of the labels, or of their categories. A point with no label is in none."""
    if "observed" not in result.variables or "baseline_prediction" not in result.variables:
        raise PatchimpError("`by` needs the result's points. Keep all of its variables.")
    missing = np.isnan(result.variables[marker(result)].values)
    # One of several targets may be missing everywhere, and then has its groups all the same.
    held = scored_points(result).any(axis=0) & (~missing | missing.all())
    numbers = np.full(len(held), -1)
    numbers[held], labels = pd.factorize(point_labels(result, by, "by")[held], sort=True)
    if not len(labels):
        raise PatchimpError("`by` has no label for any scored point. Check its bins or its column.")
    most = max(1, min(_MOST_GROUPS, _MOST_GROUPS_BY_POINTS // len(held), held.sum() // 2))
    if len(labels) > most:
        raise PatchimpError(
            f"`by` makes {len(labels):,} groups of {held.sum():,} points, which allow at most "
            f"{most:,}. Put numbers in bins, as in by=pd.cut(result['depth'], [0, 30, 100])."
        )
    return {label: numbers == number for number, label in enumerate(labels.tolist())}
