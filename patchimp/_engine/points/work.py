"""The tasks of a job at points: sort a parcel, predict a span, and reduce a slab."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from patchimp._engine.job import RegionValues, RegionWriter
from patchimp._engine.points.answers import (
    Answer,
    AnswerFiles,
    AnswerKey,
    Answers,
    AnswersInMemory,
    PackedCases,
    Totals,
)
from patchimp._engine.points.shuffle import Checksum, Parcel
from patchimp._engine.points.spans import Cohort, Span
from patchimp._engine.points.supply import HeldParcels, RowSupply
from patchimp._engine.schema import Region, Schema
from patchimp._inputs.pool import Pool, Tick
from patchimp._methods.question import Question, Slab


class SortedParcel(NamedTuple):
    """What reading a parcel gives."""

    array_name: str
    parcel: Parcel
    content: bytes | None  # its sorted rows, unless they went to a folder or are not needed
    checksum: int


class ShortcutShare(NamedTuple):
    """A note of the share of a model's predictions that its shortcut made."""

    model: int
    share: float


@dataclass(frozen=True)
class PointWork:
    """What the tasks share. Each method that takes a ``tick`` is a task."""

    question: Question
    cohorts: Sequence[Cohort]  # for each model
    labels: np.ndarray  # the `point` label of every row of the store
    point_rows: np.ndarray  # the rows that any model is scored on, sorted
    schema: Schema
    supply: RowSupply
    answer_files: AnswerFiles | None  # without them, answers pass through dask's memory
    writer: RegionWriter

    def check_here(self) -> None:
        """Refuse a worker that cannot see the data, or whose models differ from the client's."""
        self.supply.check_visible()
        for runner in self.question.runners:
            runner.check_same_here()

    def answer_key(self, model: int, span: Span) -> AnswerKey:
        """Identify a model's answer for a span, by its range of the model's rows and of cases."""
        rows = self.cohorts[model].among_own_rows(model, span.stretch)
        return AnswerKey(model, range(rows.start, rows.stop), span.cases)

    def read_parcel(
        self, tick: Tick, name: str, parcel: Parcel, values: np.ndarray, checksum: Checksum | None
    ) -> SortedParcel:
        """Sort one parcel of the named array into the donors' order, if that array needs it.

        With a ``checksum``, which holds the weights for one, also hash its values.
        """
        is_shuffled = name in self.supply.shuffle_by_array
        content = self.supply.sort_parcel(name, parcel, values) if is_shuffled else None
        return SortedParcel(name, parcel, content, 0 if checksum is None else checksum.of(values))

    def predict(
        self, tick: Tick, span: Span, parcels: Sequence[SortedParcel]
    ) -> dict[AnswerKey, Answer]:
        """Predict a span for each of its models. Return the answers, unless they go to files.

        A pool's totals are named sums over its rows. The span with the baseline is checked against
        any outputs that the user said to expect.
        """
        keys = [self.answer_key(model, span) for model in span.models]
        if self.answer_files is not None:
            kept = self.answer_files.kept(keys)  # by an earlier attempt, or a worker that died
            keys = [key for key in keys if key not in kept]
        held_parcels = {(read.array_name, read.parcel): read.content for read in parcels}
        shared_pool, positions = self._shared_pool(span, held_parcels)

        answers = {}
        for key in keys:
            pool = self._pool_for(key.model, span, shared_pool, positions).metered(tick)
            runner = self.question.runners[key.model]
            if 0 in span.cases:
                runner.check_expected(pool)
            cases = self.question.predict(key.model, pool)
            cases = np.ascontiguousarray(cases, runner.sample_predictions.dtype)
            if self.answer_files is not None:
                self.answer_files.write(key, Answer(cases, pool.totals))
            elif self.question.has_sparse_cases:
                answers[key] = Answer(PackedCases(cases), pool.totals)
            else:
                answers[key] = Answer(cases, pool.totals)
        return answers

    def repeat_first_case(self, tick: Tick, model: int, span: Span) -> np.ndarray:
        """Predict a span's first case again for one model, as (row, output).

        If tasks share out the cases, it is a costly one such as a refit. Otherwise it is the
        baseline.
        """
        if self.question.cases_at_once:
            pool, _ = self._shared_pool(
                Span((model,), span.stretch, span.cases[:1]), held_parcels={}
            )
            return self.question.predict(model, pool.metered(lambda _: tick(0)))[0]
        cohort = self.cohorts[model]
        rows = cohort.cycle.rows[cohort.positions_in(model, span.stretch)]
        pool = Pool.alone(self.supply.take(held_parcels={}, rows=rows), rows, self.labels[rows])
        return self.question.models[model].predict_unswapped(pool)

    def _shared_pool(self, span: Span, held_parcels: HeldParcels) -> tuple[Pool, np.ndarray]:
        """Read the pool of all a span's models. Return it with its rows' positions in the cycle."""
        rows, donors, positions = self.cohorts[span.models[0]].span_rows(span)
        values = self.supply.take(held_parcels, rows)
        predicted_rows = rows[: len(positions)]
        cases = slice(span.cases.start, span.cases.stop)
        return Pool(values, donors, predicted_rows, self.labels[predicted_rows], cases), positions

    def _pool_for(self, model: int, span: Span, shared_pool: Pool, positions: np.ndarray) -> Pool:
        """Narrow a span's pool, whose rows are at these positions in the cycle, to one model's."""
        positions_of_model = self.cohorts[model].positions_in(model, span.stretch)
        if len(positions_of_model) == len(positions):
            return shared_pool
        return shared_pool.subset(np.searchsorted(positions, positions_of_model))

    def reduce(
        self,
        tick: Tick,
        region: Region,
        keys: Sequence[AnswerKey],
        predicted: Sequence[Mapping[AnswerKey, Answer]],
    ) -> RegionValues:
        """Reduce one slab, from all the answers of its model.

        ``predicted`` holds what the tasks that made those answers returned.
        """
        answers: Answers | None = self.answer_files
        if answers is None:
            by_key = {key: answer for of_span in predicted for key, answer in of_span.items()}
            answers = AnswersInMemory(by_key)
        slab = self._slab(region, keys, answers, tick)
        values = dict(self.question.reduce(slab))
        if slab.is_first:
            if "baseline_prediction" not in values:
                values["baseline_prediction"] = self._scored_baseline(slab)
            predictions_asked = max(slab.total("asked"), 1)
            slab.notes.append(
                ShortcutShare(slab.model, slab.total("by_shortcut") / predictions_asked)
            )

        names = self.schema.names_in(region)
        at_all_points = {name: self._at_all_points(name, region, values[name]) for name in names}
        small_variables = self.writer.put(region, self.schema.shaped(region, at_all_points))
        return RegionValues(small_variables, slab.notes)

    def _slab(
        self, region: Region, keys: Sequence[AnswerKey], answers: Answers, tick: Tick
    ) -> Slab:
        """Make the slab through which a question reads a model's answers, joined along the rows.

        It also gives their totals: named sums over the rows, such as counts of predictions.
        """
        model, question = region["model"].start, self.question
        store_order = np.argsort(self.cohorts[model].rows_of(model))
        dtype = question.runners[model].sample_predictions.dtype

        def read(case_numbers: slice) -> np.ndarray:
            tick(0)  # which raises if the run has been stopped
            wanted = range(question.cases)[case_numbers]
            overlaps = {}
            for key in keys:
                first, last = max(key.cases.start, wanted.start), min(key.cases.stop, wanted.stop)
                if first < last:
                    overlaps[key] = range(first, last)
            cases = np.empty((len(wanted), len(store_order), question.width), dtype)
            for (key, overlap), part in zip(overlaps.items(), answers.read(overlaps), strict=True):
                first = overlap.start - wanted.start
                cases[first : first + len(overlap), key.rows.start : key.rows.stop] = part
            return cases.take(store_order, axis=1)

        @cache  # few slabs ask, and the totals may be in files
        def all_totals() -> list[Totals]:
            return answers.totals(keys)

        def total(name: str) -> Any:
            return sum(totals.get(name, 0) for totals in all_totals())

        return Slab(model, region["feature"], read, total)

    def _scored_baseline(self, slab: Slab) -> np.ndarray:
        """Return case 0 as (scored row, output)."""
        (baseline,) = slab.read(slice(0, 1))
        predicted_rows = np.sort(self.cohorts[slab.model].rows_of(slab.model))
        return baseline[np.searchsorted(predicted_rows, self.question.models[slab.model].rows)]

    def _at_all_points(self, name: str, region: Region, values: np.ndarray) -> np.ndarray:
        """Spread a variable from its model's scored rows to all points, with NaN at the others.

        ``point_rows`` are the sorted rows of the store that any model is scored on.
        """
        dims = self.schema.dims(name)
        rows = self.question.models[region["model"].start].rows
        if "point" not in dims or len(rows) == len(self.point_rows):
            return values
        at_all_points = np.full(self.schema.shape(name, region), np.nan, values.dtype)
        axis = dims.index("point")
        scored_shape = (*at_all_points.shape[:axis], len(rows), *at_all_points.shape[axis + 1 :])
        points_first = np.moveaxis(at_all_points, axis, 0)
        positions = np.searchsorted(self.point_rows, rows)
        points_first[positions] = np.moveaxis(values.reshape(scored_shape), axis, 0)
        return at_all_points
