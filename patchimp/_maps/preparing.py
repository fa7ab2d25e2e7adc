"""All that comes before a map's tiles: scanning the rasters, and choosing how to attribute."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from patchimp._core.budgets import TASK_BYTES
from patchimp._core.errors import warn
from patchimp._core.scheduler import Scheduler
from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._maps.background import Background, FromTables, SharedDonors, Solution
from patchimp._maps.change import AmongAllUnits, FromThePast, has_exact_shares, of_changed_features
from patchimp._maps.cut_trees import FromCutTrees, cut_within_error, may_leave_out_remainders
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
from patchimp._maps.fitted import FittedValues, fit_within_error, with_gradients
from patchimp._maps.job import Approach, MapJob
from patchimp._maps.models import MappedModels
from patchimp._maps.plan import MapCall
from patchimp._maps.scan import scan
from patchimp._maps.tasks import ModelTasks, in_batches, model_tasks, pool_of_cells, rows_of

_SAMPLED_FOR_A_CHECKED_CELL = 4  # as the models may refuse most
_ROUNDING = 1e-6  # a relative error under which the values are exact
# For where there is little to sample: the rest of a cut forest, or a change.
_FEWER_DRAWS_TO_TRY = (2, 4, *DRAWS_TO_TRY)


def prepare_map(call: MapCall, scheduler: Scheduler, to_resume: bool) -> MapJob:
    """Turn a checked call into a job.

    With ``to_resume``, the layers get checksums even if nothing else calls for a scan. The approach
    is the chosen attributor with its error. The assessor judges applicability.
    """
    call, checksums, changed_layers = _scanned(call, to_resume, scheduler.progress)
    call, approach = with_gradients(call), None
    if call.covariates.past is not None:  # which gives the workers the models in another form
        approach = _against_the_past(call, changed_layers, scheduler)
    assessor = None
    with model_tasks(call.models, scheduler) as tasks:
        approach = approach or _against_the_background(call, tasks)
        if call.applicability is not None:
            assessor = call.applicability.learn(
                tasks, witness=rows_of(call.background_points, slice(1))
            )
    return MapJob(call, checksums, approach, assessor)


def _scanned(
    call: MapCall, to_resume: bool, progress: bool | None
) -> tuple[MapCall, dict[str, str], list[str]]:
    """Scan the rasters. Return the call, each layer's checksum, and the layers that changed."""
    area, point_values, past = call.area, call.background_points.values, call.covariates.past
    needs_checksums = to_resume or past is not None
    covariates, checksums = scan(call.covariates, area, point_values, needs_checksums, progress)
    if past is None:
        return replace(call, covariates=covariates), checksums, []
    past, past_checksums = scan(past, area, point_values, needs_checksums, progress)
    changed = [
        name for name in covariates.layers if checksums.get(name) != past_checksums.get(name)
    ]
    checksums |= {f"{name} before": checksum for name, checksum in past_checksums.items()}
    return replace(call, covariates=replace(covariates, past=past)), checksums, changed


def _against_the_background(call: MapCall, tasks: ModelTasks) -> Approach:
    """Find how to share out each cell's distance from the background's mean prediction.

    The first of these that applies and meets the error is taken: exact values, trees without their
    deep splits, a formula fitted to gradients, or walks to a few donors.
    """
    models = call.models
    background = Background.of(call.background_points, call.covariates.covers, tasks)
    attributor: FromTables | FromCutTrees | FittedValues | SharedDonors
    if models.is_exact:
        attributor, error = FromTables(), MapError.none(models)
    elif may_leave_out_remainders(call):
        from_cut_trees = cut_within_error(call, background, cells_to_check(call, tasks), tasks)
        attributor, error = from_cut_trees or _donors_within_error(call, background, tasks)
    else:
        fitted = fit_within_error(call, background, tasks)
        attributor, error = fitted or _donors_within_error(call, background, tasks)
    fingerprint = background.fingerprint(models) | {"map_donors": attributor.donor_labels}
    fitted_to = None
    if isinstance(attributor, FittedValues):
        fitted_to = fingerprint["map_fitted_to"] = str(attributor.probe.stage)
    return Approach(
        attributor=attributor,
        is_exact=models.is_exact,
        error=error,
        mean_prediction=background.mean_prediction,
        attributes={
            "background_points": len(call.background_points.rows),
            "donors": json.dumps(attributor.donor_labels),
        },
        fingerprint=fingerprint,
        fitted_to=fitted_to,
        is_cut=isinstance(attributor, FromCutTrees),
    )


