"""Partial dependence (Friedman, 2001): every point is given each of a feature's edges in turn."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import TASK_BYTES
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._methods.effects.curve import Form
from patchimp._methods.effects.curves_question import CurvesQuestion
from patchimp._methods.question import Settings, Slab, Variables
from patchimp._methods.scales import study_on_scale
from patchimp._methods.study import Study


class PartialDependence(CurvesQuestion):
    """The cases are the baseline, and each feature's prediction at each of its edges."""

    def __init__(self, method: Settings, study: Study, bins: int) -> None:
        """Put the models in the target's units, and find where each feature's cases start."""
        super().__init__(method, study_on_scale(study, "target", keep_scores=True), bins)
        self._first_case = 1 + self.edge_counts.cumsum() - self.edge_counts  # of each feature

    @property
    def cases(self) -> int:
        return 1 + int(self.edge_counts.sum())

    @property
    def cases_of_a_feature(self) -> int:
        return self.sizes()["edge"]

    def form_of(self, feature: int) -> Form:
        """Say that every curve is made of a prediction for each point at each edge."""
        return Form.AT_EDGES

    def mask_in_curve(self, feature: int, points: np.ndarray) -> np.ndarray:
        """Mark all these points, as even one that lacks the feature's value is given each edge."""
        return np.ones(len(points), bool)

    def _cases_at_edges(self, feature: int) -> slice:
        first_case = self._first_case[feature]
        return slice(first_case, first_case + self.edge_counts[feature])

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Return the (case, row, output) baseline, and predictions at each edge or class."""
        runner, points = self.runners[model], self.point_positions(pool.rows)
        cases = np.empty((self.cases, len(points), self.width), runner.sample_predictions.dtype)
        if self.cases == 1:
            return runner.predict(pool, [])
        for features, edge_slice in self._batches(pool):
            edge_values = np.transpose(  # (edge, feature)
                [self.grids.by_feature[feature].edges[edge_slice] for feature in features]
            )
            new_centres = np.broadcast_to(edge_values[..., None], (*edge_values.shape, len(points)))
            moved = self.grids.shifted(pool.values, points, features, new_centres)
            donors = np.arange(len(new_centres) * len(points)).reshape(len(new_centres), -1)
            cases[0], predictions = self.predict_with(model, pool, features, moved, donors)
            for feature, at_edges in zip(features, predictions, strict=True):
                cases[self._cases_at_edges(feature)][edge_slice] = at_edges
        for feature, baseline, in_classes in self.predict_classes(model, pool):
            cases[0] = baseline
            cases[self._cases_at_edges(feature)] = in_classes
        return cases

    def _batches(self, pool: Pool) -> Iterator[tuple[list[int], slice]]:
        """Yield the numeric features that have all of some edges, with those edges' positions.

        Each edge takes a copy of the pool's rows, so only a few are made at a time.
        """
        edge_counts = np.where(self.class_counts, 0, self.edge_counts)  # of each numeric feature
        edges_at_once = TASK_BYTES // (len(pool.rows) * row_bytes(pool.values))
        for start, stop in pairwise(np.union1d([0], edge_counts).tolist()):
            features = np.flatnonzero(edge_counts >= stop).tolist()
            for edges in even_slices(stop - start, edges_at_once):
                yield features, slice(start + edges.start, start + edges.stop)

    def variables(self) -> Variables:
        by_edge_and_point = "model", "feature", "edge", "point", *self.by_output
        return super().variables() | {"edge_prediction": (by_edge_and_point, self.dtype)}

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Return the slab's curves, and its (feature, edge, row, output) predictions."""
        features = range(slab.features.start, slab.features.stop)
        predictions_by_feature = [slab.read(self._cases_at_edges(feature)) for feature in features]
        shape = len(features), self.sizes()["edge"], *predictions_by_feature[0].shape[1:]
        predictions = np.full(shape, np.nan, predictions_by_feature[0].dtype)
        for number, at_edges in enumerate(predictions_by_feature):
            predictions[number, : len(at_edges)] = at_edges
        return self.reduce_to_curves(slab, predictions_by_feature) | {
            "edge_prediction": predictions
        }
