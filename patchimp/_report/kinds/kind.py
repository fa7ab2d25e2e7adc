"""What a kind of result must say about itself, and the facets that it is asked to measure."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.strata import Within
from patchimp._report.ensembles import ScoredPoints
from patchimp._report.jackknife import Deletions
from patchimp._report.points import PointLabels, donor_labels, scored_points
from patchimp._report.splitting import by_family, groups_of_points

Key = dict[str, Hashable]  # the "target", "family" and "group", of those that a report has to name
Column: TypeAlias = np.ndarray | float  # of a table: a value for each feature, or one for all
Columns: TypeAlias = dict[str, Column]


class Facet(NamedTuple):
    """One metric, one target and one family of a result."""

    key: Key
    kind: Kind
    result: xr.Dataset
    groups: dict[Hashable, np.ndarray] | None  # under `by`, a mask of the points for each label

    @property
    def point_masks(self) -> list[np.ndarray]:
        """A (point,) mask for each group of `by`, or one of all the points without it."""
        if self.groups is None:
            return [np.ones(self.result.sizes.get("point", 0), bool)]
        return list(self.groups.values())

    @property
    def keys(self) -> list[Key]:
        """The target, family and group that name each of the facet's sets of points."""
        if self.groups is None:
            return [self.key]
        return [self.key | {"group": label} for label in self.groups]


class Importances(NamedTuple):
    """The numbers of one set of points."""

    # With each model's own (model, feature, draw) `importance`, as `Kind.at_points` leaves it.
    result: xr.Dataset
    columns: Columns  # of the table: ``importance`` for each feature, and what goes with it


class Kind(ABC):
    """One kind of result: its layout, its table, its interval and its figures.

    A kind holds no data. Apart from `checked`, its methods take a result that it has checked.
    """

    name: str  # as a result's attribute ``kind`` has it
    figures: tuple[str, ...] = ("bar",)  # those that `plot` can draw, the preferred one first
    point_map: str | None = None  # what `plot_map` shows at each point: "harm" or "attribution"
    compared_columns: tuple[str, ...] = ()  # of its table, which `compare` shows for each result
    identifying_variable = "observed"  # a variable that tells the points of unrelated tables apart
    ranked_noun = "features"  # what the rows of its table are, for captions
    has_points = True  # or else it is a map, whose facets are means over areas

    # The layout.

    @abstractmethod
    def checked(self, result: xr.Dataset) -> xr.Dataset:
        """Return the result with its usual dimensions and a ``metric``, or refuse it."""

    def of_class(self, result: xr.Dataset, name: str) -> xr.Dataset | None:
        """Return the part of a result for one class, or None if it has no such part.

        ``name`` is the user's `target` as text, which may name a class or a target.
        """
        return None

    def of_target(self, result: xr.Dataset, number: int) -> xr.Dataset:
        """Return the part for one of the targets."""
        return result.isel(target=number, missing_dims="ignore")

    def facets(self, key: Key, result: xr.Dataset, by: PointLabels | None) -> list[Facet]:
        """Return a facet for each family of a result of one target, which ``key`` names.

        ``by`` divides each facet's points into groups.
        """
        facets = []
        for family_key, of_family in by_family(result):
            groups = None if by is None else groups_of_points(of_family, self.counted_points, by)
            facets.append(Facet(key | family_key, self, of_family, groups))
        return facets

    def metric_across_transforms(self, metric: str) -> str | None:
        """Return the metric by which models with different transforms compare, if any does."""
        return metric

    # The points.

    def uses_target(self, result: xr.Dataset) -> bool:
        """Return whether the metric is one of skill, so that only points with a target count."""
        return False

    def counted_points(self, result: xr.Dataset) -> np.ndarray:
        """Return a mask of the points that were not masked, and have the target if it is used."""
        nan_if_uncounted = (
            result.variables[self._missing_if_uncounted(result)].transpose("point", ...).values
        )
        return ~np.isnan(nan_if_uncounted).reshape(len(nan_if_uncounted), -1).all(axis=1)

    def scored_points(self, result: xr.Dataset) -> ScoredPoints:
        """Return which models scored which of the points that count."""
        return ScoredPoints(result, self.counted_points(result))

    def at_points(self, result: xr.Dataset, point_mask: np.ndarray | bool = True) -> xr.Dataset:
        """Count only the points in a mask, and drop the models that scored none of them.

        The other points become NaN in the target or the weight, and each model's counts are redone.
        ``n_alone`` counts the points that had no donor but themselves.
        """
        if "baseline_prediction" not in result or "observed" not in result:
            return result
        # (model, point)
        is_scored = scored_points(result) & point_mask & self.counted_points(result)
        n_points = is_scored.sum(axis=1)
        variable_to_mask = self._missing_if_uncounted(result)
        new_variables = {
            variable_to_mask: result.variables[variable_to_mask].where(
                xr.Variable("point", is_scored.any(axis=0))
            ),
            "n_points": ("model", n_points),
            # A result does not say which rows were trained on, so for a part this is the most.
            "n_in_sample": ("model", np.minimum(result.variables["n_in_sample"].values, n_points)),
        }
        donors = donor_labels(result)  # (model, draw, point)
        if donors is not None:
            is_own_donor = (donors == result.variables["point"].values).all(axis=1)
            new_variables["n_alone"] = ("model", (is_own_donor & is_scored).sum(axis=1))
        result = result.assign(new_variables)
        if n_points.all() or not n_points.any():
            return result
        return result.isel(model=n_points > 0)

    def _missing_if_uncounted(self, result: xr.Dataset) -> str:
        """Name the variable that is NaN at the points that do not count."""
        return "observed" if self.uses_target(result) else "weight"

    # The table and its intervals.

    @abstractmethod
    def importances(self, facet: Facet, combine: str) -> list[Importances]:
        """Return the importances and the table's columns, for each set of the facet's points."""

    @abstractmethod
    def deletions(
        self,
        results: Sequence[xr.Dataset],
        masks_of_groups: Sequence[np.ndarray],
        clusters: Within,
        combine: str,
    ) -> Deletions:
        """Set up, but do not run, the jackknife of a result, or of its lead over a second.

        A second result has the same points and features as the first. Each (point,) mask is one
        group of `by`, and gets a design.
        """

    def can_be_negative(self, result: xr.Dataset) -> bool:
        """Return whether an importance can be below 0, as a skill can and a mean size cannot."""
        return self.uses_target(result)

    # The figures.

    def ranking_figure(self, result: xr.Dataset) -> str:
        """Name the form of the figure "bar": plain "bar", or `Context`'s "places" or "rings"."""
        return "bar"

    @abstractmethod
    def axis_label(self, results: Sequence[xr.Dataset], is_relative: bool) -> str:
        """Say what the importances of some results measure; as percentages, if ``is_relative``."""

    def relative_error(self, result: xr.Dataset) -> float | None:
        """Return the error that the draws leave in the points' values, if it has such values."""
        return None

    def measurement_unit(self, result: xr.Dataset) -> Hashable:
        """Return a value that is equal for results whose importances can share an axis."""
        return None

    def percentage_base(self, table: pd.DataFrame) -> float:
        """Return what importances are percentages of, where their units differ."""
        return table["importance"].sum()
