"""All that comes before a map's tiles: scanning the rasters, and choosing how to attribute."""

from dataclasses import replace
from functools import partial

import numpy as np

from patchimp._core.budgets import TASK_BYTES
from patchimp._core.scheduler import Scheduler
from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool, StoreArrays
from patchimp._maps.background import (
    Background,
    FromTables,
    SharedDonors,
    Solution,
    in_batches,
    rows_of,
)
from patchimp._maps.error import (
    CELLS_IN_A_CHECK,
    CHECKED_CELLS,
    DRAWS_TO_TRY,
    MapError,
    measure_error,
    warn_if_short,
    within_error,
)
from patchimp._maps.explainer import Explainer
from patchimp._maps.job import MapJob
from patchimp._maps.models import MappedModels
from patchimp._maps.plan import MapCall
from patchimp._maps.scan import scan
from patchimp._maps.tasks import ModelTasks, model_tasks
from patchimp._maps.tiles import CellMapper

_SAMPLED_FOR_A_CHECKED_CELL = 4  # as the models may refuse most
_DRAWS_FOR_REMAINDERS = (2, 4, *DRAWS_TO_TRY)  # as little is left to sample of a cut forest


def prepare_map(call: MapCall, scheduler: Scheduler, to_resume: bool) -> MapJob:
    """Turn a checked call into a job.

    With ``to_resume``, the layers get checksums even if nothing else calls for a scan.
    """
    covariates, checksums = scan(
        call.covariates, call.area, call.points.values, to_resume, scheduler.progress
    )
    call, models = replace(call, covariates=covariates), call.models
    witness = rows_of(call.points, slice(1))
    with model_tasks(models, scheduler) as tasks:
        background = Background.of(call.points, covariates.covers, tasks)
        attributor: FromTables | SharedDonors
        if models.is_exact:
            error_shape = len(models.question.names), models.question.width
            attributor, error = FromTables(), MapError(np.zeros(error_shape), relative=0.0)
        else:
            attributor, error = _donors_within_error(call, background, witness, tasks)
        assessor = None if call.applicability is None else call.applicability.learn(tasks, witness)
    explainer = Explainer(models, witness)
    mapper = CellMapper(explainer, attributor, error, background.mean_prediction, assessor)
    return MapJob(call, checksums, background, attributor.donor_labels, mapper)


def _donors_within_error(
    call: MapCall, background: Background, witness: Pool, tasks: ModelTasks
) -> tuple[SharedDonors, MapError]:
    """Choose enough donors to meet the method's goal, and return them with their error."""
    models, cells = call.models, _cells_to_check(call, witness, tasks)

    def measure(solution: Solution) -> MapError:
        make_checks = partial(background.checks, solution, cells, models)
        return measure_error(solution.attributor, make_checks, witness, tasks)

    draws_to_try = _DRAWS_FOR_REMAINDERS if all(models.trees) else DRAWS_TO_TRY
    solution, error = within_error(
        call.method, lambda draws: background.solve(draws, tasks), measure, draws_to_try
    )
    warn_if_short(call.method, error, solution.attributor.draws)
    if call.method.estimator == "gradients":
        background.warn_of_gaps(solution, models)
    return solution.attributor, error


def _cells_to_check(call: MapCall, witness: Pool, tasks: ModelTasks) -> Pool:
    """Choose cells of the map that the models accept. A small map's come several times over."""
    cells_in_budget = max(TASK_BYTES // call.models.row_bytes, 2 * CELLS_IN_A_CHECK)
    count = min(CHECKED_CELLS, cells_in_budget)
    random = generator(call.method.seed, Stream.MAP_CHECKED_CELLS)
    wanted = min(_SAMPLED_FOR_A_CHECKED_CELL * count, cells_in_budget)
    sample = _pool_of(call.covariates.sample(call.area, wanted, random))
    pools = in_batches(sample, call.models.batch_rows(draws=1))
    verdicts = tasks.on_pools("Choosing cells to check", _is_predicted, pools, witness)
    accepted = np.flatnonzero(np.concatenate([[], *verdicts]))
    if not len(accepted):  # then the map is all or nearly all blank, and the points stand in
        sample, accepted = call.points, random.permutation(np.argsort(call.points.labels))
    return rows_of(sample, np.resize(accepted, count))


def _pool_of(values: StoreArrays) -> Pool:
    """Make a pool of some cells' values, which are empty if there are no cells."""
    numbers = np.arange(len(next(iter(values.values()), ())))
    return Pool.alone(values, numbers, numbers)


def _is_predicted(models: MappedModels, pool: Pool, witness: Pool) -> np.ndarray:
    return ~np.isnan(Explainer(models, witness).predict(pool).in_units[:, 0])
