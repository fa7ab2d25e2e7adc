"""How the work is cut up. Sizes never depend on a timing, so that a run repeats to the last bit."""

from itertools import pairwise
from math import ceil

import numpy as np

from patchimp._core.budgets import BATCH_BYTES, PROCESS_BYTES, TASK_BYTES
from patchimp._engine.points.spans import Cohort, Span
from patchimp._inputs.pool import row_bytes
from patchimp._methods.question import Question

_FEWEST_ROWS = 8  # in a span
_FEWEST_CHECKPOINTS = 16
_SPANS_TO_BALANCE_A_CORE = 4
_ROWS_TO_JUDGE_DONORS = 256

# Work is counted in bytes of input that pass through a model, a rough stand-in for time.
_WORK_FOR_A_CORE = 1 << 20  # the least that is worth another core
_WORK_WORTH_BALANCING = 256 << 20  # the least that is worth another span, to even out the cores
_MOST_WORK_IN_A_SPAN = 8 << 30


def cut_into_spans(
    question: Question, cohort: Cohort, workers: int, checkpoints: bool
) -> list[Span]:
    """Cut a cohort's predicting into tasks: by rows, or by cases if the question asks for that.

    A stretch is a range of its cycle. ``checkpoints`` says whether answers are kept on disk.
    """
    whole_cycle, cases = range(len(cohort.cycle.rows)), range(question.cases)
    spans = []
    if cases_at_once := question.cases_at_once:
        for model in cohort.positions_by_model:
            for first_case in cases[::cases_at_once]:
                spans.append(
                    Span((model,), whole_cycle, cases[first_case : first_case + cases_at_once])
                )
        return spans

    span_count = _span_count(question, cohort, workers, checkpoints)
    bounds = np.unique((np.linspace(0, 1, span_count + 1) * len(whole_cycle)).astype(int)).tolist()
    for start, stop in pairwise(bounds):
        stretch = range(start, stop)
        models = [
            model for model in cohort.positions_by_model if len(cohort.positions_in(model, stretch))
        ]
        spans.append(Span(tuple(models), stretch, cases))
    return spans


def _span_count(question: Question, cohort: Cohort, workers: int, checkpoints: bool) -> int:
    """Choose how many spans a cohort's cycle is cut into, for memory and then for time.

    Work is counted in bytes of input that pass through a model. ``checkpoints`` says whether
    answers are kept on disk, which takes more spans.
    """
    row_count = len(cohort.cycle.rows)
    held_bytes = row_count * _bytes_held_for_a_row(question, cohort)
    if all(question.models[model].adapter.on_gpu for model in cohort.positions_by_model):
        span_count = ceil(held_bytes / PROCESS_BYTES)  # a GPU wants large batches, and has one task
    else:
        work = 0
        for model, positions in cohort.positions_by_model.items():
            work += len(positions) * question.predictions * question.models[model].inputs.row_bytes
        cores = min(workers, max(1, work // _WORK_FOR_A_CORE))
        spans_for_balance = min(_SPANS_TO_BALANCE_A_CORE * cores, work / _WORK_WORTH_BALANCING)
        spans_for_time = max(spans_for_balance, work / _MOST_WORK_IN_A_SPAN)
        spans_for_time = min(spans_for_time, row_count / (_SPANS_TO_BALANCE_A_CORE * _FEWEST_ROWS))
        spans_for_memory = held_bytes / TASK_BYTES
        spans_for_each_core = ceil(max(spans_for_time, spans_for_memory, 1) / cores)
        span_count = cores * spans_for_each_core
        span_count = min(span_count, max(ceil(spans_for_memory), row_count // _FEWEST_ROWS))
    if checkpoints:
        span_count = max(span_count, min(_FEWEST_CHECKPOINTS, row_count // _FEWEST_ROWS))
    return min(max(span_count, 1), row_count)


def _bytes_held_for_a_row(question: Question, cohort: Cohort) -> float:
    """Return the larger of a row's inputs, with the donors that it brings along, and its cases."""
    stretch = range(min(_ROWS_TO_JUDGE_DONORS, len(cohort.cycle.rows)))
    first_span = Span(tuple(cohort.positions_by_model), stretch, range(question.cases))
    rows_read_for_each = len(cohort.span_rows(first_span).rows) / len(stretch)
    input_bytes = rows_read_for_each * row_bytes(question.study.arrays)
    return max(input_bytes, question.cases * _output_bytes(question))


def slab_features(question: Question, workers: int) -> int:
    """Choose how many features are reduced in one task."""
    feature_count = len(question.names)
    feature_bytes = (
        question.cases_of_a_feature * len(question.study.points) * _output_bytes(question)
    )
    features_for_each_core = max(ceil(feature_count / workers), _WORK_FOR_A_CORE // feature_bytes)
    features_that_fit = max(BATCH_BYTES // feature_bytes, 1)
    return min(features_for_each_core, features_that_fit, feature_count)


def _output_bytes(question: Question) -> int:
    """Return the size of one case of one row."""
    return question.width * question.dtype.itemsize
