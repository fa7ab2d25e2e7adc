"""Put a family's models together so that each scored point counts once.

Every importance is a weighted mean over *ensembles*. An ensemble is some models that are measured
as one, by their mean at each point. By default the folds of one cross-validation are an ensemble,
with one model at each point, and each seed on a shared test set is an ensemble of its own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchimp._report.contents import ensemble_weights, names
from patchimp._report.points import scored_points


class Member(NamedTuple):
    """One model of an ensemble."""

    model_number: int  # in the result
    rows: np.ndarray  # the positions, among the result's points, of those that it scored
    ensemble_positions: np.ndarray  # the positions of the same points among the ensemble's rows
    ensemble_weight: float


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Models that are measured as one, at some points."""

    members: list[Member]  # each scored at least one of the rows
    rows: np.ndarray  # the positions, among the result's points, of those that any member scored
    weights: np.ndarray  # of each row
    weight_in_mean: float  # over all the ensembles, whose weights add up to 1

    @property
    def has_overlap(self) -> bool:
        """Whether any row was scored by several members, which is not so for folds."""
        return sum(len(member.rows) for member in self.members) > len(self.rows)

    @property
    def row_fractions(self) -> np.ndarray:
        """The rows' weights, scaled to add up to 1."""
        return self.weights / self.weights.sum()

    def member_fractions(self, member: Member) -> np.ndarray:
        """Return a member's fraction of the ensemble's mean, at each row that it scored."""
        return member.ensemble_weight / self._weight_of_members[member.ensemble_positions]

    def mean(self, values: np.ndarray, axis: int) -> np.ndarray:
        """Average the members' (model, ...) values at the ensemble's rows.

        ``axis`` is that of the points in one model's values, and of the rows in the mean.
        """
        at_rows = (
            values[member.model_number].take(member.rows, axis=axis) for member in self.members
        )
        return self.mean_of_members(at_rows, axis)

    def mean_of_members(self, values: Iterable[np.ndarray], axis: int) -> np.ndarray:
        """Average each member's values, which have that member's own rows along ``axis``."""
        if len(self.members) == 1:
            return next(iter(values))
        weights = [member.ensemble_weight for member in self.members]
        return mean_of_models(
            values, weights, [member.ensemble_positions for member in self.members], axis
        )

    @cached_property
    def _weight_of_members(self) -> np.ndarray:
        """At each row, the total weight of the members that scored it."""
        total = np.zeros(len(self.rows))
        for member in self.members:
            total[member.ensemble_positions] += member.ensemble_weight
        return total


class ScoredPoints:
    """Which models of one family scored which of the points that count."""

    def __init__(self, result: xr.Dataset, is_counted: np.ndarray | bool = True) -> None:
        """Find the (model, point) pairs that were scored, and which models are folds together.

        Points count if they have a weight above 0, and are in the mask ``is_counted``.
        """
        is_scored = scored_points(result)
        self.weights = result.variables["weight"].values.astype(float)  # (point,)
        self.is_scored = is_scored & is_counted & (self.weights > 0)  # (model, point)
        self._ensemble_weights = ensemble_weights(result)
        self._model_numbers_by_fold_set = fold_sets(is_scored, names(result, "transform"))

    def ensembles(
        self, point_mask: np.ndarray | bool = True, combine: str = "mean"
    ) -> list[Ensemble]:
        """Return the ensembles whose weighted mean is the importance at the points in a mask.

        With "pooled" all the models are one ensemble. With "mean" each set of folds is one.
        """
        every_model = list(range(len(self.is_scored)))
        return self._ensembles_of_sets(
            [every_model] if combine == "pooled" else self._model_numbers_by_fold_set, point_mask
        )

    def pooled(self, point_mask: np.ndarray | bool = True) -> Ensemble | None:
        """Return all the models as one ensemble, or None if they scored no point in the mask."""
        return next(iter(self.ensembles(point_mask, "pooled")), None)

    def single_models(self, point_mask: np.ndarray | bool = True) -> dict[int, Ensemble]:
        """Make each model that scored points in a mask an ensemble, with their full weights.

        The keys are the models' numbers.
        """
        singles = {}
        for single in self._ensembles_of_sets(
            [[model] for model in range(len(self.is_scored))], point_mask
        ):
            [member] = single.members
            singles[member.model_number] = replace(single, weights=self.weights[single.rows])
        return singles

    def _ensembles_of_sets(
        self, model_sets: Sequence[Sequence[int]], point_mask: np.ndarray | bool
    ) -> list[Ensemble]:
        """Make an ensemble of each set of models' numbers, at the points in a mask.

        Sets that have a point in common split its weight, so that it counts once.
        """
        is_scored = self.is_scored & point_mask  # (model, point)
        # (set, point)
        is_covered_by_set = np.array(
            [is_scored[list(model_numbers)].any(axis=0) for model_numbers in model_sets]
        )
        times_covered = is_covered_by_set.sum(axis=0)
        total_weight = self.weights[times_covered > 0].sum()
        ensembles = []
        for model_numbers, is_covered in zip(model_sets, is_covered_by_set, strict=True):
            rows = np.flatnonzero(is_covered)
            if not rows.size:
                continue
            members = [self._member(model, is_scored[model], rows) for model in model_numbers]
            members = [member for member in members if member.rows.size]
            split_weights = self.weights[rows] / times_covered[rows]
            # Weights are relative, so an even split is no reason to round them.
            is_even = np.ptp(times_covered[rows]) == 0
            weights = self.weights[rows] if is_even else split_weights
            ensembles.append(Ensemble(members, rows, weights, split_weights.sum() / total_weight))
        return ensembles

    def _member(self, model: int, is_scored: np.ndarray, ensemble_rows: np.ndarray) -> Member:
        """Place a model in an ensemble, given a mask of the points that it scored."""
        ensemble_positions = np.flatnonzero(is_scored[ensemble_rows])
        return Member(
            model,
            ensemble_rows[ensemble_positions],
            ensemble_positions,
            float(self._ensemble_weights[model]),
        )


