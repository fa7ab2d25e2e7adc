"""Find the clues of any rows: what the models' gradients, and a few swaps, say of each unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._maps.background import Background, SharedDonors
from patchimp._maps.fitted.stages import GRADIENT_DONORS, Stage
from patchimp._maps.models import MappedModels
from patchimp._maps.tasks import ModelTasks, in_batches, rows_of
from patchimp._report.ensembles import mean_of_models

_POINTS_FOR_THE_MEAN_GRADIENT = 256
LINEAR, HALFWAY = 0, 1  # the clues that every stage has

Arguments: TypeAlias = Sequence[np.ndarray]  # each of a model's, as (row, ...)


class Clues(NamedTuple):
    """All that a formula is told of some rows."""

    by_unit: np.ndarray  # (clue, unit, row, output)
    centred_prediction: np.ndarray  # (row, output): the prediction less the background's mean

    def of_rows(self, rows: np.ndarray) -> "Clues":
        """Return the (clue, unit, row, output) clues and the centred predictions of some rows."""
        return Clues(self.by_unit[:, :, rows], self.centred_prediction[rows])


class Centre(NamedTuple):
    """The middle of the background, as one model sees it."""

    mean_patch: Arguments  # the mean of each argument, as one row
    mean_gradient: Sequence[Arguments]  # the mean for each output, likewise


@dataclass(frozen=True, eq=False)
class Probe:
    """Finds the clues of one stage."""

    stage: Stage
    centres: Sequence[Centre]  # by model
    mean_prediction: np.ndarray  # (output,)
    gradient_donors: Pool
    swap_donors: SharedDonors | None

    @classmethod
    def of(
        cls, stage: Stage, centres: Sequence[Centre], background: Background, models: MappedModels
    ) -> "Probe":
        """Prepare to find a stage's clues, choosing any donors for its gradients and its swaps.

        ``centres`` has each model's mean patch and mean gradient over the background.
        """
        gradient_donors = background.donors(GRADIENT_DONORS, models).donors
        swap_donors = background.donors(stage.draws, models) if stage.draws else None
        return cls(stage, centres, background.mean_prediction, gradient_donors, swap_donors)

    def clues(self, models: MappedModels, pool: Pool) -> Clues:
        """Return a pool's clues and its centred predictions, both for the models' mean."""
        centred_prediction = models.mean(models.outputs(pool)) - self.mean_prediction
        return Clues(self.by_unit(models, pool), centred_prediction)

    def by_unit(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return a pool's (clue, unit, row, output) clues, for the models' mean.

        If the stage has ``swap_donors``, the shares against them are the last clue.
        """
        by_model = (self._gradient_clues(models, model, pool) for model in range(len(self.centres)))
        clues = mean_of_models(by_model, models.weights)
        if self.swap_donors is None:
            return clues
        return np.concatenate([clues, self.swap_donors.attribute(models, pool)[None]])

    def _gradient_clues(self, models: MappedModels, model: int, pool: Pool) -> np.ndarray:
        """Return the (clue, unit, row, output) clues that one model's gradients give.

        ``centre`` is its mean patch and mean gradient over the background. The first clue uses that
        gradient, and the second the gradient halfway from that patch to the cell. Later stages add
        the gradient at the cell, and then the mean clue halfway to each of a few donors.
        """
        differentiator, centre = models.differentiators[model], self.centres[model]
        donors = []  # as the model's arguments, each (donor, ...)
        if self.stage.has_donors:
            donors = _filled(_arguments(models, model, self.gradient_donors), centre.mean_patch)

        def shares_at(place: float, cells: Arguments, start: Arguments) -> np.ndarray:
            """Return each unit's distance from ``start`` times the gradient at one place.

            ``place`` runs from 0 at that one row to 1 at the cells.
            """
            distances = [
                of_cells - of_start for of_cells, of_start in zip(cells, start, strict=True)
            ]
            between = [
                of_start + place * distance
                for of_start, distance in zip(start, distances, strict=True)
            ]
            return differentiator.shares(distances, differentiator.gradients_at(between))

        arguments, clues_by_batch = _arguments(models, model, pool), []
        for rows in differentiator.batches(len(pool.rows)):
            cells = _filled([argument[rows] for argument in arguments], centre.mean_patch)
            from_centre = [
                of_cells - mean for of_cells, mean in zip(cells, centre.mean_patch, strict=True)
            ]
            clues = [differentiator.shares(from_centre, centre.mean_gradient)]
            clues.append(shares_at(0.5, cells, centre.mean_patch))
            if self.stage.gradients > 1:
                clues.append(shares_at(1.0, cells, centre.mean_patch))
            if donors:
                by_donor = [shares_at(0.5, cells, donor) for donor in _row_by_row(donors)]
                clues.append(np.mean(by_donor, axis=0))
            clues_by_batch.append(clues)
            pool.tick(0)
        # Where a gradient is not finite, as for the root of 0, the other clues must serve.
        return np.nan_to_num(np.concatenate(clues_by_batch, axis=2), posinf=0, neginf=0)