def _donors_within_error(
    call: MapCall, background: Background, tasks: ModelTasks
) -> tuple[SharedDonors, MapError]:
    """Choose enough donors to meet the method's goal, and return them with their error."""
    models, cells = call.models, cells_to_check(call, tasks)

    def measure(solution: Solution) -> MapError:
        """Measure the error of a choice of donors, given the points' values against them."""
        draws = solution.attributor.draws
        make_checks = partial(background.checks, solution.point_values, draws, cells, models)
        return measure_error(solution.attributor, make_checks, call.witness, tasks)

    solve = partial(background.solve, tasks=tasks)
    solution, error = within_error(call.method, solve, measure, draws_against_background(models))
    warn_if_short(call.method, error, solution.attributor.draws)
    if call.method.estimator == "gradients":
        background.warn_of_gaps(solution, models)
    return solution.attributor, error


def draws_against_background(models: MappedModels) -> Sequence[int]:
    """Return the numbers of donors that are tried for these models.

    Fewer are tried if all have exact tables, as only the trees' remainders are then sampled.
    """
    return _FEWER_DRAWS_TO_TRY if all(models.exact_forms) else DRAWS_TO_TRY


def _against_the_past(call: MapCall, changed_layers: list[str], scheduler: Scheduler) -> Approach:
    """Find how to share out each cell's change among the layers that changed."""
    if not changed_layers:
        warn(
            "No layer that the models read differs from `before`, so every change is 0. Layers are "
            "matched by name: check that the later ones have the names of those in the store."
        )
    changed_channels = call.covariates.channels_of(changed_layers)
    models = of_changed_features(call.models, call.method, changed_channels)
    with model_tasks(models, scheduler) as tasks:
        attributor_of_changed, error = _orders_within_error(call, tasks)
    warn_if_short(call.method, error, attributor_of_changed.draws)
    attributor = AmongAllUnits(attributor_of_changed, models)
    error_by_unit = attributor.widened(error.by_feature, call.models)  # (unit, output)
    by_feature = error_by_unit[: len(call.models.question.names)]
    return Approach(
        attributor=attributor,
        is_exact=error.relative < _ROUNDING,
        error=MapError(by_feature, error.relative),
        mean_prediction=None,
        attributes={"changed": json.dumps(changed_layers)},
        fingerprint={"map_draws": attributor.draws},
    )


def _orders_within_error(call: MapCall, tasks: ModelTasks) -> tuple[FromThePast, MapError]:
    """Choose enough orders of the changed features, which are the units of the tasks' models."""
    models = tasks.models
    attributor_with_draws = partial(FromThePast.of, models)
    with_fewest_draws = attributor_with_draws(call.method.draws or _FEWER_DRAWS_TO_TRY[0])
    if with_fewest_draws.is_enumerated:
        return with_fewest_draws, MapError.none(models)
    cells = cells_to_check(call, tasks)
    if all(tasks.on_pools("Trying the models", has_exact_shares, [cells])):
        return with_fewest_draws, MapError.none(models)

    def measure(attributor: FromThePast) -> MapError:
        """Measure the error of some orders. Predicting every coalition has none."""
        if attributor.is_enumerated:
            return MapError.none(models)
        make_checks = partial(attributor.checks, cells, models)
        return measure_error(attributor, make_checks, call.witness, tasks)

    return within_error(call.method, attributor_with_draws, measure, _FEWER_DRAWS_TO_TRY)


def cells_to_check(call: MapCall, tasks: ModelTasks) -> Pool:
    """Choose the cells at which the error is measured. If they are few, each comes many times."""
    cells_in_budget = max(TASK_BYTES // row_bytes(call.witness.values), 2 * CELLS_IN_A_CHECK)
    count = min(CHECKED_CELLS, cells_in_budget)
    random = generator(call.method.seed, Stream.MAP_CHECKED_CELLS)
    wanted = min(_SAMPLED_FOR_A_CHECKED_CELL * count, cells_in_budget)
    sample = pool_of_cells(call.covariates.sample(call.area, wanted, random))
    pools = in_batches(sample, call.models.batch_rows(draws=1))
    can_check_by_pool = tasks.on_pools(
        "Choosing cells to check", _can_be_checked, pools, call.witness
    )
    accepted_rows = np.flatnonzero(np.concatenate([[], *can_check_by_pool]))
    if not len(accepted_rows):  # as nearly all are blank or unchanged
        return call.stand_ins(count)
    return rows_of(sample, np.resize(accepted_rows, count))


def _can_be_checked(models: MappedModels, pool: Pool, witness: Pool) -> np.ndarray:
    """Tell which cells are predicted and, in a map of change, have changed."""
    predicted = Explainer(models, witness).predict(pool)
    if predicted.before is None:
        return ~predicted.is_blank
    has_changed = (predicted.now.on_attribution_scale != predicted.before.on_attribution_scale).any(
        axis=1
    )
    return has_changed & ~predicted.is_blank
