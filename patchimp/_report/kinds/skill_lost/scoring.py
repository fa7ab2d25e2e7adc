"""Score an ensemble of saved models: before any swap, and with each feature changed."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.metric import Metric
from patchimp._metrics.scale import on_unlike_scales
from patchimp._report.ensembles import Ensemble
from patchimp._report.kinds.skill_lost.saved_models import SavedModel, saved_models

# These credit predictions for rising with the target, and score every constant alike.
_METRICS_OF_ORDER = ("auc", "tss", "boyce", "average_precision", "ccc", "ccc_transform")


class EnsembleScorer:
    """The target at an ensemble's rows, and the ensemble's predictions as a metric takes them."""

    def __init__(self, ensemble: Ensemble, models: Sequence[SavedModel], metric: Metric) -> None:
        """Gather the target at an ensemble's rows. ``models`` are all the result's, by number."""
        self.ensemble, self.metric = ensemble, metric
        self._models = {
            member.model_number: models[member.model_number] for member in ensemble.members
        }
        # On the models' scale, each fold's rows keep that fold's own transform of the target.
        self.observed = np.empty(len(ensemble.rows))  # (row,)
        for member in ensemble.members:
            truth = models[member.model_number].target_values(metric.in_model_space)
            self.observed[member.ensemble_positions] = truth[member.rows]

    @property
    def needs_variation(self) -> bool:
        """Whether the metric is relative to the target's spread, and is undefined without it."""
        return self.metric.greater_is_better and self.metric.name != "accuracy"

    @property
    def can_be_scored(self) -> bool:
        """Whether the metric is defined at these rows: some are not, for a constant target."""
        return not (self.needs_variation and np.ptp(self.observed) == 0)

    def baseline_predictions(self, draws: int = 1) -> np.ndarray:
        """Return the (draw, row[, class]) predictions with nothing changed.

        Unless each draw has a baseline of its own, the one baseline is repeated ``draws`` times.
        """
        saved_outputs = {number: model.baselines_by_draw for number, model in self._models.items()}
        predicted = self.mean_predictions(saved_outputs)
        are_constant = all(model.baseline_is_constant for model in self._models.values())
        if are_constant and self.metric.name in _METRICS_OF_ORDER:
            # A fold that holds out high values learns a low mean. Joined, the folds' constants
            # would score worse than chance, and even noise would gain on them.
            predicted = np.full_like(predicted, 0.5)
        return predicted.repeat(draws, axis=0) if len(predicted) == 1 else predicted

    def mean_predictions(self, saved_outputs: np.ndarray | Mapping[int, np.ndarray]) -> np.ndarray:
        """Return the ensemble's mean (draw, row[, class]) predictions, in the metric's units.

        ``saved_outputs`` are each model's (draw, point[, class]), by the model's number.
        """
        of_members = (
            self._models[member.model_number].for_scoring(
                saved_outputs[member.model_number].take(member.rows, axis=1),
                self.metric.in_model_space,
            )
            for member in self.ensemble.members
        )
        return self.ensemble.mean_of_members(of_members, axis=1)

    def skill(self, predicted: np.ndarray) -> np.ndarray:
        """Return the metric of (draw, row[, class]) predictions, for each draw."""
        return self.metric.kernel(self.observed, predicted, self.ensemble.weights)


def models_to_score(result: xr.Dataset, metric: Metric, combine: str) -> list[SavedModel]:
    """Return a result's models, or refuse those that cannot be scored in this way."""
    models = saved_models(result)
    for model in models:
        model.check_inverse(metric)
    if combine == "pooled" and len(models) > 1:
        _check_one_scale(models, metric)
    return models


def _check_one_scale(models: Sequence[SavedModel], metric: Metric) -> None:
    """Refuse to pool models whose mean prediction would have no meaning.

    The transform "scores" marks suitability on any scale, in place of probabilities.
    """
    first, *others = models
    rows = np.unique(np.concatenate([model.rows for model in models]))
    observed = first.target_values(metric.in_model_space)[rows]
    for other in others:
        if (first.transform == "scores") != (other.transform == "scores"):
            raise PatchimpError(
                f"Only one of {first.name!r} and {other.name!r} gives probabilities, so their "
                "predictions cannot be averaged. Leave out `combine`."
            )
        if not np.allclose(other.target_values(metric.in_model_space)[rows], observed):
            raise PatchimpError(
                f"{first.name!r} and {other.name!r} predict on different scales, so they "
                f"cannot be pooled in {metric.name!r}. Pass metric='rmse'."
            )
    if first.transform == "scores":
        scores = np.array([model.for_scoring(model.baseline_prediction) for model in models])
        if on_unlike_scales(scores, [model.ensemble_weight for model in models]):
            raise PatchimpError(
                f"The scores of {listing(model.name for model in models)} are on different scales, "
                "so their mean would follow only the widest. Leave out `combine`, or put the "
                "models' outputs on one scale."
            )
