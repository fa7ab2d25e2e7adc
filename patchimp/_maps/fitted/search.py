"""Go through the stages, until fitted values meet a map's goal."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np
import pandas as pd

from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool
from patchimp._maps.background import Background, SharedDonors
from patchimp._maps.error import DRAWS_TO_TRY, MapError
from patchimp._maps.explainer import Explainer
from patchimp._maps.fitted.attributor import FittedValues, Reach, most_left_over_of
from patchimp._maps.fitted.clues import Clues, Probe, centres_of
from patchimp._maps.fitted.formula import LabelledPairs
from patchimp._maps.fitted.labels import Labels
from patchimp._maps.fitted.stages import FEWEST_SAMPLED_CELLS, Costs, Stage
from patchimp._maps.fitted.verdict import Verdict
from patchimp._maps.models import MappedModels
from patchimp._maps.plan import MapCall
from patchimp._maps.refusals import Sieve
from patchimp._maps.tasks import ModelTasks, in_batches, pool_of_cells, rows_of
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.gradients.trial import try_gradients_at_rows

logger = logging.getLogger("patchimp")

_FEWEST_USABLE_CELLS = FEWEST_SAMPLED_CELLS // 6  # of those to fit, and of those to judge
_FEWEST_ESTIMATES = 2  # of a cell that is judged
_JUDGING_FOR_A_LABEL = 4  # the most walks for judging a stage, for each that it is fitted to
# Cells beyond reach have the largest values, so they get about twice the draws that most maps need.
_FAR_DRAWS, _FAR_DRAWS_ERROR = 16, 0.1


def costs_of(call: MapCall) -> Costs:
    return Costs.of(call.models, call.area.count_in_mask(), len(call.points.rows))


def with_gradients(call: MapCall) -> MapCall:
    """Return the call with models that give their gradients, if fitted values are worth trying."""
    method, models = call.method, call.models
    is_left_to_us = method.draws is None and method.estimator == "swaps"
    is_left_to_us &= bool(models.question.study.accelerate)
    if not is_left_to_us or call.covariates.past is not None:
        return call
    if not isinstance(models.runners[0].bound.adapter, NetworkAdapter) or not costs_of(call).stages:
        return call
    try:
        differentiators = [try_gradients_at_rows(runner) for runner in models.runners]
    except Exception as reason:  # swaps need no gradients, whatever is wrong with them
        logger.info("The map takes swaps, as it has no gradients: %s", reason)
        return call
    return replace(call, models=replace(models, differentiators=differentiators))


class _CannotFitError(Exception):
    """Most of a sample's cells are blank, or the models refuse to give labels or clues."""


def fit_within_error(
    call: MapCall, background: Background, tasks: ModelTasks, costs: Costs | None = None
) -> tuple[FittedValues, MapError] | None:
    """Return the cheapest fitted values that meet the goal, with their error; or None."""
    if not call.models.differentiators:
        return None
    costs = costs or costs_of(call)
    with suppress(_CannotFitError):
        search = _Search(call, background, tasks, costs)
        for stage in costs.stages:
            attributor, verdict = search.attempt(stage)
            logger.info("Values fitted to %s are %.1f%% off.", stage, 100 * verdict.error.relative)
            if verdict.meets(call.method.error):
                return attributor, verdict.error
    return None