def _arguments(models: MappedModels, model: int, pool: Pool) -> Arguments:
    """Return a pool as the float32 arguments of the model with this number."""
    feed = models.question.models[model].inputs.feed(pool)
    return [np.asarray(argument, np.float32) for argument in feed.arguments]


def _filled(arguments: Arguments, means: Arguments) -> list[np.ndarray]:
    """Put the mean into any gaps of a model's arguments, as a gap has no gradient."""
    filled = []
    for argument, mean in zip(arguments, means, strict=True):
        is_known = np.isfinite(argument)
        filled.append(argument if is_known.all() else np.where(is_known, argument, mean))
    return filled


def _row_by_row(arguments: Arguments) -> list[Arguments]:
    """Split a model's arguments into the arguments of each single row."""
    return [[argument[[row]] for argument in arguments] for row in range(len(arguments[0]))]


def centres_of(background: Background, tasks: ModelTasks) -> list[Centre]:
    """Return each model's mean arguments and mean gradient over the background."""
    batch_rows = tasks.models.batch_rows(draws=1)
    point_pools = in_batches(background.points, batch_rows)
    sample = rows_of(background.candidates, slice(_POINTS_FOR_THE_MEAN_GRADIENT))
    centres = []
    for model in range(len(tasks.models.runners)):
        sums = _added(tasks.on_pools("Mean patch", _sums_and_counts, point_pools, model))
        mean_patch = [(total / np.maximum(count, 1)).astype(np.float32) for total, count in sums]
        pools = in_batches(sample, batch_rows)
        sums = _added(tasks.on_pools("Mean gradient", _sums_of_gradients, pools, model, mean_patch))
        by_argument = [total / len(sample.rows) for total in sums]
        centres.append(Centre(mean_patch, list(zip(*by_argument, strict=True))))
    return centres


def _added(answers: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Add up several lists, which each have one array for each of a model's arguments."""
    return [np.sum(of_argument, axis=0) for of_argument in zip(*answers, strict=True)]


def _sums_and_counts(models: MappedModels, pool: Pool, model: int) -> list[np.ndarray]:
    """Return, for each argument, the sum and the count of its known values, as (2, 1, ...)."""
    totals = []
    for argument in _arguments(models, model, pool):
        is_known = np.isfinite(argument)
        total = argument.sum(axis=0, dtype=float, keepdims=True, where=is_known)
        totals.append(np.stack([total, is_known.sum(axis=0, keepdims=True)]))
    return totals


def _sums_of_gradients(
    models: MappedModels, pool: Pool, model: int, mean_patch: Arguments
) -> list[np.ndarray]:
    """Return, for each argument, the (output, 1, ...) sum of the rows' gradients."""
    differentiator = models.differentiators[model]
    arguments, sums_by_batch = _filled(_arguments(models, model, pool), mean_patch), []
    for rows in differentiator.batches(len(pool.rows)):
        by_output = differentiator.gradients_at([argument[rows] for argument in arguments])
        by_argument = [np.array(gradients) for gradients in zip(*by_output, strict=True)]
        finite = [np.nan_to_num(gradients, posinf=0, neginf=0) for gradients in by_argument]
        sums_by_batch.append([gradients.sum(axis=1, keepdims=True) for gradients in finite])
    return _added(sums_by_batch)
