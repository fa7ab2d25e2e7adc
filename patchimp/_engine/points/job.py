"""A question put to the rows of a store, as a job for the driver."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from patchimp._core.arrays import digest
from patchimp._core.resources import check_fits
from patchimp._core.scheduler import Scheduler
from patchimp._core.threads import one_thread
from patchimp._engine.checkpoint.fingerprint import (
    Fingerprint,
    models_fingerprint,
    predictions_fingerprint,
)
from patchimp._engine.job import COPIES_AT_PEAK, Attempt, Job, Plan, Values, Workplace
from patchimp._engine.points import sizing
from patchimp._engine.points.attempt import PointAttempt
from patchimp._engine.points.spans import cohorts_of
from patchimp._engine.points.work import ShortcutShare
from patchimp._engine.schema import Schema
from patchimp._inputs.pool import Pool
from patchimp._methods.question import Question
from patchimp._methods.result import labelled

_ROWS_TRIED_IN_FULL = 8  # whose cases, and not only their baseline, are in the fingerprint


def check_result_fits(question: Question) -> None:
    """Refuse a question whose cases would not fit in memory, before any model is called."""
    has_table_model = any(bound.inputs.layout == "table" for bound in question.models)
    value_bytes = 8 if has_table_model else 4
    rows = len(question.models) * len(question.study.points)
    size = rows * question.cases * question.width * value_bytes
    remedy = "Pass out='importance.zarr' to write them to disk as they come."
    check_fits("The predictions", size, COPIES_AT_PEAK, remedy)


class PointJob(Job):
    scheme = 4

    def __init__(self, question: Question) -> None:
        """Draw the donors of each cohort of models, try the models, and lay out the result."""
        self.question = question
        self._cohorts = cohorts_of(question)
        cohort_of_model = {
            model: cohort for cohort in self._cohorts for model in cohort.positions_by_model
        }
        self.cohort_by_model = [cohort_of_model[model] for model in range(len(question.models))]
        self.schema = _schema_of(question)

    def plan(self, scheduler: Scheduler, checkpoints: bool) -> Plan:
        """Cut the predicting into spans, and the result into slabs of one model's features.

        ``checkpoints`` says whether the run keeps its answers on disk, which takes more spans.
        """
        question = self.question
        predicting_workers = scheduler.for_models(question.takes_turns).workers()
        spans = []
        for cohort in self._cohorts:
            spans += sizing.cut_into_spans(question, cohort, predicting_workers, checkpoints)
        chunks = {"model": 1, "feature": sizing.slab_features(question, scheduler.workers())}
        return Plan(chunks, [span.saved() for span in spans])

    def fingerprint(self) -> Fingerprint:
        """Describe the models, rows, donors and settings, which must be the same to resume.

        Where a case is cheap, as it is unless tasks share out the cases, a few rows are predicted
        too.
        """
        question = self.question
        labels, targets = question.study.labels, question.targets
        scored_rows = [bound.rows for bound in question.models]
        used_rows = scored_rows + [cohort.other_rows for cohort in self.cohort_by_model]
        # Each cycle gives two arrays: its rows, and their (draw, row) donors.
        rows_and_donors = [rows for cohort in self._cohorts for rows in cohort.cycle]
        fingerprint = models_fingerprint(question.runners) | {
            "rows": digest(np.sort(labels[rows]) for rows in used_rows),
            "order": digest([labels[question.study.points]]),
            "donors": digest(labels[rows] for rows in rows_and_donors),
            "target": digest(targets.observed[rows] for rows in used_rows),
            "weights": digest(targets.weights[rows] for rows in scored_rows),
        }
        fingerprint |= {f"setting/{name}": value for name, value in question.settings().items()}
        fingerprint |= {
            f"digest/{description}": value for description, value in question.digests().items()
        }
        if not question.cases_at_once:
            for model, runner in enumerate(question.runners):
                fingerprint |= predictions_fingerprint(runner, self._sample_cases_summed(model))
        return fingerprint

    def _sample_cases_summed(self, model: int) -> np.ndarray:
        """Predict every case of a few rows, as a change in a model may show only under swaps.

        Returns a (row, output) sum over the cases with random signs, scaled to round as one does.
        """
        sample, first = self.question.models[model].sample, slice(_ROWS_TRIED_IN_FULL)
        values = {name: array[first] for name, array in sample.values.items()}
        pool = Pool.among(values, sample.rows[first], sample.labels[first], self.donor_draws(model))
        with one_thread():
            cases = self.question.predict(model, pool)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(cases))
        return np.tensordot(signs, np.nan_to_num(cases), axes=1) / np.sqrt(len(cases))

    def donor_draws(self, model: int) -> int:
        """Return how many donors each of a model's rows has; 0 if the question needs none."""
        return len(self.cohort_by_model[model].cycle.donors)

    def attempt(self, workplace: Workplace) -> Attempt:
        return PointAttempt(self.question, self.cohort_by_model, self.schema, workplace)

    def result(self, values: Values, notes: Sequence[object] | None) -> xr.Dataset:
        """Label the reduced variables, and warn of the tasks' ``notes`` unless they are lazy.

        A model is said to take the direct route if its shortcut made under half of its predictions.
        """
        question = self.question
        reduced = {name: xr.Variable(self.schema.dims(name), values[name]) for name in values}
        routes = [question.route_name(model) for model in range(len(question.models))]
        if notes is not None:
            question.warn(reduced, [note for note in notes if not isinstance(note, ShortcutShare)])
            for note in notes:
                if isinstance(note, ShortcutShare) and note.share < 0.5:
                    routes[note.model] = "direct"
        cohorts_and_models = zip(self.cohort_by_model, question.models, strict=True)
        donors = [cohort.cycle.of(bound.rows) for cohort, bound in cohorts_and_models]
        return labelled(question, reduced, donors, routes)


def _schema_of(question: Question) -> Schema:
    """Describe a question's result. Its variables by both feature and point are the large ones."""
    baseline = (("model", "point", *question.by_output), question.dtype)
    variables = question.variables()
    variables.setdefault("baseline_prediction", baseline)
    sizes = {
        "model": len(question.models),
        "feature": len(question.names),
        "draw": question.draws,
        "point": len(question.study.points),
        **question.sizes(),
        **dict.fromkeys(question.by_output, question.width),
    }
    large = [name for name, (dims, _) in variables.items() if {"feature", "point"} <= set(dims)]
    points_by_model = [
        np.searchsorted(question.study.points, bound.rows) for bound in question.models
    ]
    is_mostly_missing = 2 * sum(map(len, points_by_model)) <= sizes["model"] * sizes["point"]
    compact = [name for name in large if name in question.compact_variables and is_mostly_missing]
    return Schema(variables, sizes, large, dict.fromkeys(compact, points_by_model))