class _Search:
    """Keeps the labels from one stage for the next."""

    def __init__(
        self, call: MapCall, background: Background, tasks: ModelTasks, costs: Costs
    ) -> None:
        self._background, self._tasks, self._costs = background, tasks, costs
        self._models, self._witness, self._goal = call.models, call.witness, call.method.error
        random = generator(call.method.seed, Stream.MAP_LABELLED_CELLS)
        sample = pool_of_cells(call.covariates.sample(call.area, costs.sampled_cells, random))
        if len(sample.rows) < FEWEST_SAMPLED_CELLS:
            raise _CannotFitError
        third = len(sample.rows) // 3
        to_fit, to_judge = rows_of(sample, slice(third, None)), rows_of(sample, slice(third))
        self._to_fit = Labels.none(to_fit, background.points, Stream.MAP_LABELS, call.models)
        self._to_judge = Labels.none(
            to_judge, background.points, Stream.MAP_JUDGED_LABELS, call.models
        )
        self._centres = centres_of(background, tasks)

    def attempt(self, stage: Stage) -> tuple[FittedValues, Verdict]:
        """Fit the values of one stage, and judge them."""
        probe = Probe.of(stage, self._centres, self._background, self._models)
        label_count = self._costs.labels(stage)
        draws = round(label_count / len(self._to_fit.cells.rows)) or 1
        self._to_fit = self._to_fit.with_draws(draws, self._witness, self._tasks)
        attributor, point_values = self._fit(probe)
        return attributor, self._judge(attributor, point_values, label_count)

    def _fit(self, probe: Probe) -> tuple[FittedValues, np.ndarray]:
        """Return fitted values, and rough (unit, point, output) ones for the background."""
        background, labels = self._background, self._to_fit
        of_points, of_cells = (
            self._clues(probe, background.points),
            self._clues(probe, labels.cells),
        )
        if np.isnan(of_points.from_mean).any():
            raise _CannotFitError
        is_usable = _enough(labels.is_known & np.isfinite(of_cells.from_mean).all(axis=1))
        reach = Reach.of(of_cells.of_rows(is_usable), bool(self._models.question.by_target))
        is_usable &= reach.holds(of_cells)
        shares, donors = labels.shares[:, :, is_usable], labels.donors[:, is_usable]
        pairs = LabelledPairs(of_cells.of_rows(is_usable), of_points, shares, donors)
        formulas, point_values = pairs.fit()
        most_left_over = most_left_over_of(formulas, pairs.cells, reach)
        far_donors = self._far_donors(point_values)
        return FittedValues(probe, formulas, reach, most_left_over, far_donors), point_values

    def _far_donors(self, point_values: np.ndarray) -> SharedDonors:
        """Choose the donors for cells beyond reach, whose offsets are their own rough values."""
        wanted = _FAR_DRAWS * (_FAR_DRAWS_ERROR / self._goal) ** 2
        draws = ceil(np.clip(wanted, _FAR_DRAWS, DRAWS_TO_TRY[-1]))
        chosen = self._background.donors(draws, self._models)
        positions = pd.Index(self._background.points.labels).get_indexer(chosen.donors.labels)
        return replace(chosen, offsets=point_values[:, positions].mean(axis=1, keepdims=True))

    def _judge(
        self, attributor: FittedValues, point_values: np.ndarray, label_count: int
    ) -> Verdict:
        """Double the labels of the other cells until the verdict is settled, or too dear."""
        pools = in_batches(self._to_judge.cells, self._models.batch_rows(attributor.draws))
        shared = attributor, self._witness
        values = np.hstack(self._tasks.on_pools("Measuring the error", _attribute, pools, *shared))
        draws = max(label_count // len(self._to_judge.cells.rows), _FEWEST_ESTIMATES)
        while True:
            labels = self._to_judge = self._to_judge.with_draws(draws, self._witness, self._tasks)
            is_usable = _enough(labels.is_known & np.isfinite(values).all(axis=(0, 2)))
            estimates = labels.estimates(point_values)[:, :, is_usable]
            verdict = Verdict.of(values[:, is_usable], estimates, self._models.question)
            can_double = 2 * labels.donors.size <= _JUDGING_FOR_A_LABEL * label_count
            if verdict.is_settled(self._goal) or not can_double:
                return verdict
            draws = 2 * labels.draws

    def _clues(self, probe: Probe, rows: Pool) -> Clues:
        pools = in_batches(rows, self._models.batch_rows(1 + probe.stage.draws))
        answers = self._tasks.on_pools(
            f"Fitting {probe.stage}", _clues, pools, probe, self._witness
        )
        by_unit, from_mean = zip(*answers, strict=True)
        return Clues(np.concatenate(by_unit, axis=2), np.concatenate(from_mean))


def _enough(is_usable: np.ndarray) -> np.ndarray:
    """Return a mask of cells, unless it has too few."""
    if is_usable.sum() < _FEWEST_USABLE_CELLS:
        raise _CannotFitError
    return is_usable


def _attribute(
    models: MappedModels, cells: Pool, attributor: FittedValues, witness: Pool
) -> np.ndarray:
    return Explainer(models, witness).explain(cells, attributor).attribution


def _clues(models: MappedModels, pool: Pool, probe: Probe, witness: Pool) -> Clues:
    """Return a pool's clues. A row that a model refuses is NaN in its distance from the mean."""
    question = models.question
    predicted = Explainer(models, witness).predict(pool).now.on_scale
    shape = probe.stage.clues, len(question.units), len(pool.rows), question.width
    sieve = Sieve(partial(probe.by_unit, models), witness)
    by_unit = sieve.fill(np.full(shape, np.nan, np.float32), pool)
    predicted[np.isnan(by_unit[0, 0])] = np.nan
    return Clues(by_unit, predicted - probe.mean_prediction)
