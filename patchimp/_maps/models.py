"""A map's models, taken as one: their mean prediction, and their mean shares of any pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._core.budgets import BATCH_BYTES
from patchimp._inputs.pool import Pool
from patchimp._methods.shapley.attribution import Attribution
from patchimp._methods.shapley.pairs import feature_orders
from patchimp._report.ensembles import mean_of_models
from patchimp._routes.exact_linear import ExactLinear
from patchimp._routes.exact_trees import ExactTrees
from patchimp._routes.gradients.differentiator import Differentiator
from patchimp._routes.runner import Runner


class MeanPrediction(NamedTuple):
    """What the models predict together. Each array is (row, output), and NaN where any fails."""

    in_target_units: np.ndarray  # or as a probability
    sd: np.ndarray  # between the models, in the same units; 0 for one model
    on_attribution_scale: np.ndarray

    @property
    def is_blank(self) -> np.ndarray:
        """Whether each row lacks a prediction."""
        return np.isnan(self.in_target_units[:, 0])

    def blanked(self, is_blank: np.ndarray) -> "MeanPrediction":
        """Return the same means and spread between the models, with NaN in the marked rows."""
        return MeanPrediction(*(np.where(is_blank[:, None], np.nan, values) for values in self))


@dataclass(frozen=True, eq=False)
class MappedModels:
    question: Attribution
    runners: Sequence[Runner]
    weights: Sequence[float] | None  # of each model in the mean; None if they are equal
    row_bytes: int  # of all that they read at one cell
    # What gives each model's values with no donors, if it is a sum of trees or is linear.
    exact_forms: Sequence[ExactTrees | ExactLinear | None]
    differentiators: Sequence[Differentiator] = ()  # of every model, if values may be fitted

    @property
    def is_exact(self) -> bool:
        """Whether every model's whole values are known, so no donor is needed.

        A model's exact form gives its values without walks, or is None. It ``is_cut`` if it
        leaves out the deep splits of trees.
        """
        return all(exact is not None and not exact.is_cut for exact in self.exact_forms)

    def check_here(self) -> None:
        """Refuse a worker on which a model predicts other values than it did for the client."""
        for runner in self.runners:
            runner.check_same_here()

    def orders(self, draws: int) -> np.ndarray:
        """Return the (draw, unit) order in which each draw's walks take the units."""
        units = self.question.units
        by_name = np.argsort([unit.name for unit in units])
        return by_name[feature_orders(len(units), draws, self.question.method.seed)]

    def predictions_for_a_row(self, draws: int) -> int:
        """Return how many predictions each model makes to explain one row with so many donors."""
        return self.question.predictions // self.question.draws * draws

    def batch_rows(self, draws: int) -> int:
        """Return how many rows can be explained at once, with so many donors each."""
        walk_bytes = 8 * self.predictions_for_a_row(draws) * self.question.width
        return max(BATCH_BYTES // max(self.row_bytes, walk_bytes), 1)

    def outputs(self, pool: Pool) -> np.ndarray:
        """Return each model's own predictions for a pool's rows, as (model, row, output).

        A model that has an exact form, as tables of trees or a linear map, predicts through that.
        """
        by_model = [
            bound.predict_unswapped(pool) if exact is None else exact.predict(pool)
            for bound, exact in zip(self.question.models, self.exact_forms, strict=True)
        ]
        return np.array(by_model, float)

    def combine(self, outputs: np.ndarray) -> MeanPrediction:
        """Average the models' (model, row, output) predictions, and find their spread.

        The mean is taken both in the target's units, and on the scale of the outputs themselves.
        """
        outputs = np.where(np.isinf(outputs), np.nan, outputs)  # or a model's `clip` would hide it
        are_exclusive_classes = self.question.targets.kind == "multiclass"
        in_target_units = np.empty_like(outputs)
        for model, bound in enumerate(self.question.models):
            in_target_units[model] = bound.scale.to_units(outputs[model], are_exclusive_classes)
        in_target_units[:, ~np.isfinite(in_target_units).all(axis=(0, 2))] = np.nan
        mean = self.mean(in_target_units)
        return MeanPrediction(mean, self._sd(in_target_units - mean), self.mean(outputs))

    def pair_shares(self, model: int, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """Return one model's (draw, unit, row, output) shares of a pool's pairs.

        They come from the model's exact form, as trees or a linear map, or else from walks.
        """
        exact = self.exact_forms[model]
        if exact is not None:
            return exact.pair_shares(pool)
        return self.question.pair_shares(model, pool, orders)

    def exact_values(self, pool: Pool) -> np.ndarray:
        """Return the models' mean (unit, row, output) Shapley values, found without walks.

        A model has an exact form if it is trees or is linear. A tree's remainder is left out.
        """
        by_model = (exact.values(pool) for exact in self.exact_forms if exact is not None)
        if len(self.exact_forms) == 1:
            return next(by_model)
        return mean_of_models(by_model, self.weights)

    def shares_by_model(self, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """Return the (model, unit, row, output) shares of a pool's rows, averaged over donors."""
        models = range(len(self.question.models))
        by_draw = (self.pair_shares(model, pool, orders) for model in models)
        return np.array([shares.mean(axis=0, dtype=float) for shares in by_draw])

    def shares_by_draw(self, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """Return the (draw, unit, row, output) shares of a pool's pairs, averaged over models."""
        models = range(len(self.question.models))
        by_model = (self.pair_shares(model, pool, orders) for model in models)
        return mean_of_models(by_model, self.weights)

    def mean(self, by_model: np.ndarray) -> np.ndarray:
        """Average (model, ...) values over the models."""
        return mean_of_models(by_model, self.weights)

    def _sd(self, deviations: np.ndarray) -> np.ndarray:
        """Return the sample standard deviation, from (model, ...) distances to the models' mean."""
        weights = np.array(self.weights or [1.0] * len(deviations))
        fractions = weights / weights.sum()
        bias_correction = 1 - np.sum(fractions**2)  # which is (n - 1) / n for equal weights
        return np.sqrt(self.mean(deviations**2) / (bias_correction or 1))
