"""Attribute any cells against a background, by way of a few donors that stand for it.

A cell's value is the mean over the donors of Δ(cell, donor) + φ(donor), where Δ are the shares of
a pair and φ a point's own Shapley values. Shares change sign when a pair changes places, so the
donors' mean φ is minus the background's mean share against them. That is one *offset* for each
unit, found once from every background point.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from patchimp._core.arrays import digest
from patchimp._core.budgets import BATCH_BYTES
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.streams import Stream, generator
from patchimp._engine.checkpoint.fingerprint import (
    Fingerprint,
    column_digest,
    predictions_fingerprint,
)
from patchimp._inputs.parts import Part
from patchimp._inputs.pool import Pool
from patchimp._maps.error import CELLS_IN_A_CHECK, Check, random_orders
from patchimp._maps.models import MappedModels
from patchimp._maps.spanning import distances, spanning, traits
from patchimp._maps.tasks import ModelTasks, in_batches, rows_of
from patchimp._methods.scales import warn_of_certainty
from patchimp._methods.shapley.gradients import warn_of_gaps
from patchimp._metrics.scale import ANY_SCALE, on_unlike_scales
from patchimp._routes.validity import check_valid

_MOST_CANDIDATES = 1024  # for the donors
_PILOT_ROWS = 64
_PILOT_DRAWS = 2


@dataclass(frozen=True, eq=False)
class SharedDonors:
    """The `Attributor` for any model: every cell meets the same few donors."""

    donors: Pool
    orders: np.ndarray  # (donor, unit)
    donors_mean_values: np.ndarray | float = 0.0  # (unit, 1, output)

    @property
    def draws(self) -> int:
        return len(self.orders)

    @property
    def donor_labels(self) -> list[object]:
        return self.donors.labels.tolist()

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) Shapley values of a pool's rows, for the models' mean.

        They are the mean shares against the donors, plus the donors' own mean values.
        """
        return models.mean(self.shares(models, pool)) + self.donors_mean_values

    def shares(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return the (model, unit, row, output) mean shares of some rows against the donors."""
        donor_of_draw = np.arange(self.draws)[:, None].repeat(len(pool.rows), axis=1)
        pairs = pool.donated_by(self.donors.values, donor_of_draw)
        return models.shares_by_model(pairs, self.orders)


class FromTables:
    """The `Attributor` for models that are all linear, or exact sums of trees."""

    draws = 1  # as a cell costs less than one walk

    @property
    def donor_labels(self) -> list[object]:
        """The labels of the donors, of which exact values need none."""
        return []

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return the exact (unit, row, output) Shapley values, averaged over the models."""
        return models.exact_values(pool)


class Solution(NamedTuple):
    """A way to attribute cells, and what it makes of the background."""

    attributor: SharedDonors
    point_values: np.ndarray  # (unit, point, output), with a mean of 0 over the points
    model_totals: np.ndarray  # (model, point, output): the shares, summed over the units


@dataclass(frozen=True, eq=False)
class Background:
    """The points that every cell is compared with."""

    points: Pool
    outputs: np.ndarray  # (model, point, output): each model's own predictions
    mean_prediction: np.ndarray  # (output,), on the scale of the attributions
    candidates: Pool  # the points among which the donors are chosen
    distances: np.ndarray  # (candidate, candidate), mostly along the units that matter

    @classmethod
    def of(cls, points: Pool, covers: Mapping[str, Part], tasks: ModelTasks) -> "Background":
        """Predict the background's points, and find the distances between possible donors.

        The candidates for donors are a random sample of the points. ``tasks`` runs the models.
        """
        models, question = tasks.models, tasks.models.question
        pools = in_batches(points, models.batch_rows(draws=1))
        # (model, point, output)
        outputs = np.hstack(tasks.on_pools("Background", MappedModels.outputs, pools))
        for bound, of_model in zip(question.models, outputs, strict=True):
            check_valid(bound.outputs, of_model[None], points.labels)
        _check_one_scale(models, outputs)
        warn_of_certainty(question.models, list(outputs))
        mean_prediction = models.combine(outputs).on_attribution_scale.mean(axis=0)
        if models.is_exact:  # so it needs no donors
            return cls(points, outputs, mean_prediction, rows_of(points, slice(0)), np.empty(0))

        rows_by_label = np.argsort(points.labels)  # so that the store's order does not matter
        shuffled = generator(question.method.seed, Stream.MAP_CANDIDATES).permutation(rows_by_label)
        candidates = points.subset(shuffled[:_MOST_CANDIDATES])
        traits_of_units = traits(candidates.values, covers, question.units)
        candidate_distances = distances(traits_of_units, _rough_importance(candidates, tasks))
        return cls(points, outputs, mean_prediction, candidates, candidate_distances)

    def donors(self, draws: int, models: MappedModels) -> SharedDonors:
        """Choose so many candidates that span the background, as donors for every cell.

        ``distances`` is (candidate, candidate). The donors' own mean values are not yet known.
        """
        chosen = spanning(self.distances, draws, models.question.method.seed)  # (draw,) positions
        return SharedDonors(rows_of(self.candidates, chosen), models.orders(len(chosen)))

    def solve(self, draws: int, tasks: ModelTasks) -> Solution:
        """Choose so many donors, and find the Shapley values of them and of all the points.

        The points' values average 0, so the donors' mean values are minus the points' mean shares
        against them. ``model_totals`` are each model's shares summed over the units.
        """
        models = tasks.models
        donors = self.donors(draws, models)
        pools = in_batches(self.points, models.batch_rows(draws))
        answers = tasks.on_pools(f"Background, {donors.draws} draws", _mean_shares, pools, donors)
        shares = np.hstack([by_unit for by_unit, _ in answers])  # (unit, point, output)
        model_totals = np.hstack([by_model for _, by_model in answers])  # (model, point, output)
        donors_mean_values = -shares.mean(axis=1, keepdims=True)  # (unit, 1, output)
        attributor = replace(donors, donors_mean_values=donors_mean_values)
        return Solution(attributor, shares + donors_mean_values, model_totals)

    def checks(
        self,
        point_values: np.ndarray,
        draws: int,
        cells: Pool,
        models: MappedModels,
        estimate_count: int,
    ) -> list[Check]:
        """Pair some cells with random background points, to measure the error of ``draws``.

        Each cell gets ``estimate_count`` donors, and each pair gives one noisy estimate of its
        Shapley values. The (unit, point, output) ``point_values`` must have a mean of 0. They then
        add no bias however wrong they are. The better they are, the less noise an estimate has.
        """
        random = generator(models.question.method.seed, Stream.MAP_CHECKS, draws, estimate_count)
        rows_by_label = np.argsort(self.points.labels)
        checks = []
        for batch in in_batches(cells, min(CELLS_IN_A_CHECK, models.batch_rows(estimate_count))):
            # Each pair gets a draw of its own, unless the donors would then take too much memory.
            pair_count = estimate_count * len(batch.rows)
            draws_in_budget = max(BATCH_BYTES // models.row_bytes, estimate_count)
            drawn_rows = random.choice(rows_by_label, min(pair_count, draws_in_budget))
            # (estimate, cell) positions among the points
            donor_rows = np.resize(drawn_rows, (len(batch.rows), estimate_count)).T
            donors, donor_of_pair = np.unique(donor_rows, return_inverse=True)
            donor_of_pair = donor_of_pair.reshape(donor_rows.shape)
            pairs = batch.donated_by(rows_of(self.points, donors).values, donor_of_pair)
            orders = random_orders(estimate_count, models, random)
            checks.append(Check(batch, pairs, orders, point_values[:, donors]))
        return checks

    def fingerprint(self, models: MappedModels) -> Fingerprint:
        """Return digests of the points and their predictions, which a resumed run must match."""
        fingerprint: Fingerprint = {"background": digest([self.points.labels])}
        for runner, outputs in zip(models.runners, self.outputs, strict=True):
            fingerprint |= predictions_fingerprint(runner, outputs)
        for array_name, array in self.points.values.items():
            is_column = array.ndim == 1
            fingerprint[f"values/{array_name}"] = (
                column_digest(array) if is_column else digest([array])
            )
        return fingerprint

    def warn_of_gaps(self, solution: Solution, models: MappedModels) -> None:
        """Warn if shares that come from gradients do not add up to the points' predictions.

        ``solution.model_totals`` are the (model, point, output) shares summed over the units.
        """
        gaps = self.outputs - solution.model_totals  # (model, point, output)
        gaps -= gaps.mean(axis=1, keepdims=True)
        warn_of_gaps([bound.name for bound in models.question.models], gaps, self.outputs)


def _mean_shares(
    models: MappedModels, pool: Pool, donors: SharedDonors
) -> tuple[np.ndarray, np.ndarray]:
    """Return some points' shares against the donors, by unit and by model.

    The first is the models' mean, as (unit, row, output). The second is the sum over the units, as
    (model, row, output).
    """
    shares = donors.shares(models, pool)  # (model, unit, row, output)
    return models.mean(shares), shares.sum(axis=1)


def _rough_importance(candidates: Pool, tasks: ModelTasks) -> np.ndarray:
    """Return how much each unit matters, from 0.01 to about 1, judged by a few pairs."""
    pilot = rows_of(candidates, slice(_PILOT_ROWS))
    batches = in_batches(pilot, tasks.models.batch_rows(_PILOT_DRAWS))
    pools = [Pool.among(batch.values, batch.rows, batch.labels, _PILOT_DRAWS) for batch in batches]
    squares = np.sum(tasks.on_pools("Choosing donors", _squared_shares, pools), axis=0)
    # Rounded, so that another machine's rounding does not choose other donors.
    return np.round(np.sqrt(squares / (squares.max() or 1)), 2) + 0.01


def _squared_shares(models: MappedModels, pool: Pool) -> np.ndarray:
    """Return each unit's sum of squared shares, over the models and a pool's pairs."""
    question, orders = models.question, models.orders(_PILOT_DRAWS)
    squares = np.zeros(len(question.units))
    for model in range(len(question.models)):
        shares = models.pair_shares(model, pool, orders)  # (draw, unit, row, output)
        squares += np.square(shares, dtype=float).sum(axis=(0, 2, 3))
    return squares


def _check_one_scale(models: MappedModels, outputs: np.ndarray) -> None:
    """Refuse models whose (model, point, output) predictions are plainly in different units."""
    bound_models = models.question.models
    may_differ = bound_models[0].scale.name in ANY_SCALE
    if may_differ and on_unlike_scales(outputs, models.weights or 1):
        raise PatchimpError(
            f"The outputs of {listing(bound.name for bound in bound_models)} are on different "
            "scales, so their mean would follow only the widest. Map them apart, or put their "
            "outputs on one scale."
        )
