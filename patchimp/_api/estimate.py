"""Size a run, and time a sample of it, before starting."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import ArrayLike

from patchimp._api.options import checks_call_options
from patchimp._core.budgets import TASK_BYTES
from patchimp._core.lazy import read_here
from patchimp._core.rows import Rows
from patchimp._core.scheduler import Scheduler
from patchimp._core.threads import one_thread
from patchimp._engine.points.job import PointJob
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._maps.background import FromTables, SharedDonors, rows_of
from patchimp._maps.explainer import Explainer
from patchimp._maps.plan import plan_map
from patchimp._methods import Method, Permutation, Shapley
from patchimp._methods.study import Accelerate
from patchimp._planning.features import Groups, Patterns
from patchimp._planning.given_models import Models
from patchimp._planning.plan import CallOptions, make_job
from patchimp._points.points import Target
from patchimp._store.data import Data

_SECONDS_TO_SPEND = 3.0
_MOST_ROWS_TO_TIME = 1024


@dataclass(frozen=True)
class Estimate:
    """What `estimate` found. It displays as a few lines, and its fields hold the numbers."""

    models: int
    points: int
    features: int
    draws: int
    predictions: int
    input_bytes: int  # of the scored rows, uncompressed; a run needs as much scratch space
    result_bytes: int
    routes: dict[str, str]
    core_seconds: float  # of prediction, without reading the store or scoring
    workers: int
    unit: str = "points"  # or a map's cells

    def __repr__(self) -> str:
        def duration(seconds: float) -> str:
            return f"{seconds:.2g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))

        routes = ", ".join(f"{name} ({route})" for name, route in self.routes.items())
        return (
            f"Models:       {routes}\n"
            f"Grid:         {self.points:,} {self.unit}, {self.features:,} features, "
            f"{self.draws} draw(s)\n"
            f"Predictions:  {self.predictions:,}\n"
            f"Size:         {format_bytes(self.input_bytes)} to read, "
            f"{format_bytes(self.result_bytes)} of predictions\n"
            f"Time:         about {duration(self.core_seconds / self.workers)} on {self.workers} "
            f"core(s), from a measured sample ({duration(self.core_seconds)} on one)"
        )


@checks_call_options
def estimate(
    models: Models,
    data: Data,
    method: Method | None = None,
    *,
    target: Target | None = None,
    rows: Rows | None = None,
    features: Patterns | None = None,
    groups: Groups | None = None,
    weights: str | ArrayLike | None = None,
    batch_size: int | None = None,
    accelerate: Accelerate = True,
) -> Estimate:
    """Estimate the size and the time of a run, from a few seconds of predicting.

    It makes the checks of `importance` too, so a call that passes here can start.

    Parameters
    ----------
    models, data, method, target, rows, features, groups, weights, batch_size, accelerate
        As in `importance`.

    Returns
    -------
    Estimate
        It prints as a few lines. Its fields hold the numbers, among them ``predictions``,
        ``input_bytes``, ``result_bytes``, ``core_seconds`` and each model's route in ``routes``.

    Examples
    --------
    >>> import numpy as np, patchimp as pi
    >>> table = np.random.default_rng(0).normal(size=(200, 3))
    >>> pi.estimate(lambda x: x[:, 0], table, target=table[:, 0]).predictions
    3200
    """
    options = CallOptions(
        target=target,
        rows=rows,
        features=features,
        groups=groups,
        weights=weights,
        batch_size=batch_size,
        accelerate=accelerate,
    )
    job = make_job(models, data, method or Permutation(), options)
    question, study = job.question, job.question.study
    model_numbers = range(len(question.models))
    screening = question.screening()
    passes = [job] if screening is None else [PointJob(screening), job]
    return Estimate(
        models=len(question.models),
        points=len(study.points),
        features=len((screening or question).names),
        draws=question.draws,
        predictions=sum(map(_predictions_in, passes)),
        input_bytes=len(study.points) * row_bytes(study.arrays),
        result_bytes=job.schema.large_bytes,
        routes={question.models[n].name: question.route_name(n) for n in model_numbers},
        core_seconds=sum(_core_seconds(job, model) for job in passes for model in model_numbers),
        workers=_busy_cores(Scheduler.current(), question.takes_turns),
    )


def _predictions_in(job: PointJob) -> int:
    """Count the predictions that a job asks of all its models."""
    question = job.question
    row_counts = [len(question.predicted_rows(model)) for model in range(len(question.models))]
    return sum(row_counts) * question.predictions


def _busy_cores(scheduler: Scheduler, models_take_turns: bool) -> int:
    """Return how many cores predict at once. Models that take turns keep one busy in a process."""
    if not models_take_turns:
        return scheduler.workers()
    if scheduler.client is not None:
        return max(1, len(scheduler.client.nthreads()))
    return scheduler.workers() if scheduler.remote else 1


def estimate_map(
    models: Any, store: Any, rasters: Any, method: Any = None, **options: Any
) -> Estimate:
    """The same for `map_attribution`, with background points standing in for cells."""
    call = plan_map(models, store, rasters, method or Shapley(), **options)
    question, points, cells = call.models.question, call.points, call.area.size

    def first_points(count: int) -> Pool:
        return rows_of(points, np.arange(count) % len(points.rows))

    explainer = Explainer(call.models, witness=first_points(1))
    donors = SharedDonors(first_points(question.draws), call.models.orders(question.draws))
    attributor = FromTables() if call.models.is_exact else donors
    count, seconds = _growing_trial(
        lambda count: _timed(explainer.explain, first_points(count), attributor),
        call.models.batch_rows(question.draws),
        _SECONDS_TO_SPEND,
    )
    return Estimate(
        models=len(question.models),
        points=cells,
        features=len(question.names),
        draws=question.draws,
        predictions=len(question.models) * cells * question.predictions,
        input_bytes=cells
        * sum(4 * len(own.layers.stack.layers) for own in call.covariates.from_rasters),
        result_bytes=call.schema.large_bytes,
        routes={bound.name: question.route_name(n) for n, bound in enumerate(question.models)},
        core_seconds=seconds * (cells + len(points.rows)) / count,
        workers=_busy_cores(Scheduler.current(), question.takes_turns),
        unit="cells",
    )


def _core_seconds(job: PointJob, model: int) -> float:
    """Estimate one model's predicting, from one task or from as many rows as there is time for."""
    question, study = job.question, job.question.study
    rows = question.predicted_rows(model)

    def pool_of_first(row_count: int) -> Pool:
        first_rows = rows[:row_count]
        rows_to_read = np.concatenate([first_rows, question.other_rows(model)])
        loaded = read_here(*(array[rows_to_read] for array in study.arrays.values()))
        values = dict(zip(study.arrays, loaded, strict=True))
        return Pool.among(values, first_rows, study.labels[first_rows], job.donor_draws(model))

    def seconds_for(row_count: int) -> float:
        return _timed(question.predict, model, pool_of_first(row_count))

    if question.cases_at_once:
        pool = pool_of_first(len(rows))
        with one_thread():
            start = time.perf_counter()
            samples_in_all = question.sample_of_work(model, pool)
            return samples_in_all * (time.perf_counter() - start)
    rows_in_budget = max(TASK_BYTES // row_bytes(study.arrays), 8)
    most_rows = min(rows_in_budget, _MOST_ROWS_TO_TIME, len(rows))
    seconds_to_spend = _SECONDS_TO_SPEND / len(question.models)
    row_count, seconds = _growing_trial(seconds_for, most_rows, seconds_to_spend)
    return seconds * len(rows) / row_count


def _growing_trial(
    seconds_for: Callable[[int], float], most_rows: int, seconds_to_spend: float
) -> tuple[int, float]:
    """Time ever more rows, for as long as there is time. Return the last rows and seconds."""
    row_count, seconds = 0, 0.0
    while row_count < most_rows and 4 * seconds < seconds_to_spend:
        row_count = min(max(4 * row_count, 16), most_rows)
        seconds = seconds_for(row_count)
    return row_count, seconds


def _timed(function: Callable[..., object], *arguments: object) -> float:
    """Return the seconds that a call takes on one core."""
    with one_thread():
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start
