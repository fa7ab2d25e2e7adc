"""Size a run, and time a sample of it, before starting."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from time import perf_counter
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import ArrayLike

from patchimp._api.options import Parameters, checks_call_options
from patchimp._core.budgets import TASK_BYTES
from patchimp._core.errors import PatchimpError
from patchimp._core.lazy import read_here
from patchimp._core.rows import Rows
from patchimp._core.scheduler import Scheduler
from patchimp._core.threads import one_thread
from patchimp._engine.points.job import PointJob
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._maps.applicability import Applicability
from patchimp._maps.covariates import present_of
from patchimp._maps.explainer import Explainer
from patchimp._maps.fitted import WALKS_IN_A_PILOT, with_gradients
from patchimp._maps.foresight import (
    CELLS_IN_A_PILOT,
    Rehearsal,
    first_draws,
    fit_in_prospect,
    foreseen_draws,
    rehearsal,
)
from patchimp._maps.job import tile_shape
from patchimp._maps.plan import MapCall, plan_map
from patchimp._maps.reading_cost import reading_cost
from patchimp._maps.tasks import model_tasks, rows_of
from patchimp._methods import METHODS, Method, Permutation, Shapley
from patchimp._methods.study import Accelerate
from patchimp._planning.features import Groups, Patterns
from patchimp._planning.given_models import Models
from patchimp._planning.plan import CallOptions, make_job
from patchimp._points.points import Target
from patchimp._rasters.dates import Date
from patchimp._rasters.sources import Rasters
from patchimp._rasters.zones import ZoneSource
from patchimp._store.data import Data

_SECONDS_TO_SPEND = 3.0
_SECONDS_FOR_A_PILOT = 30.0  # of a map's error, which tells how many draws it will take
_MOST_ROWS_TO_TIME = 1024


@dataclass(frozen=True)
class Estimate:
    """What `estimate` found. It displays as a few lines, and its fields hold the numbers."""

    models: int
    points: int
    features: int
    draws: int
    predictions: int
    input_bytes: int
    """Of the scored rows or of the rasters under a map, uncompressed."""
    result_bytes: int
    routes: dict[str, str]
    core_seconds: float
    """Of predicting, and for a map of reading too. Scoring and writing are left out."""
    workers: int
    unit: str = "points"  # or a map's cells
    reading_seconds: float = 0.0  # the part of `core_seconds` in which a map reads its rasters
    fitted_to: str | None = None  # such as "1 gradient", for a network's map, in place of draws

    def __repr__(self) -> str:
        def duration(seconds: float) -> str:
            return f"{seconds:.2g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))

        routes = ", ".join(f"{name} ({route})" for name, route in self.routes.items())
        # For a fitted map, `fitted_to` is a text such as "2 gradients"; otherwise it is None.
        effort = f"fitted to {self.fitted_to}" if self.fitted_to else f"{self.draws} draw(s)"
        reading = ""
        if self.reading_seconds:
            reading = f", {self.reading_seconds / self.core_seconds:.0%} of it reading"
        return (
            f"Models:       {routes}\n"
            f"Grid:         {self.points:,} {self.unit}, {self.features:,} features, {effort}\n"
            f"Predictions:  {self.predictions:,}\n"
            f"Size:         {format_bytes(self.input_bytes)} to read, "
            f"{format_bytes(self.result_bytes)} of predictions\n"
            f"Time:         about {duration(self.core_seconds / self.workers)} on {self.workers} "
            f"core(s), from a measured sample ({duration(self.core_seconds)} on one{reading})"
        )


def _accepts_map_argument_order(
    function: Callable[Parameters, Estimate],
) -> Callable[Parameters, Estimate]:
    """Let a call for a map be estimated as it stands, with its rasters before its method."""

    @functools.wraps(function)
    def reordered(*arguments: Any, **options: Any) -> Estimate:
        if "store" in options:
            options["data"] = options.pop("store")
        if len(arguments) > 2 and not _means_a_method(arguments[2]):
            models, data, rasters, *method = arguments
            arguments, options = (models, data, *method), {"rasters": rasters, **options}
        return function(*arguments, **options)

    return reordered


def _means_a_method(argument: object) -> bool:
    """Tell whether an argument is a method, or its class or name given by mistake."""
    if isinstance(argument, str):
        return argument in METHODS
    return argument is None or isinstance(argument, Method | type)


@_accepts_map_argument_order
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
    rasters: Rasters | None = None,
    before: Rasters | Date | None = None,
    applicability: Applicability = True,
    constants: Mapping[str, Any] | None = None,
    time: Date | None = None,
    bounds: Sequence[float] | None = None,
    step: int = 1,
    mask: ZoneSource | None = None,
) -> Estimate:
    """Estimate the size and the time of a run or a map, from a few seconds of predicting.

    It takes the arguments of `importance` or of `map_attribution`, in their order, but for those
    that say how to run, such as ``out``. It checks them too, so a call that passes can start.

    Parameters
    ----------
    models, data, method, target, rows, features, groups, weights, batch_size, accelerate
        As in `importance`.
    rasters, before, applicability, constants, time, bounds, step, mask
        As in `map_attribution`. With ``rasters``, the estimate is that of a map.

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
    options: dict[str, Any] = {
        "target": target,
        "rows": rows,
        "features": features,
        "groups": groups,
        "batch_size": batch_size,
        "accelerate": accelerate,
    }
    map_options: dict[str, Any] = {
        "before": before,
        "applicability": applicability,
        "constants": constants,
        "time": time,
        "bounds": bounds,
        "step": step,
        "mask": mask,
    }
    if rasters is None:
        _refuse_options_of_a_map(map_options)
        call_options = CallOptions(weights=weights, **options)
        return _estimate_points(make_job(models, data, method or Permutation(), call_options))
    if weights is not None:
        raise PatchimpError("A map has no scores to weight. Leave out `weights`.")
    call = plan_map(models, data, rasters, method or Shapley(), **options, **map_options)
    return _estimate_map(call)


