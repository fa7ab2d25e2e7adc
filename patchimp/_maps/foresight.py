"""Foresee how a map will attribute its cells, without reading the rasters through."""

from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchimp._core.scheduler import Scheduler
from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool
from patchimp._maps.background import Background, FromTables, SharedDonors
from patchimp._maps.change import AmongAllUnits, FromThePast, of_changed_features
from patchimp._maps.covariates import past_of
from patchimp._maps.cut_trees import FromCutTrees, cut_within_error, may_leave_out_remainders
from patchimp._maps.error import CHECKED_CELLS, DRAWS_TO_TRY, draws_to_meet_goal, measure_error
from patchimp._maps.explainer import Attributor
from patchimp._maps.fitted import ForeseenFit, foreseen_fit
from patchimp._maps.plan import MapCall
from patchimp._maps.preparing import cells_to_check, draws_against_background
from patchimp._maps.tasks import ModelTasks, model_tasks, pool_of_cells, rows_of

_PILOT_POINTS = 256  # of the background
CELLS_IN_A_PILOT = _PILOT_POINTS + 3 * CHECKED_CELLS  # about as many as `foreseen_draws` costs


class Rehearsal(NamedTuple):
    """Something to time, which costs as much for each cell as the map will."""

    attributor: Attributor
    cells: Pool
    predictions: int  # that each model makes for a cell


def first_draws(call: MapCall) -> int:
    """Return the draws that the user gave, or else the fewest that the map may take."""
    if call.covariates.past is not None:
        return call.method.draws or DRAWS_TO_TRY[0]
    return call.method.draws or draws_against_background(call.models)[0]


def foreseen_draws(call: MapCall, scheduler: Scheduler) -> int:
    """Return about as many draws as the map will take, from its error with a small background.

    The background's solution is some donors, with the points' Shapley values against them.
    """
    models, draws = call.models, first_draws(call)
    if call.method.draws or models.is_exact or call.covariates.past is not None:
        return draws
    with model_tasks(models, scheduler) as tasks:
        covers, cells = call.covariates.covers, cells_to_check(call, tasks)
        if may_leave_out_remainders(call):  # whose tables hold the whole background
            whole_background = Background.of(call.background_points, covers, tasks)
            if cut_within_error(call, whole_background, cells, tasks):
                return FromCutTrees.draws
        background = _small_background(call, tasks)
        solution = background.solve(draws, tasks)
        make_checks = partial(background.checks, solution.point_values, draws, cells, models)
        error = measure_error(solution.attributor, make_checks, call.witness, tasks)
    return draws_to_meet_goal(call.method, error, draws, draws_against_background(models))


def fit_in_prospect(call: MapCall, scheduler: Scheduler, with_pilot: bool) -> ForeseenFit | None:
    """Foresee the formula that would be fitted to a network's gradients to give the values.

    Return None if the map will take swaps. ``with_pilot`` allows a small trial of the fit. The
    models have ``differentiators``, which give gradients, only if a formula may be fitted.
    """
    if not call.models.differentiators:
        return None
    with model_tasks(call.models, scheduler) as tasks:
        return foreseen_fit(call, _small_background(call, tasks), tasks, with_pilot)


def _small_background(call: MapCall, tasks: ModelTasks) -> Background:
    """Return a background of a few hundred of the call's points, which is quick to solve."""
    random = generator(call.method.seed, Stream.MAP_BACKGROUND)
    points = rows_of(
        call.background_points, random.permutation(len(call.background_points.rows))[:_PILOT_POINTS]
    )
    return Background.of(points, call.covariates.covers, tasks)


def rehearsal(call: MapCall, draws: int) -> Rehearsal:
    """Return something to time: a stand-in for the map's attributor, and cells to try it on.

    With them goes the number of predictions that a cell takes with so many draws.
    """
    models = call.models
    if call.covariates.past is not None:
        return _rehearsal_of_change(call, draws)
    attributor: Attributor = SharedDonors(call.stand_ins(draws), models.orders(draws))
    if models.is_exact:
        attributor = FromTables()
    elif draws == FromCutTrees.draws:  # which are fewer than any donors
        attributor = FromCutTrees(mean_prediction=np.zeros(models.question.width))
    return Rehearsal(attributor, call.background_points, models.predictions_for_a_row(draws))


def _rehearsal_of_change(call: MapCall, draws: int) -> Rehearsal:
    """Return an attributor of change to time, a sample of the map's cells, and a cell's cost.

    Its units are the features that have changed in that sample. The cost is in predictions.
    """
    random = generator(call.method.seed, Stream.MAP_CHECKED_CELLS)
    count = min(CHECKED_CELLS, call.covariates.cells_per_batch)
    cells = pool_of_cells(call.covariates.sample(call.area, count, random))
    if not len(cells.rows):
        cells = call.stand_ins(count)
    changed_models = of_changed_features(call.models, call.method, _changed_channels(call, cells))
    attributor = FromThePast.of(changed_models, draws)
    return Rehearsal(
        AmongAllUnits(attributor, changed_models), cells, attributor.predictions(changed_models)
    )


def _changed_channels(call: MapCall, cells: Pool) -> list[str]:
    """Name the channels in which any of some cells differs from its past."""
    channels: list[str] = []
    for array_name, past in past_of(cells.values).items():
        present, cover = cells.values[array_name], call.covariates.covers[array_name]
        if cover.is_column:
            differs = [not pd.Series(past).equals(pd.Series(present))]
        else:
            is_same = (past == present) | (np.isnan(past) & np.isnan(present))
            differs = ~is_same.all(axis=(0, 2, 3))
        channels += compress(cover.channels, differs)
    return channels
