"""Share out each cell's change among the layers that changed.

A cell's one donor is its own past, so there is no background. The models are explained anew with
only the changed features as units, and so a layer that stayed the same costs nothing.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from math import comb
from typing import cast

import numpy as np

from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Features
from patchimp._maps.covariates import past_of, present_of
from patchimp._maps.error import CELLS_IN_A_CHECK, Check, random_orders
from patchimp._maps.models import MappedModels
from patchimp._maps.tasks import in_batches
from patchimp._methods import Shapley
from patchimp._methods.shapley.attribution import Attribution
from patchimp._methods.shapley.pairs import every_coalition

_ALWAYS_ENUMERATED = 5  # units
_DATE_IN_TEXT = re.compile(r"\d{4}([-.T: \d]*)")


def is_date(before: object, time: object) -> bool:
    """Tell whether ``before`` is a date, and not rasters. A folder too may be called 2020.

    >>> is_date(1990, time=None), is_date("1990-06", time=2020), is_date("1990", time=None)
    (True, True, False)
    """
    if isinstance(before, str):
        return time is not None and _DATE_IN_TEXT.fullmatch(before) is not None
    is_number = isinstance(before, int | float | np.number | np.datetime64)
    return is_number or hasattr(type(before), "year")


def of_changed_features(
    models: MappedModels, method: Shapley, changed_channels: Collection[str]
) -> MappedModels:
    """Return the same models, with only the features that have a changed channel as units.

    ``other_features`` are those that are swapped but not reported.
    """
    study = models.question.study

    def changed(features: Features) -> Features:
        """Keep the features that have any changed channel."""
        return {
            name: channels
            for name, channels in features.items()
            if not set(channels).isdisjoint(changed_channels)
        }

    first_feature = dict([next(iter(study.features.items()))])  # as a question needs one
    narrow_study = replace(
        study,
        features=changed(study.features) or first_feature,
        other_features=changed(study.other_features),
    )
    question = cast(Attribution, method.question(narrow_study))
    return replace(models, question=question, runners=question.runners)


@dataclass(frozen=True, eq=False)
class FromThePast:
    """The `Attributor` that leads from each cell's past to its present."""

    orders: np.ndarray  # (draw, unit)
    is_enumerated: bool  # if so, every coalition is predicted, and the orders are not walked

    @classmethod
    def of(cls, models: MappedModels, draws: int) -> "FromThePast":
        """Choose so many orders to walk, or to predict every coalition if that is cheap."""
        unit_count = len(models.question.units)
        are_few = unit_count <= _ALWAYS_ENUMERATED
        is_no_dearer = 2**unit_count <= models.predictions_for_a_row(draws)
        can_swap = models.question.method.estimator == "swaps"
        return cls(models.orders(draws), can_swap and (are_few or is_no_dearer))

    @property
    def draws(self) -> int:
        return len(self.orders)

    def predictions(self, models: MappedModels) -> int:
        """Return how many predictions each model makes for one cell."""
        if self.is_enumerated:
            return 2 ** len(models.question.units)
        return models.predictions_for_a_row(self.draws)

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) shares of the rows' change, for the models' mean."""
        by_model = [self._shares(models, model, pool) for model in range(len(models.runners))]
        return models.mean(np.array(by_model, float))

    def _shares(self, models: MappedModels, model: int, pool: Pool) -> np.ndarray:
        """Return one model's (unit, row, output) shares of the change."""
        runner, pairs = models.runners[model], paired_with_past(pool, draws=1)
        exact_shares = runner.exact_shares(pairs)  # (draw, unit, row, output), or None
        if exact_shares is not None:
            return exact_shares[0]
        if self.is_enumerated:
            return _shapley_values(every_coalition(runner, pairs)[:, 0])
        shares = models.pair_shares(model, paired_with_past(pool, self.draws), self.orders)
        return shares.mean(axis=0, dtype=float)

    def checks(self, cells: Pool, models: MappedModels, estimate_count: int) -> list[Check]:
        """Pair some cells with their past in fresh random orders, to measure the map's error.

        Each of the ``estimate_count`` orders gives one noisy estimate of a cell's values.
        """
        random = generator(
            models.question.method.seed, Stream.MAP_CHECKS, self.draws, estimate_count
        )
        checks = []
        for batch in in_batches(cells, min(CELLS_IN_A_CHECK, models.batch_rows(estimate_count))):
            orders = random_orders(estimate_count, models, random)
            checks.append(Check(batch, paired_with_past(batch, estimate_count), orders))
        return checks


@dataclass(frozen=True, eq=False)
class AmongAllUnits:
    """The `Attributor` that puts the changed units' values among zeros for all the others."""

    attributor: FromThePast
    changed_models: MappedModels  # whose units are the changed ones

    @property
    def draws(self) -> int:
        return self.attributor.draws

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return (unit, row, output) shares of change, with 0 for the unchanged units.

        ``changed_models`` is the same models with only the changed features as units.
        """
        return self.widened(self.attributor.attribute(self.changed_models, pool), models)

    def widened(self, of_changed: np.ndarray, models: MappedModels) -> np.ndarray:
        """Turn (changed unit, ...) values into (unit, ...), with 0 for the unchanged units.

        ``changed_models`` is the same models with only the changed features as units.
        ``of_changed`` may lack the last units, which are not reported.
        """
        units = models.question.units
        changed_units = self.changed_models.question.units[: len(of_changed)]
        values = np.zeros((len(units), *of_changed.shape[1:]))
        values[[units.index(unit) for unit in changed_units]] = of_changed
        return values


def has_exact_shares(models: MappedModels, cells: Pool) -> bool:
    """Tell whether every model's shortcut gives some cells' shares of change without walking."""
    pairs = paired_with_past(cells, draws=1)
    return all(runner.exact_shares(pairs) is not None for runner in models.runners)


def paired_with_past(pool: Pool, draws: int) -> Pool:
    """Return a pool's cells as they are now, each with its own past as its donor in every draw."""
    own_past = np.arange(len(pool.rows))[None].repeat(draws, axis=0)  # (draw, row) positions
    present = replace(pool, values=present_of(pool.values))
    return present.donated_by(past_of(pool.values), own_past)


def _shapley_values(by_coalition: np.ndarray) -> np.ndarray:
    """Return (unit, row, output) values, from the (coalition, row, output) predictions of all.

    Bit j of a coalition's number says that unit j is the donor's.
    """
    unit_count = len(by_coalition).bit_length() - 1
    coalitions = np.arange(len(by_coalition))
    predictions = by_coalition.astype(float)
    values = np.empty((unit_count, *predictions.shape[1:]))
    for unit in range(unit_count):
        bit = 1 << unit
        without_unit = coalitions[coalitions & bit == 0]
        # Each size of coalition weighs the same, and so does each coalition of one size.
        sizes = [coalition.bit_count() for coalition in without_unit.tolist()]
        weights = [1 / (unit_count * comb(unit_count - 1, size)) for size in sizes]
        contributions = predictions[without_unit] - predictions[without_unit | bit]
        values[unit] = np.tensordot(weights, contributions, axes=1)
    return values
