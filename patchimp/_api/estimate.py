"""Size a run, and time a sample of it, before starting."""

import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
from dask.utils import format_bytes

from patchimp._core.lazy import read_here
from patchimp._engine import Entry, Scheduler
from patchimp._engine.source import row_bytes
from patchimp._engine.threads import one_thread
from patchimp._planning.plan import Plan, make_plan
from patchimp._swaps import Method, Permutation

_SECONDS_TO_SPEND = 3.0


@dataclass(frozen=True)
class Estimate:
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

    def __str__(self) -> str:
        def duration(seconds: float) -> str:
            return f"{seconds:.2g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))

        routes = ", ".join(f"{name} ({route})" for name, route in self.routes.items())
        return (
            f"Models:       {routes}\n"
            f"Grid:         {self.points:,} points, {self.features:,} features, "
            f"{self.draws} draw(s)\n"
            f"Predictions:  {self.predictions:,}\n"
            f"Size:         {format_bytes(self.input_bytes)} to read, "
            f"{format_bytes(self.result_bytes)} of predictions\n"
            f"Time:         about {duration(self.core_seconds / self.workers)} on {self.workers} "
            f"core(s), from a measured sample ({duration(self.core_seconds)} on one)"
        )


def estimate(models: Any, data: Any, method: Method | None = None, **options: Any) -> Estimate:
    """The sizes of a run, and its time from a few seconds of predicting. Print it to read it.

    It takes the arguments of :func:`importance` that say what to measure, and makes its checks.
    """
    plan = make_plan(models, data, method or Permutation(), **options)
    job = plan.job
    rows = [len(job.cohorts[entry.cohort].rows) for entry in job.entries]
    seconds = [_seconds_for_a_row(plan, entry) for entry in job.entries]
    cube = len(job.entries) * job.cases * len(job.points) * job.outputs
    return Estimate(
        models=len(job.entries),
        points=len(job.points),
        features=job.features,
        draws=job.draws,
        predictions=sum(rows) * job.cases,
        input_bytes=len(job.points) * row_bytes(plan.arrays),
        result_bytes=cube * job.dtype.itemsize,
        routes={entry.runner.name: entry.runner.route for entry in job.entries},
        core_seconds=float(np.dot(rows, seconds)),
        workers=Scheduler.current(False).workers(),
    )


def _seconds_for_a_row(plan: Plan, entry: Entry) -> float:
    job, runner = plan.job, entry.runner
    affordable = _SECONDS_TO_SPEND / len(job.entries) / (runner.row_seconds * job.cases)
    most = min(1024, (48 << 20) // row_bytes(plan.arrays))
    rows = np.sort(job.cohorts[entry.cohort].rows)[: max(8, int(min(affordable, most)))]
    values = read_here(*(array[rows] for array in plan.arrays.values()))
    sources = dict(zip(plan.arrays, values, strict=True))
    donors = (np.arange(len(rows)) + np.arange(1, job.draws + 1)[:, None]) % len(rows)
    with one_thread():
        start = time.perf_counter()
        runner.predict(sources, donors, job.labels[rows], lambda _: None)
        return (time.perf_counter() - start) / len(rows)
