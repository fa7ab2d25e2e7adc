"""Attribute cells by a formula, and by swaps wherever the formula has not been tried."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._maps.background import SharedDonors
from patchimp._maps.fitted.clues import HALFWAY, LINEAR, Clues, Probe
from patchimp._maps.fitted.formula import Formula
from patchimp._maps.models import MappedModels
from patchimp._maps.tasks import in_batches, rows_of

# The reach is this many times the size that most labelled cells stay under. It does not go by the
# largest, as the few cells that are that large say little of the formula's error there.
_MOST_CELLS = 0.98
_MARGIN = 1.5
_MARGIN_FOR_LEFT_OVER = 3  # which scatters more
_SMALL_LEFT_OVER = 0.05  # of the reach; about a third of the predictions' spread


@dataclass(frozen=True, eq=False)
class Reach:
    """How large a cell's clues may be, for the labelled cells to speak for it."""

    limits: np.ndarray  # for each target, or one for all classes
    by_target: bool

    @classmethod
    def of(cls, labelled: Clues, by_target: bool) -> "Reach":
        return cls(
            _MARGIN * np.quantile(_sizes(labelled, by_target), _MOST_CELLS, axis=0), by_target
        )

    def holds(self, clues: Clues) -> np.ndarray:
        """Return whether each row is within reach."""
        return (_sizes(clues, self.by_target) <= self.limits).all(axis=1)


def _sizes(clues: Clues, by_target: bool) -> np.ndarray:
    """Return the (row, target) length of a row's first clues and its prediction, together."""
    squares = np.square(clues.by_unit[[LINEAR, HALFWAY]], dtype=float).sum(axis=(0, 1))
    squares += clues.from_mean**2
    return np.sqrt(squares if by_target else squares.sum(axis=1, keepdims=True))


def most_left_over_of(formulas: Sequence[Formula], labelled: Clues, reach: Reach) -> np.ndarray:
    """Return how much of each output the terms may leave unexplained.

    More shows a cause that the labels never met, such as a rare class, and not whose it is.
    """
    left_over = np.abs([formula(labelled).left_over for formula in formulas])
    usual = np.quantile(left_over, _MOST_CELLS, axis=1)
    return np.maximum(_MARGIN_FOR_LEFT_OVER * usual, _SMALL_LEFT_OVER * reach.limits)


@dataclass(frozen=True, eq=False)
class FittedValues:
    """The `Attributor` for networks, which takes a few gradients in each cell."""

    probe: Probe
    formulas: Sequence[Formula]  # by output
    reach: Reach
    most_left_over: np.ndarray  # (output,)
    beyond_reach: SharedDonors

    @property
    def draws(self) -> int:
        return 1 + self.probe.stage.draws  # as the gradients cost about a walk at most

    @property
    def donor_labels(self) -> list[object]:
        return self.beyond_reach.donor_labels

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        values, is_far = self.by_formulas(self.probe.clues(models, pool))
        if is_far.any():
            far_cells = rows_of(pool, is_far).metered(pool.tick)
            values[:, is_far] = self.by_swaps(models, far_cells)
        return values

    def by_formulas(self, clues: Clues) -> tuple[np.ndarray, np.ndarray]:
        """Return (unit, row, output) values, and whether each row is too far out to keep them."""
        by_output = [formula(clues) for formula in self.formulas]
        values = np.stack([valued.values for valued in by_output], axis=2)
        left_over = np.stack([valued.left_over for valued in by_output], axis=1)
        is_explained = (np.abs(left_over) <= self.most_left_over).all(axis=1)
        return values, ~(is_explained & self.reach.holds(clues))

    def by_swaps(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) values of rows that are too far out."""
        swaps = self.beyond_reach
        batches = in_batches(pool, models.batch_rows(swaps.draws))
        return np.hstack([swaps.attribute(models, batch.metered(pool.tick)) for batch in batches])
