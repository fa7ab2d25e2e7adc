"""One attempt at a job at points: the graphs that read the store, predict and reduce."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.task_spec import DataNode, TaskRef

from patchimp._core.lazy import is_lazy
from patchimp._engine.checkpoint.fingerprint import Fingerprint, column_digest
from patchimp._engine.graph import Progress, TaskGraph
from patchimp._engine.job import Attempt, RegionTasks, Workplace
from patchimp._engine.points.answers import AnswerFiles, AnswerKey
from patchimp._engine.points.shuffle import Checksum, Parcels
from patchimp._engine.points.spans import Cohort, Span
from patchimp._engine.points.supply import RowSupply
from patchimp._engine.points.work import PointWork, SortedParcel
from patchimp._engine.schema import Schema
from patchimp._engine.shipment import Shipment
from patchimp._methods.question import Question
from patchimp._routes.rounding import agree, rounding


class PointAttempt(Attempt):
    def __init__(
        self, question: Question, cohorts: Sequence[Cohort], schema: Schema, workplace: Workplace
    ) -> None:
        """Gather what an attempt's tasks share, and find the answers that earlier ones kept.

        ``cohorts`` holds the cohort of each model. The workplace says where the tasks run, and has
        ``files`` if the run writes to a folder. The supply gives tasks the store's rows.
        """
        self._question = question
        self._workplace = workplace
        self._arrays = question.study.arrays
        self._spans = [Span.from_saved(saved) for saved in workplace.plan.spans]
        self._rows_to_read = self._rows_in_wanted_order(cohorts)

        files, answer_files = workplace.files, None
        if files is not None:
            dtypes = [runner.sample_predictions.dtype for runner in question.runners]
            answer_files = AnswerFiles(files, dtypes, question.width)
        remote = workplace.scheduler.remote
        supply = RowSupply(
            self._arrays,
            self._rows_to_read,
            remote,
            workplace.scratch,
            must_use_folder=files is not None,
        )
        labels, points = question.study.labels, question.study.points
        self._shared_work = PointWork(
            question, cohorts, labels, points, schema, supply, answer_files, workplace.writer
        )
        self.shipment = Shipment(self._shared_work)
        all_keys = [key for span in self._spans for key in self._answer_keys(span)]
        self._kept_answers = set() if answer_files is None else answer_files.kept(all_keys)

    def _rows_in_wanted_order(self, cohorts: Sequence[Cohort]) -> np.ndarray:
        """List the store's rows that spans read, once each, in the order of their first use.

        ``cohorts`` holds the cohort of each model.
        """
        workplace = self._workplace
        are_in_local_memory = not workplace.scheduler.remote and not any(
            map(is_lazy, self._arrays.values())
        )
        if are_in_local_memory and workplace.files is None:
            return np.empty(0, np.intp)  # tasks take them straight from the arrays
        # Spans that share out the cases read the same rows.
        distinct_spans = dict.fromkeys(span._replace(cases=range(0)) for span in self._spans)
        rows_by_span = [cohorts[span.models[0]].span_rows(span).rows for span in distinct_spans]
        return pd.unique(np.concatenate(rows_by_span))

    def _answer_keys(self, span: Span) -> list[AnswerKey]:
        return [self._shared_work.answer_key(model, span) for model in span.models]

    def data_fingerprint(self) -> Fingerprint:
        """Make the one pass over the store, which both hashes its values and sorts its rows.

        A row's weight in the checksum is an odd hash of its label, or 0 if the run does not read
        it.
        """
        labels = self._shared_work.labels
        row_weights = np.zeros(len(labels), np.uint64)
        row_weights[self._rows_to_read] = (
            pd.util.hash_array(labels[self._rows_to_read].astype(np.int64)) | 1
        )
        fingerprint: Fingerprint = {}
        for name, array in self._arrays.items():
            if array.ndim == 1:
                fingerprint[f"values/{name}"] = column_digest(array[np.sort(self._rows_to_read)])
            else:
                checksum = sum(read.checksum for read in self._read_now(name, row_weights))
                fingerprint[f"values/{name}"] = f"{checksum % 2**64:x}"
        return fingerprint

    def _read_now(self, name: str, row_weights: np.ndarray | None = None) -> list[SortedParcel]:
        """Read the named array's parcels, with checksums if rows have weights for those.

        An array in this process's memory is read from here, and not on a cluster.
        """
        scheduler = self._workplace.scheduler
        if not is_lazy(self._arrays[name]):
            scheduler = scheduler.here()
        graph = TaskGraph(self.shipment, scheduler, Progress(f"Reading {name}", "parcels"))
        return graph.compute(self._add_reading(graph, name, row_weights, work=1))

    def _add_reading(
        self, graph: TaskGraph, name: str, row_weights: np.ndarray | None = None, work: int = 0
    ) -> list[TaskRef]:
        """Add a task that reads each parcel of an array, with a checksum if rows have weights.

        A parcel is a stretch of rows by a box of the other dimensions. ``work`` is what each task
        counts on the progress bar.
        """
        array = self._arrays[name]
        parcels = Parcels(array)
        if is_lazy(array):
            delayed_parcels = array.rechunk(parcels.chunks, method="tasks").to_delayed()
            delayed_parcels = delayed_parcels.reshape(len(delayed_parcels), -1)  # (stretch, box)
            graph.add_dask_graph(delayed_parcels[0, 0])
        tasks = []
        for parcel in parcels.holding(self._rows_to_read):
            rows = parcels.rows_of(parcel)
            values: Any
            if is_lazy(array):
                values = TaskRef(delayed_parcels[parcel].key)
            else:
                values = DataNode(None, array[rows])
            checksum = None
            if row_weights is not None:
                checksum = Checksum(array.shape[1:], parcels.boxes[parcel.box], row_weights[rows])
            tasks.append(
                graph.add(PointWork.read_parcel, name, parcel, values, checksum, work=work)
            )
        return tasks

    def changes_to_kept_work(self, finished: xr.Dataset | None) -> list[str]:
        """Predict each kept answer's first case again, and name the models that give another.

        ``finished`` is the result, if an earlier attempt got that far. A runner's predictions for
        a few sample rows help to set the tolerance.
        """
        question = self._question
        if not question.checks_kept_work:
            return []
        to_repeat = self._spans_to_repeat(is_finished=finished is not None)
        graph = self._graph_for_models(Progress("Checking", "points"), len(to_repeat))
        tasks = [
            graph.add(PointWork.repeat_first_case, key.model, span, work=len(key.rows))
            for key, span in to_repeat.items()
        ]
        first_cases = None if finished is None else question.first_case(finished).values

        changes = []
        for key, repeated in zip(to_repeat, graph.compute(tasks), strict=True):
            runner = question.runners[key.model]
            kept = self._kept_first_case(key, first_cases)  # (row, output)
            is_known = ~np.isnan(kept).any(axis=1)
            predictions = np.concatenate([runner.sample_predictions, kept[is_known]])
            tolerance = rounding(predictions, runner.bound.rounding_share)
            if not agree(repeated[is_known], kept[is_known], tolerance):
                changes.append(question.describe_change(key.model))
        return list(dict.fromkeys(changes))

    def _spans_to_repeat(self, is_finished: bool) -> dict[AnswerKey, Span]:
        """Choose the first kept answer for each range of each model's rows, and give its span."""
        to_repeat, covered_ranges = {}, set()
        for span in self._spans:
            for key in self._answer_keys(span):
                is_kept = is_finished or key in self._kept_answers
                if is_kept and (key.model, key.rows) not in covered_ranges:
                    covered_ranges.add((key.model, key.rows))
                    to_repeat[key] = span
        return to_repeat

    def _kept_first_case(self, key: AnswerKey, first_cases: np.ndarray | None) -> np.ndarray:
        """Return an answer's first case as (row, output), with NaN for any row that was not kept.

        It comes from a finished result's (model, point, ...) ``first_cases``, or from its file.
        """
        work = self._shared_work
        if first_cases is None:
            assert work.answer_files is not None
            (cases,) = work.answer_files.read({key: key.cases[:1]})
            return cases[0]
        rows = work.cohorts[key.model].rows_of(key.model)[key.rows.start : key.rows.stop]
        at_points = first_cases[key.model].reshape(len(work.point_rows), -1)  # (point, output)
        return at_points[np.searchsorted(work.point_rows, rows)]

    def region_tasks(self) -> RegionTasks:
        """Add tasks that predict each span not yet kept, and tasks that reduce each region."""
        pending_spans = [
            span
            for span in self._spans
            if not self._kept_answers.issuperset(self._answer_keys(span))
        ]
        predictions_done = sum(map(self._predictions_in, self._spans)) - sum(
            map(self._predictions_in, pending_spans)
        )
        graph = self._graph_for_models(
            Progress("Predicting", "predictions", predictions_done), len(pending_spans)
        )
        parcels_task = self._add_parcels(graph)
        predicting_tasks = [
            graph.add(PointWork.predict, span, parcels_task, work=self._predictions_in(span))
            for span in pending_spans
        ]
        if graph.scheduler != self._workplace.scheduler:
            # The models keep to the caller's thread, but the scoring can use every core.
            answers = graph.compute(predicting_tasks)
            graph = TaskGraph(self.shipment, self._workplace.scheduler)
            predicting_tasks = [graph.add_value(answers_of_span) for answers_of_span in answers]

        keys_by_model: list[list[AnswerKey]] = [[] for _ in self._question.models]
        tasks_by_model: list[list[TaskRef]] = [[] for _ in self._question.models]
        for span in self._spans:
            for key in self._answer_keys(span):
                keys_by_model[key.model].append(key)
        for span, task in zip(pending_spans, predicting_tasks, strict=True):
            for model in span.models:
                tasks_by_model[model].append(task)

        regions, reducing_tasks = self._shared_work.schema.regions(self._workplace.plan.chunks), []
        key_lists = [graph.add_value(keys) for keys in keys_by_model]
        for region in regions:
            model = region["model"].start
            answers_of_model = graph.collect(tasks_by_model[model])
            reducing_tasks.append(
                graph.add(PointWork.reduce, region, key_lists[model], answers_of_model)
            )
        return RegionTasks(graph, regions, reducing_tasks)

    def _graph_for_models(self, progress: Progress, task_count: int) -> TaskGraph:
        """Start a graph whose tasks call the models.

        Models that take turns run one at a time. A task that runs alone may use every core.
        """
        scheduler, takes_turns = self._workplace.scheduler, self._question.takes_turns
        if not self._workplace.is_lazy:
            scheduler = scheduler.for_models(takes_turns)
        may_run_alone = takes_turns or task_count == 1
        return TaskGraph(self.shipment, scheduler, progress, may_run_alone)

    def _add_parcels(self, graph: TaskGraph) -> TaskRef:
        """Have the store's large arrays sorted into the donors' order, now or in this graph.

        Returns the task that lists the parcels which the graph sorts.
        """
        workplace, supply = self._workplace, self._shared_work.supply
        tasks = []
        if workplace.files is None:  # or else `data_fingerprint` has sorted them
            sorts_to_folder_now = supply.folder is not None and not workplace.is_lazy
            for name in supply.shuffle_by_array:
                if sorts_to_folder_now or not is_lazy(self._arrays[name]):
                    self._read_now(name)
                else:
                    tasks += self._add_reading(graph, name)
        return graph.collect(tasks)

    def _predictions_in(self, span: Span) -> int:
        """Count the predictions that a span makes for all its models."""
        question = self._question
        predictions_for_a_row = question.predictions * len(span.cases) // question.cases
        return sum(len(key.rows) for key in self._answer_keys(span)) * predictions_for_a_row