def _refuse_options_of_a_map(map_options: Mapping[str, object]) -> None:
    """Refuse any option of a map that is not at its default, in a call with no rasters."""
    parameters = inspect.signature(estimate).parameters
    for name, value in map_options.items():
        if value is not parameters[name].default:
            raise PatchimpError(f"`{name}` is an option of a map. Give the map's `rasters` too.")


def _estimate_points(job: PointJob) -> Estimate:
    """Estimate a run at points, with the first pass that screens its features if it has one."""
    question, study = job.question, job.question.study
    model_numbers = range(len(question.models))
    screening = question.screening()
    jobs = [job] if screening is None else [PointJob(screening), job]
    return Estimate(
        models=len(question.models),
        points=len(study.points),
        features=len((screening or question).names),
        draws=question.draws,
        predictions=sum(map(_predictions_in, jobs)),
        input_bytes=len(study.points) * row_bytes(study.arrays),
        result_bytes=job.schema.large_bytes,
        routes={question.models[model].name: question.route_name(model) for model in model_numbers},
        core_seconds=sum(_core_seconds(job, model) for job in jobs for model in model_numbers),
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


def _estimate_map(call: MapCall) -> Estimate:
    """Estimate a map. Cells that the rasters lack are counted, though they will cost less.

    A trial holds an attributor, and cells to time it on. A pilot measures the map's error on
    a few cells, if that is quick. It tells how many draws, or which fitted formula, will meet it.
    """
    call.covariates.warn_of_differences()
    call = with_gradients(call)
    question, area = call.models.question, call.area
    cell_count, draws = area.count_in_mask(), first_draws(call)
    trial = rehearsal(call, draws)
    seconds_for_a_cell = _seconds_to_explain_a_cell(call, trial)
    seconds_for_a_walk, labelling_seconds, fitted_to = seconds_for_a_cell / draws, 0.0, None
    has_time_for_pilot = WALKS_IN_A_PILOT * seconds_for_a_walk < _SECONDS_FOR_A_PILOT
    formula = fit_in_prospect(call, Scheduler.current(), has_time_for_pilot)
    if formula is not None:
        draws, trial = (
            formula.draws,
            Rehearsal(formula, call.background_points, formula.predictions),
        )
        seconds_for_a_cell = _seconds_to_explain_a_cell(call, trial)
        labelling_seconds = formula.walks * seconds_for_a_walk
        fitted_to = (
            f"{formula.probe.stage}{'' if has_time_for_pilot else ', if that meets the error'}"
        )
    elif CELLS_IN_A_PILOT * seconds_for_a_cell < _SECONDS_FOR_A_PILOT:
        needed_draws = foreseen_draws(call, Scheduler.current())
        if needed_draws != draws:
            draws, trial = needed_draws, rehearsal(call, needed_draws)
            seconds_for_a_cell = _seconds_to_explain_a_cell(call, trial)
    reading = reading_cost(call.covariates, area, tile_shape(call, draws))
    predicting_seconds = (cell_count + len(call.background_points.rows)) * seconds_for_a_cell
    predicting_seconds += labelling_seconds + _seconds_to_assess(call, cell_count)
    return Estimate(
        models=len(question.models),
        points=cell_count,
        features=len(question.names),
        draws=0 if fitted_to else draws,
        predictions=len(question.models) * cell_count * trial.predictions,
        input_bytes=reading.input_bytes,
        result_bytes=call.schema.large_bytes,
        routes={
            bound.name: question.route_name(model) for model, bound in enumerate(question.models)
        },
        core_seconds=reading.core_seconds + predicting_seconds,
        workers=_busy_cores(Scheduler.current(), question.takes_turns),
        unit="cells",
        reading_seconds=reading.core_seconds,
        fitted_to=fitted_to,
    )


def _seconds_to_explain_a_cell(call: MapCall, trial: Rehearsal) -> float:
    """Time the trial's attributor on ever more copies of its cells, and return a cell's time."""
    explainer = Explainer(call.models, call.witness)

    def seconds_for(count: int) -> float:
        cells = rows_of(trial.cells, np.arange(count) % len(trial.cells.rows))
        return _timed(explainer.explain, cells, trial.attributor)

    count, seconds = _time_ever_more_rows(
        seconds_for,
        call.models.batch_rows(trial.attributor.draws),
        _SECONDS_TO_SPEND,
    )
    return seconds / count


def _seconds_to_assess(call: MapCall, cell_count: int) -> float:
    """Estimate the time that the applicability of all the cells takes.

    It is timed on stand-ins for cells, of which none is blank.
    """
    if call.applicability is None:
        return 0.0
    with model_tasks(call.models, Scheduler.current()) as tasks:
        assessor = call.applicability.learn(
            tasks, witness=rows_of(call.background_points, slice(1))
        )
    count = min(call.covariates.cells_per_batch, _MOST_ROWS_TO_TIME)
    is_blank = np.zeros(count, bool)
    seconds = _timed(assessor.assess, present_of(call.stand_ins(count).values), is_blank)
    return seconds * cell_count / count


def _core_seconds(job: PointJob, model: int) -> float:
    """Estimate the seconds that the model of this number predicts for, by timing a sample."""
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
            start = perf_counter()
            whole_over_sample = question.sample_of_work(model, pool)
            return whole_over_sample * (perf_counter() - start)
    rows_in_budget = max(TASK_BYTES // row_bytes(study.arrays), 8)
    most_rows = min(rows_in_budget, _MOST_ROWS_TO_TIME, len(rows))
    seconds_to_spend = _SECONDS_TO_SPEND / len(question.models)
    row_count, seconds = _time_ever_more_rows(seconds_for, most_rows, seconds_to_spend)
    return seconds * len(rows) / row_count


def _time_ever_more_rows(
    seconds_for: Callable[[int], float], most_rows: int, seconds_to_spend: float
) -> tuple[int, float]:
    """Time four times more rows each try, while time lasts. Return the last count and seconds."""
    row_count, seconds = 0, 0.0
    while row_count < most_rows and 4 * seconds < seconds_to_spend:
        row_count = min(max(4 * row_count, 16), most_rows)
        seconds = seconds_for(row_count)
    return row_count, seconds


def _timed(function: Callable[..., object], *arguments: object) -> float:
    """Return the seconds that a call takes on one core."""
    with one_thread():
        start = perf_counter()
        function(*arguments)
        return perf_counter() - start
