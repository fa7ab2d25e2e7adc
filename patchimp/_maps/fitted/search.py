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
from patchimp._maps.fitted.stages import FEWEST_DRAWS, FEWEST_SAMPLED_CELLS, Costs, Stage
from patchimp._maps.fitted.verdict import Verdict
from patchimp._maps.models import MappedModels
from patchimp._maps.plan import MapCall
from patchimp._maps.refusals import Sieve
from patchimp._maps.tasks import ModelTasks, in_batches, pool_of_cells, rows_of
from patchimp._models.adapters.tensors import NetworkAdapter
from patchimp._routes.gradients.trial import try_gradients_at_rows

logger = logging.getLogger("patchimp")

_FEWEST_USABLE_CELLS = FEWEST_SAMPLED_CELLS // 2
# Cells beyond reach have the largest values, so they get about twice the draws that most maps need.
_FAR_DRAWS, _FAR_DRAWS_ERROR = 16, 0.1


def costs_of(call: MapCall) -> Costs:
    """Return the sizes that decide what fitting a formula would cost for this map."""
    return Costs.of(call.models, call.area.count_in_mask(), len(call.background_points.rows))


def with_gradients(call: MapCall) -> MapCall:
    """Return the call with models that give their gradients, if fitted values are worth trying.

    Those are Shapley values from a formula. It is left to us if the user chose no draws and no
    other estimator, and allows shortcuts.
    """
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
        """Sample the map's cells that are to be labelled, or raise if too few can be mapped.

        ``costs`` says how many are affordable. The centres are each model's mean patch and
        gradient.
        """
        self._background, self._tasks, self._costs = background, tasks, costs
        self._models, self._witness, self._goal = call.models, call.witness, call.method.error
        random = generator(call.method.seed, Stream.MAP_LABELLED_CELLS)
        sample = pool_of_cells(call.covariates.sample(call.area, costs.sampled_cells, random))
        if len(sample.rows) < FEWEST_SAMPLED_CELLS:
            raise _CannotFitError
        self._labels = Labels.none(sample, background.points, call.models)
        self._centres = centres_of(background, tasks)

    def attempt(self, stage: Stage) -> tuple[FittedValues, Verdict]:
        """Fit a formula to one stage's clues, and return it with a verdict on its error.

        Each sampled cell gets ever more labels, until the verdict is sure or they are too dear. The
        probe finds the clues, and ``centred_prediction`` is a prediction less the background's.
        """
        probe = Probe.of(stage, self._centres, self._background, self._models)
        cells = self._labels.cells
        point_clues, cell_clues = (
            self._clues(probe, self._background.points),
            self._clues(probe, cells),
        )
        if np.isnan(point_clues.centred_prediction).any():
            raise _CannotFitError
        has_clues = np.isfinite(cell_clues.centred_prediction).all(axis=1)
        draws, most_draws = FEWEST_DRAWS, self._costs.labels(stage) // len(cells.rows)
        while True:
            labels = self._labels = self._labels.with_draws(draws, self._witness, self._tasks)
            is_usable = labels.is_known & has_clues
            if is_usable.sum() < _FEWEST_USABLE_CELLS:
                raise _CannotFitError
            pairs = LabelledPairs(cell_clues, point_clues, labels.shares, labels.donors)
            pairs = pairs.of_cells(is_usable)
            attributor = self._fit(probe, pairs)
            verdict = self._judge(attributor, pairs, np.flatnonzero(is_usable))
            if verdict.is_settled(self._goal) or labels.draws >= most_draws:
                return attributor, verdict
            draws = min(2 * labels.draws, most_draws)

    def _fit(self, probe: Probe, pairs: LabelledPairs) -> FittedValues:
        """Fit the formulas to the labelled cells, and set limits on where they are trusted.

        ``reach`` limits the size of the clues, and ``most_left_over`` the unexplained prediction.
        Cells beyond either will take swaps. ``probe`` finds the clues of other cells.
        """
        reach = Reach.of(pairs.cells, bool(self._models.question.by_target))
        near_pairs = pairs.of_cells(reach.holds(pairs.cells))
        formulas, point_values = near_pairs.fit()
        most_left_over = most_left_over_of(formulas, near_pairs.cells, reach)
        far_donors = self._far_donors(probe.stage, point_values)
        return FittedValues(probe, formulas, reach, most_left_over, far_donors)

    def _far_donors(self, stage: Stage, point_values: np.ndarray) -> SharedDonors:
        """Choose the donors for the cells at which the formula is not trusted.

        Their offsets are their own mean among the rough (unit, point, output) ``point_values``. A
        smaller goal for the error takes more of them, and so does a stage that has draws itself.
        """
        wanted_draws = _FAR_DRAWS * (_FAR_DRAWS_ERROR / self._goal) ** 2
        draws = ceil(np.clip(wanted_draws, _FAR_DRAWS + 3 * stage.draws, DRAWS_TO_TRY[-1]))
        chosen = self._background.donors(draws, self._models)
        positions = pd.Index(self._background.points.labels).get_indexer(chosen.donors.labels)
        return replace(
            chosen, donors_mean_values=point_values[:, positions].mean(axis=1, keepdims=True)
        )

    def _judge(self, attributor: FittedValues, pairs: LabelledPairs, rows: np.ndarray) -> Verdict:
        """Measure the error of cross-validated values, or of swaps where the map takes those.

        That is at far cells, whose clues are beyond the formula's ``reach``. ``rows`` are the
        positions of the labelled ``pairs``' cells in the sample.
        """
        values, estimates = pairs.held_out(may_fit=attributor.reach.holds(pairs.cells))
        _, is_far = attributor.by_formulas(pairs.cells)
        if is_far.any():
            pools = in_batches(rows_of(self._labels.cells, rows[is_far]), batch_rows=1)
            shared = attributor, self._witness
            values[:, is_far] = np.hstack(self._tasks.on_pools("Far cells", _swaps, pools, *shared))
        is_known = np.isfinite(values).all(axis=(0, 2))
        return Verdict.of(values[:, is_known], estimates[:, :, is_known], self._models.question)

    def _clues(self, probe: Probe, rows: Pool) -> Clues:
        """Have ``probe`` find some rows' clues and centred predictions, in tasks."""
        pools = in_batches(rows, self._models.batch_rows(1 + probe.stage.draws))
        answers = self._tasks.on_pools(
            f"Fitting {probe.stage}", _clues, pools, probe, self._witness
        )
        by_unit, centred_prediction = zip(*answers, strict=True)
        return Clues(np.concatenate(by_unit, axis=2), np.concatenate(centred_prediction))


def _swaps(
    models: MappedModels, cells: Pool, attributor: FittedValues, witness: Pool
) -> np.ndarray:
    """Return the (unit, row, output) values of cells by swaps, or NaN for those refused."""
    blanks = np.full((len(models.question.units), len(cells.rows), models.question.width), np.nan)
    return Sieve(partial(attributor.by_swaps, models), witness).fill(blanks, cells)


def _clues(models: MappedModels, pool: Pool, probe: Probe, witness: Pool) -> Clues:
    """Return a pool's clues. A row that a model refuses is NaN in its distance from the mean."""
    question = models.question
    predicted = Explainer(models, witness).predict(pool).now.on_attribution_scale
    shape = probe.stage.clues, len(question.units), len(pool.rows), question.width
    sieve = Sieve(partial(probe.by_unit, models), witness)
    by_unit = sieve.fill(np.full(shape, np.nan, np.float32), pool)
    predicted[np.isnan(by_unit[0, 0])] = np.nan
    return Clues(by_unit, predicted - probe.mean_prediction)
