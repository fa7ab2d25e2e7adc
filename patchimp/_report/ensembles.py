"""Score saved models at some points: each on its own, or several by their mean prediction."""

from collections.abc import Mapping, Sequence

import numpy as np

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.metric import Metric
from patchimp._metrics.scale import on_unlike_scales
from patchimp._report.predictions import SavedModel


class Ensemble:
    """Models that are scored as one, by their mean prediction at each point. Often only one."""

    def __init__(
        self, models: Mapping[int, SavedModel], metric: Metric, points: np.ndarray
    ) -> None:
        self.models, self.metric = models, metric
        first = next(iter(models.values()))
        scored = {n: m.rows[points[m.rows] & (m.weights[m.rows] > 0)] for n, m in models.items()}
        self.rows = np.unique(np.concatenate([*scored.values()]))
        # Where each model's own rows stand among the ensemble's.
        self.places = {n: np.searchsorted(self.rows, own) for n, own in scored.items() if own.size}
        self._total = np.zeros(len(self.rows))  # of the weights of the models that scored each
        for number, places in self.places.items():
            self._total[places] += models[number].ensemble_weight
        self.observed = first.truth(metric.in_model_space)[self.rows]
        self.weights = first.weights[self.rows]
        _check_one_scale(list(models.values()), metric, self.rows)

    @property
    def needs_variation(self) -> bool:
        """Whether the metric is relative to the target's spread, and is undefined without it."""
        return self.metric.greater_is_better and self.metric.name != "accuracy"

    @property
    def can_be_scored(self) -> bool:
        return bool(self.rows.size) and not (self.needs_variation and np.ptp(self.observed) == 0)

    def baseline(self, draws: int = 1) -> np.ndarray:
        """The predictions with nothing swapped, (draw, row[, label]). One serves all ``draws``."""
        found = self.predicted({n: model.baselines for n, model in self.models.items()})
        return found.repeat(draws, axis=0) if len(found) == 1 else found

    def predicted(self, raw: np.ndarray | Mapping[int, np.ndarray]) -> np.ndarray:
        """From each model's (draw, point[, label]) to the ensemble's (draw, row[, label])."""
        total: np.ndarray | None = None
        for number, places in self.places.items():
            own = raw[number].take(self.rows[places], axis=1)
            own = self.models[number].convert(own, self.metric.in_model_space)
            if len(self.places) == 1:
                return own
            if total is None:
                total = np.zeros((len(own), len(self.rows), *own.shape[2:]))
            weighted = np.multiply(own, self.models[number].ensemble_weight, dtype=float)
            total[:, slice(None) if len(places) == len(self.rows) else places] += weighted
        assert total is not None
        return (total / self._total.reshape(-1, *[1] * (total.ndim - 2))).astype(own.dtype)

    def skill(self, predicted: np.ndarray) -> np.ndarray:
        """In each draw."""
        return self.metric.kernel(self.observed, predicted, self.weights)


def ensembles(
    models: Sequence[SavedModel], metric: Metric, points: np.ndarray, combine: str
) -> list[Ensemble]:
    """What is scored at some points, and then averaged: each model, or all of them as one."""
    numbered = dict(enumerate(models))
    sets = [numbered] if combine == "pooled" else [{n: one} for n, one in numbered.items()]
    return [Ensemble(own, metric, points) for own in sets]


def _check_one_scale(models: Sequence[SavedModel], metric: Metric, rows: np.ndarray) -> None:
    """Refuse predictions whose mean would have no meaning."""
    first, *others = models
    observed = first.truth(metric.in_model_space)[rows]
    for other in others:
        if (first.transform == "scores") != (other.transform == "scores"):
            raise PatchimpError(
                f"Only one of {first.name!r} and {other.name!r} gives probabilities, so their "
                "predictions cannot be averaged. Leave out `combine`."
            )
        if not np.allclose(other.truth(metric.in_model_space)[rows], observed):
            raise PatchimpError(
                f"{first.name!r} and {other.name!r} predict on different scales, so they "
                f"cannot be pooled in {metric.name!r}. Pass metric='rmse'."
            )
    if first.transform == "scores" and others:
        scores = np.array([model.convert(model.baseline) for model in models])
        if on_unlike_scales(scores, [model.ensemble_weight for model in models]):
            raise PatchimpError(
                f"The scores of {listing(model.name for model in models)} are on different scales, "
                "so their mean would follow only the widest. Leave out `combine`, or put the "
                "models' outputs on one scale."
            )
