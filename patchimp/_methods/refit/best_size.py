"""Choose how many features to keep, and score that choice on rows that had no part in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchimp._core.streams import Stream, generator
from patchimp._methods.refit.elimination import merit
from patchimp._methods.refit.splits import Splits
from patchimp._methods.study import Study
from patchimp._metrics.metric import Metric
from patchimp._metrics.scale import Scale
from patchimp._metrics.scorer import Scorer

_RESAMPLES = 200


class InBothSpaces(NamedTuple):
    """Some values in the target's units, and the same as the models predict them."""

    in_units: np.ndarray
    in_model_space: np.ndarray

    def for_metric(self, metric: Metric) -> np.ndarray:
        return self.in_model_space if metric.in_model_space else self.in_units


class SizeChoice(NamedTuple):
    """The best size for a family, with the skills behind it."""

    skill: np.ndarray  # (metric, size, target), over all the folds
    size_number: int  # the position of the best size
    selected_skill: np.ndarray  # (metric, target)


class SizeJudge:
    """Scores a family's folds together. Its rows are one model's scored rows after another's."""

    def __init__(
        self,
        study: Study,
        models: Sequence[int],
        splits: Splits,
        metrics: Sequence[Metric],
        deciding_metric: Metric,
        seed: int,
    ) -> None:
        """Gather the scored rows of a family's models, to judge how many features to keep.

        ``metrics`` are all reported, and ``deciding_metric`` chooses. ``splits`` puts the rows in
        groups that are resampled whole.
        """
        self.models, self.metrics, self.deciding_metric = models, metrics, deciding_metric
        self._seed, self._target_kind = seed, study.targets.kind
        bound_models = [study.models[model] for model in models]
        self._scales = [bound.scale for bound in bound_models]
        self._points_by_model = [
            np.searchsorted(study.points, bound.rows) for bound in bound_models
        ]
        rows = np.concatenate([bound.rows for bound in bound_models])
        self._group_of_row = splits.groups_to_resample(rows)
        self._weights = study.targets.weights[rows]

        observed = np.where(study.targets.varies(rows), study.targets.observed, np.nan)
        transformed = observed[rows]
        if self._target_kind == "continuous":  # each fold may have a transform of its own
            by_model = [bound.scale.forward(observed[bound.rows]) for bound in bound_models]
            transformed = np.concatenate(by_model)
        self._observed = InBothSpaces(in_units=observed[rows], in_model_space=transformed)

    def choose(self, size_predictions: np.ndarray) -> SizeChoice:
        """Choose how many features to keep, and score that choice on rows that had no part in it.

        A size is a number of kept features. ``size_predictions`` are (model, size, point[,
        output]), for all the study's models. The best size is returned as a position on that axis.
        """
        predicted = self._joined(size_predictions)
        skill_by_metric = [
            self._skill(metric, predicted.for_metric(metric)) for metric in self.metrics
        ]
        best_size_position = self._best_size(predicted, slice(None))

        every_row = np.arange(len(self._weights))
        unbiased_skills = []
        for size_of_group in self._sizes_chosen_without_each_group(predicted):
            size_of_row = size_of_group[self._group_of_row]
            unbiased_skills.append(
                [
                    self._skill(metric, predicted.for_metric(metric)[size_of_row, every_row])
                    for metric in self.metrics
                ]
            )
        return SizeChoice(
            np.stack(skill_by_metric), best_size_position, np.mean(unbiased_skills, axis=0)
        )

    def _sizes_chosen_without_each_group(self, predicted: InBothSpaces) -> np.ndarray:
        """Resample groups of rows, and return the (repeat, group) size chosen without that group.

        A size is the position of a number of kept features. A repeat predicts every row once.
        Scoring only the few groups that one resample leaves out would understate a skill such as
        R², as the target varies less among them.
        """
        group_count = self._group_of_row.max() + 1
        random = generator(self._seed, Stream.SELECTION_RESAMPLES)
        every_row = np.arange(len(self._weights))
        sizes_of_group: list[list[int]] = [[] for _ in range(group_count)]
        for _ in range(_RESAMPLES):
            times_drawn = random.multinomial(group_count, np.full(group_count, 1 / group_count))
            size = self._best_size(predicted, every_row.repeat(times_drawn[self._group_of_row]))
            for group in np.flatnonzero(times_drawn == 0):
                sizes_of_group[group].append(size)
        repeats = min(map(len, sizes_of_group))
        return np.transpose([sizes[:repeats] for sizes in sizes_of_group])

    def _best_size(self, predicted: InBothSpaces, rows: np.ndarray | slice) -> int:
        """Return the position of the best number of features on some rows; of equals, the fewest.

        ``predicted`` is (number of features, row, output), with the most features first.
        """
        metric = self.deciding_metric
        merits = merit(self._skill(metric, predicted.for_metric(metric), rows), metric)  # (size,)
        if np.isnan(merits).all():  # these rows give no reason to drop anything
            return 0
        return int(np.flatnonzero(merits == np.nanmax(merits))[-1])

    def _skill(
        self, metric: Metric, predicted: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Score rows of (..., row, output) predictions in the metric's space, as (..., target)."""
        observed = self._observed.for_metric(metric)[rows]
        scorer = Scorer(self._target_kind, [metric], observed, self._weights[rows], Scale())
        [skill] = scorer(predicted[..., rows, :])
        return skill

    def _joined(self, size_predictions: np.ndarray) -> InBothSpaces:
        """Join the family's (model, size, point[, output]) predictions as (size, row, output).

        A size is a number of kept features. They come in the target's units and in the models'
        space.
        """
        by_output = size_predictions.reshape(*size_predictions.shape[:3], -1)
        in_units, in_model_space = [], []
        for model, points, scale in zip(
            self.models, self._points_by_model, self._scales, strict=True
        ):
            outputs = scale.to_float(
                by_output[model][:, points], of_classes=self._target_kind != "continuous"
            )
            in_model_space.append(outputs)
            in_units.append(scale.to_units(outputs, exclusive=self._target_kind == "multiclass"))
        return InBothSpaces(
            np.concatenate(in_units, axis=1), np.concatenate(in_model_space, axis=1)
        )