def fold_sets(is_scored: np.ndarray, transform_of_model: Sequence[str]) -> list[list[int]]:
    """Sort models into sets that score no point twice, given which (model, point) were scored.

    Each model joins the first set that has its transform and none of its points. Below, two folds
    were each fitted twice.

    >>> fold_sets(np.array([[1, 0], [1, 0], [0, 1], [0, 1]], bool), ["none"] * 4)
    [[0, 2], [1, 3]]
    """
    model_sets: list[list[int]] = []
    masks_of_sets: list[np.ndarray] = []  # (point,): those that each set has so far
    for model, is_scored_by_model in enumerate(is_scored):
        for models, is_taken in zip(model_sets, masks_of_sets, strict=True):
            if (
                transform_of_model[models[0]] == transform_of_model[model]
                and not (is_taken & is_scored_by_model).any()
            ):
                models.append(model)
                is_taken |= is_scored_by_model
                break
        else:
            model_sets.append([model])
            masks_of_sets.append(is_scored_by_model.copy())
    return model_sets


def mean_of_models(
    values: Iterable[np.ndarray],
    weights: Sequence[float] | None,
    point_positions: Sequence[np.ndarray] | None = None,
    axis: int = 0,
) -> np.ndarray:
    """Return the weighted mean of one array for each model, in the arrays' own dtype.

    ``weights`` of None are equal. If the models cover different points, ``point_positions``
    gives the sorted positions of each model's, along ``axis`` of the mean. A point then gets the
    mean of the models that have it.

    >>> mean_of_models([np.array([1.0, 2.0]), np.array([6.0])], [1, 3], [[0, 1], [1]]).tolist()
    [1.0, 5.0]
    """
    # One model is added at a time, as the arrays of them all may not fit in memory.
    for model, of_model in enumerate(values):
        points_last = np.moveaxis(of_model, axis, -1)
        if model == 0:
            n_points = points_last.shape[-1]
            if point_positions is not None:
                n_points = 1 + max(positions[-1] for positions in point_positions)
            total = np.zeros_like(points_last, float, shape=(*points_last.shape[:-1], n_points))
            total_weight = np.zeros(n_points)
        weight = 1.0 if weights is None else weights[model]
        its_points: slice | np.ndarray = slice(None)
        if point_positions is not None and len(point_positions[model]) < n_points:
            its_points = point_positions[model]
        total[..., its_points] += np.multiply(points_last, weight, dtype=float)
        total_weight[its_points] += weight
    return np.moveaxis(total / total_weight, -1, axis).astype(of_model.dtype, order="C")


def weighted_mean(values: np.ndarray, weights: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the weighted mean of (ensemble, ...) values over the ensembles."""
    if np.ptp(weights) == 0:
        return values.mean(axis=0)
    return np.average(values, axis=0, weights=weights)


def sample_sd(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the standard deviation with n - 1; NaN, with no warning, for a single value."""
    if values.shape[axis] == 1:
        return np.full_like(values.squeeze(axis), np.nan)
    return values.std(axis=axis, ddof=1)
