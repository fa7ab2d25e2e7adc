"""Size a run, and time a sample of it, before starting."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import numpy as np
from dask.utils import format_bytes

from patchimp._core.errors import checks_options
from patchimp._core.lazy import read_here
from patchimp._core.rows import Rows
from patchimp._core.scheduler import Scheduler
from patchimp._engine.point_job import PointJob
from patchimp._engine.threads import one_thread
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._maps.plan import plan_map
from patchimp._methods import Method, Permutation, Shapley
from patchimp._planning.plan import make_job

_SECONDS_TO_SPEND = 3.0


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


@checks_options
def estimate(
    models: Any,
    data: Any,
    method: Method | None = None,
    *,
    target: Any = None,
    rows: Rows | None = None,
    features: str | Iterable[str] | None = None,
    groups: Mapping[str, str | Iterable[str]] | None = None,
    weights: Any = None,
    batch_size: int | None = None,
    accelerate: bool | Literal["always"] = True,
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
    job = make_job(
        models,
        data,
        method or Permutation(),
        target=target,
        rows=rows,
        features=features,
        groups=groups,
        weights=weights,
        batch_size=batch_size,
        accelerate=accelerate,
    )
    return Estimate(
        models=len(job.runners),
        points=len(job.points),
        features=job.sizes["feature"],
        draws=job.sizes["draw"],
        predictions=sum(len(runner.rows) for runner in job.runners) * job.question.predictions,
        input_bytes=len(job.points) * row_bytes(job.arrays),
        result_bytes=job.result_bytes,
        routes={runner.name: runner.route for runner in job.runners},
        core_seconds=sum(_seconds(job, model) for model in range(len(job.runners))),
        workers=_workers(job, Scheduler.current()),
    )


def _workers(job: PointJob, scheduler: Scheduler) -> int:
    """Long tasks that take turns run one to a process."""
    if job.question.shares_threads or not job.question.cases_at_once:
        return scheduler.workers()
    if scheduler.client is not None:
        return max(1, len(scheduler.client.nthreads()))
    return scheduler.workers() if scheduler.remote else 1


def estimate_map(
    models: Any, store: Any, rasters: Any, method: Any = None, **options: Any
) -> Estimate:
    """The same for `map_attribution`, with background points standing in for cells."""
    job = plan_map(models, store, rasters, method or Shapley(), **options)
    explainer, cells = job.explainer, job.area.size
    count, seconds = _growing_trial(
        lambda count: _timed(explainer.explain, explainer.trial(count)),
        explainer.batch_rows,
        _SECONDS_TO_SPEND,
    )
    return Estimate(
        models=len(job.runners),
        points=cells,
        features=job.sizes["feature"],
        draws=job.question.draws,
        predictions=len(job.runners) * cells * job.question.predictions,
        input_bytes=cells
        * sum(4 * len(own.layers.stack.layers) for own in job.covariates.from_rasters),
        result_bytes=job.result_bytes,
        routes={runner.name: runner.route for runner in job.runners},
        core_seconds=seconds * (cells + len(explainer.labels)) / count,
        workers=Scheduler.current().workers(),
        unit="cells",
    )


def _seconds(job: PointJob, model: int) -> float:
    """From one task, or from as many of the first rows as there is time for."""
    question, rows = job.question, job.runners[model].rows

    def timed(count: int, cases: int) -> float:
        wanted = np.concatenate([rows[:count], job.other_rows[model]])
        values = read_here(*(array[wanted] for array in job.arrays.values()))
        own, draws = rows[:count], len(job.donors[model].donors)
        pool = Pool.among(dict(zip(job.arrays, values, strict=True)), own, job.labels[own], draws)
        return _timed(question.predict, model, replace(pool, cases=slice(0, cases)))

    if step := question.cases_at_once:
        return timed(len(rows), step) * question.cases / step
    most = max(min(1024, (48 << 20) // row_bytes(job.arrays)), 8)
    count, seconds = _growing_trial(
        lambda count: timed(count, question.cases),
        min(most, len(rows)),
        _SECONDS_TO_SPEND / len(job.runners),
    )
    return seconds * len(rows) / count


def _growing_trial(
    seconds_for: Callable[[int], float], most: int, budget: float
) -> tuple[int, float]:
    """The rows and seconds of the last of ever larger trials that fit the budget."""
    count, seconds = 0, 0.0
    while count < most and seconds < budget / 4:
        count = min(max(4 * count, 16), most)
        seconds = seconds_for(count)
    return count, seconds


def _timed(function: Callable[..., Any], *arguments: Any) -> float:
    with one_thread():
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start
