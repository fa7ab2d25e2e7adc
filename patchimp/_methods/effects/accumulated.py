"""Accumulated local effects (Apley and Zhu, 2020): each point moves only across its own bin."""

import numpy as np
import xarray as xr

from patchimp._inputs.pool import Pool
from patchimp._methods.effects.curve import Form
from patchimp._methods.effects.curves_question import CurvesQuestion
from patchimp._methods.question import Reduced, Settings, Slab, Variables
from patchimp._methods.study import Study


class AccumulatedEffects(CurvesQuestion):
    """The cases are the baseline, each feature's step across a bin, and each level's change.

    A *level* is one class of one feature.
    """

    def __init__(self, method: Settings, study: Study, bins: int) -> None:
        """List the numeric features that have bins, and number the classes of all the others."""
        super().__init__(method, study, bins)
        has_bins = (self.edge_counts > 1) & (self.class_counts == 0)
        self.binned_feature_numbers: list[int] = np.flatnonzero(has_bins).tolist()
        self.level_count = int(self.class_counts.sum())
        self.first_level_of_feature = self.class_counts.cumsum() - self.class_counts

    @property
    def cases(self) -> int:
        """The baseline, each feature's change across a bin, and each level's change."""
        return 1 + len(self.names) + self.level_count

    @property
    def predictions(self) -> int:
        """The baseline, both edges of the row's bin for each numeric feature, and each level."""
        return 1 + 2 * len(self.binned_feature_numbers) + self.level_count

    def form_of(self, feature: int) -> Form:
        """Say whether a feature's curve comes from each class's value, or changes across bins."""
        return Form.AT_EDGES if self.class_counts[feature] else Form.STEPS

    def mask_in_curve(self, feature: int, points: np.ndarray) -> np.ndarray:
        """Mark those of these points of the study at which the feature has a value."""
        return ~np.isnan(self.grids.centre_values[feature, points])

    def _cases_of_levels(self, feature: int) -> slice:
        """Return where the cases of a feature's classes are, after the baseline and features."""
        first_case = 1 + len(self.names) + self.first_level_of_feature[feature]
        return slice(first_case, first_case + self.class_counts[feature])

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Return the (case, row, output) baseline, and changes across bins or to classes."""
        shape = self.cases, len(pool.rows), self.width
        cases = np.zeros(shape, self.runners[model].sample_predictions.dtype)
        if self.binned_feature_numbers or not self.level_count:
            cases[0], at_bin_ends = self._predict_bin_ends(model, pool)
            changes_across_bins = cases[self.cases_of(slice(0, len(self.names)))]
            changes_across_bins[self.binned_feature_numbers] = at_bin_ends[:, 1] - at_bin_ends[:, 0]
        for feature, baseline, in_classes in self.predict_classes(model, pool):
            cases[0] = baseline
            cases[self._cases_of_levels(feature)] = in_classes - baseline
        return cases

    def _predict_bin_ends(self, model: int, pool: Pool) -> tuple[np.ndarray, np.ndarray]:
        """Return the baseline, and the (feature, lower or upper, row, output) predictions.

        Each numeric feature is moved to both edges of the row's bin, in made-up rows that donate.
        Only the features that have bins are on that first axis.
        """
        points, features = self.point_positions(pool.rows), self.binned_feature_numbers
        ends = np.empty((2, len(features), len(points)))  # (lower or upper, feature, row)
        for number, feature in enumerate(features):
            ends[:, number] = self.grids.by_feature[feature].bin_ends(
                self.grids.centre_values[feature, points]
            )
        moved = self.grids.shifted(pool.values, points, features, ends)
        donors = np.arange(2 * len(points)).reshape(2, -1)  # (lower or upper, row)
        return self.predict_with(model, pool, features, moved, donors)

    def sizes(self) -> dict[str, int]:
        return super().sizes() | {"level": self.level_count}

    def variables(self) -> Variables:
        variables = super().variables()
        variables["local_effect"] = (("model", "feature", "point", *self.by_output), self.dtype)
        variables["baseline_prediction"] = (("model", "point", *self.by_output), self.dtype)
        if self.level_count:
            variables["class_effect"] = (("model", "level", "point", *self.by_output), self.dtype)
        return variables

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Make each feature's curve from its rows' changes across their bins, or to each class."""
        points = self.point_positions(self.models[slab.model].rows)
        changes_across_bins = slab.read(self.cases_of(slab.features))  # (feature, row, output)
        contributions_by_feature = []
        for number, feature in enumerate(range(slab.features.start, slab.features.stop)):
            if self.class_counts[feature]:
                changes_across_bins[number] = np.nan
                contributions_by_feature.append(slab.read(self._cases_of_levels(feature)))
            else:
                changes_across_bins[number, ~self.mask_in_curve(feature, points)] = np.nan
                contributions_by_feature.append(changes_across_bins[number][None])
        reduced = self.reduce_to_curves(slab, contributions_by_feature) | {
            "local_effect": changes_across_bins
        }
        if slab.is_first and self.level_count:
            reduced["class_effect"] = slab.read(slice(1 + len(self.names), None))
        return reduced

    def finish(self, reduced: Reduced) -> Reduced:
        """Add each feature's first position along ``level``, or -1 if it has no classes."""
        first_level = np.where(self.class_counts, self.first_level_of_feature, -1)
        return super().finish(reduced) | {"first_level": xr.Variable("feature", first_level)}
