"""The answer that several methods share: each draw's predictions, and the skill that they lose."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import xarray as xr

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.errors import unknown, warn
from patchimp._inputs.units import Unit
from patchimp._methods import cautions
from patchimp._methods.question import Question, Reduced, Settings, Slab, Variables
from patchimp._methods.result import text
from patchimp._methods.study import Study
from patchimp._metrics.class_outputs import doubt_logits
from patchimp._metrics.custom import custom_metric
from patchimp._metrics.metric import Metric, default_metric, metric_names, metrics_for
from patchimp._metrics.scorer import Scorer

MetricChoice: TypeAlias = str | Callable[..., Any] | None  # a name, or the user's own function

_KNOTS = 4097  # at which a custom transform's inverse is tabulated


class ScoringSettings(Settings, Protocol):
    @property
    def metric(self) -> MetricChoice: ...


ScoringMethod = TypeVar("ScoringMethod", bound=ScoringSettings)


def check_metric(metric: object) -> None:
    """Refuse a `metric` that is neither a function nor a known name."""
    if not (callable(metric) or metric in (None, "auto", *metric_names())):
        raise unknown("metric", metric, [*metric_names(), "auto"])


class SkillLost(Question[ScoringMethod]):
    """A question whose cases are predictions, and whose importance is the skill that they lose."""

    result_kind = "skill lost"

    def __init__(
        self, method: ScoringMethod, study: Study, units: Sequence[Unit] | None = None
    ) -> None:
        """Choose the metrics and make each model's scorer. Warn of a target that does not vary."""
        super().__init__(method, study, units)
        self.metrics, self.ranked_by = _choose_metrics(study, method.metric)
        for bound, family_rows in zip(self.models, study.rows_of_families(), strict=True):
            if not self.targets.varies(family_rows).all():
                cause = self.targets.why_unscored(bound.name, family_rows)
                warn(f"{cause} there, and the importances are NaN. The other targets are scored.")
        self.scorers = [self._scorer([model]) for model in range(len(self.models))]
        observed = self.targets.observed  # (row of the store, target)
        self.observed_range = np.stack([np.fmin.reduce(observed), np.fmax.reduce(observed)])
        self.has_custom_scale = any(bound.scale.name == "custom" for bound in self.models)

    def _scorer(self, models: Sequence[int]) -> Scorer:
        """Return the scorer of some models' rows, one model's after another's."""
        targets = self.targets
        rows = np.concatenate([self.models[model].rows for model in models])
        observed = np.where(targets.varies(rows), targets.observed[rows], np.nan)
        scale = self.models[models[0]].scale
        return Scorer(targets.kind, self.metrics, observed, targets.weights[rows], scale)

    def sizes(self) -> dict[str, int]:
        """Give the number of metrics, and of knots at which a custom transform is tabulated."""
        return {"metric": len(self.metrics), "knot": _KNOTS}

    def variables(self) -> Variables:
        """Declare the skill and predictions and, for a custom transform, a table of its inverse."""
        variables: Variables = {
            "importance": (("metric", "model", "feature", "draw", *self.by_target), float),
            "baseline": (("metric", "model", *self.by_target), float),
            "prediction": (("model", "feature", "draw", "point", *self.by_output), self.dtype),
            "baseline_prediction": (("model", "point", *self.by_output), self.dtype),
        }
        if self.has_custom_scale:
            variables["knot_output"] = (("model", "knot", *self.by_target), float)
            variables["knot_units"] = (("model", "knot", *self.by_target), float)
        return variables

    def baseline_cases(self) -> slice:
        """Return where the cases with nothing swapped are: one for all draws, or one for each."""
        return slice(0, 1)

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Score a slab's cases, and return the skill that each feature loses in each draw."""
        scorer = self.scorers[slab.model]
        baselines = slab.read(self.baseline_cases())  # (1 or draw, row, output)
        swapped = slab.read(self.cases_of(slab.features))  # (feature * draw, row, output)
        by_feature = swapped.reshape(-1, self.draws, *swapped.shape[1:])
        self._note_outliers(slab, baselines, swapped)

        baseline_skill = scorer(baselines)  # (metric, 1 or draw, target)
        change = scorer(by_feature) - baseline_skill[:, None]  # (metric, feature, draw, target)
        greater_is_better = np.array([metric.greater_is_better for metric in self.metrics])
        change[greater_is_better] *= -1
        reduced = {
            "importance": change + 0.0,  # or a 0 would print as -0
            "prediction": by_feature,
            "baseline": baseline_skill.mean(axis=1),
            "baseline_prediction": baselines.mean(axis=0),
        }
        if self.has_custom_scale and slab.is_first:
            reduced |= self._tabulate_inverse(slab)
        return reduced

    def _note_outliers(self, slab: Slab, baselines: np.ndarray, swapped: np.ndarray) -> None:
        """Note any single prediction that decides the ranking, among (case, row, output) cases."""
        if self.targets.kind != "continuous" or self.ranked_by.endswith("_transform"):
            return
        scorer = self.scorers[slab.model]
        swapped_names = [name for name in self.names[slab.features] for _ in range(self.draws)]
        if slab.is_first:
            no_names = [None] * len(baselines)
            slab.notes.extend(
                cautions.decisive_outliers(
                    slab.model, scorer, baselines, no_names, self.observed_range
                )
            )
        slab.notes.extend(
            cautions.decisive_outliers(
                slab.model, scorer, swapped, swapped_names, self.observed_range
            )
        )

    def _tabulate_inverse(self, slab: Slab) -> dict[str, np.ndarray]:
        """Tabulate a model's inverse transform over the range of all its predictions.

        Reports need it, and a user's function cannot be saved as data. Both arrays are (knot,
        output).
        """
        bound = self.models[slab.model]
        case_bytes = len(bound.rows) * self.width * self.dtype.itemsize
        lowest, highest = np.full(self.width, np.inf), np.full(self.width, -np.inf)
        for case_numbers in even_slices(self.cases, BATCH_BYTES // case_bytes):
            cases = slab.read(case_numbers)
            lowest = np.minimum(lowest, cases.min(axis=(0, 1)))
            highest = np.maximum(highest, cases.max(axis=(0, 1)))
        knots = lowest + (highest - lowest) * np.linspace(0, 1, _KNOTS)[:, None]
        return {"knot_output": knots, "knot_units": bound.scale.inverse(knots)}

    def finish(self, reduced: Reduced) -> Reduced:
        """Add each model's transformed observations, if any transform is the user's function."""
        if not self.has_custom_scale:
            return reduced
        observed = self.targets.observed[self.study.points]  # (row, target)
        transformed = np.stack([bound.scale.forward(observed) for bound in self.models])
        if not self.by_target:
            transformed = transformed[..., 0]
        dims = ("model", "point", *self.by_target)
        return reduced | {"observed_transform": xr.Variable(dims, transformed)}

    def coordinates(self) -> dict[str, Any]:
        greater_is_better = np.array([metric.greater_is_better for metric in self.metrics], np.int8)
        names = text(metric.name for metric in self.metrics)
        return {"metric": names, "greater_is_better": ("metric", greater_is_better)}

    def warn(self, reduced: Reduced, notes: Sequence[object]) -> None:
        """Warn of models with no skill, of doubtful logits, and of one row deciding a ranking."""
        points = self.study.points
        at_points = reduced["baseline_prediction"].values.reshape(len(self.models), len(points), -1)
        baselines = [  # (row, output) for each model
            at_points[model, np.searchsorted(points, bound.rows)]
            for model, bound in enumerate(self.models)
        ]
        for models in self._models_judged_together():
            if len(models) == 1:
                scorer, skill = self.scorers[models[0]], reduced["baseline"].values[:, models[0]]
            else:
                scorer = self._scorer(models)
                skill = scorer(np.concatenate([baselines[model] for model in models]))
            names = [self.models[model].name for model in models]
            cautions.warn_if_unskilled(names, scorer, skill, self.targets.names)

        outliers = [note for note in notes if isinstance(note, cautions.Outlier)]
        for model, bound in enumerate(self.models):
            doubt_logits(bound.name, bound.scale, baselines[model])
            outliers_of_model = [outlier for outlier in outliers if outlier.model == model]
            if outliers_of_model:
                worst = max(outliers_of_model, key=lambda outlier: outlier.error_share)
                cautions.warn_of_outlier(bound, worst, self.study.labels[bound.rows[worst.row]])

    def _models_judged_together(self) -> list[list[int]]:
        """Group the models whose skill is judged as one: the folds of a family, or a lone model.

        The target may hardly vary within a region, so a good model can lack skill in every fold.
        Each group lists its models' numbers.
        """
        groups: dict[object, list[int]] = {}
        families = self.study.families or [""] * len(self.models)
        for model, bound in enumerate(self.models):
            is_fold = len(bound.rows) < len(self.family_rows[model])
            key = (families[model], bound.scale.name, bound.scale.clip) if is_fold else model
            groups.setdefault(key, []).append(model)
        return list(groups.values())


def _choose_metrics(study: Study, choice: MetricChoice) -> tuple[list[Metric], str]:
    """Return the metrics to compute, and the name of the one that ranks the features."""
    kind = study.targets.kind
    scales = [bound.scale for bound in study.models]
    gives_raw_scores = any(scale.name == "scores" for scale in scales)
    metrics = list(metrics_for(kind, scales))
    names = [metric.name for metric in metrics]
    if callable(choice):
        users_metric = _tried_metric(study, choice, gives_raw_scores)
        return [*metrics, users_metric], users_metric.name
    if choice is None:
        return metrics, default_metric(kind, scales)
    if choice == "auto":
        return metrics, "rmse" if kind == "continuous" else names[0]
    if choice not in names:
        what = "scores" if gives_raw_scores else f"a {kind} target"
        raise unknown(f"metric for {what}:", choice, names)
    return metrics, choice


def _tried_metric(study: Study, function: Callable[..., Any], gives_raw_scores: bool) -> Metric:
    """Make a metric of the user's function, by trying it on the first target that varies.

    ``gives_raw_scores`` says that a model gives a classifier's scores, and no probabilities.
    """
    targets = study.targets
    target = targets.varies(study.points).argmax()
    rows = study.points[np.isfinite(targets.observed[study.points, target])]
    observed, weights = targets.observed[rows, target], targets.weights[rows]
    classes = targets.classes[target]
    return custom_metric(function, targets.kind, classes, observed, weights, gives_raw_scores)
