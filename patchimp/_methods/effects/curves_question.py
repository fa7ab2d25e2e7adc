"""What both kinds of effect share: the grids, the changing of classes, and the finished curves."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from patchimp._core.lazy import is_lazy
from patchimp._core.strata import locations
from patchimp._inputs.pool import Pool, StoreArrays
from patchimp._methods.donors import Donors
from patchimp._methods.effects.curve import Curve, Form, bin_numbers
from patchimp._methods.effects.grids import ValueGrids
from patchimp._methods.question import Question, Reduced, Settings, Slab, Variables
from patchimp._methods.study import Study


class CurvesQuestion(Question[Settings]):
    """A question that gives each feature made-up values, and reduces them to a curve."""

    ranked_by = "effect"
    result_kind = "effects"

    def __init__(self, method: Settings, study: Study, bins: int) -> None:
        """Choose each feature's edges or classes, and group the models whose curves are pooled."""
        super().__init__(method, study)
        self.grids = ValueGrids(study, bins)
        self.point_rows = study.points
        self.location_of_point = locations(study.store)[study.points]
        self.class_counts = np.array([len(grid.labels) for grid in self.grids.by_feature])
        self.edge_counts = np.array([len(grid.edges) for grid in self.grids.by_feature])
        self._has_folds = any(
            len(bound.rows) < len(rows)
            for bound, rows in zip(self.models, self.family_rows, strict=True)
        )
        self._ensemble_weights = study.ensemble_weights or [1.0] * len(self.models)
        # Only curves of one family and in one space have a mean.
        self._models_by_family_and_scale: dict[tuple[str, str | None], list[int]] = {}
        for model, family in enumerate(study.families or [""] * len(self.models)):
            key = family, self.models[model].scale.name
            self._models_by_family_and_scale.setdefault(key, []).append(model)

    def donors(self, rows: np.ndarray) -> Donors:
        return Donors.none(rows)

    def form_of(self, feature: int) -> Form:
        """Say whether a feature's curve is made of changes across bins, or values at edges."""
        raise NotImplementedError

    def mask_in_curve(self, feature: int, points: np.ndarray) -> np.ndarray:
        """Mark which of these points of the study enter a feature's curve."""
        raise NotImplementedError

    def point_positions(self, rows: np.ndarray) -> np.ndarray:
        """Return the positions among the study's points of some rows of the store."""
        return np.searchsorted(self.point_rows, rows)

    # Predicting.

    def predict_with(
        self,
        model: int,
        pool: Pool,
        features: Sequence[int],
        made_up_rows: StoreArrays,
        donors: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict a pool's rows as each feature in turn is taken from some made-up rows.

        ``donors`` are (draw, row) positions among those. Returns the (row, output) baseline and the
        (feature, draw, row, output) predictions.
        """
        swaps = [(feature,) for feature in features]
        cases = self.runners[model].predict(pool.donated_by(made_up_rows, donors), swaps)
        return cases[0], cases[1:].reshape(len(features), len(donors), *cases.shape[1:])

    def predict_classes(
        self, model: int, pool: Pool
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each feature of classes, the baseline, and its (class, row, output) predictions."""
        for class_count in np.setdiff1d(self.class_counts, [0]):
            features = np.flatnonzero(self.class_counts == class_count).tolist()
            made_up_rows = self.grids.in_classes(pool.values, features)
            donors = np.arange(class_count)[:, None].repeat(len(pool.rows), axis=1)
            baseline, predictions = self.predict_with(model, pool, features, made_up_rows, donors)
            for feature, in_classes in zip(features, predictions, strict=True):
                yield feature, baseline, in_classes

    # Reducing.

    def sizes(self) -> dict[str, int]:
        return {"edge": max(1, int(self.edge_counts.max()))}

    def coordinates(self) -> dict[str, np.ndarray]:
        return {"edge": np.arange(self.sizes()["edge"])}

    def variables(self) -> Variables:
        """Declare each curve's effect at its edges, and the standard error of that."""
        by_edge = "model", "feature", "edge", *self.by_output
        return {"effect": (by_edge, float), "effect_se": (by_edge, float)}

    def reduce_to_curves(
        self, slab: Slab, contributions: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return the slab's (feature, edge, output) ``effect`` and ``effect_se``.

        Each feature's ``contributions`` are its (1, row, output) changes in prediction across the
        row's bin, or its (edge, row, output) predictions.
        """
        rows = self.models[slab.model].rows
        points, weights = self.point_positions(rows), self.targets.weights[rows]
        effect, variance = np.full(
            (2, len(contributions), self.sizes()["edge"], self.width), np.nan
        )
        for number, feature in enumerate(range(slab.features.start, slab.features.stop)):
            curve = self._curve(feature, points, weights, contributions[number])
            edges = slice(len(curve.edges))
            effect[number, edges] = curve.effect
            variance[number, edges] = curve.variance(self.location_of_point[points])
        return {"effect": effect, "effect_se": np.sqrt(variance)}

    def _curve(
        self, feature: int, points: np.ndarray, weights: np.ndarray, contributions: np.ndarray
    ) -> Curve:
        """Make a feature's curve from some points of the study, with their weights.

        ``contributions`` are their (1 or edge, point, output) predictions, or changes in
        prediction.
        """
        edges, values = (
            self.grids.by_feature[feature].edges,
            self.grids.centre_values[feature, points],
        )
        weights = weights * self.mask_in_curve(feature, points)
        return Curve(edges, self.form_of(feature), values, weights, contributions)

    def finish(self, reduced: Reduced) -> Reduced:
        """Add the edges' values and class names, the features' values, and folds' pooled curves."""
        shape = len(self.names), self.sizes()["edge"]
        edges, class_names = np.full(shape, np.nan), np.full(shape, "", object)
        for feature, grid in enumerate(self.grids.by_feature):
            edges[feature, : len(grid.edges)] = grid.edges
            class_names[feature, : len(grid.labels)] = grid.labels
        finished = reduced | {
            "edge_value": xr.Variable(("feature", "edge"), edges),
            "edge_label": xr.Variable(("feature", "edge"), class_names),
            "feature_value": xr.Variable(("feature", "point"), self.grids.centre_values),
        }
        if self._has_folds:
            by_model = reduced["effect"].data
            if is_lazy(by_model):
                pooled = by_model.rechunk(-1).map_blocks(self._pool_folds, meta=np.empty(0))
            else:
                pooled = self._pool_folds(by_model)
            finished["pooled_effect"] = xr.Variable(reduced["effect"].dims, pooled)
        return finished

    def _pool_folds(self, effect: np.ndarray) -> np.ndarray:
        """Turn the (model, feature, edge[, output]) curves of folds into those of their families.

        A curve is linear in its bins' means, so each point can contribute its model's mean for its
        bin. The result has the same shape, and gives each model its family's curve.
        """
        by_output = effect.reshape(*effect.shape[:3], self.width)
        pooled = np.full_like(by_output, np.nan)
        for models in self._models_by_family_and_scale.values():
            points_by_model = [self.point_positions(self.models[model].rows) for model in models]
            points = np.concatenate(points_by_model)
            ensemble_weights = np.repeat(
                [self._ensemble_weights[model] for model in models], list(map(len, points_by_model))
            )
            share_of_its_model = ensemble_weights / np.bincount(points, ensemble_weights)[points]
            weights = self.targets.weights[self.point_rows[points]] * share_of_its_model
            for feature in np.flatnonzero(self.edge_counts).tolist():
                contributions = [
                    self._mean_contributions(feature, by_output[model, feature], points_of_model)
                    for model, points_of_model in zip(models, points_by_model, strict=True)
                ]
                curve = self._curve(feature, points, weights, np.concatenate(contributions, axis=1))
                pooled[models, feature, : len(curve.edges)] = curve.effect
        return pooled.reshape(effect.shape)

    def _mean_contributions(
        self, feature: int, effect: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        """Return (1 or edge, point, output) values from which a model's curve would be made again.

        They are its (edge, output) ``effect`` at every edge, or its change across each point's bin.
        """
        edges = self.grids.by_feature[feature].edges
        if self.form_of(feature) is Form.AT_EDGES:
            return effect[: len(edges), None].repeat(len(points), axis=1)
        below = bin_numbers(edges, self.grids.centre_values[feature, points])
        above = (below + 1).clip(max=len(edges) - 1)
        return (effect[above] - effect[below])[None]
